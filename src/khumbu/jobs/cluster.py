"""The slurm.py and sge.py launchers: submit jobs to a scheduler and wait until all of them have ended."""

from __future__ import annotations

import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

from khumbu.base.errors import UserError
from khumbu.jobs.contract import LaunchRequest, format_failure_report
from khumbu.jobs.schedulers import DONE, FAILED, QUEUED, RUNNING, JobState, Scheduler, SchedulerCommandError
from khumbu.jobs.submission import JobScript, Submission

USAGE = """\
Usage: {launcher_name} [options] [JOB=1:N] LOG command...

Runs the command on {scheduler_name} once for each job index, which replaces JOB in LOG and in the command, and waits
for all jobs.
  --config FILE      maps options to scheduler flags (default: conf/{config_file_name}, or else khumbu's built-in copy)
  --mem 4G, --num-threads N, --gpu N, --time H:MM:SS, and any other option that the config defines
  --max-jobs-run N   maximum number of concurrent jobs
  -x VALUE           an option with a single dash is passed to the scheduler unchanged

Example: {launcher_name} --mem 2G JOB=1:4 log/count.JOB.log wc -l text.JOB"""

MARKER_POLL_SECONDS = 0.25
"""Interval between reads of the tasks' marker files, which put no load on the scheduler."""
SCHEDULER_POLL_SECONDS = 10
"""Interval between queries to the scheduler."""
MARKER_TIMEOUT_SECONDS = 45
"""Maximum delay before a marker file is visible on a shared file system, after the scheduler has finished its task."""
SCHEDULER_TIMEOUT_SECONDS = 1800
"""Timeout for a scheduler that does not respond, and for a task that is stuck in the COMPLETING state."""
SHUTDOWN_TIMEOUT_SECONDS = 60
"""Timeout for cancelled tasks to save their state and exit."""
_SCRIPT_OUTPUT_TAIL_LINE_COUNT = 3
_LOST_STATE = JobState(FAILED, "left the queue without finishing, so it was cancelled, killed or lost")


class _JobMonitor:
    """Determines the final state of each task of a submission from its marker files and from the scheduler."""

    def __init__(self, submission: Submission) -> None:
        self.submission = submission
        self.scheduler = submission.scheduler
        self.final_states: dict[int, JobState] = {}
        self._scheduler_states: dict[int, JobState] = {}
        # By job index, the time of the first query that found the task ended or completing.
        self._end_times: dict[int, float] = {}
        self._last_query_time = time.monotonic()
        self._last_response_time = self._last_query_time
        self._printed_messages: set[str] = set()

    def _print_once(self, message: str) -> None:
        if message not in self._printed_messages:
            self._printed_messages.add(message)
            print(f"{self.scheduler.launcher_name}: {message}", file=sys.stderr, flush=True)

    def _query_scheduler(self) -> None:
        """Update the task states from the scheduler. Query errors are tolerated for SCHEDULER_TIMEOUT_SECONDS."""
        self._last_query_time = time.monotonic()
        try:
            states_by_task = self.scheduler.query_states(self.submission.job_ids)
        except SchedulerCommandError as error:
            self._print_once(f"{self.scheduler.name} is not responding; retrying: {error}")
            if self._last_query_time - self._last_response_time > SCHEDULER_TIMEOUT_SECONDS:
                timeout_minutes = SCHEDULER_TIMEOUT_SECONDS // 60
                raise UserError(f"{self.scheduler.name} has not responded for {timeout_minutes} minutes.") from error
            return
        self._last_response_time = self._last_query_time
        self._scheduler_states = self.submission.select_task_states(states_by_task)

        started_indices = self.submission.read_markers().get("started", set())
        for job_index in set(self.submission.job_indices) - self.final_states.keys():
            state = self._scheduler_states.get(job_index, JobState(DONE))
            if state.kind == DONE or state.detail == "COMPLETING":
                self._end_times.setdefault(job_index, self._last_query_time)
            else:
                self._end_times.pop(job_index, None)
            if state.kind == FAILED:
                self.final_states[job_index] = state
            elif state.kind == QUEUED and job_index in started_indices:
                self._print_once(f"job {job_index} was requeued and will run again.")

        pending_reasons = {state.detail for state in self._scheduler_states.values() if state.kind == QUEUED}
        if pending_reasons and not started_indices:
            self._print_once(f"job {self.submission.job_ids[0]} is waiting in the queue ({min(pending_reasons)}).")

    def poll_states(self) -> bool:
        """Update `final_states`, and return whether every task has a final state."""
        if time.monotonic() - self._last_query_time >= SCHEDULER_POLL_SECONDS:
            self._query_scheduler()
        self.final_states.update(self.submission.read_exit_states())
        # A task that has ended without an exit marker gets its final state after a timeout.
        for job_index, end_time in self._end_times.items():
            state = self._scheduler_states.get(job_index)
            is_completing = state is not None and state.kind == RUNNING
            timeout_seconds = SCHEDULER_TIMEOUT_SECONDS if is_completing else MARKER_TIMEOUT_SECONDS
            if time.monotonic() - end_time > timeout_seconds:
                final_state = state if state is not None and state.kind == DONE else _LOST_STATE
                self.final_states.setdefault(job_index, final_state)
        return len(self.final_states) == len(self.submission.job_indices)

    def wait_for_shutdown(self) -> None:
        """Wait until the cancelled tasks have exited, so that no new run uses files that they are still saving."""
        if not self.scheduler.signals_before_kill:
            return
        deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            markers = self.submission.read_markers()
            ended_indices = markers.get("stopped", set()) | self.submission.read_exit_states().keys()
            if markers.get("started", set()) <= ended_indices:
                return
            time.sleep(MARKER_POLL_SECONDS)


def _install_interrupt_handlers() -> threading.Event:
    """Return an event that is set on SIGINT, SIGTERM or SIGHUP. An ignored SIGHUP, as under nohup, stays ignored."""
    interrupt_event = threading.Event()
    for signal_number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, lambda *_: interrupt_event.set())
    return interrupt_event


def _read_script_output_tail(submission: Submission) -> list[str]:
    """Return the last lines that the job script itself printed, such as errors from path.sh."""
    output_path = Path(submission.directory, "output")
    if not output_path.exists():
        return []
    lines = output_path.read_text(errors="replace").strip().splitlines()
    return lines[-_SCRIPT_OUTPUT_TAIL_LINE_COUNT:]


def run_cluster_jobs(scheduler: Scheduler, request: LaunchRequest) -> int:
    """Submit the jobs of `request` and wait for them. Return 0 on success, 1 if any failed, or 130 if interrupted.

    If KHUMBU_JOB_RECORD is set, the submission record is written to that path, and removed when all jobs succeed.
    """
    interrupt_event = _install_interrupt_handlers()
    submission = JobScript(scheduler, request).submit()
    monitor = _JobMonitor(submission)
    record_path = os.environ.get("KHUMBU_JOB_RECORD")
    try:
        if record_path:
            submission.write(Path(record_path))
        while not monitor.poll_states() and not interrupt_event.is_set():
            time.sleep(MARKER_POLL_SECONDS)
    finally:
        if submission.has_unfinished_tasks():
            submission.cancel()  # A held or stuck task must not start later.

    failures = {job_index: state.detail for job_index, state in monitor.final_states.items() if state.kind == FAILED}
    if failures:
        output_lines = _read_script_output_tail(submission)
        report = format_failure_report(scheduler.launcher_name, request, failures)
        print(*output_lines, report, sep="\n", file=sys.stderr)
    if interrupt_event.is_set():
        monitor.wait_for_shutdown()
        print(f"{scheduler.launcher_name}: interrupted; the jobs were cancelled.", file=sys.stderr)
        return 130
    if failures:
        return 1
    shutil.rmtree(submission.directory, ignore_errors=True)
    if record_path:
        Path(record_path).unlink()
    return 0
