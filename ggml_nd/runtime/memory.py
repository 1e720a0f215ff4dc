"""Memory for tensors: NumPy's on the CPU, and ggml's buffers on other devices."""

from __future__ import annotations

import math
import os
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggml_nd.calls.node import Node
from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime.building import byte_count, new_context, new_tensor
from ggml_nd.runtime.devices import Backend

Array = NDArray[Any]
_LINE, _ALIGNED_FROM = 64, 1 << 16


def require_memory(size: int) -> None:
    """Linux grants more than it has, and then kills the process that touches it."""
    if size > (1 << 28) and size > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        raise GgmlNdError(f"not enough memory: this needs {size:,} bytes, more than the machine has")


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    size = math.prod(shape) * dtype.itemsize
    require_memory(size)
    try:
        if size < _ALIGNED_FROM:
            return np.empty(shape, dtype)
        # NumPy's large arrays start 16 bytes into a cache line, so that every wide store would straddle two.
        spare = np.empty(size + _LINE, np.uint8)
        return np.ndarray(shape, dtype, spare, -spare.ctypes.data % _LINE)
    except MemoryError:
        raise GgmlNdError(f"not enough memory for a tensor of {size:,} bytes") from None


def viewed(array: Array, shape: tuple[int, ...]) -> Array:
    try:
        return array.reshape(shape)
    except ValueError as error:  # NumPy 1 has only 32 axes
        raise GgmlNdError(f"NumPy cannot hold shape {shape}: {error}") from None


def as_array(value: Any) -> Array:
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise GgmlNdError(f"cannot take this {type(value).__name__} as an array: {error}") from None


def contiguous(array: Array) -> Array:
    if array.flags.c_contiguous and array.flags.aligned:
        return array
    copy = allocate(array.shape, array.dtype)
    copy[...] = array
    return copy


class DeviceTensor:
    """A ggml tensor with memory of its own on a device other than the CPU."""

    def __init__(self, backend: Backend, node: Node) -> None:
        lib = self._lib = backend.lib
        ctx, self._metadata = new_context(lib, lib.ggml_tensor_overhead())
        weakref.finalize(self, lib.ggml_free, ctx).atexit = False
        self.tensor, self._bytes = new_tensor(lib, ctx, node), byte_count(node)
        if self._bytes:
            buffer = lib.ggml_backend_alloc_ctx_tensors(ctx, backend.handle)
            if not buffer:
                raise GgmlNdError(f"not enough memory on {backend.device.name} for {self._bytes:,} bytes")
            weakref.finalize(self, lib.ggml_backend_buffer_free, buffer).atexit = False

    def write(self, array: Array) -> None:
        """An array that is smaller than the tensor goes to its start."""
        if size := min(self._bytes, array.nbytes):
            data = contiguous(array)
            self._lib.ggml_backend_tensor_set(self.tensor, data.ctypes.data, 0, size)

    def read(self) -> Array:
        data = allocate((self._bytes,), np.dtype("u1"))
        if self._bytes:
            self._lib.ggml_backend_tensor_get(self.tensor, data.ctypes.data, 0, self._bytes)
        return data


def largest_magnitude(array: Array) -> float:
    """NaN if the array holds one. Unlike `abs(array).max()`, it makes no copy."""
    return float(np.maximum(array.max(initial=0), -array.min(initial=0)))


def largest_finite(array: Array) -> float:
    peak = largest_magnitude(array)
    return peak if math.isfinite(peak) else largest_magnitude(array[np.isfinite(array)])


def is_ordinary(array: Array, limit: float) -> bool:
    """Whether a float array lies within the limit, and so holds no NaN. bf16 comes as its bits."""
    if array.dtype.itemsize == 2 and array.dtype.kind == "u":
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return array.dtype.kind != "f" or largest_magnitude(array) < limit
