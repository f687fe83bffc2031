"""Command-line entry point of run.py, slurm.py and sge.py."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from khumbu.base.errors import UserError
from khumbu.jobs import local
from khumbu.jobs.contract import parse_launcher_arguments


def _is_help_request(arguments: Sequence[str]) -> bool:
    return list(arguments) in (["--help"], ["-h"])


def _run_local_launcher(arguments: Sequence[str]) -> int:
    if _is_help_request(arguments):
        print(local.USAGE)
        return 0
    return local.run_local_jobs(parse_launcher_arguments(arguments))


def _run_cluster_launcher(launcher_name: str, arguments: Sequence[str]) -> int:
    from khumbu.jobs import cluster
    from khumbu.jobs.schedulers import SCHEDULERS

    scheduler = SCHEDULERS[launcher_name]
    if _is_help_request(arguments):
        usage = cluster.USAGE.format(
            launcher_name=launcher_name, scheduler_name=scheduler.name, config_file_name=scheduler.config_file_name
        )
        print(usage)
        return 0
    return cluster.run_cluster_jobs(scheduler, parse_launcher_arguments(arguments))


def main(launcher_name: str, arguments: Sequence[str]) -> int:
    """Run the launcher `launcher_name` (run.py, slurm.py or sge.py) with `arguments`, and return its exit code."""
    try:
        if launcher_name == "run.py":
            return _run_local_launcher(arguments)
        return _run_cluster_launcher(launcher_name, arguments)
    except (UserError, OSError) as error:
        print(f"{launcher_name}: {error}", file=sys.stderr)
        return 1
