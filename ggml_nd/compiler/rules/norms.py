"""Rules that recognise a norm which is written out, and that fold a batch norm's statistics."""

from __future__ import annotations

from collections import Counter

import numpy as np

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Moved, Source, Value, is_fixed
from ggml_nd.compiler.rules.matching import (
    Attribute,
    Capture,
    mean,
    op,
    rule,
    square,
    unary,
)
from ggml_nd.shapes.dtypes import F32

x, axis, eps = Capture("x"), Attribute("axis"), Attribute("eps", lambda eps: isinstance(eps, float) and eps >= 0)
mean_square = mean(square(x), axis) + eps | mean(square(x), axis)


@rule(x * unary("rsqrt", mean_square) | x / unary("sqrt", mean_square))
def rms_norm(x: Value, axis: int, eps: float = 0.0) -> Value:
    return ops.normalize("rms_norm", x.swapaxes(axis, -1), eps).swapaxes(axis, -1)


centred = x - mean(x, axis)
variance = mean(square(centred), axis) + eps


@rule(centred * unary("rsqrt", variance) | centred / unary("sqrt", variance))
def layer_norm(x: Value, axis: int, eps: float) -> Value:
    return ops.normalize("norm", x.swapaxes(axis, -1), eps).swapaxes(axis, -1)


def _is_1d_result(x: Value) -> bool:
    """Whether x only drops the axis of size 1 that a 1-d convolution gets in order to be a 2-d one."""
    shape = x.inputs[0].shape
    return len(x.moves) == 1 and len(shape) == 4 and shape[2] == 1 and x.shape == (*shape[:2], shape[3])


def _stored(value: Value, beside: Value, field: str) -> Value:
    """A constant that holds the value, named as this field of the module whose weight `beside` comes from."""
    name = next((x.source.name for x in ops.leaves_in([beside], ops.Constant) if x.source.name), None)
    source = Source(name and "".join(name.rpartition(".")[:2]) + field, np.dtype("f4"), recipe=value)
    return ops.leaf_value(ops.Constant(source), value.shape, value.dtype)


scale, shift, conv = Capture("scale", is_fixed), Capture("shift", is_fixed), op(ops.Conv).named("conv")


@rule(op(ops.ChannelAffine, (conv | op(Moved, conv)).named("x"), scale, shift))
def batch_norm_into_conv(x: Value, conv: Value, scale: Value, shift: Value, readers: Counter[Value]) -> Value | None:
    image, weight, *bias = conv.inputs
    is_alone = readers[x] == readers[conv] == 1 and (x is conv or _is_1d_result(x))
    if not is_alone or not all(map(is_fixed, (weight, *bias))):
        return None
    scaled = ops.binary("mul", ops.cast(weight, F32), scale.reshape(-1, *[1] * (weight.ndim - 1)))
    shift = ops.binary("add", ops.binary("mul", bias[0], scale), shift) if bias else shift
    joined = conv.remade([image, _stored(scaled, weight, "weight"), _stored(shift, weight, "bias")], facts=conv.facts)
    return joined if x is conv else x.remade([joined])


@rule(op(ops.ChannelAffine, x, scale, shift))
def batch_norm_statistics(value: Value, x: Value, scale: Value, shift: Value) -> Value:
    """A batch norm that follows no convolution stores its four vectors as two."""
    return value.remade([x, _stored(scale, shift, "scale"), _stored(shift, shift, "shift")])
