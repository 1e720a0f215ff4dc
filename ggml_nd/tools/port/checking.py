"""A port against its model: the graph in f32, the graph on the stored weights, and the compiled C."""

from __future__ import annotations

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ggml_nd.calls.helpers import ggml_calls
from ggml_nd.codegen.model.main_program import Tolerances
from ggml_nd.compiler.half_range import operands_in
from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.arguments import Example, as_numpy
from ggml_nd.frontends.torch.comparing import allowed_error, error_of, first_difference, is_rounding
from ggml_nd.frontends.torch.exporting import Imported
from ggml_nd.frontends.torch.noise import with_noise
from ggml_nd.frontends.torch.size_search import Sizes, other_sizes
from ggml_nd.runtime.memory import Array
from ggml_nd.runtime.program_graph import FORWARD
from ggml_nd.runtime.quantizing import TOLERANCES
from ggml_nd.runtime.runner import Runner
from ggml_nd.runtime.saved_port import Port
from ggml_nd.shapes.dtypes import F16
from ggml_nd.shapes.size import names_in, numbers, substitute
from ggml_nd.tools.port.executable import INPUT_NAMES, Executable, compiler, numbered_tensors
from ggml_nd.weights.streaming import Pending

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

    def __init__(
        self,
        port: Port,
        imported: Imported,
        example: Example,
        expected: Callable[[Example], list[Array]],
        results: list[Array],
    ):
        """`expected` runs the model in PyTorch, and has given `results` for the example."""
        self._port, self._imported, self._example, self._expected = port, imported, example, expected
        self._results, self._runs = results, list[_Run]()

    def _arrays(self, inputs: Example) -> list[Array]:
        return with_noise(self._imported.program._graph, list(map(as_numpy, inputs.tensors)))

    def of_graph(self) -> Iterator[str]:
        """The port gets the tolerances that follow from the errors."""
        port, (program, importer) = self._port, self._imported
        shapes = [value.shape for value in program._graph.inputs]
        own = {name: importer.scalars.example[name] for name in names_in(size for x in shapes for size in x)}
        exact = port.runners(is_narrowed=False)[FORWARD]
        stored = exact if port.is_exact else port.runners(is_narrowed=True)[FORWARD]
        room, errors = max(_MOST_ELEMENTS, 8 * _largest_tensor(exact, own)), list[tuple[float, float]]()
        tried = [
            own,
            *(x for x in other_sizes(port.files.conditions[FORWARD], own) if _largest_tensor(exact, x) <= room),
        ]
        for sizes in tried:
            inputs = self._example.at(shapes, sizes)
            label = ", ".join(f"{name}={value}" for name, value in sizes.items()) or "the example"
            try:
                wanted = self._results if sizes is own else self._expected(inputs)
            except GgmlNdError:
                yield f"not compared at {label}, which PyTorch refuses"
                continue
            arrays = program._graph.fitted(self._arrays(inputs))
            in_f32 = exact(arrays, None)
            self._runs.append(_Run(inputs, in_f32 if stored is exact else stored(arrays, None)))
            errors.append((error_of(in_f32, wanted), error_of(self._runs[-1].outputs, wanted)))
            yield f"error at {label}: {errors[-1][1]:.1e} of the largest output"
            require_right(port, self._imported, inputs, *errors[-1])
        exact.release()
        stored.release()

        def rounding_error() -> float:
            (inputs, outputs), runner = self._runs[0], port.runners(is_narrowed=True, is_rounded=True)[FORWARD]
            return error_of(runner(program._graph.fitted(self._arrays(inputs)), None), outputs)

        yield from set_tolerances(port, max(x for x, _ in errors), max(x for _, x in errors), rounding_error)
        for name in (name for name in own if all(sizes[name] == own[name] for sizes in tried)):
            yield f"the model's code allows no other {name} near {own[name]}"

    def require_exact(self, entry: str, inputs: Example, error: float) -> None:
        """Judges the error of a call with f32 weights."""
        require_right(self._port, self._imported, inputs, error, 0.0)

    def of_c(self, folder: Path) -> Iterator[str]:
        """After `of_graph`, on the saved folder."""

        def run(built: Executable) -> list[list[Array]]:
            return [built(self._arrays(run.inputs)) for run in self._runs]

        return compared_c(self._port, folder, run, [run.outputs for run in self._runs])

    def sample(self) -> tuple[dict[str, Any], list[Pending]]:
        inputs = self._arrays(self._example)
        names = [str(x.source.name) for x in self._imported.program._graph.inputs[: len(self._example.tensors)]]
        return {INPUT_NAMES: names} if names else {}, [
            *numbered_tensors("input", inputs),
            *numbered_tensors("output", self._results),
        ]


def require_right(port: Port, imported: Imported, inputs: Example, in_f32: float, as_stored: float) -> None:
    """`inputs` are those of the exported graph, on which its rounding is measured."""
    exported = imported.importer.exported
    if not is_rounding(in_f32, exported, inputs):
        limit, options = allowed_error(exported, inputs), imported.program._graph.own_options(port.options)
        where = first_difference(*imported, options, inputs, limit)
        cause = f"The first module that differs is {where}" if where else _UNRECORDED
        raise Difference(f"With f32 weights it is {in_f32:.1e}, and rounding explains only {limit:.0e}. {cause}")
    # Noise says little about what quantizing costs, so only samples judge that.
    limit = TOLERANCES[port.type] + in_f32 if port.type in ("f16", "bf16") and not port.entries.samples else math.inf
    if as_stored > limit or not math.isfinite(as_stored):
        size = f"above {limit:.2g}" if math.isfinite(as_stored) else "not finite"
        raise Difference(f"That is {size}. With f32 weights it is right, so {port.type} loses too much.")


def set_tolerances(port: Port, in_f32: float, as_stored: float, rounding_error: Callable[[], float]) -> Iterator[str]:
    """`rounding_error` measures what rounding the operands of products to f16 adds."""
    rounding = 0.0
    # Older ggml rounds the operands on the CPU too, if the weights are f16.
    if any(map(operands_in, port.models.values())) and (port.options.target.name != "cpu" or F16 in port.narrow_types):
        rounding = rounding_error()
        yield f"products in f16, as on a GPU, add {rounding:.1e}"
        if not math.isfinite(rounding):
            raise Difference("So the port is right only on a CPU, with --target cpu and other weights than f16.")
    cpu = max(_LEAST.cpu, _F32_MARGIN * in_f32, _WEIGHTS_MARGIN * as_stored)
    if F16 in port.state_types.values():  # older ggml sums attention over f16 values in f16
        cpu = max(cpu, TOLERANCES["f16"])
    gpu = max(_LEAST.gpu, cpu + _GPU_MARGIN * rounding)
    port.tolerances = Tolerances(cpu + _GPU_MARGIN * rounding * (F16 in port.narrow_types), gpu)


def compared_c(
    port: Port, folder: Path, run: Callable[[Executable], list[list[Array]]], wanted: Sequence[Sequence[Array]]
) -> Iterator[str]:
    """Compiles the saved folder, and compares what `run` gets from it with the graph's own outputs."""
    if not shutil.which(compiler()[0]):
        yield "the C itself was not run, as there is no C compiler"
        return
    with tempfile.TemporaryDirectory() as scratch:
        try:
            found = run(Executable(folder, port.name, Path(scratch), port.options.native))
        except (GgmlNdError, OSError) as error:
            raise Difference(f"The C fails to compile or to run:\n{error}") from None
    # The same calls may round differently on other threads, or as our kernels were compiled.
    for outputs, own in zip(found, wanted):
        if (share := error_of(outputs, [np.atleast_1d(x) for x in own])) > port.tolerances.cpu:
            raise Difference(f"The compiled C differs from its own graph by {share:.1e}, which is a fault of ggml-nd.")
    yield "the compiled C gives the same"
