"""Kaldi's launcher interface, `CMD [options] [JOB=1:N] LOG command...`: argument parsing and the log format.

All launchers implement it. They import only the standard library, so that they run on any Python from 3.9 on.
"""

from __future__ import annotations

import re
import shlex
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from khumbu.base.errors import DISK_FULL_MESSAGE, UserError, format_truncated_list

MAX_JOB_INDEX = 1_000_000
_LOG_TAIL_LINE_COUNT = 12
_LOG_TAIL_BYTES = 32768
_MIN_FREE_DISK_BYTES = 1 << 20
_JOB_RANGE_PATTERN = re.compile(r"([A-Za-z_]\w*)=(\d{1,99})(?::(\d{1,99}))?")
_POSITIVE_INTEGER_OPTIONS = ("max_jobs_run", "num_threads", "nodes")
_VALUE_COUNT_BY_SCHEDULER_FLAG = {"-V": 0, "-pe": 2}
"""Number of values that follow a scheduler flag. Flags that are not listed take one."""


class Job(NamedTuple):
    """One job of a request, with its index substituted into the log path and the command."""

    log_path: Path
    command: list[str]
    job_index: int


class LaunchRequest(NamedTuple):
    """The parsed command line of a launcher."""

    options: dict[str, str]
    """Values of the double-dash options, keyed by their names in a queue config, such as `num_threads`."""
    scheduler_flags: list[str]
    """Single-dash options and their values, which are passed to the scheduler unchanged."""
    index_variable: str
    """The placeholder for the job index, such as `JOB`. Empty if no job range was specified."""
    job_indices: range
    argument_templates: list[str]
    """The log path followed by the command, before `index_variable` is substituted."""

    def build_job(self, job_index: int) -> Job:
        """Return the job in whose log path and command `index_variable` is replaced by `job_index`."""
        arguments = self.argument_templates
        if self.index_variable:
            arguments = [template.replace(self.index_variable, str(job_index)) for template in arguments]
        log_path, *command = arguments
        return Job(Path(log_path), command, job_index)


def _parse_job_range(range_match: re.Match[str]) -> tuple[str, range]:
    """Return the index variable and the job indices of an argument such as `JOB=1:4` or `JOB=3`."""
    argument = range_match[0]
    index_variable = range_match[1]
    first_index = int(range_match[2])
    last_index = int(range_match[3] or range_match[2])
    if not 1 <= first_index <= last_index:
        raise UserError(f"{argument} is not a valid job range. Use {index_variable}=1:N.")
    if last_index > MAX_JOB_INDEX:
        raise UserError(f"{argument} exceeds the maximum job index, {MAX_JOB_INDEX:,}. Use fewer jobs.")
    return index_variable, range(first_index, last_index + 1)


def parse_launcher_arguments(arguments: Sequence[str]) -> LaunchRequest:
    """Parse and validate `[options] [JOB=1:N] LOG command...`."""
    options = {}
    scheduler_flags = []
    index_variable = ""
    job_indices = range(1, 2)
    remaining_arguments = list(arguments)
    while remaining_arguments:
        argument = remaining_arguments[0]
        consumed_count = 1
        if range_match := _JOB_RANGE_PATTERN.fullmatch(argument):
            index_variable, job_indices = _parse_job_range(range_match)
        elif argument.startswith("--"):
            name, separator, value = argument[2:].partition("=")
            if not separator:
                value = remaining_arguments[1] if len(remaining_arguments) > 1 else ""
                consumed_count += 1
            options[name.replace("-", "_")] = value
        elif argument.startswith("-"):
            consumed_count += _VALUE_COUNT_BY_SCHEDULER_FLAG.get(argument, 1)
            scheduler_flags += remaining_arguments[:consumed_count]
        else:
            break
        del remaining_arguments[:consumed_count]

    if len(remaining_arguments) < 2:
        raise UserError("Expected [options] [JOB=1:N] LOG command... See --help.")
    for name in _POSITIVE_INTEGER_OPTIONS:
        if not re.fullmatch(r"[1-9]\d*", options.get(name, "1")):
            raise UserError(f"{format_option_flag(name)} must be a positive integer, got {options[name]}.")
    log_template = remaining_arguments[0]
    if len(job_indices) > 1 and index_variable not in log_template:
        raise UserError(f"All jobs would write to the same log file. Include {index_variable} in {log_template}.")
    return LaunchRequest(options, scheduler_flags, index_variable, job_indices, remaining_arguments)


def format_option_flag(option_name: str) -> str:
    """Return the command-line flag of an option, such as `--num-threads` for `num_threads`."""
    return "--" + option_name.replace("_", "-")


def write_log_header(job: Job, hostname: str, append: bool = False) -> None:
    """Write the job's shell-quoted command, start time, host and working directory to its log.

    The log is truncated first unless `append` is true, as it is for a requeued job.
    """
    job.log_path.parent.mkdir(parents=True, exist_ok=True)
    mode = "a" if append else "w"
    with job.log_path.open(mode, encoding="utf-8", errors="surrogateescape") as log_file:
        log_file.write(f"# {shlex.join(job.command)}\n# Started at {time.ctime()} on {hostname} in {Path.cwd()}\n#\n")


def format_log_footer(exit_code: int, elapsed_seconds: float) -> str:
    """Return the last line of a job's log, in Kaldi's format."""
    return f"# Ended (code {exit_code}) at {time.ctime()}, elapsed time {elapsed_seconds:.0f} seconds\n"


def read_log_tail(log_path: Path) -> str:
    """Return the last output lines of the most recent run in a log, or only its `Error: ...` message if it has one."""
    if not log_path.is_file():
        return ""
    with log_path.open("rb") as log_file:
        log_file.seek(max(0, log_path.stat().st_size - _LOG_TAIL_BYTES))
        text = log_file.read().decode(errors="replace")
    last_run_text = text.rpartition("\n# Started at ")[2]
    if error_match := re.search(r"^Error: .*(\n  .*)*", last_run_text, re.MULTILINE):
        return error_match[0]
    if "\n#\n" in last_run_text:
        last_run_text = last_run_text.partition("\n#\n")[2]  # Skip the rest of the header.
    output_lines = [line for line in last_run_text.splitlines() if not line.startswith("# Ended (")]
    return "\n".join(output_lines[-_LOG_TAIL_LINE_COUNT:])


def _is_disk_full(path: Path) -> bool:
    """Return whether the file system of `path`, which need not exist, has less than _MIN_FREE_DISK_BYTES free."""
    existing_directory = next(parent for parent in path.absolute().parents if parent.exists())
    return shutil.disk_usage(existing_directory).free < _MIN_FREE_DISK_BYTES


def format_failure_report(launcher_name: str, request: LaunchRequest, failures: dict[int, str]) -> str:
    """Return the log tail of the failed job with the lowest index, followed by a summary of all failures.

    `failures` maps each failed job's index to its failure reason, such as `ended with code 1`.
    """
    first_failed_index = min(failures)
    log_path = request.build_job(first_failed_index).log_path
    subject = "The job"
    if len(request.job_indices) > 1:
        summary = f"{len(failures)} of {len(request.job_indices)} jobs failed"
        if len(failures) > 1:
            summary += f" ({format_truncated_list(map(str, sorted(failures)), 10)})"
        subject = f"{summary}. Job {first_failed_index}"
    message = f"{launcher_name}: {subject} {failures[first_failed_index]}; its log is {log_path.absolute()}"
    if _is_disk_full(log_path):  # The job cannot have written this error to its log.
        message += f"\n{launcher_name}: {DISK_FULL_MESSAGE}"
    return f"{read_log_tail(log_path)}\n{message}".lstrip("\n")
