"""Cluster launchers without a real scheduler: queue configs, job monitoring, dry runs and the shared kernel cache."""

import itertools
import os
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from recipes import run_recipe
from support import REPOSITORY_ROOT

from khumbu.base import jit
from khumbu.base.errors import UserError
from khumbu.jobs import cluster
from khumbu.jobs.contract import parse_launcher_arguments
from khumbu.jobs.schedulers import DONE, RUNNING, SCHEDULERS, JobState, SchedulerCommandError
from khumbu.jobs.submission import JobScript, Submission, SubmittedArray
from khumbu.jobs.task import parse_slurm_duration

SITE_CONFIG = """\ufeff# A site config, with a byte order mark and CRLF line endings.\r
command sbatch --export=PATH  --account="$SITE_ACCOUNT"\r
option mem=* --mem-per-cpu $0\r
option mem=0          # Adds no flags.\r
default gpu=0\r
option gpu=0 -p shared\r
option gpu=* -p gpu --gres=gpu:$0\r
option arch=new -C avx512\r
"""


def build_sbatch_flags(*options):
    """Return the sbatch flags that result from launcher `options`, without the `command` line of SITE_CONFIG."""
    job_script = JobScript(SCHEDULERS["slurm.py"], parse_launcher_arguments([*options, "a.log", "true"]))
    command = job_script.build_command(first_job_index=1, task_count=1, after_ok_ids=[])
    return shlex.split(command.partition(" --parsable")[0])[3:]


def test_kaldi_site_config_maps_options_to_flags_and_rejects_invalid_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config_path = tmp_path / "conf/slurm.conf"
    config_path.parent.mkdir()
    config_path.write_bytes(SITE_CONFIG.encode())
    assert build_sbatch_flags("--mem", "0") == ["-p", "shared"]
    expected_gpu_flags = ["-p", "gpu", "--gres=gpu:2", "--mem-per-cpu", "4G", "--cpus-per-task=8", "-x", "n 1"]
    assert build_sbatch_flags("--gpu", "2", "--mem", "4G", "-x", "n 1") == expected_gpu_flags
    assert build_sbatch_flags("--arch", "new", "--time", "1:00") == ["-p", "shared", "-C", "avx512", "--time=1:00"]
    for options, expected_message in (
        (["--arch", "old"], "no rule for --arch old"),
        (["--mem", "$(id)"], "cannot be"),
        (["--config", "x"], "no such"),
    ):
        with pytest.raises(UserError, match=expected_message):
            build_sbatch_flags(*options)
    config_path.write_text("command sbatch\nopton mem=* x")
    with pytest.raises(UserError, match=r"slurm\.conf:2: expected"):
        build_sbatch_flags()


@pytest.mark.parametrize(
    ("text", "expected_seconds"), [("0:59", 59), ("2:03:04", 7384), ("1-00:00:01\n", 86401), ("UNLIMITED", None)]
)
def test_slurm_duration_is_parsed_to_seconds(text, expected_seconds):
    assert parse_slurm_duration(text) == expected_seconds


class MockCluster:
    """Runs slurm.py's monitoring loop for one job with ID 7, against scripted scheduler responses."""

    def __init__(self, submission_directory, monkeypatch):
        self.cancelled_job_ids = []
        self._responses = iter(())
        submission = Submission("slurm.py", str(submission_directory), [SubmittedArray("7", 1, 1)], "a.log")
        monkeypatch.setattr(JobScript, "submit", lambda _: submission)
        monkeypatch.setattr(SCHEDULERS["slurm.py"], "cancel_jobs", self.cancelled_job_ids.extend)
        monkeypatch.setattr(SCHEDULERS["slurm.py"], "query_states", self._query_states)

    def _query_states(self, job_ids):
        response = next(self._responses)
        if response is SchedulerCommandError:
            raise SchedulerCommandError("timed out")
        return {} if response is None else {("7", 1): response}

    def run_launcher(self, *responses):
        """Return the launcher's exit code when successive queries yield `responses`, the last one repeating.

        A response is a JobState, None for a job that is not listed, or SchedulerCommandError for a failed query.
        """
        self._responses = itertools.chain(responses, itertools.repeat(responses[-1]))
        return cluster.run_cluster_jobs(SCHEDULERS["slurm.py"], parse_launcher_arguments(["a.log", "true"]))


@pytest.fixture
def mock_cluster(tmp_path, monkeypatch):
    """A MockCluster with its marker files in `tmp_path`, and with shortened poll intervals and timeouts."""
    for name in "MARKER_POLL_SECONDS", "SCHEDULER_POLL_SECONDS", "MARKER_TIMEOUT_SECONDS":
        monkeypatch.setattr(cluster, name, getattr(cluster, name) / 100)
    monkeypatch.setattr(cluster, "SCHEDULER_TIMEOUT_SECONDS", 0.6)
    monkeypatch.setattr(cluster.signal, "signal", lambda *_: None)
    return MockCluster(tmp_path, monkeypatch)


def test_launcher_tolerates_delayed_marker_and_transient_scheduler_error(mock_cluster, tmp_path):
    threading.Timer(0.45, (tmp_path / "1.code-0").touch).start()
    assert mock_cluster.run_launcher(SchedulerCommandError, JobState(RUNNING), None) == 0
    assert mock_cluster.cancelled_job_ids == []


def test_launcher_times_out_without_exit_marker_or_scheduler_response(mock_cluster, capsys):
    assert mock_cluster.run_launcher(None) == 1
    assert mock_cluster.cancelled_job_ids == ["7"]
    assert "left the queue without finishing" in capsys.readouterr().err
    assert mock_cluster.run_launcher(JobState(RUNNING, "COMPLETING")) == 1
    with pytest.raises(UserError, match="has not responded"):
        mock_cluster.run_launcher(SchedulerCommandError)
    assert mock_cluster.run_launcher(JobState(DONE)) == 0


def test_submission_record_keeps_its_stored_keys(tmp_path):
    record_text = '{"program": "slurm.py", "folder": "q/a", "parts": [["7", 3, 2]], "log": "a.3.log"}'
    record_path = tmp_path / "record.json"
    record_path.write_text(record_text)
    submission = Submission.read(record_path)
    assert submission == Submission("slurm.py", "q/a", [SubmittedArray("7", 3, 2)], "a.3.log")
    assert submission.job_indices == [3, 4]
    submission.write(record_path)
    assert record_path.read_text() == record_text


def test_dry_run_prints_job_scripts_and_runs_no_stage(tmp_path):
    options = ["--dry-run", "--nj", 3, "--cmd", "slurm.py --mem 2G"]
    executed_stages, output = run_recipe(
        tmp_path / "work", *options, settings=["train.nodes=2", "train.gpus=4"], environment={"TOKEN": "secret"}
    )
    commands = [line for line in output.splitlines() if line.startswith("# Stage")]
    assert [command.removeprefix("# Stage ")[0] for command in commands] == list("112234567778")
    assert all(flag in commands[2] for flag in ("sbatch --mem=2G", "--array=1-3", "--dependency=afterok:"))
    assert all(flag in commands[6] for flag in ("--gres=gpu:4", "--nodes=2", "--cpus-per-task=16", "--mem=2G"))
    assert ["--gres=gpu:1" in command for command in commands[7:]] == [True, True, True, False, False]
    assert executed_stages == []
    assert "secret" not in output
    assert not (tmp_path / "work/download").exists()


# Prints the results for two signatures, then the number of compilations. Each has a start event and an end event.
KERNEL_SCRIPT = """
import sys, numba.core.event
from khumbu.base.jit import compile_kernel

@compile_kernel
def double_value(x):
    return 2 * x

with numba.core.event.install_recorder("numba:compile") as recorder:
    print(double_value(3), double_value(0.5), len(recorder.buffer) // 2)
"""


def test_concurrent_jobs_compile_each_kernel_signature_once(tmp_path):
    script_path = tmp_path / "job.py"
    script_path.write_text(KERNEL_SCRIPT)
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(REPOSITORY_ROOT / "src")}
    command = [sys.executable, script_path]
    processes = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(4)]
    outputs = [process.communicate()[0].split() for process in processes]
    assert {tuple(fields[:2]) for fields in outputs} == {(b"6", b"1.0")}
    assert sum(int(fields[2]) for fields in outputs) == 2


def test_read_only_installation_caches_kernels_in_user_cache_directory(tmp_path, monkeypatch):
    (tmp_path / "__pycache__").write_text("A regular file, so that even root cannot create this directory.")
    monkeypatch.setattr(jit, "PACKAGE_DIRECTORY", tmp_path)
    monkeypatch.setattr(jit._numba_config, "CACHE_DIR", "")
    assert jit._get_kernel_cache_directory.__wrapped__().parent == Path(os.environ["XDG_CACHE_HOME"], "khumbu")
