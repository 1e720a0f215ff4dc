"""The ops that join, pad, roll and look up elements, and compute none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ggml_nd.compiler.ir.intervals import ZERO, Interval, union
from ggml_nd.compiler.ir.ops.leaves import full
from ggml_nd.compiler.ir.value import Ends, Op, RangeAnalysis, Site, Value, assume
from ggml_nd.compiler.lowering import arithmetic_calls, join_calls
from ggml_nd.errors import GgmlNdError
from ggml_nd.planner.placed import Placed
from ggml_nd.shapes.dtypes import F32
from ggml_nd.shapes.orders import checked_shape, replaced
from ggml_nd.shapes.size import Shape, Size


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        return union(*operands)

    def lowered(self, site: Site) -> Placed:
        return join_calls.concat_in_order(site.space, site.operands, self.axis)


def concat(parts: Sequence[Value], axis: int) -> Value:
    """The parts share one type, which may be any that is not quantized."""
    first, assumptions = parts[0], assume(*parts)
    for part in parts:
        sizes = [pair for index, pair in enumerate(zip(first.shape, part.shape)) if index != axis]
        if part.ndim != first.ndim or not all(assumptions.equal(m, n) for m, n in sizes):
            raise GgmlNdError(f"they may differ only in axis {axis}")
    if first.dtype.quantized and sum(part.shape[axis] != 0 for part in parts) > 1:
        raise GgmlNdError(f"ggml cannot join quantized tensors on every version: {first.dtype.name}")
    shape = checked_shape(replaced(first.shape, axis, sum(part.shape[axis] for part in parts)))
    return Value(Concat(axis), parts, shape, first.dtype, assumptions.facts)


@dataclass(frozen=True)
class Pad(Op):
    amounts: tuple[tuple[Size, Size], ...]  # of zeros, before and after each axis

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        return union(operands[0], ZERO)

    def lowered(self, site: Site) -> Placed:
        return join_calls.pad_in_order(site.space, site.operands[0], self.amounts)


def pad(x: Value, amounts: Sequence[tuple[Size, Size]]) -> Value:
    assumptions = assume(x)
    widths = tuple((before, after) for before, after in map(assumptions.extents, amounts))
    shape = checked_shape(size + sum(pair) for size, pair in zip(x.shape, widths))
    if shape == x.shape or 0 in x.shape:
        return x if shape == x.shape else full(0.0, shape)
    return Value(Pad(widths), [x], shape, F32, assumptions.facts)


@dataclass(frozen=True)
class Roll(Op):
    shifts: Shape  # one for each axis

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        return operands[0]

    def ends(self, value: Value, operands: Sequence[Ends]) -> Ends | None:
        return operands[0]

    def lowered(self, site: Site) -> Placed:
        return join_calls.roll(site.space, site.operands[0], self.shifts)


def roll(x: Value, shifts: Sequence[Size]) -> Value:
    if x.dtype.quantized:
        raise GgmlNdError(f"ggml cannot join quantized tensors on every version: {x.dtype.name}")
    return Value(Roll(tuple(shifts)), [x], x.shape, x.dtype)


@dataclass(frozen=True)
class Take(Op):
    is_checked: bool  # whether the index comes from the user, and so may lie outside the table

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        return operands[0]

    def lowered(self, site: Site) -> Placed:
        table, index = site.operands
        return arithmetic_calls.cast(
            site.space, join_calls.take(site.space, table, index, self.is_checked), site.value.dtype
        )


def take(table: Value, index: Value, is_checked: bool = False) -> Value:
    """The rows of a table (batch, n, ...) that an i32 index (batch, m) names. The table is float, i32 or quantized."""
    dtype = F32 if table.dtype.quantized else table.dtype
    return Value(Take(is_checked), [table, index], (*index.shape, *table.shape[2:]), dtype)


@dataclass(frozen=True)
class WithRows(Op):
    has_own_memory = True

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        return union(*operands[:2])

    def lowered(self, site: Site) -> Placed:
        return join_calls.with_rows(site.space, *site.operands)


def with_rows(table: Value, rows: Value, index: Value) -> Value:
    """The table (batch, n, ...) with the rows (batch, m, ...) at an i32 index (batch, m), which must lie within it."""
    return Value(WithRows(), [table, rows, index], table.shape)
