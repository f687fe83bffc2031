"""Installation diagnostics for `khumbu doctor`."""

import platform
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from khumbu.base import optional
from khumbu.base.devices import get_unusable_gpu_reason, has_bf16, select_device
from khumbu.base.paths import STAGES_DIRECTORY
from khumbu.base.version import __version__
from khumbu.setup.wheels import format_build_label

_LIBRARIES = ("numpy", "numba", "lhotse", "sentencepiece", "onnxruntime", "silero-vad", "k2", "kaldifeat")
_EXTRA_LIBRARIES = ("transformers", "onnx", "tensorboard", "espeakng-loader")


class _OptionalBackend(NamedTuple):
    package: str
    setting_key: str
    fallback: str
    """The value that `auto` resolves to if `package` is unavailable."""


_OPTIONAL_BACKENDS = (
    _OptionalBackend("k2", "loss.engine", "builtin"),
    _OptionalBackend("kaldifeat", "features.extractor", "lhotse"),
)


@dataclass
class InstallationReport:
    """The versions and device of an installation, and its problems."""

    environment_info: dict[str, str]
    problems: list[str] = field(default_factory=list)
    """Error messages, each of which includes the fix."""


def _collect_environment_info(device: torch.device) -> dict[str, str]:
    environment_info = {"khumbu": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for library in (*_LIBRARIES, *_EXTRA_LIBRARIES):
        environment_info[library] = optional.get_installed_version(library) or "not installed"
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"
    precision = "bf16" if has_bf16(device) else "fp32"
    environment_info["device"] = f"{device.type} ({hardware}), {precision}"
    environment_info["manual"] = str(STAGES_DIRECTORY / "docs")
    return environment_info


def diagnose_installation() -> InstallationReport:
    """Return the library versions, the device, the backends that `auto` selects, and any installation problems."""
    gpu_problem = get_unusable_gpu_reason()
    device = select_device("cpu" if gpu_problem else "auto")
    environment_info = _collect_environment_info(device)
    problems = []
    for package, setting_key, fallback in _OPTIONAL_BACKENDS:
        reason = optional.get_unavailable_reason(package, device.type)
        environment_info[f"{setting_key}: auto"] = fallback if reason else package
        if not optional.is_installed(package):
            environment_info[package] += f"; to add it, run `{optional.get_install_command(package)}`"
        elif reason:
            if package == "k2":
                reason += f" It must be the build +{format_build_label(torch.__version__, torch.version.cuda)}."
            problems.append(f"{reason} {optional.format_install_hint(package)}")
    if gpu_problem:
        problems.append(gpu_problem)
    return InstallationReport(environment_info, problems)
