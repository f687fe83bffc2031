"""Scoring of a set of hypotheses against its references."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from khumbu.base.errors import UserError, format_suggestion, format_truncated_list
from khumbu.scoring.bootstrap import compute_confidence_interval
from khumbu.scoring.error_counts import (
    UNIT_SPLITTERS,
    AlignedPair,
    ErrorCounts,
    align_units,
    count_edit_operations,
    count_total_errors,
    make_unit_splitter,
)
from khumbu.text.scoring_normalizers import SCORING_NORMALIZERS
from khumbu.text.tags import find_tags

log = logging.getLogger(__name__)

_NORMALIZATION_CHECK_UTTERANCES = 20
_NORMALIZATION_CHECK_CHARACTERS = 2000


class UtteranceMetadata(NamedTuple):
    """The corpus metadata of an utterance, by which error rates can be grouped."""

    speaker: str | None = None
    duration: float | None = None
    """The duration in seconds."""
    columns: Mapping[str, str] = {}
    """The values of the corpus's other columns, by column name."""


def summarize_error_counts(error_counts: NDArray[np.int64], speakers: list[str | None]) -> dict[str, Any]:
    """Return the total counts, the error rate with its confidence interval, and the sentence error rate.

    `error_counts` has shape `(utterance_count, 4)`, with the fields of `ErrorCounts` in each row. `speakers` has the
    speaker of each utterance, or is empty. The keys are those of `results.json`, and rates are in percent.
    """
    error_totals = error_counts[:, 1:].sum(1)
    interval = compute_confidence_interval(error_totals, error_counts[:, 0], speakers)
    low, high, resampling_unit = interval or (None, None, None)
    total_counts = ErrorCounts(*error_counts.sum(0).tolist())
    sentence_count = len(error_counts)
    incorrect_sentence_count = int(np.count_nonzero(error_totals))
    return {
        **total_counts.to_dict(),
        "wer_low": low,
        "wer_high": high,
        "resampled": resampling_unit,
        "ser": round(100 * incorrect_sentence_count / sentence_count, 4),
        "wrong_sentences": incorrect_sentence_count,
        "sentences": sentence_count,
    }


@dataclass
class ScoringResult:
    """The error counts of `hypotheses` against `references`, which are matched by utterance id.

    The words of a reference without a hypothesis count as deletions. `unit` is a key of `UNIT_SPLITTERS`, and
    `normalizer` is a key of `SCORING_NORMALIZERS`.
    """

    references: Mapping[str, str]
    hypotheses: Mapping[str, str]
    unit: str = "word"
    normalizer: str = "none"
    metadata: Mapping[str, UtteranceMetadata] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._validate_arguments()
        self.utterance_ids = list(self.references)
        self.missing_ids = [utterance_id for utterance_id in self.references if utterance_id not in self.hypotheses]
        if self.missing_ids:
            log.warning(
                "There is no hypothesis for %s; their words count as deleted.", format_truncated_list(self.missing_ids)
            )
        utterance_counts = (
            count_edit_operations(reference, hypothesis) for reference, hypothesis in self.iterate_unit_sequences()
        )
        self.error_counts = np.fromiter(chain.from_iterable(utterance_counts), np.int64).reshape(-1, 4)
        """`(utterance_count, 4)`: the fields of `ErrorCounts` for each utterance."""
        self.error_totals = self.error_counts[:, 1:].sum(1)
        """`(utterance_count,)`: the number of errors in each utterance."""
        if not self.error_counts[:, 0].any():
            raise UserError(
                "The references contain no words, so the error rate is undefined. Each line must be `ID word word ...`."
            )

    def _validate_arguments(self) -> None:
        for setting_name, value, choices in (
            ("unit", self.unit, UNIT_SPLITTERS),
            ("normalizer", self.normalizer, SCORING_NORMALIZERS),
        ):
            if value not in choices:
                raise UserError(f'Unknown {setting_name} "{value}". {format_suggestion(value, choices)}')
        unmatched_ids = [utterance_id for utterance_id in self.hypotheses if utterance_id not in self.references]
        if unmatched_ids:
            raise UserError(
                f"There is no reference for {format_truncated_list(unmatched_ids)}. "
                "Check that both files belong to the same set."
            )

    def count_tags(self) -> Counter[str]:
        """Count the non-speech tags in the references and hypotheses. Tags are not scored."""
        texts = chain(self.references.values(), self.hypotheses.values())
        return Counter(chain.from_iterable(map(find_tags, texts)))

    def warn_if_unnormalized(self) -> None:
        """Log a warning if `normalizer` is `none`, and `basic` would remove more than 25% of the errors.

        The fraction is estimated from a prefix of each of the first utterances.
        """
        if self.normalizer != "none":
            return
        sample_ids = self.utterance_ids[:_NORMALIZATION_CHECK_UTTERANCES]
        prefix = slice(_NORMALIZATION_CHECK_CHARACTERS)
        references = [self.references[utterance_id][prefix] for utterance_id in sample_ids]
        hypotheses = [self.hypotheses.get(utterance_id, "")[prefix] for utterance_id in sample_ids]
        normalized_error_count = count_total_errors(references, hypotheses, self.unit, "basic").total
        raw_error_count = count_total_errors(references, hypotheses, self.unit, "none").total
        if normalized_error_count < 0.75 * raw_error_count:
            log.warning("Many errors are only of case or punctuation. `--normalize basic` ignores those.")

    def iterate_unit_sequences(self) -> Iterator[tuple[list[str], list[str]]]:
        """Yield the normalized reference units and hypothesis units of each utterance, in `utterance_ids` order."""
        split_units = make_unit_splitter(self.unit, self.normalizer)
        for utterance_id, reference in self.references.items():
            yield split_units(reference), split_units(self.hypotheses.get(utterance_id, ""))

    def iterate_alignments(self) -> Iterator[list[AlignedPair]]:
        """Yield the alignment of each utterance, in `utterance_ids` order."""
        for reference, hypothesis in self.iterate_unit_sequences():
            if reference == hypothesis:
                yield list(zip(reference, hypothesis, strict=True))
            else:
                yield align_units(reference, hypothesis)

    def get_metadata(self, utterance_id: str) -> UtteranceMetadata:
        """Return the metadata of `utterance_id`, or empty metadata if there is none."""
        return self.metadata.get(utterance_id) or UtteranceMetadata()

    @property
    def speakers(self) -> list[str | None]:
        """The speaker of each utterance, or an empty list if there is no metadata."""
        if not self.metadata:
            return []
        return [self.get_metadata(utterance_id).speaker for utterance_id in self.utterance_ids]

    def to_dict(self) -> dict[str, Any]:
        """Return the summary that `khumbu score --json` prints and that `results.json` contains."""
        return {
            **summarize_error_counts(self.error_counts, self.speakers),
            "missing": len(self.missing_ids),
            "unit": self.unit,
            "normalize": self.normalizer,
        }
