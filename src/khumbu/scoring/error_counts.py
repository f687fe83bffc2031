"""Levenshtein alignment and edit operation counts. Ties between alignments are broken as in Kaldi and icefall."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from rapidfuzz.distance import LCSseq, Levenshtein

from khumbu.base.errors import UserError
from khumbu.text.scoring_normalizers import SCORING_NORMALIZERS, UNSPACED_SCRIPT_RANGES, unify_encoding

UNIT_SPLITTERS: dict[str, Callable[[str], list[str]]] = {
    "word": str.split,
    "char": lambda text: list("".join(text.split())),
    "mixed": lambda text: re.findall(rf"[{UNSPACED_SCRIPT_RANGES}]|[^\s{UNSPACED_SCRIPT_RANGES}]+", text),
}
"""The tokenizer of each scoring unit. `mixed` splits Chinese, Japanese, Thai and Lao by character, the rest by word."""
METRIC_NAMES = {"word": "WER", "char": "CER", "mixed": "MER"}
MAX_UTTERANCE_UNITS = 1_000_000
_MAX_KALDI_MATRIX_CELLS = 4_000_000
"""Kaldi's alignment stores the full edit distance matrix. Above this size, RapidFuzz finds one of equal cost."""

AlignedPair = tuple[str, str]
"""A reference unit and a hypothesis unit. The first is empty for an insertion, and the second for a deletion."""


class ErrorCounts(NamedTuple):
    """The reference length and the number of edit operations of each type, in scoring units."""

    reference_length: int = 0
    insertions: int = 0
    deletions: int = 0
    substitutions: int = 0

    @property
    def total(self) -> int:
        return self.insertions + self.deletions + self.substitutions

    @property
    def error_rate(self) -> float:
        """The errors as a percentage of `reference_length`."""
        return 100 * self.total / max(self.reference_length, 1)

    def to_dict(self) -> dict[str, float]:
        """Return the error rate and the counts under their `results.json` keys."""
        return {
            "wer": round(self.error_rate, 4),
            "errors": self.total,
            "words": self.reference_length,
            "ins": self.insertions,
            "del": self.deletions,
            "sub": self.substitutions,
        }


def align_units(reference: Sequence[str], hypothesis: Sequence[str]) -> list[AlignedPair]:
    """Return a minimum edit distance alignment of the unit sequences `reference` and `hypothesis`."""
    if len(reference) * len(hypothesis) <= _MAX_KALDI_MATRIX_CELLS:
        import kaldialign

        return list(kaldialign.align(reference, hypothesis, ""))
    pairs: list[AlignedPair] = []
    for opcode in Levenshtein.opcodes(reference, hypothesis):
        reference_span = reference[opcode.src_start : opcode.src_end]
        hypothesis_span = hypothesis[opcode.dest_start : opcode.dest_end]
        pairs.extend(zip_longest(reference_span, hypothesis_span, fillvalue=""))
    return pairs


def count_edit_operations(reference: Sequence[str], hypothesis: Sequence[str]) -> tuple[int, int, int, int]:
    """Return the fields of `ErrorCounts`. The full alignment is computed only if the edit distance is ambiguous."""
    reference_length = len(reference)
    if reference_length * len(hypothesis) > MAX_UTTERANCE_UNITS**2:
        raise UserError(
            f"An utterance is limited to about {MAX_UTTERANCE_UNITS:,} words or characters, "
            f"got {reference_length:,}. Split it."
        )
    length_difference = len(hypothesis) - reference_length
    insertions = length_difference if length_difference > 0 else 0
    deletions = insertions - length_difference
    substitutions = Levenshtein.distance(reference, hypothesis) - insertions - deletions
    match_count = reference_length - deletions - substitutions
    # Replacing two substitutions with an insertion and a deletion has the same cost and adds one match. That is
    # possible only if the longest common subsequence exceeds `match_count`, which is rare.
    if substitutions > 1 and LCSseq.similarity(reference, hypothesis) > match_count:
        replacement_count = len(align_units(reference, hypothesis)) - reference_length - insertions
        insertions += replacement_count
        deletions += replacement_count
        substitutions -= 2 * replacement_count
    return reference_length, insertions, deletions, substitutions


def make_unit_splitter(unit: str, normalizer: str) -> Callable[[str], list[str]]:
    """Return a function that applies the scoring normalizer named `normalizer` to a text, and splits it by `unit`."""
    split_units = UNIT_SPLITTERS[unit]
    normalize_text = SCORING_NORMALIZERS[normalizer]
    if normalizer == "none":  # Splitting makes it unnecessary to collapse whitespace first.
        normalize_text = unify_encoding
    return lambda text: split_units(normalize_text(text))


def count_errors(reference: str, hypothesis: str, unit: str = "word", normalizer: str = "none") -> ErrorCounts:
    """Return the error counts of one utterance, after applying `normalizer` and splitting both texts by `unit`."""
    split_units = make_unit_splitter(unit, normalizer)
    return ErrorCounts(*count_edit_operations(split_units(reference), split_units(hypothesis)))


def count_total_errors(
    references: Iterable[str], hypotheses: Iterable[str], unit: str = "word", normalizer: str = "none"
) -> ErrorCounts:
    """Return the sum of `count_errors` over corresponding elements of `references` and `hypotheses`."""
    utterance_counts = (
        count_errors(reference, hypothesis, unit, normalizer)
        for reference, hypothesis in zip(references, hypotheses, strict=True)
    )
    field_totals = map(sum, zip(*utterance_counts, strict=True))
    return ErrorCounts(*field_totals)
