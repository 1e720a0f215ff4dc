"""Guards against NaN and against integers that f32 would round, kept only where range analysis finds a need."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ggml_nd.compiler.ir.intervals import HUGE, Interval, Nan
from ggml_nd.compiler.ir.value import Value, needed, rewritten
from ggml_nd.compiler.ir.value_ranges import ValueRanges, size_limits
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.dtypes import EXACT_LIMIT


class Settled(NamedTuple):
    outputs: list[Value]
    trusted: set[Value]  # the leaves that must be finite for these outputs to be right


def hiding_fill(value: Value) -> float | None:
    """The number of a fill that hides a score from a softmax."""
    number = value.unmoved.attributes[0] if value.unmoved.op == "full" else None
    return number if isinstance(number, float) and number <= -HUGE else None


def _is_guard(value: Value) -> bool:
    if value.op == "where":
        return any(map(hiding_fill, value.inputs[1:]))
    return value.op in ("unless_nan", "exact", "finite", "with_range_of")


def _beside_finite_fill(guard: Value, ranges: ValueRanges) -> list[Interval]:
    """The scores that a `where` replaces with a finite fill. Adding the fill does the same only to ordinary ones."""
    pairs = itertools.permutations(guard.inputs[1:]) if guard.op == "where" else ()
    return [ranges[scores] for scores, fill in pairs if math.isfinite(hiding_fill(fill) or math.inf)]


def _is_needed(guard: Value, ranges: ValueRanges) -> bool:
    x = ranges[guard.inputs[0]]
    match guard.op:
        case "exact":
            return not x.is_finite or max(-x.low, x.high) >= EXACT_LIMIT
        case "unless_nan":
            return bool(x.nan or (guard.attributes[0] and x.infinities))
        case "where":  # which a mask that is added to the scores would not hide
            is_below_fill = any(-math.inf in scores.infinities for scores in _beside_finite_fill(guard, ranges))
            return is_below_fill or ranges[guard].nan == Nan.POSSIBLE or math.inf in ranges[guard].infinities
    return False


def with_guards_settled(outputs: Sequence[Value], conditions: Sequence[Condition], trusts_inputs: bool) -> Settled:
    """Each `unless_nan` becomes one of its two forms, an `exact` that cannot fail is dropped, and so is every hint."""
    values = needed(outputs)
    guards, limits = list(filter(_is_guard, values)), size_limits(values, conditions)
    ranges = ValueRanges(guards, limits, trusts_inputs=False)
    at_worst = {guard for guard in guards if _is_needed(guard, ranges)}
    kept = {guard for guard in guards if any(x.reach >= HUGE for x in _beside_finite_fill(guard, ranges))}
    ranges = ValueRanges(guards, limits, trusts_inputs=True) if trusts_inputs and at_worst else ranges
    kept |= {guard for guard in at_worst if _is_needed(guard, ranges)}

    def rule(old: Value, value: Value) -> Value:
        if old.op == "where":
            return value.remade(value.inputs, attributes=("must choose",)) if old in kept else value
        if old.op == "unless_nan":
            return value.inputs[2 if old in kept else 1]
        return value.inputs[-1] if _is_guard(old) and old not in kept else value

    leaves = (x for x in needed(at_worst - kept) if x.op in ("input", "wrapped"))
    trusted = {x for x in leaves if not x.dtype.numpy or x.source.carrier.kind == "f"}
    return Settled(rewritten(outputs, rule) if guards else list(outputs), trusted)
