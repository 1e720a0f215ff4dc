"""A recorded run: any GGUF file of tensors in the order of their computation, read one tensor at a time."""

from __future__ import annotations

import math
import mmap
from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

import numpy as np
from gguf.constants import GGMLQuantizationType
from gguf.quants import dequantize

from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime.memory import Array
from ggml_nd.shapes.dtypes import BF16, BY_NAME, F32, DType
from ggml_nd.tools.diff.orders import margins_of
from ggml_nd.weights.model import read_model

_VERSION_KEY, _VERSION = "ggml_nd.run.version", 1
INPUT = "INPUT"
_MOST_MAPPED_BYTES = 1 << 27
_FILL = -9e3  # masks hide with numbers from here down, and each program has its own


def hidden_in(values: Array) -> Array:
    """Where a mask has filled the tensor. A few such numbers are outliers instead."""
    found: Array = values <= _FILL
    return found if found.mean() > 0.002 else values == -np.inf


def ordinary(values: Array) -> Array:
    """The values with 0 for a mask's fill and for what is not finite."""
    if values.min() > _FILL and values.max() < np.inf:
        return values
    return np.where(hidden_in(values) | ~np.isfinite(values), 0, values)


def moments_of(values: Array) -> Array:
    """Numbers that no order of the elements changes, and that differ by about as much as two tensors do."""
    x = values.astype(np.float64)
    positive = np.maximum(x, 0)
    return np.array([x.mean(), positive.mean(), *(math.sqrt(np.einsum("i,i", y, y) / x.size) for y in (x, positive))])


class Recorded(NamedTuple):
    place: int
    name: str
    op: str  # empty unless ggml_nd.h recorded it
    rounded_to: DType
    dtype: DType
    shape: tuple[int, ...]  # in PyTorch's order

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        about = ", ".join(filter(None, (self.op, f'"{self.name}"' * bool(self.name))))
        return f"node {self.place} ({about}, ne = {list(self.shape[::-1])})"


class RecordedRun:
    def __init__(self, path: str) -> None:
        model = read_model(path)
        self._stored, fields = list(model.tensors()), model.parts[0].fields
        if "ggml_nd.port.version" in fields or "general.quantization_version" in fields:
            raise GgmlNdError(f"{path} holds a model's weights, and diff needs the recording of a run")
        self.has_recorded_types = _VERSION_KEY in fields
        if self.has_recorded_types and fields[_VERSION_KEY].integers != (_VERSION,):
            raise GgmlNdError(f"{path} was recorded by a later ggml-nd")
        self.nodes: list[Recorded] = []
        self._by_size = defaultdict[int, list[Recorded]](list)
        for place, (_, entry) in enumerate(self._stored):
            op, kind, name = (
                [*entry.name.split(" ", 3), "", "", ""][1:4] if self.has_recorded_types else ("", "", entry.name)
            )
            own = entry.dtype if entry.dtype.carrier.kind != "i" else F32
            self.nodes.append(Recorded(place, name, op, BY_NAME.get(kind.lower(), own), entry.dtype, entry.ne[::-1]))
            self._by_size[self.nodes[-1].size].append(self.nodes[-1])
        if not any(node.size for node in self.nodes):
            raise GgmlNdError(f"{path} holds no tensors, so nothing was recorded")
        self._mapped_bytes = 0
        self._moments: dict[int, Array] = {}
        self._margins: dict[int, dict[int, Array]] = {}

    def values(self, node: Recorded, places: Array | slice = slice(None)) -> Array:
        """Flat, in f32."""
        part, entry = self._stored[node.place]
        data = np.frombuffer(part.bytes_of(entry), entry.dtype.carrier)
        if entry.dtype.quantized or entry.dtype == BF16:
            data = dequantize(data.view(np.uint8), GGMLQuantizationType(entry.dtype.id)).ravel()
        found: Array = data[places].astype(np.float32)
        self._mapped_bytes += entry.byte_count
        if self._mapped_bytes > _MOST_MAPPED_BYTES:  # so that what was read does not stay in this process's memory
            self._mapped_bytes = 0
            part.data.madvise(mmap.MADV_DONTNEED)
        return found

    def of_size(self, size: int) -> tuple[list[Recorded], Array]:
        """The nodes with this many elements, and a row of moments for each."""
        nodes = self._by_size.get(size, [])
        if size not in self._moments:
            self._moments[size] = np.array([moments_of(ordinary(self.values(x))) for x in nodes]).reshape(-1, 4)
        return nodes, self._moments[size]

    def margins(self, node: Recorded) -> dict[int, Array]:
        if node.place not in self._margins:
            self._margins[node.place] = margins_of(ordinary(self.values(node)))
        return self._margins[node.place]

    def copies_of(self, node: Recorded) -> list[Recorded]:
        """The nodes that hold this one's values in any order, also rounded to fewer bits, and itself."""
        nodes, moments = self.of_size(node.size)
        own = moments[nodes.index(node)]
        limits = np.array([1e-10 if x.dtype == node.dtype else 2e-4 for x in nodes]) * own[2]
        return [nodes[at] for at in np.flatnonzero(np.abs(moments - own).max(1) <= limits)]

    @cached_property
    def has_narrow_weights(self) -> bool:
        """Whether more of its products are rounded below f32 than attention over an f16 cache would explain."""
        products = [node.rounded_to != F32 for node in self.nodes if node.op in ("MUL_MAT", "CONV_2D", "CUSTOM")]
        return 4 * sum(products) > len(products)
