"""Scalar functions for the inner loops of Numba kernels. Unlike calls to libm, they let LLVM vectorize the loop."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numpy.polynomial import Chebyshev, Polynomial

from khumbu.base.jit import compile_vector_kernel

# A Python float literal would promote a kernel's float32 arithmetic to float64.
ZERO = np.float32(0)
HALF = np.float32(0.5)
ONE = np.float32(1)
_LOG2_E = np.float32(1 / math.log(2))
_MIN_EXPONENT = np.float32(-127)

_INT32 = ir.IntType(32)
intrinsic: Any = extending.intrinsic


def fit_polynomial(function: Any, degree: int, lower_bound: float, upper_bound: float) -> tuple[np.float32, ...]:
    """Return the coefficients, highest degree first, of the Chebyshev interpolant of `function` between the bounds."""
    interpolant = Chebyshev.interpolate(function, degree, [lower_bound, upper_bound])
    coefficients = interpolant.convert(kind=Polynomial).coef
    return tuple(coefficients[::-1].astype(np.float32))


_EXP2_COEFFICIENTS = fit_polynomial(np.exp2, degree=5, lower_bound=-0.5, upper_bound=0.5)
_LOG1P_OVER_X_COEFFICIENTS = fit_polynomial(lambda x: np.log1p(x) / x, degree=7, lower_bound=0, upper_bound=1)


@intrinsic
def load_float32(_typing_context: Any, element: Any) -> Any:
    """Convert an element of an array from `to_kernel_array` to float32. An int16 is interpreted as bfloat16 bits."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if element != types.int16:
            return context.cast(builder, arguments[0], element, types.float32)
        bits = builder.shl(builder.zext(arguments[0], _INT32), _INT32(16))
        return builder.bitcast(bits, ir.FloatType())

    return types.float32(element), generate_code


@intrinsic
def cast_to_array_dtype(_typing_context: Any, array: Any, value: Any) -> Any:
    """Convert the float32 `value` to the dtype of an `array` from `to_kernel_array`. For int16, round to bfloat16."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if array.dtype != types.int16:
            return context.cast(builder, arguments[1], types.float32, array.dtype)
        rounded_bits = builder.add(builder.bitcast(arguments[1], _INT32), _INT32(0x8000))
        return builder.trunc(builder.lshr(rounded_bits, _INT32(16)), ir.IntType(16))

    return array.dtype(array, types.float32), generate_code


@intrinsic
def _compute_power_of_two(_typing_context: Any, exponent: Any) -> Any:
    """Return `2 ** exponent` for an integer-valued float32 `exponent` from -126 to 127, and 0 for -127."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        biased_exponent = builder.add(builder.fptosi(arguments[0], _INT32), _INT32(127))
        return builder.bitcast(builder.shl(biased_exponent, _INT32(23)), ir.FloatType())

    return types.float32(types.float32), generate_code


@compile_vector_kernel
def exp(x: Any) -> Any:
    """Return `e ** x` for a float32 `x` below 88, by range reduction and a polynomial for the fractional power of 2.

    The result is 0 if `x` is below -88 or NaN.
    """
    exponent = x * _LOG2_E
    exponent = exponent if exponent > _MIN_EXPONENT else _MIN_EXPONENT
    integer_part = np.floor(exponent + HALF)
    fraction = exponent - integer_part
    c = _EXP2_COEFFICIENTS
    mantissa = ((((c[0] * fraction + c[1]) * fraction + c[2]) * fraction + c[3]) * fraction + c[4]) * fraction + c[5]
    return mantissa * _compute_power_of_two(integer_part)


@compile_vector_kernel
def log1p(x: Any) -> Any:
    """Return a polynomial approximation of `log(1 + x)` for a float32 `x` from 0 to 1."""
    c = _LOG1P_OVER_X_COEFFICIENTS
    return x * (((((((c[0] * x + c[1]) * x + c[2]) * x + c[3]) * x + c[4]) * x + c[5]) * x + c[6]) * x + c[7])


@compile_vector_kernel
def log_add(a: Any, b: Any) -> Any:
    """Return `log(exp(a) + exp(b))` for float64 `a` and `b`, with an absolute error within 3e-7."""
    maximum = b if b > a else a
    return maximum + log1p(exp(np.float32(-abs(a - b))))


@compile_vector_kernel
def compute_min_max(values: Any) -> Any:
    """Return the minimum and maximum of the float32 vector `values`, which must not contain NaN.

    The bit patterns are compared as integers, because LLVM vectorizes that reduction.
    """
    bits = values.view(np.int32)
    min_key = np.int32(2**31 - 1)
    max_key = np.int32(-(2**31))
    for index in range(len(bits)):
        sort_key = _flip_negative_bits(bits[index])
        min_key = min(min_key, sort_key)
        max_key = max(max_key, sort_key)
    min_value = np.int32(_flip_negative_bits(min_key)).view(np.float32)
    max_value = np.int32(_flip_negative_bits(max_key)).view(np.float32)
    return min_value, max_value


@intrinsic
def _flip_negative_bits(_typing_context: Any, bits: Any) -> Any:
    """Invert the lower 31 bits of a negative int32.

    This maps float32 bit patterns to integers with the same ordering, and is its own inverse.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        mask = builder.lshr(builder.ashr(arguments[0], _INT32(31)), _INT32(1))
        return builder.xor(arguments[0], mask)

    return types.int32(types.int32), generate_code
