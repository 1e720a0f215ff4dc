"""Copying a model's GGUF files, with changes to some of their tensors."""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from gguf.constants import GGUF_MAGIC, GGUFValueType

from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime.memory import Array, allocate
from ggml_nd.runtime.one_pass import gathered
from ggml_nd.tools.gguf.changes import Change
from ggml_nd.weights.atomic import real_path, write_together
from ggml_nd.weights.header import Entry, Header
from ggml_nd.weights.model import GgufModel
from ggml_nd.weights.streaming import needs_shape_key, shape_field, tensor_entry
from ggml_nd.weights.true_shapes import COMFY_KEY, SHAPE_KEY, folded_ne

_CHUNK_BYTES = 1 << 19


def _header_pieces(header: Header, changes: Mapping[str, Change], is_first: bool) -> Iterator[bytes | memoryview]:
    """New keys go into the first part, and old ones are updated where they stand."""
    fields: dict[str, bytes | memoryview] = {
        k: memoryview(header.data)[f.start : f.end] for k, f in header.fields.items()
    }
    for name, change in changes.items():
        if (needs_shape_key(change.shape) and is_first) or SHAPE_KEY + name in fields:
            fields[SHAPE_KEY + name] = shape_field(SHAPE_KEY + name, change.shape, GGUFValueType.INT64)
        if (comfy := header.fields.get(COMFY_KEY + name)) is not None and comfy.integers != change.shape:
            kind = GGUFValueType.INT32 if max(change.shape, default=0) < 2**31 else GGUFValueType.INT64
            fields[comfy.key] = shape_field(comfy.key, change.shape, kind)
    yield struct.pack("<IIQQ", GGUF_MAGIC, header.version, len(header.entries), len(fields))
    yield from fields.values()
    offset = 0
    for entry in header.entries:
        if entry.name in changes:
            entry = replace(entry, ne=folded_ne(changes[entry.name].shape))
        yield tensor_entry(entry.name, entry.ne, entry.dtype, offset)
        offset += entry.byte_count + -entry.byte_count % header.alignment


def _gathered(views: Sequence[Array]) -> Iterator[memoryview]:
    """While one stretch is written, the next is gathered into a second buffer."""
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


class _Copier:
    """Writes a model's parts, which must be asked for in order."""

    def __init__(self, model: GgufModel, changes: Mapping[str, Change], progress: Callable[[int, int], None]) -> None:
        self._model, self._changes, self._progress = model, changes, progress
        self._done, self._total = 0, sum(entry.byte_count for _, entry in model.tensors())
        self._moved = _gathered([view for _, entry in model.tensors() for view in self._views(entry).values()])

    def _views(self, entry: Entry) -> Mapping[int, Array]:
        return self._changes[entry.name].views if entry.name in self._changes else {}

    def _data(self, source: BinaryIO, start: int, entry: Entry) -> Iterator[memoryview]:
        done = 0
        for offset, view in self._views(entry).items():
            yield from _unchanged(source, start + done, offset - done)
            yield from _chunks(next(self._moved))
            done = offset + view.size
        yield from _unchanged(source, start + done, entry.byte_count - done)

    def write(self, part: Header, file: BinaryIO) -> None:
        with suppress(AttributeError, OSError):  # where it works, it halves the time; a full disk shows again below
            os.posix_fallocate(file.fileno(), 0, sum(entry.byte_count for entry in part.entries))
        file.writelines(_header_pieces(part, self._changes, part is self._model.parts[0]))
        with open(part.path, "rb") as source:
            for entry in part.entries:
                file.write(bytes(-file.tell() % part.alignment))
                for chunk in self._data(source, part.data_start + entry.offset, entry):
                    self._done += file.write(chunk)
                    self._progress(self._done, self._total)
        file.write(bytes(-file.tell() % part.alignment))


def _only_folds(model: GgufModel, changes: Mapping[str, Change]) -> bool:
    return not any(change.views for change in changes.values()) and all(
        changes[entry.name].shape == entry.ne[::-1] for _, entry in model.tensors() if entry.name in changes
    )


def write(
    model: GgufModel, changes: Mapping[str, Change], targets: Sequence[Path], progress: Callable[[int, int], None]
) -> None:
    """`targets` has a path for each part. `progress` is told the bytes done and their total."""
    sources, real_targets = [real_path(part.path) for part in model.parts], [real_path(path) for path in targets]
    is_in_place = real_targets == sources
    if len(set(real_targets)) < len(targets) or (not is_in_place and set(real_targets) & set(sources)):
        raise GgmlNdError(f"some parts of {targets[0]} are links to each other or to the input; choose another name")
    # Once the first part has the keys, any mixture of folded and unfolded parts is the same model.
    if is_in_place and model.is_split and not _only_folds(model, changes):
        raise GgmlNdError(
            "a split model cannot be rearranged in place, since a kill would leave only some of its parts done; "
            "give OUT another name"
        )
    copier = _Copier(model, changes, progress)
    write_together({path: partial(copier.write, part) for path, part in zip(targets, model.parts)}, is_in_place)
