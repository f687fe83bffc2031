"""Decoding with FFmpeg, through PyAV. Samples keep their presentation times across gaps and damaged packets."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from khumbu.audio.containers import ADTS_FRAME_SYNC, FileMember, is_truncation
from khumbu.audio.reader import AudioBlock, AudioDiagnostics, FileRange, check_sample_rate

_ALLOWED_DEMUXERS = """aac ac3 aiff alaw amr amrnb amrwb ape asf au avi caf dsf dss dts dtshd dv eac3 flac flv g722
g723_1 g729 gsm iff ilbc ircam loas matroska mlp mov mp3 mpc mpc8 mpeg mpegts mulaw mxf nistsphere nsp nut ogg oma qcp
rm shn sln sox tak truehd tta voc w64 wav wtv wv xwma"""
_CONTAINER_OPTIONS = {"format_whitelist": ",".join(_ALLOWED_DEMUXERS.split())}
"""Excludes playlists, which would make FFmpeg open other files and URLs."""
_ELEMENTARY_STREAMS = ("mp3", "aac", "ac3", "eac3")
"""Formats that have no timestamps, so the duration of damaged data is estimated from its size."""
_GAPLESS_CONTAINERS = ("flac", "ogg", "mpegts")
"""Containers in which a timestamp gap always means lost data."""
_DECLARED_DURATION_CONTAINERS = ("mp3", "flac", "ogg", "mov", "matroska", "wv", "ape", "tta")
_BROADCAST_CONTAINERS = ("mpegts", "mpeg")

_BLOCK_SAMPLES = 1 << 15
_MAX_JITTER_SECONDS = 0.04
_MAX_JITTER_AFTER_DAMAGE_SECONDS = 0.002
_MAX_OVERLAP_SECONDS = 0.5
_MAX_GAP_SECONDS = 3600
_MAX_BROADCAST_GAP_SECONDS = 60
"""A larger timestamp jump is a discontinuity between concatenated recordings, not elapsed time."""
_MAX_DEMUX_ERRORS = 1000


def _open_container(file: FileRange, ignore_length: bool = False) -> Any:
    import av

    magic = file.read(4)
    file.seek(0)
    options = dict(_CONTAINER_OPTIONS)
    if ignore_length and magic == b"RIFF":
        options["ignore_length"] = "1"
    if ADTS_FRAME_SYNC.match(magic):  # The parser would hide the bytes that the demuxer skips as damaged.
        options["fflags"] = "+noparse+nofillin"
    return av.open(file, "r", container_options=options)


def _select_stream(container: Any) -> Any:
    """Return the default audio track, as a player would, or else the first that has a decoder."""
    streams = [stream for stream in container.streams.audio if stream.codec_context is not None]
    if not streams:
        raise ValueError("it has no audio track")
    for stream in streams:
        if stream.disposition & stream.disposition.default:
            return stream
    return streams[0]


def _demux_packets(container: Any, stream: Any) -> Iterator[Any]:
    """Yield the packets, resuming after demuxer errors. The last one is empty, and flushes the decoder."""
    import av

    for _ in range(_MAX_DEMUX_ERRORS):
        with suppress(av.FFmpegError):
            yield from container.demux(stream)
            return
    yield av.Packet()


class _BlockBuffer:
    """Collects decoded frames of one format, and converts them to float32 one block at a time."""

    def __init__(self, frame: Any) -> None:
        import av

        check_sample_rate(frame.sample_rate)
        self.sample_rate = frame.sample_rate
        self._channel_count = frame.layout.nb_channels
        self.fifo = av.AudioFifo()
        self._converter = av.AudioResampler("flt")

    def drain_blocks(self) -> Iterator[AudioBlock]:
        """Yield all buffered audio, and empty the buffer."""
        if self.fifo.samples:
            for frame in self._converter.resample(self.fifo.read()):
                yield np.asarray(frame.to_ndarray(), "f4").reshape(-1, self._channel_count), self.sample_rate

    def generate_silence(self, seconds: float) -> Iterator[AudioBlock]:
        """Yield `seconds` of zeros in the buffer's format."""
        sample_count = round(seconds * self.sample_rate)
        for offset in range(0, sample_count, _BLOCK_SAMPLES):
            block_size = min(_BLOCK_SAMPLES, sample_count - offset)
            yield np.zeros((block_size, self._channel_count), "f4"), self.sample_rate


class _StreamDecoder:
    """Decodes one audio track of a container, and replaces gaps and damaged packets with silence."""

    def __init__(self, container: Any, diagnostics: AudioDiagnostics, start_seconds: float) -> None:
        self._container = container
        self._stream = _select_stream(container)
        self._format_name = container.format.name.partition(",")[0]
        self._diagnostics = diagnostics
        self._start_seconds = start_seconds
        self.position_seconds = 0.0
        self.error_count = 0

    def _decode_packet(self, packet: Any) -> list[Any] | None:
        """Return the decoded frames of `packet`, or None if it is damaged."""
        import av

        try:
            return self._stream.decode(packet)
        except av.FFmpegError:
            self.error_count += 1
            return None

    def _decode_elementary_stream(self) -> Iterator[tuple[Any, float, bool]]:
        """Yield each frame, the seconds of silence that precede it, and whether those replace damaged data."""
        packet_sizes = deque[int](maxlen=32)
        damage_offset = None
        for packet in _demux_packets(self._container, self._stream):
            frames = self._decode_packet(packet)
            if frames is None:
                if damage_offset is None:
                    damage_offset = packet.pos
                continue
            packet_size = packet.size
            lost_byte_count = 0
            if packet_size and not memoryview(packet)[0]:  # The MP3 decoder skips leading zeros without an error.
                lost_byte_count = packet_size - len(bytes(packet).lstrip(b"\0"))
                packet_size -= lost_byte_count
            for frame in frames:
                if damage_offset is not None and packet.pos is not None:
                    lost_byte_count += packet.pos - damage_offset
                gap_seconds = 0
                if lost_byte_count > 0 and packet_sizes:
                    lost_frame_count = round(lost_byte_count / np.mean(packet_sizes))
                    if lost_frame_count:
                        gap_seconds = lost_frame_count * frame.samples / frame.sample_rate
                yield frame, gap_seconds, True
                packet_sizes.append(packet_size)
                damage_offset = None
                lost_byte_count = 0
        if damage_offset is not None and self._format_name == "aac":  # The stream ends inside a frame.
            self._diagnostics.is_truncated = True

    def _get_initial_delay(self) -> float:
        """Return the seconds from the start of a video, from which subtitles are timed, to the start of its audio."""
        stream = self._stream
        if not self._container.streams.video or not stream.start_time or not stream.time_base:
            return 0
        container_start_seconds = (self._container.start_time or 0) / 1e6
        stream_start_seconds = float(stream.start_time * stream.time_base)
        delay_seconds = max(0, stream_start_seconds - container_start_seconds)
        return min(delay_seconds, _MAX_GAP_SECONDS)

    def _decode_timestamped_stream(self) -> Iterator[tuple[Any, float, bool]]:
        """Yield each frame, the seconds of the timestamp gap before it, and whether that gap is damaged data.

        Frames whose timestamps overlap are all yielded.
        """
        is_broadcast = self._format_name in _BROADCAST_CONTAINERS
        max_gap_seconds = _MAX_BROADCAST_GAP_SECONDS if is_broadcast else _MAX_GAP_SECONDS
        seconds_per_tick = float(self._stream.time_base or 0)
        gap_seconds = self._get_initial_delay()
        origin_seconds = None
        follows_damage = False
        for packet in _demux_packets(self._container, self._stream):
            frames = self._decode_packet(packet)
            if frames is None:
                follows_damage = True
                continue
            for frame in frames:
                is_damage = False
                if frame.pts is not None:
                    frame_origin_seconds = frame.pts * seconds_per_tick - self.position_seconds - gap_seconds
                    drift_seconds = 0 if origin_seconds is None else frame_origin_seconds - origin_seconds
                    max_jitter_seconds = _MAX_JITTER_AFTER_DAMAGE_SECONDS if follows_damage else _MAX_JITTER_SECONDS
                    if origin_seconds is None or not -_MAX_OVERLAP_SECONDS < drift_seconds <= max_gap_seconds:
                        origin_seconds = frame_origin_seconds
                    elif drift_seconds > max_jitter_seconds:
                        gap_seconds = drift_seconds
                        is_damage = follows_damage or self._format_name in _GAPLESS_CONTAINERS
                    follows_damage = False
                yield frame, gap_seconds, is_damage
                gap_seconds = 0

    def decode_blocks(self) -> Iterator[AudioBlock]:
        """Yield the track's audio, and record its damaged spans in the diagnostics."""
        is_elementary = self._format_name in _ELEMENTARY_STREAMS
        frames = self._decode_elementary_stream() if is_elementary else self._decode_timestamped_stream()
        buffer = None
        for frame, gap_seconds, is_damage in frames:
            if buffer is None:
                buffer = _BlockBuffer(frame)
            if gap_seconds:
                yield from buffer.drain_blocks()
                yield from buffer.generate_silence(gap_seconds)
                if is_damage:
                    gap_start = self._start_seconds + self.position_seconds
                    self._diagnostics.damaged_spans.append((gap_start, gap_start + gap_seconds))
                self.position_seconds += gap_seconds
            frame.pts = None
            try:
                buffer.fifo.write(frame)
            except ValueError:  # The sample rate, sample format or channel layout has changed.
                yield from buffer.drain_blocks()
                buffer = _BlockBuffer(frame)
                buffer.fifo.write(frame)
            self.position_seconds += frame.samples / buffer.sample_rate
            if buffer.fifo.samples >= _BLOCK_SAMPLES:
                yield from buffer.drain_blocks()
        if buffer:
            yield from buffer.drain_blocks()

    def get_declared_seconds(self) -> float:
        """Return the audio track's duration if the header states it, and 0 if FFmpeg would estimate it."""
        if self._format_name not in _DECLARED_DURATION_CONTAINERS:
            return 0
        if self._stream.duration and self._format_name != "matroska":
            return float(self._stream.duration * self._stream.time_base)
        if self._format_name == "matroska" and len(self._container.streams) == 1:
            return ((self._container.duration or 0) - (self._container.start_time or 0)) / 1e6
        return 0


def decode_member(
    file: FileRange, member: FileMember, diagnostics: AudioDiagnostics, start_seconds: float
) -> Iterator[AudioBlock]:
    """Decode `member`, which starts `start_seconds` into its file. Raise ValueError if it has no decodable audio."""
    import av

    ignore_length = member.length_status == "invalid"
    try:
        with _open_container(file, ignore_length) as container:
            decoder = _StreamDecoder(container, diagnostics, start_seconds)
            diagnostics.track_count = max(diagnostics.track_count, len(container.streams.audio))
            yield from decoder.decode_blocks()
            if decoder.error_count and not decoder.position_seconds:
                raise ValueError("none of its packets can be decoded")
            if not ignore_length and is_truncation(decoder.get_declared_seconds(), decoder.position_seconds):
                diagnostics.is_truncated = True
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from error


def probe_duration(path: Path) -> float | None:
    """Return the unchecked duration in seconds (0 if unknown), or None if `path` has no audio track."""
    import av

    with suppress(av.FFmpegError, OSError, ValueError), path.open("rb") as file:
        file_range = FileRange(file, 0, path.stat().st_size)
        with _open_container(file_range) as container:
            return (container.duration or 0) / av.time_base if container.streams.audio else None
    return None
