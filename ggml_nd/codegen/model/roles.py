"""The roles that tensors have in idioms, such as `q` and `mask`, which are their best names."""

from __future__ import annotations

from ggml_nd.calls.model import Instance, RoutineCall
from ggml_nd.calls.node import Node

OPERAND_NAMES = {
    **dict.fromkeys(("attention", "causal_attention"), ("q", "k", "v", "mask")),
    **dict.fromkeys(("swiglu_split", "geglu_erf_split", "reglu_split"), ("gate", "up")),
    "nd_attention": ("q", "k", "v", "bias"),
    "soft_max_ext": ("scores", "mask"),
    "rope": ("", "positions"),
    "get_rows": ("", "indices"),
    "cache_append": ("cache", "", "cells"),
    "where": ("condition",),
    "with_rows": ("", "rows", "indices"),
}
PASSED_ROLES = ("mask", "positions", "cells")


def names_operands(node: Node) -> bool:
    """Whether the call reads best with a name for each operand, and none of them as `cur`."""
    return OPERAND_NAMES.get(node.op, ("",))[0] in ("q", "gate")


def input_role(instance: Instance, place: int) -> str:
    """The role, such as "mask", if the input is passed on to have it, here or in a child, and otherwise ""."""
    port = instance.routine.inputs[place].node
    for node in instance.routine.nodes:
        for at in (at for at, source in enumerate(node.sources) if source.owner is port):
            role = "".join(OPERAND_NAMES.get(node.op, ())[at : at + 1])
            role = input_role(instance.children[node.child], at) if isinstance(node, RoutineCall) else role
            if role in PASSED_ROLES:
                return role
    return ""
