"""Entry point of a job script on a compute node: runs one job, writes its marker files, and requeues it if paused."""

from __future__ import annotations

import os
import re
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from khumbu.jobs.contract import Job, LaunchRequest
from khumbu.jobs.local import JobRunner
from khumbu.jobs.schedulers import SchedulerCommandError, run_scheduler_command

DEADLINE_VARIABLE = "KHUMBU_DEADLINE"
"""Environment variable with the Unix time by which a resumable job must save its state and exit."""
PAUSE_MARKER_VARIABLE = "KHUMBU_PAUSED"
"""Environment variable with the path of the file that a resumable job creates in order to be requeued."""
PORT_VARIABLE = "KHUMBU_PORT"
"""Environment variable with the rendezvous port of a multi-node job."""
_SIGNAL_DELAY_SECONDS = 0.5
"""Time to wait after the command fails, since the scheduler's SIGTERM may reach it before it reaches this process."""
_MIN_SAVE_SECONDS = 20
_MAX_SAVE_SECONDS = 300


def is_first_node() -> bool:
    """Return whether this process runs on node 0 of a multi-node job, or outside of a multi-node job."""
    return PORT_VARIABLE not in os.environ or os.environ["SLURM_NODEID"] == "0"


def get_deadline() -> float:
    """Return the Unix time by which a resumable job must save its state, or infinity if it has no time limit."""
    return float(os.environ.get(DEADLINE_VARIABLE, "inf"))


def get_rendezvous_port() -> int | None:
    """Return the free port on the first node of a multi-node job, or None outside of one."""
    return int(os.environ[PORT_VARIABLE]) if PORT_VARIABLE in os.environ else None


def write_pause_marker() -> None:
    """Create the marker file that causes this job to be requeued when its command exits."""
    Path(os.environ[PAUSE_MARKER_VARIABLE]).touch()


def has_pause_marker() -> bool:
    """Return whether a process of this job has called `write_pause_marker`."""
    return PAUSE_MARKER_VARIABLE in os.environ and Path(os.environ[PAUSE_MARKER_VARIABLE]).exists()


def parse_slurm_duration(text: str) -> int | None:
    """Return the seconds in Slurm's `[days-][hours:]minutes:seconds`, or None for other text, such as UNLIMITED."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text.strip())
    if match is None:
        return None
    days, hours, minutes, seconds = map(int, match.groups(default="0"))
    return days * 86400 + hours * 3600 + minutes * 60 + seconds


def _build_deadline_environment(job_id: str, pause_marker_path: Path) -> dict[str, str]:
    """Return the deadline and pause marker variables for a Slurm job, or none if its time limit is unknown.

    The deadline reserves a tenth of the remaining time for saving, clamped to [_MIN_SAVE_SECONDS, _MAX_SAVE_SECONDS].
    """
    try:
        output = run_scheduler_command("squeue", "--noheader", "--all", f"--jobs={job_id}", "-o%L")
    except SchedulerCommandError:
        return {}
    remaining_seconds = parse_slurm_duration(output)
    if not remaining_seconds:
        return {}
    save_seconds = min(max(remaining_seconds / 10, _MIN_SAVE_SECONDS), _MAX_SAVE_SECONDS)
    deadline = time.time() + remaining_seconds - save_seconds
    return {DEADLINE_VARIABLE: str(deadline), PAUSE_MARKER_VARIABLE: str(pause_marker_path)}


def _find_free_port() -> int:
    with socket.socket() as probe_socket:
        probe_socket.bind(("", 0))
        return probe_socket.getsockname()[1]


def _wrap_with_srun(job: Job) -> Job:
    """Return a job that runs the command of `job` on every node of the Slurm allocation."""
    srun_command = ["srun", "--export=ALL", "--kill-on-bad-exit=1"]
    if "SLURM_CPUS_PER_TASK" in os.environ:
        srun_command.append(f"--cpus-per-task={os.environ['SLURM_CPUS_PER_TASK']}")
    return job._replace(command=[*srun_command, *job.command])


def _was_preempted(job_id: str) -> bool:
    with suppress(SchedulerCommandError):
        job_description = run_scheduler_command("scontrol", "show", "job", job_id)
        return bool(re.search(r"\bPreemptTime=\d", job_description))
    return False


def _requeue_job(job_id: str) -> None:
    try:
        run_scheduler_command("scontrol", "requeue", job_id)
    except SchedulerCommandError as error:
        print(f"The job saved its state, but `scontrol requeue {job_id}` failed: {error}. Run again to resume.")


def _run_task(submission_directory: Path, options: dict[str, str], job: Job) -> int:
    """Run `job`, write its marker files to `submission_directory`, and return the exit code of the job script."""

    def get_marker_path(marker: str) -> Path:
        return submission_directory / f"{job.job_index}.{marker}"

    slurm_job_id = os.environ.get("SLURM_JOB_ID", "")
    is_resumable = bool(slurm_job_id) and options.get("resumable") == "true"
    is_multi_node = int(options.get("nodes", 1)) > 1
    thread_count = options.get("num_threads") or os.environ.get("SLURM_CPUS_ON_NODE") or os.environ.get("NSLOTS") or "1"
    environment_overrides = {"OMP_NUM_THREADS": thread_count}
    if is_resumable:
        environment_overrides |= _build_deadline_environment(slurm_job_id, get_marker_path("paused"))
    if is_multi_node:
        environment_overrides[PORT_VARIABLE] = str(_find_free_port())
        job = _wrap_with_srun(job)
    runner = JobRunner(environment_overrides)
    was_requeued = get_marker_path("started").exists()

    def handle_sigterm(*_: object) -> None:
        if is_multi_node:
            # Slurm signals the ranks directly. If srun received SIGTERM, it would kill them before they have saved.
            runner.is_stopped = True
        else:
            runner.stop()

    signal.signal(signal.SIGTERM, handle_sigterm)
    for stale_marker in "paused", "stopped":
        get_marker_path(stale_marker).unlink(missing_ok=True)
    get_marker_path("started").touch()
    exit_code = runner.run_job(job, append_log=was_requeued)
    if exit_code != 0:
        time.sleep(_SIGNAL_DELAY_SECONDS)

    was_stopped = runner.is_stopped and exit_code != 0
    if is_resumable and (get_marker_path("paused").exists() or (was_stopped and _was_preempted(slurm_job_id))):
        get_marker_path("stopped").touch()
        _requeue_job(slurm_job_id)
        return 1
    get_marker_path("stopped" if was_stopped else f"code-{exit_code}").touch()
    return 0 if exit_code == 0 else 1  # Grid Engine gives the exit codes 99 and 100 special meanings.


def main() -> None:
    """Run one job. Arguments: `SUBMISSION_DIRECTORY [--NAME=VALUE]... JOB_INDEX INDEX_VARIABLE LOG COMMAND...`."""
    submission_directory, *remaining_arguments = sys.argv[1:]
    options = {}
    while remaining_arguments[0].startswith("--"):
        name, _, value = remaining_arguments.pop(0)[2:].partition("=")
        options[name] = value
    job_index, index_variable, *argument_templates = remaining_arguments
    request = LaunchRequest(
        options={},
        scheduler_flags=[],
        index_variable=index_variable,
        job_indices=range(0),
        argument_templates=argument_templates,
    )
    sys.exit(_run_task(Path(submission_directory), options, request.build_job(int(job_index))))
