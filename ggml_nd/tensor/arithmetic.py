"""Arithmetic on two operands, either of which may be a number."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Value
from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime import exchange
from ggml_nd.shapes.dtypes import F32, FLOATS
from ggml_nd.shapes.reals import Number, Real, as_number
from ggml_nd.tensor.kinds import FLOAT
from ggml_nd.tensor.logic import where
from ggml_nd.tensor.operands import first_tensor, float_kind, floats, grown, promoted, reals, result, tensors
from ggml_nd.tensor.table import is_scalar, operation
from ggml_nd.tensor.tensor import Tensor

_MOST_WHOLE_POWER = 1 << 12
_MOST_SPLIT = 8e34  # 4097 times this is still finite in f32


def _single(item: Any) -> Number:
    """The number, rounded to f32."""
    with np.errstate(all="ignore"):
        return number if isinstance(number := as_number(item), Real) else float(np.float32(number))


def _quotient(x: Tensor, number: Number, is_reflected: bool) -> Value:
    if x._kind.is_whole or (isinstance(number, Real) and is_reflected):  # a true division, as 41 * (1 / 41) is below 1
        return ops.binary("div", *(reals(x), ops.full(number))[:: -1 if is_reflected else 1])
    if isinstance(number, Real):
        return ops.affine(floats(x), 1 / number)
    if not is_reflected and 1e-37 < abs(number) < 1e37:
        return ops.affine(floats(x), float(1 / np.float32(number)))
    operands = [floats(x), exchange.fill(x._space, number, F32, FLOAT.carrier)]
    return ops.binary("div", *operands[:: -1 if is_reflected else 1])


def _combined(name: str, input: Any, other: Any) -> Tensor:
    a, b = tensors(input, other)
    x, kind = first_tensor(a, b), float_kind(a, b) if name == "div" else promoted(a, b)
    if kind.is_bool and name == "sub":
        raise GgmlNdError("bools cannot be subtracted; use ^ or ~")
    if not is_scalar(a) and not is_scalar(b):
        is_plain = a._kind == b._kind and not a._kind.is_whole and a._kind.dtype in FLOATS
        operands = (a._value, b._value) if is_plain else map(floats if kind.is_whole else reals, (a, b))
        return grown(x, ops.binary(name, *operands), kind)
    is_reflected, number = is_scalar(a), _single(a if is_scalar(a) else b)
    if name == "div":
        return grown(x, _quotient(x, number, is_reflected), kind)
    if name == "mul":
        return grown(x, ops.affine(floats(x), number), kind)
    scale, bias = (1.0, number) if name == "add" else (-1.0, number) if is_reflected else (1.0, -number)
    return grown(x, ops.affine(floats(x), scale, bias), kind)


@operation("add", operator="add")
def add(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    return _combined("add", input, other if alpha == 1 else other * alpha)


@operation("subtract", operator="sub")
def sub(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    return _combined("sub", input, other if alpha == 1 else other * alpha)


@operation("multiply", operator="mul")
def mul(input: Any, other: Any) -> Tensor:
    return _combined("mul", input, other)


@operation("divide", aliases="true_divide", operator="truediv")
def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return _combined("div", input, other)
    if rounding_mode not in ("floor", "trunc"):
        raise GgmlNdError(f'rounding_mode must be "floor", "trunc" or None, not {rounding_mode!r}')
    a, b = tensors(input, other)
    kind, top, bottom = promoted(a, b), floats(a), floats(b)
    if rounding_mode == "floor" and not kind.is_whole:
        return result(first_tensor(a, b), _floored(a, b, is_checked=False)[0], kind)
    if kind.is_whole:
        if is_scalar(b) and b == 0:
            raise GgmlNdError("an integer is divided by 0")
        # The quotient is moved half a step away from the next whole number, so that no device's rounding can cross
        # that.
        away = ops.each("sgn", bottom if rounding_mode == "floor" else top)
        top, bottom = ops.exact(ops.binary("add", ops.affine(top, 4.0), ops.affine(away, 2.0))), ops.affine(bottom, 4.0)
    return grown(first_tensor(a, b), ops.each(rounding_mode, ops.binary("div", top, bottom)), kind)


@operation(operator="floordiv")
def floor_divide(input: Any, other: Any) -> Tensor:
    return div(input, other, rounding_mode="floor")


def _halves(x: Value) -> tuple[Value, Value]:
    """Veltkamp's split into two numbers of twelve bits, whose products f32 holds exactly."""
    wide = ops.affine(x, 4097.0)
    high = ops.binary("sub", wide, ops.binary("sub", wide, x))
    return high, ops.binary("sub", x, high)


def _fitted(top: Value, bottom: Value, is_checked: bool = True) -> tuple[Value, Value]:
    """The whole quotient and the remainder of |top| / |bottom|.

    The rounded quotient can be one too high or too low (0.1 fits into 1 only 9 times), so it is corrected by the exact
    remainder.
    """
    rest, bottom = ops.each("abs", top), ops.each("abs", bottom)
    count, bottom = ops.each("floor", ops.binary("div", rest, bottom)), ops.clamp(bottom, 0.0, _MOST_SPLIT)
    if is_checked:  # the rest is right only while f32 holds the quotient exactly
        zero = ops.binary("sub", count, count)  # NaN where the quotient is not finite, as the remainder then is too
        is_finite = ops.each("step", ops.affine(zero, 1.0, 1.0))
        count = ops.binary("add", ops.exact(ops.finite(ops.where(is_finite, count, ops.full(0.0)))), zero)
    for parts in itertools.product(_halves(count), _halves(bottom)):
        rest = ops.binary("sub", rest, ops.binary("mul", *parts))
    is_over, is_enough = ops.each("step", ops.each("neg", rest)), ops.each("step", ops.binary("sub", bottom, rest))
    excess = ops.affine(ops.binary("add", is_over, is_enough), 1.0, -1.0)
    return ops.binary("sub", count, excess), ops.binary("add", rest, ops.binary("mul", excess, bottom))


def _floored(a: Any, b: Any, is_checked: bool = True) -> tuple[Value, Value]:
    """The quotient and the remainder of floats, as Python's divmod gives them."""
    top, bottom = floats(a), floats(b)
    if isinstance(b, int | float) and abs(math.frexp(b)[0]) == 0.5:
        count = ops.each("floor", ops.affine(top, 1 / b))
        return count, ops.binary("sub", top, ops.affine(count, float(b)))
    count, rest = _fitted(top, bottom, is_checked)
    sign = ops.binary("mul", ops.each("sgn", top), ops.affine(ops.each("step", ops.each("neg", bottom)), -2.0, 1.0))
    borrows = ops.each("step", ops.each("neg", ops.binary("mul", rest, sign)))
    rest = ops.binary("add", ops.binary("mul", rest, ops.each("sgn", top)), ops.where(borrows, bottom, ops.full(0.0)))
    return ops.binary("sub", ops.binary("mul", count, sign), borrows), rest


@operation(operator="mod")
def remainder(input: Any, other: Any) -> Tensor:
    a, b = tensors(input, other)
    if (kind := promoted(a, b)).is_whole:
        return sub(a, mul(floor_divide(a, b), b))
    return result(first_tensor(a, b), _floored(a, b)[1], kind)


@operation()
def fmod(input: Any, other: Any) -> Tensor:
    a, b = tensors(input, other)
    if promoted(a, b).is_whole:
        return sub(a, mul(div(a, b, rounding_mode="trunc"), b))
    rest = ops.binary("mul", _fitted(floats(a), floats(b))[1], ops.each("sgn", floats(a)))
    return result(first_tensor(a, b), rest, promoted(a, b))


def _whole_power(x: Value, exponent: int) -> Value:
    if exponent == 1:
        return x
    square = ops.each("sqr", _whole_power(x, exponent // 2))
    return ops.binary("mul", square, x) if exponent % 2 else square


def _power(x: Value, exponent: float) -> Value:
    if exponent == 0:
        return ops.full(1.0, x.shape)
    if abs(exponent) == 0.5:
        return ops.each("sqrt" if exponent > 0 else "rsqrt", x)
    if not exponent.is_integer():
        return ops.each("exp", ops.affine(ops.each("log", x), exponent))
    if abs(exponent) > _MOST_WHOLE_POWER:
        raise GgmlNdError(f"a whole exponent may be at most {_MOST_WHOLE_POWER}")
    value = _whole_power(x, int(abs(exponent)))
    return value if exponent > 0 else ops.each("reciprocal", value)


@operation("raise", operator="pow")
def pow(input: Any, exponent: Any) -> Tensor:
    a, b = tensors(input, exponent)
    x, kind = first_tensor(a, b), promoted(a, b)
    if is_scalar(b) and isinstance(number := as_number(b), float) and math.isfinite(number):
        if kind.is_whole and number < 0:
            raise GgmlNdError("an integer has no negative power")
        return grown(x, _power(floats(a), number), kind)
    if kind.is_whole:
        raise GgmlNdError("a power of integers needs a known exponent; convert one with astype")
    if is_scalar(a) and isinstance(base := as_number(a), float) and 0 < base < math.inf and base != 1:
        return result(x, ops.each("exp", ops.affine(floats(b), math.log(base))), kind)
    a, b = result(x, floats(a), FLOAT), result(x, floats(b), FLOAT)
    size = where((b == 0) | (a.abs() == 1), 1.0, (b * a.abs().log()).exp())
    is_negative = a < 0
    sign = 1.0 - 2.0 * (is_negative & (remainder(b, 2.0) == 1))
    undefined = (-1.0 * (is_negative & (b != b.floor()))).sqrt()  # NaN there, and 0 elsewhere
    return result(x, floats(size * sign + undefined), kind)


@operation()
def square(input: Tensor) -> Tensor:
    return pow(input, 2)


@operation(roles="input input other")
def lerp(input: Any, end: Any, weight: Any) -> Tensor:
    return add(input, mul(sub(end, input), weight))
