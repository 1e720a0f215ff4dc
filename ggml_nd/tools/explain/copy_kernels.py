"""What each backend does with a copy, in words."""

from __future__ import annotations

from ggml_nd.calls.concat_copies import is_concat_copy
from ggml_nd.calls.node import Node, in_order
from ggml_nd.planner.costs import as_numbers, cont_and_concat_times
from ggml_nd.planner.gpu_model import is_tiled
from ggml_nd.planner.rewrite import Rewrite

_SHORT_ROW_BYTES = 64
_WORTH_A_MENTION, _NOTICEABLE_NANOSECONDS = 1.25, 5000


def _is_tiled(target: str, view: Node) -> bool:
    return bool(is_tiled(target, *as_numbers(view))[0])


def concat_would_pay(rewrite: Rewrite) -> bool:
    """Whether a plan that may run on the CPU would be much faster there, even with no other change."""
    options = rewrite.options
    if options.target.name not in ("any", "cpu") or options.may_concat or options.native or rewrite.dtype.quantized:
        return False
    copies = [node for node in in_order([rewrite.result]) if node.op == "cont" and node.count != 0]
    times = [cont_and_concat_times(node.sources[0], options.threads) for node in copies]
    return sum(by_cont for by_cont, _ in times) > _WORTH_A_MENTION * sum(map(min, times)) + _NOTICEABLE_NANOSECONDS


def kernel_text(copy: Node, target: str) -> str:
    """For a `cont`."""
    view = copy.sources[0]
    if view.is_contiguous:
        return "one plain memcpy"
    row = view.ne[0]
    tiled = [name for name in ("CUDA", "Vulkan") if _is_tiled(name.lower(), view)]
    if is_concat_copy(copy):
        is_rows = view.nb[0] == 1
        return "ggml_concat " + ("deals whole rows to all threads" if is_rows else "moves single elements, in tiles")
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
