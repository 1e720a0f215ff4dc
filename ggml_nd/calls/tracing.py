"""What a chain of calls does, as moves. Explaining, loading and checking read calls this way."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import zip_longest

from ggml_nd.calls.node import Node, in_order
from ggml_nd.shapes.collapse import neighbour_runs
from ggml_nd.shapes.layout import Layout
from ggml_nd.shapes.moves import Move, Permute, Reshape
from ggml_nd.shapes.orders import permuted_axes, shape_of, stored_ne
from ggml_nd.shapes.size import Shape, is_known, product


def moves_of(node: Node) -> list[Move] | None:
    """None for a call that does more than reorder."""
    match node.op:
        case "leaf" | "reshape":
            return [Reshape(shape_of(node.ne))]
        case "permute":
            return [Permute(permuted_axes(node.args[0]))]
        case "nd_permute":
            return [Reshape(node.args[0]), Permute(node.args[1]), Reshape(shape_of(node.ne))]
    return [] if node.op == "cont" else None


def _joined(shape: Shape, axes: tuple[int, ...]) -> Shape:
    """The shape with each run of axes that stay neighbours gathered in the innermost of them."""
    sizes = {run[-1]: product(shape[axis] for axis in run) for run in neighbour_runs(axes)}
    return tuple(sizes.get(axis, 1) for axis in range(len(shape)))


def layouts_of(result: Node, shape: Shape, join: bool) -> Iterator[tuple[Node, Layout | None]]:
    """Each call, and where its result's elements lie in an input of this shape, for as long as a layout can say.

    With `join`, dims that a permute keeps together count as one: a split for threads may fall inside an axis.
    """
    layout: Layout | None = Layout.dense(shape_of(stored_ne(shape)))
    nodes = in_order([result])
    for node, consumer in zip_longest(nodes, nodes[1:]):
        moves = [] if node.is_leaf else moves_of(node)
        if join and moves is not None and consumer and consumer.op == "permute" and is_known(node.ne):
            joined = Reshape(_joined(shape_of(node.ne), permuted_axes(consumer.args[0])))
            moves = [joined] if node.op == "reshape" else [*moves, joined]
        layout = None if moves is None else layout
        for move in moves or ():
            layout = layout and layout.moved(move)
        yield node, layout
