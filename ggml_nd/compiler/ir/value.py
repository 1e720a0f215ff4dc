"""A value of the N-d graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggml_nd.shapes.conditions import NO_FACTS, Assumptions, Facts, joined
from ggml_nd.shapes.dtypes import DType
from ggml_nd.shapes.movable import Movable
from ggml_nd.shapes.moves import Move, Permute, Slice, shape_after, sizes_in
from ggml_nd.shapes.reals import deeply
from ggml_nd.shapes.size import Shape, Size, is_known, names_in
from ggml_nd.traversal import postorder


class Frame(NamedTuple):
    """One level of the scope that a value was made in."""

    path: str  # from the model's root
    kind: str  # the module's class, if it is known
    entry: int  # tells two calls of one module apart


@dataclass(frozen=True, eq=False)
class Source:
    """What a leaf stands for. An input has none of `array`, `recipe` and `pointer`."""

    name: str | None
    carrier: np.dtype[Any]
    array: NDArray[Any] | None = None  # it never changes, and may have another type than the carrier
    recipe: Value | None = None  # a constant that is computed from others when it is first needed
    pointer: int | None = None  # a caller's ggml_tensor

    @property
    def is_derived(self) -> bool:
        """Whether it is computed from other constants, and not only widened."""
        return self.recipe is not None and (self.recipe.op, *(x.op for x in self.recipe.inputs)) != ("cast", "constant")


_scope: ContextVar[tuple[Frame, ...]] = ContextVar("scope", default=())
_serials = itertools.count(1)


@contextmanager
def within(scope: tuple[Frame, ...]) -> Iterator[None]:
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


def entered(name: str, kind: str = "") -> tuple[Frame, ...]:
    """The present scope, and in it a dotted path. Without a kind, each item of a list on the way is a scope too."""
    scope, parts = _scope.get(), name.split(".")
    prefix = f"{scope[-1].path}." if scope else ""
    items = [end for end in range(1, len(parts)) if parts[end - 1].isdecimal() and not kind]
    on_the_way = (Frame(prefix + ".".join(parts[:end]), "", 0) for end in items)
    return (*scope, *on_the_way, Frame(prefix + name, kind, next(_serials)))


class Value(Movable):
    """Never changed once it is made. `facts` holds the conditions of all that it was computed from."""

    __slots__ = ("_shape", "attributes", "dtype", "facts", "inputs", "is_constant", "op", "scope", "serial")

    def __init__(
        self,
        op: str,
        inputs: Sequence[Value],
        attributes: tuple[Any, ...],
        shape: Sequence[Size],
        dtype: DType,
        facts: Facts | None = None,
    ) -> None:
        self.op, self.inputs, self.attributes, self.dtype = op, tuple(inputs), attributes, dtype
        self.facts: Facts = facts_of(inputs) if facts is None else facts
        self._shape = tuple(map(self.facts.simplify, shape))
        self.scope, self.serial = _scope.get(), next(_serials)
        # Whether it is the same in every run with the same sizes.
        self.is_constant: bool = op not in ("input", "wrapped", "call") and all(x.is_constant for x in inputs)

    def __repr__(self) -> str:
        return f"Value({self.op}, {self.dtype.name} {self.shape})"

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def source(self) -> Source:
        source: Source = self.attributes[0]
        return source

    @property
    def unmoved(self) -> Value:
        """The value whose elements this one holds, before any moves."""
        value = self
        while value.op == "move":
            value = value.inputs[0]
        return value

    def _assume(self) -> Assumptions:
        return Assumptions(self.facts)

    def _moved(self, assumptions: Assumptions, *moves: Move) -> Value:
        shape, kept = self.shape, []
        for move in moves:
            before, shape = shape, shape_after(move, shape)
            is_reordering = isinstance(move, Permute) and list(move.axes) != sorted(move.axes)
            if shape != before or is_reordering or (isinstance(move, Slice) and (move.start, move.step) != (0, 1)):
                kept.append(move)
        if not kept and assumptions.facts is self.facts:
            return self
        return Value("move", [self], tuple(kept), shape, self.dtype, assumptions.facts)

    def moved(self, *moves: Move) -> Value:
        """For moves that are known to fit."""
        return self._moved(self._assume(), *moves)

    def remade(self, inputs: Sequence[Value], **changes: Any) -> Value:
        """The same operation, in the same place, on other inputs."""
        if not changes and all(new is old for new, old in zip(inputs, self.inputs)):
            return self
        fields = {name: getattr(self, name) for name in ("attributes", "shape", "dtype", "facts")}
        result = Value(self.op, inputs, **(fields | changes))
        result.scope, result.serial = self.scope, self.serial
        return result


def facts_of(values: Iterable[Value]) -> Facts:
    return reduce(lambda a, b: a if a is b else joined(a, b), (value.facts for value in values), NO_FACTS)


def assume(*values: Value) -> Assumptions:
    return Assumptions(facts_of(values))


def needed(outputs: Iterable[Value]) -> list[Value]:
    """Every value that the outputs need, inputs first."""
    return postorder(outputs, lambda value: value.inputs)


def is_fixed(value: Value) -> bool:
    """Whether it can be computed now, once and for all."""
    return value.is_constant and all(is_known(x.shape) and not open_names(x) for x in needed([value]))


def open_names(value: Value) -> list[str]:
    """Among its attributes."""
    sizes = sizes_in(value.attributes) if value.op == "move" else []
    deeply(value.attributes, lambda size: sizes.append(size) or size)  # type: ignore[func-returns-value]
    return names_in(sizes)


def rewritten(outputs: Sequence[Value], rule: Callable[[Value, Value], Value]) -> list[Value]:
    """The graph with `rule(old, new)` in place of each value, where `new` is the old one on rewritten inputs."""
    made: dict[Value, Value] = {}
    for value in needed(outputs):
        made[value] = rule(value, value.remade([made[x] for x in value.inputs]))
    return [made[value] for value in outputs]
