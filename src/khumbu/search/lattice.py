"""A lattice stored in NumPy arrays, and its oracle word error count."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from khumbu.base.arrays import Array
from khumbu.base.jit import compile_kernel, pack_strings, to_int64

_SPACE_BYTE = ord(" ")
_INFINITE_COST = 1 << 20


class Lattice(NamedTuple):
    """A topologically sorted lattice. The first five fields are `(arcs,)`, sorted by source state.

    Every arc leads to a higher state. Paths run from state 0 to the last state, with one arc per frame.
    """

    source_states: Array
    target_states: Array
    tokens: Array
    """The token that each arc emits, or 0."""
    scores: Array
    graph_scores: Array
    """The decoding graph's contribution to `scores`."""
    outputs: Array
    """The output labels of all arcs: word ids, or token ids if the graph has no words."""
    output_offsets: Array
    """The output labels of arc a are `outputs[output_offsets[a]:output_offsets[a + 1]]`."""

    @property
    def state_count(self) -> int:
        return int(self.target_states.max(initial=0)) + 1


@compile_kernel
def _advance_edit_distances(costs: Array, byte: int, reference_bytes: Array, word_offsets: Array) -> None:
    """Update the word-level Levenshtein `costs` in place for the next `byte` of the hypothesis.

    `costs` is the concatenation of three arrays:

    - `boundary_costs[n]`: the hypothesis is between words, and n reference words are consumed.
    - `error_costs[n]`: it is inside a word that is already counted as an error, and n reference words are consumed.
    - `match_costs[p]`: it is inside a word that matches a reference word up to `reference_bytes[p]`.
    """
    word_count = len(word_offsets) - 1
    boundary_costs = costs[: word_count + 1]
    error_costs = costs[word_count + 1 : 2 * word_count + 2]
    match_costs = costs[2 * word_count + 2 :]
    if byte == _SPACE_BYTE:
        for word_index in range(word_count + 1):
            boundary_costs[word_index] = min(boundary_costs[word_index], error_costs[word_index])
            if word_index:
                match_cost = match_costs[word_offsets[word_index] - 1]
                deletion_cost = boundary_costs[word_index - 1] + 1
                boundary_costs[word_index] = min(boundary_costs[word_index], match_cost, deletion_cost)
        error_costs[:] = _INFINITE_COST
        match_costs[:] = _INFINITE_COST
        return
    for word_index in range(word_count):
        word_start = word_offsets[word_index]
        for position in range(word_offsets[word_index + 1] - 1, word_start - 1, -1):
            previous_cost = match_costs[position - 1] if position > word_start else boundary_costs[word_index]
            match_costs[position] = previous_cost if reference_bytes[position] == byte else _INFINITE_COST
    for word_index in range(word_count + 1):
        insertion_cost = boundary_costs[word_index] + 1
        substitution_cost = boundary_costs[word_index - 1] + 1 if word_index else _INFINITE_COST
        error_costs[word_index] = min(error_costs[word_index], insertion_cost, substitution_cost)
    boundary_costs[:] = _INFINITE_COST


@compile_kernel
def _compute_min_edit_distance(
    lattice: Lattice,
    symbol_bytes: Array,
    symbol_offsets: Array,
    reference_bytes: Array,
    word_offsets: Array,
    costs: Array,
) -> int:
    """Return the minimum word-level Levenshtein distance between the reference and any path of `lattice`.

    `costs` is filled with `_INFINITE_COST`, and has one row for each state followed by a scratch row.
    """
    arc_costs = costs[-1]
    costs[0, 0] = 0
    _advance_edit_distances(costs[0], _SPACE_BYTE, reference_bytes, word_offsets)
    for arc in range(len(lattice.source_states)):
        source_state = lattice.source_states[arc]
        target_state = lattice.target_states[arc]
        for index in range(len(arc_costs)):
            arc_costs[index] = costs[source_state, index]
        for label in lattice.outputs[lattice.output_offsets[arc] : lattice.output_offsets[arc + 1]]:
            for byte in symbol_bytes[symbol_offsets[label] : symbol_offsets[label + 1]]:
                _advance_edit_distances(arc_costs, to_int64(byte), reference_bytes, word_offsets)
        for index in range(len(arc_costs)):
            costs[target_state, index] = min(costs[target_state, index], arc_costs[index])
    final_costs = costs[-2]
    _advance_edit_distances(final_costs, _SPACE_BYTE, reference_bytes, word_offsets)
    return final_costs[len(word_offsets) - 1]


def count_oracle_errors(lattices: Sequence[Lattice], output_strings: Sequence[str], references: Sequence[str]) -> int:
    """Return the sum over `lattices` of the minimum word error count of any path.

    `output_strings` maps each output label to its text.
    """
    symbol_bytes, symbol_offsets = pack_strings([text.encode() for text in output_strings])
    error_count = 0
    for lattice, reference in zip(lattices, references, strict=True):
        reference_bytes, word_offsets = pack_strings([word.encode() for word in reference.split()])
        row_length = 2 * len(word_offsets) + len(reference_bytes)
        costs = np.full((lattice.state_count + 1, row_length), _INFINITE_COST, np.int32)
        error_count += int(
            _compute_min_edit_distance(lattice, symbol_bytes, symbol_offsets, reference_bytes, word_offsets, costs)
        )
    return error_count
