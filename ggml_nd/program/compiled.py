"""A program: built once, and run on new inputs, printed as C or saved as a port."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ggml_nd.emit.c import to_c
from ggml_nd.errors import GgmlNdError
from ggml_nd.graph.node import count_copies
from ggml_nd.ir.value import Value
from ggml_nd.notation.sizes import checked_sizes
from ggml_nd.program.exchange import host_array
from ggml_nd.program.function import function_of
from ggml_nd.program.running import Output, Runner, require_inputs
from ggml_nd.program.workspace import Workspace, as_stored
from ggml_nd.runtime.memory import Array
from ggml_nd.shapes.dtypes import dtype_of


class Program:
    """Call it with one array for each input. Get one from `Context.compile` or `from_torch`."""

    def __init__(self, space: Workspace, inputs: Sequence[Value], outputs: Sequence[Output], is_single: bool) -> None:
        self._space, self._inputs, self._outputs, self._is_single = space, inputs, outputs, is_single
        self._values = [output.value for output in outputs]
        require_inputs(inputs, self._values, "the outputs depend on the input {}, which is not among the inputs")
        self._runner = Runner(space, inputs, outputs)

    @property
    def copies(self) -> int:
        """How many of its calls only move data."""
        return count_copies(self._runner.calls.outputs)

    @property
    def constants(self) -> list[Array | None]:
        """What the function of `to_c` takes after the inputs. A wrapped tensor's place holds None."""
        function, sources = function_of(self._inputs, self._values, self._space.settings_for("cpu"), "forward")
        nodes = function.program.inputs[len(self._inputs) :]
        return [x.array if x.array is None else as_stored(x.array, node.dtype) for x, node in zip(sources, nodes)]

    def __call__(self, *arrays: Any, sizes: Mapping[str, int] | None = None) -> Any:
        """One array, or a tuple if `compile` was given a sequence. `sizes` gives those that no input's shape shows."""
        self._space.require_open()
        if len(arrays) != len(self._inputs):
            raise GgmlNdError(f"the program takes {len(self._inputs)} arrays, not {len(arrays)}")
        found = self._runner([_fitted(*pair) for pair in zip(arrays, self._inputs)], checked_sizes(sizes))
        return found[0] if self._is_single else tuple(found)

    def to_c(self, name: str = "forward", target: str = "any") -> str:
        """One function of the inputs, then each constant that the program uses, then the sizes it cannot read."""
        return to_c(function_of(self._inputs, self._values, self._space.settings_for(target), name)[0])


def _fitted(given: Any, value: Value) -> Array:
    array, carrier = host_array(given), value.source.carrier
    is_converted = value.dtype.numpy and value.dtype != dtype_of(carrier)  # as a model's int64 and float64 are
    if is_converted and array.dtype.kind == carrier.kind:
        return array.astype(value.dtype.carrier) if carrier.kind == "f" else array
    if array.dtype != carrier:
        raise GgmlNdError(f"the input of shape {value.shape} takes {carrier}, not {array.dtype}")
    return array
