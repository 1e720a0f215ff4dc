"""The plain forms of named operations, for the targets and sizes that have no better one."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from ggml_nd.calls.targets import Target
from ggml_nd.compiler.ir import primitives as p
from ggml_nd.compiler.ir.primitives import Window
from ggml_nd.compiler.ir.value import Value, rewritten
from ggml_nd.shapes.dtypes import F32, I32
from ggml_nd.shapes.moves import Permute, Reshape, Slice
from ggml_nd.shapes.size import Size, as_int, numbers, product

HIDDEN = -3e38  # a finite stand-in for minus infinity in a mask
# Above these many elements, an intermediate result is avoided or cut into pieces.
MOST_COLUMNS = 1 << 28
_MOST_SCORES = 1 << 26
_MOST_PIECES, _KEY_LENGTHS = 256, 8
_FRAME_PIECES = 3


def expanded(outputs: Sequence[Value], target: Target) -> list[Value]:
    def rule(_: Value, value: Value) -> Value:
        match value.op:
            case "channel_affine":
                x, scale, shift = value.inputs
                scale, shift = (part.moved(Reshape((*part.shape, *[1] * (x.ndim - 2)))) for part in (scale, shift))
                return p.binary("add", p.binary("mul", x, scale), shift)
            case "where":
                return _where(*value.inputs)
            case "attention" if not _is_flash(value, target):
                return _attention(value)
            case "conv" if value.ndim == 5:
                return _conv3d(value, target)
        return value

    return rewritten(outputs, rule)


def _where(condition: Value, a: Value, b: Value) -> Value:
    """Arithmetic would turn an infinity that is not chosen into NaN, so each element is looked up."""
    count = p.element_count(condition)
    pairs = p.concat([x.moved(Reshape((1, count))) for x in (b, a)], 0).moved(Permute((1, 0)))
    return p.take(pairs, p.cast(condition, I32).moved(Reshape((count, 1)))).moved(Reshape(condition.shape))


def _is_flash(value: Value, target: Target) -> bool:
    """ggml_flash_attn_ext would round a mask to f16."""
    q, _, v, *mask = value.inputs
    has_size = target.flash_heads is None or (q.shape[-1] in target.flash_heads and q.shape[-1] == v.shape[-1])
    return has_size and not mask and not value.attributes[1]


def _attention(value: Value) -> Value:
    q, k, v, *masks = value.inputs
    scale, is_causal = value.attributes
    batch, (heads, tokens, size), (shared, keys) = q.shape[:-3], q.shape[-3:], k.shape[-3:-1]

    def attended(start: Size, count: Size, keys: Size) -> Value:
        near, values = (x.moved(Slice(x.ndim - 2, 0, keys, 1)).unsqueeze(-3) for x in (k, v))
        queries = q.moved(Slice(q.ndim - 2, start, count, 1), Reshape((*batch, shared, heads // shared, count, size)))
        scores = p.matmul(queries, near).moved(Reshape((*batch, heads, count, keys)))
        mask = None
        if masks:
            has_rows = masks[0].ndim > 1 and masks[0].shape[-2] != 1
            mask = masks[0].moved(Slice(masks[0].ndim - 2, start, count, 1)) if has_rows else masks[0]
        if is_causal:
            ahead = p.binary("sub", p.arange(keys), p.arange(count).unsqueeze(1))
            ahead = ahead if start == 0 else p.affine(ahead, 1.0, float(-start))
            hidden = p.affine(p.each("step", ahead), HIDDEN)
            mask = hidden if mask is None else p.binary("add", mask, hidden)
        weights = p.softmax(scores, scale, mask).moved(Reshape((*queries.shape[:-1], keys)))
        return p.matmul(weights, values.mT).moved(Reshape((*batch, heads, count, v.shape[-1])))

    per_query = product((*batch, heads, keys))
    if not isinstance(tokens, int) or not isinstance(per_query, int) or tokens * per_query <= _MOST_SCORES:
        return attended(0, tokens, keys)
    width, length = numbers([size if isinstance(size, int) else 1, keys])
    rows = max(tokens * width // length, math.ceil(tokens / _MOST_PIECES))
    # A causal piece sees no key past its last query. It takes them in a few lengths, so that pieces share their copies.
    step = math.ceil(length / _KEY_LENGTHS) if is_causal and not masks else length
    pieces = [(start, min(rows, tokens - start)) for start in range(0, tokens, rows)]
    return p.concat(
        [attended(at, count, min(-(-(at + count) // step) * step, length)) for at, count in pieces], q.ndim - 2
    )


def column_count(value: Value) -> Size:
    """The elements of a convolution's im2col."""
    x, weight = value.inputs[:2]
    return product((value.shape[0], x.shape[1], *value.shape[2:], *weight.shape[2:]))


def _conv3d(value: Value, target: Target) -> Value:
    """As convolutions in two dims, with the frames as their batch."""
    x, frames, columns = value.inputs[0], value.shape[2], column_count(value)
    groups, _, (kernel, stride, padding, dilation), *_ = value.attributes
    is_small = (kernel == stride and dilation == 1) or (isinstance(columns, int) and columns <= MOST_COLUMNS)
    length = x.shape[2]
    if not is_small and target.has_conv_3d and groups == 1:
        return value
    if is_small or not isinstance(frames, int) or not isinstance(length, int) or not isinstance(padding, int):
        return _by_frames(value, x, (padding, padding), frames, is_small)
    # In pieces, so that only a part of the input and of each partial sum is held at a time.
    pieces, span, step = [], (kernel - 1) * dilation + 1, -(-frames // _FRAME_PIECES)
    for start in range(0, frames, step):
        count, first = min(step, frames - start), start * stride - padding
        end = first + (count - 1) * stride + span
        low, high = (min(max(place, 0), length) for place in (first, end))
        before = min(max(-first, 0), end - first)
        part = x.moved(Slice(2, low, high - low, 1))
        pieces.append(_by_frames(value, part, (before, end - first - before - (high - low)), count, is_small))
    return p.concat(pieces, 2)


def _by_frames(value: Value, x: Value, padding: tuple[Size, Size], frames: Size, is_small: bool) -> Value:
    """That many frames of the convolution, from these of its input."""
    _, weight, *bias = value.inputs
    groups, _, (kernel, stride, _, dilation), *planar = value.attributes
    windows, is_patch = [Window(*window) for window in planar], kernel == stride and dilation == 1
    batch, channels, _, height, width = x.shape
    x = p.pad(x.swapaxes(1, 2), [(0, 0), padding, (0, 0), (0, 0), (0, 0)])
    taps = [x.moved(Slice(1, tap * dilation, frames, stride)) for tap in range(as_int(kernel, "a kernel's depth"))]

    def planar_conv(images: Value, kernels: Value, offset: Value | None) -> Value:
        images = images.moved(Reshape((batch * frames, product(images.shape[2:-2]), height, width)))
        return p.conv(images, kernels.flatten(1, -3), offset, windows, groups, is_lean=not is_small)

    offset = bias[0] if bias else None
    if is_patch:
        split = Reshape((batch, frames, kernel, channels, height, width))
        result = planar_conv(x.moved(Slice(1, 0, frames * kernel, 1), split).swapaxes(2, 3), weight, offset)
    elif is_small:
        result = planar_conv(p.concat([tap.unsqueeze(3) for tap in taps], 3), weight, offset)
    else:
        weight = p.cast(weight, F32)
        terms = [planar_conv(tap, weight[:, :, at], None if at else offset) for at, tap in enumerate(taps)]
        result = functools.reduce(lambda a, b: p.binary("add", a, b), terms)
    return result.moved(Reshape((batch, frames, *result.shape[1:]))).swapaxes(1, 2)
