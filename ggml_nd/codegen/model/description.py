"""What the printer is told of a model, beside its calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ggml_nd.calls.model import Instance, Model, Routine
from ggml_nd.calls.state import StateLayout, StateTensor, Transition
from ggml_nd.codegen.model.readable_numbers import Hints
from ggml_nd.shapes.size import Shape


@dataclass(frozen=True, eq=False)
class EntryDescription:
    name: str
    model: Model
    inputs: Sequence[tuple[str, Shape]]
    # For each input, the limits of its type in PyTorch, if that is narrower than i32.
    ranges: Sequence[tuple[int, int] | None]
    finite_inputs: frozenset[int]
    output_names: Sequence[str]  # empty for one that has none
    transition: Transition

    @property
    def n_outputs(self) -> int:
        return len(self.model.root.routine.outputs) - len(self.transition.written)


@dataclass(frozen=True)
class Description:
    name: str
    kind: str
    target: str
    hints: Hints
    is_native: bool
    entries: Sequence[EntryDescription]
    state: StateLayout | None  # None for one stateless function, whose names in C have no entry's
    narrowable: frozenset[StateTensor]  # the state's tensors that may be f16


def root_of(models: Sequence[Model], is_plain: bool) -> Instance:
    """The module that the model's struct stands for. Unless the model is plain, it has a member for each entry."""
    if is_plain:
        return models[0].root
    return Instance("", Routine("", (), {}, (), {}, {}), {}, dict(enumerate(model.root for model in models)))
