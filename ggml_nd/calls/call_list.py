"""Calls with their inputs, outputs and open sizes: what one printed function or one runnable graph holds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ggml_nd.calls.arguments import sizes_used
from ggml_nd.calls.node import Node, in_order
from ggml_nd.shapes.conditions import Condition, sides_of
from ggml_nd.shapes.signature import bind
from ggml_nd.shapes.size import Shape, Size, signed_names


@dataclass(frozen=True)
class CallList:
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    shapes: tuple[Shape, ...]  # of the inputs
    names: tuple[str, ...]
    conditions: tuple[Condition, ...]
    any_shape: bool = False  # the one input is reshaped first, so only its element count matters
    inferred: str = ""  # the size that follows from that count
    passed: tuple[str, ...] = ()  # sizes that are parameters even if they could be read

    @cached_property
    def nodes(self) -> list[Node]:
        return in_order(self.outputs)

    @cached_property
    def readers(self) -> Mapping[Node, list[Node]]:
        found = defaultdict[Node, list[Node]](list)
        for node in self.nodes:
            for source in node.sources:
                found[source].append(node)
        return found

    @cached_property
    def sizes(self) -> list[Size]:
        """Those that its calls take."""
        return [size for node in self.nodes for size in sizes_used(node)]

    @cached_property
    def signed(self) -> list[str]:
        """The names that may be negative."""
        return signed_names(
            [*(size for shape in self.shapes for size in shape), *self.sizes, *sides_of(self.conditions)]
        )

    def sizes_for(self, shapes: Sequence[Sequence[int]], given: Mapping[str, int] | None) -> dict[str, int]:
        return bind(self.shapes, shapes, self.conditions, self.names, given, self.signed)
