"""Comparisons, logic and choices. ggml has no bool, so each truth is 0 or 1 in f32."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Value
from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.dtypes import BF16, EXACT_LIMIT, F16, F16_LARGEST, F32
from ggml_nd.shapes.reals import Real, as_number
from ggml_nd.tensor.kinds import BOOL
from ggml_nd.tensor.operands import first_tensor, floats, promoted, result, tensor, tensors
from ggml_nd.tensor.table import is_scalar, operation
from ggml_nd.tensor.tensor import Tensor

_LARGEST = float(np.finfo(np.float32).max)


def _not(x: Value) -> Value:
    return ops.affine(x, -1.0, 1.0)


def _is_finite(item: Any) -> bool:
    """Whether the operand is certain to be finite: an integer tensor, or a finite number."""
    return (isinstance(n := as_number(item), Real) or abs(n) <= _LARGEST) if is_scalar(item) else item._kind.is_whole


def _difference(a: Any, b: Any) -> Value:
    x, number, sign = (a, b, 1.0) if is_scalar(b) else (b, a, -1.0)
    if not is_scalar(number):
        return ops.binary("sub", floats(a), floats(b))
    number = as_number(number)
    if x._kind.dtype in (F16, BF16):  # PyTorch rounds the number to the tensor's type
        rounded = ops.cast(ops.cast(ops.full(number), x._kind.dtype), F32)
        return ops.binary("sub", *(floats(x), rounded)[:: int(sign)])
    value = floats(x)
    if isinstance(value.op, ops.Exact) and isinstance(number, float) and abs(number) < EXACT_LIMIT:
        value = value.inputs[0]  # rounding cannot take a large integer past a small one, so this needs no check
    return value if (sign, number) == (1, 0) else ops.affine(value, sign, -sign * number)


def _is_no_nan(x: Value) -> Value:
    return ops.each("step", ops.affine(ops.each("abs", x), 1.0, 1.0))


def _neither(excluded: Value, a: Any, b: Any) -> Value:
    """A truth that is 1 where `excluded` is 0 and neither operand is NaN."""
    truth = _not(excluded)
    for item in (a, b):
        if not _is_finite(item) and not (is_scalar(item) and math.isinf(item)):
            truth = ops.binary("mul", truth, _is_no_nan(floats(item)))
    return truth


def _greater(a: Any, b: Any) -> Value:
    return ops.each("step", _difference(a, b))


def _equal(a: Any, b: Any) -> Value:
    return _neither(ops.each("step", ops.each("abs", _difference(a, b))), a, b)


def _unequal(a: Any, b: Any) -> Value:
    return (
        ops.each("step", ops.each("abs", _difference(a, b))) if _is_finite(a) and _is_finite(b) else _not(_equal(a, b))
    )


def truth_of(item: Any) -> Value:
    if is_scalar(item):
        return ops.full(float(bool(item)))
    return floats(item) if item._kind.is_bool else _unequal(item, 0)


def _predicate(name: str, how: Callable[[Any, Any], Value], **entry: Any) -> Callable[[Any, Any], Tensor]:
    def function(input: Any, other: Any) -> Tensor:
        a, b = tensors(input, other)
        return result(first_tensor(a, b), how(a, b), BOOL)

    return operation(name=name, **entry)(function)


def _and(a: Any, b: Any) -> Value:
    return ops.binary("mul", truth_of(a), truth_of(b))


def _or(a: Any, b: Any) -> Value:
    return ops.each("step", ops.binary("add", truth_of(a), truth_of(b)))


def _xor(a: Any, b: Any) -> Value:
    return ops.each("abs", ops.binary("sub", truth_of(a), truth_of(b)))


gt = _predicate("gt", _greater, operator="gt")
lt = _predicate("lt", lambda a, b: _greater(b, a), operator="lt")
ge = _predicate("ge", lambda a, b: _neither(_greater(b, a), a, b), operator="ge")
le = _predicate("le", lambda a, b: _neither(_greater(a, b), a, b), operator="le")
eq = _predicate("eq", _equal)
ne = _predicate("ne", _unequal)
logical_and = _predicate("logical_and", _and, roles="mask mask")
logical_or = _predicate("logical_or", _or, roles="mask mask")
logical_xor = _predicate("logical_xor", _xor, roles="mask mask")


@operation(roles="mask")
def logical_not(input: Tensor) -> Tensor:
    return result(input, _not(truth_of(tensor(input))), BOOL)


@operation()
def isnan(input: Tensor) -> Tensor:
    return result(input, _not(_is_no_nan(floats(tensor(input)))), BOOL)


@operation()
def isinf(input: Tensor) -> Tensor:
    return result(input, ops.each("step", ops.affine(ops.each("abs", floats(tensor(input))), 1.0, -_LARGEST)), BOOL)


@operation()
def isfinite(input: Tensor) -> Tensor:
    return result(input, _is_no_nan(ops.binary("sub", floats(tensor(input)), floats(input))), BOOL)


def _part(truth: Value, item: Any) -> Value:
    return ops.affine(truth, as_number(item)) if is_scalar(item) else ops.binary("mul", truth, floats(item))


@operation(roles="condition other other", is_method=False, is_aten=False)
def where(condition: Any, input: Any, other: Any) -> Tensor:
    """Takes `input` where the condition holds, and `other` elsewhere. What is not chosen may be infinite or NaN."""
    mask, a, b = tensors(condition, input, other)
    if is_scalar(mask) or not (mask._kind.is_bool or mask._kind.carrier == np.uint8):
        raise GgmlNdError("the condition must be a tensor of bools, such as mask > 0")
    truth, kind = truth_of(mask), promoted(a, b)
    if is_scalar(a) and is_scalar(b) and {a, b} == {0, -math.inf}:
        return result(mask, ops.hiding(truth if a == 0 else _not(truth)), kind)
    if not (_is_finite(a) and _is_finite(b)):
        return result(mask, ops.where(truth, floats(a), floats(b)), kind)
    for side, zero, number in ((truth, a, b), (_not(truth), b, a)):
        if is_scalar(zero) and zero == 0 and isinstance(number, int | float) and number < 0:  # a product gives -0.0
            return result(mask, ops.affine(side, -float(number), float(number)), kind)
    terms = [_part(side, item) for side, item in ((truth, a), (_not(truth), b)) if not (is_scalar(item) and item == 0)]
    return result(mask, ops.binary("add", *terms) if len(terms) == 2 else terms[0] if terms else _part(truth, 0), kind)


Tensor.where = lambda input, condition, other: where(condition, input, other)  # type: ignore[attr-defined]


@operation()
def masked_fill(input: Tensor, mask: Any, value: Any) -> Tensor:
    x, hidden, fill = tensors(tensor(input), mask, value)
    if x._kind.is_whole and is_scalar(fill):
        fill = bool(fill) if x._kind.is_bool else int(fill) if isinstance(fill, float) and math.isfinite(fill) else fill
    return result(x, floats(where(hidden, fill, x)), promoted(x))


def _extreme(name: str, beats: Callable[[Any, Any], Value]) -> Callable[[Any, Any], Tensor]:
    def function(input: Any, other: Any) -> Tensor:
        a, b = tensors(input, other)
        is_alike = not is_scalar(a) and not is_scalar(b) and (a.shape, a._carrier) == (b.shape, b._carrier)
        if is_alike and a._carrier.kind == "i" and isinstance(fill := ops.fill_of(b._value), float):
            b = int(fill)  # as in min(x, full_like(x, n)), which is a clamp
        if is_scalar(a) or is_scalar(b):
            x, limit = (b, a) if is_scalar(a) else (a, b)
            return clamp(x, limit) if name == "maximum" else clamp(x, None, limit)
        is_first = beats(a, b) if _is_finite(a) else ops.binary("add", beats(a, b), _not(_is_no_nan(floats(a))))
        return where(result(a, is_first, BOOL), a, b)

    return operation(name=name)(function)


maximum = _extreme("maximum", _greater)
minimum = _extreme("minimum", lambda a, b: _greater(b, a))


@operation("clamp", aliases="clip")
def clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x, low, high = tensors(tensor(input), min, max)
    limits = [limit for limit in (low, high) if limit is not None]
    if not limits:
        raise GgmlNdError("it needs a min or a max")
    if not all(map(is_scalar, limits)):
        x = x if low is None else maximum(x, low)
        return x if high is None else minimum(x, high)
    least, most = -math.inf if low is None else as_number(low), math.inf if high is None else as_number(high)
    value = floats(x)
    if (least, most) == (0, math.inf):
        value = ops.keeping_nan(ops.each("relu", value))
    elif len(limits) == 2 and not (isinstance(least, float) and isinstance(most, float) and least <= most):
        value = ops.keeping_nan(ops.clamp(value, least, math.inf))
        value = ops.keeping_nan(ops.clamp(value, -math.inf, most))  # as in PyTorch, max wins if it is below min
    else:
        value = ops.keeping_nan(ops.clamp(value, least, most))
    # A limit beyond 2^24 cannot bind on an integer that we compute, so it is neither refused nor affects the type.
    binding = [limit for limit, is_idle in ((low, _is_past(low, -1)), (high, _is_past(high, 1))) if not is_idle]
    return result(x, value, promoted(x, *binding))


clip = clamp


def _is_past(limit: Any, sign: int) -> bool:
    return limit is None or (isinstance(limit, int | np.integer) and sign * int(limit) > EXACT_LIMIT)


@operation()
def clamp_min(input: Tensor, min: Any) -> Tensor:
    return clamp(input, min)


@operation()
def clamp_max(input: Tensor, max: Any) -> Tensor:
    return clamp(input, None, max)


@operation()
def nan_to_num(input: Tensor, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    largest = F16_LARGEST if tensor(input)._kind.dtype == F16 else _LARGEST
    x = where(isnan(input), nan or 0.0, input)
    if posinf is None and neginf is None:
        x = clamp(x, -largest, largest)
    else:
        x = where(x == math.inf, largest if posinf is None else posinf, x)
        x = where(x == -math.inf, -largest if neginf is None else neginf, x)
    is_finite = all(fill is None or _is_finite(fill) for fill in (nan, posinf, neginf))
    return result(x, ops.finite(floats(x)), promoted(x)) if is_finite else x
