"""The lattice of a lexicon search: its nodes, its garbage collection, and n-best extraction.

`BeamState.emissions` contains the nodes. A node is either an emitted token, or a merge node, which links a hypothesis
to a worse one that it was recombined with. All links point to lower indices.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from khumbu.base.arrays import Array
from khumbu.base.jit import compile_kernel, to_int64
from khumbu.lm.automaton import advance_state
from khumbu.lm.ngram import EOS_ID
from khumbu.search.beam_state import EMISSION_DTYPE, NO_TOKEN, BeamState, append_emission
from khumbu.search.hypothesis import Hypothesis
from khumbu.search.lexicon import NO_WORD, ROOT_NODE, LexiconScorer
from khumbu.search.scorers import score_token

LATTICE_NODE_DTYPE = np.dtype(
    [
        *EMISSION_DTYPE.descr,  # `token` is `NO_TOKEN` in a merge node.
        ("word", "i4"),  # The word that `token` closes, or `NO_WORD`.
        ("alternative_index", "i4"),  # In a merge node, the last node of the worse hypothesis.
        ("score_delta", "f4"),  # In a merge node, the score of the worse hypothesis minus that of the better one.
        ("acoustic_delta", "f4"),
        ("new_index", "i4"),  # Used by garbage collection.
    ]
)
NODES_PER_HYPOTHESIS = 4
"""The most nodes that a frame adds, relative to the beam size: a moved timestamp, an extension, and two for a merge."""
_MAX_PATHS_PER_HYPOTHESIS = 30
"""Bounds the time of n-best extraction, in which many paths may have the same words."""


@compile_kernel
def append_merge_node(
    state: BeamState, row: int, beam_index: int, alternative_index: int, score_delta: float, acoustic_delta: float
) -> None:
    """Record the path that ends at node `alternative_index` as an alternative history of hypothesis `beam_index`."""
    hypothesis = state.hypotheses[row, beam_index]
    hypothesis.emission_index = append_emission(state, row, hypothesis.emission_index, NO_TOKEN, 0.0)
    node = state.emissions[row, hypothesis.emission_index]
    node.word = NO_WORD
    node.alternative_index = alternative_index
    node.score_delta = score_delta
    node.acoustic_delta = acoustic_delta


@compile_kernel
def _collect_garbage(nodes: Array, beam: Array) -> int:
    """Remove the `nodes` that no hypothesis of `beam` reaches (mark and compact), and return the remaining count."""
    for node in nodes:
        node.new_index = -1
    for hypothesis in beam:
        if hypothesis.emission_index >= 0:
            nodes[hypothesis.emission_index].new_index = 0
    for node in nodes[::-1]:
        if node.new_index >= 0:
            if node.previous_index >= 0:
                nodes[node.previous_index].new_index = 0
            if node.token == NO_TOKEN and node.alternative_index >= 0:
                nodes[node.alternative_index].new_index = 0

    live_count = 0
    for node in nodes:
        if node.new_index >= 0:
            node.new_index = live_count
            live_count += 1
            if node.previous_index >= 0:
                node.previous_index = nodes[node.previous_index].new_index
            if node.token == NO_TOKEN and node.alternative_index >= 0:
                node.alternative_index = nodes[node.alternative_index].new_index
    for hypothesis in beam:
        if hypothesis.emission_index >= 0:
            hypothesis.emission_index = nodes[hypothesis.emission_index].new_index
    for node in nodes:
        if node.new_index >= 0:
            nodes[node.new_index] = node
    return live_count


@compile_kernel
def reserve_lattice_frame(state: BeamState, row: int, beam_size: int) -> bool:
    """Make space for one frame of utterance `row` by garbage collection. Return False if the buffer must grow first."""
    capacity = state.emissions.shape[1]
    if state.emission_counts[row] + NODES_PER_HYPOTHESIS * beam_size <= capacity:
        return True
    nodes = state.emissions[row, : state.emission_counts[row]]
    state.emission_counts[row] = _collect_garbage(nodes, state.hypotheses[row, : state.hypothesis_counts[row]])
    return state.emission_counts[row] <= capacity // 2


@compile_kernel
def reserve_lattice_frames(state: BeamState, beam_size: int) -> bool:
    """Apply `reserve_lattice_frame` to all utterances, and return whether it succeeded for each."""
    has_space = True
    for row in range(len(state.emissions)):
        has_space &= reserve_lattice_frame(state, row, beam_size)
    return has_space


@compile_kernel
def _compute_final_scores(beam: Array, scorer: LexiconScorer, scores: Array) -> None:
    """Write each hypothesis's score at the end of the utterance to `scores`."""
    for index, hypothesis in enumerate(beam):
        eos_log10_prob = advance_state(scorer.lm, to_int64(hypothesis.lm_state), to_int64(EOS_ID))[0]
        scores[index] = hypothesis.total_log_prob + hypothesis.fusion_score + scorer.lm_scale * eos_log10_prob
        if scorer.hotword_scorer.weight:
            end_word = len(scorer.word_scores)
            scores[index] += score_token(scorer.hotword_scorer, to_int64(hypothesis.hotword_state), end_word)[0]


@compile_kernel
def _backtrace_nodes(nodes: Array, node_index: int, index_buffer: Array) -> int:
    """Write the indices of the best path to `node_index` to the end of `index_buffer`, and return their offset."""
    position = len(index_buffer)
    while node_index >= 0:
        position -= 1
        index_buffer[position] = node_index
        node_index = nodes[node_index].previous_index
    return position


class _Path(NamedTuple):
    """The best path to node `node_index`, followed by the nodes `suffix`. Tuple order is best first."""

    cost: float
    serial_number: int
    acoustic_score: float
    node_index: int
    suffix: Array


def _build_hypothesis(path: _Path, nodes: Array, text: str, silence_id: int, frame_count: int) -> Hypothesis:
    """Convert the `nodes` of `path`, omitting silence and an incomplete last word.

    In a search with a `silence_id`, a token lasts until the next one starts.
    """
    emissions = nodes[nodes["token"] != NO_TOKEN]
    last_frames = emissions["frame_index"]
    if silence_id >= 0:
        last_frames = np.append(last_frames, frame_count)[1:] - 1
    is_phone = emissions["token"] != silence_id
    phones = emissions[is_phone]
    last_frames = last_frames[is_phone]
    word_ends = np.flatnonzero(phones["word"] != NO_WORD).tolist()
    word_starts = [0, *(word_end + 1 for word_end in word_ends)]
    token_count = word_starts.pop()
    return Hypothesis(
        text=text,
        tokens=phones["token"][:token_count].tolist(),
        first_frames=phones["frame_index"][:token_count].tolist(),
        log_probs=phones["log_prob"][:token_count].tolist(),
        acoustic_score=path.acoustic_score,
        score=-path.cost,
        last_frames=last_frames[:token_count].tolist() if silence_id >= 0 else None,
        word_spans=list(zip(word_starts, word_ends, strict=True)),
        last_speech_frame=int(last_frames[-1]) if len(phones) else None,
    )


def _list_final_paths(beam: Array, scorer: LexiconScorer, max_count: int) -> list[_Path]:
    """Return the best hypotheses of `beam` that end at a word boundary, or the best of all if none does, best first."""
    is_complete = beam["tree_node"] == ROOT_NODE
    if is_complete.any():
        beam = beam[is_complete]
    scores = np.empty(len(beam))
    _compute_final_scores(beam, scorer, scores)
    order = np.argsort(-scores, kind="stable")[:max_count]
    fields = zip(scores[order].tolist(), beam[["total_log_prob", "emission_index"]][order].tolist(), strict=True)
    empty_suffix = np.zeros(0, np.int64)
    return [
        _Path(-score, rank, acoustic_score, node_index, empty_suffix)
        for rank, (score, (acoustic_score, node_index)) in enumerate(fields)
    ]


def extract_nbest(
    state: BeamState, row: int, scorer: LexiconScorer, words: Sequence[str], hypothesis_count: int
) -> list[Hypothesis]:
    """Return up to `hypothesis_count` hypotheses of utterance `row` with distinct texts, best first.

    Each further path differs from an earlier one by taking the alternative of one more merge node (Eppstein 1998).
    """
    nodes = state.emissions[row, : state.emission_counts[row]]
    beam = state.hypotheses[row, : state.hypothesis_counts[row]]
    max_path_count = _MAX_PATHS_PER_HYPOTHESIS * hypothesis_count
    heap = _list_final_paths(beam, scorer, max_path_count)
    serial_number = len(heap)
    index_buffer = np.empty(len(nodes), np.int64)
    hypotheses: dict[str, Hypothesis] = {}
    for _ in range(max_path_count):
        if not heap:
            break
        path = heapq.heappop(heap)
        prefix = index_buffer[_backtrace_nodes(nodes, path.node_index, index_buffer) :]
        node_indices = np.concatenate([prefix, path.suffix])
        path_words = nodes["word"][node_indices]
        text = " ".join(words[word] for word in path_words[path_words != NO_WORD].tolist())
        if text in hypotheses:
            continue
        hypotheses[text] = _build_hypothesis(
            path, nodes[node_indices], text, scorer.silence_id, state.frame_counts[row]
        )
        if len(hypotheses) == hypothesis_count:
            break
        positions = np.flatnonzero(nodes["token"][prefix] == NO_TOKEN)
        merges = nodes[["alternative_index", "score_delta", "acoustic_delta"]][prefix[positions]].tolist()
        for position, (node_index, score_delta, acoustic_delta) in zip(positions.tolist(), merges, strict=True):
            acoustic_score = path.acoustic_score + acoustic_delta
            suffix = node_indices[position + 1 :]
            heapq.heappush(heap, _Path(path.cost - score_delta, serial_number, acoustic_score, node_index, suffix))
            serial_number += 1
    return list(hypotheses.values())
