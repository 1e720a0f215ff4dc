"""What the tensors of one context share: the device, the assumptions on sizes, and the data behind the leaves."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ggml_nd.errors import GgmlNdError
from ggml_nd.graph.node import Node, in_order, leaf
from ggml_nd.graph.rules import call, need_whole_blocks
from ggml_nd.planner.gather import Gatherer
from ggml_nd.planner.options import Options
from ggml_nd.planner.placed import Placed, is_run
from ggml_nd.runtime.devices import Backend
from ggml_nd.runtime.graph import Graph, has_kernel
from ggml_nd.runtime.memory import Array, DeviceTensor
from ggml_nd.shapes.collapse import Factor
from ggml_nd.shapes.conditions import Assumptions
from ggml_nd.shapes.dtypes import BF16, F16, F32, DType
from ggml_nd.shapes.moves import Broadcast, Move, Reshape, map_sizes
from ggml_nd.shapes.orders import stored_ne
from ggml_nd.shapes.size import Shape, Size

_VIEW_ALIGNMENT = 256  # the most that Vulkan lets a device ask for


def _copying_call(backend: Backend, op: str, sources: Sequence[Node], arguments: Any) -> Node:
    """A concat or a repeat. Older GPU backends have those for 4-byte types only, so others go through f32 there."""
    node, dtype = call(op, sources, arguments), sources[0].dtype
    if dtype not in (F16, BF16):
        return node
    single = leaf(dtype, (1, 1, 1, 1))
    if has_kernel(backend, call(op, [single] * len(sources), single.ne if op == "repeat" else 0)):
        return node
    wide = [call("cast", [x if x.is_contiguous else call("cont", [x])], F32) for x in sources]
    return call("cast", [call(op, wide, arguments)], dtype)


class Workspace:
    def __init__(self, backend: Backend, options: Options) -> None:
        self.backend, self.is_open = backend, True
        self.is_lib_chosen = False
        self.assumptions = Assumptions()
        self.copying_call = partial(_copying_call, backend)
        self.gatherer = Gatherer(options, self.copying_call)
        self.arrays = weakref.WeakKeyDictionary[Node, Array]()
        self.wrapped = weakref.WeakKeyDictionary[Node, int]()
        self.names = weakref.WeakKeyDictionary[Node, str]()
        self._uploaded = weakref.WeakKeyDictionary[Node, DeviceTensor]()
        self.lent: list[DeviceTensor] = []  # to a caller's graph
        self.fills = weakref.WeakSet[Node]()  # constants that the user never saw

    def require_open(self) -> None:
        if not self.is_open:
            raise GgmlNdError("this tensor's context is closed; take numpy() inside the with block")

    def close(self) -> None:
        self.is_open = False
        for table in (self.arrays, self.wrapped, self._uploaded):
            table.clear()

    def placeholder(self, shape: Shape, dtype: DType) -> Placed:
        need_whole_blocks(dtype, stored_ne(shape)[:1])
        return Placed.whole(leaf(dtype, stored_ne(shape)), shape)

    def constant(self, array: Array, dtype: DType) -> Placed:
        """The array must be contiguous, and never change."""
        tensor = self.placeholder(dtype.element_shape(array), dtype)
        self.arrays[tensor.node] = array
        return tensor

    def filled(self, element: Array, dtype: DType, shape: Shape) -> Placed:
        single = self.constant(np.array(element), dtype)
        self.fills.add(single.node)
        return self.moved(single, Reshape((1,) * len(shape)), Broadcast(shape))

    def moved(self, tensor: Placed, *moves: Move) -> Placed:
        if self.assumptions.conditions:
            simplify = self.assumptions.simplify
            tensor, moves = tensor.map_sizes(simplify), tuple(map_sizes(move, simplify) for move in moves)
        return self.gatherer.moved(tensor, moves)

    def dense(self, tensor: Placed, ne: Sequence[Size] | None = None) -> Node:
        """A contiguous operand."""
        node = self.gatherer.contiguous(tensor, ne)
        return node if self._may_read(tensor) or node.owner is not tensor.node.owner else call("cont", [node])

    def rows(self, tensor: Placed, shape: Shape) -> Node | None:
        """A view with up to four axes and contiguous rows, if that takes no copy."""
        regrouped = tensor.moved(Reshape(shape))
        # Vulkan's ggml_mul_mat silently ignores some strides between batches.
        is_safe = self.backend.device.is_cpu or (is_run(tensor.layout.factors) and self._may_read(tensor))
        if regrouped is None or not is_safe or any(len(axis) > 1 for axis in regrouped.layout.axes):
            return None
        factors = [axis[0] if axis else Factor(1, 0) for axis in regrouped.layout.axes]
        return regrouped.view(factors) if factors[-1].size == 1 or factors[-1].stride == 1 else None

    def _may_read(self, tensor: Placed) -> bool:
        """Vulkan aborts in most ops when a view starts at an unaligned offset."""
        offset, dtype = tensor.layout.offset, tensor.node.dtype
        is_aligned = isinstance(offset, int) and offset * dtype.block_bytes % (_VIEW_ALIGNMENT * dtype.block) == 0
        return self.backend.device.is_cpu or is_aligned

    def uploaded(self, node: Node) -> DeviceTensor:
        if node not in self._uploaded:
            self._uploaded[node] = DeviceTensor(self.backend, node)
            self._uploaded[node].write(self.arrays[node])
        return self._uploaded[node]

    def graph(self, outputs: Sequence[Node], inputs: Mapping[Node, Array | DeviceTensor]) -> Graph:
        existing, memory = {}, {}
        for node in (node for node in in_order(outputs) if node.op == "leaf"):
            place = inputs[node] if node in inputs else self.arrays.get(node)
            if node in self.wrapped:
                existing[node] = self.wrapped[node]
            elif place is None:
                raise GgmlNdError(f"the input {self.names.get(node, '')} has no value here; pass it to compile()")
            elif isinstance(place, DeviceTensor):
                existing[node] = place.tensor
            elif self.backend.device.is_cpu:
                memory[node] = place
            else:
                existing[node] = self.uploaded(node).tensor
        return Graph(self.backend, outputs, existing, memory)
