"""Sorting, by ggml_argsort."""

from __future__ import annotations

import math
from typing import Any

from ggml_nd.compiler.ir import ops
from ggml_nd.shapes.dtypes import I32
from ggml_nd.shapes.size import Size
from ggml_nd.tensor import foreign
from ggml_nd.tensor.kinds import FLOAT
from ggml_nd.tensor.logic import where
from ggml_nd.tensor.lookups import require_countable
from ggml_nd.tensor.operands import flag, floats, result, tensor
from ggml_nd.tensor.reductions import Extremes
from ggml_nd.tensor.table import operation
from ggml_nd.tensor.tensor import Tensor

_ABOVE_HALVES = 3e38


def order_of(keys: Tensor, is_descending: bool = False) -> Tensor:
    """The i32 indices that sort the last axis. Equal keys come in any order."""
    direction = "GGML_SORT_ORDER_DESC" if is_descending else "GGML_SORT_ORDER_ASC"
    return keys._made(foreign.call("ggml_argsort", (keys.astype("f32"), direction), None), I32.carrier)


def countable(keys: Tensor, count: Size) -> Tensor:
    """The keys, with the condition that f32 can tell `count` different ones apart."""
    return keys._made(require_countable(keys._value, count), keys._carrier)


@operation("sort")
def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = False) -> Extremes:
    """NaN counts as the largest value. Unless the sort is `stable`, equal values come in any order."""
    lines = tensor(input).reshape(input.shape or (1,)).swapaxes(dim, -1)
    rows, count = result(lines, floats(lines), FLOAT), lines.shape[-1]
    if 0 in rows.shape:
        return Extremes(input.clone(), input.new_zeros(input.shape, dtype="i64"))
    # ggml's order is undefined with NaN, so infinity stands for it. Halving the other keys makes room below that.
    ranked = where(rows.isnan(), math.inf, (rows / 2).clamp(max=_ABOVE_HALVES))
    keys = result(rows, ops.unless_nan(floats(rows), floats(rows), floats(ranked)))
    order = order_of(keys, flag(descending, "descending"))
    values = lines.gather(-1, order)
    if stable:  # a second sort orders by the run of equal values, and within that by the original place
        keys = keys.gather(-1, order)
        runs = (keys != keys.roll(1, -1)).cumsum(-1).astype("f32")
        order = order.gather(-1, order_of(countable(runs * count + order, count * (count + 1))))
    return Extremes(*(part.swapaxes(dim, -1).reshape(input.shape) for part in (values, order.astype("i64"))))


@operation()
def topk(input: Tensor, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Extremes:
    found = sort(input, dim, largest)
    return Extremes(*(part.narrow(dim, 0, k) for part in found)) if input.ndim or k != 1 else found
