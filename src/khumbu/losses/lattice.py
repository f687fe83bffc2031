"""Transducer and CTC losses: sums over all lattice paths, differentiated through the arc posteriors.

In the transducer lattice, node (t, u) has consumed t frames and u tokens. Its blank arc leads to (t + 1, u). Its token
arc leads to (t, u + 1) in the regular topology, and to (t + 1, u + 1) in the modified topology. Every path ends at
(input_length, target_length). Frame t retains a band of `band_width` nodes from u = `band_starts[t]`. The unpruned
lattice is the band of width `max_target_length + 1` that starts at 0 in every frame.

The CTC lattice has one state for each token, and one for each blank before, between and after the tokens.
"""

import logging
from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from khumbu.losses.graph import TrainingGraph, compute_graph_posteriors
from khumbu.ops.dispatch import HAS_TRITON

log = logging.getLogger(__name__)


@cache
def get_kernel_module(device_type: str) -> ModuleType:
    """Return the module that implements `compute_transducer_posteriors` and `compute_ctc_posteriors` for a device."""
    if device_type == "cuda":
        if HAS_TRITON:
            from khumbu.losses import triton_kernels

            return triton_kernels
        log.warning("Computing the losses on the CPU, which is slower. GPU kernels require triton and a C compiler.")
    from khumbu.losses import cpu_kernels

    return cpu_kernels


class _LatticeLossFunction(torch.autograd.Function):
    """The negative log-likelihood of a lattice. Its gradient with respect to `scores` is the negated posteriors."""

    @staticmethod
    def forward(ctx: Any, compute_posteriors: Any, scores: Tensor, *lattice_arguments: Any) -> Any:
        log_likelihoods, posteriors = compute_posteriors(scores, *lattice_arguments)
        ctx.save_for_backward(posteriors)
        ctx.mark_non_differentiable(posteriors)
        ctx.lattice_argument_grads = (None,) * len(lattice_arguments)
        return -log_likelihoods, posteriors

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor, _posteriors_grad: Tensor) -> Any:
        (posteriors,) = ctx.saved_tensors
        singleton_dims = [1] * (posteriors.ndim - 1)
        scores_grad = posteriors * -loss_grad.view(-1, *singleton_dims)
        return None, scores_grad, *ctx.lattice_argument_grads


def compute_transducer_loss(
    arc_scores: Tensor, band_starts: Tensor, input_lengths: Tensor, target_lengths: Tensor, max_target_length: int,
    is_modified_topology: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return the negative log-likelihoods `(batch,)`, and the arc posteriors with the shape of `arc_scores`.

    Args:
        arc_scores: `(batch, frames, band_width, 2)`, each node's log-probabilities of the blank and the next token.
        band_starts: `(batch, frames)`, the token position of the first node of each frame's band.
        input_lengths: `(batch,)`, in frames.
        target_lengths: `(batch,)`, in tokens.
        max_target_length: An upper bound on `target_lengths`.
        is_modified_topology: Whether a token arc also consumes a frame.
    """
    compute_posteriors = get_kernel_module(arc_scores.device.type).compute_transducer_posteriors
    return _LatticeLossFunction.apply(
        compute_posteriors, arc_scores, band_starts, input_lengths, target_lengths, max_target_length,
        is_modified_topology,
    )  # fmt: skip


def ctc_loss(log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor) -> Tensor:
    """Return the CTC negative log-likelihoods `(batch,)`, with blank ID 0.

    `log_probs` is `(batch, frames, vocabulary)` and `targets` is `(batch, max_target_length)`. `input_lengths` and
    `target_lengths` are `(batch,)`, in frames and in tokens.
    """
    state_labels = targets.new_zeros(len(targets), 2 * targets.shape[1] + 1)
    state_labels[:, 1::2] = targets
    compute_posteriors = get_kernel_module(log_probs.device.type).compute_ctc_posteriors
    losses, _ = _LatticeLossFunction.apply(compute_posteriors, log_probs, state_labels, input_lengths, target_lengths)
    return losses


def compute_graph_loss(scores: Tensor, input_lengths: Tensor, graphs: Sequence[TrainingGraph]) -> Tensor:
    """Return the `(batch,)` negated log-sum over the paths of each graph, for `(batch, frames, labels)` `scores`."""
    return _LatticeLossFunction.apply(compute_graph_posteriors, scores, input_lengths, graphs)[0]
