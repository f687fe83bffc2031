"""Zipformer's regularizers: identity functions that modify the gradient (arXiv 2310.11230, appendix A.3).

`settings` is a float32 vector on the device. Its first element is 1 if the regularizer is active in this step and 0
otherwise, so that every step can reuse the same compiled code and the same CUDA graph.
"""

from typing import Any

import torch
from torch import Tensor

from khumbu.ops.dispatch import allocate_like, register_operator, select_backend

_EPSILON = 1e-20


def _is_inactive_on_host(settings: Tensor) -> bool:
    """Return whether `settings` is on the CPU and its active flag is 0.

    Reading the flag from a GPU would synchronize, so on a GPU the reference implementation multiplies by it instead.
    """
    return settings.device.type == "cpu" and not settings[0]


@register_operator(lambda x, settings, strength: settings.new_empty(2, x.shape[-1]))
def _compute_balancer_coefficients(x: Tensor, settings: Tensor, strength: float) -> Tensor:
    """Return `(2, channels)`: the offset and slope of the Balancer penalty's gradient, which is affine in `x`.

    The penalty is `|mean / std - clamp(mean / std)| + |log(rms / clamp(rms))|`, with the limits from `settings`. Its
    gradient is scaled to an RMS of `strength` in each channel.
    """
    if select_backend(x) == "triton":
        from khumbu.ops.gpu.regularizers import compute_balancer_coefficients

        return compute_balancer_coefficients(x, settings, strength)
    if _is_inactive_on_host(settings):
        return settings.new_zeros(2, x.shape[-1])
    is_active, min_ratio, max_ratio, min_rms, max_rms = settings
    x = x.float()
    reduction_dims = tuple(range(x.ndim - 1))
    mean = x.mean(reduction_dims)
    mean_square = x.square().mean(reduction_dims).clamp(min=_EPSILON)
    variance = (mean_square - mean.square()).clamp(min=_EPSILON)
    ratio = mean * variance.rsqrt()
    rms = mean_square.sqrt()
    ratio_term = (ratio - ratio.clamp(min_ratio, max_ratio)).sign() * variance.rsqrt()
    rms_term = (rms - rms.clamp(min_rms, max_rms)).sign() / mean_square
    slope = rms_term - ratio_term * mean / variance
    offset = ratio_term * (1 + ratio.square())
    gradient_mean = offset + slope * mean
    gradient_rms = (gradient_mean.square() + slope.square() * variance).sqrt().clamp(min=_EPSILON)
    return torch.stack([offset, slope]) * (is_active * strength / gradient_rms)


class _BalancerFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, settings: Tensor, strength: float) -> Tensor:
        coefficients = _compute_balancer_coefficients(x, settings, strength)
        ctx.save_for_backward(x, coefficients)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, coefficients = ctx.saved_tensors
        correction = torch.addcmul(coefficients[0], x, coefficients[1])
        return torch.addcmul(grad, grad.abs(), correction).to(grad.dtype), None, None


def balance_gradient(x: Tensor, settings: Tensor, strength: float) -> Tensor:
    """Return `x` `(..., channels)` unchanged, and add the Balancer's correction to its gradient.

    The correction moves each channel's ratio of mean to standard deviation, and its RMS, into the range given by
    `settings`, which is `[is_active, min_ratio, max_ratio, min_rms, max_rms]`. `strength` is the size of the
    correction relative to the magnitude of each gradient element.
    """
    return _BalancerFunction.apply(x, settings, strength)


@register_operator(allocate_like)
def _add_whitening_gradient(grad: Tensor, x: Tensor, settings: Tensor, group_count: int, strength: float) -> Tensor:
    """Return `grad` plus the scaled gradient of the whitening metric of `x`. See `whiten_gradient`."""
    if select_backend(x) == "triton":
        from khumbu.ops.gpu.regularizers import add_whitening_gradient

        return add_whitening_gradient(x, grad, settings, group_count, strength)
    if _is_inactive_on_host(settings):
        return grad.clone(memory_format=torch.contiguous_format)
    is_active, whitening_limit = settings
    x = x.float().reshape(-1, group_count, x.shape[-1] // group_count).transpose(0, 1)
    x = x - x.mean(1, keepdim=True)
    covariance = x.transpose(1, 2) @ x / x.shape[1]
    trace_of_square = covariance.square().sum()
    trace = covariance.diagonal(dim1=1, dim2=2).sum() + _EPSILON
    exceeds_limit = trace_of_square * grad.shape[-1] / trace.square() >= whitening_limit
    direction = (x @ covariance - x * (trace_of_square / trace)).transpose(0, 1).reshape(grad.shape)
    scale = is_active * exceeds_limit * strength * grad.float().norm() / (direction.norm() + _EPSILON)
    return (grad + direction * scale).to(grad.dtype).contiguous()


class _WhitenFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, settings: Tensor, group_count: int, strength: float) -> Tensor:
        ctx.save_for_backward(x, settings)
        ctx.group_count = group_count
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        x, settings = ctx.saved_tensors
        return _add_whitening_gradient(grad, x, settings, ctx.group_count, ctx.strength), None, None, None


def whiten_gradient(x: Tensor, settings: Tensor, group_count: int, strength: float) -> Tensor:
    """Return `x` `(..., channels)` unchanged, and add a whitening correction to its gradient.

    The correction equalizes the eigenvalues of the covariance within each of `group_count` channel groups. `settings`
    is `[is_active, whitening_limit]`. The correction applies if the whitening metric,
    `mean(eigenvalues ** 2) / mean(eigenvalues) ** 2`, is at least `whitening_limit`. Its norm is `strength` times the
    norm of the gradient.
    """
    return _WhitenFunction.apply(x, settings, group_count, strength)


class _LimitParameterFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, settings: Tensor) -> Tensor:
        ctx.save_for_backward(parameter, settings)
        return parameter.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        parameter, settings = ctx.saved_tensors
        is_active = settings[0]
        min_value = settings[1]
        max_value = settings[2]
        excess_sign = is_active * (parameter - parameter.clamp(min_value, max_value)).sign()
        return torch.where(excess_sign == 0, grad, excess_sign * grad.abs()), None


def limit_parameter_value(parameter: Tensor, settings: Tensor) -> Tensor:
    """Return a copy of `parameter`, and negate the gradient of each out-of-range element that would move further out.

    `settings` starts with `[is_active, min_value, max_value]`.
    """
    return _LimitParameterFunction.apply(parameter, settings)


class _ScaleGradientFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.scale, None


def scale_gradient(x: Tensor, scale: float) -> Tensor:
    """Return `x` unchanged, and multiply its gradient by `scale`."""
    return _ScaleGradientFunction.apply(x, scale)
