"""A shortcut past `run_decompositions`, which traces the whole graph twice more and takes most of a port's time.

Most graphs need only a few ops replaced, each by itself. Any other graph takes the long way.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch._export.utils import _is_preservable_cia_op
from torch.fx._lazy_graph_module import _make_graph_module

aten = torch.ops.aten
_CONVERSIONS = (aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.type_as.default)
_IN_PLACE = {aten.add_.Tensor: aten.add.Tensor, aten.mul_.Tensor: aten.mul.Tensor, aten.div_.Tensor: aten.div.Tensor}


def _has_own_memory(node: Any) -> bool:
    """Whether the node makes a new tensor that only one op reads, so that nobody sees a write to it."""
    is_op = (
        isinstance(node.target, torch._ops.OpOverload) and torch.Tag.maybe_aliasing_or_mutating not in node.target.tags
    )
    is_new = is_op and (not node.target._schema.returns[0].alias_info or node.target in _IN_PLACE)
    return is_new and node.target not in _CONVERSIONS and len(node.users) == 1


def _is_simple(node: Any, has_handler: Callable[[Any], bool]) -> bool:
    op = node.target
    if node.op != "call_function" or not isinstance(op, torch._ops.OperatorBase):
        return bool(node.op in ("placeholder", "output", "call_function"))
    if op in _CONVERSIONS or op in (
        aten.reshape.default,
        aten.contiguous.default,
        aten._assert_tensor_metadata.default,
    ):
        return True
    if op is aten.dropout.default:
        return not node.args[2] or not node.args[1]
    if op in _IN_PLACE:
        kinds = {x.meta["val"].dtype for x in node.all_input_nodes if isinstance(x.meta["val"], torch.Tensor)}
        return _has_own_memory(node.args[0]) and kinds == {torch.float32}
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable or not has_handler(op):
        return False
    return not op._can_decompose() or bool(_is_preservable_cia_op(op))


def _replace(graph: Any, node: Any) -> None:
    op, x, value = node.target, node.args[0], node.meta["val"]
    if op is aten.reshape.default:  # a view needs a contiguous tensor when PyTorch runs the graph
        with graph.inserting_before(node):
            dense = graph.call_function(aten.clone.default, (x,), {"memory_format": torch.contiguous_format})
        dense.meta = {**node.meta, "val": x.meta["val"]}
        node.target, node.args = aten.view.default, (dense, *node.args[1:])
    elif op in _IN_PLACE:
        node.target = _IN_PLACE[op]
    elif op in _CONVERSIONS and x.meta["val"].dtype != value.dtype:
        node.target, node.args, node.kwargs = aten._to_copy.default, (x,), {"dtype": value.dtype}
    elif op is aten.contiguous.default:
        node.target, node.kwargs = aten.clone.default, {"memory_format": torch.contiguous_format, **node.kwargs}
    elif op is aten.dropout.default:
        node.target, node.args = aten.clone.default, (x,)
    else:
        node.replace_all_uses_with(x)
        graph.erase_node(node)


def without_retracing(exported: Any, has_handler: Callable[[Any], bool]) -> Any | None:
    """The program with only functional ops that we have handlers for, or None if that takes `run_decompositions`."""
    if not all(_is_simple(node, has_handler) for node in exported.graph.nodes):
        return None
    graph, replaced = (
        torch.fx.Graph(),
        (*_CONVERSIONS, *_IN_PLACE, aten.reshape.default, aten.contiguous.default, aten.dropout.default),
    )
    graph.output(graph.graph_copy(exported.graph, {}))
    for node in [node for node in graph.nodes if node.target in replaced]:
        _replace(graph, node)
    plain = copy.copy(exported)
    plain._graph_module = _make_graph_module(exported.graph_module, graph)
    return plain
