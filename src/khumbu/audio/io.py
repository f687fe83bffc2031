"""Reading, resampling and writing audio. Audio is read as mono float32 samples in [-1, 1]."""

import atexit
import io
import os
import stat
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from khumbu.audio.containers import FileMember, find_file_members, get_file_version
from khumbu.audio.reader import AudioDiagnostics, AudioFrames, AudioReader, check_sample_rate, mix_channels
from khumbu.audio.sequential import SequentialReader
from khumbu.audio.sndfile import SoundFileReader
from khumbu.audio.wav import PcmWavReader
from khumbu.base.errors import UserError

Samples = NDArray[np.float32]
"""Mono audio in [-1, 1], of shape (sample_count,)."""
AUDIO_SUFFIXES = (
    ".wav", ".flac", ".sph", ".aiff", ".aif", ".opus", ".ogg", ".m4a", ".aac", ".mp3", ".wma", ".amr",
    ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".3gp",
    ".wave", ".bwf", ".w64", ".rf64", ".aifc", ".caf", ".au", ".snd", ".nist", ".wv", ".ape", ".tta", ".shn", ".voc",
    ".oga", ".spx", ".mka", ".weba", ".m4b", ".m4r", ".mp2", ".mpga", ".ac3", ".eac3", ".dts", ".awb", ".3ga", ".gsm",
    ".g722", ".dss", ".ra", ".ts", ".mts", ".m2ts", ".mpeg", ".vob", ".ogv", ".flv", ".wmv", ".asf", ".3g2", ".mxf",
)  # fmt: skip
"""Of two files that differ only in the suffix, the one with the earlier suffix is used."""
_MP3_SUFFIX = ".mp3"


@lru_cache(maxsize=4)
def _get_sequential_reader(
    path: str | Path, members: tuple[FileMember, ...], _cache_key: tuple[int, ...]
) -> SequentialReader:
    return SequentialReader(Path(path), members)


atexit.register(_get_sequential_reader.cache_clear)  # Suspended decoders must close before PyAV is unloaded.


def _open_reader(path: str | Path, allow_seeking: bool = True) -> AudioReader:
    """Return a seeking reader if the declared length has been checked, and otherwise a sequential reader."""
    suffix = str(path)[-4:].lower()
    if suffix == ".wav":
        wav_reader = PcmWavReader.open(path)
        if wav_reader:
            return wav_reader
    try:
        file_stat = os.stat(path)  # noqa: PTH116  A Path object costs as much as the system call.
    except PermissionError:
        raise
    except (OSError, ValueError):
        file_stat = None
    if file_stat is not None and stat.S_ISDIR(file_stat.st_mode):
        raise ValueError("it is a directory" if os.access(path, os.R_OK) else "the directory cannot be listed")
    if file_stat is None or not stat.S_ISREG(file_stat.st_mode):
        raise UserError(f"{path}: no such audio file. Check the path.")
    members = find_file_members(path, file_stat)
    if allow_seeking and len(members) == 1 and suffix != _MP3_SUFFIX:
        seeking_reader = SoundFileReader.open(path, members[0])
        if seeking_reader:
            return seeking_reader
    # The cached reader is reused for the next segment of the recording, in the same process and thread only.
    cache_key = (*get_file_version(file_stat), os.getpid(), threading.get_ident())
    return _get_sequential_reader(path, members, cache_key)


class AudioFile:
    """An open audio file in any supported format. Use `open_audio` to create one."""

    def __init__(self, path: str | Path) -> None:
        self._path = path
        self._reader = _open_reader(path)
        self.sample_rate = self._reader.sample_rate
        self.channel_count = self._reader.channel_count

    @property
    def shape(self) -> tuple[int, int, int]:
        """The sample count, sample rate and channel count."""
        return self._reader.sample_count, self.sample_rate, self.channel_count

    @property
    def diagnostics(self) -> AudioDiagnostics:
        """The defects in the audio that has been decoded so far. They are complete once `shape` has been evaluated."""
        return self._reader.diagnostics

    def _read_frames(self, start_index: int, max_frame_count: int | None) -> AudioFrames:
        try:
            return self._reader.read(start_index, max_frame_count)
        except soundfile.SoundFileError:  # Damage in the middle of a FLAC file appears only when it is decoded.
            self._reader.close()
            self._reader = _open_reader(self._path, allow_seeking=False)
            return self._reader.read(start_index, max_frame_count)

    def read(self, start: float = 0, duration: float | None = None, channels: Sequence[int] | None = None) -> Samples:
        """Return the `(sample_count,)` downmix of `channels` (default: all).

        `start` and `duration` are in seconds. If `duration` is None, read to the end of the file.
        """
        if channels and max(channels) >= self.channel_count:
            raise UserError(
                f"{self._path}: has no channel {max(channels)}; channel indices are 0 to {self.channel_count - 1}. "
                "Check the corpus."
            )
        sample_count = None if duration is None else round(duration * self.sample_rate)
        frames = self._read_frames(round(start * self.sample_rate), sample_count)
        if not isinstance(self._reader, PcmWavReader) and not np.isfinite(frames).all():
            raise ValueError("it contains NaN or infinite samples")
        return mix_channels(frames, channels)

    def close(self) -> None:
        self._reader.close()


@contextmanager
def open_audio(path: str | Path, display_name: str | None = None) -> Iterator[AudioFile]:
    """Open `path`. Failures to open or decode it are raised as a UserError naming `display_name` (default: `path`)."""
    try:
        audio = AudioFile(path)
        try:
            check_sample_rate(audio.sample_rate)
            yield audio
        finally:
            audio.close()
    except (soundfile.SoundFileError, ValueError, OSError) as error:
        _get_sequential_reader.cache_clear()
        description = getattr(error, "error_string", None) or getattr(error, "strerror", None) or error
        cause = str(description).rstrip(".")
        raise UserError(f"{display_name or path}: cannot be read as audio ({cause}). Replace or convert it.") from error


def read_audio_shape(path: Path) -> tuple[int, int, int]:
    """Return the sample count, sample rate and channel count of the audio file at `path`."""
    with open_audio(path) as audio:
        return audio.shape


def read_audio(
    path: Path, start: float = 0, duration: float | None = None, channels: Sequence[int] | None = None
) -> tuple[Samples, int]:
    """Return the `(sample_count,)` samples of `path` and their sample rate. See `AudioFile.read` for the arguments."""
    with open_audio(path) as audio:
        return audio.read(start, duration, channels), audio.sample_rate


def resample_audio(samples: Samples, source_sample_rate: float, target_sample_rate: float) -> Samples:
    """Resample the `(sample_count,)` `samples`. They are returned without a copy if the rates, in Hz, are equal."""
    if source_sample_rate == target_sample_rate:
        return samples
    return soxr.resample(samples, source_sample_rate, target_sample_rate)


def write_audio(path: Path, samples: NDArray[Any], sample_rate: int) -> None:
    """Write `(sample_count,)` or `(sample_count, channel_count)` `samples` in the format of the suffix of `path`.

    The file is encoded in memory, since libsndfile would sync it to disk and hide the cause of a failed write.
    """
    encoded_file = io.BytesIO()
    soundfile.write(encoded_file, samples, sample_rate, format=path.suffix[1:])
    path.write_bytes(encoded_file.getbuffer())
