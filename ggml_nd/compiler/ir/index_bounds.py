"""Derives the conditions on open sizes that keep a lookup inside its table, where the sizes alone give the index."""

from __future__ import annotations

from collections.abc import Sequence

from ggml_nd.compiler.ir.ops.joins import Take
from ggml_nd.compiler.ir.value import Ends, Value, needed
from ggml_nd.shapes.conditions import Condition


def lookup_conditions(outputs: Sequence[Value]) -> list[Condition]:
    lookups = [x for x in needed(outputs) if isinstance(x.op, Take) and x.op.is_checked and x.inputs[1].is_constant]
    ends: dict[Value, Ends | None] = {}
    for value in needed(x.inputs[1] for x in lookups):
        operands = [ends[x] for x in value.inputs]
        ends[value] = None if None in operands else value.op.ends(value, list(filter(None, operands)))
    conditions: list[Condition] = []
    for table, index in (x.inputs for x in lookups):
        if (found := ends[index]) is not None:
            conditions += [Condition(0, "<=", found[0]), Condition(found[1] + 1, "<=", table.shape[1])]
    return [condition for condition in dict.fromkeys(conditions) if condition.truth() is None]
