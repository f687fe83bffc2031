"""`khumbu align`: forced alignment of transcripts to audio."""

import logging
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

import khumbu
from khumbu.base.errors import UserError
from khumbu.base.files import read_numbered_lines
from khumbu.cli import options
from khumbu.cli.options import PATH_TYPE
from khumbu.cli.outputs import TranscriptWriter, output_options, track_audio_progress

if TYPE_CHECKING:
    from khumbu.inference.alignment.aligner import Alignment
    from khumbu.inference.inputs import InputUtterance

log = logging.getLogger(__name__)

_MAX_LOGGED_UTTERANCES = 5


class _ScoredUtterance(NamedTuple):
    """An utterance and its alignment score, which is -inf if the alignment failed. Tuples sort by score."""

    score: float
    utterance_id: str
    text: str


def _get_low_confidence_path(table_path: Path) -> Path:
    return table_path.with_suffix(".doubtful.jsonl")


def _check_tables_do_not_exist(table_path: Path) -> None:
    for path in table_path, _get_low_confidence_path(table_path):
        if path.exists():
            raise UserError(f"{path}: already exists. Specify another path for --cut, or add --overwrite.")


def _write_utterance_tables(alignment: "Alignment", audio_path: Path, table_path: Path) -> None:
    """Segment `alignment` into utterances and write them to `table_path`. Low-confidence ones go to a second table."""
    from khumbu.inference.alignment.utterances import (
        MIN_UTTERANCE_CONFIDENCE,
        generate_utterance_rows,
        write_utterances,
    )

    rows = list(generate_utterance_rows(alignment, audio_path))
    confident_rows = [row for row in rows if row["confidence"] >= MIN_UTTERANCE_CONFIDENCE]
    write_utterances(table_path, confident_rows)
    log.info("Wrote %d utterances to %s, for use with `khumbu new --from`.", len(confident_rows), table_path)
    low_confidence_path = _get_low_confidence_path(table_path)
    if len(confident_rows) == len(rows):
        low_confidence_path.unlink(missing_ok=True)  # It would describe the alignment that --overwrite has replaced.
    else:
        low_confidence_rows = [row for row in rows if row["confidence"] < MIN_UTTERANCE_CONFIDENCE]
        write_utterances(low_confidence_path, low_confidence_rows)
        log.warning(
            "Wrote %d low-confidence utterances to %s. Their transcripts may not match the audio.",
            len(rows) - len(confident_rows),
            low_confidence_path,
        )


def _read_transcribed_utterances(
    audio_path: Path, text_path: Path | None, column_settings: tuple[str, ...]
) -> list["InputUtterance"]:
    """Return one utterance for `audio_path` and `text_path`. If `text_path` is None, `audio_path` is a corpus."""
    from khumbu.corpus.clips import ReadOptions
    from khumbu.corpus.readers.columns import parse_columns
    from khumbu.corpus.utterance_ids import make_utterance_id
    from khumbu.inference.inputs import InputUtterance, read_corpus_utterances

    if text_path:
        utterance_id = make_utterance_id(audio_path.stem)
        text = " ".join(line for _, line in read_numbered_lines(text_path))
        return [InputUtterance(utterance_id, audio_path, text)]
    read_options = ReadOptions(parse_columns(column_settings))
    corpus_utterances = read_corpus_utterances(audio_path, read_options)
    utterances = [utterance for utterance in corpus_utterances if utterance.text is not None]
    if not utterances:
        raise UserError(f"{audio_path}: contains no transcripts. Pass the transcript file as the TEXT argument.")
    return utterances


def _format_ranking(scored_utterances: list[_ScoredUtterance]) -> list[str]:
    """Return an `ID SCORE text` line for each utterance, in ascending order of score."""
    lines = []
    for score, utterance_id, text in sorted(scored_utterances):
        single_line_text = " ".join(text.split())
        lines.append(f"{utterance_id} {score:.3f} {single_line_text}")
    return lines


@click.command()
@click.argument("model")
@click.argument("audio_path", metavar="AUDIO", type=PATH_TYPE)
@click.argument("text_path", metavar="[TEXT]", type=PATH_TYPE, required=False)
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["ctm", "json", "textgrid", "srt", "vtt"]),
    default="ctm",
    help="The output format.",
)
@output_options
@click.option(
    "--rank",
    "print_ranking",
    is_flag=True,
    help="Print `ID SCORE text` lines instead, lowest alignment score first, to find transcript errors.",
)
@click.option(
    "--cut",
    "table_path",
    metavar="FILE.jsonl",
    type=PATH_TYPE,
    help="Segment AUDIO and TEXT into utterances instead, and write them to this table.",
)
@options.columns_option
@options.device_option
@options.precision_option
def align(
    model: str,
    audio_path: Path,
    text_path: Path | None,
    format_name: str,
    output_directory: Path | None,
    overwrite: bool,
    print_ranking: bool,
    table_path: Path | None,
    column_settings: tuple[str, ...],
    device: str,
    precision: str,
) -> None:
    """Force-align the transcript file TEXT to AUDIO, and print the word timestamps.

    AUDIO may be hours long. If TEXT is omitted, AUDIO is a corpus with transcripts.

    Example: khumbu align exp/default/model talk.mp3 talk.txt --format textgrid > talk.TextGrid
    """
    from khumbu.base.devices import configure_compute_process
    from khumbu.inference.alignment.aligner import compute_alignments

    if table_path and (text_path is None or table_path.suffix != ".jsonl"):
        raise click.UsageError("--cut requires a .jsonl path, and both AUDIO and TEXT.")
    if table_path and not overwrite:
        _check_tables_do_not_exist(table_path)
    utterances = _read_transcribed_utterances(audio_path, text_path, column_settings)
    utterance_ids = [utterance.id for utterance in utterances]
    writer = TranscriptWriter(format_name, utterance_ids, output_directory, overwrite)
    configure_compute_process()
    recognizer = khumbu.load(model, device, precision)

    scored_utterances = []
    with track_audio_progress("Aligning", utterances) as report_progress:
        audio_text_pairs = [(utterance.audio, utterance.text or "") for utterance in utterances]
        results = compute_alignments(recognizer, audio_text_pairs, report_progress)
        for utterance, alignment_or_error in zip(utterances, results, strict=True):
            score = -math.inf if isinstance(alignment_or_error, UserError) else alignment_or_error.score
            scored_utterances.append(_ScoredUtterance(score, utterance.id, utterance.text or ""))
            if isinstance(alignment_or_error, UserError):
                log.error("Error: %s: %s", utterance.id, alignment_or_error)
            elif table_path:
                _write_utterance_tables(alignment_or_error, audio_path, table_path)
            elif output_directory or not print_ranking:
                writer.write_results(utterance.id, [alignment_or_error])

    ranking_lines = _format_ranking(scored_utterances)
    if print_ranking:
        click.echo("\n".join(ranking_lines))
    elif len(ranking_lines) > _MAX_LOGGED_UTTERANCES:
        lowest_score_lines = "\n  ".join(ranking_lines[:_MAX_LOGGED_UTTERANCES])
        log.info("Lowest alignment scores (--rank lists all utterances):\n  %s", lowest_score_lines)
    has_failures = min(scored_utterances).score == -math.inf
    sys.exit(has_failures)
