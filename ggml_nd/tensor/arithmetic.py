"""Arithmetic on two operands, either of which may be a number."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ggml_nd.errors import GgmlNdError
from ggml_nd.ir import primitives as p
from ggml_nd.ir.value import Value
from ggml_nd.program import exchange
from ggml_nd.shapes.dtypes import F32, FLOATS
from ggml_nd.shapes.reals import Number, Real, as_number
from ggml_nd.tensor.logic import where
from ggml_nd.tensor.operands import (
    FLOAT,
    first_tensor,
    float_kind,
    floats,
    grown,
    is_scalar,
    operation,
    promoted,
    result,
    tensors,
)

if TYPE_CHECKING:
    from ggml_nd.tensor.tensor import Tensor

_MOST_WHOLE_POWER = 1 << 12


def _single(item: Any) -> Number:
    """As f32 holds it."""
    with np.errstate(all="ignore"):
        return number if isinstance(number := as_number(item), Real) else float(np.float32(number))


def _quotient(x: Tensor, number: Number, is_reflected: bool) -> Value:
    if isinstance(number, Real):
        return p.binary("div", p.full(number), floats(x)) if is_reflected else p.affine(floats(x), 1 / number)
    if not is_reflected and 1e-37 < abs(number) < 1e37:
        return p.affine(floats(x), float(1 / np.float32(number)))
    operands = [floats(x), exchange.fill(x._space, number, F32, FLOAT.carrier)]
    return p.binary("div", *operands[:: -1 if is_reflected else 1])


def _combined(name: str, input: Any, other: Any) -> Tensor:
    a, b = tensors(input, other)
    x, kind = first_tensor(a, b), float_kind(a, b) if name == "div" else promoted(a, b)
    if kind.is_bool and name == "sub":
        raise GgmlNdError("bools cannot be subtracted; use ^ or ~")
    if not is_scalar(a) and not is_scalar(b):
        is_plain = a._kind == b._kind and not kind.is_whole and a._kind.dtype in FLOATS
        return grown(x, p.binary(name, *((a._value, b._value) if is_plain else (floats(a), floats(b)))), kind)
    is_reflected, number = is_scalar(a), _single(a if is_scalar(a) else b)
    if name == "div":
        return grown(x, _quotient(x, number, is_reflected), kind)
    if name == "mul":
        return grown(x, p.affine(floats(x), number), kind)
    scale, bias = (1.0, number) if name == "add" else (-1.0, number) if is_reflected else (1.0, -number)
    return grown(x, p.affine(floats(x), scale, bias), kind)


@operation("add")
def add(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    return _combined("add", input, other if alpha == 1 else other * alpha)


@operation("subtract")
def sub(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    return _combined("sub", input, other if alpha == 1 else other * alpha)


@operation("multiply")
def mul(input: Any, other: Any) -> Tensor:
    return _combined("mul", input, other)


@operation("divide")
def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return _combined("div", input, other)
    if rounding_mode not in ("floor", "trunc"):
        raise GgmlNdError(f'rounding_mode must be "floor", "trunc" or None, not {rounding_mode!r}')
    a, b = tensors(input, other)
    kind, top, bottom = promoted(a, b), floats(a), floats(b)
    if kind.is_whole:
        if is_scalar(b) and b == 0:
            raise GgmlNdError("an integer is divided by 0")
        # Half a step away from the next whole number, where no device's rounding can reach it.
        away = p.each("sgn", bottom if rounding_mode == "floor" else top)
        top, bottom = p.exact(p.binary("add", p.affine(top, 4.0), p.affine(away, 2.0))), p.affine(bottom, 4.0)
    return grown(first_tensor(a, b), p.each(rounding_mode, p.binary("div", top, bottom)), kind)


def floor_divide(input: Any, other: Any) -> Tensor:
    return div(input, other, rounding_mode="floor")


@operation()
def remainder(input: Any, other: Any) -> Tensor:
    return sub(input, mul(floor_divide(input, other), other))


@operation()
def fmod(input: Any, other: Any) -> Tensor:
    return sub(input, mul(div(input, other, rounding_mode="trunc"), other))


def _whole_power(x: Value, exponent: int) -> Value:
    if exponent == 1:
        return x
    square = p.each("sqr", _whole_power(x, exponent // 2))
    return p.binary("mul", square, x) if exponent % 2 else square


def _power(x: Value, exponent: float) -> Value:
    if exponent == 0:
        return p.full(1.0, x.shape)
    if abs(exponent) == 0.5:
        return p.each("sqrt" if exponent > 0 else "rsqrt", x)
    if not exponent.is_integer():
        return p.each("exp", p.affine(p.each("log", x), exponent))
    if abs(exponent) > _MOST_WHOLE_POWER:
        raise GgmlNdError(f"a whole exponent may be at most {_MOST_WHOLE_POWER}")
    value = _whole_power(x, int(abs(exponent)))
    return value if exponent > 0 else p.each("reciprocal", value)


@operation("raise")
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
        return result(x, p.each("exp", p.affine(floats(b), math.log(base))), kind)
    a, b = result(x, floats(a), FLOAT), result(x, floats(b), FLOAT)
    size = where((b == 0) | (a.abs() == 1), 1.0, (b * a.abs().log()).exp())
    is_negative = a < 0
    sign = 1.0 - 2.0 * (is_negative & (remainder(b, 2.0) == 1))
    undefined = (-1.0 * (is_negative & (b != b.floor()))).sqrt()  # NaN there, and 0 elsewhere
    return result(x, floats(size * sign + undefined), kind)


def square(input: Tensor) -> Tensor:
    return pow(input, 2)


@operation()
def lerp(input: Any, end: Any, weight: Any) -> Tensor:
    return add(input, mul(sub(end, input), weight))
