"""Back-off n-gram LMs compiled into flat arrays. Scores are log10 probabilities, as in ARPA files."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np

from khumbu.base.arrays import Array
from khumbu.base.errors import UserError
from khumbu.base.files import check_format_version, read_json, replace_atomically, write_json
from khumbu.base.jit import compile_kernel
from khumbu.lm.automaton import BackoffAutomaton, advance_state, compute_suffix_links, find_child, score_symbols
from khumbu.lm.storage import ArrayAllocator

NGRAM_FORMAT_VERSION = 1

UNKNOWN_WORD = "<unk>"
BOS_WORD = "<s>"
EOS_WORD = "</s>"
SPECIAL_WORDS = (UNKNOWN_WORD, BOS_WORD, EOS_WORD)
"""The words with ids 0, 1 and 2 in every model."""
UNKNOWN_ID = 0
BOS_ID = 1
EOS_ID = 2

ARPA_LOG_ZERO = -99.0
"""The log10 value that represents a probability of zero in ARPA files."""


class NgramTable(NamedTuple):
    """N-grams of one order, with one row per n-gram."""

    word_ids: Array
    """`(ngram_count, order)`: the words of each n-gram."""
    log_probs: Array
    """`(ngram_count,)`: the log10 probability of the last word given the preceding words."""
    backoff_weights: Array
    """`(ngram_count,)`: the log10 back-off weight of each n-gram as a context."""


@dataclass(frozen=True)
class NgramModel:
    """A back-off n-gram LM. Its automaton has a node for each n-gram, and its symbols are word ids."""

    automaton: BackoffAutomaton
    level_offsets: tuple[int, ...]
    """The first node of each order, followed by the number of nodes."""
    vocabulary_bytes: bytes
    """The words in id order, UTF-8 encoded and separated by newlines."""
    source_hash: str = ""
    """The hash of the ARPA file that the model was compiled from, if known."""

    @cached_property
    def words(self) -> list[str]:
        return self.vocabulary_bytes.decode().split("\n")

    @cached_property
    def word_to_id(self) -> dict[str, int]:
        return {word: word_id for word_id, word in enumerate(self.words)}

    @property
    def order(self) -> int:
        return len(self.level_offsets) - 1

    @property
    def ngram_count(self) -> int:
        return self.level_offsets[-1] - 1

    @property
    def unigram_log_probs(self) -> Array:
        """The log10 unigram probability of each word id."""
        return self.automaton.weight[1 : self.level_offsets[1]]

    @property
    def start_state(self) -> int:
        """The automaton state at the start of a sentence."""
        return 1 + BOS_ID if self.order > 1 else 0

    def encode_words(self, words: Iterable[str]) -> list[int]:
        """Return the id of each word, with `UNKNOWN_ID` for out-of-vocabulary words."""
        return list(map(self.word_to_id.get, words, repeat(UNKNOWN_ID)))

    def score_sentences(self, sentences: Sequence[Sequence[int]]) -> tuple[Array, Array, Array]:
        """Score `sentences`, which are sequences of word ids, and return `(word_ids, log_probs, offsets)`.

        `word_ids` is their concatenation, with `EOS_ID` after each sentence, and `log_probs` has the log10 probability
        of each element. Sentence `i` is the slice `offsets[i] : offsets[i + 1]` of both.
        """
        word_ids = np.fromiter(chain.from_iterable((*sentence, EOS_ID) for sentence in sentences), np.int32)
        offsets = np.cumsum([0, *(len(sentence) + 1 for sentence in sentences)])
        log_probs = np.empty(len(word_ids))
        score_symbols(self.automaton, word_ids, offsets, self.start_state, log_probs)
        return word_ids, log_probs, offsets

    def compute_lower_order_scores(self, parents: Array, start_node: int, end_node: int) -> Array:
        """Return the log10 probability of each n-gram in `[start_node, end_node)` without its first context word.

        `parents` is the result of `automaton.compute_parents()`.
        """
        log_probs = np.empty(end_node - start_node)
        suffix_states = self.automaton.suffix[parents[start_node:end_node]]
        _score_transitions(self.automaton, suffix_states, self.automaton.label[start_node:end_node], log_probs)
        return log_probs

    def to_tables(self) -> list[NgramTable]:
        """Return a table for each order from 1, with the rows in node order."""
        automaton = self.automaton
        parents = automaton.compute_parents()
        tables: list[NgramTable] = []
        word_ids = np.zeros((1, 0), np.int32)  # The root is the empty n-gram.
        parent_start_node = 0
        for start_node, end_node in pairwise(self.level_offsets):
            nodes = slice(start_node, end_node)
            word_ids = np.column_stack([word_ids[parents[nodes] - parent_start_node], automaton.label[nodes]])
            if start_node < len(automaton.backoff):
                backoff_weights = automaton.backoff[nodes]
            else:
                backoff_weights = np.zeros(end_node - start_node, np.float32)
            tables.append(NgramTable(word_ids, automaton.weight[nodes], backoff_weights))
            parent_start_node = start_node
        return tables

    def save(self, directory: Path) -> None:
        """Write the model to `directory` atomically, in the compiled format that `load` reads."""
        with replace_atomically(directory) as temporary_directory:
            temporary_directory.mkdir()
            for field_name, array in self.automaton._asdict().items():
                np.save(temporary_directory / f"{field_name}.npy", array)
            (temporary_directory / "words.txt").write_bytes(self.vocabulary_bytes)
            metadata = {"format": NGRAM_FORMAT_VERSION, "levels": self.level_offsets, "digest": self.source_hash}
            write_json(temporary_directory / "ngram.json", metadata)

    @classmethod
    def load(cls, directory: Path) -> "NgramModel":
        """Load the model saved in `directory`. Its arrays are memory-mapped, so processes share their pages."""
        metadata = read_json(directory / "ngram.json")
        check_format_version(directory, metadata["format"], NGRAM_FORMAT_VERSION)
        try:
            arrays = [np.load(directory / f"{name}.npy", mmap_mode="r") for name in BackoffAutomaton._fields]
            return cls(
                automaton=BackoffAutomaton(*arrays).to_read_only(),
                level_offsets=tuple(metadata["levels"]),
                vocabulary_bytes=(directory / "words.txt").read_bytes(),
                source_hash=metadata["digest"],
            )
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"{directory}: is corrupt ({error}). Delete it, and it will be recompiled.") from error


@compile_kernel
def _score_transitions(automaton: BackoffAutomaton, states: Array, symbols: Array, scores: Array) -> None:
    """Set `scores[i]` to the score of `symbols[i]` in `states[i]`."""
    for index in range(len(states)):
        scores[index] = advance_state(automaton, states[index], symbols[index])[0]


@compile_kernel
def _fill_sort_keys(label: Array, first_child: Array, word_ids: Array, sort_keys: Array) -> None:
    """Set the sort key of each n-gram to `context_node << 32 | last_word`. It is negative if the context is missing."""
    for row in range(len(word_ids)):
        context_node = 1 + word_ids[row, 0]
        for column in range(1, word_ids.shape[1] - 1):
            if context_node >= 0:
                context_node = find_child(label, first_child, context_node, word_ids[row, column])
        sort_keys[row] = (context_node << 32) | word_ids[row, -1]


class DuplicateNgramError(UserError):
    """Raised by `build_ngram` if an n-gram occurs twice. The message consists of the n-gram's words."""


def _split_rows(row_count: int, allocator: ArrayAllocator) -> list[slice]:
    """Return consecutive slices of at most `allocator.max_chunk_rows` rows that cover `row_count` rows."""
    chunk_rows = allocator.max_chunk_rows
    return [slice(start, start + chunk_rows) for start in range(0, row_count, chunk_rows)]


def _compute_sort_keys(
    automaton: BackoffAutomaton, table: NgramTable, allocator: ArrayAllocator
) -> tuple[Array, Array]:
    """Return the sort key of each row, and the `(context_count, order - 1)` contexts that are not in `automaton`."""
    sort_keys = allocator.allocate(len(table.word_ids), np.int64)
    missing_contexts = [np.empty((0, table.word_ids.shape[1] - 1), np.int32)]
    for rows in _split_rows(len(sort_keys), allocator):
        word_ids = np.ascontiguousarray(table.word_ids[rows], np.int32)
        _fill_sort_keys(automaton.label, automaton.first_child, word_ids, sort_keys[rows])
        missing_contexts.append(np.unique(word_ids[sort_keys[rows] < 0, :-1], axis=0))
    return sort_keys, np.unique(np.concatenate(missing_contexts), axis=0)


def _append_contexts(table: NgramTable, contexts: Array, allocator: ArrayAllocator) -> NgramTable:
    """Return `table` with a row for each of `contexts`. `compute_suffix_links` replaces their NaN probabilities."""
    context_table = NgramTable(
        word_ids=contexts,
        log_probs=np.full(len(contexts), np.nan, np.float32),
        backoff_weights=np.zeros(len(contexts), np.float32),
    )
    columns = []
    for existing_column, added_column in zip(table, context_table, strict=True):
        shape = (len(existing_column) + len(added_column), *existing_column.shape[1:])
        column = allocator.allocate(shape, existing_column.dtype)
        np.concatenate([existing_column, added_column], out=column)
        columns.append(column)
    return NgramTable(*columns)


@compile_kernel
def _fill_child_offsets(sort_keys: Array, first_child: Array, start_parent: int, end_parent: int) -> None:
    """Fill `first_child` for the parents in `[start_parent, end_parent)`, by a prefix sum of their child counts."""
    first_child[start_parent + 1 : end_parent + 1] = 0
    for sort_key in sort_keys:
        first_child[(sort_key >> 32) + 1] += 1
    for parent in range(start_parent, end_parent):
        first_child[parent + 1] += first_child[parent]


def _iterate_sorted_rows(
    sort_keys: Array, first_child: Array, parents: range, allocator: ArrayAllocator
) -> Iterator[Array]:
    """Yield the row indices in `sort_keys` order, in chunks that contain all children of a subrange of `parents`."""
    if len(sort_keys) <= allocator.max_chunk_rows:
        yield np.argsort(sort_keys)
        return
    start_parent = parents.start
    while start_parent < parents.stop:
        node_limit = int(first_child[start_parent]) + allocator.max_chunk_rows
        end_parent = bisect_right(first_child, node_limit, start_parent, parents.stop + 1) - 1
        end_parent = max(start_parent + 1, end_parent)
        start_key = start_parent << 32
        end_key = end_parent << 32
        selected_rows = [
            rows.start + np.flatnonzero((sort_keys[rows] >= start_key) & (sort_keys[rows] < end_key))
            for rows in _split_rows(len(sort_keys), allocator)
        ]
        row_indices = np.concatenate(selected_rows)
        yield row_indices[np.argsort(sort_keys[row_indices])]
        start_parent = end_parent


def _store_rows(automaton: BackoffAutomaton, start_node: int, table: NgramTable, row_indices: Array) -> None:
    """Copy the rows `row_indices` of `table` to consecutive nodes of `automaton`, beginning at `start_node`."""
    nodes = slice(start_node, start_node + len(row_indices))
    automaton.label[nodes] = table.word_ids[row_indices, -1]
    automaton.weight[nodes] = table.log_probs[row_indices]
    if start_node < len(automaton.backoff):
        automaton.backoff[nodes] = table.backoff_weights[row_indices]


def build_ngram(
    words: Sequence[str], tables: Sequence[NgramTable], allocator: ArrayAllocator | None = None
) -> NgramModel:
    """Compile the vocabulary `words` and one table for each order from 1 into a model.

    The unigram table must have a row for each word, in id order. The other tables may be unsorted. A context that is
    not listed as an n-gram is added, with its back-off probability and a log10 back-off weight of 0. `allocator`
    provides the arrays. By default they are allocated in memory.
    """
    allocator = allocator or ArrayAllocator()
    tables = list(tables)
    while len(tables) > 1 and not len(tables[-1].word_ids):
        tables.pop()
    level_offsets = np.cumsum([1, *(len(table.word_ids) for table in tables)]).tolist()
    node_count = level_offsets[-1]
    state_count = level_offsets[-2]
    automaton = BackoffAutomaton(
        label=allocator.allocate(node_count, np.int32),
        weight=allocator.allocate(node_count, np.float32),
        suffix=allocator.allocate(node_count, np.int32),
        first_child=allocator.allocate(state_count + 1, np.int32),
        backoff=allocator.allocate(state_count, np.float32),
    )
    automaton.first_child[0] = 1
    automaton.first_child[1] = level_offsets[1]
    _store_rows(automaton, 1, tables[0], np.arange(len(tables[0].word_ids)))
    for level, table in enumerate(tables[1:], 1):
        sort_keys, missing_contexts = _compute_sort_keys(automaton, table, allocator)
        if len(missing_contexts):
            tables[level - 1] = _append_contexts(tables[level - 1], missing_contexts, allocator)
            del automaton, sort_keys
            return build_ngram(words, tables, allocator)
        parents = range(level_offsets[level - 1], level_offsets[level])
        _fill_child_offsets(sort_keys, automaton.first_child, parents.start, parents.stop)
        next_node = level_offsets[level]
        for row_indices in _iterate_sorted_rows(sort_keys, automaton.first_child, parents, allocator):
            duplicate_indices = np.flatnonzero(np.diff(sort_keys[row_indices]) == 0)
            if len(duplicate_indices):
                duplicate_word_ids = table.word_ids[row_indices[duplicate_indices[0]]]
                raise DuplicateNgramError(" ".join(words[word_id] for word_id in duplicate_word_ids))
            _store_rows(automaton, next_node, table, row_indices)
            next_node += len(row_indices)
    compute_suffix_links(automaton.to_read_only(), automaton.suffix, automaton.weight)
    return NgramModel(automaton.to_read_only(), tuple(level_offsets), "\n".join(words).encode())
