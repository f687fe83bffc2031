"""ARPA file parser. It accepts the format variants of common LM tools, and reports errors with their line number."""

import math
import re
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from khumbu.base.arrays import Array
from khumbu.base.errors import UserError
from khumbu.base.files import open_input
from khumbu.base.jit import compile_kernel, pack_strings
from khumbu.lm.ngram import (
    ARPA_LOG_ZERO,
    EOS_ID,
    SPECIAL_WORDS,
    DuplicateNgramError,
    NgramModel,
    NgramTable,
    build_ngram,
)
from khumbu.lm.storage import ArrayAllocator

MAX_ORDER = 32
MAX_NGRAMS = 2**31 - 16
MAX_LINE_BYTES = 1 << 20

_BLOCK_BYTES = 1 << 23
_MAX_LOG_VALUE = 1e30
_MAX_EXPONENT = 308
_POWERS_OF_TEN = 10.0 ** np.arange(_MAX_EXPONENT + 1)
_FNV_PRIME = 0x100000001B3
_UTF8_BOM = b"\xef\xbb\xbf"
_NGRAM_COUNT_PATTERN = re.compile(rb"(?i)ngram\s+(\d{1,9})\s*=\s*(\d{1,18})")

_NEWLINE = ord("\n")
_SPACE = ord(" ")
_BACKSLASH = ord("\\")
_PLUS = ord("+")
_MINUS = ord("-")
_DECIMAL_POINT = ord(".")
_DIGIT_ZERO = ord("0")
_LOWERCASE_E = ord("e")
_LOWERCASE_I = ord("i")
_LOWERCASE_BIT = 32

# Status codes of `_parse_ngram_lines`.
_END_OF_BLOCK = 0
_SECTION_HEADER = 1
_MALFORMED_LINE = 2
_UNDECLARED_WORD = 3
_TOO_MANY_NGRAMS = 4


class _WordTable(NamedTuple):
    """An open-addressing hash table from the UTF-8 bytes of a word to its id."""

    slots: Array
    """The entry index in each slot, or -1 if the slot is empty. The length is a power of two."""
    word_bytes: Array
    word_offsets: Array
    """Entry `i` is the word `word_bytes[word_offsets[i] : word_offsets[i + 1]]`."""
    word_ids: Array
    """The word id of each entry."""


class _UnigramSection(NamedTuple):
    words: list[str]
    """The vocabulary in id order, starting with `SPECIAL_WORDS`."""
    word_to_id: dict[bytes, int]
    """The id of each word, as it is written in the file."""
    table: NgramTable


@compile_kernel
def _find_slot(word_table: _WordTable, data: Array, start: int, end: int) -> int:
    """Return the slot of the word `data[start:end]`, or an empty slot if it is absent (FNV hash, linear probing)."""
    word_hash = 0
    for position in range(start, end):
        word_hash = (word_hash ^ data[position]) * _FNV_PRIME
    word_length = end - start
    slot_mask = len(word_table.slots) - 1
    slot = (word_hash ^ (word_hash >> 29)) & slot_mask
    while word_table.slots[slot] >= 0:
        entry_index = word_table.slots[slot]
        entry_start = word_table.word_offsets[entry_index]
        if word_table.word_offsets[entry_index + 1] - entry_start == word_length:
            offset = 0
            while offset < word_length and word_table.word_bytes[entry_start + offset] == data[start + offset]:
                offset += 1
            if offset == word_length:
                break
        slot = (slot + 1) & slot_mask
    return slot


@compile_kernel
def _fill_slots(word_table: _WordTable) -> None:
    """Insert every entry of `word_table` into its `slots`."""
    for entry_index in range(len(word_table.word_ids)):
        start = word_table.word_offsets[entry_index]
        end = word_table.word_offsets[entry_index + 1]
        slot = _find_slot(word_table, word_table.word_bytes, start, end)
        word_table.slots[slot] = entry_index


def _build_word_table(word_to_id: dict[bytes, int]) -> _WordTable:
    slot_count = 1 << (2 * len(word_to_id)).bit_length()
    slots = np.full(slot_count, -1, np.int32)
    word_bytes, word_offsets = pack_strings(word_to_id)
    word_ids = np.array(list(word_to_id.values()), np.int32)
    word_table = _WordTable(slots, word_bytes, word_offsets, word_ids)
    _fill_slots(word_table)
    return word_table


@compile_kernel
def _find_next_field(data: Array, position: int) -> tuple[int, int]:
    """Return the start and end of the next whitespace-delimited field. They are equal at the end of the line."""
    while data[position] <= _SPACE and data[position] != _NEWLINE:
        position += 1
    end = position
    while data[end] > _SPACE:
        end += 1
    return position, end


@compile_kernel
def _parse_digits(data: Array, position: int, value: float) -> tuple[int, float]:
    """Append the decimal digits at `position` to `value`. Return the position after them and the new value."""
    while _DIGIT_ZERO <= data[position] <= _DIGIT_ZERO + 9:
        value = value * 10 + (data[position] - _DIGIT_ZERO)
        position += 1
    return position, value


@compile_kernel
def _parse_log_value(data: Array, start: int, end: int) -> float:
    """Parse `data[start:end]` as a decimal number, clamped to at least `ARPA_LOG_ZERO`. Return NaN if it is invalid."""
    sign = -1.0 if data[start] == _MINUS else 1.0
    has_sign = data[start] == _MINUS or data[start] == _PLUS
    digits_start = start + has_sign
    if sign < 0 and data[digits_start] | _LOWERCASE_BIT == _LOWERCASE_I:  # -inf
        return ARPA_LOG_ZERO
    position, mantissa = _parse_digits(data, digits_start, 0.0)
    digit_count = position - digits_start
    exponent = 0.0
    if data[position] == _DECIMAL_POINT:
        fraction_start = position + 1
        position, mantissa = _parse_digits(data, fraction_start, mantissa)
        digit_count += position - fraction_start
        exponent = float(fraction_start - position)
    if data[position] | _LOWERCASE_BIT == _LOWERCASE_E:
        sign_byte = data[position + 1]
        has_exponent_sign = (sign_byte == _MINUS) | (sign_byte == _PLUS)
        position, exponent_magnitude = _parse_digits(data, position + 1 + has_exponent_sign, 0.0)
        exponent += -exponent_magnitude if sign_byte == _MINUS else exponent_magnitude
    scale = _POWERS_OF_TEN[int(min(abs(exponent), _MAX_EXPONENT))]
    magnitude = mantissa / scale if exponent < 0 else mantissa * scale
    value = sign * magnitude
    if position == end and digit_count > 0 and value < _MAX_LOG_VALUE:
        return max(value, ARPA_LOG_ZERO)
    return np.nan


@compile_kernel
def _parse_ngram_lines(
    data: Array, position: int, word_table: _WordTable, table: NgramTable, row: int
) -> tuple[int, int, int]:
    """Parse the lines of `data[position:]` into `table`, starting at `row`.

    Return a status code, the start of the line at which parsing stopped, and the index of the next unfilled row.
    """
    while position < len(data):
        line_start = position
        field_start, position = _find_next_field(data, position)
        if field_start < position:
            if data[field_start] == _BACKSLASH:
                return _SECTION_HEADER, line_start, row
            if row == len(table.word_ids):
                return _TOO_MANY_NGRAMS, line_start, row
            table.log_probs[row] = _parse_log_value(data, field_start, position)
            for column in range(table.word_ids.shape[1]):
                field_start, position = _find_next_field(data, position)
                entry_index = word_table.slots[_find_slot(word_table, data, field_start, position)]
                if entry_index < 0:
                    status = _UNDECLARED_WORD if field_start < position else _MALFORMED_LINE
                    return status, line_start, row
                table.word_ids[row, column] = word_table.word_ids[entry_index]
            field_start, position = _find_next_field(data, position)
            table.backoff_weights[row] = _parse_log_value(data, field_start, position) if field_start < position else 0
            field_start, position = _find_next_field(data, position)
            if field_start < position or np.isnan(table.log_probs[row] + table.backoff_weights[row]):
                return _MALFORMED_LINE, line_start, row
            row += 1
        position += 1
    return _END_OF_BLOCK, position, row


class _ArpaReader:
    """Parses the sections of an ARPA file in order. The file is buffered in blocks that end with a newline."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._path = path
        self._file = file
        self._block = b""
        self._position = 0
        """The offset in `_block` of the next unread line."""
        self._line_start = 0
        """The offset in `_block` of the line that an error message refers to."""
        self._previous_line_count = 0
        """The number of lines before `_block`."""

    def _make_error(self, message: str) -> UserError:
        line_number = self._previous_line_count + self._block.count(b"\n", 0, self._line_start) + 1
        return UserError(f"{self._path}:{line_number}: {message}")

    def _make_count_mismatch_error(self, order: int, declared_count: int, actual_count: int | str) -> UserError:
        return self._make_error(
            f"the header declares {declared_count} {order}-grams, but there are {actual_count}. Fix the count."
        )

    def _make_malformed_line_error(self, order: int) -> UserError:
        noun = "words" if order > 1 else "word"
        return self._make_error(f"expected a log-probability, {order} {noun} and an optional back-off weight.")

    def _refill_block(self, expected_header: str) -> None:
        """Read the next block if the current one is exhausted. `expected_header` is named in an end-of-file error."""
        if self._position < len(self._block):
            return
        block = self._file.read(_BLOCK_BYTES)
        line_remainder = self._file.readline(MAX_LINE_BYTES)
        if not block:
            self._line_start = self._block.rfind(b"\n", 0, -1) + 1
            raise self._make_error(f"the file ends before {expected_header}. It is truncated, or is not an ARPA file.")
        self._previous_line_count += self._block.count(b"\n")
        self._block = (block + line_remainder).removesuffix(b"\n") + b"\n"
        self._position = 0
        if len(line_remainder) == MAX_LINE_BYTES:
            self._line_start = len(block)
            raise self._make_error(f"the line is longer than {MAX_LINE_BYTES} bytes. This is not an ARPA file.")

    def _read_line(self, expected_header: str) -> bytes:
        """Return the next non-blank line, stripped. `expected_header` is named in an end-of-file error."""
        while True:
            self._refill_block(expected_header)
            self._line_start = self._position
            self._position = self._block.index(b"\n", self._line_start) + 1
            line = self._block[self._line_start : self._position].removeprefix(_UTF8_BOM).strip()
            if line:
                return line

    def _check_header(self, line: bytes, header: str) -> None:
        if line.lower() != header.encode():
            raise self._make_error(f"expected {header}. The counts after \\data\\ must match the sections.")

    def expect_header(self, header: str) -> None:
        """Read the next line, and raise `UserError` unless it equals `header`, ignoring case."""
        self._check_header(self._read_line(header), header)

    def read_ngram_counts(self) -> list[int]:
        """Read up to and including the 1-gram header, and return the declared n-gram count of each order."""
        while self._read_line("\\data\\").lower() != b"\\data\\":
            pass
        ngram_counts: list[int] = []
        while True:
            line = self._read_line("\\1-grams:")
            match = _NGRAM_COUNT_PATTERN.fullmatch(line)
            if not match:
                break
            ngram_counts.append(int(match[2]))
            order = len(ngram_counts)
            if int(match[1]) != order:
                raise self._make_error(f"expected `ngram {order}=COUNT`.")
            if order > MAX_ORDER or sum(ngram_counts) > MAX_NGRAMS:
                raise self._make_error(f"an LM may have order {MAX_ORDER} and {MAX_NGRAMS} n-grams at most. Prune it.")
        if not ngram_counts:
            raise self._make_error("expected `ngram 1=COUNT`.")
        self._check_header(line, "\\1-grams:")
        return ngram_counts

    def _parse_unigram(self, fields: list[bytes]) -> tuple[str, float, float]:
        """Return the word, log10 probability and log10 back-off weight in the `fields` of a 1-gram line."""
        try:
            log_prob = max(float(fields[0]), ARPA_LOG_ZERO)
            backoff_weight = max(float(fields[2]), ARPA_LOG_ZERO) if len(fields) > 2 else 0.0
            word = fields[1].decode()
        except UnicodeDecodeError:
            raise self._make_error("the word is not UTF-8. Save the file as UTF-8.") from None
        except (ValueError, IndexError):
            raise self._make_malformed_line_error(1) from None
        is_finite = math.isfinite(log_prob + backoff_weight)
        if len(fields) > 3 or not is_finite or max(log_prob, backoff_weight) > _MAX_LOG_VALUE:
            raise self._make_malformed_line_error(1)
        return word, log_prob, backoff_weight

    def read_unigrams(self, declared_count: int) -> _UnigramSection:
        """Read the 1-gram section, which defines the vocabulary. Special words are recognized in any case."""
        words = list(SPECIAL_WORDS)
        word_to_id: dict[bytes, int] = {}
        rows = [(ARPA_LOG_ZERO, 0.0)] * len(SPECIAL_WORDS)
        rows[EOS_ID] = (0.0, 0.0)  # If the file does not list </s>, the end of a sentence has probability 1.
        unseen_special_ids = {word: word_id for word_id, word in enumerate(SPECIAL_WORDS)}
        while not (line := self._read_line("\\end\\")).startswith(b"\\"):
            fields = line.split()
            if len(word_to_id) == declared_count:
                raise self._make_count_mismatch_error(1, declared_count, "more")
            word, log_prob, backoff_weight = self._parse_unigram(fields)
            word_bytes = fields[1]
            if word_bytes in word_to_id:
                raise self._make_error(f'"{word}" is listed twice. Remove the duplicate.')
            word_id = unseen_special_ids.pop(word.lower(), len(words))
            word_to_id[word_bytes] = word_id
            if word_id == len(words):
                words.append(word)
                rows.append((log_prob, backoff_weight))
            else:
                rows[word_id] = (log_prob, backoff_weight)
        if len(word_to_id) != declared_count:
            raise self._make_count_mismatch_error(1, declared_count, len(word_to_id))
        self._position = self._line_start  # Leave the next header unread.
        word_ids = np.arange(len(words), dtype=np.int32)[:, None]
        values = np.array(rows, np.float32)
        return _UnigramSection(words, word_to_id, NgramTable(word_ids, values[:, 0], values[:, 1]))

    def read_section(
        self, order: int, declared_count: int, word_table: _WordTable, allocator: ArrayAllocator
    ) -> NgramTable:
        """Read the header and the n-grams of the section for `order`, which is at least 2."""
        self.expect_header(f"\\{order}-grams:")
        try:
            table = NgramTable(
                word_ids=allocator.allocate((declared_count, order), np.int32),
                log_probs=allocator.allocate(declared_count, np.float32),
                backoff_weights=allocator.allocate(declared_count, np.float32),
            )
        except MemoryError:
            raise self._make_error(f"{declared_count} {order}-grams do not fit in memory. Prune the LM.") from None
        status = _END_OF_BLOCK
        row_count = 0
        while status == _END_OF_BLOCK:
            self._refill_block("\\end\\")
            status, self._position, row_count = _parse_ngram_lines(
                np.frombuffer(self._block, np.uint8), self._position, word_table, table, row_count
            )
        self._line_start = self._position
        if status == _UNDECLARED_WORD:
            raise self._make_error(
                f"expected {order} words that are among the 1-grams. The file is truncated or corrupt."
            )
        if status == _MALFORMED_LINE:
            raise self._make_malformed_line_error(order)
        if status == _TOO_MANY_NGRAMS:
            raise self._make_count_mismatch_error(order, declared_count, "more")
        if row_count < declared_count:
            raise self._make_count_mismatch_error(order, declared_count, row_count)
        return table


def read_arpa(path: Path, allocator: ArrayAllocator | None = None) -> NgramModel:
    """Parse and compile the ARPA file at `path`, which may be gzipped.

    `allocator` provides the arrays. By default they are allocated in memory.
    """
    allocator = allocator or ArrayAllocator()
    with open_input(path, "rb") as file:
        reader = _ArpaReader(path, file)
        ngram_counts = reader.read_ngram_counts()
        unigrams = reader.read_unigrams(ngram_counts[0])
        word_table = _build_word_table(unigrams.word_to_id)
        tables = [unigrams.table]
        for order, declared_count in enumerate(ngram_counts[1:], 2):
            tables.append(reader.read_section(order, declared_count, word_table, allocator))
        reader.expect_header("\\end\\")
    try:
        return build_ngram(unigrams.words, tables, allocator)
    except DuplicateNgramError as error:
        raise UserError(f'{path}: the n-gram "{error}" is listed twice. Remove the duplicate.') from None
