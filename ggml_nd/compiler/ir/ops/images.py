"""Convolutions, pools and resizing."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ggml_nd.calls.targets import Target
from ggml_nd.compiler.ir.intervals import UNIT, ZERO, Interval, applied, around, sum_of_products, summed, union
from ggml_nd.compiler.ir.ops.elementwise import affine, binary, cast
from ggml_nd.compiler.ir.ops.guards import nan_marks, unless_nan
from ggml_nd.compiler.ir.ops.joins import concat, pad
from ggml_nd.compiler.ir.value import Op, RangeAnalysis, Site, Value, assume
from ggml_nd.compiler.lowering import image_calls
from ggml_nd.errors import GgmlNdError
from ggml_nd.planner.placed import Placed
from ggml_nd.shapes.dtypes import F32
from ggml_nd.shapes.moves import Reshape, Slice
from ggml_nd.shapes.size import Shape, Size, as_int, product
from ggml_nd.shapes.windows import Window

_FRAME_PIECES = 3


@dataclass(frozen=True)
class Conv(Op):
    """A convolution in two or three dims, with a batch. Its operands are the image, the weight and an optional bias."""

    windows: tuple[Window, ...]
    groups: Size
    is_lean: bool  # whether to avoid im2col, which takes much memory

    has_own_memory = True

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        x, weight, *bias = operands
        return applied(np.add, sum_of_products(union(x, ZERO), weight), union(ZERO, *bias))

    def expanded(self, value: Value, target: Target) -> Value:
        return _conv3d(self, value, target) if len(self.windows) == 3 else value

    def lowered(self, site: Site) -> Placed:
        # A constant weight can be stored in any order, so reading it in another order costs nothing.
        may_reorder = site.space.options.folds_constants and site.value.inputs[1].is_constant
        form = image_calls.ConvForm(self.windows, self.groups, self.is_lean, may_reorder)
        return image_calls.conv(site.space, form, site.value.shape, *site.operands)


def conv(
    x: Value, weight: Value, bias: Value | None, windows: Sequence[Window], groups: Size, is_lean: bool = False
) -> Value:
    """The weight may have any float type."""
    operands = [x, weight] if bias is None else [x, weight, bias]
    assumptions, (count, channels) = assume(*operands), weight.shape[:2]
    if not assumptions.equal(x.shape[1], channels * groups):
        raise GgmlNdError(f"the weight takes {channels * groups} channels, but the input has {x.shape[1]}")
    if not assumptions.equal(count, count // groups * groups):
        raise GgmlNdError(f"{count} output channels do not divide into {groups} groups")
    if bias is not None and not (bias.ndim == 1 and assumptions.equal(bias.shape[0], count)):
        raise GgmlNdError(f"the bias must have shape ({count},), not {bias.shape}")
    sizes = [window.positions(size, assumptions) for window, size in zip(windows, x.shape[2:])]
    return Value(Conv(tuple(windows), groups, is_lean), operands, (x.shape[0], count, *sizes), F32, assumptions.facts)


def _conv3d(op: Conv, value: Value, target: Target) -> Value:
    """A 3-d convolution as 2-d ones, whose batch is the frames."""
    x, frames, columns = (
        value.inputs[0],
        value.shape[2],
        image_calls.column_count(value.inputs[0].shape, value.inputs[1].shape, value.shape),
    )
    groups, (kernel, stride, padding, dilation) = op.groups, op.windows[0]
    is_small = (kernel == stride and dilation == 1) or (
        isinstance(columns, int) and columns <= image_calls.MOST_COLUMNS
    )
    length = x.shape[2]
    if not is_small and target.has_conv_3d and groups == 1:
        return value
    if is_small or not isinstance(frames, int) or not isinstance(length, int) or not isinstance(padding, int):
        return _by_frames(op, value, x, (padding, padding), frames, is_small)
    # The frames go through in pieces, so that only a part of the input and of each partial sum is held at a time.
    pieces, span, step = [], (kernel - 1) * dilation + 1, -(-frames // _FRAME_PIECES)
    for start in range(0, frames, step):
        count, first = min(step, frames - start), start * stride - padding
        end = first + (count - 1) * stride + span
        low, high = (min(max(place, 0), length) for place in (first, end))
        before = min(max(-first, 0), end - first)
        part = x.moved(Slice(2, low, high - low, 1))
        pieces.append(_by_frames(op, value, part, (before, end - first - before - (high - low)), count, is_small))
    return concat(pieces, 2)


def _by_frames(op: Conv, value: Value, x: Value, padding: tuple[Size, Size], frames: Size, is_small: bool) -> Value:
    """Computes `frames` frames of the result from `x`, which holds the input frames that they need."""
    _, weight, *bias = value.inputs
    groups, ((kernel, stride, _, dilation), *windows) = op.groups, op.windows
    is_patch = kernel == stride and dilation == 1
    batch, channels, _, height, width = x.shape
    x = pad(x.swapaxes(1, 2), [(0, 0), padding, (0, 0), (0, 0), (0, 0)])
    taps = [x.moved(Slice(1, tap * dilation, frames, stride)) for tap in range(as_int(kernel, "a kernel's depth"))]

    def planar_conv(planes: Value, kernels: Value, offset: Value | None) -> Value:
        planes = planes.moved(Reshape((batch * frames, product(planes.shape[2:-2]), height, width)))
        return conv(planes, kernels.flatten(1, -3), offset, windows, groups, is_lean=not is_small)

    offset = bias[0] if bias else None
    if is_patch:
        split = Reshape((batch, frames, kernel, channels, height, width))
        result = planar_conv(x.moved(Slice(1, 0, frames * kernel, 1), split).swapaxes(2, 3), weight, offset)
    elif is_small:
        result = planar_conv(concat([tap.unsqueeze(3) for tap in taps], 3), weight, offset)
    else:
        weight = cast(weight, F32)
        terms = [planar_conv(tap, weight[:, :, at], None if at else offset) for at, tap in enumerate(taps)]
        result = functools.reduce(lambda a, b: binary("add", a, b), terms)
    return result.moved(Reshape((batch, frames, *result.shape[1:]))).swapaxes(1, 2)


@dataclass(frozen=True)
class Pool(Op):
    """A pool over the last axes, without dilation. The average counts the padding."""

    name: str  # max or avg
    windows: tuple[Window, ...]

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        return operands[0] if self.name == "max" else union(summed(operands[0], UNIT), ZERO)

    def lowered(self, site: Site) -> Placed:
        return image_calls.pool(site.space, site.operands[0], self.name, self.windows, site.value.shape)


def pool(name: str, x: Value, windows: Sequence[Window]) -> Value:
    assumptions, first = assume(x), x.ndim - len(windows)
    sizes = [window.positions(size, assumptions) for window, size in zip(windows, x.shape[first:])]
    return Value(Pool(name, tuple(windows)), [x], (*x.shape[:first], *sizes), F32, assumptions.facts)


def max_pool(x: Value, windows: Sequence[Window]) -> Value:
    """A max pool that keeps NaN and minus infinity, by the same means as `largest`."""
    unbounded = affine(pool("max", affine(x, 0.5), windows), 2.0)
    careful = binary("add", unbounded, pool("avg", nan_marks(x), windows))
    return unless_nan(x, pool("max", x, windows), careful, minds_infinity=True)


@dataclass(frozen=True)
class Resize(Op):
    """Resizes the last two axes, as ggml_interpolate does."""

    mode: str  # bilinear or bicubic
    flags: tuple[str, ...]

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        return sum_of_products(operands[0], UNIT if self.mode == "bilinear" else around([-1, 2]), around([4]))

    def lowered(self, site: Site) -> Placed:
        return image_calls.resize(site.space, site.operands[0], site.value.shape, (self.mode, *self.flags))


def resize(x: Value, sizes: Shape, mode: str, *flags: str) -> Value:
    return Value(Resize(mode, flags), [x], (*x.shape[:-2], *sizes))
