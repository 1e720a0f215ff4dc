"""A program as a port: C that needs only ggml, and its weights."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf.constants import GGML_QUANT_VERSION

from ggml_nd.calls.model import Weight
from ggml_nd.calls.node import leaf
from ggml_nd.calls.size_limits import ggml_conditions
from ggml_nd.codegen.model.description import Description, EntryDescription, root_of
from ggml_nd.codegen.model.files import FORMAT_VERSION, PortFiles
from ggml_nd.codegen.model.main_program import Tolerances
from ggml_nd.codegen.model.weights import CHANGED, Weights, shortened
from ggml_nd.codegen.names import is_free_function_name
from ggml_nd.compiler.entry_models import as_entries, only_attended, only_multiplied
from ggml_nd.compiler.half_range import with_operands_rounded
from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime import library
from ggml_nd.runtime.entries import Entries
from ggml_nd.runtime.memory import Array, largest_magnitude
from ggml_nd.runtime.one_pass import header_text
from ggml_nd.runtime.port_folder import write_folder
from ggml_nd.runtime.program_graph import ProgramGraph
from ggml_nd.runtime.runner import Runner
from ggml_nd.runtime.workspace import wrapped_in
from ggml_nd.shapes.dtypes import F16, F16_LARGEST, F32, DType, dtype_of
from ggml_nd.shapes.orders import shape_of
from ggml_nd.shapes.size import numbers
from ggml_nd.weights.streaming import Pending, write_gguf

# For each type of weights: the most that `port` lets it cost, which is also what `main` accepts unless told otherwise.
TOLERANCES = {"f32": 1e-4, "f16": 2e-2, "bf16": 1e-1, "q8_0": 1.5e-1, "q4_0": 7.5e-1}
ARCHITECTURE = "ggmlnd"  # GGUF allows only [a-z0-9]+, and a port's own name could be that of one of llama.cpp's
_CHUNK = 1 << 22  # elements that are converted at a time
_TAKEN_BY_MAIN = (
    "main",
    "binder",
    "tensor_file",
    "main_results",
    "writes",
    "ggml_nd",
    "gguf",
    "sample",
    "math",
    "errno",
    "sched",
    "signal",
    "unistd",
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
    return dtype.name == "bf16" or largest_magnitude(data) <= F16_LARGEST


class Port:
    def __init__(self, entries: Entries, name: object, target: object, weights: object, keeps_weights: bool) -> None:
        self.name, self.type, self.entries = checked_name(name), checked_type(weights), entries
        space, graphs = entries.space, entries.graphs
        self._space = space
        space.require_open()
        if any(wrapped_in(graph.values) for graph in graphs):
            raise GgmlNdError(
                "the program reads a wrapped ggml tensor, which cannot be saved; use an input or a constant"
            )
        options = space.options_for(target)
        options = space.options_for("cpu") if options.native else options
        self.options = replace(options, folds_constants=not keeps_weights, stores_tables=False)
        models = entries.in_half_range({graph.name: graph.lowered(self.options) for graph in graphs})
        models = models if entries.is_plain else as_entries(models, space.data)
        self.models = {
            name: replace(x, conditions=(*x.conditions, *ggml_conditions(x.nodes))) for name, x in models.items()
        }
        root = root_of(list(self.models.values()), entries.is_plain)
        self.weights = Weights(root)
        self.types = {weight: self._type_of(weight) for weight in self.weights.names}
        narrowable = only_attended(self.models.values(), entries.state.tensors)
        self.state_types = dict.fromkeys(narrowable, F32 if self.type == "f32" else F16)
        self.tolerances = Tolerances(TOLERANCES[self.type], max(TOLERANCES[self.type], TOLERANCES["f16"]))
        self._narrowed: dict[Weight, Array] = {}  # those that were run before they are written
        origin, state = graphs[0].origin, None if entries.is_plain else entries.state
        described = list(map(self._described, graphs))
        about = Description(
            self.name, origin.kind, options.target.name, origin.numbers, options.native, described, state, narrowable
        )
        self.files = PortFiles(about, root, self.weights)

    def _described(self, graph: ProgramGraph) -> EntryDescription:
        model, inputs = self.models[graph.name], [(value.source.name or "x", value.shape) for value in graph.inputs]
        ranges = [_range_of(value.source.carrier) for value in graph.inputs]
        finite = model.finite_inputs
        if self.entries.state.tensors:  # a NaN may reach a later call
            finite = frozenset(place for place, value in enumerate(graph.inputs) if value.source.carrier.kind == "f")
        names = graph.origin.output_names or [""] * len(graph.outputs)
        return EntryDescription(graph.name, model, inputs, ranges, finite, names, graph.transition)

    def _type_of(self, weight: Weight) -> DType:
        dtype = dtype_of(self.type)
        is_narrowed = weight in self.weights.matrices and weight.leaf.ne[0] % dtype.block == 0
        return dtype if is_narrowed else weight.leaf.dtype

    def _pieces(self, weight: Weight) -> Iterator[Array]:
        if weight in self._narrowed:
            yield self._narrowed[weight]
            return
        data, dtype = self._space.data(weight), self.types[weight]
        if dtype != weight.leaf.dtype and not _fits_type(data, dtype):
            name = self.weights.names[weight].removesuffix(CHANGED)
            raise GgmlNdError(f"{name} has values that {dtype.name} cannot hold; use bf16 or f32")
        yield from [data] if dtype == weight.leaf.dtype else _converted(data, dtype, *numbers(weight.leaf.ne[:1]))

    def _pending(self, weight: Weight) -> Pending:
        shape = numbers(shape_of(weight.leaf.ne))
        shape = shape[next((axis for axis, size in enumerate(shape) if size != 1), 3) :]
        if weight.recipe.is_leaf and (array := weight.sources[weight.recipe].array) is not None:
            shape = weight.leaf.dtype.element_shape(array) if weight.leaf.dtype.quantized else array.shape
        return Pending(shortened(self.weights.names[weight]), self.types[weight], shape, partial(self._pieces, weight))

    def texts(self) -> dict[str, str]:
        return self.files.texts(self.tolerances) | ({"ggml_nd.h": header_text()} if self.options.native else {})

    def save(self, folder: Path, force: bool, more: Mapping[str, Callable[[BinaryIO], None]]) -> None:
        writers: dict[str, Callable[[BinaryIO], Any]] = {
            name: partial(_write_text, text) for name, text in self.texts().items()
        }
        keys: dict[str, Any] = {
            "general.architecture": ARCHITECTURE,
            "general.name": self.name,
            "ggml_nd.port.version": FORMAT_VERSION,
            "ggml_nd.port.id": self.files.identity,
            **self.entries.keys,
        }
        if F16 in self.state_types.values():
            keys["ggml_nd.port.cache_type"] = F16.name
        if matrices := [x for x in only_multiplied(self.models.values()) if self.types[x].quantized]:
            keys["ggml_nd.port.matrices"] = [shortened(self.weights.names[weight]) for weight in matrices]
        if any(dtype.quantized for dtype in self.types.values()):
            keys["general.quantization_version"] = GGML_QUANT_VERSION
        writers[f"{self.name}.gguf"] = lambda file: write_gguf(file, keys, list(map(self._pending, self.types)))
        write_folder(folder, {**writers, **more}, force)

    def runners(self, is_narrowed: bool, is_rounded: bool = False) -> dict[str, Runner]:
        """Each entry's calls as they are printed, with the weights in f32 or in their stored types.

        `is_rounded` rounds the operands of products to f16, as GPUs do.
        """
        narrow = {weight: dtype for weight, dtype in self.types.items() if is_narrowed and dtype != weight.leaf.dtype}
        for weight in narrow.keys() - self._narrowed.keys():
            self._narrowed[weight] = np.concatenate(list(self._pieces(weight)))
        stored = {w.leaf: (leaf(dtype, w.leaf.ne), self._narrowed[w]) for w, dtype in narrow.items()}
        few_bits = {*stored, *(x.leaf for x, dtype in self.state_types.items() if is_narrowed and dtype == F16)}
        models = {name: with_operands_rounded(x, few_bits) if is_rounded else x for name, x in self.models.items()}
        return {x.name: Runner(self._space, x.inputs, x.outputs, models[x.name], stored) for x in self.entries.graphs}


def _range_of(carrier: np.dtype[Any]) -> tuple[int, int] | None:
    """Of a type that comes as i32, and holds less."""
    if carrier.kind not in "biu" or carrier.itemsize >= 4:
        return None
    return (0, 1) if carrier.kind == "b" else (int(np.iinfo(carrier).min), int(np.iinfo(carrier).max))


def _write_text(text: str, file: BinaryIO) -> None:
    file.write(text.encode())
