"""`khumbu stage`: runs one of the jobs that the stage table defines."""

import importlib
import logging
import os
import sys
from pathlib import Path

import click

from khumbu.cli.options import PATH_TYPE
from khumbu.jobs.gpus import restrict_to_shard_gpu
from khumbu.jobs.log_forwarding import enable_log_forwarding
from khumbu.jobs.task import get_rendezvous_port
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.stage_table import JOBS_BY_NAME

_USAGE_BY_ARGUMENT_COUNT = {0: "no numbers", 1: "SHARDS", 2: "SHARD and SHARDS"}


@click.command()
@click.argument("job_name", type=click.Choice(list(JOBS_BY_NAME)))
@click.argument("experiment_directory", metavar="EXP_DIR", type=PATH_TYPE)
@click.argument("shard_arguments", metavar="[[SHARD] SHARDS]", nargs=-1, type=click.IntRange(1))
def stage(job_name: str, experiment_directory: Path, shard_arguments: tuple[int, ...]) -> None:
    """Run one job of a stage. The scripts in steps/ launch these jobs, and each is a function in khumbu.recipe.

    Example: khumbu stage features exp/default 1 4
    """
    job = JOBS_BY_NAME[job_name]
    if len(shard_arguments) != job.argument_count:
        raise click.UsageError(f"{job_name} takes {_USAGE_BY_ARGUMENT_COUNT[job.argument_count]}.")
    logger = logging.getLogger("khumbu")
    logger.setLevel(logging.DEBUG)
    logger.handlers[0].setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    experiment = Experiment.open(experiment_directory)
    train_config = experiment.config.train
    if job.is_distributed and train_config.nodes * train_config.gpus > 1 and "TORCHELASTIC_RUN_ID" not in os.environ:
        from khumbu.training.distributed.torchrun import launch_ranks

        rank_arguments = ["stage", job_name, str(experiment_directory)]
        sys.exit(launch_ranks(train_config.nodes, train_config.gpus, rank_arguments, get_rendezvous_port()))
    enable_log_forwarding(experiment.message_log_path)
    if job.get_shard_device and job.get_shard_device(experiment.config) in ("auto", "cuda"):
        import torch

        # device_count queries NVML, so it does not initialize CUDA.
        restrict_to_shard_gpu(shard_arguments[0], torch.cuda.device_count())
    if job.is_compute_job:
        from khumbu.base.devices import configure_compute_process

        configure_compute_process()
    module_name, function_name = job.function_path.rsplit(".", 1)
    job_function = getattr(importlib.import_module(f"khumbu.recipe.{module_name}"), function_name)
    job_function(experiment, *shard_arguments)
