"""A program as a port: C that needs only ggml, and its weights."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from ggml_nd.emit.model.files import FORMAT_VERSION, port_files
from ggml_nd.emit.model.functions import Description
from ggml_nd.emit.model.weights import Weights, shortened
from ggml_nd.emit.names import is_free_function_name
from ggml_nd.errors import GgmlNdError
from ggml_nd.graph.model import Weight
from ggml_nd.graph.node import leaf
from ggml_nd.lowering.functions import lowered
from ggml_nd.program.folder import write_folder
from ggml_nd.program.running import Runner
from ggml_nd.program.workspace import wrapped_in
from ggml_nd.runtime import library
from ggml_nd.runtime.memory import Array
from ggml_nd.runtime.one_pass import header_text
from ggml_nd.shapes.dtypes import DType, dtype_of
from ggml_nd.shapes.orders import shape_of
from ggml_nd.shapes.size import numbers
from ggml_nd.weights.model import read_model
from ggml_nd.weights.streaming import Pending, write_gguf

if TYPE_CHECKING:
    from ggml_nd.program.compiled import Program

# The error that `main` and `port` accept, as a share of the largest output.
TOLERANCES = {"f32": 5e-3, "f16": 2e-2, "bf16": 1e-1, "q8_0": 1.5e-1, "q4_0": 7.5e-1}
_CHUNK = 1 << 22  # elements that are converted at a time
_TAKEN_BY_MAIN = (
    "main",
    "binder",
    "tensor_file",
    "ggml_nd",
    "gguf",
    "sample",
    "math",
    "ctype",
    "stdio",
    "stdlib",
    "string",
)


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w{0,39}", name, re.ASCII):
        raise GgmlNdError(f"the name {name!r} must be a short C identifier: a letter, then letters, digits and _")
    if name.lower() in _TAKEN_BY_MAIN or not all(map(is_free_function_name, (name, f"{name}_bind"))):
        raise GgmlNdError(f"the name {name!r} is taken in C, in ggml or by another file of the port; choose another")
    return name


def checked_type(weights: object) -> str:
    name = "f32" if weights is None else str(weights).strip().lower()
    if name not in TOLERANCES:
        raise GgmlNdError(f"weights can be {', '.join(TOLERANCES)}, not {weights!r}")
    return name


def _converted(data: Array, dtype: DType, row: int) -> Iterator[Array]:
    rows, lib = data.reshape(-1, row), library.bundled()
    for start in range(0, len(rows), step := max(_CHUNK // row, 1)):
        part = rows[start : start + step]
        result = np.empty(dtype.byte_count(part.size), np.uint8)
        lib.ggml_quantize_chunk(dtype.id, part.ctypes.data, result.ctypes.data, 0, len(part), row, None)
        yield result


def _fits_type(data: Array, dtype: DType) -> bool:
    """f16 ends at 65,504, and so do the scales of quantized blocks."""
    return dtype.name == "bf16" or max(float(data.max(initial=0)), -float(data.min(initial=0))) <= 65504


class Port:
    def __init__(self, program: Program, name: object, target: object, weights: object, keeps_weights: bool) -> None:
        self.name, self.type, self._program = checked_name(name), checked_type(weights), program
        space = self._space = program._space
        space.require_open()
        if wrapped_in(program._values):
            raise GgmlNdError(
                "the program reads a wrapped ggml tensor, which cannot be saved; use an input or a constant"
            )
        settings = program._settings(space.settings_for(target))
        if settings.options.native and settings.target.name not in ("any", "cpu"):
            raise GgmlNdError(f"native code runs on the CPU only, not on {settings.target.name}")
        if settings.options.native:
            settings = program._settings(space.settings_for("cpu"))
        self.settings = replace(settings, folds_constants=not keeps_weights, stores_tables=False)
        self.model = lowered(program._inputs, program._values, self.settings)
        self.weights = Weights(self.model.root)
        self.types = {weight: self._type_of(weight) for weight in self.weights.names}
        self.tolerance = TOLERANCES[self.type]

    def _type_of(self, weight: Weight) -> DType:
        dtype = dtype_of(self.type)
        is_narrowed = weight in self.weights.matrices and weight.leaf.ne[0] % dtype.block == 0
        return dtype if is_narrowed else weight.leaf.dtype

    def _pieces(self, weight: Weight) -> Iterator[Array]:
        data, dtype = self._space.data(weight), self.types[weight]
        if dtype != weight.leaf.dtype and not _fits_type(data, dtype):
            raise GgmlNdError(f"{self.weights.names[weight]} has values that {dtype.name} cannot hold; use bf16 or f32")
        yield from [data] if dtype == weight.leaf.dtype else _converted(data, dtype, *numbers(weight.leaf.ne[:1]))

    def _pending(self, weight: Weight) -> Pending:
        shape = numbers(shape_of(weight.leaf.ne))
        shape = shape[next((axis for axis, size in enumerate(shape) if size != 1), 3) :]
        if weight.recipe.op == "leaf" and (array := weight.sources[weight.recipe].array) is not None:
            shape = weight.leaf.dtype.element_shape(array)
        return Pending(shortened(self.weights.names[weight]), self.types[weight], shape, partial(self._pieces, weight))

    def texts(self) -> dict[str, str]:
        origin, is_native = self._program._origin, self.settings.options.native
        inputs = [(value.source.name or "x", value.shape) for value in self._program._inputs]
        about = Description(
            self.name, origin.kind, self.settings.target.name, inputs, origin.numbers, self.tolerance, is_native
        )
        return {**port_files(self.model, self.weights, about), **({"ggml_nd.h": header_text()} if is_native else {})}

    def save(self, folder: Path, force: bool, more: Mapping[str, Callable[[BinaryIO], None]]) -> None:
        writers: dict[str, Callable[[BinaryIO], Any]] = {
            name: partial(_write_text, text) for name, text in self.texts().items()
        }
        keys: dict[str, str | int] = {"general.architecture": self.name, "ggml_nd.port.version": FORMAT_VERSION}
        writers[f"{self.name}.gguf"] = lambda file: write_gguf(file, keys, list(map(self._pending, self.types)))
        write_folder(folder, {**writers, **more}, force)

    def runner(self, folder: Path | None) -> Runner:
        """The calls that were printed: on the weights in this folder, or else on those before they were narrowed."""
        if folder is None:
            return Runner(self._space, self._program._inputs, self._program._outputs, self.model)
        file = read_model(folder / f"{self.name}.gguf")
        data = {entry.name: np.frombuffer(part.bytes_of(entry), np.uint8) for part, entry in file.tensors()}
        stored = {}
        for weight, dtype in self.types.items():  # one that was written as it lies is not mapped a second time
            is_as_given = dtype == weight.leaf.dtype and weight.recipe.owner.op == "leaf" and weight.recipe.op != "view"
            array = self._space.data(weight) if is_as_given else data[shortened(self.weights.names[weight])]
            stored[weight.leaf] = (leaf(dtype, weight.leaf.ne), array)
        return Runner(self._space, self._program._inputs, self._program._outputs, model=self.model, stored=stored)


def _write_text(text: str, file: BinaryIO) -> None:
    file.write(text.encode())
