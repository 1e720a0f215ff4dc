"""What follows from the calls of all entries together: which weights they share, and how they use weights and state."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ggml_nd.calls.model import Instance, Model, Weight
from ggml_nd.calls.node import Node
from ggml_nd.calls.state import StateTensor

_ATTENTIONS = ("attention", "causal_attention")


def as_entries(models: Mapping[str, Model], data: Callable[[Weight], Any]) -> dict[str, Model]:
    """The models, each named after its entry, and with one `Weight` for equal ones of different entries."""
    known = defaultdict[tuple[Any, ...], list[Weight]](list)

    def is_equal(a: Weight, b: Weight) -> bool:
        return np.array_equal(data(a).reshape(-1).view("u1"), data(b).reshape(-1).view("u1"))

    def remade(instance: Instance, shared: Mapping[Weight, Weight]) -> Instance:
        weights = {node: shared[weight] for node, weight in instance.weights.items()}
        return replace(
            instance, weights=weights, children={at: remade(x, shared) for at, x in instance.children.items()}
        )

    found = {}
    for name, model in models.items():
        keys = {x: (x.name, x.leaf.dtype, x.leaf.ne, x.is_changed) for x in model.weights.values()}
        shared = {x: next((other for other in known[key] if is_equal(x, other)), x) for x, key in keys.items()}
        for weight, key in keys.items():
            known[key] += [weight] * (shared[weight] is weight)
        found[name] = replace(model, root=replace(remade(model.root, shared), alias=name))
    return found


def _readings(models: Iterable[Model]) -> Iterable[tuple[Node, int, Node]]:
    """Each call, with the place and the node of each of its operands."""
    return ((node, place, x) for model in models for node in model.nodes for place, x in enumerate(node.sources))


def only_attended(models: Iterable[Model], tensors: Sequence[StateTensor]) -> frozenset[StateTensor]:
    """The state's tensors that only flash attention reads, by views that hold for any type. These may be f16."""
    models = list(models)
    others = {node.owner for model in models for node in model.outputs}
    for node, place, source in _readings(models):
        is_plain_view = node.is_view and place == 0 and (node.op != "view" or node.args[1:] == ((), 0))
        if not (
            is_plain_view or (node.traits.is_effect and place == 0) or (node.op in _ATTENTIONS and place in (1, 2))
        ):
            others.add(source.owner)
    return frozenset(tensor for tensor in tensors if tensor.leaf not in others)


def only_multiplied(models: Iterable[Model]) -> list[Weight]:
    """The weights that are only ever the matrix of a plain product, which the CPU may hold in a layout of its own."""
    models = list(models)
    others = {node for model in models for node in model.outputs}
    for node, place, source in _readings(models):
        if node.op != "mul_mat" or place != 0 or not all(x.is_contiguous and x.ne[2:] == (1, 1) for x in node.sources):
            others.add(source)
    return list(dict.fromkeys(x for model in models for node, x in model.weights.items() if node not in others))
