"""The k2 implementation of `khumbu.losses.engine.LossEngine`."""

from collections.abc import Sequence

import k2
import torch
from torch import Tensor

from khumbu.config.recipe import LossConfig
from khumbu.fsa.ctc import Pronunciations, compute_ctc_loss, compute_graph_ctc_loss, make_boundary


class K2Engine:
    """Computes the pruned transducer and CTC losses with k2. `LossEngine` documents the methods and tensor shapes."""

    name = "k2"

    def __init__(self, config: LossConfig) -> None:
        self.config = config

    def compute_simple_loss(
        self, am_logits: Tensor, lm_logits: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        return k2.rnnt_loss_smoothed(
            lm=lm_logits,
            am=am_logits,
            symbols=targets,
            termination_symbol=0,
            lm_only_scale=self.config.lm_scale,
            am_only_scale=0.0,
            boundary=make_boundary(input_lengths, target_lengths),
            rnnt_type=self.config.rnnt_topology,
            reduction="none",
            return_grad=True,
        )

    def compute_prune_ranges(
        self, occupancy: tuple[Tensor, Tensor], input_lengths: Tensor, target_lengths: Tensor, prune_range: int
    ) -> Tensor:
        boundary = make_boundary(input_lengths, target_lengths)
        return k2.get_rnnt_prune_ranges(*occupancy, boundary=boundary, s_range=prune_range)

    @torch.enable_grad()
    def compute_pruned_loss(
        self, logits: Tensor, ranges: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        logits = logits.detach().requires_grad_()
        boundary = make_boundary(input_lengths, target_lengths)
        losses = k2.rnnt_loss_pruned(logits, targets, ranges, 0, boundary, self.config.rnnt_topology, reduction="none")
        (logits_gradient,) = torch.autograd.grad(losses.sum(), logits)
        return losses.detach(), logits_gradient

    def ctc_loss(
        self,
        log_probs: Tensor,
        targets: Tensor,
        input_lengths: Tensor,
        target_lengths: Tensor,
        pronunciations: Sequence[list[Pronunciations]] | None = None,
    ) -> Tensor:
        modified = self.config.ctc_topology == "modified"
        if pronunciations is None:
            return compute_ctc_loss(log_probs, targets, input_lengths, target_lengths, modified)
        return compute_graph_ctc_loss(log_probs, pronunciations, input_lengths, modified)
