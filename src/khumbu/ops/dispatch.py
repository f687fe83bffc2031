"""Backend selection for the fused operations, and their interface to `torch.compile`."""

import functools
import os
import shutil
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor

from khumbu.base.optional import is_installed

F = TypeVar("F", bound=Callable[..., Any])
Backend = Literal["numba", "triton", "torch"]

HAS_COMPILER = hasattr(torch, "compiler")
"""Whether `torch.compiler` exists. It does not in torch 1.13, which the PyPI build of k2 requires."""
is_compiling: Callable[[], bool] = torch.compiler.is_compiling if HAS_COMPILER else lambda: False

HAS_TRITON = is_installed("triton") and any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
"""Whether Triton is installed, together with the C compiler that it requires to build its kernel launchers."""
_triton_device_type: str | None = "cuda"


def set_triton_device_type(device_type: str | None) -> str | None:
    """Set the device type on which the Triton kernels are used, and return the previous value.

    None disables them, so that a GPU runs the reference implementations. "cpu" requires Triton's interpreter.
    """
    global _triton_device_type
    previous_device_type = _triton_device_type
    _triton_device_type = device_type
    return previous_device_type


def select_backend(x: Tensor) -> Backend:
    """Return the backend for the dtype and device of `x`.

    "torch" is the reference implementation, and the only backend that ONNX export can trace.
    """
    if x.dtype not in (torch.float32, torch.bfloat16) or torch.jit.is_tracing():
        return "torch"
    if x.device.type == _triton_device_type and HAS_TRITON:
        return "triton"
    return "numba" if x.device.type == "cpu" else "torch"


def register_operator(allocate_outputs: Callable[..., Any]) -> Callable[[F], F]:
    """Return a decorator that registers a function as a custom operator, which `torch.compile` does not trace into.

    Eager calls bypass the PyTorch dispatcher. `allocate_outputs` is the fake implementation: it takes the same
    arguments, and returns empty tensors with the shapes, strides and dtypes of the results. The decorated function
    must not modify or return its arguments.
    """

    def register_function(function: F) -> F:
        if not HAS_COMPILER:
            return function
        name = function.__name__.lstrip("_")
        qualified_name = f"khumbu::{name}"
        torch.library.define(qualified_name, torch.library.infer_schema(function, mutates_args=()))
        torch.library.impl(qualified_name, "default", function)
        torch.library.register_fake(qualified_name, allocate_outputs)
        operator = getattr(torch.ops.khumbu, name).default

        @functools.wraps(function)
        def call_operator(*arguments: Any) -> Any:
            return operator(*arguments) if is_compiling() else function(*arguments)

        return cast(F, call_operator)

    return register_function


def allocate_like(x: Tensor, *_: Any) -> Tensor:
    """Return a contiguous, uninitialized tensor with the shape and dtype of `x`."""
    return x.new_empty(x.shape)
