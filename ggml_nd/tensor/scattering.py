"""Writing or reducing at indices that the data gives."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ggml_nd.compiler.ir import ops
from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.dtypes import F32, I32
from ggml_nd.shapes.movable import either
from ggml_nd.shapes.orders import checked_axis, replaced
from ggml_nd.shapes.reals import as_number
from ggml_nd.shapes.size import Size, product
from ggml_nd.tensor.arithmetic import add, mul
from ggml_nd.tensor.indexing import assigned
from ggml_nd.tensor.joins import concat
from ggml_nd.tensor.kinds import LONG
from ggml_nd.tensor.logic import maximum, minimum, where
from ggml_nd.tensor.lookups import picked, require_countable, table_of
from ggml_nd.tensor.operands import floats, indices, promoted, result, tensor, tensors
from ggml_nd.tensor.table import is_scalar, operation
from ggml_nd.tensor.tensor import Tensor

_NEUTRAL = {"sum": 0, "mean": 0, "prod": 1, "amax": -math.inf, "amin": math.inf}
_ROLES = "input dim index other"


def _counting(like: Tensor, count: Size) -> Tensor:
    return result(like, ops.arange(count), LONG)


def checked_places(like: Tensor, places: Any, size: Size) -> Tensor:
    """Makes negative indices positive, by a lookup that also refuses any that are out of range."""
    return _counting(like, size)[places]


def hits_of(places: Tensor, size: Size) -> Tensor:
    """A bool of shape (..., size, number of indices), which says whether each index names each slot of an axis."""
    return places.unsqueeze(-2).eq(_counting(places, size)[:, None])


def with_rows(old: Tensor, places: Tensor, new: Tensor) -> Tensor:
    """Writes the rows (batch, m, ...) into (batch, n, ...), at the places (batch, m), which lie within n."""
    if old._kind.dtype == F32 or not old._kind.is_whole:
        return result(old, ops.with_rows(floats(old), floats(new), indices(places)), promoted(old))
    # Integers may be too large for f32, so the rows' numbers are written, and the rows are then looked up.
    (batch, count), size = places.shape, old.shape[1]
    numbers = (ops.arange(size), ops.affine(ops.arange(count), 1.0, as_number(size)))
    slots, writers = (x.broadcast_to((batch, *x.shape)) for x in numbers)
    chosen = ops.with_rows(slots, writers, indices(places))
    table = table_of(concat([old, new], dim=1))
    return picked(old, ops.take(table, ops.cast(require_countable(chosen, size + count), I32)))


def _scattered(
    input: Tensor, dim: int, index: Any, src: Any, combine: Callable[[Tensor, Tensor, Any], Tensor]
) -> Tensor:
    """Performs a scatter with `combine`, which gets the old values that the index can reach, the index and the new
    values, each with `dim` last.
    """
    x, index, src = (y if is_scalar(y) else y.reshape(y.shape or (1,)) for y in tensors(tensor(input), index, src))
    axis, part = checked_axis(dim, x.shape), tuple(slice(size) for size in tensor(index).shape)
    if 0 in index.shape:
        return input.clone()
    assumptions, limits = index._assume(), [replaced(x.shape, axis, *index.shape[axis : axis + 1])]
    limits += [] if is_scalar(src) else [src.shape]
    if not all(len(shape) == index.ndim and all(map(assumptions.at_most, index.shape, shape)) for shape in limits):
        raise GgmlNdError("the index must have as many axes as the others, and be no larger than they are")
    if not is_scalar(src) and src._carrier != x._carrier:
        raise GgmlNdError("their types differ; convert one with astype")
    places = checked_places(x, index._moved(assumptions), x.shape[axis]).swapaxes(axis, -1)
    reached = (*part[:axis], slice(None), *part[axis + 1 :])
    new = combine(x[reached].swapaxes(axis, -1), places, src if is_scalar(src) else src[part].swapaxes(axis, -1))
    return assigned(x, reached, new.swapaxes(axis, -1)).reshape(input.shape)


def _overwritten(old: Tensor, places: Tensor, values: Any) -> Tensor:
    new, batch = old.new_full(places.shape, values) if is_scalar(values) else values, product(old.shape[:-1])
    table, index, rows = (x.reshape(batch, x.shape[-1]) for x in (old, places, new))
    return with_rows(table, index, rows).reshape(old.shape)


@operation(roles=_ROLES)
def scatter(input: Tensor, dim: int, index: Any, src: Any = None, *, value: Any = None, reduce: Any = None) -> Tensor:
    """Of several writes to one element, any may win."""
    src = either(src, value, None)
    if reduce is None:
        return _scattered(input, dim, index, src, _overwritten)
    return scatter_reduce(input, dim, index, src, {"add": "sum", "multiply": "prod"}.get(reduce, reduce))


@operation(roles=_ROLES)
def scatter_add(input: Tensor, dim: int, index: Any, src: Any) -> Tensor:
    return scatter_reduce(input, dim, index, src, "sum")


@operation(roles=_ROLES)
def scatter_reduce(input: Tensor, dim: int, index: Any, src: Any, reduce: str, *, include_self: bool = True) -> Tensor:
    """Each slot reduces all the values, with the neutral element in place of those that go elsewhere."""
    if reduce not in _NEUTRAL:
        raise GgmlNdError(f"reduce must be one of {', '.join(_NEUTRAL)}, not {reduce!r}")

    def reduced(old: Tensor, places: Tensor, values: Any) -> Tensor:
        hits, values = (
            hits_of(places, old.shape[-1]),
            old.new_full(places.shape, values) if is_scalar(values) else values,
        )
        terms = where(hits, values.unsqueeze(-2), _NEUTRAL[reduce])
        new: Tensor = getattr(terms, "sum" if reduce == "mean" else reduce)(-1)
        if include_self:
            new = {"prod": mul, "amax": maximum, "amin": minimum}.get(reduce, add)(new, old)
        if reduce == "mean":
            counts = (hits.sum(-1) + int(include_self)).clamp(1)
            new = new // counts if old._kind.is_whole else new / counts
        return new if include_self else where(hits.any(-1), new, old)

    return _scattered(input, dim, index, src, reduced)
