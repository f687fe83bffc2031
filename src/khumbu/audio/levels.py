"""Signal measurements and corrections that do not need a model: level, DC offset and short-time energy."""

import numpy as np

from khumbu.audio.io import Samples
from khumbu.base.arrays import Array

DEFAULT_LEVEL = 0.2
"""A typical `measure_level` result for speech corpora, used if a model does not store its training level."""
_LEVEL_TOLERANCE = 4
"""Audio within this factor (12 dB) of a model's training level is not scaled."""
_MAX_GAIN = 1e5
_SILENCE_TOLERANCE = 1e-5
"""Samples that differ by less than this fraction of the peak-to-peak range are constant up to resampling error."""


def measure_level(samples: Samples) -> float:
    """Return the 99.8th percentile of the absolute amplitude without the DC offset: a peak that is robust to clicks."""
    if not len(samples):
        return 0
    decimated_samples = samples[::7]
    magnitudes = np.abs(decimated_samples - decimated_samples.mean())
    percentile_index = int(0.998 * len(magnitudes))
    return float(np.partition(magnitudes, percentile_index)[percentile_index])


def normalize_level(samples: Samples, expected_level: float) -> Samples:
    """Remove the DC offset, and scale audio that is far quieter or louder than `expected_level` to that level."""
    if not len(samples):
        return samples
    centered_samples = samples - samples.mean()
    gain = expected_level / max(measure_level(samples), expected_level / _MAX_GAIN)
    if 1 / _LEVEL_TOLERANCE < gain < _LEVEL_TOLERANCE:
        return centered_samples
    return centered_samples * np.float32(gain)


def strip_digital_silence(samples: Samples) -> tuple[int, int]:
    """Return the start and exclusive end index of `samples` without its leading and trailing constant runs."""
    tolerance = _SILENCE_TOLERANCE * np.ptp(samples) if len(samples) else 0
    if not tolerance:
        return 0, 0
    leading_run_length = int((np.abs(samples - samples[0]) > tolerance).argmax())
    trailing_run_length = int((np.abs(samples[::-1] - samples[-1]) > tolerance).argmax())
    # A run of one sample is not silence.
    start = leading_run_length if leading_run_length > 1 else 0
    end = len(samples) - trailing_run_length if trailing_run_length > 1 else len(samples)
    return start, max(start, end)


def compute_sliding_energy(samples: Samples, window_length: int) -> Array:
    """Return the energy of the `window_length` samples from each index, of shape `(len(samples) - window_length,)`.

    `window_length` must not exceed `len(samples)`. The signal is first differenced at a lag of 1/20 of the window,
    which removes a DC offset and attenuates hum.
    """
    lag = max(1, window_length // 20)
    cumulative_energy = np.square(samples[lag:] - samples[:-lag]).cumsum(dtype=np.float64)
    window_count = len(cumulative_energy) - window_length + lag
    return cumulative_energy[window_length - lag :] - cumulative_energy[:window_count]
