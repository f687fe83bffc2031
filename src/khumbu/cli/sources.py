"""The options of the commands that import or validate a corpus."""

import json
from typing import Any

import click

from khumbu.cli.options import columns_option, combine_options
from khumbu.corpus.clips import ReadOptions
from khumbu.corpus.validation.report import format_report_lines

corpus_options = combine_options(
    columns_option,
    click.option("--keep-empty", is_flag=True, help="Keep utterances with an empty transcript, as non-speech audio."),
    click.option("--allow-commands", is_flag=True, help="Run the shell commands in wav.scp or a Lhotse manifest."),
    click.option("--lhotse-recipe", metavar="NAME", help="Read the source directory with this Lhotse recipe."),
    click.option(
        "--lhotse-option",
        "lhotse_settings",
        multiple=True,
        metavar="KEY=VALUE",
        help="A keyword argument for the Lhotse recipe.",
    ),
)


def _parse_lhotse_settings(settings: tuple[str, ...]) -> dict[str, Any]:
    """Parse `KEY=VALUE` strings. A VALUE is decoded as JSON if it is valid JSON, and otherwise stays a string."""
    keyword_arguments = {}
    for setting in settings:
        key, _, value = setting.partition("=")
        try:
            keyword_arguments[key] = json.loads(value)
        except ValueError:
            keyword_arguments[key] = value
    return keyword_arguments


def parse_read_options(option_values: dict[str, Any]) -> ReadOptions:
    """Convert the values of `corpus_options`, keyed by Click parameter name, to `ReadOptions`."""
    from khumbu.corpus.readers.columns import parse_columns

    return ReadOptions(
        columns=parse_columns(option_values["column_settings"]),
        allow_commands=option_values["allow_commands"],
        keep_empty=option_values["keep_empty"],
        lhotse_recipe=option_values["lhotse_recipe"],
        lhotse_options=_parse_lhotse_settings(option_values["lhotse_settings"]),
    )


def print_data_report(report: dict[str, Any]) -> None:
    """Print the data validation report to standard error."""
    click.echo("\n".join(format_report_lines(report)), err=True)
