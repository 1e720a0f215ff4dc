"""Finds the tensors whose rows all count up in equal steps, as positions do, through slices, shifts and joins."""

from __future__ import annotations

from typing import NamedTuple

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Value
from ggml_nd.compiler.ir.views import behind_moves, layout_after
from ggml_nd.shapes.collapse import Factor
from ggml_nd.shapes.layout import Layout

_DEEPEST = 6
_SMALL = 1 << 16  # so that a position plus this is still exact


class _Progression(NamedTuple):
    first: int
    step: int  # of no meaning in a row of one element


def _joined(parts: list[Value], depth: int) -> _Progression | None:
    """Only the last part may have an open length."""
    *fronts, last = parts
    found = _progression(last, depth)
    for front in reversed(fronts):
        own, length = _progression(front, depth), front.shape[-1]
        if not found or not own or not isinstance(length, int) or own.first + length * found.step != found.first:
            return None
        found = found._replace(first=own.first) if length == 1 or own.step == found.step else None
    return found


def _of_op(value: Value, depth: int) -> _Progression | None:
    match value.op:
        case ops.Arange():
            return _Progression(0, 1)
        case ops.Exact():
            return _progression(value.inputs[0], depth)
        case ops.Affine(1.0, float(bias)) if bias.is_integer() and abs(bias) < _SMALL:
            found = _progression(value.inputs[0], depth)
            return found and found._replace(first=found.first + int(bias))
        case ops.Concat(axis) if axis == value.ndim - 1:
            return _joined(list(value.inputs), depth)
    return None


def _progression(value: Value, depth: int) -> _Progression | None:
    base, moves = behind_moves(value)
    if not depth or not base.ndim or not value.ndim or not (own := _of_op(base, depth - 1)):
        return None
    rows = [[Factor(size, 0)] for size in base.shape[:-1]]
    layout = layout_after(Layout.of([*rows, [Factor(base.shape[-1], 1)]]), moves)
    if not layout or len(layout.axes[-1]) > 1 or any(f.stride != 0 for axis in layout.axes[:-1] for f in axis):
        return None
    offset, stride = layout.offset, layout.axes[-1][0].stride if layout.axes[-1] else 1
    if not isinstance(offset, int) or not isinstance(stride, int):
        return None
    return _Progression(own.first + offset * own.step, stride * own.step)


def constant_gap(a: Value, b: Value) -> int | None:
    """`a - b`, if that is one number because both are progressions with the same step."""
    first, second = (_progression(x, _DEEPEST) for x in (a, b))
    return first.first - second.first if first and second and first.step == second.step else None
