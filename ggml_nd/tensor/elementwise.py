"""Functions of each element."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Value
from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.dtypes import F32, FLOATS, I32, dtype_of
from ggml_nd.shapes.reals import as_number
from ggml_nd.tensor.kinds import kind_named
from ggml_nd.tensor.operands import CONVERT_FIRST, floats, promoted, reals, result, tensor
from ggml_nd.tensor.table import operation
from ggml_nd.tensor.tensor import Tensor

_NORMS = ("norm", "rms_norm", "l2_norm")
_ACTIVATIONS = ("gelu", "gelu_erf", "gelu_quick", "silu", "relu", "tanh", "sigmoid")
_APPLICABLE = ("soft_max", *_NORMS, *_ACTIVATIONS, "exp", "log", "sqr", "sqrt", "abs", "neg")
_DEFAULT_EPS = 1e-5
# Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
_ERF_STEP, _ERF_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_ERF_SLOPE = 2 / math.sqrt(math.pi)
_NEAR_ZERO = 0.125  # up to here, a few terms of a power series are as exact as f32


def _function(name: str, how: str | Callable[[Value], Value], keeps_type: bool = False) -> Callable[[Tensor], Tensor]:
    def function(input: Tensor) -> Tensor:
        x = floats(tensor(input)) if keeps_type else reals(tensor(input))
        value = ops.each(how, x) if isinstance(how, str) else how(x)
        if name == "neg" and input._kind.is_whole and input._kind.carrier.kind != "i":
            raise GgmlNdError("it has no sign")
        return result(input, value, promoted(input) if keeps_type else None)

    return operation(name=name, operator=name if name in ("abs", "neg") else "")(function)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluates a polynomial by Horner's rule.

    The coefficients start at the highest power, and omit the constant term.
    """
    total = ops.affine(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = ops.binary("mul", ops.affine(total, 1.0, coefficient), x)
    return total


def _erf(x: Value) -> Value:
    """The error function. Near 0 it uses the power series, as the usual formula loses all its digits there."""
    t = ops.each("reciprocal", ops.affine(ops.each("abs", x), _ERF_STEP, 1.0))
    tail = ops.binary("mul", polynomial(t, _ERF_TERMS), ops.each("exp", ops.each("neg", ops.each("sqr", x))))
    far = ops.binary("mul", ops.affine(tail, -1.0, 1.0), ops.each("sgn", x))
    small = ops.clamp(x, -_NEAR_ZERO, _NEAR_ZERO)
    slope = ops.affine(polynomial(ops.each("sqr", small), (1 / 10, -1 / 3)), _ERF_SLOPE, _ERF_SLOPE)
    is_far = ops.each("step", ops.affine(ops.each("abs", x), 1.0, -_NEAR_ZERO))
    near = ops.binary("mul", ops.binary("mul", slope, small), ops.affine(is_far, -1.0, 1.0))
    return ops.with_range_of(ops.each("tanh", x), ops.binary("add", ops.binary("mul", far, is_far), near))


def _expm1(x: Value) -> Value:
    """ggml_expm1 subtracts 1 from the exponential, so the part of x near 0 goes through the series instead."""
    small = ops.clamp(x, -_NEAR_ZERO, _NEAR_ZERO)
    rest = ops.binary("sub", ops.each("exp", x), ops.each("exp", small))
    found = ops.binary("add", polynomial(small, (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0)), rest)
    return ops.with_range_of(ops.each("expm1", x), found)


def _log1p(x: Value) -> Value:
    """The logarithm of 1 + x, plus its slope times what that sum lost to rounding."""
    plain, small = ops.each("log", ops.affine(x, 1.0, 1.0)), ops.clamp(x, -0.5, 1.0)
    rounded = ops.affine(small, 1.0, 1.0)
    lost = ops.binary("sub", small, ops.affine(rounded, 1.0, -1.0))
    return ops.with_range_of(plain, ops.binary("add", plain, ops.binary("div", lost, rounded)))


def _rounded(x: Value) -> Value:
    """Rounds ties to the even number, as PyTorch does. ggml_round would round them away from zero."""
    below = ops.each("floor", x)
    is_odd = ops.binary("sub", below, ops.affine(ops.each("floor", ops.affine(below, 0.5)), 2.0))
    excess = ops.each("sgn", ops.affine(ops.binary("sub", x, below), 1.0, -0.5))
    return ops.binary("add", below, ops.each("step", ops.binary("add", excess, ops.affine(is_odd, 0.5))))


def _sinh(x: Value) -> Value:
    return ops.affine(ops.binary("sub", _expm1(x), _expm1(ops.each("neg", x))), 0.5)


abs = _function("abs", "abs", keeps_type=True)
neg = _function("neg", "neg", keeps_type=True)
sign = _function("sign", "sgn", keeps_type=True)
floor = _function("floor", "floor", keeps_type=True)
ceil = _function("ceil", "ceil", keeps_type=True)
trunc = _function("trunc", "trunc", keeps_type=True)
relu = _function("relu", lambda x: ops.keeping_nan(ops.each("relu", x)), keeps_type=True)
exp = _function("exp", "exp")
expm1 = _function("expm1", _expm1)
log = _function("log", "log")
log1p = _function("log1p", _log1p)
log2 = _function("log2", lambda x: ops.affine(ops.each("log", x), 1 / math.log(2)))
log10 = _function("log10", lambda x: ops.affine(ops.each("log", x), 1 / math.log(10)))
sqrt = _function("sqrt", "sqrt")
rsqrt = _function("rsqrt", "rsqrt")
reciprocal = _function("reciprocal", "reciprocal")
sin = _function("sin", "sin")
cos = _function("cos", "cos")
tan = _function("tan", lambda x: ops.binary("div", ops.each("sin", x), ops.each("cos", x)))
sinh = _function("sinh", _sinh)
cosh = _function(
    "cosh", lambda x: ops.affine(ops.binary("add", ops.each("exp", x), ops.each("exp", ops.each("neg", x))), 0.5)
)
tanh = _function("tanh", "tanh")
sigmoid = _function("sigmoid", "sigmoid")
erf = _function("erf", _erf)


@operation()
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    if decimals:
        return round(input * 10.0**decimals) / 10.0**decimals
    return result(input, _rounded(floats(tensor(input))), promoted(input))


@operation("apply a ggml op to", is_function=False, is_pytorch=False)
def apply(x: Tensor, op: str, eps: float | None = None) -> Tensor:
    """Applies a ggml op by its name, such as "gelu". "soft_max" and the norms work along the last axis, and a norm
    takes `eps`.
    """
    name = str(op).removeprefix("ggml_").replace("softmax", "soft_max")
    if name not in _APPLICABLE:
        raise GgmlNdError(f"choose from {', '.join(_APPLICABLE)}; Context.call makes any other")
    if eps is not None and name not in _NORMS:
        raise GgmlNdError("only a norm takes an eps")
    if name in _NORMS:
        return result(x, normed(name, floats(x), _DEFAULT_EPS if eps is None else eps))
    if name == "soft_max":
        return result(x, ops.softmax(floats(x).reshape(x.shape or (1,))).reshape(x.shape))
    return result(x, ops.each(name, floats(x)))


def normed(name: str, x: Value, eps: Any) -> Value:
    """Applies one of ggml's norms along the last axis."""
    number = as_number(eps)
    if not isinstance(number, float) or not number >= 0:
        raise GgmlNdError(f"eps must be a number of at least 0, not {eps}")
    return ops.normalize(name, x.reshape(x.shape or (1,)), number).reshape(x.shape)


@operation("convert", aliases="to", is_function=False, is_pytorch=False)
def astype(x: Tensor, dtype: Any) -> Tensor:
    """Converts between floats, integers and bool, or from a quantized type."""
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
        is_computed = own.is_whole and own.dtype == F32
        return x._made(ops.cast(reals(x) if is_computed else ops.cast(value, F32), wanted.dtype), wanted.carrier)
    # Integers do not pass through f32, which would round them.
    if own.is_whole and not (own.is_bool and wanted.carrier.itemsize < 4):
        return x._made(
            value if own.dtype == F32 and wanted.carrier.itemsize > 4 else ops.cast(value, I32), wanted.carrier
        )
    if own.is_whole:
        return result(x, floats(x), wanted)
    if wanted.carrier.itemsize == 4:
        return x._made(ops.cast(ops.cast(value, F32), I32), wanted.carrier)
    return result(x, ops.truncated(ops.cast(value, F32)), wanted)
