"""Weighted tries with back-off links, which represent both n-gram LMs and hotword lists.

Nodes are numbered in breadth-first order, and siblings are sorted by label. Node 0 is the root. It has a child for
every symbol: node `1 + symbol`. The first `state_count` nodes are states. The remaining nodes are leaves, and a
transition to a leaf continues at the leaf's suffix.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from khumbu.base.arrays import Array
from khumbu.base.jit import compile_kernel, pack_strings, to_int64


class BackoffAutomaton(NamedTuple):
    """A weighted trie with back-off links, as flat arrays. The field names are the file names of a saved LM."""

    label: Array
    """`(node_count,)`: the symbol on the arc from each node's parent."""
    weight: Array
    """`(node_count,)`: the score of that arc."""
    suffix: Array
    """`(node_count,)`: the node of the longest proper suffix of each node's symbol sequence."""
    first_child: Array
    """`(state_count + 1,)`: the children of `state` are the nodes `[first_child[state], first_child[state + 1])`."""
    backoff: Array
    """`(state_count,)`: the score of backing off from each state to its suffix."""

    def compute_parents(self) -> Array:
        """Return the parent of each node, with shape `(node_count,)`. The parent of the root is 0."""
        parent_states = np.arange(-1, len(self.backoff), dtype=np.int32).clip(0)
        child_counts = np.diff(self.first_child, prepend=0)
        return np.repeat(parent_states, child_counts)

    def to_read_only(self) -> "BackoffAutomaton":
        """Return an automaton of read-only views of these arrays."""
        return BackoffAutomaton(*map(make_read_only_view, self))


def make_read_only_view(array: Array) -> Array:
    """Return a read-only view of `array`.

    Numba recompiles a kernel for each combination of writable and read-only (memory-mapped) arguments. Passing only
    read-only arrays avoids that.
    """
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


@compile_kernel
def find_child(label: Array, first_child: Array, node: int, symbol: int) -> int:
    """Return the child of `node` whose label is `symbol`, or -1 if there is none (branchless binary search)."""
    lower_bound = first_child[node]
    candidate_count = first_child[node + 1] - first_child[node]
    if candidate_count == 0:
        return -1
    while candidate_count > 1:
        half_count = candidate_count >> 1
        lower_bound += half_count * (label[lower_bound + half_count] <= symbol)
        candidate_count -= half_count
    return lower_bound if label[lower_bound] == symbol else -1


@compile_kernel
def _follow_arc(automaton: BackoffAutomaton, state: int, symbol: int) -> tuple[float, int]:
    """Back off from `state` until there is an arc for `symbol`. Return the total score and the arc's target node."""
    backoff_score = 0.0
    while state:
        child = find_child(automaton.label, automaton.first_child, state, symbol)
        if child >= 0:
            return backoff_score + automaton.weight[child], child
        backoff_score += automaton.backoff[state]
        state = automaton.suffix[state]
    return backoff_score + automaton.weight[1 + symbol], 1 + symbol


@compile_kernel
def advance_state(automaton: BackoffAutomaton, state: int, symbol: int) -> tuple[float, int]:
    """Return the score of `symbol` in `state`, including back-off weights, and the next state."""
    score, node = _follow_arc(automaton, to_int64(state), to_int64(symbol))
    next_state = node if node < len(automaton.backoff) else automaton.suffix[node]
    return score, next_state


@compile_kernel
def compute_suffix_links(automaton: BackoffAutomaton, suffix: Array, weight: Array) -> None:
    """Fill `suffix` in breadth-first order, as Aho-Corasick computes failure links.

    Each NaN in `weight` is replaced by the score that backing off gives. `suffix` and `weight` must be writable views
    of `automaton.suffix` and `automaton.weight`.
    """
    suffix[: automaton.first_child[1]] = 0
    for state in range(1, len(automaton.backoff)):
        for node in range(automaton.first_child[state], automaton.first_child[state + 1]):
            score, suffix[node] = _follow_arc(automaton, to_int64(suffix[state]), to_int64(automaton.label[node]))
            if np.isnan(weight[node]):
                weight[node] = automaton.backoff[state] + score


@compile_kernel
def score_symbols(automaton: BackoffAutomaton, symbols: Array, offsets: Array, start_state: int, scores: Array) -> None:
    """Write the score of each symbol to `scores`, which has the same 1-D shape as `symbols`.

    Each sequence `symbols[offsets[i] : offsets[i + 1]]` is scored from `start_state`. A negative symbol is out of
    vocabulary: its score is -inf, and it resets the state to the root.
    """
    for sequence_index in range(len(offsets) - 1):
        state = start_state
        for position in range(offsets[sequence_index], offsets[sequence_index + 1]):
            if symbols[position] < 0:
                scores[position] = -np.inf
                state = 0
            else:
                scores[position], state = advance_state(automaton, state, symbols[position])


class Trie(NamedTuple):
    """An unweighted trie with the node numbering of `BackoffAutomaton`."""

    label: Array
    """`(node_count,)`: the symbol on the arc from each node's parent."""
    first_child: Array
    """`(node_count + 1,)`: the children of `node` are the nodes `[first_child[node], first_child[node + 1])`."""
    parent: Array
    """`(node_count,)`: the parent of each node."""
    level_offsets: list[int]
    """The first node of each depth from 1, followed by `node_count`."""
    terminal_nodes: Array
    """`(string_count,)`: the node at which each string ends."""


def build_byte_trie(strings: Sequence[bytes], alphabet_size: int = 256) -> Trie:
    """Build the trie of `strings`, one level at a time. The root has a child for each of `alphabet_size` symbols."""
    string_bytes, string_offsets = pack_strings(strings)
    string_lengths = np.diff(string_offsets)
    terminal_nodes = np.zeros(len(strings), np.int64)
    active_indices = np.flatnonzero(string_lengths)
    terminal_nodes[active_indices] = 1 + string_bytes[string_offsets[active_indices]].astype(np.int64)
    # The key of a node is `parent * alphabet_size + label`.
    keys_by_level = [np.zeros(1, np.int64), np.arange(alphabet_size)]
    level_offsets = [1, 1 + alphabet_size]
    for depth in range(1, string_lengths.max(initial=0)):
        active_indices = active_indices[string_lengths[active_indices] > depth]
        next_symbols = string_bytes[string_offsets[active_indices] + depth]
        child_keys = terminal_nodes[active_indices] * alphabet_size + next_symbols
        level_keys, indices_in_level = np.unique(child_keys, return_inverse=True)
        terminal_nodes[active_indices] = level_offsets[-1] + indices_in_level
        keys_by_level.append(level_keys)
        level_offsets.append(level_offsets[-1] + len(level_keys))
    parent, label = np.divmod(np.concatenate(keys_by_level), alphabet_size)
    first_child = 1 + np.searchsorted(parent[1:], np.arange(len(parent) + 1))
    return Trie(label.astype(np.int32), first_child.astype(np.int32), parent, level_offsets, terminal_nodes)
