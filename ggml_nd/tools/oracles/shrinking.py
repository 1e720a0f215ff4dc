"""Shrinks a request that is too large to check in a moment, to the same moves on a smaller tensor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ggml_nd.shapes.moves import Broadcast, Move, Permute, Request, Reshape, Slice
from ggml_nd.shapes.size import numbers

_SMALL_SIZES = (5, 7, 3, 4, 6)
_MOST_ELEMENTS = 1 << 20


@dataclass(eq=False)
class _Factor:
    """Of an axis. A reshape may split it in two."""

    real: int
    parts: tuple[_Factor, ...] = ()
    small: int = 0


_Axis = Sequence[_Factor]


def _leaves(axis: _Axis) -> Iterator[_Factor]:
    for factor in axis:
        yield from _leaves(factor.parts) if factor.parts else [factor]


def _small(axis: _Axis) -> int:
    return math.prod(factor.small for factor in _leaves(axis))


def _regrouped(axes: Sequence[_Axis], shape: Sequence[int]) -> list[_Axis]:
    pool, grouped = [factor for axis in axes for factor in _leaves(axis)], list[_Axis]()
    for size in shape:
        taken, left = list[_Factor](), list[_Factor]()
        for factor in pool:
            common = math.gcd(factor.real, size)
            size //= common
            if 1 < common < factor.real:
                factor.parts = (_Factor(common), _Factor(factor.real // common))
            parts = factor.parts or (factor,)
            taken += parts[:1] if common > 1 else ()
            left += parts[1:] if common > 1 else parts
        grouped.append(taken)
        pool = left
    return grouped


def _shapes(request: Request) -> list[list[_Axis]]:
    """Before each move, and after the last."""
    shapes: list[list[_Axis]] = [[[_Factor(size)] for size in numbers(request.shape)]]
    for move in request.moves:
        axes = list(shapes[-1])
        if isinstance(move, Reshape):
            axes = _regrouped(axes, numbers(move.shape))
        elif isinstance(move, Permute):
            axes = [axes[axis] for axis in move.axes]
        elif isinstance(move, Slice):
            axes[move.axis] = [_Factor(numbers([move.count])[0])]
        else:
            pairs = zip(axes, numbers(move.shape))
            axes = [axis if math.prod(f.real for f in axis) == size else [_Factor(size)] for axis, size in pairs]
        shapes.append(axes)
    return shapes


def _small_slice(move: Slice, axis: _Axis, count: int, block: int) -> Slice:
    """Grows the axis until the slice fits it, with room behind it if it had some."""
    start, real_count, step = numbers([move.start, move.count, move.step])
    has_tail = start + (real_count - 1) * step + 1 < math.prod(factor.real for factor in axis)
    start, step = min(start, block if start % block == 0 else 2), min(step, 3)
    for factor in _leaves(axis):
        while _small(axis) < start + (count - 1) * step + 1 + has_tail and factor.small < factor.real:
            factor.small += block if factor.real % block == 0 else 1
    return Slice(move.axis, start, count, step)


def small_request(request: Request, block: int) -> Request:
    """Every size must be known, and not 0. One that holds whole quantized blocks still does."""
    shapes = _shapes(request)
    factors = list(dict.fromkeys(factor for shape in shapes for axis in shape for factor in _leaves(axis)))
    innermost = {factor for shape in shapes for axis in shape[-1:] for factor in _leaves(axis)}
    for largest in (7, 3, 2):
        for factor, size in zip(factors, itertools.cycle(_SMALL_SIZES)):
            unit = math.gcd(factor.real, block) if factor in innermost else 1
            factor.small = min(factor.real, min(size, largest) * unit)
        if max(math.prod(map(_small, shape)) for shape in shapes) <= _MOST_ELEMENTS:
            break
    slices: dict[int, Move] = {}
    for index, move in reversed(list(enumerate(request.moves))):  # a later slice may need more of an earlier one
        if isinstance(move, Slice):
            slices[index] = _small_slice(move, shapes[index][move.axis], _small(shapes[index + 1][move.axis]), block)
    moves = (
        replace(move, shape=tuple(map(_small, after))) if isinstance(move, Reshape | Broadcast) else slices.get(i, move)
        for i, (move, after) in enumerate(zip(request.moves, shapes[1:]))
    )
    return replace(request, shape=tuple(map(_small, shapes[0])), moves=tuple(moves))
