"""The attention head: an autoregressive Transformer decoder, which also implements Whisper's decoder."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from khumbu.config.model import AttentionConfig
from khumbu.models.encoder import make_non_pad_mask
from khumbu.models.transformer import FeedForward, SelfAttention, compute_sinusoidal_positions, merge_heads, split_heads
from khumbu.ops.int8 import QuantizableLinear


@dataclass
class KeyValueCache:
    """The attention keys and values of each decoder layer.

    A row is one hypothesis. The rows of an utterance are adjacent and share its cross-attention keys and values.
    """

    cross_attention: list[Tensor]
    """For each layer, the keys and values of the encoder output: `(2, utterances, heads, frames, head_dim)`."""
    encoder_mask: Tensor | None
    """`(utterances, 1, 1, frames)`, true for frames that are not padding. None if there is no padding."""
    self_attention: list[list[Tensor]]
    """For each layer, a list with one `(2, rows, heads, tokens, head_dim)` tensor, or empty before the first token."""
    token_count: int = 0

    def copy_without_tokens(self) -> "KeyValueCache":
        """Return a cache that shares the cross-attention entries and has empty self-attention entries."""
        return KeyValueCache(self.cross_attention, self.encoder_mask, [[] for _ in self.cross_attention])

    def select_rows(self, row_indices: Tensor) -> None:
        """Replace the self-attention entries with their rows at `row_indices`, as after a beam search step."""
        self.self_attention = [
            [key_values.index_select(1, row_indices) for key_values in layer_cache]
            for layer_cache in self.self_attention
        ]

    def select_utterances(self, utterance_indices: Tensor) -> None:
        """Restrict the cross-attention entries and `encoder_mask` to `utterance_indices`."""
        for layer_index, key_values in enumerate(self.cross_attention):
            self.cross_attention[layer_index] = key_values.index_select(1, utterance_indices)
        if self.encoder_mask is not None:
            self.encoder_mask = self.encoder_mask[utterance_indices]


class _DecoderLayer(nn.Module):
    """A pre-norm Transformer decoder layer.

    Attributes, whose names are `state_dict` keys:
        attend, attend_norm: the self-attention module and its input normalization.
        listen_norm: the input normalization of cross-attention.
        query, audio, project: the query, key-value and output projections of cross-attention.
        feed, feed_norm: the feed-forward module and its input normalization.
    """

    def __init__(self, config: AttentionConfig, encoder_dim: int) -> None:
        super().__init__()
        dim = config.dim
        self.head_count = config.heads
        self.dropout = nn.Dropout(config.dropout)
        self.attend = SelfAttention(dim, config.heads)
        self.feed = FeedForward(dim, config.feedforward_dim)
        self.query = QuantizableLinear(dim, dim)
        self.audio = QuantizableLinear(encoder_dim, 2 * dim)
        self.project = QuantizableLinear(dim, dim)
        self.attend_norm = nn.LayerNorm(dim)
        self.listen_norm = nn.LayerNorm(dim)
        self.feed_norm = nn.LayerNorm(dim)

    def forward(
        self, x: Tensor, causal_mask: Tensor | None, cache: KeyValueCache, layer_index: int
    ) -> tuple[Tensor, Tensor]:
        """Return the output for `(rows, tokens, dim)` input, with the same shape, and the cross-attention queries.

        The queries are `(utterances, heads, rows_per_utterance * tokens, head_dim)`.
        """
        x = x + self.dropout(self.attend(self.attend_norm(x), causal_mask, cache.self_attention[layer_index]))

        keys, values = cache.cross_attention[layer_index]
        utterance_count = len(keys)
        queries = self.query(self.listen_norm(x)).view(utterance_count, -1, x.shape[2])
        queries = split_heads(queries, 1, self.head_count)[0]
        attended = functional.scaled_dot_product_attention(queries, keys, values, cache.encoder_mask)
        x = x + self.dropout(self.project(merge_heads(attended)).view(x.shape))

        x = x + self.dropout(self.feed(self.feed_norm(x)))
        return x, queries


class AttentionDecoder(nn.Module):
    """A Transformer decoder with tied input and output embeddings and a key-value cache.

    Attributes, whose names are `state_dict` keys:
        output: the projection to logits. Its weight is also the token embedding matrix.
        positions: learned position embeddings, as in Whisper. None selects sinusoidal embeddings.
    """

    def __init__(self, config: AttentionConfig, encoder_dim: int, vocabulary_size: int) -> None:
        super().__init__()
        self.config = config
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(_DecoderLayer(config, encoder_dim) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.dim)
        self.output = QuantizableLinear(config.dim, vocabulary_size, bias=False)
        self.positions = nn.Parameter(torch.zeros(config.positions, config.dim)) if config.positions else None
        self.max_tokens = config.positions or math.inf

        upper_layer_heads = range(config.layers // 2 * config.heads, config.layers * config.heads)
        flat_head_indices = config.alignment_heads or upper_layer_heads
        self._alignment_heads = [divmod(flat_index, config.heads) for flat_index in flat_head_indices]
        """The (layer index, head index) pairs that `compute_alignment_weights` averages."""

    def init_cache(self, encoder_out: Tensor, encoder_out_lengths: Tensor | None) -> KeyValueCache:
        """Return a cache with the cross-attention keys and values of `(utterances, frames, encoder_dim)` input.

        `encoder_out_lengths` is `(utterances,)`, in frames, or None if there is no padding.
        """
        _, frame_count, encoder_dim = encoder_out.shape
        if self.positions is None:  # The output of a convolutional encoder has no absolute position information.
            encoder_out = encoder_out + compute_sinusoidal_positions(0, frame_count, encoder_dim, encoder_out.device)
        cross_attention = [
            split_heads(layer.audio(encoder_out), 2, self.config.heads).contiguous()  # type: ignore[operator]
            for layer in self.layers
        ]
        encoder_mask = None
        if encoder_out_lengths is not None:
            encoder_mask = make_non_pad_mask(encoder_out_lengths, frame_count)[:, None].transpose(2, 3)
        return KeyValueCache(cross_attention, encoder_mask, [[] for _ in cross_attention])

    def forward(self, tokens: Tensor, cache: KeyValueCache) -> tuple[Tensor, list[Tensor]]:
        """Decode `(rows, tokens)` token IDs that follow those in `cache`, and append their keys and values to it.

        Return the `(rows, tokens, dim)` hidden states, which `output` maps to logits, and the cross-attention queries
        of each layer.
        """
        start = cache.token_count
        token_count = tokens.shape[1]
        end = start + token_count

        x = functional.embedding(tokens, self.output.weight)
        if self.positions is None:
            x = x * self.config.dim**0.5 + compute_sinusoidal_positions(start, token_count, self.config.dim, x.device)
        else:
            x = x + self.positions[start:end]
        x = self.dropout(x)

        causal_mask = None
        if token_count > 1:
            causal_mask = torch.ones(token_count, end, dtype=torch.bool, device=x.device).tril(start)
        layer_queries = []
        for layer_index, layer in enumerate(self.layers):
            x, queries = layer(x, causal_mask, cache, layer_index)
            layer_queries.append(queries)
        cache.token_count += token_count
        return self.norm(x), layer_queries

    def compute_alignment_weights(self, layer_queries: list[Tensor], cache: KeyValueCache) -> Tensor:
        """Compute the mean cross-attention weights of the alignment heads, from the queries that `forward` returns.

        The result is `(utterances, rows_per_utterance * tokens, frames)`.
        """

        def compute_head_scores(layer_index: int, head_index: int) -> Tensor:
            keys = cache.cross_attention[layer_index][0, :, head_index]
            return layer_queries[layer_index][:, head_index] @ keys.mT

        head_dim = layer_queries[0].shape[3]
        scores = torch.stack([compute_head_scores(*head) for head in self._alignment_heads], 1)
        scores = scores * head_dim**-0.5
        if cache.encoder_mask is not None:
            scores = scores.masked_fill(~cache.encoder_mask, -math.inf)
        return scores.softmax(-1).mean(1)

    def compute_sequence_losses(
        self,
        cache: KeyValueCache,
        prompts: Tensor,
        targets: Tensor,
        target_lengths: Tensor,
        eos_id: int,
        label_smoothing: float = 0,
    ) -> Tensor:
        """Compute the teacher-forced cross-entropy of each row, summed over its targets and a final `eos_id`.

        `prompts` is `(rows, prompt_length)`, `targets` is `(rows, max_target_length)`, and `target_lengths` is
        `(rows,)` on the CPU. The result is `(rows,)`, in nats.
        """
        last_prompt_position = prompts.shape[1] - 1
        hidden = self(torch.cat([prompts, targets], 1), cache)[0][:, last_prompt_position:]

        is_scored = torch.arange(hidden.shape[1]) <= target_lengths[:, None]
        row_indices, token_indices = is_scored.nonzero().T
        is_eos = token_indices == target_lengths[row_indices]
        row_indices = row_indices.to(targets.device, non_blocking=True)
        token_indices = token_indices.to(targets.device, non_blocking=True)
        is_eos = is_eos.to(targets.device, non_blocking=True)

        labels = functional.pad(targets, (0, 1))[row_indices, token_indices].masked_fill(is_eos, eos_id)
        logits = self.output(hidden[row_indices, token_indices]).float()
        token_losses = functional.cross_entropy(logits, labels, reduction="none", label_smoothing=label_smoothing)
        return token_losses.new_zeros(len(targets)).index_add(0, row_indices, token_losses)
