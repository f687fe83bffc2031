"""The interface between the training objective and the implementations of the lattice losses."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor


class LossEngine(Protocol):
    """Computes the CTC loss and the steps of the pruned RNN-T loss.

    Every loss is a negative log-likelihood per utterance, `(batch,)`. `targets` is `(batch, max_target_length)`, padded
    with the blank ID, which is 0. `input_lengths` and `target_lengths` are `(batch,)`, in frames and in tokens.
    """

    name: str

    def compute_simple_loss(
        self, am_logits: Tensor, lm_logits: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor
    ) -> tuple[Tensor, Any]:
        """Return the loss of a joiner that adds its inputs, and the arc occupancy in an engine-specific format.

        `am_logits` is `(batch, frames, vocabulary)`, and `lm_logits` is `(batch, max_target_length + 1, vocabulary)`.
        """

    def compute_prune_ranges(
        self, occupancy: Any, input_lengths: Tensor, target_lengths: Tensor, prune_range: int
    ) -> Tensor:
        """Return `(batch, frames, prune_range)`: the consecutive token positions that are retained at each frame.

        `occupancy` is the second result of `compute_simple_loss`.
        """

    def compute_pruned_loss(
        self, logits: Tensor, ranges: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the loss over the nodes in `ranges`, and the gradient of its sum with respect to `logits`.

        `logits` is `(batch, frames, prune_range, vocabulary)`, and `ranges` comes from `compute_prune_ranges`. The
        caller disables autograd.
        """

    def ctc_loss(
        self,
        log_probs: Tensor,
        targets: Tensor,
        input_lengths: Tensor,
        target_lengths: Tensor,
        pronunciations: Sequence[list[list[list[int]]]] | None = None,
    ) -> Tensor:
        """Return the CTC loss of `log_probs`, which is `(batch, frames, vocabulary)`.

        If `pronunciations` is not None, it replaces `targets`. `pronunciations[utterance][word]` lists the alternative
        token ID sequences of one word.
        """
