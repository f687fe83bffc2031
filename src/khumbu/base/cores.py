"""The number of CPU cores and threads available to this process."""

import os


def get_core_count() -> int:
    """Return the number of cores in this process's CPU affinity mask, or of all cores on a platform without one."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def get_thread_count() -> int:
    """Return the number of threads that this job may use: OMP_NUM_THREADS if it is set, otherwise the core count."""
    omp_num_threads = os.environ.get("OMP_NUM_THREADS", "")
    if omp_num_threads.isdecimal():
        return max(1, int(omp_num_threads))
    return get_core_count()
