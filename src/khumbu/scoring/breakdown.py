"""WER breakdown: error rates grouped by speaker, by duration, or by another metadata column of the corpus."""

from bisect import bisect_right
from collections import defaultdict
from typing import Any

from khumbu.base.errors import UserError, format_suggestion
from khumbu.scoring.scores import ScoringResult, UtteranceMetadata, summarize_error_counts

# A group below either threshold is marked as `small`, because its error rate is unreliable.
MIN_GROUP_WORDS = 100
MIN_GROUP_UTTERANCES = 5

_MAX_GROUP_COUNT = 40
_DURATION_BOUNDARIES_SECONDS = (2, 5, 10, 20)
_DURATION_LABELS = ("under 2 s", "2 to 5 s", "5 to 10 s", "10 to 20 s", "20 s or more")
_UNKNOWN_LABEL = "(not given)"


def _get_group_label(metadata: UtteranceMetadata, column: str) -> str:
    """Return the value of `column` in `metadata`, with durations bucketed into `_DURATION_LABELS`."""
    if column == "duration":
        if metadata.duration is None:
            return _UNKNOWN_LABEL
        return _DURATION_LABELS[bisect_right(_DURATION_BOUNDARIES_SECONDS, metadata.duration)]
    value = metadata.speaker if column == "speaker" else metadata.columns.get(column)
    return value or _UNKNOWN_LABEL


def _list_columns(scores: ScoringResult) -> list[str]:
    """Return `speaker`, `duration` and the corpus's other metadata columns, without duplicates."""
    custom_columns = (column for metadata in scores.metadata.values() for column in metadata.columns)
    return list(dict.fromkeys(["speaker", "duration", *custom_columns]))


def find_groupable_columns(scores: ScoringResult) -> list[str]:
    """Return the columns that partition the utterances into 2 to 40 groups. `speaker` has no upper limit."""
    utterance_metadata = list(map(scores.get_metadata, scores.utterance_ids))
    groupable_columns = []
    for column in _list_columns(scores):
        group_count = len({_get_group_label(metadata, column) for metadata in utterance_metadata})
        if group_count > 1 and (group_count <= _MAX_GROUP_COUNT or column == "speaker"):
            groupable_columns.append(column)
    return groupable_columns


def compute_wer_breakdown(scores: ScoringResult, column: str) -> list[dict[str, Any]]:
    """Return a row for each value of `column`, with `group`, `small` and the keys of `summarize_error_counts`.

    Rows are sorted by increasing duration if `column` is `duration`, and otherwise by decreasing error rate.
    """
    available_columns = _list_columns(scores)
    if column not in available_columns:
        raise UserError(f'The corpus has no column "{column}". {format_suggestion(column, available_columns)}')
    utterance_metadata = list(map(scores.get_metadata, scores.utterance_ids))
    indices_by_label = defaultdict(list)
    for index, metadata in enumerate(utterance_metadata):
        indices_by_label[_get_group_label(metadata, column)].append(index)
    if set(indices_by_label) == {_UNKNOWN_LABEL}:
        raise UserError(f'No utterance has a value for "{column}". Pass --corpus, with the same ids as the references.')
    rows = []
    for label, utterance_indices in indices_by_label.items():
        speakers = [utterance_metadata[index].speaker for index in utterance_indices]
        summary = summarize_error_counts(scores.error_counts[utterance_indices], speakers)
        is_small = summary["words"] < MIN_GROUP_WORDS or len(utterance_indices) < MIN_GROUP_UTTERANCES
        rows.append({"group": label, **summary, "small": is_small})
    if column == "duration":
        label_order = (*_DURATION_LABELS, _UNKNOWN_LABEL)
        return sorted(rows, key=lambda row: label_order.index(row["group"]))
    return sorted(rows, key=lambda row: -row["wer"])
