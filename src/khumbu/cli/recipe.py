"""`khumbu recipe`: the subcommands through which run.sh plans, runs and submits stages."""

import os
import shlex
import sys
from pathlib import Path

import click

from khumbu.cli.options import PATH_TYPE
from khumbu.config.loader import load_config
from khumbu.jobs.lock import acquire_lock, get_submission_path, write_lock_owner
from khumbu.jobs.log_forwarding import run_with_log_forwarding, run_with_signal_forwarding
from khumbu.recipe.auto_settings import resolve_auto_settings
from khumbu.recipe.checks.settings import validate_settings
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.plan import Plan, read_last_corpus_directory
from khumbu.recipe.stage_table import STAGES

experiment_directory_argument = click.argument("experiment_directory", metavar="EXP_DIR", type=PATH_TYPE)
STAGE_INDEX_TYPE = click.IntRange(0, len(STAGES) - 1)


@click.group()
def recipe() -> None:
    """Plan, run and record a recipe's stages. run.sh calls these commands.

    Example: khumbu recipe results exp/default
    """


@recipe.command("start")
@click.option(
    "--recipe-dir", "recipe_directory", type=PATH_TYPE, required=True, help="The directory that contains local/data.sh."
)
@click.option("--work-dir", "work_directory", type=PATH_TYPE, required=True, help="The directory for all outputs.")
@click.option("--config", "config_path", type=PATH_TYPE, required=True, help="The YAML config file.")
@click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a setting.")
@click.option("--stage", "first_stage", type=click.IntRange(0), default=0, help="The first stage.")
@click.option("--stop-stage", "last_stage", type=click.IntRange(0), default=len(STAGES) - 1, help="The last stage.")
@click.option("--lock-fd", type=int, help="The descriptor of an open file with which to lock the work directory.")
@click.argument("command", nargs=-1)
def start_run(
    recipe_directory: Path,
    work_directory: Path,
    config_path: Path,
    overrides: tuple[str, ...],
    first_stage: int,
    last_stage: int,
    lock_fd: int | None,
    command: tuple[str, ...],
) -> None:
    """Validate a run and save its config. Prints the experiment's name and the index of the first stale stage.

    Example: khumbu recipe start --recipe-dir . --work-dir . --config conf/recipe.yaml
    """
    work_directory = work_directory.resolve()
    if lock_fd is not None:
        acquire_lock(work_directory, lock_fd)
    config = load_config(config_path, overrides, work_directory, read_last_corpus_directory(work_directory))
    experiment = Experiment(work_directory, config, recipe_directory.resolve(), shlex.join(command))
    experiment = resolve_auto_settings(experiment)
    validate_settings(experiment, config_path, overrides)
    run_metadata = {"cwd": str(Path.cwd()), "config": str(config_path), "overrides": overrides}
    first_stale_stage = Plan(experiment).prepare_run(first_stage, last_stage, run_metadata)
    if lock_fd is not None:
        write_lock_owner(work_directory)
    click.echo(f"{config.name} {first_stale_stage}")


@recipe.command("run", context_settings={"allow_interspersed_args": False})
@experiment_directory_argument
@click.argument("stage_index", metavar="STAGE", type=STAGE_INDEX_TYPE)
@click.argument("command", nargs=-1, required=True)
def run_stage(experiment_directory: Path, stage_index: int, command: tuple[str, ...]) -> None:
    """Run COMMAND as STAGE if that stage is stale, and commit its output.

    Example: khumbu recipe run exp/default 3 steps/tokens.sh exp/default
    """
    experiment = Experiment.open(experiment_directory)
    submission_path = get_submission_path(experiment.work_directory, experiment.config.name, stage_index)
    os.environ["KHUMBU_JOB_RECORD"] = str(submission_path)
    plan = Plan(experiment)
    exit_code = plan.run_stage(stage_index, lambda: run_with_log_forwarding(command, experiment.message_log_path))
    sys.exit(exit_code)


@recipe.command("submit")
@experiment_directory_argument
@click.option("--dry-run", is_flag=True, help="Print the job scripts instead.")
def submit_jobs(experiment_directory: Path, dry_run: bool) -> None:
    """Submit the jobs that the steps have listed on standard input, as a dependency chain.

    Example: KHUMBU_LISTING=3 steps/tokens.sh --cmd slurm.py exp/default | khumbu recipe submit exp/default
    """
    from khumbu.recipe.runner.job_chain import format_job_chain, parse_chain_jobs, submit_job_chain

    experiment = Experiment.open(experiment_directory)
    jobs = parse_chain_jobs(sys.stdin.buffer.read())
    if dry_run:
        click.echo("\n".join(format_job_chain(experiment, jobs)), nl=False)
    else:
        submit_job_chain(experiment, jobs)


@recipe.command("link", hidden=True, context_settings={"allow_interspersed_args": False})
@click.option("--stage", "stage_index", type=STAGE_INDEX_TYPE, required=True)
@click.option("--index", "job_index", type=int, required=True)
@click.option("--after-stage", "previous_stage", type=STAGE_INDEX_TYPE)
@click.option("--finish", "is_last_in_stage", is_flag=True)
@click.option("--next-stage", type=STAGE_INDEX_TYPE)
@experiment_directory_argument
@click.argument("command", nargs=-1, required=True)
def run_submitted_job(
    stage_index: int,
    job_index: int,
    previous_stage: int | None,
    is_last_in_stage: bool,
    next_stage: int | None,
    experiment_directory: Path,
    command: tuple[str, ...],
) -> None:
    """Run COMMAND as the job at --index in a submitted chain."""
    from khumbu.recipe.runner.job_chain import run_chain_job

    experiment = Experiment.open(experiment_directory)
    previous_submission_path = None
    if previous_stage is not None:
        previous_submission_path = get_submission_path(
            experiment.work_directory, experiment.config.name, previous_stage, job_index - 1
        )
    sys.exit(run_chain_job(experiment, stage_index, previous_submission_path, is_last_in_stage, next_stage, command))


@recipe.command("data-script")
@experiment_directory_argument
@click.argument("action", type=click.Choice(["download", "prepare"]))
@click.argument("output_directory", metavar="OUT", type=PATH_TYPE)
def run_data_script(experiment_directory: Path, action: str, output_directory: Path) -> None:
    """Call the recipe's local/data.sh. If corpus.manifests is set, it only downloads corpus.extras.

    Example: khumbu recipe data-script exp/default download download
    """
    experiment = Experiment.open(experiment_directory)
    corpus_config = experiment.config.corpus
    parts: list[str] = []
    if not corpus_config.manifests:
        parts += (part for split_parts in corpus_config.parts_by_split.values() for part in split_parts)
    if action == "download":
        parts += corpus_config.extras
    if parts:
        script_path = experiment.recipe_directory / "local/data.sh"
        command = [str(script_path), action, str(experiment.corpus_directory), str(output_directory.absolute()), *parts]
        sys.exit(run_with_signal_forwarding(command, signal_descendants=True))


@recipe.command("resources")
@experiment_directory_argument
def print_resources(experiment_directory: Path) -> None:
    """Print training's node count, its ranks on each node, and its device type: auto, cpu or cuda.

    Example: khumbu recipe resources exp/default
    """
    train_config = Experiment.open(experiment_directory).config.train
    device_type = train_config.device.partition(":")[0]
    click.echo(f"{train_config.nodes} {train_config.gpus} {device_type}")


@recipe.command("results")
@experiment_directory_argument
def print_results(experiment_directory: Path) -> None:
    """Print the table of error rates.

    Example: khumbu recipe results exp/default
    """
    from khumbu.recipe.results import format_terminal_results

    click.echo(format_terminal_results(Experiment.open(experiment_directory)))
