"""`khumbu status`: prints the state of each stage."""

import json
from itertools import groupby
from pathlib import Path

import click

from khumbu.cli.options import PATH_TYPE, json_option


@click.command()
@click.argument("directory", metavar="[DIR]", type=PATH_TYPE, default=".")
@json_option
def status(directory: Path, as_json: bool) -> None:
    """Show each stage as done, stale, queued, running or failed, with its log.

    DIR is a work directory or an experiment directory.

    Example: khumbu status exp/default
    """
    from khumbu.recipe.runner.status import get_stage_statuses

    statuses = get_stage_statuses(directory)
    if as_json:
        click.echo(json.dumps([stage_status._asdict() for stage_status in statuses]))
        return
    for experiment_name, experiment_statuses in groupby(statuses, lambda stage_status: stage_status.experiment):
        click.echo(f"exp/{experiment_name}")
        for stage_status in experiment_statuses:
            log_detail = stage_status.log and f"log: {stage_status.log}"
            details = "; ".join(filter(None, [stage_status.detail, log_detail]))
            click.echo(f"  {stage_status.stage} {stage_status.title:16} {stage_status.state:8} {details}".rstrip())
