"""The helpers that read and write a model's state."""

from __future__ import annotations

from ggml_nd.calls.arguments import Named
from ggml_nd.calls.attention_helpers import HEADS_OUTSIDE
from ggml_nd.calls.builders import call
from ggml_nd.calls.helpers import helper
from ggml_nd.calls.node import Node
from ggml_nd.shapes.size import Size

WRITES = Named("writes", 0)  # the parameter of a printed function that collects the writes of a call


@helper("tensor cache, int64_t length", most_tensors=1, is_view=True)
def cache_rows(cache: Node, length: Size) -> Node:
    row, _, heads, batch = cache.ne
    return call("view", [cache], (row, heads, length, batch), (cache.nb[2], cache.nb[1], cache.nb[3]), 0)


@helper("tensor cache, tensor x, tensor cells, int64_t length", needs="cache_rows", most_tensors=3, is_view=True)
def cache_append(cache: Node, x: Node, cells: Node, length: Size) -> Node:
    return cache_rows(call("set_rows", [cache, call("permute", [x], HEADS_OUTSIDE), cells]), length)


@helper("tensor place, tensor x, writes writes", most_tensors=2, is_effect=True)
def keep(place: Node, x: Node, _: Named) -> Node:
    return call("cpy", [x, place])
