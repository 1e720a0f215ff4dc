"""Runs a program's lowered entries on series of calls, to measure its activations or what narrower weights cost."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ggml_nd.calls.model import Model, Weight
from ggml_nd.calls.node import Node
from ggml_nd.calls.state import RESET, REWIND, StateLayout, StateTensor
from ggml_nd.runtime.memory import Array
from ggml_nd.runtime.program_graph import ProgramGraph
from ggml_nd.runtime.runner import Runner
from ggml_nd.runtime.session import FullCacheError, Session
from ggml_nd.shapes.dtypes import DType

Observers = Mapping[Node, Callable[[Array], None]]
_LEAST_CAPACITY = 256
_GRAPH_ROOM = 1 << 28  # samples often repeat each other's sizes, and building a graph can take longer than running it


class ExampleCall(NamedTuple):
    entry: str
    arrays: Sequence[Array]


Series = Sequence[ExampleCall]  # from the start of a session


class Replayer:
    """Runs series of calls on the bundled CPU backend, whatever the program's device."""

    def __init__(
        self, graphs: Sequence[ProgramGraph], state: StateLayout, models: Mapping[str, Model], capacity: int
    ) -> None:
        self._graphs, self._state, self._host = {x.name: x for x in graphs}, state, graphs[0].space.on_host
        self._runners = {x.name: Runner(self._host, x.inputs, x.outputs, models[x.name]) for x in graphs}
        for runner in self._runners.values():
            runner.room = _GRAPH_ROOM
        self._capacity = max(capacity, _LEAST_CAPACITY)

    def with_weights(
        self, stored: Mapping[Node, tuple[Node, Array]], state_types: Mapping[StateTensor, DType] | None = None
    ) -> Callable[[Series], list[list[Array]]]:
        """A function that gives the outputs of each call of a series. `stored` replaces some weights."""
        runners = {name: runner.with_leaves(stored) for name, runner in self._runners.items()}

        @cache
        def session_for(capacity: int) -> Session:
            return self._session(runners, capacity, state_types)

        def outputs(series: Series) -> list[list[Array]]:
            return self._made(series, session_for, _outputs_of)

        return outputs

    def reads(self, entries: Collection[str], weight: Weight) -> bool:
        return any(weight.leaf in self._runners[name].model.weights for name in entries if name in self._runners)

    def observe(self, series: Series, observers_of: Callable[[str], Observers]) -> None:
        """Shows each observer of an entry its contiguous node's values, in every call."""

        def observed(session: Session, call: ExampleCall) -> list[Array]:
            if call.entry in (RESET, REWIND):
                return _outputs_of(session, call)
            graph = self._graphs[call.entry]
            session._observe(graph, graph.fitted(call.arrays), observers_of(call.entry))
            return []

        self._made(self._joined(series), lambda capacity: self._session(self._runners, capacity, None), observed)

    def _session(
        self, runners: Mapping[str, Runner], capacity: int, types: Mapping[StateTensor, DType] | None
    ) -> Session:
        return Session(
            self._host, list(self._graphs.values()), self._state, lambda x, _: runners[x.name], capacity, types
        )

    def _made(
        self, series: Series, session_for: Callable[[int], Session], make: Callable[[Session, ExampleCall], list[Array]]
    ) -> list[list[Array]]:
        while True:
            session = session_for(self._capacity)
            session.reset()
            try:
                return [make(session, call) for call in series]
            except FullCacheError:
                self._capacity *= 2

    def _joined(self, series: Series) -> Series:
        """Merges consecutive calls that feed tokens into one, which gives the same activations sooner."""
        found: list[ExampleCall] = []
        for call in series:
            graph = self._graphs.get(call.entry)
            if graph and graph.transition.is_divisible and found and found[-1].entry == call.entry:
                call = ExampleCall(call.entry, [np.concatenate([found.pop().arrays[0], call.arrays[0]], -1)])
            found.append(call)
        return found


def _outputs_of(session: Session, call: ExampleCall) -> list[Array]:
    arrays = [int(call.arrays[0].item())] if call.entry == REWIND else [np.array(x) for x in call.arrays]
    return as_list(getattr(session, call.entry)(*arrays))


def as_list(results: Array | tuple[Array, ...] | None) -> list[Array]:
    """What an entry of a session returns."""
    return list(results) if isinstance(results, tuple) else [] if results is None else [results]
