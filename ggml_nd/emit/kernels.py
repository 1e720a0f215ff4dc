"""What each backend does with a copy, in words."""

from __future__ import annotations

import numpy as np

from ggml_nd.graph.node import Node
from ggml_nd.planner.gpu_model import is_tiled
from ggml_nd.shapes.size import Size
from ggml_nd.shapes.typical import typical

_SHORT_ROW_BYTES = 64


def _is_tiled(target: str, view: Node) -> bool:
    def column(sizes: tuple[Size, ...]) -> np.ndarray[tuple[int, ...], np.dtype[np.float64]]:
        return np.array([[float(min(typical(size), 2**300))] for size in sizes])

    element = view.dtype.block_bytes / view.dtype.block
    return bool(is_tiled(target, column(view.ne), column(view.nb), element)[0])


def kernel_text(copy: Node, target: str) -> str:
    """For a `cont`."""
    view = copy.sources[0]
    if view.is_contiguous:
        return "one plain memcpy"
    row = view.ne[0]
    tiled = [name for name in ("CUDA", "Vulkan") if _is_tiled(name.lower(), view)]
    if view.nb[0] != 1:
        what, cpu = "moves single elements, as the innermost axis moves", "slow on CPU"
    elif isinstance(row, int) and view.dtype.byte_count(row) < _SHORT_ROW_BYTES:
        what, cpu = f"moves short rows of {view.dtype.byte_count(row)} bytes", "middling on CPU"
    else:
        what, cpu = "moves whole rows", "fast"
    if target in ("any", "cpu"):
        return f"{what}: {cpu}" + (f", tiled on {' and '.join(tiled)}" if tiled else "")
    name = {"cuda": "CUDA", "vulkan": "Vulkan", "metal": "Metal"}[target]
    return f"{what}: {name}'s " + (
        "tiled transpose kernel" if name in tiled else "generic kernel, one thread per element"
    )
