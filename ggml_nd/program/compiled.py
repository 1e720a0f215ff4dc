"""A program: built once, and run on new inputs, printed as C or saved as a port."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ggml_nd.emit.c import to_c
from ggml_nd.errors import GgmlNdError
from ggml_nd.graph.model import Model
from ggml_nd.graph.node import count_copies
from ggml_nd.ir.intervals import ORDINARY_LIMIT
from ggml_nd.ir.value import Value
from ggml_nd.lowering.functions import lowered
from ggml_nd.lowering.space import Settings
from ggml_nd.notation.sizes import checked_sizes
from ggml_nd.program.exchange import host_array
from ggml_nd.program.function import function_of
from ggml_nd.program.half_range import operands_in, with_operands_in_range
from ggml_nd.program.running import Output, Runner, require_inputs
from ggml_nd.program.workspace import Workspace, as_stored, wrapped_in
from ggml_nd.runtime.memory import Array, largest_magnitude
from ggml_nd.shapes.conditions import Condition


class Origin(NamedTuple):
    """What is known of the PyTorch model that a program was made from."""

    kind: str = ""
    numbers: Mapping[str, Mapping[str, float]] = {}  # each module's own, by its path
    conditions: tuple[Condition, ...] = ()  # under which its Python takes the branches that it took
    checkpoint: frozenset[str] | None = None  # the names of its weights
    example: Sequence[Array] | None = None  # its inputs, on which activations are measured


class Program:
    """Call it with one array for each input. Get one from `Context.compile` or `from_torch`."""

    def __init__(
        self,
        space: Workspace,
        inputs: Sequence[Value],
        outputs: Sequence[Output],
        is_single: bool,
        origin: Origin | None = None,
    ) -> None:
        self._space, self._inputs, self._outputs, self._is_single = space, inputs, outputs, is_single
        self._values, self._origin = [output.value for output in outputs], origin or Origin()
        require_inputs(inputs, self._values, "the outputs depend on the input {}, which is not among the inputs")

    @cached_property
    def _runner(self) -> Runner:
        return self._runner_with(self._settings(self._space.settings))

    @cached_property
    def _careful_runner(self) -> Runner:
        """For inputs that hold NaN or could give it."""
        return self._runner_with(replace(self._settings(self._space.settings), trusts_inputs=False))

    def _runner_with(self, settings: Settings) -> Runner:
        model = lowered([*self._inputs, *wrapped_in(self._values)], self._values, settings)
        model = self._in_half_range(model) if self._space.rounds_operands else model
        return Runner(self._space, self._inputs, self._outputs, model)

    def _in_half_range(self, model: Model) -> Model:
        """With those operands of products scaled down that come near f16's limit on the example."""
        if self._origin.example is None or not (operands := operands_in(model)):
            return model
        runner = Runner(self._space.on_host, self._inputs, self._outputs, model)
        return with_operands_in_range(model, runner.peaks(operands, self._fitted(self._origin.example)))

    def _settings(self, settings: Settings) -> Settings:
        return replace(settings, conditions=self._origin.conditions, is_port=self._origin.checkpoint is not None)

    @property
    def copies(self) -> int:
        """How many of its calls only move data."""
        return count_copies(self._runner.calls.outputs)

    @property
    def constants(self) -> list[Array | None]:
        """What the function of `to_c` takes after the inputs. A wrapped tensor's place holds None."""
        function, sources = function_of(self._inputs, self._values, self._space.settings_for("cpu"), "forward")
        nodes = function.program.inputs[len(self._inputs) :]
        arrays = (self._space.evaluated(x.recipe) if x.recipe else x.array for x in sources)
        return [array if array is None else as_stored(array, node.dtype) for array, node in zip(arrays, nodes)]

    def __call__(self, *arrays: Any, sizes: Mapping[str, int] | None = None) -> Any:
        """One array, or a tuple if `compile` was given a sequence. `sizes` gives those that no input's shape shows."""
        self._space.require_open()
        if len(arrays) != len(self._inputs):
            raise GgmlNdError(f"the program takes {len(self._inputs)} arrays, not {len(arrays)}")
        given = self._fitted(arrays)
        is_ordinary = all(_is_ordinary(given[place]) for place in self._runner.model.finite_inputs)
        found = (self._runner if is_ordinary else self._careful_runner)(given, checked_sizes(sizes))
        return found[0] if self._is_single else tuple(found)

    def _fitted(self, arrays: Sequence[Any]) -> list[Array]:
        return [_fitted(*pair, self._origin.checkpoint is not None) for pair in zip(arrays, self._inputs)]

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
        from ggml_nd.program.port import Port  # imports gguf

        Port(self, name, target, weights, keep_weights).save(Path(folder), force, {})

    def to_c(self, name: str = "forward", target: str = "any") -> str:
        """One function of the inputs, then each constant that the program uses, then the sizes it cannot read."""
        settings = self._settings(self._space.settings_for(target))
        return to_c(function_of(self._inputs, self._values, settings, name, self._in_half_range)[0])


def _is_ordinary(array: Array) -> bool:
    if array.dtype.itemsize == 2 and array.dtype.kind == "u":  # bf16
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return array.dtype.kind != "f" or largest_magnitude(array) < ORDINARY_LIMIT


def _fitted(given: Any, value: Value, is_from_torch: bool) -> Array:
    """A model's floats of any width come as f32, and its integers as i32."""
    if is_from_torch and str(getattr(given, "dtype", "")) == "torch.bfloat16":
        given = given.float()
    array, carrier = host_array(given), value.source.carrier
    if is_from_torch and array.dtype.kind == carrier.kind:
        return array.astype(carrier, copy=False) if carrier.kind == "f" else array
    if array.dtype != carrier:
        raise GgmlNdError(f"the input of shape {value.shape} takes {carrier}, not {array.dtype}")
    return array
