"""Triton kernel for Swoosh and its gradient in eager mode. `torch.compile` fuses the reference instead."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK_SIZE = 2048


@triton.jit
def apply_swoosh_kernel(
    inputs: tl.tensor, output_grads: tl.tensor, outputs: tl.tensor, element_count: int, shift: float,
    offset: float, BACKWARD: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Compute Swoosh of `inputs` elementwise or, if `BACKWARD`, its derivative times `output_grads`."""
    index = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = index < element_count
    x = tl.load(inputs + index, mask=mask, other=0).to(tl.float32)
    shifted = x - shift
    if BACKWARD:
        output_grad = tl.load(output_grads + index, mask=mask, other=0).to(tl.float32)
        result = output_grad * (tl.sigmoid(shifted) - 0.08)
    else:
        softplus = tl.where(shifted > 0, shifted, 0) + tl.log(1 + tl.exp(-tl.abs(shifted)))
        result = softplus - 0.08 * x - offset
    tl.store(outputs + index, result, mask=mask)


def compute_swoosh(x: Tensor, shift: float, offset: float, output_grad: Tensor | None = None) -> Tensor:
    """Return elementwise Swoosh of the contiguous `x` or, if `output_grad` is not None, the gradient of `x`."""
    output = x.new_empty(x.shape)
    output_grads = x if output_grad is None else output_grad.contiguous()
    grid = (triton.cdiv(x.numel(), _BLOCK_SIZE),)
    is_backward = output_grad is not None
    apply_swoosh_kernel[grid](
        x, output_grads, output, x.numel(), shift, offset, BACKWARD=is_backward, BLOCK_SIZE=_BLOCK_SIZE
    )
    return output
