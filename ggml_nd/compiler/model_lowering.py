"""Lowers a tree of modules to routines. A subgraph is lowered once for each order of axes that its inputs come in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ggml_nd.calls.builders import block_conditions
from ggml_nd.calls.model import Instance, Routine, RoutineCall, RoutineTensor, Weight, routine_call
from ggml_nd.calls.node import Node, in_order, leaf
from ggml_nd.compiler.body_lowering import BodyLowerer, stored_leaf
from ggml_nd.compiler.call_folding import folded, with_leaves
from ggml_nd.compiler.ir.ops.leaves import Wrapped
from ggml_nd.compiler.ir.ops.state import StateRead
from ggml_nd.compiler.ir.value import Value, needed, reader_counts
from ggml_nd.compiler.lowering.space import Space, unordered
from ggml_nd.compiler.outlining import Module, ModuleCall, ModuleResult, Subgraph
from ggml_nd.patterns.sizes import fresh_name
from ggml_nd.planner.options import Options
from ggml_nd.planner.placed import Placed, is_run
from ggml_nd.planner.rewrite import left_as_view
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.dtypes import F32, I32
from ggml_nd.shapes.moves import Permute
from ggml_nd.shapes.size import Shape, product

Order = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class _Lowered:
    routine: Routine
    recipes: dict[Node, Node]  # for each weight of the routine, the calls that compute it from constants
    constants: dict[Node, int]  # the recipes' leaves, and their places among the subgraph's constants

    @cached_property
    def copies(self) -> int:
        return sum(node.is_copy for node in self.routine.nodes)


def _own(shape: Shape) -> Order:
    return tuple(range(len(shape)))


def _ordered(shape: Shape, order: Order) -> Shape:
    return tuple(shape[axis] for axis in order)


class _ModelLowerer:
    def __init__(self, options: Options, has_inputs: bool) -> None:
        self._options, self._has_inputs = options, has_inputs
        self.conditions: dict[Condition, None] = {}
        self._lowered: dict[tuple[Subgraph, tuple[Order, ...]], _Lowered] = {}
        self._by_routine: dict[Routine, _Lowered] = {}
        self._weights: dict[tuple[Any, ...], Weight] = {}

    def lowered_for(self, subgraph: Subgraph, orders: tuple[Order, ...], is_view: bool = False) -> _Lowered:
        if (subgraph, orders) not in self._lowered:
            lowered = self._lowered[subgraph, orders] = self._lower(subgraph, orders, is_view)
            self._by_routine[lowered.routine] = lowered
        return self._lowered[subgraph, orders]

    def _lower(self, subgraph: Subgraph, orders: tuple[Order, ...], is_view: bool) -> _Lowered:
        outputs, space = subgraph.outputs, Space(self._options, self.conditions)
        lowerer, inputs = BodyLowerer(space, reader_counts(outputs)), []
        for value, order in zip(subgraph.parameters, orders):
            if isinstance(value.op, Wrapped) and not self._options.is_printed:
                node, lowerer.placed[value] = value.op.placed(space, value)
            else:
                node = stored_leaf(value.dtype, _ordered(value.shape, order))
                lowerer.placed[value] = unordered(node, value.shape, order)
            inputs.append(RoutineTensor(node, value.shape, order))
        constants = {stored_leaf(value.dtype, value.shape): place for place, value in enumerate(subgraph.constants)}
        lowerer.placed |= {v: Placed.whole(node, v.shape) for node, v in zip(constants, subgraph.constants)}
        states = {leaf(F32, x.op.tensor.leaf.ne): x for x in subgraph.states if isinstance(x.op, StateRead)}
        lowerer.placed |= {value: Placed.whole(node, ()) for node, value in states.items()}

        calls: dict[Value, RoutineCall] = {}
        readers = Counter(
            (x, v.op.callee.kind) for v in needed(outputs) if isinstance(v.op, ModuleCall) for x in v.inputs
        )
        for value in needed(outputs):
            if isinstance(op := value.op, ModuleCall):
                is_shared = any(readers[x, op.callee.kind] > 1 for x in value.inputs)
                calls[value] = self._call(
                    space, [lowerer.operand(x) for x in value.inputs], is_shared, op.callee, op.child
                )
            elif isinstance(op, ModuleResult):
                call = calls[value.inputs[0]]
                lowerer.placed[value] = unordered(
                    call.result(op.place), value.shape, call.routine.outputs[op.place].order
                )
            elif value not in lowerer.placed:
                lowerer.lower(value)

        effects = [calls.get(value) or lowerer.placed[value].node for value in outputs if value.op.is_effect]
        ports = []
        for value in (value for value in outputs if not value.op.is_effect):
            x = lowerer.operand(value)
            if subgraph.kind:
                order = space.axis_order(x) if self._options.has_passes else _own(value.shape)
                ports.append(RoutineTensor(space.dense(space.moved(x, Permute(order))), value.shape, order))
            else:
                node = left_as_view(space.gatherer, x) if is_view else space.gatherer.contiguous(x)
                ports.append(RoutineTensor(node, value.shape, _own(value.shape)))
        # A node keeps the name of the value that it computes. That of a part or a transpose would be untrue.
        whole = (
            (value, x.node) for value, x in reversed(lowerer.placed.items()) if product(value.shape) == x.node.count
        )
        labels = {node: value.label for value, node in whole if value.label and not node.is_leaf}
        labels |= {port.node: value.label for value, port in zip(outputs, ports) if value.label and value.is_moved}
        routine = Routine(
            subgraph.kind, tuple(inputs), {}, tuple(ports), space.gatherer.shapes, labels, tuple(states), tuple(effects)
        )
        return self._finished(subgraph, routine, constants)

    def _call(
        self, space: Space, operands: Sequence[Placed], is_shared: bool, subgraph: Subgraph, child: int
    ) -> RoutineCall:
        """Calls a child with each operand in its present order of axes.

        The operands are first copied into the plain order if that saves more copies in the callee than it costs, or if
        several children read the same operand.
        """
        plain = tuple(_own(x.shape) for x in subgraph.parameters)
        orders = tuple(map(space.axis_order, operands)) if self._options.has_passes else plain
        callee = self.lowered_for(subgraph, orders)
        if orders != plain and callee.copies:
            turned = (
                x
                for x, order, own in zip(operands, orders, plain)
                if order != own and is_run(space.moved(x, Permute(order)).layout.factors)
            )
            if self.lowered_for(subgraph, plain).copies + (0 if is_shared else len(list(turned))) < callee.copies:
                callee, orders = self.lowered_for(subgraph, plain), plain
        sources = (
            space.argument(space.dense(space.moved(x, Permute(order)), port.node.ne))
            for x, order, port in zip(operands, orders, callee.routine.inputs)
        )
        return routine_call(callee.routine, child, sources)

    def _finished(self, subgraph: Subgraph, routine: Routine, constants: dict[Node, int]) -> _Lowered:
        """Folds the calls on constants, and names the weights that are left."""
        nodes = routine.roots
        self.conditions |= dict.fromkeys(block_conditions(in_order(nodes)))
        options = self._options
        stored = folded(nodes, constants, self._has_inputs, options.stores_tables) if options.folds_constants else {}
        made = with_leaves(nodes, stored)
        recipes = {node: node for node in made.values() if node in constants} | {
            new: old for old, new in stored.items()
        }
        order = [node for node in in_order(made[node] for node in nodes) if node in recipes]
        fields, taken = {}, set[str]()
        for node in sorted(order, key=lambda node: node not in constants):
            largest = max((x for x in in_order([recipes[node]]) if x in constants), key=_preference, default=None)
            unnamed = "index" if node.dtype == I32 else "table"
            fields[node] = fresh_name(unnamed if largest is None else subgraph.fields[constants[largest]], taken)
        return _Lowered(replace(routine.on(made), fields={node: fields[node] for node in order}), recipes, constants)

    def instance(self, module: Module, routine: Routine) -> Instance:
        lowered, weights = self._by_routine[routine], {}
        for node in routine.fields:
            recipe = lowered.recipes[node]
            steps = in_order([recipe])
            sources = {x: module.sources[lowered.constants[x]] for x in steps if x in lowered.constants}
            # Tied weights become one `Weight`, if their readers want the same layout.
            places = {x: place for place, x in enumerate(steps)}
            key = tuple((x.op, x.args, x.ne, sources.get(x), *map(places.get, x.sources)) for x in steps)
            if key not in self._weights:
                name = sources[max(sources, key=_preference)].name if sources else None
                self._weights[key] = Weight(name, leaf(node.dtype, node.ne), recipe, sources)
            weights[node] = self._weights[key]
        calls = (node for node in routine.nodes if isinstance(node, RoutineCall))
        children = {call.child: self.instance(module.children[call.child], call.routine) for call in calls}
        states = dict(zip(routine.states, module.states))
        return Instance(module.path, routine, weights, dict(sorted(children.items())), module.alias, states)


def _preference(constant: Node) -> tuple[bool, int]:
    """Ranks the constants that a folded weight comes from. It is named after the largest that is no index."""
    count = product(constant.ne)
    return constant.dtype.name != "i32", count if isinstance(count, int) else 0


def lowered_modules(root: Module, options: Options, is_view: bool) -> tuple[Instance, list[Condition]]:
    """The calls of the whole model, and the conditions on open sizes that they add."""
    parameters = root.subgraph.parameters
    lowerer = _ModelLowerer(options, has_inputs=bool(parameters))
    routine = lowerer.lowered_for(root.subgraph, tuple(_own(x.shape) for x in parameters), is_view).routine
    return lowerer.instance(root, routine), [condition for condition in lowerer.conditions if not condition.truth()]
