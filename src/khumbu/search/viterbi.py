"""Viterbi forced alignment for CTC and transducers, in time and memory that are linear in the input length.

Only a band of token positions around the best path is active. Back-pointers are not stored for the entire input: the
backtrace recomputes each block of frames from a checkpoint of the scores at its start.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from khumbu.base.arrays import Array
from khumbu.base.jit import compile_kernel, compile_vector_kernel
from khumbu.models.transducer import Transducer

_BLOCK_FRAMES = 512
_BAND_TOKENS = 8192
_LOG_ZERO = np.float32(-1e30)

# Each position has two states: its token, and the blanks after that token.
_TOKEN_STATE = 0
_BLANK_STATE = 1

# A back-pointer is one of these three transitions into the token state,
_SELF_LOOP = 0
_FROM_PREVIOUS_BLANK = 1
_FROM_PREVIOUS_TOKEN = 2
# plus this flag if the blank state was entered from the token state.
_BLANK_FROM_TOKEN = 4

EmissionScorer = Callable[[slice, slice], tuple[Tensor, Tensor]]
"""Maps slices of frames and positions to the `(frames, positions)` log-probabilities of the token and of the blank.

At position u, u tokens have been emitted, and the position's token is the last of them.
"""


class ViterbiAlignment(NamedTuple):
    """The best alignment of a token sequence. The arrays are `(tokens,)`."""

    first_frames: Array
    last_frames: Array
    """The index of each token's last frame, inclusive."""
    log_probs: Array
    """Each token's maximum log-probability over its frames."""
    score: float
    """The log-probability of the path."""


class _BlockCheckpoint(NamedTuple):
    frame_slice: slice
    band_start: int
    """The first position of the band."""
    initial_scores: Array
    """`(2, band_width)`: the state scores before the block's first frame."""


class _BlockResult(NamedTuple):
    final_scores: Array
    """`(2, band_width)`: the state scores after the block's last frame."""
    backpointers: Array
    """`(frames, band_width)`, as is `token_log_probs`."""
    token_log_probs: Array


def make_ctc_emission_scorer(log_probs: Tensor, tokens: Sequence[int], blank_id: int) -> EmissionScorer:
    """Create the emission scorer for `tokens` from `(frames, vocabulary_size)` CTC `log_probs` on the CPU."""
    position_tokens = torch.tensor([blank_id, *tokens])

    def score_emissions(frame_slice: slice, position_slice: slice) -> tuple[Tensor, Tensor]:
        block_log_probs = log_probs[frame_slice].float()
        band_tokens = position_tokens[position_slice]
        token_log_probs = block_log_probs.index_select(1, band_tokens)
        blank_log_probs = block_log_probs[:, blank_id, None].expand(-1, len(band_tokens))
        return token_log_probs, blank_log_probs

    return score_emissions


def make_transducer_emission_scorer(
    head: Transducer, am_logits: Tensor, tokens: Sequence[int], blank_id: int
) -> EmissionScorer:
    """Create the emission scorer for `tokens` from `(frames, vocabulary_size)` `am_logits` on the CPU.

    It uses the additive joiner of the simple loss, which needs no forward pass for each pair of frame and position.
    """
    position_tokens = torch.tensor([blank_id, *tokens])
    targets = position_tokens[None, 1:].to(head.output.weight.device)
    lm_logits = head.simple_language(head.run_predictor_on_targets(targets, blank_id))[0].cpu()
    # Row u is the distribution before the token of position u, and row u + 1 the distribution after it.
    lm_logits = torch.cat([lm_logits[:1], lm_logits]).log_softmax(1)

    def score_emissions(frame_slice: slice, position_slice: slice) -> tuple[Tensor, Tensor]:
        am_log_probs = am_logits[frame_slice].float().log_softmax(1)
        lm_log_probs = lm_logits[position_slice.start : position_slice.stop + 1]
        band_tokens = position_tokens[position_slice]
        log_normalizers = (am_log_probs.exp() @ lm_log_probs.exp().T).clamp(min=1e-37).log()
        token_scores = am_log_probs.index_select(1, band_tokens) + lm_log_probs[:-1].gather(1, band_tokens[:, None]).T
        token_log_probs = token_scores - log_normalizers[:, :-1]
        blank_log_probs = am_log_probs[:, blank_id, None] + lm_log_probs[1:, blank_id] - log_normalizers[:, 1:]
        return token_log_probs, blank_log_probs

    return score_emissions


@compile_vector_kernel
def _run_viterbi_step(
    scores: Array,
    token_log_probs: Array,
    blank_log_probs: Array,
    self_loop_score: float,
    skip_blank_scores: Array,
    next_scores: Array,
    backpointers: Array,
) -> None:
    """Run the Viterbi recursion for one frame, and write `next_scores` and `backpointers`.

    `scores` and `next_scores` are `(2, 1 + positions)`, where column 0 is an unreachable sentinel. The other arrays
    are `(positions,)`. `self_loop_score` is the transition score for staying in a token state, and
    `skip_blank_scores` for entering it directly from the previous token state.
    """
    token_scores = scores[_TOKEN_STATE, 1:]
    blank_scores = scores[_BLANK_STATE, 1:]
    previous_token_scores = scores[_TOKEN_STATE, :-1]
    previous_blank_scores = scores[_BLANK_STATE, :-1]
    next_token_scores = next_scores[_TOKEN_STATE, 1:]
    next_blank_scores = next_scores[_BLANK_STATE, 1:]
    for position in range(len(backpointers)):
        token_score = token_scores[position]
        blank_score = blank_scores[position]
        loop_score = token_score + np.float32(self_loop_score)
        from_token_score = previous_token_scores[position] + skip_blank_scores[position]
        from_blank_score = previous_blank_scores[position]
        entry_score = from_blank_score if from_blank_score > from_token_score else from_token_score
        entry_transition = _FROM_PREVIOUS_BLANK if from_blank_score > from_token_score else _FROM_PREVIOUS_TOKEN
        transition = _SELF_LOOP if loop_score > entry_score else entry_transition
        best_token_score = loop_score if loop_score > entry_score else entry_score
        best_blank_score = token_score if token_score > blank_score else blank_score
        blank_flag = _BLANK_FROM_TOKEN if token_score > blank_score else 0
        next_token_scores[position] = best_token_score + token_log_probs[position]
        next_blank_scores[position] = best_blank_score + blank_log_probs[position]
        backpointers[position] = transition + blank_flag


@compile_kernel
def _run_viterbi_forward(
    score_buffers: Array,
    token_log_probs: Array,
    blank_log_probs: Array,
    self_loop_score: float,
    skip_blank_scores: Array,
    backpointers: Array,
) -> None:
    """Run the Viterbi recursion over a block of frames, alternating between the two `score_buffers`."""
    for frame_index in range(len(backpointers)):
        _run_viterbi_step(
            score_buffers[frame_index % 2],
            token_log_probs[frame_index],
            blank_log_probs[frame_index],
            self_loop_score,
            skip_blank_scores,
            score_buffers[1 - frame_index % 2],
            backpointers[frame_index],
        )


@compile_kernel
def _backtrace_block(backpointers: Array, position: int, is_token_state: bool, path: Array) -> tuple[int, bool]:
    """Trace back from the state (`position`, `is_token_state`) at a block's end, and return the state at its start.

    Writes each frame's position in the band to `path`, or -1 for a blank frame.
    """
    for frame_index in range(len(backpointers) - 1, -1, -1):
        backpointer = backpointers[frame_index, position]
        transition = backpointer % _BLANK_FROM_TOKEN
        path[frame_index] = position if is_token_state else -1
        if not is_token_state:
            is_token_state = backpointer >= _BLANK_FROM_TOKEN
        elif transition != _SELF_LOOP:
            position -= 1
            is_token_state = transition == _FROM_PREVIOUS_TOKEN
    return position, is_token_state


def compute_viterbi_alignment(
    scorer: EmissionScorer, frame_count: int, tokens: Sequence[int], is_ctc: bool
) -> ViterbiAlignment | None:
    """Return the best alignment of `tokens` to `frame_count` frames, or None if no path reaches the last token.

    With `is_ctc`, a token may span several frames, and equal neighbouring tokens need a blank between them.
    Otherwise each token has exactly one frame.
    """
    position_count = len(tokens) + 1
    band_width = min(position_count, _BAND_TOKENS)
    self_loop_score = 0.0 if is_ctc else float(_LOG_ZERO)
    skip_blank_scores = np.zeros(position_count, np.float32)
    if is_ctc:
        padded_tokens = np.array([-1, -1, *tokens])
        skip_blank_scores[padded_tokens[1:] == padded_tokens[:-1]] = _LOG_ZERO

    def run_block(checkpoint: _BlockCheckpoint) -> _BlockResult:
        band = slice(checkpoint.band_start, checkpoint.band_start + band_width)
        token_log_probs, blank_log_probs = (
            log_probs.contiguous().numpy() for log_probs in scorer(checkpoint.frame_slice, band)
        )
        score_buffers = np.full((2, 2, 1 + band_width), _LOG_ZERO)
        score_buffers[0, :, 1:] = checkpoint.initial_scores
        backpointers = np.empty(token_log_probs.shape, np.int8)
        _run_viterbi_forward(
            score_buffers, token_log_probs, blank_log_probs, self_loop_score, skip_blank_scores[band], backpointers
        )
        return _BlockResult(score_buffers[len(backpointers) % 2, :, 1:], backpointers, token_log_probs)

    # Forward pass. Before each block, the band is centred on the best position, and the best score is shifted to 0.
    scores = np.full((2, band_width), _LOG_ZERO)
    scores[_BLANK_STATE, 0] = 0
    band_start = 0
    score_offset = 0.0
    checkpoints = []
    for first_frame in range(0, frame_count, _BLOCK_FRAMES):
        best_position = int(scores.max(0).argmax())
        best_score = scores[:, best_position].max()
        band_shift = min(max(0, best_position - band_width // 2), position_count - band_width - band_start)
        scores = np.pad(scores[:, band_shift:] - best_score, ((0, 0), (0, band_shift)), constant_values=_LOG_ZERO)
        band_start += band_shift
        score_offset += float(best_score)
        frame_slice = slice(first_frame, min(frame_count, first_frame + _BLOCK_FRAMES))
        checkpoints.append(_BlockCheckpoint(frame_slice, band_start, scores))
        block = run_block(checkpoints[-1])
        scores = block.final_scores
    final_score = scores[:, -1].max()
    if band_start + band_width < position_count or final_score < _LOG_ZERO / 2:
        return None

    # Backtrace. The last block's result is still available from the forward pass.
    position = position_count - 1
    is_token_state = bool(scores[_TOKEN_STATE, -1] > scores[_BLANK_STATE, -1])
    first_frames = np.full(position_count, frame_count)
    last_frames = np.zeros(position_count, np.int64)
    max_log_probs = np.full(position_count, -np.inf)
    for checkpoint in reversed(checkpoints):
        if checkpoint is not checkpoints[-1]:
            block = run_block(checkpoint)
        path = np.empty(len(block.backpointers), np.int64)
        band_position, is_token_state = _backtrace_block(
            block.backpointers, position - checkpoint.band_start, is_token_state, path
        )
        position = checkpoint.band_start + band_position
        token_frames = np.flatnonzero(path >= 0)
        positions = checkpoint.band_start + path[token_frames]
        frame_indices = checkpoint.frame_slice.start + token_frames
        np.minimum.at(first_frames, positions, frame_indices)
        np.maximum.at(last_frames, positions, frame_indices)
        np.maximum.at(max_log_probs, positions, block.token_log_probs[token_frames, path[token_frames]])
    return ViterbiAlignment(first_frames[1:], last_frames[1:], max_log_probs[1:], score_offset + float(final_score))
