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
from ggml_nd.shapes.dtypes import F16_LARGEST, F32
from ggml_nd.tools.diff import orders
from ggml_nd.tools.diff.matching import gaps, rms
from ggml_nd.tools.diff.run_file import INPUT, Recorded, RecordedRun, ordinary

_FEWEST = 8  # elements that a fitted number must explain
_MOST_RUNS = 2
_OPERANDS = 8  # how far before a node its operands are looked for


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


def not_finite(run: RecordedRun, nodes: Sequence[Recorded]) -> list[str]:
    """Minus infinity is left out, as masks are made of it."""
    for node in (node for node in nodes if node.size and node.op != INPUT):
        values = run.values(node)
        if values.max() < np.inf:
            continue
        bad = np.flatnonzero(~(values < np.inf))
        kind, where = "NaN" if np.isnan(values[bad[0]]) else "infinity", np.unravel_index(bad[0], node.shape)
        lines = [
            f"The first {kind} is in {node}, at {list(map(int, where[::-1]))}; {len(bad)} elements are not finite."
        ]
        before = (x for x in run.nodes[max(node.place - _OPERANDS, 0) : node.place] if x.size and x.op != INPUT)
        peaks = [(largest_finite(ordinary(run.values(x))), x) for x in before]
        if large := [(peak, x) for peak, x in peaks if peak > F16_LARGEST]:
            lines.append(f"Before it, {large[-1][1]} reaches {large[-1][0]:.4g}, which is past f16's range of 65504.")
        return lines
    return []


def _span(numbers: Array) -> str:
    return f"{numbers.min():.6g} to {numbers.max():.6g}"


def fitted(found: Array, wanted: Array, allowed: float, op: str = "") -> list[str]:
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
            is_attention = "attention" in op or "softmax" in op
            usual = "as when attention sees keys of padding" if is_attention else "as from a norm with another eps"
            is_rows = axes == tuple(own[:-1]) and f", {usual}"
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
        if len(runs) <= (_MOST_RUNS if is_minority else 1):  # scattered indices tell nothing
            verdict = "wrong" if is_minority else "right"
            yield f"Only index {', '.join(runs)} along axis {axis} of {wanted.shape} is {verdict}."
