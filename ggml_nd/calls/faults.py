"""Sizes at which a GPU backend claims an op and then aborts or computes it wrongly, as read from ggml's source.

A lowering avoids them where it knows the sizes and has a cheap way round. A run in Python and a port's `main` both test
the rest against this table.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ggml_nd.calls.node import Node, ggml_op
from ggml_nd.calls.targets import CUDA, METAL, VULKAN
from ggml_nd.shapes.conditions import Condition, divides
from ggml_nd.shapes.size import Shape, Size, maximum

Version = tuple[int, ...]
_SIMD_GROUP, _MOST_THREADS = 32, 1024
MOST_EXPERT_ROWS = 48 * 1024 // 4  # CUDA keeps 4 bytes for each in shared memory, of which every device has 48 KB
# ggml's op for each of our names that a fault concerns.
GGML_OPS = {
    **{op: f"GGML_OP_{op.upper()}" for op in ("norm", "rms_norm", "l2_norm", "soft_max", "cumsum", "im2col")},
    **{op: f"GGML_OP_{op.upper()}" for op in ("mul_mat", "mul_mat_id", "flash_attn_ext")},
    "soft_max_ext": "GGML_OP_SOFT_MAX",
}


class Fault(NamedTuple):
    backend: str
    ops: tuple[str, ...]
    when: Callable[[Shape, Shape], Sequence[Condition]]  # all hold of the ne of the node and of its first operand
    effect: str
    fixed_in: Version | None = None
    devices: tuple[str, ...] = ()  # parts of the descriptions of those that have it, unless all do
    cured_by: tuple[str, ...] = ()  # variables of the environment, if all are set

    def may_meet(self, node: Node) -> bool:
        """With known sizes, whether the node does."""
        if ggml_op(node) not in self.ops:
            return False
        return all(test.truth() is not False for test in self.when(node.ne, node.sources[0].ne))


def _above(size: Size, limit: int) -> list[Condition]:
    return [Condition(limit + 1, "<=", size)]


def _outer_above(limit: int) -> Callable[[Shape, Shape], list[Condition]]:
    return lambda ne, _: _above(maximum(ne[2], ne[3]), limit)


def _drops_a_sum(threads: Size) -> list[Condition]:
    """The last SIMD group adds up the sums of all groups, so it needs a lane for each."""
    lanes = threads % _SIMD_GROUP
    return [
        Condition(threads + 1, "<=", _MOST_THREADS),
        Condition(1, "<=", lanes),
        Condition(lanes, "<=", threads // _SIMD_GROUP),
    ]


_NORMS, _SOFTMAX = ("norm", "rms_norm"), ("soft_max", "soft_max_ext")
_NO_MATRIX_CORES = ("GGML_VK_DISABLE_COOPMAT", "GGML_VK_DISABLE_COOPMAT2")
_PAST_GRID = f"aborts with ne[2] or ne[3] above {CUDA.outer_limit:,}"
METAL_NORM_FAULTS = tuple(
    Fault("Metal", _NORMS, when, "is wrong for rows of this length", (0, 20, 0))
    for when in (
        lambda ne, _: [divides(4, ne[0]), *_drops_a_sum(ne[0] // 4)],
        lambda ne, _: [Condition(1, "<=", ne[0] % 4), *_drops_a_sum(ne[0])],
    )
)
FAULTS = (
    Fault("CUDA", (*_SOFTMAX, "cumsum", "mul_mat"), _outer_above(CUDA.outer_limit), _PAST_GRID),
    Fault("CUDA", (*_NORMS, "l2_norm"), _outer_above(CUDA.outer_limit), _PAST_GRID, (1, 0, 0)),
    Fault("CUDA", _SOFTMAX, lambda ne, _: _above(ne[0], _SIMD_GROUP), "has a data race in rows above 32", (0, 18, 1)),
    Fault(
        "CUDA",
        ("im2col",),
        lambda ne, _: _above(ne[1], CUDA.image_limit),
        f"aborts on a result wider than {CUDA.image_limit:,}",
        (1, 0, 0),
    ),
    Fault(
        "CUDA",
        ("flash_attn_ext",),
        lambda _, q: _above(q[2] * q[3], CUDA.flash_batch),
        f"aborts above {CUDA.flash_batch:,} heads times batch",
    ),
    Fault(
        "CUDA",
        ("mul_mat_id",),
        lambda ne, _: _above(ne[2], MOST_EXPERT_ROWS),
        f"can abort above {MOST_EXPERT_ROWS:,} rows",
        (1, 0, 0),
    ),
    *METAL_NORM_FAULTS,
    Fault(
        "Metal",
        ("mul_mat",),
        _outer_above(METAL.product_batch),
        f"aborts with ne[2] or ne[3] above {METAL.product_batch:,}",
    ),
    Fault(
        "Metal",
        ("mul_mat", "mul_mat_id"),
        lambda _, a: [Condition(1, "<=", a[0] % _SIMD_GROUP)],
        "reads past rows that do not divide by 32 on M5 and later chips",
        (0, 21, 0),
        ("M5", "M6", "A19", "A20"),
    ),
    Fault(
        "Metal",
        ("flash_attn_ext",),
        lambda _, q: _above(q[1], METAL.flash_queries),
        f"aborts above {METAL.flash_queries:,} queries",
    ),
    Fault(
        "Metal",
        ("im2col",),
        lambda _, kernel: _above(kernel[0] * kernel[1], METAL.im2col_taps),
        f"aborts on a kernel of more than {METAL.im2col_taps:,} taps",
        (0, 14, 0),
    ),
    Fault(
        "Vulkan",
        ("mul_mat",),
        lambda ne, _: _above(maximum(ne[0], ne[1]), VULKAN.product_rows),
        f"aborts above {VULKAN.product_rows:,} rows",
        (1, 0, 0),
    ),
    Fault(
        "Vulkan",
        ("mul_mat", "mul_mat_id", "flash_attn_ext"),
        lambda *_: [],
        f"is wrong on Mesa's emulated matrix cores; set {' and '.join(_NO_MATRIX_CORES)} to 1",
        devices=("llvmpipe",),
        cured_by=_NO_MATRIX_CORES,
    ),
    Fault(
        "Vulkan",
        ("rms_norm",),
        lambda ne, _: _above(maximum(ne[1], maximum(ne[2], ne[3])), VULKAN.rms_limit),
        f"aborts with more than {VULKAN.rms_limit:,} in one of ne[1] to ne[3]",
    ),
)
