"""Triton kernels for Zipformer's Balancer and Whiten. `khumbu.ops.regularizers` documents the equations and `settings`.

Each kernel reads the active flag `settings[0]` on the device, and skips its computation if the flag is 0. One CUDA
graph is therefore valid for every random draw, and an inactive regularizer costs little more than its kernel launches.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_SIZE = 64
_BALANCER_BLOCK_SIZE = 256
_MAX_PROGRAMS = 1024
"""A grid size that saturates a GPU. Programs loop over larger inputs, so that an inactive launch stays cheap."""
_EPSILON = tl.constexpr(1e-20)


@triton.jit(do_not_specialize=["row_count"])
def accumulate_moments_kernel(
    inputs: tl.tensor, settings: tl.tensor, moments: tl.tensor, row_count: int, row_stride: int,
    channel_count: int, BLOCK_ROWS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Atomically add each channel's mean and mean square to `moments`, which is `(2, channels)`."""
    if tl.load(settings) == 0:
        return
    channel = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    is_channel = channel < channel_count
    sums = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    square_sums = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    for first_row in range(tl.program_id(0) * BLOCK_ROWS, row_count, tl.num_programs(0) * BLOCK_ROWS):
        row = (first_row + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[:, None]
        mask = (row < row_count) & is_channel[None, :]
        x = tl.load(inputs + row * row_stride + channel[None, :], mask=mask, other=0).to(tl.float32)
        sums += x
        square_sums += x * x
    tl.atomic_add(moments + channel, tl.sum(sums, 0) / row_count, mask=is_channel, sem="relaxed")
    tl.atomic_add(moments + channel_count + channel, tl.sum(square_sums, 0) / row_count, mask=is_channel, sem="relaxed")


@triton.jit
def _get_excess_sign(x: tl.tensor, minimum: tl.tensor, maximum: tl.tensor) -> tl.tensor:
    """Return 1 where `x` is above `maximum`, -1 where it is below `minimum`, and 0 elsewhere."""
    return tl.where(x > maximum, 1.0, tl.where(x < minimum, -1.0, 0.0))


@triton.jit
def compute_balancer_coefficients_kernel(
    moments: tl.tensor, settings: tl.tensor, channel_count: int, strength: float, BLOCK_SIZE: tl.constexpr
) -> None:
    """Overwrite each channel's `moments` with the offset and slope of the Balancer's gradient correction."""
    if tl.load(settings) == 0:
        return
    channel = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    is_channel = channel < channel_count
    mean = tl.load(moments + channel, mask=is_channel, other=0)
    mean_square = tl.maximum(tl.load(moments + channel_count + channel, mask=is_channel, other=0), _EPSILON)
    variance = tl.maximum(mean_square - mean * mean, _EPSILON)
    ratio = mean / tl.sqrt(variance)
    min_ratio = tl.load(settings + 1)
    max_ratio = tl.load(settings + 2)
    ratio_term = _get_excess_sign(ratio, min_ratio, max_ratio) / tl.sqrt(variance)
    rms = tl.sqrt(mean_square)
    min_rms = tl.load(settings + 3)
    max_rms = tl.load(settings + 4)
    rms_term = _get_excess_sign(rms, min_rms, max_rms) / mean_square
    slope = rms_term - ratio_term * mean / variance
    offset = ratio_term * (1 + ratio * ratio)
    gradient_mean = offset + slope * mean
    gradient_rms = tl.sqrt(gradient_mean * gradient_mean + slope * slope * variance)
    scale = strength / tl.maximum(gradient_rms, _EPSILON)
    tl.store(moments + channel, offset * scale, mask=is_channel)
    tl.store(moments + channel_count + channel, slope * scale, mask=is_channel)


@triton.jit
def _load_centered_tile(
    inputs: tl.tensor, means: tl.tensor, row: tl.tensor, channel: tl.tensor, row_count: int, row_stride: int,
    channel_count: int,
) -> tl.tensor:  # fmt: skip
    """Load a tile of `inputs` in float32 and subtract the channel `means`. Out-of-bounds elements are 0."""
    is_channel = channel[None, :] < channel_count
    mask = (row < row_count) & is_channel
    x = tl.load(inputs + row * row_stride + channel[None, :], mask=mask, other=0).to(tl.float32)
    mean = tl.load(means + channel[None, :], mask=is_channel, other=0)
    return tl.where(mask, x - mean, 0)


@triton.jit(do_not_specialize=["row_count"])
def accumulate_covariance_kernel(
    inputs: tl.tensor, settings: tl.tensor, means: tl.tensor, covariance: tl.tensor, row_count: int, row_stride: int,
    channel_count: int, group_size: int, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Atomically add each channel group's covariance to the block diagonal of `covariance` `(channels, channels)`."""
    if tl.load(settings) == 0:
        return
    left_channel = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    right_channel = tl.program_id(2) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    accumulator = tl.zeros((BLOCK_SIZE, BLOCK_SIZE), tl.float32)
    for first_row in range(tl.program_id(0) * BLOCK_SIZE, row_count, tl.num_programs(0) * BLOCK_SIZE):
        row = (first_row + tl.arange(0, BLOCK_SIZE)).to(tl.int64)[:, None]
        left_tile = _load_centered_tile(inputs, means, row, left_channel, row_count, row_stride, channel_count)
        right_tile = _load_centered_tile(inputs, means, row, right_channel, row_count, row_stride, channel_count)
        accumulator = tl.dot(tl.trans(left_tile), right_tile, accumulator)
    is_same_group = left_channel[:, None] // group_size == right_channel[None, :] // group_size
    mask = is_same_group & (left_channel[:, None] < channel_count)
    offsets = left_channel[:, None] * channel_count + right_channel[None, :]
    tl.atomic_add(covariance + offsets, accumulator / row_count, mask=mask, sem="relaxed")


@triton.jit(do_not_specialize=["row_count"])
def multiply_by_covariance_kernel(
    inputs: tl.tensor, settings: tl.tensor, means: tl.tensor, covariance: tl.tensor, grads: tl.tensor,
    projections: tl.tensor, inner_products: tl.tensor, row_count: int, row_stride: int,
    channel_count: int, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Store `y = x @ covariance` in `projections`, where x is the centered input.

    Also add x.x, x.y, y.y and grad.grad, in this order, to `inner_products`.
    """
    if tl.load(settings) == 0:
        return
    channel = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    is_channel = channel[None, :] < channel_count
    for first_row in range(tl.program_id(0) * BLOCK_SIZE, row_count, tl.num_programs(0) * BLOCK_SIZE):
        row = (first_row + tl.arange(0, BLOCK_SIZE)).to(tl.int64)[:, None]
        y = tl.zeros((BLOCK_SIZE, BLOCK_SIZE), tl.float32)
        for first_input_channel in range(0, channel_count, BLOCK_SIZE):
            input_channel = first_input_channel + tl.arange(0, BLOCK_SIZE)
            offsets = input_channel[:, None] * channel_count + channel[None, :]
            covariance_mask = (input_channel[:, None] < channel_count) & is_channel
            covariance_tile = tl.load(covariance + offsets, mask=covariance_mask, other=0)
            input_tile = _load_centered_tile(inputs, means, row, input_channel, row_count, row_stride, channel_count)
            y = tl.dot(input_tile, covariance_tile, y)
        x = _load_centered_tile(inputs, means, row, channel, row_count, row_stride, channel_count)
        mask = (row < row_count) & is_channel
        grad = tl.load(grads + row * channel_count + channel[None, :], mask=mask, other=0).to(tl.float32)
        tl.store(projections + row * channel_count + channel[None, :], y, mask=mask)
        tl.atomic_add(inner_products, tl.sum(x * x), sem="relaxed")
        tl.atomic_add(inner_products + 1, tl.sum(x * y), sem="relaxed")
        tl.atomic_add(inner_products + 2, tl.sum(y * y), sem="relaxed")
        tl.atomic_add(inner_products + 3, tl.sum(grad * grad), sem="relaxed")


@triton.jit(do_not_specialize=["row_count"])
def add_whitening_gradient_kernel(
    inputs: tl.tensor, settings: tl.tensor, means: tl.tensor, grads: tl.tensor, inner_products: tl.tensor,
    outputs: tl.tensor, row_count: int, row_stride: int, strength: float, channel_count: int, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Overwrite the projections in `outputs` with `grads` plus the whitening correction.

    If the regularizer is inactive, or the whitening metric is below the limit `settings[1]`, copy `grads` unchanged.
    """
    channel = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    row = (tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)).to(tl.int64)[:, None]
    mask = (row < row_count) & (channel[None, :] < channel_count)
    offsets = row * channel_count + channel[None, :]
    grad = tl.load(grads + offsets, mask=mask, other=0).to(tl.float32)
    # Averaged over the rows, x.x is the trace of the covariance, and x.y is the trace of its square.
    trace = tl.load(inner_products) / row_count + _EPSILON
    trace_of_square = tl.load(inner_products + 1) / row_count
    trace_ratio = trace_of_square / trace
    is_active = tl.load(settings) != 0
    whitening_metric = trace_ratio * channel_count / trace
    if is_active & (whitening_metric >= tl.load(settings + 1)):
        squared_norm = tl.load(inner_products + 2) - trace_ratio * tl.load(inner_products + 1)
        direction_norm = tl.sqrt(tl.maximum(squared_norm, 0))
        x = _load_centered_tile(inputs, means, row, channel, row_count, row_stride, channel_count)
        direction = tl.load(outputs + offsets, mask=mask, other=0).to(tl.float32) - trace_ratio * x
        grad_norm = tl.sqrt(tl.load(inner_products + 3))
        grad += direction * tl.where(direction_norm > 0, strength * grad_norm / (direction_norm + _EPSILON), 0)
    tl.store(outputs + offsets, grad, mask=mask)


def _flatten_to_rows(x: Tensor) -> Tensor:
    """Reshape `(..., channels)` to `(rows, channels)` with a channel stride of 1."""
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _count_row_programs(row_count: int, programs_per_row_block: int, block_rows: int = _BLOCK_SIZE) -> int:
    """Return the grid size along the rows: one program per row block, limited by `_MAX_PROGRAMS` for the full grid."""
    row_block_count = triton.cdiv(row_count, block_rows)
    return max(1, min(row_block_count, _MAX_PROGRAMS // programs_per_row_block))


def _accumulate_moments(rows: Tensor, settings: Tensor, moments: Tensor) -> None:
    row_count, channel_count = rows.shape
    block_channels = min(_BLOCK_SIZE, triton.next_power_of_2(channel_count))
    block_rows = _BLOCK_SIZE * _BLOCK_SIZE // block_channels
    channel_block_count = triton.cdiv(channel_count, block_channels)
    grid = (_count_row_programs(row_count, channel_block_count, block_rows), channel_block_count)
    accumulate_moments_kernel[grid](
        rows, settings, moments, row_count, rows.stride(0), channel_count=channel_count, BLOCK_ROWS=block_rows,
        BLOCK_CHANNELS=block_channels,
    )  # fmt: skip


def compute_balancer_coefficients(x: Tensor, settings: Tensor, strength: float) -> Tensor:
    """Return the offset and slope `(2, channels)` of the Balancer's gradient correction for `x` `(..., channels)`."""
    channel_count = x.shape[-1]
    coefficients = settings.new_zeros(2, channel_count)
    _accumulate_moments(_flatten_to_rows(x), settings, coefficients)
    grid = (triton.cdiv(channel_count, _BALANCER_BLOCK_SIZE),)
    compute_balancer_coefficients_kernel[grid](
        coefficients, settings, channel_count, strength, BLOCK_SIZE=_BALANCER_BLOCK_SIZE
    )
    return coefficients


def add_whitening_gradient(x: Tensor, grad: Tensor, settings: Tensor, group_count: int, strength: float) -> Tensor:
    """Return `grad` plus the whitening correction for `x`. `x`, `grad` and the result are `(..., channels)`."""
    rows = _flatten_to_rows(x)
    row_count, channel_count = rows.shape
    row_stride = rows.stride(0)
    grad = grad.contiguous()
    output = torch.empty_like(grad)
    buffer_sizes = [channel_count**2, 2 * channel_count, 4]
    covariance, moments, inner_products = settings.new_zeros(sum(buffer_sizes)).split(buffer_sizes)
    block_count = triton.cdiv(channel_count, _BLOCK_SIZE)
    group_size = channel_count // group_count
    options = {"channel_count": channel_count, "BLOCK_SIZE": _BLOCK_SIZE, "num_stages": 1}

    # The channel means are the first half of `moments`.
    _accumulate_moments(rows, settings, moments)
    accumulate_covariance_kernel[_count_row_programs(row_count, block_count**2), block_count, block_count](
        rows, settings, moments, covariance, row_count, row_stride, group_size=group_size, **options
    )
    multiply_by_covariance_kernel[_count_row_programs(row_count, block_count), block_count](
        rows, settings, moments, covariance, grad, output, inner_products, row_count, row_stride, **options
    )
    add_whitening_gradient_kernel[triton.cdiv(row_count, _BLOCK_SIZE), block_count](
        rows, settings, moments, grad, inner_products, output, row_count, row_stride, strength, **options
    )
    return output
