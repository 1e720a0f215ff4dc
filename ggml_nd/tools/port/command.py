"""The steps of a port, from loading the model to checking the compiled C."""

from __future__ import annotations

import importlib.util
import math
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.patterns.sizes import parse_assignments
from ggml_nd.runtime.memory import Array
from ggml_nd.runtime.port_folder import require_replaceable
from ggml_nd.runtime.saved_port import Port, checked_name, checked_type
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.dtypes import dtype_of
from ggml_nd.shapes.size import numbers
from ggml_nd.tensor import Context
from ggml_nd.tools.port.executable import numbered_tensors
from ggml_nd.weights.streaming import write_gguf

if TYPE_CHECKING:
    from ggml_nd.frontends.torch.arguments import Example

_FAR_LIMIT = 1 << 18


@dataclass(frozen=True)
class PortTask:
    """What to port and how, with the names of the command's flags."""

    source: str
    output: str
    shapes: Sequence[str]
    sizes: Sequence[str]
    name: str
    target: str
    weights: str
    keep_weights: bool
    native: bool
    force: bool


class _Progress:
    def __init__(self) -> None:
        self._start = time.monotonic()

    def __call__(self, step: str) -> None:
        print(f"[{time.monotonic() - self._start:5.1f} s] {step}", file=sys.stderr, flush=True)


def _some(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def _sizes_that_fit(conditions: Sequence[Condition], name: str) -> list[str]:
    """The limits that only keep a tensor within ggml's are many, and seldom met, so they are left to the C."""
    shown = [c for c in conditions if not (c.relation == "<=" and isinstance(c.right, int) and c.right >= _FAR_LIMIT)]
    texts = [condition.render().replace(" ", "\0") for condition in shown] or ["all"]
    text = f"sizes that fit: {', '.join(texts)}" + f", up to the limits in {name}_check" * (
        len(shown) < len(conditions)
    )
    return [line.replace("\0", " ") for line in textwrap.wrap(text, 120, subsequent_indent="  ")]


def _summary(port: Port, folder: Path, checkpoint: frozenset[str] | None, has_open_sizes: bool) -> list[str]:
    lines = sum(len(port.texts()[f"{port.name}.{end}"].splitlines()) for end in "hc")
    counts, sizes = Counter[str](), Counter[str]()
    for weight, dtype in port.types.items():
        counts[dtype.name] += 1
        sizes[dtype.name] += dtype.byte_count(math.prod(numbers(weight.leaf.ne)))
    kinds = ", ".join(f"{counts[name]} as {name} ({size / 1e6:,.1f} MB)" for name, size in sizes.most_common())
    found = [f"{folder}: {lines} lines in {port.name}.h and {port.name}.c", f"weights: {kinds or 'none'}"]
    if port.type != "f32" and set(counts) - {port.type}:
        rows = f" whose rows divide by {block}" if (block := dtype_of(port.type).block) > 1 else ""
        found.append(f"  only the matrices of products and lookups{rows} become {port.type}; the rest stay floats")
    if checkpoint is not None and (tables := [name for name in port.weights.names.values() if name not in checkpoint]):
        found.append(f"  not in the checkpoint, so copy them from {port.name}.gguf: {_some(tables, 3)}")
    return found + _sizes_that_fit(port.files.conditions, port.name) * has_open_sizes


def write_port(job: PortTask) -> bool:
    """Writes the folder, prints a report, and says whether the port agrees with PyTorch."""
    name, folder = checked_name(job.name), Path(job.output)
    checked_type(job.weights)
    files = [*(f"{name}.{end}" for end in ("h", "c", "gguf")), "main.c", "CMakeLists.txt", "sample.gguf"]
    require_replaceable(folder, files, job.force)  # before the long steps
    if importlib.util.find_spec("torch") is None:
        raise GgmlNdError("port needs PyTorch: pip install 'ggml-nd[torch]'")
    progress = _Progress()
    progress(f"loading {job.source}")
    import torch

    from ggml_nd.frontends.torch import exporting, state
    from ggml_nd.frontends.torch.arguments import as_numpy
    from ggml_nd.tools.port import checking, examples, sources

    torch.manual_seed(0)
    source = sources.loaded(job.source)
    if source.exported is None:
        example, declared = examples.described(source, job.shapes, parse_assignments(job.sizes))
    elif job.shapes or job.sizes or source.example is None:
        raise GgmlNdError(
            "a .pt2 file must hold its example, and has its shapes already; export it again to change them"
        )
    else:
        example, declared = source.example, {}
    example = example.copy()
    model: Any = source.exported.module() if source.module is None else source.module

    def expected(inputs: Example) -> list[Array]:
        shapes = [tuple(x.shape) for x in inputs.tensors]
        with state.left_as_found(model), sources.blaming(f"the model, on inputs of shape {shapes},"):
            return inputs.results_of(model)

    wanted = expected(example)
    state.require_stateless(model, example)
    progress("exporting it with torch.export")
    exported = source.exported or exporting.exported_as_declared(model, example, declared)
    progress("reading its graph")
    imported = exporting.imported(exported, Context(native=job.native), declared, source.ops, source.module, example)
    if random := [name for name in imported.importer.used_weights if name in source.missing]:
        raise GgmlNdError(
            f"the checkpoint lacks weights that the model reads, which would be random: {_some(random, 20)}"
        )
    progress(f"lowering it for the target {job.target}")
    port = Port(imported.program._graph, name, job.target, job.weights, job.keep_weights)
    checkpoint = imported.program._graph.origin.checkpoint if job.keep_weights else None
    check, problem = checking.Check(port, imported, example, expected), None
    lines = _summary(port, folder, checkpoint, bool(imported.importer.scalars.example))
    progress("running it on ggml, against PyTorch")  # before it is written, so that an error leaves no folder
    try:
        for line in check.of_graph(wanted):
            lines.append(line)
    except checking.Difference as difference:
        problem = difference

    progress(f"writing {folder}")
    keys = {"ggml_nd.tolerance": port.tolerances.cpu, "ggml_nd.gpu_tolerance": port.tolerances.gpu}
    sample = [*numbered_tensors("input", list(map(as_numpy, example.tensors))), *numbered_tensors("output", wanted)]
    port.save(folder, job.force, {"sample.gguf": partial(write_gguf, keys=keys, tensors=sample)})
    print("\n".join(lines), flush=True)
    try:
        if problem is None:
            print("\n".join(check.of_c(folder)))
            return True
    except checking.Difference as difference:
        problem = difference
    print(f"{problem}\n{folder} holds this port, so that you can look into it. Do not use it as it is.")
    return False
