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


def _first(input: Tensor, dim: int, descending: bool, stable: bool, kept: Any = None) -> Extremes:
    """The sorted elements and their indices, or the first `kept` of them."""
    lines = tensor(input).reshape(input.shape or (1,)).swapaxes(dim, -1)
    rows, count = result(lines, floats(lines), FLOAT), lines.shape[-1]
    if 0 in rows.shape:
        found = input if kept is None else input.narrow(dim, 0, kept)
        return Extremes(found.clone(), found.new_zeros(found.shape, dtype="i64"))
    # ggml's order is undefined with NaN, so infinity stands for it. Halving the other keys makes room below that.
    ranked = where(rows.isnan(), math.inf, (rows / 2).clamp(max=_ABOVE_HALVES))
    keys = result(rows, ops.unless_nan(floats(rows), floats(rows), floats(ranked)))
    order = order_of(keys, descending)
    if stable:  # a second sort orders by the run of equal values, and within that by the original place
        keys = keys.gather(-1, order)
        runs = (keys != keys.roll(1, -1)).cumsum(-1).astype("f32")
        order = order.gather(-1, order_of(countable(runs * count + order, count * (count + 1))))
    order = order if kept is None else order.narrow(-1, 0, kept)
    values = lines.gather(-1, order)
    if descending and 0 not in values.shape and isinstance(floats(rows).op, ops.Softmax):
        values = values._made(ops.likeliest(values._value, count), values._carrier)
    parts = (part.swapaxes(dim, -1) for part in (values, order.astype("i64")))
    return Extremes(*(part if input.ndim or kept == 0 else part.reshape(()) for part in parts))


@operation("sort")
def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = False) -> Extremes:
    """NaN counts as the largest value. Unless the sort is `stable`, equal values come in any order."""
    return _first(input, dim, flag(descending, "descending"), bool(stable))


@operation()
def topk(input: Tensor, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Extremes:
    return _first(input, dim, flag(largest, "largest"), False, k)
