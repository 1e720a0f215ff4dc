"""The graphs of a program's entries with the state that they share, which running and saving both start from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ggml_nd.calls.model import Model
from ggml_nd.calls.node import Node
from ggml_nd.calls.state import StateLayout
from ggml_nd.compiler.half_range import operands_in, with_operands_in_range
from ggml_nd.runtime.memory import Array
from ggml_nd.runtime.program_graph import FORWARD, ProgramGraph
from ggml_nd.runtime.runner import Runner
from ggml_nd.runtime.session import Session
from ggml_nd.runtime.workspace import Workspace


class ExampleCall(NamedTuple):
    entry: str
    arrays: Sequence[Array]


@dataclass(frozen=True)
class Entries:
    graphs: Sequence[ProgramGraph]
    examples: Sequence[ExampleCall] = ()  # on which activations are measured
    state: StateLayout = field(default_factory=StateLayout)
    capacity: int = 0  # that the examples need
    keys: Mapping[str, Any] = field(default_factory=dict)  # for the weights' file, such as a vocabulary

    @property
    def space(self) -> Workspace:
        return self.graphs[0].space

    @property
    def is_plain(self) -> bool:
        """Whether the program is one function that keeps nothing and writes no input."""
        (graph, *others), state = self.graphs, self.state
        has_state = state.tensors or state.lengths or state.flags
        return graph.name == FORWARD and not (others or has_state or graph.transition.written)

    def named(self, name: str) -> ProgramGraph:
        return next(graph for graph in self.graphs if graph.name == name)

    def in_half_range(self, models: Mapping[str, Model]) -> dict[str, Model]:
        """The models, with those operands of products scaled down that come near f16's limit on the examples."""
        operands, host = {name: operands_in(model) for name, model in models.items()}, self.space.on_host
        if not self.examples or not any(operands.values()):
            return dict(models)
        runners = {x.name: Runner(host, x.inputs, x.outputs, models[x.name]) for x in self.graphs}
        session = Session(host, self.graphs, self.state, lambda graph, _: runners[graph.name], self.capacity)
        peaks: dict[Node, float] = {}
        for name, arrays in self.examples:
            found = session._peaks(graph := self.named(name), graph.fitted(arrays), operands[name])
            peaks |= {node: max(peak, peaks.get(node, 0.0)) for node, peak in found.items()}
        return {name: with_operands_in_range(model, peaks) for name, model in models.items()}
