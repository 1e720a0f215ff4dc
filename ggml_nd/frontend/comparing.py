"""A program's results beside PyTorch's, and the first module at which they part."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch.utils import _pytree as pytree

from ggml_nd.frontend.arguments import Example, as_numpy
from ggml_nd.frontend.importing import Importer
from ggml_nd.frontend.modules import module_of, source_line
from ggml_nd.lowering.functions import lowered
from ggml_nd.lowering.space import Settings
from ggml_nd.program.compiled import Program
from ggml_nd.program.running import Runner
from ggml_nd.runtime.memory import Array
from ggml_nd.tensor import Tensor

_FILL = 1e4  # a number from here up that is met exactly, such as a mask's fill, sets no scale


def error_of(found: Sequence[Array], wanted: Sequence[Array]) -> float:
    """The largest difference in an output, as a share of its largest element. Of integers, the share that differ."""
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


def first_difference(
    program: Program, importer: Importer, settings: Settings, example: Example, tolerance: float
) -> str | None:
    """The op whose result differs first, if the exported graph's differ at all."""
    exported, values = importer.exported, importer.values
    data, given = {**exported.constants, **exported.state_dict}, iter(pytree.tree_leaves(tuple(example)))
    arguments = [
        next(given) if x.kind.name == "USER_INPUT" else data[x.target] for x in exported.graph_signature.input_specs
    ]
    interpreter = torch.fx.Interpreter(exported.graph_module, garbage_collect_values=False)
    with torch.no_grad():
        interpreter.run(*arguments)
    nodes = [node for node, value in values.items() if isinstance(value, Tensor) and not value._value.is_constant]
    outputs = [values[node]._output for node in nodes]
    model = lowered(program._inputs, [output.value for output in outputs], settings)
    found = Runner(program._space, program._inputs, outputs, model)(program._fitted(example.tensors), None)
    errors = [error_of([ours], [as_numpy(interpreter.env[node])]) for node, ours in zip(nodes, found)]
    for node, error in zip(nodes, errors):
        if error > tolerance:
            return f"{module_of(node)}, at {node.target} ({error:.1e})\n      {': '.join(source_line(node))}"
    return None
