"""ATen ops that write or sum where the data says. ggml has no scatter, so they look up instead."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import ggml_nd.functional as F
import ggml_nd.tensor as nd
from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.aten import assigned, handles
from ggml_nd.frontends.torch.composed import running_product
from ggml_nd.frontends.torch.ordering import countable, hits_of, order_of, rank_among
from ggml_nd.shapes.size import Size, is_known, product
from ggml_nd.tensor import Context, Tensor

_NEUTRAL = {"sum": 0, "mean": 0, "prod": 1, "amax": -math.inf, "amin": math.inf}
_SUM_BAGS, _MEAN_BAGS, _MAX_BAGS = range(3)


def _writers(ctx: Context, places: Tensor, size: Size) -> Tensor:
    """For each of `size` slots, its own number, or `size` plus that of the last of `places` that names it.

    Sorted together, a slot comes right after the places that name it.
    """
    *batch, count = places.shape
    slots = ctx.arange(size).broadcast_to(*batch, size)
    keys = nd.cat([slots + 0.75, places + ctx.arange(count) * 0.5 / (count + 1)], dim=-1)
    order = order_of(ctx, countable(keys, 4 * size))
    before = order.gather(-1, (order_of(ctx, order)[..., :size] - 1).clamp(0))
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


@handles("scatter.src scatter.value", takes_context=True)
def _scatter(ctx: Context, x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    part, places, values = _lined_up(ctx, x, dim, index, source)
    old = x[part].swapaxes(dim, -1)
    if isinstance(values, Tensor):
        new = nd.cat([old, values], dim=-1).gather(-1, _writers(ctx, places, old.shape[-1]))
    else:
        new = old.masked_fill(_writers(ctx, places, old.shape[-1]) >= old.shape[-1], values)
    return assigned(x, part, new.swapaxes(dim, -1))


@handles("scatter_reduce", takes_context=True)
def _scatter_reduce(
    ctx: Context, x: Tensor, dim: int, index: Tensor, source: Any, reduce: str, include_self: bool = True
) -> Tensor:
    """Each slot reduces all the values, with a neutral one in place of those that go elsewhere."""
    if not isinstance(source, Tensor):
        source = x.new_full(index.shape, source)
    part, places, values = _lined_up(ctx, x, dim, index, source)
    hits, old = hits_of(ctx, places, x.shape[dim]), x[part].swapaxes(dim, -1)
    terms = nd.where(hits, values.unsqueeze(-2), _NEUTRAL[reduce])
    if reduce == "prod":
        new = running_product(terms, -1)[..., -1] * (old if include_self else 1)
    elif reduce in ("sum", "mean"):
        new = terms.sum(-1) + old if include_self else terms.sum(-1)
    else:
        new = getattr(terms, reduce)(-1)
        new = getattr(nd, f"{reduce[1:]}imum")(new, old) if include_self else new
    if reduce == "mean":
        counts = (hits.sum(-1) + int(include_self)).clamp(1)
        new = new // counts if x._kind.is_whole else new / counts
    new = new if include_self else nd.where(hits.any(-1), new, old)
    return assigned(x, part, new.swapaxes(dim, -1))


@handles("scatter_add scatter.reduce scatter.value_reduce", takes_context=True)
def _scatter_add(ctx: Context, x: Tensor, dim: int, index: Tensor, source: Any, reduce: str = "add") -> Any:
    return _scatter_reduce(ctx, x, dim, index, source, "sum" if reduce == "add" else "prod")


@handles("index_reduce", takes_context=True)
def _index_reduce(ctx: Context, x: Tensor, dim: int, index: Tensor, source: Tensor, *rest: Any, **more: Any) -> Any:
    places = index.reshape(-1, *[1] * (x.ndim - 1 - dim % x.ndim)).broadcast_to(source.shape)
    return _scatter_reduce(ctx, x, dim, places, source, *rest, **more)


@handles("_embedding_bag _embedding_bag_forward_only", takes_context=True)
def _bags(
    ctx: Context,
    table: Tensor,
    places: Tensor,
    offsets: Tensor,
    _scales_gradient: bool = False,
    mode: int = _SUM_BAGS,
    _is_sparse: bool = False,
    factors: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> tuple[Tensor]:
    """A bag holds the places from its offset up to the next one."""
    rows = F.embedding(places, table) if factors is None else F.embedding(places, table) * factors[:, None]
    hits = hits_of(ctx, rank_among(offsets, ctx.arange(places.shape[0]), True) - 1, offsets.shape[0] - has_last_offset)
    hits = hits & (places != padding) if padding >= 0 else hits
    if mode == _MAX_BAGS:
        return (nd.where(hits.any(1, keepdim=True), nd.where(hits[..., None], rows, -math.inf).amax(1), 0.0),)
    sums = hits.astype("f32") @ rows
    return (sums / hits.sum(1, keepdim=True).clamp(1) if mode == _MEAN_BAGS else sums,)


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
        hits = hits_of(ctx, flat.flatten(), old.shape[0])
        found = old + nd.where(hits.reshape(*hits.shape, *[1] * len(rest)), new, 0).sum(1)
    else:
        found = nd.cat([old, new]).index_select(0, _writers(ctx, flat.flatten(), old.shape[0]))
    return found.reshape(moved.shape).movedim(range(len(axes)), axes)


@handles("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = mask.broadcast_to(x.shape).flatten()
    taken = source.flatten().index_select(0, (mask.cumsum(0) - 1).clamp(0))
    return nd.where(mask, taken, x.flatten()).reshape(x.shape)
