"""Adds N-d tensors to a converter's GGUF writer, and loads them from a GGUF file."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter

from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime.memory import Array, as_array, contiguous, viewed
from ggml_nd.shapes.dtypes import DType, dtype_by_id, dtype_of
from ggml_nd.shapes.orders import shape_of
from ggml_nd.shapes.size import numbers
from ggml_nd.tensor.context import Context
from ggml_nd.tensor.tensor import Tensor
from ggml_nd.weights.header import Entry, Header, encoded
from ggml_nd.weights.model import read_model
from ggml_nd.weights.true_shapes import MAX_NAME_BYTES, SHAPE_KEY, folded_ne, true_shape


def add_tensor(writer: Any, name: str, value: Any, dtype: Any) -> None:
    if not isinstance(writer, GGUFWriter) or not isinstance(name, str):
        raise GgmlNdError("expected a gguf.GGUFWriter and then the tensor's name")
    if isinstance(value, Tensor):
        value, dtype = value.numpy(), value.dtype if dtype is None else dtype
    array = as_array(value)
    array = contiguous(array.astype(array.dtype.newbyteorder("="), copy=False))
    kind = dtype_by_id(dtype) if isinstance(dtype, int) else dtype_of(array.dtype if dtype is None else dtype)
    if not kind.numpy and array.dtype.itemsize == 1 and array.ndim and array.shape[-1] % kind.carrier.itemsize == 0:
        array = array.view(kind.carrier)  # gguf.quantize gives bytes, even for bf16
    if (kind.numpy or array.dtype.kind == "f") and array.dtype != kind.carrier:
        problem = f"GGUF has no type for {array.dtype}" if dtype is None else f"{array.dtype} is not {kind.name} data"
        raise GgmlNdError(f"cannot add {name!r}: {problem}. Convert it first, with astype or gguf.quantize.")
    if len(encoded(name)) > MAX_NAME_BYTES:
        raise GgmlNdError(f"cannot add {name!r}: ggml rejects a file with a tensor name above {MAX_NAME_BYTES} bytes")
    shape = kind.element_shape(array)
    data = array.reshape(kind.carrier_shape(numbers(shape_of(folded_ne(shape)))))
    try:
        writer.add_tensor(name, data, raw_dtype=GGMLQuantizationType(kind.id))
    except ValueError as error:
        raise GgmlNdError(f"cannot add {name!r}: {error}") from None
    if shape:  # gguf cannot write an empty array
        writer.add_key_value(SHAPE_KEY + name, list(shape), GGUFValueType.ARRAY, GGUFValueType.INT64)


def _has_whole_rows(shape: tuple[int, ...], dtype: DType) -> bool:
    return (shape or (1,))[-1] % dtype.block == 0


def _mapped(header: Header, entry: Entry, shape: tuple[int, ...]) -> Array:
    """The tensor as a memory-mapped array.

    If quantized blocks straddle the rows of its true shape, it keeps the file's rows.
    """
    rows = shape if _has_whole_rows(shape, entry.dtype) else numbers(shape_of(entry.ne))
    return viewed(np.frombuffer(header.bytes_of(entry), entry.dtype.carrier), entry.dtype.carrier_shape(rows))


def load(path: str | os.PathLike[str], ctx: Context | None) -> dict[str, Any]:
    if not isinstance(path, str | os.PathLike) or not isinstance(ctx, Context | None):
        raise GgmlNdError("expected a path and then, if any, a Context")
    model, tensors = read_model(path), {}
    for part, entry in model.tensors():
        shape = true_shape(part, entry, model.parts[0])
        array = _mapped(part, entry, shape)
        tensors[entry.name] = array if ctx is None else ctx.tensor(array, entry.dtype, name=entry.name).reshape(shape)
    return tensors
