"""The arguments that operations on images share."""

from __future__ import annotations

from typing import Any

from ggml_nd.compiler.ir.value import Value
from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.orders import is_sequence
from ggml_nd.shapes.size import Size, as_int, as_size
from ggml_nd.shapes.windows import Window
from ggml_nd.tensor import Tensor
from ggml_nd.tensor.operands import floats, tensor


def for_each_axis(value: Any, count: int, name: str) -> list[Any]:
    items = list(value) if is_sequence(value) else [value]
    if len(items) not in (1, count):
        raise GgmlNdError(f"{name} must be one number or {count}, not {value}")
    return items * (count // len(items))


def at_least(least: int, value: Any, name: str) -> Size:
    size = as_size(value)
    if isinstance(size, int) and size < least:
        raise GgmlNdError(f"{name} must be at least {least}, not {size}")
    return size


def windows_of(count: int, kernel: Any, stride: Any, padding: Any, dilation: Any) -> list[Window]:
    def sizes(value: Any, least: int, name: str) -> list[Size]:
        return [at_least(least, item, name) for item in for_each_axis(value, count, name)]

    strides = [as_int(size, "a stride") for size in sizes(stride, 1, "the stride")]
    dilations = [as_int(size, "a dilation") for size in sizes(dilation, 1, "the dilation")]
    return list(
        map(Window, sizes(kernel, 1, "the kernel's size"), strides, sizes(padding, 0, "the padding"), dilations)
    )


def batched(x: Tensor, count: int) -> Value:
    """The input in f32, with a batch axis added if it lacks one: (batch, channels) and `count` more axes."""
    if tensor(x).ndim not in (count + 1, count + 2):
        raise GgmlNdError(f"the input must have {count + 2} axes, or {count + 1} without a batch")
    return floats(x) if x.ndim == count + 2 else floats(x)[None]


def along(x: Value, axis: int, vector: Value) -> Value:
    """Reshapes a vector so that it broadcasts along this axis of x."""
    return vector.reshape(*vector.shape, *[1] * (x.ndim - axis - vector.ndim))
