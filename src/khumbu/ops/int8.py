"""Dynamic int8 quantization of linear layers. An x86 CPU multiplies int8 at least twice as fast as float32.

Weights have one scale per output channel. Inputs have one scale and one offset per row, so that the result for a row
does not depend on the other rows. Before quantization, both are rotated by a Hadamard matrix (arXiv 2404.00456). The
rotation preserves their product, and distributes the outlier channels that would otherwise determine the scale.
"""

import math
import platform
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor, nn
from torch.nn import functional

from khumbu.base.arrays import Array
from khumbu.base.jit import compile_parallel_kernel, compile_vector_kernel
from khumbu.ops.cpu import launch_kernel
from khumbu.ops.scalar import HALF, ONE, compute_min_max, fit_polynomial

_UINT8_MAX = np.float32(255)
_INT8_MAX = 127
_EPSILON = np.float32(1e-20)
_GELU_INPUT_LIMIT = np.float32(4)
_NORMAL_CDF_COEFFICIENTS = fit_polynomial(
    lambda x_squared: np.vectorize(math.erf)(np.sqrt(x_squared / 2)) / (2 * np.sqrt(x_squared)),
    degree=7,
    lower_bound=0,
    upper_bound=float(_GELU_INPUT_LIMIT) ** 2,
)
"""The polynomial P for which 1/2 + x P(x^2) approximates the standard normal CDF up to |x| = `_GELU_INPUT_LIMIT`."""
_MIN_BUTTERFLY_STRIDE = 24
"""The Hadamard transform omits the stages with a smaller stride, whose loops are too short to be vectorized."""
_BLOCK_ELEMENTS = 1 << 20
"""Output elements per block. A block stays in the CPU cache between the matrix product and the dequantization."""
_MIN_BLOCK_ROWS = 512


@compile_vector_kernel
def _apply_radix4_butterfly(a: Array, b: Array, c: Array, d: Array) -> None:
    """Multiply each vector `(a[i], b[i], c[i], d[i])` in place by the 4 x 4 Hadamard matrix."""
    for i in range(len(a)):
        ab_sum = a[i] + b[i]
        ab_difference = a[i] - b[i]
        cd_sum = c[i] + d[i]
        cd_difference = c[i] - d[i]
        a[i] = ab_sum + cd_sum
        b[i] = ab_difference + cd_difference
        c[i] = ab_sum - cd_sum
        d[i] = ab_difference - cd_difference


@compile_vector_kernel
def _apply_hadamard_transform(x: Array) -> int:
    """Apply the first radix-4 stages of an unnormalized fast Walsh-Hadamard transform to the vector `x`, in place.

    Return the factor by which the squared norm of `x` has increased.
    """
    stride = len(x)
    while stride % 4 == 0 and stride >= 4 * _MIN_BUTTERFLY_STRIDE:
        stride //= 4
        for a_start in range(0, len(x), 4 * stride):
            b_start = a_start + stride
            c_start = a_start + 2 * stride
            d_start = a_start + 3 * stride
            _apply_radix4_butterfly(
                x[a_start:b_start], x[b_start:c_start], x[c_start:d_start], x[d_start : d_start + stride]
            )
    return len(x) // stride


@compile_vector_kernel
def _rotate_weights(weight: Array) -> None:
    """Transform each row of `weight` in place, scaled so that its product with a transformed input is unchanged."""
    for row in weight:
        scale = ONE / np.float32(_apply_hadamard_transform(row))
        for channel in range(len(row)):
            row[channel] *= scale


@compile_vector_kernel
def _quantize_row(input_row: Array, workspace: Array, quantized_row: Array, scale_and_offset: Array) -> None:
    """Apply the Hadamard transform to a copy of `input_row`, then asymmetric min-max quantization to uint8."""
    for channel in range(len(workspace)):
        workspace[channel] = input_row[channel]
    _apply_hadamard_transform(workspace)
    min_value, max_value = compute_min_max(workspace)
    scale = max(max_value - min_value, _EPSILON) / _UINT8_MAX
    inverse_scale = ONE / scale
    for channel in range(len(quantized_row)):
        quantized_row[channel] = np.uint8(np.int32((workspace[channel] - min_value) * inverse_scale + HALF))
    scale_and_offset[0] = scale
    scale_and_offset[1] = min_value


@compile_parallel_kernel
def _quantize_rows(
    flat_input: Array, row_stride: int, workspace: Array, quantized: Array, scales_and_offsets: Array
) -> None:
    """Quantize the rows that start every `row_stride` elements of `flat_input`, in one task per row of `workspace`."""
    for task in prange(len(workspace)):
        first_row = np.int64(task) * len(quantized) // len(workspace)
        end_row = (np.int64(task) + 1) * len(quantized) // len(workspace)
        for row in range(first_row, end_row):
            input_row = flat_input[row * row_stride : row * row_stride + quantized.shape[1]]
            _quantize_row(input_row, workspace[task], quantized[row], scales_and_offsets[row])


@compile_vector_kernel
def _approximate_gelu(x: Any) -> Any:
    """Return GELU of the float32 `x`, from a polynomial approximation of the normal CDF. The error is within 3e-4."""
    x = x if x > -_GELU_INPUT_LIMIT else -_GELU_INPUT_LIMIT
    clamped = x if x < _GELU_INPUT_LIMIT else _GELU_INPUT_LIMIT
    c = _NORMAL_CDF_COEFFICIENTS
    x2 = clamped * clamped
    polynomial = ((((((c[0] * x2 + c[1]) * x2 + c[2]) * x2 + c[3]) * x2 + c[4]) * x2 + c[5]) * x2 + c[6]) * x2 + c[7]
    return x * (HALF + clamped * polynomial)


@compile_vector_kernel
def _dequantize_row(
    product: Array, scale: Any, offset: Any, weight_sums: Array, bias: Array, apply_gelu: bool, output: Array
) -> None:
    """Apply an input row's `scale` and `offset` to its matrix `product`, add `bias`, and optionally apply GELU."""
    if apply_gelu:
        for channel in range(len(output)):
            pre_activation = product[channel] * scale + offset * weight_sums[channel] + bias[channel]
            output[channel] = _approximate_gelu(pre_activation)
    else:
        for channel in range(len(output)):
            output[channel] = product[channel] * scale + offset * weight_sums[channel] + bias[channel]


@compile_parallel_kernel
def _dequantize_rows(
    products: Array, scales_and_offsets: Array, weight_sums: Array, bias: Array, apply_gelu: bool, output: Array
) -> None:
    for row in prange(len(output)):
        scale = scales_and_offsets[row, 0]
        offset = scales_and_offsets[row, 1]
        _dequantize_row(products[row], scale, offset, weight_sums, bias, apply_gelu, output[row])


@compile_vector_kernel
def _compute_linear_gelu_row(window: Array, weight: Array, bias: Array, output: Array) -> None:
    """Write `gelu(window @ weight + bias)` to `output`, unrolled for a `window` of 10 samples."""
    x0, x1, x2, x3, x4 = window[0], window[1], window[2], window[3], window[4]
    x5, x6, x7, x8, x9 = window[5], window[6], window[7], window[8], window[9]
    for i in range(len(output)):
        first_half = x0 * weight[0, i] + x1 * weight[1, i] + x2 * weight[2, i] + x3 * weight[3, i] + x4 * weight[4, i]
        second_half = x5 * weight[5, i] + x6 * weight[6, i] + x7 * weight[7, i] + x8 * weight[8, i] + x9 * weight[9, i]
        output[i] = _approximate_gelu(first_half + second_half + bias[i])


@compile_parallel_kernel
def _compute_linear_gelu_rows(windows: Array, weight: Array, bias: Array, output: Array) -> None:
    for row in prange(len(output)):
        _compute_linear_gelu_row(windows[row], weight, bias, output[row])


def compute_approximate_linear_gelu(windows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return `gelu(linear(windows, weight, bias))`, with a GELU that is accurate enough for an int8 layer's input.

    `windows` is `(rows, 10)`, `weight` is `(channels, 10)`, `bias` is `(channels,)` and the result `(rows, channels)`.
    """
    output = torch.empty(len(windows), len(weight))
    launch_kernel(_compute_linear_gelu_rows, windows, weight.T, bias, output)
    return output


class _PackedInt8Linear:
    """A linear layer whose weight is rotated, quantized to int8 and prepacked for oneDNN."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        out_features, in_features = weight.shape
        weight = weight.detach().clone()
        _rotate_weights(weight.numpy())

        # AVX2 adds adjacent products in int16, so 255 times the sum of two adjacent weights must not overflow it.
        pairs = functional.pad(weight, (0, in_features % 2)).unflatten(1, (-1, 2))
        max_abs_weight = weight.abs().amax(1)
        max_abs_pair_sum = (pairs[..., 0] + pairs[..., 1]).abs_().amax(1)
        self._weight_scales = torch.maximum(max_abs_weight, max_abs_pair_sum).clamp(min=float(_EPSILON)) / _INT8_MAX

        quantized_weight = (weight / self._weight_scales[:, None]).round_()
        self._weight_sums = quantized_weight.sum(1) * self._weight_scales
        self._weight_zero_points = torch.zeros(out_features, dtype=torch.int64)
        self._packed_weight = torch.ops.onednn.qlinear_prepack(quantized_weight.to(torch.int8), None)
        self._bias = torch.zeros(out_features) if bias is None else bias
        self._in_features = in_features

    def __call__(self, flat_input: Tensor, row_count: int, row_stride: int, apply_gelu: bool) -> Tensor:
        """Return `(row_count, out_features)` for the rows that start every `row_stride` elements of `flat_input`."""
        output = torch.empty(row_count, len(self._weight_scales))
        block_count = max(1, min(output.numel() // _BLOCK_ELEMENTS, row_count // _MIN_BLOCK_ROWS))
        rows_per_block = math.ceil(row_count / block_count)
        for first_row in range(0, row_count, rows_per_block):
            block_input = flat_input[first_row * row_stride :]
            block_output = output[first_row : first_row + rows_per_block]
            quantized = torch.empty(len(block_output), self._in_features, dtype=torch.uint8)
            scales_and_offsets = torch.empty(len(block_output), 2)
            workspace = torch.empty(torch.get_num_threads(), self._in_features)
            launch_kernel(_quantize_rows, block_input, row_stride, workspace, quantized, scales_and_offsets)
            # oneDNN uses scale 1 and zero point 0 for the input. `_dequantize_rows` applies the per-row values.
            products = torch.ops.onednn.qlinear_pointwise(
                quantized, 1.0, 0, self._packed_weight, self._weight_scales, self._weight_zero_points, None, 1.0, 0,
                torch.float32, "none", [], "",
            )  # fmt: skip
            launch_kernel(
                _dequantize_rows, products, scales_and_offsets, self._weight_sums, self._bias, apply_gelu, block_output
            )
        return output


class QuantizableLinear(nn.Linear):
    """An `nn.Linear` with an optional GELU, which `quantize_linear_layers` can switch to int8 inference."""

    _int8_linear: _PackedInt8Linear | None = None

    @property
    def is_quantized(self) -> bool:
        return self._int8_linear is not None

    def forward(self, x: Tensor, apply_gelu: bool = False) -> Tensor:
        """Map `(..., in_features)` to `(..., out_features)`, and apply GELU if `apply_gelu` is true."""
        if self._int8_linear is None:
            output = super().forward(x)
            return functional.gelu(output) if apply_gelu else output
        flat_input = x.contiguous().view(-1)
        row_count = len(flat_input) // self.in_features
        output = self._int8_linear(flat_input, row_count, self.in_features, apply_gelu)
        return output.view(*x.shape[:-1], -1)

    def apply_as_conv1d(self, x: Tensor, stride: int, apply_gelu: bool = False) -> Tensor:
        """Convolve `x` `(frames, channels)` without padding, and return `(output_frames, out_features)`.

        The kernel size is `in_features // channels` frames, and `stride` is in frames.
        """
        flat_input = x.contiguous().view(-1)
        row_stride = stride * x.shape[1]
        windows = flat_input.unfold(0, self.in_features, row_stride)
        if self._int8_linear is None:
            return self(windows, apply_gelu)
        return self._int8_linear(flat_input, len(windows), row_stride, apply_gelu)


def is_int8_supported(device: torch.device) -> bool:
    """Return whether `device` is an x86-64 CPU and PyTorch provides oneDNN's quantized linear operator."""
    return device.type == "cpu" and platform.machine() == "x86_64" and hasattr(torch.ops.onednn, "qlinear_pointwise")


@torch.no_grad()
def quantize_linear_layers(module: nn.Module) -> None:
    """Switch every `QuantizableLinear` in `module` to int8, in place.

    The quantized layers no longer read their `weight` parameter, and do not support autograd.
    """
    for layer in module.modules():
        if isinstance(layer, QuantizableLinear):
            layer._int8_linear = _PackedInt8Linear(layer.weight, layer.bias)
