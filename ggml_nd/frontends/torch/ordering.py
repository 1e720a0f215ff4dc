"""ATen ops that sort, or that count how many elements lie below others."""

from __future__ import annotations

import math
from typing import Any

import ggml_nd.tensor as nd
from ggml_nd.calls.faults import MOST_EXPERT_ROWS
from ggml_nd.compiler.ir import ops
from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.aten import filled, handles
from ggml_nd.shapes.size import Size
from ggml_nd.tensor import Context, Tensor
from ggml_nd.tensor.lookups import require_countable
from ggml_nd.tensor.operands import floats, promoted, result

_ABOVE_HALVES = 3e38


def order_of(ctx: Context, keys: Tensor, is_descending: bool = False) -> Tensor:
    """Along the last axis. Equal keys come in any order."""
    direction = "GGML_SORT_ORDER_DESC" if is_descending else "GGML_SORT_ORDER_ASC"
    return ctx.call("ggml_argsort", keys.astype("f32"), direction)


def countable(keys: Tensor, count: Size) -> Tensor:
    """For keys with this many values to tell apart."""
    return keys._made(require_countable(keys._value, count), keys._carrier)


@handles("sort", takes_context=True)
def _sorted(ctx: Context, x: Tensor, dim: int = -1, descending: bool = False, stable: Any = False) -> tuple[Any, Any]:
    rows = x.astype("f32").swapaxes(dim, -1)
    # PyTorch puts NaN above infinity, and ggml's order is undefined with one. Halving makes room above the others.
    ranked = nd.where(rows.isnan(), math.inf, (rows / 2).clamp(max=_ABOVE_HALVES))
    keys = result(rows, ops.unless_nan(floats(rows), floats(rows), floats(ranked)))
    order, count = order_of(ctx, keys, descending), rows.shape[-1]
    values = rows.gather(-1, order)
    if stable:  # once more, by the run of equal values and then by the place
        keys = keys.gather(-1, order)
        runs = (keys != keys.roll(1, -1)).cumsum(-1).astype("f32")
        order = order.gather(-1, order_of(ctx, countable(runs * count + order, count * (count + 1))))
    return values.swapaxes(dim, -1), order.swapaxes(dim, -1)


@handles("topk", takes_context=True)
def _top(ctx: Context, x: Tensor, count: Any, dim: int = -1, largest: bool = True, _: bool = True) -> list[Tensor]:
    return [part.narrow(dim, 0, count) for part in _sorted(ctx, x, dim, largest)]


@handles("median.dim", takes_context=True)
def _median(ctx: Context, x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    parts = _sorted(ctx, x, dim)
    middle = [part.narrow(dim, (x.shape[dim] - 1) // 2, 1) for part in parts]
    last = [part.narrow(dim, x.shape[dim] - 1, 1) for part in parts]
    for place, (plain, top) in enumerate(zip(middle, last)):  # a row with NaN has that as its median
        careful = nd.where(last[0].isnan(), top, plain)
        middle[place] = result(x, ops.unless_nan(floats(x), floats(plain), floats(careful)), promoted(plain))
    return middle if keepdim else [part.select(dim, 0) for part in middle]


def hits_of(ctx: Context, places: Tensor, size: Size) -> Tensor:
    """(..., size, places): whether the place names the slot."""
    return nd.eq(places.unsqueeze(-2), ctx.arange(size)[:, None])


@handles("histc", takes_context=True)
def _histogram(ctx: Context, x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    if min == max:
        raise GgmlNdError("it needs a min and a max")
    x = x.flatten()
    places = ((x - min) * bins / filled(ctx, max - min, ())).floor().clamp(None, bins - 1)
    return (hits_of(ctx, places, bins) & (x <= max)).sum(-1)


def rank_among(ends: Tensor, x: Any, is_right: bool) -> Tensor:
    """How many of the sorted ends lie before each element. All lie before NaN."""
    ends = ends.unsqueeze(-2) if ends.ndim > 1 else ends
    return (~(nd.gt if is_right else nd.ge)(ends, x.unsqueeze(-1) if isinstance(x, Tensor) else x)).sum(-1)


@handles("bucketize")
def _bucketize(x: Any, ends: Tensor, out_int32: bool = False, right: bool = False) -> Tensor:
    return rank_among(ends, x, right)


@handles("searchsorted")
def _searchsorted(ends: Tensor, x: Any, right: bool = False, side: Any = None, sorter: Any = None, **_: Any) -> Tensor:
    return rank_among(ends if sorter is None else ends.gather(-1, sorter), x, right or side == "right")


@handles("_grouped_mm transformers.grouped_mm_fallback", takes_context=True)
def _experts(ctx: Context, x: Tensor, weights: Tensor, offs: Any = None, bias: Any = None, _: Any = None) -> Tensor:
    """Each run of rows, which ends at its offset, by its own matrix. Rows after the last run may be anything."""
    if (x.ndim, weights.ndim) != (2, 3) or offs is None or bias is not None:
        raise GgmlNdError("only rows in groups can be multiplied, each by one of a stack of matrices")
    groups = rank_among(offs, ctx.arange(x.shape[0]), True).clamp(None, weights.shape[0] - 1)
    pieces = (
        zip(x.split(MOST_EXPERT_ROWS), groups.split(MOST_EXPERT_ROWS)) if isinstance(x.shape[0], int) else [(x, groups)]
    )
    matrices, width = weights.swapaxes(1, 2), weights.shape[2]
    return nd.cat(
        [
            ctx.call("ggml_mul_mat_id", matrices, rows[:, None], ids[:, None], shape=(rows.shape[0], 1, width))[:, 0]
            for rows, ids in pieces
        ]
    )
