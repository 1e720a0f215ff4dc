"""Suggests a name for each tensor of a module, from the module that gives it or the op that reads it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from ggml_nd.calls.model import Instance, RoutineCall, RoutineResult
from ggml_nd.calls.node import Node
from ggml_nd.codegen.model.spelling import Spelled
from ggml_nd.codegen.model.statements import CURRENT
from ggml_nd.codegen.model.structs import WeightMember

_OPERAND_NAMES = {
    "flash_attn_ext": "q k v",
    "soft_max_ext": "scores mask",
    "get_rows": "rows places",
    "im2col": "window image",
}
_RESULT_NAMES = {
    "sin": "sines",
    "cos": "cosines",
    "sigmoid": "gate",
    "soft_max": "probs",
    "soft_max_ext": "probs",
    "arange": "range",
}


def input_role(instance: Instance, place: int) -> str:
    """ "mask" if the input ends up as the mask of a softmax, here or in a child, and otherwise ""."""
    port = instance.routine.inputs[place].node
    for node in instance.routine.nodes:
        for at in (at for at, source in enumerate(node.sources) if source.owner is port):
            if role := input_role(instance.children[node.child], at) if isinstance(node, RoutineCall) else "":
                return role
            if (node.op, at) == ("soft_max_ext", 1):
                return "mask"
    return ""


def _result_role(instance: Instance, node: Node) -> str:
    while node.op in ("scale", "reshape", "permute", "cont", "concat", "repeat"):
        node = node.sources[0]
    return _result_role(*node.origin(instance)) if isinstance(node, RoutineResult) else _RESULT_NAMES.get(node.op, "")


def preferred_names(instance: Instance, spelled: Sequence[Spelled]) -> dict[Node | None, str]:
    names: dict[Node | None, str] = {}
    for statement, made in spelled:
        own = statement.call.child.name if statement.call else _RESULT_NAMES.get(made[0].op if made and made[0] else "")
        inherited = (
            use.variable.name if isinstance(use.variable, WeightMember) else names.get(use.node)
            for use in statement.uses
        )
        name = own or next(filter(None, inherited), "part")
        name = re.sub(r"^to_|_(proj|layer|linear)$", "", name)
        names |= dict.fromkeys(made, "part" if name in ("", CURRENT) else name)
        names |= {node: role for node in made if node and (role := _result_role(instance, node))}
    reads = Counter(use.node for statement, _ in spelled for use in statement.uses)
    scores = set()
    for node in (s.node for s, _ in spelled if s.node and s.node.op.startswith("soft_max")):
        while node.sources and node.op != "mul_mat":
            node = node.sources[0]
        scores.add(node)
    for statement, _ in spelled:
        op = statement.node.op if statement.node else ""
        names |= zip(
            (use.node for use in statement.uses), _OPERAND_NAMES.get(op, "").split() if len(statement.uses) > 1 else ()
        )
        if statement.call:
            roles = (input_role(statement.call.instance, place) for place in range(len(statement.uses)))
            names |= {use.node: role for use, role in zip(statement.uses, roles) if role}
        if op == "mul_mat" and len(statement.uses) == 2:  # this may be one of the two products of attention
            first, second = (use.node for use in statement.uses)
            names |= {first: "v"} if second.owner.op.startswith("soft_max") else {}
            names |= {first: "k", second: "q"} if statement.node in scores else {}
        names |= {use.node: "residual" for use in statement.uses if op == "add" and reads[use.node] > 1}
    return names
