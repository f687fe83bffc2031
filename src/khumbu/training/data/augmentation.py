"""Augmentation of log-mel features: noise, tempo, warping, padding and SpecAugment masks (arXiv 1904.08779)."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from khumbu.base.arrays import Array
from khumbu.base.jit import compile_kernel
from khumbu.config.recipe import AugmentConfig
from khumbu.features.store import StoredFeatures

Features = NDArray[np.float32]
"""`(frames, bins)` log-mel energies, in nats."""

_LOG_FLOOR = math.log(np.finfo(np.float32).eps)
"""The log-mel energy of digital silence."""
_NATS_PER_DB = math.log(10) / 10
_BACKGROUND_THRESHOLD_DB = 35
"""Leading and trailing frames this far below the peak are background, which padding may replace."""
_GUARD_FRAMES = 5
"""The number of background frames retained on each side of the speech, since they may contain a weak consonant."""
_BINS_PER_BAND = 8


@compile_kernel
def _interpolate_bilinear(source: Array, frame_positions: Array, bin_positions: Array, output: Array) -> None:
    """Set `output[t, f] = source[frame_positions[t], bin_positions[f]]`, by bilinear interpolation."""
    for output_frame in range(len(frame_positions)):
        source_frame = int(frame_positions[output_frame])
        previous_frame = source[source_frame]
        next_frame = source[min(source_frame + 1, len(source) - 1)]
        time_weight = np.float32(frame_positions[output_frame] - source_frame)
        for output_bin in range(len(bin_positions)):
            lower_bin = int(bin_positions[output_bin])
            upper_bin = min(lower_bin + 1, len(bin_positions) - 1)
            lower_value = previous_frame[lower_bin] + time_weight * (next_frame[lower_bin] - previous_frame[lower_bin])
            upper_value = previous_frame[upper_bin] + time_weight * (next_frame[upper_bin] - previous_frame[upper_bin])
            bin_weight = bin_positions[output_bin] - np.float32(lower_bin)
            output[output_frame, output_bin] = lower_value + bin_weight * (upper_value - lower_value)


def _interpolate_over_bins(control_points: NDArray[np.float64], bin_count: int) -> NDArray[np.float64]:
    """Return the `(bin_count,)` piecewise-linear curve through `control_points`, evenly spaced over the bins."""
    return np.interp(np.arange(bin_count), np.linspace(0, bin_count, len(control_points)), control_points)


def _mix_noise(features: Features, noise: StoredFeatures, snr_db: float, rng: np.random.Generator) -> Features:
    """Return `features` with the energies of a random segment of `noise` added at `snr_db`. Short noise is looped."""
    frame_count = min(len(features), noise.frame_count)
    frame_offset = int(rng.integers(noise.frame_count - frame_count + 1))
    noise_segment = noise._replace(start_frame=noise.start_frame + frame_offset, frame_count=frame_count).load()
    speech_energies = np.exp(features)
    noise_energies = np.exp(np.resize(noise_segment, features.shape))
    noise_gain = np.float32(speech_energies.sum() / noise_energies.sum() * 10 ** (-snr_db / 10))
    return np.log(speech_energies + noise_energies * noise_gain)


def _add_colored_noise(features: Features, rng: np.random.Generator) -> Features:
    """Return `features` with random noise added, 10 to 40 dB below a perturbed copy of their mean spectrum."""
    speech_energies = np.exp(features)
    spectral_perturbation = np.exp(_interpolate_over_bins(rng.normal(size=5), features.shape[1]))
    noise_gain = 10 ** -rng.uniform(1, 4)
    noise_spectrum = speech_energies.mean(0) * spectral_perturbation * noise_gain
    return np.log(speech_energies + noise_spectrum.astype("f4") * rng.standard_exponential(features.shape, np.float32))


def _apply_spec_augment(features: Features, config: AugmentConfig, rng: np.random.Generator) -> None:
    """Apply SpecAugment's frequency and time masks in place. Masked values are set to the mean of their bin."""
    frame_count, bin_count = features.shape
    bin_means = features.mean(0)
    for _ in range(config.frequency_masks):
        width = rng.integers(min(config.frequency_mask_bins, bin_count) + 1)
        start = rng.integers(bin_count - width + 1)
        features[:, start : start + width] = bin_means[start : start + width]
    max_masked_frames = config.time_mask_share * frame_count
    time_mask_count = min(config.time_masks, math.ceil(max_masked_frames / config.time_mask_frames))
    for _ in range(time_mask_count):
        max_width = min(config.time_mask_frames, int(max_masked_frames / time_mask_count))
        width = rng.integers(max_width + 1)
        start = rng.integers(frame_count - width + 1)
        features[start : start + width] = bin_means


def _strip_background(features: Features) -> Features:
    """Return `features` without the leading and trailing frames that contain only background in every band."""
    frame_count, bin_count = features.shape
    band_count = bin_count // _BINS_PER_BAND
    band_levels = features[:, : band_count * _BINS_PER_BAND].reshape(frame_count, -1, _BINS_PER_BAND).max(2)
    low_band_levels = band_levels[:, : band_count // 2].max(1)
    is_speech = low_band_levels > low_band_levels.max() - _BACKGROUND_THRESHOLD_DB * _NATS_PER_DB
    # A fricative has little energy in the lower bands, but exceeds the background level in an upper one.
    background_levels = band_levels[low_band_levels <= low_band_levels.min() + 1].mean(0)
    is_speech |= (band_levels > background_levels + 10 * _NATS_PER_DB).any(1)
    speech_indices = np.flatnonzero(is_speech)
    start = max(0, speech_indices[0] - _GUARD_FRAMES)
    stop = speech_indices[-1] + 1 + _GUARD_FRAMES
    return features[start:stop]


def _fill_with_nonspeech(padding: Features, speech_level: float, rng: np.random.Generator) -> None:
    """Fill `padding` with digital silence, or with colored noise 15 to 50 dB below `speech_level`, a log-energy."""
    if rng.random() < 0.4:
        padding[:] = _LOG_FLOOR
        return
    bin_count = padding.shape[1]
    spectral_tilt = np.linspace(-0.5, 0.5, bin_count) * rng.uniform(-2, 10)  # White noise rises by about 9 nats.
    noise_level = speech_level - rng.uniform(15, 50) * _NATS_PER_DB
    spectrum = noise_level + spectral_tilt + 0.5 * _interpolate_over_bins(rng.normal(size=5), bin_count)
    # A bin's log-energy varies less where the mel filter is wider.
    standard_deviations = np.linspace(1.2, 0.35, bin_count, dtype=np.float32)
    noise = spectrum + standard_deviations * rng.standard_normal(padding.shape, np.float32)
    np.maximum(noise, _LOG_FLOOR, out=padding)


def _sample_scale_factor(max_deviation: float, rng: np.random.Generator) -> float:
    """Return a uniform random factor between `1 - max_deviation` and `1 + max_deviation`."""
    return 1 + rng.uniform(-1, 1) * max_deviation


def _sample_speech_span(
    input_frame_count: int, output_frame_count: int, config: AugmentConfig, rng: np.random.Generator
) -> slice:
    """Return the output frames that the speech occupies, at a random tempo and offset. The rest is padding."""
    speech_frame_count = round(input_frame_count * _sample_scale_factor(config.tempo, rng))
    speech_frame_count = min(max(speech_frame_count, 1), output_frame_count)
    start = int(rng.integers(output_frame_count - speech_frame_count + 1))
    return slice(start, start + speech_frame_count)


def _apply_time_warp(frame_positions: Array, frame_count: int, max_shift: int, rng: np.random.Generator) -> Array:
    """Return `frame_positions` after SpecAugment's time warp, which moves a random frame by up to `max_shift`."""
    if not max_shift or frame_count <= 2 * max_shift + 2:
        return frame_positions
    anchor = rng.uniform(max_shift + 1, frame_count - max_shift - 1)
    shifted_anchor = anchor + rng.uniform(-max_shift, max_shift)
    return np.interp(frame_positions, [0, shifted_anchor, frame_count - 1], [0, anchor, frame_count - 1])


def _sample_bin_positions(bin_count: int, config: AugmentConfig, rng: np.random.Generator) -> Array:
    """Return the `(bin_count,)` fractional input bin of each output bin, after frequency warping and jitter."""
    bin_positions = np.arange(bin_count) * _sample_scale_factor(config.frequency_warp, rng)
    bin_positions += _interpolate_over_bins(rng.uniform(-1, 1, 6), bin_count) * config.frequency_jitter
    return bin_positions.clip(0, bin_count - 1).astype("f4")


def _apply_additive_noise(
    features: Features, config: AugmentConfig, noise_features: Sequence[StoredFeatures], rng: np.random.Generator
) -> Features:
    """Return `features` with recorded noise and colored noise added, each with its configured probability."""
    if noise_features and rng.random() < config.noise_probability:
        snr_db = rng.uniform(min(config.noise_snr), max(config.noise_snr))
        noise = noise_features[int(rng.integers(len(noise_features)))]
        features = _mix_noise(features, noise, snr_db, rng)
    if rng.random() < config.hiss_probability:
        features = _add_colored_noise(features, rng)
    return features


def augment_features(
    features: Features,
    output_frame_count: int,
    config: AugmentConfig,
    noise_features: Sequence[StoredFeatures],
    rng: np.random.Generator,
    view_count: int = 1,
) -> list[Features]:
    """Return `view_count` time-aligned augmented views of `(frames, bins)` features, each `(output_frame_count, bins)`.

    Non-speech padding replaces the utterance's own background, and fills the frames that a faster tempo frees, so that
    the batch keeps its planned size.
    """
    speech_span = slice(0, output_frame_count)
    if config.padding_probability and rng.random() < config.padding_probability:
        features = _strip_background(features)
        speech_span = _sample_speech_span(len(features), output_frame_count, config, rng)

    frame_count, bin_count = features.shape
    frame_positions = np.linspace(0, frame_count - 1, speech_span.stop - speech_span.start)
    use_spec_augment = rng.random() < config.mask_probability
    if use_spec_augment:
        frame_positions = _apply_time_warp(frame_positions, frame_count, config.time_warp, rng)

    views = list(np.empty((view_count, output_frame_count, bin_count), np.float32))
    for view in views:
        noisy_features = _apply_additive_noise(features, config, noise_features, rng)
        bin_positions = _sample_bin_positions(bin_count, config, rng)
        speech = view[speech_span]
        _interpolate_bilinear(np.ascontiguousarray(noisy_features), frame_positions, bin_positions, speech)
        speech *= np.float32(_sample_scale_factor(config.contrast, rng))
        if use_spec_augment:
            _apply_spec_augment(speech, config, rng)
        for padding in view[: speech_span.start], view[speech_span.stop :]:
            if len(padding):
                speech_level = float(speech.mean(1).max())
                _fill_with_nonspeech(padding, speech_level, rng)
    return views
