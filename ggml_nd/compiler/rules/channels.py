"""Reads a tensor channel by channel, each as a polynomial of elements of other tensors.

All ways of writing a rotation, by slices, stacks or complex numbers, give the same polynomials. A channel is an index
into the last axes, which have known sizes. The axes before those are the rows, and are followed as layouts.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ggml_nd.calls.definitions import exceeds
from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Value
from ggml_nd.compiler.ir.views import Moves, array_in, as_view, behind_moves, layout_after, offsets_of
from ggml_nd.shapes.collapse import Factor
from ggml_nd.shapes.layout import Axis, Layout, dense_factors
from ggml_nd.shapes.moves import shape_after
from ggml_nd.shapes.size import Shape, Size, is_known, numbers, product

MOST_CHANNELS = 1024


class Element(NamedTuple):
    """One element of `source` for each row, or with a `wave` the cosine or sine of that times the frequency."""

    source: Value
    rows: tuple[Axis, ...]
    offset: Size
    wave: str = ""
    frequency: float = 0.0


Polynomial: TypeAlias = dict[frozenset[Element], float]  # the coefficient of each product


class Level(IntEnum):
    """How deep in a rotation a tensor stands, which decides the ops that are read through."""

    SUM = 0
    FACTOR = 1
    ANGLE = 2


def _offsets(layout: Layout, axis: int) -> list[int] | None:
    if not is_known(layout.shape[axis:]) or math.prod(numbers(layout.shape[axis:])) > MOST_CHANNELS:
        return None
    found = offsets_of([factor for own in layout.axes[axis:] for factor in own])
    return None if found is None else list(found.tolist())


def _of_leaf(value: Value, moves: Moves, axis: int, level: Level) -> list[Polynomial] | None:
    view = as_view(value, moves)
    if not view or (offsets := _offsets(view[1], axis)) is None:
        return None
    source, layout = view
    is_one_row = isinstance(layout.offset, int) and all(f.stride == 0 for own in layout.axes[:axis] for f in own)
    if level == Level.ANGLE and is_one_row and (data := array_in(source)) is not None:
        return [{frozenset(): float(data[layout.offset + at])} for at in offsets]
    return [{frozenset([Element(source, layout.axes[:axis], layout.offset + at)]): 1.0} for at in offsets]


def _repeating(shape: Shape) -> list[Axis]:
    return [(Factor(size, 0),) for size in shape]


def _of_concat(joined: Value, own_axis: int, moves: Moves, axis: int, level: Level) -> list[Polynomial] | None:
    """Applies the moves twice: to find each channel's source channel, and to update each element's row layout."""
    start, count = own_axis, product(functools.reduce(lambda x, move: shape_after(move, x), moves, joined.shape)[axis:])
    while start and is_known(joined.shape[start - 1 :]) and exceeds(count, product(joined.shape[start:])):
        start -= 1  # the channels reach further out than the axis that is joined, as they do in a stack of pairs
    rows, tail = joined.shape[:start], joined.shape[start:]
    which = layout_after(Layout.of([*_repeating(rows), *([factor] for factor in dense_factors(tail))]), moves)
    if not is_known(tail) or math.prod(numbers(tail)) > MOST_CHANNELS or not which or not isinstance(which.offset, int):
        return None
    if any(f.stride != 0 for own in which.axes[:axis] for f in own) or (places := _offsets(which, axis)) is None:
        return None
    parts = [channels(part, start, level) for part in joined.inputs]
    if any(part is None for part in parts):
        return None
    arrays = [np.array(part, object).reshape(numbers(x.shape[start:])) for part, x in zip(parts, joined.inputs)]
    own = np.concatenate(arrays, own_axis - start).ravel()
    moved: dict[tuple[Axis, ...], tuple[Layout, list[int]]] = {}
    for old in {element.rows for channel in own for term in channel for element in term}:
        new = layout_after(Layout.of([*old, *_repeating(tail)]), moves)
        if not new or (offsets := _offsets(new, axis)) is None:
            return None
        moved[old] = new, offsets

    def followed(term: frozenset[Element], channel: int) -> frozenset[Element]:
        pairs = ((x, *moved[x.rows]) for x in term)
        return frozenset(
            x._replace(rows=new.axes[:axis], offset=x.offset + new.offset + at[channel]) for x, new, at in pairs
        )

    polynomials = (own[which.offset + place] for place in places)
    return [{followed(term, at): c for term, c in polynomial.items()} for at, polynomial in enumerate(polynomials)]


def _combined(name: str, a: Polynomial, b: Polynomial) -> Polynomial | None:
    found = defaultdict[frozenset[Element], float](float)
    if name in ("add", "sub"):
        for sign, part in ((1, a), (1 if name == "add" else -1, b)):
            for term, coefficient in part.items():
                found[term] += sign * coefficient
        return found
    if len(a) != 1 or len(b) != 1:
        return None
    ((first, c),), ((second, d),) = a.items(), b.items()
    if name == "div":
        return None if second or not d else {first: c / d}
    return None if first & second else {first | second: c * d}


def _wave(name: str, angle: Polynomial) -> Polynomial | None:
    match [(list(term), coefficient) for term, coefficient in angle.items()]:
        case [([position], frequency)] if not position.wave:
            return {frozenset([position._replace(wave=name, frequency=frequency)]): 1.0}
    return None


def _of_op(value: Value, moves: Moves, axis: int, level: Level) -> list[Any] | None:
    def operand(place: int, inner: Level) -> list[Polynomial]:
        return channels(value.inputs[place], axis, inner, moves) or []

    match value.op:
        case ops.Concat(own_axis):
            return _of_concat(value, own_axis, moves, axis, level)
        case ops.Unary("neg") | ops.Affine(float(), 0.0):
            scale = value.op.scale if isinstance(value.op, ops.Affine) else -1.0
            return [{term: c * scale for term, c in channel.items()} for channel in operand(0, level)]
        case ops.Unary("cos" | "sin" as name) if level == Level.FACTOR:
            return [_wave(name, angle) for angle in operand(0, Level.ANGLE)]
        case ops.Binary("add" | "sub" as name) if level == Level.SUM:
            return [_combined(name, *pair) for pair in zip(operand(0, level), operand(1, level))]
        case ops.Binary("mul" | "div" as name) if level != Level.FACTOR:
            inner = max(level, Level.FACTOR)
            return [_combined(name, *pair) for pair in zip(operand(0, inner), operand(1, inner))]
    return None


def channels(value: Value, axis: int, level: Level, moves: Moves = ()) -> list[Polynomial] | None:
    """The polynomial of each channel of the moved value, whose channels start at `axis`."""
    found = _of_op(*behind_moves(value, moves), axis, level)
    is_product = found and None not in found and all(len(term) <= 1 for channel in found for term in channel)
    if found and None not in found and (is_product or level != Level.ANGLE):
        return found
    return _of_leaf(value, moves, axis, level)
