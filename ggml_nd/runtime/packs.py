"""The weights of a native program, as ggml_nd_fuse packs them."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Collection, Mapping

from ggml_nd.calls.node import Node
from ggml_nd.runtime.library import bundled

_FUSED_NODE_TENSORS = 4  # what ggml_nd_fuse asks of a context for each node, in ggml_tensor_overhead()


class Packs:
    """One `struct ggml_nd_packs`, for graphs that read the same `weights` from the same memory."""

    def __init__(self, weights: Collection[Node]) -> None:
        self._weights, self._struct = weights, (ctypes.c_void_p * 2)()

    @staticmethod
    def context_bytes(n_nodes: int) -> int:
        return int(_FUSED_NODE_TENSORS * n_nodes * bundled().ggml_tensor_overhead())

    def fuse(self, ctx: int, graph: int, tensors: Mapping[Node, int]) -> None:
        lib, was_empty = bundled(), not self._struct[0]
        for node in tensors.keys() & self._weights:
            lib.ggml_nd_host_mark_weight(tensors[node])
        lib.ggml_nd_host_fuse(ctx, graph, self._struct)
        if was_empty and self._struct[0]:
            weakref.finalize(self, lib.ggml_nd_host_free_packs, self._struct).atexit = False
