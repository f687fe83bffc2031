"""The built-in loss engine: the steps of the pruned RNN-T loss (Kuang et al., arXiv 2206.13236), and CTC."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from khumbu.config.recipe import LossConfig
from khumbu.losses.lattice import compute_graph_loss, compute_transducer_loss, ctc_loss
from khumbu.losses.topologies import build_ctc_graph


def _make_arc_labels(targets: Tensor) -> Tensor:
    """Return `(batch, max_target_length + 1, 2)`: the blank ID and the next token ID at each token position."""
    return functional.pad(targets[..., None], (1, 0, 0, 1))


def _compute_suffix_minimum(x: Tensor) -> Tensor:
    """Return the cumulative minimum of `x` along dimension 1, from the last index to the first."""
    return x.flip(1).cummin(1).values.flip(1)


class BuiltinEngine:
    """A `LossEngine` that uses the kernels of `khumbu.losses.lattice`. The protocol documents the tensor shapes."""

    name = "builtin"

    def __init__(self, config: LossConfig) -> None:
        self.is_modified_topology = config.rnnt_topology == "modified"
        self.lm_scale = config.lm_scale

    def compute_simple_loss(
        self, am_logits: Tensor, lm_logits: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the simple loss, and the arc posteriors `(batch, frames, max_target_length + 1, 2)` as occupancy."""
        am_log_probs = am_logits.log_softmax(-1)
        lm_log_probs = lm_logits.log_softmax(-1)
        # Section 3.1: the softmax normalizer of a sum of logits is a matrix product.
        epsilon = torch.finfo(am_log_probs.dtype).tiny
        log_normalizers = (am_log_probs.exp() @ lm_log_probs.exp().transpose(1, 2) + epsilon).log()

        labels = _make_arc_labels(targets)
        frame_labels = labels.flatten(1)[:, None].expand(-1, am_log_probs.shape[1], -1)
        am_scores = am_log_probs.gather(2, frame_labels).unflatten(2, (-1, 2))
        # Section 3.3: the joint log-probability is interpolated with that of the predictor alone.
        arc_scores = (1 - self.lm_scale) * (am_scores - log_normalizers[..., None])
        arc_scores = arc_scores + lm_log_probs.gather(2, labels)[:, None]

        band_starts = input_lengths.new_zeros(arc_scores.shape[:2])
        return compute_transducer_loss(
            arc_scores, band_starts, input_lengths, target_lengths, targets.shape[1], self.is_modified_topology
        )

    def compute_prune_ranges(
        self, occupancy: Tensor, input_lengths: Tensor, target_lengths: Tensor, prune_range: int
    ) -> Tensor:
        """Select each frame's band with the highest occupancy, adjusted to contain a complete path (section 3.2)."""
        frame_indices = torch.arange(occupancy.shape[1], device=occupancy.device)
        if self.is_modified_topology:
            # Every path leaves each frame by exactly one arc.
            band_occupancy = occupancy.sum(-1).unfold(2, prune_range, 1).sum(-1)
        else:
            # The blank arcs inside the band, minus the token arc that enters the band from the preceding position.
            band_occupancy = occupancy[..., 0].unfold(2, prune_range, 1).sum(-1)
            band_occupancy[..., 1:] -= occupancy[..., : band_occupancy.shape[2] - 1, 1]
        final_starts = (target_lengths[:, None] - prune_range + 1).clamp(min=0)
        best_starts = torch.minimum(band_occupancy.argmax(2), final_starts)
        band_starts = torch.where(frame_indices < input_lengths[:, None] - 1, best_starts, final_starts)

        # Make the starts non-decreasing, and limit their increase per frame to what a path can advance.
        band_starts = _compute_suffix_minimum(band_starts)
        max_advance_per_frame = 1 if self.is_modified_topology else prune_range - 1
        max_starts = max_advance_per_frame * frame_indices
        band_starts = max_starts - _compute_suffix_minimum(max_starts - band_starts).clamp(min=0)
        return band_starts[..., None] + torch.arange(prune_range, device=band_starts.device)

    def compute_pruned_loss(
        self, logits: Tensor, ranges: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the pruned loss, and its gradient with respect to `logits`, computed from the arc posteriors."""
        utterance_indices = torch.arange(len(targets), device=targets.device)
        labels = _make_arc_labels(targets)[utterance_indices[:, None, None], ranges]
        log_probs = logits.log_softmax(-1)
        arc_scores = log_probs.gather(3, labels)
        losses, arc_posteriors = compute_transducer_loss(
            arc_scores, ranges[..., 0], input_lengths, target_lengths, targets.shape[1], self.is_modified_topology
        )
        node_posteriors = arc_posteriors.sum(3, keepdim=True)
        logits_grad = log_probs.exp_().mul_(node_posteriors)
        logits_grad.scatter_add_(3, labels, -arc_posteriors)
        return losses, logits_grad

    def ctc_loss(
        self,
        log_probs: Tensor,
        targets: Tensor,
        input_lengths: Tensor,
        target_lengths: Tensor,
        pronunciations: Sequence[list[list[list[int]]]] | None = None,
    ) -> Tensor:
        """Return the CTC loss of each utterance. With `pronunciations`, it is computed on the host."""
        if pronunciations is not None:
            graphs = [build_ctc_graph(words) for words in pronunciations]
            return compute_graph_loss(log_probs, input_lengths, graphs)
        return ctc_loss(log_probs, targets, input_lengths, target_lengths)
