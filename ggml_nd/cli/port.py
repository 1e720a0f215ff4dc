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

from ggml_nd.errors import GgmlNdError
from ggml_nd.notation.sizes import parse_assignments
from ggml_nd.program.folder import require_replaceable
from ggml_nd.program.port import TOLERANCES, Port, checked_name, checked_type
from ggml_nd.program.workspace import as_stored
from ggml_nd.runtime.memory import Array, contiguous
from ggml_nd.shapes.dtypes import dtype_of
from ggml_nd.shapes.size import names_in, numbers
from ggml_nd.tensor import Context
from ggml_nd.weights.streaming import Pending, write_gguf

if TYPE_CHECKING:
    from ggml_nd.frontend.arguments import Example
    from ggml_nd.frontend.exporting import Imported

_MOST_NAMED = 3


class _Progress:
    def __init__(self) -> None:
        self._start = time.monotonic()

    def __call__(self, step: str) -> None:
        print(f"[{time.monotonic() - self._start:5.1f} s] {step}", file=sys.stderr, flush=True)


def _pending(name: str, array: Array) -> Pending:
    stored = array.astype("f4", copy=False) if array.dtype.kind == "f" else as_stored(array, dtype_of("i32")).view("i4")
    return Pending(name, dtype_of(stored.dtype), stored.shape, lambda: [contiguous(stored)])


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
    if set(counts) - {port.type}:
        rows = f" whose rows divide by {block}" if (block := dtype_of(port.type).block) > 1 else ""
        found.append(
            f"  only operands of ggml_mul_mat and ggml_get_rows{rows} become {port.type}; the rest stay floats"
        )
    if checkpoint is not None and (tables := [name for name in port.weights.names.values() if name not in checkpoint]):
        found.append(f"  not in the checkpoint, so copy them from {port.name}.gguf: {_some(tables)}")
    return found


def _cause(imported: Imported, example: Example, port: Port, wanted: Sequence[Array]) -> str:
    from ggml_nd.frontend.comparing import error_of, first_difference

    plain, limit = imported.program(*example.tensors), TOLERANCES["f32"]
    if port.type != "f32" and error_of(plain if isinstance(plain, tuple) else [plain], wanted) <= limit:
        return f"With f32 weights it is right, so {port.type} loses too much for this model."
    if where := first_difference(*imported, example, limit):
        return f"The first module that differs is {where}"
    return "No module differs from the exported graph, so the model does something that torch.export did not record."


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

    from ggml_nd.frontend import comparing, examples, exporting, sources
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
    exported = source.exported or exporting.exported_from(model, example, examples.dynamic_shapes(example, declared))
    progress("reading its graph")
    imported = exporting.imported(
        exported, Context(native=arguments.native), declared, source.ops, source.module, example
    )
    program = imported.program
    progress(f"lowering it for the target {arguments.target}")
    port = Port(program, name, arguments.target, arguments.weights, arguments.keep_weights)
    if any(x.element_size() == 2 and x.is_floating_point() for x in exported.state_dict.values()):
        port.tolerance = max(port.tolerance, TOLERANCES["bf16"])  # PyTorch's own results are rounded
    sample = [_pending(f"input.{at}", as_numpy(x)) for at, x in enumerate(example.tensors)]
    sample += [_pending(f"output.{at}", x) for at, x in enumerate(wanted)]
    progress(f"writing {folder}")
    port.save(
        folder,
        arguments.force,
        {"sample.gguf": partial(write_gguf, keys={"ggml_nd.tolerance": port.tolerance}, tensors=sample)},
    )
    progress("running it on ggml, against PyTorch")
    print("\n".join(_summary(port, folder, program._origin.checkpoint if arguments.keep_weights else None)))

    runner, shapes = port.runner(folder), [value.shape for value in program._inputs]
    own = {size: imported.importer.scalars.example[size] for size in names_in(n for shape in shapes for n in shape)}
    tried = [own, *examples.other_sizes(runner.calls, own)]
    for sizes in tried:
        inputs = example.at(shapes, sizes)
        label = ", ".join(f"{size}={value}" for size, value in sizes.items()) or "the example"
        try:
            wanted = wanted if sizes is own else expected(inputs)
        except GgmlNdError:
            print(f"not compared at {label}, which PyTorch refuses")
            continue
        error = comparing.error_of(runner(program._fitted(inputs.tensors), None), wanted)
        print(f"error at {label}: {error:.1e} of the largest output")
        if error > port.tolerance:
            print(f"That is above {port.tolerance:g}. {_cause(imported, inputs, port, wanted)}")
            return 1
    for size in (size for size in own if all(sizes[size] == own[size] for sizes in tried)):
        print(f"the model's code allows no other {size} near {own[size]}; {name}_fits has its conditions")
    return 0
