"""Declares each tensor variable of a function as late, and in as narrow a scope, as it can be."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ggml_nd.codegen.tree import NULL, TENSOR, Assignment, Declaration, Declarator, Statement, declared, variables_in
from ggml_nd.shapes.expressions import Expression, Name, TreeNode


def _declare(body: list[Statement], name: str, mentioned: Callable[[TreeNode], set[str]]) -> None:
    places = [at for at, statement in enumerate(body) if name in mentioned(statement)]
    if not places:
        return
    first = body[places[0]]
    bodies = [inner for inner in first.bodies() if any(name in mentioned(statement) for statement in inner)]
    in_head = any(name in mentioned(part) for part in first.parts() if isinstance(part, Expression))
    if len(places) == 1 == len(bodies) and not in_head:
        _declare(bodies[0], name, mentioned)
    elif isinstance(first, Assignment) and first.target == Name(name):
        body[places[0]] = Declaration(TENSOR, [Declarator(name, first.value)], first.remark)
    else:
        body.insert(places[0], declared(TENSOR, name, NULL))


def declare_tensors(body: list[Statement], names: Iterable[str]) -> None:
    """A variable's first assignment becomes its declaration, unless it is read outside that assignment's scope."""
    known: dict[int, tuple[TreeNode, set[str]]] = {}  # each node is kept, so that no other takes its id

    def mentioned(node: TreeNode) -> set[str]:
        if id(node) not in known:
            known[id(node)] = node, variables_in([node])
        return known[id(node)][1]

    for name in names:
        _declare(body, name, mentioned)
