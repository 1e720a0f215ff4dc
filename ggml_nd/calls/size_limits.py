"""Conditions on open sizes outside which ggml aborts or goes wrong on every backend."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ggml_nd.calls.builders import MAX_ELEMENTS
from ggml_nd.calls.node import VIEWS, Node
from ggml_nd.shapes.conditions import Condition, nonzero
from ggml_nd.shapes.dtypes import EXACT_LIMIT
from ggml_nd.shapes.size import Size, terms_of

_TAKE_NOTHING_EMPTY = (
    *("im2col", "conv_2d_direct", "conv_2d_dw_direct", "conv_3d_direct", "pool_2d", "interpolate"),
    *("flash_attn_ext", "pad_ext", "roll", "foreign"),
)


def _nonempty_extents(node: Node) -> Iterator[Size]:
    """The extents that must be at least 1 for ggml to make this node. It skips a node whose result is empty."""
    if node.op in _TAKE_NOTHING_EMPTY:
        yield from (size for x in (node, *node.sources) for size in x.ne)
    elif node.op == "mul_mat":
        yield from (node.sources[0].ne[dim] for dim in (0, 2, 3))
    elif node.op == "soft_max_ext":
        yield from (size for mask in node.sources[1:] for size in mask.ne[2:])
    elif node.op in ("sum_rows", "mean", "arange"):
        yield (node.sources or [node])[0].ne[0]


def _within_count(nodes: Sequence[Node]) -> list[Condition]:
    """Keeps each tensor below ggml's limit on elements. Counts that differ only by a constant factor share a test."""
    largest: dict[Size, int] = {}
    for node in nodes:
        if node.op not in (*VIEWS, "leaf", "nd_permute") and not isinstance(node.count, int):
            factor = math.gcd(*terms_of(node.count).values())
            largest[node.count // factor] = max(factor, largest.get(node.count // factor, 0))
    return [Condition(size, "<=", MAX_ELEMENTS // factor) for size, factor in largest.items()]


def ggml_conditions(nodes: Sequence[Node]) -> list[Condition]:
    extents = dict.fromkeys(size for node in nodes for size in _nonempty_extents(node) if not isinstance(size, int))
    counted = (size for node in nodes if node.op == "pool_2d" for size in node.sources[0].ne[:2])
    found = [condition for size in extents for condition in nonzero(size)]
    found += [Condition(size, "<=", EXACT_LIMIT) for size in counted if not isinstance(size, int)]
    return list(dict.fromkeys([*found, *_within_count(nodes)]))
