"""The graph behind a program, which running, printing and saving all start from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ggml_nd.calls.model import Model
from ggml_nd.calls.state import Transition
from ggml_nd.compiler.ir.value import Value
from ggml_nd.compiler.pipeline import lowered
from ggml_nd.errors import GgmlNdError
from ggml_nd.planner.options import Options
from ggml_nd.runtime.exchange import host_array
from ggml_nd.runtime.memory import Array
from ggml_nd.runtime.runner import Output
from ggml_nd.runtime.workspace import Workspace, wrapped_in
from ggml_nd.shapes.conditions import Condition

FORWARD = "forward"


class Origin(NamedTuple):
    """What is known of the PyTorch model that a program was made from."""

    kind: str = ""
    numbers: Mapping[str, Mapping[str, float]] = {}  # each module's own, by its path
    conditions: tuple[Condition, ...] = ()  # under which its Python takes the branches that it took
    checkpoint: frozenset[str] | None = None  # the names of its weights
    output_names: Sequence[str] = ()


@dataclass(frozen=True)
class ProgramGraph:
    space: Workspace
    inputs: Sequence[Value]
    outputs: Sequence[Output]
    origin: Origin = field(default_factory=Origin)
    is_single: bool = False  # whether its one output is returned as it is, and not in a tuple
    name: str = FORWARD
    effects: Sequence[Value] = ()
    transition: Transition = field(default_factory=Transition)
    noise: Sequence[str] = ()  # for each of the last inputs, which stand for random draws: "normal" or "uniform"

    @property
    def values(self) -> list[Value]:
        return [*(output.value for output in self.outputs), *self.effects]

    def lowered(self, options: Options) -> Model:
        return lowered([*self.inputs, *wrapped_in(self.values)], self.values, self.own_options(options))

    def own_options(self, options: Options) -> Options:
        """The options, with what is known of the model that the graph came from."""
        return replace(options, conditions=self.origin.conditions, is_port=self.origin.checkpoint is not None)

    def fitted(self, arrays: Sequence[Any]) -> list[Array]:
        if len(arrays) != len(self.inputs):
            what = "the program" if self.name == FORWARD else self.name
            raise GgmlNdError(f"{what} takes {len(self.inputs)} arrays, not {len(arrays)}")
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
