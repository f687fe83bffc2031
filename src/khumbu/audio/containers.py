"""Byte-level checks of audio containers: where concatenated files begin, and whether a declared length is correct.

libsndfile trusts every header, and FFmpeg's demuxers stop at, or misread, the header of a concatenated file.
"""

import mmap
import os
import re
import struct
import zlib
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

MIN_PLACEHOLDER_SIZE = 0x7F000000
"""Programs that write to a pipe declare a data size of at least this many bytes, since they cannot seek back."""

ADTS_FRAME_SYNC = re.compile(rb"\xff[\xf0\xf1\xf8\xf9]")

_CHUNK_ID = re.compile(rb"[A-Za-z0-9_][A-Za-z0-9_ ]{3}")
_NONZERO_BYTE = re.compile(rb"[^\0]")
_MAX_PADDING_BYTES = 512
_ID3_HEADER = re.compile(rb"ID3[\x02-\x04]\0[\0\x10\x20\x40\x80][\0-\x7f]{4}")
_MPEG_FRAME_SYNC = re.compile(rb"\xff[\xe2-\xe7\xf2-\xf7\xfa-\xff]")
_XING_OFFSETS = (13, 21, 36)
"""The possible byte offsets of a Xing tag in its MP3 frame, which depend on the MPEG version and channel count."""
_FLAC_HEADER = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_MAX_FLAC_SCAN_BYTES = 16 << 20
_OGG_PAGE_HEADER = struct.Struct("<5sB8xIIIB")
_OGG_FIRST_PAGE = re.compile(rb"OggS\0\x02\0{8}")
_OGG_END_OF_STREAM = 4
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_MAX_UNMAPPED_BYTES = 1 << 20

FileContent = bytes | mmap.mmap
LengthStatus = Literal["verified", "unchecked", "invalid", "truncated"]


class FileMember(NamedTuple):
    """The byte range of one self-contained file. A file has several members if it was made by concatenation."""

    start: int
    end: int
    length_status: LengthStatus
    """The result of checking the declared length. `invalid` means absent, estimated or too short: it is ignored."""


def is_truncation(declared_seconds: float, actual_seconds: float) -> bool:
    """Return whether more audio is missing than encoder delay and padding can explain."""
    return declared_seconds - actual_seconds > min(0.25, 0.2 * declared_seconds)


def _iterate_riff_chunks(data: FileContent, offset: int) -> Iterator[tuple[bytes, int, int]]:
    """Yield the id, payload offset and declared payload size of consecutive chunks."""
    while offset + 8 <= len(data) and _CHUNK_ID.match(data, offset):
        chunk_id, size = struct.unpack_from("<4sI", data, offset)
        yield chunk_id, offset + 8, size
        offset += 8 + size
        if data[offset : offset + 1] == b"\0":  # Some writers omit the padding after an odd size.
            offset += size % 2


def _inspect_wav_tail(data: FileContent, start: int, data_end: int) -> FileMember:
    """Classify the bytes after the declared samples: metadata, padding, another WAV file, or more samples."""
    nonzero_byte = _NONZERO_BYTE.search(data, data_end)
    tail_start = nonzero_byte.start() if nonzero_byte else len(data)
    has_metadata = data[tail_start : tail_start + 3] in (b"ID3", b"TAG", b"APE")
    for chunk_id, offset, size in _iterate_riff_chunks(data, tail_start):
        if chunk_id == b"RIFF":
            return FileMember(start, offset - 8, "verified")
        has_metadata = has_metadata or offset + size <= len(data)
    has_more_samples = not has_metadata and len(data) - tail_start > _MAX_PADDING_BYTES
    return FileMember(start, len(data), "invalid" if has_more_samples else "verified")


def _inspect_wav(data: FileContent, start: int) -> FileMember:
    byte_rate = 1
    for chunk_id, offset, size in _iterate_riff_chunks(data, start + 12):
        if chunk_id == b"fmt ":
            byte_rate = int.from_bytes(data[offset + 8 : offset + 12], "little") or 1
        elif chunk_id == b"data":
            available_size = len(data) - offset
            if size <= available_size:
                return _inspect_wav_tail(data, start, offset + size)
            is_truncated = size < MIN_PLACEHOLDER_SIZE and is_truncation(size / byte_rate, available_size / byte_rate)
            return FileMember(start, len(data), "truncated" if is_truncated else "invalid")
    return FileMember(start, len(data), "unchecked")


def _split_wav(data: FileContent) -> Iterator[FileMember]:
    start = 0
    while start < len(data):
        member = _inspect_wav(data, start)
        yield member
        start = member.end


def _check_caf_chunks(data: FileContent) -> LengthStatus:
    offset = 8
    while offset + 12 <= len(data):
        chunk_id, size = struct.unpack_from(">4sq", data, offset)
        if size < 0:  # The samples continue to the end of the file.
            break
        offset += 12 + size
        if chunk_id == b"data" and offset > len(data):
            return "truncated"
    return "unchecked"


def _has_declared_last_flac_frame(data: FileContent, start: int, end: int) -> bool:
    """Return whether the range ends with the frame number that STREAMINFO implies (RFC 9639, 8.2 and 9.1.5)."""
    stream_info = data[start + 8 : start + 26]
    block_size = int.from_bytes(stream_info[2:4])
    max_frame_size = int.from_bytes(stream_info[7:10]) or 1 << 16
    sample_count = int.from_bytes(stream_info[13:18]) & (1 << 36) - 1
    if not block_size or not 0 < sample_count <= block_size * 0x10FFFF:
        return False
    frame_number = chr((sample_count - 1) // block_size).encode("utf-8", "surrogatepass")
    window_start = max(start, end - max_frame_size - _MAX_PADDING_BYTES)
    offset = end
    while (offset := data.rfind(b"\xff\xf8", window_start, offset)) >= 0:
        if data[offset + 4 : offset + 4 + len(frame_number)] == frame_number:
            return True
    return False


def _split_flac(data: FileContent, start: int) -> Iterator[FileMember]:
    # Reading one segment of a long recording must not scan the complete file.
    if len(data) > _MAX_FLAC_SCAN_BYTES and _has_declared_last_flac_frame(data, start, len(data)):
        yield FileMember(start, len(data), "verified")
        return
    member_starts = [start]
    offset = start
    while (offset := data.find(b"fLaC", offset + 4)) >= 0:
        if _FLAC_HEADER.match(data, offset):
            member_starts.append(offset)
    for member_start, member_end in pairwise([*member_starts, len(data)]):
        is_verified = _has_declared_last_flac_frame(data, member_start, member_end)
        yield FileMember(member_start, member_end, "verified" if is_verified else "unchecked")


def _compute_ogg_checksum(page: bytes) -> int:
    """Return the CRC-32 of `page`: zlib's, with reversed bit order and no inversions (RFC 3533, section 6)."""
    cleared_page = page[:22] + bytes(4) + page[26:]
    checksum = zlib.crc32(cleared_page.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int.from_bytes(checksum.to_bytes(4, "little").translate(_REVERSED_BITS))


def _check_ogg_pages(data: FileContent, offset: int, end: int) -> LengthStatus:
    """Return the status of one chain link: verified if its pages are consecutive and have correct checksums.

    A link that multiplexes several logical streams is unchecked.
    """
    page_count = 0
    while offset < end:
        if offset + _OGG_PAGE_HEADER.size > end:
            return "truncated"
        magic, flags, _, page_number, checksum, segment_count = _OGG_PAGE_HEADER.unpack_from(data, offset)
        if magic != b"OggS\0" or page_number != page_count:
            return "unchecked"
        table_start = offset + _OGG_PAGE_HEADER.size
        page_end = table_start + segment_count + sum(data[table_start : table_start + segment_count])
        if page_end > end:
            return "truncated"
        if _compute_ogg_checksum(data[offset:page_end]) != checksum:
            return "truncated" if page_end == end else "unchecked"
        if flags & _OGG_END_OF_STREAM and data.find(b"OggS", page_end, end) < 0:
            break
        offset = page_end
        page_count += 1
    return "verified"


def _split_ogg(data: FileContent) -> Iterator[FileMember]:
    member_starts = [0]
    for match in _OGG_FIRST_PAGE.finditer(data, 1):
        previous_page = data.rfind(b"OggS", 0, match.start())
        if not _OGG_FIRST_PAGE.match(data, previous_page):  # Multiplexed streams have adjacent first pages.
            member_starts.append(match.start())
    for start, end in pairwise([*member_starts, len(data)]):
        yield FileMember(start, end, _check_ogg_pages(data, start, end))


def _skip_id3_tags(data: FileContent, offset: int) -> int:
    while match := _ID3_HEADER.match(data, offset):
        synchsafe_size = match[0][6:]  # Big-endian, with 7 bits per byte.
        tag_size = sum(byte << 7 * index for index, byte in enumerate(reversed(synchsafe_size)))
        offset = match.end() + tag_size
    return offset


def _find_xing_frames(data: FileContent, start: int) -> dict[int, int]:
    """Return the declared stream size in bytes (0 if absent) by the offset of each frame with a Xing or Info tag."""
    stream_sizes = {}
    for tag in b"Xing\0\0\0", b"Info\0\0\0":
        offset = start
        while (offset := data.find(tag, offset + 1)) >= 0:
            has_size_fields = int.from_bytes(data[offset + 7 : offset + 8]) & 3 == 3
            for xing_offset in _XING_OFFSETS:
                frame_start = offset - xing_offset
                if frame_start >= start and _MPEG_FRAME_SYNC.match(data, frame_start):
                    stream_sizes[frame_start] = (
                        int.from_bytes(data[offset + 12 : offset + 16]) if has_size_fields else 0
                    )
    return stream_sizes


def _split_mp3(data: FileContent, first_frame_offset: int) -> Iterator[FileMember]:
    """Split at ID3 tags and Xing frames, so that the encoder delay and padding of each member are removed."""
    stream_sizes = _find_xing_frames(data, first_frame_offset)
    tag_starts = [match.start() for match in _ID3_HEADER.finditer(data, first_frame_offset)]
    tag_start_by_end = {_skip_id3_tags(data, tag_start): tag_start for tag_start in tag_starts}
    tag_ends = [offset for offset in tag_start_by_end if offset <= len(data)]
    frame_starts = sorted({first_frame_offset, *stream_sizes, *tag_ends})
    for start, next_start in pairwise([*frame_starts, len(data)]):
        end = tag_start_by_end.get(next_start, next_start)
        stream_size = stream_sizes.get(start, 0)
        # Beyond this ratio FFmpeg discards the Xing tag, and estimates the duration from the bit rate.
        if stream_size and end - start > stream_size * 17 / 16:
            yield FileMember(start, start + stream_size, "unchecked")
            yield FileMember(start + stream_size, end, "invalid")
        elif end > start:
            yield FileMember(start, end, "unchecked" if stream_size else "invalid")


def _split_file(data: FileContent) -> Iterator[FileMember]:
    start = _skip_id3_tags(data, 0)
    if data[:4] == b"RIFF" and data[8:12] == b"WAVE":
        return _split_wav(data)
    if _OGG_FIRST_PAGE.match(data):
        return _split_ogg(data)
    if _FLAC_HEADER.match(data, start):
        return _split_flac(data, start)
    if _MPEG_FRAME_SYNC.match(data, start):
        return _split_mp3(data, start)
    if data[:4] == b"caff":
        return iter([FileMember(0, len(data), _check_caf_chunks(data))])
    member_start = start if ADTS_FRAME_SYNC.match(data, start) else 0
    return iter([FileMember(member_start, len(data), "unchecked")])


@lru_cache(maxsize=4096)
def _find_members(path: str | Path, file_size: int, _file_version: tuple[int, ...]) -> tuple[FileMember, ...]:
    """Return the members of the file at `path`. `_file_version` is only part of the cache key."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if file_size <= _MAX_UNMAPPED_BYTES:  # Mapping a small file costs more than reading it.
            return tuple(_split_file(os.read(descriptor, file_size)))
        with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as data:
            return tuple(_split_file(data))
    finally:
        os.close(descriptor)


def get_file_version(file_stat: os.stat_result) -> tuple[int, ...]:
    """Return a cache key that changes when the file is rewritten or replaced."""
    return file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns


def find_file_members(path: str | Path, file_stat: os.stat_result) -> tuple[FileMember, ...]:
    """Return the members of the regular file at `path`, whose `os.stat` result is `file_stat`."""
    if not file_stat.st_size:
        raise ValueError("the file is empty")
    return _find_members(path, file_stat.st_size, get_file_version(file_stat))
