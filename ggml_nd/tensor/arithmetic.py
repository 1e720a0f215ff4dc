"""Element-wise arithmetic, row-wise ops and reductions at any rank."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ggml_nd.errors import GgmlNdError
from ggml_nd.graph.node import Node
from ggml_nd.graph.rules import ELEMENT_OPS, FLOATS, call
from ggml_nd.planner.gather import tiling_pairs
from ggml_nd.planner.placed import Placed, is_dense, is_run, memory_order
from ggml_nd.shapes.collapse import Factor
from ggml_nd.shapes.dtypes import F32, DType
from ggml_nd.shapes.layout import Layout
from ggml_nd.shapes.moves import Permute, Reshape
from ggml_nd.shapes.orders import GGML_DIMS, inverse, stored_ne
from ggml_nd.shapes.size import Size, product
from ggml_nd.shapes.typical import typical
from ggml_nd.tensor.workspace import Workspace

CONVERT_FIRST = 'convert the array as it comes in, with ctx.tensor(array, "f32")'


def require_float(dtype: DType) -> None:
    if dtype not in FLOATS:
        raise GgmlNdError(f"ggml computes in f32, f16 and bf16, not in {dtype.name}; {CONVERT_FIRST}")


def _repeats(tensor: Placed) -> bool:
    return any(factor.stride == 0 for factor in tensor.layout.factors)


def map_elements(space: Workspace, x: Placed, op: Callable[[Node], Node]) -> Placed:
    """For an op that does not mind their order: elements stay as they lie, and repeated ones are done once."""
    distinct = [factor for axis in x.layout.axes for factor in axis if factor.stride != 0]
    if 0 in x.shape or not is_dense(distinct):
        return Placed.whole(op(space.dense(x)), x.shape)
    in_memory = Layout.of(([distinct[index]] for index in memory_order(distinct)), x.layout.offset)
    source = Placed(x.node, in_memory, x.count)
    return Placed(op(space.dense(source, _natural_ne(source))), Layout(x.layout.axes), product(in_memory.shape))


def _natural_ne(tensor: Placed) -> Sequence[Size]:
    """The extents that the data has already, which saves a reshape."""
    is_whole = tensor.count == product(tensor.shape) and tensor.node.is_contiguous
    return tensor.node.ne if is_whole else stored_ne(tensor.shape)


def cast(space: Workspace, x: Placed, dtype: DType) -> Placed:
    if x.node.dtype == dtype:
        return x
    if x.node.dtype.quantized:  # whole, since the layout may cut through blocks
        return cast(space, Placed(call("cast", [x.node], F32), x.layout, x.count), dtype)
    if x.node.dtype not in FLOATS and x.node.dtype.name != "i32":
        raise GgmlNdError(f"ggml cannot convert {x.node.dtype.name}; {CONVERT_FIRST}")
    if F32 not in (x.node.dtype, dtype):  # the only conversions that every backend has
        x = cast(space, x, F32)
    return map_elements(space, x, lambda node: call("cast", [node], dtype))


def apply(space: Workspace, x: Placed, op: str, numbers: Sequence[float]) -> Placed:
    dtype = x.node.dtype
    require_float(dtype)
    wide = cast(space, x, F32)
    if op in ELEMENT_OPS:
        return cast(space, map_elements(space, wide, lambda node: call(op, [node], *numbers)), dtype)
    return cast(space, Placed.whole(call(op, [space.dense(wide)], *numbers), x.shape), dtype)


def with_scalar(space: Workspace, op: str, x: Placed, number: float, is_reflected: bool) -> Placed:
    with np.errstate(all="ignore"):
        value, reciprocal = float(np.float32(number)), float(1 / np.float32(number))
    if op == "div" and (is_reflected or not 1e-37 < abs(value) < 1e37):  # no reciprocal will do
        require_float(x.node.dtype)
        operands = [cast(space, x, F32), space.filled(np.array(value, np.float32), F32, x.shape)]
        return cast(space, binary(space, op, *operands[:: -1 if is_reflected else 1]), x.node.dtype)
    if op in ("mul", "div"):
        return apply(space, x, "scale", [value if op == "mul" else reciprocal])
    if op == "add":
        return apply(space, x, "scale_bias", [1.0, value])
    return apply(space, x, "scale_bias", [-1.0, value] if is_reflected else [1.0, -value])


def binary(space: Workspace, op: str, a: Placed, b: Placed) -> Placed:
    """Both have the result's shape. ggml tiles its second operand only, so that must be the one that repeats."""
    for operand in (a, b):
        require_float(operand.node.dtype)
    if a.node.dtype != b.node.dtype:
        a, b = cast(space, a, F32), cast(space, b, F32)
    if 0 in a.shape:
        return a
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


def _tiled(space: Workspace, op: str, a: Placed, b: Placed) -> Node:
    pairs = tiling_pairs(b.layout.factors)
    if len(pairs) > GGML_DIMS or not _repeats(b):
        return call(op, [space.dense(a), space.dense(b)])
    # Threads share rows, so a tiling gets a dim of its own wherever one is free.
    dims: list[tuple[Size, Size]] = []
    for index, (size, times) in enumerate(pairs):
        has_room = len(dims) + len(pairs) - index < GGML_DIMS
        dims += [(size, 1), (1, times)] if has_room and 1 not in (size, times) else [(size, times)]
    dims += [(1, 1)] * (GGML_DIMS - len(dims))
    distinct = Layout.of([[factor for factor in b.layout.factors if factor.stride != 0]], b.layout.offset)
    tile = space.dense(Placed(b.node, distinct, b.count), [size for size, _ in dims])
    return call(op, [space.dense(a, [size * times for size, times in dims]), tile])


def reduce(space: Workspace, op: str, x: Placed, axes: Sequence[int]) -> Placed:
    """`op` is sum_rows or mean. The reduced axes are dropped."""
    dtype, kept = x.node.dtype, [axis for axis in range(len(x.shape)) if axis not in axes]
    require_float(dtype)
    shape, count = tuple(x.shape[axis] for axis in kept), product(x.shape[axis] for axis in axes)
    if 0 in x.shape:
        return cast(space, space.filled(np.array(np.nan if op == "mean" else 0, np.float32), F32, shape), dtype)

    def outermost_first(axis: int) -> int:
        return -typical((x.layout.axes[axis] or (Factor(1, 0),))[0].stride)

    # Both groups keep their order in memory, which needs the fewest copies.
    order = sorted(kept, key=outermost_first)
    rows = space.moved(cast(space, x, F32), Permute((*order, *sorted(axes, key=outermost_first))))
    node = call(op, [space.dense(rows, (count, product(shape), 1, 1))])
    result = Placed.whole(node, [x.shape[axis] for axis in order])
    return cast(space, space.moved(result, Permute(inverse([kept.index(axis) for axis in order]))), dtype)
