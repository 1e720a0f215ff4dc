"""ATen ops that pick by rank, or that count how many elements lie below others."""

from __future__ import annotations

from typing import Any

import ggml_nd.tensor as nd
from ggml_nd.compiler.ir import ops
from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.aten import filled, handles
from ggml_nd.tensor import Context, Tensor
from ggml_nd.tensor.operands import floats, promoted, result
from ggml_nd.tensor.scattering import hits_of


@handles("median.dim")
def _median(x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    parts = nd.sort(x, dim)
    middle = [part.narrow(dim, (x.shape[dim] - 1) // 2, 1) for part in parts]
    last = [part.narrow(dim, x.shape[dim] - 1, 1) for part in parts]
    for place, (plain, top) in enumerate(zip(middle, last)):  # a row with NaN has that as its median
        careful = nd.where(last[0].isnan(), top, plain)
        middle[place] = result(x, ops.unless_nan(floats(x), floats(plain), floats(careful)), promoted(plain))
    return middle if keepdim else [part.select(dim, 0) for part in middle]


@handles("histc", takes_context=True)
def _histogram(ctx: Context, x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    if min == max:
        raise GgmlNdError("it needs a min and a max")
    x = x.flatten()
    places = ((x - min) * bins / filled(ctx, max - min, ())).floor().clamp(None, bins - 1)
    return (hits_of(places, bins) & (x <= max)).sum(-1)


def rank_among(ends: Tensor, x: Any, is_right: bool) -> Tensor:
    """How many of the sorted ends lie before each element of x. NaN comes after them all."""
    ends = ends.unsqueeze(-2) if ends.ndim > 1 else ends
    return (~(nd.gt if is_right else nd.ge)(ends, x.unsqueeze(-1) if isinstance(x, Tensor) else x)).sum(-1)


@handles("bucketize")
def _bucketize(x: Any, ends: Tensor, out_int32: bool = False, right: bool = False) -> Tensor:
    return rank_among(ends, x, right)


@handles("searchsorted")
def _searchsorted(ends: Tensor, x: Any, right: bool = False, side: Any = None, sorter: Any = None, **_: Any) -> Tensor:
    return rank_among(ends if sorter is None else ends.gather(-1, sorter), x, right or side == "right")
