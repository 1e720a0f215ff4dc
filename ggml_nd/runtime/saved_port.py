"""A program as a port: C that needs only ggml, and its weights."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf.constants import GGML_QUANT_VERSION

from ggml_nd.calls.model import Weight
from ggml_nd.calls.size_limits import ggml_conditions
from ggml_nd.calls.state import StateTensor
from ggml_nd.codegen.model.description import Description, EntryDescription, root_of
from ggml_nd.codegen.model.files import FORMAT_VERSION, PortFiles
from ggml_nd.codegen.model.main_program import Tolerances
from ggml_nd.codegen.model.module_tree import tree_keys
from ggml_nd.codegen.model.weights import Weights, shortened
from ggml_nd.codegen.names import is_free_function_name
from ggml_nd.compiler.entry_models import as_entries, only_attended, only_multiplied
from ggml_nd.compiler.half_range import with_operands_rounded
from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime.entries import Entries
from ggml_nd.runtime.one_pass import header_text
from ggml_nd.runtime.port_folder import write_folder
from ggml_nd.runtime.program_graph import ProgramGraph
from ggml_nd.runtime.quantizing import AUTO, TOLERANCES, checked_type, measured_columns
from ggml_nd.runtime.replays import Replayer
from ggml_nd.runtime.runner import Runner
from ggml_nd.runtime.stored_weights import StoredWeights
from ggml_nd.runtime.type_search import SearchResult, TypeSearch, held_out
from ggml_nd.runtime.workspace import wrapped_in
from ggml_nd.shapes.dtypes import F16, F32, dtype_of
from ggml_nd.shapes.orders import shape_of
from ggml_nd.shapes.size import numbers
from ggml_nd.weights.streaming import Pending, write_gguf

ARCHITECTURE = "ggmlnd"  # GGUF allows only [a-z0-9]+, and a port's own name could be that of one of llama.cpp's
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


def checked_error(weights: str, error: object, has_samples: bool) -> float | None:
    if error is None and weights != AUTO:
        return None
    if not has_samples:
        raise GgmlNdError("an error is measured on real inputs, so give some with --sample (samples=)")
    if not isinstance(error, int | float) or not 0 < error < 1:
        raise GgmlNdError("give the error that the outputs may have, between 0 and 1, as in --error 0.02 (error=0.02)")
    return float(error)


class Port:
    def __init__(
        self,
        entries: Entries,
        name: object,
        target: object,
        weights: object,
        keeps_weights: bool,
        error: object = None,
        progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.name, self.type, self.entries = checked_name(name), checked_type(weights), entries
        self.error = checked_error(self.type, error, bool(entries.samples))
        space, graphs = entries.space, entries.graphs
        self._space = space
        space.require_open()
        if any(wrapped_in(graph.values) for graph in graphs):
            raise GgmlNdError(
                "the program reads a wrapped ggml tensor, which cannot be saved; use an input or a constant"
            )
        options = space.options_for(target)
        self.options = replace(options, folds_constants=not keeps_weights, stores_tables=False)
        models = entries.in_half_range({graph.name: graph.lowered(self.options) for graph in graphs})
        models = models if entries.is_plain else as_entries(models, space.data)
        self.models = {
            name: replace(x, conditions=(*x.conditions, *ggml_conditions(x.nodes))) for name, x in models.items()
        }
        root = root_of(list(self.models.values()), entries.is_plain)
        self.weights = Weights(root)
        narrowable = only_attended(self.models.values(), entries.state.tensors)
        self.search: SearchResult | None = None
        self._choose_types(narrowable, progress)
        kinds = [self.type] if self.search is None else [dtype.name for dtype in (F32, *self.search.types.values())]
        tolerance = max(TOLERANCES[kind] for kind in kinds)
        self.tolerances = Tolerances(tolerance, max(tolerance, TOLERANCES["f16"]))
        origin, state = graphs[0].origin, None if entries.is_plain else entries.state
        described = list(map(self._described, graphs))
        about = Description(
            self.name, origin.kind, options.target.name, origin.numbers, options.native, described, state, narrowable
        )
        self.files = PortFiles(about, root, self.weights)
        self._tree_keys = tree_keys(root, origin.kind, self.weights)

    def _described(self, graph: ProgramGraph) -> EntryDescription:
        model, inputs = self.models[graph.name], [(value.source.name or "x", value.shape) for value in graph.inputs]
        ranges = [_range_of(value.source.carrier) for value in graph.inputs]
        finite = model.finite_inputs
        if self.entries.state.tensors:  # a NaN may reach a later call
            finite = frozenset(place for place, value in enumerate(graph.inputs) if value.source.carrier.kind == "f")
        names = graph.origin.output_names or [""] * len(graph.outputs)
        return EntryDescription(graph.name, model, inputs, ranges, finite, names, graph.transition)

    @cached_property
    def replayer(self) -> Replayer:
        return self.entries.replayer(self.models)

    def _choose_types(self, caches: Collection[StateTensor], progress: Callable[[str], None]) -> None:
        samples, columns = self.entries.samples, {}
        if samples and (self.type == AUTO or dtype_of(self.type).quantized):
            progress("measuring which columns of the weights matter")
            seen = [x for at, x in enumerate(samples) if self.type != AUTO or at not in held_out(len(samples))]
            columns = measured_columns(self.replayer, self.models, list(self.weights.matrices), seen)
        self.stored = StoredWeights(self._space, self.weights, columns)
        if self.error is not None and self.type == AUTO:
            self.search = TypeSearch(self.replayer, self.stored, caches, samples, progress).search(self.error)
            narrow, state_type = self.search.types, self.search.state_type
        else:
            narrow, state_type = self.stored.types_for(dtype_of(self.type)), F32 if self.type == "f32" else F16
        self.types = {weight: narrow.get(weight, weight.leaf.dtype) for weight in self.weights.names}
        self.state_types = dict.fromkeys(caches, state_type)
        self.narrow_types = {dtype for weight, dtype in self.types.items() if dtype != weight.leaf.dtype}
        self.is_exact = not self.narrow_types and F16 not in self.state_types.values()

    def _pending(self, weight: Weight) -> Pending:
        shape = numbers(shape_of(weight.leaf.ne))
        shape = shape[next((axis for axis, size in enumerate(shape) if size != 1), 3) :]
        if weight.recipe.is_leaf and (array := weight.sources[weight.recipe].array) is not None:
            shape = weight.leaf.dtype.element_shape(array) if weight.leaf.dtype.quantized else array.shape
        pieces = partial(self.stored.pieces, weight, self.types[weight])
        return Pending(shortened(self.weights.names[weight]), self.types[weight], shape, pieces)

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
            **self._tree_keys,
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
        stored = self.stored.leaves(self.types if is_narrowed else {})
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
