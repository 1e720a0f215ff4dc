"""The helpers for elements and rows: ops that ggml lacks, and those that a backend or a version gets wrong."""

from __future__ import annotations

import functools
import math

from ggml_nd.calls.builders import call, reshape
from ggml_nd.calls.helpers import helper
from ggml_nd.calls.node import Node
from ggml_nd.calls.targets import VULKAN
from ggml_nd.shapes.dtypes import I32
from ggml_nd.shapes.reals import Number
from ggml_nd.shapes.size import numbers, product

MOST_SUMMED_ROWS = 8
# A minimax fit of logit(ndtr(x)) / x in x^2, highest power first, up to where the sigmoid is 0 or 1 in f32.
_ERF_SLOPE, _ERF_REACH = (2.22526424e-06, -6.09344114e-05, -2.50952324e-04, 7.29398614e-02, 1.59565515), 5.3
_TANH_SLOPE, _TANH_REACH = (0.044715 * math.sqrt(8 / math.pi), math.sqrt(8 / math.pi)), 10.0


@helper("float value", most_tensors=2)
def scalar(value: Number) -> Node:
    return call("fill", [call("arange", [], 0, 1, 1)], value)


@helper("tensor x", most_tensors=2)
def safe_step(x: Node) -> Node:
    return call("relu", [call("sgn", [x])])


@helper("tensor x, float least, float most", most_tensors=2)
def safe_clamp(x: Node, least: Number, most: Number) -> Node:
    return call("clamp", [call("dup", [x])], least, most)


@helper("tensor x", most_tensors=2)
def reciprocal(x: Node) -> Node:
    return call("div", [call("fill", [x], 1.0), x])


@helper("tensor condition, tensor a, tensor b", most_tensors=8)
def where(condition: Node, a: Node, b: Node) -> Node:
    single = (1, 1, a.count, 1)
    pairs = call("concat", [reshape(b, single), reshape(a, single)], 1)
    rows = call("get_rows", [pairs, reshape(call("cast", [condition], I32), (1, a.count, 1, 1))])
    return reshape(rows, a.ne)


@helper("tensor x, float value", needs="safe_step where", most_tensors=14)
def finite_or(x: Node, value: Number) -> Node:
    is_finite = safe_step(call("scale_bias", [call("abs", [call("sub", [x, x])])], 1.0, 1.0))
    return where(is_finite, x, call("fill", [x], value))


@helper("tensor table, tensor rows, tensor places", most_tensors=2)
def with_rows(table: Node, rows: Node, places: Node) -> Node:
    return call("set_rows", [call("dup", [table]), rows, places])


@helper("tensor x", most_tensors=2 * MOST_SUMMED_ROWS)
def summed_rows(x: Node) -> Node:
    width, n_rows, count, _ = x.ne
    rows = (call("view", [x], (width, count, 1, 1), x.nb[2:3], i * x.nb[1]) for i in range(*numbers([n_rows])))
    return functools.reduce(lambda a, b: call("add", [a, b]), rows)


def _gelu(x: Node, slope: tuple[float, ...], reach: float) -> Node:
    """x * sigmoid(x * q) for a polynomial q of x^2. As silu(x * q) / q, it takes fewer passes."""
    square = call("clamp", [call("sqr", [x])], 0.0, reach**2)
    q = call("scale_bias", [square], *slope[:2])
    for coefficient in slope[2:]:
        q = call("scale_bias", [call("mul", [q, square])], 1.0, coefficient)
    return call("div", [call("silu", [call("mul", [x, q])]), q])


@helper("tensor x", most_tensors=12)
def fast_gelu_erf(x: Node) -> Node:
    return _gelu(x, _ERF_SLOPE, _ERF_REACH)


@helper("tensor x")
def gelu_tanh(x: Node) -> Node:
    return _gelu(x, _TANH_SLOPE, _TANH_REACH)


@helper("tensor x, float eps")
def spelled_rms_norm(x: Node, eps: Number) -> Node:
    return call("div", [x, call("sqrt", [call("scale_bias", [call("mean", [call("sqr", [x])])], 1.0, eps)])])


@helper("tensor x, float eps", needs="spelled_rms_norm")
def safe_rms_norm(x: Node, eps: Number) -> Node:
    test = product(x.ne[1:]) - VULKAN.rms_limit - 1
    if isinstance(test, int):
        return call("rms_norm", [x], eps) if test < 0 else spelled_rms_norm(x, eps)
    return call("choose", [call("rms_norm", [x], eps), spelled_rms_norm(x, eps)], test)


@helper("tensor x, float eps")
def safe_norm(x: Node, eps: Number) -> Node:
    return call("norm", [call("sub", [x, call("mean", [x])])], eps)
