"""Simplifies masks, positions and indices, which libraries build very generally, by what range analysis knows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.diagonals import diagonals_of
from ggml_nd.compiler.ir.intervals import Interval
from ggml_nd.compiler.ir.origins import Dependence, dependences, is_whole
from ggml_nd.compiler.ir.progressions import constant_gap
from ggml_nd.compiler.ir.scopes import within
from ggml_nd.compiler.ir.value import Value, needed, rewritten
from ggml_nd.compiler.ir.value_ranges import ValueRanges, size_limits
from ggml_nd.compiler.ir.views import behind_moves, repeated_axes, unexpanded
from ggml_nd.shapes.conditions import Condition, nonzero
from ggml_nd.shapes.dtypes import EXACT_LIMIT, F32


class Simplified(NamedTuple):
    outputs: list[Value]
    conditions: list[Condition]  # the analysis takes a reduction to have elements, as ggml does


def _number(x: Interval) -> float | None:
    return x.low + 0.0 if x.is_finite and x.low == x.high else None


def _with_number(name: str, x: Value, number: float, is_first: bool) -> Value | None:
    """Arithmetic with a constant, as one call. A division stays, since its reciprocal would round."""
    if name == "div":
        return None
    scale, bias = (number, 0.0) if name == "mul" else (1.0, number) if name == "add" else (-1.0, number)
    scale, bias = (1.0, -number) if name == "sub" and not is_first else (scale, bias)
    return x if (scale, bias) == (1, 0) else ops.affine(x, scale, bias)


def _weighted(truth: Value, x: Value) -> Value:
    number = ops.fill_of(x)
    return ops.binary("mul", truth, unexpanded(x)) if number is None else ops.affine(truth, number)


def _chosen(truth: Value, a: Value, b: Value) -> Value:
    """A `where` of finite operands, as arithmetic."""
    for kept, zero, other in ((truth, a, b), (ops.negated(truth), b, a)):
        if ops.fill_of(zero) == 0 and isinstance(number := ops.fill_of(other), float):
            return ops.affine(kept, -number, number)
    if isinstance(number := ops.fill_of(b), float):
        return ops.binary("add", _weighted(truth, a), ops.affine(truth, -number, number))
    return ops.binary("add", _weighted(truth, a), _weighted(ops.negated(truth), b))


def _sums_rows_of_band(total: Value) -> bool:
    """Whether each of these sums is positive, since it is that of a row of a causal or sliding mask."""
    match total.op, total.inputs:
        case ops.Reduce("sum_rows", [axis]), [mask] if axis == mask.ndim - 1:
            band = diagonals_of(mask, reads_constants=False)
            return bool(band and band.inside > 0 <= band.outside and band.meets_every_row(*mask.shape[-2:]))
    return False


def _undone(value: Value) -> Value | None:
    """x, if the value is `x + b - b` or `b - (b - x)`."""
    inner, moves = behind_moves(value.inputs[0])
    match value.op, inner.op:
        case ops.Affine(1.0 | -1.0 as sign, float(bias)), ops.Affine(first_sign, first_bias):
            return inner.inputs[0].moved(*moves) if (first_sign, first_bias) == (sign, -sign * bias) else None
    return None


def _is_exact(value: Value, x: Value, ranges: ValueRanges) -> bool:
    """Whether both are whole numbers that f32 has not rounded."""
    return is_whole(value) and all(
        r.is_finite and max(-r.low, r.high) < EXACT_LIMIT for r in (ranges[value], ranges[x])
    )


def _simpler(value: Value, ranges: ValueRanges) -> Value | None:
    if (number := _number(ranges[value])) is not None:
        return ops.full(number, value.shape)
    x, own = value.inputs[0], ranges[value.inputs[0]]
    match value.op:
        case ops.Binary("sub") if x is value.inputs[1] and own.is_finite:
            return ops.full(0.0, value.shape)
        case ops.Binary("sub") if (gap := constant_gap(*value.inputs)) is not None:
            return ops.full(float(gap), value.shape)
        case ops.Binary(name):
            for place, operand in enumerate(value.inputs):
                if isinstance(fill := ops.fill_of(operand), float):
                    return _with_number(name, value.inputs[1 - place], fill, is_first=place == 0)
        case ops.Unary("step") if _sums_rows_of_band(x.unmoved):
            return ops.full(1.0, value.shape)
        case ops.Unary("step") if own.is_finite and own.low >= 0 and own.high <= 1 and is_whole(x):
            return x
        case ops.Cumsum() if ops.fill_of(x) == 1:
            return ops.affine(ops.arange(value.shape[-1]), 1.0, 1.0)
        case ops.Unary("trunc" | "floor" | "ceil") if is_whole(x):
            return x
        case ops.Affine(1.0) if value.ndim and constant_gap(value, positions := ops.arange(value.shape[-1])) == 0:
            return positions
        case ops.Affine() if (before := _undone(value)) and _is_exact(value, x, ranges):
            return before
        case ops.Unary("abs") if own.is_finite and own.low >= 0:
            return x
        case ops.Clamp(float(least), float(most)) if own.is_finite and least <= own.low and own.high <= most:
            return x
        case ops.Where() if (truth := _number(own)) is not None:
            return value.inputs[1 if truth else 2]
        case ops.Where() if all(ranges[operand].is_finite for operand in value.inputs):
            return _chosen(*map(unexpanded, value.inputs))
    return None


def _narrowed(value: Value) -> Value:
    """The op with size 1 along the axes where it would repeat itself.

    Each operand is broadcast anew, since a module that was handed a broadcast tensor would get a copy of it.
    """
    repeated = list(map(repeated_axes, value.inputs))
    if isinstance(value.op, ops.Reduce):
        (x,), axes = value.inputs, repeated[0] - set(value.op.axes)
        return ops.reduce(value.op.name, unexpanded(x, axes), value.op.axes) if _repeats(x, axes) else value
    if isinstance(value.op, ops.Concat):
        axes = set.intersection(*repeated) - {value.op.axis}
        is_smaller = _repeats(value, axes - {0})  # a repeat of the whole batch afterwards would fix the layout
        return ops.concat([unexpanded(x, axes) for x in value.inputs], value.op.axis) if is_smaller else value
    if not value.op.is_elementwise or not any(map(_repeats, value.inputs, repeated)):
        return value
    operands = ops.broadcast(*map(unexpanded, value.inputs))
    return Value(value.op, operands, operands[0].shape, value.dtype)


def _repeats(x: Value, axes: set[int]) -> bool:
    return any(x.shape[axis] != 1 for axis in axes)


def simplified(outputs: Sequence[Value], conditions: Sequence[Condition]) -> Simplified:
    """Only what comes from sizes, constants and integers is touched, where the sign of a zero does not matter."""
    kinds = dependences(outputs)
    ranges = ValueRanges([], size_limits(needed(outputs), conditions), trusts_inputs=False, hides_constants=True)
    demanded: list[Condition] = []

    def change(old: Value, value: Value) -> Value:
        is_open = value.inputs and not value.is_moved and value.dtype == F32 and 0 not in value.shape
        is_cheap = value.op.is_elementwise or isinstance(value.op, ops.Reduce | ops.Take | ops.Concat | ops.Cumsum)
        if not is_open or not is_cheap or kinds[old] > Dependence.INTEGERS:
            return value
        if isinstance(value.op, ops.Reduce):
            demanded.extend(c for axis in value.op.axes for c in nonzero(value.inputs[0].shape[axis]) if not c.truth())
        with within(value.scope, value.serial):
            narrow = _narrowed(value)
            new = (_simpler(narrow, ranges) or narrow).broadcast_to(value.shape)
        if new.unmoved.serial == value.serial:
            new.unmoved.label = value.label
        return new

    return Simplified(rewritten(outputs, change), demanded)
