"""The ops that treat each element by itself, and the broadcasting of their operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ggml_nd.calls.builders import call
from ggml_nd.calls.node import Node
from ggml_nd.calls.targets import Target
from ggml_nd.compiler.ir.intervals import (
    ANYTHING,
    LARGEST,
    ZERO,
    Interval,
    Nan,
    applied,
    nan_after_subtracting,
    overflowing,
    scaled,
    union,
)
from ggml_nd.compiler.ir.ops.leaves import Arange, as_whole
from ggml_nd.compiler.ir.value import Ends, Op, RangeAnalysis, Site, Value, assume, needed
from ggml_nd.compiler.lowering import arithmetic_calls
from ggml_nd.errors import GgmlNdError
from ggml_nd.planner.options import Options
from ggml_nd.planner.placed import Placed
from ggml_nd.shapes.conditions import Assumptions
from ggml_nd.shapes.dtypes import BF16, F16, F16_LARGEST, F32, DType
from ggml_nd.shapes.moves import Broadcast, Reshape
from ggml_nd.shapes.reals import Number
from ggml_nd.shapes.size import Shape, Size, is_nonnegative
from ggml_nd.shapes.typical import typical

INTEGER_ENDS = (-(2.0**63), 2.0**63)
_GATED = ("gelu", "gelu_erf", "gelu_quick", "gelu_tanh", "silu", "hardswish")  # x * gate(x), for a gate from 0 to 1
_DEEPEST_DIP = -0.5  # no gated activation goes below this
_STEEPEST = 100.0  # the exponential of this is past f32's range, and within that of f64
_SIGNIFICANT_BITS = {F16: 11, BF16: 8}
_FEW = 1 << 15  # up to this many elements, one slow call takes less time than several fast ones
# For range analysis, the NumPy function that computes each unary op. An op without one can give anything.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "sqrt", "log", "floor", "ceil", "trunc", "tanh", "reciprocal")},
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
}
_BINARY_IN_NUMPY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}


@dataclass(frozen=True)
class Elementwise(Op):
    """A function of one f32 operand. A subclass gives its calls on a contiguous node, in whichever order that lies."""

    is_elementwise = has_own_memory = True

    def calls(self, site: Site, x: Node) -> Node:
        raise NotImplementedError

    def lowered(self, site: Site) -> Placed:
        return arithmetic_calls.map_elements(site.space, site.operands[0], partial(self.calls, site))


@dataclass(frozen=True)
class Unary(Elementwise):
    name: str  # of ggml's function without `ggml_`, or "rsqrt", "reciprocal" or "gelu_tanh"

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        (x,) = operands
        if self.name in ("sin", "cos"):
            return Interval(-1, 1, nan=nan_after_subtracting(operands))
        if self.name in _GATED:
            nan = Nan.POSSIBLE if -math.inf in x.infinities else x.nan  # minus infinity times a gate of 0
            return Interval(_DEEPEST_DIP * (x.low < 0), max(x.high, 0.0), x.infinities - {-math.inf}, nan, x.reach)
        found = applied(_IN_NUMPY[self.name], x) if self.name in _IN_NUMPY else ANYTHING
        if self.name in ("exp", "expm1"):
            return overflowing(found, LARGEST)
        return union(found._replace(nan=Nan.NEVER), ZERO) if x.nan and self.name in ("step", "sgn") else found

    def ends(self, value: Value, operands: Sequence[Ends]) -> Ends | None:
        low, high = operands[0]
        if self.name == "step" and is_nonnegative(-high):
            return 0, 0
        return (low, high) if self.name in ("trunc", "floor", "ceil") else (-high, -low) if self.name == "neg" else None

    def calls(self, site: Site, x: Node) -> Node:
        target = site.space.target
        match self.name:
            case "rsqrt":
                return call("reciprocal", [call("sqrt", [x])])
            case "step" if target.steps_at_zero:
                return call("safe_step", [x])
            case "expm1" if not target.has_expm1:
                return call("scale_bias", [call("exp", [x])], 1.0, -1.0)
            case "gelu_erf" if prefers_polynomial_gelu(site.space.options, x.count):
                return call("fast_gelu_erf", [x])
        return call(self.name, [x])


def each(name: str, x: Value) -> Value:
    return Value(Unary(name), [x], x.shape)


def prefers_polynomial_gelu(options: Options, count: Size) -> bool:
    return options.target.has_slow_erf and options.tunes_stock_calls and typical(count) > _FEW


@dataclass(frozen=True)
class FiniteOr(Elementwise):
    """Replaces each infinity and NaN by a number."""

    number: float

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        (x,) = operands
        return union(Interval(x.low, x.high, reach=x.reach), Interval(self.number, self.number))

    def calls(self, site: Site, x: Node) -> Node:
        return call("finite_or", [x], self.number)


def finite_or(x: Value, number: float) -> Value:
    return Value(FiniteOr(number), [x], x.shape)


@dataclass(frozen=True)
class Gated(Op):
    """An activation of the first operand, times the second."""

    name: str  # swiglu, geglu_erf or reglu
    is_elementwise = has_own_memory = True

    def lowered(self, site: Site) -> Placed:
        return arithmetic_calls.gated(site.space, self.name, *site.operands)


@dataclass(frozen=True)
class Affine(Elementwise):
    scale: Number
    bias: Number

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        return applied(scaled, operands[0], analysis.of_number(self.scale), analysis.of_number(self.bias))

    def ends(self, value: Value, operands: Sequence[Ends]) -> Ends | None:
        scale, bias = as_whole(self.scale), as_whole(self.bias)
        if scale is None or bias is None:
            return None
        low, high = (end * scale + bias for end in operands[0])
        return (low, high) if is_nonnegative(scale) else (high, low) if is_nonnegative(-scale) else None

    def calls(self, site: Site, x: Node) -> Node:
        return call("scale", [x], self.scale) if self.bias == 0 else call("scale_bias", [x], self.scale, self.bias)


def affine(x: Value, scale: Number, bias: Number = 0.0) -> Value:
    return Value(Affine(scale, 0.0 if bias == 0 else bias), [x], x.shape)


@dataclass(frozen=True)
class Clamp(Elementwise):
    least: Number
    most: Number

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        least, most = analysis.of_number(self.least), analysis.of_number(self.most)
        return applied(lambda x, low, high: np.minimum(np.maximum(x, low), high), operands[0], least, most)

    def ends(self, value: Value, operands: Sequence[Ends]) -> Ends | None:
        return operands[0] if (self.least, self.most) == INTEGER_ENDS else None

    def calls(self, site: Site, x: Node) -> Node:
        (operand,) = site.value.inputs
        is_shared = not operand.op.has_own_memory or site.readers[operand] > 1
        return call("safe_clamp" if is_shared else "clamp", [x], self.least, self.most)


def clamp(x: Value, least: Number, most: Number) -> Value:
    return Value(Clamp(least, most), [x], x.shape)


@dataclass(frozen=True)
class LeakyRelu(Elementwise):
    slope: Number

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        return applied(lambda x, slope: np.where(x > 0, x, x * slope), operands[0], analysis.of_number(self.slope))

    def calls(self, site: Site, x: Node) -> Node:
        return call("leaky_relu", [x], self.slope, False)


def leaky_relu(x: Value, slope: Number) -> Value:
    return Value(LeakyRelu(slope), [x], x.shape)


@dataclass(frozen=True)
class Cast(Op):
    """A conversion to the value's type."""

    is_elementwise = follows_reader = True

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        if (bits := _SIGNIFICANT_BITS.get(value.dtype)) is None:
            return operands[0]

        def nearest(numbers: Any) -> Any:  # in 16 bits, a small number such as an eps becomes 0
            exponents = np.maximum(np.frexp(numbers)[1] - bits, -24 if value.dtype == F16 else -133)
            return np.ldexp(np.round(np.ldexp(numbers, -exponents)), exponents)

        found = applied(nearest, operands[0])
        return overflowing(found, F16_LARGEST) if value.dtype == F16 else found

    def ends(self, value: Value, operands: Sequence[Ends]) -> Ends | None:
        return operands[0]

    def lowered(self, site: Site) -> Placed:
        return arithmetic_calls.cast(site.space, site.operands[0], site.value.dtype)


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else Value(Cast(), [x], x.shape, dtype)


def common_shape(shapes: Sequence[Shape], assumptions: Assumptions) -> Shape:
    """The shape that all broadcast to. An open size is never taken for 1."""
    rank = max(map(len, shapes))
    result: list[Size] = []
    for column in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes)):
        sizes = [size for size in map(assumptions.simplify, column) if size != 1] or [1]
        for size in sizes[1:]:
            if not assumptions.equal(sizes[0], size):
                raise GgmlNdError(f"the sizes {sizes[0]} and {size} do not broadcast")
        result.append(sizes[0])
    return tuple(map(assumptions.simplify, result))


def broadcast(*values: Value) -> list[Value]:
    assumptions = assume(*values)
    shape = common_shape([x.shape for x in values], assumptions)
    padded = [(1,) * (len(shape) - x.ndim) + tuple(map(assumptions.simplify, x.shape)) for x in values]
    return [
        x if x.shape == shape else x._moved(assumptions, Reshape(own), Broadcast(shape))
        for x, own in zip(values, padded)
    ]


@dataclass(frozen=True)
class Binary(Op):
    name: str  # add, sub, mul or div

    is_elementwise = has_own_memory = True

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        is_square = self.name == "mul" and value.inputs[0] is value.inputs[1]
        return applied(np.square, operands[0]) if is_square else applied(_BINARY_IN_NUMPY[self.name], *operands)

    def ends(self, value: Value, operands: Sequence[Ends]) -> Ends | None:
        a, b = operands
        if self.name == "mul" and (1, 1) in (a, b):
            return a if b == (1, 1) else b
        # Operands that count along the same range need not reach their extremes in the same element.
        first, second = ({x for x in needed([part]) if isinstance(x.op, Arange)} for part in value.inputs)
        if self.name in ("add", "sub") and (a[0] == a[1] or b[0] == b[1] or first.isdisjoint(second)):
            return (a[0] + b[0], a[1] + b[1]) if self.name == "add" else (a[0] - b[1], a[1] - b[0])
        return None

    def lowered(self, site: Site) -> Placed:
        return arithmetic_calls.binary(site.space, self.name, *site.operands)


def binary(name: str, a: Value, b: Value) -> Value:
    """Arithmetic on two floats of one type, with broadcasting."""
    a, b = broadcast(a, b)
    return Value(Binary(name), [a, b], a.shape, a.dtype)


@dataclass(frozen=True)
class ChannelAffine(Op):
    """A batch norm whose statistics are known: one scale and one shift for each index of axis 1."""

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        return applied(scaled, *operands)

    def expanded(self, value: Value, target: Target) -> Value:
        x, scale, shift = value.inputs
        scale, shift = (part.moved(Reshape((*part.shape, *[1] * (x.ndim - 2)))) for part in (scale, shift))
        return binary("add", binary("mul", x, scale), shift)


def channel_affine(x: Value, scale: Value, shift: Value) -> Value:
    assumptions = assume(x, scale, shift)
    if not all(part.ndim == 1 and assumptions.equal(part.shape[0], x.shape[1]) for part in (scale, shift)):
        raise GgmlNdError(f"the statistics must have shape ({x.shape[1]},), not {scale.shape}")
    return Value(ChannelAffine(), [x, scale, shift], x.shape, F32, assumptions.facts)
