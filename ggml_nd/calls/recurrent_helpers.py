"""The helpers that loop over the steps of an LSTM or a GRU. Their graphs grow with the number of steps."""

from __future__ import annotations

from collections.abc import Sequence

from ggml_nd.calls.builders import call
from ggml_nd.calls.helpers import helper
from ggml_nd.calls.marks import F32_SUMS
from ggml_nd.calls.node import Node
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.size import Size

MOST_STEPS = 8192
TENSORS_PER_STEP = 28
LOOPS = ("lstm_steps", "gru_steps")


def steps_in(nodes: Sequence[Node]) -> list[Size]:
    """The number of steps of each loop."""
    return [node.sources[0].ne[2] for node in nodes if node.op in LOOPS]


def _within_steps(loop: Node) -> list[Condition]:
    (_, batch, count, _) = loop.sources[0].ne
    return [Condition(1, "<=", batch), Condition(1, "<=", count), Condition(count, "<=", MOST_STEPS)]


def _part(x: Node, width: Size, offset: Size) -> Node:
    return call("cont", [call("view", [x], (width, x.ne[1], 1, 1), (x.nb[1],), offset)])


def _product(weight: Node, h: Node) -> Node:
    return call("mark", [call("mul_mat", [weight, h])], F32_SUMS)


def _stacked(rows: Sequence[Node]) -> Node:
    half = len(rows) // 2
    return call("concat", [_stacked(rows[:half]), _stacked(rows[half:])], 2) if half else rows[0]


@helper("tensor gates, tensor weight, tensor h, tensor c", needs_sizes=True, limits=_within_steps)
def lstm_steps(gates: Node, weight: Node, h: Node, c: Node) -> Node:
    (width, batch, _, _), count, rows = h.ne, gates.ne[2], []
    for step in range(count if isinstance(count, int) else 1):
        both = call("add", [_product(weight, h), _part(gates, 4 * width, step * gates.nb[2])])
        i, f, g, o = (
            call(op, [_part(both, width, at * width)])
            for at, op in enumerate(("sigmoid", "sigmoid", "tanh", "sigmoid"))
        )
        c = call("add", [call("mul", [f, c]), call("mul", [i, g])])
        rows.append(h := call("mul", [o, call("tanh", [c])]))
    return _stacked([*rows, c]) if isinstance(count, int) else call("repeat", [h], (width, batch, count + 1, 1))


@helper("tensor gates, tensor weight, tensor h, tensor bias", needs_sizes=True, limits=_within_steps)
def gru_steps(gates: Node, weight: Node, h: Node, bias: Node) -> Node:
    (width, batch, _, _), count, rows = h.ne, gates.ne[2], []
    for step in range(count if isinstance(count, int) else 1):
        own = call("add", [_product(weight, h), bias])
        pairs = [
            (_part(gates, width, step * gates.nb[2] + at * width), _part(own, width, at * width)) for at in range(3)
        ]
        r, z = (call("sigmoid", [call("add", pair)]) for pair in pairs[:2])
        n = call("tanh", [call("add", [pairs[2][0], call("mul", [r, pairs[2][1]])])])
        rows.append(h := call("add", [n, call("mul", [z, call("sub", [h, n])])]))
    return _stacked(rows) if isinstance(count, int) else call("repeat", [h], (width, batch, count, 1))
