"""A program: built once, and run on new inputs, printed as C or saved as a port."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ggml_nd.calls.node import count_copies
from ggml_nd.codegen.source_files import to_c
from ggml_nd.compiler.ir.intervals import ORDINARY_LIMIT
from ggml_nd.compiler.pipeline import lowered
from ggml_nd.errors import GgmlNdError
from ggml_nd.patterns.sizes import checked_sizes
from ggml_nd.planner.options import Options
from ggml_nd.runtime.flat_function import function_of
from ggml_nd.runtime.memory import Array, largest_magnitude
from ggml_nd.runtime.program_graph import ProgramGraph
from ggml_nd.runtime.runner import Runner, require_inputs
from ggml_nd.runtime.workspace import as_stored, wrapped_in


class Program:
    """Call it with one array for each input. Get one from `Context.compile` or `from_torch`."""

    def __init__(self, graph: ProgramGraph, is_single: bool) -> None:
        self._graph, self._space, self._is_single = graph, graph.space, is_single
        require_inputs(graph.inputs, graph.values, "the outputs depend on the input {}, which is not among the inputs")

    @cached_property
    def _runner(self) -> Runner:
        return self._runner_with(self._graph.own_options(self._space.options))

    @cached_property
    def _careful_runner(self) -> Runner:
        """For inputs that hold NaN or could give it."""
        return self._runner_with(replace(self._graph.own_options(self._space.options), trusts_inputs=False))

    def _runner_with(self, options: Options) -> Runner:
        model = lowered([*self._graph.inputs, *wrapped_in(self._graph.values)], self._graph.values, options)
        model = self._graph.in_half_range(model) if self._space.rounds_operands else model
        return Runner(self._space, self._graph.inputs, self._graph.outputs, model)

    @property
    def copies(self) -> int:
        """How many of its calls only move data."""
        return count_copies(self._runner.calls.outputs)

    @property
    def constants(self) -> list[Array | None]:
        """What the function of `to_c` takes after the inputs. A wrapped tensor's place holds None."""
        function, sources = function_of(
            self._graph.inputs, self._graph.values, self._space.options_for("cpu"), "forward"
        )
        nodes = function.program.inputs[len(self._graph.inputs) :]
        arrays = (self._space.evaluated(x.recipe) if x.recipe else x.array for x in sources)
        return [array if array is None else as_stored(array, node.dtype) for array, node in zip(arrays, nodes)]

    def __call__(self, *arrays: Any, sizes: Mapping[str, int] | None = None) -> Any:
        """One array, or a tuple if `compile` was given a sequence. `sizes` gives those that no input's shape shows."""
        self._space.require_open()
        if len(arrays) != len(self._graph.inputs):
            raise GgmlNdError(f"the program takes {len(self._graph.inputs)} arrays, not {len(arrays)}")
        given = self._graph.fitted(arrays)
        is_ordinary = all(_is_ordinary(given[place]) for place in self._runner.model.finite_inputs)
        found = (self._runner if is_ordinary else self._careful_runner)(given, checked_sizes(sizes))
        return found[0] if self._is_single else tuple(found)

    def save(
        self,
        folder: str | os.PathLike[str],
        name: str = "model",
        target: str = "any",
        weights: str | None = None,
        *,
        keep_weights: bool = False,
        force: bool = False,
    ) -> None:
        """A folder with NAME.h, NAME.c, NAME.gguf, main.c and CMakeLists.txt, which needs only ggml.

        `weights` is f32, f16, bf16, q8_0 or q4_0, for the operands of ggml_mul_mat and ggml_get_rows. `keep_weights`
        leaves each constant as it was given. Files with edits are replaced only with `force`.
        """
        from ggml_nd.runtime.saved_port import Port  # imports gguf

        Port(self._graph, name, target, weights, keep_weights).save(Path(folder), force, {})

    def to_c(self, name: str = "forward", target: str = "any") -> str:
        """One function of the inputs, then each constant that the program uses, then the sizes it cannot read."""
        options = self._graph.own_options(self._space.options_for(target))
        return to_c(function_of(self._graph.inputs, self._graph.values, options, name, self._graph.in_half_range)[0])


def _is_ordinary(array: Array) -> bool:
    if array.dtype.itemsize == 2 and array.dtype.kind == "u":  # bf16
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return array.dtype.kind != "f" or largest_magnitude(array) < ORDINARY_LIMIT
