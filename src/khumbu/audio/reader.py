"""The interface of audio readers, and the types that they share."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Protocol

import numpy as np
from numpy.typing import NDArray

AudioFrames = NDArray[np.float32]
"""Samples in [-1, 1], of shape (sample_count, channel_count)."""
AudioBlock = tuple[AudioFrames, int]
"""Consecutive frames and their sample rate."""

MIN_SAMPLE_RATE = 1000
MAX_SAMPLE_RATE = 768_000
_MAX_INVERTED_CORRELATION = -0.5
_MIN_CORRELATION_SAMPLES = 128


@dataclass
class AudioDiagnostics:
    """Describes the audio of a file that a reader could not return: truncated data, damage and additional tracks."""

    is_truncated: bool = False
    damaged_spans: list[tuple[float, float]] = field(default_factory=list)
    """The start and end, in seconds, of undecodable audio that was replaced by silence."""
    track_count: int = 1
    """The number of audio tracks, of which one is read."""


class AudioReader(Protocol):
    """Random access to the frames of one audio file. A frame consists of one sample per channel."""

    sample_rate: int
    channel_count: int
    diagnostics: AudioDiagnostics
    """Complete once `sample_count` has been evaluated."""

    @property
    def sample_count(self) -> int:
        """The number of frames that `read` can return. It is never an unchecked header field."""

    def read(self, start_index: int, max_frame_count: int | None) -> AudioFrames:
        """Return `max_frame_count` frames (None: all) from `start_index`, or fewer at the end of the file."""

    def close(self) -> None: ...


class FileRange(io.RawIOBase):
    """A read-only file view of a byte range. Out-of-range seeks do not fail, since decoders probe beyond both ends."""

    def __init__(self, file: BinaryIO, start: int, end: int, name: str = "") -> None:
        self.name = name
        self._file = file
        self._start = start
        self._size = end - start
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = (0, self._position, self._size)[whence]
        self._position = max(0, origin + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        self._file.seek(self._start + self._position)
        data = self._file.read(min(len(buffer), self._size - self._position))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def check_sample_rate(sample_rate: int) -> None:
    """Raise ValueError unless `sample_rate`, in Hz, is between MIN_SAMPLE_RATE and MAX_SAMPLE_RATE."""
    if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
        raise ValueError(
            f"its sample rate must be between {MIN_SAMPLE_RATE} and {MAX_SAMPLE_RATE} Hz, got {sample_rate}"
        )


def mix_channels(frames: AudioFrames, channels: Sequence[int] | None = None) -> NDArray[np.float32]:
    """Downmix `channels` (default: all) of the `(sample_count, channel_count)` `frames` to `(sample_count,)`.

    Channels with inverted polarity are negated before averaging, so that they do not cancel the others.
    """
    if frames.shape[1] == 1:
        return frames[:, 0]
    channel_indices = list(channels or range(frames.shape[1]))
    signals = frames.T[channel_indices]
    if len(signals) > 1 and len(frames) >= _MIN_CORRELATION_SAMPLES:
        # An odd stride estimates the correlation from about 20,000 samples, without aliasing onto periodic signals.
        stride = (len(frames) // 20_000) | 1
        covariance = np.cov(signals[:, ::stride])
        variances = covariance.diagonal()
        loudest_channel = variances.argmax()
        inversion_thresholds = _MAX_INVERTED_CORRELATION * np.sqrt(variances * variances[loudest_channel])
        is_inverted = covariance[loudest_channel] < inversion_thresholds
        signals[is_inverted != is_inverted[0]] *= -1
    return signals.mean(axis=0)
