"""A moved value as a strided view of the value behind its moves, and the way back from such a view to moves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ggml_nd.compiler.ir.ops.leaves import Constant
from ggml_nd.compiler.ir.scopes import next_position
from ggml_nd.compiler.ir.value import Value
from ggml_nd.planner.placed import memory_order
from ggml_nd.shapes.collapse import Factor
from ggml_nd.shapes.dtypes import F32
from ggml_nd.shapes.layout import Layout
from ggml_nd.shapes.moves import Broadcast, Move, Permute, Reshape, Slice
from ggml_nd.shapes.orders import inverse
from ggml_nd.shapes.size import Size, exact_divide, from_terms, is_known, numbers, product, terms_of

Moves: TypeAlias = tuple[Move, ...]


def behind_moves(value: Value, moves: Moves = ()) -> tuple[Value, Moves]:
    """The value before its moves, and all the moves that lead from there."""
    while value.is_moved:
        value, moves = value.inputs[0], (*value.moves, *moves)
    return value, moves


def layout_after(layout: Layout | None, moves: Sequence[Move]) -> Layout | None:
    for move in moves:
        layout = layout and layout.moved(move)
    return layout


def as_view(value: Value, moves: Moves = ()) -> tuple[Value, Layout] | None:
    """The value behind the moves, and where in it each element lies. None if the moves need a copy on the way.

    The search stops at another module's final reshapes, so that the module's function keeps its result's shape.
    """
    scope, skipped = next_position()[0] or value.scope, moves
    while value.is_moved:
        is_foreign = value.scope != scope[: len(value.scope)]
        if is_foreign and all(isinstance(move, Reshape) for move in behind_moves(value)[1]):
            break
        value, skipped = value.inputs[0], (*value.moves, *skipped)
    layout = layout_after(Layout.dense(value.shape), skipped)
    return (value, layout) if layout else None


def in_rows(offset: Size, width: Size) -> tuple[Size, Size]:
    """An offset as whole rows of this width, and the rest."""
    terms = [from_terms({term: count}) for term, count in terms_of(offset).items()]
    quotients = (term // width if is_known([term, width]) else exact_divide(term, width) for term in terms)
    rows: Size = sum(quotient for quotient in quotients if quotient is not None)
    return rows, offset - rows * width


def _is_within(size: Size, limit: Size) -> bool:
    return not (isinstance(size, int) and isinstance(limit, int)) or size <= limit


def strided(source: Value, layout: Layout) -> Value | None:
    """The source with moves that give this view of it, or None if slices cannot cut it out."""
    factors = [factor for axis in layout.axes for factor in axis]
    distinct = [factor for factor in factors if factor.stride != 0]
    order, offset, rest = memory_order(distinct), layout.offset, product(source.shape)
    counts, cuts = list[Size](), list[Slice]()
    for size, stride in (distinct[index] for index in order):
        if (count := exact_divide(rest, stride)) is None:
            return None
        start, offset = in_rows(offset, stride)
        if not _is_within(start + size, count):
            return None
        cuts.append(Slice(len(counts), start, size, 1))
        counts, rest = [*counts, count], stride
    padded = tuple(1 if factor.stride == 0 else factor.size for factor in factors)
    moves: list[Move] = [Reshape((*counts, rest)), *cuts, Slice(len(counts), offset, 1, 1)]
    moves += [Permute((*inverse(order), len(order))), Reshape(padded)]
    moves += [Broadcast(tuple(factor.size for factor in factors)), Reshape(layout.shape)]
    is_same = _is_within(offset + 1, rest) and layout_after(Layout.dense(source.shape), moves) == layout
    return source.moved(*moves) if is_same else None


def repeated_axes(value: Value) -> set[int]:
    """The axes along which the value is only broadcast, or has one element."""
    view = as_view(value)
    if view is None:
        return {axis for axis, size in enumerate(value.shape) if size == 1}
    return {axis for axis, factors in enumerate(view[1].axes) if all(factor.stride == 0 for factor in factors)}


def unexpanded(value: Value, axes: set[int] | None = None) -> Value:
    """The value with size 1 along these axes, which only repeat it. By default they are all that do."""
    axes = {axis for axis in (repeated_axes(value) if axes is None else axes) if value.shape[axis] != 1}
    if not axes:
        return value
    cuts = tuple(Slice(axis, 0, 1, 1) for axis in sorted(axes))
    view = as_view(value, cuts)
    return (view and strided(*view)) or value.moved(*cuts)


def array_in(value: Value) -> Any:
    """The f32 data of a constant, flattened, or None for any other value."""
    match value.unmoved.op:
        case Constant(source) if value.dtype == F32 and source.array is not None:
            return np.asarray(source.array, "f4").reshape(-1)
    return None


def offsets_of(factors: Sequence[Factor]) -> Any:
    """The offset of each element that these factors reach, in order, or None if a size or a stride is open."""
    if not is_known(number for factor in factors for number in factor):
        return None
    steps = np.ix_(*(np.arange(size) * stride for size, stride in map(numbers, factors)))
    return np.ravel(sum(steps, np.array(0)))
