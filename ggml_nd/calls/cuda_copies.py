"""Copies that CUDA reads rightly.

Its tiled kernel takes any source with nb[1] = 1, ne[3] = 1 and nb[2] = ne[0] * ne[1] for a dense transpose, and never
looks at nb[0].
"""

from __future__ import annotations

from ggml_nd.calls.builders import bound, call
from ggml_nd.calls.node import Node, in_order
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.ranges import is_provable
from ggml_nd.shapes.size import atoms_in, symbol

SAFE_PERMUTATION = (0, 2, 3, 1)  # it moves dim 3 inwards, so that CUDA's test fails


def may_mislead_cuda(view: Node) -> bool:
    """Whether the test could match falsely at some sizes."""
    ne, nb = view.ne, view.nb
    positive = tuple(symbol(atom) - 1 for atom in atoms_in(ne) if symbol(atom) in ne)  # or nothing is copied
    test = [Condition(nb[1], "==", 1), Condition(ne[3], "==", 1), Condition(nb[2], "==", ne[0] * ne[1])]
    if any(part.truth(positive) is False for part in test) or ne[0] == 1 or nb[0] == ne[1]:
        return False
    if view.is_known:
        return True
    # Our views never overlap. A match is then true if rows are dense, or if dim 0 lies inside dim 2.
    return nb[0] != 1 and not is_provable(nb[2] - nb[0] * ne[0], positive)


def careful_copy(view: Node) -> Node:
    """ggml_cont of any view whose strides are known."""
    if view.dtype.quantized or not may_mislead_cuda(view):
        return call("cont", [view])
    return call("reshape", [call("cont", [call("permute", [view], SAFE_PERMUTATION)])], view.ne)


def guarded(result: Node) -> Node:
    """The calls, with each copy made carefully."""
    made: dict[Node, Node] = {}
    for node in in_order([result]):
        is_plain_copy = node.op == "cont" and not node.args
        made[node] = careful_copy(made[node.sources[0]]) if is_plain_copy else bound([node], {}, made)[0]
    return made[result]
