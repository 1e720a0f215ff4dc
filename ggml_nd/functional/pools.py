"""Pools in one to three dims."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Value
from ggml_nd.errors import GgmlNdError
from ggml_nd.functional.arguments import along, at_least, batched, for_each_axis, windows_of
from ggml_nd.shapes.orders import is_sequence
from ggml_nd.shapes.reals import as_number
from ggml_nd.shapes.size import Size, maximum, minimum, product
from ggml_nd.shapes.windows import Window
from ggml_nd.tensor import Tensor
from ggml_nd.tensor.joins import padded
from ggml_nd.tensor.kinds import FLOAT, LONG
from ggml_nd.tensor.lookups import counted, require_countable, taken, windows
from ggml_nd.tensor.operands import floats, result
from ggml_nd.tensor.table import operation

# Splits an axis into its windows, with this fill where they reach outside.
Cutter = Callable[[Value, int, float], Value]


def _sliding(x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any) -> tuple[Value, list[Window]]:
    is_default = stride is None or (is_sequence(stride) and not tuple(stride))
    sliding = windows_of(x.ndim - 2, kernel, kernel if is_default else stride, padding, dilation)
    assumptions = x._assume()
    if not all(assumptions.at_most(2 * window.padding, window.span) for window in sliding):
        raise GgmlNdError("the padding may be at most half of the window")
    return x._moved(assumptions), sliding


def _overhangs(x: Value, sliding: Sequence[Window], ceil_mode: bool) -> list[Size]:
    """For each axis, how far the last window reaches past the padding under `ceil_mode`.

    No window starts in the padding.
    """
    found: list[Size] = []
    for size, window in zip(x.shape[2:], sliding):
        stride, room = window.stride, size + 2 * window.padding - window.span
        last = (room + stride - 1) // stride
        if not (isinstance(slack := window.span - window.padding - stride, int) and slack >= 0):
            last = minimum(last, (size + window.padding - 1) // stride)
        found.append(x._assume().simplify(maximum(last * stride - room, 0)) if ceil_mode else 0)
    return found


def _unpadded(sliding: Sequence[Window], overhangs: Sequence[Size]) -> tuple[list[tuple[Size, Size]], list[Window]]:
    amounts = [(window.padding, window.padding + extra) for window, extra in zip(sliding, overhangs)]
    return [(0, 0), (0, 0), *amounts], [window._replace(padding=0) for window in sliding]


def _with_indices(input: Tensor, x: Value, cut: Cutter) -> tuple[Tensor, Tensor]:
    """A max pool that gives indices too.

    Each element is ranked by its distance from the end, so that the first maximum wins.
    """
    count = product(x.shape[2:])
    distances = counted(count, -1, count).reshape(x.shape[2:]).broadcast_to(x.shape)
    for axis in reversed(range(2, x.ndim)):
        candidates = cut(x, axis, -math.inf)
        x = ops.largest(candidates, [axis + 1])
        each = result(input, candidates, FLOAT)
        is_best = floats(each == result(input, x.unsqueeze(axis + 1), FLOAT))
        is_best = ops.unless_nan(candidates, is_best, ops.binary("add", is_best, floats(each.isnan())))
        distances = ops.reduce("max", ops.binary("mul", cut(distances, axis, 0.0), is_best), [axis + 1])
    values, places = result(input, x), result(input, ops.affine(distances, -1.0, as_number(count)), LONG)
    return (values, places) if input.ndim == x.ndim else (values[0], places[0])


def _max_pool(count: int) -> Callable[..., Any]:
    def max_pool(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        x, sliding = _sliding(batched(input, count), kernel_size, stride, padding, dilation)
        overhangs = _overhangs(x, sliding, ceil_mode)
        amounts, bare = _unpadded(sliding, overhangs)

        def cut(y: Value, axis: int, fill: float) -> Value:
            widths = [pair if other == axis else (0, 0) for other, pair in enumerate(amounts)]
            return windows(padded(y, widths, ops.finite(ops.full(fill))), axis, bare[axis - 2])

        if return_indices:
            return _with_indices(input, x, cut)
        if any(window.dilation > 1 for window in sliding):
            for axis in range(2, x.ndim):
                x = ops.largest(cut(x, axis, -math.inf), [axis + 1])
        elif any(extra != 0 for extra in overhangs):
            # Each window holds an element of x, so the padding is never a result.
            x = ops.max_pool(padded(x, amounts, ops.finite(ops.full(-math.inf))), bare)
        else:
            x = ops.max_pool(x, sliding)
        return result(input, x if input.ndim == x.ndim else x[0])

    return operation(name=f"max_pool{count}d", is_aten=False)(max_pool)


def _avg_pool(count: int) -> Callable[..., Tensor]:
    def avg_pool(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        x, sliding = _sliding(batched(input, count), kernel_size, stride, padding, 1)
        overhangs = _overhangs(x, sliding, ceil_mode)
        amounts, bare = _unpadded(sliding, overhangs)
        is_plain = all(extra == 0 for extra in overhangs)
        found = ops.pool("avg", x, sliding) if is_plain else ops.pool("avg", ops.pad(x, amounts), bare)
        if divisor_override is not None:
            at_least(1, abs(divisor_override), "divisor_override")
            found = ops.affine(found, product(window.kernel for window in sliding) / divisor_override)
        for axis, (window, extra) in enumerate(zip(sliding, overhangs), 2):
            margin = window.padding if count_include_pad else 0
            if divisor_override is None and (extra != 0 or margin != window.padding):
                share = _counted_share(window, found.shape[axis], -margin, x.shape[axis] + margin)
                found = ops.binary("div", found, along(found, axis, share))
        return result(input, found if input.ndim == found.ndim else found[0])

    return operation(name=f"avg_pool{count}d", is_aten=False)(avg_pool)


def _lengths(starts: Value, ends: Value) -> Value:
    """The windows' lengths.

    Range analysis is told that each is at least 1, or it would expect NaN from dividing by one.
    """
    lengths = ops.binary("sub", ends, starts)
    return ops.with_range_of(ops.clamp(lengths, 1.0, math.inf), lengths)


def _counted_share(window: Window, count: Size, first: Size, last: Size) -> Value:
    """The share of each window that lies between `first` and `last`."""
    starts, ends = (
        ops.clamp(counted(count, window.stride, offset - window.padding), as_number(first), as_number(last))
        for offset in (0, window.kernel)
    )
    return ops.affine(_lengths(starts, ends), 1 / window.kernel)


def _uneven_windows(x: Value, axis: int, count: Size) -> tuple[Value, Value]:
    """The windows of an adaptive pool, and each element's weight in its window's mean.

    All windows get the same length. A shorter one repeats its last element, with a weight of 0.
    """
    size = x.shape[axis]
    x = require_countable(x, 8 * (size + 1) * (count + 1))

    # The offset lies half a step from any whole number, so that rounding cannot change the floor.
    def ends(offset: Size) -> Value:
        return ops.each("floor", ops.affine(ops.arange(count), size / count, (2 * offset + 1) / (2 * count)))[:, None]

    starts = ends(0)
    lengths = _lengths(starts, ends(size + count - 1))
    left = ops.binary("sub", lengths, ops.arange((size + 2 * count - 2) // count))
    places = ops.binary("sub", ops.binary("add", starts, lengths), ops.clamp(left, 1.0, math.inf))
    return taken(x, axis, places), ops.binary("div", ops.each("step", left), lengths)


def _adapted(name: str, x: Value, axis: int, count: Size) -> Value:
    x, weights = _uneven_windows(x, axis, count)
    if name == "max":
        return ops.largest(x, [axis + 1])
    return ops.reduce("sum_rows", ops.binary("mul", x, along(x, axis, weights)), [axis + 1])


def adaptive(name: str, x: Value, counts: Sequence[Size]) -> Value:
    assumptions = x._assume()
    if not all(map(assumptions.nonzero, x.shape[2:])):
        raise GgmlNdError("an axis to pool is empty")
    x = x._moved(assumptions)
    if 0 in counts:
        return ops.full(0.0, (*x.shape[:2], *counts))
    if whole := [axis for axis, count in enumerate(counts, 2) if count == 1 != x.shape[axis]]:
        x = (ops.largest(x, whole) if name == "max" else ops.reduce("mean", x, whole)).unsqueeze(whole)
    parts = [size // count for size, count in zip(x.shape[2:], counts)]
    sliding = [
        Window(part, part) if isinstance(part, int) and part * count == size else Window(1)
        for part, size, count in zip(parts, x.shape[2:], counts)
    ]
    if any(window.kernel != 1 for window in sliding):
        x = ops.max_pool(x, sliding) if name == "max" else ops.pool(name, x, sliding)
    for axis, count in enumerate(counts, 2):
        x = x if x.shape[axis] == count else _adapted(name, x, axis, count)
    return x


def _adaptive_pool(name: str, count: int) -> Callable[..., Any]:
    def pool(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
        x, wanted = batched(input, count), for_each_axis(output_size, count, "output_size")
        counts = [old if n is None else at_least(0, n, "a size") for n, old in zip(wanted, x.shape[2:])]
        if return_indices and (name != "max" or 0 in counts):
            raise GgmlNdError("it has no indices to give")
        if return_indices:
            return _with_indices(input, x, lambda y, axis, _: _uneven_windows(y, axis, counts[axis - 2])[0])
        x = adaptive(name, x, counts)
        return result(input, x if input.ndim == x.ndim else x[0])

    return operation(name=f"adaptive_{name}_pool{count}d", is_aten=name == "avg")(pool)


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = (_adaptive_pool("avg", count) for count in (1, 2, 3))
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = (_adaptive_pool("max", count) for count in (1, 2, 3))
