"""Random access through libsndfile, for files whose declared length has been checked."""

import os
import re
from pathlib import Path

import soundfile

from khumbu.audio.containers import MIN_PLACEHOLDER_SIZE, FileMember, is_truncation
from khumbu.audio.reader import AudioDiagnostics, AudioFrames, FileRange

_SIZE_CHECKED_FORMATS = ("AIFF", "AU", "CAF", "NIST", "RF64", "W64")
"""libsndfile limits the length of these formats to the size of the file."""
_LOGGED_SIZE_MISMATCH = re.compile(r"(?:SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)")
_SPHERE_SAMPLE_COUNT = re.compile(rb"sample_count -i (\d{1,18})")
_SPHERE_HEADER_BYTES = 1024


def _get_declared_sample_count(file: soundfile.SoundFile) -> float:
    """Return the header's sample count, which libsndfile replaces with the available count."""
    if file.format == "NIST":
        with Path(os.fsdecode(file.name)).open("rb") as raw_file:
            match = _SPHERE_SAMPLE_COUNT.search(raw_file.read(_SPHERE_HEADER_BYTES))
        if not match:
            return file.frames
        declared_sample_count = int(match[1])
        if declared_sample_count == file.frames * file.channels:  # Some LDC corpora count the samples of both channels.
            return file.frames
        return declared_sample_count
    if mismatch := _LOGGED_SIZE_MISMATCH.search(file.extra_info):
        declared_size, actual_size = map(int, mismatch.groups())
        if declared_size < MIN_PLACEHOLDER_SIZE:
            return file.frames * declared_size / max(1, actual_size)
    return file.frames


class _SoundFileWithoutAutoSeek(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Return False, so that `read` does not seek to its end position, which would decode a FLAC frame again."""
        return False


class SoundFileReader:
    """An `AudioReader` that uses libsndfile. `read` raises `soundfile.SoundFileError` at damaged data."""

    def __init__(self, file: soundfile.SoundFile) -> None:
        self._file = file
        self._position = 0
        self.sample_rate = file.samplerate
        self.channel_count = file.channels
        self.sample_count = file.frames
        self.diagnostics = AudioDiagnostics()

    @classmethod
    def open(cls, source: str | Path | FileRange, member: FileMember) -> "SoundFileReader | None":
        """Return a reader for `source`, which contains `member`, or None if it is unseekable or of unknown length."""
        is_verified = member.length_status == "verified"
        if not is_verified and (isinstance(source, FileRange) or member.length_status != "unchecked"):
            return None
        try:
            file = _SoundFileWithoutAutoSeek(source if isinstance(source, FileRange) else os.fsencode(source))
        except (soundfile.LibsndfileError, TypeError):  # TypeError: the suffix .raw needs a sample rate.
            return None
        has_known_length = is_verified or file.format in _SIZE_CHECKED_FORMATS
        is_seekable = soundfile.SoundFile.seekable(file)
        if not has_known_length or not is_seekable or file.subtype.startswith("MPEG") or not file.frames:
            file.close()
            return None
        reader = cls(file)
        if not is_verified:
            declared_seconds = _get_declared_sample_count(file) / file.samplerate
            reader.diagnostics.is_truncated = is_truncation(declared_seconds, file.frames / file.samplerate)
        return reader

    def read(self, start_index: int, max_frame_count: int | None) -> AudioFrames:
        start_index = min(start_index, self.sample_count)
        if start_index != self._position:
            self._file.seek(start_index)
        frame_count = self.sample_count - start_index
        if max_frame_count is not None:
            frame_count = max(0, min(max_frame_count, frame_count))
        frames = self._file.read(frame_count, "float32", always_2d=True)
        if len(frames) < frame_count and self._file.format == "FLAC":
            raise soundfile.SoundFileRuntimeError("the file ends before its declared length")
        self._position = start_index + len(frames)
        return frames

    def close(self) -> None:
        self._file.close()
