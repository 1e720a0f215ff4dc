"""Outlining: each scope becomes a subgraph, and scopes that make the same ops on the same shapes share one.

A scope that only moves data, or has very few ops and no weights, is inlined.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ggml_nd.calls.state import StateTensor
from ggml_nd.compiler.ir.ops.leaves import Constant, Input, Wrapped, leaves_in
from ggml_nd.compiler.ir.ops.state import StateRead
from ggml_nd.compiler.ir.origins import dependences
from ggml_nd.compiler.ir.scopes import Frame, kind_of
from ggml_nd.compiler.ir.value import Op, Source, Value, needed
from ggml_nd.patterns.sizes import fresh_name
from ggml_nd.shapes.dtypes import F32
from ggml_nd.traversal import postorder

_MOST_INLINED = 2


@dataclass(eq=False)
class Subgraph:
    """The body of one or more modules. It reaches each child through a `ModuleCall` and its `ModuleResult`s."""

    kind: str
    parameters: tuple[Value, ...]
    constants: tuple[Value, ...]  # those of its first module stand for all
    fields: tuple[str, ...]  # what the constants are called within the module
    states: tuple[Value, ...]  # those of its first module stand for all
    outputs: Sequence[Value]  # the effects come last; later steps of the pipeline replace these


@dataclass(frozen=True)
class ModuleCall(Op):
    callee: Subgraph
    child: int  # its place among the caller's children

    is_run_time = True

    @property
    def key(self) -> Any:
        return self

    @property
    def is_effect(self) -> bool:
        return any(value.op.is_effect for value in self.callee.outputs)


@dataclass(frozen=True)
class ModuleResult(Op):
    place: int


@dataclass(frozen=True, eq=False)
class Module:
    path: str
    subgraph: Subgraph
    sources: tuple[Source, ...]  # one for each of the subgraph's constants
    states: tuple[StateTensor, ...]  # one for each of the subgraph's
    children: tuple[Module, ...]
    alias: str  # what it is called, if it is only a part that was hoisted out of the module at `path`

    def subgraphs(self) -> list[Subgraph]:
        """Its own and those of all that it contains, each once, callees first."""
        return list(dict.fromkeys(module.subgraph for module in postorder([self], lambda module: module.children)))


def _floating(values: Sequence[Value]) -> set[Value]:
    """The literals, with their moves and casts, and the state's memory.

    These are cloned into each scope that reads them, which picks their layout.
    """
    found: set[Value] = set()
    for value in values:
        if (
            value.op.is_literal
            or isinstance(value.op, StateRead)
            or (value.op.follows_reader and value.inputs[0] in found)
        ):
            found.add(value)
    return found


def _field(source: Source, path: str, is_layer: bool) -> str:
    """A layer calls a tied weight by the usual name. Any other module names another's weight with its owner."""
    name = source.name or "constant"
    if not path or name.startswith(f"{path}."):
        return name.removeprefix(f"{path}.")
    *_, owner, own = f".{name}".split(".")
    return f"{owner}.{own}" if own == "weight" and owner and not owner.isdecimal() and not is_layer else own


def _is_slight(values: Sequence[Value], frame: Frame) -> bool:
    """Whether to inline a scope: it only moves data, or has very few ops and no weights.

    A function that only moves data would force a copy, and an activation reads best without one.
    """
    steps = [value for value in values if not value.is_moved]
    if not steps or not frame.kind or len(steps) > _MOST_INLINED:
        return not steps
    return not leaves_in([x for step in steps for x in step.inputs if x.is_constant], Constant)


class _Outliner:
    def __init__(self, outputs: Sequence[Value], is_flat: bool) -> None:
        values = needed(outputs)
        self._floating, self._is_flat = _floating(values), is_flat
        self.owned = [v for v in values if v not in self._floating and not v.op.is_run_time]
        if not is_flat:
            self.owned.sort(key=lambda value: value.serial)
        places = {value: place for place, value in enumerate(self.owned)}
        self._last_use = {x: places[value] for value in self.owned for x in value.inputs}
        self._last_use |= {x: places[x] if x.op.is_effect else len(self.owned) for x in outputs}
        self._places, self._dependences = places, dependences(outputs)
        self._subgraphs: dict[tuple[Any, ...], Subgraph] = {}

    def _frame(self, value: Value, depth: int) -> Frame | None:
        return value.scope[depth] if len(value.scope) > depth and not self._is_flat else None

    def _child(self, values: list[Value], frame: Frame, depth: int) -> tuple[Module, list[Value], list[Value]]:
        inside, end = set(values), self._places[values[-1]]
        taken = {x: None for value in values for x in value.inputs if x not in inside and x not in self._floating}
        used = [value for value in values if self._last_use[value] > end]
        given = [*used[-1:], *used[:-1]]  # the first result gets the module's name
        # The activation that the module works on comes first, and masks and positions last.
        inputs = sorted(taken, key=lambda x: (-self._dependences[x], x.shape != (given or values)[0].shape))
        return self.module(values, inputs, given, frame, depth), inputs, given

    def module(
        self, values: list[Value], inputs: list[Value], outputs: Sequence[Value], frame: Frame, depth: int
    ) -> Module:
        # A step is an op or a call, with the values that it takes and gives. Scopes with equal keys share a subgraph.
        steps: list[tuple[Any, Sequence[Value], Sequence[Value]]] = []
        numbers = {value: number for number, value in enumerate(inputs)}
        key: list[Any] = [kind_of(frame), *((x.shape, x.dtype) for x in inputs)]
        constants: dict[Value, str] = {}
        children: list[Module] = []
        names: set[str] = set()
        is_layer = all(len(value.scope) <= depth for value in values)

        def add(maker: Any, what: Any, taken: Sequence[Value], given: Sequence[Value]) -> None:
            steps.append((maker, taken, given))
            key.append((what, *(numbers[x] for x in taken)))
            numbers.update({value: len(numbers) + offset for offset, value in enumerate(given)})

        def add_value(value: Value) -> None:
            if isinstance(value.op, Constant):
                constants[value] = fresh_name(_field(value.source, frame.path, is_layer), names)
            add(value, (constants.get(value) or _key_of(value.op), value.shape, value.dtype), value.inputs, [value])

        def add_floating(wanted: Sequence[Value]) -> None:
            for value in needed(x for x in wanted if x in self._floating and x not in numbers):
                if value not in numbers:
                    add_value(value)

        for inner, run in itertools.groupby(values, lambda value: self._frame(value, depth)):
            members = list(run)
            if inner is None or _is_slight(members, inner):
                for value in members:
                    add_floating(value.inputs)
                    add_value(value)
            else:
                child, taken, given = self._child(members, inner, depth + 1)
                add(
                    ModuleCall(child.subgraph, len(children)),
                    (child.subgraph, child.path[len(frame.path) :]),
                    taken,
                    given,
                )
                children.append(child)
        add_floating(outputs)
        key.append(tuple(numbers[value] for value in outputs))
        if (subgraph := self._subgraphs.get(tuple(key))) is None:
            subgraph = self._subgraphs[tuple(key)] = _subgraph(key[0], inputs, steps, constants, outputs)
        sources = tuple(value.source for value in constants)
        states = tuple(x.op.tensor for x in numbers if isinstance(x.op, StateRead))
        return Module(frame.path, subgraph, sources, states, tuple(children), frame.kind * frame.is_hoisted)


def _key_of(op: Op) -> Any:
    """Modules share a subgraph if they use other items of the same array of the state."""
    return (op.tensor.member, op.tensor.leaf.ne, op.tensor.is_cache) if isinstance(op, StateRead) else op.key


def _subgraph(
    kind: str,
    inputs: Sequence[Value],
    steps: Sequence[tuple[Any, Sequence[Value], Sequence[Value]]],
    constants: dict[Value, str],
    outputs: Sequence[Value],
) -> Subgraph:
    def parameter(x: Value) -> Value:
        return Value(Input(Source(None, np.dtype("f4"))), (), x.shape, x.dtype, x.facts)

    made = {x: x if isinstance(x.op, Wrapped) and not kind else parameter(x) for x in inputs}
    effects = []
    for maker, taken, given in steps:
        operands = [made[x] for x in taken]
        if isinstance(maker, Value):
            made[maker] = maker.remade(operands)
            effects += [made[maker]] * maker.op.is_effect
            continue
        call = Value(maker, operands, (), F32, given[0].facts if given else None)
        effects += [call] * maker.is_effect
        for place, x in enumerate(given):
            made[x] = Value(ModuleResult(place), [call], x.shape, x.dtype)
            made[x].label = x.label
    parameters, results = (tuple(made[x] for x in values) for values in (inputs, outputs))
    states = tuple(x for x in made if isinstance(x.op, StateRead))
    return Subgraph(kind, parameters, tuple(constants), tuple(constants.values()), states, (*results, *effects))


def outlined(inputs: Sequence[Value], outputs: Sequence[Value], is_flat: bool = False) -> Module:
    """The tree of modules, whose root has the kind "". `inputs` must hold every leaf that is no constant."""
    outliner = _Outliner(outputs, is_flat)
    return outliner.module(
        outliner.owned, list(inputs), [x for x in outputs if not x.op.is_effect], Frame("", "", 0), 0
    )
