"""Parsing of SRT and WebVTT files into cues, and removal of the repeated lines in rolling captions."""

import html
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from khumbu.base.errors import UserError
from khumbu.base.files import read_numbered_lines
from khumbu.corpus.clips import NoticeCallback
from khumbu.corpus.readers.times import parse_seconds

_TIMESTAMP = r"(?:\d{1,4}:){1,2}\d{1,2}[.,]\d+"
_TIMING = re.compile(
    rf"(\S{{1,40}}?)\s*-->\s*(\S+)|({_TIMESTAMP})[^\w\n]{{1,9}}(?:to\s)?({_TIMESTAMP})(?!\S)|(\d+:[\d:]+)[\s–—-]+>+\s*(\d+:[\d:]+)$"
)
"""Matches a timing line: two timestamps separated by `-->`, or by a malformed arrow."""
_INCOMPLETE_TIMING = re.compile(r"\d+:\d\d:\d\d[.,]\d|-->\s*\d+:\d\d")
_VTT_METADATA = re.compile(r"(NOTE|STYLE|REGION|WEBVTT)\b")
_VTT_HEADER = re.compile(r"WEBVTT|Kind:|Language:")
_NON_SPEECH_MARKUP = re.compile(r"</?[A-Za-z0-9][^<>]*>|\{\\[^{}]*\}|\[[^\[\]]*\]|[♪♫]|^-\s+", re.MULTILINE)
_SPEAKER_CHANGE = re.compile(r"^>>+\s*", re.MULTILINE)
_VOICE_TAG = re.compile(r"<v(?:\.[^\s<>]*)?\s+([^<>]{1,200})>")
_MAX_TRANSITION_SECONDS = 0.05
"""Between two rolling captions, YouTube shows the completed line alone for 10 ms."""
_MIN_OVERLAP_SECONDS = 0.5
_MIN_OVERLAPPING_CUE_FRACTION = 0.7

NumberedLine = tuple[int, str]
"""A line number and the stripped, non-empty text."""


class SubtitleCue(NamedTuple):
    """One subtitle. `line_number` is that of its timing line, and `start` and `end` are in seconds."""

    line_number: int
    start: float
    end: float
    lines: list[str]
    """The spoken text, without markup and non-speech descriptions such as `[music]`."""
    voice: str | None
    """The speaker in the WebVTT `<v>` tags, if they specify exactly one."""
    has_content: bool
    """Whether the cue had any text before markup and descriptions were removed."""


def _split_paragraphs(lines: Sequence[NumberedLine]) -> list[list[NumberedLine]]:
    """Group `lines` into runs of consecutive line numbers. A gap in the numbers is a blank line."""
    paragraphs: list[list[NumberedLine]] = []
    previous_line_number = None
    for line_number, text in lines:
        if previous_line_number != line_number - 1:
            paragraphs.append([])
        paragraphs[-1].append((line_number, text))
        previous_line_number = line_number
    return paragraphs


def _remove_next_identifier(
    body: list[NumberedLine], timing_line_number: int, next_line_number: int, is_srt: bool
) -> None:
    """Remove the last line of `body` if it is the number or the name of the next cue."""
    if not body:
        return
    line_number, text = body[-1]
    previous_line_number = body[-2][0] if len(body) > 1 else timing_line_number
    follows_blank_line = line_number > previous_line_number + 1
    precedes_timing = line_number + 1 == next_line_number
    if text.isdecimal():
        is_identifier = precedes_timing or (follows_blank_line and len(body) > 1)
    else:
        is_identifier = not is_srt and precedes_timing and follows_blank_line
    if is_identifier:
        body.pop()


def _extract_cue_text(
    path: Path, timing_line_number: int, body: list[NumberedLine], report_notice: NoticeCallback
) -> str:
    """Return the cue text in `body`, the lines between two timing lines, and report text that belongs to no cue."""
    is_srt = path.suffix.lower() == ".srt"
    texts = []
    is_outside_cue = False
    for index, paragraph in enumerate(_split_paragraphs(body)):
        line_number, first_text = paragraph[0]
        if line_number > timing_line_number + 1:
            if not is_srt and _VTT_METADATA.match(first_text):
                continue
            # A cue's first line may be blank, and SRT text may continue after a blank line.
            is_outside_cue = is_outside_cue or (index > 0 and (not is_srt or first_text.isdecimal()))
        if not is_outside_cue:
            texts += [text for _, text in paragraph]
        elif len(paragraph) > 1 or not first_text.isdecimal():
            report_notice(f"{path}:{line_number}", "unused cue", "this text has no timing line, and is not used.")
    return "\n".join(texts)


def parse_cues(path: Path, report_notice: NoticeCallback) -> Iterator[SubtitleCue]:
    """Yield the cues of the SRT or WebVTT file at `path`. Raise UserError if a timing line is malformed."""
    lines = list(read_numbered_lines(path))
    timings = {}
    for index, (_, text) in enumerate(lines):
        if match := _TIMING.match(text):
            timings[index] = match
    if not timings and all(_VTT_HEADER.match(text) for _, text in lines):
        return
    if not timings:
        raise UserError(
            f"{path}: has no line such as `00:00:01,000 --> 00:00:02,500`. Check that it contains subtitles."
        )
    for index, (line_number, text) in enumerate(lines):
        if index not in timings and _INCOMPLETE_TIMING.match(text):
            raise UserError(f"{path}:{line_number}: expected a timing such as `00:00:01,000 --> 00:00:02,500`.")
    is_srt = path.suffix.lower() == ".srt"
    if is_srt and min(timings) > 1:
        report_notice(f"{path}:{lines[0][0]}", "unused cue", "this text has no timing line, and is not used.")
    for index, next_index in pairwise([*timings, len(lines)]):
        line_number = lines[index][0]
        body = lines[index + 1 : next_index]
        if next_index < len(lines):
            _remove_next_identifier(body, line_number, lines[next_index][0], is_srt)
        try:
            start, end = (parse_seconds(timestamp) for timestamp in timings[index].groups() if timestamp)
        except ValueError as error:
            raise UserError(f"{path}:{line_number}: {error}") from error
        raw_text = _extract_cue_text(path, line_number, body, report_notice)
        voices = set(_VOICE_TAG.findall(raw_text))
        plain_text = _SPEAKER_CHANGE.sub("", html.unescape(_NON_SPEECH_MARKUP.sub("", raw_text)))
        spoken_lines = [" ".join(words) for words in map(str.split, plain_text.split("\n")) if words]
        voice = voices.pop().strip() if len(voices) == 1 else None
        yield SubtitleCue(line_number, start, end, spoken_lines, voice, bool(raw_text))


def _is_transition_cue(cue: SubtitleCue) -> bool:
    return cue.end - cue.start < _MAX_TRANSITION_SECONDS


def _count_repeated_lines(previous_cue: SubtitleCue, cue: SubtitleCue) -> int:
    """Return how many leading lines of `cue` are the trailing lines of `previous_cue`."""
    # A cue has at least one new line, unless it is a transition or only scrolls an earlier line off the screen.
    min_new_line_count = 0 if _is_transition_cue(cue) or len(cue.lines) < len(previous_cue.lines) else 1
    max_repeat_count = min(len(previous_cue.lines), len(cue.lines) - min_new_line_count)
    for repeat_count in range(max_repeat_count, 0, -1):
        if cue.lines[:repeat_count] == previous_cue.lines[-repeat_count:]:
            return repeat_count
    return 0


def remove_rolling_repetition(path: Path, cues: list[SubtitleCue], report_notice: NoticeCallback) -> list[SubtitleCue]:
    """Return `cues` with each line only in the cue that introduces it, if they are rolling captions.

    They are rolling captions if most multiline cues start with the last lines of the previous cue.
    """
    repeat_counts = [0, *(_count_repeated_lines(previous_cue, cue) for previous_cue, cue in pairwise(cues))]
    rolling_count = sum(map(bool, repeat_counts))
    multiline_count = sum(len(cue.lines) > 1 for cue in cues[1:])
    min_rolling_count = 1 if len(cues) == 2 else 2
    if rolling_count < min_rolling_count or 2 * rolling_count < multiline_count:
        return cues
    report_notice(str(path), "rolling captions", f"{rolling_count} cues repeat earlier lines. Each line is used once.")
    return [
        cue._replace(lines=cue.lines[repeat_count:], has_content=cue.has_content and not repeat_count)
        for cue, repeat_count in zip(cues, repeat_counts, strict=False)
    ]


def trim_overlapping_cues(path: Path, cues: list[SubtitleCue], report_notice: NoticeCallback) -> list[SubtitleCue]:
    """Return `cues`, each trimmed to the start of the next if most of them overlap, as in YouTube's SRT export."""
    overlaps = [
        cue.voice is None and cue.start < next_cue.start < cue.end - _MIN_OVERLAP_SECONDS
        for cue, next_cue in pairwise(cues)
    ]
    overlap_count = sum(overlaps)
    if overlap_count < max(2, _MIN_OVERLAPPING_CUE_FRACTION * len(overlaps)):
        return cues
    reason = f"{overlap_count} cues overlap the next. Each now ends when the next starts."
    report_notice(str(path), "rolling captions", reason)
    trimmed_cues = [
        cue._replace(end=min(cue.end, next_cue.start)) if cue.start < next_cue.start else cue
        for cue, next_cue in pairwise(cues)
    ]
    return [*trimmed_cues, cues[-1]]
