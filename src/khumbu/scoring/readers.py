"""Readers for references and hypotheses in the Kaldi `text`, sclite `trn` and icefall `recogs` formats."""

import ast
import re
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from khumbu.base.errors import UserError
from khumbu.base.files import read_numbered_lines
from khumbu.text.transcripts import index_transcripts_by_id, read_transcripts

TRANSCRIPT_FORMATS = ("kaldi", "trn", "recogs")

_RECOGS_LINE_PATTERN = re.compile(r"(?P<id>\S+):\s+(?P<timestamp>timestamp_)?(?P<side>ref|hyp)=(?P<text>.*)")


def detect_transcript_format(path: Path) -> str:
    """Return the format that the file name implies: `trn` for `*.trn`, `recogs` for `recogs-*`, otherwise `kaldi`."""
    file_name = path.name.lower().removesuffix(".gz")
    if file_name.endswith(".trn"):
        return "trn"
    if file_name.startswith("recogs-"):
        return "recogs"
    return "kaldi"


def _parse_trn(path: Path) -> Iterator[tuple[int, str, str]]:
    """Yield `(line_number, utterance_id, text)` for each utterance in an sclite `trn` file."""
    for line_number, raw_line in read_numbered_lines(path, strip=False):
        if raw_line.startswith(";;"):
            continue
        line = raw_line.strip()
        # An id may contain parentheses, as in `take_(1)`, so a last field that starts with "(" takes precedence.
        last_field = line.rsplit(maxsplit=1)[-1]
        id_start = len(line) - len(last_field) if last_field.startswith("(") else line.rfind("(")
        text = line[:id_start]
        utterance_id = line[id_start + 1 : -1]
        if id_start < 0 or not line.endswith(")") or len(utterance_id.split()) != 1:
            raise UserError(f"{path}:{line_number}: expected `word word ... (ID)`. For another format, pass --format.")
        if {"{", "/", "}"} <= set(text.split()):
            raise UserError(
                f"{path}:{line_number}: has alternatives in braces, which only sclite scores. Keep one of them."
            )
        yield line_number, utterance_id.strip(), text.strip()


def _parse_recogs(path: Path, side: str) -> Iterator[tuple[int, str, str]]:
    """Yield `(line_number, utterance_id, text)` for each line of `side` (`ref` or `hyp`) in a `recogs` file."""

    def make_format_error(line_number: int) -> UserError:
        expected_format = f"`ID:\t{side}=['word', ...]`"
        return UserError(f"{path}:{line_number}: expected {expected_format}. For another format, pass --format.")

    for line_number, line in read_numbered_lines(path):
        match = _RECOGS_LINE_PATTERN.fullmatch(line)
        if not match:
            raise make_format_error(line_number)
        if match["timestamp"] or match["side"] != side:
            continue
        text = match["text"]
        if text.startswith("["):
            try:
                text = " ".join(ast.literal_eval(text))
            except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError) as error:
                raise make_format_error(line_number) from error
        yield line_number, match["id"], text


def read_scoring_transcripts(path: Path, side: str, file_format: str | None = None) -> dict[str, str]:
    """Return the transcripts in `path` by utterance id.

    `side` is `ref` or `hyp`, and selects the lines of a `recogs` file, which contains both. `file_format` is one of
    `TRANSCRIPT_FORMATS`. By default it is detected from the file name.
    """
    file_format = file_format or detect_transcript_format(path)
    if file_format == "kaldi":
        return read_transcripts(path)
    entries = _parse_trn(path) if file_format == "trn" else _parse_recogs(path, side)
    return index_transcripts_by_id(path, entries)


def _load_transcripts(source: Any, side: str) -> dict[str, str]:
    if isinstance(source, str | PathLike):
        return read_scoring_transcripts(Path(source), side)
    entries = source.items() if isinstance(source, Mapping) else enumerate(source)
    return {
        str(utterance_id): transcript if isinstance(transcript, str) else transcript.text
        for utterance_id, transcript in entries
    }


def load_references_and_hypotheses(
    reference_source: Any, hypothesis_source: Any
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the references and the hypotheses by utterance id.

    Each source is a file path, a mapping by utterance id, or a list whose indices become the ids. The elements of a
    mapping or list are strings, or objects with a `text` attribute.
    """
    references = _load_transcripts(reference_source, "ref")
    hypotheses = _load_transcripts(hypothesis_source, "hyp")
    has_hypothesis_ids = isinstance(hypothesis_source, str | PathLike | Mapping)
    if not has_hypothesis_ids and list(references) != list(hypotheses):
        raise UserError(
            f"A list of {len(hypotheses)} hypotheses needs a list of as many references. "
            "Alternatively, pass both as mappings by utterance id."
        )
    return references, hypotheses
