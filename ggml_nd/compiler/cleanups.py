"""The passes that visit every value alike, and so need no pattern."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ggml_nd.calls.targets import Target
from ggml_nd.compiler.ir.ops.elementwise import Cast
from ggml_nd.compiler.ir.ops.leaves import Wrapped
from ggml_nd.compiler.ir.scopes import within
from ggml_nd.compiler.ir.value import Value, needed, rewritten
from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.conditions import Facts
from ggml_nd.shapes.dtypes import I32

_ONLY_MOVED = ("i8", "i16", "i64")


def with_sizes_simplified(outputs: Sequence[Value], facts: Facts) -> list[Value]:
    """Simplifies every size as far as the conditions of the whole program allow."""

    def change(_: Value, value: Value) -> Value:
        return value.remade(value.inputs, op=value.op.with_sizes(facts.simplify), facts=facts)

    return rewritten(outputs, change) if facts.conditions or facts.extents else list(outputs)


def with_usable_integers(outputs: Sequence[Value]) -> list[Value]:
    """Retypes each integer type that the graph computes on to i32, the only one that ggml can convert."""
    casts = (value for value in needed(outputs) if isinstance(value.op, Cast))
    types = {value.inputs[0].dtype for value in casts if value.inputs[0].dtype.name in _ONLY_MOVED}

    def change(_: Value, value: Value) -> Value:
        if isinstance(value.op, Wrapped) and value.dtype in types:
            raise GgmlNdError(f"ggml computes on no integer tensor but i32, and a wrapped one is {value.dtype.name}")
        if isinstance(value.op, Cast) and value.inputs[0].dtype == value.dtype:
            return value.inputs[0]
        return value.remade(value.inputs, dtype=I32) if value.dtype in types else value

    return rewritten(outputs, change) if types else list(outputs)


def without_common_subexpressions(outputs: Sequence[Value]) -> list[Value]:
    seen: dict[tuple[Any, ...], Value] = {}
    return rewritten(outputs, lambda _, x: seen.setdefault((x.op.key, x.inputs, x.shape, x.dtype), x))


def expanded(outputs: Sequence[Value], target: Target) -> list[Value]:
    """Replaces each op that the target has no calls for with its expansion."""

    def change(_: Value, value: Value) -> Value:
        with within(value.scope, value.serial):
            return value.op.expanded(value, target)

    return rewritten(outputs, change)
