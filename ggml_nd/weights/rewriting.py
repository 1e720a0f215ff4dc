"""Copying a GGUF file, with its tensors folded to four dims and some of them rearranged."""

from __future__ import annotations

import fnmatch
import os
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from gguf.constants import GGUF_MAGIC, GGUFValueType

from ggml_nd.errors import GgmlNdError
from ggml_nd.graph.rules import need_whole_blocks, refuse_moved_blocks
from ggml_nd.notation.requests import from_pattern
from ggml_nd.planner.lowering import traced
from ggml_nd.runtime.memory import Array, allocate
from ggml_nd.runtime.one_pass import gathered
from ggml_nd.shapes.orders import GGML_DIMS
from ggml_nd.shapes.size import numbers
from ggml_nd.weights.atomic import atomic_file
from ggml_nd.weights.header import FORMATS, Entry, Header, encoded
from ggml_nd.weights.true_shapes import COMFY_KEY, SHAPE_KEY, folded_ne, true_shape

_CHUNK_BYTES = 1 << 19


@dataclass(frozen=True)
class Change:
    shape: tuple[int, ...]
    view: Array | None = None  # of the old bytes in the new order, if they move


def folds(header: Header) -> dict[str, Change]:
    shapes = [(entry, true_shape(header, entry)) for entry in header.entries]
    return {entry.name: Change(shape) for entry, shape in shapes if len(entry.ne) > GGML_DIMS}


def rearrangements(header: Header, pattern: str, sizes: Mapping[str, int], globs: Sequence[str]) -> dict[str, Change]:
    changes = {}
    for glob in globs:
        matches = [entry for entry in header.entries if entry.name == glob or fnmatch.fnmatchcase(entry.name, glob)]
        if not matches:
            raise GgmlNdError(f"no tensor in {header.path} matches {glob!r}; `ggml-nd gguf ls` lists their names")
        for entry in matches:
            try:
                changes[entry.name] = _rearrangement(header, entry, pattern, sizes)
            except GgmlNdError as error:
                raise GgmlNdError(f"cannot rearrange {entry.name}: {error}") from None
    return changes


def _rearrangement(header: Header, entry: Entry, pattern: str, sizes: Mapping[str, int]) -> Change:
    request, dtype = from_pattern(pattern, true_shape(header, entry), sizes, must_be_known=True), entry.dtype
    shape, layout = numbers(request.out_shape), traced(request)
    assert layout is not None, "a pattern is one permutation"
    need_whole_blocks(dtype, (shape or (1,))[-1:])
    factors = [numbers(factor) for factor in layout.factors]
    if len(factors) <= 1 or 0 in shape:
        return Change(shape)
    run = factors.pop()[0] if factors[-1][1] == 1 else 1
    if dtype.quantized and run == 1:
        raise refuse_moved_blocks(dtype)
    need_whole_blocks(dtype, [run])
    sizes_and_strides = [*((size, dtype.byte_count(stride)) for size, stride in factors), (dtype.byte_count(run), 1)]
    view_shape, strides = zip(*sizes_and_strides)
    return Change(shape, np.ndarray(view_shape, np.uint8, header.bytes_of(entry), strides=strides))


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(encoded(text))) + encoded(text)


def _shape_field(key: str, shape: tuple[int, ...], kind: GGUFValueType) -> bytes:
    return _string(key) + struct.pack(f"<IIQ{len(shape)}{FORMATS[kind]}", GGUFValueType.ARRAY, kind, len(shape), *shape)


def _header_parts(header: Header, changes: Mapping[str, Change]) -> Iterator[bytes | memoryview]:
    fields: dict[str, bytes | memoryview] = {
        k: memoryview(header.data)[f.start : f.end] for k, f in header.fields.items()
    }
    for name, change in changes.items():
        # A requantizer drops leading 1s, so those need the key as well.
        if len(change.shape) > GGML_DIMS or change.shape[:1] == (1,) or SHAPE_KEY + name in fields:
            fields[SHAPE_KEY + name] = _shape_field(SHAPE_KEY + name, change.shape, GGUFValueType.INT64)
        if (comfy := header.fields.get(COMFY_KEY + name)) is not None and comfy.integers != change.shape:
            kind = GGUFValueType.INT32 if max(change.shape, default=0) < 2**31 else GGUFValueType.INT64
            fields[comfy.key] = _shape_field(comfy.key, change.shape, kind)
    yield struct.pack("<IIQQ", GGUF_MAGIC, header.version, len(header.entries), len(fields))
    yield from fields.values()
    offset = 0
    for entry in header.entries:
        if entry.name in changes:
            entry = replace(entry, ne=folded_ne(changes[entry.name].shape))
        yield _string(entry.name) + struct.pack(
            f"<I{len(entry.ne)}QIQ", len(entry.ne), *entry.ne, entry.dtype.id, offset
        )
        offset += entry.byte_count + -entry.byte_count % header.alignment


def _gathered(views: Sequence[Array]) -> Iterator[memoryview]:
    """While one tensor is written, the next is gathered into a second buffer."""
    buffers = [allocate((max(view.size for view in views),), np.dtype(np.uint8)) for _ in views[:2]]

    def gather(index: int) -> memoryview:
        flat = buffers[index % 2][: views[index].size]
        gathered(views[index], flat.reshape(views[index].shape), threads=1)
        return flat.data

    with ThreadPoolExecutor(1) as pool:
        ahead = pool.submit(gather, 0)
        for index in range(1, len(views)):
            data, ahead = ahead.result(), pool.submit(gather, index)
            yield data
        yield ahead.result()


def _chunks(data: memoryview) -> Iterator[memoryview]:
    return (data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES))


def _unchanged(source: BinaryIO, start: int, count: int) -> Iterator[memoryview]:
    """Reading through a buffer that stays in the cache is faster than writing from the mapped file."""
    source.seek(start)
    buffer = memoryview(bytearray(min(count, _CHUNK_BYTES)))
    for done in range(0, count, _CHUNK_BYTES):
        chunk = buffer[: count - done]
        if source.readinto(chunk) != len(chunk):  # type: ignore[attr-defined]
            raise GgmlNdError(f"{source.name} was cut short while it was read")
        yield chunk


def write(header: Header, changes: Mapping[str, Change], target: Path, progress: Callable[[int, int], None]) -> None:
    """`progress` is told the bytes done and their total."""
    done, total = 0, sum(entry.byte_count for entry in header.entries)
    views = [changes[entry.name].view if entry.name in changes else None for entry in header.entries]
    moved = _gathered([view for view in views if view is not None])
    with open(header.path, "rb") as source, atomic_file(target) as file:
        with suppress(AttributeError, OSError):  # where it works, it halves the time; a full disk shows again below
            os.posix_fallocate(file.fileno(), 0, total)
        file.writelines(_header_parts(header, changes))
        for entry, view in zip(header.entries, views):
            file.write(bytes(-file.tell() % header.alignment))
            start = header.data_start + entry.offset
            for chunk in _unchanged(source, start, entry.byte_count) if view is None else _chunks(next(moved)):
                done += file.write(chunk)
                progress(done, total)
        file.write(bytes(-file.tell() % header.alignment))
