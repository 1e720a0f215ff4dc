"""A new GGUF file, whose tensors are made one at a time as they are written."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

from gguf.constants import GGUF_DEFAULT_ALIGNMENT, GGUF_MAGIC, GGUF_VERSION, GGUFValueType
from numpy.typing import NDArray

from ggml_nd.shapes.dtypes import DType
from ggml_nd.shapes.orders import GGML_DIMS
from ggml_nd.weights.header import FORMATS, encoded
from ggml_nd.weights.true_shapes import SHAPE_KEY, folded_ne

_ALIGNMENT = GGUF_DEFAULT_ALIGNMENT  # llama-gguf-split copies the key of any other, and pads to this one all the same


class Pending(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int, ...]
    pieces: Callable[[], Iterable[NDArray[Any]]]  # contiguous, and in order


def packed_string(text: str) -> bytes:
    return struct.pack("<Q", len(encoded(text))) + encoded(text)


def shape_field(key: str, shape: tuple[int, ...], kind: GGUFValueType = GGUFValueType.INT64) -> bytes:
    return packed_string(key) + struct.pack(
        f"<IIQ{len(shape)}{FORMATS[kind]}", GGUFValueType.ARRAY, kind, len(shape), *shape
    )


def tensor_entry(name: str, ne: Sequence[int], dtype: DType, offset: int) -> bytes:
    return packed_string(name) + struct.pack(f"<I{len(ne)}QIQ", len(ne), *ne, dtype.id, offset)


def needs_shape_key(shape: tuple[int, ...]) -> bool:
    """A requantizer drops leading 1s, and an empty tensor has one dim, so those need the key as well."""
    return len(shape) > GGML_DIMS or shape[:1] == (1,) or 0 in shape


_KINDS = {str: GGUFValueType.STRING, bool: GGUFValueType.BOOL, int: GGUFValueType.UINT32, float: GGUFValueType.FLOAT32}


def _field(key: str, value: Any) -> bytes:
    """A list becomes an array, in which whole numbers are i32."""
    items = value if isinstance(value, list) else [value]
    kind = _KINDS[next(x for x in _KINDS if isinstance(items[0], x))] if items else GGUFValueType.STRING
    head = struct.pack("<I", kind)
    if isinstance(value, list):
        kind = GGUFValueType.INT32 if kind == GGUFValueType.UINT32 else kind
        head = struct.pack("<IIQ", GGUFValueType.ARRAY, kind, len(items))
    if kind == GGUFValueType.STRING:
        return packed_string(key) + head + b"".join(map(packed_string, items))
    return packed_string(key) + head + struct.pack(f"<{len(items)}{FORMATS[kind]}", *items)


def write_gguf(file: BinaryIO, keys: Mapping[str, Any], tensors: Sequence[Pending]) -> None:
    fields = [_field(*pair) for pair in keys.items()]
    fields += [shape_field(SHAPE_KEY + x.name, x.shape) for x in tensors if needs_shape_key(x.shape)]
    header, offset = [struct.pack("<IIQQ", GGUF_MAGIC, GGUF_VERSION, len(tensors), len(fields)), *fields], 0
    sizes = [x.dtype.byte_count(math.prod(x.shape)) for x in tensors]
    for tensor, size in zip(tensors, sizes):
        header.append(tensor_entry(tensor.name, folded_ne(tensor.shape) or (1,), tensor.dtype, offset))
        offset += size + -size % _ALIGNMENT
    file.write(bytes(-file.write(b"".join(header)) % _ALIGNMENT))
    for tensor, size in zip(tensors, sizes):
        written = sum(file.write(piece.reshape(-1).view("u1").data) for piece in tensor.pieces())
        assert written == size, tensor.name
        file.write(bytes(-size % _ALIGNMENT))
