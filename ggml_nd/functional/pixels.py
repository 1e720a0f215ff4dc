"""Padding, and pixel shuffles."""

from __future__ import annotations

from typing import Any

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Value
from ggml_nd.errors import GgmlNdError
from ggml_nd.functional.arguments import at_least
from ggml_nd.shapes.dtypes import F32
from ggml_nd.shapes.orders import as_tuple, replaced
from ggml_nd.shapes.size import Size, as_size, maximum
from ggml_nd.tensor import Tensor
from ggml_nd.tensor.joins import new_full, padded
from ggml_nd.tensor.lookups import flipped, picked, table_of
from ggml_nd.tensor.operands import floats, promoted, result, tensor
from ggml_nd.tensor.table import operation


def _borders(x: Value, axis: int, before: Size, after: Size, mode: str) -> list[Value]:
    size = x.shape[axis]
    if mode == "circular":
        return [x.narrow(axis, size - before, before), x.narrow(axis, 0, after)]
    if mode == "reflect":
        return [flipped(x.narrow(axis, start, n), axis) for start, n in ((1, before), (size - 1 - after, after))]
    edges = ((0, before), (size - 1, after))
    return [x.narrow(axis, start, 1).broadcast_to(replaced(x.shape, axis, n)) for start, n in edges]


@operation("pad")
def pad(input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Tensor:
    """Pads as PyTorch does: the widths start at the last axis, and a negative width cuts."""
    x, widths = table_of(tensor(input)), [as_size(width) for width in as_tuple(pad, "pad")]
    if len(widths) % 2 or len(widths) > 2 * x.ndim:
        raise GgmlNdError(f"pad needs two widths for each of its last axes, not {len(widths)}")
    if mode not in ("constant", "reflect", "replicate", "circular") or (mode != "constant" and value not in (None, 0)):
        raise GgmlNdError("mode must be constant, reflect, replicate or circular, and only constant takes a value")
    pairs = [*[(0, 0)] * (x.ndim - len(widths) // 2), *reversed(list(zip(widths[::2], widths[1::2])))]
    simplify = x._assume().simplify
    grown = [(simplify(maximum(before, 0)), simplify(maximum(after, 0))) for before, after in pairs]

    def cut(y: Value) -> Value:
        for axis, ((before, after), (more_before, more_after)) in enumerate(zip(pairs, grown)):
            start, lost = more_before - before, more_after - after
            y = y if (start, lost) == (0, 0) else y.narrow(axis, start, y.shape[axis] - start - lost)
        return y

    if mode == "constant":
        if x.dtype.quantized or input._kind.is_whole:
            x = floats(input)
        fill = floats(new_full(input, (), 0 if value is None else value))
        is_zero = x.dtype == F32 and value in (None, 0)
        x = ops.pad(cut(x), grown) if is_zero else padded(cut(x), grown, ops.cast(fill, x.dtype))
        return result(input, x, promoted(input))
    x = cut(x) if mode == "circular" else x
    for axis, (before, after) in ((axis, pair) for axis, pair in enumerate(grown) if pair != (0, 0)):
        assumptions, spare = x._assume(), {"circular": 0, "reflect": 1}.get(mode)
        if not all(assumptions.at_most(1 if spare is None else n + spare, x.shape[axis]) for n in (before, after)):
            raise GgmlNdError(f"axis {axis} is too short to pad by {before} and {after} in mode {mode}")
        first, last = _borders(x := x._moved(assumptions), axis, before, after, mode)
        x = ops.concat([first, x, last], axis)
    return picked(input, x if mode == "circular" else cut(x))


def _image(x: Tensor) -> tuple[Any, ...]:
    if tensor(x).ndim < 3:
        raise GgmlNdError("it needs channels, a height and a width")
    return x.shape[:-3], *x.shape[-3:]


@operation()
def pixel_shuffle(input: Tensor, upscale_factor: Any) -> Tensor:
    (batch, channels, height, width), r = _image(input), at_least(1, upscale_factor, "the factor")
    x = input.unflatten(-3, (channels // (r * r), r, r)).movedim((-4, -3), (-3, -1))
    return x.reshape(*batch, x.shape[-5], height * r, width * r).clone()


@operation()
def pixel_unshuffle(input: Tensor, downscale_factor: Any) -> Tensor:
    (_, _, height, width), r = _image(input), at_least(1, downscale_factor, "the factor")
    x = input.unflatten(-1, (width // r, r)).unflatten(-3, (height // r, r))
    return x.movedim((-3, -1), (-4, -3)).flatten(-5, -3).clone()
