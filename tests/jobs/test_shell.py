"""The local launcher, utils/run.py, and the shell option parser, utils/parse_options.sh."""

import signal
import subprocess
import time

import pytest
from support import REPOSITORY_ROOT

LAUNCHER_PATH = REPOSITORY_ROOT / "utils/run.py"
SHELL_SPECIAL_ARGUMENTS = ["two  words", "it's", '"quoted"', "$HOME", "$(touch injected)", "*", "", "a\nb"]


def run_command(*command, cwd):
    return subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)


def test_jobs_receive_their_index_and_verbatim_arguments(tmp_path):
    command = ["printf", "[%s]\n", "JOB.JOB", *SHELL_SPECIAL_ARGUMENTS]
    result = run_command(LAUNCHER_PATH, "--mem", "2G", "JOB=1:3", "my logs/a.JOB.log", *command, cwd=tmp_path)
    assert result.returncode == 0
    log_text = (tmp_path / "my logs/a.2.log").read_text()
    assert log_text.startswith("# printf ")
    expected_output = "".join(f"[{argument}]\n" for argument in ["2.2", *SHELL_SPECIAL_ARGUMENTS])
    assert expected_output + "# Ended (code 0)" in log_text
    assert not (tmp_path / "injected").exists()


def test_failed_job_is_reported_with_its_log_tail(tmp_path):
    script = "echo error in JOB; test JOB != 2"
    result = run_command(LAUNCHER_PATH, "JOB=1:3", "JOB.log", "sh", "-c", script, cwd=tmp_path)
    assert result.returncode == 1
    assert "error in 2\nrun.py: 1 of 3 jobs failed. Job 2 ended with code 1" in result.stderr
    assert str(tmp_path / "2.log") in result.stderr


def test_max_jobs_run_limits_concurrency(tmp_path):
    script = "mkdir lock && sleep 0.05 && rmdir lock"  # Fails if two jobs overlap.
    result = run_command(LAUNCHER_PATH, "--max-jobs-run", 1, "JOB=1:4", "JOB.log", "sh", "-c", script, cwd=tmp_path)
    assert result.returncode == 0


def test_sigint_terminates_running_jobs_and_skips_pending_jobs(tmp_path):
    command = [LAUNCHER_PATH, "--max-jobs-run", "1", "JOB=1:3", "JOB.log", "sh", "-c", "touch started; exec sleep 60"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        while not (tmp_path / "started").exists() and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 130
    assert "# Ended (code 143)" in (tmp_path / "1.log").read_text()
    assert not (tmp_path / "2.log").exists()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["JOB=1:2", "log", "true"], "same log file"),
        (["--max-job-run", "1", "log", "true"], "--max-jobs-run"),
        (["log", "nonexistent"], "nonexistent"),
    ],
)
def test_launcher_reports_invalid_arguments(tmp_path, arguments, expected_message):
    result = run_command(LAUNCHER_PATH, *arguments, cwd=tmp_path)
    assert result.returncode != 0
    assert expected_message in result.stderr


def run_option_parser(tmp_path, *arguments):
    """Run a script that parses a scalar, a boolean and an array option, and prints them and the other arguments."""
    script = 'set -eu; stop_stage=1 quick=false set=(); . "$0"; printf "[%s]" "$stop_stage" $quick "${set[@]}" -- "$@"'
    return run_command("bash", "-c", script, REPOSITORY_ROOT / "utils/parse_options.sh", *arguments, cwd=tmp_path)


@pytest.mark.parametrize("value", SHELL_SPECIAL_ARGUMENTS)
def test_option_values_are_not_evaluated(tmp_path, value):
    arguments = ["--set", value, "--quick", f"--set={value}", "--stop-stage", value, "positional"]
    result = run_option_parser(tmp_path, *arguments)
    assert result.stdout == f"[{value}][true][{value}][{value}][--][positional]"
    assert not (tmp_path / "injected").exists()


@pytest.mark.parametrize(
    "arguments", [["--unknown", "1"], ["--PATH", "x"], ["--a[$(touch injected)]", "1"], ["--stop-stage"]]
)
def test_invalid_options_are_rejected(tmp_path, arguments):
    result = run_option_parser(tmp_path, *arguments)
    assert result.returncode == 2
    assert arguments[0] in result.stderr
    assert not (tmp_path / "injected").exists()
