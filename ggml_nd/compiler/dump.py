"""The graph as text, at each of its stages, for whoever works on the compiler."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ggml_nd.calls.marks import Mark
from ggml_nd.calls.model import Model, Routine, RoutineCall
from ggml_nd.compiler.ir.value import Source, Value, needed
from ggml_nd.compiler.outlining import Module, Subgraph


def _attribute(item: Any) -> str:
    if isinstance(item, Source):
        return item.name or "unnamed"
    return item.kind if isinstance(item, Subgraph | Routine) else item.name if isinstance(item, Mark) else repr(item)


def of_graph(outputs: Sequence[Value]) -> list[str]:
    """One line for each value, with the path of its module."""
    names = {value: f"%{number}" for number, value in enumerate(needed(outputs))}
    lines = []
    for value, name in names.items():
        attributes = (f"{key}={_attribute(item)}" for key, item in vars(value.op).items())
        call = f"{type(value.op).__name__}({', '.join([*(names[x] for x in value.inputs), *attributes])})"
        scope = f"  # {value.scope[-1].path}" if value.scope else ""
        lines.append(f"{name} = {call}: {value.dtype.name} {value.shape}{scope}")
    return [*lines, f"return {', '.join(names[value] for value in outputs)}"]


def _function(kind: str, lines: Iterable[str]) -> list[str]:
    return [f"{kind or 'root'}:", *(f"  {line}" for line in lines)]


def of_modules(root: Module) -> list[str]:
    return [line for subgraph in root.subgraphs() for line in _function(subgraph.kind, of_graph(subgraph.outputs))]


def _of_routine(routine: Routine) -> Iterator[str]:
    names = {node: f"%{number}" for number, node in enumerate(routine.nodes)}
    for node, name in names.items():
        arguments = [
            *(names[x] for x in node.sources),
            *map(_attribute, [node.routine] if isinstance(node, RoutineCall) else node.args),
        ]
        called = routine.fields.get(node) or node.op
        yield f"{name} = {called}({', '.join(arguments)}): {node.dtype.name} {list(node.ne)}"
    yield f"return {', '.join(names[output.node] for output in routine.outputs)}"


def of_model(model: Model) -> list[str]:
    routines = dict.fromkeys(instance.routine for instance in model.root.walk())
    return [line for routine in routines for line in _function(routine.kind, _of_routine(routine))]
