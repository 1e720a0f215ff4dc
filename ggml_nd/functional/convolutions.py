"""Convolutions and their transposes, and images as columns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Value, assume
from ggml_nd.errors import GgmlNdError
from ggml_nd.functional.arguments import along, at_least, batched, for_each_axis, windows_of
from ggml_nd.shapes.dtypes import F32, FLOATS
from ggml_nd.shapes.size import Size, as_size, maximum, minimum, product
from ggml_nd.shapes.windows import Window
from ggml_nd.tensor import Tensor
from ggml_nd.tensor.lookups import flipped, overlap_added, windows
from ggml_nd.tensor.operands import floats, result, tensor, tensors
from ggml_nd.tensor.table import operation


def _operands(count: int, input: Any, weight: Any, bias: Any) -> tuple[Tensor, Value, Value, Value | None]:
    x, kernel, offset = tensors(input, weight, bias)
    if tensor(kernel).ndim != count + 2 or 0 in kernel.shape:
        raise GgmlNdError(f"the weight must have {count + 2} axes, none of them empty")
    value = kernel._value if kernel._kind.dtype in FLOATS else floats(kernel.astype("f32"))
    return x, batched(x, count), value, None if offset is None else floats(tensor(offset))


def _conv(x: Value, weight: Value, bias: Value | None, sliding: Sequence[Window], groups: Size) -> Value:
    if len(sliding) > 1:
        return ops.conv(x, weight, bias, sliding, groups)
    found = ops.conv(x.unsqueeze(2), weight.unsqueeze(2), bias, [Window(1), *sliding], groups)
    return found.reshape(*found.shape[:2], found.shape[3])


def _convolution(count: int) -> Callable[..., Tensor]:
    def conv(
        input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
    ) -> Tensor:
        x, image, kernel, offset = _operands(count, input, weight, bias)
        is_named = isinstance(padding, str)
        sliding = windows_of(count, kernel.shape[2:], stride, 0 if is_named else padding, dilation)
        if is_named and padding != "valid":
            if padding != "same" or any(window.stride != 1 for window in sliding):
                raise GgmlNdError('padding must be numbers, "valid", or with a stride of 1 "same"')
            image = ops.pad(image, [(0, 0), (0, 0), *((0, (window.span - 1) % 2) for window in sliding)])
            sliding = [window._replace(padding=(window.span - 1) // 2) for window in sliding]
        found = _conv(image, kernel, offset, sliding, at_least(1, groups, "groups"))
        return result(x, found if x.ndim == image.ndim else found[0])

    return operation(name=f"conv{count}d")(conv)


def _cropped(x: Value, axis: int, start: Size, count: Size) -> Value:
    """The `count` elements of an axis from `start` on, with zeros where they reach past its end."""
    kept = x._assume().simplify(minimum(count, maximum(x.shape[axis] - start, 0)))
    x = x.narrow(axis, 0 if kept == 0 else start, kept)
    return ops.pad(x, [(0, count - kept if other == axis else 0) for other in range(x.ndim)])


def _spread(x: Value, weight: Value, sliding: Sequence[Window], groups: Size) -> Value:
    """A transposed convolution before cropping: each pixel times the kernel, summed where those patches overlap."""
    (batch, channels, *sizes), count = x.shape, len(sliding)
    rows = x.movedim(1, -1).reshape(batch * product(sizes), groups, channels // groups).swapaxes(0, 1)
    kernels = weight.movedim(1, -1).reshape(groups, channels // groups, product(weight.shape[1:])).mT
    found = ops.matmul(rows, kernels).reshape(groups, batch, *sizes, *weight.shape[2:], weight.shape[1])
    pairs = (axis for first in range(2, 2 + count) for axis in (first, first + count))
    found = found.permute(1, *pairs, 0, found.ndim - 1).flatten(-2)
    for axis, window in enumerate(sliding, 1):
        found = overlap_added(found, axis, window)
    return found.movedim(-1, 1)


def _transposed(count: int) -> Callable[..., Tensor]:
    def conv_transpose(
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: Any = 1,
        dilation: Any = 1,
    ) -> Tensor:
        x, image, kernel, offset = _operands(count, input, weight, bias)
        sliding, groups = (
            windows_of(count, kernel.shape[2:], stride, padding, dilation),
            at_least(1, groups, "groups"),
        )
        extras = [
            at_least(0, item, "output_padding") for item in for_each_axis(output_padding, count, "output_padding")
        ]
        sizes = [(n - 1) * w.stride + w.span - 2 * w.padding + e for n, w, e in zip(image.shape[2:], sliding, extras)]
        assumptions, channels = assume(image, kernel), kernel.shape[0]
        if not (
            assumptions.equal(image.shape[1], channels) and assumptions.equal(channels, channels // groups * groups)
        ):
            raise GgmlNdError(f"the weight takes {channels} channels in {groups} groups, not {image.shape[1]}")
        if not all(assumptions.at_most(extra + 1, max(w.stride, w.dilation)) for extra, w in zip(extras, sliding)):
            raise GgmlNdError("output_padding must be below the stride or the dilation")
        if not all(assumptions.at_most(1, size) for size in (*sizes, *image.shape[2:])):
            raise GgmlNdError("the result would be empty")
        image, margins = image._moved(assumptions), [w.span - 1 - w.padding for w in sliding]
        if all(w.stride == 1 and e == 0 and isinstance(m, int) and m >= 0 for w, e, m in zip(sliding, extras, margins)):
            kernel = kernel.unflatten(0, (groups, channels // groups)).swapaxes(1, 2).flatten(0, 1)
            for axis in range(2, kernel.ndim):
                kernel = flipped(kernel, axis)
            found = _conv(image, kernel, offset, [w._replace(padding=m) for w, m in zip(sliding, margins)], groups)
        else:
            found = _spread(image, kernel, sliding, groups)
            for axis, (window, size) in enumerate(zip(sliding, sizes), 2):
                found = _cropped(found, axis, window.padding, size)
            if offset is not None:
                found = ops.binary("add", found, along(found, 1, offset.reshape(found.shape[1])))
        return result(x, ops.cast(found if x.ndim == image.ndim else found[0], F32))

    return operation(name=f"conv_transpose{count}d")(conv_transpose)


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed, (1, 2, 3))


@operation(is_aten=False)
def unfold(input: Tensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Tensor:
    x, (tall, wide) = batched(input, 2), windows_of(2, kernel_size, stride, padding, dilation)
    x = ops.pad(x, [(0, 0), (0, 0), (tall.padding, tall.padding), (wide.padding, wide.padding)])
    x = windows(windows(x, 3, wide), 2, tall).permute(0, 1, 3, 5, 2, 4).flatten(4).flatten(1, 3)
    return result(input, x if input.ndim == 4 else x[0])


@operation(is_aten=False)
def fold(
    input: Tensor, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor:
    x, sliding = batched(input, 1), windows_of(2, kernel_size, stride, padding, dilation)
    sizes, assumptions = list(map(as_size, for_each_axis(output_size, 2, "output_size"))), x._assume()
    counts = [window.positions(size, assumptions) for window, size in zip(sliding, sizes)]
    x = x._moved(assumptions).unflatten(2, counts).unflatten(1, (-1, *(window.kernel for window in sliding)))
    x = x.permute(0, 1, 4, 2, 5, 3)
    for axis, (window, size) in enumerate(zip(sliding, sizes), 2):
        x = _cropped(overlap_added(x, axis, window), axis, window.padding, size)
    return result(input, x if input.ndim == 3 else x[0])
