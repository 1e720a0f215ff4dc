"""Joining, padding, rolling, reversing and looking up."""

from __future__ import annotations

from collections.abc import Sequence

from ggml_nd.graph.node import CHECKED_INDEX
from ggml_nd.graph.rules import call
from ggml_nd.ir.primitives import replaced
from ggml_nd.lowering.space import Space, outermost_first, unordered
from ggml_nd.planner.placed import Placed
from ggml_nd.shapes.dtypes import F32, I32
from ggml_nd.shapes.moves import Permute, Reshape, Slice
from ggml_nd.shapes.orders import GGML_DIMS, checked_shape, inverse
from ggml_nd.shapes.size import Shape, Size, is_known, maximum, numbers, product
from ggml_nd.shapes.typical import typical

_LONGEST_SHIFT = 2**15 - 1  # Vulkan packs each in 16 bits
# Shorter rows join the axis, so that each memcpy has something to do.
_SHORTEST_ROW = 16


def _part(space: Space, x: Placed, axis: int, start: Size, count: Size, step: Size = 1) -> Placed:
    return space.moved(x, Slice(axis, start, count, step))


def concat_in_order(space: Space, parts: Sequence[Placed], axis: int) -> Placed:
    """Parts whose axes all lie in the same order keep it."""
    orders = {space.axis_order(part) for part in parts}
    if len(orders) > 1 or not space.settings.has_passes:
        return concat(space, parts, axis)
    order = orders.pop()
    joined = concat(space, [space.moved(part, Permute(order)) for part in parts], order.index(axis))
    return space.moved(joined, Permute(inverse(order)))


def pad_in_order(space: Space, x: Placed, amounts: Sequence[tuple[Size, Size]]) -> Placed:
    order = space.axis_order(x) if space.settings.has_passes else tuple(range(len(amounts)))
    padded = _pad(space, space.moved(x, Permute(order)), [amounts[axis] for axis in order])
    return space.moved(padded, Permute(inverse(order)))


def concat(space: Space, parts: Sequence[Placed], axis: int) -> Placed:
    """In halves, so that each element is copied about log2(len(parts)) times."""
    shape = checked_shape(replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts)))
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if len(parts) == 1 or 0 in shape:
        return space.moved(parts[0], Reshape(shape))
    halves = concat(space, parts[: len(parts) // 2], axis), concat(space, parts[len(parts) // 2 :], axis)
    outer, inner = product(shape[:axis]), product(shape[axis + 1 :])
    has_rows = typical(inner) >= _SHORTEST_ROW
    operands = []
    for half in halves:
        dims = (outer, half.shape[axis], inner) if has_rows else (outer, half.shape[axis] * inner)
        operands.append(space.rows(half, dims))
    return Placed.whole(space.copying_call("concat", operands, int(has_rows)), shape)


def _pad(space: Space, x: Placed, amounts: Sequence[tuple[Size, Size]]) -> Placed:
    """One ggml_pad_ext serves as many axes as fit its dims. An unpadded axis merges into the one outside it."""
    left = list(amounts)
    while any(pair != (0, 0) for pair in left):
        ne: list[Size] = []
        widths: list[Size] = []
        shape, within = list(x.shape), product([])
        for axis in reversed(range(len(shape))):
            inner, within = within, within * shape[axis]
            if left[axis] != (0, 0) and len(ne) < GGML_DIMS - 1:
                ne.append(within)
                widths += [amount * inner for amount in left[axis]]
                shape[axis], left[axis], within = shape[axis] + sum(left[axis]), (0, 0), 1
        ne += [within, 1, 1]
        widths += [0] * (2 * GGML_DIMS - len(widths))
        x = Placed.whole(call("pad_ext", [space.dense(x, ne[:GGML_DIMS])], tuple(widths)), checked_shape(shape))
    return x


def roll(space: Space, x: Placed, shifts: Sequence[Size]) -> Placed:
    if space.settings.has_passes and x.node.dtype == F32 and is_known((*shifts, *_shifted(x.shape, shifts))):
        # An axis that stays merges with its neighbours that do.
        dims: list[tuple[Size, int]] = []
        for size, given in zip(x.shape, numbers(shifts)):
            (period,) = numbers([size if given else 1])
            least = (given + period // 2) % period - period // 2
            dims.append((dims.pop()[0] * size if dims and not least and not dims[-1][1] else size, least))
        ne, amounts = zip(*reversed(dims), *[(1, 0)] * (GGML_DIMS - len(dims)))
        if len(dims) <= GGML_DIMS and 0 < max(map(abs, amounts)) <= _LONGEST_SHIFT:
            return Placed.whole(call("roll", [space.dense(x, ne)], amounts), x.shape)
    for axis, shift in enumerate(shifts):
        x = x if shift == 0 else _rolled(space, x, shift, axis)
    return x


def _shifted(shape: Shape, shifts: Sequence[Size]) -> list[Size]:
    return [size for size, shift in zip(shape, shifts) if shift != 0]


def _rolled(space: Space, x: Placed, shift: Size, axis: int) -> Placed:
    size = x.shape[axis]
    tail = shift % maximum(size, 1)
    return concat(space, [_part(space, x, axis, size - tail, tail), _part(space, x, axis, 0, size - tail)], axis)


def take(space: Space, table: Placed, index: Placed, is_checked: bool) -> Placed:
    """The axes within a row stay as they lie."""
    order = (0, 1, *outermost_first(table, range(2, len(table.shape))))
    rows = space.rows(space.moved(table, Permute(order)), (*table.shape[:2], product(table.shape[2:])))
    if index.node.op == "cast" and any(factor.stride == 0 for factor in index.layout.factors):  # GPUs repeat no i32
        wide = space.dense(Placed(index.node.sources[0], index.layout, index.count))
        index = Placed.whole(call("cast", [wide], I32), index.shape)
    node = call("get_rows", [rows, space.dense(index)], note=CHECKED_INDEX if is_checked else "")
    return unordered(node, (*index.shape, *table.shape[2:]), order)


def sliced_backwards(space: Space, x: Placed, move: Slice) -> Placed:
    first = move.start + (move.count - 1) * move.step
    return _reversed(space, _part(space, x, move.axis, first, move.count, -move.step), move.axis)


def _reversed(space: Space, x: Placed, axis: int) -> Placed:
    """ggml has no negative strides. Swapping the halves, then the halves of each half, takes log2(size) joins."""
    shape, size = x.shape, x.shape[axis]
    if size in (0, 1) or 0 in shape:
        return x
    if size % 2 != 0:
        rest = _reversed(space, _part(space, x, axis, 0, size - 1), axis)
        return concat(space, [_part(space, x, axis, size - 1, 1), rest], axis)
    halved = Reshape((product(shape[:axis]) * 2, size // 2, product(shape[axis + 1 :])))
    halves = space.moved(_rolled(space, x, size // 2, axis), halved)
    return space.moved(_reversed(space, halves, 1), Reshape(shape))
