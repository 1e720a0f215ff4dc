"""Operations along axes: sums, extremes, norms and softmax."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.origins import is_whole
from ggml_nd.compiler.ir.value import Value
from ggml_nd.compiler.ir.value_ranges import ValueRanges
from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime import exchange
from ggml_nd.shapes.dtypes import F32
from ggml_nd.shapes.movable import either
from ggml_nd.shapes.orders import checked_axes, checked_axis, is_sequence, replaced
from ggml_nd.shapes.reals import as_number
from ggml_nd.shapes.size import is_clamped, maximum, product
from ggml_nd.tensor import logic
from ggml_nd.tensor.joins import padded
from ggml_nd.tensor.kinds import BOOL, FLOAT, LONG
from ggml_nd.tensor.operands import flag, floats, grown, promoted, result, tensor
from ggml_nd.tensor.table import is_tensor, operation
from ggml_nd.tensor.tensor import Tensor

_LONGEST_PLAIN_SUM = 256  # a running sum of so many floats drifts by less than 2e-5 of its size


class Extremes(NamedTuple):
    values: Tensor
    indices: Tensor


def _axes(x: Tensor, axis: Any, dim: Any) -> tuple[int, ...]:
    """The axes to reduce. An empty `dim` means all axes, as in PyTorch, and an empty `axis` means none, as in NumPy."""
    if axis is None and (dim is None or (is_sequence(dim) and not tuple(dim))):
        return tuple(range(tensor(x).ndim))
    return checked_axes(either(axis, dim, None), tensor(x).shape or (1,))[: x.ndim]


def _reduced(name: str, x: Value, axes: tuple[int, ...], keepdim: Any) -> Value:
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    if 0 in x.shape:
        found = ops.full(math.nan if name == "mean" else 0.0, shape)
    else:
        for axis in (axis for axis in axes if name == "sum_rows" and is_clamped(x.shape[axis])):
            # A zero is appended, as ggml sums no empty row.
            x = ops.concat([x, ops.full(0.0, replaced(x.shape, axis, 1))], axis)
        found = ops.reduce(name, x, axes) if axes else x
    return found.unsqueeze(axes) if flag(keepdim, "keepdim") else found


def _total(name: str, x: Tensor, axes: tuple[int, ...], keepdim: Any) -> Tensor:
    found = _reduced(name, floats(x), axes, keepdim)
    if 0 in x.shape:  # the number becomes a constant, which a function of `to_c` takes as a parameter
        element = exchange.fill(x._space, math.nan if name == "mean" else 0, F32, FLOAT.carrier)
        found = element.broadcast_to(found.shape)
    return grown(x, found, LONG) if name == "sum_rows" and x._kind.is_whole else result(x, found)


@operation("reduce", is_aten=False)
def sum(
    input: Tensor,
    axis: Any = None,
    keepdims: bool = False,
    *,
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Tensor:
    x = input if dtype is None else input.astype(dtype)
    return _total("sum_rows", x, _axes(x, axis, dim), keepdims or keepdim)


@operation("reduce", is_aten=False)
def mean(
    input: Tensor,
    axis: Any = None,
    keepdims: bool = False,
    *,
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Tensor:
    x = input if dtype is None else input.astype(dtype)
    return _total("mean", x, _axes(x, axis, dim), keepdims or keepdim)


def _largest(x: Tensor, axes: tuple[int, ...], keepdim: Any, sign: float = 1.0) -> Value:
    found = ops.largest(floats(x), axes, sign)
    return found.unsqueeze(axes) if flag(keepdim, "keepdim") else found


@operation()
def amax(input: Tensor, dim: Any = None, keepdim: bool = False, *, axis: Any = None, keepdims: bool = False) -> Tensor:
    return result(input, _largest(input, _axes(input, axis, dim), keepdim or keepdims), promoted(input))


@operation()
def amin(input: Tensor, dim: Any = None, keepdim: bool = False, *, axis: Any = None, keepdims: bool = False) -> Tensor:
    return result(input, _largest(input, _axes(input, axis, dim), keepdim or keepdims, -1.0), promoted(input))


def _first_place(x: Tensor, dim: Any, keepdim: Any, sign: float) -> Tensor:
    """The index of the first maximum, or with a sign of -1 the first minimum. ggml_argmax would give the last."""
    line, axis = (x.flatten(), 0) if dim is None or x.ndim == 0 else (x, checked_axis(dim, x.shape))
    size, values = line.shape[axis], floats(line)
    from_end = ops.affine(ops.arange(size), -1.0, as_number(size)).reshape(size, *[1] * (line.ndim - axis - 1))
    best = result(x, _largest(line, (axis,), True, sign), FLOAT)
    if x._kind.is_whole:
        is_best = line == best
    else:  # `largest` halves the elements, which rounds subnormal ones, so they are rounded alike here
        is_best = (result(x, ops.affine(ops.affine(values, 0.5), 2.0), FLOAT) == best) | logic.isnan(line)
    place = ops.affine(ops.reduce("max", ops.binary("mul", floats(is_best), from_end), [axis]), -1.0, as_number(size))
    kept = [1] * x.ndim if line is not x else replaced(x.shape, axis, 1)
    return result(x, place.reshape(kept) if flag(keepdim, "keepdim") else place, LONG)


@operation()
def argmax(input: Tensor, dim: Any = None, keepdim: bool = False, *, axis: Any = None) -> Tensor:
    return _first_place(tensor(input), either(axis, dim, None), keepdim, 1.0)


@operation()
def argmin(input: Tensor, dim: Any = None, keepdim: bool = False, *, axis: Any = None) -> Tensor:
    return _first_place(tensor(input), either(axis, dim, None), keepdim, -1.0)


@operation(is_aten=False)
def max(input: Tensor, dim: Any = None, keepdim: bool = False, *, axis: Any = None, keepdims: bool = False) -> Any:
    """With `dim`, gives the maxima and their indices, as in PyTorch.

    With `axis`, gives only the maxima, as in NumPy.
    """
    if is_tensor(dim):
        return logic.maximum(input, dim)
    values = amax(input, dim, keepdim, axis=axis, keepdims=keepdims)
    return values if dim is None else Extremes(values, argmax(input, dim, keepdim))


@operation(is_aten=False)
def min(input: Tensor, dim: Any = None, keepdim: bool = False, *, axis: Any = None, keepdims: bool = False) -> Any:
    """With `dim`, gives the minima and their indices, as in PyTorch.

    With `axis`, gives only the minima, as in NumPy.
    """
    if is_tensor(dim):
        return logic.minimum(input, dim)
    values = amin(input, dim, keepdim, axis=axis, keepdims=keepdims)
    return values if dim is None else Extremes(values, argmin(input, dim, keepdim))


@operation()
def any(input: Tensor, dim: Any = None, keepdim: bool = False, *, axis: Any = None, keepdims: bool = False) -> Tensor:
    axes = _axes(input, either(axis, dim, None), None)
    return result(input, ops.each("step", _reduced("sum_rows", logic.truth_of(input), axes, keepdim or keepdims)), BOOL)


@operation()
def all(input: Tensor, dim: Any = None, keepdim: bool = False, *, axis: Any = None, keepdims: bool = False) -> Tensor:
    return logic.logical_not(any(logic.logical_not(input), dim, keepdim, axis=axis, keepdims=keepdims))


@operation(is_aten=False)
def var(
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: Any = None,
    axis: Any = None,
    keepdims: bool = False,
    ddof: Any = None,
) -> Tensor:
    """The variance. By default it divides by one less than the count, as in PyTorch."""
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    lost = either(correction, ddof, 1 if unbiased is None else int(flag(unbiased, "unbiased")))
    x, axes = floats(input), _axes(input, axis, dim)
    squares = ops.each("sqr", ops.binary("sub", x, _reduced("mean", x, axes, True)))
    found, count = _reduced("mean", squares, axes, keepdim or keepdims), product(x.shape[axis] for axis in axes)
    if isinstance(count, int):
        scale = count / (count - lost) if count > lost else math.inf
    else:
        scale = count / (maximum(count - lost, 0) if isinstance(lost, int) else count - lost)
    return result(input, found if lost == 0 else ops.affine(found, scale))


@operation(is_aten=False)
def std(input: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    return var(input, *arguments, **keywords).sqrt()


@operation(is_aten=False)
def norm(input: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Tensor:
    """The vector p-norm along the axes. Matrix norms are not supported."""
    x, axes = result(input, floats(input), FLOAT), _axes(input, None, dim)
    order = 2.0 if p in ("fro", None) else as_number(p)
    if order in (math.inf, -math.inf):
        found = (amax if order == math.inf else amin)(x.abs(), axis=axes, keepdim=keepdim)
    elif order in (0, 1):
        found = sum(x.abs() if order else x != 0, axes, keepdim)
    else:
        found = sum((x if order == 2 else x.abs()) ** order, axes, keepdim) ** (1 / order)
    return result(input, floats(found))


def _last(x: Tensor, axis: Any) -> tuple[Value, int]:
    """The tensor in f32 with this axis swapped to the end, and the axis as a number from 0."""
    lines = floats(x).reshape(x.shape or (1,))
    return lines.swapaxes(axis, -1), checked_axis(axis, lines.shape)


def _is_truth(x: Value) -> bool:
    """Whether each element is 0 or 1, so that a running sum only counts."""
    return is_whole(x) and (own := ValueRanges([x], {}, trusts_inputs=False)[x]).low >= 0 and own.high <= 1


def _without_drift(terms: Value, sums: Value) -> Value:
    """Compensated summation, as PyTorch accumulates in f64 and ggml in f32.

    What each step lost to rounding is summed in a second pass, and added back.
    """
    before = ops.pad(sums, [*[(0, 0)] * (sums.ndim - 1), (1, 0)]).narrow(-1, 0, sums.shape[-1])
    lost = ops.binary("sub", terms, ops.binary("sub", sums, before))
    corrected = ops.binary("add", sums, ops.cumsum(lost))
    is_finite = ops.each("step", ops.affine(ops.binary("sub", corrected, corrected), 1.0, 1.0))
    found = ops.unless_nan(terms, corrected, ops.where(is_finite, corrected, sums), minds_infinity=True)
    return ops.with_range_of(sums, found)


@operation()
def cumsum(input: Tensor, dim: Any = None, *, axis: Any = None, dtype: Any = None) -> Tensor:
    x = tensor(input) if dtype is None else tensor(input).astype(dtype)
    x = x.flatten() if dim is None and axis is None else x
    lines, place = _last(x, either(axis, dim, 0))
    sums, count = ops.cumsum(lines), lines.shape[-1]
    if not x._kind.is_whole and not (isinstance(count, int) and count <= _LONGEST_PLAIN_SUM) and not _is_truth(lines):
        sums = _without_drift(lines, sums)
    found = sums.swapaxes(place, -1).reshape(x.shape)
    return grown(x, found, LONG) if x._kind.is_whole else result(x, found)


@operation(is_aten=False)
def softmax(input: Tensor, dim: int = -1, dtype: Any = None, *, axis: int | None = None) -> Tensor:
    x = tensor(input) if dtype is None else tensor(input).astype(dtype)
    lines, place = _last(x, either(axis, dim, -1))
    return result(x, ops.softmax(lines).swapaxes(place, -1).reshape(x.shape))


@operation()
def logsumexp(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    x, axes = floats(input), _axes(input, None, dim)
    most = ops.clamp(_reduced("max", x, axes, True), -3e38, 3e38)
    total = _reduced("sum_rows", ops.each("exp", ops.binary("sub", x, most)), axes, keepdim)
    return result(input, ops.binary("add", ops.each("log", total), most.reshape(total.shape)))


@operation(is_aten=False)
def log_softmax(input: Tensor, dim: int = -1, dtype: Any = None) -> Tensor:
    x = tensor(input) if dtype is None else tensor(input).astype(dtype)
    axes = _axes(x, dim, None)
    if 0 in x.shape:
        return result(x, floats(x))
    shifted = ops.binary("sub", floats(x), _reduced("max", floats(x), axes, True))
    return result(
        x, ops.binary("sub", shifted, ops.each("log", _reduced("sum_rows", ops.each("exp", shifted), axes, True)))
    )


@operation()
def cumprod(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    """ggml has no such op. A parallel scan takes log2(n) products, each of which doubles the number of factors."""
    x = tensor(input) if dtype is None else tensor(input).astype(dtype)
    lines, place = _last(x, dim)
    if not isinstance(count := lines.shape[-1], int):
        raise GgmlNdError("its axis is open")
    for shift in itertools.takewhile(count.__gt__, (2**power for power in itertools.count())):
        earlier = padded(lines[..., :-shift], [*[(0, 0)] * (lines.ndim - 1), (shift, 0)], ops.full(1.0))
        lines = ops.binary("mul", lines, earlier)
    found = lines.swapaxes(place, -1).reshape(x.shape)
    return grown(x, found, LONG) if x._kind.is_whole else result(x, found)


@operation()
def prod(input: Tensor, dim: Any = None, keepdim: bool = False, *, axis: Any = None, dtype: Any = None) -> Tensor:
    x = tensor(input) if dtype is None else tensor(input).astype(dtype)
    axes = _axes(x, axis, dim)
    rows = x.movedim(axes, range(x.ndim - len(axes), x.ndim))
    rows = rows.reshape(*rows.shape[: x.ndim - len(axes)], product(x.shape[one] for one in axes))
    found = cumprod(rows.new_ones(*rows.shape[:-1], 1) if rows.shape[-1] == 0 else rows, -1)[..., -1]
    return found.unsqueeze(axes) if flag(keepdim, "keepdim") else found
