"""Rules that move a scale or a mask into the softmax that follows it, as ggml_soft_max_ext takes both."""

from __future__ import annotations

import math

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.intervals import HUGE
from ggml_nd.compiler.ir.value import Value
from ggml_nd.compiler.ir.views import as_view, repeated_axes, unexpanded
from ggml_nd.compiler.rules.matching import (
    Attribute,
    Capture,
    RowsOf,
    in_any_order,
    moved,
    op,
    rule,
)
from ggml_nd.planner.placed import is_dense, is_run
from ggml_nd.shapes.dtypes import F32
from ggml_nd.shapes.moves import Broadcast, Reshape
from ggml_nd.shapes.reals import Number

_TINY = 1e-30


def _gives_subnormals(mask: Value) -> bool:
    match mask.unmoved.op:
        case ops.Constant(source) if mask.unmoved.dtype == F32 and source.array is not None:
            return bool(-105 < source.array.min(initial=0) < -85)
    return False


def _is_transposed(mask: Value) -> bool:
    return bool((view := as_view(mask)) and not is_run(view[1].factors) and is_dense(view[1].factors))


def _is_likelier_mask(x: Value) -> tuple[bool, bool]:
    """Of two summands, the mask is the one that is broadcast, or else the one that is not scaled."""
    is_scaled = isinstance(x.op, ops.Affine) and x.op.bias == 0
    return any(isinstance(move, Broadcast) for move in x.moves), not is_scaled


def fill_as_mask(chosen: Value, scores: Value, fill: float) -> Value:
    """What to add to the scores in place of a `where`: 0 where a score is kept, and the fill elsewhere."""
    condition = unexpanded(chosen.inputs[0])
    kept = condition if chosen.inputs[1] is scores else ops.negated(condition)
    return ops.hiding(kept) if math.isinf(fill) else ops.affine(kept, -fill, fill)


x, mask, condition, fill = Capture("x"), Capture("mask"), Capture("condition"), Capture("fill", ops.hiding_fill)
scaled = op(ops.Affine, x, scale=Attribute("scale"), bias=0.0)
hidden = op(ops.Where, condition, x, fill, must_choose=False) | op(ops.Where, condition, fill, x, must_choose=False)


@rule(op(ops.Softmax, RowsOf(op(ops.Binary, x, mask, name="add")), scale=1.0))
def added_mask(value: Value, x: Value, mask: Value) -> Value:
    x, mask = sorted((x, mask), key=_is_likelier_mask)
    return ops.softmax(x, 1.0, mask).moved(Reshape(value.shape))


@rule(op(ops.Softmax, RowsOf(hidden.named("chosen")), scale=1.0))
def filled_mask(value: Value, chosen: Value, x: Value, fill: Value) -> Value | None:
    """A score must vanish in the sum, so that a row which is hidden entirely still gets equal weights."""
    if (number := ops.hiding_fill(fill) or 0.0) > -HUGE:
        return None
    return ops.softmax(x, 1.0, fill_as_mask(chosen, x, number)).moved(Reshape(value.shape))


@rule(op(ops.Softmax, RowsOf(scaled), scale=1.0) | op(ops.Softmax, scaled, mask, scale=1.0))
def scaled_scores(value: Value, x: Value, scale: Number, mask: Value | None = None) -> Value:
    return ops.softmax(x, scale, mask).moved(Reshape(value.shape))


@rule(op(ops.Softmax, moved(in_any_order(ops.Binary, x, Capture("mask", _gives_subnormals)))))
def subnormal_weights(value: Value) -> Value:
    """Swin masks with -100, whose exponential is subnormal. Intel's CPUs multiply those 20 times as slowly."""
    return ops.affine(value, 1.0, _TINY)


@rule(op(ops.Softmax, x, Capture("zeros", lambda mask: ops.fill_of(mask) == 0)))
def empty_mask(value: Value, x: Value) -> Value:
    return value.remade([x], op=value.op)


@rule(op(ops.Softmax, x, mask))
def mask_rows(value: Value, x: Value, mask: Value) -> Value | None:
    """Writes out the rows that ggml_soft_max_ext needs as a step of its own, which all layers can then share."""
    if mask.ndim < 2:
        return None
    repeated, matrices = repeated_axes(mask), set(range(mask.ndim - 2))
    mask = unexpanded(mask, repeated & matrices)
    is_spread = any(mask.shape[axis] != 1 for axis in repeated - matrices) or _is_transposed(mask)
    is_by_head = mask.ndim > 2 and mask.shape[-3] != 1 and mask.unmoved.op.is_elementwise
    return value.remade([x, (ops.dense_mask(mask, F32) if is_spread or is_by_head else mask).broadcast_to(x.shape)])
