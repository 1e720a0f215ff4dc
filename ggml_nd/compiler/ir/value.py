"""The values of the N-d graph, and what every op that computes one has to define."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ggml_nd.calls.targets import Target
from ggml_nd.compiler.ir.intervals import ANYTHING, Interval
from ggml_nd.compiler.ir.scopes import next_position
from ggml_nd.compiler.lowering import join_calls
from ggml_nd.compiler.lowering.space import Space
from ggml_nd.planner.placed import Placed
from ggml_nd.shapes.conditions import NO_FACTS, Assumptions, Facts, joined
from ggml_nd.shapes.dtypes import F32, DType
from ggml_nd.shapes.movable import Movable
from ggml_nd.shapes.moves import Move, Permute, Slice, map_sizes, shape_after
from ggml_nd.shapes.reals import deeply
from ggml_nd.shapes.size import Shape, Size, is_known, is_negative, names_in
from ggml_nd.traversal import postorder

Ends: TypeAlias = tuple[Size, Size]  # the least and the greatest element of a tensor of integers


class RangeAnalysis(Protocol):
    """What an op may ask of range analysis, beyond the intervals of its operands."""

    def of_number(self, number: Any) -> Interval: ...

    def of_first_column(self, value: Value) -> Interval: ...

    def __getitem__(self, value: Value) -> Interval: ...


class Site(NamedTuple):
    """One value that is being lowered, with its operands as they lie in ggml tensors."""

    space: Space
    value: Value
    operands: Sequence[Placed]
    readers: Mapping[Value, int]  # how many values or outputs read each


@dataclass(frozen=True)
class Op:
    """A primitive. A subclass has its attributes as fields, and stands beside the function with its shape rule."""

    is_elementwise: ClassVar[bool] = False  # so it commutes with moves
    has_own_memory: ClassVar[bool] = False  # its lowering gives a tensor that no other value shares
    is_literal: ClassVar[bool] = False  # it has no operands, and its data is known when the program is built
    is_run_time: ClassVar[bool] = False  # its result can differ from run to run, whatever its operands are
    follows_reader: ClassVar[bool] = False  # on a literal, it is left to each reader, which chooses layout and type
    is_foldable: ClassVar[bool] = True

    @property
    def key(self) -> Any:
        """Equal for two ops that compute the same. The op itself would not do, as 0.0 equals -0.0."""
        return repr(self)

    @property
    def is_effect(self) -> bool:
        """Whether it writes the state. Such a value stands among a graph's outputs, though it gives no tensor."""
        return False

    def with_sizes(self, change: Callable[[Size], Size]) -> Op:
        """The op with each open size among its attributes changed."""
        return replace(self, **{name: deeply(item, change) for name, item in vars(self).items()})

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        """An interval that holds every element of the result. The default is sound, and proves nothing."""
        return ANYTHING

    def ends(self, value: Value, operands: Sequence[Ends]) -> Ends | None:
        """The result's exact minimum and maximum, or None. Loose bounds would make index checks refuse valid sizes."""
        return None

    def expanded(self, value: Value, target: Target) -> Value:
        """The value in terms of other ops, where the target has no calls for this one."""
        return value

    def lowered(self, site: Site) -> Placed:
        """The ggml calls that compute the value."""
        raise AssertionError(f"{self} has no lowering")

    def lowered_transposed(self, site: Site) -> Placed | None:
        """Other calls at the same cost, whose result lies transposed in memory. Its reader then picks either."""
        return None


@dataclass(frozen=True, eq=False)
class Source:
    """The data behind a leaf. An input has none of `array`, `recipe` and `pointer`."""

    name: str | None
    carrier: np.dtype[Any]
    array: NDArray[Any] | None = None  # the data, which never changes and may have another type than the carrier
    recipe: Value | None = None  # for a folded constant, the value that computes it when its data is needed
    pointer: int | None = None  # a caller's ggml_tensor

    @property
    def is_derived(self) -> bool:
        """Whether its values are computed from other constants. A conversion to a wider type does not count."""
        recipe = self.recipe
        return recipe is not None and not (recipe.op.follows_reader and recipe.inputs[0].op.is_literal)


@dataclass(frozen=True)
class Leaf(Op):
    """A tensor that exists before the graph runs."""

    source: Source

    @property
    def key(self) -> Any:
        return self


@dataclass(frozen=True)
class Moved(Op):
    """Reshapes, permutes, slices and broadcasts, one after the other. Without any, it only adds conditions."""

    moves: tuple[Move, ...]

    follows_reader = True

    @property
    def key(self) -> Any:
        return self

    def with_sizes(self, change: Callable[[Size], Size]) -> Op:
        return Moved(tuple(map_sizes(move, change) for move in self.moves))

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        return operands[0]

    def ends(self, value: Value, operands: Sequence[Ends]) -> Ends | None:
        low, high = operands[0]
        return operands[0] if low == high or not any(isinstance(move, Slice) for move in self.moves) else None

    def lowered(self, site: Site) -> Placed:
        (x,) = site.operands
        for move in self.moves:
            is_reversing = isinstance(move, Slice) and is_negative(move.step)
            x = join_calls.sliced_backwards(site.space, x, move) if is_reversing else site.space.moved(x, move)  # type: ignore[arg-type]
        return x


class Value(Movable):
    """The immutable result of an op. `facts` holds the conditions on open sizes of all that it was computed from."""

    __slots__ = ("_shape", "dtype", "facts", "inputs", "is_constant", "label", "op", "scope", "serial")

    def __init__(
        self, op: Op, inputs: Sequence[Value], shape: Sequence[Size], dtype: DType = F32, facts: Facts | None = None
    ) -> None:
        self.op, self.inputs, self.dtype = op, tuple(inputs), dtype
        self.facts: Facts = facts_of(inputs) if facts is None else facts
        self._shape = tuple(map(self.facts.simplify, shape))
        self.scope, self.serial = next_position()
        self.label = ""  # the variable that the model's source assigns it to
        # A constant value is the same in every run with the same sizes.
        self.is_constant: bool = not op.is_run_time and all(x.is_constant for x in inputs)

    def __repr__(self) -> str:
        return f"Value({type(self.op).__name__}, {self.dtype.name} {self.shape})"

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def source(self) -> Source:
        assert isinstance(self.op, Leaf)
        return self.op.source

    @property
    def is_moved(self) -> bool:
        return isinstance(self.op, Moved)

    @property
    def moves(self) -> tuple[Move, ...]:
        """The moves that made this value from its operand, or none if another op did."""
        return self.op.moves if isinstance(self.op, Moved) else ()

    @property
    def unmoved(self) -> Value:
        """The value whose elements this one holds, before any moves."""
        value = self
        while value.is_moved:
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
        return Value(Moved(tuple(kept)), [self], shape, self.dtype, assumptions.facts)

    def moved(self, *moves: Move) -> Value:
        """Applies moves that are known to fit, without checking them."""
        return self._moved(self._assume(), *moves)

    def remade(self, inputs: Sequence[Value], **changes: Any) -> Value:
        """The same op on other inputs, with this value's scope and serial number."""
        if not changes and all(new is old for new, old in zip(inputs, self.inputs)):
            return self
        fields = {name: getattr(self, name) for name in ("op", "shape", "dtype", "facts")}
        result = Value(inputs=inputs, **(fields | changes))
        result.scope, result.serial, result.label = self.scope, self.serial, self.label
        return result


def facts_of(values: Iterable[Value]) -> Facts:
    return reduce(lambda a, b: a if a is b else joined(a, b), (value.facts for value in values), NO_FACTS)


def assume(*values: Value) -> Assumptions:
    return Assumptions(facts_of(values))


def needed(outputs: Iterable[Value]) -> list[Value]:
    """Every value that the outputs need, inputs first."""
    return postorder(outputs, lambda value: value.inputs)


def is_fixed(value: Value) -> bool:
    """Whether the value can be computed when the program is built, as it depends on no input and no open size."""
    return value.is_constant and all(is_known(x.shape) and not open_names(x) for x in needed([value]))


def open_names(value: Value) -> list[str]:
    """The names of the open sizes among its op's attributes."""
    sizes: list[Size] = []
    value.op.with_sizes(lambda size: sizes.append(size) or size)  # type: ignore[func-returns-value]
    return names_in(sizes)


def reader_counts(outputs: Sequence[Value]) -> Counter[Value]:
    """How often each value is read, by another value or as an output."""
    return Counter([*outputs, *(x for value in needed(outputs) for x in value.inputs)])


def rewritten(outputs: Sequence[Value], change: Callable[[Value, Value], Value]) -> list[Value]:
    """The graph with `change(old, new)` in place of each value, where `new` is the old one on rewritten inputs."""
    made: dict[Value, Value] = {}
    for value in needed(outputs):
        made[value] = change(value, value.remade([made[x] for x in value.inputs]))
    return [made[value] for value in outputs]
