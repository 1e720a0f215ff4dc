"""Helpers: short series of calls that a port prints once, as a function with its comment.

Idioms and workarounds that take several calls are helpers. Each is a single node until it is run or printed flat, when
its expansion takes its place. Its C is `codegen/model/templates/helpers/NAME.c`, and must make the same calls.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ggml_nd.calls.builders import noted
from ggml_nd.calls.definitions import OPS, OpDefinition, Result
from ggml_nd.calls.node import Node, Traits, in_order
from ggml_nd.shapes.conditions import Condition


class Helper(NamedTuple):
    parameters: tuple[str, ...]  # the names of those that follow the context
    settings: frozenset[str]  # the parameters that become constants of the function where every call agrees on them
    needs: str  # the other helpers that its C calls
    passes_settings: bool  # whether its C only hands the settings on to the one that it needs
    needs_sizes: bool  # whether its expansion is right only once the sizes are known
    limits: Callable[[Node], list[Condition]] | None  # on open sizes, in place of those that its expansion would give


HELPERS: dict[str, Helper] = {}


def helper(
    signature: str,
    settings: str = "",
    needs: str = "",
    most_tensors: int = 8,
    passes_settings: bool = False,
    needs_sizes: bool = False,
    limits: Callable[[Node], list[Condition]] | None = None,
    is_view: bool = False,
    is_effect: bool = False,
) -> Callable[[Callable[..., Node]], Callable[..., Node]]:
    """Defines the op that is named like the function. `signature` is as in C, and `settings` continues it."""
    fixed, free = ([item.split() for item in text.split(",") if item] for text in (signature, settings))
    types, names = zip(*fixed, *free)

    def register(expansion: Callable[..., Node]) -> Callable[..., Node]:
        def rule(_: str, *arguments: Any) -> Result:
            result = expansion(*arguments)
            return (result.dtype, result.ne, result.nb, result.room) if is_view else (result.dtype, result.ne)

        name = expansion.__name__
        traits = Traits(is_view=is_view, is_helper=True, is_effect=is_effect, most_tensors=most_tensors)
        OPS[name] = OpDefinition(name, types, rule, traits, lambda _: (), expansion)
        HELPERS[name] = Helper(names, frozenset(item[1] for item in free), needs, passes_settings, needs_sizes, limits)
        return expansion

    return register


def expanded(node: Node) -> Node:
    """The last of a helper's calls. Any other node is returned as it is."""
    expansion = OPS[node.op].expansion if node.traits.is_helper else None
    return noted(expansion(*node.sources, *node.args), node.note) if expansion else node


def calls_in(node: Node) -> Sequence[Node]:
    return in_order([expanded(node)], node.sources)


def ggml_calls(nodes: Iterable[Node]) -> list[Node]:
    """The nodes, with the calls of each helper in its place. Their readers still point at the helper."""
    return [inner for node in nodes for inner in (calls_in(node) if node.traits.is_helper else [node])]
