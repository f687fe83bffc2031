"""The state of each stage of an experiment, from its stage records and its scheduler jobs."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from khumbu.base.errors import UserError
from khumbu.base.files import read_json
from khumbu.config.loader import load_config
from khumbu.jobs.lock import is_locked, query_recorded_submissions
from khumbu.jobs.schedulers import DONE, FAILED, QUEUED, RUNNING, JobState, SchedulerCommandError
from khumbu.jobs.submission import Submission
from khumbu.recipe.auto_settings import resolve_auto_settings
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.plan import UNFINISHED_REASON, Plan, read_last_corpus_directory
from khumbu.recipe.stage_table import STAGES

STALE = "stale"
_LOG_TAIL_BYTES = 200


class StageStatus(NamedTuple):
    """One row of `khumbu status`. The field names are the keys of its JSON output."""

    experiment: str
    stage: int
    title: str
    state: str
    """done, stale, queued, running or failed."""
    detail: str
    log: str | None


class _Task(NamedTuple):
    """One task of a submitted job array."""

    submission: Submission
    task_index: int
    state: JobState


def _reload_source_config(experiment: Experiment) -> Experiment:
    """Return `experiment` with the config that its command line yields now, or unchanged if that cannot be loaded."""
    run_metadata = read_json(experiment.directory / ".khumbu/run.json")
    work_directory = experiment.work_directory
    with contextlib.suppress(UserError, OSError, KeyError), contextlib.chdir(run_metadata["cwd"]):
        corpus_directory = read_last_corpus_directory(work_directory)
        config = load_config(Path(run_metadata["config"]), run_metadata["overrides"], work_directory, corpus_directory)
        return resolve_auto_settings(replace(experiment, config=config))
    return experiment


def _lacks_success_footer(log_path: Path) -> bool:
    with log_path.open("rb") as file:
        file.seek(max(0, log_path.stat().st_size - _LOG_TAIL_BYTES))
        return b"(code 0)" not in file.read()


def _find_stage_log(experiment: Experiment, stage_index: int) -> str | None:
    """Return the stage's newest log that does not end with exit code 0, otherwise its newest log, if it has any."""
    log_directory = experiment.get_log_directory(stage_index)
    log_paths = [path for pattern in STAGES[stage_index].log_patterns for path in log_directory.glob(pattern)]
    if not log_paths:
        return None
    return str(max(log_paths, key=lambda path: (_lacks_success_footer(path), path.stat().st_mtime_ns)))


def _describe_task(task: _Task, stage_tasks: list[_Task]) -> str:
    label = f"job {task.submission.job_ids[0]}"
    if len(task.submission.job_indices) > 1:
        label = f"task {task.task_index} of {label}"
    if task.state.kind == RUNNING:
        done_count = sum(stage_task.state.kind == DONE for stage_task in stage_tasks)
        return f"{label}; {done_count} of {len(stage_tasks)} tasks done"
    if task.state.kind == FAILED:
        return f"{label} {task.state.detail}"
    return f"{label} ({task.state.detail})"


def _find_unfinished_task(tasks: list[_Task]) -> _Task | None:
    """Return the first running task, otherwise the first failed one, otherwise the first queued one, if any."""
    for kind in RUNNING, FAILED, QUEUED:
        for task in tasks:
            if task.state.kind == kind:
                return task
    return None


def _iterate_stage_statuses(
    experiment: Experiment, tasks_by_stage: dict[int, list[_Task]], holds_lock: bool
) -> Iterator[StageStatus]:
    has_active_tasks = any(task.state.kind in (QUEUED, RUNNING) for tasks in tasks_by_stage.values() for task in tasks)
    plan = Plan(experiment if has_active_tasks or holds_lock else _reload_source_config(experiment))
    states: dict[int, str] = {}
    for stage_index, stage in enumerate(STAGES):
        pending_dependencies = [index for index in stage.dependencies if states[index] != DONE]
        tasks = tasks_by_stage.get(stage_index, [])
        task = _find_unfinished_task(tasks)
        # A failure also fails the later jobs of its chain, so only the first failed stage is reported as failed.
        if task and (task.state.kind != FAILED or FAILED not in states.values()):
            state = task.state.kind
            detail = _describe_task(task, tasks)
        elif pending_dependencies:
            state = STALE
            detail = f"it needs stage {pending_dependencies[0]}"
        elif plan.is_stage_started(stage_index):
            state = RUNNING if holds_lock else FAILED
            detail = "" if holds_lock else UNFINISHED_REASON
        else:
            detail = plan.why_stale(stage_index) or ""
            state = STALE if detail else DONE
        states[stage_index] = state
        log_path = _find_stage_log(experiment, stage_index)
        yield StageStatus(experiment.config.name, stage_index, stage.title, state, detail, log_path)


def get_stage_statuses(directory: Path) -> list[StageStatus]:
    """Return the status of every stage, for an experiment directory or for all experiments in a work directory."""
    directory = directory.resolve()
    run_paths = sorted([*directory.glob(".khumbu/run.json"), *directory.glob("exp/*/.khumbu/run.json")])
    if not run_paths:
        raise UserError(f"{directory}: no recipe has run there. Pass a work directory, or an experiment in its exp/.")
    experiments = [Experiment.open(path.parents[1]) for path in run_paths]
    work_directory = experiments[0].work_directory
    try:
        recorded_submissions = query_recorded_submissions(work_directory)
    except SchedulerCommandError as error:
        raise UserError(f"{work_directory}: has submitted jobs, but the scheduler query failed: {error}") from error
    all_run_paths = (work_directory / "exp").glob("*/.khumbu/run.json")
    latest_run_path = max(all_run_paths, key=lambda path: path.stat().st_mtime_ns)
    statuses: list[StageStatus] = []
    for run_path, experiment in zip(run_paths, experiments, strict=True):
        tasks_by_stage: dict[int, list[_Task]] = {}
        for experiment_name, stage_index, submission, task_states in recorded_submissions:
            if experiment_name == experiment.config.name:
                tasks = tasks_by_stage.setdefault(stage_index, [])
                tasks += (_Task(submission, task_index, state) for task_index, state in task_states.items())
        holds_lock = run_path == latest_run_path and is_locked(work_directory)
        statuses += _iterate_stage_statuses(experiment, tasks_by_stage, holds_lock)
    return statuses
