"""The true shapes of a file's tensors, and what stock ggml would reject in it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gguf.constants import GGUFValueType

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.orders import GGML_DIMS, shape_of, stored_ne
from ggml_nd.shapes.size import numbers
from ggml_nd.weights.header import Entry, Header, encoded

SHAPE_KEY = "ggml_nd.shape."
COMFY_KEY = "comfy.gguf.orig_shape."
MAX_NAME_BYTES = 63


def folded_ne(shape: Sequence[int]) -> tuple[int, ...]:
    """An empty tensor gets one dim, since ggml before 1.0 divides by the others when it reads a file."""
    return (0,) if 0 in shape else numbers(stored_ne(shape))[: len(shape)]


def true_shape(header: Header, entry: Entry, first: Header | None = None) -> tuple[int, ...]:
    """`first` is the first part of a split model, which holds the keys of all."""
    stored = numbers(shape_of(entry.ne))
    for prefix in (SHAPE_KEY, COMFY_KEY):
        home = first if first is not None and prefix + entry.name in first.fields else header
        if (field := home.fields.get(prefix + entry.name)) is None:
            continue
        shape = field.integers
        if shape is None or field.types[0] != GGUFValueType.ARRAY:
            raise GgmlNdError(f"cannot read {home.path}: {field.key} is not a short array of integers")
        # ComfyUI reshapes to rows of 256, while our own files merge only the outer axes.
        is_folded = prefix == COMFY_KEY or 0 in shape or stored_ne(shape) == stored_ne(stored)
        is_sane = min(shape, default=0) >= 0 and math.prod(size or 1 for size in shape) < 2**60
        if not is_sane or math.prod(shape) != math.prod(stored) or not is_folded:
            problem = f"{field.key} records the shape {shape}, which disagrees with the data's {stored}"
            raise GgmlNdError(f"cannot read {home.path}: {problem}")
        return shape
    return stored


def rejections(entry: Entry) -> list[str]:
    reasons = []
    if len(entry.ne) > GGML_DIMS:
        reasons.append(f"it has {len(entry.ne)} dims, and ggml takes {GGML_DIMS}")
    if (length := len(encoded(entry.name))) > MAX_NAME_BYTES:
        reasons.append(f"its name has {length} bytes, and ggml takes {MAX_NAME_BYTES}")
    return reasons


def file_rejections(header: Header) -> list[str]:
    reasons = [
        f"{key} is a nested array" for key, field in header.fields.items() if field.types[-1] == GGUFValueType.ARRAY
    ]
    if header.data_start != header.end + -header.end % header.alignment:
        reasons.append("it is padded to the first part's alignment, which it does not record")
    offset = 0
    for entry in header.entries:
        if entry.offset != offset:
            return [*reasons, f"the data of {entry.name} does not follow that of the tensor before it"]
        offset += entry.byte_count + -entry.byte_count % header.alignment
    return reasons
