"""Text formatting of result tables and confidence intervals."""

from collections.abc import Mapping, Sequence
from typing import Any

_MIN_COLUMN_WIDTH = 3


def _escape_cell(cell: str) -> str:
    """Collapse the whitespace in `cell`, and escape the Markdown column delimiter."""
    return " ".join(cell.split()).replace("|", "\\|")


def format_markdown_table(rows: Sequence[Sequence[str]], left_aligned_count: int) -> str:
    """Return a Markdown table whose cells are padded, so that it is also aligned in a terminal.

    The first row is the header. The first `left_aligned_count` columns are left-aligned, and the rest right-aligned.
    """
    escaped_rows = [[_escape_cell(cell) for cell in row] for row in rows]
    padded_columns = []
    for column_index, column in enumerate(zip(*escaped_rows, strict=True)):
        width = max(_MIN_COLUMN_WIDTH, *map(len, column))
        if column_index < left_aligned_count:
            padded_cells = [cell.ljust(width) for cell in column]
            delimiter = "-" * width
        else:
            padded_cells = [cell.rjust(width) for cell in column]
            delimiter = "-" * (width - 1) + ":"
        padded_cells.insert(1, delimiter)
        padded_columns.append(padded_cells)
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*padded_columns, strict=True))


def format_confidence_interval(row: Mapping[str, Any]) -> str:
    """Return `LOW to HIGH` from `wer_low` and `wer_high` of a result row, or an empty string if it has no interval."""
    if row.get("wer_low") is None:
        return ""
    return f"{row['wer_low']:.2f} to {row['wer_high']:.2f}"
