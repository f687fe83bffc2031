"""Numba kernels that extend a beam along the pronunciation tree, recombine it and prune it, in linear time.

A prefix is a sequence of tokens, each of which may close a word. The hypothesis then returns to the tree's root.
"""

from typing import NamedTuple

import numpy as np

from khumbu.base.arrays import Array
from khumbu.base.jit import compile_kernel, to_int64
from khumbu.lm.automaton import advance_state
from khumbu.lm.id_table import IdTable, find_id, get_or_add_id, make_id_table
from khumbu.search.beam_state import (
    NO_TOKEN,
    PREFIX_FIELDS,
    BeamParameters,
    BeamState,
    Record,
    append_emission,
    extend_hash,
    extend_prefix,
    shift_context,
)
from khumbu.search.lexicon import NO_WORD, ROOT_NODE, LexiconScorer
from khumbu.search.scorers import score_token
from khumbu.search.word_lattice import append_merge_node

_LEXICON_STATE_FIELDS = [
    ("fusion_score", "f8"),  # The weighted score of the complete words, plus the look-ahead of `tree_node`.
    ("word_hash", "i8"),  # A hash of the complete words.
    ("lm_state", "i4"),
    ("hotword_state", "i4"),
    ("tree_node", "i4"),
    ("last_word", "i4"),  # The word that the last token closes, or `NO_WORD`.
]
LEXICON_HYPOTHESIS_DTYPE = np.dtype([*PREFIX_FIELDS, *_LEXICON_STATE_FIELDS], align=True)
LEXICON_CANDIDATE_DTYPE = np.dtype(
    [
        ("score", "f8"),  # `acoustic_score` plus `fusion_score`.
        ("acoustic_score", "f8"),
        ("prefix_hash", "i8"),
        ("context", "i8"),
        ("source_index", "i4"),  # The index in the beam of the hypothesis that the candidate continues.
        ("emission_index", "i4"),  # The last emission before `token`.
        ("token", "i4"),  # The appended token, or `NO_TOKEN` if the prefix is unchanged.
        ("log_prob", "f4"),  # The log-probability of `token`.
        ("group", "i4"),  # The id that the candidates with the same search state share.
        ("beam_index", "i4"),  # The candidate's index in the new beam, or -1.
        *_LEXICON_STATE_FIELDS,
    ],
    align=True,
)
CANDIDATES_PER_HYPOTHESIS = 4
"""The capacity of the candidate buffer, relative to the beam size. When it is full, its worse half is pruned."""
_LATTICE_MARGIN = 10
"""A recombined hypothesis is recorded in the lattice if it scores at most this far below the surviving one."""
_ADAPTIVE_MARGIN = 0.5
"""After a frame that fills the beam, the margin is the beam's score range plus this (Kaldi's `beam_delta`)."""


class LexiconState(NamedTuple):
    """The scorer of a lexicon search, and its scratch buffers, which have one row for each utterance."""

    scorer: LexiconScorer
    recombine: bool
    prefix_tables: IdTable
    """Maps the `prefix_hash` of each hypothesis to its index in the beam."""
    group_tables: IdTable
    """Maps a hash of a candidate's search state to its `group`."""
    best_candidates: Array
    """The index of the best candidate of each group."""
    scores: Array


def _make_id_tables(batch_size: int, capacity: int) -> IdTable:
    return IdTable(*(np.tile(array, (batch_size, 1)) for array in make_id_table(capacity)))


def make_lexicon_state(scorer: LexiconScorer, batch_size: int, beam_size: int, recombine: bool) -> LexiconState:
    """Allocate the buffers for `batch_size` utterances."""
    candidate_capacity = CANDIDATES_PER_HYPOTHESIS * beam_size
    return LexiconState(
        scorer,
        recombine,
        prefix_tables=_make_id_tables(batch_size, 2 * beam_size),  # A low load factor speeds up failing lookups.
        group_tables=_make_id_tables(batch_size, candidate_capacity),
        best_candidates=np.empty((batch_size, candidate_capacity), np.int32),
        scores=np.empty((batch_size, candidate_capacity)),
    )


@compile_kernel
def _get_table(tables: IdTable, row: int) -> IdTable:
    return IdTable(tables.slots[row], tables.keys[row], tables.key_count[row])


@compile_kernel
def _clear_table(tables: IdTable, row: int) -> IdTable:
    """Empty the table of utterance `row`, and return it."""
    table = _get_table(tables, row)
    table.slots[:] = 0
    table.key_count[0] = 0
    return table


@compile_kernel
def build_prefix_table(lexicon: LexiconState, row: int, beam: Array) -> IdTable:
    """Fill and return the table that maps the `prefix_hash` of each hypothesis of `beam` to its index."""
    table = _clear_table(lexicon.prefix_tables, row)
    for hypothesis in beam:
        get_or_add_id(table, hypothesis.prefix_hash)
    return table


@compile_kernel
def _select_score(scores: Array, rank: int) -> float:
    """Return the element of `scores` with the 0-based descending `rank`, by quickselect. `scores` is permuted."""
    first = 0
    last = len(scores) - 1
    while first < last:
        pivot = scores[(first + last) // 2]
        left = first
        right = last
        while left <= right:
            while scores[left] > pivot:
                left += 1
            while scores[right] < pivot:
                right -= 1
            if left <= right:
                scores[left], scores[right] = scores[right], scores[left]
                left += 1
                right -= 1
        if rank <= right:
            last = right
        elif rank >= left:
            first = left
        else:
            break
    return scores[rank]


@compile_kernel
def _find_cutoff(scores: Array, max_count: int) -> tuple[float, int]:
    """Return the lowest of the `max_count` highest `scores`, and how many of those equal it."""
    if len(scores) <= max_count:
        return -np.inf, max_count
    cutoff = _select_score(scores, max_count - 1)
    tie_count = 0
    for score in scores[:max_count]:
        tie_count += score == cutoff
    return cutoff, tie_count


@compile_kernel
def _prune_worse_half(candidates: Array, scores: Array) -> float:
    """Move the better half of `candidates` to its start, and return the lowest score of that half."""
    for index in range(len(candidates)):
        scores[index] = candidates[index].score
    cutoff, tie_count = _find_cutoff(scores, len(candidates) // 2)
    kept_count = 0
    for candidate in candidates:
        if candidate.score > cutoff or (candidate.score == cutoff and tie_count > 0):
            tie_count -= candidate.score == cutoff
            candidates[kept_count] = candidate
            kept_count += 1
    return cutoff


@compile_kernel
def _copy_lexicon_state(source: Record, target: Record) -> None:
    target.fusion_score = source.fusion_score
    target.word_hash = source.word_hash
    target.lm_state = source.lm_state
    target.hotword_state = source.hotword_state
    target.tree_node = source.tree_node
    target.last_word = source.last_word


@compile_kernel
def _initialize_candidate(candidate: Record, source: Record, source_index: int) -> None:
    """Make `candidate` the unchanged prefix of the hypothesis `source`."""
    _copy_lexicon_state(source, candidate)
    candidate.score = source.total_log_prob + source.fusion_score
    candidate.acoustic_score = source.total_log_prob
    candidate.prefix_hash = source.prefix_hash
    candidate.context = source.context
    candidate.source_index = source_index
    candidate.emission_index = source.emission_index
    candidate.token = NO_TOKEN


@compile_kernel
def _compute_margin(beam: Array, parameters: BeamParameters) -> tuple[float, int]:
    """Return the pruning margin for the frame after `beam`, and the index of the best hypothesis."""
    best_index = 0
    max_score = -np.inf
    min_score = np.inf
    for index, hypothesis in enumerate(beam):
        score = hypothesis.total_log_prob + hypothesis.fusion_score
        min_score = min(min_score, score)
        if score > max_score:
            max_score = score
            best_index = index
    if len(beam) < parameters.beam_size:
        return parameters.hypothesis_margin, best_index
    return min(parameters.hypothesis_margin, max_score - min_score + _ADAPTIVE_MARGIN), best_index


@compile_kernel
def _collect_candidates(
    state: BeamState, row: int, log_probs: Array, offset: int, parameters: BeamParameters, lexicon: LexiconState
) -> tuple[int, float]:
    """Write the updated prefixes and their new extensions to `state.candidates[row]`.

    Return their number, and the final pruning threshold, which earlier candidates may be below.
    """
    scorer = lexicon.scorer
    tree = scorer.tree
    candidates = state.candidates[row]
    beam = state.hypotheses[row, : state.hypothesis_counts[row]]
    prefix_table = _get_table(lexicon.prefix_tables, row)
    vocabulary_size = log_probs.shape[1]
    margin, best_index = _compute_margin(beam, parameters)

    candidate_count = 0
    threshold = -np.inf
    for index in range(len(beam)):
        candidate = candidates[candidate_count]
        _initialize_candidate(candidate, state.hypotheses[row, parameters.beam_size + index], index)
        if candidate.score > threshold:
            threshold = max(threshold, candidate.score - margin)
            candidate_count += 1

    for signed_index in range(best_index - len(beam), best_index):  # The best comes first, to raise the threshold.
        index = signed_index + len(beam) if signed_index < 0 else signed_index
        hypothesis = beam[index]
        frame_log_probs = log_probs[offset if parameters.is_ctc else offset + index]
        if frame_log_probs[parameters.blank_id] > parameters.blank_skip_log_prob:
            continue
        shifted_context = shift_context(hypothesis.context, vocabulary_size + 1, parameters.context_count)
        node = hypothesis.tree_node
        prefix_score = hypothesis.fusion_score
        if node != ROOT_NODE:
            prefix_score -= scorer.lookahead_scores[node, 1]
        first_child = to_int64(tree.child_offsets[node])
        if node == ROOT_NODE and scorer.silence_id >= 0 and hypothesis.last_token != scorer.silence_id:
            first_child = ROOT_NODE  # The root precedes its children, and silence is its self-loop.

        for child in range(first_child, tree.child_offsets[node + 1]):
            token = scorer.silence_id if child == ROOT_NODE else tree.tokens[child]
            needs_blank = parameters.is_ctc and token == hypothesis.last_token
            prefix_log_prob = hypothesis.blank_log_prob if needs_blank else hypothesis.total_log_prob
            acoustic_score = prefix_log_prob + frame_log_probs[token]
            best_word_score = 0.0 if child == ROOT_NODE else scorer.lookahead_scores[child, 0]
            if not acoustic_score + prefix_score + best_word_score > threshold:
                continue

            # The first iteration closes no word, and each further one closes one of the homophones at `child`.
            for word_position in range(tree.word_offsets[child] - 1, tree.word_offsets[child + 1]):
                lm_state = to_int64(hypothesis.lm_state)
                hotword_state = to_int64(hypothesis.hotword_state)
                if word_position < tree.word_offsets[child]:
                    word = NO_WORD
                    fusion_score = prefix_score + (0.0 if child == ROOT_NODE else scorer.lookahead_scores[child, 1])
                else:
                    word = to_int64(tree.words[word_position])
                    log10_prob, lm_state = advance_state(scorer.lm, lm_state, scorer.lm_word_ids[word])
                    fusion_score = prefix_score + scorer.lm_scale * log10_prob + scorer.word_scores[word]
                    if scorer.hotword_scorer.weight:
                        hotword_score, hotword_state = score_token(scorer.hotword_scorer, hotword_state, word)
                        fusion_score += hotword_score
                score = acoustic_score + fusion_score
                if not score > threshold:
                    continue
                prefix_hash = extend_hash(hypothesis.prefix_hash, token + vocabulary_size * (word - NO_WORD))
                if find_id(prefix_table, prefix_hash) >= 0:
                    continue

                candidate = candidates[candidate_count]
                candidate.score = score
                candidate.acoustic_score = acoustic_score
                candidate.prefix_hash = prefix_hash
                candidate.context = shifted_context + token
                candidate.source_index = index
                candidate.emission_index = hypothesis.emission_index
                candidate.token = token
                candidate.log_prob = frame_log_probs[token]
                candidate.fusion_score = fusion_score
                candidate.word_hash = (
                    hypothesis.word_hash if word == NO_WORD else extend_hash(hypothesis.word_hash, word)
                )
                candidate.lm_state = lm_state
                candidate.hotword_state = hotword_state
                candidate.tree_node = child if word == NO_WORD else ROOT_NODE
                candidate.last_word = word
                candidate_count += 1
                threshold = max(threshold, score - margin)
                if candidate_count == len(candidates):
                    threshold = max(threshold, _prune_worse_half(candidates, lexicon.scores[row]))
                    candidate_count //= 2
    return candidate_count, threshold


@compile_kernel
def _group_candidates(candidates: Array, threshold: float, lexicon: LexiconState, row: int) -> int:
    """Set each candidate's `group`, or -1 if it is below `threshold`, and `best_candidates`. Return the group count."""
    table = _clear_table(lexicon.group_tables, row)
    best_candidates = lexicon.best_candidates[row]
    group_count = 0
    for index, candidate in enumerate(candidates):
        candidate.beam_index = -1
        candidate.group = -1
        if candidate.score < threshold:
            continue
        key = candidate.prefix_hash
        if lexicon.recombine:
            key = extend_hash(candidate.context, 0)
            for field in candidate.lm_state, candidate.tree_node, candidate.hotword_state:
                key = extend_hash(key, to_int64(field))
        candidate.group = get_or_add_id(table, key)
        if candidate.group == group_count:
            best_candidates[group_count] = index
            group_count += 1
        elif candidate.score > candidates[best_candidates[candidate.group]].score:
            best_candidates[candidate.group] = index
    return group_count


@compile_kernel
def _record_candidate(state: BeamState, row: int, candidate: Record) -> int:
    """Append the token of `candidate` to the lattice, if it has one, and return the candidate's last node."""
    if candidate.token == NO_TOKEN:
        return candidate.emission_index
    node_index = append_emission(state, row, candidate.emission_index, candidate.token, candidate.log_prob)
    state.emissions[row, node_index].word = candidate.last_word
    return node_index


@compile_kernel
def extend_lexicon_beam(
    state: BeamState, row: int, log_probs: Array, offset: int, parameters: BeamParameters, lexicon: LexiconState
) -> None:
    """Replace the beam with the best of its updated prefixes and their extensions in the lexicon, in any order.

    Of the candidates with the same search state, only the best one survives. The others become lattice alternatives.
    """
    candidate_count, threshold = _collect_candidates(state, row, log_probs, offset, parameters, lexicon)
    candidates = state.candidates[row, :candidate_count]
    group_count = _group_candidates(candidates, threshold, lexicon, row)
    best_candidates = lexicon.best_candidates[row, :group_count]
    if group_count == 0:  # No candidate has a finite score, so the frame is skipped.
        return
    scores = lexicon.scores[row, :group_count]
    for group, index in enumerate(best_candidates):
        scores[group] = candidates[index].score
    cutoff, tie_count = _find_cutoff(scores, parameters.beam_size)

    hypothesis_count = 0
    for index in best_candidates:
        candidate = candidates[index]
        if candidate.score > cutoff or (candidate.score == cutoff and tie_count > 0):
            tie_count -= candidate.score == cutoff
            state.hypotheses[row, hypothesis_count] = state.hypotheses[
                row, parameters.beam_size + candidate.source_index
            ]
            hypothesis = state.hypotheses[row, hypothesis_count]
            hypothesis.emission_index = _record_candidate(state, row, candidate)
            if candidate.token != NO_TOKEN:
                extend_prefix(
                    hypothesis, candidate.token, candidate.acoustic_score, candidate.prefix_hash, candidate.context
                )
                _copy_lexicon_state(candidate, hypothesis)
            candidate.beam_index = hypothesis_count
            hypothesis_count += 1
    state.hypothesis_counts[row] = hypothesis_count

    merge_count = 0
    for candidate in candidates:
        if candidate.group < 0 or merge_count == parameters.beam_size:
            continue
        survivor = candidates[best_candidates[candidate.group]]
        score_delta = candidate.score - survivor.score
        if survivor.beam_index >= 0 and candidate.word_hash != survivor.word_hash and score_delta > -_LATTICE_MARGIN:
            alternative_index = _record_candidate(state, row, candidate)
            acoustic_delta = candidate.acoustic_score - survivor.acoustic_score
            append_merge_node(state, row, survivor.beam_index, alternative_index, score_delta, acoustic_delta)
            merge_count += 1
