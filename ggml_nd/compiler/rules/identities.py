"""Rules that drop an op, or a part of one, that changes nothing or has been done already."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Moved, Value, rewritten
from ggml_nd.compiler.ir.views import behind_moves
from ggml_nd.compiler.rules.matching import (
    Capture,
    op,
    rule,
)
from ggml_nd.shapes.dtypes import F32
from ggml_nd.shapes.moves import Slice

x, ones = Capture("x"), Capture("ones", lambda value: ops.fill_of(value) == 1.0)


@rule(op(Moved, x, moves=()) | op(ops.Affine, x, scale=1.0, bias=0.0) | x * ones)
def identity(x: Value) -> Value:
    """Models multiply by 1 where they have a scale and do not use it."""
    return x


@rule(op(Moved))
def known_part(value: Value) -> Value | None:
    """A slice that is one of the parts of a concat."""
    base, moves = behind_moves(value)
    match base.op, moves:
        case ops.Concat(axis), [Slice(own, start, count, 1), *rest] if own == axis:
            starts = itertools.accumulate((part.shape[axis] for part in base.inputs), initial=0)
            found = (part for part, at in zip(base.inputs, starts) if (at, part.shape[axis]) == (start, count))
            return next((part.moved(*rest) for part in found), None)
    return None


@rule(
    op(ops.Matmul, Capture("a", lambda a: a.shape[-1] == 1 and a.dtype == F32), Capture("b", lambda b: b.dtype == F32))
)
def outer_product(a: Value, b: Value) -> Value:
    """A product over one term sums nothing. A GPU would round its operands, which are often positions, to f16."""
    return ops.binary("mul", a, b.mT)


def with_concats_extended(outputs: Sequence[Value]) -> list[Value]:
    """A concat whose first parts an earlier one has joined starts from that one, as in DenseNet."""
    joined: dict[tuple[int, tuple[Value, ...]], Value] = {}

    def change(_: Value, value: Value) -> Value:
        if not isinstance(value.op, ops.Concat) or value.is_constant:
            return value
        axis, parts = value.op.axis, value.inputs
        count = next((count for count in range(len(parts) - 1, 1, -1) if (axis, parts[:count]) in joined), 0)
        start = joined.get((axis, parts[:count]))
        is_earlier = start is not None and start.serial < value.serial
        joined[axis, parts] = value.remade([start, *parts[count:]]) if start and is_earlier else value
        return joined[axis, parts]

    return rewritten(outputs, change)
