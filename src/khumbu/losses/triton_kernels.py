"""Triton kernels for the forward-backward algorithm on the lattices that `khumbu.losses.lattice` defines.

Each utterance is one program, and each lattice state is one lane of its block. Lanes exchange scores through global
memory, synchronized by a barrier. Scores are accumulated in float64, and `exp` and `log` are evaluated in float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_LOG_ZERO = tl.constexpr(-1e30)
"""The score of an impossible path. It is finite, because the difference of two infinite scores would be NaN."""


@triton.jit
def _log_add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return `log(exp(a) + exp(b))`."""
    return tl.where(b > a, b, a) + tl.log(1 + tl.exp(-tl.abs(a - b).to(tl.float32)))


@triton.jit
def _store_log_likelihood(log_likelihoods: tl.tensor, log_likelihood: tl.tensor) -> None:
    """Store this program's `log_likelihood` as float32, or -inf if its lattice has no complete path."""
    has_no_path = log_likelihood < _LOG_ZERO / 2
    tl.store(log_likelihoods + tl.program_id(0), tl.where(has_no_path, -float("inf"), log_likelihood.to(tl.float32)))


@triton.jit
def _load_arc_scores(
    arc_scores: tl.tensor, band_starts: tl.tensor, t: tl.tensor, u: tl.tensor, frame_count: tl.tensor,
    target_length: tl.tensor, band_width: int,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Return the offsets in `arc_scores`, the in-band mask, and the blank and token scores of the nodes (t, u)."""
    is_in_lattice = (t >= 0) & (t < frame_count) & (u <= target_length)
    band_index = u - tl.load(band_starts + t, mask=is_in_lattice, other=0)
    is_in_band = is_in_lattice & (band_index >= 0) & (band_index < band_width)
    arc_offset = 2 * (t * band_width + band_index)
    blank_score = tl.load(arc_scores + arc_offset, mask=is_in_band, other=_LOG_ZERO)
    token_score = tl.load(arc_scores + arc_offset + 1, mask=is_in_band & (u < target_length), other=_LOG_ZERO)
    return arc_offset, is_in_band, blank_score, token_score


@triton.jit(do_not_specialize=["max_frame_count", "band_width"])
def run_transducer_forward_backward_kernel(
    arc_scores: tl.tensor, band_starts: tl.tensor, input_lengths: tl.tensor, target_lengths: tl.tensor,
    workspace: tl.tensor, posteriors: tl.tensor, log_likelihoods: tl.tensor, max_frame_count: int, band_width: int,
    SKEW: tl.constexpr, LANE_COUNT: tl.constexpr,
) -> None:  # fmt: skip
    """Run the transducer forward-backward algorithm as a wavefront: step n processes the nodes (n - SKEW * u, u).

    `SKEW` is 0 for the modified topology and 1 for the regular topology, so that every arc leads to the next step.
    Per utterance, `workspace` has two rows for exchanging scores between lanes, then one row of alphas per step.
    """
    utterance = tl.program_id(0).to(tl.int64)
    u = tl.arange(0, LANE_COUNT)
    arc_scores += utterance * max_frame_count * band_width * 2
    posteriors += utterance * max_frame_count * band_width * 2
    band_starts += utterance * max_frame_count
    workspace += utterance * (max_frame_count + SKEW * LANE_COUNT + 2) * LANE_COUNT
    frame_count = tl.load(input_lengths + utterance).to(tl.int32)
    target_length = tl.load(target_lengths + utterance).to(tl.int32)
    step_count = frame_count + SKEW * target_length

    alpha = tl.where(u == 0, 0.0, _LOG_ZERO).to(tl.float64)
    for step in range(step_count):
        tl.store(workspace + (step + 2) * LANE_COUNT + u, alpha)
        _, _, blank_score, token_score = _load_arc_scores(
            arc_scores, band_starts, step - SKEW * u, u, frame_count, target_length, band_width
        )
        exchange_pointers = workspace + step % 2 * LANE_COUNT + u
        tl.store(exchange_pointers, alpha + token_score)
        tl.debug_barrier()
        alpha = _log_add(alpha + blank_score, tl.load(exchange_pointers - 1, mask=u > 0, other=_LOG_ZERO))
    log_likelihood = tl.sum(tl.where(u == target_length, alpha, 0.0), 0)
    _store_log_likelihood(log_likelihoods, log_likelihood)

    beta = tl.where(u == target_length, 0.0, _LOG_ZERO).to(tl.float64)
    tl.debug_barrier()
    for reverse_step in range(step_count):
        step = step_count - 1 - reverse_step
        arc_offset, is_in_band, blank_score, token_score = _load_arc_scores(
            arc_scores, band_starts, step - SKEW * u, u, frame_count, target_length, band_width
        )
        exchange_pointers = workspace + step % 2 * LANE_COUNT + u
        tl.store(exchange_pointers, beta)
        tl.debug_barrier()
        blank_beta = beta + blank_score
        token_beta = tl.load(exchange_pointers + 1, mask=u < LANE_COUNT - 1, other=_LOG_ZERO) + token_score
        normalized_alpha = tl.load(workspace + (step + 2) * LANE_COUNT + u) - log_likelihood
        tl.store(posteriors + arc_offset, tl.exp((normalized_alpha + blank_beta).to(tl.float32)), mask=is_in_band)
        tl.store(posteriors + arc_offset + 1, tl.exp((normalized_alpha + token_beta).to(tl.float32)), mask=is_in_band)
        beta = _log_add(blank_beta, token_beta)


@triton.jit(do_not_specialize=["max_frame_count", "vocabulary_size", "max_state_count"])
def run_ctc_forward_backward_kernel(
    log_probs: tl.tensor, state_labels: tl.tensor, input_lengths: tl.tensor, target_lengths: tl.tensor,
    workspace: tl.tensor, state_posteriors: tl.tensor, log_likelihoods: tl.tensor, max_frame_count: int,
    vocabulary_size: int, max_state_count: int, LANE_COUNT: tl.constexpr,
) -> None:  # fmt: skip
    """Run the CTC forward-backward algorithm, and write `state_posteriors`, which is `(batch, frames, states)`.

    Per utterance, `workspace` has two rows for exchanging scores between lanes, then one row of alphas per frame.
    """
    utterance = tl.program_id(0).to(tl.int64)
    state = tl.arange(0, LANE_COUNT)
    log_probs += utterance * max_frame_count * vocabulary_size
    state_labels += utterance * max_state_count
    state_posteriors += utterance * max_frame_count * max_state_count
    workspace += utterance * (max_frame_count + 2) * LANE_COUNT
    frame_count = tl.load(input_lengths + utterance).to(tl.int32)
    state_count = 2 * tl.load(target_lengths + utterance).to(tl.int32) + 1
    is_state = state < state_count
    label = tl.load(state_labels + state, mask=is_state, other=0)
    # A skip transition connects two states that are two positions apart and have different labels.
    has_skip_source = is_state & (state >= 2)
    has_incoming_skip = has_skip_source & (label != tl.load(state_labels + state - 2, mask=has_skip_source, other=0))
    has_skip_target = state + 2 < state_count
    has_outgoing_skip = has_skip_target & (label != tl.load(state_labels + state + 2, mask=has_skip_target, other=0))

    alpha = tl.where(state < 2, 0.0, _LOG_ZERO).to(tl.float64)
    for t in range(frame_count):
        alpha_pointers = workspace + (t + 2) * LANE_COUNT + state
        alpha += tl.load(log_probs + t * vocabulary_size + label, mask=is_state, other=_LOG_ZERO)
        tl.store(alpha_pointers, alpha)
        tl.debug_barrier()
        alpha = _log_add(alpha, tl.load(alpha_pointers - 1, mask=state > 0, other=_LOG_ZERO))
        alpha = _log_add(alpha, tl.load(alpha_pointers - 2, mask=has_incoming_skip, other=_LOG_ZERO))
    log_likelihood = tl.sum(tl.where(state == state_count - 1, alpha, 0.0), 0)
    _store_log_likelihood(log_likelihoods, log_likelihood)

    beta = tl.where(is_state & (state >= state_count - 2), 0.0, _LOG_ZERO).to(tl.float64)
    for reverse_step in range(frame_count):
        t = frame_count - 1 - reverse_step
        saved_alpha = tl.load(workspace + (t + 2) * LANE_COUNT + state)
        posterior = tl.exp((saved_alpha + beta - log_likelihood).to(tl.float32))
        tl.store(state_posteriors + t * max_state_count + state, posterior, mask=is_state)
        exchange_pointers = workspace + t % 2 * LANE_COUNT + state
        beta += tl.load(log_probs + t * vocabulary_size + label, mask=is_state, other=_LOG_ZERO)
        tl.store(exchange_pointers, beta)
        tl.debug_barrier()
        beta = _log_add(beta, tl.load(exchange_pointers + 1, mask=state + 1 < state_count, other=_LOG_ZERO))
        beta = _log_add(beta, tl.load(exchange_pointers + 2, mask=has_outgoing_skip, other=_LOG_ZERO))


def _get_launch_options(state_count: int) -> dict[str, int]:
    """Return the block size and compiler options for a lattice with `state_count` states per step.

    Each block size is compiled separately, so the sizes are limited to powers of two from 128. `num_stages` is 1,
    because software pipelining would move loads across the barriers.
    """
    lane_count = max(128, triton.next_power_of_2(state_count))
    return {"LANE_COUNT": lane_count, "num_warps": min(16, lane_count // 32), "num_stages": 1}


def compute_transducer_posteriors(
    arc_scores: Tensor, band_starts: Tensor, input_lengths: Tensor, target_lengths: Tensor, max_target_length: int,
    is_modified_topology: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return the log-likelihoods `(batch,)` and the arc posteriors `(batch, frames, band_width, 2)`.

    `lattice.compute_transducer_loss` documents the arguments.
    """
    batch_size, max_frame_count, band_width, _ = arc_scores.shape
    skew = 0 if is_modified_topology else 1
    options = _get_launch_options(max_target_length + 1)
    lane_count = options["LANE_COUNT"]
    max_step_count = max_frame_count + skew * lane_count
    workspace = arc_scores.new_empty(batch_size, max_step_count + 2, lane_count, dtype=torch.float64)
    posteriors = arc_scores.new_zeros(arc_scores.shape)
    log_likelihoods = arc_scores.new_empty(batch_size)
    inputs = (tensor.contiguous() for tensor in (arc_scores, band_starts, input_lengths, target_lengths))
    run_transducer_forward_backward_kernel[(batch_size,)](
        *inputs, workspace, posteriors, log_likelihoods, max_frame_count, band_width, SKEW=skew, **options
    )
    return log_likelihoods, posteriors


def compute_ctc_posteriors(
    log_probs: Tensor, state_labels: Tensor, input_lengths: Tensor, target_lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the log-likelihoods `(batch,)` and the token posteriors `(batch, frames, vocabulary)`.

    `cpu_kernels.compute_ctc_posteriors` documents the arguments.
    """
    batch_size, max_frame_count, vocabulary_size = log_probs.shape
    max_state_count = state_labels.shape[1]
    options = _get_launch_options(max_state_count)
    workspace = log_probs.new_empty(batch_size, max_frame_count + 2, options["LANE_COUNT"], dtype=torch.float64)
    state_posteriors = log_probs.new_zeros(batch_size, max_frame_count, max_state_count)
    log_likelihoods = log_probs.new_empty(batch_size)
    inputs = (tensor.contiguous() for tensor in (log_probs, state_labels, input_lengths, target_lengths))
    run_ctc_forward_backward_kernel[(batch_size,)](
        *inputs, workspace, state_posteriors, log_likelihoods, max_frame_count, vocabulary_size, max_state_count,
        **options,
    )  # fmt: skip
    frame_labels = state_labels[:, None].expand_as(state_posteriors)
    token_posteriors = torch.zeros_like(log_probs).scatter_add_(2, frame_labels, state_posteriors)
    return log_likelihoods, token_posteriors
