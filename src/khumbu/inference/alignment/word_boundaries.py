"""Refines word boundaries with signal energy, because a model emits a token at one frame in or near its sound."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from khumbu.audio.io import Samples
from khumbu.base.arrays import Array
from khumbu.inference.transcript import Span


class _ExtensionLimits(NamedTuple):
    """How far a word boundary may move outwards, and the longest low-energy gap that it may cross."""

    max_frames: int
    max_gap_frames: int


@dataclass(slots=True)
class _FrameRange:
    start: int
    end: int


_FRAMES_PER_SECOND = 100
_START_LIMITS = _ExtensionLimits(max_frames=20, max_gap_frames=1)
"""A sound that is separated from the start of a word by a gap is usually a breath."""
_END_LIMITS = _ExtensionLimits(max_frames=50, max_gap_frames=8)
"""The last sound of a word may follow the silent closure of a stop consonant."""
_PREEMPHASIS_COEFFICIENT = 0.9
_DIGITAL_SILENCE_DB = -110
_THRESHOLD_ABOVE_FLOOR_DB = 9
_MIN_THRESHOLD_BELOW_PEAK_DB = 20
_MAX_THRESHOLD_BELOW_PEAK_DB = 45


def compute_energy_mask(samples: Samples, sample_rate: int) -> Array:
    """Return a `(frames,)` boolean mask of the 10 ms frames of `samples` whose energy is well above the noise floor."""
    frame_starts = np.arange(0, len(samples) - 1, sample_rate / _FRAMES_PER_SECOND).astype(np.int64)
    if not len(frame_starts):
        return np.zeros(0, bool)
    # Pre-emphasis attenuates hum and amplifies fricatives.
    energy = np.add.reduceat(np.square(samples[1:] - _PREEMPHASIS_COEFFICIENT * samples[:-1]), frame_starts)
    energy_db = 10 * np.log10(energy + 1e-12)
    nonsilent_db = energy_db[energy_db > _DIGITAL_SILENCE_DB]  # Digital silence would bias the noise floor estimate.
    floor_db, peak_db = np.percentile(nonsilent_db, [5, 99]) if len(nonsilent_db) else (0, 0)
    threshold_db = min(floor_db + _THRESHOLD_ABOVE_FLOOR_DB, peak_db - _MIN_THRESHOLD_BELOW_PEAK_DB)
    threshold_db = max(threshold_db, peak_db - _MAX_THRESHOLD_BELOW_PEAK_DB)
    return energy_db > threshold_db


def _count_extension_frames(energy_mask: Array, limits: _ExtensionLimits) -> int:
    """Return the length in frames of the high-energy run at the start of `energy_mask`, within `limits`."""
    active_frame_ends = np.flatnonzero(energy_mask[: limits.max_frames]) + 1
    sentinel_end = limits.max_frames + limits.max_gap_frames + 2  # Guarantees a long gap after the last active frame.
    is_long_gap = np.diff(active_frame_ends, prepend=0, append=sentinel_end) > limits.max_gap_frames + 1
    gap_starts = np.append(0, active_frame_ends)
    return int(gap_starts[is_long_gap.argmax()])


def _combine_segment_masks(segment_masks: Sequence[tuple[float, Array]]) -> Array:
    """Return the `(frames,)` energy mask of the whole recording. It is false between segments."""
    frame_count = max(round(start * _FRAMES_PER_SECOND) + len(mask) for start, mask in segment_masks)
    energy_mask = np.zeros(frame_count, bool)
    for start, mask in segment_masks:
        start_frame = round(start * _FRAMES_PER_SECOND)
        energy_mask[start_frame : start_frame + len(mask)] = mask
    return energy_mask


def _find_active_range(word: Span, energy_mask: Array) -> _FrameRange:
    """Return the frame range of `word` without its low-energy edges, or the full range if no frame has high energy."""
    start_frame = round(word.start * _FRAMES_PER_SECOND)
    end_frame = round(word.end * _FRAMES_PER_SECOND)
    active_frames = start_frame + np.flatnonzero(energy_mask[start_frame:end_frame])
    if not len(active_frames):
        return _FrameRange(start_frame, end_frame)
    return _FrameRange(int(active_frames[0]), int(active_frames[-1]) + 1)


def refine_word_boundaries(words: Sequence[Span], segment_masks: Sequence[tuple[float, Array]]) -> list[Span]:
    """Return `words` with each start and end moved to the edge of the surrounding high-energy region.

    `segment_masks` contains each segment's start time in seconds and its `compute_energy_mask`. If there is no gap
    between two words, the first is extended to the start of the second.
    """
    energy_mask = _combine_segment_masks(segment_masks)
    frame_ranges = [_find_active_range(word, energy_mask) for word in words]
    for index, frame_range in enumerate(frame_ranges):
        previous_end = frame_ranges[index - 1].end if index > 0 else 0
        next_start = frame_ranges[index + 1].start if index + 1 < len(frame_ranges) else None
        preceding_mask = energy_mask[previous_end : frame_range.start]
        following_mask = energy_mask[frame_range.end : next_start]
        frame_range.start -= _count_extension_frames(preceding_mask[::-1], _START_LIMITS)
        frame_range.end += _count_extension_frames(following_mask, _END_LIMITS)
    return [
        replace(word, start=frame_range.start / _FRAMES_PER_SECOND, end=frame_range.end / _FRAMES_PER_SECOND)
        for word, frame_range in zip(words, frame_ranges, strict=True)
    ]
