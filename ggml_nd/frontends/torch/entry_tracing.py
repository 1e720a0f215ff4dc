"""Finds the form of a module's state, and exports each entry as a pure function of that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ggml_nd.compiler.ir.value import Value
from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch import exporting
from ggml_nd.frontends.torch.arguments import Example, as_numpy, tensors_in
from ggml_nd.frontends.torch.aten import Handler
from ggml_nd.frontends.torch.comparing import error_of
from ggml_nd.frontends.torch.entry_examples import EntryExample
from ggml_nd.frontends.torch.noise import FixedNoise
from ggml_nd.frontends.torch.pure_entries import UNSET_COUNTER, UNSET_TENSOR, first_mismatch, pure_module, pure_results
from ggml_nd.frontends.torch.recording import CallStep, seeded
from ggml_nd.frontends.torch.repetitions import Recording
from ggml_nd.frontends.torch.state_forms import (
    Quantity,
    StateForm,
    cannot_follow,
    changed_once,
    forms_to_try,
    shown,
)
from ggml_nd.frontends.torch.state_graphs import bare
from ggml_nd.runtime.program_graph import ProgramGraph
from ggml_nd.shapes.size import Size, symbol
from ggml_nd.tensor import Context

_MOST_REFINEMENTS = 4
_SAME_IN_WALKS = 5e-3  # their inputs can be large, and a softmax then magnifies rounding
_RECORDED = 1e-3  # the graph has the same ops, though not always the same kernels
_LEAST_OPEN = 2  # export takes a size of 0 or 1 in its example for a fixed one


@dataclass(frozen=True, eq=False)
class TracedEntry:
    """An entry's pure function as a program. `pure_module` gives the order of its inputs and outputs."""

    name: str
    about: EntryExample
    written: Sequence[int]
    form: StateForm
    pure: Any
    example: Example
    imported: exporting.Imported
    needs: frozenset[str]  # the paths of the state that must not be None when it is called

    @property
    def graph(self) -> ProgramGraph:
        return self.imported.program._graph

    @property
    def n_outputs(self) -> int:
        """Its results, and the inputs that it writes."""
        return len(self.graph.outputs) - len(self.form.tensors) - len(self.form.counters) - len(self.form.lazy)

    @cached_property
    def old(self) -> dict[str, Value]:
        return dict(zip(self.form.tensors, self.graph.inputs[len(self.about.names) :]))

    @cached_property
    def new(self) -> dict[str, Value | None]:
        """The new value of each tensor and counter, or None where the entry assigns None."""
        pairs = zip((*self.form.tensors, *self.form.counters), self.graph.values[self.n_outputs :])
        return {
            path: None if x.shape == (UNSET_TENSOR if path in self.old else UNSET_COUNTER) else x for path, x in pairs
        }

    def leaves(self, path: str) -> bool:
        """Whether the entry leaves this tensor or counter as it is."""
        if (new := self.new[path]) is None:
            return False
        return (
            bare(new) is self.old[path]
            if path in self.old
            else self.new_sizes[path, None] == self.form.size_of((path, None))
        )

    @property
    def makes_lazy_constants(self) -> bool:
        return all(x.is_constant for x in self.graph.values[self.n_outputs + len(self.new) :])

    @cached_property
    def new_sizes(self) -> dict[Quantity, Size]:
        found: dict[Quantity, Size] = {}
        for path, value in self.new.items():
            if path not in self.old:
                found[path, None] = 0 if value is None else value.shape[0] + self.form.sizes[path, None][1]
            elif value is None:
                found |= {quantity: 0 for quantity in self.form.sizes if quantity[0] == path}
            elif value.ndim == self.old[path].ndim:
                found |= {(path, axis): size for axis, size in enumerate(value.shape)}
            else:
                raise cannot_follow(path, "to another number of axes")
        return found


def _require_recorded(pure: Any, exported: Any, example: Example) -> None:
    """Export misses some writes, such as one through `data`, and its graph then gives the old state."""
    inputs, graph = example.perturbed(), exported.graph_module
    try:
        wanted = pure_results(pure, inputs)
    except Exception:  # the model may refuse other values
        inputs, wanted = example, pure_results(pure, example)
    with seeded(), FixedNoise():
        found = tensors_in(torch.fx.Interpreter(graph).run(*inputs.copy().placeholders_of(exported)))
    if error_of(list(map(as_numpy, found)), wanted) > _RECORDED:
        raise GgmlNdError("torch.export does not record all that it does; does it write through .data or NumPy?")


class _Mismatch(GgmlNdError):
    """A form of the state does not explain a recorded call."""


class _Tracer:
    def __init__(
        self,
        module: Any,
        recording: Recording,
        examples: Mapping[str, EntryExample],
        ctx: Context,
        ops: Mapping[str, Handler],
    ) -> None:
        self._module, self._recording, self._examples, self._ctx, self._ops = module, recording, examples, ctx, ops
        self._steps = [*recording.given, *recording.repeated]
        self._all = [*self._steps, *recording.walks]

    def _mismatch(self, form: StateForm, step: CallStep, path: str) -> _Mismatch:
        unset = [x for x in (*form.tensors, *form.counters) if x in form.unset_in(step.before)]
        if unset:
            path, reason = (
                path if path in unset else unset[0],
                f"and {step.entry} treats None there as neither empty nor zeros",
            )
        elif others := [x for x in changed_once(self._steps) if x not in form.tensors and x not in form.counters]:
            path, reason = others[0], "and only tensors and ints that every call reads alike can be state"
        elif path:
            reason = "in a way that its tensors and ints do not explain; do two attributes share one tensor?"
        else:
            return _Mismatch(f"{step.entry} gives other results when it is called again, though no attribute shows why")
        return _Mismatch(str(cannot_follow(path, reason)))

    def _needs(self, form: StateForm, entry: str, pure: Any, written: Sequence[int]) -> frozenset[str]:
        """Checks the pure function against the recorded calls, and gives the paths that must not be None for it."""
        unset = {path for step in self._all for x in (step.before, step.after) for path in form.unset_in(x)}
        for step in (step for step in self._steps if step.entry == entry):
            if (path := first_mismatch(pure, written, form, step)) is not None:
                raise self._mismatch(form, step, path)
            unset -= form.unset_in(step.before)
        taken, refused = set[str](), set[str]()
        for step in (step for step in self._recording.walks if step.entry == entry):
            doubtful = unset & form.unset_in(step.before)
            if (path := first_mismatch(pure, written, form, step, _SAME_IN_WALKS)) is not None and not doubtful:
                raise self._mismatch(form, step, path)
            (taken if path is None else refused).update(doubtful)
        return frozenset(unset - (taken - refused))

    def _traced(
        self, form: StateForm, entry: str, pure: Any, written: Sequence[int], needs: frozenset[str]
    ) -> TracedEntry:
        about = self._examples[entry]

        def fitness(step: CallStep) -> tuple[int, int]:
            sizes = [
                *form.lengths_in(step.before).values(),
                *(step.example.tensors[at].shape[axis] for at, axis in about.declared),
            ]
            return -len(form.unset_in(step.before)), sum(size >= _LEAST_OPEN for size in sizes)

        step, count = max((step for step in self._steps if step.entry == entry), key=fitness), len(about.names)
        inputs = about.with_sizes(step.example, lambda n: max(n, _LEAST_OPEN)).tensors
        example = Example((*inputs, *form.inputs_from(step.before, _LEAST_OPEN)), {}).copy()
        shapes = [*map(form.shape_of, form.tensors), *((symbol(name),) for name in form.lengths_in(step.before))]
        axes = ((at, axis, size) for at, shape in enumerate(shapes, count) for axis, size in enumerate(shape))
        declared = {**about.declared, **{(at, axis): size for at, axis, size in axes if not isinstance(size, int)}}
        try:
            exported = exporting.exported_as_declared(pure, example, declared)
            _require_recorded(pure, exported, example)
            imported = exporting.imported(exported, self._ctx, declared, self._ops, pure, example)
            exporting.sufficing(imported, example)
        except GgmlNdError as error:
            state = ", ".join(map(shown, [*form.counters, *form.tensors][:3]))
            raise GgmlNdError(f"in {entry}{state and f', with the state {state}'}: {error}") from error
        return TracedEntry(entry, about, written, form, pure, example, imported, needs)

    def _with_form(self, form: StateForm) -> list[TracedEntry]:
        for _ in range(_MOST_REFINEMENTS):
            form.template.restore()
            ready = []
            for entry, about in self._examples.items():
                written = sorted({place for step in self._all if step.entry == entry for place in step.written})
                pure = pure_module(self._module, entry, about.like, written, form)
                ready.append((entry, pure, written, self._needs(form, entry, pure, written)))
            traced = [self._traced(form, *parts) for parts in ready]
            if not all(entry.makes_lazy_constants for entry in traced):
                raise _Mismatch(
                    str(cannot_follow(form.lazy[0], "and only its first call sets it, from that call's inputs"))
                )
            changed = {path for step in self._all for path in step.changed}
            if idle := [x for x in traced[0].new if x not in changed and all(entry.leaves(x) for entry in traced)]:
                form = form.without(idle)  # calls only assign them to themselves
                continue
            if (refined := form.refined([entry.new_sizes for entry in traced])) is form:
                return traced
            form = refined
        raise cannot_follow(next(iter(form.sizes))[0], "and its sizes follow no rule that we could find")

    def traced(self) -> list[TracedEntry]:
        problems = []
        for form in forms_to_try(self._steps, len(self._recording.given), self._recording.walks):
            try:
                return self._with_form(form)
            except _Mismatch as problem:
                problems += [] if form.lazy or form.opened else [problem]
        raise GgmlNdError(str(problems[0]))


def traced_entries(
    module: Any, recording: Recording, examples: Mapping[str, EntryExample], ctx: Context, ops: Mapping[str, Handler]
) -> list[TracedEntry]:
    """It leaves the module as in the template of the entries' form."""
    return _Tracer(module, recording, examples, ctx, ops).traced()
