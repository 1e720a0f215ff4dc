"""A saved port against its model: the graph in f32, the graph on the file's weights, and the compiled C."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontend.arguments import Example, as_numpy
from ggml_nd.frontend.comparing import error_of, first_difference
from ggml_nd.frontend.examples import other_sizes
from ggml_nd.frontend.exporting import Imported
from ggml_nd.program.executable import Executable, compiler
from ggml_nd.program.port import Port
from ggml_nd.runtime.memory import Array
from ggml_nd.shapes.size import names_in

_UNRECORDED = "No module differs from the exported graph, so the model does something that torch.export did not record."


class Difference(Exception):
    pass


def checked(
    port: Port,
    folder: Path,
    imported: Imported,
    example: Example,
    results: list[Array],
    expected: Callable[[Example], list[Array]],
    limit: float,
) -> Iterator[str]:
    """What it finds, line by line. `results` are the example's, and `limit` is the tolerance with f32 weights."""
    program, known = imported.program, imported.importer.scalars.example
    shapes, is_native = [value.shape for value in program._inputs], port.settings.options.native
    exact = port.runner(folder if port.type == "f32" else None)
    stored = exact if port.type == "f32" else port.runner(folder)
    own = {name: known[name] for name in names_in(size for shape in shapes for size in shape)}
    tried = [own, *other_sizes(exact.calls, own)]
    with tempfile.TemporaryDirectory() as scratch:
        try:
            built = Executable(folder, port.name, Path(scratch), is_native) if shutil.which(compiler()[0]) else None
        except GgmlNdError as error:
            raise Difference(f"The C does not compile:\n{error}") from None
        for sizes in tried:
            inputs = example.at(shapes, sizes)
            label = ", ".join(f"{name}={value}" for name, value in sizes.items()) or "the example"
            try:
                wanted = results if sizes is own else expected(inputs)
            except GgmlNdError:
                yield f"not compared at {label}, which PyTorch refuses"
                continue
            arrays = program._fitted(inputs.tensors)
            in_f32 = exact(arrays, None)
            found = in_f32 if stored is exact else stored(arrays, None)
            gap = error_of(found, wanted)
            yield f"error at {label}: {gap:.1e} of the largest output"
            if (share := gap if stored is exact else error_of(in_f32, wanted)) > limit:
                where = first_difference(*imported, port.settings, inputs, limit)
                cause = f"The first module that differs is {where}" if where else _UNRECORDED
                raise Difference(f"With f32 weights it is {share:.1e}, above {limit:g}. {cause}")
            if gap > port.tolerance:
                raise Difference(
                    f"That is above {port.tolerance:g}. With f32 weights it is right, so {port.type} loses too much."
                )
            if built is not None:
                # Our kernels round by how they were compiled, and narrow weights magnify that.
                _require_same(built, inputs, found, port.tolerance if is_native else limit)
    for name in (name for name in own if all(sizes[name] == own[name] for sizes in tried)):
        yield f"the model's code allows no other {name} near {own[name]}; {port.name}_fits has its conditions"
    yield "the compiled C gives the same" if built else "the C itself was not run, as there is no C compiler"


def _require_same(built: Executable, inputs: Example, wanted: list[Array], limit: float) -> None:
    try:
        found = built(list(map(as_numpy, inputs.tensors)))
    except GgmlNdError as error:
        raise Difference(f"The compiled C fails: {error}") from None
    if (share := error_of(found, [np.atleast_1d(x) for x in wanted])) > limit:
        raise Difference(f"The compiled C differs from its own graph by {share:.1e}, which is a fault of ggml-nd.")
