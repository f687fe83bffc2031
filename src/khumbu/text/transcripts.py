"""Reading and writing Kaldi `text` files, in which each line is an utterance id followed by its transcript."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from khumbu.base.errors import UserError
from khumbu.base.files import read_numbered_lines, write_text


def index_transcripts_by_id(path: Path, rows: Iterable[tuple[int, str, str]]) -> dict[str, str]:
    """Return transcripts by utterance id, from the (line number, id, text) `rows` of `path`. Ids must be unique."""
    transcripts: dict[str, str] = {}
    for line_number, utterance_id, text in rows:
        if utterance_id in transcripts:
            raise UserError(
                f'{path}:{line_number}: utterance "{utterance_id}" appears twice. Keep one line for each id.'
            )
        transcripts[utterance_id] = text
    return transcripts


def _read_rows(path: Path) -> Iterator[tuple[int, str, str]]:
    """Yield the line number, utterance id and text of each line."""
    for line_number, line in read_numbered_lines(path):
        fields = line.split(maxsplit=1)
        text = fields[1] if len(fields) > 1 else ""
        yield line_number, fields[0], text


def read_transcripts(path: Path) -> dict[str, str]:
    """Return the transcripts in the Kaldi `text` file at `path`, by utterance id."""
    return index_transcripts_by_id(path, _read_rows(path))


def write_transcripts(path: Path, transcripts: Mapping[str, str]) -> None:
    """Write `transcripts`, which maps utterance ids to texts, to `path` as a Kaldi `text` file."""
    lines = (f"{utterance_id} {text}".rstrip() + "\n" for utterance_id, text in transcripts.items())
    write_text(path, "".join(lines))
