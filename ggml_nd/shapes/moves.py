"""The four moves from which every reshaping, reordering and slicing call is made, and a request for some."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.size import Shape, Size, substitute


@dataclass(frozen=True)
class Reshape:
    shape: Shape
    labels: tuple[str, ...] = ()  # what the user called each axis, or "" if nothing


@dataclass(frozen=True)
class Permute:
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Slice:
    axis: int
    start: Size
    count: Size
    step: Size


@dataclass(frozen=True)
class Broadcast:
    shape: Shape  # of the same rank as the tensor


Move: TypeAlias = Reshape | Permute | Slice | Broadcast


def shape_after(move: Move, shape: Shape) -> Shape:
    if isinstance(move, Permute):
        return tuple(shape[axis] for axis in move.axes)
    if isinstance(move, Slice):
        return (*shape[: move.axis], move.count, *shape[move.axis + 1 :])
    return move.shape


def map_sizes(move: Move, change: Callable[[Size], Size]) -> Move:
    if isinstance(move, Permute):
        return move
    if isinstance(move, Slice):
        return Slice(move.axis, change(move.start), change(move.count), change(move.step))
    return replace(move, shape=tuple(map(change, move.shape)))


@dataclass(frozen=True)
class Request:
    """What the user asked for, in NumPy's terms."""

    text: str
    shape: Shape
    moves: tuple[Move, ...]
    names: tuple[str, ...] = ()  # the sizes that are still open, in the user's order
    conditions: tuple[Condition, ...] = ()
    any_shape: bool = False  # the text starts with a reshape, so only the input's element count is fixed
    inferred: str = ""  # the name for the -1 in that reshape
    notes: tuple[str, ...] = ()  # how the text was read, where the user could mean otherwise

    @cached_property
    def out_shape(self) -> Shape:
        shape = self.shape
        for move in self.moves:
            shape = shape_after(move, shape)
        return shape

    @property
    def is_permutation(self) -> bool:
        return all(isinstance(move, Reshape | Permute) for move in self.moves)

    @property
    def named_sizes(self) -> dict[str, Size]:
        """The size of each axis that the user named."""
        reshapes = [move for move in reversed(self.moves) if isinstance(move, Reshape)]
        return {label: size for move in reshapes for label, size in zip(move.labels, move.shape)}

    def substitute(self, values: Mapping[str, Size]) -> Request:
        conditions = (condition.substitute(values) for condition in self.conditions)
        return replace(
            self,
            shape=tuple(substitute(size, values) for size in self.shape),
            moves=tuple(map_sizes(move, lambda size: substitute(size, values)) for move in self.moves),
            names=tuple(name for name in self.names if name not in values),
            conditions=tuple(condition for condition in conditions if condition.truth() is not True),
        )


def sizes_in(moves: Iterable[Move]) -> list[Size]:
    sizes: list[Size] = []
    for move in moves:
        if isinstance(move, Slice):
            sizes += [move.start, move.count, move.step]
        elif not isinstance(move, Permute):
            sizes += move.shape
    return sizes
