"""What a chain of calls does, as moves. Explaining, loading and checking read calls this way."""

from __future__ import annotations

from collections.abc import Iterator

from ggml_nd.graph.node import Node, in_order
from ggml_nd.shapes.layout import Layout
from ggml_nd.shapes.moves import Move, Permute, Reshape
from ggml_nd.shapes.orders import permuted_axes, shape_of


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


def layouts_of(result: Node, start: Layout) -> Iterator[tuple[Node, Layout | None]]:
    """Each call, and where its result's elements lie in the input, for as long as a layout can say."""
    layout: Layout | None = start
    for node in in_order([result]):
        moves = moves_of(node)
        if node.op == "leaf" and layout is not None:
            # The input's extents may be spelled otherwise than the sizes in `start`.
            layout = layout.moved(Reshape(shape_of(node.ne))) or layout
        elif moves is None or (layout is not None and len(layout.axes) != len(node.ne) and node.op == "permute"):
            layout = None
        else:
            for move in moves:
                layout = layout and layout.moved(move)
        yield node, layout
