"""Paired comparison of the error rates of two systems on the same utterances."""

from dataclasses import replace
from typing import Any

import numpy as np

from khumbu.base.errors import UserError, format_truncated_list
from khumbu.scoring.bootstrap import compute_confidence_interval
from khumbu.scoring.scores import ScoringResult


def _get_reference_units(scores: ScoringResult) -> dict[str, list[str]]:
    """Return the normalized reference units by utterance id."""
    references = (reference for reference, _ in scores.iterate_unit_sequences())
    return dict(zip(scores.utterance_ids, references, strict=True))


def _check_comparable(scores_a: ScoringResult, scores_b: ScoringResult) -> None:
    """Raise `UserError` unless both results have the same normalizer, unit and normalized references."""
    for setting_name, value_a, value_b in (
        ("normalizers", scores_a.normalizer, scores_b.normalizer),
        ("units", scores_a.unit, scores_b.unit),
    ):
        if value_a != value_b:
            raise UserError(
                f"The systems have different {setting_name}, {value_a} and {value_b}. "
                "Make their `score` settings equal."
            )
    references_a = _get_reference_units(scores_a)
    references_b = _get_reference_units(scores_b)
    mismatched_ids = sorted(
        utterance_id
        for utterance_id in references_a.keys() | references_b.keys()
        if references_a.get(utterance_id) != references_b.get(utterance_id)
    )
    if mismatched_ids:
        raise UserError(
            f"The systems were scored on different references, such as {format_truncated_list(mismatched_ids)}. "
            "Decode the same set."
        )


def compare_systems(scores_a: ScoringResult, scores_b: ScoringResult, max_examples: int = 5) -> dict[str, Any]:
    """Compare system B with system A, and return the object that `khumbu compare --json` prints.

    `difference` is the error rate of B minus that of A in percentage points, and `low` and `high` are its paired 95%
    confidence interval. `changed` lists up to `max_examples` utterances whose error counts differ most.
    """
    _check_comparable(scores_a, scores_b)
    if scores_a.utterance_ids != scores_b.utterance_ids:
        scores_b = replace(scores_b, references=scores_a.references)  # Rescore B in the utterance order of A.
    error_differences = scores_b.error_totals - scores_a.error_totals
    word_counts = scores_a.error_counts[:, 0]
    interval = compute_confidence_interval(error_differences, word_counts, scores_a.speakers, signed=True)
    low, high, resampling_unit = interval or (None, None, None)

    examples = []
    for index in np.argsort(-abs(error_differences), kind="stable")[:max_examples].tolist():
        if not error_differences[index]:
            continue
        utterance_id = scores_a.utterance_ids[index]
        examples.append(
            {
                "id": utterance_id,
                "change": int(error_differences[index]),
                "reference": scores_a.references[utterance_id],
                "a": scores_a.hypotheses.get(utterance_id, ""),
                "b": scores_b.hypotheses.get(utterance_id, ""),
            }
        )
    return {
        "a": scores_a.to_dict(),
        "b": scores_b.to_dict(),
        "difference": round(100 * int(error_differences.sum()) / int(word_counts.sum()), 4),
        "low": low,
        "high": high,
        "resampled": resampling_unit,
        "better": int((error_differences < 0).sum()),
        "worse": int((error_differences > 0).sum()),
        "changed": examples,
    }
