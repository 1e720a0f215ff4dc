"""Functions of each element."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ggml_nd.compiler.ir import primitives as p
from ggml_nd.compiler.ir.value import Value
from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.dtypes import F32, FLOATS, I32, dtype_of
from ggml_nd.shapes.reals import as_number
from ggml_nd.tensor.operands import CONVERT_FIRST, attempt, floats, kind_named, operation, promoted, result, tensor

if TYPE_CHECKING:
    from ggml_nd.tensor.tensor import Tensor

_NORMS = ("norm", "rms_norm", "l2_norm")
_ACTIVATIONS = ("gelu", "gelu_erf", "gelu_quick", "silu", "relu", "tanh", "sigmoid")
_APPLICABLE = ("soft_max", *_NORMS, *_ACTIVATIONS, "exp", "log", "sqr", "sqrt", "abs", "neg")
_DEFAULT_EPS = 1e-5
# Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
_ERF_STEP, _ERF_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_ERF_SLOPE = 2 / math.sqrt(math.pi)
_NEAR_ZERO = 0.125  # up to here, a few terms of a series are as exact as f32


def _function(name: str, how: str | Callable[[Value], Value], keeps_type: bool = False) -> Callable[[Tensor], Tensor]:
    def function(input: Tensor) -> Tensor:
        with attempt(f"apply {name} to", input):
            value = p.each(how, floats(tensor(input))) if isinstance(how, str) else how(floats(tensor(input)))
            if name == "neg" and input._kind.is_whole and input._kind.carrier.kind != "i":
                raise GgmlNdError("it has no sign")
            return result(input, value, promoted(input) if keeps_type else None)

    function.__name__ = function.__qualname__ = name
    return function


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """With the highest power first, and without a constant term."""
    total = p.affine(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = p.binary("mul", p.affine(total, 1.0, coefficient), x)
    return total


def _erf(x: Value) -> Value:
    """Near 0 by its series, as 1 - tail has no digits left there."""
    t = p.each("reciprocal", p.affine(p.each("abs", x), _ERF_STEP, 1.0))
    tail = p.binary("mul", polynomial(t, _ERF_TERMS), p.each("exp", p.each("neg", p.each("sqr", x))))
    far = p.binary("mul", p.affine(tail, -1.0, 1.0), p.each("sgn", x))
    small = p.each("clamp", x, -_NEAR_ZERO, _NEAR_ZERO)
    slope = p.affine(polynomial(p.each("sqr", small), (1 / 10, -1 / 3)), _ERF_SLOPE, _ERF_SLOPE)
    is_far = p.each("step", p.affine(p.each("abs", x), 1.0, -_NEAR_ZERO))
    near = p.binary("mul", p.binary("mul", slope, small), p.affine(is_far, -1.0, 1.0))
    return p.with_range_of(p.each("tanh", x), p.binary("add", p.binary("mul", far, is_far), near))


def _expm1(x: Value) -> Value:
    """ggml_expm1 subtracts 1 from the exponential, so the part of x near 0 goes through the series instead."""
    small = p.each("clamp", x, -_NEAR_ZERO, _NEAR_ZERO)
    rest = p.binary("sub", p.each("exp", x), p.each("exp", small))
    found = p.binary("add", polynomial(small, (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0)), rest)
    return p.with_range_of(p.each("expm1", x), found)


def _log1p(x: Value) -> Value:
    """The logarithm of 1 + x, plus its slope times what that sum lost to rounding."""
    plain, small = p.each("log", p.affine(x, 1.0, 1.0)), p.each("clamp", x, -0.5, 1.0)
    rounded = p.affine(small, 1.0, 1.0)
    lost = p.binary("sub", small, p.affine(rounded, 1.0, -1.0))
    return p.with_range_of(plain, p.binary("add", plain, p.binary("div", lost, rounded)))


def _rounded(x: Value) -> Value:
    """Ties go to the even number, and in ggml_round away from zero."""
    below = p.each("floor", x)
    is_odd = p.binary("sub", below, p.affine(p.each("floor", p.affine(below, 0.5)), 2.0))
    excess = p.each("sgn", p.affine(p.binary("sub", x, below), 1.0, -0.5))
    return p.binary("add", below, p.each("step", p.binary("add", excess, p.affine(is_odd, 0.5))))


def _sinh(x: Value) -> Value:
    return p.affine(p.binary("sub", _expm1(x), _expm1(p.each("neg", x))), 0.5)


abs = _function("abs", "abs", keeps_type=True)
neg = _function("neg", "neg", keeps_type=True)
sign = _function("sign", "sgn", keeps_type=True)
floor = _function("floor", "floor", keeps_type=True)
ceil = _function("ceil", "ceil", keeps_type=True)
trunc = _function("trunc", "trunc", keeps_type=True)
_round = _function("round", _rounded, keeps_type=True)
relu = _function("relu", lambda x: p.keeping_nan("relu", x), keeps_type=True)
exp = _function("exp", "exp")
expm1 = _function("expm1", _expm1)
log = _function("log", "log")
log1p = _function("log1p", _log1p)
log2 = _function("log2", lambda x: p.affine(p.each("log", x), 1 / math.log(2)))
log10 = _function("log10", lambda x: p.affine(p.each("log", x), 1 / math.log(10)))
sqrt = _function("sqrt", "sqrt")
rsqrt = _function("rsqrt", "rsqrt")
reciprocal = _function("reciprocal", "reciprocal")
sin = _function("sin", "sin")
cos = _function("cos", "cos")
tan = _function("tan", lambda x: p.binary("div", p.each("sin", x), p.each("cos", x)))
sinh = _function("sinh", _sinh)
cosh = _function("cosh", lambda x: p.affine(p.binary("add", p.each("exp", x), p.each("exp", p.each("neg", x))), 0.5))
tanh = _function("tanh", "tanh")
sigmoid = _function("sigmoid", "sigmoid")
erf = _function("erf", _erf)


def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    return _round(input) if decimals == 0 else _round(input * 10.0**decimals) / 10.0**decimals


def apply(x: Tensor, op: str, eps: float | None = None) -> Tensor:
    """A ggml op by name, such as "gelu", or over the last axis "soft_max" and "norm". A norm takes an `eps`."""
    name = str(op).removeprefix("ggml_").replace("softmax", "soft_max")
    with attempt(f"apply {name} to", x):
        if name not in _APPLICABLE:
            raise GgmlNdError(f"choose from {', '.join(_APPLICABLE)}; Context.call makes any other")
        if eps is not None and name not in _NORMS:
            raise GgmlNdError("only a norm takes an eps")
        if name in _NORMS:
            return result(x, normed(name, floats(x), _DEFAULT_EPS if eps is None else eps))
        if name == "soft_max":
            return result(x, p.softmax(floats(x).reshape(x.shape or (1,))).reshape(x.shape))
        return result(x, p.each(name, floats(x)))


def normed(name: str, x: Value, eps: Any) -> Value:
    """One of ggml's norms, along the last axis."""
    number = as_number(eps)
    if not isinstance(number, float) or not number >= 0:
        raise GgmlNdError(f"eps must be a number of at least 0, not {eps}")
    return p.rows(name, x.reshape(x.shape or (1,)), number).reshape(x.shape)


@operation("convert")
def astype(x: Tensor, dtype: Any) -> Tensor:
    """Between floats, integers and bool, or from a quantized type."""
    own, wanted, value = x._kind, kind_named(dtype), x._value
    if (dtype_of(dtype), wanted.carrier) == own and own.carrier.kind != "u":
        return x._moved(x._assume())
    for kind in (own, wanted):
        if kind.carrier.kind == "u" and kind.is_whole and (kind is wanted or kind.carrier.itemsize >= 4):
            raise GgmlNdError(f"ggml only moves {kind.carrier}; {CONVERT_FIRST}")
    is_narrowed = wanted.is_whole and not wanted.is_bool and wanted.carrier.itemsize < 4 and not own.is_bool
    if is_narrowed or wanted.dtype not in FLOATS or not (own.is_whole or own.dtype in FLOATS or own.dtype.quantized):
        raise GgmlNdError(f"ggml has no kernel from {own.name} to {dtype_of(dtype).name}; {CONVERT_FIRST}")
    if wanted.is_bool:
        return result(x, floats(x), wanted) if own.is_bool else x != 0
    if not wanted.is_whole:
        return x._made(p.cast(p.cast(value, F32), wanted.dtype), wanted.carrier)
    if own.is_whole and not (own.is_bool and wanted.carrier.itemsize < 4):  # not by way of f32, which would round
        return x._made(
            value if own.dtype == F32 and wanted.carrier.itemsize > 4 else p.cast(value, I32), wanted.carrier
        )
    if own.is_whole:
        return result(x, floats(x), wanted)
    if wanted.carrier.itemsize == 4:
        return x._made(p.cast(p.cast(value, F32), I32), wanted.carrier)
    return result(x, p.truncated(p.cast(value, F32)), wanted)
