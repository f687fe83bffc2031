"""A lightweight convolutional encoder for small corpora and CPUs, where more epochs outperform a larger model.

Nearly all of its computation is dense matrix multiplication: spectrogram patches pass through shared filters and a
linear layer, then through blocks of a depthwise convolution and a two-layer perceptron.
"""

import random
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from khumbu.config.model import LightConfig
from khumbu.features.fbank import FRAME_SHIFT_SECONDS
from khumbu.models.encoder import DepthwiseConv, Encoder, StreamingCache, make_non_pad_mask, sample_channel_dropout_mask

_FEATURE_SCALE = 1 / 3
"""Scales log-mel energies to approximately unit variance."""
_PATCH_BIN_COUNT = 8
"""The mel bins in one patch. Patches overlap by half, in time and in frequency."""
_SPEECH_LOG_ENERGY_RANGE = 5.8
"""Frames within this log-energy (25 dB) of the utterance's peak are weighted as speech."""
_SPEECH_TRANSITION_WIDTH = 0.7
"""The log-energy width (3 dB) of the sigmoid at that threshold, which makes the output continuous in the features."""
TRAINING_CHUNK_SIZES = (8, 16, 32, None)
"""The chunk sizes that causal training samples from, in 20 ms frames. None is the full utterance."""


class _ChunkSizes(NamedTuple):
    """The chunk size before and after subsampling. None treats the utterance as one chunk."""

    feature_frames: int | None
    output_frames: int | None


def compute_speech_weights(features: Tensor, lengths: Tensor, causal: bool) -> Tensor:
    """Return `(batch, frames, 1)` weights for log-mel `(batch, frames, bins)`: about 0 for non-speech and padding.

    The ratios between the weights do not depend on the recording level.
    """
    # Pre-emphasis amplifies noise in the upper bins, and voiced speech has its energy in the lower ones.
    log_energy = features[:, :, : features.shape[2] // 2].float().logsumexp(2, keepdim=True)
    log_energy = log_energy.masked_fill(~make_non_pad_mask(lengths, features.shape[1]), -1e4)
    if causal:  # The peak is not known yet, so each frame is weighted by its amplitude.
        return (0.5 * log_energy).exp()
    threshold = log_energy.amax(1, keepdim=True) - _SPEECH_LOG_ENERGY_RANGE
    return ((log_energy - threshold) / _SPEECH_TRANSITION_WIDTH).sigmoid()


def _sum_by_chunk(x: Tensor, chunk_size: int) -> Tensor:
    """Sum `(batch, frames, channels)` over each chunk of `chunk_size` frames, to `(batch, chunks, channels)`."""
    batch_size, frame_count, channel_count = x.shape
    padded = functional.pad(x, (0, 0, 0, -frame_count % chunk_size))
    return padded.reshape(batch_size, -1, chunk_size, channel_count).sum(2)


def _add_previous_chunks(cumulative_sums: Tensor, streaming_cache: StreamingCache) -> Tensor:
    """Offset `(batch, chunks, channels)` cumulative sums by the total of the stream's previous chunks."""
    current_total = cumulative_sums[:, -1:]
    previous_total = streaming_cache.update_running_sum(current_total) - current_total
    return cumulative_sums + previous_total


def _compute_cumulative_mean(
    x: Tensor,
    lengths: Tensor,
    frame_weights: Tensor | None,
    chunk_size: int | None,
    streaming_cache: StreamingCache | None,
) -> Tensor:
    """Compute the `(batch, chunks, channels)` mean of `(batch, frames, channels)` up to the end of each chunk.

    A `chunk_size` of None treats the utterance as one chunk. `frame_weights` is `(batch, frames, 1)`, with 0 for
    padding; None weights all frames within `lengths` equally.
    """
    multipliers = make_non_pad_mask(lengths, x.shape[1]) if frame_weights is None else frame_weights
    x = x * multipliers

    if chunk_size is None:
        total_weights = lengths[:, None, None] if frame_weights is None else frame_weights.sum(1, keepdim=True)
        return x.sum(1, keepdim=True) / total_weights

    sums = _sum_by_chunk(x, chunk_size).cumsum(1)
    if frame_weights is None:
        chunk_ends = chunk_size * torch.arange(1, sums.shape[1] + 1, device=x.device)
        total_weights = torch.minimum(chunk_ends, lengths[:, None])[:, :, None]
    else:
        total_weights = _sum_by_chunk(frame_weights, chunk_size).cumsum(1)
    if streaming_cache:
        sums = _add_previous_chunks(sums, streaming_cache)
        total_weights = _add_previous_chunks(total_weights, streaming_cache)
    return sums / total_weights


def _expand_chunks_to_frames(x: Tensor, chunk_size: int | None, frame_count: int) -> Tensor:
    """Repeat `(batch, chunks, channels)` to `(batch, frame_count, channels)`, or leave a single chunk to broadcast."""
    if chunk_size is None:
        return x
    return x[:, :, None].expand(-1, -1, chunk_size, -1).flatten(1, 2)[:, :frame_count]


class _ConvBlock(nn.Module):
    """A residual depthwise convolution, followed by a residual feed-forward module.

    Attributes, whose names are `state_dict` keys:
        mix_norm: the input normalization of the convolution `conv`.
        norm, expand, project: the input normalization and the two linear layers of the feed-forward module.
        gate: the squeeze-and-excitation layer that scales the convolution's output, if `config.gated`.
    """

    def __init__(self, config: LightConfig, left_context_only: bool) -> None:
        super().__init__()
        hidden_dim = config.dim * config.expansion
        self.mix_norm = nn.LayerNorm(config.dim)
        self.conv = DepthwiseConv(config.dim, config.kernel, causal=left_context_only)
        self.norm = nn.LayerNorm(config.dim)
        self.expand = nn.Linear(config.dim, hidden_dim)
        self.project = nn.Linear(hidden_dim, config.dim, bias=False)
        self.gate = nn.Linear(config.dim, config.dim) if config.gated else None
        self.dropout_probability = config.dropout
        self.left_context_only = left_context_only

    def _apply_chunked_conv(
        self, x: Tensor, lengths: Tensor, chunk_size: int | None, streaming_cache: StreamingCache | None
    ) -> Tensor:
        """Apply dynamic chunk convolution (arXiv 2304.09325): input beyond the end of a frame's chunk is zero."""
        left_padding = self.conv.left_padding
        if streaming_cache:
            extended = streaming_cache.prepend_left_context(x, left_padding)
            return self.conv(extended, lengths + left_padding)[:, left_padding:]
        if chunk_size is None or self.left_context_only:
            return self.conv(x, lengths)

        batch_size, frame_count, channel_count = x.shape
        window_length = left_padding + chunk_size
        right_padding = -frame_count % chunk_size
        x = functional.pad(x * make_non_pad_mask(lengths, frame_count), (0, 0, left_padding, right_padding))
        window_starts = torch.arange(0, frame_count, chunk_size, device=x.device)
        frame_indices = window_starts[:, None] + torch.arange(window_length, device=x.device)
        windows = x.index_select(1, frame_indices.flatten()).reshape(-1, window_length, channel_count)
        convolved = self.conv(windows)[:, left_padding:]
        return convolved.reshape(batch_size, -1, channel_count)[:, :frame_count]

    def forward(
        self,
        x: Tensor,
        lengths: Tensor,
        frame_weights: Tensor | None,
        chunk_size: int | None,
        streaming_cache: StreamingCache | None,
    ) -> Tensor:
        """Map `(batch, frames, dim)` to the same shape. The `(batch, frames, 1)` `frame_weights` weight the gate."""
        normalized = self.mix_norm(x)
        convolved = self._apply_chunked_conv(normalized, lengths, chunk_size, streaming_cache)
        if self.gate:  # Squeeze-and-excitation (arXiv 2005.03191), which here mostly performs speaker adaptation.
            gate = self.gate(_compute_cumulative_mean(normalized, lengths, frame_weights, chunk_size, streaming_cache))
            gate = gate.sigmoid()
            x = torch.addcmul(x, convolved, _expand_chunks_to_frames(gate, chunk_size, x.shape[1]), value=2)
        else:
            x = x + convolved

        update = self.project(functional.silu(self.expand(self.norm(x))))
        if self.training:
            return torch.addcmul(x, update, sample_channel_dropout_mask(update, self.dropout_probability))
        return x + update


class LightEncoder(Encoder):
    """Mean normalization, subsampling by `config.stride`, and a stack of convolution blocks.

    Attributes, whose names are `state_dict` keys:
        patch: the filters that all time-frequency patches share. None if frames are only stacked.
        embed: the projection of the filter outputs, or of the stacked frames, to `dim` channels.
    """

    def __init__(self, config: LightConfig, feature_dim: int, causal: bool = False, chunk_frames: int = 16) -> None:
        super().__init__()
        self.dim = config.dim
        self.stride = config.stride
        self.causal = causal
        self.chunk_frames = chunk_frames
        self.frame_seconds = FRAME_SHIFT_SECONDS * config.stride
        self.left_context_only = causal and not config.chunked
        self.speech_mean = config.speech_mean

        self.patch: nn.Linear | None = None
        if config.patch_channels:
            self.patch = nn.Linear(2 * config.stride * _PATCH_BIN_COUNT, config.patch_channels)
        band_count = 2 * feature_dim // _PATCH_BIN_COUNT - 1
        patch_output_dim = config.patch_channels * band_count
        stacked_frame_dim = feature_dim * config.stride
        self.embed = nn.Linear(patch_output_dim or stacked_frame_dim, config.dim)
        self.blocks = nn.ModuleList(_ConvBlock(config, self.left_context_only) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.dim)

    def compute_output_length(self, input_length: int) -> int:
        return (input_length + self.stride - 1) // self.stride

    def get_compilation_units(self) -> list[nn.Module]:
        return [] if self.causal else list(self.blocks)

    def get_streaming_window(self, chunk_frames: int) -> tuple[int, int]:
        window_length = self.compute_output_length(2 * chunk_frames) * self.stride
        return window_length, window_length

    def _select_chunk_sizes(self, inference_chunk_frames: int) -> _ChunkSizes:
        """Return the chunk sizes for one batch: random in training, otherwise `inference_chunk_frames` 20 ms frames."""
        if self.left_context_only:
            return _ChunkSizes(1, 1)
        if not self.causal:
            return _ChunkSizes(None, None)
        chunk_frames = random.choice(TRAINING_CHUNK_SIZES) if self.training else inference_chunk_frames
        if not chunk_frames:
            return _ChunkSizes(None, None)
        output_frames = self.compute_output_length(2 * chunk_frames)
        return _ChunkSizes(output_frames * self.stride, output_frames)

    def _extract_patches(self, x: Tensor, streaming_cache: StreamingCache | None) -> Tensor:
        """Split `(batch, frames, bins)` into overlapping `(batch, frames / stride, bands, patch_size)` patches.

        Slicing replaces `unfold`, which the ONNX exporter supports only for fixed lengths.
        """
        if streaming_cache:
            x = streaming_cache.prepend_left_context(x, self.stride)
        else:
            left_padding = self.stride if self.causal else self.stride // 2
            x = functional.pad(x, (0, 0, left_padding, self.stride - left_padding))
        bin_stride = _PATCH_BIN_COUNT // 2
        half_band_count = x.shape[2] // bin_stride
        x = x[..., : half_band_count * bin_stride].reshape(x.shape[0], -1, self.stride, half_band_count, bin_stride)
        # Concatenate adjacent half-patches along frequency, then along time.
        x = torch.cat([x[:, :, :, :-1], x[:, :, :, 1:]], 4).transpose(2, 3).flatten(3)
        return torch.cat([x[:, :-1], x[:, 1:]], 3)

    def forward(
        self, features: Tensor, lengths: Tensor, streaming_cache: StreamingCache | None = None
    ) -> tuple[Tensor, Tensor]:
        """Encode `(batch, frames, bins)` features to `(batch, ceil(frames / stride), dim)`, with the output lengths."""
        frame_count = features.shape[1]
        inference_chunk_frames = frame_count // 2 if streaming_cache else self.chunk_frames
        chunk_sizes = self._select_chunk_sizes(inference_chunk_frames)
        frame_weights = compute_speech_weights(features, lengths, self.causal) if self.speech_mean else None

        # Subtracting each bin's mean removes the channel's frequency response and the recording level.
        mean = _compute_cumulative_mean(features, lengths, frame_weights, chunk_sizes.feature_frames, streaming_cache)
        mean = _expand_chunks_to_frames(mean, chunk_sizes.feature_frames, frame_count)
        x = (features - mean) * (make_non_pad_mask(lengths, frame_count) * _FEATURE_SCALE)

        x = functional.pad(x, (0, 0, 0, -frame_count % self.stride))
        if self.patch:
            x = functional.silu(self.patch(self._extract_patches(x, streaming_cache)))
        x = self.embed(x.reshape(x.shape[0], -1, self.embed.in_features)).float()
        lengths = (lengths + self.stride - 1) // self.stride
        if frame_weights is not None:
            frame_weights = _sum_by_chunk(frame_weights, self.stride)

        for block in self.blocks:
            x = block(x, lengths, frame_weights, chunk_sizes.output_frames, streaming_cache)
        return self.norm(x), lengths
