"""`khumbu doctor`: installation diagnostics."""

import sys

import click


@click.command()
def doctor() -> None:
    """Print the library versions, the device, the backends that `auto` selects, and how to fix any problem.

    Example: khumbu doctor
    """
    from khumbu.setup.doctor import diagnose_installation

    report = diagnose_installation()
    for name, value in report.environment_info.items():
        click.echo(f"{name:26}{value}")
    click.echo()
    for problem in report.problems:
        click.echo(f"Problem: {problem}")
    if not report.problems:
        click.echo("No problems.")
    sys.exit(bool(report.problems))
