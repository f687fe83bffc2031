"""The encoder interface, the streaming cache, and the masks and convolution that several encoders share."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from khumbu.ops.depthwise import apply_depthwise_conv


class StreamingCache:
    """The encoder state that is carried from one chunk to the next.

    Each state is a tensor with one row per stream. Every method call consumes the next of `previous_states` and appends
    its replacement to `next_states`, so the encoder must make the same calls in the same order for every chunk.
    """

    def __init__(self, previous_states: Sequence[Tensor] = ()) -> None:
        """An empty `previous_states` starts new streams, whose states are all zero."""
        self._previous_states = iter(previous_states)
        self.next_states: list[Tensor] = []

    def prepend_left_context(self, x: Tensor, context_frame_count: int) -> Tensor:
        """Return `(batch, frames, ...)` input with the preceding `context_frame_count` frames prepended on axis 1."""
        left_context = next(self._previous_states, None)
        if left_context is None:
            left_context = x.new_zeros(x.shape[0], context_frame_count, *x.shape[2:])
        extended = torch.cat([left_context, x], 1)
        self.next_states.append(extended[:, x.shape[1] :])
        return extended

    def update_running_sum(self, x: Tensor) -> Tensor:
        """Return the elementwise sum of `(batch, ...)` input over this chunk and all previous chunks."""
        running_sum = x + next(self._previous_states, 0)
        self.next_states.append(running_sum)
        return running_sum


class Encoder(nn.Module):
    """Base class of acoustic encoders.

    `forward` maps `(batch, frames, bins)` features or `(batch, samples)` audio, with `(batch,)` lengths, to
    `(batch, output_frames, dim)` encodings and their `(batch,)` lengths. The output for an utterance must not depend on
    the other utterances in the batch.
    """

    input_type: Literal["fbank", "samples"] = "fbank"
    frame_seconds: float
    """The frame shift of the output."""
    dim: int
    """The number of output channels."""
    max_seconds: float = math.inf
    """The maximum input duration that the position embeddings cover."""
    padded_seconds: float = 0
    """Shorter input is padded to this duration and has the same compute cost."""
    causal = False
    chunk_frames: int
    """The chunk size of a causal encoder at inference, in 20 ms frames."""

    def compute_output_length(self, input_length: int) -> int:
        """Return the output frame count for `input_length` feature frames or samples; at most 0 if it is too short."""
        raise NotImplementedError

    def compute_min_input_length(self, output_length: int) -> int:
        """Return the minimum input length, in feature frames or samples, that produces `output_length` frames."""
        return bisect_left(range(1 << 31), output_length, key=self.compute_output_length)

    def get_streaming_window(self, chunk_frames: int) -> tuple[int, int]:
        """Return the window length and window shift, in feature frames, for chunks of `chunk_frames` 20 ms frames.

        With a `StreamingCache` as its third argument, the `forward` method of a causal encoder takes consecutive
        windows. A window contains padding only at the end of a stream.
        """
        raise NotImplementedError

    def set_schedule_step(self, step: float) -> None:
        """Update the regularizers whose settings depend on the training step."""

    def get_compilation_units(self) -> list[nn.Module]:
        """Return the submodules that training compiles separately. With an empty list, the encoder runs in eager mode.

        A non-empty list guarantees that `forward` in training mode never synchronizes with the host, and that its
        operations depend only on the input shape, so that a CUDA graph can replay them. A causal encoder does not
        qualify, because it samples a chunk size for each batch.
        """
        return []


def make_non_pad_mask(lengths: Tensor, frame_count: int) -> Tensor:
    """Return a `(batch, frame_count, 1)` mask that is true for frames within the `(batch,)` `lengths`."""
    frame_indices = torch.arange(frame_count, device=lengths.device)
    return (frame_indices < lengths[:, None])[:, :, None]


def sample_channel_dropout_mask(x: Tensor, dropout_probability: float) -> Tensor:
    """Return a scaled `(batch, 1, channels)` dropout mask for `(batch, frames, channels)` input.

    Sharing the mask across frames requires far fewer random numbers than elementwise dropout.
    """
    keep_mask = torch.rand(x.shape[0], 1, x.shape[2], device=x.device) >= dropout_probability
    return keep_mask.to(x.dtype) / (1 - dropout_probability)


class DepthwiseConv(nn.Conv1d):
    """A depthwise convolution over time, zero-padded to preserve the frame count. If `causal`, it has no lookahead."""

    def __init__(self, channel_count: int, kernel_size: int, causal: bool = False) -> None:
        super().__init__(channel_count, channel_count, kernel_size, groups=channel_count)
        self.left_padding = kernel_size - 1 if causal else kernel_size // 2

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Convolve `(batch, frames, channels)` input. Frames beyond the `(batch,)` `lengths` are treated as zeros."""
        assert self.bias is not None
        output = apply_depthwise_conv(x.unsqueeze(2), lengths, self.weight.unsqueeze(3), self.bias, self.left_padding)
        return output.squeeze(2)
