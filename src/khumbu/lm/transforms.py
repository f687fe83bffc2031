"""Entropy pruning and linear interpolation of n-gram LMs."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from khumbu.base.arrays import Array
from khumbu.lm.automaton import score_symbols
from khumbu.lm.ngram import ARPA_LOG_ZERO, BOS_ID, EOS_ID, NgramModel, NgramTable, build_ngram

_MIN_RESIDUAL_MASS = 1e-10


class _OrderStatistics(NamedTuple):
    """Linear-scale probabilities of the n-grams of one order."""

    probabilities: Array
    """`(ngram_count,)`: the probability of each n-gram."""
    lower_order_probabilities: Array
    """`(ngram_count,)`: the probability of each n-gram without its first context word."""
    residual_mass: Array
    """`(state_count,)`: 1 minus the sum of `probabilities` over the n-grams that have each state as their context."""
    lower_order_residual_mass: Array
    """`(state_count,)`: the same for `lower_order_probabilities`."""


class _MixtureComponent(NamedTuple):
    model: NgramModel
    weight: float
    merged_to_model_ids: Array
    """The id in `model` of each word of the merged vocabulary, or -1 if it is out of vocabulary."""


def _compute_order_statistics(model: NgramModel, parents: Array, start_node: int, end_node: int) -> _OrderStatistics:
    """Return the statistics of the order whose n-grams are the nodes `[start_node, end_node)`."""
    contexts = parents[start_node:end_node]
    state_count = len(model.automaton.backoff)

    def compute_residual_mass(ngram_probabilities: Array) -> Array:
        return (1 - np.bincount(contexts, ngram_probabilities, state_count)).clip(_MIN_RESIDUAL_MASS)

    probabilities = 10.0 ** model.automaton.weight[start_node:end_node].astype(float)
    lower_order_probabilities = 10.0 ** model.compute_lower_order_scores(parents, start_node, end_node)
    return _OrderStatistics(
        probabilities=probabilities,
        lower_order_probabilities=lower_order_probabilities,
        residual_mass=compute_residual_mass(probabilities),
        lower_order_residual_mass=compute_residual_mass(lower_order_probabilities),
    )


def _build_normalized_ngram(words: list[str], tables: list[NgramTable]) -> NgramModel:
    """Compile `tables`, and recompute the back-off weights so that the distribution of each context sums to 1."""
    model = build_ngram(words, tables)
    backoff_weights = np.zeros_like(model.automaton.backoff)
    parents = model.automaton.compute_parents()
    # The model has a view of `backoff_weights`, so each order uses the weights computed for the lower orders.
    model = replace(model, automaton=model.automaton._replace(backoff=backoff_weights).to_read_only())
    for level in range(1, model.order):
        context_start_node, start_node, end_node = model.level_offsets[level - 1 : level + 2]
        context_nodes = slice(context_start_node, start_node)
        statistics = _compute_order_statistics(model, parents, start_node, end_node)
        mass_ratios = statistics.residual_mass[context_nodes] / statistics.lower_order_residual_mass[context_nodes]
        backoff_weights[context_nodes] = np.log10(mass_ratios)
    return model


def _compute_entropy_increases(model: NgramModel) -> Array:
    """Return the relative entropy, in nats, of pruning each node (Stolcke, 1998), with shape `(node_count,)`.

    The value is infinite for the root and the unigrams. The value of a context is at least that of its extensions, so
    that it is never pruned before them.
    """
    parents = model.automaton.compute_parents()
    node_ranges = list(pairwise(model.level_offsets))
    entropy_increases = np.full(len(parents), np.inf)
    joint_probabilities = np.ones(len(parents))
    joint_probabilities[1 : model.level_offsets[1]] = 10.0 ** model.unigram_log_probs.astype(float)
    joint_probabilities[1 + BOS_ID] = joint_probabilities[1 + EOS_ID]  # <s> occurs as often as </s>.
    for start_node, end_node in node_ranges[1:]:
        contexts = parents[start_node:end_node]
        probabilities, lower_order_probabilities, residual_mass, lower_order_residual_mass = _compute_order_statistics(
            model, parents, start_node, end_node
        )
        residual_mass = residual_mass[contexts]
        lower_order_residual_mass = lower_order_residual_mass[contexts]
        pruned_backoff = (residual_mass + probabilities) / (lower_order_residual_mass + lower_order_probabilities)
        # The KL divergence has a term for the pruned n-gram, and a term for all words that already back off.
        divergences = probabilities * np.log(probabilities / (pruned_backoff * lower_order_probabilities))
        divergences += residual_mass * np.log(residual_mass / lower_order_residual_mass / pruned_backoff)
        entropy_increases[start_node:end_node] = joint_probabilities[contexts] * divergences
        joint_probabilities[start_node:end_node] = joint_probabilities[contexts] * probabilities
    for start_node, end_node in reversed(node_ranges[2:]):
        np.maximum.at(entropy_increases, parents[start_node:end_node], entropy_increases[start_node:end_node])
    return entropy_increases


def prune_ngram(model: NgramModel, max_ngram_count: int) -> NgramModel:
    """Prune `model` to the `max_ngram_count` n-grams whose removal would increase the entropy most (Stolcke, 1998).

    All unigrams are retained, even if there are more than `max_ngram_count`.
    """
    if model.ngram_count <= max_ngram_count or model.order == 1:
        return model
    entropy_increases = _compute_entropy_increases(model)
    retained_node_count = max(max_ngram_count + 1, model.level_offsets[1])  # This includes the root.
    keep_mask = np.zeros(len(entropy_increases), bool)
    keep_mask[np.argsort(-entropy_increases, kind="stable")[:retained_node_count]] = True
    pruned_tables = [
        NgramTable(*(column[keep_mask[start_node:end_node]] for column in table))
        for table, (start_node, end_node) in zip(model.to_tables(), pairwise(model.level_offsets), strict=True)
    ]
    return _build_normalized_ngram(model.words, pruned_tables)


def _compute_conditional_probabilities(model: NgramModel, word_ids: Array) -> Array:
    """Return the probability of the last word given the preceding words, for `(ngram_count, order)` `word_ids`."""
    order = word_ids.shape[1]
    row_offsets = np.arange(0, word_ids.size + 1, order)
    log_probs = np.empty(word_ids.size)
    score_symbols(model.automaton, word_ids.ravel(), row_offsets, 0, log_probs)
    return 10.0 ** log_probs[order - 1 :: order]


def _merge_unique_rows(arrays: list[Array]) -> Array:
    """Return the distinct rows of the 2-D `arrays`, in lexicographic order."""
    rows = np.concatenate(arrays)
    rows = rows[np.lexsort(rows.T[::-1])]
    differs_from_previous = (rows[1:] != rows[:-1]).any(axis=1)
    return rows[np.concatenate([[True], differs_from_previous])]


def interpolate_ngrams(first_model: NgramModel, second_model: NgramModel, first_weight: float) -> NgramModel:
    """Return the linear interpolation `first_weight * first_model + (1 - first_weight) * second_model`.

    The result is exact for the n-grams that either model lists. Other n-grams are approximated by backing off.
    """
    words = list(dict.fromkeys(first_model.words + second_model.words))
    word_to_id = {word: word_id for word_id, word in enumerate(words)}
    max_order = max(first_model.order, second_model.order)
    word_id_arrays_by_order: list[list[Array]] = [[] for _ in range(max_order)]
    components = []
    for model, weight in (first_model, first_weight), (second_model, 1 - first_weight):
        model_to_merged_ids = np.array([word_to_id[word] for word in model.words], np.int32)
        merged_to_model_ids = np.full(len(words), -1, np.int32)
        merged_to_model_ids[model_to_merged_ids] = np.arange(len(model_to_merged_ids))
        components.append(_MixtureComponent(model, weight, merged_to_model_ids))
        for level, table in enumerate(model.to_tables()):
            word_id_arrays_by_order[level].append(model_to_merged_ids[table.word_ids])
    tables = []
    for word_id_arrays in word_id_arrays_by_order:
        word_ids = _merge_unique_rows(word_id_arrays)
        probabilities = np.zeros(len(word_ids))
        for model, weight, merged_to_model_ids in components:
            probabilities += weight * _compute_conditional_probabilities(model, merged_to_model_ids[word_ids])
        log_probs = np.log10(np.maximum(probabilities, 10**ARPA_LOG_ZERO)).astype(np.float32)
        tables.append(NgramTable(word_ids, log_probs, np.zeros_like(log_probs)))
    return _build_normalized_ngram(words, tables)
