"""Copies that ggml_concat makes in place of ggml_cont, as ggml 1.0 runs it faster on the CPU.

Planning, tracing and storing see such a copy as a `cont` with the argument BY_CONCAT. It becomes its real calls only
when it is printed or built.
"""

from __future__ import annotations

from collections.abc import Sequence

from ggml_nd.calls.builders import call
from ggml_nd.calls.node import Node, in_order

BY_CONCAT = "concat"
REASON = "ggml_concat with an empty view does what ggml_cont does, and ggml 1.0 runs it faster on the CPU"
_NO_STRIDES = (0, 0, 0)


def is_concat_copy(node: Node) -> bool:
    return node.op == "cont" and BY_CONCAT in node.args


def is_empty_operand(node: Node) -> bool:
    return node.op == "view" and node.args[1:] == (_NO_STRIDES, 0) and node.ne[3] == 0


def _joined_with_nothing(view: Node) -> Node:
    # The empty tensor is a view, since ggml's graph allocator would have to place any other.
    unpermuted = view
    while unpermuted.op == "permute":
        unpermuted = unpermuted.sources[0]
    return call("concat", [view, call("view", [unpermuted], (*view.ne[:3], 0), _NO_STRIDES, 0)], 3)


def real_calls(outputs: Sequence[Node]) -> dict[Node, Node]:
    """For each node that the outputs need, the one that ggml gets."""
    real: dict[Node, Node] = {}
    for node in in_order(outputs):
        sources = tuple(real[source] for source in node.sources)
        if is_concat_copy(node) and node.count != 0:
            real[node] = _joined_with_nothing(*sources)
        elif is_concat_copy(node):
            real[node] = call("cont", sources)
        else:
            real[node] = node if sources == node.sources else call(node.op, sources, *node.args)
    return real
