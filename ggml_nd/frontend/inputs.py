"""An exported program's inputs, with names for their open sizes and the conditions on those."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontend.scalars import Scalars
from ggml_nd.notation.sizes import fresh_name
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.size import Shape, Size, names_in, symbol

# For the input at some place in pytree order, and one of its axes.
Declared = Mapping[tuple[int, int], Size]


def input_nodes(exported: Any) -> list[Any]:
    """The placeholders of the caller's arguments, tensors or not."""
    nodes = [node for node in exported.graph.nodes if node.op == "placeholder"]
    return [node for node, spec in zip(nodes, exported.graph_signature.input_specs) if spec.kind.name == "USER_INPUT"]


def _made_up_name(node: Any, axis: int, taken: set[str]) -> str:
    return fresh_name("batch" if axis == 0 and "batch" not in taken else f"{node.name}_{axis}", taken)


def input_shapes(exported: Any, declared: Declared, scalars: Scalars) -> dict[Any, Shape]:
    """`scalars` gets the example's sizes, and all that export assumed of the others."""
    nodes = [node for node in input_nodes(exported) if isinstance(node.meta.get("val"), torch.Tensor)]
    taken, symbols = set(names_in(declared.values())), dict[str, Size]()
    sizes = {
        (place, axis): size for place, node in enumerate(nodes) for axis, size in enumerate(node.meta["val"].shape)
    }
    is_open = {key: isinstance(size, torch.SymInt) and not size.node.expr.is_number for key, size in sizes.items()}
    own: dict[tuple[int, int], Size] = {key: int(size) for key, size in sizes.items() if not is_open[key]}
    pending = sorted(
        (key for key in sizes if is_open[key]),
        key=lambda key: (not sizes[key].node.expr.is_Symbol, key not in declared),
    )
    for key in pending:
        size = sizes[key].node
        for part in sorted(size.expr.free_symbols, key=str):
            if str(part) not in symbols:
                is_named = size.expr.is_Symbol and key in declared
                name = str(declared[key]) if is_named else _made_up_name(nodes[key[0]], key[1], taken)
                symbols[str(part)] = symbol(name)
                scalars.example[name] = int(size.shape_env.backed_var_to_val[part])
        own[key] = scalars.evaluated(str(size.expr), lambda words: symbols[words[0]])
        if key in declared and declared[key] != own[key]:  # export found that it follows from others
            scalars.example[str(declared[key])] = int(size.hint)
            scalars.conditions[Condition(declared[key], "==", own[key])] = None
            own[key] = declared[key]
    shapes = {
        node: tuple(own[place, axis] for axis in range(node.meta["val"].ndim)) for place, node in enumerate(nodes)
    }
    _require_ranges(exported, symbols, scalars)
    _require_guards(exported, shapes, scalars)
    return shapes


def _require_ranges(exported: Any, symbols: Mapping[str, Size], scalars: Scalars) -> None:
    for expression, bounds in exported.range_constraints.items():
        if all(str(part) in symbols for part in expression.free_symbols):
            size = scalars.evaluated(str(expression), lambda words: symbols[words[0]])
            # Export writes 2 for a size that it never saw at 1, and its own programs accept 1 there.
            scalars.conditions[Condition(int(bounds.lower) if bounds.lower > 2 else 1, "<=", size)] = None
            if bounds.upper < 2**62:
                scalars.conditions[Condition(size, "<=", int(bounds.upper))] = None


def _require_guards(exported: Any, shapes: Mapping[Any, Shape], scalars: Scalars) -> None:
    by_name = {node.name: shape for node, shape in shapes.items()}

    def lookup(words: list[str]) -> Size:
        path = [re.sub(r"\W", "_", word).lower() for word in words[1:-2]]
        for name in ("_".join(path), "_".join(path[1:])):  # the second for **kwargs
            if name in by_name and words[-2] == "size":
                return by_name[name][int(words[-1])]
        raise GgmlNdError(f"it depends on {'.'.join(words[1:])}")

    for guard in exported._guards_code:
        try:
            if not scalars.evaluated(guard, lookup):
                raise GgmlNdError("the example does not meet it")
        except GgmlNdError as error:
            raise GgmlNdError(f"the model holds only where {guard}, and {error}; give that size a number") from None
