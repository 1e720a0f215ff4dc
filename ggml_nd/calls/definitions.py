"""What defines a ggml op, and the checks that the definitions share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ggml_nd.calls.node import Node, Traits
from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.dtypes import DType
from ggml_nd.shapes.size import Size

# The type and ne of a contiguous result, or those and its nb and room.
Result: TypeAlias = tuple[DType, Sequence[Size]] | tuple[DType, Sequence[Size], Sequence[Size], Size]
Rule: TypeAlias = Callable[..., Result]


@dataclass(frozen=True)
class OpDefinition:
    function: str
    parameters: tuple[str, ...]  # the C types that follow the context
    rule: Rule  # takes the op's name, its sources and its arguments, and refuses what ggml would fail on
    traits: Traits
    # The extents that must be at least 1 for ggml to make a node. It skips a node whose result is empty.
    nonempty: Callable[[Node], Iterable[Size]]
    # For a helper, which is no function of ggml's: makes its calls from its sources and arguments, and gives the last.
    expansion: Callable[..., Node] | None = None


OPS: dict[str, OpDefinition] = {}


def every_extent(node: Node) -> Iterable[Size]:
    return (size for x in (node, *node.sources) for size in x.ne)


def define(
    names: str,
    parameters: str,
    function: str = "",
    nonempty: Callable[[Node], Iterable[Size]] = lambda _: (),
    **traits: Any,
) -> Callable[[Rule], Rule]:
    """Defines ops that share a rule. In `parameters`, `int*2` stands for two, and `tensor` for a pointer to one."""
    items = (item.strip().partition("*") for item in parameters.split(","))
    types = tuple(c_type for c_type, _, count in items for _ in range(int(count or 1)))

    def register(rule: Rule) -> Rule:
        OPS.update(
            {
                name: OpDefinition(function or f"ggml_{name}", types, rule, Traits(**traits), nonempty)
                for name in names.split()
            }
        )
        return rule

    return register


def differ(a: Size, b: Size) -> bool:
    return isinstance(a, int) and isinstance(b, int) and a != b


def exceeds(size: Size, limit: Size) -> bool:
    return isinstance(size, int) and isinstance(limit, int) and size > limit


def uneven(size: Size, part: Size) -> bool:
    return isinstance(size, int) and isinstance(part, int) and (size % part != 0 if part else size != 0)


def refuse_if(failed: bool, op: str, problem: str) -> None:
    if failed:
        raise GgmlNdError(f"ggml_{op} {problem}")


def need_type(op: str, node: Node, allowed: Iterable[DType | str]) -> None:
    names = [kind if isinstance(kind, str) else kind.name for kind in allowed]
    refuse_if(node.dtype.name not in names, op, f"has no kernel for {node.dtype.name}, only for {', '.join(names)}")


def need_contiguous(op: str, node: Node) -> None:
    refuse_if(node.is_known and node.count != 0 and not node.is_contiguous, op, "needs a contiguous tensor")


def need_rows(op: str, node: Node) -> None:
    refuse_if(differ(node.nb[0], 1), op, "needs a tensor whose rows are contiguous")


def need_elements(op: str, *nodes: Node) -> None:
    refuse_if(any(0 in node.ne for node in nodes), op, "cannot take an empty tensor")
