"""Guards against NaN and against integers that f32 would round, kept only where range analysis finds a need."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ggml_nd.ir import primitives
from ggml_nd.ir.intervals import Nan
from ggml_nd.ir.value import Value, needed, rewritten
from ggml_nd.ir.value_ranges import ValueRanges
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.dtypes import EXACT_LIMIT

_HIDING = -1e30  # beside a fill below this, any score vanishes


class Settled(NamedTuple):
    outputs: list[Value]
    trusted: set[Value]  # the leaves that must be finite for these outputs to be right


def hiding_fill(value: Value) -> float | None:
    """The number of a fill that hides a score from a softmax."""
    number = value.unmoved.attributes[0] if value.unmoved.op == "full" else None
    return number if isinstance(number, float) and number < _HIDING else None


def _is_guard(value: Value) -> bool:
    if value.op == "where":
        return any(map(hiding_fill, value.inputs[1:]))
    return value.op in ("unless_nan", "exact", "finite", "with_range_of")


def with_guards_settled(outputs: Sequence[Value], conditions: Iterable[Condition], trusts_inputs: bool) -> Settled:
    """Each `unless_nan` becomes one of its two forms, and an `exact` that cannot fail is dropped."""
    guards = [value for value in needed(outputs) if _is_guard(value)]
    if not guards:
        return Settled(list(outputs), set())
    ranges, unguarded = ValueRanges(guards, conditions, trusts_inputs), list[Value]()

    def in_place_of(old: Value, new: Value) -> Value:
        new.scope, new.serial = old.scope, old.serial
        return new

    def rule(old: Value, value: Value) -> Value:
        if not _is_guard(old) and old.op != "nan_marks":
            return value
        x = ranges[old.inputs[0]]
        match old.op:
            case "exact" if not (x.is_finite and max(-x.low, x.high) <= EXACT_LIMIT):
                return value
            case "unless_nan" if x.nan or (old.attributes[0] and x.infinities):
                return value.inputs[2]
            case "unless_nan":
                unguarded.append(old.inputs[0])
                return value.inputs[1]
            case "nan_marks":
                bounded = in_place_of(old, primitives.each("sigmoid", value.inputs[0])) if x.infinities else None
                return in_place_of(old, primitives.affine(bounded or value.inputs[0], 0.0))
            case "where" if ranges[old].nan == Nan.POSSIBLE or math.inf in ranges[old].infinities:
                return value.remade(value.inputs, attributes=("must choose",))  # an added mask would not hide these
            case "where":
                unguarded.append(old)
                return value
        return value.inputs[-1]

    settled = rewritten(outputs, rule)
    leaves = (x for x in needed(unguarded) if x.op in ("input", "wrapped"))
    return Settled(settled, {x for x in leaves if not x.dtype.numpy or x.source.carrier.kind == "f"})
