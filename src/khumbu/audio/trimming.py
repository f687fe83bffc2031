"""Trimming non-speech from the ends of an utterance.

The VAD locates speech approximately. The exact endpoints are computed from the per-sample energy relative to its peak,
so that they depend neither on the VAD's frame grid nor on the audio around the utterance.
"""

import numpy as np

from khumbu.audio.io import Samples
from khumbu.audio.levels import compute_sliding_energy, strip_digital_silence
from khumbu.audio.vad import has_speech_at_both_ends
from khumbu.base.arrays import Array

SampleSpan = tuple[int, int]
"""A start index and an exclusive end index, in samples."""

MARGIN_SECONDS = 0.2
"""The duration of non-speech that is retained on each side of the speech."""
_ENERGY_WINDOW_SECONDS = 0.01
_SPEECH_RANGE_DB = 25
_MAX_EXTENSION_SECONDS = 0.15
"""The maximum outward shift of a VAD endpoint by the energy-based refinement."""
_MAX_REDUCTION_SECONDS = 0.35
"""The maximum inward shift of a VAD endpoint by the energy-based refinement."""
_AUDIBLE_RANGE_DB = 35
_MAX_UNPROBED_SECONDS = 0.5
"""An audible sound that is farther than this from the loud speech may be quiet speech, and needs the VAD."""


class _EnergyContour:
    """A clip's short-time energy at every sample, relative to its maximum."""

    def __init__(self, samples: Samples, sample_rate: int) -> None:
        self._window_length = round(_ENERGY_WINDOW_SECONDS * sample_rate)
        if len(samples) > self._window_length:
            self._energy = compute_sliding_energy(samples, self._window_length)
        else:
            self._energy = np.ones(1)
        self._peak_energy = self._energy.max()

    def _compute_mask(self, range_db: float) -> Array:
        return self._energy >= self._peak_energy * 10 ** (-range_db / 10)

    def find_endpoints(self, range_db: float) -> SampleSpan:
        """Return the centers of the first and last window that is within `range_db` of the peak."""
        mask = self._compute_mask(range_db)
        center_offset = self._window_length // 2
        start = int(mask.argmax())
        end = len(mask) - int(mask[::-1].argmax())
        return start + center_offset, end + center_offset

    def measure_longest_pause(self, range_db: float) -> int:
        """Return the maximum distance, in samples, between consecutive windows within `range_db` of the peak."""
        loud_window_indices = np.flatnonzero(self._compute_mask(range_db)[:: self._window_length])
        return int(np.diff(loud_window_indices).max(initial=0)) * self._window_length


def remove_silent_edges(samples: Samples, start: int, end: int) -> SampleSpan:
    """Shrink a span to exclude digital silence, whose features are far outside the range of any real background."""
    inner_start, inner_end = strip_digital_silence(samples[start:end])
    if inner_end <= inner_start:
        return start, end
    return start + inner_start, start + inner_end


def _add_margins(samples: Samples, sample_rate: int, start: int, end: int) -> SampleSpan:
    margin_samples = round(MARGIN_SECONDS * sample_rate)
    return remove_silent_edges(samples, max(0, start - margin_samples), min(len(samples), end + margin_samples))


def refine_span(samples: Samples, sample_rate: int, span: SampleSpan) -> SampleSpan:
    """Return the span of `samples` to decode: the VAD's `span` with energy-based endpoints and MARGIN_SECONDS."""
    vad_start, vad_end = span
    max_extension_samples = round(_MAX_EXTENSION_SECONDS * sample_rate)
    max_reduction_samples = round(_MAX_REDUCTION_SECONDS * sample_rate)
    offset = max(0, vad_start - max_extension_samples)
    contour = _EnergyContour(samples[offset : vad_end + max_extension_samples], sample_rate)
    loud_start, loud_end = contour.find_endpoints(_SPEECH_RANGE_DB)
    start = min(offset + loud_start, vad_start + max_reduction_samples)
    end = max(offset + loud_end, vad_end - max_reduction_samples)
    return _add_margins(samples, sample_rate, start, end)


def trim_single_utterance(samples: Samples, sample_rate: int, max_pause_seconds: float) -> SampleSpan | None:
    """Return the speech span of a clip that contains one utterance, running the VAD only on its ends.

    Return None if the clip may contain anything else, such as a pause longer than `max_pause_seconds`. The VAD costs
    about as much as a small acoustic model, so this saves time on the most common input.
    """
    contour = _EnergyContour(samples, sample_rate)
    start, end = contour.find_endpoints(_SPEECH_RANGE_DB)
    audible_start, audible_end = contour.find_endpoints(_AUDIBLE_RANGE_DB)
    if max(start - audible_start, audible_end - end) > _MAX_UNPROBED_SECONDS * sample_rate:
        return None
    if contour.measure_longest_pause(_SPEECH_RANGE_DB) > max_pause_seconds * sample_rate:
        return None
    start, end = _add_margins(samples, sample_rate, start, end)
    return (start, end) if has_speech_at_both_ends(samples[start:end], sample_rate) else None
