"""The run.py launcher: runs jobs as parallel subprocesses on the local machine."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping

from khumbu.base.cores import get_core_count
from khumbu.base.errors import UserError, format_suggestion
from khumbu.jobs.contract import (
    Job,
    LaunchRequest,
    format_failure_report,
    format_log_footer,
    format_option_flag,
    write_log_header,
)

USAGE = """\
Usage: run.py [options] [JOB=1:N] LOG command...

Runs the command once for each job index, which replaces JOB in LOG and in the command, and waits for all jobs.
  --max-jobs-run N   maximum number of concurrent jobs (default: the number of cores)
  --num-threads N    threads per job (default: the number of cores divided by the number of concurrent jobs)
  --mem, --gpu, --time and --config apply only to schedulers, and are ignored.

Example: run.py JOB=1:4 log/count.JOB.log wc -l text.JOB"""
_SUPPORTED_OPTIONS = ("max_jobs_run", "num_threads", "mem", "gpu", "time", "config")


class JobRunner:
    """Runs jobs as subprocesses with their output redirected to their logs, and terminates them on `stop`."""

    def __init__(self, environment_overrides: Mapping[str, str]) -> None:
        # By default, idle OpenMP threads busy-wait for milliseconds, which is very slow when cores are oversubscribed.
        self.environment = {"GOMP_SPINCOUNT": "10000", **os.environ, **environment_overrides}
        self.running_processes: set[subprocess.Popen[bytes]] = set()
        self.is_stopped = False

    def run_job(self, job: Job, append_log: bool = False) -> int:
        """Run `job` and return its exit code: as in a shell, 127 if it cannot be started and 128 + N for signal N."""
        start_time = time.monotonic()
        write_log_header(job, os.uname().nodename, append_log)
        with job.log_path.open("ab", buffering=0) as log_file:
            try:
                process = subprocess.Popen(
                    job.command, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file, env=self.environment
                )
            except OSError as error:
                log_file.write(f"{job.command[0]}: {error.strerror}\n".encode())
                exit_code = 127
            else:
                self.running_processes.add(process)
                if self.is_stopped:  # `stop` was called before the process was registered.
                    process.terminate()
                exit_code = process.wait()
                self.running_processes.remove(process)
            if exit_code < 0:
                exit_code = 128 - exit_code
            log_file.write(format_log_footer(exit_code, time.monotonic() - start_time).encode())
        return exit_code

    def stop(self, *_: object) -> None:
        """Send SIGTERM to the running jobs and to any that start later. This can be installed as a signal handler."""
        self.is_stopped = True
        for process in list(self.running_processes):
            process.terminate()


def _validate_options(options: Mapping[str, str]) -> None:
    unknown_names = options.keys() - set(_SUPPORTED_OPTIONS)
    if unknown_names:
        unknown_flag = format_option_flag(min(unknown_names))
        suggestion = format_suggestion(unknown_flag, map(format_option_flag, _SUPPORTED_OPTIONS))
        raise UserError(f"Unknown option {unknown_flag}. {suggestion}")


def run_local_jobs(request: LaunchRequest) -> int:
    """Run the jobs of `request` in parallel. Return 0 on success, 1 if any failed, or 130 if interrupted."""
    options = request.options
    _validate_options(options)
    max_concurrent_jobs = int(options.get("max_jobs_run", get_core_count()))
    worker_count = min(len(request.job_indices), max_concurrent_jobs)
    threads_per_job = options.get("num_threads") or os.environ.get("OMP_NUM_THREADS")
    if not threads_per_job:
        threads_per_job = str(max(1, get_core_count() // worker_count))
    runner = JobRunner({"OMP_NUM_THREADS": threads_per_job})
    for signal_number in signal.SIGINT, signal.SIGTERM:
        signal.signal(signal_number, runner.stop)

    pending_indices = iter(request.job_indices)  # Shared by all worker threads.
    failures: dict[int, str] = {}

    def run_pending_jobs() -> None:
        for job_index in pending_indices:
            if runner.is_stopped:
                return
            try:
                exit_code = runner.run_job(request.build_job(job_index))
            except OSError as error:
                failures[job_index] = f"could not write its log ({error.strerror})"
                continue
            if exit_code != 0 and not runner.is_stopped:
                failures[job_index] = f"ended with code {exit_code}"

    workers = [threading.Thread(target=run_pending_jobs) for _ in range(worker_count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    if failures:
        print(format_failure_report("run.py", request, failures), file=sys.stderr)
    if runner.is_stopped:
        print("run.py: interrupted; the jobs were stopped.", file=sys.stderr)
        return 130
    return 1 if failures else 0
