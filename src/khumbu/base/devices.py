"""Device selection, hardware capability checks, and CPU threading and allocator settings."""

import ctypes
import os
import platform
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from khumbu.base import nvidia, optional
from khumbu.base.errors import UserError
from khumbu.base.openmp import start_contention_monitor

BatchT = TypeVar("BatchT")
ResultT = TypeVar("ResultT")

_MAX_WORKERS = 8
_MIN_BATCHES_PER_WORKER = 3
# Parameter numbers of glibc's mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_NO_VISIBLE_DEVICES = ("", "-1", "NoDevFiles")
"""Values of CUDA_VISIBLE_DEVICES that intentionally hide all GPUs. Slurm sets NoDevFiles for a job without a GPU."""


def get_unusable_gpu_reason() -> str | None:
    """Return the cause and the fix if this machine has an NVIDIA GPU that torch cannot use, otherwise None."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if torch.cuda.is_available() or visible_devices in _NO_VISIBLE_DEVICES:
        return None
    gpu = nvidia.detect_gpu()
    if gpu is None:
        if nvidia.has_driver_mismatch():
            return "The NVIDIA driver's kernel module and libraries have different versions. Reboot the machine."
        return None
    problem = f"torch {torch.__version__} cannot use this machine's {gpu.name}"
    reinstall_command = f"`{optional.get_torch_install_command()}`"
    torch_cuda_version = nvidia.parse_version(torch.version.cuda or "")
    if torch_cuda_version is None:
        return f"{problem}: it was built without CUDA. Run {reinstall_command}."
    if gpu.driver_cuda_version and gpu.driver_cuda_version < torch_cuda_version:
        driver_cuda_text = "{}.{}".format(*gpu.driver_cuda_version)
        cause = f"it needs CUDA {torch.version.cuda}, and the driver supports only {driver_cuda_text}"
        return f"{problem}: {cause}. Update the driver, or run {reinstall_command}."
    if visible_devices:
        return f"{problem} with CUDA_VISIBLE_DEVICES={visible_devices}. Set it to a GPU that `nvidia-smi -L` lists."
    return f'{problem}: CUDA fails to initialize. `python -c "import torch; torch.cuda.init()"` prints the error.'


def select_device(name: str = "auto") -> torch.device:
    """Resolve a device name. `auto` is the GPU if there is one, and an error if torch cannot use that GPU."""
    if name.partition(":")[0] not in ("cpu", "cuda") and name != "auto":
        raise UserError(f'Unknown device "{name}". Choose from: auto, cpu, cuda, cuda:N.')
    if name == "cpu":
        return torch.device(name)
    if torch.cuda.is_available():
        return torch.device("cuda" if name == "auto" else name)
    if reason := get_unusable_gpu_reason():
        raise UserError(f"{reason} To use the CPU instead, set train.device: cpu in a recipe, or pass --device cpu.")
    if name != "auto":
        raise UserError(f'Device "{name}" was requested, but torch {torch.__version__} detects no GPU. Use "auto".')
    return torch.device("cpu")


def has_bf16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16 matrix multiplication. Emulated bfloat16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    cpu_module = getattr(torch, "cpu", None)
    is_bf16_supported = getattr(cpu_module, "_is_avx512_bf16_supported", None)
    return bool(is_bf16_supported and is_bf16_supported())


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` reports a failed memory allocation.

    The message is matched, because torch's CPU allocator, cuBLAS, cuDNN and k2 have no exception class for it.
    """
    message_fragments = ("out of memory", "can't allocate memory", "_ALLOC_FAILED")
    return isinstance(error, MemoryError) or any(fragment in str(error) for fragment in message_fragments)


def map_batches_in_threads(
    function: Callable[[BatchT], ResultT], batches: Sequence[BatchT], device: torch.device
) -> list[ResultT]:
    """Return `function(batch)` for each batch, computed under `torch.no_grad()`.

    On a CPU, batches run concurrently in worker threads that divide torch's intra-op threads equally, which avoids
    synchronizing all cores after every operation. On a GPU they run sequentially.
    """
    thread_count = torch.get_num_threads()
    max_worker_count = min(thread_count, len(batches) // _MIN_BATCHES_PER_WORKER, _MAX_WORKERS)
    function_without_grad = torch.no_grad()(function)
    if device.type != "cpu" or max_worker_count < 2:
        return list(map(function_without_grad, batches))
    worker_count = max(divisor for divisor in range(1, max_worker_count + 1) if thread_count % divisor == 0)
    pool = ThreadPoolExecutor(worker_count, initializer=torch.set_num_threads, initargs=(thread_count // worker_count,))
    try:
        return list(pool.map(function_without_grad, batches))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)


def configure_compute_process() -> None:
    """Apply process-wide OpenMP, denormal and allocator settings, for a process dedicated to training or inference."""
    start_contention_monitor()
    torch.set_flush_denormal(True)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Transparent huge pages reduce large tensors' page faults.
    if platform.libc_ver()[0] == "glibc":
        # By default every large tensor is a new mmap region, whose pages the kernel must zero one at a time.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**30)
