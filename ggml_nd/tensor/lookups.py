"""Looking elements up by index, and the operations that are made of that: flips, windows and triangles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Value, assume
from ggml_nd.compiler.ir.views import repeated_axes
from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.dtypes import EXACT_LIMIT, F32, FLOATS, I32
from ggml_nd.shapes.movable import either, spread
from ggml_nd.shapes.moves import Slice
from ggml_nd.shapes.orders import checked_axes, checked_axis, replaced
from ggml_nd.shapes.reals import as_number
from ggml_nd.shapes.size import Size, as_int, as_size, product
from ggml_nd.shapes.windows import Window
from ggml_nd.tensor.kinds import BOOL, FLOAT
from ggml_nd.tensor.logic import where
from ggml_nd.tensor.operands import floats, indices, promoted, result, tensor, tensors
from ggml_nd.tensor.table import operation
from ggml_nd.tensor.tensor import Tensor

_MOST_SUMMANDS = 3


def table_of(x: Tensor) -> Value:
    """The tensor's value in a type that ggml_get_rows can read."""
    dtype = x._kind.dtype
    return x._value if dtype in (*FLOATS, I32) or dtype.quantized else floats(x)


def picked(x: Tensor, rows: Value) -> Tensor:
    return x._made(rows, FLOAT.carrier if x._kind.dtype.quantized else x._kind.carrier)


def taken(x: Value, axis: int, index: Value, is_checked: bool = False) -> Value:
    """Looks up along one axis. The index may be f32 or i32, and its axes replace that axis in the result."""
    if x.shape[axis] == 0 and 0 not in index.shape:
        raise GgmlNdError("an index is out of range: its axis is empty")
    table, flat = x.movedim(axis, 0), ops.cast(index, I32).reshape(1, product(index.shape))
    rows = ops.take(table[None], flat, is_checked).reshape(*index.shape, *table.shape[1:])
    return rows.movedim(range(index.ndim), range(axis, axis + index.ndim))


def counted(count: Size, step: Size = 1, start: Size = 0) -> Value:
    return (
        ops.arange(count)
        if (step, start) == (1, 0)
        else ops.affine(ops.arange(count), as_number(step), as_number(start))
    )


def from_front(places: Value, size: Size) -> Value:
    return ops.binary("add", places, ops.affine(ops.each("step", ops.each("neg", places)), as_number(size)))


def require_countable(x: Value, count: Size) -> Value:
    """Gives x the condition that `count` is at most 2^24, so that an index computed in f32 is exact."""
    assumptions = assume(x)
    if not assumptions.at_most(count, EXACT_LIMIT):
        raise GgmlNdError(f"ggml counts in f32, which is exact up to 2^24, not {count:,}")
    return x._moved(assumptions)


@operation()
def index_select(input: Tensor, dim: int, index: Any) -> Tensor:
    x, places = map(tensor, tensors(input, index))
    if places.ndim > 1:
        raise GgmlNdError("the index must have one axis")
    table = table_of(x).reshape(x.shape or (1,))
    rows = taken(table, checked_axis(dim, table.shape), indices(places).flatten(), is_checked=True)
    return picked(x, rows if x.ndim else rows.reshape(()))


@operation()
def gather(input: Tensor, dim: int, index: Any) -> Tensor:
    x, places = map(tensor, tensors(input, index))
    table, index = table_of(x).reshape(x.shape or (1,)), indices(places).reshape(places.shape or (1,))
    axis = checked_axis(dim, table.shape)
    if 0 in index.shape:
        return picked(x, ops.cast(ops.full(0.0, places.shape), F32 if table.dtype.quantized else table.dtype))
    if index.ndim != table.ndim:
        raise GgmlNdError("the index must have as many axes as the input")
    for other in (other for other in range(table.ndim) if other != axis and index.shape[other] != table.shape[other]):
        table = table.narrow(other, 0, index.shape[other])
    if table.shape[axis] == 0:
        raise GgmlNdError("an index is out of range: its axis is empty")
    # Along axes on which the index is only broadcast, whole rows are fetched at once.
    same = {other for other in repeated_axes(places._value) - {axis} if places.shape[other] != 1}
    batch = [other for other in range(table.ndim) if other != axis and other not in same]
    order, count = [*batch, axis, *sorted(same)], product(index.shape[other] for other in batch)
    table, index = table.permute(order), index.permute(order)
    flat = index[(..., *[0] * len(same))].reshape(count, index.shape[len(batch)])
    rows = ops.take(table.reshape(count, *table.shape[len(batch) :]), flat, is_checked=True)
    return picked(x, rows.reshape(index.shape).movedim(range(len(order)), order).reshape(places.shape))


@operation(is_aten=False)
def take_along_dim(input: Tensor, indices: Any, dim: int | None = None) -> Tensor:
    x, places = map(tensor, tensors(input, indices))
    if dim is None:
        return gather(x.flatten(), 0, places.flatten())
    axis = checked_axis(dim, x.shape)
    if x.ndim != places.ndim:
        raise GgmlNdError("the index must have as many axes as the input")
    shape = ops.common_shape([replaced(y.shape, axis, 1) for y in (x, places)], assume(x._value, places._value))
    places = result(places, from_front(floats(places), x.shape[axis]), promoted(places))
    x, places = (y.broadcast_to(replaced(shape, axis, y.shape[axis])) for y in (x, places))
    return gather(x, axis, places)


def flipped(x: Value, axis: int) -> Value:
    size = x.shape[axis]
    return x if size in (0, 1) else taken(x, axis, counted(size, -1, size - 1))


@operation("flip")
def flip(input: Tensor, *axes: Any, dims: Any = None, axis: Any = None) -> Tensor:
    x = tensor(input)
    chosen, value = either(axis, dims, spread(axes) if axes else range(x.ndim)), table_of(x)
    for one in checked_axes(chosen, x.shape or (1,))[: x.ndim]:
        value = flipped(value, one)
    return picked(x, value)


def windows(x: Value, axis: int, window: Window) -> Value:
    """Splits an axis, which is padded already, into two: the windows, and the offsets within each window."""
    assumptions, (kernel, stride, _, dilation) = assume(x), window
    count = window._replace(padding=0).positions(x.shape[axis], assumptions)
    x = x._moved(assumptions)
    if kernel == 1 or (dilation == 1 and (kernel == stride or count == 1)):
        run = x.moved(Slice(axis, 0, count * kernel, stride if kernel == 1 else 1))
        return run.reshape(replaced(x.shape, axis, count, kernel))
    places = ops.binary("add", counted(count, stride)[:, None], counted(kernel, dilation))
    return taken(require_countable(x, x.shape[axis]), axis, places)


@operation("unfold")
def unfold(input: Tensor, dimension: int, size: Any, step: Any) -> Tensor:
    """Cuts windows along one axis. The elements of each window go to a new last axis."""
    x = tensor(input)
    table = table_of(x).reshape(x.shape or (1,))
    axis, assumptions = checked_axis(dimension, table.shape), assume(table)
    (kernel,) = assumptions.extents([as_size(size)])
    table = table._moved(assumptions)
    if as_int(step, "the step") < 1:
        raise GgmlNdError(f"the step must be at least 1, not {step}")
    if kernel == 0:
        found = ops.cast(ops.full(0.0, (*replaced(table.shape, axis, table.shape[axis] // step + 1), 0)), table.dtype)
    else:
        found = windows(table, axis, Window(kernel, step)).movedim(axis + 1, -1)
    return x._sharing(picked(x, found if x.ndim else found[0]))


def _triangle(x: Tensor, sign: float, diagonal: Size) -> Tensor:
    if tensor(x).ndim < 2:
        raise GgmlNdError("it needs at least two axes")
    ahead = ops.binary("sub", ops.arange(x.shape[-1]), ops.arange(x.shape[-2])[:, None])
    is_kept = ops.each("step", ops.affine(ahead, sign, 0.5 - sign * as_number(as_size(diagonal))))
    zero = False if x._kind.is_bool else 0
    return where(result(x, is_kept, BOOL), x, zero)


@operation()
def tril(input: Tensor, diagonal: Any = 0, *, k: Any = None) -> Tensor:
    return _triangle(input, -1.0, either(k, diagonal, 0))


@operation()
def triu(input: Tensor, diagonal: Any = 0, *, k: Any = None) -> Tensor:
    return _triangle(input, 1.0, either(k, diagonal, 0))


def overlap_added(x: Value, axis: int, window: Window) -> Value:
    """The reverse of `windows`: it merges the two axes again, and sums where windows overlap.

    Padding is not cut off.
    """
    count, (_, stride, _, dilation) = x.shape[axis], window
    length = (count - 1) * stride + window.span

    def grown(y: Value, at: int, before: Size, after: Size) -> Value:
        return ops.pad(y, [(before, after) if other == at else (0, 0) for other in range(y.ndim)])

    if dilation > 1:
        x = grown(x.unsqueeze(axis + 2), axis + 2, 0, dilation - 1).flatten(axis + 1, axis + 2)
        x = x.narrow(axis + 1, 0, window.span)
    layers = -(-as_int(window.span, "a window's size") // stride)
    x = (
        grown(x, axis + 1, 0, layers * stride - window.span)
        .unflatten(axis + 1, (layers, stride))
        .swapaxes(axis, axis + 1)
    )
    if layers <= _MOST_SUMMANDS:
        terms: Sequence[Value] = [grown(y, axis, at, layers - 1 - at) for at, y in enumerate(x.unbind(axis))]
        x = terms[0]
        for term in terms[1:]:
            x = ops.binary("add", x, term)
    else:  # reading with rows that are one shorter shifts each layer by one more place
        flat = grown(x, axis + 1, 0, layers).flatten(axis, axis + 1).narrow(axis, 0, layers * (count + layers - 1))
        x = ops.reduce("sum_rows", flat.unflatten(axis, (layers, count + layers - 1)), [axis])
    return x.flatten(axis, axis + 1).narrow(axis, 0, length)
