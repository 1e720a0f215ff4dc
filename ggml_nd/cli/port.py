"""ggml-nd port"""

from __future__ import annotations

import argparse
import importlib.util
import math
import sys
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ggml_nd.emit.model.files import counts_in_floats
from ggml_nd.errors import GgmlNdError
from ggml_nd.notation.sizes import parse_assignments
from ggml_nd.program.executable import numbered_tensors
from ggml_nd.program.folder import require_replaceable
from ggml_nd.program.port import TOLERANCES, Port, checked_name, checked_type
from ggml_nd.runtime.memory import Array
from ggml_nd.shapes.dtypes import dtype_of
from ggml_nd.shapes.size import numbers
from ggml_nd.tensor import Context
from ggml_nd.weights.streaming import write_gguf

if TYPE_CHECKING:
    from ggml_nd.frontend.arguments import Example

_MOST_NAMED = 3


class _Progress:
    def __init__(self) -> None:
        self._start = time.monotonic()

    def __call__(self, step: str) -> None:
        print(f"[{time.monotonic() - self._start:5.1f} s] {step}", file=sys.stderr, flush=True)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)


def _summary(port: Port, folder: Path, checkpoint: frozenset[str] | None) -> list[str]:
    lines = sum(len((folder / f"{port.name}.{end}").read_bytes().splitlines()) for end in "hc")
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
        found.append(f"  not in the checkpoint, so copy them from {port.name}.gguf: {_some(tables)}")
    if counts_in_floats(port.model):
        found.append("it computes on whole numbers in f32, and the C does not notice if one passes 2^24")
    return found


def run(arguments: argparse.Namespace) -> int:
    name, folder = checked_name(arguments.name), Path(arguments.output)
    checked_type(arguments.weights)
    files = [*(f"{name}.{end}" for end in ("h", "c", "gguf")), "main.c", "CMakeLists.txt", "sample.gguf"]
    require_replaceable(folder, files, arguments.force)  # before the long steps
    if importlib.util.find_spec("torch") is None:
        raise GgmlNdError("port needs PyTorch: pip install 'ggml-nd[torch]'")
    progress = _Progress()
    progress(f"loading {arguments.source}")
    import torch

    from ggml_nd.frontend import checking, examples, exporting, sources
    from ggml_nd.frontend.arguments import as_numpy

    torch.manual_seed(0)
    source = sources.loaded(arguments.source)
    if source.exported is None:
        example, declared = examples.described(source, arguments.shapes, parse_assignments(arguments.sizes))
    elif arguments.shapes or arguments.sizes or source.example is None:
        raise GgmlNdError(
            "a .pt2 file must hold its example, and has its shapes already; export it again to change them"
        )
    else:
        example, declared = source.example, {}
    example = example.copy()
    model: Any = source.exported.module() if source.module is None else source.module

    def expected(inputs: Example) -> list[Array]:
        with sources.blaming(f"the model, on inputs of shape {[tuple(x.shape) for x in inputs.tensors]},"):
            return inputs.results_of(model)

    wanted = expected(example)
    progress("exporting it with torch.export")
    exported = source.exported or exporting.exported_as_declared(model, example, declared)
    progress("reading its graph")
    imported = exporting.imported(
        exported, Context(native=arguments.native), declared, source.ops, source.module, example
    )
    program = imported.program
    progress(f"lowering it for the target {arguments.target}")
    port = Port(program, name, arguments.target, arguments.weights, arguments.keep_weights)
    is_rounded = any(x.element_size() == 2 and x.is_floating_point() for x in exported.state_dict.values())
    limit = TOLERANCES["bf16" if is_rounded else "f32"]  # as PyTorch's own results are
    port.tolerance = max(port.tolerance, limit)
    sample = [*numbered_tensors("input", list(map(as_numpy, example.tensors))), *numbered_tensors("output", wanted)]
    progress(f"writing {folder}")
    port.save(
        folder,
        arguments.force,
        {"sample.gguf": partial(write_gguf, keys={"ggml_nd.tolerance": port.tolerance}, tensors=sample)},
    )
    progress("running it on ggml, against PyTorch")
    print("\n".join(_summary(port, folder, program._origin.checkpoint if arguments.keep_weights else None)))

    try:
        for line in checking.checked(port, folder, imported, example, wanted, expected, limit):
            print(line, flush=True)
    except checking.Difference as difference:
        print(f"{difference}\n{folder} holds this port, so that you can look into it. Do not use it as it is.")
        return 1
    return 0
