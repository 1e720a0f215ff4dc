"""Indexing by lists and tensors, and assignment."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Value, assume, is_fixed
from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime import exchange
from ggml_nd.runtime.memory import Array, as_array
from ggml_nd.shapes.dtypes import I32
from ggml_nd.shapes.indexing import index_moves, is_advanced, is_basic
from ggml_nd.shapes.moves import Slice, shape_after
from ggml_nd.shapes.reals import as_number
from ggml_nd.shapes.size import Size, is_known, is_negative, numbers, product
from ggml_nd.tensor.joins import new_full
from ggml_nd.tensor.logic import masked_fill
from ggml_nd.tensor.lookups import flipped, from_front, picked, require_countable, table_of, taken
from ggml_nd.tensor.operands import floats, indices, partner
from ggml_nd.tensor.table import is_scalar, is_tensor, operation
from ggml_nd.tensor.tensor import Tensor

_DATA_DEPENDENT = "the result's shape would depend on the mask's values; use where or masked_fill"


def _items(index: Any) -> list[Any]:
    """The items of an index, with each list and each constant mask turned into a NumPy array."""
    items: list[Any] = []
    for item in index if isinstance(index, tuple) else [index]:
        if is_tensor(item) or is_basic(item):
            items.append(item.numpy() if is_tensor(item) and item._kind.is_bool and is_fixed(item._value) else item)
            continue
        array = as_array(item) if isinstance(item, list | tuple | range | np.ndarray) else np.array(None)
        if array.size and (array.dtype.kind not in "biu" or array.ndim == 0):
            raise GgmlNdError(f"only numbers, slices, ..., None, lists and integer tensors can index, not {item!r:.40}")
        items.append(array if array.size else array.astype(np.int64))
    return items


def _rank(item: Any) -> int:
    """How many axes of the tensor this item of an index consumes."""
    is_mask = isinstance(item, np.ndarray) and item.dtype.kind == "b"
    return 0 if item is None or item is ... else item.ndim if is_mask else 1


def _split(x: Tensor, index: Any) -> tuple[Tensor, dict[int, Any]]:
    """Applies the basic items of an index.

    It gives that view, and the array or tensor that still indexes each of its axes.
    """
    items, basic, picks = _items(index), list[Any](), dict[int, Any]()
    axis, spare = 0, x.ndim - sum(map(_rank, items))
    for item in items:
        if is_tensor(item) and item._kind.is_bool:
            raise GgmlNdError(_DATA_DEPENDENT)
        if is_tensor(item) or isinstance(item, np.ndarray):
            picks[axis] = item
            basic += [slice(None)] * _rank(item)
            axis += _rank(item)
        else:
            basic.append(item)
            axis += spare if item is ... else int(item is None or isinstance(item, slice))
    view = x[tuple(basic)]
    for axis, mask in [pair for pair in picks.items() if not is_tensor(pair[1]) and pair[1].dtype.kind == "b"]:
        assumptions = view._assume()
        if not all(map(assumptions.equal, mask.shape, view.shape[axis:])):
            raise GgmlNdError(f"a mask of shape {mask.shape} does not fit")
        view = view._moved(assumptions)
        picks |= dict(enumerate(mask.nonzero(), axis))
    return view, dict(sorted(picks.items()))


def _known_places(array: Array, size: Size, x: Value) -> tuple[Value, Array]:
    """Makes negative indices positive, if the size is known. `x` gets the condition that all are in range."""
    assumptions, places = assume(x), array.astype(np.int64)
    if places.size and not assumptions.at_most(max(int(places.max()) + 1, -int(places.min())), size):
        worst = places.max() if places.max() >= -places.min() else places.min()
        raise GgmlNdError(f"index {worst} is out of range for an axis of {size}")
    return x._moved(assumptions), places % size if isinstance(size, int) and size else places


def _constant(places: Array) -> Value:
    if places.size and places.max() >= 2**31:
        raise GgmlNdError("ggml's indices have 32 bits")
    return exchange.constant(np.array(places, np.int32), I32)


@operation("index", name="_looked_up", is_function=False, is_pytorch=False)
def looked_up(x: Tensor, index: Any) -> Tensor:
    view, picks = _split(x, index)
    # PyTorch treats an index without axes as a number, which does not affect where the other indices' axes go.
    while len(picks) > 1 and (single := [axis for axis, item in picks.items() if item.ndim == 0]):
        view = _picked(view, {single[0]: picks.pop(single[0])})
        picks = {axis - (axis > single[0]): item for axis, item in picks.items()}
    return _picked(view, picks)


def _picked(x: Tensor, picks: dict[int, Any]) -> Tensor:
    axes, table = list(picks), table_of(x)
    sizes = [x.shape[axis] for axis in axes]
    for axis in (axis for axis in axes if not is_tensor(picks[axis])):
        table, picks[axis] = _known_places(picks[axis], x.shape[axis], table)
    # As in PyTorch, the index's axes replace the indexed ones if those are neighbours, and otherwise come first.
    first = axes[0] if axes == list(range(axes[0], axes[-1] + 1)) else 0
    table = table.movedim(axes, range(first, first + len(axes))).flatten(first, first + len(axes) - 1)
    if (
        not any(map(is_tensor, picks.values()))
        and is_known(sizes[1:])
        and all(a.min(initial=0) >= 0 for a in picks.values())
    ):
        ops.common_shape([array.shape for array in picks.values()], assume())
        places = sum(array * product(sizes[at + 1 :]) for at, array in enumerate(picks.values()))
        return picked(x, taken(table, first, _constant(as_array(places))))

    flat: Value | None = None
    for item, size in zip(picks.values(), sizes):
        own = partner(x, item) if is_tensor(item) else x._made(_constant(item), np.dtype("i4"))
        indices(own)  # this call only refuses floats
        part = from_front(floats(own), size)
        # Check each axis, as a place past it could still lie within the merged axis.
        if len(axes) > 1 and is_tensor(item):
            part = taken(ops.arange(size), 0, part, is_checked=True)
        flat = part if flat is None else ops.binary("add", ops.affine(flat, as_number(size)), part)
    assert flat is not None
    return picked(x, taken(require_countable(table, product(sizes)), first, flat, is_checked=True))


def _part(x: Value, axis: int, start: Size | None, stop: Size | None) -> Value:
    return x[(*[slice(None)] * axis, slice(start, stop))]


def _with_slices(x: Value, cuts: Sequence[Slice], inner: Value) -> Value:
    """A copy of x in which `inner` replaces the part that these slices, applied in turn, select."""
    if not cuts:
        return inner
    axis, start, count, step = cuts[0].axis, cuts[0].start, cuts[0].count, cuts[0].step
    inner = _with_slices(x.moved(cuts[0]), cuts[1:], inner)
    if is_negative(step):
        inner, start, step = flipped(inner, axis), start + (count - 1) * step, -step
    parts, end = [inner], start + count
    if step != 1:
        assumptions = assume(x)
        assumptions.at_most(1, count)
        x, end = x._moved(assumptions), start + (count - 1) * step + 1
        between = x.moved(Slice(axis, start, (count - 1) * step, 1)).unflatten(axis, (count - 1, step))
        woven = ops.concat(
            [inner.narrow(axis, 0, count - 1).unsqueeze(axis + 1), _part(between, axis + 1, 1, None)], axis + 1
        )
        parts = [woven.flatten(axis, axis + 1), inner.narrow(axis, count - 1, 1)]
    joined = ops.concat([_part(x, axis, None, start), *parts, _part(x, axis, end, None)], axis)
    return joined.reshape(x.shape)


def _alike(x: Tensor, value: Any) -> tuple[Value, Value]:
    """The values of the tensor and of what is assigned to it, converted to one type."""
    other = new_full(x, (), value) if is_scalar(value) else partner(x, value)
    if other._kind == x._kind:
        return x._value, other._value
    other = other if other._kind.carrier == x._kind.carrier else other.astype("bool" if x._kind.is_bool else x.dtype)
    return (floats(x), floats(other)) if x._kind.is_whole else (x._value, other._value)


def _fitted(value: Value, shape: Sequence[Size]) -> Value:
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = value[0]
    return value.broadcast_to(shape)


@operation("assign to", name="_assigned", is_function=False, is_pytorch=False)
def assigned(x: Tensor, index: Any, value: Any) -> Tensor:
    """A tensor that holds what `x` would after `x[index] = value`."""
    return x._made(_after_assignment(x, index, value), x._carrier)


def _after_assignment(x: Tensor, index: Any, value: Any) -> Value:
    if is_tensor(index) and index._kind.is_bool and (is_scalar(value) or not is_fixed(index._value)):
        if not is_scalar(value) and product(partner(x, value).shape) != 1:
            raise GgmlNdError(_DATA_DEPENDENT)
        assumptions = assume(x._value, partner(x, index)._value)
        if index.ndim > x.ndim or not all(map(assumptions.equal, index.shape, x.shape)):
            raise GgmlNdError(f"a mask of shape {index.shape} does not fit")
        mask = index._moved(assumptions)[(..., *[None] * (x.ndim - index.ndim))]
        return masked_fill(x, mask, value if is_scalar(value) else partner(x, value).reshape(()))._value
    own, other = _alike(x, value)
    if is_advanced(index):
        return _scattered(x, own, index, other)
    assumptions = assume(own)
    *cuts, view = index_moves(x.shape, index, assumptions)
    shape, own = x.shape, own._moved(assumptions)
    for cut in cuts:
        shape = shape_after(cut, shape)
    inner = _fitted(other, shape_after(view, shape)).reshape(shape)
    return own if 0 in shape else _with_slices(own, [cut for cut in cuts if isinstance(cut, Slice)], inner)


def _scattered(x: Tensor, own: Value, index: Any, other: Value) -> Value:
    """Assigns through a constant index.

    Each element of the result is looked up among the old values and the new ones.
    """
    items = _items(index)
    if any(map(is_tensor, items)) or not is_known(x.shape):
        raise GgmlNdError("ggml has no scatter, so an index that is assigned to must be known, and so must the sizes")
    count = int(np.prod(numbers(x.shape)))
    numbered = x._made(_constant(np.arange(count).reshape(numbers(x.shape))), np.dtype("i4"))
    chosen = looked_up(numbered, index)
    places = np.arange(count)
    written = x._space.evaluated(chosen._value).ravel() if 0 not in chosen.shape else places[:0]
    places[written] = count + np.arange(written.size)
    both = ops.concat([own.flatten(), _fitted(other, chosen.shape).flatten()], 0)
    return taken(table_of(x._made(both, x._kind.carrier)), 0, _constant(places)).reshape(x.shape)
