"""The same calls on a smaller tensor, for rewrites too large to check in a moment."""

from __future__ import annotations

from dataclasses import replace

from ggml_nd.emit.axes import named_calls, request_layouts
from ggml_nd.graph.node import Node, leaf
from ggml_nd.graph.rules import bound, call
from ggml_nd.planner.lowering import Rewrite
from ggml_nd.shapes.layout import Layout
from ggml_nd.shapes.moves import Reshape
from ggml_nd.shapes.size import Shape, numbers, product
from ggml_nd.verify.samples import small_sizes


def at_sizes(rewrite: Rewrite, values: dict[str, int]) -> Rewrite:
    source, result = bound([rewrite.source, rewrite.result], values, {})
    return Rewrite(rewrite.request.substitute(values), rewrite.options, source, result)


def shrunk(rewrite: Rewrite) -> Rewrite | None:
    """Every piece of every axis gets a small size. None unless the rewrite is one permutation by stock calls."""
    request = rewrite.request
    (calls, pieces), moves = named_calls(request, rewrite.result), request_layouts(request)
    if not (moves and pieces):
        return None
    real = dict(zip(pieces.sizes, numbers(pieces.sizes.values())))
    sizes = {name: min(small, real[name]) for name, small in zip(real, small_sizes(len(real)))}
    sizes[pieces.names[0]] *= rewrite.dtype.block

    def shape(layout: Layout) -> Shape:
        return tuple(product(sizes[name] for name in pieces.of(axis)) for axis in layout.axes)

    made: dict[Node, Node] = {}
    for node, layout in calls.items():
        sources, arguments = [made[source] for source in node.sources], node.args
        if node.op == "reshape":
            arguments = (shape(layout)[::-1],)
        elif node.op == "nd_permute":
            before = calls[node.sources[0]].moved(Reshape(node.args[0]))
            assert before is not None
            arguments = (shape(before), node.args[1])
        made[node] = call(node.op, sources, *arguments) if sources else leaf(node.dtype, shape(layout)[::-1])
    small_moves = tuple(
        replace(move, shape=shape(layout)) if isinstance(move, Reshape) else move
        for move, (layout, _) in zip(request.moves, moves[1:])
    )
    small_request = replace(request, shape=shape(moves[0][0]), moves=small_moves)
    return Rewrite(small_request, rewrite.options, made[rewrite.source], made[rewrite.result])
