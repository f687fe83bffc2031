"""Recovery of each stage from SIGKILL and from a full disk. KHUMBU_TEST_ROUNDS sets the number of faults per stage."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import pytest
from fault_injection import ROUND_COUNT, run_stage, snapshot_directory, write_recipe
from recipes import start_recipe
from support import REPOSITORY_ROOT


class ReferenceRun(NamedTuple):
    """A run without faults, with the number of writes and the output bytes of each stage."""

    base_directory: Path
    snapshot: dict
    write_counts: list[int]
    stage_sizes: list[int]


def run_stage_counting_writes(base_directory, stage_index, kill_at_write=0):
    """Return the exit code and the number of writes. With `kill_at_write` 0, the run is not killed."""
    counter_path = base_directory / "counter"
    counter_path.write_bytes(b"")
    python_paths = [str(REPOSITORY_ROOT / "tests/helpers/kill_hook"), os.environ.get("PYTHONPATH")]
    environment = {
        "KILL_WORK": str(base_directory / "disk"),
        "KILL_COUNTER": str(counter_path),
        "KILL_AT": str(kill_at_write),
        "PYTHONPATH": os.pathsep.join(filter(None, python_paths)),
    }
    exit_code, output = run_stage(base_directory, stage_index, environment)
    assert exit_code in (0, -signal.SIGKILL), output
    return exit_code, counter_path.stat().st_size


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    base_directory = tmp_path_factory.mktemp("fault_injection")
    write_recipe(base_directory / "recipe")
    (base_directory / "disk").mkdir()
    write_counts = []
    disk_usages = [0]
    for stage_index in range(10):
        _, write_count = run_stage_counting_writes(base_directory, stage_index)
        write_counts.append(write_count)
        file_paths = (path for path in base_directory.glob("disk/**/*") if path.is_file())
        disk_usages.append(sum(path.stat().st_blocks * 512 for path in file_paths))
    snapshot = snapshot_directory(base_directory / "disk/work")
    shutil.rmtree(base_directory / "disk/work")
    stage_sizes = [after - before for before, after in pairwise(disk_usages)]
    return ReferenceRun(base_directory, snapshot, write_counts, stage_sizes)


def list_differing_paths(actual, expected):
    return sorted(path for path in {*actual, *expected} if actual.get(path, 0) != expected.get(path, 0))


@pytest.mark.slow
def test_rerun_after_sigkill_at_any_write_produces_identical_files(reference_run):
    base_directory = reference_run.base_directory
    rng = random.Random(0)
    kill_count = 0
    for stage_index, write_count in enumerate(reference_run.write_counts):
        kill_points = [rng.randint(5, write_count - 4) for _ in range(ROUND_COUNT - 1)]
        # The kill during the commit comes last, because the work completed by then would shorten later attempts.
        kill_points.append(write_count - stage_index % 5)
        for kill_point in kill_points:
            exit_code, _ = run_stage_counting_writes(base_directory, stage_index, kill_point)
            if not exit_code:
                break
            kill_count += 1
        else:
            assert run_stage_counting_writes(base_directory, stage_index)[0] == 0
    assert kill_count >= 10
    assert list_differing_paths(snapshot_directory(base_directory / "disk/work"), reference_run.snapshot) == []


@pytest.mark.slow
def test_full_disk_is_reported_and_rerun_produces_identical_files(reference_run):
    base_directory = reference_run.base_directory
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs user namespaces, to mount a small tmpfs")
    command = ["unshare", "-rm", sys.executable, REPOSITORY_ROOT / "tests/helpers/fault_injection.py", base_directory]
    result = subprocess.run([*command, *map(str, reference_run.stage_sizes)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert len({line for line in result.stdout.splitlines() if "failed" in line}) >= 7
    assert list_differing_paths(snapshot_directory(base_directory / "filled"), reference_run.snapshot) == []


def test_sigterm_to_run_sh_terminates_descendants_of_data_script(tmp_path):
    write_recipe(tmp_path)
    (tmp_path / "local/data.sh").write_text("#!/bin/bash\nbash -c 'touch started; sleep 100; true'\ntrue\n")
    options = ["--recipe-dir", tmp_path, "--config", REPOSITORY_ROOT / "conf/recipe.yaml"]
    process = start_recipe(tmp_path / "work", *options)
    while not (tmp_path / "work/started").exists():
        assert process.poll() is None
        time.sleep(0.02)
    process.terminate()
    process.communicate(timeout=20)  # A surviving descendant would keep the pipe open.
    assert process.returncode == 128 + signal.SIGTERM
