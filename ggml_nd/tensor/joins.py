"""Joining tensors, and what is made from joins: padding, rolling and reversing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.graph.rules import call
from ggml_nd.planner.placed import Placed
from ggml_nd.runtime.memory import Array
from ggml_nd.shapes.dtypes import F32
from ggml_nd.shapes.moves import Reshape, Slice
from ggml_nd.shapes.orders import GGML_DIMS, checked_shape, is_sequence, stored_ne
from ggml_nd.shapes.size import Shape, Size, is_negative, product
from ggml_nd.shapes.typical import typical
from ggml_nd.tensor.workspace import Workspace

# Shorter rows join the axis, so that each memcpy has something to do.
_SHORTEST_ROW = 16


def _with(shape: Shape, axis: int, *sizes: Size) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _part(space: Workspace, x: Placed, axis: int, start: Size, count: Size, step: Size = 1) -> Placed:
    return space.moved(x, Slice(axis, start, count, step))


def concat(space: Workspace, parts: Sequence[Placed], axis: int) -> Placed:
    """In halves, so that each element is copied about log2(len(parts)) times."""
    shape = checked_shape(_with(parts[0].shape, axis, sum(part.shape[axis] for part in parts)))
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if len(parts) == 1 or 0 in shape:
        return space.moved(parts[0], Reshape(shape))
    halves = concat(space, parts[: len(parts) // 2], axis), concat(space, parts[len(parts) // 2 :], axis)
    outer, inner = product(shape[:axis]), product(shape[axis + 1 :])
    has_rows = typical(inner) >= _SHORTEST_ROW
    operands = []
    for half in halves:
        dims = (outer, half.shape[axis], inner) if has_rows else (outer, half.shape[axis] * inner)
        operands.append(space.rows(half, dims) or space.dense(half, stored_ne(dims)))
    return Placed.whole(space.copying_call("concat", operands, int(has_rows)), shape)


def pad_amounts(widths: Any, rank: int) -> list[tuple[Size, Size]]:
    """Before and after each axis, from NumPy's or PyTorch's way to say it."""
    items = list(widths) if is_sequence(widths) else [widths]
    if all(map(is_sequence, items)):
        pairs = [tuple(item) for item in items] * (rank if len(items) == 1 else 1)
    elif len(items) == 2 and rank > 1:
        pair = f"{items[0]}, {items[1]}"
        raise GgmlNdError(
            f"({pair}) pads the last axis in PyTorch but all in NumPy; write ({pair}, 0, 0) or [({pair})]"
        )
    elif len(items) <= 2:
        pairs = [(items[0], items[-1])] * rank
    else:
        pairs = [(0, 0)] * (rank - len(items) // 2) + [tuple(items[k : k + 2]) for k in range(0, len(items), 2)][::-1]
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise GgmlNdError(f"expected a pair of widths for each of its {rank} axes, not {widths}")
    return [(before, after) for before, after in map(checked_shape, pairs)]


def pad(space: Workspace, x: Placed, amounts: Sequence[tuple[Size, Size]], fill: Array) -> Placed:
    """`fill` is one element."""
    dtype = x.node.dtype
    for axis in reversed(range(len(amounts))):
        if amounts[axis] == (0, 0):
            continue
        if dtype == F32 and not any(fill.tobytes()) and 0 not in x.shape:
            return _pad_with_zeros(space, x, amounts[: axis + 1])
        before, after = (space.filled(fill, dtype, _with(x.shape, axis, amount)) for amount in amounts[axis])
        x = concat(space, [before, x, after], axis)
    return x


def _pad_with_zeros(space: Workspace, x: Placed, amounts: Sequence[tuple[Size, Size]]) -> Placed:
    """One ggml_pad_ext serves as many axes as fit its dims. An unpadded axis merges into the one outside it."""
    left = [*amounts, *[(0, 0)] * (len(x.shape) - len(amounts))]
    while any(pair != (0, 0) for pair in left):
        ne: list[Size] = []
        numbers: list[Size] = []
        shape, within = list(x.shape), product([])
        for axis in reversed(range(len(shape))):
            inner, within = within, within * shape[axis]
            if left[axis] != (0, 0) and len(ne) < GGML_DIMS - 1:
                ne.append(within)
                numbers += [amount * inner for amount in left[axis]]
                shape[axis], left[axis], within = shape[axis] + sum(left[axis]), (0, 0), 1
        ne += [within, 1, 1]
        numbers += [0] * (2 * GGML_DIMS - len(numbers))
        x = Placed.whole(call("pad_ext", [space.dense(x, ne[:GGML_DIMS])], tuple(numbers)), checked_shape(shape))
    return x


def roll(space: Workspace, x: Placed, shift: Size, axis: int) -> Placed:
    size = x.shape[axis]
    if size == 0:
        return x
    if isinstance(size, int) and isinstance(shift, int):
        tail: Size = shift % size
    else:
        tail = size + shift if is_negative(shift) else shift
        if not (space.assumptions.at_most(0, tail) and space.assumptions.at_most(tail, size)):
            raise GgmlNdError(f"a shift of {shift} needs an axis that is at least as long, not {size}")
    return concat(space, [_part(space, x, axis, size - tail, tail), _part(space, x, axis, 0, size - tail)], axis)


def sliced_backwards(space: Workspace, x: Placed, move: Slice) -> Placed:
    first = move.start + (move.count - 1) * move.step
    return _reversed(space, _part(space, x, move.axis, first, move.count, -move.step), move.axis)


def _reversed(space: Workspace, x: Placed, axis: int) -> Placed:
    """ggml has no negative strides. Swapping the halves, then the halves of each half, takes log2(size) joins."""
    shape, size = x.shape, x.shape[axis]
    if size in (0, 1) or 0 in shape:
        return x
    if size % 2 != 0:
        rest = _reversed(space, _part(space, x, axis, 0, size - 1), axis)
        return concat(space, [_part(space, x, axis, size - 1, 1), rest], axis)
    halved = Reshape((product(shape[:axis]) * 2, size // 2, product(shape[axis + 1 :])))
    halves = space.moved(roll(space, x, size // 2, axis), halved)
    return space.moved(_reversed(space, halves, 1), Reshape(shape))
