"""The calls for elementwise ops at any rank. They keep the operand's order in memory wherever that saves a copy."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ggml_nd.calls.builders import call
from ggml_nd.calls.node import Node
from ggml_nd.compiler.lowering.space import Space, unordered
from ggml_nd.planner.gather import tiling_pairs
from ggml_nd.planner.placed import Placed, is_dense, is_run, memory_order
from ggml_nd.shapes.collapse import Factor
from ggml_nd.shapes.dtypes import BF16, F32, DType
from ggml_nd.shapes.layout import Layout, regroup
from ggml_nd.shapes.moves import Permute, Reshape
from ggml_nd.shapes.orders import GGML_DIMS, shape_of
from ggml_nd.shapes.size import Size, product


def _repeats(tensor: Placed) -> bool:
    return any(factor.stride == 0 for factor in tensor.layout.factors)


def in_memory_order(x: Placed) -> Placed | None:
    """The distinct elements of x in their order in memory, or None if there are gaps between them."""
    distinct = [factor for axis in x.layout.axes for factor in axis if factor.stride != 0]
    if not is_dense(distinct):
        return None
    return Placed(x.node, Layout.of(([distinct[index]] for index in memory_order(distinct)), x.layout.offset), x.count)


def map_elements(space: Space, x: Placed, op: Callable[[Node], Node]) -> Placed:
    """Applies an op that does not depend on the order of the elements. A broadcast element is computed once."""
    if (source := in_memory_order(x)) is None:
        if not _repeats(x):
            return Placed.whole(op(space.dense(x)), x.shape)
        return map_elements(space, _compacted(space, x), op)
    return Placed(op(space.dense(source, space.natural_ne(source))), Layout(x.layout.axes), product(source.shape))


def distinct_elements(x: Placed) -> Placed:
    factors = [factor for factor in x.layout.factors if factor.stride != 0]
    return Placed(x.node, Layout.of([factors], x.layout.offset), x.count)


def _compacted(space: Space, x: Placed) -> Placed:
    """The same tensor, backed by a dense copy of its distinct elements. Broadcast axes stay broadcast."""
    axes, stride = [], product([])
    for axis in reversed(x.layout.axes):
        factors = []
        for size, step in reversed(axis):
            factors.append(Factor(size, 0 if step == 0 else stride))
            stride = stride if step == 0 else stride * size
        axes.append(factors[::-1])
    return Placed(space.dense(distinct_elements(x)), Layout.of(axes[::-1]), stride)


def cast(space: Space, x: Placed, dtype: DType) -> Placed:
    if x.node.dtype == dtype:
        return x
    if x.node.dtype.quantized:  # the whole tensor is converted, since the layout may cut through blocks
        return cast(space, Placed(call("cast", [x.node], F32), x.layout, x.count), dtype)
    if F32 not in (x.node.dtype, dtype):  # every backend converts to and from f32, but not between other types
        x = cast(space, x, F32)
    return map_elements(space, x, lambda node: call("cast", [node], dtype))


def gated(space: Space, name: str, gate: Placed, x: Placed) -> Placed:
    """Where the two are the halves of each row of one tensor, ggml reads them from there."""
    width = x.shape[-1]
    if gate.node is x.node and gate.layout.axes == x.layout.axes and x.layout.axes[-1] == (Factor(width, 1),):
        for first, second, suffix in ((gate, x, ""), (x, gate, "_swapped")):
            both = Placed(x.node, Layout((*x.layout.axes[:-1], (Factor(2 * width, 1),)), first.layout.offset), x.count)
            if second.layout.offset - first.layout.offset == width and is_run(both.layout.factors):
                node = call(name + suffix, [space.dense(both, space.natural_ne(both, 2 * width))])
                return Placed.whole(node, x.shape)
    order, shape = space.axis_order(gate), x.shape
    gate, x = (space.moved(part, Permute(order)) for part in (gate, x))
    ne = space.natural_ne(gate)
    return unordered(call(f"{name}_split", [space.dense(gate, ne), space.dense(x, ne)]), shape, order)


def binary(space: Space, op: str, a: Placed, b: Placed) -> Placed:
    """Both operands have the result's shape. ggml broadcasts only its second operand, so a broadcast one goes there."""
    if a.node.dtype == BF16 and not space.target.has_half_kernels:
        return cast(space, binary(space, op, cast(space, a, F32), cast(space, b, F32)), BF16)
    if op in ("add", "mul") and _awkwardness(b) < _awkwardness(a):
        a, b = b, a

    # Where the first operand is merely permuted, working in its memory order spares it a copy.
    factors = [factor for axis in a.layout.axes for factor in axis]
    aligned = b.moved(Reshape(tuple(factor.size for factor in factors))) if is_dense(factors) else None
    if aligned is None or (not is_run(factors) and not _repeats(b) and is_run(b.layout.factors)):
        return Placed.whole(_tiled(space, op, a, b), a.shape)
    order = Permute(tuple(memory_order(factors)))
    own = Placed(a.node, Layout.of(([factor] for factor in factors), a.layout.offset), a.count)
    node = _tiled(space, op, space.moved(own, order), space.moved(aligned, order))
    return Placed(node, Layout(a.layout.axes), product(a.shape))


def _awkwardness(tensor: Placed) -> tuple[bool, bool, bool]:
    return _repeats(tensor), not is_dense(tensor.layout.factors), not is_run(tensor.layout.factors)


def _tiled(space: Space, op: str, a: Placed, b: Placed) -> Node:
    pairs, ne = tiling_pairs(b.layout.factors), space.natural_ne(a)
    if len(pairs) > GGML_DIMS or not _repeats(b):
        return call(op, [space.dense(a, ne), space.dense(b, ne)])
    dims = _along(b, ne) or _spread(pairs)
    tile = space.dense(distinct_elements(b), [size for size, _ in dims])
    return call(op, [space.dense(a, [size * times for size, times in dims]), tile])


def _along(b: Placed, ne: Sequence[Size]) -> list[tuple[Size, Size]] | None:
    """How to broadcast `b` over the other operand's own `ne`, as (size, repeats) for each dim.

    That saves a reshape. It gives None if some dim would be partly given and partly repeated.
    """
    axes = regroup(b.layout.factors, shape_of(ne))
    pairs = [tiling_pairs(axis) or [(1, 1)] for axis in reversed(axes or [])]
    is_plain = axes is not None and all(len(found) == 1 and 1 in found[0] for found in pairs)
    return [found[0] for found in pairs] if is_plain and ne[0] != 1 else None


def _spread(pairs: Sequence[tuple[Size, Size]]) -> list[tuple[Size, Size]]:
    """Deals (size, repeats) pairs out to ggml's four dims.

    Repeats get a dim of their own where one is free, as threads share rows.
    """
    dims: list[tuple[Size, Size]] = []
    for index, (size, times) in enumerate(pairs):
        has_room = len(dims) + len(pairs) - index < GGML_DIMS
        dims += [(size, 1), (1, times)] if has_room and 1 not in (size, times) else [(size, times)]
    return dims + [(1, 1)] * (GGML_DIMS - len(dims))
