"""Submission of a launch request to a scheduler, and the record that lets other processes track its jobs."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from khumbu.base.errors import UserError
from khumbu.base.paths import PACKAGE_DIRECTORY
from khumbu.jobs.contract import LaunchRequest
from khumbu.jobs.queue_config import build_submit_command
from khumbu.jobs.schedulers import (
    DEFAULT_MAX_ARRAY_SIZE,
    DONE,
    FAILED,
    SCHEDULERS,
    JobState,
    ResourceRequest,
    Scheduler,
    SchedulerCommandError,
)

_EXPORTED_VARIABLE_PATTERN = re.compile(
    r"(PYTHON|LD_LIBRARY_)?PATH|HOME|LANG|LC_\w+|KHUMBU_(PYTHON|RECIPE_DIR)|NUMBA_CACHE_DIR|XDG_CACHE_HOME"
    r"|HF_(HOME|HUB_CACHE|HUB_OFFLINE)|SLURM_CONF|(NCCL|GLOO)_(SOCKET_IFNAME|DEBUG|IB_\w+)"
)
"""Environment variables that the job script exports, since site configs often export only PATH.

The script is stored on a shared file system, so this must not match a variable that could contain a secret.
"""
_PARENT_JOB_VARIABLE_PATTERN = re.compile(
    r"SLURM_(?!CONF|CLUSTERS$|JWT$|HINT$|UMASK$)\w+|SGE_TASK_\w+|NSLOTS|SBATCH_(ARRAY_INX|WAIT)"
)
"""Environment variables that are unset for the submit command.

If run.sh is itself a job, `sbatch` would otherwise propagate that job's task ID and resources to the new job.
"""
_TASK_BOOTSTRAP_CODE = "import sys; sys.path.insert(0, sys.argv.pop(1)); from khumbu.jobs.task import main; main()"
_TASK_OPTIONS = ("num_threads", "nodes", "resumable")
"""Launcher options that the job script passes to `khumbu.jobs.task.main`."""
_MAX_SUBMIT_ATTEMPTS = 4
_RETRY_DELAY_SECONDS = 10
_RETRYABLE_ERROR_PATTERN = re.compile(
    r"Unable to contact slurm controller|temporarily unable|unable to contact qmaster|unable to send", re.IGNORECASE
)
"""Submission errors after which no job has been created, so that a retry cannot submit a duplicate."""


class SubmittedArray(NamedTuple):
    """One scheduler job, whose task IDs 1 to `task_count` run consecutive job indices from `first_job_index`."""

    job_id: str
    first_job_index: int
    task_count: int

    @property
    def job_indices(self) -> range:
        return range(self.first_job_index, self.first_job_index + self.task_count)


class Submission(NamedTuple):
    """The scheduler jobs that were submitted for one launch request."""

    launcher_name: str
    directory: str
    """Contains the job script, its output and the marker files.

    The task with job index N creates `N.started`, and then either `N.code-C` for exit code C or `N.stopped`.
    """
    arrays: list[SubmittedArray]
    first_log_path: str

    @property
    def scheduler(self) -> Scheduler:
        return SCHEDULERS[self.launcher_name]

    @property
    def job_ids(self) -> list[str]:
        return [array.job_id for array in self.arrays]

    @property
    def job_indices(self) -> list[int]:
        return [job_index for array in self.arrays for job_index in array.job_indices]

    def read_markers(self) -> dict[str, set[int]]:
        """Return the job indices that have each type of marker file, such as `{"started": {1, 2}, "code-0": {1}}`."""
        if not Path(self.directory).is_dir():
            return {}
        indices_by_marker: dict[str, set[int]] = {}
        for file_name in os.listdir(self.directory):  # noqa: PTH208
            index_field, _, marker = file_name.partition(".")
            if index_field.isdecimal():
                indices_by_marker.setdefault(marker, set()).add(int(index_field))
        return indices_by_marker

    def read_exit_states(self) -> dict[int, JobState]:
        """Return the state of each task that has an exit code marker, keyed by job index. Stopped tasks have none."""
        states = {}
        for marker, job_indices in self.read_markers().items():
            if not marker.startswith("code-"):
                continue
            exit_code = marker.removeprefix("code-")
            state = JobState(DONE) if exit_code == "0" else JobState(FAILED, f"ended with code {exit_code}")
            states.update(dict.fromkeys(job_indices, state))
        return states

    def has_unfinished_tasks(self) -> bool:
        """Return whether any task has no exit code marker."""
        return len(self.read_exit_states()) < len(self.job_indices)

    def select_task_states(self, states_by_task: dict[tuple[str, int], JobState]) -> dict[int, JobState]:
        """Return this submission's entries in the result of `Scheduler.query_states`, keyed by job index."""
        states = {}
        for array in self.arrays:
            for task_id, job_index in enumerate(array.job_indices, 1):
                if (array.job_id, task_id) in states_by_task:
                    states[job_index] = states_by_task[array.job_id, task_id]
        return states

    def cancel(self) -> None:
        """Cancel all jobs. Scheduler errors are ignored, since they also occur for jobs that have already ended."""
        with suppress(SchedulerCommandError):
            self.scheduler.cancel_jobs(self.job_ids)

    def write(self, path: Path) -> None:
        """Write the submission record to `path` atomically, as JSON."""
        record = {
            "program": self.launcher_name,
            "folder": self.directory,
            "parts": self.arrays,
            "log": self.first_log_path,
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(".partial")
        temporary_path.write_text(json.dumps(record))
        temporary_path.replace(path)

    @classmethod
    def read(cls, path: Path) -> Submission:
        """Read the submission record at `path`."""
        record = json.loads(path.read_text())
        arrays = [SubmittedArray(*fields) for fields in record["parts"]]
        return cls(record["program"], record["folder"], arrays, record["log"])


class JobScript:
    """Builds the job script and the submit commands for a launch request, and submits them."""

    def __init__(self, scheduler: Scheduler, request: LaunchRequest) -> None:
        self.scheduler = scheduler
        self.request = request
        self.base_command, self.options = build_submit_command(
            scheduler.config_file_name, request.options, request.scheduler_flags
        )
        self.node_count = int(self.options.get("nodes", 1))
        if self.node_count > 1 and scheduler.launcher_name != "slurm.py":
            raise UserError(f"A multi-node job requires Slurm, got --nodes {self.node_count}. Set train.nodes to 1.")
        log_template = request.argument_templates[0]
        log_path = Path(log_template.replace(request.index_variable, "")).absolute()
        log_stem = log_path.name.removesuffix(".log").strip(".")
        self.job_name = "khumbu-" + re.sub(r"[^\w.-]+", "-", log_stem, flags=re.ASCII)
        self.directory = log_path.parent / "q" / f"{self.job_name}.{uuid.uuid4().hex[:8]}"

    def render_script(self) -> str:
        """Return the text of the job script. Its only argument is the offset from task ID to job index."""
        exported_names = sorted(filter(_EXPORTED_VARIABLE_PATTERN.fullmatch, os.environ))
        task_command = [sys.executable, "-c", _TASK_BOOTSTRAP_CODE, str(PACKAGE_DIRECTORY.parent), str(self.directory)]
        task_command += [f"--{name}={self.options[name]}" for name in _TASK_OPTIONS if name in self.options]
        job_arguments = [self.request.index_variable, *self.request.argument_templates]
        lines = [
            "#!/bin/bash",
            f"exec >>{shlex.quote(str(self.directory / 'output'))} 2>&1",
            f"cd {shlex.quote(str(Path.cwd()))} || exit 1",
            f"task_id=${{{self.scheduler.task_id_variable}:-1}}",
            # Grid Engine sets the task ID to "undefined" for a job that is not an array.
            "job_index=$((${task_id/undefined/1} + $1))",
            *(f"export {name}={shlex.quote(os.environ[name])}" for name in exported_names),
            "[[ ! -f path.sh ]] || . ./path.sh",
            f'exec {shlex.join(task_command)} "$job_index" {shlex.join(job_arguments)}',
        ]
        return "\n".join(lines) + "\n"

    def build_command(
        self, first_job_index: int, task_count: int, after_ok_ids: Sequence[str], after_any_ids: Sequence[str] = ()
    ) -> str:
        """Return the shell command that submits `task_count` consecutive job indices from `first_job_index`.

        The tasks start after the jobs `after_ok_ids` have succeeded and the jobs `after_any_ids` have ended. Task IDs
        always start at 1, so the job script receives the offset to the job index as its argument.
        """
        resources = ResourceRequest(
            job_name=self.job_name,
            output_path=self.directory / "output",
            task_count=task_count if task_count > 1 else 0,
            max_concurrent_tasks=int(self.options.get("max_jobs_run", 0)),
            node_count=self.node_count,
            after_ok_ids=after_ok_ids,
            after_any_ids=after_any_ids,
        )
        arguments = [
            *self.request.scheduler_flags,
            *self.scheduler.build_flags(resources),
            str(self.directory / "job.sh"),
            str(first_job_index - 1),
        ]
        return f"{self.base_command} {shlex.join(arguments)}"

    def _run_submit_command(self, command: str) -> str:
        """Run `command`, retrying transient errors, and return the job ID.

        As in Kaldi, the command runs in a shell, so that a queue config can use variables and quoting.
        """
        environment = {
            name: value for name, value in os.environ.items() if not _PARENT_JOB_VARIABLE_PATTERN.fullmatch(name)
        }
        for attempt_number in range(1, _MAX_SUBMIT_ATTEMPTS + 1):
            result = subprocess.run(
                ["bash", "-fc", command], env=environment, capture_output=True, text=True, start_new_session=True
            )
            job_id_match = re.search(r"^(?:Submitted batch job )?(\d+)\b", result.stdout, re.MULTILINE)
            if result.returncode == 0 and job_id_match:
                return job_id_match[1]
            output = (result.stderr + result.stdout).strip()
            if attempt_number == _MAX_SUBMIT_ATTEMPTS or not _RETRYABLE_ERROR_PATTERN.search(output):
                break
            time.sleep(_RETRY_DELAY_SECONDS)
        raise UserError(f"{self.scheduler.name} rejected the job: {output}\nThe command was: {command}")

    def _get_max_array_size(self) -> int:
        """Return the maximum number of tasks per array. The scheduler is queried only if there are several jobs."""
        if len(self.request.job_indices) <= 1:
            return 1
        try:
            return max(1, self.scheduler.query_max_array_size())
        except SchedulerCommandError:
            return DEFAULT_MAX_ARRAY_SIZE

    def submit(self, after_ok_ids: Sequence[str] = ()) -> Submission:
        """Write the job script, and submit it as one or more arrays that fit the scheduler's array size limit.

        The tasks start after the jobs `after_ok_ids` have succeeded. On any error, the arrays that were already
        submitted are cancelled.
        """
        job_indices = self.request.job_indices
        max_array_size = self._get_max_array_size()
        self.directory.mkdir(parents=True)
        (self.directory / "job.sh").write_text(self.render_script(), "utf-8", "surrogateescape")
        first_log_path = self.request.build_job(job_indices[0]).log_path.absolute()
        submission = Submission(self.scheduler.launcher_name, str(self.directory), [], str(first_log_path))
        try:
            for first_job_index in job_indices[::max_array_size]:
                task_count = min(max_array_size, job_indices[-1] + 1 - first_job_index)
                # The scheduler limits concurrency per array, so with --max-jobs-run the arrays run sequentially.
                after_any_ids = submission.job_ids[-1:] if "max_jobs_run" in self.options else []
                command = self.build_command(first_job_index, task_count, after_ok_ids, after_any_ids)
                job_id = self._run_submit_command(command)
                submission.arrays.append(SubmittedArray(job_id, first_job_index, task_count))
        except BaseException:
            if submission.arrays:
                submission.cancel()
            shutil.rmtree(self.directory, ignore_errors=True)
            raise
        return submission
