"""A tiny recipe for fault injection, which is run one stage at a time.

As a script, with a base directory and each stage's output size in bytes: runs every stage on a nearly full tmpfs.
"""

import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

from recipes import TINY_MODEL_SETTINGS, start_recipe
from support import REPOSITORY_ROOT

SETTINGS = [
    *TINY_MODEL_SETTINGS,
    "train.epochs=2",
    "train.batch_seconds=10",
    "decode.methods=[ctc-greedy, rnnt-beam-rescore]",
]
ROUND_COUNT = int(os.environ.get("KHUMBU_TEST_ROUNDS", 2))
TIME_DEPENDENT_PATHS = ("log", "tensorboard", ".khumbu", "checkpoints", "RESULTS.md", "report.html")


def write_recipe(recipe_directory):
    """Copy the root recipe's scripts to `recipe_directory`, with a corpus of 22 utterances."""
    shutil.copytree(REPOSITORY_ROOT / "local", recipe_directory / "local")
    shutil.copy(REPOSITORY_ROOT / "cmd.sh", recipe_directory)
    script = recipe_directory / "local/data.sh"
    script.write_text(script.read_text().replace('synthesize "$out"', 'synthesize "$out" --train 16 --dev 3 --test 3'))


def run_stage(base_directory, stage_index, environment=None):
    """Run `recipe` up to `stage_index` in `disk/work`, both under `base_directory`. Returns exit code and output."""
    options = ["--recipe-dir", base_directory / "recipe", "--config", REPOSITORY_ROOT / "conf/recipe.yaml"]
    options += ["--stop-stage", stage_index]
    process = start_recipe(base_directory / "disk/work", *options, settings=SETTINGS, environment=environment)
    output = process.communicate()[0]
    assert "Traceback" not in output, output
    return process.returncode, output


def snapshot_directory(work_directory):
    """Return each file's bytes by relative path, or None for a file that contains times.

    TensorBoard event files are omitted, because their names contain a timestamp.
    """
    snapshot = {}
    for path in work_directory.rglob("*"):
        if path.is_file() and "tfevents" not in path.name:
            relative_path = path.relative_to(work_directory)
            is_time_dependent = set(relative_path.parts) & set(TIME_DEPENDENT_PATHS)
            snapshot[str(relative_path)] = None if is_time_dependent else path.read_bytes()
    return snapshot


def fill_disk(filler_path, free_bytes):
    """Allocate `filler_path` so that `free_bytes` remain on its file system."""
    with filler_path.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, max(1, shutil.disk_usage(filler_path).free - free_bytes))


def run_stages_on_full_disk(base_directory, stage_sizes):
    """Attempt each stage up to `ROUND_COUNT` times with random free space, then complete it with the disk freed."""
    rng = random.Random(0)
    filler_path = base_directory / "disk/filler"
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "disk", base_directory / "disk"], check=True)
    for stage_index, required_bytes in enumerate(stage_sizes):
        for _ in range(ROUND_COUNT):
            fill_disk(filler_path, rng.randrange(required_bytes + 20_000))
            exit_code, output = run_stage(base_directory, stage_index)
            filler_path.unlink()
            assert not exit_code or "disk is full" in output or "No space left" in output, output
            print(stage_index, "failed" if exit_code else "passed")
            if not exit_code:
                break
        exit_code, output = run_stage(base_directory, stage_index)
        assert not exit_code, output
    shutil.copytree(base_directory / "disk/work", base_directory / "filled")


if __name__ == "__main__":
    run_stages_on_full_disk(Path(sys.argv[1]), map(int, sys.argv[2:]))
