"""What a chain of calls does, as moves. Explaining, loading and checking read calls this way."""

from __future__ import annotations

from collections.abc import Iterator

from ggml_nd.graph.node import Node, in_order
from ggml_nd.shapes.layout import Layout
from ggml_nd.shapes.moves import Move, Permute, Reshape
from ggml_nd.shapes.orders import permuted_axes, shape_of, stored_ne
from ggml_nd.shapes.size import Shape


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


def layouts_of(result: Node, shape: Shape) -> Iterator[tuple[Node, Layout | None]]:
    """Each call, and where its result's elements lie in an input of this shape, for as long as a layout can say."""
    layout: Layout | None = Layout.dense(shape_of(stored_ne(shape)))
    for node in in_order([result]):
        moves = [] if node.op == "leaf" else moves_of(node)
        layout = None if moves is None else layout
        for move in moves or ():
            layout = layout and layout.moved(move)
        yield node, layout
