"""Detection of the optional dependencies k2 and kaldifeat, which must be built for the installed torch."""

import importlib
import importlib.util
import logging
import shlex
import sys
from functools import cache
from pathlib import Path

from khumbu.base.errors import UserError
from khumbu.base.paths import STAGES_DIRECTORY

log = logging.getLogger(__name__)

_SETUP_SCRIPT = shlex.quote(str(STAGES_DIRECTORY / "utils/setup.sh"))


def is_installed(package: str) -> bool:
    """Return whether `package` is installed, without importing it."""
    spec = importlib.util.find_spec(package)
    # A spec without an origin is a namespace package: any directory of that name on sys.path.
    return spec is not None and spec.origin is not None


def _is_checkout_venv() -> bool:
    return Path(sys.prefix).resolve() == (STAGES_DIRECTORY / ".venv").resolve()


def get_install_command(package: str) -> str:
    """Return the shell command that installs k2 or kaldifeat for this interpreter, from any directory."""
    environment_prefix = "" if _is_checkout_venv() else f"KHUMBU_PYTHON={shlex.quote(sys.executable)} "
    return f"{environment_prefix}{_SETUP_SCRIPT} --{package}"


def get_torch_install_command() -> str:
    """Return the shell command that installs a torch for this machine's NVIDIA driver."""
    if _is_checkout_venv():
        return _SETUP_SCRIPT
    return f"uv pip install --python {shlex.quote(sys.executable)} --torch-backend auto --reinstall-package torch torch"


def get_installed_version(distribution: str) -> str | None:
    """Return the installed version of `distribution`, or None if it is not installed."""
    from importlib import metadata

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def format_install_hint(package: str) -> str:
    """Return a sentence with the command that installs `package`, for error messages."""
    return f"Run `{get_install_command(package)}`."


@cache
def get_unavailable_reason(package: str, device_type: str = "cpu") -> str | None:
    """Return the reason why k2 or kaldifeat cannot run on `device_type`, or None if it can."""
    if not is_installed(package):
        return f"{package} is not installed."
    import torch

    try:
        module = importlib.import_module(package)
    except (ImportError, OSError) as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        return (
            f"{package} does not load with torch {torch.__version__}; "
            f"it was probably built for another version ({cause})."
        )
    if package == "k2" and device_type == "cuda" and not module.with_cuda:
        return "k2 was built without CUDA."
    return None


def require_package(package: str, purpose: str, device_type: str = "cpu") -> None:
    """Raise `UserError` if `package` cannot run on `device_type`. `purpose` names the feature that requires it."""
    if reason := get_unavailable_reason(package, device_type):
        raise UserError(f"{purpose} needs {package}, but {reason} {format_install_hint(package)}")


def should_use_package(package: str, setting_key: str, value: str, device_type: str) -> bool:
    """Return whether `value`, the value of the setting `setting_key`, selects `package`.

    The package's name selects it, and raises `UserError` if it is unavailable. `auto` selects it if it is available.
    """
    if value == package:
        require_package(package, f"{setting_key}: {package}", device_type)
        return True
    if value != "auto" or not is_installed(package):
        return False
    if reason := get_unavailable_reason(package, device_type):
        log.warning("Continuing without %s: %s %s", package, reason, format_install_hint(package))
    return reason is None
