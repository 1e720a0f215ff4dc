"""Range analysis: the interval that the elements of each value lie in, whatever the inputs and the open sizes."""

from __future__ import annotations

import functools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ggml_nd.ir.intervals import ANYTHING, FINITE, Interval, Nan, applied, around, summed, union
from ggml_nd.ir.value import Source, Value, needed
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.dtypes import BF16, EXACT_LIMIT, F16, F16_LARGEST, DType
from ggml_nd.shapes.reals import Real
from ggml_nd.shapes.size import Atom, Choice, Quotient, Signed, Size, Symbolic, product, sole_atom, terms_of

_MOST_ELEMENTS = 2**31
_ZERO, _UNIT, _ANY_COUNT = around([0]), around([0, 1]), around([1, _MOST_ELEMENTS])


def _in_f32(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For a function that overflows on ordinary numbers."""
    return lambda x: function(x).astype(np.float32)


def _gated(x: Any) -> Any:
    """Bounds x * gate(x) for a gate such as a sigmoid, which dips below 0 and is NaN at minus infinity."""
    return np.where(x > 0, x, np.where(x == 0, -0.5, x * 0))


# For each elementwise op, a function with the same range, or a wider one. It takes the op's numbers too.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "sqrt", "log", "floor", "ceil", "trunc", "tanh", "reciprocal")},
    **dict.fromkeys(("sigmoid", "hardsigmoid"), lambda x: np.clip(np.sign(x) * 2.0 + 0.5, 0, 1)),
    **dict.fromkeys(("gelu", "gelu_erf", "gelu_quick", "silu", "hardswish"), _gated),
    **{"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "**": np.power},
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
    "neg": np.negative,
    "sgn": np.sign,
    "sqr": np.square,
    "exp": _in_f32(np.exp),
    "expm1": _in_f32(np.expm1),
    "rsqrt": lambda x: x**-0.5,
    "step": lambda x: (x > 0) * 1.0,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "scale": np.multiply,
    "scale_bias": lambda x, scale, bias: x * scale + bias,
    "clamp": lambda x, least, most: np.minimum(np.maximum(x, least), most),
    "leaky_relu": lambda x, slope: np.where(x > 0, x, x * slope),
}
_of_sources = weakref.WeakKeyDictionary[Source, Interval]()


def _of_constant(source: Source, dtype: DType) -> Interval:
    if source.recipe is not None:
        return ValueRanges([source.recipe], (), trusts_inputs=True)[source.recipe]
    array = source.array
    if array is None or not array.size or not (dtype.numpy or dtype == BF16):
        return FINITE
    if dtype not in (F16, BF16):
        least, most = float(array.min()), float(array.max())
        return around([least, most]) if math.isfinite(least + most) else around(np.unique(array).tolist())
    # NumPy compares 16-bit floats slowly, and the extremes of their bits are those of their values too.
    bits = np.array([array.view("u2").min(), array.view("u2").max(), array.view("i2").max() & 0xFFFF], "u2")
    ends = around((bits.view("f2") if dtype == F16 else (bits.astype("u4") << 16).view("f4")).tolist())
    if not ends.is_finite:
        return ANYTHING if ends.nan else FINITE._replace(infinities=ends.infinities)
    return ends if ends.low > 0 else union(ends, _ZERO)


def _size_limits(values: Iterable[Value], conditions: Iterable[Condition]) -> dict[Atom, float]:
    """The most that some open sizes can be. One whose square counts a tensor's elements is below 2^15.5."""
    limits: dict[Atom, float] = {}

    def limit(atom: Atom, most: float) -> None:
        limits[atom] = min(most, limits.get(atom, most))

    for condition in conditions:
        if condition.relation == "<=" and isinstance(condition.right, int) and (atom := sole_atom(condition.left)):
            limit(atom, condition.right)
    for count in {product(value.shape) for value in values if value.op == "binary"}:
        for atom, power in Counter(next(iter(terms_of(count)))).items() if len(terms_of(count)) == 1 else ():
            limit(atom, _MOST_ELEMENTS ** (1 / power))
    return limits


class ValueRanges:
    """With `trusts_inputs`, inputs are taken to be finite, and whoever runs the graph has to test that."""

    def __init__(self, outputs: Sequence[Value], conditions: Iterable[Condition], trusts_inputs: bool) -> None:
        values = needed(outputs)
        self._limits, self._trusts_inputs = _size_limits(values, conditions), trusts_inputs
        self._found: dict[Value, Interval] = {}
        for value in values:
            self._found[value] = self._of_value(value, [self._found[x] for x in value.inputs])

    def __getitem__(self, value: Value) -> Interval:
        return self._found[value]

    def _of_atom(self, atom: Atom) -> Interval:
        if isinstance(atom, Choice):
            return union(self._of_number(atom.below), self._of_number(atom.otherwise))
        if isinstance(atom, Quotient):
            found = applied(np.floor_divide, self._of_number(atom.numerator), self._of_number(atom.denominator))
            return Interval(found.low, min(found.high, self._limits.get(atom, found.high)))
        return around([-_MOST_ELEMENTS if isinstance(atom, Signed) else 1, self._limits.get(atom, _MOST_ELEMENTS)])

    def _of_number(self, number: Any) -> Interval:
        if isinstance(number, Real):
            if not number.sign:
                return self._of_number(number.left)
            return applied(_FUNCTIONS[number.sign], self._of_number(number.left), self._of_number(number.right))
        if not isinstance(number, Symbolic):
            return around([number])
        terms = (
            functools.reduce(functools.partial(applied, np.multiply), map(self._of_atom, monomial), around([count]))
            for monomial, count in number.terms.items()
        )
        return functools.reduce(functools.partial(applied, np.add), terms)

    def _of_leaf(self, value: Value) -> Interval:
        source, kind = value.source, value.source.carrier.kind
        if value.op == "constant":
            if source not in _of_sources:
                _of_sources[source] = _of_constant(source, value.dtype)
            return _of_sources[source]
        if value.dtype.numpy and kind in "biu":
            return _UNIT if kind == "b" else around([np.iinfo(source.carrier).min, np.iinfo(source.carrier).max])
        return FINITE if self._trusts_inputs or value.dtype.quantized else ANYTHING

    def _product(self, a: Interval, b: Interval, count: Size | None = None) -> Interval:
        return summed(applied(np.multiply, a, b), _ANY_COUNT if count is None else self._of_number(count))

    def _of_value(self, value: Value, operands: Sequence[Interval]) -> Interval:
        name = value.attributes[0] if value.attributes else None
        nan = max((x.nan for x in operands), default=Nan.NEVER)
        spoilt = Nan.POSSIBLE if any(x.infinities for x in operands) else nan  # by an op that subtracts infinities
        match value.op, operands:
            case "input" | "wrapped" | "constant", _:
                return self._of_leaf(value)
            case "arange", _:
                return around([0, min(self._of_number(value.shape[0]).high, EXACT_LIMIT) - 1])
            case "full", _:
                return self._of_number(name)
            case "cast", [x] if value.dtype == F16:
                return applied(lambda n: np.where(abs(n) > F16_LARGEST, n * math.inf, n), x)._replace(
                    low=max(x.low, -F16_LARGEST), high=min(x.high, F16_LARGEST)
                )
            case ("move" | "cast" | "roll", [x]) | ("take" | "with_range_of", [x, _]):
                return x
            case "finite", [x]:
                return Interval(x.low, x.high)
            case "exact", [x]:
                return Interval(max(x.low, 1 - EXACT_LIMIT), min(x.high, EXACT_LIMIT - 1))
            case "unless_nan", [x, plain, careful]:
                return plain if x.is_finite else union(plain, careful._replace(nan=x.nan))
            case "nan_marks", _:
                return _ZERO.with_nan(nan)
            case ("concat", parts) | ("where", [_, *parts]):
                return union(*parts)
            case "pad", [x]:
                return union(x, _ZERO)
            case "each", _ if name in ("sin", "cos"):
                return Interval(-1, 1, nan=spoilt)
            case "each", [x]:
                found = applied(_FUNCTIONS[str(name)], x, *map(self._of_number, value.attributes[1:]))
                return union(found._replace(nan=Nan.NEVER), _ZERO) if nan and name in ("step", "sgn") else found
            case "binary", [a, b]:
                is_square = name == "mul" and value.inputs[0] is value.inputs[1]
                return applied(np.square, a) if is_square else applied(_FUNCTIONS[str(name)], a, b)
            case "rows", [x] if name == "cumsum":
                return summed(x, union(_UNIT, self._of_number(value.shape[-1])))
            case "rows", _:
                return FINITE.with_nan(spoilt if value.attributes[1] > 0 else Nan.POSSIBLE)
            case "softmax", _:
                is_spoilt = any(math.inf in x.infinities for x in operands)
                return _UNIT.with_nan(spoilt if is_spoilt else max(nan, min(spoilt, Nan.FROM_HIDDEN_ROW)))
            case "reduce", [x] if name == "sum_rows":
                return summed(x, self._of_number(product(value.inputs[0].shape[axis] for axis in value.attributes[1])))
            case "reduce" | "pool", [x]:
                found = x if name == "max" else summed(x, _UNIT)
                return union(found, _ZERO) if name == "avg" else found
            case "matmul", [a, b]:
                return self._product(a, b, value.inputs[0].shape[-1])
            case "conv", [x, weight, *bias]:
                return applied(np.add, self._product(union(x, _ZERO), weight), union(_ZERO, *bias))
            case "channel_affine", _:
                return applied(_FUNCTIONS["scale_bias"], *operands)
            case "resize", [x]:
                return self._product(x, _UNIT if name == "bilinear" else around([-1, 2]), 4)
            case "attention", [q, k, v, *masks]:  # a mask may hold minus infinity, as it hides no row entirely
                is_spoilt = any(x.infinities for x in (q, k, v)) or any(math.inf in m.infinities for m in masks)
                return Interval(v.low, v.high, nan=spoilt if is_spoilt else nan)
            case "foreign", _ if name == "ggml_argsort":
                return around([0, self._of_number(value.shape[-1]).high - 1])
            case "foreign", [a, b, _] if name == "ggml_mul_mat_id":
                return self._product(a, b)
        return ANYTHING
