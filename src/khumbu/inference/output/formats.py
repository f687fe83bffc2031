"""Serializes transcripts and alignments as plain text, JSON, CTM, SRT, WebVTT and Praat TextGrid."""

import html
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from khumbu.base.errors import UserError, format_suggestion
from khumbu.inference.output.captions import Caption, build_captions

if TYPE_CHECKING:
    from khumbu.inference.transcript import Span

RecognitionResults = Iterable[Any]
"""The `Transcript` or `Alignment` of one input, or the transcripts of a stream's utterances."""

_MIN_TEXTGRID_SECONDS = 0.01


def _serialize_text(utterance_id: str, results: RecognitionResults) -> Iterator[str]:
    return (f"{utterance_id} {result.text}".rstrip() + "\n" for result in results)


def _build_json_object(fields: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if name != "joined" or value}


def convert_to_json(result: Any) -> dict[str, Any]:
    """Return a `Transcript` or `Alignment` as a JSON-serializable dict. A span's `joined` is omitted if it is false."""
    return asdict(result, dict_factory=_build_json_object)


def _serialize_json(utterance_id: str, results: RecognitionResults) -> Iterator[str]:
    for result in results:
        yield json.dumps({"id": utterance_id, **convert_to_json(result)}, ensure_ascii=False) + "\n"


def format_ctm_line(utterance_id: str, word: "Span") -> str:
    """Return the CTM line of `word`: id, channel, start and duration in seconds, text and confidence."""
    return f"{utterance_id} 1 {word.start:.3f} {word.end - word.start:.3f} {word.text} {word.confidence:.4f}\n"


def _serialize_ctm(utterance_id: str, results: RecognitionResults) -> Iterator[str]:
    return (format_ctm_line(utterance_id, word) for result in results for word in result.words)


def _format_timestamp(time_seconds: float, decimal_separator: str) -> str:
    total_seconds, milliseconds = divmod(round(1000 * time_seconds), 1000)
    total_minutes, seconds = divmod(total_seconds, 60)
    hours, minutes = divmod(total_minutes, 60)
    return f"{hours:02d}:{minutes:02d}:{seconds:02d}{decimal_separator}{milliseconds:03d}"


def _format_cue(caption: Caption, decimal_separator: str, escape_line: Callable[[str], str]) -> str:
    start = _format_timestamp(caption.start, decimal_separator)
    end = _format_timestamp(caption.end, decimal_separator)
    lines = [f"{start} --> {end}", *map(escape_line, caption.lines)]
    return "\n".join(lines) + "\n\n"


def _generate_captions(results: RecognitionResults) -> Iterator[Caption]:
    return (caption for result in results for caption in build_captions(result.words))


def _escape_srt_line(line: str) -> str:
    """Insert an invisible U+2060 into text that a player would parse as markup or an entity. SRT has no escapes."""
    line = re.sub(r"[<{]|&(?=#|\w\w)", "\\g<0>\u2060", line)
    return line.replace(">", "\u2060>")


def _serialize_srt(_utterance_id: str, results: RecognitionResults) -> Iterator[str]:
    for cue_number, caption in enumerate(_generate_captions(results), 1):
        cue = _format_cue(caption, ",", _escape_srt_line)
        yield f"{cue_number}\n{cue}"


def _escape_vtt_line(line: str) -> str:
    return html.escape(line, quote=False)


def _serialize_vtt(_utterance_id: str, results: RecognitionResults) -> Iterator[str]:
    yield "WEBVTT\n\n"
    for caption in _generate_captions(results):
        yield _format_cue(caption, ".", _escape_vtt_line)


class _TierInterval(NamedTuple):
    start: float
    end: float
    text: str


def _build_tier_intervals(spans: Sequence["Span"], tier_end: float) -> list[_TierInterval]:
    """Return the intervals of a TextGrid tier, which must cover 0 to `tier_end` seconds and have positive durations.

    Gaps become intervals with empty text. The text of a span without duration is added to an adjacent interval.
    """
    intervals: list[_TierInterval] = []
    previous_end = 0.0
    pending_text = ""
    for span in spans:
        start = max(previous_end, span.start)
        if span.end <= start:
            pending_text += span.text + " "
            continue
        if span.start > previous_end:
            intervals.append(_TierInterval(previous_end, span.start, ""))
        intervals.append(_TierInterval(start, span.end, pending_text + span.text))
        previous_end = span.end
        pending_text = ""
    if pending_text and intervals:
        last_interval = intervals[-1]
        intervals[-1] = last_interval._replace(text=f"{last_interval.text} {pending_text.strip()}")
        pending_text = ""
    if tier_end > previous_end:
        intervals.append(_TierInterval(previous_end, tier_end, pending_text.strip()))
    return intervals


def _serialize_textgrid(_utterance_id: str, results: RecognitionResults) -> Iterator[str]:
    (result,) = results
    speech_end = getattr(result, "seconds", 0)  # Only an `Alignment` has this field.
    end = max([_MIN_TEXTGRID_SECONDS, speech_end, *(word.end for word in result.words)])
    yield f'File type = "ooTextFile"\nObject class = "TextGrid"\n\nxmin = 0\nxmax = {end}\ntiers? <exists>\nsize = 2\n'
    yield "item []:\n"
    for tier_number, tier_name in enumerate(("words", "tokens"), 1):
        intervals = _build_tier_intervals(getattr(result, tier_name), end)
        yield f'    item [{tier_number}]:\n        class = "IntervalTier"\n        name = "{tier_name}"\n'
        yield f"        xmin = 0\n        xmax = {end}\n        intervals: size = {len(intervals)}\n"
        for interval_number, interval in enumerate(intervals, 1):
            escaped_text = interval.text.replace('"', '""')
            yield (
                f"        intervals [{interval_number}]:\n"
                f"            xmin = {interval.start}\n"
                f"            xmax = {interval.end}\n"
            )
            yield f'            text = "{escaped_text}"\n'


class OutputFormat(NamedTuple):
    """A file format for recognition results."""

    suffix: str
    serialize: Callable[[str, RecognitionResults], Iterator[str]]
    """Takes an utterance id and its results, and yields the output text in fragments."""
    has_ids: bool
    """Whether the output contains utterance ids, so that several inputs can be written to one file."""


OUTPUT_FORMATS = {
    "text": OutputFormat(".txt", _serialize_text, has_ids=True),
    "json": OutputFormat(".json", _serialize_json, has_ids=True),
    "ctm": OutputFormat(".ctm", _serialize_ctm, has_ids=True),
    "srt": OutputFormat(".srt", _serialize_srt, has_ids=False),
    "vtt": OutputFormat(".vtt", _serialize_vtt, has_ids=False),
    "textgrid": OutputFormat(".TextGrid", _serialize_textgrid, has_ids=False),
}


def get_output_format(path: Path) -> OutputFormat:
    """Return the output format that matches the suffix of `path`, ignoring case."""
    format_by_suffix = {output_format.suffix.lower(): output_format for output_format in OUTPUT_FORMATS.values()}
    suffix = path.suffix.lower()
    if suffix not in format_by_suffix:
        suggestion = format_suggestion(path.suffix, format_by_suffix)
        raise UserError(f'{path}: the suffix "{path.suffix}" matches no output format. {suggestion}')
    return format_by_suffix[suffix]
