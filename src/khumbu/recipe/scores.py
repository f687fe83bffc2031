"""Scoring the hypotheses that are stored in an experiment directory."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from khumbu.base.errors import UserError, format_suggestion
from khumbu.base.files import read_json
from khumbu.corpus.cuts import Cut, get_manifest_path, read_cuts
from khumbu.inference.decoding.weights import TuningResult
from khumbu.scoring.scores import ScoringResult, UtteranceMetadata
from khumbu.text.transcripts import read_transcripts

UTTERANCE_METADATA_FILENAME = "facts.json"

LabelledScores = tuple[str, ScoringResult]


def extract_utterance_metadata(cut: Cut) -> UtteranceMetadata:
    """Return the cut's speaker and duration, with its gender, language and scalar custom fields as columns."""
    supervision = cut.data["supervisions"][0] if cut.data["supervisions"] else {}
    fields = {name: supervision.get(name) for name in ("gender", "language")}
    fields |= supervision.get("custom") or {}
    columns = {name: str(value) for name, value in fields.items() if isinstance(value, str | int | float)}
    return UtteranceMetadata(cut.speaker, cut.duration, columns)


def load_utterance_metadata(experiment_directory: Path, split_name: str) -> dict[str, UtteranceMetadata]:
    """Return the metadata that stage 8 stored, by utterance ID.

    If the experiment has no such file, the metadata comes from the work directory's manifest, or is empty.
    """
    metadata_path = experiment_directory / "scoring" / split_name / UTTERANCE_METADATA_FILENAME
    if metadata_path.exists():
        return {utterance_id: UtteranceMetadata(*fields) for utterance_id, fields in read_json(metadata_path).items()}
    manifest_path = get_manifest_path(experiment_directory / "../../data/manifests", split_name)
    if not manifest_path.exists():
        return {}
    return {cut.id: extract_utterance_metadata(cut) for cut in read_cuts(manifest_path, resolve_paths=False)}


def read_selected_method(experiment_directory: Path) -> str:
    """Return the name of the decoding method that ranked first on dev."""
    return TuningResult.read(experiment_directory / "decode").ranking[0]


def score_decoded_split(
    experiment_directory: Path,
    split_name: str,
    method: str,
    unit: str,
    normalizer: str,
    metadata: dict[str, UtteranceMetadata],
) -> ScoringResult:
    """Score the hypotheses that stage 7 wrote for `method` on a split against that split's references."""
    decode_directory = experiment_directory / "decode" / split_name
    references = read_transcripts(decode_directory / "reference")
    hypotheses = read_transcripts(decode_directory / method / "text")
    return ScoringResult(references, hypotheses, unit, normalizer, metadata)


def _load_labelled_scores(experiment_directory: Path, split_name: str, method: str | None) -> LabelledScores:
    """Score `method`, by default the one selected on dev, with the unit and normalizer recorded in results.json."""
    all_rows = read_json(experiment_directory / "results.json")
    rows_by_method = {row["method"]: row for row in all_rows if row["set"] == split_name}
    if not rows_by_method:
        raise UserError(
            f'{experiment_directory}: was not scored on "{split_name}". Compare experiments on the same corpus.'
        )
    method = method or read_selected_method(experiment_directory)
    if method not in rows_by_method:
        suggestion = format_suggestion(method, rows_by_method)
        raise UserError(f'{experiment_directory}: has no method "{method}". {suggestion}')
    row = rows_by_method[method]
    if "unit" not in row:
        raise UserError(
            f"{experiment_directory}: results.json does not record the scoring unit and normaliser. "
            "Run its recipe again with --stage 8."
        )
    metadata = load_utterance_metadata(experiment_directory, split_name)
    scores = score_decoded_split(experiment_directory, split_name, method, row["unit"], row["normalize"], metadata)
    return f"{experiment_directory} ({split_name}, {method})", scores


def load_paired_scores(
    experiment_directories: Sequence[Path], split_name: str | None, methods: Sequence[str]
) -> Iterator[tuple[LabelledScores, LabelledScores]]:
    """Yield the scores of two experiments on `split_name`, or if that is None, on each test split of the first.

    `methods` is empty for each experiment's selected method, has one name for both, or has one name for each.
    """
    for directory in experiment_directories:
        if not (directory / "results.json").exists():
            raise UserError(
                f"{directory}: is not a scored experiment. Pass exp/NAME after stage 8, or REF HYP_A HYP_B."
            )
    first_directory, second_directory = experiment_directories
    scored_splits = list(dict.fromkeys(row["set"] for row in read_json(first_directory / "results.json")))
    test_splits = scored_splits[1:] or scored_splits  # The first is dev, which is used only if there is no other.
    compared_splits = [split_name] if split_name else test_splits
    first_method = methods[0] if methods else None
    second_method = methods[-1] if methods else None
    for name in compared_splits:
        yield (
            _load_labelled_scores(first_directory, name, first_method),
            _load_labelled_scores(second_directory, name, second_method),
        )
