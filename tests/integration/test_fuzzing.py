"""Runs the parser fuzzer, tests/helpers/fuzzing.py, in a subprocess so that it can set resource limits."""

import json
import os
import subprocess
import sys

from support import REPOSITORY_ROOT


def test_parsers_accept_or_reject_mutated_input_within_time_and_memory_limits(tmp_path):
    round_count = os.environ.get("KHUMBU_TEST_ROUNDS", "100")
    command = [sys.executable, REPOSITORY_ROOT / "tests/helpers/fuzzing.py", tmp_path, round_count]
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY_ROOT / "src")}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    outcome_counts = json.loads(result.stdout)
    assert outcome_counts.keys() == {"accepted", "rejected"}, result.stderr
    assert min(outcome_counts.values()) > 100
