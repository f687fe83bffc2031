"""The transducer joiner's hidden activations for selected (frame, token position) pairs."""

import numpy as np
from numba import prange
from torch import Tensor

from khumbu.base.arrays import Array
from khumbu.base.jit import compile_parallel_kernel, compile_vector_kernel
from khumbu.ops.cpu import launch_kernel
from khumbu.ops.dispatch import select_backend
from khumbu.ops.scalar import ONE, ZERO, cast_to_array_dtype, exp, load_float32

_MINUS_TWO = np.float32(-2)


@compile_vector_kernel
def _compute_tanh_of_sum(am_row: Array, lm_row: Array, output: Array) -> None:
    """Write `tanh(am_row + lm_row)` to `output`, using tanh|x| = (1 - exp(-2|x|)) / (1 + exp(-2|x|))."""
    for channel in range(len(output)):
        x = load_float32(am_row[channel]) + load_float32(lm_row[channel])
        exponential = exp(_MINUS_TWO * abs(x))
        magnitude = (ONE - exponential) / (ONE + exponential)
        if x > ZERO:
            activation = magnitude
        elif x < ZERO:
            activation = -magnitude
        else:
            activation = x  # Zero, or a NaN that must propagate.
        output[channel] = cast_to_array_dtype(output, activation)


@compile_parallel_kernel
def _compute_pair_activations(am_rows: Array, lm_rows: Array, lm_indices: Array, output: Array) -> None:
    for frame in prange(len(am_rows)):
        for band_index in range(lm_indices.shape[1]):
            _compute_tanh_of_sum(am_rows[frame], lm_rows[lm_indices[frame, band_index]], output[frame, band_index])


def compute_joiner_activations(am_rows: Tensor, lm_rows: Tensor, lm_indices: Tensor) -> Tensor:
    """Return `tanh(am_rows[:, None] + lm_rows[lm_indices])`, which is `(frames, prune_range, dim)`.

    `am_rows` is the projected encoder output `(frames, dim)`, `lm_rows` is the projected predictor output
    `(positions, dim)`, and `lm_indices` is `(frames, prune_range)`. Autograd is not supported.
    """
    if select_backend(am_rows) != "numba":
        return lm_rows[lm_indices].add_(am_rows[:, None]).tanh_()
    output = am_rows.new_empty(*lm_indices.shape, am_rows.shape[1])
    launch_kernel(_compute_pair_activations, am_rows, lm_rows, lm_indices, output)
    return output
