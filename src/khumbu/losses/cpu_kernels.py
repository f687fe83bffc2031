"""Numba kernels for the forward-backward algorithm on the lattices that `khumbu.losses.lattice` defines.

Scores are accumulated in float64, because float32 loses the fourth significant digit.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from khumbu.base.arrays import Array
from khumbu.base.jit import compile_parallel_kernel, compile_vector_kernel
from khumbu.ops.cpu import launch_kernel
from khumbu.ops.scalar import exp, log_add


@compile_vector_kernel
def _run_transducer_forward_backward(
    arc_scores: Array, band_starts: Array, frame_count: int, target_length: int, is_modified_topology: bool,
    workspace: Array, posteriors: Array,
) -> float:  # fmt: skip
    """Run the forward-backward algorithm on one utterance's band, write `posteriors`, and return the log-likelihood.

    `workspace` contains one row per frame for the band's forward scores, then two rows, indexed by token position, for
    the node scores of the current and the next frame.
    """
    band_width = arc_scores.shape[1]
    alpha = workspace[:frame_count]
    current_scores = workspace[frame_count]
    next_scores = workspace[frame_count + 1]

    next_scores[:] = -np.inf
    next_scores[0] = 0
    for t in range(frame_count):
        current_scores, next_scores = next_scores, current_scores
        next_scores[:] = -np.inf
        for band_index in range(min(band_width, target_length + 1 - band_starts[t])):
            u = band_starts[t] + band_index
            alpha[t, band_index] = current_scores[u]
            next_scores[u] = log_add(next_scores[u], current_scores[u] + arc_scores[t, band_index, 0])
            if u < target_length and is_modified_topology:
                next_scores[u + 1] = current_scores[u] + arc_scores[t, band_index, 1]
            elif u < target_length:
                current_scores[u + 1] = log_add(current_scores[u + 1], current_scores[u] + arc_scores[t, band_index, 1])
    log_likelihood = next_scores[target_length]

    current_scores[:] = -np.inf
    current_scores[target_length] = 0
    for t in range(frame_count - 1, -1, -1):
        current_scores, next_scores = next_scores, current_scores
        current_scores[:] = -np.inf
        for band_index in range(min(band_width, target_length + 1 - band_starts[t]) - 1, -1, -1):
            u = band_starts[t] + band_index
            blank_beta = arc_scores[t, band_index, 0] + next_scores[u]
            if u < target_length:
                destination_scores = next_scores if is_modified_topology else current_scores
                token_beta = arc_scores[t, band_index, 1] + destination_scores[u + 1]
            else:
                token_beta = -np.inf
            current_scores[u] = log_add(blank_beta, token_beta)
            normalized_alpha = alpha[t, band_index] - log_likelihood
            posteriors[t, band_index, 0] = exp(np.float32(normalized_alpha + blank_beta))
            posteriors[t, band_index, 1] = exp(np.float32(normalized_alpha + token_beta))
    return log_likelihood


@compile_parallel_kernel
def _run_transducer_batch(
    arc_scores: Array, band_starts: Array, input_lengths: Array, target_lengths: Array, is_modified_topology: bool,
    workspace: Array, posteriors: Array, log_likelihoods: Array,
) -> None:  # fmt: skip
    for utterance in prange(len(arc_scores)):
        log_likelihoods[utterance] = _run_transducer_forward_backward(
            arc_scores[utterance], band_starts[utterance], input_lengths[utterance], target_lengths[utterance],
            is_modified_topology, workspace[utterance], posteriors[utterance],
        )  # fmt: skip


def compute_transducer_posteriors(
    arc_scores: Tensor, band_starts: Tensor, input_lengths: Tensor, target_lengths: Tensor, max_target_length: int,
    is_modified_topology: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return the log-likelihoods `(batch,)` and the arc posteriors `(batch, frames, band_width, 2)`.

    `lattice.compute_transducer_loss` documents the arguments. The results are on the device of `arc_scores`.
    """
    batch_size, frame_count, band_width, _ = arc_scores.shape
    workspace = np.empty((batch_size, frame_count + 2, max(band_width, max_target_length + 1)))
    posteriors = torch.zeros(arc_scores.shape, dtype=arc_scores.dtype)
    log_likelihoods = torch.empty(batch_size, dtype=arc_scores.dtype)
    launch_kernel(
        _run_transducer_batch, arc_scores.cpu(), band_starts.cpu(), input_lengths.cpu(), target_lengths.cpu(),
        is_modified_topology, workspace, posteriors, log_likelihoods,
    )  # fmt: skip
    return log_likelihoods.to(arc_scores.device), posteriors.to(arc_scores.device)


@compile_vector_kernel
def _sum_ctc_transitions(
    self_loop_scores: Array, advance_scores: Array, skip_scores: Array, skip_mask: Array, output: Array
) -> None:
    """Write the log-sum-exp of each state's three transitions. `skip_mask` is 0 if a skip is allowed, else -inf."""
    for state in range(len(output)):
        score_without_skip = log_add(self_loop_scores[state], advance_scores[state])
        output[state] = log_add(score_without_skip, skip_scores[state] + skip_mask[state])


@compile_vector_kernel
def _run_ctc_forward_backward(log_probs: Array, state_labels: Array, workspace: Array, posteriors: Array) -> float:
    """Run the CTC forward-backward algorithm on one utterance, add to `posteriors`, and return the log-likelihood.

    `workspace` is `(frames + 4, states + 4)` or larger, and must be filled with -inf. The additional columns are
    padding for the transitions that reach up to two states beyond either end.
    """
    frame_count = len(log_probs)
    state_count = len(state_labels)
    alpha = workspace[: frame_count + 1]
    skip_mask = workspace[frame_count + 1]
    beta = workspace[frame_count + 2, :state_count]
    emitting_beta = workspace[frame_count + 3]
    for state in range(2, state_count):
        skip_mask[state] = 0 if state_labels[state] != state_labels[state - 2] else -np.inf

    alpha[0, 2] = 0
    for t in range(frame_count):
        frame_alpha = alpha[t + 1, 2 : state_count + 2]
        _sum_ctc_transitions(alpha[t, 2:], alpha[t, 1:], alpha[t], skip_mask, frame_alpha)
        for state in range(state_count):
            frame_alpha[state] += log_probs[t, state_labels[state]]
    log_likelihood = log_add(alpha[frame_count, state_count + 1], alpha[frame_count, state_count])

    beta[max(0, state_count - 2) :] = 0
    for t in range(frame_count - 1, -1, -1):
        # The state posteriors overwrite this frame's forward scores.
        state_posteriors = alpha[t + 1, 2 : state_count + 2]
        for state in range(state_count):
            state_posteriors[state] = exp(np.float32(state_posteriors[state] + beta[state] - log_likelihood))
        for state in range(state_count):
            posteriors[t, state_labels[state]] += state_posteriors[state]
            emitting_beta[state] = beta[state] + log_probs[t, state_labels[state]]
        _sum_ctc_transitions(emitting_beta, emitting_beta[1:], emitting_beta[2:], skip_mask[2:], beta)
    return log_likelihood


@compile_parallel_kernel
def _run_ctc_batch(
    log_probs: Array, state_labels: Array, input_lengths: Array, target_lengths: Array, workspace: Array,
    posteriors: Array, log_likelihoods: Array,
) -> None:  # fmt: skip
    for utterance in prange(len(log_probs)):
        utterance_log_probs = log_probs[utterance, : input_lengths[utterance]]
        utterance_labels = state_labels[utterance, : 2 * target_lengths[utterance] + 1]
        log_likelihoods[utterance] = _run_ctc_forward_backward(
            utterance_log_probs, utterance_labels, workspace[utterance], posteriors[utterance]
        )


def compute_ctc_posteriors(
    log_probs: Tensor, state_labels: Tensor, input_lengths: Tensor, target_lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the log-likelihoods `(batch,)` and the token posteriors, with the shape and device of `log_probs`.

    `log_probs` is `(batch, frames, vocabulary)`. `state_labels` is `(batch, 2 * max_target_length + 1)`: the targets
    interleaved with blanks. `input_lengths` and `target_lengths` are `(batch,)`, in frames and in tokens.
    """
    batch_size, max_state_count = state_labels.shape
    workspace = np.full((batch_size, log_probs.shape[1] + 4, max_state_count + 4), -np.inf)
    posteriors = torch.zeros(log_probs.shape, dtype=log_probs.dtype)
    log_likelihoods = torch.empty(batch_size, dtype=log_probs.dtype)
    launch_kernel(
        _run_ctc_batch, log_probs.cpu(), state_labels.cpu(), input_lengths.cpu(), target_lengths.cpu(), workspace,
        posteriors, log_likelihoods,
    )  # fmt: skip
    return log_likelihoods.to(log_probs.device), posteriors.to(log_probs.device)
