"""The four moves from which every reshaping, reordering and slicing call is made, and a request for some."""

from __future__ import annotations

from collections.abc import Callable, Mapping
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

    @cached_property
    def out_shape(self) -> Shape:
        shape = self.shape
        for move in self.moves:
            shape = shape_after(move, shape)
        return shape

    @property
    def is_permutation(self) -> bool:
        return all(isinstance(move, Reshape | Permute) for move in self.moves)

    def substitute(self, values: Mapping[str, Size]) -> Request:
        conditions = (condition.substitute(values) for condition in self.conditions)
        return Request(
            self.text,
            tuple(substitute(size, values) for size in self.shape),
            tuple(map_sizes(move, lambda size: substitute(size, values)) for move in self.moves),
            tuple(name for name in self.names if name not in values),
            tuple(condition for condition in conditions if condition.truth() is not True),
        )
