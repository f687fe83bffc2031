"""Builds the training graph of a transcript whose words may have several pronunciations, for CTC or for an HMM."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from khumbu.base.arrays import Array
from khumbu.losses.graph import TrainingGraph

WordPronunciations = Sequence[Sequence[Sequence[int]]]
"""For each word of a transcript, the token sequence of each of its pronunciations."""
_BLANK_ID = 0


class _TokenGraph(NamedTuple):
    """An acyclic graph with one token per node. Node 0 is the start, and consumes no frame."""

    tokens: list[int]
    predecessors: list[list[int]]
    final_nodes: list[int]


def _build_token_graph(words: WordPronunciations, start_token: int, has_optional_silence: bool) -> _TokenGraph:
    """Return the graph of all pronunciations. With `has_optional_silence`, `start_token` may surround each word."""
    tokens = [start_token]
    predecessors: list[list[int]] = [[]]

    def add_node(token: int, previous_nodes: list[int]) -> int:
        tokens.append(token)
        predecessors.append(previous_nodes)
        return len(tokens) - 1

    def add_word_boundary(word_end_nodes: list[int]) -> list[int]:
        if has_optional_silence:
            return [*word_end_nodes, add_node(start_token, word_end_nodes)]
        return word_end_nodes

    boundary_nodes = add_word_boundary([0])
    for pronunciations in words:
        word_end_nodes = []
        for pronunciation in pronunciations:
            previous_nodes = boundary_nodes
            for token in pronunciation:
                previous_nodes = [add_node(token, previous_nodes)]
            word_end_nodes += previous_nodes
        boundary_nodes = add_word_boundary(word_end_nodes)
    return _TokenGraph(tokens, predecessors, boundary_nodes)


def _make_training_graph(arcs: list[tuple[int, int, int]], state_count: int, final_states: list[int]) -> TrainingGraph:
    """Return an unweighted graph from `(source, destination, label)` arcs."""
    sources, destinations, labels = np.array(arcs, np.uint32).T.copy()
    final_weights = np.full(state_count, -np.inf)
    final_weights[final_states] = 0
    return TrainingGraph(sources, destinations, labels, np.zeros(len(arcs)), final_weights)


def build_ctc_graph(words: WordPronunciations) -> TrainingGraph:
    """Return the graph of all CTC alignments of `words`. Its labels are tokens.

    State `2 * node` is the blank after a node of the token graph, and state `2 * node - 1` is its token.
    """
    graph = _build_token_graph(words, _BLANK_ID, has_optional_silence=False)
    arcs = [(0, 0, _BLANK_ID)]
    for node, token in enumerate(graph.tokens[1:], 1):
        token_state = 2 * node - 1
        blank_state = 2 * node
        arcs.append((token_state, token_state, token))
        arcs.append((token_state, blank_state, _BLANK_ID))
        arcs.append((blank_state, blank_state, _BLANK_ID))
        for predecessor in graph.predecessors[node]:
            arcs.append((2 * predecessor, token_state, token))
            if predecessor and graph.tokens[predecessor] != token:
                arcs.append((2 * predecessor - 1, token_state, token))
    final_states = [2 * node for node in graph.final_nodes] + [2 * node - 1 for node in graph.final_nodes if node]
    return _make_training_graph(arcs, 2 * len(graph.tokens) - 1, final_states)


def build_hmm_graph(words: WordPronunciations, unit_table: Array, silence_id: int) -> TrainingGraph:
    """Return the graph of all HMM alignments of `words`, with optional silence. Its labels are HMM states.

    `unit_table[previous_token, token]` is a unit u, whose first frame has the label `2 * u`, and each further frame
    `2 * u + 1`. A node of the token graph has one graph state for each of its predecessors.
    """
    graph = _build_token_graph(words, silence_id, has_optional_silence=True)
    states_by_node = [[0]]
    state_count = 1
    arcs = []
    for token, predecessors in zip(graph.tokens[1:], graph.predecessors[1:], strict=True):
        states = range(state_count, state_count + len(predecessors))
        for state, predecessor in zip(states, predecessors, strict=True):
            entry_label = 2 * unit_table.item(graph.tokens[predecessor], token)
            arcs.append((state, state, entry_label + 1))
            arcs += [(source, state, entry_label) for source in states_by_node[predecessor]]
        states_by_node.append(list(states))
        state_count += len(predecessors)
    final_states = [state for node in graph.final_nodes for state in states_by_node[node]]
    return _make_training_graph(arcs, state_count, final_states)
