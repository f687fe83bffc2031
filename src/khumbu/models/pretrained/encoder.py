"""The pretrained encoder: a convolutional front end, Transformer layers and an optional `LightEncoder` after them."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from khumbu.config.model import ModelConfig, PretrainedConfig
from khumbu.features.waveform import PRETRAINED_SAMPLE_RATE
from khumbu.models.encoder import Encoder, make_non_pad_mask
from khumbu.models.light import LightEncoder
from khumbu.models.pretrained.front_ends import HOP_LENGTH, WHISPER_FRAME_COUNT, Wav2Vec2FrontEnd, WhisperFrontEnd
from khumbu.models.transformer import AttentionMask, FeedForward, SelfAttention

_TIME_MASK_FRAME_COUNT = 5
"""The length of one masked span in training."""


class _EncoderLayer(nn.Module):
    """A Transformer encoder layer: pre-norm if `config.norm_first`, otherwise post-norm.

    Attributes, whose names are `state_dict` keys:
        attend, attend_norm: the self-attention module and its normalization.
        feed, feed_norm: the feed-forward module and its normalization.
        gate, gate_scale: the gate projection and per-head scale of WavLM's gated relative position bias.
    """

    def __init__(self, config: PretrainedConfig) -> None:
        super().__init__()
        self.norm_first = config.norm_first
        self.head_count = config.heads
        self.attend = SelfAttention(config.dim, config.heads)
        self.feed = FeedForward(config.dim, config.feedforward_dim)
        self.attend_norm = nn.LayerNorm(config.dim)
        self.feed_norm = nn.LayerNorm(config.dim)
        if config.position_buckets:
            self.gate = nn.Linear(config.dim // config.heads, 2)
            self.gate_scale = nn.Parameter(torch.ones(config.heads))

    def _apply_self_attention(self, x: Tensor, mask: Any, position_bias: Tensor | None) -> Tensor:
        if position_bias is not None:  # WavLM's gated relative position bias (arXiv 2110.13900).
            outer_gate, inner_gate = self.gate(x.unflatten(2, (self.head_count, -1))).sigmoid().unbind(3)
            bias_scale = outer_gate * (inner_gate * self.gate_scale - 1) + 2
            gated_bias = bias_scale.transpose(1, 2)[..., None] * position_bias
            mask = gated_bias if mask is None else gated_bias.masked_fill(~mask, -math.inf)
        return self.attend(x, mask)

    def forward(
        self, x: Tensor, mask: AttentionMask, position_bias: Tensor | None, dropout_probability: float
    ) -> Tensor:
        """Map `(batch, frames, dim)` to the same shape. `position_bias` is `(heads, frames, frames)`."""

        def apply_dropout(update: Tensor) -> Tensor:
            return functional.dropout(update, dropout_probability)

        if self.norm_first:
            x = x + apply_dropout(self._apply_self_attention(self.attend_norm(x), mask, position_bias))
            return x + apply_dropout(self.feed(self.feed_norm(x)))
        x = self.attend_norm(x + apply_dropout(self._apply_self_attention(x, mask, position_bias)))
        return self.feed_norm(x + apply_dropout(self.feed(x)))


class PretrainedEncoder(Encoder):
    """A wav2vec 2.0, HuBERT, WavLM or Whisper encoder, whose input is 16 kHz samples.

    `run_frozen_layers` computes the part that training does not update, so training can cache its output.
    `run_trainable_layers` computes the remainder.

    Attributes, whose names are `state_dict` keys:
        norm: the normalization after the last layer if `config.norm_first`, otherwise before the first layer.
        offsets: WavLM's `(buckets, heads)` relative position bias table, or None.
        top: the `LightEncoder` that follows the pretrained layers, or None.
    """

    input_type = "samples"

    def __init__(self, model_config: ModelConfig) -> None:
        super().__init__()
        config = model_config.pretrained
        is_whisper = model_config.encoder == "whisper"
        self.config = config
        self.front_end = WhisperFrontEnd(config) if is_whisper else Wav2Vec2FrontEnd(config)
        self.layers = nn.ModuleList(_EncoderLayer(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.dim)
        position_bias_table = torch.zeros(config.position_buckets, config.heads) if config.position_buckets else None
        self.register_buffer("offsets", position_bias_table)
        self.top = LightEncoder(model_config.light, config.dim) if config.top else None

        self.dim = self.top.dim if self.top else config.dim
        subsampling_factor = self.top.stride if self.top else 1
        self.frame_seconds = HOP_LENGTH / PRETRAINED_SAMPLE_RATE * subsampling_factor
        if is_whisper:
            self.max_seconds = WHISPER_FRAME_COUNT * HOP_LENGTH / PRETRAINED_SAMPLE_RATE
            self.padded_seconds = self.max_seconds if config.padded else 0.0
        self.frozen_layer_count = 0

    def freeze_layers(self, layer_count: int) -> None:
        """Disable gradients for the front end and the first `layer_count` Transformer layers.

        `norm` is frozen too, unless it follows a trainable layer.
        """
        self.frozen_layer_count = min(layer_count, len(self.layers))
        self.front_end.requires_grad_(False)
        self.layers[: self.frozen_layer_count].requires_grad_(False)
        is_norm_trainable = self.config.norm_first and self.frozen_layer_count < len(self.layers)
        if not is_norm_trainable:
            self.norm.requires_grad_(False)

    def compute_trainable_output_length(self, frame_count: int) -> int:
        """Return the output frame count of `run_trainable_layers` for `frame_count` input frames."""
        return self.top.compute_output_length(frame_count) if self.top else frame_count

    def compute_output_length(self, input_length: int) -> int:
        return self.compute_trainable_output_length(self.front_end.compute_output_length(input_length))

    def _compute_position_bias(self, frame_count: int) -> Tensor | None:
        """Compute WavLM's `(heads, frame_count, frame_count)` relative position bias, or None for other models.

        Each small offset has a separate bucket, and larger offsets share logarithmically spaced buckets.
        """
        if not isinstance(self.offsets, Tensor):
            return None
        buckets_per_direction = len(self.offsets) // 2
        exact_bucket_count = buckets_per_direction // 2
        log_bucket_count = buckets_per_direction - exact_bucket_count

        relative_positions = torch.arange(1 - frame_count, frame_count, device=self.offsets.device)
        distances = relative_positions.abs()
        log_distances = (distances / exact_bucket_count).clamp(min=1).log()
        max_log_distance = math.log(self.config.position_reach / exact_bucket_count)
        log_buckets = exact_bucket_count + log_distances / max_log_distance * log_bucket_count
        log_buckets = log_buckets.long().clamp(max=buckets_per_direction - 1)
        buckets = torch.where(distances < exact_bucket_count, distances, log_buckets)
        buckets = buckets + buckets_per_direction * (relative_positions > 0)
        return self.offsets[buckets].T.unfold(1, frame_count, 1).flip(1)

    def _run_layers(self, layers: nn.Module, x: Tensor, lengths: Tensor, dropout_probability: float) -> Tensor:
        """Apply the children of `layers` to `(batch, frames, dim)` input.

        On a CPU, utterances are packed into one row, so that no computation is spent on padding. On a GPU, packing
        would require a synchronization with the host.
        """
        frame_count = x.shape[1]
        position_bias = self._compute_position_bias(frame_count)
        non_pad_mask = make_non_pad_mask(lengths, frame_count)
        can_pack = lengths.device.type == "cpu" and position_bias is None
        is_packed = can_pack and bool((lengths != frame_count).any())

        hidden = x
        attention_mask: AttentionMask
        if is_packed:
            hidden = x[non_pad_mask[..., 0]][None]
            attention_mask = lengths.tolist()
        elif can_pack:  # The batch has no padding.
            attention_mask = None
        else:
            attention_mask = non_pad_mask[:, None].transpose(2, 3)

        for layer in layers.children():
            hidden = layer(hidden, attention_mask, position_bias, dropout_probability)
        if is_packed:
            return hidden.new_zeros(x.shape).masked_scatter_(non_pad_mask, hidden)
        return hidden

    @torch.no_grad()
    def run_frozen_layers(self, samples: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the front end and the frozen layers to `(batch, samples)` audio with `(batch,)` lengths in samples.

        Return `(batch, frames, config.dim)` activations with a 20 ms frame shift, and their lengths in frames.
        """
        # The front ends normalize over a complete utterance, so each utterance is processed without batch padding.
        utterance_features = [
            self.front_end(waveform[:length]) for waveform, length in zip(samples, lengths.tolist(), strict=True)
        ]
        x = pad_sequence(utterance_features, batch_first=True)
        lengths = lengths.new_tensor([len(features) for features in utterance_features])
        if not self.config.norm_first:
            x = self.norm(x)
        x = self._run_layers(self.layers[: self.frozen_layer_count], x, lengths, dropout_probability=0)
        return x, lengths

    def _apply_time_masking(self, x: Tensor, lengths: Tensor) -> Tensor:
        """Replace random spans of `(batch, frames, dim)`, about `config.mask_share` of it, with the utterance mean."""
        batch_size, frame_count, _ = x.shape
        mean = (x * make_non_pad_mask(lengths, frame_count)).sum(1, keepdim=True) / lengths[:, None, None]
        uniform = torch.rand(batch_size, 1, frame_count + _TIME_MASK_FRAME_COUNT - 1, device=x.device)
        is_span_start = uniform * _TIME_MASK_FRAME_COUNT < self.config.mask_share
        time_mask = functional.max_pool1d(is_span_start.float(), _TIME_MASK_FRAME_COUNT, 1)
        return torch.where(time_mask.transpose(1, 2) > 0, mean, x)

    def run_trainable_layers(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Map the output of `run_frozen_layers` to the `(batch, frames, dim)` encoder output and its lengths."""
        if self.training and self.config.mask_share:
            x = self._apply_time_masking(x, lengths)
        dropout_probability = self.config.dropout if self.training else 0.0
        x = self._run_layers(self.layers[self.frozen_layer_count :], x, lengths, dropout_probability)
        if self.config.norm_first:
            x = self.norm(x)
        if self.top is None:
            return x, lengths
        if self.training:  # On a CPU, thresholding uniform samples is several times faster than `functional.dropout`.
            x = x * (torch.rand_like(x) >= self.config.top_dropout) / (1 - self.config.top_dropout)
        return self.top(x, lengths)

    def forward(self, samples: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        return self.run_trainable_layers(*self.run_frozen_layers(samples, lengths))
