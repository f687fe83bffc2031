"""Conversion of tensors to NumPy arrays, and launching of parallel Numba kernels."""

import threading
from contextlib import nullcontext
from typing import Any

import numba
import torch
from torch import Tensor

from khumbu.base.arrays import Array
from khumbu.base.jit import ParallelKernel

_WORKQUEUE_LOCK = threading.Lock()
"""Without OpenMP, Numba's workqueue threading layer aborts the process on concurrent calls to parallel kernels."""


def get_matmul_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype of a matrix product with `x` under the current autocast state."""
    return torch.mm(x.new_empty(0, 0), x.new_empty(0, 0)).dtype


def to_kernel_array(tensor: Tensor) -> Array:
    """Return `tensor` as a contiguous NumPy array, which shares its memory if `tensor` is contiguous.

    NumPy has no bfloat16, so a bfloat16 tensor is reinterpreted as int16.
    """
    tensor = tensor.detach().contiguous()
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.view(torch.int16)
    return tensor.numpy()


def launch_kernel(kernel: ParallelKernel, *arguments: Any) -> None:
    """Run `kernel` on `torch.get_num_threads()` threads. Tensors that the kernel writes to must be contiguous."""
    kernel_arguments = [
        to_kernel_array(argument) if isinstance(argument, Tensor) else argument for argument in arguments
    ]
    thread_count = torch.get_num_threads()
    if thread_count == 1:
        kernel.serial(*kernel_arguments)
        return
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    # PyTorch and Numba share the OpenMP runtime, whose thread count Numba overwrites on first use.
    if torch.get_num_threads() != thread_count:
        torch.set_num_threads(thread_count)
    lock = _WORKQUEUE_LOCK if numba.threading_layer() == "workqueue" else nullcontext()
    with lock:
        kernel.parallel(*kernel_arguments)
