"""The helpers for windows over an image, which is [channels, width, height, batch] unless it is called planar."""

from __future__ import annotations

from ggml_nd.calls.arguments import Named
from ggml_nd.calls.arithmetic_helpers import scalar
from ggml_nd.calls.builders import call, reshape
from ggml_nd.calls.helpers import helper
from ggml_nd.calls.node import Node
from ggml_nd.shapes.dtypes import F32, I32
from ggml_nd.shapes.size import Shape, Size, product

_WINDOW = "int kernel_w, int kernel_h, int stride_w, int stride_h, int padding_w, int padding_h"


@helper("tensor x", f"{_WINDOW}, int dilation_w, int dilation_h", most_tensors=3)
def planar_windows(x: Node, kernel_w: Size, kernel_h: Size, *numbers: Size) -> Node:
    ne: Shape = (kernel_w, kernel_h, x.ne[2], 1)
    return call("im2col", [reshape(call("arange", [], 0, product(ne), 1), ne), x], numbers, True, F32)


@helper("tensor x", f"{_WINDOW}, int dilation_w, int dilation_h", "scalar", most_tensors=16)
def windows(x: Node, kernel_w: Size, kernel_h: Size, *numbers: Size) -> Node:
    if (kernel_w, kernel_h, *numbers[:4]) == (1, 1, 1, 1, 0, 0):
        return call("reshape", [x], x.ne)
    channels, width, height, batch = x.ne
    count, first = width * height * batch, int(numbers[2:4] != (0, 0))
    pixels = reshape(x, (channels, count, 1, 1))
    if first:
        pixels = call("concat", [call("repeat", [scalar(0.0)], (channels, 1, 1, 1)), pixels], 1)
    numbered = reshape(call("arange", [], first, count + first, 1), (width, height, 1, batch))
    places = call("cast", [planar_windows(numbered, kernel_w, kernel_h, *numbers)], I32)
    rows = call("get_rows", [pixels, reshape(places, (places.count, 1, 1, 1))])
    return reshape(rows, (channels * places.ne[0], *places.ne[1:]))


@helper("tensor x", f"ggml_op_pool kind, {_WINDOW}")
def pool(x: Node, kind: Named, *numbers: Size) -> Node:
    channels, width, height, batch = x.ne
    across, down = (((1, numbers[at]), (1, numbers[at + 2]), (0, numbers[at + 4])) for at in (0, 1))
    x = call("pool_2d", [reshape(x, (channels, width, height * batch, 1))], kind, *across)
    width = x.ne[1]
    x = call("pool_2d", [reshape(x, (channels * width, height, batch, 1))], kind, *down)
    return reshape(x, (channels, width, x.ne[1], batch))
