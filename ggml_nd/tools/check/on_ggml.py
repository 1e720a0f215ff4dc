"""Replays the calls that hand-written code made on real ggml, and compares the results with NumPy's."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ggml_nd.calls.builders import call
from ggml_nd.calls.node import Node, leaf
from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime.devices import Backend
from ggml_nd.runtime.graph import compute_once
from ggml_nd.shapes.dtypes import F32
from ggml_nd.tools.check.tensors import TracedTensor, upstream
from ggml_nd.tools.check.trial import Run
from ggml_nd.tools.oracles.comparison import MOST_ELEMENTS


def _dense(x: Node) -> Node:
    return call("reshape", [x if x.is_contiguous else call("cont", [x])], x.ne)


def _gathered(x: Node, dim: int, indices: Sequence[int]) -> Node:
    """Picks these indices along a dim. Each run of consecutive indices is one view, and the views are joined."""
    ends = [place for place in range(1, len(indices)) if indices[place] != indices[place - 1] + 1]
    result = None
    for start, end in zip([0, *ends], [*ends, len(indices)]):
        ne = tuple(end - start if index == dim else extent for index, extent in enumerate(x.ne))
        piece = call("view", [x], ne, x.nb[1:], indices[start] * x.nb[dim])
        result = piece if result is None else call("concat", [result, piece], dim)
    return _dense(result or x)


def _wrapped(x: TracedTensor, source: Node) -> Node:
    """Builds a roll, or a circular or reflecting pad, from views and joins."""
    shifts = [arg.value for arg in (x.args if x.op == "roll" else x.args[::2])]
    for dim, (shift, extent, before) in enumerate(zip(shifts, x.extents, x.sources[0].extents)):
        if shift or extent != before:
            places = np.arange(extent) - shift
            indices = before - 1 - abs(before - 1 - abs(places)) if x.op == "pad_reflect" else places % before
            source = _gathered(_dense(source), dim, indices.tolist())
    return call("cont", [source])


def _node(x: TracedTensor, sources: Sequence[Node], made: dict[TracedTensor, Node]) -> Node:
    args, size = tuple(arg.value for arg in x.args), x.dtype.block_bytes
    if not sources or (not all(source.count for source in sources[:1]) and x.op != "concat"):
        return leaf(F32, x.extents)
    if x.op == "view":
        strides = tuple(stride.value // size if n > 1 else 0 for n, stride in zip(x.extents[1:], x.nb[1:]))
        is_direct = len(args) == 1 and args[0] >= 0
        if is_direct and x.count.value:
            return call("view", sources, x.extents, (), args[0] // size)
        return (
            call("view", [made[x.owner]], x.extents, strides, x.offset.value // size)
            if x.count.value
            else leaf(F32, x.extents)
        )
    if x.op in ("reshape", "permute", "repeat"):
        return call(x.op, sources, args)
    if x.op == "nd_permute":
        return call(x.op, sources, args[: len(args) // 2], args[len(args) // 2 :])
    if x.op == "concat":
        filled = [_dense(source) for source in sources if source.count]
        return (
            call("concat", filled, args[0])
            if len(filled) == 2
            else call("cont", filled)
            if filled
            else leaf(F32, x.extents)
        )
    if x.op == "pad":
        source = _dense(sources[0])
        for dim, extent in enumerate(x.sources[0].extents):
            if min(args[2 * dim : 2 * dim + 2]) < 0:
                source = _gathered(source, dim, range(max(-args[2 * dim], 0), extent + min(args[2 * dim + 1], 0)))
        return call("pad_ext", [source], tuple(max(amount, 0) for amount in args))
    return call("cont", sources) if x.op == "cont" else _wrapped(x, sources[0])


def nodes_of(tensors: Sequence[TracedTensor]) -> dict[TracedTensor, Node]:
    """Our node for each traced tensor.

    All are f32 whatever their type was, as only the positions of elements matter.
    """
    made: dict[TracedTensor, Node] = {}
    for x in upstream(tensors):
        made[x] = _node(x, [made[source] for source in x.sources], made)
    return made


def differing_on_ggml(run: Run, backend: Backend) -> list[int]:
    """The results that differ from NumPy's in any element."""
    if (largest := max(x.count.value for x in upstream(run.results))) > MOST_ELEMENTS:
        raise GgmlNdError(f"{largest:,} elements are too many to compare; the limit is 2^28")
    nodes = nodes_of(run.results)
    memory = {
        nodes[x]: np.arange(x.args[0].value, x.args[0].value + x.count.value, dtype=np.uint32)
        for x in run.inputs
        if x in nodes
    }
    memory |= {node: np.zeros(x.count.value, np.uint32) for x, node in nodes.items() if x.op == "zeros"}
    outputs = [nodes[x] if x.owner.is_copy and x.is_contiguous.value else call("cont", [nodes[x]]) for x in run.results]
    actual = (array.reshape(-1).view(np.uint32) for array in compute_once(backend, outputs, memory))
    return [index for index, (a, b) in enumerate(zip(actual, run.expected)) if not np.array_equal(a, b.reshape(-1))]
