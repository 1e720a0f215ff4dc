"""From a module and its calls to a program, and to the check that suits it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ggml_nd.frontends.torch import exporting
from ggml_nd.frontends.torch.arguments import Example
from ggml_nd.frontends.torch.module_paths import blaming
from ggml_nd.frontends.torch.programs import traced_program
from ggml_nd.frontends.torch.recording import is_stateless
from ggml_nd.frontends.torch.snapshots import left_as_found
from ggml_nd.runtime.entries import Entries
from ggml_nd.runtime.memory import Array
from ggml_nd.runtime.program_graph import FORWARD
from ggml_nd.tensor import Context
from ggml_nd.tools.port.call_checking import CallCheck
from ggml_nd.tools.port.checking import Check
from ggml_nd.tools.port.sources import ModelSource
from ggml_nd.tools.port.subjects import Subject


class ReadModel(NamedTuple):
    entries: Entries
    used_weights: list[str]
    check_of: Callable[..., Check | CallCheck]


def _with_entries(source: ModelSource, subject: Subject, ctx: Context, generates: bool) -> ReadModel:
    program = traced_program(subject.module, subject.calls, ctx, source.ops, subject.declared)
    used = [name for entry in program.traced.values() for name in entry.imported.importer.used_weights]
    entries = replace(program.entries, keys=subject.keys)
    if generates:
        from ggml_nd.tools.port.generating import in_pieces  # it imports transformers

        entries = in_pieces(entries)
    return ReadModel(entries, used, partial(CallCheck, program=program, module=subject.module, gives_logits=generates))


def read(
    source: ModelSource, subject: Subject, ctx: Context, generates: bool, progress: Callable[[str], None]
) -> ReadModel:
    model, example = subject.module, subject.example
    if example is None or (source.exported is None and not is_stateless(model, example)):
        progress("exporting its entries with torch.export")
        return _with_entries(source, subject, ctx, generates)

    def expected(inputs: Example) -> list[Array]:
        shapes = [tuple(x.shape) for x in inputs.tensors]
        with left_as_found(model), blaming(f"the model, on inputs of shape {shapes},"):
            return inputs.results_of(model)

    results, declared = expected(example), subject.declared[FORWARD]
    progress("exporting it with torch.export")
    exported = source.exported or exporting.exported_as_declared(model, example, declared)
    progress("reading its graph")
    imported = exporting.imported(exported, ctx, declared, source.ops, source.module, example)
    check_of = partial(Check, imported=imported, example=example, expected=expected, results=results)
    return ReadModel(imported.program._entries, imported.importer.used_weights, check_of)
