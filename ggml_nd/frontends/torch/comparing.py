"""Compares a program's results with PyTorch's, and finds the first module at which they differ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from ggml_nd.compiler.pipeline import lowered
from ggml_nd.frontends.torch.arguments import Example, as_numpy, tensors_in
from ggml_nd.frontends.torch.importer import Importer
from ggml_nd.frontends.torch.module_paths import module_of, source_line
from ggml_nd.frontends.torch.noise import FixedNoise, with_noise
from ggml_nd.planner.options import Options
from ggml_nd.runtime.memory import Array
from ggml_nd.runtime.program import Program
from ggml_nd.runtime.runner import Runner
from ggml_nd.tensor import Tensor

_FILL = 1e4  # an exactly matched number from here up, such as a mask's fill, does not count as the largest
_ALWAYS_ROUNDING = 5e-5  # an error up to here is accepted without the slower comparison in f64
_NOISE_FACTOR = 16  # the allowed error, as a multiple of the distance between PyTorch's results in f32 and in f64
_UNKNOWN_NOISE = 3e-4  # stands for that distance where an op has no kernel in f64


def error_of(found: Sequence[Array], wanted: Sequence[Array]) -> float:
    """The largest difference in any output, as a share of that output's largest element.

    For integers, it is the share that differ.
    """
    if [x.shape for x in found] != [x.shape for x in wanted]:
        return np.inf
    worst = 0.0
    for ours, theirs in zip(found, wanted):
        a, b = np.atleast_1d(ours).astype(np.float64), np.atleast_1d(theirs).astype(np.float64)
        with np.errstate(all="ignore"):
            gaps = np.where(
                (a == b) | (np.isnan(a) & np.isnan(b)), 0, np.nan_to_num(abs(a - b), nan=np.inf, posinf=np.inf)
            )
            gap, largest = gaps.max(initial=0), abs(b[np.isfinite(b) & ((abs(b) < _FILL) | (a != b))]).max(initial=0)
            error = np.mean(gaps != 0) if theirs.dtype.kind in "biu" else gap / largest
            worst = max(worst, float(error) if gap else 0.0)
    return worst


class _InDoubles(torch.fx.Interpreter):  # type: ignore[misc]
    """Runs each op in f64. A weight is widened only while an op reads it."""

    def call_function(self, target: Any, arguments: Any, keywords: Any) -> Any:
        def widened(item: Any) -> Any:
            kind = item if isinstance(item, torch.dtype) else getattr(item, "dtype", torch.bool)
            wide = torch.complex128 if kind.is_complex else torch.float64 if kind.is_floating_point else kind
            return wide if item is kind else item.to(wide) if isinstance(item, torch.Tensor) else item

        arguments, keywords = pytree.tree_map(widened, (tuple(arguments), dict(keywords)))
        return None if "_assert" in str(target) else target(*arguments, **keywords)


def allowed_error(exported: Any, example: Example) -> float:
    """The largest error that rounding explains, judged by how far PyTorch's own results lie from those in f64."""
    try:
        with torch.no_grad(), FixedNoise():
            narrow, wide = (
                list(map(as_numpy, tensors_in(kind(exported.graph_module).run(*example.placeholders_of(exported)))))
                for kind in (torch.fx.Interpreter, _InDoubles)
            )
    except (RuntimeError, NotImplementedError):
        return _NOISE_FACTOR * _UNKNOWN_NOISE
    noise = error_of(narrow, wide)  # this is infinite if one of the two overflows
    return max(_ALWAYS_ROUNDING, _NOISE_FACTOR * (noise if noise < 1 else _UNKNOWN_NOISE))


def is_rounding(error: float, exported: Any, example: Example) -> bool:
    return error <= _ALWAYS_ROUNDING or error <= allowed_error(exported, example)


def first_difference(
    program: Program, importer: Importer, options: Options, example: Example, tolerance: float
) -> str | None:
    """Describes the first op whose result differs from the exported graph's by more than the tolerance, if there is
    one.
    """
    exported, values = importer.exported, importer.values
    interpreter = torch.fx.Interpreter(exported.graph_module, garbage_collect_values=False)
    with torch.no_grad(), FixedNoise():
        interpreter.run(*example.placeholders_of(exported))
    nodes = [node for node, value in values.items() if isinstance(value, Tensor) and not value._value.is_constant]
    nodes = [node for node in nodes if node not in importer.reordered]
    outputs = [values[node]._output for node in nodes]
    model = lowered(program._graph.inputs, [output.value for output in outputs], options)
    found = Runner(program._space, program._graph.inputs, outputs, model)(
        program._graph.fitted(with_noise(program._graph, example.tensors)), None
    )
    errors = [error_of([ours], [as_numpy(interpreter.env[node])]) for node, ours in zip(nodes, found)]
    for node, error in zip(nodes, errors):
        if error > tolerance:
            return f"{module_of(node)}, at {node.target} ({error:.1e})\n      {': '.join(source_line(node))}"
    return None
