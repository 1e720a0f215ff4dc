"""Where each element of an N-d tensor lies in a flat buffer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ggml_nd.shapes.collapse import Factor, coalesce
from ggml_nd.shapes.moves import Broadcast, Move, Permute, Reshape, Slice, shape_after
from ggml_nd.shapes.size import Shape, Size, exact_divide, product

Axis = tuple[Factor, ...]


def dense_factors(shape: Sequence[Size], stride: Size = 1) -> list[Factor]:
    factors = []
    for size in reversed(shape):
        factors.append(Factor(size, stride))
        stride = stride * size
    return factors[::-1]


@dataclass(frozen=True)
class Layout:
    """Each axis is a list of factors, outermost first, so axes that lie apart in memory can merge without a copy."""

    axes: tuple[Axis, ...]
    offset: Size = 0

    @staticmethod
    def of(axes: Iterable[Iterable[Factor]], offset: Size = 0) -> Layout:
        return Layout(tuple(coalesce(axis) for axis in axes), offset)

    @staticmethod
    def dense(shape: Sequence[Size]) -> Layout:
        return Layout.of([factor] for factor in dense_factors(shape))

    @cached_property
    def shape(self) -> Shape:
        return tuple(product(factor.size for factor in axis) for axis in self.axes)

    @cached_property
    def factors(self) -> Axis:
        return coalesce(factor for axis in self.axes for factor in axis)

    def map_sizes(self, change: Callable[[Size], Size]) -> Layout:
        axes = ([Factor(change(size), change(stride)) for size, stride in axis] for axis in self.axes)
        return Layout.of(axes, change(self.offset))

    def moved(self, move: Move) -> Layout | None:
        """The layout after the move, or None if the data has to be copied first."""
        shape = shape_after(move, self.shape)
        if 0 in shape:
            return Layout.dense(shape)
        match move:
            case Permute(order):
                return Layout(tuple(self.axes[axis] for axis in order), self.offset)
            case Broadcast():
                pairs = zip(self.axes, shape)
                return Layout.of((axis or [Factor(size, 0)] for axis, size in pairs), self.offset)
            case Reshape():
                axes = regroup(self.factors, shape)
                return None if axes is None else Layout.of(axes, self.offset)
            case Slice(step=int(step)) if step < 0:  # ggml has no negative strides
                return None
            case Slice(axis):
                if (cut := _slice(self.axes[axis], move.start, move.count, move.step)) is None:
                    return None
                return Layout.of((*self.axes[:axis], cut[0], *self.axes[axis + 1 :]), self.offset + cut[1])


def regroup(factors: Sequence[Factor], shape: Sequence[Size]) -> list[list[Factor]] | None:
    """The factors dealt out to the axes of `shape`, split where needed. None if a border falls inside one unevenly."""
    left = list(factors)
    axes: list[list[Factor]] = [[] for _ in shape]
    for index in reversed(range(len(shape))):
        wanted = shape[index]
        while wanted != 1:
            if not left:
                return None
            size, stride = left.pop()
            if not left:
                # The element counts agree, so the last factor is exactly what remains, even if it reads differently.
                for axis, factor in zip(axes, dense_factors([*shape[:index], wanted], stride)):
                    axis.insert(0, factor)
                return axes
            if (rest := exact_divide(wanted, size)) is not None:
                axes[index].insert(0, Factor(size, stride))
                wanted = rest
            elif (outer := exact_divide(size, wanted)) is not None:
                axes[index].insert(0, Factor(wanted, stride))
                left.append(Factor(outer, stride * wanted))
                wanted = 1
            else:
                return None
    return axes


def _slice(factors: Axis, start: Size, count: Size, step: Size) -> tuple[Axis, Size] | None:
    """The factors that remain, and the offset of the first element."""
    if len(factors) <= 1:
        stride = factors[0].stride if factors else 0
        return (Factor(count, stride * step),), start * stride
    *outer, (size, stride) = factors
    if (rows := exact_divide(start, size)) is not None:
        within: Size = 0
    elif isinstance(start, int) and isinstance(size, int):
        rows, within = divmod(start, size)
    else:
        return None
    row_step, per_row = exact_divide(step, size), exact_divide(size, step)
    row_count = None if per_row is None else exact_divide(count, per_row)
    room = size - 1 - within - (count - 1) * step
    inner: Axis = ()
    if count == 1 or (isinstance(room, int) and room >= 0):
        inner, cut = (Factor(count, stride * step),), _slice(tuple(outer), rows, 1, 1)
    elif row_step is not None:
        cut = _slice(tuple(outer), rows, count, row_step)
    elif per_row is not None and row_count is not None and _starts_first_step(within, step):
        inner, cut = (Factor(per_row, stride * step),), _slice(tuple(outer), rows, row_count, 1)
    else:
        return None
    return None if cut is None else ((*cut[0], *inner), cut[1] + within * stride)


def _starts_first_step(start: Size, step: Size) -> bool:
    return start == 0 or (isinstance(start, int) and isinstance(step, int) and start < step)
