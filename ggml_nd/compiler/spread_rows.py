"""Finds the layer norms whose rows vary by construction, and which CUDA and Vulkan therefore compute right.

Their ggml_norm subtracts the squared mean from the mean of squares, which fails on a row that is nearly constant. An
input can be such a row. A sum of layers' results cannot, as each channel has weights of its own.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ggml_nd.calls.definitions import exceeds
from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Value, needed, rewritten
from ggml_nd.compiler.ir.views import array_in, as_view
from ggml_nd.shapes.layout import Layout
from ggml_nd.shapes.size import is_known, numbers

_LONGEST_SHORT_ROW = 15  # so few channels can be equal by chance
_MOST_COMMON = 0.99  # the share of a weight's energy that all its channels may have in common
_NEGLIGIBLE = 1e-8  # the rounding error of a variance with this squared mean lies below any norm's epsilon
_SAMPLED = 64


def _source_axis(value: Value, axis: int) -> tuple[Value, int] | None:
    """The value behind the moves, and its axis that this one is."""
    view = as_view(value)
    if not view:
        return None
    source = view[0].unmoved
    axes = Layout.dense(source.shape).axes
    return (source, axes.index(view[1].axes[axis])) if view[1].axes[axis] in axes else None


def _varies(constant: Value, axis: int, may_be_small: bool = False) -> bool:
    """Whether the elements of a weight differ along the axis."""
    found = _source_axis(constant, axis)
    if not found or not isinstance(found[0].op, ops.Constant) or not is_known(found[0].shape):
        return False
    if (data := array_in(found[0])) is None:  # a weight of 16 bits, which only a checkpoint has
        return found[0].source.name is not None
    lines = data.reshape(numbers(found[0].shape)).swapaxes(found[1], -1)
    lines = lines[(slice(_SAMPLED),) * (lines.ndim - 1)].astype("f8")
    common = (lines.mean(-1) ** 2).mean()
    return bool(common <= _MOST_COMMON * (lines**2).mean() or (may_be_small and common < _NEGLIGIBLE))


def with_spread_rows_marked(outputs: Sequence[Value]) -> list[Value]:
    @functools.cache
    def is_spread(value: Value, axis: int) -> bool:
        if not (found := _source_axis(value, axis)):
            return False
        value, axis = found
        activations = [x for x in value.inputs if not isinstance(x.unmoved.op, ops.Constant)]
        match value.op:
            case ops.Matmul() if axis == value.ndim - 1:
                return _varies(value.inputs[1], value.ndim - 2)
            case ops.Conv() if axis == 1:
                return _varies(value.inputs[1], 0) and all(_varies(x, 0, may_be_small=True) for x in value.inputs[2:])
            case ops.Take() if axis > 1:
                return _varies(value.inputs[0], axis)
            case ops.Normalize("norm"):
                return axis == value.ndim - 1
            case ops.Affine(_, 0.0) | ops.Binary("mul") if len(activations) == 1:
                return is_spread(activations[0], axis)
            case ops.Concat(joined) if joined == axis:
                return False
            case ops.Binary("add") | ops.Concat() if activations:
                constants = (x for x in value.inputs if x not in activations)
                return all(is_spread(x, axis) for x in activations) and all(_varies(x, axis, True) for x in constants)
        return False

    # The modules of one class decide together, so that they keep one function.
    norms = defaultdict[str, list[Value]](list)
    for value in (x for x in needed(outputs) if isinstance(x.op, ops.Normalize) and x.op.name == "norm"):
        norms[value.scope[-1].kind if value.scope else ""].append(value)
    spread: set[Value] = set()
    for group in norms.values():
        verdicts = [exceeds(x.shape[-1], _LONGEST_SHORT_ROW) and is_spread(x.inputs[0], x.ndim - 1) for x in group]
        spread.update(group if all(verdicts) else ())

    def change(old: Value, value: Value) -> Value:
        return value.remade(value.inputs, op=replace(value.op, is_spread=True)) if old in spread else value  # type: ignore[call-arg]

    return rewritten(outputs, change)
