"""Measurement of the wall-clock time and peak memory of functions and commands. Host memory figures require Linux."""

import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from harness import REPOSITORY_ROOT

# On Linux, a child's ru_maxrss starts at its parent's resident set size (RSS). These scripts are small intermediate
# parents, so that the benchmark's RSS is not attributed to the measured command.
_COMMAND_WRAPPER_SCRIPT = """import os, sys
_, status, usage = os.wait4(os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print("\\0", usage.ru_maxrss)
sys.exit(bool(status))"""
_PYTHON_WRAPPER_SCRIPT = """import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(usage.ru_maxrss)
sys.exit(os.waitstatus_to_exitcode(status))"""


class ProcessMeasurement(NamedTuple):
    """Wall-clock time of a command, peak RSS of its largest process, and its standard output if that was captured."""

    elapsed_seconds: float
    peak_gigabytes: float
    stdout: str = ""


def measure_median_seconds(workloads: Mapping[str, Callable[[], Any]], round_count: int = 5) -> dict[str, float]:
    """Return each workload's median wall-clock seconds over `round_count` rounds that follow one warm-up round.

    The workloads are interleaved, so that a change in machine load affects all of them equally.
    """
    timings_by_name: dict[str, list[float]] = {name: [] for name in workloads}
    for _ in range(round_count + 1):
        for name, workload in workloads.items():
            start_time = time.perf_counter()
            workload()
            timings_by_name[name].append(time.perf_counter() - start_time)
    return {name: statistics.median(timings[1:]) for name, timings in timings_by_name.items()}


def synchronize_device(device_type: str) -> None:
    """Wait for queued kernels if `device_type` is "cuda", so that a timing includes them."""
    if device_type == "cuda":
        import torch

        torch.cuda.synchronize()


def run_in_subprocess(function: Callable[..., float], *arguments: Any) -> float:
    """Return `function(*arguments)`, computed in a newly spawned process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def get_peak_memory_gigabytes(device_type: str) -> float:
    """Return this process's peak memory in GB: allocated tensors if `device_type` is "cuda", otherwise the RSS."""
    if device_type == "cuda":
        import torch

        return torch.cuda.max_memory_allocated() / 1e9
    process_status = Path("/proc/self/status").read_text()
    peak_kibibytes = int(re.findall(r"VmHWM:\s*(\d+)", process_status)[0])
    return 1024 * peak_kibibytes / 1e9


def measure_memory_increase(workload: Callable[[], Any], device_type: str) -> float:
    """Return the peak memory during `workload()` minus the memory in use before it, in GB."""
    if device_type == "cuda":
        import torch

        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM to the current RSS.
    initial_gigabytes = get_peak_memory_gigabytes(device_type)
    workload()
    return get_peak_memory_gigabytes(device_type) - initial_gigabytes


def measure_command(
    *arguments: Any, program: Sequence[Any] = (REPOSITORY_ROOT / "utils/khumbu",)
) -> ProcessMeasurement:
    """Run `program` with `arguments`, and measure it including start-up. A non-zero exit status raises an error."""
    environment = os.environ | {"KHUMBU_PYTHON": sys.executable}
    start_time = time.perf_counter()
    command = [sys.executable, "-S", "-c", _COMMAND_WRAPPER_SCRIPT, *map(str, (*program, *arguments))]
    wrapper_output = subprocess.check_output(command, env=environment, text=True)
    stdout, _, peak_kibibytes = wrapper_output.rpartition("\0")
    return ProcessMeasurement(time.perf_counter() - start_time, 1024 * int(peak_kibibytes) / 1e9, stdout)


def measure_python_process(*arguments: object) -> ProcessMeasurement:
    """Run this Python interpreter with `arguments`, and measure it including start-up."""
    start_time = time.perf_counter()
    command = [sys.executable, "-c", _PYTHON_WRAPPER_SCRIPT, sys.executable, *map(str, arguments)]
    wrapper_output = subprocess.check_output(command)
    elapsed_seconds = time.perf_counter() - start_time
    peak_kibibytes = int(wrapper_output.split()[-1])
    return ProcessMeasurement(elapsed_seconds, peak_kibibytes * 1024 / 1e9)
