"""Bootstrap 95% confidence intervals for error rates and their differences (Bisani and Ney, 2004).

The bootstrap is studentized (arXiv 1411.5279), because percentile intervals are too narrow for about a dozen speakers.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MIN_BOOTSTRAP_SPEAKERS = 5
"""With fewer speakers, utterances are resampled instead, and the interval does not generalize to other speakers."""

_RESAMPLE_COUNT = 2000
_MAX_BATCH_ELEMENTS = 1 << 22
_MIN_STANDARD_ERROR_FRACTION = 0.4
"""The lower bound on the standard error of a resample, as a fraction of that of the original sample.

If one speaker has most of the errors, the resamples without that speaker would otherwise make the interval unbounded.
"""
_ZERO_ERROR_UPPER_BOUND = 3.69
"""The upper confidence limit of an observed error count of 0: the Poisson mean at which P(0) is 2.5%."""


class ConfidenceInterval(NamedTuple):
    """A 95% confidence interval, with bounds in percent."""

    low: float
    high: float
    resampling_unit: str
    """`speakers` or `utterances`."""


def _estimate_error_rate(
    multiplicities: NDArray[Any], error_counts: NDArray[Any], word_counts: NDArray[Any]
) -> tuple[Any, Any]:
    """Return the error rate, as a fraction, and its standard error. Both have shape `(...)`.

    `multiplicities` has shape `(..., pair_count)`, and gives the number of speakers or utterances with each pair of
    `error_counts` and `word_counts`. The standard error is at least half an error, because the t-statistic of a
    resample without errors would otherwise be infinite.
    """
    total_word_count = (multiplicities @ word_counts).clip(1)
    error_rate = multiplicities @ error_counts / total_word_count
    squared_residual_sum = (
        multiplicities @ error_counts**2
        - 2 * error_rate * (multiplicities @ (error_counts * word_counts))
        + error_rate**2 * (multiplicities @ word_counts**2)
    )
    standard_error = np.sqrt(squared_residual_sum + 0.25) / total_word_count
    return error_rate, standard_error


def _compute_studentized_bounds(error_counts: NDArray[Any], word_counts: NDArray[Any]) -> tuple[float, float]:
    """Return the 95% bootstrap-t interval, as fractions, from the counts of each speaker or utterance."""
    sample_size = len(word_counts)
    # Elements with equal counts are interchangeable, so a resample is a multinomial draw over the distinct pairs.
    distinct_pairs, multiplicities = np.unique(error_counts + 1j * word_counts, return_counts=True)
    pair_error_counts = distinct_pairs.real
    pair_word_counts = distinct_pairs.imag
    error_rate, standard_error = _estimate_error_rate(multiplicities, pair_error_counts, pair_word_counts)
    min_standard_error = _MIN_STANDARD_ERROR_FRACTION * standard_error

    rng = np.random.default_rng(0)
    batch_count = math.ceil(_RESAMPLE_COUNT * len(distinct_pairs) / _MAX_BATCH_ELEMENTS)
    batch_size = math.ceil(_RESAMPLE_COUNT / batch_count)
    t_statistics = []
    for _ in range(batch_count):
        resamples = rng.multinomial(sample_size, multiplicities / sample_size, batch_size)
        resample_error_rates, resample_standard_errors = _estimate_error_rate(
            resamples, pair_error_counts, pair_word_counts
        )
        t_statistics.append((resample_error_rates - error_rate) / resample_standard_errors.clip(min_standard_error))
    low, high = error_rate - standard_error * np.quantile(np.concatenate(t_statistics), [0.975, 0.025])
    return low, high


def compute_confidence_interval(
    error_counts: NDArray[Any], word_counts: NDArray[Any], speakers: Sequence[str | None] = (), signed: bool = False
) -> ConfidenceInterval | None:
    """Return the 95% confidence interval of `sum(error_counts) / sum(word_counts)`, in percent.

    Both arrays have shape `(utterance_count,)`. If `signed`, `error_counts` contains differences between two systems,
    and the lower bound may be negative. Speakers are resampled if `speakers` has at least `MIN_BOOTSTRAP_SPEAKERS`
    distinct names, and each utterance whose speaker is unknown then counts as a separate speaker. Return None if there
    are fewer than two utterances, or no words.
    """
    known_speakers = sorted(filter(None, set(speakers)))
    resampling_unit = "utterances"
    if len(known_speakers) >= MIN_BOOTSTRAP_SPEAKERS:
        resampling_unit = "speakers"
        speaker_to_id = {speaker: speaker_id for speaker_id, speaker in enumerate(known_speakers)}
        speaker_ids = [
            speaker_to_id[speaker] if speaker else len(known_speakers) + utterance_index
            for utterance_index, speaker in enumerate(speakers)
        ]
        contiguous_ids = np.unique(speaker_ids, return_inverse=True)[1]
        error_counts = np.bincount(contiguous_ids, error_counts)
        word_counts = np.bincount(contiguous_ids, word_counts)
    if len(word_counts) < 2 or not word_counts.any():
        return None
    if error_counts.any():
        low, high = _compute_studentized_bounds(error_counts, word_counts)
    else:
        high = _ZERO_ERROR_UPPER_BOUND / word_counts.sum()
        low = -high
    if not signed:
        low = max(0, low)
    return ConfidenceInterval(round(100 * float(low), 4), round(100 * float(high), 4), resampling_unit)
