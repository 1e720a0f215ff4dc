"""Calls with their inputs, outputs and open sizes: what one printed function or one runnable graph holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ggml_nd.graph.node import Node, in_order
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.signature import bind
from ggml_nd.shapes.size import Shape


@dataclass(frozen=True)
class Program:
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    shapes: tuple[Shape, ...]  # of the inputs
    names: tuple[str, ...]
    conditions: tuple[Condition, ...]
    any_shape: bool = False  # the one input is reshaped first, so only its element count matters
    inferred: str = ""  # the size that follows from that count

    @cached_property
    def nodes(self) -> list[Node]:
        return in_order(self.outputs)

    def sizes_for(self, shapes: Sequence[Sequence[int]], given: Mapping[str, int] | None) -> dict[str, int]:
        return bind(self.shapes, shapes, self.conditions, self.names, given)
