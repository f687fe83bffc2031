"""Zipformer's attention weights, which each layer computes once, and the two modules that apply them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from khumbu.config.model import ZipformerConfig
from khumbu.models.encoder import StreamingCache
from khumbu.models.layers import make_scaled_linear
from khumbu.models.zipformer.constraints import Balancer, Whitener
from khumbu.models.zipformer.schedules import ScheduledModule, StepScheduler, make_bernoulli_setting
from khumbu.ops.attention import compute_relative_attention


class AttentionContext(NamedTuple):
    """The per-batch inputs that all layers of one stack share. Frames are at the stack's frame rate."""

    lengths: Tensor
    """`(batch,)`: the frame count of each utterance."""
    key_starts: Tensor
    """`(batch, frames)`: the index of the first key that each query attends to."""
    key_ends: Tensor
    """`(batch, frames)`: the exclusive end of each query's key range."""
    position_embeddings: Tensor
    """`(left_context_frames + 2 * frames - 1, position_dim)`: one row per relative position."""
    chunk_size: int | None
    """The frames per chunk, or None for full context."""
    streaming_cache: StreamingCache | None = None
    left_context_frames: int = 0
    """In streaming, the number of cached keys that precede the first query."""

    def prepend_left_context(self, x: Tensor) -> Tensor:
        """Prepend the cached left context to `(batch, frames, channels)` input in streaming; otherwise return `x`."""
        if self.streaming_cache:
            return self.streaming_cache.prepend_left_context(x, self.left_context_frames)
        return x


def compute_relative_position_embeddings(frame_count: int, dim: int, device: torch.device) -> Tensor:
    """Compute `(2 * frame_count - 1, dim)` Fourier features of the offsets from `1 - frame_count` to `frame_count - 1`.

    A logarithm and an arctangent compress the offsets, so that large offsets have similar embeddings and the sequence
    length is unbounded.
    """
    offsets = torch.arange(1 - frame_count, frame_count, device=device, dtype=torch.float32)[:, None]
    compressed_offsets = math.sqrt(dim) * offsets.sign() * torch.log1p(offsets.abs() / math.sqrt(dim))
    frequencies = torch.arange(1, dim // 2 + 1, device=device)
    angles = torch.atan(compressed_offsets * (2 * math.pi / dim)) * frequencies
    embeddings = torch.stack([angles.cos(), angles.sin()], -1).flatten(1)
    embeddings[:, -1] = 1
    return embeddings


def _split_heads(x: Tensor, head_count: int) -> Tensor:
    """Reshape `(batch, frames, heads * head_dim)` to `(batch, heads, frames, head_dim)`."""
    return x.reshape(x.shape[0], x.shape[1], head_count, -1).transpose(1, 2)


class AttentionWeights(ScheduledModule):
    """Multi-head attention weights with relative positions (icefall's `RelPositionMultiheadAttentionWeights`).

    Attributes, whose names are `state_dict` keys:
        expand: the fused projection to queries, keys and position queries.
        position: the projection of the relative position embeddings.
    """

    _DROP_POSITIONS_INDEX = 0
    _PENALIZE_SCORES_INDEX = 1

    def __init__(self, scheduler: StepScheduler, config: ZipformerConfig, dim: int, head_count: int) -> None:
        drop_positions = make_bernoulli_setting(((0, 0.5), (4000, 0)))
        penalize_scores = make_bernoulli_setting(0.1)
        super().__init__(scheduler, drop_positions, penalize_scores)
        query_size = head_count * config.query_dim
        position_size = head_count * config.position_head_dim
        self.head_count = head_count
        self.position_head_dim = config.position_head_dim
        self.projection_sizes = [query_size, query_size, position_size]
        self.expand = make_scaled_linear(dim, sum(self.projection_sizes), initial_scale=config.query_dim**-0.25)
        self.position = make_scaled_linear(config.position_dim, position_size, initial_scale=0.05, bias=False)
        self.key_balancer = Balancer(
            scheduler, positive_fraction_range=(0.4, 0.6), magnitude_range=(0, 100), probability=0.025
        )
        self.key_whitener = Whitener(scheduler, limit=3, group_count=head_count, strength=0.025)

    def forward(self, x: Tensor, context: AttentionContext) -> tuple[Tensor, Tensor]:
        """Compute the attention weights of `(batch, frames, dim)` input, which are 0 outside each query's key range.

        Return the `(batch, heads, frames, keys)` weights of all heads and the `(batch, frames, keys)` weights of the
        first head.
        """
        queries, keys, position_queries = self.expand(x).split(self.projection_sizes, -1)
        keys = context.prepend_left_context(self.key_whitener(self.key_balancer(keys)))

        position_keys = self.position(context.position_embeddings)
        position_keys = position_keys.t().reshape(self.head_count, self.position_head_dim, -1)
        if self.should_apply(self._DROP_POSITIONS_INDEX):
            position_keys = position_keys * (1 - self.settings[self._DROP_POSITIONS_INDEX])
        penalty_scale = 1e-4 if self.training else 0
        score_penalty = penalty_scale * self.settings[self._PENALIZE_SCORES_INDEX]

        queries = _split_heads(queries, self.head_count)
        keys = _split_heads(keys, self.head_count)
        position_queries = _split_heads(position_queries, self.head_count)
        return compute_relative_attention(
            queries, keys, position_queries, position_keys, context.key_starts, context.key_ends, score_penalty
        )


class SelfAttention(nn.Module):
    """Self-attention with precomputed weights. `expand` is the value projection, `project` the output projection."""

    def __init__(self, scheduler: StepScheduler, dim: int, head_count: int, value_dim: int) -> None:
        super().__init__()
        self.expand = nn.Linear(dim, head_count * value_dim)
        self.project = make_scaled_linear(head_count * value_dim, dim, initial_scale=0.05)
        self.whitener = Whitener(scheduler, limit=7.5, limit_growth_factor=3)

    def forward(self, x: Tensor, attention_weights: Tensor, context: AttentionContext) -> Tensor:
        """Map `(batch, frames, dim)` to the same shape, with `(batch, heads, frames, keys)` `attention_weights`."""
        head_count = int(attention_weights.shape[1])
        x = context.prepend_left_context(self.expand(x))
        x = attention_weights @ _split_heads(x, head_count)
        x = self.project(x.transpose(1, 2).flatten(2))
        return self.whitener(x)


class NonlinearAttention(ScheduledModule):
    """Single-head attention over gated values, with a gated output (icefall's `NonlinAttention`).

    Attributes, whose names are `state_dict` keys:
        expand: the fused projection to the tanh gate, the values and the output gate.
        project: the output projection.
    """

    def __init__(self, scheduler: StepScheduler, dim: int) -> None:
        use_uniform_weights = make_bernoulli_setting(((0, 0.25), (4000, 0.025)))
        super().__init__(scheduler, use_uniform_weights)
        hidden_dim = 3 * dim // 4
        self.expand = nn.Linear(dim, 3 * hidden_dim)
        self.project = make_scaled_linear(hidden_dim, dim, initial_scale=0.05)

        min_positive_fraction = ((0, 0.25), (20000, 0.05))
        max_positive_fraction = ((0, 0.75), (20000, 0.95))
        self.gate_balancer = Balancer(
            scheduler, positive_fraction_range=(min_positive_fraction, max_positive_fraction), magnitude_range=(0.5, 5)
        )
        self.value_whitener = Whitener(scheduler, limit=5)
        self.output_whitener = Whitener(scheduler, limit=5, limit_growth_factor=3)
        min_magnitude = ((0, 0.004), (4000, 0.02))
        self.output_balancer = Balancer(
            scheduler, positive_fraction_range=(0.3, 0.7), magnitude_range=(min_magnitude, 100), probability=0.05
        )

    def forward(self, x: Tensor, head_weights: Tensor, context: AttentionContext) -> Tensor:
        """Map `(batch, frames, dim)` to the same shape, with the `(batch, frames, keys)` weights of one head."""
        if self.should_apply():  # Occasional uniform weights encourage this head to use a wide context.
            is_attended = head_weights > 0
            uniform_weights = is_attended / is_attended.sum(-1, keepdim=True)
            head_weights = torch.where(self.settings[0] > 0, uniform_weights.to(head_weights.dtype), head_weights)
        gate, values, output_gate = self.expand(x).chunk(3, -1)
        x = self.value_whitener(values) * self.gate_balancer(gate).tanh()
        x = head_weights @ context.prepend_left_context(x)
        x = self.project(x * output_gate)
        return self.output_balancer(self.output_whitener(x))
