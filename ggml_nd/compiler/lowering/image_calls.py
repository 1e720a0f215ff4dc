"""The calls for convolutions, pools and resizing.

A convolution leaves its channels innermost, and later ops keep that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ggml_nd.calls.arguments import Named
from ggml_nd.calls.builders import call
from ggml_nd.calls.definitions import exceeds
from ggml_nd.compiler.lowering.arithmetic_calls import binary, cast
from ggml_nd.compiler.lowering.join_calls import concat
from ggml_nd.compiler.lowering.product_calls import halves_of, matmul
from ggml_nd.compiler.lowering.row_calls import POOLS
from ggml_nd.compiler.lowering.space import Space, unordered
from ggml_nd.planner.placed import Placed, is_run
from ggml_nd.shapes.collapse import Factor
from ggml_nd.shapes.dtypes import EXACT_LIMIT, F32
from ggml_nd.shapes.moves import Broadcast, Permute, Reshape, Slice
from ggml_nd.shapes.orders import inverse, replaced, stored_ne
from ggml_nd.shapes.size import Shape, Size, is_known, product
from ggml_nd.shapes.typical import typical
from ggml_nd.shapes.windows import Window

MOST_COLUMNS = 1 << 28  # a larger im2col is avoided
_CHANNELS_LAST = (0, 2, 3, 1)
_SHORTEST_PIXEL = 16  # with fewer channels, copying pixels one by one is slower than ggml_im2col
_MOST_OVERLAP = 64  # from here on the columns are a model's largest tensor, so half of the groups go at a time
_RESIZING = {
    "bilinear": Named("GGML_SCALE_MODE_BILINEAR", 1),
    "bicubic": Named("GGML_SCALE_MODE_BICUBIC", 2),
    "align_corners": Named("GGML_SCALE_FLAG_ALIGN_CORNERS", 1 << 8),
    "antialias": Named("GGML_SCALE_FLAG_ANTIALIAS", 1 << 9),
}


def _numbers(windows: Sequence[Window]) -> Shape:
    """ggml's strides, paddings and dilations, each innermost first."""
    return tuple(window[field] for field in (1, 2, 3) for window in reversed(windows))


class ConvForm(NamedTuple):
    windows: Sequence[Window]
    groups: Size
    is_lean: bool  # whether to avoid im2col
    may_reorder_weight: bool  # whether the weight can be stored in another order, at no cost to a run


def column_count(image: Shape, weight: Shape, result: Shape) -> Size:
    """How many elements the im2col of a convolution has."""
    return product((result[0], image[1], *result[2:], *weight[2:]))


def conv(space: Space, form: ConvForm, shape: Shape, x: Placed, weight: Placed, bias: Placed | None = None) -> Placed:
    (windows, groups, is_lean, is_free), channels = form, x.shape[1]
    is_pixelwise = is_free and groups == 1 and x.layout.axes[1] == (Factor(channels, 1),)
    is_large = exceeds(column_count(x.shape, weight.shape, shape), MOST_COLUMNS) or exceeds(
        shape[-1], space.target.image_limit
    )
    is_large = is_large or exceeds(product(weight.shape[2:]), space.target.im2col_taps)
    is_gathered = is_free and groups == 1 and exceeds(channels + 1, _SHORTEST_PIXEL)
    is_gathered = is_gathered and not exceeds(_pixels(x) + 1, EXACT_LIMIT)
    # Turning a planar image round pays only where the columns read each pixel several times.
    is_gathered = is_gathered and (is_pixelwise or _overlap(windows) >= 2)
    if len(windows) == 3:
        operands = [space.dense(cast(space, weight, F32)), space.dense(x)]
        result = Placed.whole(call("conv_3d_direct", operands, _numbers(windows), channels, *shape[:2]), shape)
    elif space.target.has_own_kernels:
        result = _in_one_call(space, x, weight, windows, shape)
    elif groups == channels != 1:
        result = _depthwise(space, x, cast(space, weight, F32), windows, shape)
    elif is_gathered and space.options.is_outlined_for_print and _is_pointwise(space, x, windows):
        result = _gathered(space, x, weight, windows, shape)  # so that it prints as the other convolutions do
    elif _is_in_patches(space, x, windows, shape):
        result = _patches(space, x, weight, windows, shape, groups, is_pixelwise)
    elif groups == 1 and (is_lean or is_large):
        operands = [space.dense(cast(space, weight, F32)), space.dense(x)]
        result = Placed.whole(call("conv_2d_direct", operands, _numbers(windows)), shape)
    elif is_gathered:
        result = _gathered(space, x, weight, windows, shape)
    elif isinstance(groups, int) and groups % 2 == 0 and _overlap(windows) >= _MOST_OVERLAP:
        half = replaced(shape, 1, shape[1] // 2)
        cuts = zip(halves_of(1, channels), halves_of(0, shape[1]))
        parts = [_planar(space, space.moved(x, a), space.moved(weight, b), windows, half, groups // 2) for a, b in cuts]
        result = concat(space, parts, 1)
    else:
        result = _planar(space, x, weight, windows, shape, groups)
    if bias is None:
        return result
    offsets = space.moved(bias, Reshape((1, shape[1], *[1] * len(windows))), Broadcast(shape))
    return binary(space, "add", result, offsets)


def _in_one_call(space: Space, x: Placed, weight: Placed, windows: Sequence[Window], shape: Shape) -> Placed:
    """ggml_nd_conv, which infers the groups from the length of the weight's rows."""
    image, kernel = (space.moved(part, Permute(_CHANNELS_LAST)) for part in (x, weight))
    operands = [space.dense(kernel, (product(weight.shape[1:]), shape[1], 1, 1)), space.dense(image)]
    return unordered(call("nd_conv", operands, weight.shape[:1:-1], _numbers(windows)), shape, _CHANNELS_LAST)


def _is_in_patches(space: Space, x: Placed, windows: Sequence[Window], shape: Shape) -> bool:
    """Whether the windows lie side by side. A port does not crop an image of open size, as that reads badly."""
    if not all(w.padding == 0 and (w.kernel == 1 or (w.kernel == w.stride and w.dilation == 1)) for w in windows):
        return False
    margins = [size - count * w.stride for size, count, w in zip(x.shape[2:], shape[2:], windows)]
    return is_known(margins) or not space.options.is_outlined_for_print


def _overlap(windows: Sequence[Window]) -> float:
    """How many times as large as the image its columns are."""
    return math.prod(typical(window.kernel) / typical(window.stride) for window in windows)


def _is_pointwise(space: Space, x: Placed, windows: Sequence[Window]) -> bool:
    """Whether each window is one pixel, of an image that lies with its channels last."""
    is_single = all((window.kernel, window.padding) == (1, 0) for window in windows)
    return is_single and is_run(space.moved(x, Permute(_CHANNELS_LAST)).layout.factors)


def _pixels(x: Placed) -> Size:
    return x.shape[0] * product(x.shape[2:])


def _product(space: Space, columns: Placed, weight: Placed, shape: Shape, groups: Size) -> Placed:
    """Multiplies the columns by the weight.

    They hold the elements under the kernel, for each output pixel and each group.
    """
    pixels, width = (shape[0], *shape[2:]), product(weight.shape[1:])
    rows = space.moved(columns, Reshape((product(pixels), groups, width)), Permute((1, 0, 2)))
    result = matmul(space, rows, space.moved(weight, Reshape((groups, shape[1] // groups, width))))
    return space.moved(result, Permute((1, 0, 2)), Reshape((*pixels, shape[1])), Permute(inverse(_CHANNELS_LAST)))


def _planar(space: Space, x: Placed, weight: Placed, windows: Sequence[Window], shape: Shape, groups: Size) -> Placed:
    """A convolution by ggml_im2col. Each group is an image of its own to that, so that its columns lie together."""
    (batch, channels), pixels, kernel = x.shape[:2], shape[2:], weight.shape[:1:-1]
    images = space.dense(x, (*x.shape[:1:-1], channels // groups, batch * groups))
    if space.options.is_outlined_for_print or groups != 1:
        node = call("planar_windows", [images], *kernel, *_numbers(windows))
    else:
        node = call("im2col", [space.dense(weight), images], _numbers(windows), True, F32)
    if groups == 1:
        return _product(space, Placed.whole(node, [node.count]), weight, shape, groups)
    columns = Placed.whole(node, (batch, groups, product(pixels), node.ne[0]))
    matrices = space.moved(weight, Reshape((1, groups, shape[1] // groups, node.ne[0])))
    return space.moved(matmul(space, columns, matrices), Permute((0, 1, 3, 2)), Reshape(shape))


def _patches(
    space: Space, x: Placed, weight: Placed, windows: Sequence[Window], shape: Shape, groups: Size, is_pixelwise: bool
) -> Placed:
    """A convolution whose windows do not overlap.

    Its columns are then a permutation of the input, and need no im2col.
    """
    for axis, (window, count) in enumerate(zip(windows, shape[2:]), 2):
        cut = Slice(axis, 0, count * window.kernel, window.stride if window.kernel == 1 else 1)
        x = x if cut.count == x.shape[axis] else space.moved(x, cut)
    x = space.moved(x, Reshape((*x.shape[:2], shape[2], windows[0].kernel, shape[3], windows[1].kernel)))
    if is_pixelwise:
        weight = space.moved(weight, Permute(_CHANNELS_LAST))
    columns = space.moved(x, Permute((0, 2, 4, 3, 5, 1) if is_pixelwise else (0, 2, 4, 1, 3, 5)))
    return _product(space, columns, weight, shape, groups)


def _gathered(space: Space, x: Placed, weight: Placed, windows: Sequence[Window], shape: Shape) -> Placed:
    """A convolution whose columns are whole pixels, with the channels innermost."""
    if any(window[:3] != (1, 1, 0) for window in windows):
        space.require_at_most(_pixels(x) + 1, EXACT_LIMIT)
    image, kernel = (space.moved(part, Permute(_CHANNELS_LAST)) for part in (x, weight))
    node = call("windows", [space.dense(image)], *weight.shape[:1:-1], *_numbers(windows))
    return _product(space, Placed.whole(node, [node.count]), kernel, shape, 1)


def _depthwise(space: Space, x: Placed, weight: Placed, windows: Sequence[Window], shape: Shape) -> Placed:
    if (times := shape[1] // x.shape[1]) != 1:
        split = replaced(x.shape, 1, x.shape[1], 1)
        x = space.moved(
            x, Reshape(split), Broadcast(replaced(split, 2, times)), Reshape(replaced(x.shape, 1, shape[1]))
        )
    # ggml picks its much faster channels-last kernel by the strides, and those cannot show the order at a width of 1.
    if not (exceeds(x.shape[3], 1) and exceeds(shape[1], 1)):
        return Placed.whole(call("conv_2d_dw_direct", [space.dense(weight), space.dense(x)], _numbers(windows)), shape)
    kernel = call("permute", [space.dense(space.moved(weight, Permute((2, 3, 1, 0))))], (3, 2, 0, 1))
    image = call("permute", [space.dense(space.moved(x, Permute(_CHANNELS_LAST)))], (2, 0, 1, 3))
    node = call("conv_2d_dw_direct", [kernel, image], _numbers(windows))
    return unordered(call("permute", [node], (1, 2, 0, 3)), shape, _CHANNELS_LAST)


def pool(space: Space, x: Placed, name: str, windows: Sequence[Window], shape: Shape) -> Placed:
    """ggml_pool_2d covers the two innermost dims.

    Each other axis takes a call of its own, as max and mean are separable.
    """
    rank, order = len(shape), space.axis_order(x)
    if rank == 4 and len(windows) == 2 and order == _CHANNELS_LAST and all(w.kernel != 1 for w in windows):
        numbers = (*(window.kernel for window in reversed(windows)), *_numbers(windows)[:4])
        return unordered(
            call("pool", [space.dense(space.moved(x, Permute(order)))], POOLS[name], *numbers), shape, order
        )
    pending = {axis: w for axis, w in enumerate(windows, rank - len(windows)) if w[:3] != (1, 1, 0)}
    while pending:
        sizes = [x.shape[axis] for axis in order]
        last = max(order.index(axis) for axis in pending)
        if last == rank - 1:
            axes, ne = [order[last], order[last - 1] if last else -1], stored_ne(sizes)
        else:
            axes, ne = [-1, order[last]], (product(sizes[last + 1 :]), sizes[last], product(sizes[:last]), 1)
        kernel, strides, paddings, _ = zip(*(pending.pop(axis, Window(1)) for axis in axes))
        source = space.dense(space.moved(x, Permute(order)), ne)
        node = call("pool_2d", [source], POOLS[name], kernel, strides, paddings)
        x = unordered(node, tuple(x.shape[axis] if axis in pending else shape[axis] for axis in range(rank)), order)
    return x


def resize(space: Space, x: Placed, shape: Shape, words: Sequence[str]) -> Placed:
    parts = [_RESIZING[word] for word in words]
    text = " | ".join(part.text if len(parts) == 1 else f"(uint32_t) {part.text}" for part in parts)
    node = call("interpolate", [space.dense(x)], stored_ne(shape), Named(text, sum(part.value for part in parts)))
    return Placed.whole(node, shape)
