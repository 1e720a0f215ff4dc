"""An N-d tensor as a layout over a ggml tensor, and the ggml views that reach it without a copy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ggml_nd.calls.builders import call, reshape
from ggml_nd.calls.node import Node, dense_nb
from ggml_nd.shapes.collapse import Factor, coalesce
from ggml_nd.shapes.layout import Layout
from ggml_nd.shapes.moves import Move
from ggml_nd.shapes.orders import GGML_DIMS
from ggml_nd.shapes.size import Shape, Size, product
from ggml_nd.shapes.typical import typical


def memory_order(factors: Sequence[Factor]) -> list[int]:
    """The indices of the factors, from the longest stride to the shortest."""
    return sorted(range(len(factors)), key=lambda index: -typical(factors[index].stride))


def is_run(factors: Sequence[Factor]) -> bool:
    """Whether the factors, in this order, visit neighbouring elements one after the other."""
    return [factor.stride for factor in coalesce(factors)] in ([], [1])


def is_dense(factors: Sequence[Factor]) -> bool:
    return is_run([factors[index] for index in memory_order(factors)])


@dataclass(frozen=True)
class Placed:
    node: Node
    layout: Layout
    count: Size | None  # the node's elements, in the layout's terms; None if the node has gaps

    @staticmethod
    def whole(node: Node, shape: Sequence[Size]) -> Placed:
        return Placed(node, Layout.dense(shape), product(shape))

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    def moved(self, move: Move) -> Placed | None:
        layout = self.layout.moved(move)
        return None if layout is None else replace(self, layout=layout)

    def map_sizes(self, change: Callable[[Size], Size]) -> Placed:
        return Placed(self.node, self.layout.map_sizes(change), None if self.count is None else change(self.count))

    def run(self, count: Size) -> Node:
        """The `count` elements that follow the offset, as a contiguous tensor."""
        if self.layout.offset == 0 and count == self.count:
            return self.node
        return call("view", [self.node], (count, 1, 1, 1), (), self.layout.offset if count != 0 else 0)

    def view(self, factors: Sequence[Factor]) -> Node | None:
        """A view whose dims are `factors`, outermost first, if ggml can express it."""
        dims = [*reversed(factors), *[Factor(1, 0)] * (GGML_DIMS - len(factors))]
        if len(dims) > GGML_DIMS or any(size != 1 and stride == 0 for size, stride in dims):
            return None
        ne = tuple(size for size, _ in dims)
        if is_run(factors):
            return reshape(self.run(product(ne)), ne)

        # ggml_view's dim 0 always has unit stride, so another dim may have to stand there until a permute.
        usable = [dim for dim in range(GGML_DIMS) if dims[dim].stride == 1 and ne[dim] != 1]
        usable = [0] if ne[0] == 1 else usable + [dim for dim in range(GGML_DIMS) if ne[dim] == 1]
        if not usable:
            return None
        order = [usable[0], *(dim for dim in range(GGML_DIMS) if dim != usable[0])]
        view_ne, nb = tuple(ne[dim] for dim in order), list(dense_nb(ne))
        for position, dim in enumerate(order[1:], 1):
            nb[position] = dims[dim].stride if ne[dim] != 1 else nb[position - 1] * view_ne[position - 1]
        used = max(dim for dim in range(GGML_DIMS) if view_ne[dim] != 1)
        view = call("view", [self.node], view_ne, tuple(nb[1 : used + 1]), self.layout.offset)
        return view if usable[0] == 0 else call("permute", [view], tuple(order))
