"""Frame-level cross-entropy training of the HMM head, against soft alignments that are recomputed in every step."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from khumbu.losses.graph import compute_graph_posteriors
from khumbu.losses.topologies import build_hmm_graph
from khumbu.models.hmm import HmmHead
from khumbu.text.lexicon import SILENCE_ID

_PRIOR_WEIGHT = 0.5
"""The exponent of the state prior by which posteriors are divided for alignment. At 1, phones absorb the pauses, and
at 0.2, silence absorbs the phones."""
_ACOUSTIC_SCALE = 0.6
"""Below 1, it smooths the alignments."""
_GMM_WEIGHT_AFTER_WARMUP = 0.4
"""The GMM keeps this weight in the alignment scores, which stops the boundaries between speech and silence drifting."""


def compute_frame_loss(
    head: HmmHead,
    log_probs: Tensor,
    lengths: Tensor,
    pronunciations: Sequence[list[list[list[int]]]],
    gmm_scores: Tensor | None = None,
    is_warming_up: bool = False,
) -> Tensor:
    """Return the `(batch,)` cross-entropy of `(batch, frames, states)` `log_probs` with the alignment posteriors.

    The alignment is forward-backward over each utterance's `pronunciations`, with optional silence. It is scored by
    `log_probs` and by `gmm_scores`, which are `(batch, frames, monophone states)`; during warm-up, by the latter
    alone. The loss also has the gradient that fits the head's prior to the alignments.
    """
    unit_table = head.unit_table.cpu().numpy()
    graphs = [build_hmm_graph(words, unit_table, SILENCE_ID) for words in pronunciations]
    log_prior = head.log_prior
    with torch.no_grad():
        scores = _ACOUSTIC_SCALE * (log_probs - _PRIOR_WEIGHT * log_prior)
        if gmm_scores is not None:
            padding = log_probs.shape[1] - gmm_scores.shape[1]
            gmm_scores = functional.pad(gmm_scores.to(log_probs.device), (0, 0, 0, padding))
            gmm_scores = gmm_scores.index_select(2, head.monophone_states)
            scores = gmm_scores if is_warming_up else scores.add_(gmm_scores, alpha=_GMM_WEIGHT_AFTER_WARMUP)
        _, posteriors = compute_graph_posteriors(scores, lengths, graphs)
    cross_entropy = -(posteriors * log_probs).sum((1, 2))
    prior_cross_entropy = -(posteriors.sum(1) * log_prior).sum(1)
    return cross_entropy + (prior_cross_entropy - prior_cross_entropy.detach())
