"""Tests for disabling busy-waiting in OpenMP threads under CPU contention."""

import os
import subprocess
import sys

import pytest
from support import REPOSITORY_ROOT

# Both of torch's threads are pinned to one core, so a spinning thread delays the thread that it waits for.
TIMING_SCRIPT = """
import os, time, torch
from khumbu.base.openmp import SpinThrottle

torch.set_num_threads(2)
cores = os.sched_getaffinity(0)
throttle = SpinThrottle(len(cores))
os.sched_setaffinity(0, {min(cores)})
values = torch.ones(100_000)
for enabled in False, True, False:
    throttle.set_enabled(enabled)
    time.sleep(0.3)
    start_seconds = time.process_time()
    for _ in range(50):
        values.add_(1)
    print(time.process_time() - start_seconds)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or os.cpu_count() < 2, reason="needs GNU OpenMP and two cores")
def test_spin_throttle_disables_and_restores_busy_waiting():
    environment = {
        **os.environ,
        "PYTHONPATH": str(REPOSITORY_ROOT / "src"),
        "GOMP_SPINCOUNT": "100000",
        "OMP_NUM_THREADS": "2",
    }
    output = subprocess.check_output([sys.executable, "-c", TIMING_SCRIPT], env=environment, text=True)
    initial_seconds, throttled_seconds, restored_seconds = map(float, output.split())
    assert 5 * throttled_seconds < min(initial_seconds, restored_seconds)
