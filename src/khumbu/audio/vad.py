"""Voice activity detection (VAD) with the Silero VAD model."""

from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from khumbu.audio.io import Samples, resample_audio
from khumbu.audio.levels import measure_level
from khumbu.base.arrays import Array

_VAD_SAMPLE_RATE = 16000
_FRAME_SAMPLES = 512
FRAME_SECONDS = _FRAME_SAMPLES / _VAD_SAMPLE_RATE

_ONSET_THRESHOLD = 0.5
_OFFSET_THRESHOLD = 0.2
"""A candidate is a run of frames whose probabilities all exceed _OFFSET_THRESHOLD, and one exceeds _ONSET_THRESHOLD."""
_LOW_CONFIDENCE_THRESHOLD = 0.75
_HIGH_CONFIDENCE_THRESHOLD = 0.98
_MIN_HIGH_CONFIDENCE_FRAMES = 3
_MIN_SUSTAINED_FRAMES = 16
_MIN_GROUP_GAP_FRAMES = 15
_MIN_RELATIVE_LEVEL = 1 / 3
_SHORT_CLIP_SECONDS = 30
_PREFIX_PROBE_SECONDS = 1.5
_END_PROBE_SECONDS = 0.7

_TARGET_LEVEL = 0.5
_MAX_GAIN = 3000
_MAX_LOCAL_GAIN = 8
"""The maximum ratio of a quiet passage's gain to the gain of the complete recording."""
_PEAK_BLOCK_SAMPLES = _VAD_SAMPLE_RATE // 4
_PEAK_CONTEXT_BLOCKS = 3
"""A block's local level is the peak amplitude of that block and of this many blocks on each side."""
_GAIN_STEP_SAMPLES = 16


@cache
def _load_vad_model() -> Any:
    thread_count = torch.get_num_threads()
    from silero_vad import load_silero_vad

    torch.set_num_threads(thread_count)  # Importing silero_vad sets torch's thread count to 1.
    return load_silero_vad(sequence=True)


def _remove_dc_drift(samples: Samples) -> Samples:
    """Subtract the local mean, so that a DC offset does not contribute to the level."""
    frame_starts = np.arange(0, len(samples), _FRAME_SAMPLES)
    frame_lengths = np.diff(frame_starts, append=len(samples))
    frame_means = np.add.reduceat(samples, frame_starts) / frame_lengths
    # A median filter over three frames tracks a step in the DC offset, and is insensitive to speech.
    padded_means = np.pad(frame_means, 1, "edge")
    dc_offsets = np.sort([padded_means[:-2], frame_means, padded_means[2:]], axis=0)[1]
    return samples - dc_offsets.astype("f4").repeat(frame_lengths)


def _apply_automatic_gain(samples: Samples) -> Samples:
    """Scale `samples`, at _VAD_SAMPLE_RATE, towards _TARGET_LEVEL with a time-varying gain, and clip to [-1, 1]."""
    global_level = max(measure_level(samples), _TARGET_LEVEL / _MAX_GAIN)
    block_starts = np.arange(0, len(samples), _PEAK_BLOCK_SAMPLES)
    block_peaks = np.maximum.reduceat(np.abs(samples), block_starts)
    peak_windows = sliding_window_view(np.pad(block_peaks, _PEAK_CONTEXT_BLOCKS), 2 * _PEAK_CONTEXT_BLOCKS + 1)
    local_levels = peak_windows.max(1).clip(global_level / _MAX_LOCAL_GAIN, global_level)
    # Interpolate the gain linearly between block centers.
    block_positions = np.arange(0, len(samples), _GAIN_STEP_SAMPLES) / _PEAK_BLOCK_SAMPLES - 0.5
    gains = np.interp(block_positions, np.arange(len(block_peaks)), _TARGET_LEVEL / local_levels)
    scaled_samples = samples * gains.astype("f4").repeat(_GAIN_STEP_SAMPLES)[: len(samples)]
    return scaled_samples.clip(-1, 1)


def _compute_speech_probabilities(samples: Samples, sample_rate: int) -> Array:
    """Return the `(frame_count,)` speech probabilities. The model misses quiet speech, so the level is normalized."""
    samples = resample_audio(samples, sample_rate, _VAD_SAMPLE_RATE)
    if not len(samples):
        return samples
    samples = _remove_dc_drift(samples)
    return _load_vad_model().audio_forward(_apply_automatic_gain(samples))


def _is_high_confidence_speech(probabilities: Array) -> bool:
    """Return whether the frame `probabilities` are high for a sustained duration, or very high for a short one.

    Creaks, rumble and chirps also reach high probabilities, but lower ones and for fewer frames than most words.
    """
    speech_frame_count = int(np.count_nonzero(probabilities > _LOW_CONFIDENCE_THRESHOLD))
    if speech_frame_count >= _MIN_SUSTAINED_FRAMES:
        return True
    return speech_frame_count >= _MIN_HIGH_CONFIDENCE_FRAMES and float(probabilities.max()) > _HIGH_CONFIDENCE_THRESHOLD


def _is_low_confidence_speech(probabilities: Array) -> bool:
    return bool(probabilities.max(initial=0) > _LOW_CONFIDENCE_THRESHOLD)


def _group_candidates(probabilities: Array) -> list[list[tuple[int, int]]]:
    """Return the candidates' start and end frames, in groups that are at least _MIN_GROUP_GAP_FRAMES apart."""
    is_transition = np.diff(probabilities > _OFFSET_THRESHOLD, prepend=False, append=False)
    frame_runs = np.flatnonzero(is_transition).reshape(-1, 2).tolist()
    groups: list[list[tuple[int, int]]] = []
    for start, end in frame_runs:
        if probabilities[start:end].max() <= _ONSET_THRESHOLD:
            continue
        if not groups or start - groups[-1][-1][1] >= _MIN_GROUP_GAP_FRAMES:
            groups.append([])
        groups[-1].append((start, end))
    return groups


def detect_speech_spans(samples: Samples, sample_rate: int) -> list[tuple[int, int]]:
    """Return the start and exclusive end sample index of each speech span in the `(sample_count,)` `samples`.

    Low-confidence spans are included if their level is at least _MIN_RELATIVE_LEVEL times the median level of the
    high-confidence spans, or if a short clip has none of those. Automatic gain inflates the probability of quiet audio.
    """
    probabilities = _compute_speech_probabilities(samples, sample_rate)
    samples_per_frame = FRAME_SECONDS * sample_rate
    high_confidence_spans: list[tuple[int, int]] = []
    low_confidence_groups: list[list[tuple[int, int]]] = []
    for group in _group_candidates(probabilities):
        spans = [
            (round(start_frame * samples_per_frame), min(len(samples), round(end_frame * samples_per_frame)))
            for start_frame, end_frame in group
        ]
        group_probabilities = probabilities[group[0][0] : group[-1][1]]
        if _is_high_confidence_speech(group_probabilities):
            high_confidence_spans += spans
        elif _is_low_confidence_speech(group_probabilities):
            low_confidence_groups.append(spans)

    is_short_clip = len(samples) <= _SHORT_CLIP_SECONDS * sample_rate
    if not low_confidence_groups or not (high_confidence_spans or is_short_clip):
        return high_confidence_spans
    high_confidence_levels = [measure_level(samples[start:end]) for start, end in high_confidence_spans]
    min_level = _MIN_RELATIVE_LEVEL * np.median(high_confidence_levels) if high_confidence_spans else 0
    accepted_groups = [
        spans for spans in low_confidence_groups if measure_level(samples[spans[0][0] : spans[-1][1]]) >= min_level
    ]
    return sorted(chain(high_confidence_spans, *accepted_groups))


def contains_speech(samples: Samples, sample_rate: int) -> bool:
    """Return whether `samples` contains speech. A long clip's prefix is tested first, which usually suffices."""
    prefix = samples[: round(_PREFIX_PROBE_SECONDS * sample_rate)]
    if len(samples) >= 2 * len(prefix) and detect_speech_spans(prefix, sample_rate):
        return True
    return bool(detect_speech_spans(samples, sample_rate))


def has_speech_at_both_ends(samples: Samples, sample_rate: int) -> bool:
    """Return whether the first and the last _END_PROBE_SECONDS of `samples` both contain speech."""
    probe_length = round(_END_PROBE_SECONDS * sample_rate)
    probes = [samples] if len(samples) <= 2 * probe_length else [samples[:probe_length], samples[-probe_length:]]
    probabilities_by_probe = [_compute_speech_probabilities(probe, sample_rate) for probe in probes]
    return all(map(_is_low_confidence_speech, probabilities_by_probe))
