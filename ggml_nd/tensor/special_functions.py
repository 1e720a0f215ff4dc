"""The inverse trigonometric and hyperbolic functions, signs, exp2, hypot and erfc. ggml has none of them."""

from __future__ import annotations

import math
from typing import Any

from ggml_nd.compiler.ir import ops
from ggml_nd.tensor.elementwise import polynomial
from ggml_nd.tensor.joins import ones_like
from ggml_nd.tensor.logic import maximum, minimum, where
from ggml_nd.tensor.operands import floats, reals, result, tensor, tensors
from ggml_nd.tensor.table import is_scalar, operation
from ggml_nd.tensor.tensor import Tensor

# The Chebyshev fit of Numerical Recipes, section 6.2, which is within 1.2e-7 of the value.
_ERFC_TERMS = (
    0.17087277,
    -0.82215223,
    1.48851587,
    -1.13520398,
    0.27886807,
    -0.18628806,
    0.09678418,
    0.37409196,
    1.00002368,
)
_ERFC_CONSTANT = -1.26551223
_FAR = 2.0**64  # from here up, asinh and acosh are log(2x), but 2x could overflow


def _log_beyond(x: Tensor) -> Tensor:
    return (x / _FAR).clamp(min=1.0).log()


@operation()
def signbit(input: Tensor) -> Tensor:
    """Tests the reciprocal too, as nothing else tells -0.0 from 0.0."""
    return input < 0 if input._kind.is_whole else (input < 0) | (1 / input < 0)


@operation()
def copysign(input: Tensor, other: Any) -> Tensor:
    sign = tensors(tensor(input), other)[1]
    return input.abs() * (math.copysign(1, sign) if is_scalar(sign) else where(signbit(sign), -1.0, 1.0))


@operation()
def exp2(input: Tensor) -> Tensor:
    return 2.0 ** tensor(input)


@operation()
def hypot(input: Tensor, other: Any) -> Tensor:
    """Divides by the longer side first, as the square of either could leave f32's range."""
    a, b = (result(input, floats(side)).abs() for side in tensors(tensor(input), other))
    high, low = maximum(a, b), minimum(a, b)
    length = high * (1 + where(high == low, 1.0, low / high).square()).sqrt()
    return where(a.isinf() | b.isinf(), math.inf, length)  # even beside NaN


@operation()
def atan2(input: Tensor, other: Any) -> Tensor:
    """Reduces the angle to the first octant, halves it twice, and takes the series of the arc tangent there."""
    y, x = (result(input, reals(side)) for side in tensors(tensor(input), other))
    high, low = maximum(y.abs(), x.abs()), minimum(y.abs(), x.abs())
    # Equal sides give 1 even if both are infinite, and 0 if both are 0.
    ratio = where(high == low, (high > 0).astype("f32"), low / high)
    for _ in range(2):
        ratio = ratio / (1 + (1 + ratio.square()).sqrt())
    square = ratio.square()
    turn = 4 * ratio * (1 - square * (1 / 3 - square * (1 / 5 - square * (1 / 7 - square / 9))))
    turn = where(y.abs() > x.abs(), math.pi / 2 - turn, turn)
    found = copysign(where(signbit(x), math.pi - turn, turn), y)
    # The estimate is any angle, and is NaN where a side is.
    estimate = ops.each("sin", ops.binary("add", *(ops.each("tanh", floats(side)) for side in (x, y))))
    return result(found, ops.with_range_of(ops.affine(estimate, math.pi), floats(found)))


@operation()
def erfc(input: Tensor) -> Tensor:
    """Uses a fit of its own, since 1 - erf(x) would have no digits left in the tail."""
    t = (1 + input.abs() / 2).reciprocal()
    tail = t * (result(t, polynomial(floats(t), _ERFC_TERMS)) + _ERFC_CONSTANT - input.square()).exp()
    return where(input < 0, 2 - tail, tail)


@operation()
def asinh(input: Tensor) -> Tensor:
    """Computes log(|x| + hypot(x, 1)) in a form that neither cancels near 0 nor overflows."""
    size = input.astype("f32").abs()
    near = size.clamp(max=_FAR)
    found = (near + near / (1 / near + (1 + 1 / near.square()).sqrt())).log1p() + _log_beyond(size)
    return result(input, floats(copysign(found, input)))


@operation()
def atan(input: Tensor) -> Tensor:
    return atan2(input, ones_like(input))


@operation()
def asin(input: Tensor) -> Tensor:
    return atan2(input, ((1 - input) * (1 + input)).sqrt())


@operation()
def acos(input: Tensor) -> Tensor:
    return atan2(((1 - input) * (1 + input)).sqrt(), input)


@operation()
def atanh(input: Tensor) -> Tensor:
    return (input.log1p() - (-input).log1p()) / 2


@operation()
def acosh(input: Tensor) -> Tensor:
    x = input.astype("f32")
    near = x.clamp(max=_FAR)
    return result(input, floats((near + (near - 1).sqrt() * (near + 1).sqrt()).log() + _log_beyond(x)))
