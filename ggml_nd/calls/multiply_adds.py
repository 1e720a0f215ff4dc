"""How much arithmetic a call does."""

from __future__ import annotations

from ggml_nd.calls.node import Node
from ggml_nd.shapes.size import Size, product


def multiply_adds_each(node: Node) -> Size:
    """For each element of the result. 0 for a call whose time goes to reading and writing."""
    match node.op, node.sources:
        case (("mul_mat" | "nd_conv"), [a, _]):
            return a.ne[0]
        case (("conv_2d_direct" | "conv_2d_dw_direct"), [kernel, _]):
            return product(kernel.ne[:3])
        case "conv_3d_direct", [kernel, _]:
            channels: Size = node.args[1]
            return product(kernel.ne[:3]) * channels
        case "flash_attn_ext", [_, k, v]:
            return k.ne[1] * (k.ne[0] + v.ne[0]) // v.ne[0]
        case "nd_attention", [_, k, v, _]:
            return k.ne[2] * (k.ne[0] + v.ne[0]) // v.ne[0]
    return 0
