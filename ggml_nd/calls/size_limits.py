"""Conditions on open sizes outside which ggml aborts or goes wrong on every backend."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ggml_nd.calls.builders import MAX_ELEMENTS
from ggml_nd.calls.definitions import OPS
from ggml_nd.calls.helpers import HELPERS, ggml_calls
from ggml_nd.calls.node import Node
from ggml_nd.shapes.conditions import Condition, nonzero
from ggml_nd.shapes.dtypes import EXACT_LIMIT
from ggml_nd.shapes.size import Size, terms_of


def _within_count(nodes: Sequence[Node]) -> list[Condition]:
    """Keeps each tensor below ggml's limit on elements. Counts that differ only by a constant factor share a test."""
    largest: dict[Size, int] = {}
    for node in nodes:
        if node.is_computed and not node.traits.is_one_pass and not isinstance(node.count, int):
            factor = math.gcd(*terms_of(node.count).values())
            largest[node.count // factor] = max(factor, largest.get(node.count // factor, 0))
    return [Condition(size, "<=", MAX_ELEMENTS // factor) for size, factor in largest.items()]


def ggml_conditions(nodes: Sequence[Node]) -> list[Condition]:
    limits = {node: own for node in nodes if node.traits.is_helper and (own := HELPERS[node.op].limits)}
    nodes = ggml_calls(node for node in nodes if node not in limits)
    calls = [node for node in nodes if node.is_call]
    extents = dict.fromkeys(size for node in calls for size in OPS[node.op].nonempty(node) if not isinstance(size, int))
    counted = (size for node in nodes if node.op == "pool_2d" for size in node.sources[0].ne[:2])
    found = [condition for size in extents for condition in nonzero(size)]
    found += [Condition(size, "<=", EXACT_LIMIT) for size in counted if not isinstance(size, int)]
    found += [condition for node, own in limits.items() for condition in own(node) if not condition.truth()]
    return list(dict.fromkeys([*found, *_within_count(nodes)]))
