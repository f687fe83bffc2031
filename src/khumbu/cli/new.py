"""`khumbu new`: creates a recipe directory for a corpus."""

import shlex
from pathlib import Path
from typing import Any

import click

from khumbu.cli.options import PATH_TYPE
from khumbu.cli.sources import corpus_options, parse_read_options, print_data_report


@click.command()
@click.argument("recipe_directory", metavar="DIR", type=PATH_TYPE)
@click.option(
    "--from",
    "sources",
    type=PATH_TYPE,
    required=True,
    multiple=True,
    help="A table, a directory of audio files, or another corpus source. May be repeated.",
)
@click.option(
    "--init",
    "initial_model",
    metavar="MODEL",
    type=PATH_TYPE,
    help="A model directory or Hugging Face model to fine-tune.",
)
@corpus_options
def new(recipe_directory: Path, sources: tuple[Path, ...], initial_model: Path | None, **option_values: Any) -> None:
    """Validate a corpus, and create a recipe for it in DIR. `khumbu data import --help` lists the source formats.

    Example: khumbu new my-recipe --from clips.csv && my-recipe/run.sh
    """
    from khumbu.recipe.scaffold import create_recipe

    create_recipe(recipe_directory, sources, parse_read_options(option_values), initial_model, print_data_report)
    config_path = recipe_directory / "conf/recipe.yaml"
    script_path = recipe_directory / "run.sh"
    click.echo(f"Created {recipe_directory}. Its config is {config_path}. To train and score a model, run:", err=True)
    click.echo(shlex.quote(str(script_path)))
