"""An n-gram model over graphones, with interpolated modified Kneser-Ney smoothing (Chen and Goodman 1998)."""

from typing import NamedTuple

import numpy as np

from khumbu.base.arrays import Array
from khumbu.text.graphone_alignment import GraphoneCorpus, find_keys


class _NgramTable(NamedTuple):
    """The n-grams of one order. An n-gram's id is its index in `keys`, and -1 denotes an unseen n-gram."""

    keys: Array
    """`(ngrams,)`: `context_id * vocabulary_size + token`, sorted."""
    discounted_probabilities: Array
    """`(ngrams + 1,)`, whose last element is 0."""
    backoff_weights: Array
    """`(contexts + 1,)`, whose last element is 1."""


def _compute_discounts(counts: Array) -> Array:
    """Return the discount of each of `counts`. Smoothing and clipping keep it valid for a small lexicon."""
    count_frequencies = np.bincount(counts, minlength=5)[1:5] + 1
    base_discount = count_frequencies[0] / (count_frequencies[0] + 2 * count_frequencies[1])
    count_classes = np.arange(1, 4)
    discounts = count_classes - (count_classes + 1) * base_discount * count_frequencies[1:] / count_frequencies[:-1]
    return np.clip(discounts, 0.1, count_classes)[np.minimum(counts, 3) - 1]


def _estimate_table(keys: Array, counts: Array, context_count: int, vocabulary_size: int) -> _NgramTable:
    context_ids = keys // vocabulary_size
    discounts = _compute_discounts(counts)
    context_totals = np.bincount(context_ids, counts, context_count + 1)
    discount_totals = np.bincount(context_ids, discounts, context_count + 1)
    backoff_weights = np.divide(
        discount_totals, context_totals, out=np.ones(context_count + 1), where=context_totals > 0
    )
    discounted_probabilities = (counts - discounts) / context_totals[context_ids]
    return _NgramTable(keys, np.append(discounted_probabilities, 0), backoff_weights)


class GraphoneNgram:
    """Tokens are graphone ids and `boundary_id`, which starts and ends every word.

    A state is a vector with the n-gram id of each suffix of the history, from length 0 to the order minus 1.
    """

    def __init__(self, corpus: GraphoneCorpus, max_order: int) -> None:
        self.boundary_id = len(corpus.graphones)
        self._vocabulary_size = self.boundary_id + 1
        word_ends = np.cumsum(corpus.word_lengths)
        word_starts = word_ends - corpus.word_lengths
        tokens = np.insert(corpus.graphone_ids, np.concatenate([word_starts, word_ends]), self.boundary_id)
        padded_lengths = corpus.word_lengths + 2
        padded_starts = np.cumsum(padded_lengths) - padded_lengths
        history_lengths = np.arange(len(tokens)) - np.repeat(padded_starts, padded_lengths)
        self._tables = self._estimate_tables(tokens, history_lengths, min(max_order, padded_lengths.max()))
        self.initial_state = np.full(len(self._tables), -1)
        self.initial_state[:2] = 0, self.boundary_id

    def _estimate_tables(self, tokens: Array, history_lengths: Array, max_order: int) -> list[_NgramTable]:
        """`history_lengths` is the number of tokens of the same word before each of `tokens`."""
        tables = []
        keys = np.arange(self._vocabulary_size)
        ngram_ids = tokens  # The id of the n-gram of the current order that ends at each index.
        context_count = 1
        for order in range(1, max_order):
            end_indices = np.flatnonzero(history_lengths >= order)
            extended_keys = ngram_ids[end_indices - 1] * self._vocabulary_size + tokens[end_indices]
            next_keys, first_indices, next_ids = np.unique(extended_keys, return_index=True, return_inverse=True)
            # A lower order counts distinct left extensions. A word-initial n-gram has none, and keeps its raw count.
            counts = np.bincount(ngram_ids[end_indices[first_indices]], minlength=len(keys))
            if order > 1:
                counts += np.bincount(ngram_ids[history_lengths == order - 1], minlength=len(keys))
            tables.append(_estimate_table(keys, counts, context_count, self._vocabulary_size))
            context_count = len(keys)
            keys = next_keys
            ngram_ids = np.full(len(tokens), -1)
            ngram_ids[end_indices] = next_ids
        counts = np.bincount(ngram_ids[ngram_ids >= 0])
        tables.append(_estimate_table(keys, counts, context_count, self._vocabulary_size))
        return tables

    def score_tokens(self, states: Array, tokens: Array) -> tuple[Array, Array]:
        """Score every one of `(tokens,)` after every one of `(hypotheses, order)` states.

        Return the `(hypotheses, tokens)` log-probabilities and the `(hypotheses, tokens, order)` next states.
        """
        probabilities = np.full((len(states), len(tokens)), 1 / self._vocabulary_size)
        next_states = np.zeros((*probabilities.shape, len(self._tables) + 1), np.int64)
        for context_length, table in enumerate(self._tables):
            context_ids = states[:, context_length, None]
            ngram_ids = find_keys(table.keys, context_ids * self._vocabulary_size + tokens)
            probabilities *= table.backoff_weights[context_ids]
            probabilities += table.discounted_probabilities[ngram_ids]
            next_states[:, :, context_length + 1] = ngram_ids
        return np.log(probabilities), next_states[:, :, :-1]
