"""The types that all corpus readers share: `Clip`, `ParseError` and `ReadOptions`, and the parsing of split names."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

MAX_RECORDING_SECONDS = 10**7
"""Upper bound on start times and durations. Larger values are rejected as invalid."""
_SPLIT_PATTERNS = {
    "train": "train(ing)?",
    "dev": "dev(el|elopment)?|val(id|idation)?",
    "test": "test(ing)?|eval(uation)?",
}


class AudioCommand(NamedTuple):
    """A shell command that writes audio to standard output, and its working directory."""

    command_line: str
    working_directory: str


class Clip(NamedTuple):
    """An utterance as its source declares it, before its audio is opened. All times are in seconds."""

    location: str
    """The file and line that declare the utterance, such as `clips.csv:12`."""
    audio: str | AudioCommand
    text: str | None
    id: str | None = None
    """If None, the id is derived from the audio file name."""
    speaker: str | None = None
    split: str | None = None
    start: float = 0
    end: float | None = None
    """If None, the clip extends to the end of the recording."""
    channel: int | None = None
    """The zero-based channel index. If None, all channels are mixed."""
    custom_fields: Mapping[str, str] = {}
    cut: dict[str, Any] | None = None
    """A serialized Lhotse cut that is written to the manifest unchanged."""
    declared_duration: float | None = None
    """The duration that the source declares for the complete recording. It is checked against the audio."""

    @property
    def is_segment(self) -> bool:
        return self.start > 0 or self.end is not None


class ParseError(NamedTuple):
    """A malformed or ambiguous row. Readers yield it instead of raising, so that all errors are reported together."""

    location: str
    reason: str


SourceRows = Iterator[Clip | ParseError]
NoticeCallback = Callable[[str, str, str], None]
"""Receives the location, kind and description of a notice: source content that was not used, or was inferred."""


def ignore_notice(_location: str, _kind: str, _reason: str) -> None:
    """Discard a notice. This is the default `NoticeCallback`."""


@dataclass(frozen=True)
class ReadOptions:
    """The user's options for reading a source, and the callbacks that readers report to."""

    columns: Mapping[str, str] = field(default_factory=dict)
    """The column name for each role. If the name for `text` is empty, transcripts are optional."""
    allow_commands: bool = False
    keep_empty: bool = False
    lhotse_recipe: str | None = None
    lhotse_options: Mapping[str, Any] = field(default_factory=dict)
    record_dependency: Callable[[str | Path], None] = lambda _: None
    """Called with each file and directory whose content the result depends on."""
    record_target: Callable[[str | Path], None] = lambda _: None
    """Called with each directory whose existence and resolved path, but not content, the result depends on."""
    report_notice: NoticeCallback = ignore_notice


def parse_split_name(name: str) -> str | None:
    """Return the canonical split name, such as `dev-clean` for `Validation-clean`, or None if `name` is not a split.

    The result is `train`, `dev` or `test`, followed by any digits or any suffix that starts with `-`, `_` or `.`.
    """
    for role, pattern in _SPLIT_PATTERNS.items():
        if match := re.fullmatch(f"(?:{pattern})(?P<suffix>[-_.][a-z0-9._-]+|[0-9]+)?", name.strip().lower()):
            return role + (match["suffix"] or "")
    return None


def get_split_role(split: str | None) -> str:
    """Return `train`, `dev` or `test`, whichever `split` starts with. The default is `train`."""
    return next((role for role in _SPLIT_PATTERNS if split and split.startswith(role)), "train")
