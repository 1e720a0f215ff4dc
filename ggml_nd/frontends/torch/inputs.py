"""An exported program's inputs, with names for their open sizes and the conditions on those."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._sympy.printers import PythonPrinter

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.arguments import Example
from ggml_nd.frontends.torch.size_arithmetic import SizeArithmetic
from ggml_nd.frontends.torch.size_search import fits
from ggml_nd.patterns.sizes import fresh_name
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.size import Shape, Size, names_in, sole_atom, symbol

# The name of each open size, by the input's place in pytree order and the axis.
Declared = Mapping[tuple[int, int], Size]


def input_nodes(exported: Any) -> list[Any]:
    """The placeholders of the caller's arguments, tensors or not."""
    nodes = [node for node in exported.graph.nodes if node.op == "placeholder"]
    return [node for node, spec in zip(nodes, exported.graph_signature.input_specs) if spec.kind.name == "USER_INPUT"]


def dims_in(dynamic_shapes: Any, arguments: Mapping[str, Any], example: Example) -> dict[tuple[int, int], Any]:
    """The `Dim` of each axis that the caller has opened. `arguments` has the example's by their parameters' names."""
    if not isinstance(dynamic_shapes, dict | tuple | list):
        return {}
    places, found = {id(tensor): place for place, tensor in enumerate(example.tensors)}, {}

    def visit(value: Any, spec: Any) -> None:
        for key, part in spec.items() if isinstance(spec, dict) else enumerate(spec or ()):
            if not isinstance(value, torch.Tensor):
                with contextlib.suppress(LookupError, TypeError):  # an axis that is skipped here gets a name later
                    visit(value[key], part)
            elif part is not None and not isinstance(part, int) and part != torch.export.Dim.STATIC:
                found[places[id(value)], key % value.ndim] = part

    visit(arguments, dynamic_shapes if isinstance(dynamic_shapes, dict) else dict(zip(arguments, dynamic_shapes)))
    return found


def _made_up_name(node: Any, axis: int, taken: set[str]) -> str:
    return fresh_name("batch" if axis == 0 and "batch" not in taken else f"{node.name}_{axis}", taken)


def input_shapes(
    exported: Any, declared: Declared, scalars: SizeArithmetic, branches: Sequence[Any] | None
) -> dict[Any, Shape]:
    """The shape of each input. `scalars` gets the example's sizes, and every assumption that export made about open
    ones.

    `branches` are the model's own tests on sizes. If they are unknown, every guard of export's is kept.
    """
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
    guards = _guards(exported, shapes, scalars)
    ranges = _ranges(exported, symbols, scalars, guards)
    env = next((size.node.shape_env for size in sizes.values() if isinstance(size, torch.SymInt)), None)
    tests = [env.replace(branch.test) for branch in branches or () if env and branch.test.free_symbols]
    scalars.asked = set(asked := _outcomes(tests, symbols, scalars))
    for condition in (*guards, *asked):
        is_doubted = branches is not None and condition.relation != "==" and _may_be_needless(condition, scalars)
        (scalars.doubted if is_doubted else scalars.conditions)[condition] = None
    scalars.conditions |= dict.fromkeys(ranges)
    return shapes


def sets_0_or_1_apart(condition: Condition) -> bool:
    """Whether the condition says only that some size is not 0, is not 1, or is neither."""
    return condition.right in (0, 1) if condition.relation == "!=" else condition.left in (1, 2)


def _may_be_needless(condition: Condition, scalars: SizeArithmetic) -> bool:
    """Whether a guard may be dropped after a trial run.

    A guard from the model's own code qualifies only if it fails just where a plain name is 0 or 1, as both cases can be
    tried.
    """
    is_of_name = any(isinstance(sole_atom(side), str) for side in (condition.left, condition.right))
    return condition not in scalars.asked or (is_of_name and sets_0_or_1_apart(condition))


def _outcomes(tests: Sequence[Any], symbols: Mapping[str, Size], scalars: SizeArithmetic) -> list[Condition]:
    """The outcomes of the model's own tests, as conditions.

    Export records no guard for a test that follows from earlier guards, and those earlier ones may be dropped.
    """
    found = scalars.fresh()
    for test in dict.fromkeys(tests):
        if test.free_symbols and all(str(part) in symbols for part in test.free_symbols):
            found.evaluated(PythonPrinter().doprint(test), lambda words: symbols[words[0]])
    return list(found.conditions)


def _ranges(
    exported: Any, symbols: Mapping[str, Size], scalars: SizeArithmetic, guards: Sequence[Condition]
) -> list[Condition]:
    """Adds the bounds that the caller gave.

    Export also narrows the ranges by its guards, and such a bound is left to its guard.
    """
    found = []
    for expression, bounds in exported.range_constraints.items():
        if all(str(part) in symbols for part in expression.free_symbols):
            size = scalars.evaluated(str(expression), lambda words: symbols[words[0]])

            def is_own(outside: int, size: Size = size) -> bool:
                return not isinstance(name := sole_atom(size), str) or fits(guards, {**scalars.example, name: outside})

            # Export writes 2 for a size that it never saw at 1, and its own programs accept 1 there.
            if (lower := 1 if bounds.lower == 2 else int(bounds.lower)) > 0 and is_own(int(bounds.lower) - 1):
                found.append(Condition(lower, "<=", size))
            if bounds.upper < 2**62 and is_own(int(bounds.upper) + 1):
                found.append(Condition(size, "<=", int(bounds.upper)))
    return found


def _guards(exported: Any, shapes: Mapping[Any, Shape], scalars: SizeArithmetic) -> list[Condition]:
    found = scalars.fresh()
    by_name = {node.name: shape for node, shape in shapes.items()}

    def lookup(words: list[str]) -> Size:
        path = [re.sub(r"\W", "_", word).lower() for word in words[1:-2]]
        for name in ("_".join(path), "_".join(path[1:])):  # the second spelling is for an argument in **kwargs
            if name in by_name and words[-2] == "size":
                return by_name[name][int(words[-1])]
        raise GgmlNdError(f"it depends on {'.'.join(words[1:])}")

    for guard in exported._guards_code:
        try:
            if not found.evaluated(guard, lookup):
                raise GgmlNdError("the example does not meet it")
        except GgmlNdError as error:
            raise GgmlNdError(f"the model holds only where {guard}, and {error}; give that size a number") from None
    return list(found.conditions)
