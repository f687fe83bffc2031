"""Readers for tables of utterances: delimited text, spreadsheets and JSON lines."""

import datetime
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from khumbu.base.errors import UserError, format_truncated_list
from khumbu.base.files import read_numbered_lines
from khumbu.corpus.clips import ParseError, ReadOptions, SourceRows, parse_split_name
from khumbu.corpus.readers.audio_paths import AudioPathResolver
from khumbu.corpus.readers.columns import ColumnLayout, NoHeaderError, is_header, make_no_header_error
from khumbu.corpus.readers.delimited import AUDIO_SUFFIX_PATTERN, NumberedRow, parse_records, split_line, trim_cells

_SEPARATORS = "\t;|,"
_PREVIEW_ROW_COUNT = 20
"""The number of leading rows that are inspected to find the header and to count trailing separators."""


def _parse_rows(
    table_location: str,
    layout: ColumnLayout,
    rows: Iterable[NumberedRow],
    resolve_audio_path: AudioPathResolver,
    split: str | None,
) -> SourceRows:
    """Yield a clip or a parse error for each of the `rows` below the header. Empty and header rows are skipped."""
    column_count = len(layout.header)
    remaining_rows = iter(rows)
    preview_rows = list(islice(remaining_rows, _PREVIEW_ROW_COUNT))
    # All rows may have trailing separators. In a longer row, an unquoted separator may have split the transcript.
    min_cell_count = min((len(row) for _, row in preview_rows if any(row)), default=0)
    expected_cell_count = max(column_count, min_cell_count)
    for row_number, row in chain(preview_rows, remaining_rows):
        location = f"{table_location}:{row_number}"
        cells = trim_cells(row)
        excess_cell_count = len(row) - expected_cell_count
        if len(cells) > column_count or (excess_cell_count > 0 and len(cells) > layout.index_by_role["text"] + 1):
            cell_count = max(len(cells), column_count + excess_cell_count)
            reason = (
                f"has {cell_count} cells, but there are {column_count} columns. "
                "Put quotes around a cell that contains the separator."
            )
            yield ParseError(location, reason)
        elif cells and cells != layout.header:
            cells += [""] * (column_count - len(cells))
            if layout.is_untranscribed_row(cells):
                layout.read_options.report_notice(location, "unused row", "has not been transcribed.")
            else:
                yield layout.parse_row(location, cells, resolve_audio_path, split)


def _report_rows_above_header(
    table_location: str, rows: Iterable[NumberedRow], header_row_number: int, read_options: ReadOptions
) -> None:
    for row_number, cells in rows:
        if row_number < header_row_number and any(map(AUDIO_SUFFIX_PATTERN.search, cells)):
            reason = "refers to an audio file, but precedes the header."
            read_options.report_notice(f"{table_location}:{row_number}", "unused row", reason)


def _find_header(rows: Iterable[NumberedRow], explicit_columns: Mapping[str, str]) -> NumberedRow | None:
    """Return the first of `rows` that is a header, or None.

    Columns that are specified by number require no header. If there is none, the result is a row of empty names that
    is numbered to precede the first data row.
    """
    has_column_numbers = explicit_columns.get("audio", "").isdecimal()
    for row_number, cells in rows:
        if not is_header(cells, explicit_columns):
            continue
        if has_column_numbers and not is_header(cells, {}):
            return row_number - 1, [""] * len(cells)
        return row_number, cells
    return None


def _find_headers(
    tables: Mapping[str, list[NumberedRow]], explicit_columns: Mapping[str, str]
) -> dict[str, NumberedRow]:
    """Return the header of each of `tables` that has one within its first _PREVIEW_ROW_COUNT rows."""
    headers = {}
    for key, rows in tables.items():
        if header_row := _find_header(rows[:_PREVIEW_ROW_COUNT], explicit_columns):
            headers[key] = header_row
    return headers


def read_delimited_table(path: Path, read_options: ReadOptions, split: str | None = None) -> SourceRows:
    """Return the rows of a delimited text file. The separator is the one of _SEPARATORS with the earliest header."""
    lines = read_numbered_lines(path, strip=False)
    preview_lines = list(islice(lines, _PREVIEW_ROW_COUNT))
    rows_by_separator = {
        separator: [(line_number, split_line(line, separator)) for line_number, line in preview_lines]
        for separator in _SEPARATORS
    }
    headers = _find_headers(rows_by_separator, read_options.columns)
    if not headers:
        first_rows = (cells for rows in rows_by_separator.values() for _, cells in rows[:1])
        raise make_no_header_error(str(path), max(first_rows, key=len, default=[]))
    separator = min(headers, key=lambda separator: headers[separator][0])
    header_line_number, header = headers[separator]
    _report_rows_above_header(str(path), rows_by_separator[separator], header_line_number, read_options)
    layout = ColumnLayout.from_header(f"{path}:{max(1, header_line_number)}", header, read_options)
    data_lines = (line for line in chain(preview_lines, lines) if line[0] > header_line_number)
    data_rows = parse_records(data_lines, separator, len(header))
    return _parse_rows(str(path), layout, data_rows, AudioPathResolver(path.parent, read_options), split)


def _format_cell(value: Any) -> str:
    """Return a spreadsheet or JSON value as the text that the equivalent CSV cell would contain."""
    if isinstance(value, datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, dict):  # The audio column of a Hugging Face dataset.
        value = value.get("path")
    return "" if value is None else str(value).strip()


def _load_sheets(path: Path) -> dict[str, list[NumberedRow]]:
    """Return the non-empty rows of each sheet of the workbook at `path`, by sheet name."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        workbook = CalamineWorkbook.from_path(path)
        sheets = (workbook.get_sheet_by_name(name, load_merged_cells=False) for name in workbook.sheet_names)
        values_by_sheet = {sheet.name: sheet.to_python(skip_empty_area=False) for sheet in sheets}
    except (CalamineError, OSError) as error:
        raise UserError(f"{path}: cannot be read as a spreadsheet ({error}). Save it again, or as CSV.") from error
    rows_by_sheet: dict[str, list[NumberedRow]] = {}
    for sheet_name, sheet_values in values_by_sheet.items():
        rows_by_sheet[sheet_name] = []
        for row_number, row_values in enumerate(sheet_values, 1):
            if cells := trim_cells(map(_format_cell, row_values)):
                rows_by_sheet[sheet_name].append((row_number, cells))
    return rows_by_sheet


def read_spreadsheet(path: Path, read_options: ReadOptions, split: str | None = None) -> SourceRows:
    """Yield the rows of each sheet with audio and text columns. Several such sheets must be named after splits."""
    rows_by_sheet = _load_sheets(path)
    headers = _find_headers(rows_by_sheet, read_options.columns)
    if not headers:
        first_rows = (cells for rows in rows_by_sheet.values() for _, cells in rows[:1])
        raise make_no_header_error(str(path), next(first_rows, []))
    if len(headers) > 1 and not all(map(parse_split_name, headers)):
        raise UserError(
            f"{path}: the sheets {format_truncated_list(headers)} all list audio. "
            "Keep one, or name them train, dev and test."
        )
    for sheet_name, rows in rows_by_sheet.items():
        if rows and sheet_name not in headers:
            reason = "this sheet has no columns of audio and text."
            read_options.report_notice(f"{path}:{sheet_name}", "unused table", reason)
    for sheet_name, (header_row_number, header) in headers.items():
        location = f"{path}:{sheet_name}" if len(rows_by_sheet) > 1 else str(path)
        _report_rows_above_header(location, rows_by_sheet[sheet_name], header_row_number, read_options)
        layout = ColumnLayout.from_header(location, header, read_options)
        data_rows = (row for row in rows_by_sheet[sheet_name] if row[0] > header_row_number)
        sheet_split = parse_split_name(sheet_name) if len(headers) > 1 else split
        yield from _parse_rows(location, layout, data_rows, AudioPathResolver(path.parent, read_options), sheet_split)


def _iterate_json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the location and the unparsed text of each line, or each parsed element of a file that is one array."""
    _, first_line = next(read_numbered_lines(path), (0, ""))
    if first_line.startswith("["):
        with suppress(ValueError, RecursionError):
            elements = json.loads("\n".join(line for _, line in read_numbered_lines(path)), parse_float=str)
            yield from ((f"{path}:[{index}]", element) for index, element in enumerate(elements))
            return
    yield from ((f"{path}:{line_number}", line) for line_number, line in read_numbered_lines(path))


def read_json_lines(path: Path, read_options: ReadOptions, split: str | None = None) -> SourceRows:
    """Yield a row for each JSON object in a JSON lines file or a JSON array. The object's keys are its column names.

    An invalid first object raises UserError, and any later one yields a `ParseError`.
    """
    get_layout = lru_cache(maxsize=64)(partial(ColumnLayout.from_header, read_options=read_options))
    resolve_audio_path = AudioPathResolver(path.parent, read_options)
    for row_index, (location, element) in enumerate(_iterate_json_rows(path)):
        try:
            row = json.loads(element, parse_float=str) if isinstance(element, str) else element
            cells = [_format_cell(value) for value in row.values()]
            layout = get_layout(str(path), tuple(row))
            yield layout.parse_row(location, cells, resolve_audio_path, split)
        except (ValueError, AttributeError, RecursionError):
            reason = "is not a JSON object. Write one on each line."
            if row_index == 0:
                raise NoHeaderError(f"{location}: {reason}") from None
            yield ParseError(location, reason)
        except UserError as error:
            if row_index == 0:
                raise
            yield ParseError(location, str(error).removeprefix(f"{path}: "))
