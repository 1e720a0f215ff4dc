"""A lowered graph, run on arrays."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from ggml_nd.calls.builders import bound, call
from ggml_nd.calls.call_list import CallList
from ggml_nd.calls.model import Model
from ggml_nd.calls.node import Node
from ggml_nd.compiler.ir.ops.leaves import Input, leaves_in
from ggml_nd.compiler.ir.value import Value
from ggml_nd.compiler.pipeline import lowered
from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime.graph import Graph, room_for
from ggml_nd.runtime.memory import Array, DeviceTensor, allocate
from ggml_nd.runtime.packs import Packs
from ggml_nd.runtime.workspace import Place, Workspace, as_stored, wrapped_in
from ggml_nd.shapes.conditions import sides_of
from ggml_nd.shapes.dtypes import dtype_of
from ggml_nd.shapes.size import Shape, names_in, numbers, substitute

_GRAPHS_KEPT = 2


class Output(NamedTuple):
    value: Value
    carrier: np.dtype[Any]  # bools and integers that were computed lie in the graph as f32


class _Built(NamedTuple):
    graph: Graph
    inputs: list[Array | DeviceTensor]
    outputs: list[Node]
    shapes: list[tuple[int, ...]]  # of the outputs


def calls_of(model: Model, inputs: Sequence[Node], shapes: Sequence[Shape]) -> CallList:
    """With every call inlined. Open sizes are named in the order in which they are first met."""
    unnamed = CallList(tuple(inputs), (*model.outputs, *model.effects), tuple(shapes), (), model.conditions)
    names = names_in([*(size for shape in shapes for size in shape), *unnamed.sizes, *sides_of(model.conditions)])
    return CallList(unnamed.inputs, unnamed.outputs, unnamed.shapes, tuple(names), model.conditions)


def require_inputs(inputs: Sequence[Value], outputs: Sequence[Value], problem: str) -> None:
    given = set(inputs)
    for value in leaves_in(outputs, Input):
        if value not in given:
            raise GgmlNdError(problem.format(value.source.name))


class Runner:
    """Safe to call from several threads, which take turns."""

    def __init__(
        self,
        space: Workspace,
        inputs: Sequence[Value],
        outputs: Sequence[Output],
        model: Model | None = None,
        stored: Mapping[Node, tuple[Node, Array]] | None = None,
    ) -> None:
        """`stored` gives some of the model's weights as a file has them: with their type there, and their bytes."""
        self._space, self._inputs, self._outputs = space, inputs, outputs
        self._stored: Mapping[Node, tuple[Node, Place]] = stored or {}
        values = [output.value for output in outputs]
        self._leaves = [*inputs, *wrapped_in(values)]
        self.model = model or lowered(self._leaves, values, space.options)
        sources = [port.node for port in self.model.root.routine.inputs[: len(inputs)]]
        self.calls = calls_of(self.model, sources, [x.shape for x in inputs])
        calls = self.calls
        self._sizes_for = lru_cache(_GRAPHS_KEPT)(lambda shapes, given: calls.sizes_for(shapes, dict(given)))
        self.built: dict[tuple[tuple[str, int], ...], _Built] = {}
        self.room = -1  # the bytes up to which it keeps more graphs than the last few
        self._lock = threading.Lock()

    @cached_property
    def _places(self) -> dict[Node, Place]:
        return self._space.places_of(self.model, self._leaves, self._stored) | dict(self._stored.values())

    @cached_property
    def _packs(self) -> Packs:
        stored = {node: typed for node, (typed, _) in self._stored.items()}
        return Packs({stored.get(node, node) for node in self.model.weights})

    def with_leaves(self, leaves: Mapping[Node, tuple[Node, Array | DeviceTensor]]) -> Runner:
        """A runner with graphs of its own, for one session's state or for some weights in other types."""
        places, other = self._places, copy.copy(self)
        other._stored, other._places = {**self._stored, **leaves}, places | dict(leaves.values())
        other.built, other._lock = {}, threading.Lock()
        vars(other).pop("_packs", None)
        return other

    def _build(self, values: Mapping[str, int], observers: Mapping[Node, Callable[[Array], None]]) -> _Built:
        backend, count = self._space.backend, len(self._inputs)
        nodes = [*self.calls.inputs, *self.calls.outputs]
        made = {node: typed for node, (typed, _) in self._stored.items()}
        has_helpers = any(node.traits.is_helper for node in self.calls.nodes)
        nodes = bound(nodes, values, made) if values or made or has_helpers else nodes
        inputs: list[Array | DeviceTensor] = [
            room_for(node) if backend.device.is_cpu else DeviceTensor(backend, node) for node in nodes[:count]
        ]
        places = {**self._places, **dict(zip(nodes, inputs))}
        watched = {made.get(node, node): observer for node, observer in observers.items()}
        outputs, writes = nodes[count : count + len(self._outputs)], nodes[count + len(self._outputs) :]
        if writes:  # they come last, and what only shows a leaf is copied before they can change it
            outputs, kept = ([_owning(x) for x in own] for own in (outputs, (x.sources[0] for x in writes)))
            writes = [*kept, *(call("cpy", [x, write.sources[1]]) for x, write in zip(kept, writes))]
        shapes = [numbers(substitute(size, values) for size in x.value.shape) for x in self._outputs]
        return _Built(self._space.graph([*outputs, *writes], places, watched, self._packs), inputs, outputs, shapes)

    def observe(
        self,
        arrays: Sequence[Array],
        sizes: Mapping[str, int] | None,
        observers: Mapping[Node, Callable[[Array], None]],
    ) -> None:
        """Runs once, and shows each observer the values of its contiguous node."""
        self.release()
        try:
            self(arrays, sizes, observers)
        finally:
            self.release()

    def __call__(
        self,
        arrays: Sequence[Array],
        sizes: Mapping[str, int] | None,
        observers: Mapping[Node, Callable[[Array], None]] | None = None,
    ) -> list[Array]:
        arrays = [as_stored(array, node.dtype) for array, node in zip(arrays, self.calls.inputs)]
        shapes = tuple(node.dtype.element_shape(array) for node, array in zip(self.calls.inputs, arrays))
        values = self._sizes_for(shapes, tuple((sizes or {}).items()))
        key = tuple(sorted(values.items()))
        with self._lock:
            built = self.built.pop(key, None) or self._build(values, observers or {})
            self.built[key] = built
            while (
                len(self.built) > _GRAPHS_KEPT and sum(x.graph.allocated_bytes for x in self.built.values()) > self.room
            ):
                del self.built[next(iter(self.built))]
            try:
                for place, array in zip(built.inputs, arrays):
                    if isinstance(place, DeviceTensor):
                        place.write(array)
                    else:
                        np.copyto(place.view(array.dtype).reshape(array.shape), array)
                built.graph.compute()
                return [_read(built.graph, *own) for own in zip(built.outputs, self._outputs, built.shapes)]
            finally:
                if built.graph.borrows:  # memory for a caller's nodes, which another graph may need next
                    self.release()

    def release(self) -> None:
        while self.built:
            self.built.popitem()[1].graph.release()


def _owning(node: Node) -> Node:
    return call("cont", [node]) if node.owner.is_leaf and node.count != 0 else node


def _read(graph: Graph, node: Node, output: Output, shape: tuple[int, ...]) -> Array:
    is_own = not node.dtype.numpy or node.dtype == dtype_of(output.carrier)
    array = graph.read(
        node, allocate(node.dtype.carrier_shape(shape), output.carrier if is_own else node.dtype.carrier)
    )
    return array.astype(output.carrier, copy=False)
