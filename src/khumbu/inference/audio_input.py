"""Reads any supported audio input as blocks of mono samples at the model's sample rate."""

import logging
import math
import shutil
from collections.abc import Iterator
from io import BytesIO
from itertools import count
from os import PathLike
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Any, NamedTuple

import numpy as np
import soxr

from khumbu.audio.io import Samples, open_audio
from khumbu.audio.reader import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE, AudioDiagnostics
from khumbu.base.errors import UserError, format_truncated_list
from khumbu.corpus.cuts import Cut

log = logging.getLogger(__name__)

_BLOCK_SECONDS = 32
_INT16_FULL_SCALE = 32768


class AudioExcerpt(NamedTuple):
    """A time range of an audio file. `start` and `end` are in seconds, and `end=None` is the end of the file."""

    path: Path
    start: float = 0
    end: float | None = None
    channel: int | None = None


class _AudioBlock(NamedTuple):
    samples: Samples
    sample_rate: int


EncodedAudio = bytes | bytearray | memoryview | IO[bytes]
AudioInput = str | PathLike[str] | EncodedAudio | AudioExcerpt | Cut | np.ndarray | tuple[np.ndarray, int]
"""A file path, a file's bytes, an excerpt, a cut, mono samples in [-1, 1] at the model's sample rate, or a
`(samples, sample_rate)` tuple."""


def _is_encoded_audio(audio: object) -> bool:
    return isinstance(audio, bytes | bytearray | memoryview) or hasattr(audio, "read")


def is_single_input(inputs: object) -> bool:
    """Return whether `inputs` is one `AudioInput`, as opposed to a collection of them."""
    has_sample_rate = isinstance(inputs, tuple) and len(inputs) == 2 and isinstance(inputs[1], int | np.integer)
    if hasattr(inputs, "__array__"):
        # An array of objects or strings is a collection of paths, such as a table column.
        return np.asarray(inputs).dtype.kind not in "OUS"
    return has_sample_rate or isinstance(inputs, str | PathLike | AudioExcerpt | Cut) or _is_encoded_audio(inputs)


def to_float_samples(array: np.ndarray) -> Samples:
    """Validate a `(samples,)` float or int16 array and return it as contiguous float32. int16 is scaled to [-1, 1)."""
    array = np.asarray(array)
    is_supported_dtype = array.dtype.kind == "f" or array.dtype == np.int16
    if array.ndim != 1 or not is_supported_dtype or not np.isfinite(array).all():
        raise UserError(
            "An audio array must be one channel of finite floats or int16, "
            f"got dtype {array.dtype} and shape {array.shape}."
        )
    if array.dtype == np.int16:
        array = array / _INT16_FULL_SCALE
    return np.ascontiguousarray(array, "f4")


class StreamingResampler:
    """Resamples mono audio chunk by chunk, and keeps the filter state between chunks. Sample rates are in Hz."""

    def __init__(self, sample_rate: int, target_sample_rate: int) -> None:
        if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
            raise UserError(
                f"The sample rate must be between {MIN_SAMPLE_RATE} and {MAX_SAMPLE_RATE} Hz, got {sample_rate}."
            )
        self._stream = None
        if sample_rate != target_sample_rate:
            self._stream = soxr.ResampleStream(sample_rate, target_sample_rate, 1)

    def __call__(self, samples: Samples, is_last: bool = False) -> Samples:
        """Return the resampled output for the next `(samples,)` chunk. `is_last` flushes the filter."""
        if self._stream is None:
            return samples
        return self._stream.resample_chunk(np.ascontiguousarray(samples), is_last)


def _log_decoding_errors(source_name: str, diagnostics: AudioDiagnostics, decoded_seconds: float) -> None:
    if diagnostics.is_truncated:
        log.warning("%s: is truncated or damaged. Only %.2f s can be decoded.", source_name, decoded_seconds)
    if diagnostics.damaged_spans:
        time_ranges = format_truncated_list(f"{start:.2f}-{end:.2f} s" for start, end in diagnostics.damaged_spans)
        log.warning("%s: is damaged at %s, which is read as silence.", source_name, time_ranges)


def _read_excerpt(excerpt: AudioExcerpt, source_name: str) -> Iterator[_AudioBlock]:
    """Yield blocks of `excerpt` indefinitely. `source_name` identifies the input in messages."""
    with open_audio(excerpt.path, source_name) as reader:
        sample_rate = reader.sample_rate
        channels = None if excerpt.channel is None or reader.channel_count == 1 else [excerpt.channel]
        start_sample = round(excerpt.start * sample_rate)
        end_sample = math.inf if excerpt.end is None else round(excerpt.end * sample_rate)
        block_size = _BLOCK_SECONDS * sample_rate
        for offset in count(start_sample, block_size):
            duration = max(0, min(block_size, end_sample - offset)) / sample_rate
            samples = reader.read(offset / sample_rate, duration, channels)
            starts_empty = offset == start_sample and not len(samples)
            if starts_empty and (excerpt.start or end_sample < start_sample):
                raise UserError(
                    f"{source_name}: contains no audio from {excerpt.start:g} s to the end of the segment. "
                    "Check the start and end times."
                )
            if len(samples) < block_size and excerpt.end is None:
                decoded_seconds = (offset + len(samples)) / sample_rate
                _log_decoding_errors(source_name, reader.diagnostics, decoded_seconds)
            yield _AudioBlock(samples, sample_rate)


def _read_encoded_audio(audio: Any) -> Iterator[_AudioBlock]:
    """Decode the content of an audio file through a temporary file, so that it is read exactly as a path is."""
    source_name = getattr(audio, "name", None)
    if not isinstance(source_name, str):
        source_name = f"The {type(audio).__name__} input"
    source = audio if hasattr(audio, "read") else BytesIO(audio)
    with NamedTemporaryFile() as temporary_file:
        try:
            if hasattr(source, "seekable") and source.seekable():
                source.seek(0)  # A buffer that has just been written is positioned at its end.
            shutil.copyfileobj(source, temporary_file)
        except (TypeError, ValueError) as error:
            raise UserError(f"{source_name}: must be open for reading in binary mode ({error}).") from error
        temporary_file.flush()
        yield from _read_excerpt(AudioExcerpt(Path(temporary_file.name)), source_name)


def _read_array(array: Any, sample_rate: int) -> Iterator[_AudioBlock]:
    if _is_encoded_audio(array):
        raise UserError('Encoded audio declares its own sample rate. For raw PCM, pass np.frombuffer(pcm, "<i2").')
    array = np.asarray(array)
    block_size = _BLOCK_SECONDS * sample_rate
    for offset in count(0, block_size):
        # An array of another shape is not sliced, so that `to_float_samples` reports its actual shape.
        block = array[offset : offset + block_size] if array.ndim == 1 else array
        yield _AudioBlock(to_float_samples(block), sample_rate)


def _read_source_blocks(audio: Any, default_sample_rate: int) -> Iterator[_AudioBlock]:
    """Yield blocks of `_BLOCK_SECONDS` at the input's sample rate. The caller must stop at the first shorter block."""
    if isinstance(audio, str | PathLike | AudioExcerpt):
        excerpt = audio if isinstance(audio, AudioExcerpt) else AudioExcerpt(Path(audio))
        yield from _read_excerpt(excerpt, str(excerpt.path))
    elif _is_encoded_audio(audio):
        yield from _read_encoded_audio(audio)
    else:
        loaded_audio = audio.load_audio() if isinstance(audio, Cut) else audio
        if isinstance(loaded_audio, tuple):
            array, sample_rate = loaded_audio
            yield from _read_array(array, sample_rate)
        else:
            yield from _read_array(loaded_audio, default_sample_rate)


def read_audio_blocks(audio: AudioInput, target_sample_rate: int) -> Iterator[Samples]:
    """Yield `audio` as consecutive `(samples,)` float32 blocks, resampled to `target_sample_rate` Hz."""
    resampler = None
    for samples, sample_rate in _read_source_blocks(audio, target_sample_rate):
        if resampler is None:
            resampler = StreamingResampler(sample_rate, target_sample_rate)
        is_last = len(samples) < _BLOCK_SECONDS * sample_rate
        yield resampler(samples, is_last)
        if is_last:
            return
