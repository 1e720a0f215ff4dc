"""Calls as functions: one routine for each class and shape of module, and a tree of the modules that use them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from ggml_nd.calls.node import Node, in_order
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.dtypes import F32
from ggml_nd.shapes.size import Shape
from ggml_nd.traversal import postorder

Edit = Callable[[Node], Node]  # gives what takes a node's place, with the same type and ne; it must be hashable


class RoutineTensor(NamedTuple):
    """A routine's input or output: a contiguous tensor that holds the axes of `shape` in `order`."""

    node: Node
    shape: Shape
    order: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Routine:
    """A "call" node has a routine and a child's number as its arguments, and a "result" node one output's number."""

    kind: str
    inputs: tuple[RoutineTensor, ...]
    fields: Mapping[Node, str]  # the leaves that are weights
    outputs: tuple[RoutineTensor, ...]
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

    @property
    def is_changed(self) -> bool:
        """Whether it holds other values than the constant that it is named after, or holds them in another order."""
        steps = in_order([self.recipe])
        is_moved = any(x.op not in ("leaf", "reshape", "cast") or (x.op == "cast" and x.dtype != F32) for x in steps)
        return self.name is not None and (is_moved or any(source.is_derived for source in self.sources.values()))


@dataclass(frozen=True, eq=False)
class Instance:
    path: str
    routine: Routine
    weights: Mapping[Node, Weight]
    children: Mapping[int, Instance]

    def walk(self) -> list[Instance]:
        """This module and all that it contains, children first."""
        return postorder([self], lambda instance: list(instance.children.values()))


@dataclass(frozen=True)
class Model:
    root: Instance
    conditions: tuple[Condition, ...]
    finite_inputs: frozenset[int] = frozenset()  # the places of those whose NaN would come out as a number

    @cached_property
    def inlined(self) -> dict[Instance, dict[Node, Node]]:
        """For each module, the nodes of its routine as they are once every call is inlined."""
        found: dict[Instance, dict[Node, Node]] = {}
        _inline(self.root, [port.node for port in self.root.routine.inputs], found)
        return found

    @cached_property
    def outputs(self) -> list[Node]:
        """With every call inlined. The leaves are the root's inputs and the weights' own."""
        return [self.inlined[self.root][port.node] for port in self.root.routine.outputs]

    @cached_property
    def weights(self) -> dict[Node, Weight]:
        return {weight.leaf: weight for instance in self.root.walk() for weight in instance.weights.values()}


def _inline(instance: Instance, arguments: Sequence[Node], found: dict[Instance, dict[Node, Node]]) -> None:
    routine = instance.routine
    made = found[instance] = {port.node: node for port, node in zip(routine.inputs, arguments)}
    made |= {node: weight.leaf for node, weight in instance.weights.items()}
    for node in routine.nodes:
        if node.op == "call":
            _inline(instance.children[node.args[1]], [made[source] for source in node.sources], found)
        elif node.op == "result":
            child = instance.children[node.sources[0].args[1]]
            made[node] = found[child][child.routine.outputs[node.args[0]].node]
        elif node.op != "leaf":
            made[node] = replace(node, sources=tuple(made[source] for source in node.sources))


def _edited_routine(routine: Routine, edits: Mapping[Node, Sequence[Edit]]) -> Routine:
    made: dict[Node, Node] = {}
    for node in routine.nodes:
        made[node] = replace(node, sources=tuple(made[x] for x in node.sources)) if node.sources else node
        for edit in edits.get(node, ()):
            made[node] = edit(made[node])
    outputs = tuple(port._replace(node=made[port.node]) for port in routine.outputs)
    return replace(routine, outputs=outputs, shapes={made[x]: s for x, s in routine.shapes.items() if x in made})


def edited(model: Model, edits: Mapping[Node, Sequence[Edit]]) -> Model:
    """With edits to some of its inlined nodes. Modules that get equal edits still share their routine."""
    routines: dict[tuple[Any, ...], Routine] = {}

    def remade(instance: Instance) -> Instance:
        routine, inlined = instance.routine, model.inlined[instance]
        steps = (node for node in routine.nodes if node.op not in ("leaf", "call", "result"))
        own = {node: tuple(edits[inlined[node]]) for node in steps if inlined[node] in edits}
        if (key := (routine, *own.items())) not in routines:
            routines[key] = _edited_routine(routine, own) if own else routine
        children = {number: remade(child) for number, child in instance.children.items()}
        return replace(instance, routine=routines[key], children=children)

    return replace(model, root=remade(model.root)) if edits else model
