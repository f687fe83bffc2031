"""The Zipformer encoder: stacks of layers at different frame rates (arXiv 2310.11230, figure 1)."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from khumbu.config.model import ModelConfig, ZipformerConfig
from khumbu.models.encoder import Encoder, StreamingCache
from khumbu.models.zipformer.attention import AttentionContext, compute_relative_position_embeddings
from khumbu.models.zipformer.layer import ZipformerLayer
from khumbu.models.zipformer.modules import Bypass, Downsample, sample_uniform
from khumbu.models.zipformer.schedules import Schedule, StepScheduler
from khumbu.models.zipformer.subsampling import CONTEXT_FRAMES, Conv2dSubsampling

TRAINING_CHUNK_SIZES = (16, 32, 64, None)
"""The chunk sizes that causal training samples from, in 20 ms frames. None is the full utterance."""
TRAINING_LEFT_CONTEXTS = (64, 128, 256, None)
"""The left context lengths that causal training samples from, in 20 ms frames. None is unlimited."""
_WARMUP_STEPS = 4000
_POSITION_DROPOUT_PROBABILITY = 0.15
_CHANNEL_MASK_PROBABILITY = 0.125


class _ChunkOptions(NamedTuple):
    """The chunk size and left context of one batch, in 20 ms frames. None is unlimited."""

    chunk_frames: int | None = None
    left_context_frames: int | None = None
    streaming_cache: StreamingCache | None = None
    processed_lengths: Tensor | None = None
    """`(batch,)`: in streaming, the frame count of each stream before this chunk."""


def _make_layer_skip_schedule(config: ZipformerConfig, stack_index: int, layer_index: int) -> Schedule:
    """Return the schedule of the probability that an utterance skips one layer.

    It starts at 0.5. The layers decay to their final probability in sequence, from the input to the output.
    """
    layer_count = config.layers[stack_index]
    steps_per_stack = _WARMUP_STEPS / (len(config.layers) + 1)
    start_step = steps_per_stack * (stack_index + 1 + layer_index / layer_count)
    end_step = start_step + steps_per_stack / layer_count
    final_probability = 0.035 * math.sqrt(config.downsampling[stack_index])
    return (start_step, 0.5), (end_step, final_probability)


class _EncoderStack(nn.Module):
    """Layers at one frame rate. A stack with downsampling upsamples its output and combines it with its input."""

    def __init__(self, scheduler: StepScheduler, config: ZipformerConfig, stack_index: int, causal: bool) -> None:
        super().__init__()
        self.downsampling_factor = config.downsampling[stack_index]
        self.dim = config.dims[stack_index]
        self.position_dim = config.position_dim
        self.unmasked_dim = min(config.unmasked_dims[stack_index], self.dim)
        self.layers = nn.ModuleList()
        for layer_index in range(config.layers[stack_index]):
            skip_schedule = _make_layer_skip_schedule(config, stack_index, layer_index)
            self.layers.append(ZipformerLayer(scheduler, config, stack_index, causal, skip_schedule))
        if self.downsampling_factor > 1:
            self.downsample = Downsample(self.downsampling_factor)
            self.bypass = Bypass(scheduler, self.dim)

    def _build_attention_context(self, x: Tensor, lengths: Tensor, options: _ChunkOptions) -> AttentionContext:
        """Compute the key ranges and position embeddings for the downsampled `(batch, frames, dim)` input."""
        frame_count = x.shape[1]
        chunk_size = (options.chunk_frames or 0) // self.downsampling_factor
        left_context_frames = (options.left_context_frames or 0) // self.downsampling_factor
        key_ends = lengths[:, None].repeat(1, frame_count)
        key_starts = torch.zeros_like(key_ends)

        if options.processed_lengths is not None:
            # At the start of a stream, part of the cached left context is zero padding, which is not attended to.
            processed_lengths = options.processed_lengths[:, None] // self.downsampling_factor
            key_starts = key_starts + (left_context_frames - processed_lengths).clamp(min=0)
            key_count = left_context_frames + chunk_size
            position_embeddings = compute_relative_position_embeddings(key_count, self.position_dim, x.device)
            return AttentionContext(
                lengths=lengths,
                key_starts=key_starts,
                key_ends=left_context_frames + key_ends,
                position_embeddings=position_embeddings[: key_count + chunk_size - 1],
                chunk_size=chunk_size,
                streaming_cache=options.streaming_cache,
                left_context_frames=left_context_frames,
            )

        if chunk_size:
            chunk_starts = torch.arange(frame_count, device=x.device) // chunk_size * chunk_size
            key_ends = torch.minimum(key_ends, chunk_starts + chunk_size)
            if left_context_frames:  # Every query needs at least one key, including the queries of padding frames.
                key_starts = torch.minimum((chunk_starts - left_context_frames).clamp(min=0), key_ends - 1)
        position_embeddings = compute_relative_position_embeddings(frame_count, self.position_dim, x.device)
        position_embeddings = functional.dropout(position_embeddings, _POSITION_DROPOUT_PROBABILITY, self.training)
        return AttentionContext(lengths, key_starts, key_ends, position_embeddings, chunk_size or None)

    def _make_channel_mask(self, keep_masks: Sequence[Tensor]) -> Tensor:
        """Return a `(batch, 1, dim)` mask from two `(batch, 1, 1)` `keep_masks`.

        A 0 in the first masks all channels from `unmasked_dim` upwards, and a 0 in the second masks their upper half.
        """
        keep_maskable, keep_upper_half = keep_masks
        channel_indices = torch.arange(self.dim, device=keep_maskable.device)
        upper_half_start = (self.unmasked_dim + self.dim) // 2
        channel_mask = torch.where(channel_indices < upper_half_start, keep_maskable, keep_maskable * keep_upper_half)
        return channel_mask.masked_fill(channel_indices < self.unmasked_dim, 1)

    def forward(
        self, x: Tensor, lengths: Tensor, options: _ChunkOptions, channel_keep_masks: Sequence[Tensor] | None
    ) -> Tensor:
        """Map `(batch, frames, input_dim)` to `(batch, frames, dim)`, both with a 20 ms frame shift."""
        x = functional.pad(x, (0, self.dim - int(x.shape[2])))  # Negative padding truncates the channels.
        stack_input = x
        if self.downsampling_factor > 1:
            x, lengths = self.downsample(x, lengths)
        context = self._build_attention_context(x, lengths, options)

        channel_mask = None
        if channel_keep_masks and self.unmasked_dim < self.dim:
            channel_mask = self._make_channel_mask(channel_keep_masks)
            x = x * channel_mask
        for layer in self.layers:
            x = layer(x, context, channel_mask)

        if self.downsampling_factor > 1:
            upsampled = x[:, :, None].expand(-1, -1, self.downsampling_factor, -1).flatten(1, 2)
            x = self.bypass(stack_input, upsampled[:, : stack_input.shape[1]])
        return x


class Zipformer(Encoder):
    """Convolutional subsampling to 20 ms frames (`front_end`), the stacks, and a final downsampling to 40 ms frames."""

    frame_seconds = 0.04

    def __init__(self, config: ModelConfig, feature_dim: int) -> None:
        super().__init__()
        stack_dims = config.zipformer.dims
        self.config = config
        self.scheduler = StepScheduler()
        self.causal = config.causal
        self.chunk_frames = config.chunk_frames
        self.dim = max(stack_dims)
        self.front_end = Conv2dSubsampling(self.scheduler, feature_dim, stack_dims[0])
        self.stacks = nn.ModuleList(
            _EncoderStack(self.scheduler, config.zipformer, stack_index, config.causal)
            for stack_index in range(len(stack_dims))
        )
        self.downsample = Downsample(2)

    def compute_output_length(self, input_length: int) -> int:
        subsampled_length = (input_length - 7) // 2
        return (subsampled_length + 1) // 2

    def set_schedule_step(self, step: float) -> None:
        self.scheduler.set_step(step)

    def get_compilation_units(self) -> list[nn.Module]:
        if self.causal:
            return []
        layers = [module for module in self.modules() if isinstance(module, ZipformerLayer)]
        return [self.front_end, *layers]

    def get_streaming_window(self, chunk_frames: int) -> tuple[int, int]:
        window_length = 2 * (chunk_frames + CONTEXT_FRAMES) + 7
        window_shift = 2 * chunk_frames
        return window_length, window_shift

    def compute_left_context_frames(self, chunk_frames: int, requested_frames: int | None = None) -> int:
        """Return the attention's left context in 20 ms frames, rounded down to a positive multiple of `chunk_frames`.

        `requested_frames` defaults to `config.left_context_frames`.
        """
        requested_frames = requested_frames or self.config.left_context_frames
        chunk_count = max(1, requested_frames // chunk_frames)
        return chunk_count * chunk_frames

    def _sample_training_chunk_options(self) -> _ChunkOptions:
        """Sample a chunk size, rounded up to a multiple of every downsampling factor, and a left context."""
        chunk_frames = random.choice(TRAINING_CHUNK_SIZES)
        requested_left_context = random.choice(TRAINING_LEFT_CONTEXTS)
        if chunk_frames is None:
            return _ChunkOptions()
        chunk_frames += -chunk_frames % math.lcm(*self.config.zipformer.downsampling)
        if requested_left_context is None:
            return _ChunkOptions(chunk_frames)
        return _ChunkOptions(chunk_frames, self.compute_left_context_frames(chunk_frames, requested_left_context))

    def _select_chunk_options(
        self, x: Tensor, lengths: Tensor, streaming_cache: StreamingCache | None
    ) -> _ChunkOptions:
        """Return the chunk options for the subsampled `(batch, frames, dim)` input, which is one chunk in streaming."""
        if streaming_cache:
            chunk_frames = int(x.shape[1])
            left_context_frames = self.compute_left_context_frames(chunk_frames)
            processed_lengths = streaming_cache.update_running_sum(lengths) - lengths
            return _ChunkOptions(chunk_frames, left_context_frames, streaming_cache, processed_lengths)
        if not self.causal:
            return _ChunkOptions()
        if self.training:
            return self._sample_training_chunk_options()
        return _ChunkOptions(self.chunk_frames, self.compute_left_context_frames(self.chunk_frames))

    def forward(
        self, features: Tensor, lengths: Tensor, streaming_cache: StreamingCache | None = None
    ) -> tuple[Tensor, Tensor]:
        """Encode `(batch, frames, bins)` features to `(batch, output_frames, dim)`, with the output lengths."""
        x, lengths = self.front_end(features, lengths, streaming_cache)
        chunk_options = self._select_chunk_options(x, lengths, streaming_cache)
        channel_keep_masks = None
        if self.training:
            channel_keep_masks = (sample_uniform(x, 2) >= _CHANNEL_MASK_PROBABILITY).to(x.dtype).chunk(2, -1)

        # Each output channel comes from the last stack whose dimension includes it.
        output = x[..., :0]
        for stack in self.stacks:
            x = stack(x, lengths, chunk_options, channel_keep_masks)
            stack_dim = x.shape[2]
            output = torch.cat([x, output[..., stack_dim:]], -1) if output.shape[2] > stack_dim else x
        return self.downsample(output, lengths)
