"""The Transformer modules (arXiv 1706.03762) that pretrained encoders and the attention decoder share."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from khumbu.ops.int8 import QuantizableLinear

AttentionMask = Tensor | list[int] | None
"""A boolean mask that is true for attended keys, an additive bias on the scores, the frame counts of utterances that
are packed into one row, or None for unrestricted attention."""


def split_heads(x: Tensor, projection_count: int, head_count: int) -> Tensor:
    """Reshape `(batch, frames, projection_count * dim)` to `(projection_count, batch, heads, frames, head_dim)`."""
    return x.unflatten(-1, (projection_count, head_count, -1)).permute(2, 0, 3, 1, 4)


def merge_heads(x: Tensor) -> Tensor:
    """Reshape `(batch, heads, frames, head_dim)` to `(batch, frames, heads * head_dim)`."""
    return x.transpose(1, 2).flatten(2)


def compute_sinusoidal_positions(start: int, position_count: int, dim: int, device: torch.device) -> Tensor:
    """Compute the `(position_count, dim)` sinusoidal embeddings of consecutive positions from `start`."""
    positions = torch.arange(start, start + position_count, device=device)
    frequencies = torch.logspace(0, -4, dim // 2, device=device)
    angles = positions[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], 1)


class FeedForward(nn.Module):
    """A position-wise feed-forward module on `(..., dim)`: the linear layer `expand`, GELU, and `project`."""

    def __init__(self, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.expand = QuantizableLinear(dim, hidden_dim)
        self.project = QuantizableLinear(hidden_dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.project(self.expand(x, apply_gelu=True))


class SelfAttention(nn.Module):
    """Multi-head self-attention. `expand` is the fused query-key-value projection, `project` the output projection."""

    def __init__(self, dim: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.expand = QuantizableLinear(dim, 3 * dim)
        self.project = QuantizableLinear(dim, dim)

    def forward(self, x: Tensor, mask: AttentionMask, past_key_values: list[Tensor] | None = None) -> Tensor:
        """Apply self-attention to `(batch, frames, dim)` input, and return the same shape.

        `past_key_values` is empty, or contains one `(2, batch, heads, past_frames, head_dim)` tensor with the keys and
        values of previous positions. The list is updated in place to include the positions of `x`.
        """
        projections = split_heads(self.expand(x), 3, self.head_count)
        if isinstance(mask, list):
            utterance_outputs = [
                merge_heads(functional.scaled_dot_product_attention(queries, keys, values))
                for queries, keys, values in projections.split(mask, 3)
            ]
            return self.project(torch.cat(utterance_outputs, 1))

        queries = projections[0]
        key_values = projections[1:]
        if past_key_values is not None:
            key_values = torch.cat([*past_key_values, key_values], 3)
            past_key_values[:] = [key_values]
        attended = merge_heads(functional.scaled_dot_product_attention(queries, key_values[0], key_values[1], mask))
        return self.project(attended)
