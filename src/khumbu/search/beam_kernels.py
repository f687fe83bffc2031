"""Numba kernels of prefix beam search (Hannun et al., arXiv 1408.2873), for CTC, the transducer and the HMM.

A transducer that emits at most one token per frame differs from CTC in two ways only: repeated tokens are not merged,
and each hypothesis has a separate row of log-probabilities. So `advance_frame` implements both. An HMM is a
transducer whose blank is the self-loop of the current unit.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from khumbu.base.arrays import Array
from khumbu.base.jit import compile_kernel, to_int64
from khumbu.lm.id_table import find_id
from khumbu.ops.scalar import log_add
from khumbu.search.beam_state import (
    NO_TOKEN,
    BeamParameters,
    BeamState,
    append_emission,
    extend_hash,
    extend_prefix,
    shift_context,
)
from khumbu.search.lexicon_kernels import LexiconState, build_prefix_table, extend_lexicon_beam
from khumbu.search.scorers import (
    FusionScorers,
    compute_final_fusion_score,
    extend_scorer_state,
    is_word_start,
    precompute_word_end,
)


def _compile_inline_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile `function` into its caller, because passing the scorers' many arrays costs as much as a small beam."""
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "forceinline": True, "_nrt": False}
    return numba.njit(**options)(function)


@compile_kernel
def _insert_candidate(
    candidates: Array, candidate_count: int, score: float, acoustic_score: float, source_index: int, token: int
) -> int:
    """Insert into `candidates`, which is sorted best first, and return the new `candidate_count`.

    If the array is full, the worst candidate is dropped.
    """
    if candidate_count == len(candidates) and score <= candidates[candidate_count - 1].score:
        return candidate_count
    index = min(candidate_count, len(candidates) - 1)
    while index and candidates[index - 1].score < score:
        candidates[index] = candidates[index - 1]
        index -= 1
    candidate = candidates[index]
    candidate.score = score
    candidate.acoustic_score = acoustic_score
    candidate.source_index = source_index
    candidate.token = token
    return min(candidate_count + 1, len(candidates))


@compile_kernel
def _prune_tokens(log_probs: Array, parameters: BeamParameters, candidate_tokens: Array) -> int:
    """Write the tokens within `token_margin` of the best symbol to `candidate_tokens`, and return their number.

    `log_probs` is `(vocabulary_size,)`. The blank and `<unk>` are excluded.
    """
    if log_probs[parameters.blank_id] > parameters.blank_skip_log_prob:
        return 0
    max_log_prob = log_probs[0]
    for log_prob in log_probs:
        max_log_prob = max(max_log_prob, log_prob)
    threshold = max_log_prob - parameters.token_margin
    token_count = 0
    for token in range(len(log_probs)):
        if log_probs[token] >= threshold and token != parameters.blank_id and token != parameters.unknown_id:
            candidate_tokens[token_count] = token
            token_count += 1
    return token_count


@compile_kernel
def _find_prefix(beam: Array, prefix_hash: int) -> int:
    """Return the index in `beam` of the hypothesis with `prefix_hash`, or -1. Linear search suits a small beam."""
    for index in range(len(beam)):
        if beam[index].prefix_hash == prefix_hash:
            return index
    return -1


@_compile_inline_kernel
def _update_prefixes(
    state: BeamState, row: int, log_probs: Array, offset: int, parameters: BeamParameters, lexicon: LexiconState | None
) -> None:
    """Write the beam's prefixes, with their probabilities after the current frame, to the updated copy of the beam.

    If a prefix's parent is in the beam too, the alignments that extend the parent are added.
    """
    is_ctc = parameters.is_ctc
    beam = state.hypotheses[row, : state.hypothesis_counts[row]]
    updated_beam = state.hypotheses[row, parameters.beam_size :]
    stride = 0 if is_ctc else 1
    if lexicon is not None:
        prefix_table = build_prefix_table(lexicon, row, beam)
    for index, hypothesis in enumerate(beam):
        frame_log_probs = log_probs[offset + stride * index]
        last_token = hypothesis.last_token
        updated_beam[index] = hypothesis
        updated = updated_beam[index]
        # <unk> counts as a blank, as in sherpa-onnx.
        blank_log_prob = max(frame_log_probs[parameters.blank_id], frame_log_probs[parameters.unknown_id])
        updated.blank_log_prob = hypothesis.total_log_prob + blank_log_prob - parameters.blank_penalty
        updated.nonblank_log_prob = hypothesis.nonblank_log_prob + frame_log_probs[last_token] if is_ctc else -np.inf
        if lexicon is not None:
            parent_index = find_id(prefix_table, hypothesis.parent_hash)
        else:
            parent_index = _find_prefix(beam, hypothesis.parent_hash)
        if parent_index >= 0:
            parent = beam[parent_index]
            log_prob = log_probs[offset + stride * parent_index, last_token]
            needs_blank = is_ctc and parent.last_token == last_token
            extension_log_prob = log_prob + (parent.blank_log_prob if needs_blank else parent.total_log_prob)
            if extension_log_prob > max(updated.nonblank_log_prob, updated.blank_log_prob):
                # Emission at this frame is more probable than at the recorded frame, so move the timestamp.
                updated.emission_index = append_emission(state, row, parent.emission_index, last_token, log_prob)
                if lexicon is not None:
                    state.emissions[row, updated.emission_index].word = hypothesis.last_word
            updated.nonblank_log_prob = log_add(updated.nonblank_log_prob, extension_log_prob)
        updated.total_log_prob = log_add(updated.blank_log_prob, updated.nonblank_log_prob)


@_compile_inline_kernel
def _extend_open_vocabulary_beam(
    state: BeamState, row: int, log_probs: Array, offset: int, parameters: BeamParameters, scorers: FusionScorers
) -> None:
    """Replace the beam with the best of its updated prefixes and their extensions by any token, best first."""
    is_ctc = parameters.is_ctc
    candidates = state.candidates[row]
    candidate_tokens = state.candidate_tokens[row]
    beam_size = parameters.beam_size
    beam = state.hypotheses[row, : state.hypothesis_counts[row]]
    updated_beam = state.hypotheses[row, beam_size : 2 * beam_size]
    scratch = state.hypotheses[row, 2 * beam_size]
    stride = 0 if is_ctc else 1

    candidate_count = 0
    for index, updated in enumerate(updated_beam[: len(beam)]):
        score = updated.total_log_prob + updated.fusion_score
        candidate_count = _insert_candidate(candidates, candidate_count, score, updated.total_log_prob, index, NO_TOKEN)

    # Add the one-token extensions that are not in the beam yet.
    token_count = 0
    for index, hypothesis in enumerate(beam):
        frame_log_probs = log_probs[offset + stride * index]
        if not is_ctc or index == 0:
            token_count = _prune_tokens(frame_log_probs, parameters, candidate_tokens)
        for token in candidate_tokens[:token_count]:
            needs_blank = is_ctc and token == hypothesis.last_token
            prefix_log_prob = hypothesis.blank_log_prob if needs_blank else hypothesis.total_log_prob
            acoustic_score = frame_log_probs[token] + prefix_log_prob
            word_end_score = hypothesis.word_end_score if is_word_start(scorers.word_scorer, token) else 0
            # This estimate is an upper bound on the score, unless `scorers.can_increase_score`.
            estimated_score = acoustic_score + hypothesis.fusion_score + word_end_score
            threshold = candidates[0].score - parameters.hypothesis_margin
            is_beam_full = candidate_count == beam_size
            if is_beam_full and not scorers.can_increase_score:
                threshold = max(threshold, candidates[candidate_count - 1].score)
            if estimated_score <= threshold:
                continue
            extend_scorer_state(scorers, hypothesis, token, scratch)
            score = acoustic_score + scratch.fusion_score
            if is_beam_full and score <= candidates[candidate_count - 1].score:
                continue
            is_in_beam = False
            for other in beam:
                is_in_beam |= (other.parent_hash == hypothesis.prefix_hash) & (other.last_token == token)
            if not is_in_beam:
                candidate_count = _insert_candidate(candidates, candidate_count, score, acoustic_score, index, token)

    threshold = candidates[0].score - parameters.hypothesis_margin
    while candidate_count > 1 and not candidates[candidate_count - 1].score > threshold:
        candidate_count -= 1

    # Overwrite the beam with the surviving candidates. Their back-pointers must be read from it first.
    for candidate in candidates[:candidate_count]:
        candidate.source_emission_index = beam[candidate.source_index].emission_index
    context_radix = log_probs.shape[1] + 1
    for index in range(candidate_count):
        candidate = candidates[index]
        source = updated_beam[candidate.source_index]
        token = candidate.token
        state.hypotheses[row, index] = source
        if token != NO_TOKEN:
            extended = state.hypotheses[row, index]
            extend_scorer_state(scorers, source, token, extended)
            precompute_word_end(scorers.word_scorer, extended)
            prefix_hash = extend_hash(source.prefix_hash, to_int64(token))
            context = shift_context(source.context, context_radix, parameters.context_count) + token
            extend_prefix(extended, token, candidate.acoustic_score, prefix_hash, context)
            log_prob = log_probs[offset + stride * candidate.source_index, token]
            extended.emission_index = append_emission(state, row, candidate.source_emission_index, token, log_prob)
    state.hypothesis_counts[row] = candidate_count


@compile_kernel
def advance_frame(
    state: BeamState,
    row: int,
    log_probs: Array,
    offset: int,
    parameters: BeamParameters,
    scorers: FusionScorers | None,
    lexicon: LexiconState | None,
) -> None:
    """Run one frame of prefix beam search for utterance `row`.

    `log_probs` is `(rows, vocabulary_size)`. With CTC, all hypotheses use `log_probs[offset]`. With a transducer,
    hypothesis i uses `log_probs[offset + i]`. Either `scorers` or `lexicon` is None, and Numba does not compile its
    branches.
    """
    if parameters.is_ctc and log_probs[offset, parameters.blank_id] > parameters.blank_skip_log_prob:
        for hypothesis in state.hypotheses[row, : state.hypothesis_counts[row]]:
            hypothesis.total_log_prob += log_probs[offset, parameters.blank_id] - parameters.blank_penalty
            hypothesis.blank_log_prob = hypothesis.total_log_prob
            hypothesis.nonblank_log_prob = -np.inf
    else:
        _update_prefixes(state, row, log_probs, offset, parameters, lexicon)
        if scorers is not None:
            _extend_open_vocabulary_beam(state, row, log_probs, offset, parameters, scorers)
        if lexicon is not None:
            extend_lexicon_beam(state, row, log_probs, offset, parameters, lexicon)
    state.frame_counts[row] += 1


@compile_kernel
def compute_final_scores(state: BeamState, scorers: FusionScorers, scores: Array) -> None:
    """Write each hypothesis's score at the end of the utterance to `scores`, which is `(batch, beam_size)`."""
    for row in range(len(scores)):
        for index in range(state.hypothesis_counts[row]):
            hypothesis = state.hypotheses[row, index]
            scores[row, index] = hypothesis.total_log_prob + compute_final_fusion_score(scorers, hypothesis)


@compile_kernel
def backtrace_emissions(state: BeamState, rows: Array, beam_indices: Array, emissions: Array, offsets: Array) -> None:
    """Follow the back-pointers of the hypotheses `state.hypotheses[rows, beam_indices]`.

    The emissions of hypothesis i are written to `emissions[offsets[i]:offsets[i + 1]]`, in time order. Both arrays
    are outputs. `emissions` is filled from its end, so the elements before `offsets[0]` are unused.
    """
    position = len(emissions)
    offsets[len(rows)] = position
    for index in range(len(rows) - 1, -1, -1):
        emission_index = state.hypotheses[rows[index], beam_indices[index]].emission_index
        while emission_index >= 0:
            position -= 1
            emissions[position] = state.emissions[rows[index], emission_index]
            emission_index = emissions[position].previous_index
        offsets[index] = position
