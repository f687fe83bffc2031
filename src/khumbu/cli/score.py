"""`khumbu score`: the error rate of a transcript file, with its confidence interval and WER breakdown."""

import json
import logging
from pathlib import Path
from typing import Any

import click

from khumbu.cli.options import PATH_TYPE, suspend_garbage_collection
from khumbu.cli.scoring import ScoringOptions, score_transcript_files, scoring_options
from khumbu.scoring.breakdown import compute_wer_breakdown
from khumbu.scoring.error_counts import METRIC_NAMES
from khumbu.scoring.readers import detect_transcript_format
from khumbu.scoring.tables import format_confidence_interval, format_markdown_table
from khumbu.text.tags import format_tag_counts

log = logging.getLogger(__name__)

_SUMMARY_TEMPLATE = """%{metric_name} {wer:.2f} [ {errors} / {words}, {ins} ins, {del} del, {sub} sub ]
%SER {ser:.2f} [ {wrong_sentences} / {sentences} ]
Normaliser {normalize}."""


def _format_summary(summary: dict[str, Any], metric_name: str) -> str:
    """Format the result of `ScoringResult.to_dict` as Kaldi-style error rates and the confidence interval, if any."""
    text = _SUMMARY_TEMPLATE.format(metric_name=metric_name, **summary)
    confidence_interval = format_confidence_interval(summary)
    if confidence_interval:
        text += f" 95% interval {confidence_interval}, by resampling {summary['resampled']}."
    return text


def _format_breakdown_table(column: str, group_rows: list[dict[str, Any]], metric_name: str) -> str:
    """Format the WER breakdown by `column` as a Markdown table. Groups that are too small are marked with "?"."""
    table_rows = [[column, f"{metric_name} %", "95% interval", "Errors", "Of", "Utterances"]]
    for row in group_rows:
        label = f"{row['group']} ?" if row["small"] else row["group"]
        count_cells = [str(row[key]) for key in ("errors", "words", "sentences")]
        table_rows.append([label, f"{row['wer']:.2f}", format_confidence_interval(row), *count_cells])
    table = format_markdown_table(table_rows, 1)
    if any(row["small"] for row in group_rows):
        table += "\n(?) Too small to judge."
    return table


@click.command()
@click.argument("reference_path", metavar="REF", type=PATH_TYPE)
@click.argument("hypothesis_path", metavar="[HYP]", type=PATH_TYPE, required=False)
@scoring_options
@click.option(
    "--by",
    "breakdown_columns",
    multiple=True,
    metavar="COLUMN",
    help="Also print a WER breakdown by speaker, duration or another column of --corpus.",
)
@click.option(
    "--details",
    "details_directory",
    metavar="DIR",
    type=PATH_TYPE,
    help="Write per-utterance results in icefall, sclite and CSV formats to this new directory.",
)
def score(
    reference_path: Path,
    hypothesis_path: Path | None,
    breakdown_columns: tuple[str, ...],
    details_directory: Path | None,
    **option_values: Any,
) -> None:
    """Print the error rate of HYP against REF, with its 95% confidence interval.

    Both files contain `ID word word ...` lines, or are in sclite's trn format. An icefall recogs- file contains both
    the references and the hypotheses, so HYP can be omitted.

    Example: khumbu score ref.txt hyp.txt --normalize basic
    """
    options = ScoringOptions(**option_values)
    if hypothesis_path is None:
        format_name = options.format_name or detect_transcript_format(reference_path)
        if format_name != "recogs":
            raise click.UsageError("HYP is required, unless REF is a recogs- file, which also contains hypotheses.")
        hypothesis_path = reference_path
    if details_directory and any(details_directory.glob("*")):
        raise click.UsageError(f"{details_directory} is not empty. Specify a new directory for --details.")

    with suspend_garbage_collection():
        include_durations = "duration" in breakdown_columns
        (scores,) = score_transcript_files(reference_path, [hypothesis_path], options, include_durations)
    scores.warn_if_unnormalized()
    if tag_counts := scores.count_tags():
        log.info("Not scored: %s.", format_tag_counts(tag_counts))
    summary = scores.to_dict()
    breakdowns = {column: compute_wer_breakdown(scores, column) for column in breakdown_columns}
    if details_directory:
        from khumbu.scoring.writers import write_scoring_details

        write_scoring_details(details_directory, "hyp", scores)

    if options.as_json:
        if breakdowns:
            summary = summary | {"by": breakdowns}
        click.echo(json.dumps(summary))
        return
    metric_name = METRIC_NAMES[scores.unit]
    sections = [_format_summary(summary, metric_name)]
    for column, group_rows in breakdowns.items():
        sections.append(_format_breakdown_table(column, group_rows, metric_name))
    click.echo("\n\n".join(sections))
