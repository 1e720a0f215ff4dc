"""The topological sort that every graph in the package uses."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Reversible
from typing import TypeVar

Vertex = TypeVar("Vertex", bound=Hashable)


def postorder(
    roots: Iterable[Vertex], sources_of: Callable[[Vertex], Reversible[Vertex]], done: Iterable[Vertex] = ()
) -> list[Vertex]:
    """All that the roots reach, each after its sources. The search stops at the vertices in `done`, and omits them."""
    order: list[Vertex] = []
    seen = set(done)
    stack = [(vertex, False) for vertex in reversed(list(roots))]
    while stack:  # not by recursion, as a graph may be thousands of calls deep
        vertex, is_ready = stack.pop()
        if is_ready:
            order.append(vertex)
        elif vertex not in seen:
            seen.add(vertex)
            stack.append((vertex, True))
            stack.extend((source, False) for source in reversed(sources_of(vertex)))
    return order
