"""GPU and driver detection through nvidia-smi, independent of torch."""

import re
import subprocess
from typing import NamedTuple

_TIMEOUT_SECONDS = 60

CudaVersion = tuple[int, int]


class NvidiaGpu(NamedTuple):
    """A GPU as reported by nvidia-smi. A field that it does not report is None."""

    name: str
    driver_cuda_version: CudaVersion | None
    """The newest CUDA version that the driver supports."""
    compute_capability: tuple[int, int] | None


def parse_version(text: str) -> CudaVersion | None:
    """Return the first `MAJOR.MINOR` in `text`, or None."""
    match = re.search(r"(\d+)\.(\d+)", text)
    return (int(match[1]), int(match[2])) if match else None


def _run_nvidia_smi(*arguments: str) -> str:
    """Return nvidia-smi's stdout and stderr, or an empty string if it cannot be started or times out."""
    try:
        result = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return result.stdout + result.stderr


def has_driver_mismatch() -> bool:
    """Return whether the loaded kernel module and the driver's libraries differ in version, as after an update."""
    return "version mismatch" in _run_nvidia_smi("-L")


def detect_gpu() -> NvidiaGpu | None:
    """Return the first GPU that the driver lists for this process, or None."""
    gpu_match = re.search(r"^GPU \d+: (.*?)(?: \(UUID.*)?$", _run_nvidia_smi("-L"), re.MULTILINE)
    if not gpu_match:
        return None
    version_match = re.search(r"CUDA (?:UMD )?Version\s*: *(\S+)", _run_nvidia_smi())
    capability_text = _run_nvidia_smi("--query-gpu=compute_cap", "--format=csv,noheader")
    return NvidiaGpu(
        name=gpu_match[1],
        driver_cuda_version=parse_version(version_match[1]) if version_match else None,
        compute_capability=parse_version(capability_text) if re.match(r"\d", capability_text) else None,
    )
