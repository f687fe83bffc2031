"""Numba kernels of the attention beam search: shallow fusion, repetition loop detection and token alignment."""

import numpy as np

from khumbu.base.arrays import Array
from khumbu.base.jit import compile_kernel
from khumbu.search.scorers import FusionScorers, compute_final_fusion_score, extend_scorer_state, precompute_word_end

MIN_LOOP_REPETITIONS = 4
MIN_LOOP_BYTES = 100
"""A repetition loop must reach both minimums. `zero` repeated 20 times is a loop, but repeated 10 times is not."""
_TRIMMED_WEIGHT_FRACTION = 0.1
"""The fraction of a token's alignment weight that is trimmed from each end of its span."""


@compile_kernel
def apply_shallow_fusion(
    scorers: FusionScorers, source_states: Array, tokens: Array, eos_id: int, next_states: Array
) -> None:
    """Write the scorer state of `source_states[row]` extended by `tokens[row, column]` to `next_states[row, column]`.

    `tokens` and `next_states` are `(hypotheses, candidates)`. For `eos_id`, only `fusion_score` is written.
    """
    for row in range(len(source_states)):
        for column in range(tokens.shape[1]):
            if tokens[row, column] == eos_id:
                next_states[row, column].fusion_score = compute_final_fusion_score(scorers, source_states[row])
            else:
                extend_scorer_state(scorers, source_states[row], tokens[row, column], next_states[row, column])
                precompute_word_end(scorers.word_scorer, next_states[row, column])


@compile_kernel
def count_repeated_suffix_tokens(tokens: Array, token_offsets: Array) -> int:
    """Return the number of tokens after the first period if `tokens` ends in a repetition loop, and otherwise 0.

    The text of token t has `token_offsets[t + 1] - token_offsets[t]` bytes.
    """
    for period in range(1, len(tokens) // MIN_LOOP_REPETITIONS + 1):
        repeat_start = len(tokens)
        while repeat_start > period and tokens[repeat_start - 1] == tokens[repeat_start - 1 - period]:
            repeat_start -= 1
        repeated_token_count = len(tokens) - repeat_start
        if repeated_token_count >= (MIN_LOOP_REPETITIONS - 1) * period:
            byte_count = 0
            for token in tokens[repeat_start - period :]:
                byte_count += max(1, token_offsets[token + 1] - token_offsets[token])
            if byte_count >= MIN_LOOP_BYTES:
                return repeated_token_count
    return 0


@compile_kernel
def _compute_monotonic_alignment(weights: Array, path_scores: Array, spans: Array) -> None:
    """Fill `spans` by dynamic time warping. `path_scores` is a scratch buffer with the shape of `weights`."""
    token_count, frame_count = weights.shape
    for token_index in range(token_count):
        for frame_index in range(frame_count):
            previous_frame_score = 0.0
            if frame_index:
                diagonal_score = path_scores[token_index - 1, frame_index - 1] if token_index else 0.0
                previous_frame_score = max(path_scores[token_index, frame_index - 1], diagonal_score)
            # A token that shares a frame with the previous token adds no weight for that frame.
            shared_frame_score = path_scores[token_index - 1, frame_index] if token_index else 0.0
            new_frame_score = previous_frame_score + np.sqrt(weights[token_index, frame_index])
            path_scores[token_index, frame_index] = max(new_frame_score, shared_frame_score)

    frame_index = frame_count - 1
    for token_index in range(token_count - 1, -1, -1):
        last_frame = frame_index
        while frame_index and (
            token_index == 0
            or path_scores[token_index, frame_index - 1] > path_scores[token_index - 1, frame_index - 1]
        ):
            frame_index -= 1
        span_weights = weights[token_index, frame_index : last_frame + 1]
        total_weight = 0.0
        for weight in span_weights:
            total_weight += weight
        spans[token_index, 0] = frame_index
        spans[token_index, 1] = frame_index
        cumulative_weight = 0.0
        for offset, weight in enumerate(span_weights):
            if cumulative_weight <= _TRIMMED_WEIGHT_FRACTION * total_weight:
                spans[token_index, 0] = frame_index + offset
            if cumulative_weight <= (1 - _TRIMMED_WEIGHT_FRACTION) * total_weight:
                spans[token_index, 1] = frame_index + offset
            cumulative_weight += weight
        frame_index = max(0, frame_index - 1)


def align_tokens_to_frames(weights: Array) -> Array:
    """Return each token's first and last frame index as `(tokens, 2)`, from `(tokens, frames)` alignment `weights`.

    Frames are assigned to tokens monotonically, maximizing the sum of the square roots of the assigned weights. Each
    span is then trimmed to the central 80% of its weight, which excludes pauses.
    """
    spans = np.empty((len(weights), 2), np.int64)
    _compute_monotonic_alignment(weights, np.empty(weights.shape), spans)
    return spans
