"""Channels-last depthwise convolution, over time or over time and frequency.

In the kernels, a row is the channel vector of one frequency bin of one frame, and a tap is the channel vector of one
filter position.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn import functional

from khumbu.base.arrays import Array
from khumbu.base.jit import compile_parallel_kernel, compile_vector_kernel
from khumbu.ops.cpu import launch_kernel
from khumbu.ops.dispatch import allocate_like, register_operator, select_backend

_BLOCK_FRAMES = 32
"""Frames per block of the filter gradient. A block stays in the CPU cache during the loop over the taps."""


@compile_vector_kernel
def _accumulate_row_products(
    output: Array, a: Array, a_index: int, a_stride: int, b: Array, b_index: int, b_stride: int, term_count: int
) -> None:
    """Add `a[a_index + k * a_stride] * b[b_index + k * b_stride]` to `output` for each k below `term_count`.

    The loop over k is unrolled to reduce the loads and stores of `output`.
    """
    while term_count >= 4:
        a0 = a[a_index]
        a1 = a[a_index + a_stride]
        a2 = a[a_index + 2 * a_stride]
        a3 = a[a_index + 3 * a_stride]
        b0 = b[b_index]
        b1 = b[b_index + b_stride]
        b2 = b[b_index + 2 * b_stride]
        b3 = b[b_index + 3 * b_stride]
        for i in range(len(output)):
            output[i] += a0[i] * b0[i] + a1[i] * b1[i] + a2[i] * b2[i] + a3[i] * b3[i]
        a_index += 4 * a_stride
        b_index += 4 * b_stride
        term_count -= 4
    if term_count == 3:
        a0 = a[a_index]
        a1 = a[a_index + a_stride]
        a2 = a[a_index + 2 * a_stride]
        b0 = b[b_index]
        b1 = b[b_index + b_stride]
        b2 = b[b_index + 2 * b_stride]
        for i in range(len(output)):
            output[i] += a0[i] * b0[i] + a1[i] * b1[i] + a2[i] * b2[i]
        return
    for k in range(term_count):
        a0 = a[a_index + k * a_stride]
        b0 = b[b_index + k * b_stride]
        for i in range(len(output)):
            output[i] += a0[i] * b0[i]


@compile_vector_kernel
def _convolve_frame(
    x: Array, length: int, bin_count: int, taps: Array, width: int, window_start: int, output: Array
) -> None:
    """Accumulate one output frame `(bins, channels)`, whose receptive field starts at frame `window_start` of `x`."""
    first_tap_row = max(0, -window_start)
    end_tap_row = min(len(taps) // width, length - window_start)
    for output_bin in range(bin_count):
        first_input_bin = output_bin - width // 2
        for tap_column in range(max(0, -first_input_bin), min(width, bin_count - first_input_bin)):
            tap_index = first_tap_row * width + tap_column
            input_row = (window_start + first_tap_row) * bin_count + first_input_bin + tap_column
            _accumulate_row_products(
                output[output_bin], taps, tap_index, width, x, input_row, bin_count, end_tap_row - first_tap_row
            )


@compile_parallel_kernel
def _convolve_batch(
    x: Array, lengths: Array, bin_count: int, taps: Array, width: int, left_context: int, output: Array
) -> None:
    """Add the direct convolution of `x` with `taps` to `output`.

    `x` and `output` are `(batch, frames * bins, channels)`, and `taps` is `(height * width, channels)`.
    """
    frame_count = x.shape[1] // bin_count
    for index in prange(len(x) * frame_count):
        utterance = np.int64(index) // frame_count
        frame = np.int64(index) % frame_count
        output_frame = output[utterance, frame * bin_count : (frame + 1) * bin_count]
        _convolve_frame(x[utterance], lengths[utterance], bin_count, taps, width, frame - left_context, output_frame)


@compile_vector_kernel
def _correlate_utterance(
    x: Array, length: int, bin_count: int, output_grad: Array, width: int, left_context: int, tap_grads: Array
) -> None:
    """Add the cross-correlation of `x` and `output_grad`, both `(frames * bins, channels)`, to `tap_grads`."""
    frame_count = len(x) // bin_count
    for block_start in range(0, frame_count, _BLOCK_FRAMES):
        for output_bin in range(bin_count):
            for tap in range(len(tap_grads)):
                frame_shift = tap // width - left_context
                input_bin = output_bin + tap % width - width // 2
                if 0 <= input_bin < bin_count:
                    first_frame = max(block_start, -frame_shift)
                    end_frame = min(block_start + _BLOCK_FRAMES, frame_count, length - frame_shift)
                    output_row = first_frame * bin_count + output_bin
                    input_row = (first_frame + frame_shift) * bin_count + input_bin
                    term_count = end_frame - first_frame
                    _accumulate_row_products(
                        tap_grads[tap], output_grad, output_row, bin_count, x, input_row, bin_count, term_count
                    )


@compile_parallel_kernel
def _correlate_batch(
    x: Array, lengths: Array, bin_count: int, output_grad: Array, width: int, left_context: int, tap_grads: Array
) -> None:
    """Accumulate each utterance's filter gradient into `tap_grads`, which is `(batch, height * width, channels)`.

    The caller sums over the batch, so that the result does not depend on the thread count.
    """
    for utterance in prange(len(x)):
        _correlate_utterance(
            x[utterance], lengths[utterance], bin_count, output_grad[utterance], width, left_context,
            tap_grads[utterance],
        )  # fmt: skip


@register_operator(allocate_like)
def _compute_depthwise_conv(x: Tensor, lengths: Tensor, taps: Tensor, bias: Tensor, left_context: int) -> Tensor:
    """Convolve `x` `(batch, frames, bins, channels)` with `taps` `(height, width, channels)`, and add `bias`."""
    x = x.contiguous()
    if select_backend(x) == "triton":
        from khumbu.ops.gpu.depthwise import compute_convolution

        return compute_convolution(x, lengths.contiguous(), taps.contiguous(), bias, left_context)
    output = bias.expand(x.shape).clone(memory_format=torch.contiguous_format)
    bin_count = x.shape[2]
    width = taps.shape[1]
    flat_taps = taps.flatten(0, 1)
    output_rows = output.flatten(1, 2)
    launch_kernel(_convolve_batch, x.flatten(1, 2), lengths, bin_count, flat_taps, width, left_context, output_rows)
    return output


def _allocate_grads(
    output_grad: Tensor, x: Tensor, lengths: Tensor, taps: Tensor, left_context: int
) -> tuple[Tensor, Tensor]:
    height, width, channel_count = taps.shape
    return allocate_like(x), taps.new_empty(height * width + 1, channel_count)


@register_operator(_allocate_grads)
def _compute_depthwise_grads(
    output_grad: Tensor, x: Tensor, lengths: Tensor, taps: Tensor, left_context: int
) -> tuple[Tensor, Tensor]:
    """Return the gradient of `x`, and the parameter gradients `(height * width + 1, channels)` with the bias last."""
    x = x.contiguous()
    output_grad = output_grad.contiguous()
    if select_backend(x) == "triton":
        from khumbu.ops.gpu.depthwise import compute_convolution, compute_parameter_grads

        lengths = lengths.contiguous()
        input_grad = compute_convolution(output_grad, lengths, taps.contiguous(), None, left_context)
        return input_grad, compute_parameter_grads(x, lengths, taps, output_grad, left_context)
    batch_size, frame_count, bin_count, channel_count = x.shape
    height, width, _ = taps.shape
    grad_rows = output_grad.flatten(1, 2)

    input_grad = torch.zeros_like(grad_rows)
    padded_lengths = torch.full_like(lengths, frame_count)
    flipped_taps = taps.flatten(0, 1).flip(0)
    right_context = height - 1 - left_context
    launch_kernel(_convolve_batch, grad_rows, padded_lengths, bin_count, flipped_taps, width, right_context, input_grad)
    for utterance_grad, length in zip(input_grad, lengths.tolist(), strict=True):
        utterance_grad[length * bin_count :] = 0

    tap_grads = grad_rows.new_zeros(batch_size, height * width, channel_count)
    launch_kernel(_correlate_batch, x.flatten(1, 2), lengths, bin_count, grad_rows, width, left_context, tap_grads)
    bias_grad = grad_rows.sum((0, 1))
    return input_grad.view(x.shape), torch.cat([tap_grads.sum(0), bias_grad[None]])


class _DepthwiseFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, lengths: Tensor, taps: Tensor, bias: Tensor, left_context: int) -> Tensor:
        ctx.save_for_backward(x, lengths, taps)
        ctx.left_context = left_context
        return _compute_depthwise_conv(x, lengths, taps, bias, left_context)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> Any:
        x, lengths, taps = ctx.saved_tensors
        input_grad, parameter_grads = _compute_depthwise_grads(output_grad, x, lengths, taps, ctx.left_context)
        tap_grads = parameter_grads[:-1].view(taps.shape)
        bias_grad = parameter_grads[-1]
        return input_grad, None, tap_grads, bias_grad, None


def apply_depthwise_conv(x: Tensor, lengths: Tensor | None, weight: Tensor, bias: Tensor, left_context: int) -> Tensor:
    """Return the zero-padded depthwise convolution of `x`, with the shape of `x`.

    Args:
        x: `(batch, frames, bins, channels)`.
        lengths: `(batch,)`, in frames. Later frames are treated as zeros. None means that no frame is padding.
        weight: `(channels, 1, height, width)`. `height` spans frames, and `width` is centered on the output bin.
        bias: `(channels,)`.
        left_context: The number of frames of the receptive field that precede the output frame.
    """
    frame_count = x.shape[1]
    height, width = weight.shape[2:]
    backend = select_backend(x)
    if backend != "torch":
        if lengths is None:
            lengths = torch.full(x.shape[:1], frame_count, device=x.device)
        taps = weight[:, 0].permute(1, 2, 0).contiguous()
        if backend == "numba":
            x = x.float()
        return _DepthwiseFunction.apply(x, lengths, taps, bias, left_context)

    if lengths is not None:
        frame_mask = torch.arange(frame_count, device=x.device) < lengths[:, None]
        x = x * frame_mask[:, :, None, None]
    time_padding = left_context
    if 2 * left_context + 1 != height:  # conv2d supports only symmetric padding.
        x = functional.pad(x, (0, 0, 0, 0, left_context, height - 1 - left_context))
        time_padding = 0
    padding = (time_padding, width // 2)
    output = functional.conv2d(x.permute(0, 3, 1, 2), weight, bias, padding=padding, groups=len(weight))
    return output.permute(0, 2, 3, 1)
