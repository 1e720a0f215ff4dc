"""Rules that recognise rotary positions by what they compute: each pair of channels turns by position * frequency."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ggml_nd.compiler.cleanups import without_common_subexpressions
from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.origins import is_whole
from ggml_nd.compiler.ir.value import Source, Value
from ggml_nd.compiler.ir.views import array_in, as_view, behind_moves, in_rows, offsets_of, strided, unexpanded
from ggml_nd.compiler.rules.channels import Element, Level, Polynomial, channels
from ggml_nd.compiler.rules.matching import Attribute, moved, op, rule
from ggml_nd.planner.options import Options
from ggml_nd.shapes.collapse import Factor
from ggml_nd.shapes.dtypes import F32, I32
from ggml_nd.shapes.layout import Axis, Layout
from ggml_nd.shapes.moves import Reshape, Slice
from ggml_nd.shapes.size import Size, exact_divide, is_known, product

_ROUNDING = 6e-7  # of a frequency or an angle that took a few steps in f32, as a share of it
_DRIFT, _TOLERATED = 2.4e-8, 5e-5  # ggml's error for each radian of an angle, and the error that `port` accepts
_MOST_DIGITS = 7


class _Term(NamedTuple):
    """One of the two products that make a channel."""

    x: Element
    table: Element
    coefficient: float


class _Turn(NamedTuple):
    """One pair's rotation. `positions` is (source, axes, offset). Without a source, the offsets are the positions."""

    positions: tuple[Value | None, tuple[Axis, ...], Size]
    frequency: float
    magnitude: float
    n_rows: int = 0  # of a stored table
    table_error: float = 0.0  # how far that lies from the true cosines and sines


def _terms(channel: Polynomial) -> list[_Term]:
    """The channel's two products, in the order of their elements of x in memory. It is empty for any other channel."""
    found = []
    for term, coefficient in channel.items():
        tables = [x for x in term if x.wave or x.source.is_constant or _looked_up(x.source) is not None]
        if len(term) != 2 or len(tables) != 1:
            return []
        (x,) = term - set(tables)
        found.append(_Term(x, tables[0], coefficient))
    if (
        len(found) != 2
        or found[0].x[:2] != found[1].x[:2]
        or not isinstance(gap := found[1].x.offset - found[0].x.offset, int)
    ):
        return []
    return found if gap > 0 else found[::-1]


def _looked_up(rows: Value) -> Any:
    """The data of the constant table that these rows are looked up in, or None."""
    lookup = rows.unmoved
    if not isinstance(lookup.op, ops.Take) or lookup.inputs[0].shape[0] != 1:
        return None
    view = as_view(lookup.inputs[0])
    return array_in(view[0]) if view and view[1] == Layout.dense(view[1].shape) else None


def _column(entry: Element) -> tuple[tuple[Value | None, tuple[Axis, ...], Size], Any] | None:
    """For an element of a stored table: which row each token reads, and the column that it reads from."""
    strides = {factor.stride for axis in entry.rows for factor in axis} - {0}
    if (data := _looked_up(entry.source)) is not None:
        index, width = entry.source.unmoved.inputs[1], product(entry.source.unmoved.shape[2:])
    elif (data := array_in(entry.source)) is not None and len(strides) == 1:
        index, width = None, strides.pop()
    else:
        return None
    row, column = in_rows(entry.offset, width)
    rows = tuple(tuple(Factor(n, exact_divide(step, width)) for n, step in axis) for axis in entry.rows)  # type: ignore[arg-type]
    if not is_known([width, column]) or any(factor.stride is None for axis in rows for factor in axis):
        return None
    return (index, rows, row), data[column::width].astype("f8")


def _stored_turn(a: _Term, b: _Term, c: _Term, d: _Term) -> _Turn | None:
    """Fits a frequency to stored cosines and sines, and checks every row against it."""
    columns = [column for term in (a, b, c, d) if (column := _column(term.table))]
    if len(columns) < 4 or len({(positions, len(data)) for positions, data in columns}) > 1 or len(columns[0][1]) < 2:
        return None
    cos, minus_sin, sin, other_cos = (term.coefficient * data for term, (_, data) in zip((a, b, c, d), columns))
    angles, magnitude = np.unwrap(np.arctan2(sin, cos)), float(cos[0])
    frequency = float(angles[-1]) / (len(angles) - 1)
    wanted = np.arange(len(angles)) * frequency
    gaps = [cos - magnitude * np.cos(wanted), sin - magnitude * np.sin(wanted), cos - other_cos, sin + minus_sin]
    is_fit = magnitude > 0 and (np.abs(gaps) <= _ROUNDING * magnitude * (1 + abs(wanted))).all()
    return _Turn(columns[0][0], frequency, magnitude, len(cos), np.abs(gaps).max() / magnitude) if is_fit else None


def _loses_accuracy(turns: Sequence[_Turn]) -> bool:
    """Whether a long table that was computed in f64 is much more exact than ggml's angles in f32."""
    drift = _DRIFT * max(abs(turn.frequency) * turn.n_rows for turn in turns)
    return drift > max(_TOLERATED, 16 * max(turn.table_error for turn in turns))


def _turn(first: Sequence[_Term], second: Sequence[_Term]) -> _Turn | None:
    """The turn of two channels, if the first is `x * cos - y * sin` and the second `x * sin + y * cos`."""
    if not first or [term.x for term in first] != [term.x for term in second]:
        return None
    a, b, c, d = *first, *second
    if not a.table.wave:
        return _stored_turn(a, b, c, d)
    cos, sin = (a.table._replace(wave=wave) for wave in ("cos", "sin"))
    is_turn = [term.table for term in (a, b, c, d)] == [cos, sin, sin, cos] and a.coefficient == d.coefficient > 0
    if not is_turn or b.coefficient != -c.coefficient or abs(c.coefficient) != a.coefficient:
        return None
    return _Turn(cos[:3], cos.frequency * math.copysign(1, c.coefficient), a.coefficient)


def _positions(source: Value | None, rows: tuple[Axis, ...], offset: Size) -> Value | None:
    if source is None:
        end = offset + sum((size - 1) * stride for axis in rows for size, stride in axis) + 1
        source = ops.arange(end)
    found = strided(source, Layout(rows, offset)) if is_whole(source, reads_constants=True) else None
    return found and ops.cast(unexpanded(found), I32)


def _channel_axes(offsets: Sequence[int]) -> Iterator[Axis]:
    """The ways in which these offsets may be one axis: evenly spaced, or with neighbours and halves exchanged."""
    half = len(offsets) // 2
    yield (Factor(2 * half, offsets[1]),)
    yield (Factor(2, offsets[half]), Factor(half, offsets[1]))
    yield (Factor(half, offsets[2 % len(offsets)]), Factor(2, offsets[1]))


def _operand(elements: Sequence[Element]) -> Value | None:
    """The tensor whose channels are these elements."""
    source, rows, start = elements[0][:3]
    offsets = [x.offset - start for x in elements]
    if any(x[:2] != (source, rows) for x in elements) or not is_known(offsets):
        return None
    for axis in _channel_axes(offsets):  # type: ignore[arg-type]
        if offsets_of(axis).tolist() == offsets:
            return strided(source, Layout.of([*rows, axis], start))
    return None


def _round(number: float, is_right: Any) -> float | None:
    """Rounds the number to the fewest digits that `is_right` accepts."""
    return next(filter(is_right, (float(f"{number:.{digits}e}") for digits in range(_MOST_DIGITS))), None)


def _base_and_scale(frequencies: Any) -> tuple[float, float] | None:
    """ggml's own two numbers, if they give these frequencies."""
    exponents = -np.arange(len(frequencies)) / len(frequencies)
    if len(frequencies) < 2 or not (frequencies > 0).all():
        return None
    scale = _round(frequencies[0], lambda scale: math.isclose(scale, frequencies[0], rel_tol=_ROUNDING)) or 1.0
    guess = (frequencies[-1] / scale) ** (1 / exponents[-1])
    base = _round(guess, lambda base: np.allclose(scale * base**exponents, frequencies, _ROUNDING, 0))
    return (base, scale) if base else None


@functools.lru_cache(maxsize=16)
def _factors(frequencies: tuple[float, ...]) -> Value:
    """With a base of 1, each factor is the reciprocal of its frequency. All layers get the same constant."""
    data = np.array([1 / (frequency or 1e-30) for frequency in frequencies], "f4")
    return ops.leaf_value(ops.Constant(Source("rope_factors", data.dtype, data)), data.shape, F32)


def _with_one_source(terms: list[list[_Term]]) -> list[list[_Term]]:
    """Positions that the model computes twice, for the cosines and for the sines, become one value."""
    sources = list(dict.fromkeys(term.table.source for own in terms for term in own))
    merged = dict(zip(sources, without_common_subexpressions(sources))) if len(sources) > 1 else {}

    def changed(term: _Term) -> _Term:
        return term._replace(table=term.table._replace(source=merged.get(term.table.source, term.table.source)))

    return [list(map(changed, own)) for own in terms]


def _recognised(value: Value, axis: int) -> Value | None:
    terms = _with_one_source([_terms(channel) for channel in channels(value, axis, Level.SUM) or ()])
    half = len(terms) // 2
    if not half or len(terms) % 2 or not all(terms):
        return None
    is_by_halves = terms[0][0].x != terms[1][0].x
    pairs = list(zip(terms[:half], terms[half:]) if is_by_halves else zip(terms[::2], terms[1::2]))
    turns = [turn for pair in pairs if (turn := _turn(*pair))]
    if len(turns) < half or len({turn.positions for turn in turns}) > 1 or _loses_accuracy(turns):
        return None
    sides = [[first[side].x for first, _ in pairs] for side in (0, 1)]
    x = _operand([*sides[0], *sides[1]] if is_by_halves else [element for pair in zip(*sides) for element in pair])
    positions, frequencies = _positions(*turns[0].positions), np.array([turn.frequency for turn in turns])
    magnitude = _round(turns[0].magnitude, lambda own: np.allclose(own, [t.magnitude for t in turns], _ROUNDING, 0))
    if not x or not positions or not magnitude or x.dtype != F32:
        return None
    numbers = _base_and_scale(frequencies)
    factors = [] if numbers else [_factors(tuple(frequencies.tolist()))]
    turned = Value(
        ops.Rope(2 * half, is_by_halves, *(numbers or (1.0, 1.0)), magnitude), [x, positions, *factors], x.shape
    )
    return turned.moved(Reshape(value.shape))


def _rotation(value: Value) -> Value | None:
    """The channels are the last axis, or the last two where the pairs have an axis of their own."""
    axes = [value.ndim - 1] if value.ndim > 1 and value.shape[-1] != 2 else []
    axes += [value.ndim - 2] if value.ndim > 2 and 2 in value.shape[-2:] else []
    return next(filter(None, (_recognised(value, axis) for axis in axes)), None)


def _with_unturned(turned: Value, rest: Value) -> Value | None:
    """One call for a head of which only the first channels turn."""
    rope, moves = behind_moves(turned)
    is_in_place = rope.shape == turned.shape and all(isinstance(move, Reshape) for move in moves)
    if not isinstance(rope.op, ops.Rope) or not is_in_place or not isinstance(rest.shape[-1], int):
        return None
    front, back, width = as_view(rope.inputs[0]), as_view(rest), rope.shape[-1] + rest.shape[-1]
    if not front or not back or front[0] is not back[0] or rest.shape[-1] % 2:
        return None
    whole = Layout((*front[1].axes[:-1], (Factor(width, 1),)), front[1].offset)
    cuts = (Slice(rope.ndim - 1, 0, rope.shape[-1], 1), Slice(rope.ndim - 1, rope.shape[-1], rest.shape[-1], 1))
    x = strided(front[0], whole) if [whole.moved(cut) for cut in cuts] == [front[1], back[1]] else None
    return x and Value(rope.op, [x, *rope.inputs[1:]], x.shape)


weighted = moved(op(ops.Binary, name="mul"))
any_sum = moved(op(ops.Binary, name="add") | op(ops.Binary, name="sub"))


@rule(op(ops.Binary, weighted, weighted, name="add") | op(ops.Binary, weighted, weighted, name="sub"))
def rope_of_sums(value: Value, options: Options) -> Value | None:
    return _rotation(value) if options.reads_constants and not value.is_constant else None


@rule(op(ops.Concat, axis=Attribute("axis")))
def rope_of_parts(value: Value, axis: int, options: Options) -> Value | None:
    """Halves or neighbours that are turned apart and then joined, and a rotation that is joined with what stays."""
    *parts, rest = value.inputs
    if not options.reads_constants or value.is_constant or not parts:
        return None
    is_sum = any(any_sum.matches(parts[0], (), {"value": value}))
    if is_sum and (found := _rotation(value)):
        return found
    if axis != value.ndim - 1:
        return None
    turned = _rotation(ops.concat(parts, value.ndim - 1)) if is_sum and len(parts) > 1 else parts[0]
    return _with_unturned(turned, rest) if turned and turned.shape[-1] + rest.shape[-1] == value.shape[-1] else None
