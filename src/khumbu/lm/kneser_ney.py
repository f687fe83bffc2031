"""Interpolated modified Kneser-Ney smoothing (Chen and Goodman, 1998), as formulated by Heafield et al. (2013)."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from khumbu.base.arrays import Array
from khumbu.base.errors import UserError
from khumbu.base.files import TEMPORARY_PREFIX
from khumbu.base.jit import compile_kernel
from khumbu.base.progress import open_progress_bar, track_progress
from khumbu.lm.arpa_reader import MAX_ORDER
from khumbu.lm.arpa_writer import check_arpa_output_path, write_arpa_tables
from khumbu.lm.counting import NO_CONTEXT, CountShard, count_ngram_shards, encode_corpus
from khumbu.lm.id_table import IdTable, find_id
from khumbu.lm.ngram import ARPA_LOG_ZERO, BOS_ID, NgramTable

log = logging.getLogger(__name__)

_BYTES_PER_NGRAM = 110
_OVERHEAD_BYTES = 300 << 20
"""The memory for the interpreter, the kernels, one block of text and a vocabulary of a million words."""
_CHUNK_ROWS = 1 << 18
_WORD_ID_MASK = 0xFFFFFFFF
_MAX_HISTOGRAM_COUNT = 5
"""The last bin of a count-of-counts histogram, which includes all higher counts."""
_FALLBACK_DISCOUNTS = (0, 0.5, 1, 1.5)
_PASS_COUNT = 3


def _estimate_discounts(counts_of_counts: Array) -> Array:
    """Return the discounts for adjusted counts of 0, 1, 2, and 3 or more.

    `counts_of_counts[k]` is the number of n-grams of one order with adjusted count `k`. If the corpus is too small or
    too regular to give positive estimates, the result is `_FALLBACK_DISCOUNTS`.
    """
    n = counts_of_counts[1:5].astype(float)  # n_1 to n_4 in Chen and Goodman (1998).
    if n.all():
        discounts = np.arange(1, 4) - np.arange(2, 5) * n[0] / (n[0] + 2 * n[1]) * n[1:] / n[:3]
        if (discounts > 0).all():
            return np.concatenate([[0], discounts])
    return np.array(_FALLBACK_DISCOUNTS)


@compile_kernel
def _accumulate_count_statistics(shard: CountShard, counts_of_counts: Array, continuation_counts: Array) -> None:
    """Add the n-grams of `shard` to `counts_of_counts[order, count]` and its bigrams to `continuation_counts[word]`."""
    for ngram_id in range(len(shard.orders)):
        counts_of_counts[shard.orders[ngram_id], min(shard.adjusted_counts[ngram_id], _MAX_HISTOGRAM_COUNT)] += 1
        if shard.orders[ngram_id] == 2:
            continuation_counts[shard.ngram_table.keys[ngram_id] & _WORD_ID_MASK] += 1


@compile_kernel
def _compute_smoothed_probabilities(
    shard: CountShard,
    discounts: Array,
    prune_thresholds: Array,
    unigram_probabilities: Array,
    context_totals: Array,
    backoff_weights: Array,
    probabilities: Array,
) -> None:
    """Compute the interpolated Kneser-Ney `probabilities` of the n-grams and `backoff_weights` of the contexts.

    Both outputs are on a linear scale. `discounts` has shape `(order + 1, 4)`. `context_totals` and `backoff_weights`
    have one element per context, and must be zero on entry. The entire count of a pruned n-gram is discounted.
    """
    for ngram_id in range(len(probabilities)):
        adjusted_count = shard.adjusted_counts[ngram_id]
        order = shard.orders[ngram_id]
        context_id = shard.context_ids[ngram_id]
        is_retained = shard.raw_counts[ngram_id] > prune_thresholds[order]
        discount = discounts[order, min(adjusted_count, 3)] if is_retained else adjusted_count
        context_totals[context_id] += adjusted_count
        backoff_weights[context_id] += discount
        probabilities[ngram_id] = adjusted_count - discount
    for index in range(len(backoff_weights)):
        backoff_weights[index] /= context_totals[index]
    # A suffix has a lower id than its extensions, so its probability is final when it is read.
    for ngram_id in range(len(probabilities)):
        key = shard.ngram_table.keys[ngram_id]
        context_id = shard.context_ids[ngram_id]
        is_bigram = key < 0
        suffix_probability = unigram_probabilities[key & _WORD_ID_MASK] if is_bigram else probabilities[key >> 32]
        discounted_probability = probabilities[ngram_id] / context_totals[context_id]
        probabilities[ngram_id] = discounted_probability + backoff_weights[context_id] * suffix_probability


@compile_kernel
def _decode_ngram_keys(keys: Array, ngram_ids: Array, word_ids: Array) -> None:
    """Fill `word_ids`, of shape `(len(ngram_ids), order)`, by following the suffix ids in a shard's n-gram `keys`."""
    for row in range(len(ngram_ids)):
        key = keys[ngram_ids[row]]
        for column in range(word_ids.shape[1] - 2):
            word_ids[row, column] = key & _WORD_ID_MASK
            key = keys[key >> 32]
        word_ids[row, -2] = -1 - (key >> 32)
        word_ids[row, -1] = key & _WORD_ID_MASK


@compile_kernel
def _look_up_backoff_weights(
    context_table: IdTable, context_backoff_weights: Array, word_ids: Array, backoff_weights: Array
) -> None:
    """Fill `backoff_weights` with the log10 back-off weight of each row of `word_ids`, or 0 if it is not a context."""
    for row in range(len(word_ids)):
        context_id = NO_CONTEXT
        for column in range(word_ids.shape[1] - 1, -1, -1):
            context_id = find_id(context_table, (context_id << 32) | word_ids[row, column])
            if context_id < 0:
                break
        backoff_weights[row] = context_backoff_weights[context_id] if context_id >= 0 else 0


def _make_row_dtype(order: int) -> np.dtype:
    """Return the record type of the temporary files that contain smoothed n-grams of `order`."""
    return np.dtype([("word_ids", np.int32, (order,)), ("log_prob", np.float32)])


def _expand_prune_thresholds(prune: Sequence[int], order: int) -> Array:
    """Return the count threshold for each order from 0 to `order`, repeating the last value of `prune`."""
    thresholds = [0, *prune][: order + 1]
    thresholds += thresholds[-1:] * (order + 1 - len(thresholds))
    # Non-decreasing thresholds guarantee that the context and the suffix of a retained n-gram are also retained.
    return np.maximum.accumulate(thresholds)


class _KneserNeyEstimator:
    """Estimates an LM in three passes over the shards: `count_ngrams`, `smooth_shard` and `iterate_tables`.

    The shards are stored in `work_directory` between passes.
    """

    def __init__(self, sentences: Iterable[str], order: int, prune: Sequence[int], work_directory: Path) -> None:
        self.order = order
        self.work_directory = work_directory
        self.prune_thresholds = _expand_prune_thresholds(prune, order)
        self.corpus = encode_corpus(sentences, work_directory, self.prune_thresholds[1])
        self.shard_ends: list[int] = []
        """The exclusive end of each shard's range of word ids."""
        self.ngram_counts = [len(self.corpus.words)] + [0] * (order - 1)

    def count_ngrams(self, shard_capacity: int) -> None:
        """Count and store all shards, then compute the discounts and the unigram probabilities."""
        counts_of_counts = np.zeros((self.order + 1, _MAX_HISTOGRAM_COUNT + 1), np.int64)
        if self.order == 1:
            unigram_counts = self.corpus.word_counts.copy()
        else:
            unigram_counts = np.zeros_like(self.corpus.word_counts)
            for end_word_id, shard in count_ngram_shards(self.corpus, self.order, shard_capacity):
                _accumulate_count_statistics(shard, counts_of_counts, unigram_counts)
                self._save_shard(shard, len(self.shard_ends))
                self.shard_ends.append(end_word_id)
                del shard  # Free it before the next shard is allocated.
        unigram_counts[BOS_ID] = 0
        counts_of_counts[1] = np.bincount(
            unigram_counts.clip(max=_MAX_HISTOGRAM_COUNT), minlength=_MAX_HISTOGRAM_COUNT + 1
        )
        self.discounts = np.stack([_estimate_discounts(histogram) for histogram in counts_of_counts])
        unigram_discounts = self.discounts[1, unigram_counts.clip(max=3)]
        # The discounted mass is distributed uniformly over all words except <s>.
        uniform_count = unigram_discounts.sum() / (len(unigram_counts) - 1)
        self.unigram_probabilities = (unigram_counts - unigram_discounts + uniform_count) / unigram_counts.sum()

    def _save_shard(self, shard: CountShard, shard_index: int) -> None:
        np.savez(
            self.work_directory / f"shard-{shard_index}.npz",
            shard.ngram_table.keys,
            shard.context_ids,
            shard.orders,
            shard.raw_counts,
            shard.adjusted_counts,
        )
        np.savez(self.work_directory / f"contexts-{shard_index}.npz", *shard.context_table)

    def _load_context_table(self, shard_index: int) -> IdTable:
        return IdTable(*np.load(self.work_directory / f"contexts-{shard_index}.npz").values())

    def _load_and_delete_shard(self, shard_index: int) -> CountShard:
        """Load a shard and delete its count file. In the result's `ngram_table`, only `keys` is valid."""
        shard_path = self.work_directory / f"shard-{shard_index}.npz"
        ngram_keys, *count_arrays = np.load(shard_path).values()
        shard_path.unlink()
        context_table = self._load_context_table(shard_index)
        ngram_table = context_table._replace(keys=ngram_keys)
        return CountShard(ngram_table, context_table, *count_arrays)

    def smooth_shard(self, shard_index: int) -> None:
        """Compute and store the log10 probabilities and back-off weights of one shard."""
        shard = self._load_and_delete_shard(shard_index)
        context_totals, backoff_weights = np.zeros((2, len(shard.context_table.keys)))
        probabilities = np.empty(len(shard.ngram_table.keys))
        _compute_smoothed_probabilities(
            shard,
            self.discounts,
            self.prune_thresholds,
            self.unigram_probabilities,
            context_totals,
            backoff_weights,
            probabilities,
        )
        np.save(self.work_directory / f"backoffs-{shard_index}.npy", np.log10(backoff_weights).astype(np.float32))
        for order in range(2, self.order + 1):
            retained_ids = np.flatnonzero((shard.orders == order) & (shard.raw_counts > self.prune_thresholds[order]))
            self.ngram_counts[order - 1] += len(retained_ids)
            for first_row in range(0, len(retained_ids), _CHUNK_ROWS):
                ngram_ids = retained_ids[first_row : first_row + _CHUNK_ROWS]
                rows = np.empty(len(ngram_ids), _make_row_dtype(order))
                _decode_ngram_keys(shard.ngram_table.keys, ngram_ids, rows["word_ids"])
                rows["log_prob"] = np.log10(probabilities[ngram_ids])
                self._distribute_rows(rows, order, shard_index)

    def _get_rows_path(self, order: int, shard_index: int) -> Path:
        return self.work_directory / f"rows-{order}-{shard_index}"

    def _distribute_rows(self, rows: Array, order: int, source_shard_index: int) -> None:
        """Append each n-gram in `rows` to the file of the shard of its last word, which has its back-off weight.

        N-grams of the highest order have no back-off weight, and remain in shard `source_shard_index`.
        """
        if order < self.order:
            target_shard_indices = np.searchsorted(self.shard_ends, rows["word_ids"][:, -1], "right")
        else:
            target_shard_indices = np.array([source_shard_index])
        for shard_index in np.flatnonzero(np.bincount(target_shard_indices)).tolist():
            with self._get_rows_path(order, shard_index).open("ab") as file:
                if len(target_shard_indices) == 1:
                    rows.tofile(file)
                else:
                    rows[target_shard_indices == shard_index].tofile(file)

    def _iterate_row_chunks(self, order: int, shard_index: int) -> Iterator[tuple[Array, Array]]:
        """Yield `(word_ids, log_probs)` for the n-grams of `order` that are assigned to a shard."""
        if order == 1:
            log_probs = np.log10(self.unigram_probabilities)
            log_probs[BOS_ID] = ARPA_LOG_ZERO
            shard_boundaries = [0, *self.shard_ends, len(log_probs)]
            word_ids = np.arange(shard_boundaries[shard_index], shard_boundaries[shard_index + 1], dtype=np.int32)
            yield word_ids[:, None], log_probs[word_ids]
            return
        rows_path = self._get_rows_path(order, shard_index)
        if not rows_path.exists():
            return
        with rows_path.open("rb") as file:
            while True:
                rows = np.fromfile(file, _make_row_dtype(order), _CHUNK_ROWS)
                if not len(rows):
                    break
                yield rows["word_ids"].copy(), rows["log_prob"]

    def iterate_tables(self, order: int) -> Iterator[NgramTable]:
        """Yield the smoothed n-grams of `order` with their back-off weights, in chunks."""
        has_backoff_weights = order < self.order
        shard_count = max(1, len(self.shard_ends))  # A unigram LM has no count shards.
        for shard_index in range(shard_count):
            if has_backoff_weights:
                context_table = self._load_context_table(shard_index)
                context_backoff_weights = np.load(self.work_directory / f"backoffs-{shard_index}.npy")
            for word_ids, log_probs in self._iterate_row_chunks(order, shard_index):
                backoff_weights = np.zeros(len(word_ids), np.float32)
                if has_backoff_weights:
                    _look_up_backoff_weights(
                        context_table, context_backoff_weights, np.ascontiguousarray(word_ids), backoff_weights
                    )
                yield NgramTable(word_ids, log_probs, backoff_weights)


def _compute_shard_capacity(order: int, memory_gb: float) -> int:
    """Return the number of n-grams that a shard can contain within `memory_gb`."""
    budget_bytes = memory_gb * 1e9
    shard_bytes = max(budget_bytes - _OVERHEAD_BYTES, budget_bytes / 8)
    return max(4 * order, int(shard_bytes // _BYTES_PER_NGRAM))


def estimate_kneser_ney(
    sentences: Iterable[str], path: Path, order: int, prune: Sequence[int] = (), memory_gb: float = 2
) -> list[int]:
    """Estimate an LM from `sentences`, write it to the ARPA file `path`, and return the n-gram count of each order.

    `prune` has a count threshold for each order from 1, and its last value applies to all higher orders. N-grams whose
    count is at most the threshold are pruned. To stay within `memory_gb`, intermediate results are stored in a
    temporary directory in `path.parent`.
    """
    if not 1 <= order <= MAX_ORDER:
        raise UserError(f"order must be between 1 and {MAX_ORDER}, got {order}.")
    check_arpa_output_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    sentences = track_progress(sentences, "Reading sentences")
    with TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=path.parent) as work_directory:
        estimator = _KneserNeyEstimator(sentences, order, prune, Path(work_directory))
        with open_progress_bar() as report_progress:
            report_progress("Counting n-grams", 0, _PASS_COUNT)
            estimator.count_ngrams(_compute_shard_capacity(order, memory_gb))
            shard_count = len(estimator.shard_ends)
            for shard_index in range(shard_count):
                report_progress("Smoothing", 1 + shard_index / shard_count, _PASS_COUNT)
                estimator.smooth_shard(shard_index)
            report_progress(f"Writing {path.name}", 2, _PASS_COUNT)
            tables_by_order = map(estimator.iterate_tables, range(1, order + 1))
            write_arpa_tables(path, estimator.corpus.words, estimator.ngram_counts, tables_by_order)
            report_progress("Writing", _PASS_COUNT, _PASS_COUNT)
    log.debug("%s: %s n-grams, counted in %d shards.", path, estimator.ngram_counts, shard_count)
    return estimator.ngram_counts
