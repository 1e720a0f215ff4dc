"""What ggml's GPU backends accept and then abort on, or get wrong, and in which versions. Read from ggml's source."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ggml_nd.calls.faults import FAULTS, Version
from ggml_nd.calls.node import Node, ggml_op
from ggml_nd.shapes.size import numbers

_INT_MAX = 2**31 - 1
_CUDA_TILED_ROW, _CUDA_TILED_BATCH = 2_097_088, 524_272
WIDE_PERMUTE_VERSION = (1, 0, 0)


@dataclass(frozen=True)
class Hazard:
    backend: str  # "" for all
    effect: str
    fixed_in: Version | None = None
    is_fatal: bool = True  # otherwise the backend says no, and ggml's scheduler can fall back to the CPU
    devices: tuple[str, ...] = ()  # as in a Fault

    def __str__(self) -> str:
        versions = f"ggml before {'.'.join(map(str, self.fixed_in))}" if self.fixed_in else "ggml through 1.0.0"
        return f"{self.backend or 'Every backend'}, {versions}: {self.effect}"

    def affects(self, backend: str, version: Version, description: str = "") -> bool:
        is_on_device = not self.devices or any(part in description for part in self.devices)
        return self.backend in ("", backend) and is_on_device and (self.fixed_in is None or version < self.fixed_in)


def parse_version(text: str) -> Version:
    return tuple(int(part) for part in re.findall(r"\d+", text)[:3])


def backend_of(registry_name: str) -> str:
    """HIP and MUSA compile CUDA's kernels."""
    return {"ROCm": "CUDA", "HIP": "CUDA", "MUSA": "CUDA", "MTL": "Metal"}.get(registry_name, registry_name)


def hazards(node: Node) -> Iterator[Hazard]:
    if node.op == "cont":
        yield from _copy_hazards(node)
    if not node.is_known:
        return
    if node.op == "permute" and max(*numbers(node.ne), node.dtype.byte_count(max(numbers(node.nb)))) > _INT_MAX:
        yield Hazard("", "ggml_permute silently truncates strides of 2 GiB or more", WIDE_PERMUTE_VERSION)
    for fault in (fault for fault in FAULTS if fault.may_meet(node)):
        if fault.cured_by and all(name in os.environ for name in fault.cured_by):
            continue
        yield Hazard(fault.backend, f"ggml_{ggml_op(node)} {fault.effect}", fault.fixed_in, devices=fault.devices)


def _copy_hazards(node: Node) -> Iterator[Hazard]:
    if not node.sources[0].is_contiguous:
        yield from _type_hazards(node)
    elif node.dtype.name in ("i64", "f64"):
        yield Hazard("Vulkan", f"claims to copy {node.dtype.name} and then aborts")
    if not node.is_known:
        return
    ne = numbers(node.ne)
    if node.dtype.byte_count(ne[0] * ne[1] * ne[2] * ne[3]) > _INT_MAX:
        yield Hazard("CUDA", "a copy of more than 2 GiB aborts", (0, 9, 6))
        yield Hazard("SYCL", "strides of 2 GiB or more overflow")
    strides = node.sources[0].nb
    if strides[1] == 1 and ne[3] == 1 and strides[2] == ne[0] * ne[1] and not node.sources[0].is_contiguous:
        if ne[0] > _CUDA_TILED_ROW or ne[2] > _CUDA_TILED_BATCH:
            limits = f"ne[0] = {_CUDA_TILED_ROW:,} or ne[2] = {_CUDA_TILED_BATCH:,}"
            yield Hazard("CUDA", f"a tiled transpose above {limits} aborts (since November 2025)", (0, 15, 3))
        if ne[2] > 1:
            yield Hazard("CUDA", "a batched tiled transpose has a data race (since November 2025)", (0, 9, 8))


def _type_hazards(node: Node) -> Iterator[Hazard]:
    name = node.dtype.name
    aborts, refused = f"claims to copy {name} and then aborts", f"has no copy for {name}"
    if name in ("f32", "f16"):
        return
    if name == "i32":
        yield Hazard("CUDA", "has no strided copy for i32", (0, 9, 5))
    elif name == "bf16":
        yield Hazard("Metal", "copies bf16 only on devices with bfloat", is_fatal=False)
    else:
        yield Hazard("CUDA", aborts, (1, 0, 0) if name == "i16" else None)
        yield Hazard("Metal", refused, is_fatal=False)
        if name in ("i64", "f64"):
            yield Hazard("Vulkan", aborts)
        elif name != "i16":
            yield Hazard("Vulkan", refused, is_fatal=False)
