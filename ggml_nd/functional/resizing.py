"""Interpolation.

Source positions are computed in f32 by the same steps as in PyTorch, so that both round to the same pixel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Value
from ggml_nd.errors import GgmlNdError
from ggml_nd.functional.arguments import along, at_least, for_each_axis
from ggml_nd.functional.pools import adaptive
from ggml_nd.shapes.reals import Number, as_number
from ggml_nd.shapes.size import Size, exact_divide, is_known, maximum
from ggml_nd.tensor import Tensor
from ggml_nd.tensor.lookups import counted, require_countable, taken
from ggml_nd.tensor.operands import floats, promoted, result, tensor
from ggml_nd.tensor.table import operation

_SMOOTH = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_MOST_DENOMINATOR = 1 << 10


@dataclass(frozen=True)
class _Axis:
    axis: int
    size: Size
    count: Size
    factor: float | None  # the caller's scale factor, if positions follow from it and it differs from count / size

    def step(self, align_corners: bool = False) -> Number:
        if align_corners:
            return 0.0 if self.count == 1 else (self.size - 1) / maximum(self.count - 1, 1)
        return self.size / self.count if self.factor is None else 1 / self.factor

    def inside(self, places: Value) -> Value:
        return ops.clamp(places, 0.0, as_number(self.size - 1))


def _scaled(size: Size, factor: float) -> Size:
    if isinstance(size, int):
        return math.floor(size * factor)
    if (ratio := Fraction(factor)).denominator > _MOST_DENOMINATOR:
        raise GgmlNdError(f"an open size cannot be scaled by {factor}, which a float holds inexactly; pass size=")
    return size * ratio.numerator // ratio.denominator


def _nearest(x: Value, axis: _Axis, is_exact: bool) -> Value:
    times = exact_divide(axis.count, axis.size)
    # With other whole factors, PyTorch's product in f32 can fall just short of a whole number.
    if isinstance(times, int) and ((times in (1, 2) and not is_exact) or (axis.factor is None and times <= 16)):
        return x.repeat_interleave(times, axis.axis)
    places = ops.affine(ops.arange(axis.count), axis.step())
    if is_exact:
        places = ops.affine(ops.affine(ops.affine(ops.arange(axis.count), 1.0, 0.5), axis.step(), -0.5), 1.0, 0.5)
    return taken(x, axis.axis, axis.inside(ops.each("floor", places)))


def _kernel(distances: Value, is_cubic: bool, sharpness: float) -> Value:
    """The weight of a pixel at each distance: a triangle, or Keys' cubic."""
    d = ops.each("abs", distances)
    if not is_cubic:
        return ops.each("relu", ops.affine(d, -1.0, 1.0))
    near, far = ops.clamp(d, 0.0, 1.0), ops.affine(ops.clamp(d, 1.0, 2.0), 1.0, -2.0)
    inner = ops.affine(
        ops.binary("mul", ops.affine(near, sharpness + 2, -sharpness - 3), ops.each("sqr", near)), 1.0, 1.0
    )
    return ops.binary("add", inner, ops.binary("mul", ops.affine(far, sharpness, sharpness), ops.each("sqr", far)))


def _weighted(x: Value, axis: _Axis, places: Value, weights: Value) -> Value:
    x = taken(x, axis.axis, axis.inside(places))
    return ops.reduce("sum_rows", ops.binary("mul", x, along(x, axis.axis, weights)), [axis.axis + 1])


def _smooth(x: Value, axis: _Axis, is_cubic: bool, align_corners: bool) -> Value:
    step = axis.step(align_corners)
    centres = ops.affine(ops.arange(axis.count), step, 0.0 if align_corners else step / 2 - 0.5)[:, None]
    places = ops.binary("add", ops.each("floor", centres), counted(4, 1, -1) if is_cubic else counted(2))
    return _weighted(x, axis, places, _kernel(ops.binary("sub", places, centres), is_cubic, -0.75))


def _antialiased(x: Value, axis: _Axis, is_cubic: bool, align_corners: bool) -> Value:
    """Resizes one axis with antialiasing: the kernel widens with the step, and taps outside the image get no weight."""
    step, radius = axis.step(align_corners), 2 if is_cubic else 1
    if isinstance(step, float):
        reach: Size = math.ceil(max(step, 1.0) * radius)
    else:
        length, count = (axis.size - 1, maximum(axis.count - 1, 1)) if align_corners else (axis.size, axis.count)
        reach = radius * (length // count + 1)
    centres = ops.affine(ops.arange(axis.count), step, step / 2 - 0.5)[:, None]
    places = ops.binary("add", ops.each("floor", centres), counted(2 * reach, 1, 1 - reach))
    is_outside = ops.each("step", ops.each("abs", ops.binary("sub", places, axis.inside(places))))
    distances = ops.binary("sub", places, centres)
    if isinstance(step, float):
        distances = ops.affine(distances, 1 / max(step, 1.0))
    else:
        distances = ops.binary("div", distances, ops.clamp(ops.full(step), 1.0, math.inf))
    weights = _kernel(distances, is_cubic, -0.5)
    weights = ops.binary("mul", weights, ops.affine(is_outside, -1.0, 1.0))
    return _weighted(x, axis, places, ops.binary("div", weights, ops.reduce("sum_rows", weights, [1])[:, None]))


def _axes(x: Value, size: Any, scale_factor: Any, is_recomputed: bool) -> list[_Axis]:
    if (size is None) == (scale_factor is None):
        raise GgmlNdError("it needs either size or scale_factor")
    axes = []
    for axis, item in enumerate(for_each_axis(scale_factor if size is None else size, x.ndim - 2, "the size"), 2):
        count = at_least(1, item if size is not None else _scaled(x.shape[axis], float(item)), "the new size")
        ratio = None if size is not None or is_recomputed else Fraction(float(item))
        is_even = ratio is None or count * ratio.denominator == x.shape[axis] * ratio.numerator
        axes.append(_Axis(axis, x.shape[axis], count, None if is_even else float(item)))
    return axes


def _is_ggmls(axes: Sequence[_Axis], align_corners: bool) -> bool:
    """Whether ggml_interpolate samples at the same positions as PyTorch."""
    sizes = [size for axis in axes for size in (axis.size, axis.count)]
    return is_known(sizes) and 1 not in sizes if align_corners else all(axis.factor is None for axis in axes)


@operation(is_aten=False)
def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    x = floats(tensor(input))
    if mode not in ("nearest", "nearest-exact", "area", *_SMOOTH):
        raise GgmlNdError(f"there is no mode {mode!r}; choose from nearest, nearest-exact, area, {', '.join(_SMOOTH)}")
    if not 1 <= x.ndim - 2 <= 3 or _SMOOTH.get(mode, x.ndim - 2) != x.ndim - 2:
        raise GgmlNdError(f"{mode} takes a batch, channels and {_SMOOTH.get(mode, '1 to 3')} more axes")
    if (align_corners is not None and mode not in _SMOOTH) or (antialias and _SMOOTH.get(mode) != 2):
        raise GgmlNdError(f"{mode} takes no {'antialias' if antialias else 'align_corners'}")
    axes, assumptions = _axes(x, size, scale_factor, bool(recompute_scale_factor)), x._assume()
    if not all(assumptions.at_most(1, n) for axis in axes for n in (axis.size, axis.count)):
        raise GgmlNdError("an axis to resize is empty")
    x, is_aligned, is_cubic = x._moved(assumptions), bool(align_corners), mode == "bicubic"
    if mode == "area":
        return result(input, adaptive("avg", x, [axis.count for axis in axes]))
    if all(axis.size == axis.count for axis in axes):
        return result(input, x, promoted(input))
    if len(axes) > 1 and mode in _SMOOTH and not antialias and _is_ggmls(axes[-2:], is_aligned):
        flags = ["align_corners"] if is_aligned else []
        x = ops.resize(x, (axes[-2].count, axes[-1].count), "bicubic" if is_cubic else "bilinear", *flags)
        axes = axes[:-2]
    for axis in reversed(axes):
        if mode not in _SMOOTH:
            x = _nearest(x, axis, mode == "nearest-exact")
        elif axis.size != axis.count or (is_cubic and not antialias and axis.factor is not None):
            x = (_antialiased if antialias else _smooth)(require_countable(x, axis.size), axis, is_cubic, is_aligned)
    return result(input, x, None if mode in _SMOOTH else promoted(input))
