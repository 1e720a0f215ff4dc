"""What can be proved of a fault's cause from the values alone."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ggml_nd.codegen.function_spec import function_of
from ggml_nd.codegen.source_files import to_c
from ggml_nd.patterns.requests import from_pattern
from ggml_nd.planner.options import Options
from ggml_nd.planner.rewrite import lower
from ggml_nd.runtime.memory import Array, largest_finite
from ggml_nd.shapes.dtypes import F16, F16_LARGEST, F32
from ggml_nd.tools.diff import orders
from ggml_nd.tools.diff.matching import gaps, rms
from ggml_nd.tools.diff.run_file import INPUT, Recorded, RecordedRun, ordinary
from ggml_nd.tools.diff.steps import OpStep

_FEWEST = 8  # elements that a fitted number must explain
_MOST_RUNS = 2
_NEAR = 8  # nodes, within which one most likely reads another


def pattern_of(arrangement: orders.Arrangement, shape: Sequence[int], other_shape: Sequence[int]) -> str:
    """From PyTorch's order to the run's."""
    if (spelling := orders.spelled(arrangement, shape, other_shape)) is None:
        return "an order that cuts across its axes, as when two sizes are swapped in a reshape"
    sizes = ", ".join(f"{name} = {size}" for name, size in spelling.sizes.items())
    return f"{spelling.reference} -> {spelling.other}" + f"  ({sizes})" * bool(sizes)


def mending(arrangement: orders.Arrangement, shape: Sequence[int], other_shape: Sequence[int]) -> list[str]:
    """The calls that take the run's tensor to PyTorch's order."""
    sizes = {f"x{axis}": size for axis, (size, _) in enumerate(arrangement)}
    back = sorted(range(len(arrangement)), key=lambda axis: -arrangement[axis][1])
    text = f"({' '.join(sizes)}) -> {' '.join(f'x{axis}' for axis in back)}"
    spelling = orders.spelled(arrangement, shape, other_shape)
    if spelling:
        text, sizes = f"{spelling.other} -> {spelling.reference}", dict(spelling.all_sizes)
    rewrite = lower(from_pattern(text, None, sizes), F32, Options())
    code = to_c(function_of(rewrite, "mend")).splitlines()
    return ["These calls mend it:", "", *(f"    {line}".rstrip() for line in code), ""]


def out_of_range(run: RecordedRun, nodes: Sequence[Recorded], minds_nan: bool) -> Iterator[str]:
    """The first node past f16's range where the next round to f16, and the first with NaN or infinity.

    Minus infinity and other fills are left out, as masks are made of them.
    """
    is_told = False
    for node in (node for node in nodes if node.size and node.op != INPUT):
        values, readers = run.values(node), run.nodes[node.place + 1 : node.place + _NEAR]
        if minds_nan and len(bad := np.flatnonzero(~(values < np.inf))):
            kind = "NaN" if np.isnan(values[bad[0]]) else "infinity"
            where = [int(index) for index in np.unravel_index(bad[0], node.shape)[::-1]]
            yield f"The first {kind} is in {node}, at {where}. It has {len(bad)} of them."
            return
        peak = largest_finite(ordinary(values))
        if peak > F16_LARGEST and not is_told and any(x.rounded_to == F16 for x in readers):
            is_told = True
            yield f"The values in {node} reach {peak:.4g}, which is past f16's range of 65504."


def _span(numbers: Array) -> str:
    return f"{numbers.min():.6g} to {numbers.max():.6g}"


def _usual_cause_by_row(step: OpStep) -> str:
    if "attention" in step.op or "softmax" in step.op:
        return ", as when attention sees keys of padding"
    return ", as from another eps" if "norm" in f"{step.op} {step.site.kind}".lower() else ""


def factor_or_offset(found: Array, wanted: Array, allowed: float, step: OpStep | None) -> list[str]:
    """A factor or an offset that leaves only rounding, the same everywhere or along some axes."""
    a, b = (ordinary(x).astype(np.float64) for x in (found, wanted))
    limit, error = max(allowed * rms(b), 0.01 * rms(a - b)), rms(a - b)
    own = [axis for axis, size in enumerate(b.shape) if size > 1]
    kept: list[tuple[int, ...]] = [
        (),
        *((axis,) for axis in own),
        tuple(own[:-1]),
        tuple(own[1:]),
        tuple(own[:1] + own[2:]),
    ]
    for axes in dict.fromkeys(kept):
        summed = tuple(axis for axis in range(b.ndim) if axis not in axes)
        if math.prod(b.shape[axis] for axis in summed) < (2 if axes == (b.ndim - 1,) or not axes else _FEWEST):
            continue
        each = f"for each index along axis {' and '.join(map(str, axes))}"
        factors = (a * b).sum(summed, keepdims=True) / np.maximum((b * b).sum(summed, keepdims=True), 1e-300)
        offsets = (a - b).mean(summed, keepdims=True)
        if rms(a - factors * b) <= min(limit * max(1, np.abs(factors).max()), error / 3):
            is_rows = axes == tuple(own[:-1]) and step is not None and _usual_cause_by_row(step)
            factor = factors.mean()
            how = (
                f"{_span(factors)}, {each}{is_rows or ''}"
                if axes
                else f"{factor:.6g}, or 1/{1 / (factor or np.inf):.6g}"
            )
            return [f"The run has the right values times a factor: {how}."]
        if rms(a - b - offsets) <= min(limit, error / 3):
            how = f"{_span(offsets)}, {each}, as a bias has" if axes else f"{offsets.mean():.6g}"
            return [f"The run has the right values plus an offset: {how}."]
    return []


def _runs(indices: Array) -> list[str]:
    cuts = np.flatnonzero(np.diff(indices) != 1) + 1
    return [f"{x[0]}" + f" to {x[-1]}" * (len(x) > 1) for x in np.split(indices, cuts)]


def confined(found: Array, wanted: Array, allowed: float) -> Iterator[str]:
    """The indices along each axis outside which the result is right."""
    squares, energy = (np.square(x, dtype=np.float64) for x in (gaps(found, wanted), ordinary(wanted)))
    for axis in (axis for axis, size in enumerate(wanted.shape) if 1 < size <= wanted.size // 2):
        errors, scales = (np.sqrt(np.einsum(x, range(x.ndim), [axis])) for x in (squares, energy))
        is_wrong = errors > 2 * allowed * np.maximum(scales, np.median(scales))
        if not is_wrong.any() or is_wrong.all() or np.median(errors[is_wrong]) < 10 * errors[~is_wrong].max():
            continue
        is_minority = is_wrong.sum() <= (~is_wrong).sum()
        runs = _runs(np.flatnonzero(is_wrong == is_minority))
        is_spared = len(runs) == 1 and ("to" in runs[0] or not (is_wrong[0] and is_wrong[-1]))
        if len(runs) <= _MOST_RUNS if is_minority else is_spared:  # scattered indices tell nothing
            verdict = "wrong" if is_minority else "right"
            yield f"Only index {', '.join(runs)} along axis {axis} of {wanted.shape} is {verdict}."
