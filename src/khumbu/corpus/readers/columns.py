"""Assignment of roles (audio, text, speaker, ...) to table columns or JSON keys, and parsing of rows into clips."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from khumbu.base.errors import UserError, format_suggestion, format_truncated_list
from khumbu.corpus.clips import Clip, ParseError, ReadOptions, parse_split_name
from khumbu.corpus.readers.audio_paths import AudioPathResolver
from khumbu.corpus.readers.channels import parse_channel
from khumbu.corpus.readers.times import (
    find_time_columns,
    get_seconds_per_unit,
    normalize_column_name,
    parse_time_cell,
    split_column_name,
)

_COLUMN_ALIASES = {
    "audio": "audio audiofile audiopath audiofilepath audiofilename path file filename filepath wav wavfile wavpath "
    "wavfilename recording clip",
    "text": "text transcript transcription sentence words wrd caption",
    "speaker": "speaker speakerid speakername spk spkid clientid",
    "split": "split set subset partition",
    "id": "id uttid utteranceid key",
    "channel": "channel channelid channelindex channelidx channelnumber channelno audiochannel chan ch",
}
"""The normalized column names that are recognized for each role, separated by spaces."""
_TIME_ROLES = ("start", "end", "duration")
COLUMN_ROLES = (*_COLUMN_ALIASES, *_TIME_ROLES)
_START_WORD = re.compile(r"start.*|.*start|begin.*|onset")
_END_WORD = re.compile(r"end|ends|endtime|stop|finish")
_TIME_OR_CHANNEL_WORD = re.compile(
    rf"{_START_WORD.pattern}|{_END_WORD.pattern}|offset|time.*|duration|from|to|t[012]|ms|secs?|seconds|chan.*|ch|track|side"
)
_CLOCK_TIME = re.compile(r"\d{1,2}:\d\d(:\d\d)?([.,]\d+)?")


class NoHeaderError(UserError):
    """Raised if a file has no header with audio and text columns."""


def parse_columns(settings: Sequence[str]) -> dict[str, str]:
    """Return the column name for each role, parsed from --columns values such as `audio=file,text=words`."""
    columns = {}
    for setting in settings:
        for assignment in re.split(r",(?=\s*\w+=)", setting):
            role, equals_sign, column_name = assignment.partition("=")
            role = role.strip()
            if not equals_sign or role not in COLUMN_ROLES:
                suggestion = format_suggestion(role, COLUMN_ROLES)
                raise UserError(f"--columns {assignment}: expected ROLE=COLUMN. {suggestion}")
            columns[role] = column_name.strip()
    return columns


def find_candidate_columns(header: Sequence[str], explicit_columns: Mapping[str, str]) -> dict[str, list[int]]:
    """Return the indices of the columns in `header` that are candidates for each role.

    A value in `explicit_columns` is a column name, a one-based column number, or an empty string to disable the role.
    """
    names = [normalize_column_name(name) for name in header]
    explicit_candidates = {}
    for role, column in explicit_columns.items():
        indices = [index for index, name in enumerate(names) if column and name == normalize_column_name(column)]
        if not indices and column.isdecimal() and 0 < int(column) <= len(header):
            indices = [int(column) - 1]
        explicit_candidates[role] = indices
    explicit_indices = {index for indices in explicit_candidates.values() for index in indices}
    explicit_roles = [role for role, indices in explicit_candidates.items() if indices]
    unassigned_names = {index: name for index, name in enumerate(names) if index not in explicit_indices}
    detected_candidates = find_time_columns(unassigned_names, explicit_roles)
    for role, aliases in _COLUMN_ALIASES.items():
        alias_set = set(aliases.split())
        detected_candidates[role] = [index for index, name in unassigned_names.items() if name in alias_set]
    return detected_candidates | explicit_candidates


def is_header(cells: Sequence[str], explicit_columns: Mapping[str, str]) -> bool:
    """Return whether `cells` has an audio column, and a text column unless that role is disabled."""
    candidates = find_candidate_columns(cells, explicit_columns)
    return bool(candidates["audio"] and (candidates["text"] or explicit_columns.get("text") == ""))


def make_no_header_error(location: str, cells: Sequence[str]) -> NoHeaderError:
    """Return the error for a table at `location` that has no header. `cells` is its first row."""
    column_names = format_truncated_list(cells, 12) or "nothing"
    return NoHeaderError(
        f"{location}: found no columns of audio and text among {column_names}. Name them with "
        "--columns audio=NAME,text=NAME, or without a header row, by number: --columns audio=1,text=2"
    )


def _has_matching_word(column_name: str, pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.fullmatch, split_column_name(column_name)))


@dataclass(frozen=True)
class ColumnLayout:
    """The roles of a table's columns, which determine how its rows are parsed into clips."""

    location: str
    header: Sequence[str]
    index_by_role: dict[str, int]
    custom_field_indices: list[int]
    """The indices of the columns that are copied to a supervision's `custom` field."""
    seconds_per_unit: dict[str, float | None]
    """The unit of each time column, by role. It is None for a column in samples or frames."""
    read_options: ReadOptions

    @classmethod
    def from_header(cls, location: str, header: Sequence[str], read_options: ReadOptions) -> "ColumnLayout":
        """Infer the layout from `header`. Raise UserError if a column is missing or a role is ambiguous."""
        if not is_header(header, read_options.columns):
            raise make_no_header_error(location, header)
        candidates = find_candidate_columns(header, read_options.columns)
        for role, indices in candidates.items():
            if len(indices) > 1:
                names = " or ".join(f'"{header[index]}"' for index in indices)
                raise UserError(f"{location}: the {role} could be {names}. Choose with --columns {role}=NAME.")
            explicit_name = read_options.columns.get(role)
            if explicit_name and not indices:
                suggestion = format_suggestion(explicit_name, header)
                raise UserError(f'{location}: has no column "{explicit_name}". {suggestion}')
        index_by_role = {role: indices[0] for role, indices in candidates.items() if indices}
        consumed_indices = {index for role, index in index_by_role.items() if role != "channel"}
        custom_field_indices = [index for index, name in enumerate(header) if name and index not in consumed_indices]
        time_roles = [role for role in _TIME_ROLES if role in index_by_role]
        seconds_per_unit = {role: get_seconds_per_unit(header[index_by_role[role]]) for role in time_roles}
        layout = cls(location, header, index_by_role, custom_field_indices, seconds_per_unit, read_options)
        layout._check_time_columns()
        return layout

    def _report_unused_column(self, name: str) -> None:
        reason = (
            f'the column "{name}" is not used as a time or a channel. If it is one, add --columns ROLE=NAME, '
            "where ROLE is start, end, duration or channel."
        )
        self.read_options.report_notice(self.location, "unused column", reason)

    def _check_time_columns(self) -> None:
        """Reject or report unassigned time and channel columns, unsupported time units and open-ended segments."""
        channel_index = self.index_by_role.get("channel")
        unused_names = [self.header[index] for index in self.custom_field_indices if index != channel_index]
        start_name = next((name for name in unused_names if _has_matching_word(name, _START_WORD)), None)
        end_name = next((name for name in unused_names if _has_matching_word(name, _END_WORD)), None)
        assigned_roles = {*self.index_by_role, *self.read_options.columns}
        if start_name and end_name and assigned_roles.isdisjoint({"start", "end"}):
            raise UserError(
                f'{self.location}: "{start_name}" and "{end_name}" may be the times of segments. If so, add '
                f'--columns "start={start_name},end={end_name}". To use complete recordings, add --columns start=,end='
            )
        for name in unused_names:
            if _has_matching_word(name, _TIME_OR_CHANNEL_WORD):
                self._report_unused_column(name)
        for role, seconds_per_unit in self.seconds_per_unit.items():
            name = self.header[self.index_by_role[role]]
            if seconds_per_unit is None and role == "duration" and "start" not in self.index_by_role:
                self._report_unused_column(name)
            elif seconds_per_unit is None:
                raise UserError(f'{self.location}: "{name}" counts samples or frames. Convert it to seconds.')
        if "start" in self.index_by_role and not {"end", "duration"} & self.index_by_role.keys():
            reason = "has a start but no end or duration, so each segment continues to the end of its recording."
            self.read_options.report_notice(self.location, "open segments", reason)
        if "end" in self.index_by_role and not {"start", "duration"} & self.index_by_role.keys():
            reason = "has an end but no start, so each segment starts at the beginning of its recording."
            self.read_options.report_notice(self.location, "open segments", reason)

    def _parse_time(self, role: str, values: Mapping[str, str]) -> float | None:
        """Return the time for `role` in seconds, or None if it is missing, or is an end or a duration of -1."""
        text = values.get(role)
        seconds_per_unit = self.seconds_per_unit.get(role)
        if not text or not seconds_per_unit:
            return None
        try:
            seconds = parse_time_cell(text, seconds_per_unit)
        except ValueError as error:
            raise ValueError(f"{error} --columns {role}= ignores the column.") from error
        return None if seconds == -1 and role != "start" else seconds

    def _parse_span(self, values: Mapping[str, str]) -> tuple[float, float | None, float | None]:
        """Return (start, end, declared duration) in seconds. Only a row without start and end declares a duration."""
        start = self._parse_time("start", values)
        end = self._parse_time("end", values)
        if start is not None:
            duration = self._parse_time("duration", values) if end is None else None
            if duration is not None:
                end = start + duration
            return start, end, None
        duration = None
        with suppress(ValueError):
            duration = self._parse_time("duration", values)
        if end is None:
            return 0, None, duration
        if duration is None or "start" in self.index_by_role:
            return 0, end, None
        return max(0, end - duration), end, None

    def _parse_channel(self, text: str) -> int | None:
        try:
            return parse_channel(text)
        except ValueError:
            if self.read_options.columns.get("channel"):
                raise
            # A column with this name may also identify a YouTube channel or a radio station.
            column_name = self.header[self.index_by_role["channel"]]
            reason = f'"{column_name}" has values that are not channels. Those rows use the mix of all channels.'
            self.read_options.report_notice(self.location, "unused column", reason)
            return None

    def parse_row(
        self, location: str, cells: Sequence[str], resolve_audio_path: AudioPathResolver, split: str | None
    ) -> Clip | ParseError:
        """Return the clip that `cells` describes, or a `ParseError`. `split` applies if the row has no split."""
        values = {role: cells[index] for role, index in self.index_by_role.items()}
        if not values["audio"]:
            return ParseError(location, "has an empty audio cell. Add the audio path, or remove the row.")
        if values.get("split"):
            split = parse_split_name(values["split"])
            if not split:
                reason = f'the split "{values["split"]}" is not train, dev or test. --columns split= ignores it.'
                return ParseError(location, reason)
        try:
            start, end, declared_duration = self._parse_span(values) if self.seconds_per_unit else (0, None, None)
            channel = self._parse_channel(values["channel"]) if "channel" in values else None
            audio = resolve_audio_path(values["audio"])
        except ValueError as error:
            return ParseError(location, str(error))
        lacks_start = values.get("start") == "" and end is not None
        lacks_end = values.get("end") == "" and end is None and start > 0
        if lacks_start or lacks_end:
            reason = "has only one of its two times. The segment extends to that end of the recording."
            self.read_options.report_notice(location, "open segments", reason)
        custom_fields = {self.header[index]: cells[index] for index in self.custom_field_indices if cells[index]}
        if end is None:
            for name, value in custom_fields.items():
                if ":" in value and _CLOCK_TIME.fullmatch(value):
                    self._report_unused_column(name)
        return Clip(
            location,
            audio,
            values.get("text"),
            id=values.get("id") or None,
            speaker=values.get("speaker") or None,
            split=split,
            start=start,
            end=end,
            channel=channel,
            custom_fields=custom_fields,
            declared_duration=declared_duration,
        )

    def is_untranscribed_row(self, cells: Sequence[str]) -> bool:
        """Return whether a row is one of the untranscribed clips that Common Voice Spontaneous Speech lists."""
        return "text" in self.index_by_role and not cells[self.index_by_role["text"]] and "prompt_id" in self.header
