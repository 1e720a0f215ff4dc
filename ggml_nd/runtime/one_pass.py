"""ggml_nd.h as one file, and its kernel on NumPy arrays."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime.devices import thread_count
from ggml_nd.runtime.library import bundled
from ggml_nd.runtime.memory import Array, allocate

_INCLUDE = Path(__file__).parents[1] / "include"
_BYTES_PER_THREAD = 3 << 16  # waking a thread takes about as long as moving this much
_OVERLAP_EFFORT = 10_000
_OBJECT_HEAD = object.__basicsize__


def header_text() -> str:
    """ggml_nd.h with its parts in place."""

    def part(include: re.Match[str]) -> str:
        return (_INCLUDE / include[1]).read_text(encoding="utf-8") + "\n"

    return re.sub(r'#include "(ggml_nd/[\w/]+\.h)"\n+', part, (_INCLUDE / "ggml_nd.h").read_text(encoding="utf-8"))


def _check_out(view: Array, out: Array) -> None:
    if out.shape != view.shape or out.dtype != view.dtype:
        raise GgmlNdError(f"out must be {view.dtype} of shape {view.shape}, not {out.dtype} of shape {out.shape}")
    flags = out.flags
    if not (flags.c_contiguous and flags.writeable):
        raise GgmlNdError("out must be C-contiguous and writeable")
    if np.may_share_memory(view, out, max_work=_OVERLAP_EFFORT):  # type: ignore[arg-type]
        raise GgmlNdError("out overlaps the input, and a permutation cannot be done in place")


def gathered(view: Array, out: Array | None = None, threads: int | None = None) -> Array:
    """A contiguous copy of a view with any strides."""
    if view.dtype.hasobject:
        raise GgmlNdError(f"an array of {view.dtype} holds references, which cannot be moved as bytes")
    if out is None:
        out = allocate(view.shape, view.dtype)
    elif not isinstance(out, np.ndarray):
        raise GgmlNdError(f"out must be a NumPy array, not {type(out).__name__}")
    worthwhile = view.nbytes // _BYTES_PER_THREAD
    count = min(thread_count(threads), worthwhile or 1) if threads is not None or worthwhile > 1 else 1
    # C reads the arrays' fields itself: asking for them here would take longer than a small copy.
    gather, to, source = bundled().ggml_nd_gather_array, id(out) + _OBJECT_HEAD, id(view) + _OBJECT_HEAD
    if not gather(to, source, view.itemsize, count, False):
        _check_out(view, out)
        gather(to, source, view.itemsize, count, True)
    return out
