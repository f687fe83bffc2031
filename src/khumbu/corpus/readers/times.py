"""Parsing of time values in tables and subtitles, and detection of time columns and their units."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence

_TIME = re.compile(r"(\d+:){0,2}(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?|-1([.,]0*)?")
_GROUPED_NUMBER = re.compile(r"\d{1,3}([.,' ])\d{3}(?:\1\d{3})*([.,]\d+)?")
_VALUE_WITH_UNIT = re.compile(r"(.*\d) ?([a-z]+)")
_SECONDS_PER_UNIT: dict[str, float | None] = {
    **dict.fromkeys(["", "s", "sec", "secs", "second", "seconds", "hhmmss", "mmss", "hhmmssms", "ssmsec"], 1),
    **dict.fromkeys(["ms", "msec", "msecs", "millis", "millisecond", "milliseconds"], 0.001),
    **dict.fromkeys(["min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["sample", "samples", "frame", "frames"], None),
}
_ROLE_WORDS = {
    "start": ("start", "begin", "beginning", "onset", "offset", "xmin", "tmin", "from", "in"),
    "end": ("end", "stop", "finish", "until", "xmax", "tmax", "to", "out"),
    "duration": ("duration", "dur"),
}
_PAIRED_WORDS = ("from", "in", "to", "out")
"""Words that denote a time only if the table has both a start and an end column."""
_TIME_COLUMN = re.compile(
    "(?:segment|seg|utterance|utt|clip|audio|speech|cue|timestamp|time|t)??"
    f"(?P<word>{'|'.join(word for words in _ROLE_WORDS.values() for word in words)})"
    "(?:timestamp|timecode|time|offset|position|pos|point)?"
    f"(?:in)?(?P<unit>{'|'.join(_SECONDS_PER_UNIT)})"
)


def normalize_column_name(name: str) -> str:
    """Return `name` case-folded, with everything but letters and digits removed."""
    return re.sub(r"[\W_]", "", name.casefold())


def _normalize_number(text: str) -> str:
    """Remove full-width forms, and thousands separators where they cannot be decimal separators."""
    text = unicodedata.normalize("NFKC", text)
    if match := _GROUPED_NUMBER.fullmatch(text):
        separator, fraction = match.groups()
        if separator in " '" or (fraction and fraction[0] != separator):
            return text.replace(separator, "")
    return text


def parse_seconds(text: str) -> float:
    """Return the seconds in a time such as `12.5`, `12,5` or `0:00:12.5`. Raise ValueError if `text` is invalid."""
    normalized_text = text if _TIME.fullmatch(text) else _normalize_number(text)
    if not _TIME.fullmatch(normalized_text):
        raise ValueError(f'"{text}" is not a time. Write seconds, or H:MM:SS.sss.')
    fields = normalized_text.replace(",", ".").split(":")
    seconds = sum(float(field) * 60**power for power, field in enumerate(reversed(fields)))
    if not math.isfinite(seconds):
        raise ValueError(f'"{text}" exceeds the maximum recording duration.')
    return seconds


def parse_time_cell(text: str, seconds_per_unit: float) -> float:
    """Return the time in the non-empty cell `text` in seconds. The sentinel -1 is returned unscaled.

    A unit suffix or a clock time in the cell overrides the column's `seconds_per_unit`.
    """
    match = _VALUE_WITH_UNIT.fullmatch(text) if text[-1].isalpha() else None
    if match:
        value_text, unit = match.groups()
        if cell_seconds_per_unit := _SECONDS_PER_UNIT.get(unit):
            text = value_text
            seconds_per_unit = cell_seconds_per_unit
    value = parse_seconds(text)
    if value == -1 or ":" in text:
        return value
    if seconds_per_unit >= 1:
        return value * seconds_per_unit
    return value / round(1 / seconds_per_unit)


def get_seconds_per_unit(column_name: str) -> float | None:
    """Return the seconds per unit that `column_name` implies, or None for samples and frames, whose rate is unknown."""
    name = normalize_column_name(column_name)
    if match := _TIME_COLUMN.fullmatch(name):
        return _SECONDS_PER_UNIT[match["unit"]]
    words = split_column_name(column_name)
    last_word = words[-1] if words else ""
    default_seconds_per_unit = 0.001 if name.endswith("ms") else 1
    return _SECONDS_PER_UNIT.get(last_word, default_seconds_per_unit)


def split_column_name(name: str) -> list[str]:
    """Return the lower-case words of a name in snake case, camel case or plain text."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def find_time_columns(names: Mapping[int, str], explicit_roles: Sequence[str]) -> dict[str, list[int]]:
    """Return the candidate column indices for the roles start, end and duration.

    `names` maps the index of each unassigned column to its normalized name. `explicit_roles` are the roles that
    --columns has assigned.
    """
    matches = {}
    for index, name in names.items():
        if match := _TIME_COLUMN.fullmatch(name):
            matches[index] = match
    candidates = {}
    for role, words in _ROLE_WORDS.items():
        indices = [index for index, match in matches.items() if match["word"] in words]
        # Prefer unambiguous names, and among those, units that can be converted to seconds.
        unambiguous_indices = [index for index in indices if names[index] not in _PAIRED_WORDS]
        indices = unambiguous_indices or indices
        convertible_indices = [index for index in indices if _SECONDS_PER_UNIT[matches[index]["unit"]]]
        candidates[role] = convertible_indices or indices
    # `offset` is the start in NeMo's manifests, but the end if there is also an `onset` column.
    start_index_by_word = {matches[index]["word"]: index for index in candidates["start"]}
    if start_index_by_word.keys() == {"onset", "offset"} and len(candidates["start"]) == 2 and not candidates["end"]:
        candidates["start"] = [start_index_by_word["onset"]]
        candidates["end"] = [start_index_by_word["offset"]]
    present_roles = {role for role, indices in candidates.items() if indices} | set(explicit_roles)
    for role, opposite_role in ("start", "end"), ("end", "start"):
        if opposite_role not in present_roles:
            candidates[role] = [index for index in candidates[role] if matches[index]["word"] not in _PAIRED_WORDS]
    return candidates
