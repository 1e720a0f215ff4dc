"""The ops that work along axes: norms, running sums, softmax and reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ggml_nd.compiler.ir.intervals import FINITE, UNIT, Interval, Nan, nan_after_subtracting, nan_among, summed, union
from ggml_nd.compiler.ir.ops.elementwise import affine, binary, broadcast
from ggml_nd.compiler.ir.ops.guards import Likeliest, nan_marks, unless_nan
from ggml_nd.compiler.ir.value import Ends, Op, RangeAnalysis, Site, Value, assume
from ggml_nd.compiler.lowering import row_calls
from ggml_nd.errors import GgmlNdError
from ggml_nd.planner.placed import Placed
from ggml_nd.shapes.reals import Number
from ggml_nd.shapes.size import is_nonnegative, product


@dataclass(frozen=True)
class Normalize(Op):
    """One of ggml's norms, along the last axis."""

    name: str  # norm, rms_norm or l2_norm
    eps: float
    is_spread: bool = False  # whether the rows are known to vary, so that their mean does not drown their variance

    has_own_memory = True

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        return FINITE.with_nan(nan_after_subtracting(operands) if self.eps > 0 else Nan.POSSIBLE)

    def lowered(self, site: Site) -> Placed:
        return row_calls.norm(site.space, site.operands[0], self.name, self.eps, self.is_spread)


def normalize(name: str, x: Value, eps: float) -> Value:
    return Value(Normalize(name, eps), [x], x.shape)


@dataclass(frozen=True)
class Cumsum(Op):
    """Running sums along the last axis."""

    has_own_memory = True

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        return summed(operands[0], union(UNIT, analysis.of_number(value.shape[-1])))

    def ends(self, value: Value, operands: Sequence[Ends]) -> Ends | None:
        low, high = operands[0]
        return (low, low * value.shape[-1]) if low == high and is_nonnegative(low) else None

    def lowered(self, site: Site) -> Placed:
        return row_calls.cumsum(site.space, site.operands[0])


def cumsum(x: Value) -> Value:
    return Value(Cumsum(), [x], x.shape)


@dataclass(frozen=True)
class Softmax(Op):
    """The softmax of `x * scale + mask` along the last axis. The mask is an optional second operand."""

    scale: Number

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        if any(math.inf in x.infinities for x in operands):
            return UNIT.with_nan(Nan.POSSIBLE)
        may_hide_row = any(analysis.of_first_column(x).infinities for x in value.inputs)
        return UNIT.with_nan(max(nan_among(operands), Nan.FROM_HIDDEN_ROW if may_hide_row else Nan.NEVER))

    def lowered(self, site: Site) -> Placed:
        x, *mask = site.operands
        return row_calls.softmax(site.space, x, self.scale, mask[0] if mask else None)


def softmax(x: Value, scale: Number = 1.0, mask: Value | None = None) -> Value:
    operands = [x] if mask is None else broadcast(x, mask)
    return Value(Softmax(scale), operands, operands[0].shape)


@dataclass(frozen=True)
class Reduce(Op):
    name: str  # sum_rows, mean or max
    axes: tuple[int, ...]  # none is empty, and the result lacks them

    has_own_memory = True

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        (x,) = value.inputs
        if isinstance(x.op, Likeliest) and (self.name, self.axes) == ("sum_rows", (x.ndim - 1,)):
            return operands[0]._replace(low=0.5 / analysis.of_number(x.op.count).high, high=2.0)
        if self.name == "sum_rows":
            return summed(operands[0], analysis.of_number(product(value.inputs[0].shape[axis] for axis in self.axes)))
        return operands[0] if self.name == "max" else summed(operands[0], UNIT)

    def lowered(self, site: Site) -> Placed:
        return row_calls.reduce(site.space, site.operands[0], self.name, self.axes)


def reduce(name: str, x: Value, axes: Sequence[int]) -> Value:
    return Value(Reduce(name, tuple(axes)), [x], [size for axis, size in enumerate(x.shape) if axis not in axes])


def largest(x: Value, axes: Sequence[int], sign: float = 1.0) -> Value:
    """The maximum along the axes, or with a sign of -1 the minimum. It is NaN if one of the elements is.

    ggml's max pool starts at the lowest finite number, and so never gives minus infinity. Halving the input and
    doubling the result restores that.
    """
    assumptions = assume(x)
    if not all(assumptions.nonzero(x.shape[axis]) for axis in axes):
        raise GgmlNdError("an empty axis has no extreme")
    if not axes:
        return x
    x = x._moved(assumptions)
    plain = affine(reduce("max", affine(x, sign / 2), axes), sign * 2)
    return unless_nan(x, plain, binary("add", plain, reduce("sum_rows", nan_marks(x), axes)))
