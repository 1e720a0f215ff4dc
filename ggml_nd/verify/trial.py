"""Hand-written code set against a request, at chosen sizes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ggml_nd.emit.axes import pieces_of, traced_calls
from ggml_nd.errors import GgmlNdError
from ggml_nd.graph.node import Node, in_order
from ggml_nd.notation.c_source import CSource
from ggml_nd.planner.lowering import source_of, traced
from ggml_nd.runtime.devices import Backend
from ggml_nd.shapes.dtypes import DType
from ggml_nd.shapes.moves import Request, sizes_in
from ggml_nd.shapes.size import Size, numbers, substitute, symbol
from ggml_nd.verify.c_machine import Outcome, run_c
from ggml_nd.verify.comparison import agrees

_MAX_GUESSES = 3000
_CHEAP_ELEMENTS = 1 << 16


class _UnnamedError(Exception):
    """The code uses a size that has no meaning yet. It is no GgmlNdError, which the machine would catch."""


@dataclass(frozen=True)
class Trial:
    source: CSource
    request: Request
    dtype: DType
    backend: Backend
    meanings: Mapping[str, Size]  # of the code's open sizes, in the request's terms
    guessed: tuple[str, ...] = ()
    may_guess: bool = True

    def run(
        self, values: Mapping[str, int], edits: Mapping[int, tuple[int, ...]] | None = None
    ) -> tuple[Node, Outcome]:
        def size_of(name: str, default: int | None) -> int:
            spellings = (name, name.replace("->", ".").rpartition(".")[2])
            meaning = next((self.meanings[key] for key in spellings if key in self.meanings), default)
            if meaning is None:
                raise _UnnamedError(name) if self.may_guess else GgmlNdError(f"give this size as {name}=SIZE")
            return numbers([substitute(meaning, values)])[0]

        x = source_of(self.request.substitute(values), self.dtype)
        return x, run_c(self.source, x, size_of, edits or {})

    def is_right(self, values: Mapping[str, int], edits: Mapping[int, tuple[int, ...]] | None = None) -> bool:
        """By following layouts where they can say, which costs nothing at any size."""
        request, (x, outcome) = self.request.substitute(values), self.run(values, edits)
        if outcome.failure or outcome.result is None:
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

    def is_right_on_ggml(self, values: Mapping[str, int]) -> bool:
        x, outcome = self.run(values)
        if outcome.failure or outcome.result is None:
            return False
        return agrees(self.request.substitute(values), x, outcome.result, self.backend)


def _candidates(trial: Trial, name: str) -> list[Size]:
    """What an open size of the code could mean, the likeliest first."""
    request, pieces = trial.request, pieces_of(trial.request)
    alike = [size for known, size in trial.meanings.items() if known.lower() == name.lower()]
    sizes = [*alike, *map(symbol, request.names), *(pieces.sizes.values() if pieces else ()), *sizes_in(request.moves)]
    return list(dict.fromkeys([*sizes, *request.shape]))


def _readings(trial: Trial, values: Mapping[str, int]) -> Iterator[Trial]:
    try:
        trial.run(values)
    except _UnnamedError as unnamed:
        (name,) = unnamed.args
        for size in _candidates(trial, name):
            guess = replace(trial, meanings={**trial.meanings, name: size}, guessed=(*trial.guessed, name))
            yield from _readings(guess, values)
    else:
        yield trial


def best_reading(trial: Trial, tried: list[dict[str, int]]) -> Trial:
    """The meanings for the code's own names under which it is right, or else gets furthest."""

    def progress(reading: Trial) -> tuple[bool, int]:
        outcome = reading.run(tried[0])[1]
        return outcome.failure is None, len(in_order([outcome.result] if outcome.result else []))

    readings = []
    for reading in itertools.islice(_readings(trial, tried[0]), _MAX_GUESSES):
        try:
            if not reading.guessed or all(reading.is_right(values) for values in tried):
                return replace(reading, may_guess=False)
        except _UnnamedError:  # on a branch that only other sizes take
            continue
        readings.append(reading)
    if not readings or len(readings) == _MAX_GUESSES:
        names = ", ".join(readings[0].guessed) if readings else "its sizes"
        raise GgmlNdError(f"cannot tell what the code means by {names}; give each as NAME=SIZE, and the spec's too")
    return replace(max(readings, key=progress), may_guess=False)
