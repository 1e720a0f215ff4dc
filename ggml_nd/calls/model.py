"""Calls as functions: one routine for each class and shape of module, and a tree of the modules that use them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from ggml_nd.calls.node import Node, Traits, dense_nb, in_order
from ggml_nd.calls.state import StateTensor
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
    """The calls of one function. It reaches each child through a `RoutineCall` and its `RoutineResult`s."""

    kind: str
    inputs: tuple[RoutineTensor, ...]
    fields: Mapping[Node, str]  # the leaves that are weights
    outputs: tuple[RoutineTensor, ...]
    shapes: Mapping[Node, Shape]  # the N-d shape of some copies
    labels: Mapping[Node, str]  # what the model's source calls some of the tensors
    states: tuple[Node, ...] = ()  # the leaves that are state
    effects: tuple[Node, ...] = ()  # its writes to the state, and its calls to children that have some

    @property
    def roots(self) -> list[Node]:
        return [*(port.node for port in self.outputs), *self.effects]

    @cached_property
    def nodes(self) -> list[Node]:
        return in_order(self.roots)

    def on(self, made: Mapping[Node, Node]) -> Routine:
        """The routine with each node replaced by its copy in `made`."""
        return replace(
            self,
            outputs=tuple(port._replace(node=made[port.node]) for port in self.outputs),
            shapes={made[x]: shape for x, shape in self.shapes.items() if x in made},
            labels={made[x]: label for x, label in self.labels.items() if x in made},
            effects=tuple(made[x] for x in self.effects),
        )

    @property
    def calls(self) -> list[RoutineCall]:
        """Its calls to children, in the order in which the model makes them."""
        return sorted((node for node in self.nodes if isinstance(node, RoutineCall)), key=lambda call: call.child)


_LINK = Traits(is_link=True, is_foldable=False)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RoutineCall(Node):
    """Runs the routine of a child on its sources. It is no tensor itself."""

    routine: Routine
    child: int  # its number among the module's children

    def result(self, place: int) -> RoutineResult:
        like = self.routine.outputs[place].node
        return RoutineResult(
            "result", (self,), (), like.dtype, like.ne, dense_nb(like.ne), like.count, "", _LINK, place=place
        )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RoutineResult(Node):
    place: int  # among the outputs of the call that is its source

    def origin(self, caller: Instance) -> tuple[Instance, Node]:
        """The child that gives this result, and the result's node in that child's routine."""
        (call,) = self.sources
        assert isinstance(call, RoutineCall)
        child = caller.children[call.child]
        return child, child.routine.outputs[self.place].node


def routine_call(routine: Routine, child: int, sources: Iterable[Node]) -> RoutineCall:
    return RoutineCall(
        "call", tuple(sources), (), F32, (1, 1, 1, 1), (1, 1, 1, 1), 1, "", _LINK, routine=routine, child=child
    )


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
    alias: str = ""  # if this is no module, but a part that was hoisted out of the one at `path`: what it is called
    states: Mapping[Node, StateTensor] = field(default_factory=dict)

    @cached_property
    def uses_state(self) -> bool:
        return bool(self.states) or any(child.uses_state for child in self.children.values())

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
    def effects(self) -> list[Node]:
        """The writes to the state, with every call inlined."""
        return [made[x] for module, made in self.inlined.items() for x in module.routine.effects if x.is_call]

    @cached_property
    def nodes(self) -> list[Node]:
        return in_order([*self.outputs, *self.effects])

    @cached_property
    def weights(self) -> dict[Node, Weight]:
        return {weight.leaf: weight for instance in self.root.walk() for weight in instance.weights.values()}


def _inline(instance: Instance, arguments: Sequence[Node], found: dict[Instance, dict[Node, Node]]) -> None:
    routine = instance.routine
    made = found[instance] = {port.node: node for port, node in zip(routine.inputs, arguments)}
    made |= {node: weight.leaf for node, weight in instance.weights.items()}
    made |= {node: tensor.leaf for node, tensor in instance.states.items()}
    for node in routine.nodes:
        if isinstance(node, RoutineCall):
            _inline(instance.children[node.child], [made[source] for source in node.sources], found)
        elif isinstance(node, RoutineResult):
            child, output = node.origin(instance)
            made[node] = found[child][output]
        elif not node.is_leaf:
            made[node] = replace(node, sources=tuple(made[source] for source in node.sources))


def _edited_routine(routine: Routine, edits: Mapping[Node, Sequence[Edit]]) -> Routine:
    made: dict[Node, Node] = {}
    for node in routine.nodes:
        made[node] = replace(node, sources=tuple(made[x] for x in node.sources)) if node.sources else node
        for edit in edits.get(node, ()):
            made[node] = edit(made[node])
    return routine.on(made)


def edited(model: Model, edits: Mapping[Node, Sequence[Edit]]) -> Model:
    """With edits to some of its inlined nodes. Modules that get equal edits still share their routine."""
    routines: dict[tuple[Any, ...], Routine] = {}

    def remade(instance: Instance) -> Instance:
        routine, inlined = instance.routine, model.inlined[instance]
        steps = (node for node in routine.nodes if node.is_call)
        own = {node: tuple(edits[inlined[node]]) for node in steps if inlined[node] in edits}
        if (key := (routine, *own.items())) not in routines:
            routines[key] = _edited_routine(routine, own) if own else routine
        children = {number: remade(child) for number, child in instance.children.items()}
        return replace(instance, routine=routines[key], children=children)

    return replace(model, root=remade(model.root)) if edits else model
