"""What is done to a whole graph, before it is cut into functions."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ggml_nd.compiler.ir import primitives
from ggml_nd.compiler.ir.value import Source, Value, is_fixed, needed, open_names, rewritten
from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.conditions import Facts
from ggml_nd.shapes.dtypes import F32, I32
from ggml_nd.shapes.moves import map_sizes
from ggml_nd.shapes.reals import deeply
from ggml_nd.shapes.size import is_known, numbers

_ONLY_MOVED = ("i8", "i16", "i64")
# What follows from constants is stored if it is small, or not much larger than they are.
SMALL_CONSTANT = 1 << 16
MOST_GROWTH = 16
_TINY = 1e-30


def specialized(outputs: Sequence[Value], facts: Facts) -> list[Value]:
    """With every size spelled as all the program's conditions allow."""

    def rule(_: Value, value: Value) -> Value:
        if value.op == "move":
            attributes = tuple(map_sizes(move, facts.simplify) for move in value.attributes)
        else:
            attributes = deeply(value.attributes, facts.simplify)
        return value.remade(value.inputs, attributes=attributes, facts=facts)

    return rewritten(outputs, rule) if facts.conditions or facts.extents else list(outputs)


def with_usable_integers(outputs: Sequence[Value]) -> list[Value]:
    """ggml converts no integer type but i32. Where the graph computes on another, its leaves come as i32."""
    casts = (value for value in needed(outputs) if value.op == "cast")
    types = {value.inputs[0].dtype for value in casts if value.inputs[0].dtype.name in _ONLY_MOVED}

    def rule(_: Value, value: Value) -> Value:
        if value.op == "wrapped" and value.dtype in types:
            raise GgmlNdError(f"ggml computes on no integer tensor but i32, and a wrapped one is {value.dtype.name}")
        if value.op == "cast" and value.inputs[0].dtype == value.dtype:
            return value.inputs[0]
        return value.remade(value.inputs, dtype=I32) if value.dtype in types else value

    return rewritten(outputs, rule) if types else list(outputs)


def uses_in(outputs: Sequence[Value]) -> Counter[Value]:
    return Counter([*outputs, *(x for value in needed(outputs) for x in value.inputs)])


def _name_in(value: Value) -> str | None:
    return next((x.source.name for x in needed([value]) if x.op == "constant" and x.source.name), None)


def _stored(value: Value, beside: Value, field: str) -> Value:
    """A constant that holds the value, named like a field of the module that `beside` belongs to."""
    name = _name_in(beside)
    source = Source(name and name.rpartition(".")[0] + ("." if "." in name else "") + field, np.dtype("f4"))
    return primitives.leaf("constant", replace(source, recipe=value), value.shape, value.dtype)


def with_constants_stored(outputs: Sequence[Value]) -> list[Value]:
    """What constants settle is computed once, whichever modules its steps lie in. Its reader keeps its last moves."""
    # For each such value: how many elements of constants it needs, and the largest of those constants.
    needs: dict[Value, tuple[int, Value | None]] = {}
    for value in needed(outputs):
        if not value.is_constant or not is_known(value.shape) or open_names(value) or value.op == "foreign":
            continue
        count = math.prod(numbers(value.shape))
        if value.op == "constant":
            is_narrow = value.dtype not in (F32, I32) and count > SMALL_CONSTANT  # it would be stored as f32
            needs |= {} if is_narrow else {value: (count, value if value.source.name else None)}
        elif all(x in needs for x in value.inputs):
            total = sum(needs[x][0] for x in value.inputs)
            named = [x for x in (needs[x][1] for x in value.inputs) if x is not None]
            if value.op == "move" or count <= max(SMALL_CONSTANT, total * MOST_GROWTH):
                needs[value] = total, max(named, key=lambda x: math.prod(numbers(x.shape)), default=None)
    stored: dict[Value, Value] = {}

    def kept(value: Value) -> Value:
        if value not in stored:
            total, named = needs[value]
            if value.op in ("move", "cast"):
                stored[value] = value.remade([kept(value.inputs[0])])
            elif value.op == "constant" or total == 0 or 0 in value.shape:
                stored[value] = value
            else:
                source = Source(named.source.name if named else None, value.dtype.carrier, recipe=value)
                stored[value] = primitives.leaf("constant", source, value.shape, value.dtype)
        return stored[value]

    def rule(old: Value, value: Value) -> Value:
        return value if old in needs else value.remade([kept(x) if x in needs else x for x in value.inputs])

    return [kept(x) if x in needs else x for x in rewritten(outputs, rule)]


def without_subnormals(outputs: Sequence[Value]) -> list[Value]:
    """Swin masks with -100, whose exponential is subnormal, and Intel's CPUs multiply those 20 times as slowly."""

    def is_such_a_mask(value: Value) -> bool:
        value = value.unmoved
        array = value.source.array if value.op == "constant" and value.dtype == F32 else None
        return array is not None and -105 < array.min(initial=0) < -85

    def rule(_: Value, value: Value) -> Value:
        scores = value.inputs[0] if value.op == "softmax" else value
        while scores.op == "move" and value.op == "softmax":
            scores = scores.inputs[0]
        if value.op != "softmax" or scores.op != "binary" or not any(map(is_such_a_mask, scores.inputs)):
            return value
        raised = primitives.affine(value, 1.0, _TINY)
        raised.scope, raised.serial = value.scope, value.serial
        return raised

    return rewritten(outputs, rule)


def with_batch_norms_folded(outputs: Sequence[Value]) -> list[Value]:
    """A batch norm joins the convolution before it, or else keeps only a scale and a shift."""
    uses = uses_in(outputs)

    def rule(old: Value, value: Value) -> Value:
        if value.op != "channel_affine" or not all(map(is_fixed, value.inputs[1:])):
            return value
        x, scale, shift = value.inputs
        # A convolution in one dim is one in two, between reshapes.
        chain = [old.inputs[0], *old.inputs[0].inputs[:1]][: 2 if x.op == "move" else 1]
        conv = x.inputs[0] if x.op == "move" else x
        is_lifted = conv.ndim == 4 and conv.shape[2] == 1 and x.op == "move" and len(x.attributes) == 1
        fits = conv is x or (is_lifted and x.shape == (*conv.shape[:2], conv.shape[3]))
        if conv.op != "conv" or not fits or any(uses[v] > 1 for v in chain) or not all(map(is_fixed, conv.inputs[1:])):
            return value.remade([x, _stored(scale, shift, "scale"), _stored(shift, shift, "shift")])
        image, weight, *bias = conv.inputs
        scaled = primitives.binary("mul", primitives.cast(weight, F32), scale.reshape(-1, *[1] * (weight.ndim - 1)))
        if bias:
            shift = primitives.binary("add", primitives.binary("mul", bias[0], scale), shift)
        joined = conv.remade(
            [image, _stored(scaled, weight, "weight"), _stored(shift, weight, "bias")], facts=conv.facts
        )
        return joined if conv is x else x.remade([joined])

    return rewritten(outputs, rule)
