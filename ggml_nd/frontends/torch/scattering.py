"""The ATen ops that write or sum at computed indices, other than scatter itself."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import ggml_nd.functional as F
import ggml_nd.tensor as nd
from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.aten import handles
from ggml_nd.frontends.torch.ordering import rank_among
from ggml_nd.shapes.size import is_known, product
from ggml_nd.tensor import Context, Tensor
from ggml_nd.tensor.indexing import assigned
from ggml_nd.tensor.scattering import checked_places, hits_of, with_rows

_SUM_BAGS, _MEAN_BAGS, _MAX_BAGS = range(3)


@handles("index_reduce")
def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, *rest: Any, **more: Any) -> Any:
    places = index.reshape(-1, *[1] * (x.ndim - 1 - dim % x.ndim)).broadcast_to(source.shape)
    return nd.scatter_reduce(x, dim, places, source, *rest, **more)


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
    """nn.EmbeddingBag. Each bag reduces the rows that are named from its offset up to the next bag's."""
    rows = F.embedding(places, table) if factors is None else F.embedding(places, table) * factors[:, None]
    hits = hits_of(rank_among(offsets, ctx.arange(places.shape[0]), True) - 1, offsets.shape[0] - has_last_offset)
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
    # The indexed axes are moved to the front and merged. In `values`, the index's axes stand where neighbouring ones
    # did.
    axes, flat = list(picks), None
    for axis, item in picks.items():
        own = checked_places(x, item, x.shape[axis])
        flat = own if flat is None else flat * x.shape[axis] + own
    assert flat is not None
    moved = x.movedim(axes, range(len(axes)))
    old, rest = moved.flatten(0, len(axes) - 1), moved.shape[len(axes) :]
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    shape = (*rest[:first], *flat.shape, *rest[first:])
    values = values[(0,) * (values.ndim - len(shape))].broadcast_to(shape)
    new = values.movedim(range(first, first + flat.ndim), range(flat.ndim)).reshape(product(flat.shape), *rest)
    if accumulate:
        hits = hits_of(flat.flatten(), old.shape[0])
        found = old + nd.where(hits.reshape(*hits.shape, *[1] * len(rest)), new, 0).sum(1)
    else:
        found = with_rows(old[None], flat.reshape(1, -1), new[None]) if 0 not in flat.shape else old
    return found.reshape(moved.shape).movedim(range(len(axes)), axes)


@handles("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = mask.broadcast_to(x.shape).flatten()
    taken = source.flatten().index_select(0, (mask.cumsum(0) - 1).clamp(0))
    return nd.where(mask, taken, x.flatten()).reshape(x.shape)
