"""What the code should do: tensors made of the inputs by moving, joining, padding and rolling them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.moves import Move, Request, Reshape, Slice, map_sizes, shape_after, sizes_in
from ggml_nd.shapes.orders import GGML_DIMS
from ggml_nd.shapes.questions import Junction, Question, conditions_in
from ggml_nd.shapes.size import Quotient, Shape, Size, parameter, product, signed_names, sole_atom, symbol
from ggml_nd.tools.check.terms import Term, compared, evaluate, expression_of
from ggml_nd.tools.oracles.comparison import MOST_ELEMENTS
from ggml_nd.tools.oracles.oracle import source_positions

Values = Mapping[str, int]
_MOST_MERGED = 8


def at(size: Size, values: Values) -> int:
    return int(evaluate(expression_of(size), values))


@dataclass(frozen=True, eq=False)
class Part:
    """A tensor of the spec's.

    | op | how |
    |---|---|
    | input | its name |
    | moves | a tuple of them |
    | join | the axis |
    | pad | NumPy's mode, and for each axis the amounts before and after |
    | roll | the axis and the shift |
    """

    op: str
    sources: tuple[Part, ...]
    shape: Shape
    how: Any
    is_guessed: bool = False  # whether this is an input whose shape is a guess, as the spec fixes only its count

    def moved(self, move: Move) -> Part:
        source, moves = (self.sources[0], self.how) if self.op == "moves" else (self, ())
        return Part("moves", (source,), shape_after(move, self.shape), (*moves, move))

    @property
    def shape_note(self) -> str:
        return f"{self.how or 'The input'} was taken to have shape {self.shape}; pass --shape if it differs."

    @property
    def sizes(self) -> list[Size]:
        if self.op == "pad":
            return [*self.shape, *itertools.chain(*self.how[1])]
        return [*self.shape, *(sizes_in(self.how) if self.op == "moves" else self.how[1:] if self.op == "roll" else ())]


@dataclass(frozen=True, eq=False)
class Spec:
    inputs: tuple[Part, ...]
    results: tuple[Part, ...]
    names: tuple[str, ...]  # the names of the open sizes
    conditions: tuple[Question, ...] = ()
    result_names: tuple[str, ...] = ()
    request: Request | None = None  # the same spec as a request, if it only moves one tensor
    notes: tuple[str, ...] = ()
    whole: Spec | None = None  # the spec of the one tensor that the results are cut from
    _expected: dict[tuple[int, ...], list[NDArray[Any]]] = field(default_factory=dict, init=False)

    @cached_property
    def parts(self) -> list[Part]:
        """Every tensor of the spec, each after its sources."""
        order: dict[Part, None] = dict.fromkeys(self.inputs)
        stack = [(part, False) for part in self.results]
        while stack:
            part, is_ready = stack.pop()
            if is_ready:
                order[part] = None
            elif part not in order:
                stack += [(part, True), *((source, False) for source in part.sources)]
        return list(order)

    def moves(self) -> Iterator[Move]:
        return (move for part in self.parts if part.op == "moves" for move in part.how)

    @cached_property
    def sizes(self) -> list[Size]:
        return list(dict.fromkeys(size for part in self.parts for size in part.sizes))

    @cached_property
    def signed(self) -> list[str]:
        """The names that may be negative."""
        return signed_names(self.sizes)

    @cached_property
    def named_sizes(self) -> dict[str, Size]:
        """The open sizes, and the size of each axis that the user named."""
        reshapes = [move for move in self.moves() if isinstance(move, Reshape)]
        axes = {label: size for move in reversed(reshapes) for label, size in zip(move.labels, move.shape) if label}
        return axes | {name: parameter(name) if name in self.signed else symbol(name) for name in self.names}

    @cached_property
    def extents(self) -> list[Size]:
        """The extents of every tensor of the spec, including those between its moves."""
        moved = (
            size for move in self.moves() for size in ([move.count] if isinstance(move, Slice) else sizes_in([move]))
        )
        return list(dict.fromkeys([*(size for part in self.parts for size in part.shape), *moved]))

    @cached_property
    def requirements(self) -> list[Term]:
        """The tests that sizes must pass for the spec to mean anything. Inputs are never empty."""
        stated = list(map(_test_of, self.conditions))
        filled = [compared(expression_of(size), ">", 0) for part in self.inputs for size in part.shape]
        return [*stated, *filled, *(compared(expression_of(size), ">=", 0) for size in self.extents)]

    @property
    def equalities(self) -> int:
        """How many of the conditions are equalities.

        With fewer, the sizes vary more, and so tell more about a name's meaning.
        """
        return sum(c.relation == "==" for question in self.conditions for c in conditions_in(question))

    @cached_property
    def counts(self) -> list[Size]:
        """The element count of every tensor of the spec, including those between its moves."""
        shapes = [part.shape for part in self.parts]
        for part in (part for part in self.parts if part.op == "moves"):
            shapes += itertools.accumulate(
                part.how, lambda shape, move: shape_after(move, shape), initial=part.sources[0].shape
            )
        return list(dict.fromkeys(map(product, shapes)))

    def with_merged_input(self) -> Iterator[Spec]:
        """Variants of the spec for an input whose shape is a guess: each way to merge its axes, those that keep most
        axes first.
        """
        for guessed in [part for part in self.inputs if part.is_guessed][:1]:
            axes, places = guessed.shape, range(1, min(len(guessed.shape), _MOST_MERGED))
            for cuts in (
                cuts for count in range(GGML_DIMS - 1, -1, -1) for cuts in itertools.combinations(places, count)
            ):
                shape = tuple(product(axes[a:b]) for a, b in itertools.pairwise((0, *cuts, len(axes))))
                if shape != guessed.shape:
                    made = {guessed: replace(guessed, shape=shape)}
                    for part in self.parts:
                        made.setdefault(part, replace(part, sources=tuple(made[source] for source in part.sources)))
                    inputs, results = (tuple(made[part] for part in parts) for parts in (self.inputs, self.results))
                    yield replace(self, inputs=inputs, results=results)

    def largest(self, values: Values) -> int:
        return max(at(count, values) for count in self.counts)

    def firsts(self, values: Values) -> list[int]:
        """The number of each input's first element. Elements are numbered from 1, so that 0 stands for padding."""
        counts = (math.prod(at(size, values) for size in part.shape) for part in self.inputs[:-1])
        return list(itertools.accumulate(counts, operator.add, initial=1))

    def expected(self, values: Values) -> list[NDArray[Any]]:
        """The results by NumPy, for inputs whose elements are their own numbers."""
        key = tuple(values[name] for name in self.names)
        if key not in self._expected:
            if (largest := self.largest(values)) > MOST_ELEMENTS:
                raise GgmlNdError(f"{largest:,} elements are too many to compare; the limit is 2^28")
            firsts, arrays = dict(zip(self.inputs, self.firsts(values))), dict[Part, NDArray[Any]]()
            for part in self.parts:
                arrays[part] = _computed(part, [arrays[source] for source in part.sources], values, firsts.get(part, 0))
            while sum(array.size for kept in self._expected.values() for array in kept) > MOST_ELEMENTS // 16:
                del self._expected[next(iter(self._expected))]
            self._expected[key] = [arrays[part] for part in self.results]
        return self._expected[key]


def _test_of(question: Question) -> Term:
    if isinstance(question, Junction):
        return reduce(lambda a, b: Term(question.word, (a, b)), map(_test_of, question.parts))
    return compared(expression_of(question.left), question.relation, expression_of(question.right))


def _computed(part: Part, sources: Sequence[NDArray[Any]], values: Values, first: int) -> NDArray[Any]:
    shape = tuple(at(size, values) for size in part.shape)
    if part.op == "input":
        return np.arange(first, first + math.prod(shape), dtype=np.uint32).reshape(shape)
    if part.op == "moves":
        moves = tuple(map_sizes(move, lambda size: at(size, values)) for move in part.how)
        positions = source_positions(Request("", sources[0].shape, moves)).reshape(shape)
        if part.sources[0].op == "input":  # an input's elements are their positions plus the number of its first
            return np.asarray(positions + sources[0].flat[0] if sources[0].size else positions)
        return np.asarray(sources[0].reshape(-1)[positions])
    try:
        if part.op == "join":
            return np.concatenate(sources, part.how)
        if part.op == "roll":
            return np.roll(sources[0], at(part.how[1], values), part.how[0])
        amounts = [(at(before, values), at(after, values)) for before, after in part.how[1]]
        padded = np.pad(sources[0], [(max(before, 0), max(after, 0)) for before, after in amounts], part.how[0])
    except ValueError as error:
        raise GgmlNdError(f"NumPy cannot perform this at shape {sources[0].shape}: {error}") from None
    cropped: NDArray[Any] = padded[
        tuple(slice(max(-before, 0), max(-before, 0) + n) for (before, _), n in zip(amounts, shape))
    ]
    return cropped


def likely_shape(shape: Shape) -> Shape:
    """The likely shape of an input that the spec only reshapes.

    Code reads its extents, so `H // p, p` is taken to have been `H`.
    """
    sizes: list[Size] = []
    for size in shape:
        before = sole_atom(sizes[-1]) if sizes else None
        sizes.append(sizes.pop() * size if isinstance(before, Quotient) and before.denominator == size else size)
    return tuple(sizes)


def spec_of(request: Request) -> Spec:
    shape = likely_shape(request.shape) if request.any_shape else request.shape
    result = source = Part("input", (), shape, "", request.any_shape)
    for move in (Reshape(source.shape), *request.moves):
        result = result.moved(move)
    return Spec((source,), (result,), request.names, request.conditions, request=request)
