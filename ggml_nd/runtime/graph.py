"""A computable ggml graph for a list of calls."""

from __future__ import annotations

import ctypes
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence

from ggml_nd.calls.node import Node, in_order
from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime.abi import head
from ggml_nd.runtime.building import (
    add_node,
    byte_count,
    context_bytes,
    describe,
    most_nodes,
    new_context,
    new_tensor,
    refuse_hazards,
)
from ggml_nd.runtime.devices import Backend
from ggml_nd.runtime.inspection import Inspection, inspections
from ggml_nd.runtime.library import bundled
from ggml_nd.runtime.memory import Array, DeviceTensor, allocate, require_memory
from ggml_nd.runtime.packs import Packs
from ggml_nd.runtime.probe import require_safe
from ggml_nd.shapes.dtypes import F32
from ggml_nd.shapes.orders import shape_of
from ggml_nd.shapes.size import numbers
from ggml_nd.traversal import postorder


def room_for(node: Node) -> Array:
    return allocate(node.dtype.carrier_shape(numbers(shape_of(node.ne))), node.dtype.carrier)


def upstream(tensors: Iterable[int]) -> list[int]:
    """These ggml tensors and all that they are computed from."""
    return postorder(tensors, lambda tensor: [source for source in head(tensor).src if source])


class Graph:
    """Calls with known sizes, ready to compute.

    `existing` gives the ggml tensors of some leaves. `memory` gives, on the CPU, the arrays that the other leaves and
    any chosen results live in. ggml's graph allocator places the rest, and reuses what is no longer needed.
    `observers` get the values of some contiguous nodes, as soon as those are computed. With `packs`, the kernels of
    ggml_nd.h take over nodes, and unless some are observed they fuse them.
    """

    def __init__(
        self,
        backend: Backend,
        outputs: Sequence[Node],
        existing: Mapping[Node, int],
        memory: Mapping[Node, Array],
        packs: Packs | None = None,
        observers: Mapping[Node, Callable[[Array], None]] | None = None,
    ) -> None:
        lib = self._lib = backend.lib
        self._backend, self._keep_alive = backend, [packs, *memory.values()]
        # ggml's allocator aborts on some graphs with empty tensors. By our rules, only empty results depend on those.
        outputs = [output for output in outputs if output.count != 0]
        self.nodes = in_order(outputs)
        refuse_hazards(lib, backend.device.backend, self.nodes, backend.device.description)
        require_safe(self.nodes)
        given = {node: existing[node] for node in self.nodes if node in existing}
        # A tensor in a backend's buffer is taken as it stands: its allocator may have reused what it came from.
        settled = {node: tensor for node, tensor in given.items() if head(tensor).buffer and head(tensor).src[0]}
        foreign = upstream(tensor for node, tensor in given.items() if node not in settled)
        if any(not head(tensor).data and not head(tensor).src[0] and describe(tensor).count for tensor in foreign):
            raise GgmlNdError("it depends on a ggml tensor that has no memory yet")
        capacity = len(self.nodes) + most_nodes(self.nodes) + len(foreign) + 1
        size = context_bytes(lib, self.nodes, with_data=False) + lib.ggml_graph_overhead_custom(capacity, False)
        fuses = packs is not None and not observers and not foreign and lib is bundled()
        ctx, self._metadata = new_context(lib, size + (Packs.context_bytes(len(self.nodes)) if fuses else 0))
        weakref.finalize(self, lib.ggml_free, ctx).atexit = False

        self._graph = lib.ggml_new_graph_custom(ctx, capacity, False)
        self.tensors = dict(existing)
        stops: dict[int, list[Inspection]] = {}  # by the number of ggml nodes that run first
        for node in self.nodes:
            before = lib.ggml_graph_n_nodes(self._graph) if node.note else 0
            if not node.is_leaf:
                add_node(lib, ctx, node, self.tensors)
                self._require_support(node)
            elif node not in existing or node in settled:
                self.tensors[node] = new_tensor(lib, ctx, node)
            if node in settled:
                ours, theirs = head(self.tensors[node]), head(settled[node])
                ours.nb, ours.data, ours.buffer = theirs.nb, theirs.data, theirs.buffer
            if node in memory:  # now, since a view takes its pointer when it is made
                head(self.tensors[node]).data = memory[node].ctypes.data
            # One by one, because ggml walks the graph by recursion.
            lib.ggml_build_forward_expand(self._graph, self.tensors[node])
            observed = [Inspection(node, observers[node])] if observers and node in observers and node.count else []
            for inspection in (*inspections(node), *observed):
                is_after = inspection.node is node
                stops.setdefault(lib.ggml_graph_n_nodes(self._graph) if is_after else before, []).append(inspection)
        if packs and fuses:
            stops = self._fuse(ctx, packs, outputs, stops)
        elif packs and not foreign:
            backend.accelerate(self._graph, exact=False)
        self._stages = self._cut(stops) if stops else [(self._graph, [])]

        # A caller's tensors that have no memory get some only until this graph is released.
        unplaced = [tensor for tensor in foreign if not head(tensor).data]
        self.borrows = bool(unplaced)
        saved = [(tensor, head(tensor).buffer, head(tensor).flags) for tensor in unplaced]
        self._allocator = lib.ggml_gallocr_new(lib.ggml_backend_get_default_buffer_type(backend.handle))
        self.release = weakref.finalize(self, _release, lib.ggml_gallocr_free, self._allocator, saved)
        self.release.atexit = False
        try:
            if outputs:
                self._allocate(outputs, unplaced)
        except GgmlNdError:
            self.release()
            raise

    def _fuse(
        self, ctx: int, packs: Packs, outputs: Sequence[Node], stops: Mapping[int, list[Inspection]]
    ) -> dict[int, list[Inspection]]:
        """Keeps what is read or looked at. It returns the stops, counted in the nodes that are left."""
        lib = self._lib
        inspected = (x.node for found in stops.values() for x in found if x.node.dtype == F32)
        for tensor in (self.tensors[node] for node in (*outputs, *inspected) if not node.owner.is_leaf):
            lib.ggml_set_output(tensor)
            lib.ggml_set_output(head(tensor).view_src or tensor)
        before = [lib.ggml_graph_node(self._graph, place) for place in range(max(stops, default=0))]
        packs.fuse(ctx, self._graph, self.tensors)
        left = {lib.ggml_graph_node(self._graph, place) for place in range(lib.ggml_graph_n_nodes(self._graph))}
        counts, moved = [0, *itertools.accumulate(x in left for x in before)], dict[int, list[Inspection]]()
        for place, found in stops.items():
            moved.setdefault(counts[place], []).extend(found)
        return moved

    def _cut(self, stops: Mapping[int, list[Inspection]]) -> list[tuple[int | None, list[Inspection]]]:
        """Runs of the graph's nodes, each with what is looked at after it."""
        lib = self._lib
        ends = sorted({*stops, lib.ggml_graph_n_nodes(self._graph)})
        spans = [range(start, end) for start, end in zip([0, *ends], ends)]
        size = sum(lib.ggml_graph_overhead_custom(len(span) + 1, False) for span in spans)
        ctx, self._stage_metadata = new_context(lib, size)
        weakref.finalize(self, lib.ggml_free, ctx).atexit = False
        stages: list[tuple[int | None, list[Inspection]]] = []
        for span in spans:
            stage = lib.ggml_new_graph_custom(ctx, len(span) + 1, False)
            for place in span:
                lib.ggml_graph_add_node(stage, lib.ggml_graph_node(self._graph, place))
            stages.append((stage if span else None, stops.get(span.stop, [])))
        return stages

    def _require_support(self, node: Node) -> None:
        device = self._backend.device
        if device.is_cpu or node.is_view:
            return
        # Vulkan accepts a copy of a quantized view, and ignores its offset.
        if node.dtype.quantized or not self._lib.ggml_backend_supports_op(self._backend.handle, self.tensors[node]):
            kinds = " and ".join(source.dtype.name for source in node.sources)
            raise GgmlNdError(f"{device.name} has no ggml_{node.op} for {kinds} of shape {shape_of(node.ne)}")

    def _allocate(self, outputs: Sequence[Node], unplaced: Sequence[int]) -> None:
        lib, device = self._lib, self._backend.device
        if device.is_cpu:
            require_memory(max(byte_count(node) for node in self.nodes))
        for output in outputs:
            # Old versions protect only the tensor that is marked, not the one whose memory it views.
            if not output.owner.is_leaf or self.tensors[output.owner] in unplaced:
                lib.ggml_set_output(head(self.tensors[output]).view_src or self.tensors[output])
        if not lib.ggml_gallocr_reserve(self._allocator, self._graph):
            raise GgmlNdError(f"not enough memory on {device.name} for this graph")
        if device.is_cpu:
            require_memory(self.allocated_bytes)
        if not lib.ggml_gallocr_alloc_graph(self._allocator, self._graph):
            raise GgmlNdError(f"not enough memory on {device.name} for this graph")

    @property
    def allocated_bytes(self) -> int:
        return int(self._lib.ggml_gallocr_get_buffer_size(self._allocator, 0))

    def compute(self) -> None:
        for stage, found in self._stages if self.nodes else ():
            if stage is not None:
                self._backend.compute(stage)
            for inspection in found:
                node = inspection.node
                inspection.look_at(self.read(node, allocate(numbers([node.count]), node.dtype.carrier)))

    def read(self, node: Node, into: Array) -> Array:
        """Copies out a contiguous result."""
        if size := byte_count(node):
            if self._backend.device.is_cpu:
                ctypes.memmove(into.ctypes.data, head(self.tensors[node]).data, size)
            else:
                self._lib.ggml_backend_tensor_get(self.tensors[node], into.ctypes.data, 0, size)
        return into


def _release(free: Callable[[int], None], allocator: int, saved: Sequence[tuple[int, int | None, int]]) -> None:
    for tensor, buffer, flags in saved:
        fields = head(tensor)
        fields.data, fields.buffer, fields.flags = None, buffer, flags
    free(allocator)


def compute_once(backend: Backend, outputs: Sequence[Node], arrays: Mapping[Node, Array]) -> list[Array]:
    """The values of contiguous outputs, given those of the leaves. Nothing stays allocated afterwards."""
    on_device = {} if backend.device.is_cpu else {node: DeviceTensor(backend, node) for node in arrays}
    for node, tensor in on_device.items():
        tensor.write(arrays[node])
    existing = {node: tensor.tensor for node, tensor in on_device.items()}
    graph = Graph(backend, outputs, existing, {} if on_device else arrays)
    try:
        graph.compute()
        return [graph.read(node, room_for(node)) for node in outputs]
    finally:
        graph.release()
