"""Triton kernels for direct channels-last depthwise convolution, with float32 accumulation.

A row is the channel vector of one frequency bin of one frame, and a tap is the channel vector of one filter position.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_ROWS = 64
_BLOCK_CHANNELS = 64
_BLOCK_FRAMES = 64


@triton.jit(do_not_specialize=["frame_count"])
def convolve_kernel(
    inputs: tl.tensor, lengths: tl.tensor, taps: tl.tensor, bias: tl.tensor, outputs: tl.tensor, frame_count: int,
    channel_count: int, BIN_COUNT: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, LEFT_CONTEXT: tl.constexpr,
    TRANSPOSED: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one tile of rows and channels of a direct depthwise convolution.

    If `TRANSPOSED`, compute the input gradient: the taps are flipped, `lengths` masks the output instead of the input,
    and `bias` is not read.
    """
    row_block_count = tl.cdiv(frame_count * BIN_COUNT, BLOCK_ROWS)
    utterance = tl.program_id(0) // row_block_count
    row = (tl.program_id(0) % row_block_count * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    channel = (tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS))[None, :]
    is_channel = channel < channel_count
    frame = row // BIN_COUNT
    output_bin = row % BIN_COUNT
    length = tl.minimum(tl.load(lengths + utterance).to(tl.int32), frame_count)
    input_length = frame_count if TRANSPOSED else length
    offsets = utterance.to(tl.int64) * frame_count * BIN_COUNT * channel_count + (row * channel_count + channel)

    accumulator = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    for tap_row in range(HEIGHT):
        frame_shift = LEFT_CONTEXT - tap_row if TRANSPOSED else tap_row - LEFT_CONTEXT
        is_frame = (frame + frame_shift >= 0) & (frame + frame_shift < input_length)
        for tap_column in tl.static_range(WIDTH):
            bin_shift = WIDTH // 2 - tap_column if TRANSPOSED else tap_column - WIDTH // 2
            input_bin = output_bin + bin_shift
            mask = is_frame & (input_bin >= 0) & (input_bin < BIN_COUNT) & is_channel
            row_shift = frame_shift * BIN_COUNT + bin_shift
            x = tl.load(inputs + offsets + row_shift * channel_count, mask=mask, other=0)
            x = x.to(tl.float32)
            tap = tl.load(taps + (tap_row * WIDTH + tap_column) * channel_count + channel, mask=is_channel, other=0)
            accumulator += x * tap
    if TRANSPOSED:
        accumulator = tl.where(frame < length, accumulator, 0)
    else:
        accumulator += tl.load(bias + channel, mask=is_channel, other=0)
    tl.store(outputs + offsets, accumulator, mask=(frame < frame_count) & is_channel)


@triton.jit(do_not_specialize=["frame_count"])
def correlate_kernel(
    inputs: tl.tensor, lengths: tl.tensor, grads: tl.tensor, partial_sums: tl.tensor, frame_count: int,
    channel_count: int, BIN_COUNT: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, LEFT_CONTEXT: tl.constexpr,
    BLOCK_FRAMES: tl.constexpr, BLOCK_TAPS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the filter gradient over `BLOCK_FRAMES` frames of one utterance, by cross-correlation.

    The bias is treated as an additional tap whose input is 1.
    """
    frame_block_count = tl.cdiv(frame_count, BLOCK_FRAMES)
    utterance = tl.program_id(0) // frame_block_count
    first_frame = tl.program_id(0) % frame_block_count * BLOCK_FRAMES
    tap = tl.arange(0, BLOCK_TAPS)[:, None]
    channel = (tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS))[None, :]
    is_channel = channel < channel_count
    frame_shift = tap // WIDTH - LEFT_CONTEXT
    bin_shift = tap % WIDTH - WIDTH // 2
    length = tl.minimum(tl.load(lengths + utterance).to(tl.int32), frame_count)
    utterance_offset = utterance.to(tl.int64) * frame_count * BIN_COUNT * channel_count
    window_pointers = inputs + utterance_offset + ((frame_shift * BIN_COUNT + bin_shift) * channel_count + channel)
    # Broadcasting the gradient pointers to the window's shape gives both loads the same register layout, which avoids
    # a layout conversion through shared memory in each iteration.
    grad_pointers = grads + utterance_offset + (0 * tap + channel)

    accumulator = tl.zeros((BLOCK_TAPS, BLOCK_CHANNELS), tl.float32)
    first_row = first_frame * BIN_COUNT
    end_row = tl.minimum(first_frame + BLOCK_FRAMES, frame_count) * BIN_COUNT
    for row in tl.range(first_row, end_row, loop_unroll_factor=4):
        frame = row // BIN_COUNT + frame_shift
        input_bin = row % BIN_COUNT + bin_shift
        is_frame = (frame >= 0) & (frame < length)
        mask = (tap < HEIGHT * WIDTH) & is_frame & (input_bin >= 0) & (input_bin < BIN_COUNT)
        x = tl.load(window_pointers + row * channel_count, mask=mask & is_channel, other=0).to(tl.float32)
        grad = tl.load(grad_pointers + row * channel_count, mask=is_channel, other=0).to(tl.float32)
        accumulator += tl.where(tap == HEIGHT * WIDTH, 1.0, x) * grad
    offsets = (tl.program_id(0).to(tl.int64) * (HEIGHT * WIDTH + 1) + tap) * channel_count + channel
    tl.store(partial_sums + offsets, accumulator, mask=(tap <= HEIGHT * WIDTH) & is_channel)


def _get_shape_arguments(x: Tensor, taps: Tensor, left_context: int) -> dict[str, int]:
    """Return the keyword arguments that both kernels take."""
    return {
        "BIN_COUNT": x.shape[2],
        "channel_count": x.shape[3],
        "HEIGHT": taps.shape[0],
        "WIDTH": taps.shape[1],
        "LEFT_CONTEXT": left_context,
        "BLOCK_CHANNELS": _BLOCK_CHANNELS,
    }


def compute_convolution(x: Tensor, lengths: Tensor, taps: Tensor, bias: Tensor | None, left_context: int) -> Tensor:
    """Convolve `x` `(batch, frames, bins, channels)` with `taps` `(height, width, channels)`, to the shape of `x`.

    `lengths` is `(batch,)` in frames, `bias` is `(channels,)`, and all tensors must be contiguous. If `bias` is None,
    `x` is the output gradient and the result is the input gradient.
    """
    batch_size, frame_count, bin_count, channel_count = x.shape
    output = torch.empty_like(x)
    grid = batch_size * triton.cdiv(frame_count * bin_count, _BLOCK_ROWS), triton.cdiv(channel_count, _BLOCK_CHANNELS)
    bias_or_placeholder = taps if bias is None else bias
    convolve_kernel[grid](
        x, lengths, taps, bias_or_placeholder, output, frame_count, TRANSPOSED=bias is None, BLOCK_ROWS=_BLOCK_ROWS,
        num_stages=1, **_get_shape_arguments(x, taps, left_context),
    )  # fmt: skip
    return output


def compute_parameter_grads(x: Tensor, lengths: Tensor, taps: Tensor, grad: Tensor, left_context: int) -> Tensor:
    """Return the gradients of the taps and, in the last row, of the bias, as `(height * width + 1, channels)`.

    The input `x` and the output gradient `grad` are contiguous `(batch, frames, bins, channels)`.
    """
    batch_size, frame_count, _, channel_count = x.shape
    tap_count = taps.shape[0] * taps.shape[1] + 1
    grid = batch_size * triton.cdiv(frame_count, _BLOCK_FRAMES), triton.cdiv(channel_count, _BLOCK_CHANNELS)
    partial_sums = taps.new_empty(grid[0], tap_count, channel_count)
    padded_tap_count = max(16, triton.next_power_of_2(tap_count))
    correlate_kernel[grid](
        x, lengths, grad, partial_sums, frame_count, BLOCK_FRAMES=_BLOCK_FRAMES, BLOCK_TAPS=padded_tap_count,
        num_stages=1, **_get_shape_arguments(x, taps, left_context),
    )  # fmt: skip
    return partial_sums.sum(0)
