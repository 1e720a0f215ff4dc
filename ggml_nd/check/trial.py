"""Hand-written code set against a request, at chosen sizes."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ggml_nd.check.machine import Outcome, run_c
from ggml_nd.emit.axes import pieces_of, traced_calls
from ggml_nd.errors import GgmlNdError
from ggml_nd.graph.node import Node, in_order
from ggml_nd.notation.c_source import CSource
from ggml_nd.planner.lowering import source_of, traced
from ggml_nd.runtime.devices import Backend
from ggml_nd.shapes.dtypes import DType
from ggml_nd.shapes.moves import Request
from ggml_nd.shapes.orders import stored_ne
from ggml_nd.shapes.size import Size, numbers, substitute
from ggml_nd.verify.comparison import agrees

_CHEAP_ELEMENTS = 1 << 16


Values = Mapping[str, int]


class UnnamedError(Exception):
    """The code uses a size that has no meaning yet. It is no GgmlNdError, which the machine would catch."""


@dataclass(frozen=True)
class Trial:
    source: CSource
    request: Request
    dtype: DType
    backend: Backend
    given: Mapping[str, Size]  # the meanings of open names in the code, in the request's terms
    guessed: Mapping[str, Size]

    def run(self, values: Values, edits: Mapping[int, tuple[int, ...]] | None = None) -> tuple[Node, Outcome]:
        meanings = {**self.guessed, **self.given}

        def size_of(name: str, default: int | None, is_flag: bool) -> int:
            dotted = name.replace("->", ".")
            meaning = next(
                (meanings[key] for key in (name, dotted, dotted.rpartition(".")[2]) if key in meanings), default
            )
            if meaning is None:
                raise GgmlNdError(f"choose a branch with {dotted}=0 or {dotted}=1") if is_flag else UnnamedError(name)
            return numbers([substitute(meaning, values)])[0]

        x = source_of(self.request.substitute(values), self.dtype)
        return x, run_c(self.source, x, size_of, edits or {})

    def is_right(self, values: Values, edits: Mapping[int, tuple[int, ...]] | None = None) -> bool:
        """By following layouts where they can say, which costs nothing at any size."""
        request, (x, outcome) = self.request.substitute(values), self.run(values, edits)
        if outcome.failure or outcome.result is None or is_misshapen(request, outcome.result):
            return False
        wanted, done = traced(request), traced_calls(request, outcome.result)
        if wanted is not None and done is not None:
            return wanted.factors == done[outcome.result].factors and wanted.offset == 0
        # This serves searches among many variants. Reshapes that cut across each other hardly ever come out right.
        is_hopeless = wanted is not None and all(
            node.op not in ("view", "repeat") for node in in_order([outcome.result])
        )
        is_cheap = numbers([x.count])[0] <= _CHEAP_ELEMENTS
        return (is_cheap or not is_hopeless) and agrees(request, x, outcome.result, self.backend)

    def is_right_on_ggml(self, values: Values) -> bool:
        """As far as the order of the elements goes."""
        x, outcome = self.run(values)
        if outcome.failure or outcome.result is None:
            return False
        return agrees(self.request.substitute(values), x, outcome.result, self.backend)


def is_misshapen(request: Request, result: Node) -> bool:
    """Whether `ne` is more than the wanted shape merged or split, as when a height and a width are swapped."""

    def borders(sizes: Iterable[Size]) -> set[Size]:
        return set(itertools.accumulate(sizes, operator.mul, initial=1))

    layout, pieces = traced(request), pieces_of(request)
    actual, wanted = borders(result.ne), borders(reversed(request.out_shape))
    finest = (
        borders(pieces.sizes[name] for name in reversed(pieces.of(layout.factors))) if layout and pieces else wanted
    )
    return not (actual <= finest | wanted or borders(stored_ne(request.out_shape)) <= actual)
