"""Inlines torch.cond: both branches run and `where` picks a result, since a ggml graph cannot branch on a value."""

from __future__ import annotations

import operator
from typing import Any

import torch

_RELATIONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def _added(graph: Any, op: Any, arguments: tuple[Any, ...], like: Any, value: Any, **keywords: Any) -> Any:
    node = graph.call_function(op, arguments, keywords)
    node.meta |= {**like.meta, "val": value}
    return node


def _truth(graph: Any, cond: Any) -> Any:
    """The predicate as a tensor without axes.

    Left as a test on sizes, it would tie the program to the example's branch.
    """
    aten, test, scalar = torch.ops.aten, cond.args[0], torch.empty((), dtype=torch.bool)
    if isinstance(test, torch.fx.Node) and isinstance(test.meta["val"], torch.Tensor):
        return _added(
            graph,
            aten._to_copy.default,
            (_added(graph, aten.reshape.default, (test, []), cond, test.meta["val"].reshape(())),),
            cond,
            scalar,
            dtype=torch.bool,
        )
    if getattr(test, "target", None) not in _RELATIONS:
        return _added(graph, aten.scalar_tensor.default, (test,), cond, scalar, dtype=torch.bool)
    sides = tuple(_added(graph, aten.scalar_tensor.default, (side,), cond, torch.empty(())) for side in test.args)
    return _added(graph, getattr(aten, test.target.__name__).Tensor, sides, cond, scalar)


def _inlined(module: Any, cond: Any, branch: Any) -> Any:
    """Copies a branch into the module's own graph, and gives the nodes of its results."""
    body = module.get_submodule(branch.target)
    inline_conditionals(body)
    made = dict(zip(body.graph.find_nodes(op="placeholder"), cond.args[3]))
    given = set(made)
    results = module.graph.graph_copy(body.graph, made)
    for node in (new for old, new in made.items() if old not in given):
        node.meta |= {key: cond.meta[key] for key in ("nn_module_stack", "stack_trace") if key in cond.meta}
        node.target = f"{branch.target}.{node.target}" if node.op == "get_attr" else node.target
    return results


def inline_conditionals(module: Any) -> None:
    """Replaces each torch.cond in an exported graph, in place."""
    graph = module.graph
    for cond in graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond):
        with graph.inserting_before(cond):
            truth, branches = _truth(graph, cond), [_inlined(module, cond, branch) for branch in cond.args[1:3]]
            for result in list(cond.users):
                sides = (branch[result.args[1]] for branch in branches)
                result.replace_all_uses_with(
                    _added(graph, torch.ops.aten.where.self, (truth, *sides), cond, result.meta["val"])
                )
                graph.erase_node(result)
        graph.erase_node(cond)
