"""Constant folding on ggml calls, so that each weight is stored in the layout in which its reader wants it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from ggml_nd.calls.arguments import sizes_used, spell
from ggml_nd.calls.definitions import exceeds
from ggml_nd.calls.node import Node, in_order, leaf
from ggml_nd.compiler.constant_folding import MOST_GROWTH, SMALL_CONSTANT
from ggml_nd.shapes.dtypes import F32
from ggml_nd.shapes.size import Size, is_known


def _foldable(nodes: Sequence[Node], constants: Collection[Node], only_moves: bool) -> dict[Node, Size]:
    """The nodes that depend on constants alone, each with the number of elements in those constants."""
    needs: dict[Node, Size] = {}
    for node in nodes:
        if node.is_leaf:
            needs |= {node: node.count} if node in constants else {}
            continue
        is_move = node.is_view or node.is_copy
        is_widening = node.op == "cast" and node.sources[0].dtype.block_bytes / node.sources[0].dtype.block < 4
        is_widening = is_widening and node.dtype == F32 and exceeds(node.count, SMALL_CONSTANT)
        if not node.traits.is_foldable or is_widening or (only_moves and not is_move):
            continue
        if node.is_known and all(source in needs for source in node.sources) and is_known(sizes_used(node)):
            count = sum(needs[source] for source in node.sources)
            if not exceeds(node.count, SMALL_CONSTANT) or not exceeds(node.count, count * MOST_GROWTH):
                needs[node] = count
    # Through ggml 0.21 a clamp overwrites its operand, which therefore has to be made anew in each run.
    for node in (node for node in nodes if node not in needs and spell(node)[0] == "ggml_clamp"):
        while (node := node.sources[0]).is_view:
            needs.pop(node, None)
        needs.pop(node, None)
    return needs


def folded(
    outputs: Sequence[Node], constants: Collection[Node], has_inputs: bool, stores_tables: bool
) -> dict[Node, Node]:
    """A new leaf for each node that is worth storing.

    A graph without inputs folds only the operands of its products.
    """
    nodes = in_order(outputs)
    needs = _foldable(nodes, constants, only_moves=not has_inputs)
    consumers = [node for node in nodes if node not in needs and (has_inputs or node.op in ("mul_mat", "nd_conv"))]
    wanted = [*(source for node in consumers for source in node.sources), *(outputs if has_inputs else [])]
    readers: dict[Node, dict[Node, None]] = {}
    for node in (node for node in wanted if node in needs and node.count != 0):
        # A plain range or a fill is cheaper to compute than to store.
        if needs[node] != 0 or (stores_tables and node.owner.op not in ("arange", "scalar")):
            readers.setdefault(node.owner, {})[node] = None
    stored: dict[Node, Node] = {}
    for owner, views in readers.items():
        # A tensor that is only ever read in one shape is stored in that shape.
        tops = [view if view.op == "reshape" or view is owner else view.sources[0] for view in views]
        is_one_shape = all(top.op == "reshape" and top.sources[0] is owner and top.ne == tops[0].ne for top in tops)
        if is_one_shape:
            stored |= dict.fromkeys(tops, leaf(owner.dtype, tops[0].ne))
        elif not owner.is_leaf and owner.is_contiguous:
            stored[owner] = leaf(owner.dtype, owner.ne)
    return stored


def with_leaves(outputs: Sequence[Node], stored: dict[Node, Node]) -> dict[Node, Node]:
    """Maps each node to its copy in the graph in which the stored nodes are replaced by their leaves."""
    made = dict(stored)
    for node in in_order(outputs, stored):
        sources = tuple(made[source] for source in node.sources)
        made[node] = node if sources == node.sources else replace(node, sources=sources)
    return made
