"""Audio probing: opens each clip's audio, checks the clip against it and builds its cut. Runs in worker processes."""

import os
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from khumbu.audio.io import AudioFile, open_audio
from khumbu.base.errors import UserError
from khumbu.corpus.clips import AudioCommand, Clip
from khumbu.corpus.cuts import Cut
from khumbu.corpus.readers.commands import run_audio_command
from khumbu.corpus.validation.audio_stats import UtteranceInfo, compute_audio_stats

_MAX_OVERSHOOT_SECONDS = 0.5
"""The maximum time by which a segment may exceed the end of its recording, as in Kaldi."""
_MAX_DAMAGED_SECONDS = 0.25
"""More undecodable audio than this may contain a complete word of the transcript."""
_MAX_DURATION_ERROR_SECONDS = 0.5


class AudioIssue(NamedTuple):
    """A problem with a clip's audio. `kind` and `reason` are copied to a finding in the data report."""

    kind: str
    reason: str


class ProbeResult(NamedTuple):
    """The result of probing one clip."""

    manifest_line: str
    """The serialized cut, or an empty string if the clip is excluded."""
    utterance_info: UtteranceInfo | None
    issues: tuple[AudioIssue, ...] = ()


def _make_exclusion(kind: str, reason: str) -> ProbeResult:
    return ProbeResult("", None, (AudioIssue(kind, reason),))


def _compute_damaged_seconds(audio: AudioFile, start: float, end: float) -> float:
    """Return the duration of undecodable audio between `start` and `end` seconds."""
    spans = audio.diagnostics.damaged_spans
    if not spans:
        return 0
    return sum(max(0, min(end, span_end) - max(start, span_start)) for span_start, span_end in spans)


def _find_minor_issues(clip: Clip, path: str, audio: AudioFile, duration: float) -> Iterator[AudioIssue]:
    """Yield the issues that do not exclude `clip`. `duration` is the recording's duration in seconds."""
    if clip.end is not None and clip.end > duration + 0.5 / audio.sample_rate:
        overshoot_ms = 1000 * (clip.end - duration)
        yield AudioIssue("shortened", f"it ends {overshoot_ms:.0f} ms after the end of {path}, and is trimmed.")
    if clip.declared_duration is not None and abs(clip.declared_duration - duration) > _MAX_DURATION_ERROR_SECONDS:
        reason = f"its declared duration is {clip.declared_duration:g} s, but all {duration:g} s of {path} are used."
        yield AudioIssue("duration mismatch", reason)
    if clip.channel and audio.channel_count == 1:
        yield AudioIssue("mono audio", f"it specifies channel {clip.channel}, but the only channel of {path} is used.")
    track_count = audio.diagnostics.track_count
    if track_count > 1:
        yield AudioIssue("several tracks", f"{path}: has {track_count} audio tracks. The default is used.")


def _probe_clip(clip: Clip, path: str, audio: AudioFile, compute_stats: bool) -> ProbeResult:
    shape = audio.shape
    duration = shape[0] / audio.sample_rate
    end = duration if clip.end is None else clip.end
    if not duration:
        return _make_exclusion("unreadable", f"{path}: contains no samples. Replace it.")
    if audio.diagnostics.is_truncated and (clip.end is None or end > duration):
        reason = f"{path}: is truncated, and only {duration:.2f} s can be decoded. Replace it."
        return _make_exclusion("truncated", reason)
    if end > duration + _MAX_OVERSHOOT_SECONDS or not 0 <= clip.start < min(end, duration):
        reason = f"it spans {clip.start:g} to {end:g} s, but the duration of {path} is {duration:g} s."
        return _make_exclusion("bad times", reason)
    channel = clip.channel if audio.channel_count > 1 else None
    if channel is not None and channel >= audio.channel_count:
        return _make_exclusion("unreadable", f"{path}: has no channel {channel}, counting from 0.")
    cut = Cut.from_file(str(clip.id), path, shape, clip.text, clip.speaker, clip.custom_fields)
    if clip.is_segment or channel is not None:
        cut = cut.extract_segment(clip.start, min(end, duration), channel)
    audio_stats = compute_audio_stats(audio, cut) if compute_stats else None
    utterance_info = UtteranceInfo.from_cut(cut, audio_stats)
    issues = tuple(_find_minor_issues(clip, path, audio, duration))
    if damaged_seconds := _compute_damaged_seconds(audio, clip.start, end):
        reason = f"{path}: {damaged_seconds:.2f} s cannot be decoded, and is read as silence. Replace it."
        if damaged_seconds > _MAX_DAMAGED_SECONDS:
            return _make_exclusion("damaged", reason)
        issues += (AudioIssue("damaged", reason),)
    return ProbeResult(cut.manifest_line, utterance_info, issues)


def _probe_recording(
    source: str | AudioCommand, clips: list[Clip], audio_directory: Path, compute_stats: bool
) -> list[ProbeResult]:
    """Open the recording `source` once, and return one result for each of its `clips`."""
    if not source:
        return [_make_exclusion("missing", "no audio is listed for it.")] * len(clips)
    try:
        path = str(run_audio_command(source, audio_directory)) if isinstance(source, AudioCommand) else source
        with open_audio(path) as audio:
            return [_probe_clip(clip, path, audio, compute_stats) for clip in clips]
    except UserError as error:
        is_missing = isinstance(source, str) and not os.path.exists(source)  # noqa: PTH110
        return [_make_exclusion("missing" if is_missing else "unreadable", str(error))] * len(clips)


def probe_clips(clips: list[Clip], audio_directory: Path, compute_stats: bool) -> list[ProbeResult]:
    """Return one result for each of `clips`, with audio statistics if `compute_stats` is true.

    The output of audio commands is written to `audio_directory`. A clip that already has a cut is not opened.
    """
    results = []
    for (source, has_cut), recording_clips in groupby(clips, lambda clip: (clip.audio, clip.cut is not None)):
        if not has_cut:
            results += _probe_recording(source, list(recording_clips), audio_directory, compute_stats)
        elif isinstance(source, AudioCommand):
            reason = "it has both a command and features or transforms."
            results += [_make_exclusion("unreadable", reason) for _ in recording_clips]
        else:
            for clip in recording_clips:
                cut = Cut(clip.cut or {})
                results.append(ProbeResult(cut.manifest_line, UtteranceInfo.from_cut(cut, None)))
    return results
