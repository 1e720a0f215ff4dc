"""Conditions on open sizes that keep a lookup inside its table, where the index follows from the sizes alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ggml_nd.compiler.ir.primitives import INTEGER_ENDS
from ggml_nd.compiler.ir.value import Value, needed
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.moves import Slice
from ggml_nd.shapes.reals import Real
from ggml_nd.shapes.size import Size, is_nonnegative

Ends = tuple[Size, Size]  # the least and the greatest element


def _whole(number: Any) -> Size | None:
    if isinstance(number, Real):
        return None if number.sign else number.left
    return int(number) if float(number).is_integer() else None


def _counters(value: Value) -> set[Value]:
    return {x for x in needed([value]) if x.op == "arange"}


def _ends_of(value: Value, operands: Sequence[Ends]) -> Ends | None:
    """None unless both ends are reached, since a mere bound would refuse sizes that work."""
    name, *numbers = value.attributes or [None]
    match value.op, operands:
        case "arange", []:
            return 0, value.shape[0] - 1
        case "full", [] if (number := _whole(name)) is not None:
            return number, number
        case "cast" | "exact" | "roll", [x]:
            return x
        case "move", [x] if x[0] == x[1] or not any(isinstance(move, Slice) for move in value.attributes):
            return x
        case "rows", [(low, high)] if name == "cumsum" and low == high and is_nonnegative(low):
            return low, low * value.shape[-1]
        case "binary", [a, b] if name in ("add", "sub"):
            if a[0] == a[1] or b[0] == b[1] or _counters(value.inputs[0]).isdisjoint(_counters(value.inputs[1])):
                return (a[0] + b[0], a[1] + b[1]) if name == "add" else (a[0] - b[1], a[1] - b[0])
        case "binary", [a, b] if name == "mul" and (1, 1) in (a, b):
            return a if b == (1, 1) else b
        case "each", [x] if name in ("trunc", "floor", "ceil") or (name == "clamp" and tuple(numbers) == INTEGER_ENDS):
            return x  # as in a conversion to integers
        case "each", [(low, high)] if name == "neg":
            return -high, -low
        case "each", [(_, high)] if name == "step" and is_nonnegative(-high):
            return 0, 0
        case "each", [(low, high)] if name in ("scale", "scale_bias"):
            scale, bias = _whole(numbers[0]), _whole([*numbers, 0][1])
            if scale is not None and bias is not None:
                ends = low * scale + bias, high * scale + bias
                return ends if is_nonnegative(scale) else ends[::-1] if is_nonnegative(-scale) else None
    return None


def lookup_conditions(outputs: Sequence[Value]) -> list[Condition]:
    lookups = [x for x in needed(outputs) if x.op == "take" and x.attributes[0] and x.inputs[1].is_constant]
    ends: dict[Value, Ends | None] = {}
    for value in needed(x.inputs[1] for x in lookups):
        operands = [ends[x] for x in value.inputs]
        ends[value] = None if None in operands else _ends_of(value, list(filter(None, operands)))
    conditions: list[Condition] = []
    for table, index in (x.inputs for x in lookups):
        if (found := ends[index]) is not None:
            conditions += [Condition(0, "<=", found[0]), Condition(found[1] + 1, "<=", table.shape[1])]
    return [condition for condition in dict.fromkeys(conditions) if condition.truth() is None]
