"""Exclusive lock on a work directory, owned by a running run.sh or by its queued or running scheduler jobs.

The lock never needs manual removal: it is released when its owner has exited, for whatever reason.
"""

import fcntl
import logging
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from khumbu.base.errors import UserError, format_truncated_list
from khumbu.base.files import remove_path
from khumbu.jobs.schedulers import FAILED, QUEUED, RUNNING, SCHEDULERS, JobState, SchedulerCommandError
from khumbu.jobs.submission import Submission

log = logging.getLogger(__name__)

LOCK_FILE = ".khumbu/lock"
SUBMISSIONS_DIRECTORY = ".khumbu/jobs"
_LOST_STATE = JobState(FAILED, "left the queue without finishing")


class RecordedSubmission(NamedTuple):
    """A submission that is recorded in a work directory, with the current states of its tasks."""

    experiment_name: str
    stage_index: int
    submission: Submission
    task_states: dict[int, JobState]
    """Keyed by job index."""


def get_submission_path(work_directory: Path, experiment_name: str, stage_index: int, chain_index: int = 0) -> Path:
    """Return the path of a submission's record. `chain_index` is its position in a `run.sh --submit` job chain."""
    return work_directory / SUBMISSIONS_DIRECTORY / f"{experiment_name}.{stage_index}.{chain_index:02d}.json"


def query_recorded_submissions(work_directory: Path) -> list[RecordedSubmission]:
    """Return the submissions that are recorded in `work_directory`, with the state of each task.

    A scheduler is queried once, and only if it has unfinished tasks. Raises SchedulerCommandError if that fails.
    """
    records = []
    unfinished_ids_by_launcher: dict[str, list[str]] = {}
    for record_path in sorted((work_directory / SUBMISSIONS_DIRECTORY).glob("*.json")):
        with suppress(FileNotFoundError):  # The launcher removes its record when all of its jobs have succeeded.
            submission = Submission.read(record_path)
            experiment_name, stage_field, _, _ = record_path.name.rsplit(".", 3)
            if not Path(submission.directory).is_relative_to(work_directory):
                continue  # A copy of a work directory does not own the original's jobs.
            task_states = dict.fromkeys(submission.job_indices, _LOST_STATE)
            records.append(RecordedSubmission(experiment_name, int(stage_field), submission, task_states))
            if submission.has_unfinished_tasks():
                unfinished_ids_by_launcher.setdefault(submission.launcher_name, []).extend(submission.job_ids)

    states_by_launcher = {
        launcher_name: SCHEDULERS[launcher_name].query_states(job_ids)
        for launcher_name, job_ids in unfinished_ids_by_launcher.items()
    }
    for record in records:
        scheduler_states = states_by_launcher.get(record.submission.launcher_name, {})
        record.task_states.update(record.submission.select_task_states(scheduler_states))
        record.task_states.update(record.submission.read_exit_states())
    return records


def _read_lock_owner(work_directory: Path) -> str:
    return (work_directory / LOCK_FILE).read_text(errors="replace").strip() or "the lock owner is still starting"


def _check_no_active_jobs(work_directory: Path) -> None:
    """Raise UserError if jobs that were submitted for `work_directory` are, or may be, queued or running."""
    try:
        records = query_recorded_submissions(work_directory)
    except SchedulerCommandError as error:
        raise UserError(
            f"{work_directory}: jobs were submitted for it ({_read_lock_owner(work_directory)}), and the query for "
            f"their states failed: {error}. If they have ended, remove {work_directory / SUBMISSIONS_DIRECTORY}."
        ) from error
    active_job_ids = []
    for record in records:
        if any(state.kind in (QUEUED, RUNNING) for state in record.task_states.values()):
            active_job_ids += record.submission.job_ids
    if active_job_ids:
        scheduler = records[0].submission.scheduler
        cancel_command = " ".join([scheduler.cancel_program, *active_job_ids])
        raise UserError(
            f"{work_directory}: the {scheduler.name} jobs {format_truncated_list(active_job_ids)} are using it "
            f"({_read_lock_owner(work_directory)}). Wait for them, cancel them with `{cancel_command}`, "
            "or specify another --work-dir."
        )


def acquire_lock(work_directory: Path, file_descriptor: int) -> None:
    """Lock `work_directory`, or raise UserError if another run or its scheduler jobs are using it.

    `file_descriptor` refers to LOCK_FILE and is inherited from run.sh. An flock belongs to the open file, so it is
    released when run.sh and its child processes have exited.
    """
    try:
        fcntl.flock(file_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(
            f"{work_directory}: another run is using it ({_read_lock_owner(work_directory)}). "
            "Wait for that run, or specify another --work-dir."
        ) from None
    except OSError:
        log.warning("%s: the file system does not support flock, so do not start a second run there.", work_directory)
    _check_no_active_jobs(work_directory)


def write_lock_owner(work_directory: Path) -> None:
    """Write the user, host, time and process group to the lock file, and remove earlier owners' submission records."""
    user = os.environ.get("USER") or f"user {os.getuid()}"  # In a container, the user ID may have no name.
    owner = f"{user} on {os.uname().nodename}, since {time.ctime()}, process group {os.getpgrp()}"
    (work_directory / LOCK_FILE).write_text(owner + "\n")
    remove_path(work_directory / SUBMISSIONS_DIRECTORY)


def is_locked(work_directory: Path) -> bool:
    """Return whether a running run.sh has locked `work_directory`. Scheduler jobs are not considered."""
    try:
        with (work_directory / LOCK_FILE).open() as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
