"""Parsing of a table's channel column, and conversion of its values to zero-based indices."""

from collections.abc import Iterator
from contextlib import suppress

from khumbu.audio.io import open_audio
from khumbu.base.errors import UserError
from khumbu.corpus.clips import Clip, NoticeCallback, ParseError, SourceRows

_CHANNEL_INDEX_BY_NAME = {
    **dict.fromkeys(["", "mono", "stereo", "both", "mix", "mixed", "all", "-1"]),
    **dict.fromkeys(["a", "l", "left"], 0),
    **dict.fromkeys(["b", "r", "right"], 1),
}


def parse_channel(text: str) -> int | None:
    """Return the channel number in `text`, or None for the mix of all channels. Raise ValueError if it is invalid."""
    name = text.casefold().removeprefix("channel").removeprefix("ch").strip(" _").removesuffix(".0")
    if name.isdecimal() and len(name) <= 2:
        return int(name)
    if name not in _CHANNEL_INDEX_BY_NAME:
        raise ValueError(f'"{text}" is not a channel. Write a number from 0, A or B, or left or right.')
    return _CHANNEL_INDEX_BY_NAME[name]


def _convert_channel_numbers(
    rows: list[Clip | ParseError], report_notice: NoticeCallback
) -> Iterator[Clip | ParseError]:
    """Yield `rows` with zero-based channels. At least one row must be a clip with a channel."""
    clips = [row for row in rows if isinstance(row, Clip) and row.channel is not None]
    if any(clip.channel == 0 for clip in clips):
        yield from rows
        return
    max_channel_clip = max(clips, key=lambda clip: clip.channel or 0)
    channel_count = None
    with suppress(UserError), open_audio(str(max_channel_clip.audio)) as audio:
        channel_count = audio.channel_count
    first_channel = 1 if channel_count == max_channel_clip.channel else 0
    reason = f"no row has channel 0, and channels are counted from {first_channel}."
    report_notice(max_channel_clip.location, "channel numbering", reason)
    for row in rows:
        if isinstance(row, Clip) and row.channel:
            yield row._replace(channel=row.channel - first_channel)
        else:
            yield row


def normalize_channel_numbers(rows: SourceRows, report_notice: NoticeCallback) -> SourceRows:
    """Yield `rows`, converting one-based channel numbers to zero-based indices.

    The numbers are one-based if none is 0 and the largest equals the channel count of its audio file. All rows from
    the first one that has a channel are buffered in memory.
    """
    for row in rows:
        if isinstance(row, Clip) and row.channel is not None:
            yield from _convert_channel_numbers([row, *rows], report_notice)
        else:
            yield row
