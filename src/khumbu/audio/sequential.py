"""The reader for compressed, concatenated and damaged files. It decodes sequentially, since seeking is inexact."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path

import numpy as np
import soxr

from khumbu.audio.containers import FileMember
from khumbu.audio.ffmpeg import decode_member
from khumbu.audio.reader import AudioBlock, AudioDiagnostics, AudioFrames, FileRange, check_sample_rate, mix_channels
from khumbu.audio.sndfile import SoundFileReader

_BUFFER_SECONDS = 60
"""The duration of decoded audio that is retained, so that measuring a clip and then reading it decodes it once."""
_BLOCK_SAMPLES = 1 << 16


def _read_member(
    file: FileRange, member: FileMember, diagnostics: AudioDiagnostics, start_seconds: float
) -> Iterator[AudioBlock]:
    """Yield the blocks of `member`, which starts `start_seconds` into its file.

    libsndfile decodes an intact link of a chained Ogg file, so that the samples equal those of the link alone.
    """
    is_ogg = file.read(4) == b"OggS"
    file.seek(0)
    reader = SoundFileReader.open(file, member) if is_ogg else None
    if reader is None:
        file.seek(0)
        yield from decode_member(file, member, diagnostics, start_seconds)
        return
    with closing(reader):
        check_sample_rate(reader.sample_rate)
        for offset in range(0, reader.sample_count, _BLOCK_SAMPLES):
            yield reader.read(offset, _BLOCK_SAMPLES), reader.sample_rate


def _decode_file(path: Path, members: Sequence[FileMember], diagnostics: AudioDiagnostics) -> Iterator[AudioBlock]:
    """Yield the blocks of all members. A member without audio, such as a trailing tag, is skipped."""
    position_seconds = 0.0
    errors = []
    with path.open("rb", buffering=0) as file:
        for member_index, member in enumerate(members):
            # FFmpeg identifies headerless formats such as .gsm by the suffix.
            file_name = "audio" + ascii(path.suffix)[1:-1] if member_index == 0 else ""
            file_range = FileRange(file, member.start, member.end, file_name)
            try:
                for frames, sample_rate in _read_member(file_range, member, diagnostics, position_seconds):
                    position_seconds += len(frames) / sample_rate
                    yield frames, sample_rate
            except ValueError as error:
                errors.append(error)
                if member.length_status != "invalid":
                    diagnostics.is_truncated = True
    if errors and not position_seconds:
        raise errors[0]


def _get_block_format(block: AudioBlock) -> tuple[int, int]:
    """Return the sample rate and the channel count of `block`."""
    frames, sample_rate = block
    return sample_rate, frames.shape[1]


def _convert_to_first_format(blocks: Iterable[AudioBlock]) -> Iterator[AudioBlock]:
    """Convert all `blocks` to the sample rate and channel count of the first block."""
    target_format = None
    for block_format, block_group in groupby(blocks, _get_block_format):
        if target_format is None:
            target_format = block_format
        if block_format == target_format:
            yield from block_group
            continue
        sample_rate, channel_count = block_format
        target_sample_rate, target_channel_count = target_format
        resampler = soxr.ResampleStream(sample_rate, target_sample_rate, target_channel_count)
        for frames, _ in block_group:
            if channel_count != target_channel_count:
                frames = np.repeat(mix_channels(frames)[:, None], target_channel_count, axis=1)
            yield resampler.resample_chunk(np.ascontiguousarray(frames)), target_sample_rate
        yield resampler.resample_chunk(np.zeros((0, target_channel_count), "f4"), last=True), target_sample_rate


class SequentialReader:
    """An `AudioReader` that never seeks. Reading spans in order of start index decodes the file once."""

    def __init__(self, path: Path, members: Sequence[FileMember]) -> None:
        self._path = path
        self._members = members
        self._sample_count: int | None = None
        self._restart()

    def _restart(self) -> None:
        """Start decoding from the beginning of the file, and buffer the first block."""
        is_truncated = any(member.length_status == "truncated" for member in self._members)
        diagnostics = AudioDiagnostics(is_truncated=is_truncated)
        if self._sample_count is None:
            self.diagnostics = diagnostics
        self._blocks = _convert_to_first_format(_decode_file(self._path, self._members, diagnostics))
        empty_block = (np.zeros((0, 1), "f4"), 16000)
        frames, self.sample_rate = next(self._blocks, empty_block)
        self.channel_count = frames.shape[1]
        self._buffer = deque([frames])
        self._buffer_start = 0
        self._buffer_end = len(frames)

    def _decode_until(self, end_index: float, retain_from_index: float) -> None:
        """Decode up to `end_index`, retaining all frames from `retain_from_index` and the last _BUFFER_SECONDS."""
        while self._buffer_end < end_index:
            block = next(self._blocks, None)
            if block is None:
                break
            frames, _ = block
            self._buffer.append(frames)
            self._buffer_end += len(frames)
            self._discard_before(min(retain_from_index, self._buffer_end - _BUFFER_SECONDS * self.sample_rate))

    def _discard_before(self, sample_index: float) -> None:
        while self._buffer_start + len(self._buffer[0]) < sample_index:
            self._buffer_start += len(self._buffer.popleft())

    @property
    def sample_count(self) -> int:
        if self._sample_count is None:
            self._decode_until(np.inf, retain_from_index=np.inf)
            self._sample_count = self._buffer_end
        return self._sample_count

    def read(self, start_index: int, max_frame_count: int | None) -> AudioFrames:
        if start_index < self._buffer_start:
            self._restart()
        end_index = np.inf if max_frame_count is None else start_index + max_frame_count
        self._decode_until(end_index, retain_from_index=start_index)
        slices = []
        block_start = self._buffer_start
        for frames in self._buffer:
            slice_start = max(0, start_index - block_start)
            slice_end = int(max(0, min(end_index - block_start, len(frames))))
            slices.append(frames[slice_start:slice_end])
            block_start += len(frames)
        self._discard_before(min(end_index, self._buffer_end) - _BUFFER_SECONDS * self.sample_rate)
        return np.concatenate(slices)

    def close(self) -> None:
        """Leave the decoder open, since `open_audio` caches it for the next segment of the recording."""
