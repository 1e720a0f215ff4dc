"""Finds the masks that depend only on `column - row`, such as causal and sliding ones, whatever ops make them."""

from __future__ import annotations

import bisect
import weakref
from typing import Any, NamedTuple

import numpy as np

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Source, Value
from ggml_nd.compiler.ir.views import Moves, array_in, behind_moves, in_rows, layout_after
from ggml_nd.shapes.dtypes import EXACT_LIMIT, F32
from ggml_nd.shapes.layout import Layout
from ggml_nd.shapes.reals import Number, as_ratio
from ggml_nd.shapes.size import Shape, Size, exact_divide, is_known, is_nonnegative, numbers

_DEEPEST = 24  # ops below the mask
_UNARY: dict[str, Any] = {"step": lambda x: x > 0, "abs": np.abs, "neg": np.negative, "log": np.log, "sgn": np.sign}
_BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply}


class _Slope(NamedTuple):
    """`per_row * row + per_column * column + halves / 2`."""

    per_row: int
    per_column: int
    halves: Size


class _Stairs(NamedTuple):
    """A function of `column - row`, which goes on to its next level at each of the rising `edges`."""

    edges: Shape
    levels: tuple[float, ...]


class Diagonals(NamedTuple):
    """A matrix with one number where `column - row` lies from `first` to `last`, and another elsewhere."""

    first: Size | None  # None for no bound
    last: Size | None
    inside: float
    outside: float

    def meets_every_row(self, n_rows: Size, n_columns: Size) -> bool:
        """Whether the band holds the main diagonal, or the one that ends in the last row and column."""

        def holds(diagonal: Size) -> bool:
            return all(gap is None or is_nonnegative(gap) for gap in self._gaps(diagonal))

        past = n_columns - n_rows
        return (self.first is None and holds(0)) or (is_nonnegative(past) and (holds(0) or holds(past)))

    def _gaps(self, diagonal: Size) -> tuple[Size | None, Size | None]:
        return (
            None if self.first is None else diagonal - self.first,
            None if self.last is None else self.last - diagonal,
        )


def on_numbers(value: Value, operands: list[Any]) -> Any:
    """The result of one of the elementwise ops that masks are made of, on f32 arrays. None for any other op."""
    with np.errstate(all="ignore"):
        match value.op:
            case ops.Unary(name) if name in _UNARY:
                return np.asarray(_UNARY[name](*operands), "f4")
            case ops.Binary(name) if name in _BINARY:
                return _BINARY[name](*operands)
            case ops.Affine(float(scale), float(bias)):
                return operands[0] * np.float32(scale) + np.float32(bias)
            case ops.Hiding():
                return np.log(operands[0])
            case ops.Where():
                return np.where(*operands)
            case ops.Exact():
                return operands[0]
    return None


def _tidy(edges: Shape, levels: Any) -> _Stairs:
    kept = [at for at in range(len(edges)) if levels[at] != levels[at + 1]]
    return _Stairs(tuple(edges[at] for at in kept), tuple(float(levels[at]) for at in (0, *(at + 1 for at in kept))))


def _combined(value: Value, parts: list[_Stairs]) -> _Stairs | None:
    edges = list(dict.fromkeys(edge for part in parts for edge in part.edges))
    if not is_known(gaps := [edge - edges[0] for edge in edges]):
        return None
    starts = sorted(numbers(gaps))
    own = [numbers(edge - edges[0] for edge in part.edges) for part in parts]
    places = [[0, *(bisect.bisect(steps, start) for start in starts)] for steps in own]
    levels = on_numbers(value, [np.array(part.levels, "f4")[at] for part, at in zip(parts, places)])
    return None if levels is None else _tidy(tuple(edges[0] + start for start in starts), levels)


def _in_halves(number: Number) -> Size | None:
    ratio = as_ratio(number, EXACT_LIMIT)
    return ratio and exact_divide(2 * ratio[0], ratio[1])


def _as_slope(part: _Slope | _Stairs) -> _Slope | None:
    if isinstance(part, _Slope):
        return part
    return None if part.edges or (halves := _in_halves(part.levels[0])) is None else _Slope(0, 0, halves)


def _sloped(value: Value, parts: list[_Slope]) -> _Slope | _Stairs | None:
    x = parts[0]
    match value.op:
        case ops.Exact():
            return x
        case ops.Unary("neg"):
            return _Slope(-x.per_row, -x.per_column, -x.halves)
        case ops.Affine(1.0 | -1.0 as scale, bias) if (halves := _in_halves(bias)) is not None:
            sign = 1 if scale == 1 else -1
            return _Slope(sign * x.per_row, sign * x.per_column, sign * x.halves + halves)
        case ops.Binary("add" | "sub" as name):
            y, sign = parts[1], 1 if name == "add" else -1
            return _Slope(x.per_row + sign * y.per_row, x.per_column + sign * y.per_column, x.halves + sign * y.halves)
        case ops.Unary("step") if (x.per_row, x.per_column) == (-1, 1):
            return _Stairs((-x.halves // 2 + 1,), (0.0, 1.0))
        case ops.Unary("step") if (x.per_row, x.per_column) == (1, -1):
            return _Stairs(((x.halves + 1) // 2,), (1.0, 0.0))
    return None


_of_tables = weakref.WeakKeyDictionary[Source, _Stairs | None]()


def _of_table(table: Value) -> _Stairs | None:
    if table.source not in _of_tables:
        rows = array_in(table).reshape(-1, table.shape[-1])
        line = np.concatenate([rows[:0:-1, 0], rows[0]])
        is_banded = np.count_nonzero(line[1:] != line[:-1]) <= 2 and np.array_equal(rows[1:, 1:], rows[:-1, :-1])
        _of_tables[table.source] = _tidy(tuple(range(2 - len(rows), rows.shape[1])), line) if is_banded else None
    return _of_tables[table.source]


def _of_leaf(leaf: Value, moves: Moves, reads_constants: bool) -> _Slope | _Stairs | None:
    if isinstance(leaf.op, ops.Full):
        number = leaf.op.number
        if isinstance(number, float):
            return _Stairs((), (number,))
        return None if (halves := _in_halves(number)) is None else _Slope(0, 0, halves)
    layout = layout_after(Layout.dense(leaf.shape), moves)
    if not layout or any(len(axis) > 1 for axis in layout.axes):
        return None
    *outer, per_row, per_column = (axis[0].stride if axis else 0 for axis in layout.axes)
    if any(stride != 0 for stride in outer) or not isinstance(per_row, int) or not isinstance(per_column, int):
        return None
    if isinstance(leaf.op, ops.Arange):
        return _Slope(per_row, per_column, 2 * layout.offset)
    if leaf.ndim < 2 or (per_row, per_column) != (leaf.shape[-1], 1):
        return None
    if isinstance(leaf.op, ops.Band):
        outside = (float(leaf.op.first == -leaf.shape[0]), float(leaf.op.last == leaf.shape[1]))  # 1 without a bound
        stairs: _Stairs | None = _tidy((leaf.op.first, leaf.op.last + 1), (outside[0], 1.0, outside[1]))
    else:
        stairs = _of_table(leaf) if reads_constants and array_in(leaf) is not None else None
    row, column = in_rows(layout.offset, per_row)
    is_one_row = not isinstance(end := column + layout.shape[-1] - per_row, int) or end <= 0
    if stairs is None or not is_one_row or (column != 0 and not isinstance(column, int)):
        return None
    return stairs._replace(edges=tuple(edge + row - column for edge in stairs.edges))


def _function_of(value: Value, moves: Moves, reads_constants: bool, depth: int) -> _Slope | _Stairs | None:
    value, moves = behind_moves(value, moves)
    if not value.inputs:
        return _of_leaf(value, moves, reads_constants)
    if not depth or not value.op.is_elementwise or value.dtype != F32:
        return None
    parts = []
    for x in value.inputs:
        if (part := _function_of(x, moves, reads_constants, depth - 1)) is None:
            return None
        parts.append(part)
    if len(stairs := [part for part in parts if isinstance(part, _Stairs)]) == len(parts):
        return _combined(value, stairs)
    slopes = [slope for slope in map(_as_slope, parts) if slope]
    return _sloped(value, slopes) if len(slopes) == len(parts) else None


def diagonals_of(mask: Value, reads_constants: bool, lowest: float = -np.inf) -> Diagonals | None:
    """The band in the last two axes, if all matrices of the mask are alike and have one.

    Every number below `lowest` counts as that.
    """
    if not mask.is_constant or mask.ndim < 2 or 0 in mask.shape:
        return None
    found = _function_of(mask, (), reads_constants, _DEEPEST)
    match _tidy(found.edges, np.maximum(found.levels, lowest)) if isinstance(found, _Stairs) else None:
        case _Stairs([], [level]):
            return Diagonals(None, None, level, level)
        case _Stairs([edge], [before, after]):
            return Diagonals(None, edge - 1, before, after) if before > after else Diagonals(edge, None, after, before)
        case _Stairs([first, end], [before, inside, after]) if before == after:
            return Diagonals(first, end - 1, inside, before)
    return None
