"""Keeps a constant that stands for an activation from being folded into the first of several like modules."""

from __future__ import annotations

from collections.abc import Sequence

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.scopes import common_scope, within
from ggml_nd.compiler.ir.value import Value, needed, rewritten
from ggml_nd.compiler.ir.views import behind_moves


def with_blanks(outputs: Sequence[Value]) -> list[Value]:
    """Wraps each fill that a module gets in place of an activation, as DETR's first decoder layer gets zeros."""
    values, blanks = needed(outputs), set[Value]()
    for layer in (value for value in values if isinstance(value.op, ops.Matmul | ops.Conv | ops.Normalize | ops.Cast)):
        x = layer.inputs[0]
        if ops.fill_of(x) is not None:
            while x.is_moved and x.scope != common_scope([x.scope, behind_moves(x)[0].scope]):
                x = x.inputs[0]
            blanks |= {x} if len(x.scope) < len(layer.scope) and x.is_moved else set()

    def change(old: Value, value: Value) -> Value:
        with within(value.scope, value.serial):
            return Value(ops.Blank(), [value], value.shape) if old in blanks else value

    return rewritten(outputs, change) if blanks else list(outputs)
