"""A port's modules and weights as keys of its file, from which the runner tells whose each node's time is."""

from __future__ import annotations

from typing import Any

from ggml_nd.calls.model import Instance
from ggml_nd.codegen.model.weights import Weights, shortened


def tree_keys(root: Instance, kind: str, weights: Weights) -> dict[str, Any]:
    """The model comes first, and a parent before its children. A weight has no class."""
    rows = {"": (kind or "the model", 0)}
    places = {"": 0}

    def add(name: str, own_kind: str, parent: int) -> int:
        rows.setdefault(name, (own_kind, parent))
        return places.setdefault(name, len(places))

    def visit(instance: Instance, parent: int) -> None:
        is_module = instance.path and not instance.alias
        place = add(shortened(instance.path), instance.routine.kind or "Sequential", parent) if is_module else parent
        for weight in instance.weights.values():
            add(shortened(weights.names[weight]), "", place)
        for child in instance.children.values():
            visit(child, place)

    visit(root, 0)
    columns = {"names": list(rows), "classes": [x for x, _ in rows.values()], "parents": [x for _, x in rows.values()]}
    return {f"ggml_nd.port.tree.{key}": column for key, column in columns.items()}
