"""Gives each guard against NaN or rounded integers its cheap form, wherever range analysis proves that safe."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ggml_nd.compiler.ir.ops.guards import Guard
from ggml_nd.compiler.ir.ops.leaves import Input, Wrapped, leaves_in
from ggml_nd.compiler.ir.value import Value, needed, rewritten
from ggml_nd.compiler.ir.value_ranges import ValueRanges, size_limits
from ggml_nd.shapes.conditions import Condition


class Settled(NamedTuple):
    outputs: list[Value]
    trusted: set[Value]  # the leaves that must be finite for these outputs to be right


def with_guards_settled(outputs: Sequence[Value], conditions: Sequence[Condition], trusts_inputs: bool) -> Settled:
    """The analysis runs twice: for any inputs, and then for finite ones, which tells what the caller must test."""
    values = needed(outputs)
    guards = {x: x.op for x in values if isinstance(x.op, Guard) and x.op.is_in_question(x)}
    limits = size_limits(values, conditions)
    ranges = ValueRanges(list(guards), limits, trusts_inputs=False)
    at_worst = {x for x, guard in guards.items() if guard.is_needed(x, ranges)}
    kept = {x for x, guard in guards.items() if guard.is_needed_for_any_input(x, ranges)}
    if trusts_inputs and at_worst:
        ranges = ValueRanges(list(guards), limits, trusts_inputs=True)
    kept |= {x for x in at_worst if guards[x].is_needed(x, ranges)}

    def change(old: Value, value: Value) -> Value:
        return guards[old].settled(value, old in kept) if old in guards else value

    leaves = leaves_in(list(at_worst - kept), Input, Wrapped)
    trusted = {x for x in leaves if not x.dtype.numpy or x.source.carrier.kind == "f"}
    return Settled(rewritten(outputs, change) if guards else list(outputs), trusted)
