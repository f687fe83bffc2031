"""Compile the kernels of `khumbu.ops.gpu` ahead of time, without a GPU, for Zipformer's bfloat16 argument types.

Usage: python compile_kernels.py COMPUTE_CAPABILITY

Prints one line per compilation, with the kernel's name and the size of its cubin in bytes.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from khumbu.ops.gpu import attention, depthwise, regularizers, swoosh

POINTER_TYPES = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.int64: "*i64"}
WARP_SIZE = 32


def get_triton_type(value, is_constexpr):
    """Return the type string of the argument `value` in a Triton kernel signature."""
    if torch.is_tensor(value):
        return POINTER_TYPES[value.dtype]
    if is_constexpr:
        return "constexpr"
    return "fp32" if type(value) is float else "i32"


def compile_instead_of_launching(kernel, *args, grid, warmup, **kwargs):
    """Compile `kernel` for the compute capability on the command line. Replaces `triton.JITFunction.run`."""
    options = {name: kwargs.pop(name) for name in ("num_warps", "num_stages") if name in kwargs}
    arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    constants = {parameter.name: arguments[parameter.name] for parameter in kernel.params if parameter.is_constexpr}
    signature = {name: get_triton_type(arguments[name], name in constants) for name in kernel.arg_names}
    target = GPUTarget("cuda", int(sys.argv[1]), WARP_SIZE)
    compiled_kernel = triton.compile(ASTSource(kernel, signature, constants), target, options)
    print(kernel.__name__, len(compiled_kernel.asm["cubin"]))


def call_all_operations():
    """Call each operation with placeholder tensors. Only their dtypes and the constexpr sizes affect compilation."""
    x = torch.zeros(2, 4, 16, 32, dtype=torch.bfloat16)
    indices = torch.zeros(2, 16, dtype=torch.int64)

    swoosh.compute_swoosh(x, shift=4.0, offset=0.035)
    swoosh.compute_swoosh(x, shift=4.0, offset=0.035, output_grad=x)

    taps = torch.zeros(7, 7, 32)
    depthwise.compute_convolution(x, indices, taps, bias=torch.zeros(32), left_context=3)
    depthwise.compute_convolution(x, indices, taps, bias=None, left_context=3)
    depthwise.compute_parameter_grads(x, indices, taps, grad=x, left_context=3)

    position_queries = x[..., :4]
    position_table = torch.zeros(4, 4, 31)
    weights, log_normalizers = attention.compute_attention_weights(
        x, x, position_queries, position_table, indices, indices
    )
    attention.compute_attention_grads(
        weights, position_queries, position_table, indices, indices, log_normalizers, penalty=torch.zeros(()),
        weight_grad=weights, first_head_grad=weights, max_abs_score=25.0,
    )  # fmt: skip

    settings = torch.zeros(5)
    regularizers.compute_balancer_coefficients(x, settings, strength=0.04)
    regularizers.add_whitening_gradient(x, x, settings, group_count=1, strength=0.01)


if __name__ == "__main__":
    triton.JITFunction.run = compile_instead_of_launching
    call_all_operations()
