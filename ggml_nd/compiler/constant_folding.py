"""Constant folding, across modules. A folded value becomes a constant whose data is computed when it is needed."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ggml_nd.compiler.ir.ops.leaves import Constant, leaf_value
from ggml_nd.compiler.ir.value import Source, Value, needed, open_names, rewritten
from ggml_nd.shapes.dtypes import F32, I32
from ggml_nd.shapes.size import is_known, numbers

# A folded value is stored only if it is small, or not much larger than the constants that it comes from.
SMALL_CONSTANT = 1 << 16
MOST_GROWTH = 16


def with_constants_folded(outputs: Sequence[Value]) -> list[Value]:
    """Trailing moves and casts stay unfolded, so that the reader can choose the layout."""
    # For each foldable value: how many elements of constants it depends on, and the largest named one of those.
    needs: dict[Value, tuple[int, Value | None]] = {}
    for value in needed(outputs):
        if not value.is_constant or not is_known(value.shape) or open_names(value) or not value.op.is_foldable:
            continue
        count = math.prod(numbers(value.shape))
        if isinstance(value.op, Constant):
            # Folding would store this large weight of a narrow type as f32.
            is_narrow = value.dtype not in (F32, I32) and count > SMALL_CONSTANT
            needs |= {} if is_narrow else {value: (count, value if value.source.name else None)}
        elif all(x in needs for x in value.inputs):
            total = sum(needs[x][0] for x in value.inputs)
            named = [x for x in (needs[x][1] for x in value.inputs) if x is not None]
            if value.is_moved or count <= max(SMALL_CONSTANT, total * MOST_GROWTH):
                needs[value] = total, max(named, key=lambda x: math.prod(numbers(x.shape)), default=None)
    stored: dict[Value, Value] = {}

    def kept(value: Value) -> Value:
        if value not in stored:
            total, named = needs[value]
            if value.op.follows_reader:
                stored[value] = value.remade([kept(value.inputs[0])])
            elif isinstance(value.op, Constant) or total == 0 or 0 in value.shape:
                stored[value] = value
            else:
                source = Source(named.source.name if named else None, value.dtype.carrier, recipe=value)
                stored[value] = leaf_value(Constant(source), value.shape, value.dtype)
        return stored[value]

    def change(old: Value, value: Value) -> Value:
        return value if old in needs else value.remade([kept(x) if x in needs else x for x in value.inputs])

    return [kept(x) if x in needs else x for x in rewritten(outputs, change)]
