"""What the lowerings of one subgraph share: the options, the target, and the copies that were made so far."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from ggml_nd.calls import arithmetic_helpers, attention_helpers, image_helpers, recurrent_helpers, state_helpers  # noqa: F401 (they define ops)
from ggml_nd.calls.builders import call, reshape
from ggml_nd.calls.definitions import exceeds
from ggml_nd.calls.node import Node
from ggml_nd.calls.targets import Target
from ggml_nd.errors import GgmlNdError
from ggml_nd.planner.gather import Gatherer
from ggml_nd.planner.options import Options
from ggml_nd.planner.placed import Placed, is_run
from ggml_nd.shapes.collapse import Factor
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.dtypes import BF16, F16, F32
from ggml_nd.shapes.moves import Move, Permute, Reshape
from ggml_nd.shapes.orders import inverse, stored_ne
from ggml_nd.shapes.size import Shape, Size, product
from ggml_nd.shapes.typical import typical


def _copying_call(target: Target, op: str, sources: Sequence[Node], arguments: Any) -> Node:
    """Makes a ggml_concat or a ggml_repeat, by way of f32 where the target has no kernel for the type."""
    node, dtype = call(op, sources, arguments), sources[0].dtype
    if target.has_half_kernels or dtype not in (F16, BF16):
        return node
    wide = [call("cast", [x if x.is_contiguous else call("cont", [x])], F32) for x in sources]
    return call("cast", [call(op, wide, arguments)], dtype)


def outermost_first(x: Placed, axes: Sequence[int]) -> list[int]:
    """Sorts axes by their strides in memory, largest first.

    An axis of size 1 has no stride, and follows the one before it.
    """
    strides, last = {}, float("inf")
    for axis in axes:
        last = strides[axis] = typical(x.layout.axes[axis][0].stride) if x.layout.axes[axis] else last
    return sorted(axes, key=lambda axis: -strides[axis])


def unordered(node: Node, shape: Shape, order: Sequence[int]) -> Placed:
    """Places a tensor of this shape in a contiguous node that holds its axes in the given order."""
    placed = Placed.whole(node, [shape[axis] for axis in order]).moved(Permute(inverse(order)))
    assert placed is not None
    return placed


class Space:
    def __init__(self, options: Options, conditions: dict[Condition, None]) -> None:
        self.options, self.target, self.conditions = options, options.target, conditions
        self.copying_call = partial(_copying_call, options.target)
        self.gatherer = Gatherer(options, self.copying_call)
        self._aligned: dict[tuple[Any, ...], Node] = {}
        self._arguments: dict[tuple[Any, ...], Node] = {}

    def require_at_most(self, size: Size, limit: int) -> None:
        if exceeds(size, limit):
            raise GgmlNdError(f"ggml counts in f32, which is exact here up to {limit:,}, not {size:,}")
        self.conditions[Condition(size, "<=", limit)] = None

    def moved(self, x: Placed, *moves: Move) -> Placed:
        return self.gatherer.moved(x, moves)

    def dense(self, x: Placed, ne: Sequence[Size] | None = None) -> Node:
        """The tensor as a contiguous, aligned node. It is copied only if it has to be."""
        node = self.gatherer.contiguous(x, ne)
        if self._is_aligned(x) or node.owner is not x.node.owner:
            return node
        key = (x.node, x.layout.offset, node.count)
        return reshape(self._aligned.setdefault(key, call("cont", [node])), node.ne)

    def argument(self, node: Node) -> Node:
        """The first of equal reshapes, so that what all layers get is reshaped once, before their loop."""
        return self._arguments.setdefault((node.sources, node.ne), node) if node.op == "reshape" else node

    def natural_ne(self, x: Placed, row: Size | None = None) -> Shape:
        """Extents for x as an operand. Its node's own are preferred, as they need no reshape. `row` fixes ne[0]."""
        is_whole = x.count == product(x.shape) and x.node.is_contiguous and is_run(x.layout.factors)
        if is_whole and row in (None, x.node.ne[0]):
            return x.node.ne
        ne = stored_ne(x.shape)
        return ne if row is None or row == ne[0] else (row, product(x.shape) // row, 1, 1)

    def rows(self, x: Placed, shape: Shape) -> Node:
        """The tensor as a node of this shape whose rows are contiguous: a view if the target can read one, or else a
        copy.
        """
        return self.view(x, shape) or self.dense(x, stored_ne(shape))

    def view(self, x: Placed, shape: Shape, takes_gaps: bool = False) -> Node | None:
        """`takes_gaps` is for a reader that takes gaps between rows on every backend."""
        regrouped = x.moved(Reshape(shape))
        is_safe = takes_gaps or self.target.reads_strided_rows or is_run(x.layout.factors)
        if regrouped is None or not is_safe or not self._is_aligned(x):
            return None
        if any(len(axis) > 1 for axis in regrouped.layout.axes):
            return None
        factors = [axis[0] if axis else Factor(1, 0) for axis in regrouped.layout.axes]
        return regrouped.view(factors) if factors[-1].size == 1 or factors[-1].stride == 1 else None

    def axis_order(self, x: Placed) -> tuple[int, ...]:
        """The order of axes in which x is cheapest to read.

        That is its order in memory, if it has no gaps in that order or is transposed. Otherwise it is the axes' own
        order.
        """
        own = tuple(range(len(x.shape)))
        order = tuple(outermost_first(x, own))
        is_better = not is_run(x.layout.factors) and is_run(self.moved(x, Permute(order)).layout.factors)
        wide = [axis for axis in order if x.layout.axes[axis]]
        has_strides = all(x.layout.axes[axis][0].stride != 0 for axis in wide)
        is_turned = has_strides and wide and wide[-1] != max(wide) and x.layout.axes[wide[-1]][-1].stride == 1
        return order if is_better or is_turned else own

    def _is_aligned(self, x: Placed) -> bool:
        offset, dtype, alignment = x.layout.offset, x.node.dtype, self.target.view_alignment
        is_whole = isinstance(offset, int) and offset * dtype.block_bytes % (alignment * dtype.block) == 0
        return alignment == 1 or is_whole
