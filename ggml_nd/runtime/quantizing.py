"""Weights in fewer bits: the types, what the activations say of each column, and the conversion."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from gguf.constants import GGMLQuantizationType
from gguf.quants import dequantize

from ggml_nd.calls.model import Model, Weight
from ggml_nd.calls.node import Node, ggml_op
from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime import library
from ggml_nd.runtime.devices import available_cores
from ggml_nd.runtime.memory import Array, largest_magnitude
from ggml_nd.runtime.replays import Observers, Replayer, Series
from ggml_nd.shapes.dtypes import BF16, BY_NAME, F16, F16_LARGEST, F32, DType
from ggml_nd.shapes.size import numbers

AUTO = "auto"
# Each type of weights, and what `main` accepts of it where no error was measured, as a share of the largest output.
TOLERANCES = {
    "f32": 1e-4,
    "f16": 2e-2,
    "bf16": 1e-1,
    "q8_0": 1.5e-1,
    "q6_k": 3e-1,
    "q5_1": 5e-1,
    "q5_k": 5e-1,
    "q5_0": 5e-1,
    "q4_1": 7.5e-1,
    "q4_k": 7.5e-1,
    "q4_0": 7.5e-1,
    "q3_k": 1.0,
    "q2_k": 1.5,
}
WEIGHT_TYPES = tuple(TOLERANCES)
# For rows that do not divide into a K-quant's blocks: the smallest type with blocks of 32 that is no worse.
_NEXT_BEST = {"q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
_CHUNK = 1 << 20  # elements that one thread converts at a time
_ESTIMATED_ELEMENTS = 1 << 15


def checked_type(weights: object) -> str:
    name = "f32" if weights is None else str(weights).strip().lower()
    if name not in (*WEIGHT_TYPES, AUTO):
        raise GgmlNdError(f"weights can be {', '.join(WEIGHT_TYPES)} or {AUTO}, not {weights!r}")
    return name


def row_length(weight: Weight) -> int:
    return numbers(weight.leaf.ne[:1])[0]


def next_best(dtype: DType, row: int) -> DType:
    """The type itself if rows of this length divide into its blocks."""
    if row % dtype.block == 0:
        return dtype
    return next_best(BY_NAME[_NEXT_BEST[dtype.name]], row) if dtype.name in _NEXT_BEST else F16


def can_hold(dtype: DType, data: Array) -> bool:
    """f16 ends at 65,504, and so do the scales of quantized blocks."""
    return dtype in (F32, BF16) or largest_magnitude(data) <= F16_LARGEST


class ColumnStatistics:
    """What meets each column of a matrix: the mean square of the activations, and of their own rounding."""

    def __init__(self, length: int) -> None:
        self._length, self._squares = length, np.zeros(length)
        self._peaks = {block: np.zeros(length // block) for block in (32, 256) if length % block == 0}

    def add(self, activations: Array, taps: int = 1) -> None:
        """Each of a convolution's `taps` meets the same channels."""
        rows = np.nan_to_num(activations.reshape(-1, self._length // taps), posinf=0, neginf=0)
        rows = np.tile(np.square(rows, dtype=np.float64), taps)
        self._squares += rows.sum(0)
        for block, peaks in self._peaks.items():
            peaks += rows.reshape(len(rows), -1, block).max(2).sum(0)

    @property
    def importance(self) -> Array | None:
        """The importance matrix. Each column gets a small floor, since other inputs may use one that no sample does."""
        if not self._squares.any():
            return None
        shares = self._squares / self._squares.mean()
        found: Array = (shares + 0.01 * max(np.median(shares), 1e-4)).astype(np.float32)
        return found

    def rounding(self, dtype: DType) -> Array | float:
        """Beside a quantized weight, ggml rounds the activations to 8 bits. This is on the scale of `importance`."""
        if not dtype.quantized or not self._squares.any():
            return 0.0
        found: Array = np.repeat(self._peaks[dtype.block], dtype.block) / (127**2 * 12 * self._squares.mean())
        return found


def measured_columns(
    replayer: Replayer, models: Mapping[str, Model], weights: Sequence[Weight], samples: Sequence[Series]
) -> dict[Weight, ColumnStatistics]:
    """Measures the activations that each matrix is multiplied with. A table that is only looked up has none."""
    columns = {weight: ColumnStatistics(row_length(weight)) for weight in weights}

    def add(readers: Mapping[ColumnStatistics, int], values: Array) -> None:
        for own, taps in readers.items():
            own.add(values, taps)

    def observers_of(model: Model) -> Observers:
        readers: dict[Node, dict[ColumnStatistics, int]] = {}
        for node in (node for node in model.nodes if ggml_op(node) in ("mul_mat", "mul_mat_id", "nd_conv")):
            weight, operand = model.weights.get(node.sources[0].owner), node.sources[1]
            if weight in columns and operand.dtype == F32 and operand.is_contiguous:
                readers.setdefault(operand, {})[columns[weight]] = (
                    math.prod(node.args[0]) if node.op == "nd_conv" else 1
                )
        return {node: partial(add, own) for node, own in readers.items()}

    observers = {name: observers_of(model) for name, model in models.items()}
    for series in samples:
        replayer.observe(series, observers.__getitem__)
    return columns


def converted(data: Array, dtype: DType, row: int, columns: ColumnStatistics | None) -> Iterator[Array]:
    """The stored bytes, in pieces."""
    rows, lib, importance = data.reshape(-1, row), library.bundled(), columns.importance if columns else None
    step = max(min(_CHUNK // row, math.ceil(len(rows) / available_cores())), 1)

    def piece(start: int) -> Array:
        part, weighing = rows[start : start + step], None if importance is None else importance.ctypes.data
        result = np.empty(dtype.byte_count(part.size), np.uint8)
        lib.ggml_quantize_chunk(dtype.id, part.ctypes.data, result.ctypes.data, 0, len(part), row, weighing)
        return result

    with ThreadPoolExecutor(available_cores()) as threads:
        yield from threads.map(piece, range(0, len(rows), step))


def own_errors(data: Array, dtypes: Sequence[DType], row: int, columns: ColumnStatistics) -> dict[DType, float]:
    """The squared relative error that each type gives the matrix's products, estimated from some of its rows."""
    rows = data.reshape(-1, row)
    rows = np.ascontiguousarray(rows[:: max(len(rows) // max(_ESTIMATED_ELEMENTS // row, 16), 1)])
    importance, squares = (
        1.0 if columns.importance is None else columns.importance,
        np.square(rows, dtype=np.float64).sum(0),
    )

    def error(dtype: DType) -> float:
        stored = np.concatenate(list(converted(rows, dtype, row, columns))).reshape(len(rows), -1)
        gaps = np.square(dequantize(stored, GGMLQuantizationType(dtype.id)) - rows, dtype=np.float64).sum(0)
        return float(
            (gaps * importance + squares * columns.rounding(dtype)).sum() / ((squares * importance).sum() or 1)
        )

    return {dtype: 0.0 if dtype == F32 else error(dtype) for dtype in dtypes}
