"""A plan's single chain of calls: run on an array, added to a caller's graph, or raced against others."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ggml_nd.errors import GgmlNdError
from ggml_nd.graph.node import VIEWS, Node, in_order, needs_contiguous
from ggml_nd.graph.rules import bound, call, reshape
from ggml_nd.planner.lowering import Rewrite
from ggml_nd.runtime.abi import address_of, pointer_like
from ggml_nd.runtime.building import add_nodes, byte_count, describe
from ggml_nd.runtime.devices import Backend
from ggml_nd.runtime.graph import Graph
from ggml_nd.runtime.library import Library
from ggml_nd.runtime.memory import Array, DeviceTensor, allocate, require_memory, viewed
from ggml_nd.shapes.dtypes import DType
from ggml_nd.shapes.orders import shape_of
from ggml_nd.shapes.signature import bind
from ggml_nd.shapes.size import numbers, substitute

_BYTE = np.dtype(np.uint8)


class Chain:
    """The graph from `source` to `result` on one input. On the CPU its copies take turns in two buffers."""

    def __init__(self, backend: Backend, source: Node, result: Node, array: Array) -> None:
        if not result.is_contiguous or (result.op in VIEWS and result.owner is source):
            result = call("cont", [result])
        self._result, self._output = result, None
        if not backend.device.is_cpu:
            self._input = DeviceTensor(backend, source)
            self._input.write(array)
            self.graph = Graph(backend, [result], {source: self._input.tensor}, {})
            return

        # Counted from the end, so that the last copy lands in the output. A strided input is one more to place.
        turns = [node for node in reversed(in_order([result])) if node.op not in VIEWS]
        is_usable = array.flags.c_contiguous and result is not source
        turns = turns[:-1] if is_usable else turns
        sizes = [max(map(byte_count, turns[parity::2]), default=0) for parity in (0, 1)]
        require_memory(array.nbytes + sum(sizes))
        buffers = [allocate((size,), _BYTE) for size in sizes]
        memory = {source: array} | {node: buffers[turn % 2] for turn, node in enumerate(turns)}
        if not is_usable:
            memory[source][: array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        if sizes[0] == byte_count(result):
            self._output = buffers[0]
        self.graph = Graph(backend, [result], {}, memory)

    def run(self) -> Array:
        """The result's bytes."""
        self.graph.compute()
        if self._output is not None:
            return self._output
        return self.graph.read(self._result, allocate((byte_count(self._result),), _BYTE))


def prepare(
    rewrite: Rewrite, array: Array, backend: Backend, sizes: Mapping[str, int] | None
) -> tuple[Chain, tuple[int, ...]]:
    """The chain for this input, and the shape of the array that it gives."""
    values = rewrite.program.sizes_for([rewrite.dtype.element_shape(array)], sizes)
    source, result = rewrite.source, rewrite.result
    if values:
        source, result = bound([source, result], values, {})
    out_shape = numbers(substitute(size, values) for size in rewrite.request.out_shape)
    return Chain(backend, source, result, array), rewrite.dtype.carrier_shape(out_shape)


def run(rewrite: Rewrite, array: Array, backend: Backend, sizes: Mapping[str, int] | None) -> Array:
    chain, shape = prepare(rewrite, array, backend, sizes)
    return viewed(chain.run().view(array.dtype), shape)


def build(rewrite: Rewrite, lib: Library, ctx: Any, x: Any, sizes: Mapping[str, int] | None) -> Any:
    context, tensor = address_of(ctx, "ctx"), address_of(x, "x")
    given, program = describe(tensor), rewrite.program
    if _kind(given.dtype) != _kind(rewrite.dtype):
        raise GgmlNdError(f"the plan is for {rewrite.dtype.name}, but x is {given.dtype.name}")
    declared, actual = shape_of(rewrite.source.ne), numbers(shape_of(given.ne))
    is_regrouped = program.any_shape and given.count == rewrite.source.count
    values = bind([declared], [numbers(declared) if is_regrouped else actual], program.conditions, program.names, sizes)

    ne = tuple(substitute(size, values) for size in rewrite.source.ne)
    start = given
    if given.ne != ne or needs_contiguous(rewrite.source, program.nodes, program.outputs):
        start = reshape(given if given.is_contiguous else call("cont", [given]), ne)
    (result,) = bound([rewrite.result], values, {rewrite.source: start})
    tensors = {given: tensor}
    add_nodes(lib, context, in_order([result], [given]), tensors)
    return pointer_like(x, tensors[result])


def _kind(dtype: DType) -> DType | None:
    """One plan is right for every unquantized type."""
    return dtype if dtype.quantized else None


def median_seconds(
    contestants: Sequence[Callable[[], object]], budget: float, least_rounds: int = 5, warm: bool = False
) -> list[float]:
    """Runs them in turn, so that a machine's changing speed hits all alike.

    With `warm`, each runs twice and the second counts, so that none inherits the caches as another left them.
    """
    times: list[list[float]] = [[] for _ in contestants]
    for contestant in contestants:
        contestant()
    deadline = time.perf_counter() + budget
    while len(times[0]) < least_rounds or time.perf_counter() < deadline:
        for contestant, samples in zip(contestants, times):
            if warm:
                contestant()
            start = time.perf_counter()
            contestant()
            samples.append(time.perf_counter() - start)
    return [statistics.median(samples) for samples in times]
