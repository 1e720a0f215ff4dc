"""Rewrites within one function. Each may be left out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ggml_nd.compiler.ir import primitives
from ggml_nd.compiler.ir.special_values import hiding_fill
from ggml_nd.compiler.ir.value import Value, rewritten
from ggml_nd.shapes.layout import Layout
from ggml_nd.shapes.moves import Broadcast, Reshape
from ggml_nd.shapes.reals import Number


def optimized(outputs: Sequence[Value]) -> list[Value]:
    seen: dict[tuple[Any, ...], Value] = {}

    def rule(_: Value, value: Value) -> Value:
        if value.op == "move" and not value.attributes:
            return value.inputs[0]
        if same := _without_neutral_operand(value):
            return same
        value = _as_rms_norm(value) or _with_scale_and_mask(value) or value
        signs = tuple(math.copysign(1, item) for item in value.attributes if isinstance(item, float))  # 0.0 == -0.0
        return seen.setdefault((value.op, value.inputs, value.attributes, signs, value.shape, value.dtype), value)

    return rewritten(outputs, rule)


def _is(value: Value, op: str, *attributes: Any) -> bool:
    return value.op == op and value.attributes[: len(attributes)] == attributes


def _without_neutral_operand(value: Value) -> Value | None:
    """x * 1, as models write them for a scale that they do not use."""
    if _is(value, "each", "scale", 1.0):
        return value.inputs[0]
    if _is(value, "binary", "mul"):
        return next((x for x, one in (value.inputs, value.inputs[::-1]) if _is(one.unmoved, "full", 1.0)), None)
    return None


def _as_rms_norm(value: Value) -> Value | None:
    """x * rsqrt(mean(x ** 2) + eps), or x / sqrt(...)."""
    if value.op != "binary" or value.attributes[0] not in ("mul", "div"):
        return None
    is_product = value.attributes[0] == "mul"
    for x, factor in (value.inputs, value.inputs[::-1])[: 2 if is_product else 1]:
        chain = [factor]
        while chain[-1].op in ("move", "each"):
            chain.append(chain[-1].inputs[0])
        mean, steps = chain[-1], [step.attributes for step in chain if step.op == "each"]
        root = ("rsqrt",) if is_product else ("sqrt",)
        has_eps = len(steps) == 2 and steps[1][:2] == ("scale_bias", 1.0) and isinstance(steps[1][2], float)
        if (
            not _is(mean, "reduce", "mean")
            or len(mean.attributes[1]) != 1
            or (steps if not has_eps else steps[:1]) != [root]
        ):
            continue
        (axis,), squares, eps = mean.attributes[1], mean.inputs[0], steps[1][2] if has_eps else 0.0
        is_square = _is(squares, "each", "sqr") or _is(squares, "binary", "mul")
        if not is_square or any(part is not x for part in squares.inputs) or eps < 0 or x.shape != value.shape:
            continue
        layout: Layout | None = Layout.dense(mean.shape)
        wanted = Layout.dense(primitives.replaced(x.shape, axis, 1)).moved(Broadcast(x.shape))
        for move in (move for step in reversed(chain) if step.op == "move" for move in step.attributes):
            layout = layout and layout.moved(move)
        if layout == wanted:
            return primitives.rows("rms_norm", x.swapaxes(axis, -1), eps).swapaxes(axis, -1)
    return None


def _is_repeated(value: Value) -> bool:
    return value.op == "move" and any(isinstance(move, Broadcast) for move in value.attributes)


def _with_scale_and_mask(value: Value) -> Value | None:
    if value.op != "softmax" or len(value.inputs) > 1 or value.attributes != (1.0,):
        return None
    (x,) = value.inputs
    mask: Value | None = None
    scale: Number = 1.0
    # A reshape of the outer axes, as between windows and heads, changes no row.
    while x.op == "move" and all(isinstance(move, Reshape) for move in x.attributes):
        if x.inputs[0].shape[-1:] != x.shape[-1:]:
            break
        x = x.inputs[0]
    if _is(x, "binary", "add"):
        x, mask = sorted(x.inputs, key=lambda part: (_is_repeated(part), not _is(part, "each", "scale")))
    elif x.op == "where" and not x.attributes:
        x, mask = _hidden(x)
    if _is(x, "each", "scale"):
        x, scale = x.inputs[0], x.attributes[1]
    return None if mask is None and scale == 1 else primitives.softmax(x, scale, mask).moved(Reshape(value.shape))


def _hidden(chosen: Value) -> tuple[Value, Value | None]:
    """Scores that masked_fill hid, as scores and a mask to add."""
    condition, a, b = chosen.inputs
    for x, fill, is_kept_where_true in ((a, b, True), (b, a, False)):
        if number := hiding_fill(fill):
            kept = condition if is_kept_where_true else primitives.affine(condition, -1.0, 1.0)
            return x, primitives.each("log", kept) if math.isinf(number) else primitives.affine(kept, -number, number)
    return chosen, None
