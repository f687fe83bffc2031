"""The pruned transducer loss (arXiv 2206.13236): a fused joiner on top of a `LossEngine`'s lattice computations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from khumbu.losses.engine import LossEngine
from khumbu.ops.cpu import get_matmul_dtype
from khumbu.ops.joiner import compute_joiner_activations

MAX_LOGITS_PER_CHUNK = {"cpu": 1 << 21, "other": 1 << 26}
"""Logits per chunk of utterances, sized to fit a CPU's cache or to saturate a GPU. An utterance is never split."""
_NEGLIGIBLE_GRADIENT = 1e-6
_MAX_SPARSE_NODE_FRACTION = 0.9
"""The backward pass selects the nodes with a non-negligible gradient only if their fraction is below this value."""


class BatchLoss(NamedTuple):
    """One loss term of a batch, as a sum and per utterance."""

    total: Tensor
    """The differentiable scalar sum over the utterances."""
    per_utterance: Tensor
    """`(batch,)`, detached from the autograd graph."""

    @classmethod
    def from_utterance_losses(cls, losses: Tensor) -> "BatchLoss":
        """Build a `BatchLoss` from the differentiable `losses`, which are `(batch,)`."""
        return cls(losses.sum(), losses.detach())


class _JoinerTensors(NamedTuple):
    """The joiner's inputs and output layer parameters, or their gradients."""

    am_hidden: Tensor
    """`(batch, frames, dim)`."""
    lm_hidden: Tensor
    """`(batch, max_target_length + 1, dim)`."""
    weight: Tensor
    """`(vocabulary, dim)`."""
    bias: Tensor
    """`(vocabulary,)`."""


def compute_prune_range(
    requested_range: int, input_lengths: Sequence[int], target_lengths: Sequence[int], max_target_length: int
) -> int:
    """Return the band width for a batch, in token positions.

    `requested_range` is increased until every utterance can emit its `target_lengths` tokens within its `input_lengths`
    frames, and then limited to the lattice width, `max_target_length + 1`.
    """
    min_range = max(
        (target_length - 1) // input_length + 2
        for input_length, target_length in zip(input_lengths, target_lengths, strict=True)
    )
    return min(max(requested_range, min_range), max_target_length + 1)


def _compute_chunk_loss(
    engine: LossEngine, joiner: _JoinerTensors, joiner_grads: _JoinerTensors | None, chunk: slice, ranges: Tensor,
    targets: Tensor, input_lengths: Tensor, target_lengths: Tensor,
) -> Tensor:  # fmt: skip
    """Return the pruned losses of the utterances in `chunk`, and add their gradients to `joiner_grads` unless None."""
    ranges = ranges[chunk]
    utterance_count, frame_count, prune_range = ranges.shape
    utterance_indices = torch.arange(utterance_count, device=ranges.device)
    lm_indices = (ranges + joiner.lm_hidden.shape[1] * utterance_indices[:, None, None]).flatten(0, 1)
    am_rows = joiner.am_hidden[chunk].flatten(0, 1)
    lm_rows = joiner.lm_hidden[chunk].flatten(0, 1)
    activations = compute_joiner_activations(am_rows, lm_rows, lm_indices).flatten(0, 1)
    logits = torch.addmm(joiner.bias, activations, joiner.weight.T).float()
    logits = logits.view(-1, frame_count, prune_range, len(joiner.weight))
    losses, grad = engine.compute_pruned_loss(
        logits, ranges, targets[chunk], input_lengths[chunk], target_lengths[chunk]
    )
    if joiner_grads is None:
        return losses

    # `grad` is reassigned at each step of the backward pass, which frees the previous tensor.
    grad = grad.flatten(0, 2)
    node_indices = torch.arange(len(activations), device=ranges.device)
    # In a trained model, most nodes have a negligible posterior. On a GPU, counting them would synchronize the device.
    if ranges.device.type == "cpu":
        is_negligible = grad.amin(1) >= -_NEGLIGIBLE_GRADIENT  # False for NaN, which must propagate.
        active_indices = node_indices[~is_negligible]
        if len(active_indices) < _MAX_SPARSE_NODE_FRACTION * len(node_indices):
            node_indices = active_indices
            grad = grad.index_select(0, active_indices)
            activations = activations.index_select(0, active_indices)
    joiner_grads.bias.add_(grad.sum(0))
    grad = grad.to(joiner.weight.dtype)
    joiner_grads.weight.add_(grad.T @ activations)
    grad = torch.ops.aten.tanh_backward(grad @ joiner.weight, activations).float()
    joiner_grads.am_hidden[chunk].flatten(0, 1).index_add_(0, node_indices // prune_range, grad)
    joiner_grads.lm_hidden[chunk].flatten(0, 1).index_add_(0, lm_indices.flatten()[node_indices], grad)
    return losses


class _FusedJoinerLoss(torch.autograd.Function):
    """The joiner and the pruned loss, computed in chunks of utterances.

    The forward pass also computes the gradients, so no logits are saved for the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any, am_hidden: Tensor, lm_hidden: Tensor, weight: Tensor, bias: Tensor, engine: LossEngine,
        is_grad_enabled: bool, ranges: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor,
    ) -> Any:  # fmt: skip
        joiner = _JoinerTensors(am_hidden, lm_hidden, weight, bias)
        joiner_grads = None
        if is_grad_enabled:
            joiner_grads = _JoinerTensors(*(torch.zeros_like(tensor, dtype=torch.float32) for tensor in joiner))

        batch_size, frame_count, prune_range = ranges.shape
        max_logit_count = MAX_LOGITS_PER_CHUNK["cpu" if ranges.device.type == "cpu" else "other"]
        elements_per_utterance = frame_count * prune_range * max(weight.shape)
        chunk_size = max(1, max_logit_count // elements_per_utterance)
        chunk_losses = []
        for chunk_start in range(0, batch_size, chunk_size):
            chunk = slice(chunk_start, chunk_start + chunk_size)
            chunk_losses.append(
                _compute_chunk_loss(engine, joiner, joiner_grads, chunk, ranges, targets, input_lengths, target_lengths)
            )

        losses = torch.cat(chunk_losses)
        ctx.joiner_grads = joiner_grads
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, total_grad: Tensor, _losses_grad: Tensor) -> Any:
        scaled_grads = [grad * total_grad for grad in ctx.joiner_grads]
        return *scaled_grads, None, None, None, None, None, None


def compute_pruned_transducer_loss(
    engine: LossEngine,
    simple_inputs: tuple[Tensor, Tensor],
    joiner_inputs: tuple[Tensor, Tensor],
    output_layer: nn.Linear,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    prune_range: int,
) -> tuple[BatchLoss, BatchLoss]:
    """Return the simple loss, with logits `am + lm`, and the pruned loss, with logits `output_layer(tanh(am + lm))`.

    Args:
        engine: Computes the lattice sums and the prune ranges.
        simple_inputs: The simple joiner's am `(batch, frames, vocabulary)` and lm
            `(batch, max_target_length + 1, vocabulary)`.
        joiner_inputs: The full joiner's am `(batch, frames, dim)` and lm `(batch, max_target_length + 1, dim)`.
        output_layer: The full joiner's projection from `dim` to `vocabulary`.
        targets: `(batch, max_target_length)`, padded with the blank ID 0.
        input_lengths: `(batch,)`, in frames.
        target_lengths: `(batch,)`, in tokens.
        prune_range: The band width, from `compute_prune_range`.
    """
    am_logits, lm_logits = simple_inputs
    dtype = get_matmul_dtype(output_layer.weight)
    with torch.autocast("cuda" if targets.is_cuda else "cpu", enabled=False):
        simple_losses, occupancy = engine.compute_simple_loss(
            am_logits.float(), lm_logits.float(), targets, input_lengths, target_lengths
        )
        if prune_range > targets.shape[1]:  # The band covers the entire lattice.
            ranges = torch.arange(prune_range, device=targets.device).repeat(*am_logits.shape[:2], 1)
        else:
            ranges = engine.compute_prune_ranges(occupancy, input_lengths, target_lengths, prune_range)
        joiner_tensors = (
            tensor.to(dtype).contiguous() for tensor in (*joiner_inputs, output_layer.weight, output_layer.bias)
        )
        pruned_total, pruned_losses = _FusedJoinerLoss.apply(
            *joiner_tensors, engine, torch.is_grad_enabled(), ranges, targets, input_lengths, target_lengths
        )
    return BatchLoss.from_utterance_losses(simple_losses), BatchLoss(pruned_total, pruned_losses)
