"""N-gram counting in bounded memory.

N-grams are sharded by their second-to-last word. An n-gram has that word in common with its suffixes down to the
bigram, with its left extensions, and with all n-grams that have the same context. Each shard can therefore be counted
and smoothed independently.
"""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from khumbu.base.arrays import Array
from khumbu.base.errors import UserError
from khumbu.base.jit import compile_kernel, to_int64
from khumbu.lm.id_table import IdTable, get_or_add_id, make_id_table
from khumbu.lm.ngram import BOS_ID, BOS_WORD, EOS_ID, EOS_WORD, SPECIAL_WORDS, UNKNOWN_ID, UNKNOWN_WORD

log = logging.getLogger(__name__)

NO_CONTEXT = -1
"""The id of the empty context."""

_BLOCK_CHARACTERS = 1 << 21
# The NUL prefix distinguishes the inserted sentence boundaries from any <s> and </s> in the input text.
_BOS_MARKER = "\0" + BOS_WORD
_EOS_MARKER = "\0" + EOS_WORD
_DROPPED_ID = -1
_RESERVED_IDS = {
    # Sentence boundaries in the input text are dropped, because boundaries are inserted around every sentence.
    BOS_WORD: _DROPPED_ID,
    EOS_WORD: _DROPPED_ID,
    BOS_WORD.upper(): _DROPPED_ID,
    EOS_WORD.upper(): _DROPPED_ID,
    UNKNOWN_WORD: UNKNOWN_ID,
    UNKNOWN_WORD.upper(): UNKNOWN_ID,
    _BOS_MARKER: BOS_ID,
    _EOS_MARKER: EOS_ID,
}


@dataclass
class EncodedCorpus:
    """A text corpus stored on disk as blocks of complete sentences. Iteration yields the word ids of each block."""

    words: list[str]
    """The vocabulary in id order."""
    word_counts: Array
    """`(len(words),)`: the number of occurrences of each word."""
    block_paths: list[Path]
    id_mapping: Array
    """The final word id for each stored id. Pruned words map to `UNKNOWN_ID`."""

    def __iter__(self) -> Iterator[Array]:
        return (self.id_mapping[np.load(path)] for path in self.block_paths)


def _iterate_blocks(sentences: Iterable[str]) -> Iterator[list[str]]:
    """Yield lists of consecutive sentences, each with about `_BLOCK_CHARACTERS` characters."""
    block = []
    character_count = 0
    for sentence in sentences:
        block.append(sentence)
        character_count += len(sentence) + 1
        if character_count >= _BLOCK_CHARACTERS:
            yield block
            block = []
            character_count = 0
    if block:
        yield block


def encode_corpus(sentences: Iterable[str], work_directory: Path, prune_threshold: int) -> EncodedCorpus:
    """Convert `sentences` to word ids, with `<s>` and `</s>` around each, and store them in `work_directory`.

    Words that occur at most `prune_threshold` times are mapped to `<unk>`.
    """
    word_to_id: dict[str, int] = defaultdict(itertools.count(len(SPECIAL_WORDS)).__next__, _RESERVED_IDS)
    sentence_separator = f" {_EOS_MARKER} {_BOS_MARKER} "
    stored_id_counts = np.zeros(0, np.int64)
    block_paths: list[Path] = []
    for block in _iterate_blocks(sentences):
        block_words = f"{_BOS_MARKER} {sentence_separator.join(block)} {_EOS_MARKER}".split()
        word_ids = np.fromiter(map(word_to_id.__getitem__, block_words), np.int32, len(block_words))
        word_ids = word_ids[word_ids != _DROPPED_ID]
        updated_counts = np.bincount(word_ids, minlength=len(stored_id_counts))
        updated_counts[: len(stored_id_counts)] += stored_id_counts
        stored_id_counts = updated_counts
        block_path = work_directory / f"text-{len(block_paths)}.npy"
        np.save(block_path, word_ids)
        block_paths.append(block_path)
    if len(word_to_id) == len(_RESERVED_IDS):
        raise UserError("There is no text to estimate an LM from. Specify a file with one sentence per line.")

    keep_mask = stored_id_counts > prune_threshold
    keep_mask[: len(SPECIAL_WORDS)] = True
    id_mapping = np.where(keep_mask, np.cumsum(keep_mask) - 1, UNKNOWN_ID).astype(np.int32)
    unpruned_words = [*SPECIAL_WORDS, *list(word_to_id)[len(_RESERVED_IDS) :]]
    words = [word for word, is_retained in zip(unpruned_words, keep_mask, strict=True) if is_retained]
    word_counts = np.bincount(id_mapping, stored_id_counts).astype(np.int64)
    return EncodedCorpus(words, word_counts, block_paths, id_mapping)


class CountShard(NamedTuple):
    """The counts of the n-grams of order 2 and above in one shard.

    The arrays are indexed by n-gram id. A suffix has a lower id than its left extensions.
    """

    ngram_table: IdTable
    """N-gram ids. A key is `suffix_id << 32 | first_word`, or `(-1 - first_word) << 32 | last_word` for a bigram."""
    context_table: IdTable
    """Context ids. A key is `suffix_id << 32 | first_word`, where an empty suffix has the id `NO_CONTEXT`."""
    context_ids: Array
    """The id of each n-gram's context, which consists of all its words except the last."""
    orders: Array
    raw_counts: Array
    adjusted_counts: Array
    """The number of distinct preceding words, or the raw count if the n-gram has the top order or starts with `<s>`."""


@compile_kernel
def _count_block(word_ids: Array, start_word_id: int, end_word_id: int, order: int, shard: CountShard) -> bool:
    """Add the n-grams of `word_ids` whose second-to-last word is in `[start_word_id, end_word_id)` to `shard`.

    Return False if `shard` runs out of capacity.
    """
    for position in range(1, len(word_ids)):
        previous_word_id = word_ids[position - 1]
        if not start_word_id <= previous_word_id < end_word_id or previous_word_id == EOS_ID:
            continue
        if shard.ngram_table.key_count[0] + order > len(shard.orders):
            return False
        last_word_id = word_ids[position]
        suffix_id = -1 - to_int64(previous_word_id)
        context_id = NO_CONTEXT
        for ngram_order in range(2, order + 1):
            first_word_id = word_ids[position - ngram_order + 1]
            key_word_id = last_word_id if ngram_order == 2 else first_word_id
            next_unused_id = shard.ngram_table.key_count[0]
            ngram_id = get_or_add_id(shard.ngram_table, (suffix_id << 32) | key_word_id)
            if ngram_id == next_unused_id:
                shard.context_ids[ngram_id] = get_or_add_id(shard.context_table, (context_id << 32) | first_word_id)
                shard.orders[ngram_id] = ngram_order
                if ngram_order > 2:
                    shard.adjusted_counts[suffix_id] += 1
            shard.raw_counts[ngram_id] += 1
            if ngram_order == order or first_word_id == BOS_ID:
                shard.adjusted_counts[ngram_id] += 1
                break
            suffix_id = ngram_id
            context_id = shard.context_ids[ngram_id]
    return True


def _trim_keys(table: IdTable) -> IdTable:
    """Return a view of `table` without the unused capacity of `keys`."""
    return table._replace(keys=table.keys[: table.key_count[0]])


def _count_shard(
    corpus: EncodedCorpus, start_word_id: int, end_word_id: int, order: int, capacity: int
) -> CountShard | None:
    """Count the shard of the words in `[start_word_id, end_word_id)`. Return None if it exceeds `capacity` n-grams."""
    shard = CountShard(
        ngram_table=make_id_table(capacity),
        context_table=make_id_table(capacity),
        context_ids=np.zeros(capacity, np.int32),
        orders=np.zeros(capacity, np.uint8),
        raw_counts=np.zeros(capacity, np.uint32),
        adjusted_counts=np.zeros(capacity, np.uint32),
    )
    for word_ids in corpus:
        if not _count_block(word_ids, start_word_id, end_word_id, order, shard):
            return None
    ngram_count = shard.ngram_table.key_count[0]
    return CountShard(
        ngram_table=_trim_keys(shard.ngram_table),
        context_table=_trim_keys(shard.context_table),
        context_ids=shard.context_ids[:ngram_count],
        orders=shard.orders[:ngram_count],
        raw_counts=shard.raw_counts[:ngram_count],
        adjusted_counts=shard.adjusted_counts[:ngram_count],
    )


def count_ngram_shards(corpus: EncodedCorpus, order: int, capacity: int) -> Iterator[tuple[int, CountShard]]:
    """Yield `(end_word_id, shard)` for consecutive ranges of word ids, where `end_word_id` is exclusive.

    A shard has at most `capacity` n-grams, unless the n-grams of a single word exceed that.
    """
    cumulative_counts = np.concatenate([[0], np.cumsum(corpus.word_counts)])
    max_occurrence_count = capacity * 2 // order  # An initial estimate, which is halved whenever a shard overflows.
    start_word_id = 0
    while start_word_id < len(corpus.words):
        cumulative_limit = cumulative_counts[start_word_id] + max_occurrence_count
        end_word_id = int(np.searchsorted(cumulative_counts, cumulative_limit, "right")) - 1
        end_word_id = max(start_word_id + 1, end_word_id)
        occurrence_count = int(cumulative_counts[end_word_id] - cumulative_counts[start_word_id])
        max_ngram_count = (occurrence_count + 1) * order
        shard_capacity = min(capacity, max_ngram_count)
        shard = _count_shard(corpus, start_word_id, end_word_id, order, shard_capacity)
        while shard is None and end_word_id == start_word_id + 1:
            shard_capacity = min(2 * shard_capacity, max_ngram_count)
            log.warning('The n-gram shard of the word "%s" exceeds the memory budget.', corpus.words[start_word_id])
            shard = _count_shard(corpus, start_word_id, end_word_id, order, shard_capacity)
        if shard is None:
            max_occurrence_count //= 2
            continue
        yield end_word_id, shard
        del shard  # Free it before the next shard is allocated.
        start_word_id = end_word_id
