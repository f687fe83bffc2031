"""`khumbu run`: executes the run.sh that is installed with the package."""

import os
import sys

import click

from khumbu.base.paths import STAGES_DIRECTORY


@click.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("script_arguments", metavar="[OPTIONS]...", nargs=-1, type=click.UNPROCESSED)
def run(script_arguments: tuple[str, ...]) -> None:
    """Run a recipe's stages with this installation. The run.sh that `khumbu new` creates calls this command.

    Example: khumbu run --recipe-dir my-recipe --stage 5
    """
    option_names = {argument.partition("=")[0] for argument in script_arguments}
    if option_names.isdisjoint({"--recipe-dir", "--help", "-h"}):
        raise click.UsageError("--recipe-dir is required. Specify it, or call the recipe's run.sh.")
    command = ["bash", str(STAGES_DIRECTORY / "run.sh"), *script_arguments]
    environment = {**os.environ, "KHUMBU_PYTHON": sys.executable}
    os.execvpe("bash", command, environment)
