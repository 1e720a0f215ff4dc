"""ggml_nd.h's kernel on NumPy arrays."""

from __future__ import annotations

import ctypes
from functools import lru_cache
from pathlib import Path

import numpy as np

from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime.devices import thread_count
from ggml_nd.runtime.library import bundled
from ggml_nd.runtime.memory import Array, allocate

# Starting a thread takes about as long as moving this much.
_BYTES_PER_THREAD = 1 << 21
_OVERLAP_EFFORT = 10_000


def header_text() -> str:
    return Path(__file__).with_name("ggml_nd.h").read_text(encoding="utf-8")


@lru_cache(maxsize=1024)
def _axis_list(shape: tuple[int, ...], strides: tuple[int, ...]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * (2 * len(shape)))(*(number for axis in zip(shape, strides) for number in axis))


def _check_out(view: Array, out: object) -> None:
    if not isinstance(out, np.ndarray):
        raise GgmlNdError(f"out must be a NumPy array, not {type(out).__name__}")
    if out.shape != view.shape or out.dtype != view.dtype:
        raise GgmlNdError(f"out must be {view.dtype} of shape {view.shape}, not {out.dtype} of shape {out.shape}")
    if not (out.flags.c_contiguous and out.flags.writeable):
        raise GgmlNdError("out must be C-contiguous and writeable")
    if np.may_share_memory(view, out, max_work=_OVERLAP_EFFORT):  # type: ignore[arg-type]
        raise GgmlNdError("out overlaps the input, and a permutation cannot be done in place")


def gathered(view: Array, out: Array | None = None, threads: int | None = None) -> Array:
    """A contiguous copy of a view with any strides."""
    if view.dtype.hasobject:
        raise GgmlNdError(f"an array of {view.dtype} holds references, which cannot be moved as bytes")
    if out is None:
        out = allocate(view.shape, view.dtype)
    else:
        _check_out(view, out)
    worthwhile = view.nbytes // _BYTES_PER_THREAD
    count = min(thread_count(threads), worthwhile or 1) if threads is not None or worthwhile > 1 else 1
    axes = _axis_list(view.shape, view.strides)
    bundled().ggml_nd_gather(out.ctypes.data, view.ctypes.data, view.itemsize, view.ndim, axes, count)
    return out
