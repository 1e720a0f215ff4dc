"""Joining, padding, rolling, reversing and looking up."""

from __future__ import annotations

from collections.abc import Sequence

from ggml_nd.calls.builders import call
from ggml_nd.calls.definitions import exceeds
from ggml_nd.calls.node import CHECKED_INDEX, Node
from ggml_nd.calls.targets import UNLIMITED
from ggml_nd.compiler.lowering.space import Space, outermost_first, unordered
from ggml_nd.planner.placed import Placed
from ggml_nd.shapes.dtypes import F32, I32
from ggml_nd.shapes.moves import Permute, Reshape, Slice
from ggml_nd.shapes.orders import GGML_DIMS, checked_shape, inverse, replaced
from ggml_nd.shapes.size import Shape, Size, is_clamped, is_known, maximum, numbers, product
from ggml_nd.shapes.typical import typical

_LONGEST_SHIFT = 2**15 - 1  # Vulkan packs each shift of ggml_roll into 16 bits
# Rows shorter than this are merged into the joined axis, so that ggml_concat copies longer runs.
_SHORTEST_ROW = 16


def _part(space: Space, x: Placed, axis: int, start: Size, count: Size, step: Size = 1) -> Placed:
    return space.moved(x, Slice(axis, start, count, step))


def concat_in_order(space: Space, parts: Sequence[Placed], axis: int) -> Placed:
    """Joins the parts in their memory order if they all share one, which saves permuting each of them first."""
    orders = {space.axis_order(part) for part in parts}
    if len(orders) > 1 or not space.options.has_passes:
        return concat(space, parts, axis)
    order = orders.pop()
    joined = concat(space, [space.moved(part, Permute(order)) for part in parts], order.index(axis))
    return space.moved(joined, Permute(inverse(order)))


def pad_in_order(space: Space, x: Placed, amounts: Sequence[tuple[Size, Size]]) -> Placed:
    order = space.axis_order(x) if space.options.has_passes else tuple(range(len(amounts)))
    padded = _pad(space, space.moved(x, Permute(order)), [amounts[axis] for axis in order])
    return space.moved(padded, Permute(inverse(order)))


def concat(space: Space, parts: Sequence[Placed], axis: int) -> Placed:
    """Joins the parts as a balanced tree, so that each element is copied about log2(len(parts)) times."""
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
    """Pads as many axes with each ggml_pad_ext as fit its dims.

    An axis without padding merges into the next outer one.
    """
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
        x = Placed.whole(with_zeros(space, space.dense(x, ne[:GGML_DIMS]), tuple(widths)), checked_shape(shape))
    return x


def single() -> Node:
    """A tensor of one element."""
    return call("arange", [], 0, 1, 1)


def with_zeros(space: Space, x: Node, widths: Shape) -> Node:
    """Pads with ggml_pad_ext.

    Where the target cannot run that, or x may be empty, blocks of zeros are joined on instead.
    """
    padded, limit = call("pad_ext", [x], widths), space.target.image_limit
    is_within = limit == UNLIMITED or all(exceeds(limit + 1, n) for n in (padded.ne[1], product(padded.ne[2:])))
    is_within = is_within and not any(map(is_clamped, x.ne))
    if is_within and (space.target.pads_in_front or all(width == 0 for width in widths[::2])):
        return padded
    zero = call("scalar", [], 0.0)
    for place, width in ((place, width) for place, width in enumerate(widths) if width != 0):
        dim, is_after = divmod(place, 2)
        zeros = call("repeat", [zero], replaced(x.ne, dim, width))
        x = call("concat", [x, zeros] if is_after else [zeros, x], dim)
    return x


def roll(space: Space, x: Placed, shifts: Sequence[Size]) -> Placed:
    if space.options.has_passes and x.node.dtype == F32 and is_known(shifts):
        # Neighbouring axes that are not shifted merge into one dim.
        dims: list[tuple[Size, Size]] = []
        for size, given in zip(x.shape, numbers(shifts)):
            if isinstance(size, int):
                least: Size = (given + size // 2) % size - size // 2
            else:
                least = abs(given) % maximum(size, 1) * (-1 if given < 0 else 1)
            dims.append((dims.pop()[0] * size if dims and least == 0 == dims[-1][1] else size, least))
        ne, amounts = zip(*reversed(dims), *[(1, 0)] * (GGML_DIMS - len(dims)))
        is_short = max(map(abs, numbers(amounts if is_known(amounts) else shifts))) <= _LONGEST_SHIFT
        if len(dims) <= GGML_DIMS and is_short and any(amount != 0 for amount in amounts):
            return Placed.whole(call("roll", [space.dense(x, ne)], amounts), x.shape)
    for axis, shift in enumerate(shifts):
        x = x if shift == 0 else _rolled(space, x, shift, axis)
    return x


def _rolled(space: Space, x: Placed, shift: Size, axis: int) -> Placed:
    size = x.shape[axis]
    tail = shift % maximum(size, 1)
    return concat(space, [_part(space, x, axis, size - tail, tail), _part(space, x, axis, 0, size - tail)], axis)


def _dense_index(space: Space, index: Placed) -> Node:
    """GPUs cannot repeat i32, so the index is repeated before its conversion."""
    if index.node.op == "cast" and any(factor.stride == 0 for factor in index.layout.factors):
        return call("cast", [space.dense(Placed(index.node.sources[0], index.layout, index.count))], I32)
    return space.dense(index)


def take(space: Space, table: Placed, index: Placed, is_checked: bool) -> Placed:
    """Looks rows up with ggml_get_rows. The axes within a row keep their order in memory."""
    order = (0, 1, *outermost_first(table, range(2, len(table.shape))))
    rows = space.rows(space.moved(table, Permute(order)), (*table.shape[:2], product(table.shape[2:])))
    node = call("get_rows", [rows, _dense_index(space, index)], note=CHECKED_INDEX if is_checked else "")
    return unordered(node, (*index.shape, *table.shape[2:]), order)


def with_rows(space: Space, table: Placed, rows: Placed, index: Placed) -> Placed:
    """The axes within a row keep the order that they have in the table's memory."""
    order = (0, 1, *outermost_first(table, range(2, len(table.shape))))
    parts = (space.moved(x, Permute(order)) for x in (table, rows))
    operands = [space.dense(x, (product(x.shape[2:]), x.shape[1], x.shape[0], 1)) for x in parts]
    return unordered(call("with_rows", [*operands, _dense_index(space, index)]), table.shape, order)


def sliced_backwards(space: Space, x: Placed, move: Slice) -> Placed:
    first = move.start + (move.count - 1) * move.step
    return _reversed(space, _part(space, x, move.axis, first, move.count, -move.step), move.axis)


def _reversed(space: Space, x: Placed, axis: int) -> Placed:
    """Reverses an axis, for which ggml has no op.

    Swapping its halves, then the halves of each half, takes log2(size) joins.
    """
    shape, size = x.shape, x.shape[axis]
    if size in (0, 1) or 0 in shape:
        return x
    if size % 2 != 0:
        rest = _reversed(space, _part(space, x, axis, 0, size - 1), axis)
        return concat(space, [_part(space, x, axis, size - 1, 1), rest], axis)
    halved = Reshape((product(shape[:axis]) * 2, size // 2, product(shape[axis + 1 :])))
    halves = space.moved(_rolled(space, x, size // 2, axis), halved)
    return space.moved(_reversed(space, halves, 1), Reshape(shape))
