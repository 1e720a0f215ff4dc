"""Range analysis: the interval that the elements of each value lie in, whatever the inputs and the open sizes."""

from __future__ import annotations

import functools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ggml_nd.compiler.ir.intervals import (
    ANYTHING,
    FINITE,
    LARGEST,
    Interval,
    Nan,
    applied,
    around,
    overflowing,
    scaled,
    summed,
    union,
)
from ggml_nd.compiler.ir.value import Source, Value, needed
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.dtypes import BF16, EXACT_LIMIT, F16, F16_LARGEST, F32, DType
from ggml_nd.shapes.layout import Layout
from ggml_nd.shapes.reals import Real
from ggml_nd.shapes.size import (
    Atom,
    Choice,
    Quotient,
    Signed,
    Size,
    Symbolic,
    exact_divide,
    product,
    sole_atom,
    terms_of,
)

_MOST_ELEMENTS = 2**31
_ZERO, _UNIT, _ANY_COUNT = around([0]), around([0, 1]), around([1, _MOST_ELEMENTS])


_ELEMENTWISE = ("each", "binary", "where", "cast", "unless_nan", "exact", "finite", "with_range_of")
_MOST_STEPS = 12  # from a softmax back to where its mask is made
_GATED = ("gelu", "gelu_erf", "gelu_quick", "silu", "hardswish")
_DEEPEST_DIP = -0.5  # of those below 0
_STEEPEST = 100.0  # the exponential of this is past f32's range, and within that of f64
_SIGNIFICANT_BITS = {F16: 11, BF16: 8}


def _gated(x: Interval) -> Interval:
    """Bounds x * gate(x), for a gate from 0 to 1. Minus infinity times 0 gives NaN."""
    nan = Nan.POSSIBLE if -math.inf in x.infinities else x.nan
    return Interval(_DEEPEST_DIP if x.low < 0 else 0.0, max(x.high, 0.0), x.infinities - {-math.inf}, nan, x.reach)


def _rounded(x: Interval, dtype: DType) -> Interval:
    """To a float of 16 bits, in which a small number such as an eps becomes 0."""

    def nearest(numbers: Any) -> Any:
        exponents = np.maximum(np.frexp(numbers)[1] - _SIGNIFICANT_BITS[dtype], -24 if dtype == F16 else -133)
        return np.ldexp(np.round(np.ldexp(numbers, -exponents)), exponents)

    return overflowing(applied(nearest, x), F16_LARGEST) if dtype == F16 else applied(nearest, x)


# For each elementwise op, the NumPy function that computes it. It takes the op's numbers too.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "sqrt", "log", "floor", "ceil", "trunc", "tanh", "reciprocal")},
    **{"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "**": np.power},
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
    "neg": np.negative,
    "sgn": np.sign,
    "sqr": np.square,
    "exp": lambda x: np.exp(np.minimum(x, _STEEPEST)),
    "expm1": lambda x: np.expm1(np.minimum(x, _STEEPEST)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "hardsigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "rsqrt": lambda x: x**-0.5,
    "step": lambda x: (x > 0) * 1.0,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "scale": np.multiply,
    "scale_bias": scaled,
    "clamp": lambda x, least, most: np.minimum(np.maximum(x, least), most),
    "leaky_relu": lambda x, slope: np.where(x > 0, x, x * slope),
}
_of_sources = weakref.WeakKeyDictionary[Source, Interval]()


def _of_constant(source: Source, dtype: DType) -> Interval:
    if source.recipe is not None:
        return ValueRanges([source.recipe], {}, trusts_inputs=True)[source.recipe]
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


def size_limits(values: Iterable[Value], conditions: Iterable[Condition]) -> dict[Atom, float]:
    """Upper limits on open sizes, from the conditions and from ggml's limit on a tensor's elements.

    A table of (n, n) distances, for example, keeps n below the square root of that limit.
    """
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


def _keeps_first_column(moved: Value) -> bool:
    """Whether each row of a move's result starts where a row of its operand does."""
    shape = tuple(map(moved.facts.simplify, moved.inputs[0].shape))
    layout: Layout | None = Layout.dense(shape)
    for move in moved.attributes:
        layout = layout and layout.moved(move)
    if not layout or not shape or 0 in shape:
        return False
    steps = (layout.offset, *(factor.stride for axis in layout.axes[:-1] for factor in axis))
    return all(step == 0 or exact_divide(step, shape[-1]) is not None for step in steps)


class ValueRanges:
    """With `trusts_inputs`, inputs are taken to be finite, and whoever runs the graph has to test that."""

    def __init__(self, outputs: Sequence[Value], limits: dict[Atom, float], trusts_inputs: bool) -> None:
        self._limits, self._trusts_inputs = limits, trusts_inputs
        self._found: dict[Value, Interval] = {}
        for value in needed(outputs):
            self._found[value] = self._of_value(value, [self._found[x] for x in value.inputs])

    def __getitem__(self, value: Value) -> Interval:
        return self._found[value]

    def _of_atom(self, atom: Atom) -> Interval:
        """A name counts from 1, as at 0 the tensors that it sizes have no elements."""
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
        """A sum of products, which is a layer's result and so is taken to be ordinary."""
        terms = applied(np.multiply, *(x._replace(reach=1.0) for x in (a, b)))
        return summed(terms, _ANY_COUNT if count is None else self._of_number(count))

    def _of_first_column(self, value: Value, steps: int = _MOST_STEPS) -> Interval:
        """Of `value[..., 0]`. A causal mask never hides that, and so hides no row entirely."""
        whole = self._found[value]
        if not steps or not value.shape or not (value.is_constant or -math.inf in whole.infinities):
            return whole
        if value.op == "arange":
            return _ZERO
        width = value.shape[-1]
        if (
            value.op == "constant"
            and value.dtype == F32
            and (array := value.source.array) is not None
            and isinstance(width, int)
        ):
            return around(np.unique(array.flat[:: max(width, 1)]).tolist())
        if value.op not in _ELEMENTWISE and not (value.op == "move" and _keeps_first_column(value)):
            return whole
        return self._of_value(value, [self._of_first_column(x, steps - 1) for x in value.inputs])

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
            case "cast", [x] if value.dtype in _SIGNIFICANT_BITS:
                return _rounded(x, value.dtype)
            case ("move" | "cast" | "roll", [x]) | ("take" | "with_range_of", [x, _]):
                return x
            case "finite", [x]:
                return Interval(x.low, x.high, reach=x.reach) if x.low <= x.high else _ZERO
            case "exact", [x]:
                return Interval(max(x.low, 1 - EXACT_LIMIT), min(x.high, EXACT_LIMIT - 1))
            case "unless_nan", [x, plain, careful]:
                return plain if x.is_finite else union(plain, careful._replace(nan=x.nan))
            case "where", [condition, a, b] if condition.low == condition.high:
                return a if condition.low else b
            case ("concat", parts) | ("where", [_, *parts]):
                return union(*parts)
            case "pad", [x]:
                return union(x, _ZERO)
            case "each", _ if name in ("sin", "cos"):
                return Interval(-1, 1, nan=spoilt)
            case "each", [x] if name in _GATED:
                return _gated(x)
            case "each", [x] if name in ("exp", "expm1"):
                return overflowing(applied(_FUNCTIONS[name], x), LARGEST)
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
                may_be_hidden = any(self._of_first_column(x).infinities for x in value.inputs)
                return _UNIT.with_nan(spoilt if is_spoilt else max(nan, Nan.FROM_HIDDEN_ROW if may_be_hidden else nan))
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
