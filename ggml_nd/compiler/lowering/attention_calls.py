"""The calls for flash attention and rotary positions, whose operands have the heads inside the tokens."""

from __future__ import annotations

from ggml_nd.calls.attention_helpers import BY_HALVES, BY_NEIGHBOURS, HEADS_OUTSIDE
from ggml_nd.calls.builders import call
from ggml_nd.calls.definitions import exceeds
from ggml_nd.calls.node import Node
from ggml_nd.compiler.lowering.join_calls import concat
from ggml_nd.compiler.lowering.product_calls import halves_of
from ggml_nd.compiler.lowering.space import Space, outermost_first, unordered
from ggml_nd.planner.placed import Placed, is_run
from ggml_nd.shapes.collapse import Factor
from ggml_nd.shapes.layout import Layout
from ggml_nd.shapes.moves import Permute, Reshape, Slice
from ggml_nd.shapes.orders import stored_ne
from ggml_nd.shapes.reals import Number
from ggml_nd.shapes.size import Shape, exact_divide, product

_VECTOR = 8  # GPUs read this many elements at once, and so need strides that divide by it


def layout_of(node: Node) -> Layout:
    return Layout.of([Factor(size, stride)] for size, stride in zip(node.ne[::-1], node.nb[::-1]))


def _rows_with_gaps(space: Space, x: Placed, shape: Shape) -> Node:
    """A view of the rows, as in a fused projection, if every backend can read it, and otherwise a copy."""
    if x.count is None and x.node.ne == stored_ne(shape) and x.layout == layout_of(x.node) and x.node.traits.is_helper:
        return x.node  # a cache's rows, whose strides are whole heads
    view = space.view(x, shape, takes_gaps=True)
    strides = [] if view is None else [view.nb[dim] for dim in range(1, 4) if view.ne[dim] != 1]
    is_readable = space.target.reads_strided_rows or all(exact_divide(n, _VECTOR) is not None for n in strides)
    return view if view is not None and is_readable else space.dense(x, stored_ne(shape))


def heads_inside(space: Space, x: Placed) -> Node:
    """(..., heads, tokens, size) as [size, heads, tokens, batch]."""
    x = space.moved(x, Reshape((product(x.shape[:-3]), *x.shape[-3:])))
    swapped = space.moved(x, Permute(HEADS_OUTSIDE))
    if is_run(x.layout.factors) and not is_run(swapped.layout.factors):
        return call("permute", [space.dense(x)], HEADS_OUTSIDE)
    return _rows_with_gaps(space, swapped, swapped.shape)


def flash_attention(
    space: Space, name: str, q: Placed, k: Placed, v: Placed, mask: Placed | None, settings: tuple[Number, float, float]
) -> Placed:
    """Queries or heads that are too many for the target are split in halves, recursively."""
    rank, target = len(q.shape), space.target

    def mask_for(cut: Slice) -> Placed | None:
        axis = cut.axis - rank + len(mask.shape) if mask else -1
        is_cut = mask and axis >= 0 and mask.shape[axis] != 1
        return space.moved(mask, Slice(axis, cut.start, cut.count, 1)) if mask and is_cut else mask

    if exceeds(q.shape[-2], target.flash_queries) and name == "attention":
        cuts = halves_of(rank - 2, q.shape[-2])
        halves = [flash_attention(space, name, space.moved(q, cut), k, v, mask_for(cut), settings) for cut in cuts]
        return concat(space, halves, rank - 2)
    # ALiBi's slopes follow from the number of heads, which therefore stay together.
    wide = [axis for axis in range(rank - 2 - (settings[1] != 0)) if exceeds(k.shape[axis], 1)]
    if exceeds(product(q.shape[:-2]), target.flash_batch) and wide:
        axis, shared = wide[0], k.shape[wide[0]]
        group, halves = q.shape[axis] // shared, []  # a group is the query heads that share one key head
        for cut in halves_of(axis, shared):
            own = Slice(axis, cut.start * group, cut.count * group, 1)
            parts = (space.moved(q, own), space.moved(k, cut), space.moved(v, cut))
            halves.append(flash_attention(space, name, *parts, mask_for(own), settings))
        return concat(space, halves, axis)
    operands = [heads_inside(space, x) for x in (q, k, v)]
    node = call(name, [*operands, space.dense(mask)], *settings) if mask else call(name, operands, None, *settings)
    return _attended(node, q, v)


def biased_attention(space: Space, q: Placed, k: Placed, v: Placed, bias: Placed, scale: Number) -> Placed:
    operands = [heads_inside(space, x) for x in (q, k, v)]
    return _attended(call("nd_attention", [*operands, space.dense(bias)], scale), q, v)


def _attended(node: Node, q: Placed, v: Placed) -> Placed:
    rank = len(q.shape)
    return unordered(node, (*q.shape[:-1], v.shape[-1]), (*range(rank - 3), rank - 2, rank - 3, rank - 1))


def rope(
    space: Space, x: Placed, positions: Placed, factors: Placed | None, n_dims: int, is_by_halves: bool, *numbers: float
) -> Placed:
    """The axes along which the positions differ become ggml's tokens. The others lie inside or outside those."""
    last = len(x.shape) - 1
    order, tokens = outermost_first(x, range(last)), [axis for axis in range(last) if positions.shape[axis] != 1]
    order = [axis for axis in order if x.shape[axis] == 1] + [axis for axis in order if x.shape[axis] != 1]
    start = order.index(tokens[0]) if tokens else 0
    if order[start : start + len(tokens)] != tokens:
        order, start = [*tokens, *(axis for axis in order if axis not in tokens)], 0
    groups = (order[:start], tokens, order[start + len(tokens) :], [last])
    shape = tuple(product(x.shape[axis] for axis in group) for group in groups)
    rows = space.moved(x, Permute((*order, last)))
    node = _rows_with_gaps(space, rows, shape)
    if node.ne[3] != 1 and node.nb[3] != node.nb[2] * node.ne[2]:  # CUDA takes no gap between the batch's rows
        node = space.dense(rows, stored_ne(shape))
    operands = [node, space.dense(positions, (shape[1], 1, 1, 1)), *([space.dense(factors)] if factors else [])]
    mode = BY_HALVES if is_by_halves else BY_NEIGHBOURS
    return unordered(call("rope", operands, *[None] * (not factors), n_dims, mode, *numbers), x.shape, (*order, last))
