"""The steps of a port, from loading the model to checking the compiled C."""

from __future__ import annotations

import contextlib
import gc
import importlib.util
import math
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ggml_nd.calls.state import RESET
from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime.port_folder import require_replaceable
from ggml_nd.runtime.program_graph import FORWARD
from ggml_nd.runtime.quantizing import AUTO, checked_type
from ggml_nd.runtime.saved_port import Port, checked_error, checked_name
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.dtypes import F32, dtype_of
from ggml_nd.shapes.size import is_known, numbers
from ggml_nd.tensor import Context
from ggml_nd.tools.prose import some_of
from ggml_nd.weights.streaming import write_gguf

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
    samples: Sequence[str]
    weights: str
    error: float | None
    keep_weights: bool
    native: bool
    generate: bool
    force: bool


class _Progress:
    def __init__(self) -> None:
        self._start = time.monotonic()

    def __call__(self, step: str) -> None:
        print(f"[{time.monotonic() - self._start:5.1f} s] {step}", file=sys.stderr, flush=True)


def _sizes_that_fit(conditions: Sequence[Condition], name: str) -> list[str]:
    """The limits that only keep a tensor within ggml's are many, and seldom met, so they are left to the C."""
    shown = [c for c in conditions if not (c.relation == "<=" and isinstance(c.right, int) and c.right >= _FAR_LIMIT)]
    texts = [condition.render().replace(" ", "\0") for condition in shown] or ["all"]
    text = f"sizes that fit: {', '.join(texts)}" + f", up to the limits in {name}_check" * (
        len(shown) < len(conditions)
    )
    return [line.replace("\0", " ") for line in textwrap.wrap(text, 120, subsequent_indent="  ")]


def _state_summary(port: Port) -> list[str]:
    counts = Counter(
        (x.member, f"{port.state_types.get(x, F32).name}{' cache' * x.is_cache}") for x in port.entries.state.tensors
    )
    texts = [f"{member}{f'[{count}]' * (count > 1)} ({kind})" for (member, kind), count in counts.items()]
    return [f"state: {some_of(texts, 6)}"] * bool(texts)


def _summary(port: Port, folder: Path, checkpoint: frozenset[str] | None) -> list[str]:
    lines = sum(len(port.texts()[f"{port.name}.{end}"].splitlines()) for end in "hc")
    counts, sizes = Counter[str](), Counter[str]()
    for weight, dtype in port.types.items():
        counts[dtype.name] += 1
        sizes[dtype.name] += dtype.byte_count(math.prod(numbers(weight.leaf.ne)))
    kinds = ", ".join(f"{counts[name]} as {name} ({size / 1e6:,.1f} MB)" for name, size in sizes.most_common())
    found = [f"{folder}: {lines} lines in {port.name}.h and {port.name}.c", f"weights: {kinds or 'none'}"]
    if port.type not in ("f32", AUTO) and set(counts) - {port.type}:
        others = any(dtype.name != port.type for dtype in port.narrow_types)
        rows = f", or the next best type where rows do not divide by {dtype_of(port.type).block}" * others
        found.append(f"  only the matrices of products and lookups become {port.type}{rows}; the rest stay floats")
    if checkpoint is not None and (tables := [name for name in port.weights.names.values() if name not in checkpoint]):
        found.append(f"  not in the checkpoint, so copy them from {port.name}.gguf: {some_of(tables, 3)}")
    if port.entries.is_plain:
        has_open_sizes = not all(is_known(x.shape) for x in port.entries.graphs[0].inputs)
        return found + _sizes_that_fit(port.files.conditions[FORWARD], port.name) * has_open_sizes
    for graph in (graph for graph in port.entries.graphs if graph.name != RESET):
        found.append(f"{graph.name}({', '.join(f'{x.source.name}: {x.shape}' for x in graph.inputs)})")
        if conditions := port.files.conditions[graph.name]:
            found += [f"  {line}" for line in _sizes_that_fit(conditions, f"{port.name}_{graph.name}")]
    return found + _state_summary(port)


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """Each full collection walks the millions of objects that torch and a model's graphs hold."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def require_torch(command: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise GgmlNdError(f"{command} needs PyTorch: pip install 'ggml-nd[torch]'")


@collecting_seldom()
def write_port(job: PortTask) -> bool:
    """Writes the folder, prints a report, and says whether the port agrees with PyTorch."""
    name, folder = checked_name(job.name), Path(job.output)
    checked_error(checked_type(job.weights), job.error, bool(job.samples))
    files = [
        *(f"{name}.{end}" for end in ("h", "c", "gguf")),
        f"{name}_runner.h",
        "main.c",
        "CMakeLists.txt",
        "sample.gguf",
    ]
    require_replaceable(folder, files, job.force)  # before the long steps
    require_torch("port")
    progress = _Progress()
    progress(f"loading {job.source}")
    from ggml_nd.tools.port import checking, reading, sample_checking, sources, subjects

    source = sources.loaded(job.source)
    subject = subjects.subject_of(source, subjects.InputFlags(job.shapes, job.sizes, job.samples, job.generate))
    entries, used_weights, check_of = reading.read(source, subject, Context(native=job.native), job.generate, progress)
    if random := [name for name in dict.fromkeys(used_weights) if name in source.missing]:
        raise GgmlNdError(
            f"the checkpoint lacks weights that the model reads, which would be random: {some_of(random, 20)}"
        )
    progress(f"lowering it for the target {'cpu' if job.native else job.target}")
    subject = subjects.with_samples_for(subject, entries.is_plain)
    series = [sample_checking.series_of(entries, sample) for sample in subject.samples]
    port = Port(replace(entries, samples=series), name, job.target, job.weights, job.keep_weights, job.error, progress)
    check, problem = check_of(port), None
    lines = _summary(port, folder, entries.graphs[0].origin.checkpoint if job.keep_weights else None)
    progress("running it on ggml, against PyTorch")  # before it is written, so that an error leaves no folder
    try:
        for line in check.of_graph():
            lines.append(line)
        if subject.samples:
            lines += sample_checking.choices(port) if port.search else []
            for line in sample_checking.of_samples(port, subject, job.generate, check.require_exact):
                lines.append(line)
        elif any(dtype.quantized for dtype in port.narrow_types):
            lines.append(
                f"{port.type} was judged on noise, which allows no verdict on it; measure real inputs with --sample"
            )
    except checking.Difference as difference:
        problem = difference

    progress(f"writing {folder}")
    keys, sample = check.sample()
    keys |= {"ggml_nd.tolerance": port.tolerances.cpu, "ggml_nd.gpu_tolerance": port.tolerances.gpu}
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
