"""Calls as functions: one routine for each class and shape of module, and a tree of the modules that use them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from ggml_nd.graph.node import Node, in_order
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.size import Shape


class Port(NamedTuple):
    """A routine's input or output: a contiguous tensor that holds the axes of `shape` in `order`."""

    node: Node
    shape: Shape
    order: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Routine:
    """A "call" node has a routine and a child's number as its arguments, and a "result" node one output's number."""

    kind: str
    inputs: tuple[Port, ...]
    fields: Mapping[Node, str]  # the leaves that are weights
    outputs: tuple[Port, ...]
    shapes: Mapping[Node, Shape]  # the N-d shape of some copies

    @cached_property
    def nodes(self) -> list[Node]:
        return in_order(port.node for port in self.outputs)


@dataclass(frozen=True, eq=False)
class Weight:
    """Constants, as a call reads them."""

    name: str | None
    leaf: Node
    recipe: Node  # what gives its data; a leaf if that is a constant's own
    sources: Mapping[Node, Any]  # the constants behind the recipe's leaves


@dataclass(frozen=True, eq=False)
class Instance:
    path: str
    routine: Routine
    weights: Mapping[Node, Weight]
    children: Mapping[int, Instance]

    def walk(self) -> Iterator[Instance]:
        """Children first."""
        for child in self.children.values():
            yield from child.walk()
        yield self


@dataclass(frozen=True)
class Model:
    root: Instance
    conditions: tuple[Condition, ...]

    @cached_property
    def outputs(self) -> list[Node]:
        """With every call inlined. The leaves are the root's inputs and the weights' own."""
        return _inlined(self.root, [port.node for port in self.root.routine.inputs])

    @cached_property
    def weights(self) -> dict[Node, Weight]:
        return {weight.leaf: weight for instance in self.root.walk() for weight in instance.weights.values()}


def _inlined(instance: Instance, arguments: Sequence[Node]) -> list[Node]:
    routine = instance.routine
    made = {port.node: node for port, node in zip(routine.inputs, arguments)}
    made |= {node: weight.leaf for node, weight in instance.weights.items()}
    results: dict[Node, list[Node]] = {}
    for node in routine.nodes:
        if node.op == "call":
            results[node] = _inlined(instance.children[node.args[1]], [made[source] for source in node.sources])
        elif node.op == "result":
            made[node] = results[node.sources[0]][node.args[0]]
        elif node.op != "leaf":
            made[node] = replace(node, sources=tuple(made[source] for source in node.sources))
    return [made[port.node] for port in routine.outputs]
