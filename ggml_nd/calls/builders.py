"""Making nodes.

A failed assertion in ggml kills the process, so every node is made here. Conditions on sizes that are still open are
passed over, and are checked when `bound` makes the nodes again with numbers.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ggml_nd.calls import computing_ops, moving_ops  # noqa: F401 (they define the ops)
from ggml_nd.calls.definitions import OPS as OPS
from ggml_nd.calls.definitions import refuse_if
from ggml_nd.calls.moving_ops import need_whole_blocks
from ggml_nd.calls.node import Node, dense_nb, in_order
from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.conditions import Condition, divides
from ggml_nd.shapes.orders import checked_shape, shape_of
from ggml_nd.shapes.size import MAX_SIZE, Size, product, resolved

MAX_ELEMENTS = 2**31 - 1


def block_conditions(nodes: Iterable[Node]) -> list[Condition]:
    """What `need_whole_blocks` had to pass over, as the sizes are open."""
    found: list[Condition] = []
    for node in (node for node in nodes if node.dtype.quantized):
        sizes = [node.ne[0]]
        sizes += (
            [*node.args[1], node.args[2]] if node.op == "view" else node.args[0][-1:] if node.traits.is_one_pass else []
        )
        found += [divides(node.dtype.block, size) for size in sizes]
    return [condition for condition in dict.fromkeys(found) if not condition.truth()]


def call(op: str, sources: Sequence[Node], *args: Any, note: str = "") -> Node:
    """The node for `ggml_<op>(ctx, *sources, *args)`, or an error if ggml would abort or go wrong on it."""
    traits, result = OPS[op].traits, OPS[op].rule(op, *sources, *args)
    dtype, ne = result[0], tuple(result[1])
    count = product(checked_shape(shape_of(ne)))
    need_whole_blocks(dtype, ne[:1])
    if isinstance(count, int):
        refuse_if(dtype.byte_count(count) > MAX_SIZE, op, f"would overflow with {count:,} elements of {dtype.name}")
        if count > MAX_ELEMENTS and not traits.is_view and not traits.is_one_pass:
            raise GgmlNdError(
                f"a tensor of {count:,} elements is past ggml's limit of 2^31 - 1: ggml_{op} would silently go wrong. "
                "Work on slices of it, or use the one-pass operator."
            )
    nb, room = (tuple(result[2]), result[3]) if len(result) == 4 else (dense_nb(ne), count)
    return Node(op, tuple(sources), args, dtype, ne, nb, room, note, traits)


def reshape(x: Node, ne: Sequence[Size]) -> Node:
    """A reshape, unless it would change nothing."""
    while x.op == "reshape":
        x = x.sources[0]
    return x if x.ne == tuple(ne) and x.nb == dense_nb(ne) else call("reshape", [x], tuple(ne))


def noted(node: Node, note: str) -> Node:
    return replace(node, note=note) if note else node


def bound(outputs: Sequence[Node], values: Mapping[str, Size], made: dict[Node, Node]) -> list[Node]:
    """The outputs, made again with `values` for their names, and with the calls of each helper in its place.

    `made` maps old nodes to new ones, and is filled in.
    """

    def resolve(argument: Any) -> Any:
        return resolved(argument, values)

    for node in in_order(outputs, made):
        sources = [made[source] for source in node.sources]
        if node.op == "concat" and len(filled := [source for source in sources if source.count != 0]) == 1:
            made[node] = call("cont", filled)
        elif node.op == "roll" and sources[0].count == 0:
            made[node] = sources[0]
        elif node.op == "choose" and isinstance(test := resolve(node.args[0]), int):
            made[node] = sources[0 if test < 0 else 1]
        elif expansion := OPS[node.op].expansion if node.traits.is_helper else None:
            made[node] = noted(expansion(*sources, *resolve(node.args)), node.note)
        elif not node.is_leaf:
            made[node] = call(node.op, sources, *resolve(node.args), note=node.note)
        elif node.is_known:
            made[node] = node
        else:
            made[node] = Node("leaf", (), (), node.dtype, resolve(node.ne), resolve(node.nb), resolve(node.room))
    return [made[node] for node in outputs]
