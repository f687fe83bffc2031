"""Zipformer's Swoosh activations (arXiv 2310.11230, equation 4), optionally fused with dropout and a linear layer."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor, nn
from torch.nn import functional

from khumbu.base.arrays import Array
from khumbu.base.jit import compile_parallel_kernel, compile_vector_kernel
from khumbu.ops.cpu import get_matmul_dtype, launch_kernel
from khumbu.ops.dispatch import is_compiling, select_backend
from khumbu.ops.scalar import ONE, ZERO, cast_to_array_dtype, exp, load_float32, log1p

_LINEAR_SLOPE = np.float32(0.08)
_BLOCK_ELEMENTS = 1 << 20
"""Activations per block. A block stays in the CPU cache between the kernel and the matrix products that read it."""


class SwooshParameters(NamedTuple):
    """The constants of `swoosh(x) = softplus(x - shift) - 0.08 * x - offset`."""

    shift: float
    offset: float


SWOOSH_L = SwooshParameters(shift=4.0, offset=0.035)
SWOOSH_R = SwooshParameters(shift=1.0, offset=0.313261687)


@compile_vector_kernel
def _compute_value_and_derivative(x: Any, shift: Any, offset: Any) -> Any:
    """Return Swoosh and its derivative at the float32 `x`. Both use `exp(-|x - shift|)`, which cannot overflow."""
    shifted = x - shift
    exponential = exp(-abs(shifted))
    softplus = (shifted if shifted > ZERO else ZERO) + log1p(exponential)
    value = softplus - _LINEAR_SLOPE * x - offset
    sigmoid = (ONE if shifted > ZERO else exponential) / (ONE + exponential)
    return value, sigmoid - _LINEAR_SLOPE


@compile_vector_kernel
def _compute_row_activations(x: Array, dropout_mask: Array, shift: Any, offset: Any, output: Array) -> None:
    for channel in range(len(x)):
        value, _ = _compute_value_and_derivative(load_float32(x[channel]), shift, offset)
        output[channel] = cast_to_array_dtype(output, value * dropout_mask[channel])


@compile_vector_kernel
def _compute_row_grad(x: Array, dropout_mask: Array, shift: Any, offset: Any, input_grad: Array, buffer: Array) -> None:
    for channel in range(len(x)):
        value, derivative = _compute_value_and_derivative(load_float32(x[channel]), shift, offset)
        channel_grad = load_float32(buffer[channel]) * derivative * dropout_mask[channel]
        input_grad[channel] = cast_to_array_dtype(input_grad, channel_grad)
        buffer[channel] = cast_to_array_dtype(buffer, value * dropout_mask[channel])


@compile_parallel_kernel
def _compute_block_activations(
    x: Array, dropout_mask: Array, first_row: int, rows_per_mask: int, shift: Any, offset: Any, output: Array
) -> None:
    """Write `swoosh(x) * dropout_mask` to `output`.

    `x` is a block `(rows, channels)` that starts at row `first_row` of the flattened batch. Each row of `dropout_mask`
    applies to `rows_per_mask` consecutive rows of the batch.
    """
    for row in prange(len(x)):
        mask_index = (first_row + np.int64(row)) // rows_per_mask
        _compute_row_activations(x[row], dropout_mask[mask_index], shift, offset, output[row])


@compile_parallel_kernel
def _compute_block_grad(
    x: Array, dropout_mask: Array, first_row: int, rows_per_mask: int, shift: Any, offset: Any, input_grad: Array,
    buffer: Array,
) -> None:  # fmt: skip
    """Backpropagate through `_compute_block_activations`, and write the gradient of `x` to `input_grad`.

    `buffer` contains the gradient of the activations on entry, and the recomputed activations on return.
    """
    for row in prange(len(x)):
        mask_index = (first_row + np.int64(row)) // rows_per_mask
        _compute_row_grad(x[row], dropout_mask[mask_index], shift, offset, input_grad[row], buffer[row])


class _SwooshFunction(torch.autograd.Function):
    """Swoosh of `(rows, channels)` with the Numba kernels."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, parameters: SwooshParameters) -> Tensor:
        ctx.save_for_backward(x)
        ctx.parameters = parameters
        shift, offset = np.array(parameters, np.float32)
        identity_mask = torch.ones(1, x.shape[1])
        output = torch.empty_like(x)
        launch_kernel(_compute_block_activations, x, identity_mask, 0, len(x), shift, offset, output)
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> Any:
        (x,) = ctx.saved_tensors
        shift, offset = np.array(ctx.parameters, np.float32)
        identity_mask = torch.ones(1, x.shape[1])
        input_grad = torch.empty_like(x)
        buffer = output_grad.clone(memory_format=torch.contiguous_format)
        launch_kernel(_compute_block_grad, x, identity_mask, 0, len(x), shift, offset, input_grad, buffer)
        return input_grad, None


def _split_into_row_blocks(x: Tensor) -> list[slice]:
    """Return slices that partition the rows of `x` into blocks of about `_BLOCK_ELEMENTS` elements."""
    block_count = max(1, x.numel() // _BLOCK_ELEMENTS)
    rows_per_block = math.ceil(len(x) / block_count)
    return [slice(start, start + rows_per_block) for start in range(0, len(x), rows_per_block)]


class _SwooshLinearFunction(torch.autograd.Function):
    """Swoosh, dropout and a linear layer on `(rows, channels)`, with the Numba kernels.

    The activations are not saved. The backward pass recomputes them, which is faster than reading them from memory.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dropout_mask: Tensor, weight: Tensor, bias: Tensor, parameters: SwooshParameters
    ) -> Tensor:
        ctx.save_for_backward(x, dropout_mask, weight)
        ctx.parameters = parameters
        shift, offset = np.array(parameters, np.float32)
        rows_per_mask = len(x) // len(dropout_mask)
        output = weight.new_empty(len(x), len(weight))
        for block in _split_into_row_blocks(x):
            activations = weight.new_empty(x[block].shape)
            launch_kernel(
                _compute_block_activations, x[block], dropout_mask, block.start, rows_per_mask, shift, offset,
                activations,
            )  # fmt: skip
            torch.addmm(bias, activations, weight.T, out=output[block])
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> Any:
        x, dropout_mask, weight = ctx.saved_tensors
        shift, offset = np.array(ctx.parameters, np.float32)
        rows_per_mask = len(x) // len(dropout_mask)
        input_grad = torch.empty_like(x)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32)
        for block in _split_into_row_blocks(x):
            # The kernel replaces the gradient of the activations in `buffer` with the activations.
            buffer = output_grad[block] @ weight
            launch_kernel(
                _compute_block_grad, x[block], dropout_mask, block.start, rows_per_mask, shift, offset,
                input_grad[block], buffer,
            )  # fmt: skip
            weight_grad += output_grad[block].T @ buffer
        return input_grad, None, weight_grad, output_grad.sum(0), None


class _TritonSwooshFunction(torch.autograd.Function):
    """Swoosh of a contiguous tensor with the Triton kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, parameters: SwooshParameters) -> Tensor:
        from khumbu.ops.gpu.swoosh import compute_swoosh

        ctx.save_for_backward(x)
        ctx.compute_swoosh = partial(compute_swoosh, shift=parameters.shift, offset=parameters.offset)
        return ctx.compute_swoosh(x)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        return ctx.compute_swoosh(x, output_grad=output_grad), None


def apply_swoosh(x: Tensor, parameters: SwooshParameters) -> Tensor:
    """Apply Swoosh elementwise to `x`, which is `(batch, frames, ...)`.

    `torch.compile` traces the reference implementation, which it fuses with the adjacent operations.
    """
    backend = "torch" if is_compiling() else select_backend(x)
    if backend == "numba":
        rows = x.flatten(2).flatten(0, 1).contiguous()
        return _SwooshFunction.apply(rows, parameters).view(x.shape)
    if backend == "triton":
        return _TritonSwooshFunction.apply(x.contiguous(), parameters)
    upcast_input = x.float() if x.dtype == torch.bfloat16 else x
    output = functional.softplus(upcast_input - parameters.shift) - 0.08 * upcast_input - parameters.offset
    return output.to(x.dtype)


def apply_swoosh_linear(
    x: Tensor, parameters: SwooshParameters, linear: nn.Linear, dropout_mask: Tensor | None = None
) -> Tensor:
    """Return `linear(swoosh(x) * dropout_mask)`, which is `(batch, ..., linear.out_features)`.

    `x` is `(batch, ..., channels)`. `dropout_mask` is `(batch, 1, channels)`, and requires a 3-dimensional `x`.
    """
    if is_compiling() or select_backend(x) != "numba":
        activations = apply_swoosh(x, parameters)
        if dropout_mask is not None:
            activations = activations * dropout_mask.to(x.dtype)
        return linear(activations)
    mask_rows = torch.ones(1, x.shape[-1]) if dropout_mask is None else dropout_mask[:, 0].float()
    dtype = get_matmul_dtype(x)
    rows = x.flatten(0, -2).contiguous()
    output = _SwooshLinearFunction.apply(rows, mask_rows, linear.weight.to(dtype), linear.bias.to(dtype), parameters)
    return output.view(*x.shape[:-1], -1)
