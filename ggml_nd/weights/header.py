"""A GGUF file's header, as positions in the mapped file.

The gguf package's reader cannot serve: its later versions refuse tensors above rank 4, it trusts the counts in a
header, and its writer cannot reproduce empty or nested arrays. So metadata is stepped over here, and copied as bytes.
"""

from __future__ import annotations

import math
import mmap
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf.constants import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUF_MAGIC, GGUFValueType, Keys

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.dtypes import TYPES, DType
from ggml_nd.shapes.orders import MAX_AXES
from ggml_nd.shapes.size import MAX_SIZE

_MAX_ENTRIES = 1 << 18
_MAX_NAME_BYTES = 1 << 16
_MAX_STRINGS = 1 << 23
_MAX_NESTING = 32
_MAX_ALIGNMENT = 1 << 24
FORMATS = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
# gguf may know of types that are newer than this package.
_TYPES = {int(kind): DType(kind.name.lower(), kind, size, block) for kind, (block, size) in GGML_QUANT_SIZES.items()}
_TYPES |= {dtype.id: dtype for dtype in TYPES}


@dataclass(frozen=True)
class Field:
    key: str
    start: int
    end: int
    types: tuple[GGUFValueType, ...]  # of the value, and for an array of its items
    integers: tuple[int, ...] | None  # the value, if it is one integer or a few


@dataclass(frozen=True)
class Entry:
    name: str
    ne: tuple[int, ...]  # as stored, so perhaps more than four
    dtype: DType
    offset: int

    @property
    def byte_count(self) -> int:
        return self.dtype.byte_count(math.prod(self.ne))


@dataclass(frozen=True)
class Header:
    path: Path
    data: mmap.mmap
    version: int
    fields: dict[str, Field]
    entries: list[Entry]
    alignment: int
    end: int
    data_start: int  # `end`, padded

    def bytes_of(self, entry: Entry) -> memoryview:
        start = self.data_start + entry.offset
        return memoryview(self.data)[start : start + entry.byte_count]


def encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


class _Scanner:
    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.at, self._items_left = data, 0, _MAX_STRINGS

    def skip(self, count: int) -> int:
        if count > len(self.data) - self.at:
            raise GgmlNdError(f"it is truncated or corrupt: its header wants {count:,} bytes at {self.at:,}")
        self.at += count
        return self.at - count

    def read(self, code: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{count}{code}", self.data, self.skip(count * struct.calcsize(code)))

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        (value,) = self.read(code)
        if value > limit:
            raise GgmlNdError(f"its header is corrupt: it claims {value:,} {what}, and at most {limit:,} can be")
        return int(value)

    def name(self) -> str:
        start = self.skip(self.count("bytes in a name", _MAX_NAME_BYTES))
        return self.data[start : self.at].decode("utf-8", "surrogateescape")

    def value_type(self) -> GGUFValueType:
        (number,) = self.read("I")
        if number not in (*FORMATS, GGUFValueType.STRING, GGUFValueType.ARRAY):
            raise GgmlNdError(f"its header is corrupt: {number} is no type of metadata")
        return GGUFValueType(number)

    def values(self, kind: GGUFValueType, count: int, depth: int = 0) -> tuple[int, ...] | None:
        if kind in FORMATS:
            if FORMATS[kind] in "fd?" or count > MAX_AXES:
                self.skip(count * struct.calcsize(FORMATS[kind]))
                return None
            return self.read(FORMATS[kind], count)
        self._items_left -= count
        if self._items_left < 0 or depth > _MAX_NESTING:
            raise GgmlNdError(f"its header is corrupt, or holds over {_MAX_STRINGS:,} strings or deeply nested arrays")
        for _ in range(count):
            if kind == GGUFValueType.STRING:
                self.skip(int.from_bytes(self.data[self.skip(8) : self.at], "little"))
            else:
                self.values(self.value_type(), self.read("Q")[0], depth + 1)
        return None

    def field(self) -> Field:
        start, key, types, count = self.at, self.name(), [self.value_type()], 1
        if types[0] == GGUFValueType.ARRAY:
            types.append(self.value_type())
            (count,) = self.read("Q")
        integers = self.values(types[-1], count)
        return Field(key, start, self.at, tuple(types), integers)

    def entry(self) -> Entry:
        name = self.name()
        ne = self.read("Q", self.count(f"dims for {name!r}", MAX_AXES, "I"))
        (type_id,), (offset,) = self.read("I"), self.read("Q")
        if type_id not in _TYPES:
            raise GgmlNdError(f"the tensor {name!r} has the unknown type {type_id}")
        dtype = _TYPES[type_id]
        if math.prod(size or 1 for size in ne) > MAX_SIZE // 8 or (ne or (1,))[0] % dtype.block:
            raise GgmlNdError(f"its header is corrupt: {name!r} cannot be {dtype.name} with ne = {list(ne)}")
        return Entry(name, ne, dtype, offset)


def _scan(path: Path, data: mmap.mmap) -> Header:
    scanner = _Scanner(data)
    magic, version = scanner.read("I", 2)
    if magic != GGUF_MAGIC:
        raise GgmlNdError("it is not a GGUF file")
    if version and not version & 0xFFFF:
        raise GgmlNdError("it is a big-endian GGUF file, which is not supported; convert it with gguf-convert-endian")
    if version not in (2, 3):
        raise GgmlNdError(f"it has GGUF version {version}; versions 2 and 3 are supported")
    n_entries, n_fields = (scanner.count(what, min(_MAX_ENTRIES, len(data) // 13)) for what in ("tensors", "keys"))
    fields: dict[str, Field] = {}
    for field in (scanner.field() for _ in range(n_fields)):
        if fields.setdefault(field.key, field) is not field:
            raise GgmlNdError(f"the key {field.key!r} stands in it twice")
    entries: dict[str, Entry] = {}
    for entry in (scanner.entry() for _ in range(n_entries)):
        if entries.setdefault(entry.name, entry) is not entry:
            raise GgmlNdError(f"the tensor {entry.name!r} stands in it twice")

    alignment = GGUF_DEFAULT_ALIGNMENT
    if (given := fields.get(Keys.General.ALIGNMENT)) is not None:
        alignment = given.integers[0] if given.types == (GGUFValueType.UINT32,) and given.integers else 0
        if not 0 < alignment <= _MAX_ALIGNMENT or alignment & (alignment - 1):
            raise GgmlNdError(f"its {Keys.General.ALIGNMENT} is not a uint32 power of 2 up to {_MAX_ALIGNMENT:,}")
    data_start = scanner.at + -scanner.at % alignment
    for entry in entries.values():
        if entry.byte_count and (end := data_start + entry.offset + entry.byte_count) > len(data):
            raise GgmlNdError(f"it is truncated: {entry.name!r} ends at byte {end:,}, but the file has {len(data):,}")
    return Header(path, data, version, fields, list(entries.values()), alignment, scanner.at, data_start)


def read_header(path: str | os.PathLike[str]) -> Header:
    try:
        if not Path(path).is_file() or Path(path).stat().st_size < 8:
            raise GgmlNdError("it is not a GGUF file" if Path(path).exists() else "there is no such file")
        with open(path, "rb") as file:
            return _scan(Path(path), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except (GgmlNdError, OSError) as error:
        raise GgmlNdError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
