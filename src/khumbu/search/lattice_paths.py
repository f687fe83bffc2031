"""N-best extraction from a lattice, with optional whole-lattice n-gram rescoring.

Each state keeps its n best partial paths with distinct keys. If the key is a hash of the output labels, the result is
the exact n-best list. If the key is the LM state, the lattice is composed with the LM on the fly, with exact back-off
and without converting the LM to an FSA.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from khumbu.base.arrays import Array
from khumbu.base.jit import compile_kernel
from khumbu.lm.automaton import BackoffAutomaton, advance_state
from khumbu.lm.ngram import EOS_ID
from khumbu.search.fusion import get_null_lm
from khumbu.search.hypothesis import Hypothesis
from khumbu.search.lattice import Lattice
from khumbu.search.scorers import LN10

_PARTIAL_PATH_DTYPE = np.dtype(
    [
        ("score", "f8"),
        ("key", "i8"),
        ("last_arc", "i4"),
        ("previous_rank", "i4"),  # The rank of the path's prefix at the source state of `last_arc`.
    ]
)
_HASH_MULTIPLIER = -0x61C8864680B583EB
"""2**64 divided by the golden ratio, as a signed 64-bit integer."""


class RescoringParameters(NamedTuple):
    """The n-gram LM and the weights for whole-lattice rescoring."""

    lm: BackoffAutomaton
    start_state: int
    lm_word_ids: Array
    """The LM word id of each output label of the lattice. An empty array disables rescoring."""
    lm_weight: float
    replaced_graph_fraction: float
    """The fraction of `Lattice.graph_scores` that is subtracted from the arc scores."""


@compile_kernel
def _insert_path(paths: Array, path_count: int, score: float, key: int, last_arc: int, previous_rank: int) -> int:
    """Insert into `paths`, which is sorted best first and has unique keys, and return the new `path_count`."""
    rank = path_count
    for index in range(path_count):
        if paths[index].key == key:
            rank = index
            break
    path_count = min(max(path_count, rank + 1), len(paths))
    rank = min(rank, len(paths) - 1)
    if score > paths[rank].score:
        while rank and paths[rank - 1].score < score:
            paths[rank] = paths[rank - 1]
            rank -= 1
        path = paths[rank]
        path.score = score
        path.key = key
        path.last_arc = last_arc
        path.previous_rank = previous_rank
    return path_count


@compile_kernel
def _run_nbest_viterbi(lattice: Lattice, rescoring: RescoringParameters, paths: Array, path_counts: Array) -> None:
    """Fill `(states, n)` `paths` and `(states,)` `path_counts` by n-best Viterbi search in topological order."""
    is_rescoring = len(rescoring.lm_word_ids) > 0
    final_state = len(path_counts) - 1
    path_counts[0] = _insert_path(paths[0], 0, 0.0, rescoring.start_state, -1, -1)
    for arc in range(len(lattice.source_states)):
        source_state = lattice.source_states[arc]
        target_state = lattice.target_states[arc]
        for rank in range(path_counts[source_state]):
            replaced_graph_score = rescoring.replaced_graph_fraction * lattice.graph_scores[arc]
            score = paths[source_state, rank].score + lattice.scores[arc] - replaced_graph_score
            key = paths[source_state, rank].key
            if not is_rescoring and score <= paths[target_state, -1].score:
                break
            for label in lattice.outputs[lattice.output_offsets[arc] : lattice.output_offsets[arc + 1]]:
                if is_rescoring:
                    log10_prob, key = advance_state(rescoring.lm, key, rescoring.lm_word_ids[label])
                    score += rescoring.lm_weight * LN10 * log10_prob
                else:
                    key = (key ^ (key >> 31) ^ label) * _HASH_MULTIPLIER
            if target_state == final_state:
                lm_state = key if is_rescoring else 0
                eos_log10_prob = advance_state(rescoring.lm, lm_state, EOS_ID)[0]
                score += rescoring.lm_weight * LN10 * eos_log10_prob
            path_counts[target_state] = _insert_path(
                paths[target_state], path_counts[target_state], score, key, arc, rank
            )


@compile_kernel
def _backtrace_arcs(lattice: Lattice, paths: Array, rank: int, arc_buffer: Array) -> int:
    """Write the arcs of the complete path with rank `rank` to the end of `arc_buffer`, and return their offset."""
    state = len(paths) - 1
    position = len(arc_buffer)
    while state:
        position -= 1
        arc_buffer[position] = paths[state, rank].last_arc
        rank = paths[state, rank].previous_rank
        state = lattice.source_states[arc_buffer[position]]
    return position


def _build_hypothesis(lattice: Lattice, output_strings: Sequence[str], arcs: Array, score: float) -> Hypothesis:
    """Convert the path with arc indices `arcs` to a `Hypothesis`."""
    offsets = lattice.output_offsets
    output_arcs = arcs[offsets[arcs + 1] > offsets[arcs]].tolist()
    labels = (label for arc in output_arcs for label in lattice.outputs[offsets[arc] : offsets[arc + 1]])
    words = "".join(output_strings[label] for label in labels).split()
    acoustic_scores = lattice.scores[arcs] - lattice.graph_scores[arcs]
    emission_frames = np.flatnonzero(lattice.tokens[arcs])
    return Hypothesis(
        text=" ".join(words),
        tokens=lattice.tokens[arcs[emission_frames]].tolist(),
        first_frames=emission_frames.tolist(),
        log_probs=acoustic_scores[emission_frames].tolist(),
        acoustic_score=float(acoustic_scores.sum()),
        score=score,
    )


def find_nbest_paths(
    lattice: Lattice, output_strings: Sequence[str], max_paths: int, rescoring: RescoringParameters | None = None
) -> list[Hypothesis]:
    """Return up to `max_paths` paths with distinct output sequences, best first.

    `output_strings` maps each output label to its text. With `rescoring`, the paths end in distinct LM states.
    """
    if rescoring is None:
        rescoring = RescoringParameters(get_null_lm().automaton, 0, np.zeros(0, np.int64), 0.0, 0.0)
    state_count = lattice.state_count
    paths = np.zeros((state_count, max_paths), _PARTIAL_PATH_DTYPE)
    paths["score"] = -np.inf
    path_counts = np.zeros(state_count, np.int64)
    _run_nbest_viterbi(lattice, rescoring, paths, path_counts)

    hypotheses = []
    arc_buffer = np.empty(state_count, np.int64)
    for rank in range(path_counts[-1]):
        offset = _backtrace_arcs(lattice, paths, rank, arc_buffer)
        score = float(paths["score"][-1, rank])
        hypotheses.append(_build_hypothesis(lattice, output_strings, arc_buffer[offset:], score))
    return hypotheses
