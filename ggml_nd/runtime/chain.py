"""A plan's single chain of calls, run on an array."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ggml_nd.calls.builders import bound, call
from ggml_nd.calls.concat_copies import real_calls
from ggml_nd.calls.node import Node, in_order
from ggml_nd.planner.rewrite import Rewrite
from ggml_nd.runtime.building import byte_count
from ggml_nd.runtime.devices import Backend
from ggml_nd.runtime.graph import Graph
from ggml_nd.runtime.memory import Array, DeviceTensor, allocate, require_memory, viewed
from ggml_nd.shapes.size import numbers, substitute

_BYTE = np.dtype(np.uint8)
Buffers = dict[tuple[int, int], Array]  # by a turn's parity, and size


class Chain:
    """The graph from `source` to `result` on one input. On the CPU its copies take turns in two buffers.

    Chains that race share those through `buffers`, since where memory lies changes a copy's speed by a tenth.
    """

    def __init__(
        self, backend: Backend, source: Node, result: Node, array: Array, buffers: Buffers | None = None
    ) -> None:
        if not result.is_contiguous or (result.is_view and result.owner is source):
            result = call("cont", [result])
        result = real_calls([result])[result]
        self._result, self._output = result, None
        if not backend.device.is_cpu:
            self._input = DeviceTensor(backend, source)
            self._input.write(array)
            self.graph = Graph(backend, [result], {source: self._input.tensor}, {})
            return

        # Counted from the end, so that the last copy lands in the output. A strided input is one more to place.
        turns = [node for node in reversed(in_order([result])) if not node.is_view]
        is_usable = array.flags.c_contiguous and result is not source
        turns = turns[:-1] if is_usable else turns
        sizes = [max(map(byte_count, turns[parity::2]), default=0) for parity in (0, 1)]
        require_memory(array.nbytes + sum(sizes))
        buffers = {} if buffers is None else buffers
        for parity, size in enumerate(sizes):
            if (parity, size) not in buffers:
                buffers[parity, size] = allocate((size,), _BYTE)
        own = [buffers[parity, size] for parity, size in enumerate(sizes)]
        memory = {source: array} | {node: own[turn % 2] for turn, node in enumerate(turns)}
        if not is_usable:
            memory[source][: array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        if sizes[0] == byte_count(result):
            self._output = own[0]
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
