"""Splitting of delimited text (CSV, TSV) into cells, with recovery from malformed quoting."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from khumbu.audio.io import AUDIO_SUFFIXES

NumberedRow = tuple[int, list[str]]
"""A one-based line or row number, and the cells of that row."""

AUDIO_SUFFIX_PATTERN = re.compile(f"({'|'.join(map(re.escape, AUDIO_SUFFIXES))})\\b", re.IGNORECASE)
"""Matches within a cell that contains the name of an audio file."""
_MAX_CONTINUATION_LINES = 20
"""The maximum number of additional lines that a row with a multiline cell may span."""
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')


def trim_cells(cells: Iterable[str]) -> list[str]:
    """Return `cells` without surrounding whitespace and without trailing empty cells."""
    stripped_cells = [cell.strip() for cell in cells]
    while stripped_cells and not stripped_cells[-1]:
        stripped_cells.pop()
    return stripped_cells


def _parse_csv_record(text: str, separator: str) -> list[str] | None:
    """Return the cells of `text` under strict CSV quoting rules, or None if its quoting is malformed."""
    try:
        return next(csv.reader([text], delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return None


def _split_at_separators(line: str, separator: str) -> list[str]:
    """Split `line` at every `separator`, even within quotes. Only a completely quoted cell is unquoted."""
    cells = []
    for cell in line.split(separator):
        match = _QUOTED_CELL.fullmatch(cell.strip())
        cells.append(match[1].replace('""', '"') if match else cell)
    return cells


def split_line(line: str, separator: str) -> list[str]:
    """Return the trimmed cells of one line, using CSV quoting rules if the line satisfies them."""
    return trim_cells(_parse_csv_record(line, separator) or _split_at_separators(line, separator))


def _parse_multiline_record(
    first_line: str, lookahead: deque[tuple[int, str]], separator: str, column_count: int
) -> list[str] | None:
    """Return the cells of a record that continues in `lookahead`, and remove its lines from `lookahead`.

    Return None if the open quote is not closed there, or if the multiline cell appears to contain other rows.
    """
    record_text = first_line
    for line_count, (_, line) in enumerate(lookahead, 1):
        record_text += "\n" + line
        cells = _parse_csv_record(record_text, separator)
        if not cells:
            continue
        contains_other_rows = any(AUDIO_SUFFIX_PATTERN.search(cell) or "\t" in cell for cell in cells if "\n" in cell)
        if contains_other_rows or not len(trim_cells(cells)) <= column_count <= len(cells):
            return None
        for _ in range(line_count):
            lookahead.popleft()
        return cells
    return None


def parse_records(lines: Iterator[tuple[int, str]], separator: str, column_count: int) -> Iterator[NumberedRow]:
    """Yield the line number and the untrimmed cells of each record in `lines`, which are (line number, text) pairs.

    An unclosed quote is a literal character of its cell, whereas `csv.reader` would merge later rows into that cell.
    """
    lookahead: deque[tuple[int, str]] = deque()
    while True:
        numbered_line = lookahead.popleft() if lookahead else next(lines, None)
        if numbered_line is None:
            return
        line_number, line = numbered_line
        if '"' not in line:
            yield line_number, line.split(separator)
            continue
        cells = _parse_csv_record(line, separator)
        if cells is None:
            lookahead.extend(islice(lines, _MAX_CONTINUATION_LINES - len(lookahead)))
            cells = _parse_multiline_record(line, lookahead, separator, column_count)
        # TSV is often written without quoting, so quotes are literal if that yields the expected number of cells.
        if cells is None or (separator == "\t" and len(cells) < column_count == line.count(separator) + 1):
            cells = _split_at_separators(line, separator)
        yield line_number, cells
