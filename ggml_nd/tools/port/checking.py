"""A port against its model: the graph in f32, the graph on the stored weights, and the compiled C."""

from __future__ import annotations

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ggml_nd.calls.helpers import ggml_calls
from ggml_nd.codegen.model.main_program import Tolerances
from ggml_nd.compiler.half_range import operands_in
from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.arguments import Example, as_numpy
from ggml_nd.frontends.torch.comparing import allowed_error, error_of, first_difference, is_rounding
from ggml_nd.frontends.torch.exporting import Imported
from ggml_nd.frontends.torch.size_search import Sizes, other_sizes
from ggml_nd.runtime.memory import Array
from ggml_nd.runtime.runner import Runner
from ggml_nd.runtime.saved_port import TOLERANCES, Port
from ggml_nd.shapes.size import names_in, numbers, substitute
from ggml_nd.tools.port.executable import Executable, compiler

_UNRECORDED = "No module differs from the exported graph, so the model does something that torch.export did not record."
# A tolerance is a multiple of each error that was measured. Another CPU sums in another order, and rounds anew. The
# weights' own rounding is the same everywhere. A GPU rounds at more places than the products that we imitate.
_F32_MARGIN, _WEIGHTS_MARGIN, _GPU_MARGIN = 16, 2, 8
_MOST_ELEMENTS = 1 << 27  # a size whose only limit is ggml's would take all memory at its greatest
_LEAST = Tolerances(1e-5, 1e-3)


class Difference(Exception):
    pass


class _Run(NamedTuple):
    inputs: Example
    outputs: list[Array]


def _largest_tensor(runner: Runner, sizes: Sizes) -> int:
    counts = {node.count for node in ggml_calls(runner.calls.nodes) if node.is_computed}
    return max(numbers(substitute(count, sizes) for count in counts), default=0)


class Check:
    """Each step yields what it finds, line by line, and raises `Difference` if the port is wrong."""

    def __init__(self, port: Port, imported: Imported, example: Example, expected: Callable[[Example], list[Array]]):
        self._port, self._imported, self._example, self._expected = port, imported, example, expected
        self._runs: list[_Run] = []

    def of_graph(self, results: list[Array]) -> Iterator[str]:
        """`results` are PyTorch's for the example. The port gets the tolerances that follow from the errors."""
        port, (program, importer) = self._port, self._imported
        shapes = [value.shape for value in program._graph.inputs]
        own = {name: importer.scalars.example[name] for name in names_in(size for x in shapes for size in x)}
        exact = port.runner(is_narrowed=False)
        stored = exact if port.type == "f32" else port.runner(is_narrowed=True)
        room, errors = max(_MOST_ELEMENTS, 8 * _largest_tensor(exact, own)), list[tuple[float, float]]()
        tried = [own, *(x for x in other_sizes(port.files.conditions, own) if _largest_tensor(exact, x) <= room)]
        for sizes in tried:
            inputs = self._example.at(shapes, sizes)
            label = ", ".join(f"{name}={value}" for name, value in sizes.items()) or "the example"
            try:
                wanted = results if sizes is own else self._expected(inputs)
            except GgmlNdError:
                yield f"not compared at {label}, which PyTorch refuses"
                continue
            arrays = program._graph.fitted(inputs.tensors)
            in_f32 = exact(arrays, None)
            self._runs.append(_Run(inputs, in_f32 if stored is exact else stored(arrays, None)))
            errors.append((error_of(in_f32, wanted), error_of(self._runs[-1].outputs, wanted)))
            yield f"error at {label}: {errors[-1][1]:.1e} of the largest output"
            self._require_right(inputs, *errors[-1])
        exact.release()
        stored.release()
        yield from self._set_tolerances(*map(max, zip(*errors)))
        for name in (name for name in own if all(sizes[name] == own[name] for sizes in tried)):
            yield f"the model's code allows no other {name} near {own[name]}"

    def _require_right(self, inputs: Example, in_f32: float, as_stored: float) -> None:
        port, exported = self._port, self._imported.importer.exported
        if not is_rounding(in_f32, exported, inputs):
            limit = allowed_error(exported, inputs)
            where = first_difference(*self._imported, port.options, inputs, limit)
            cause = f"The first module that differs is {where}" if where else _UNRECORDED
            raise Difference(f"With f32 weights it is {in_f32:.1e}, and rounding explains only {limit:.0e}. {cause}")
        if as_stored > (limit := TOLERANCES[port.type] + in_f32):
            raise Difference(f"That is above {limit:.2g}. With f32 weights it is right, so {port.type} loses too much.")

    def _set_tolerances(self, in_f32: float, as_stored: float) -> Iterator[str]:
        port, (inputs, outputs), rounding = self._port, self._runs[0], 0.0
        # Older ggml rounds the operands on the CPU too, if the weights are f16.
        if operands_in(port.model) and (port.options.target.name != "cpu" or port.type == "f16"):
            runner = port.runner(is_narrowed=True, is_rounded=True)
            rounding = error_of(runner(self._imported.program._graph.fitted(inputs.tensors), None), outputs)
            yield f"products in f16, as on a GPU, add {rounding:.1e}"
            if not math.isfinite(rounding):
                raise Difference("So the port is right only on a CPU, with --target cpu and other weights than f16.")
        cpu = max(_LEAST.cpu, _F32_MARGIN * in_f32, _WEIGHTS_MARGIN * as_stored)
        gpu = max(_LEAST.gpu, cpu + _GPU_MARGIN * rounding)
        port.tolerances = Tolerances(cpu + _GPU_MARGIN * rounding * (port.type == "f16"), gpu)

    def of_c(self, folder: Path) -> Iterator[str]:
        """After `of_graph`, on the saved folder."""
        port, is_native = self._port, self._port.options.native
        if not shutil.which(compiler()[0]):
            yield "the C itself was not run, as there is no C compiler"
            return
        with tempfile.TemporaryDirectory() as scratch:
            try:
                built = Executable(folder, port.name, Path(scratch), is_native)
                found = [built(list(map(as_numpy, run.inputs.tensors))) for run in self._runs]
            except (GgmlNdError, OSError) as error:
                raise Difference(f"The C fails to compile or to run:\n{error}") from None
        # The same calls may round differently on other threads, or as our kernels were compiled.
        for outputs, run in zip(found, self._runs):
            if (share := error_of(outputs, [np.atleast_1d(x) for x in run.outputs])) > port.tolerances.cpu:
                raise Difference(
                    f"The compiled C differs from its own graph by {share:.1e}, which is a fault of ggml-nd."
                )
        yield "the compiled C gives the same"
