"""From a module and its example to a program: one function, or entries that share a state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch import exporting
from ggml_nd.frontends.torch.arguments import as_numpy, example_of
from ggml_nd.frontends.torch.aten import Handler
from ggml_nd.frontends.torch.call import Call, calls_in
from ggml_nd.frontends.torch.entry_examples import sorted_calls
from ggml_nd.frontends.torch.entry_tracing import TracedEntry, traced_entries
from ggml_nd.frontends.torch.inputs import Declared
from ggml_nd.frontends.torch.noise import with_noise
from ggml_nd.frontends.torch.recording import CallStep, is_stateless
from ggml_nd.frontends.torch.repetitions import Recording, recorded
from ggml_nd.frontends.torch.size_search import fits
from ggml_nd.frontends.torch.snapshots import left_as_found
from ggml_nd.frontends.torch.state_forms import cannot_follow
from ggml_nd.frontends.torch.state_layout import SharedState
from ggml_nd.runtime.entries import Entries
from ggml_nd.runtime.program import Program
from ggml_nd.runtime.program_graph import FORWARD
from ggml_nd.runtime.replays import ExampleCall
from ggml_nd.shapes.dtypes import EXACT_LIMIT
from ggml_nd.tensor import Context


class TracedProgram(NamedTuple):
    entries: Entries
    traced: Mapping[str, TracedEntry]
    recording: Recording


def _require_examples_to_fit(entries: Entries, steps: Sequence[CallStep], traced: Mapping[str, TracedEntry]) -> None:
    """An entry is exported for one of its calls, and the others must take the same branches."""
    for number, step in enumerate(steps):
        graph, entry = entries.named(step.entry), traced[step.entry]
        sizes = dict.fromkeys(entries.state.sizes, EXACT_LIMIT) | entry.form.lengths_in(step.before)
        sizes |= {str(n): step.example.tensors[at].shape[axis] for (at, axis), n in entry.about.declared.items()}
        for condition in (c for c in graph.origin.conditions if not fits([c], sizes)):
            raise GgmlNdError(
                f"one graph cannot serve all calls of {step.entry}: as exported it needs {condition.render()}, "
                f"which call {number} does not meet. If the model's Python branches there, give each branch a method"
            )


def traced_program(
    module: Any, calls: Sequence[Call], ctx: Context, ops: Mapping[str, Handler], declared: Mapping[str, Declared]
) -> TracedProgram:
    """`declared` names more open sizes of some entries. The module is left as it was found."""
    given, examples = sorted_calls(module, calls, declared)
    layers = {
        path for path, part in module.named_modules(remove_duplicate=False) if not any(True for _ in part.children())
    }
    with left_as_found(module):
        recording = recorded(module, given, examples)
        traced = {entry.name: entry for entry in traced_entries(module, recording, examples, ctx, ops)}
        state, graphs = SharedState(list(traced.values()), layers, ctx), []
        for entry in traced.values():
            results = entry.imported.importer.exported.call_spec.out_spec.child(0)
            graphs.append(state.graph_of(entry, results.is_leaf() and entry.n_outputs > len(entry.written)))
    if not any(graph.outputs for graph in graphs):
        raise GgmlNdError("the model must return at least one tensor from one of its entries")
    graphs += filter(None, [state.reset_graph(graphs[0].origin)])
    entries, form, arrays = Entries(graphs, (), state.layout), traced[calls[0].entry].form, []
    _require_examples_to_fit(entries, recording.given, traced)
    for step in recording.given:
        own = list(map(as_numpy, step.example.tensors))
        arrays.append(ExampleCall(step.entry, with_noise(entries.named(step.entry), own, form.lengths_in(step.before))))
    lengths = [form.lengths_in(x) for step in recording.given for x in (step.before, step.after)]
    capacity = max((own[name] for own in lengths for name in state.layout.cached), default=0)
    return TracedProgram(replace(entries, examples=arrays, capacity=capacity), traced, recording)


def require_evaluating(module: Any) -> None:
    """Running statistics would be state like any other, but they change only where eval() was forgotten."""
    for path, part in module.named_modules():
        if part.training and getattr(part, "track_running_stats", False):
            raise cannot_follow(f"{path}._buffers.running_mean".lstrip("."), "as in training; is it in eval()?")


def from_torch(module: Any, inputs: Any, dynamic_shapes: Any, ctx: Context, ops: Mapping[str, Handler]) -> Program:
    if isinstance(module, torch.export.ExportedProgram):
        return exporting.from_exported(module, ctx, ops)
    if not isinstance(module, torch.nn.Module):
        raise GgmlNdError(f"expected a torch.nn.Module, not {type(module).__name__}")
    if (calls := calls_in(inputs)) and dynamic_shapes is not None:
        raise GgmlNdError("with a list of calls, give dynamic_shapes to each nd.Call")
    if not calls and is_stateless(module, example_of(inputs).copy()):
        return exporting.from_stateless(module, example_of(inputs), dynamic_shapes, ctx, ops)
    require_evaluating(module)
    return Program(traced_program(module, calls or [Call(FORWARD, inputs, dynamic_shapes)], ctx, ops, {}).entries)
