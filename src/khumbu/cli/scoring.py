"""The options and the transcript file scoring that `score` and `compare` have in common."""

from pathlib import Path
from typing import NamedTuple

import click

from khumbu.base.errors import UserError
from khumbu.cli.options import PATH_TYPE, columns_option, combine_options, json_option
from khumbu.cli.utterance_metadata import read_utterance_metadata
from khumbu.scoring.error_counts import UNIT_SPLITTERS
from khumbu.scoring.readers import TRANSCRIPT_FORMATS, read_scoring_transcripts
from khumbu.scoring.scores import ScoringResult
from khumbu.text.scoring_normalizers import SCORING_NORMALIZERS

scoring_options = combine_options(
    click.option(
        "--unit", type=click.Choice(list(UNIT_SPLITTERS)), default="word", help="The unit in which errors are counted."
    ),
    click.option(
        "--normalize",
        "normalizer",
        type=click.Choice(list(SCORING_NORMALIZERS)),
        default="none",
        help="The text normalizer for both references and hypotheses.",
    ),
    click.option(
        "--format",
        "format_name",
        type=click.Choice(TRANSCRIPT_FORMATS),
        help="The format of the transcript files. By default, it is detected from each file name.",
    ),
    click.option(
        "--speakers",
        "speakers_path",
        type=PATH_TYPE,
        help="A file of `ID SPEAKER` lines, so that confidence intervals resample speakers instead of utterances.",
    ),
    click.option(
        "--corpus",
        "corpus_path",
        type=PATH_TYPE,
        help="A table or other corpus source that provides each utterance's speaker and metadata columns.",
    ),
    columns_option,
    json_option,
)


class ScoringOptions(NamedTuple):
    """The values of `scoring_options`. Each field has the name of its Click parameter."""

    unit: str
    normalizer: str
    format_name: str | None
    speakers_path: Path | None
    corpus_path: Path | None
    column_settings: tuple[str, ...]
    as_json: bool


def score_transcript_files(
    reference_path: Path, hypothesis_paths: list[Path], options: ScoringOptions, include_durations: bool = False
) -> list[ScoringResult]:
    """Score each of `hypothesis_paths` against `reference_path`.

    If `include_durations` is true, durations that the corpus does not state are read from its audio files.
    """
    references = read_scoring_transcripts(reference_path, "ref", options.format_name)
    columns = {}
    if options.column_settings:
        from khumbu.corpus.readers.columns import parse_columns

        columns = parse_columns(options.column_settings)
    metadata_by_id = read_utterance_metadata(
        reference_path, options.speakers_path, options.corpus_path, columns, include_durations
    )
    metadata_path = options.speakers_path or options.corpus_path
    if metadata_path and references and metadata_by_id.keys().isdisjoint(references.keys()):
        raise UserError(
            f"{metadata_path}: contains none of the ids in {reference_path}. Specify the metadata of the same set."
        )

    results = []
    for hypothesis_path in hypothesis_paths:
        hypotheses = read_scoring_transcripts(hypothesis_path, "hyp", options.format_name)
        try:
            results.append(ScoringResult(references, hypotheses, options.unit, options.normalizer, metadata_by_id))
        except UserError as error:
            raise UserError(f"{hypothesis_path} against {reference_path}: {error}") from error
    return results
