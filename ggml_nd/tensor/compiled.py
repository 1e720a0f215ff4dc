"""A program: built once, and run on new inputs or printed as C."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ggml_nd.emit.c import to_c
from ggml_nd.emit.listing import Function
from ggml_nd.errors import GgmlNdError
from ggml_nd.graph import program
from ggml_nd.graph.node import Node, count_copies, in_order
from ggml_nd.graph.rules import bound
from ggml_nd.graph.spelling import sizes_used
from ggml_nd.notation.sizes import checked_sizes
from ggml_nd.runtime.graph import Graph
from ggml_nd.runtime.memory import Array, DeviceTensor, allocate, as_array
from ggml_nd.shapes.orders import shape_of
from ggml_nd.shapes.size import Size, names_in, numbers, substitute, symbol
from ggml_nd.tensor.tensor import Tensor
from ggml_nd.tensor.workspace import Workspace

_GRAPHS_KEPT = 2


class Program:
    """Call it with one array for each input. Get one from `Context.compile`."""

    def __init__(self, space: Workspace, inputs: Sequence[Tensor], outputs: Sequence[Tensor], is_single: bool) -> None:
        self._space, self._inputs, self._outputs, self._is_single = space, inputs, outputs, is_single
        sources = tuple(tensor._raw.node for tensor in inputs)
        results = tuple(space.gatherer.contiguous(tensor._placed) for tensor in outputs)
        nodes = in_order(results)
        self._constants = [node for node in nodes if node.op == "leaf" and node not in sources]
        for node in self._constants:
            if node not in space.arrays and node not in space.wrapped:
                raise GgmlNdError(f"the outputs depend on the input {space.names[node]}, which is not among the inputs")

        shapes = tuple(tensor._raw.shape for tensor in inputs)
        sizes: list[Size] = [size for shape in shapes for size in shape]
        names = names_in([*sizes, *(size for node in nodes for size in sizes_used(node))])
        # The context may hold other programs, whose conditions speak of other names.
        conditions = [c for c in space.assumptions.conditions if set(names_in([c.left, c.right])) <= set(names)]
        conditions += dict.fromkeys(limit for tensor in outputs for limit in tensor._bounds)
        names = names_in([*map(symbol, names), *(side for c in conditions for side in (c.left, c.right))])
        self._single_values = {n: space.arrays[n].item() for n in self._constants if n in space.arrays and n.count == 1}
        self._calls = program.Program(sources, results, shapes, tuple(names), tuple(conditions))
        self._instance = lru_cache(_GRAPHS_KEPT)(self._build)

    @property
    def copies(self) -> int:
        """How many of its calls only move data."""
        return count_copies(self._calls.outputs)

    def _build(self, values: tuple[tuple[str, int], ...]) -> tuple[Graph, list[Array | DeviceTensor], list[Node]]:
        backend, calls = self._space.backend, self._calls
        nodes = [*calls.inputs, *calls.outputs]
        nodes = bound(nodes, dict(values), {}) if values else nodes
        sources, results = nodes[: len(calls.inputs)], nodes[len(calls.inputs) :]
        places: list[Array | DeviceTensor] = [
            allocate(node.dtype.carrier_shape(numbers(shape_of(node.ne))), node.dtype.carrier)
            if backend.device.is_cpu
            else DeviceTensor(backend, node)
            for node in sources
        ]
        return self._space.graph(results, dict(zip(sources, places))), places, results

    def __call__(self, *arrays: Any, sizes: Mapping[str, int] | None = None) -> Any:
        """One array, or a tuple if `compile` was given a sequence. `sizes` gives those that no input's shape shows."""
        self._space.require_open()
        if len(arrays) != len(self._inputs):
            raise GgmlNdError(f"the program takes {len(self._inputs)} arrays, not {len(arrays)}")
        data = [as_array(array) for array in arrays]
        for array, tensor in zip(data, self._inputs):
            if array.dtype != tensor._carrier:
                raise GgmlNdError(f"the input of shape {tensor.shape} takes {tensor._carrier}, not {array.dtype}")
        shapes = [node.dtype.element_shape(array) for node, array in zip(self._calls.inputs, data)]
        values = self._calls.sizes_for(shapes, checked_sizes(sizes))
        graph, places, results = self._instance(tuple(values.items()))
        for place, array in zip(places, data):
            if isinstance(place, DeviceTensor):
                place.write(array)
            else:
                np.copyto(place.view(array.dtype).reshape(array.shape), array)
        graph.compute()
        found = []
        for node, tensor in zip(results, self._outputs):
            shape = numbers(substitute(size, values) for size in tensor._raw.shape)
            found.append(graph.read(node, allocate(node.dtype.carrier_shape(shape), tensor._carrier)))
        if graph.borrows:  # memory for a caller's nodes, which another graph may need next
            graph.release()
            self._instance.cache_clear()
        return found[0] if self._is_single else tuple(found)

    def to_c(self, name: str = "forward") -> str:
        """One function of the inputs, then each constant that the program uses, then the sizes it cannot read."""
        calls, names = self._calls, self._space.names
        inputs = (*calls.inputs, *self._constants)
        labels = [names.get(node) or f"c{index}" for index, node in enumerate(inputs, -len(calls.inputs))]
        title = [f"{label}: {node.dtype.name} {shape}" for label, node, shape in zip(labels, inputs, calls.shapes)]
        for label, node in zip(labels[len(calls.inputs) :], self._constants):
            value = f", holding {self._single_values[node]}" if node in self._single_values else ""
            title.append(f"{label}: {node.dtype.name} constant with ne = {list(node.ne)}{value}")
        everything = program.Program(inputs, calls.outputs, calls.shapes, calls.names, calls.conditions)
        return to_c(Function(everything, name, "\n".join(title), labels))
