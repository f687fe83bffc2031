"""Serialization of n-gram LMs to ARPA files."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from khumbu.base.arrays import Array
from khumbu.base.errors import UserError
from khumbu.base.files import open_atomic, open_input
from khumbu.base.jit import compile_kernel, pack_strings
from khumbu.lm.ngram import ARPA_LOG_ZERO, NgramModel, NgramTable

_TAB = ord("\t")
_NEWLINE = ord("\n")
_SPACE = ord(" ")
_MINUS = ord("-")
_DECIMAL_POINT = ord(".")
_DIGIT_ZERO = ord("0")

_CHUNK_ROWS = 1 << 17
_MAX_NUMBER_BYTES = 12
"""An upper bound on the length of a formatted number with its separator."""
_HEADER_SEARCH_BYTES = 1 << 16


@compile_kernel
def _format_number(buffer: Array, position: int, value: float) -> int:
    """Write `value`, clamped to [-99, 99], with six decimals at `buffer[position:]`. Return the end position."""
    millionths = int(min(abs(value), -ARPA_LOG_ZERO) * 1e6 + 0.5)
    is_negative = value < 0 and millionths > 0
    buffer[position] = _MINUS  # The first digit overwrites it unless `is_negative`.
    position += is_negative
    length = 9 if millionths >= 10**7 else 8
    for offset in range(length - 1, -1, -1):
        if offset == length - 7:
            buffer[position + offset] = _DECIMAL_POINT
        else:
            buffer[position + offset] = _DIGIT_ZERO + millionths % 10
            millionths //= 10
    return position + length


@compile_kernel
def _format_ngram_lines(table: NgramTable, word_bytes: Array, word_offsets: Array, buffer: Array) -> int:
    """Write the ARPA line of each row of `table` to `buffer`, and return the number of bytes written."""
    position = 0
    for row in range(len(table.word_ids)):
        position = _format_number(buffer, position, table.log_probs[row])
        for column in range(table.word_ids.shape[1]):
            buffer[position] = _SPACE if column else _TAB
            position += 1
            word_id = table.word_ids[row, column]
            for byte_index in range(word_offsets[word_id], word_offsets[word_id + 1]):
                buffer[position] = word_bytes[byte_index]
                position += 1
        if table.backoff_weights[row] != 0:
            buffer[position] = _TAB
            position = _format_number(buffer, position + 1, table.backoff_weights[row])
        buffer[position] = _NEWLINE
        position += 1
    return position


def _iterate_chunks(tables: Iterable[NgramTable]) -> Iterator[NgramTable]:
    """Yield copies of up to `_CHUNK_ROWS` rows, with fixed dtypes so that `_format_ngram_lines` is compiled once."""
    for table in tables:
        for first_row in range(0, len(table.word_ids), _CHUNK_ROWS):
            rows = slice(first_row, first_row + _CHUNK_ROWS)
            yield NgramTable(
                word_ids=np.array(table.word_ids[rows], np.int32),
                log_probs=np.array(table.log_probs[rows], np.float32),
                backoff_weights=np.array(table.backoff_weights[rows], np.float32),
            )


def check_arpa_output_path(path: Path) -> None:
    """Raise `UserError` if `path` is a directory, or a non-empty file that is not in ARPA format.

    This prevents a command whose arguments are swapped from overwriting its input text.
    """
    if path.is_file() and path.stat().st_size:
        with open_input(path, "rb") as file:
            if b"\\data\\" not in file.read(_HEADER_SEARCH_BYTES).lower():
                raise UserError(
                    f"{path}: exists and is not an ARPA file, so it is not replaced. Specify another output path."
                )
    elif path.is_dir():
        raise UserError(f"{path}: is a directory. Specify the path of the ARPA file to write.")


def write_arpa_tables(
    path: Path, words: Sequence[str], ngram_counts: Sequence[int], tables_by_order: Iterable[Iterable[NgramTable]]
) -> None:
    """Write an ARPA file from a stream of n-gram tables.

    `words` is the vocabulary in id order. For each order from 1, `ngram_counts` has the number of n-grams, and
    `tables_by_order` has any number of tables that together contain them.
    """
    word_bytes, word_offsets = pack_strings([word.encode() for word in words])
    word_lengths = np.diff(word_offsets)
    with open_atomic(path, "wb") as file:
        file.write(b"\\data\\\n")
        for order, ngram_count in enumerate(ngram_counts, 1):
            file.write(b"ngram %d=%d\n" % (order, ngram_count))
        for order, tables in enumerate(tables_by_order, 1):
            file.write(b"\n\\%d-grams:\n" % order)
            max_row_overhead_bytes = order + 2 * _MAX_NUMBER_BYTES
            for chunk in _iterate_chunks(tables):
                max_byte_count = word_lengths[chunk.word_ids].sum() + len(chunk.word_ids) * max_row_overhead_bytes
                buffer = np.empty(max_byte_count, np.uint8)
                byte_count = _format_ngram_lines(chunk, word_bytes, word_offsets, buffer)
                file.write(buffer[:byte_count].data)
        file.write(b"\n\\end\\\n")


def write_arpa(path: Path, model: NgramModel) -> None:
    """Write `model` to the ARPA file `path`. An existing non-empty file is replaced only if it is in ARPA format."""
    check_arpa_output_path(path)
    tables = model.to_tables()
    ngram_counts = [len(table.word_ids) for table in tables]
    write_arpa_tables(path, model.words, ngram_counts, ([table] for table in tables))
