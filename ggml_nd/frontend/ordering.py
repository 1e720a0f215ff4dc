"""ATen ops that sort, and those that write where the data says. ggml has no scatter, so they look up instead."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ggml_nd.tensor as nd
from ggml_nd.errors import GgmlNdError
from ggml_nd.frontend.aten import assigned, filled, handles
from ggml_nd.shapes.size import Size, is_known, product
from ggml_nd.tensor import Context, Tensor
from ggml_nd.tensor.lookups import require_countable


def _order(ctx: Context, keys: Tensor, is_descending: bool = False) -> Tensor:
    """Along the last axis. Equal keys come in any order."""
    direction = "GGML_SORT_ORDER_DESC" if is_descending else "GGML_SORT_ORDER_ASC"
    return ctx.call("ggml_argsort", keys.astype("f32"), direction)


def _exact(keys: Tensor, count: Size) -> Tensor:
    """For keys with this many values to tell apart."""
    return keys._made(require_countable(keys._value, count), keys._carrier)


@handles("sort", takes_context=True)
def _sorted(ctx: Context, x: Tensor, dim: int = -1, descending: bool = False, stable: Any = False) -> tuple[Any, Any]:
    rows = x.astype("f32").swapaxes(dim, -1)
    order, count = _order(ctx, rows, descending), rows.shape[-1]
    values = rows.gather(-1, order)
    if stable:  # once more, by the run of equal values and then by the place
        runs = (values != values.roll(1, -1)).astype("f32").cumsum(-1)
        order = order.gather(-1, _order(ctx, _exact(runs * count + order, count * (count + 1))))
    return values.swapaxes(dim, -1), order.swapaxes(dim, -1)


@handles("topk", takes_context=True)
def _top(ctx: Context, x: Tensor, count: Any, dim: int = -1, largest: bool = True, _: bool = True) -> list[Tensor]:
    return [part.narrow(dim, 0, count) for part in _sorted(ctx, x, dim, largest)]


@handles("median.dim", takes_context=True)
def _median(ctx: Context, x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    middle = [part.narrow(dim, (x.shape[dim] - 1) // 2, 1) for part in _sorted(ctx, x, dim)]
    return middle if keepdim else [part.select(dim, 0) for part in middle]


def _writers(ctx: Context, places: Tensor, size: Size) -> Tensor:
    """For each of `size` slots, its own number, or `size` plus that of the last of `places` that names it.

    Sorted together, a slot comes right after the places that name it.
    """
    *batch, count = places.shape
    slots = ctx.arange(size).broadcast_to(*batch, size)
    keys = nd.cat([slots + 0.75, places + ctx.arange(count) * 0.5 / (count + 1)], dim=-1)
    order = _order(ctx, _exact(keys, 4 * size))
    before = order.gather(-1, (_order(ctx, order)[..., :size] - 1).clamp(0))
    return nd.where(before >= size, before, slots)


def _in_range(ctx: Context, places: Any, size: Size) -> Tensor:
    """Counted from the front. The lookup refuses what lies outside."""
    found: Tensor = ctx.arange(size)[places]
    return found


def _lined_up(ctx: Context, x: Tensor, dim: int, index: Tensor, source: Any) -> tuple[Any, Tensor, Any]:
    """The part of `x` that a scatter reaches, and with `dim` last its places and values."""
    axis, part = dim % x.ndim, tuple(slice(size) for size in index.shape)
    source = source[part].swapaxes(axis, -1) if isinstance(source, Tensor) else source
    return (
        (*part[:axis], slice(None), *part[axis + 1 :]),
        _in_range(ctx, index, x.shape[axis]).swapaxes(axis, -1),
        source,
    )


def _hits(ctx: Context, places: Tensor, size: Size) -> Tensor:
    """(..., size, places): whether the place names the slot."""
    return nd.eq(places.unsqueeze(-2), ctx.arange(size)[:, None])


@handles("scatter.src scatter.value", takes_context=True)
def _scatter(ctx: Context, x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    part, places, values = _lined_up(ctx, x, dim, index, source)
    old = x[part].swapaxes(dim, -1)
    if isinstance(values, Tensor):
        new = nd.cat([old, values], dim=-1).gather(-1, _writers(ctx, places, old.shape[-1]))
    else:
        new = old.masked_fill(_writers(ctx, places, old.shape[-1]) >= old.shape[-1], values)
    return assigned(x, part, new.swapaxes(dim, -1))


@handles("scatter_add", takes_context=True)
def _scatter_add(ctx: Context, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    part, places, values = _lined_up(ctx, x, dim, index, source)
    sums = nd.where(_hits(ctx, places, x.shape[dim]), values.unsqueeze(-2), 0).sum(-1)
    return assigned(x, part, x[part] + sums.swapaxes(dim, -1))


@handles("index_put", takes_context=True)
def _put(ctx: Context, x: Tensor, places: Sequence[Any], values: Tensor, accumulate: bool = False) -> Tensor:
    index = tuple(slice(None) if item is None else item for item in places)
    picks = {axis: item for axis, item in enumerate(places) if item is not None}
    masks = [
        item for item in picks.values() if str(item._carrier if isinstance(item, Tensor) else item.dtype) == "bool"
    ]
    if not accumulate and is_known(x.shape) and not any(isinstance(item, Tensor) for item in places):
        return assigned(x, index, values)
    if masks:
        if len(picks) > 1 or product(values.shape) != 1:
            raise GgmlNdError("the number of values that it writes depends on a mask; use where")
        mask = masks[0] if isinstance(masks[0], Tensor) else ctx.tensor(masks[0])
        mask = mask.reshape(*mask.shape, *[1] * (x.ndim - min(picks) - mask.ndim))
        return nd.where(mask, x + values.reshape(()) if accumulate else values.reshape(()), x)
    # The indexed axes come first, as one. Where they were neighbours, the index's axes stood in their place.
    axes, flat = list(picks), None
    for axis, item in picks.items():
        own = _in_range(ctx, item, x.shape[axis])
        flat = own if flat is None else flat * x.shape[axis] + own
    assert flat is not None
    moved = x.movedim(axes, range(len(axes)))
    old, rest = moved.flatten(0, len(axes) - 1), moved.shape[len(axes) :]
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    shape = (*rest[:first], *flat.shape, *rest[first:])
    values = values[(0,) * (values.ndim - len(shape))].broadcast_to(shape)
    new = values.movedim(range(first, first + flat.ndim), range(flat.ndim)).reshape(product(flat.shape), *rest)
    if accumulate:
        hits = _hits(ctx, flat.flatten(), old.shape[0])
        found = old + nd.where(hits.reshape(*hits.shape, *[1] * len(rest)), new, 0).sum(1)
    else:
        found = nd.cat([old, new]).index_select(0, _writers(ctx, flat.flatten(), old.shape[0]))
    return found.reshape(moved.shape).movedim(range(len(axes)), axes)


@handles("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = mask.broadcast_to(x.shape).flatten()
    taken = source.flatten().index_select(0, (mask.cumsum(0) - 1).clamp(0))
    return nd.where(mask, taken, x.flatten()).reshape(x.shape)


@handles("histc", takes_context=True)
def _histogram(ctx: Context, x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    if min == max:
        raise GgmlNdError("it needs a min and a max")
    x = x.flatten()
    places = ((x - min) * bins / filled(ctx, max - min, ())).floor().clamp(None, bins - 1)
    return (_hits(ctx, places, bins) & (x <= max)).sum(-1)


def _rank_among(ends: Tensor, x: Any, is_right: bool) -> Tensor:
    """How many of the sorted ends lie before each element."""
    ends = ends.unsqueeze(-2) if ends.ndim > 1 else ends
    return (nd.le if is_right else nd.lt)(ends, x.unsqueeze(-1) if isinstance(x, Tensor) else x).sum(-1)


@handles("bucketize")
def _bucketize(x: Any, ends: Tensor, out_int32: bool = False, right: bool = False) -> Tensor:
    return _rank_among(ends, x, right)


@handles("searchsorted")
def _searchsorted(ends: Tensor, x: Any, right: bool = False, side: Any = None, sorter: Any = None, **_: Any) -> Tensor:
    return _rank_among(ends if sorter is None else ends.gather(-1, sorter), x, right or side == "right")


@handles("_grouped_mm transformers.grouped_mm_fallback", takes_context=True)
def _experts(ctx: Context, x: Tensor, weights: Tensor, offs: Any = None, bias: Any = None, _: Any = None) -> Tensor:
    """Each run of rows, which ends at its offset, by its own matrix. Rows after the last run may be anything."""
    if (x.ndim, weights.ndim) != (2, 3) or offs is None or bias is not None:
        raise GgmlNdError("only rows in groups can be multiplied, each by one of a stack of matrices")
    groups = _rank_among(offs, ctx.arange(x.shape[0]), True).clamp(None, weights.shape[0] - 1)
    shape = (x.shape[0], 1, weights.shape[2])
    return ctx.call("ggml_mul_mat_id", weights.swapaxes(1, 2), x[:, None], groups[:, None], shape=shape)[:, 0]
