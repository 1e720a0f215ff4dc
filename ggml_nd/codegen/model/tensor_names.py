"""Suggests a name for each tensor of a module: from its part in an idiom, the model's source, or what makes it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from ggml_nd.calls.model import Instance, RoutineResult
from ggml_nd.calls.node import Node, ggml_op
from ggml_nd.codegen.model.roles import OPERAND_NAMES, input_role
from ggml_nd.codegen.model.spelling import Spelled
from ggml_nd.codegen.model.statements import CURRENT
from ggml_nd.codegen.model.structs import snake_case

_RESULT_NAMES = {
    **dict.fromkeys(("soft_max", "soft_max_ext"), "probs"),
    **dict.fromkeys(("step", "safe_step"), "is_positive"),
    **dict.fromkeys(("scale", "scale_bias"), "scaled"),
    **dict.fromkeys(("norm", "rms_norm", "safe_norm", "safe_rms_norm", "nd_group_norm"), "normalized"),
    **dict.fromkeys(("add", "sum_rows"), "sum"),
    **dict.fromkeys(("mul", "mul_mat"), "product"),
    **{"sub": "difference", "div": "quotient", "sin": "sines", "cos": "cosines", "sigmoid": "gate", "abs": "magnitude"},
    **{"arange": "range", "concat": "joined", "get_rows": "rows", "view": "part", "cumsum": "running_sum"},
    **{"repeat": "repeated", "scalar": "number", "band": "visible", "causal_mask": "mask", "sqr": "square"},
    **{
        "argsort": "order",
        "clamp": "clamped",
        "safe_clamp": "clamped",
        "neg": "negated",
        "mul_mat_id": "experts",
        "summed_rows": "sum",
    },
    **{"rope": "rotated", "where": "chosen"},
    **dict.fromkeys(("attention", "causal_attention", "nd_attention"), "attended"),
}
_KEEPS_VALUES = ("reshape", "permute", "cont", "cast", "mark", "dup")
# What PyTorch code calls any activation. It is `cur` here, and needs a better name only to outlive that.
_VAGUE = re.compile(
    r"(_|x|y|h|z|out|outputs?|(in|out)put_tensor|inputs?|res|result|ret|tmp|hidden|hidden_states?|cur|)\d*"
)


def _arguments(root: Instance, names: Sequence[str]) -> dict[Instance, list[str]]:
    """What each module's inputs are called where they are made."""
    found = {root: list(names)}
    for instance in reversed(root.walk()):
        given = dict(zip((port.node for port in instance.routine.inputs), found[instance]))
        for call in instance.routine.calls:
            found[instance.children[call.child]] = [given.get(x.owner) or _own_name(instance, x) for x in call.sources]
    return found


def _is_only_added(instance: Instance, place: int) -> bool:
    port = instance.routine.inputs[place].node
    return all(x.op in ("add", "reshape") for x in instance.routine.nodes if any(y.owner is port for y in x.sources))


def parameter_names(roots: Mapping[Instance, Sequence[str]], groups: Sequence[Sequence[Instance]]) -> list[list[str]]:
    """The parameters of the function of each group of modules. One has a name only if that is true of all of them."""
    arguments, found = {x: own for pair in roots.items() for x, own in _arguments(*pair).items()}, []
    for group in groups:
        own = []
        for place, given in enumerate(zip(*(arguments[instance] for instance in group))):
            plain = "x" if place == 0 else "residual" if _is_only_added(group[0], place) else "other"
            is_named = len(set(given)) == 1 and place > 0 and given[0] != "part"
            own.append(input_role(group[0], place) or (given[0] if is_named else plain))
        found.append(own)
    return found


def result_names(instance: Instance) -> list[str]:
    """The parameters through which a function gives several results."""
    return ["out", *(f"out_{_own_name(instance, x.node).removesuffix('_out')}" for x in instance.routine.outputs[1:])]


def _own_name(instance: Instance, node: Node) -> str:
    """The source's name for the tensor, or else that of the module or the op that gives it."""
    labels = instance.routine.labels
    if node.owner in instance.states:
        return instance.states[node.owner].member
    while _VAGUE.fullmatch(labels.get(node, "")) and node.op in _KEEPS_VALUES:
        node = node.sources[0]
    if not _VAGUE.fullmatch(label := labels.get(node, "")):
        return snake_case(label) or "part"
    if isinstance(node, RoutineResult):
        child, made = node.origin(instance)
        if node.place > 0 or (
            len(child.routine.outputs) > 1 and not _VAGUE.fullmatch(child.routine.labels.get(made, ""))
        ):
            return _own_name(child, made)
        words = [word for word in child.path.split(".") if not word.isdecimal()]
        own = snake_case(child.alias or "".join(words[-1:]))
        name = re.sub(r"^to_|_(proj|layer|linear)$", "", own)
        return "part" if name in ("", CURRENT) else f"{name}_out" if name == own and not child.alias else name
    if node.is_view and ggml_op(node.owner) == "argsort":
        return "indices"
    return (
        _RESULT_NAMES.get(ggml_op(node), "result" if node.traits.is_helper else ggml_op(node))
        if node.is_call
        else "part"
    )


def preferred_names(instance: Instance, spelled: Sequence[Spelled]) -> dict[Node | None, str]:
    names = {node: _own_name(instance, node) if node else "unused" for _, made in spelled for node in made}
    reads = Counter(use.node for statement, _ in spelled for use in statement.uses)
    scores = set()
    for node in (s.node for s, _ in spelled if s.node and s.node.op.startswith("soft_max")):
        while node.sources and node.op != "mul_mat":
            node = node.sources[0]
        scores.add(node)
    for statement, _ in reversed(spelled):  # so that a name passes from an operand of attention back through its rope
        op, nodes = statement.node.op if statement.node else "", [use.node for use in statement.uses]
        roles: Sequence[str] = OPERAND_NAMES.get(op, ()) if len(nodes) > 1 else ()
        if statement.call:
            roles = [input_role(statement.call.instance, place) for place in range(len(nodes))]
        elif op == "mul_mat" and len(nodes) == 2:  # this may be one of the two products of attention
            roles = (
                ("k", "q") if statement.node in scores else ("v",) if nodes[1].owner.op.startswith("soft_max") else ()
            )
        elif op == "add":
            roles = ["residual" * (reads[node] > 1 and _is_residual(instance, node)) for node in nodes]
        if op in ("rope", *_KEEPS_VALUES) and nodes and names.get(statement.node) in ("q", "k", "v"):
            roles = [names[statement.node] * (reads[nodes[0]] == 1), *roles[1:]]
        if op == "cache_append":  # the cache is no operand if it is read in the same statement
            own = names[statement.node] if names[statement.node] in ("k", "v") else ""
            roles = ["cache", own, ""][-len(nodes) :]
        names |= {node: role for node, role in zip(nodes, roles) if role}
    return names


def _is_residual(instance: Instance, node: Node) -> bool:
    """Whether a child reads the summand too, and the source has no telling name for it."""
    label = instance.routine.labels.get(node, "")
    is_branched = any(source.owner is node.owner for call in instance.routine.calls for source in call.sources)
    return is_branched and bool(_VAGUE.fullmatch(label))
