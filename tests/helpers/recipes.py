"""Helpers that run run.sh as a subprocess."""

import json
import os
import re
import subprocess
import sys

from support import REPOSITORY_ROOT

TINY_MODEL_SETTINGS = ["model.light.dim=16", "model.light.layers=1", "train.epochs=1"]


def start_recipe(work_directory, *options, settings=(), recipe=".", environment=None):
    """Start `recipe`'s run.sh in a new process group, from the parent of `work_directory`, and return the process.

    The run stops after stage 8, unless `options` contains another `--stop-stage`.
    """
    command = [REPOSITORY_ROOT / recipe / "run.sh", "--work-dir", work_directory, "--stop-stage", 8, *options]
    command += (f"--set={setting}" for setting in settings)
    return subprocess.Popen(
        list(map(str, command)),
        cwd=work_directory.parent,
        env={**os.environ, "KHUMBU_PYTHON": sys.executable, "OMP_NUM_THREADS": "1", **(environment or {})},
        start_new_session=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run_recipe(work_directory, *options, expect_failure=False, **start_options):
    """Run a recipe to completion. Returns the indices of the stages that ran, and the combined stdout and stderr."""
    process = start_recipe(work_directory, *options, **start_options)
    output = process.communicate()[0]
    assert bool(process.returncode) == expect_failure, output
    assert "Traceback" not in output, output
    executed_stages = re.findall(r"^Stage (\d)(?!.*up to date)", output, re.MULTILINE)
    return list(map(int, executed_stages)), output


def read_results(work_directory, experiment_name="default"):
    """Return the rows of an experiment's results.json by `(split name, method)`."""
    rows = json.loads((work_directory / "exp" / experiment_name / "results.json").read_text())
    return {(row["set"], row["method"]): row for row in rows}
