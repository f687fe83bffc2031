"""Per-utterance metadata and audio statistics for data validation, computed in worker processes."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import NamedTuple, TypeVar

import numpy as np

from khumbu.audio.io import AudioFile, open_audio
from khumbu.base.errors import UserError
from khumbu.corpus.cuts import Cut

T = TypeVar("T")

_WINDOW_SECONDS = 1.0
_BLOCK_SECONDS = 60
_SILENCE_AMPLITUDE = 3e-4
_CLIPPING_AMPLITUDE = 0.99
_MAX_CLIPPED_FRACTION = 0.01
_MIN_BATCH_SIZE = 200
_MAX_ROUNDING_SECONDS = 0.001


class AudioStats(NamedTuple):
    """The level checks and the fingerprint of one utterance's audio."""

    is_silent: bool
    is_clipped: bool
    fingerprint: int
    """A hash that is equal for utterances that decode to the same samples."""


class UtteranceInfo(NamedTuple):
    """The properties of one utterance that data validation uses. Times are in seconds, and `sample_rate` is in Hz."""

    id: str
    text: str
    speaker: str | None
    audio_path: str | None
    start: float
    duration: float
    sample_rate: int | None
    channels: tuple[int, ...]
    audio_stats: AudioStats | None

    @classmethod
    def from_cut(cls, cut: Cut, audio_stats: AudioStats | None) -> "UtteranceInfo":
        """Return the properties of `cut`. `audio_stats` is None if its audio was not read."""
        audio_metadata = cut.data.get("recording") or cut.data.get("features") or {}
        return cls(
            cut.id,
            cut.text,
            cut.speaker,
            cut.audio_path,
            cut.data["start"],
            cut.duration,
            audio_metadata.get("sampling_rate"),
            tuple(cut.channels),
            audio_stats,
        )


def compute_audio_stats(audio: AudioFile, cut: Cut) -> AudioStats:
    """Compute statistics from the central second of `cut`, or if that is silent, from its first non-silent block."""
    start = cut.data["start"]
    channels = cut.file_channels
    window_seconds = min(cut.duration, _WINDOW_SECONDS)
    window_start = start + (cut.duration - window_seconds) / 2
    amplitudes = np.abs(audio.read(window_start, window_seconds, channels))
    peak_amplitude = amplitudes.max(initial=0)
    block_offset = 0.0
    while peak_amplitude < _SILENCE_AMPLITUDE and block_offset < cut.duration:
        block_seconds = min(_BLOCK_SECONDS, cut.duration - block_offset)
        amplitudes = np.abs(audio.read(start + block_offset, block_seconds, channels))
        peak_amplitude = amplitudes.max(initial=0)
        block_offset += _BLOCK_SECONDS
    is_silent = peak_amplitude < _SILENCE_AMPLITUDE
    reaches_full_scale = peak_amplitude >= _CLIPPING_AMPLITUDE
    is_clipped = reaches_full_scale and np.mean(amplitudes >= _CLIPPING_AMPLITUDE) > _MAX_CLIPPED_FRACTION
    sample_count = round(cut.duration * audio.sample_rate)
    fingerprint = sample_count << 32 | zlib.crc32(amplitudes[::4].tobytes())
    return AudioStats(bool(is_silent), bool(is_clipped), fingerprint)


def batch_by_recording(items: Iterable[T], get_recording: Callable[[T], object]) -> Iterator[list[T]]:
    """Yield `items` in batches. Consecutive items of one recording stay together, so that one worker decodes it."""
    batch: list[T] = []
    for _, recording_items in groupby(items, get_recording):
        batch += recording_items
        if len(batch) >= _MIN_BATCH_SIZE:
            yield batch
            batch = []
    if batch:
        yield batch


def _check_not_truncated(audio: AudioFile, cut: Cut) -> None:
    """Raise UserError if `cut` extends to the end of a truncated file.

    Other tools write the decodable duration of a truncated file to the manifest, but keep its complete transcript.
    """
    if audio.diagnostics.is_truncated:
        duration = audio.shape[0] / audio.sample_rate
        if cut.data["start"] + cut.duration > duration - _MAX_ROUNDING_SECONDS:
            raise UserError(f"{cut.audio_path}: is truncated, and only {duration:.2f} s can be decoded. Replace it.")


def inspect_cuts(cuts: list[Cut]) -> list[UtteranceInfo | str]:
    """Return an `UtteranceInfo` for each cut, or an error message if its audio cannot be read.

    Audio is not opened for a cut that has precomputed features or has no `audio_path`.
    """
    results: list[UtteranceInfo | str] = []
    for cut in cuts:
        try:
            if cut.features or cut.audio_path is None:
                results.append(UtteranceInfo.from_cut(cut, None))
            else:
                with open_audio(cut.audio_path) as audio:
                    _check_not_truncated(audio, cut)
                    results.append(UtteranceInfo.from_cut(cut, compute_audio_stats(audio, cut)))
        except UserError as error:
            results.append(str(error))
    return results
