"""The transducer head: a stateless predictor (Ghodsi et al., 2020) and a joiner."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from khumbu.config.model import ModelConfig
from khumbu.models.layers import make_scaled_linear

CONTEXT_PADDING_ID = -1
"""The token ID that pads the predictor context before the initial blank. Its embedding is zero."""
_CHANNELS_PER_GROUP = 4


class Transducer(nn.Module):
    """The predictor and the joiners of a pruned RNN-T.

    Attributes, whose names are `state_dict` keys:
        embedding, conv: the predictor's token embedding and its grouped convolution over the context.
        from_encoder, from_predictor: the joiner's projections of the encoder output and the predictor output.
        output: the joiner's projection to logits.
        simple_acoustic, simple_language: the projections of the simple loss's additive joiner (icefall's
            `simple_am_proj` and `simple_lm_proj`).
    """

    def __init__(self, config: ModelConfig, encoder_dim: int, vocabulary_size: int) -> None:
        super().__init__()
        predictor_dim = config.predictor_dim
        group_count = predictor_dim // _CHANNELS_PER_GROUP
        self.context_size = config.context
        self.embedding = nn.Embedding(vocabulary_size, predictor_dim)
        self.conv: nn.Conv1d | None = None
        if self.context_size > 1:
            self.conv = nn.Conv1d(predictor_dim, predictor_dim, self.context_size, groups=group_count, bias=False)
        self.from_encoder = make_scaled_linear(encoder_dim, config.joiner_dim, initial_scale=0.25)
        self.from_predictor = make_scaled_linear(predictor_dim, config.joiner_dim, initial_scale=0.25)
        self.output = nn.Linear(config.joiner_dim, vocabulary_size)
        self.simple_acoustic = make_scaled_linear(encoder_dim, vocabulary_size, initial_scale=0.25)
        self.simple_language = make_scaled_linear(predictor_dim, vocabulary_size, initial_scale=0.25)

    def run_predictor(self, contexts: Tensor) -> Tensor:
        """Return the `(..., predictor_dim)` predictor output for `(..., context_size)` token IDs."""
        x = self.embedding(contexts.clamp(min=0)) * (contexts != CONTEXT_PADDING_ID)[..., None]
        if self.conv is None:
            return x[..., 0, :]
        # One small matrix product per group computes the grouped convolution many times faster on a CPU.
        group_count = self.conv.groups
        x = x.reshape(-1, self.context_size, group_count, _CHANNELS_PER_GROUP).permute(2, 0, 3, 1).flatten(2)
        x = x @ self.conv.weight.view(group_count, _CHANNELS_PER_GROUP, -1).transpose(1, 2)
        return x.transpose(0, 1).reshape(*contexts.shape[:-1], -1).relu()

    def run_predictor_on_targets(self, targets: Tensor, blank_id: int) -> Tensor:
        """Return the predictor output for every prefix of the `(batch, tokens)` `targets`, including the empty prefix.

        The result is `(batch, tokens + 1, predictor_dim)`.
        """
        padded_targets = functional.pad(targets, (1, 0), value=blank_id)
        padded_targets = functional.pad(padded_targets, (self.context_size - 1, 0), value=CONTEXT_PADDING_ID)
        contexts = padded_targets.unfold(1, self.context_size, 1)
        return self.run_predictor(contexts)

    def run_joiner(self, encoder_projection: Tensor, predictor_projection: Tensor) -> Tensor:
        """Return `(..., vocabulary_size)` logits from the outputs of `from_encoder` and `from_predictor`.

        Both arguments are `(..., joiner_dim)`, and are broadcast against each other.
        """
        return self.output(torch.tanh_(encoder_projection + predictor_projection))
