"""The graphs of a program's entries with the state that they share, which running and saving both start from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ggml_nd.calls.model import Model
from ggml_nd.calls.node import Node
from ggml_nd.calls.state import StateLayout
from ggml_nd.compiler.half_range import operands_in, with_operands_in_range
from ggml_nd.runtime.memory import Array, largest_finite
from ggml_nd.runtime.program_graph import FORWARD, ProgramGraph
from ggml_nd.runtime.replays import Observers, Replayer, Series
from ggml_nd.runtime.workspace import Workspace


@dataclass(frozen=True)
class Entries:
    graphs: Sequence[ProgramGraph]
    examples: Series = ()  # on which activations are measured, as on the samples
    state: StateLayout = field(default_factory=StateLayout)
    capacity: int = 0  # that the examples need
    keys: Mapping[str, Any] = field(default_factory=dict)  # for the weights' file, such as a vocabulary
    samples: Sequence[Series] = ()  # real inputs, by which weights are quantized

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

    def replayer(self, models: Mapping[str, Model]) -> Replayer:
        return Replayer(self.graphs, self.state, models, self.capacity)

    def in_half_range(self, models: Mapping[str, Model]) -> dict[str, Model]:
        """The models, with those operands of products scaled down that come near f16's limit on the examples."""
        operands = {name: operands_in(model) for name, model in models.items()}
        if not (self.examples or self.samples) or not any(operands.values()):
            return dict(models)
        peaks, replayer = dict[Node, float](), self.replayer(models)

        def note(node: Node, values: Array) -> None:
            peaks[node] = max(largest_finite(values), peaks.get(node, 0.0))

        def observers_of(name: str) -> Observers:
            return {x: partial(note, x) for x in operands[name] if x not in peaks or x not in models[name].weights}

        for series in (self.examples, *self.samples):
            replayer.observe(series, observers_of)
        return {name: with_operands_in_range(model, peaks) for name, model in models.items()}
