"""The graph behind a program, which running, printing and saving all start from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ggml_nd.calls.model import Model
from ggml_nd.compiler.half_range import operands_in, with_operands_in_range
from ggml_nd.compiler.ir.value import Value
from ggml_nd.errors import GgmlNdError
from ggml_nd.planner.options import Options
from ggml_nd.runtime.exchange import host_array
from ggml_nd.runtime.memory import Array
from ggml_nd.runtime.runner import Output, Runner
from ggml_nd.runtime.workspace import Workspace
from ggml_nd.shapes.conditions import Condition


class Origin(NamedTuple):
    """What is known of the PyTorch model that a program was made from."""

    kind: str = ""
    numbers: Mapping[str, Mapping[str, float]] = {}  # each module's own, by its path
    conditions: tuple[Condition, ...] = ()  # under which its Python takes the branches that it took
    checkpoint: frozenset[str] | None = None  # the names of its weights
    example: Sequence[Array] | None = None  # its inputs, on which activations are measured
    output_names: Sequence[str] = ()


@dataclass(frozen=True)
class ProgramGraph:
    space: Workspace
    inputs: Sequence[Value]
    outputs: Sequence[Output]
    origin: Origin = field(default_factory=Origin)

    @property
    def values(self) -> list[Value]:
        return [output.value for output in self.outputs]

    def own_options(self, options: Options) -> Options:
        """The options, with what is known of the model that the graph came from."""
        return replace(options, conditions=self.origin.conditions, is_port=self.origin.checkpoint is not None)

    def in_half_range(self, model: Model) -> Model:
        """The model, with those operands of products scaled down that come near f16's limit on the example."""
        if self.origin.example is None or not (operands := operands_in(model)):
            return model
        runner = Runner(self.space.on_host, self.inputs, self.outputs, model)
        return with_operands_in_range(model, runner.peaks(operands, self.fitted(self.origin.example)))

    def fitted(self, arrays: Sequence[Any]) -> list[Array]:
        return [_fitted(*pair, self.origin.checkpoint is not None) for pair in zip(arrays, self.inputs)]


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
