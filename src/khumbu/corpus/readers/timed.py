"""Readers for time-aligned transcripts: SRT and WebVTT subtitles, and Praat TextGrid files."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from khumbu.base.errors import UserError, format_truncated_list
from khumbu.corpus.clips import NoticeCallback, ignore_notice
from khumbu.corpus.readers.cues import parse_cues, remove_rolling_repetition, trim_overlapping_cues
from khumbu.corpus.readers.labels import find_speaker_labels, is_role_label, split_speaker_label

_PRAAT_VALUE = re.compile(r'"((?:[^"]|"")*)"|(?<!\S)(-?\d[\d.]*(?:[eE][-+]?\d+)?)(?!\S)')
"""Matches a quoted string (group 1) or a number (group 2)."""
_FILE_HEADER_LENGTH = 5
"""The number of values before the first tier: file type, object class, xmin, xmax and tier count."""
_TIER_HEADER_LENGTH = 5
"""The number of values before a tier's entries: class, name, xmin, xmax and entry count."""
_ALIGNMENT_TIER_NAME = re.compile(r"\b(words?|phones?)$", re.IGNORECASE)
_MIN_UNIQUE_SPAN_FRACTION = 0.8
"""Tiers with fewer unique spans annotate the same speech, such as a transcript and its translation."""


class TimedSegment(NamedTuple):
    """One utterance of a time-aligned transcript. `start` and `end` are in seconds."""

    location: str
    start: float
    end: float
    text: str
    speaker: str | None


class _Interval(NamedTuple):
    start: float
    end: float
    text: str


class _Tier(NamedTuple):
    name: str
    intervals: list[_Interval]


def read_subtitles(path: Path, report_notice: NoticeCallback = ignore_notice) -> Iterator[TimedSegment]:
    """Yield the spoken text of each cue, without markup, descriptions, speaker labels and repeated rolling lines."""
    cues = list(parse_cues(path, report_notice))
    cues = remove_rolling_repetition(path, cues, report_notice)
    nonspeech_line_numbers = [str(cue.line_number) for cue in cues if cue.has_content and not cue.lines]
    if nonspeech_line_numbers:
        reason = f"the cues on lines {format_truncated_list(nonspeech_line_numbers, 100)} contain no spoken words."
        report_notice(str(path), "unused cue", reason)
    elif not any(cue.lines for cue in cues):
        report_notice(str(path), "unused cue", "has no cue with text, so its recording is not used.")
    cues = [cue for cue in cues if cue.lines]
    labels = find_speaker_labels(str(path), [cue.lines for cue in cues], report_notice)
    if not labels:  # With labelled speakers, overlapping cues may be overlapping speech.
        cues = trim_overlapping_cues(path, cues, report_notice)
    lines_by_cue = [[split_speaker_label(line, labels) for line in cue.lines] for cue in cues]
    leading_labels = [lines[0][0] for lines in lines_by_cue]
    # Labels identify speakers across files only if they are names, and if every cue in the file starts with one.
    labels_are_speakers = all(leading_labels) and not any(map(is_role_label, labels))
    for cue, lines, leading_label in zip(cues, lines_by_cue, leading_labels, strict=True):
        location = f"{path}:{cue.line_number}"
        speaker = cue.voice or (leading_label if labels_are_speakers else None)
        text = " ".join(line_text for _, line_text in lines if line_text)
        if text:
            yield TimedSegment(location, cue.start, cue.end, text, speaker)
        else:
            report_notice(location, "unused cue", "contains only a speaker label.")


def _read_praat_values(path: Path) -> list[str]:
    """Return the strings and numbers in a Praat text file. The long and the short format yield the same sequence."""
    content = path.read_bytes()
    # Praat writes UTF-16 if any label contains a non-ASCII character.
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF16_LE)) else "utf-8-sig"
    matches = _PRAAT_VALUE.findall(content.decode(encoding))
    return [numeric_value or string_value.replace('""', '"') for string_value, numeric_value in matches]


def _read_interval_tiers(path: Path) -> list[_Tier]:
    """Return the interval tiers that contain text, without their empty intervals.

    Raise ValueError or IndexError if the file is malformed.
    """
    values = _read_praat_values(path)
    if values[1] != "TextGrid":
        raise ValueError("the object class is not TextGrid")
    tier_count = int(values[_FILE_HEADER_LENGTH - 1])
    tiers = []
    offset = _FILE_HEADER_LENGTH
    for _ in range(tier_count):
        tier_class, tier_name, _, _, entry_count = values[offset : offset + _TIER_HEADER_LENGTH]
        offset += _TIER_HEADER_LENGTH
        is_interval_tier = tier_class == "IntervalTier"
        values_per_entry = 3 if is_interval_tier else 2
        value_count = values_per_entry * int(entry_count)
        tier_values = values[offset : offset + value_count]
        offset += value_count
        if len(tier_values) != value_count:
            raise ValueError(f'the tier "{tier_name}" is truncated')
        if not is_interval_tier:
            continue
        starts = map(float, tier_values[::3])
        ends = map(float, tier_values[1::3])
        texts = map(str.strip, tier_values[2::3])
        intervals = [_Interval(start, end, text) for start, end, text in zip(starts, ends, texts, strict=True) if text]
        if intervals:
            tiers.append(_Tier(tier_name, intervals))
    return tiers


def read_text_grid(
    path: Path, tier_name: str | None = None, report_notice: NoticeCallback = ignore_notice
) -> Iterator[TimedSegment]:
    """Yield the non-empty intervals of the tier `tier_name`, or by default of all tiers except word and phone tiers.

    If several tiers are read, each tier's name is its speaker, as in the Montreal Forced Aligner.
    """
    try:
        all_tiers = _read_interval_tiers(path)
    except (ValueError, IndexError) as error:
        raise UserError(
            f"{path}: is not a complete TextGrid in UTF-8 or UTF-16. Save it from Praat as text."
        ) from error
    if tier_name:
        tiers = [tier for tier in all_tiers if tier.name.casefold() == tier_name.casefold()]
    else:
        tiers = [tier for tier in all_tiers if not _ALIGNMENT_TIER_NAME.search(tier.name)]
    spans = [(interval.start, interval.end) for tier in tiers for interval in tier.intervals]
    if (all_tiers and not tiers) or len(set(spans)) < _MIN_UNIQUE_SPAN_FRACTION * len(spans):
        quoted_names = format_truncated_list(f'"{tier.name}"' for tier in all_tiers)
        raise UserError(f"{path}: of its tiers {quoted_names}, choose the one with utterances: --columns text=TIER")
    selected_names = {tier.name for tier in tiers}
    unused_names = [tier.name for tier in all_tiers if tier.name not in selected_names]
    if not tiers:
        report_notice(str(path), "unused tier", "has no interval with text.")
    elif unused_names:
        report_notice(str(path), "unused tier", f"the tiers {format_truncated_list(unused_names)} are not used.")
    for tier in tiers:
        speaker = tier.name if len(tiers) > 1 else None
        for start, end, text in tier.intervals:
            yield TimedSegment(f"{path}: {tier.name} at {start:g} s", start, end, text, speaker)
