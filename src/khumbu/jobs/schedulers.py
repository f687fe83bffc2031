"""Submission flags and job state queries for Slurm and Grid Engine, as documented in each scheduler's manual."""

from __future__ import annotations

import os
import re
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

QUEUED = "queued"
RUNNING = "running"
DONE = "done"
FAILED = "failed"
DEFAULT_MAX_ARRAY_SIZE = 1000
"""The limit on tasks per job array that is assumed if the scheduler's limit is unknown. It is Slurm's default."""
_UNLIMITED_ARRAY_SIZE = 1 << 30
_COMMAND_TIMEOUT_SECONDS = 60


class SchedulerCommandError(Exception):
    """A scheduler command failed or timed out. The scheduler's jobs may still be running."""


class JobState(NamedTuple):
    """The state of one task, in terms that are common to all schedulers."""

    kind: str
    """QUEUED, RUNNING, DONE or FAILED."""
    detail: str = ""
    """For FAILED, a phrase such as `was cancelled`. Otherwise the scheduler's state name or pending reason."""


class ResourceRequest(NamedTuple):
    """The parameters of one submission that do not come from the rules of the queue config."""

    job_name: str
    output_path: Path
    task_count: int
    """Size of the job array, or 0 for a job that is not an array."""
    max_concurrent_tasks: int
    """0 for no limit."""
    node_count: int
    after_ok_ids: Sequence[str]
    """IDs of the jobs that must succeed before this one starts."""
    after_any_ids: Sequence[str]
    """IDs of the jobs that must end, with any exit code, before this one starts."""


def run_scheduler_command(*command: str) -> str:
    """Run a scheduler command and return its stdout. Raises SchedulerCommandError if it fails or times out.

    The user's SQUEUE_* and SCANCEL_* environment variables are removed, since they change the commands' defaults.
    """
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=_COMMAND_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SchedulerCommandError(str(error)) from error
    if result.returncode:
        raise SchedulerCommandError((result.stderr + result.stdout).strip())
    return result.stdout


class Scheduler(ABC):
    """Interface to the command-line tools of a cluster scheduler."""

    name: str
    launcher_name: str
    config_file_name: str
    task_id_variable: str
    """The environment variable that contains a task's ID within its job array."""
    cancel_program: str
    signals_before_kill: bool
    """Whether a cancelled task receives SIGTERM, and so has time to save its state, before it is killed."""

    @abstractmethod
    def build_flags(self, resources: ResourceRequest) -> list[str]:
        """Return the flags of the submit command that request `resources`."""

    @abstractmethod
    def query_max_array_size(self) -> int:
        """Return the maximum number of tasks in one job array."""

    @abstractmethod
    def query_states(self, job_ids: Sequence[str]) -> dict[tuple[str, int], JobState]:
        """Return the states of the tasks of `job_ids` that the scheduler still lists, keyed by job ID and task ID.

        A job that is not an array has task ID 1.
        """

    def cancel_jobs(self, job_ids: Sequence[str]) -> None:
        """Cancel all tasks of `job_ids`."""
        run_scheduler_command(self.cancel_program, *job_ids)


def _parse_slurm_task_ids(task_field: str) -> list[int]:
    """Return the task IDs in squeue's %K field, or `[1]` for a job that is not an array.

    Tasks that were cancelled before they started are listed together, as in `3-5,7%2`.
    """
    task_ids: list[int] = []
    id_ranges = re.findall(r"(\d+)(?:-(\d+))?", task_field.partition("%")[0])
    for first_id, last_id in id_ranges:
        task_ids += range(int(first_id), int(last_id or first_id) + 1)
    return task_ids if id_ranges else [1]


class Slurm(Scheduler):
    """Slurm, through sbatch, squeue, scontrol and scancel."""

    name = "Slurm"
    launcher_name = "slurm.py"
    config_file_name = "slurm.conf"
    task_id_variable = "SLURM_ARRAY_TASK_ID"
    cancel_program = "scancel"
    signals_before_kill = True

    _FAILURE_DETAIL_BY_STATE = {  # noqa: RUF012
        "BOOT_FAIL": "could not be started by its node",
        "CANCELLED": "was cancelled",
        "DEADLINE": "passed its deadline",
        "FAILED": "failed",
        "NODE_FAIL": "was terminated by a node failure",
        "OUT_OF_MEMORY": "ran out of memory (raise --mem)",
        "PREEMPTED": "was preempted",
        "SPECIAL_EXIT": "is held after a special exit",
        "TIMEOUT": "reached its time limit (raise --time)",
    }
    _PENDING_STATES = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "REVOKED")
    _PERMANENT_PENDING_REASON_PATTERN = re.compile(
        r"DependencyNeverSatisfied|BadConstraints|Invalid(Account|QOS)|Partition(TimeLimit|Config)"
        r"|(Assoc|QOS)Max\w*Per(Job|Node)\w*|.*requeued.held"
    )
    """Pending reasons with which a job would stay in the queue indefinitely."""

    def build_flags(self, resources: ResourceRequest) -> list[str]:
        flags = ["--parsable", f"--job-name={resources.job_name}", "--requeue", "--open-mode=append"]
        escaped_output_path = str(resources.output_path).replace("%", "%%")
        flags.append(f"--output={escaped_output_path}")
        if resources.task_count:
            array_flag = f"--array=1-{resources.task_count}"
            if resources.max_concurrent_tasks:
                array_flag += f"%{resources.max_concurrent_tasks}"
            flags.append(array_flag)
        if resources.node_count > 1:
            flags += [f"--nodes={resources.node_count}", f"--ntasks={resources.node_count}", "--ntasks-per-node=1"]
        dependencies = []
        if resources.after_ok_ids:
            dependencies.append(":".join(["afterok", *resources.after_ok_ids]))
        if resources.after_any_ids:
            dependencies.append(":".join(["afterany", *resources.after_any_ids]))
        if dependencies:
            flags += [f"--dependency={','.join(dependencies)}", "--kill-on-invalid-dep=yes"]
        return flags

    def query_max_array_size(self) -> int:
        config_text = run_scheduler_command("scontrol", "show", "config")
        max_array_size = DEFAULT_MAX_ARRAY_SIZE
        if match := re.search(r"MaxArraySize\s*=\s*(\d+)", config_text):
            max_array_size = int(match[1]) - 1  # Task IDs start at 1, and must be less than MaxArraySize.
        max_task_count = _UNLIMITED_ARRAY_SIZE
        if match := re.search(r"max_array_tasks=(\d+)", config_text):
            max_task_count = int(match[1])
        return max(0, min(max_array_size, max_task_count))

    def _convert_state(self, state_name: str, reason: str) -> JobState:
        """Return the JobState for squeue's state (%T) and reason (%r) fields."""
        if state_name in self._FAILURE_DETAIL_BY_STATE:
            return JobState(FAILED, self._FAILURE_DETAIL_BY_STATE[state_name])
        if state_name in self._PENDING_STATES:
            if self._PERMANENT_PENDING_REASON_PATTERN.fullmatch(reason):
                return JobState(FAILED, f"can never start ({reason})")
            return JobState(QUEUED, reason)
        return JobState(DONE if state_name == "COMPLETED" else RUNNING, state_name)

    def query_states(self, job_ids: Sequence[str]) -> dict[tuple[str, int], JobState]:
        jobs_flag = f"--jobs={','.join(job_ids)}"
        try:
            output = run_scheduler_command(
                "squeue", "--noheader", "--all", "--array", "--states=all", jobs_flag, "-o%F|%K|%T|%r"
            )
        except SchedulerCommandError as error:
            if "Invalid job id" in str(error):
                return {}
            raise
        states = {}
        for line in output.splitlines():
            if line.count("|") < 3:
                continue
            job_id, task_field, state_name, reason = line.split("|", 3)
            state = self._convert_state(state_name, reason)
            for task_id in _parse_slurm_task_ids(task_field):
                states[job_id, task_id] = state
        return states


class GridEngine(Scheduler):
    """Grid Engine, through qsub, qstat, qconf and qdel."""

    name = "Grid Engine"
    launcher_name = "sge.py"
    config_file_name = "queue.conf"
    task_id_variable = "SGE_TASK_ID"
    cancel_program = "qdel"
    signals_before_kill = False

    def build_flags(self, resources: ResourceRequest) -> list[str]:
        # qsub interprets special characters in the path of -o, so the job script redirects its output instead.
        flags = ["-terse", "-N", resources.job_name, "-o", os.devnull, "-j", "y", "-S", "/bin/bash", "-r", "y"]
        if resources.task_count:
            flags += ["-t", f"1-{resources.task_count}"]
            if resources.max_concurrent_tasks:
                flags += ["-tc", str(resources.max_concurrent_tasks)]
        # -hold_jid releases a job even if a dependency failed, so each job of a chain checks its predecessor itself.
        dependency_ids = [*resources.after_ok_ids, *resources.after_any_ids]
        if dependency_ids:
            flags += ["-hold_jid", ",".join(dependency_ids)]
        return flags

    def query_max_array_size(self) -> int:
        match = re.search(r"max_aj_tasks\s+([1-9]\d*)", run_scheduler_command("qconf", "-sconf"))
        return int(match[1]) if match else _UNLIMITED_ARRAY_SIZE

    def _convert_state(self, state_code: str) -> JobState:
        """Return the JobState for a qstat state code, such as `qw` or `Eqw`."""
        if "E" in state_code:
            return JobState(FAILED, f"is in the error state {state_code}")
        if "d" in state_code:
            return JobState(FAILED, "was cancelled")
        return JobState(QUEUED if "q" in state_code else RUNNING, state_code)

    def query_states(self, job_ids: Sequence[str]) -> dict[tuple[str, int], JobState]:
        output = run_scheduler_command("qstat", "-xml", "-g", "d", "-u", "*")
        try:
            root_element = ElementTree.fromstring(output)
        except ElementTree.ParseError as error:
            raise SchedulerCommandError(f"the output of qstat is not valid XML ({error})") from error
        states = {}
        for job_element in root_element.iter("job_list"):
            job_id = job_element.findtext("JB_job_number", "")
            if job_id in job_ids:
                task_id = int(job_element.findtext("tasks") or 1)
                states[job_id, task_id] = self._convert_state(job_element.findtext("state", ""))
        return states


SCHEDULERS = {scheduler.launcher_name: scheduler for scheduler in (Slurm(), GridEngine())}
