"""The consistency loss of CR-CTC (Yao et al., arXiv 2410.05101, equation 4)."""

import torch
from torch import Tensor
from torch.nn import functional


def compute_consistency_loss(log_probs: Tensor, input_lengths: Tensor) -> Tensor:
    """Return `(batch,)`: the KL divergence between each view and the other view of its utterance, summed over frames.

    `log_probs` is `(batch, frames, vocabulary)`, where rows 2i and 2i + 1 are two augmented views of one utterance.
    `input_lengths` is `(batch,)`, in frames. The other view is the target distribution, and receives no gradient.
    """
    target_log_probs = log_probs.detach().unflatten(0, (-1, 2)).flip(1).flatten(0, 1)
    divergence = functional.kl_div(log_probs, target_log_probs, reduction="none", log_target=True).sum(2)
    frame_mask = torch.arange(log_probs.shape[1], device=input_lengths.device) < input_lengths[:, None]
    return (divergence * frame_mask).sum(1)
