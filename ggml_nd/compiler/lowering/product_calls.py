"""Matrix products with any number of batch axes."""

from __future__ import annotations

from ggml_nd.calls.builders import call
from ggml_nd.calls.definitions import exceeds
from ggml_nd.calls.node import Node
from ggml_nd.compiler.lowering.arithmetic_calls import cast, in_memory_order
from ggml_nd.compiler.lowering.join_calls import concat, pad_in_order
from ggml_nd.compiler.lowering.space import Space, unordered
from ggml_nd.planner.placed import Placed
from ggml_nd.shapes.collapse import Factor
from ggml_nd.shapes.dtypes import F32
from ggml_nd.shapes.layout import Layout
from ggml_nd.shapes.moves import Permute, Reshape, Slice
from ggml_nd.shapes.orders import shape_of
from ggml_nd.shapes.size import Size, exact_divide, product
from ggml_nd.shapes.typical import typical

_FEW, _LONG_ROW, _FEW_PRODUCTS = 16, 512, 1 << 15


def transposed(space: Space, x: Placed) -> Placed:
    rank = len(x.shape)
    return space.moved(x, Permute((*range(rank - 2), rank - 1, rank - 2)))


def matmul(space: Space, a: Placed, b: Placed) -> Placed:
    """Multiplies (..., m, k) by (..., n, k), giving (..., m, n) in f32. Both operands have as many axes as the result.

    ggml_mul_mat broadcasts the other way round from ggml_add, and on one side only. So nothing is broadcast: a batch
    axis that only one operand has is merged into that operand's rows.
    """
    rank = len(a.shape) - 2
    if a.node.dtype != F32 and b.node.dtype == F32:  # ggml_mul_mat takes a narrow type only as its first operand
        return transposed(space, matmul(space, b, a))
    a = cast(space, a, F32)  # its second operand must be f32 on some backends
    if space.options.has_passes and product(b.shape[:-2]) == 1 and (result := _on_rows_as_they_lie(space, a, b)):
        return result

    shared = [axis for axis in range(rank) if a.shape[axis] != 1 and b.shape[axis] != 1]
    of_b = [axis for axis in range(rank) if axis not in shared and b.shape[axis] != 1]
    of_a = [axis for axis in range(rank) if axis not in shared + of_b]
    sizes = (*(b.shape[axis] if axis in of_b else a.shape[axis] for axis in range(rank)), a.shape[-2], b.shape[-2])
    a = space.moved(a, Permute((*shared, *of_b, *of_a, rank, rank + 1)))
    b = space.moved(b, Permute((*shared, *of_a, *of_b, rank, rank + 1)))
    node = mul_mat(space, *_operands(space, (b, a), len(shared)))
    return unordered(node, sizes, [*shared, *of_a, rank, *of_b, rank + 1])


def _on_rows_as_they_lie(space: Space, a: Placed, weight: Placed) -> Placed | None:
    """Multiplies by a single matrix without reordering the rows of `a`, as each row is treated by itself.

    It gives None where an axis of `a` is merged from parts that lie apart, as in window attention. Splitting such a
    result into heads would take several copies.
    """
    if any(len(axis) > 1 for axis in a.layout.axes):
        return None
    width, length, source = a.shape[-1], weight.shape[-2], in_memory_order(a)
    steps = [[exact_divide(stride, width) for _, stride in axis] for axis in a.layout.axes[:-1]]
    if source is None or a.layout.axes[-1] != (Factor(width, 1),) or any(None in s or 0 in s for s in steps):
        return None
    count = product(a.shape[:-1])
    node = mul_mat(space, space.rows(weight, (length, width)), space.dense(source, (width, count, 1, 1)))
    axes = [
        [Factor(size, step * length) for (size, _), step in zip(axis, found) if step is not None]
        for axis, found in zip(a.layout.axes, steps)
    ]
    return Placed(node, Layout.of([*axes, [Factor(length, 1)]]), count * length)


def _operands(space: Space, operands: tuple[Placed, Placed], shared: int) -> list[Node]:
    """Both operands as ggml tensors.

    Their shared batch axes are split between dims 2 and 3 so that the fewest need a copy.
    """
    choices = []
    for border in reversed(range(max(shared, 1))):
        batch = product(operands[0].shape[:border]), product(operands[0].shape[border:shared])
        shapes = [(*batch, product(x.shape[shared:-1]), x.shape[-1]) for x in operands]
        choices.append([(x, shape, space.view(x, shape)) for x, shape in zip(operands, shapes)])
    best = min(choices, key=lambda choice: sum(view is None for _, _, view in choice))
    return [view or space.dense(space.moved(x, Reshape(shape)), shape[::-1]) for x, shape, view in best]


def halves_of(axis: int, size: Size) -> tuple[Slice, Slice]:
    return Slice(axis, 0, size // 2, 1), Slice(axis, size // 2, size - size // 2, 1)


def mul_mat(space: Space, a: Node, b: Node) -> Node:
    """Makes the ggml_mul_mat. A product that is too large for the target's kernel is split in halves, recursively."""
    outer, most_rows = min(space.target.outer_limit, space.target.product_batch), space.target.product_rows
    nodes = (a, b)
    for dim, sides, limit in ((3, (0, 1), outer), (2, (0, 1), outer), (1, (0,), most_rows), (1, (1,), most_rows)):
        if exceeds(nodes[sides[0]].ne[dim], limit):
            halves = []
            for cut in halves_of(3 - dim, nodes[sides[0]].ne[dim]):
                parts = [space.dense(space.moved(_whole(x), cut)) if n in sides else x for n, x in enumerate(nodes)]
                halves.append(_whole(mul_mat(space, *parts)))
            return space.dense(concat(space, halves, 3 if sides == (0,) else 3 - dim))
    return _in_whole_tiles(space, a, b) or call("mul_mat", nodes)


def _in_whole_tiles(space: Space, a: Node, b: Node) -> Node | None:
    """Pads the first operand's rows to whole tiles of the CPU's fast kernel, or gives None where that does not pay.

    It pays in attention over a number of keys such as 49 or 197. A weight is never padded, so that it can stay
    quantized.
    """
    tile, rows, is_weight = space.target.product_tile, a.ne[1], a.owner.is_leaf and a.ne[2:] == (1, 1)
    if not space.options.tunes_stock_calls or not isinstance(rows, int) or rows % tile == 0 or is_weight:
        return None
    if a.dtype != F32 or not exceeds(b.ne[1], _FEW) or rows <= _FEW or not exceeds(_LONG_ROW, a.ne[0]):
        return None
    if not exceeds(typical(rows * product(b.ne[1:])), _FEW_PRODUCTS):
        return None
    padded = pad_in_order(
        space,
        Placed.whole(a if a.is_contiguous else call("cont", [a]), shape_of(a.ne)),
        [(0, 0), (0, 0), (0, -rows % tile), (0, 0)],
    )
    note = f"the CPU's fast kernel takes rows in groups of {tile}"
    wide = call("mul_mat", [space.dense(padded), b if b.is_contiguous else call("cont", [b])], note=note)
    return space.dense(space.moved(_whole(wide), Slice(3, 0, rows, 1)))


def _whole(node: Node) -> Placed:
    return Placed.whole(node, shape_of(node.ne))
