"""Disables busy-waiting in OpenMP threads while other processes compete for the cores.

torch and Numba share one OpenMP runtime, whose threads spin at every barrier. On idle cores that makes training about
20% faster than sleeping does. When two threads share a core, it makes training several times slower.

GNU OpenMP reads its spin count only at start-up, but it spins just 100 times while it manages more threads than there
are cores (see GOMP_SPINCOUNT in its manual). An additional idle thread pool is therefore kept alive during the
contention. The number of active threads does not change, and neither do any results.
"""

import ctypes
import os
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

_POLL_SECONDS = 0.25
_MIN_OVERLOAD_CORES = 0.25
"""The load, in cores, above the core count that is treated as contention. CPU time is reported in ticks of 10 ms."""


class _CpuUsage(NamedTuple):
    wall_seconds: float
    other_process_seconds: float
    """The CPU time of all other processes on this process's cores."""


def _read_cpu_usage(cores: Collection[int]) -> _CpuUsage:
    """Read the wall-clock time, and from /proc/stat the CPU time that other processes have used on `cores`."""
    cpu_names = {f"cpu{core}" for core in cores}
    busy_ticks = 0
    for line in Path("/proc/stat").read_text().splitlines():
        name, *ticks = line.split()
        if name in cpu_names:
            busy_ticks += sum(map(int, ticks[:3]))  # User, nice and system time.
    busy_seconds = busy_ticks / os.sysconf("SC_CLK_TCK")
    return _CpuUsage(time.monotonic(), busy_seconds - time.process_time())


class SpinThrottle:
    """While it is enabled, GNU OpenMP's threads sleep at barriers instead of spinning."""

    def __init__(self, core_count: int) -> None:
        runtime = ctypes.CDLL(torch._C.__file__)  # Symbols are also looked up in its dependencies.
        self._run_parallel = runtime.GOMP_parallel
        self._no_op = runtime.omp_get_thread_num
        self._core_count = core_count
        self._stop_event: threading.Event | None = None

    def _run_idle_thread_pool(self, stop_event: threading.Event) -> None:
        """Create an OpenMP thread pool and block until `stop_event` is set. The pool lives as long as this thread."""
        self._run_parallel(self._no_op, None, self._core_count + 1, 0)
        stop_event.wait()

    def set_enabled(self, enabled: bool) -> None:
        """Start or stop the idle thread pool that disables spinning."""
        if enabled and self._stop_event is None:
            self._stop_event = threading.Event()
            threading.Thread(target=self._run_idle_thread_pool, args=[self._stop_event], daemon=True).start()
        elif not enabled and self._stop_event is not None:
            self._stop_event.set()
            self._stop_event = None


def _monitor_contention(
    throttle: SpinThrottle, cores: Collection[int], previous_usage: _CpuUsage, thread_count: int
) -> None:
    """Poll the CPU usage indefinitely, and enable `throttle` while `cores` are oversubscribed."""
    while True:
        time.sleep(_POLL_SECONDS)
        current_usage = _read_cpu_usage(cores)
        other_process_seconds = current_usage.other_process_seconds - previous_usage.other_process_seconds
        elapsed_seconds = current_usage.wall_seconds - previous_usage.wall_seconds
        other_process_load = other_process_seconds / elapsed_seconds
        throttle.set_enabled(thread_count + other_process_load > len(cores) + _MIN_OVERLOAD_CORES)
        previous_usage = current_usage


@cache
def start_contention_monitor() -> None:
    """Start the monitor thread, once. Does nothing with one thread, or without Linux and GNU OpenMP."""
    if torch.get_num_threads() == 1:
        return
    with suppress(AttributeError, OSError):
        cores = os.sched_getaffinity(0)
        throttle = SpinThrottle(len(cores))
        arguments = throttle, cores, _read_cpu_usage(cores), torch.get_num_threads()
        threading.Thread(target=_monitor_contention, args=arguments, name="contention-monitor", daemon=True).start()
