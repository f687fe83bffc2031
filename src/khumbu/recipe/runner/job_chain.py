"""`run.sh --submit`: submitting the jobs of all stages as a chain, in which each job depends on the previous one.

Whether a stage is stale is known only after the previous stage has finished. Therefore every job is submitted, and
checks at run time whether its stage has been started. The last job of a stage commits the stage's output, and starts
the next stage if that is stale.
"""

import logging
import shlex
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from khumbu.base.errors import UserError
from khumbu.jobs.cluster import MARKER_TIMEOUT_SECONDS
from khumbu.jobs.contract import LaunchRequest, parse_launcher_arguments
from khumbu.jobs.lock import get_submission_path
from khumbu.jobs.log_forwarding import run_with_signal_forwarding
from khumbu.jobs.schedulers import DONE, FAILED, SCHEDULERS
from khumbu.jobs.submission import JobScript, Submission
from khumbu.jobs.task import has_pause_marker, is_first_node
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.plan import Plan

log = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.5


class ChainJob(NamedTuple):
    """One launcher call of a step script: the stage index, the launcher's file name and its parsed arguments."""

    stage_index: int
    launcher: str
    request: LaunchRequest


def parse_chain_jobs(listing: bytes) -> list[ChainJob]:
    """Parse the NUL-terminated fields that the step scripts print instead of launching their jobs.

    Each job is a field count, followed by that many fields: the stage index, the launcher and its arguments.
    """
    fields = [field.decode(errors="surrogateescape") for field in listing.split(b"\0")[:-1]]
    jobs = []
    while fields:
        end_index = 1 + int(fields[0])
        stage_index, launcher, *arguments = fields[1:end_index]
        jobs.append(ChainJob(int(stage_index), Path(launcher).name, parse_launcher_arguments(arguments)))
        fields = fields[end_index:]
    return jobs


def _build_wrapper_command(experiment: Experiment, jobs: Sequence[ChainJob], index: int) -> list[str]:
    """Return the `khumbu recipe link` command that precedes the command of `jobs[index]`."""
    stage_index = jobs[index].stage_index
    command = ["khumbu", "recipe", "link", f"--stage={stage_index}", f"--index={index}"]
    if index > 0:
        command.append(f"--after-stage={jobs[index - 1].stage_index}")
    if index + 1 == len(jobs):
        command.append("--finish")
    elif jobs[index + 1].stage_index != stage_index:
        command += ["--finish", f"--next-stage={jobs[index + 1].stage_index}"]
    return [*command, f"exp/{experiment.config.name}"]


def _build_job_scripts(experiment: Experiment, jobs: Sequence[ChainJob]) -> Iterator[tuple[ChainJob, JobScript]]:
    if len({job.launcher for job in jobs}) > 1 or jobs[0].launcher not in SCHEDULERS:
        raise UserError("--submit needs slurm.py for all jobs, or sge.py. Set the launcher in cmd.sh, or with --cmd.")
    for index, job in enumerate(jobs):
        log_path, *command = job.request.argument_templates
        arguments = [log_path, *_build_wrapper_command(experiment, jobs, index), *command]
        yield job, JobScript(SCHEDULERS[job.launcher], job.request._replace(argument_templates=arguments))


def _format_launcher_command(job: ChainJob) -> str:
    command = [job.launcher]
    if job.request.index_variable:
        command.append(f"{job.request.index_variable}=1:{len(job.request.job_indices)}")
    return shlex.join([*command, *job.request.argument_templates])


def format_job_chain(experiment: Experiment, jobs: Sequence[ChainJob]) -> Iterator[str]:
    """Yield each job's submit command and script, or its launcher command if the launcher uses no scheduler."""
    if not jobs or jobs[0].launcher not in SCHEDULERS:
        for job in jobs:
            yield f"# Stage {job.stage_index}\n{_format_launcher_command(job)}\n"
        return
    for index, (job, script) in enumerate(_build_job_scripts(experiment, jobs)):
        dependency_ids = ["PREVIOUS"] if index > 0 else []
        submit_command = script.build_command(1, len(job.request.job_indices), dependency_ids)
        yield f"# Stage {job.stage_index}: {submit_command}\n{script.render_script()}"


def submit_job_chain(experiment: Experiment, jobs: Sequence[ChainJob]) -> None:
    """Submit `jobs` as a dependency chain. If a submission fails, the jobs already submitted are cancelled."""
    if not jobs:
        return
    job_scripts = list(_build_job_scripts(experiment, jobs))
    submissions: list[Submission] = []
    Plan(experiment).start_stage(jobs[0].stage_index)
    try:
        for index, (job, script) in enumerate(job_scripts):
            dependency_ids = submissions[-1].job_ids if submissions else ()
            submissions.append(script.submit(dependency_ids))
            path = get_submission_path(experiment.work_directory, experiment.config.name, job.stage_index, index)
            submissions[-1].write(path)
    except BaseException:
        for submission in reversed(submissions):
            submission.cancel()
        raise
    log.info(
        "Stages %d to %d are queued as the jobs %s to %s. Follow them with: khumbu status %s",
        jobs[0].stage_index,
        jobs[-1].stage_index,
        submissions[0].job_ids[0],
        submissions[-1].job_ids[-1],
        shlex.quote(str(experiment.work_directory)),
    )


def _wait_for_success(submission_path: Path) -> None:
    """Poll until every task of the submission has succeeded. Raise a `UserError` on a failure or timeout.

    Grid Engine starts a job even if its dependency failed, and exit markers can appear late on a shared file system.
    """
    deadline = time.monotonic() + MARKER_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        if submission_path.exists():
            submission = Submission.read(submission_path)
            state_kinds = [state.kind for state in submission.read_exit_states().values()]
            if state_kinds == [DONE] * len(submission.job_indices):
                return
            if FAILED in state_kinds:
                break
        time.sleep(_POLL_INTERVAL_SECONDS)
    raise UserError("The previous job in the chain did not succeed, so this job was skipped.")


def run_chain_job(
    experiment: Experiment,
    stage_index: int,
    previous_submission_path: Path | None,
    is_last_in_stage: bool,
    next_stage: int | None,
    command: Sequence[str],
) -> int:
    """Run `command` unless its stage is up to date, and return the exit code.

    The job recorded at `previous_submission_path` must have succeeded. The last job of a stage also finishes that
    stage and starts `next_stage`.
    """
    plan = Plan(experiment)
    if previous_submission_path:
        _wait_for_success(previous_submission_path)
    is_started = plan.is_stage_started(stage_index)
    if is_started and (exit_code := run_with_signal_forwarding(command)):
        return exit_code
    if is_last_in_stage and is_first_node() and not has_pause_marker():
        if is_started:
            plan.finish_stage(stage_index)
        if next_stage is not None:
            # The experiment is reloaded because training adds its automatic settings to config.yaml.
            Plan(Experiment.open(experiment.directory)).start_stage(next_stage)
    return 0
