"""Guards: ops that get a cheap form or a careful one, by what range analysis finds of their operands."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ggml_nd.calls.builders import call
from ggml_nd.calls.node import EXACT
from ggml_nd.compiler.ir.intervals import HIDING, HUGE, ZERO, Interval, Nan, union
from ggml_nd.compiler.ir.ops.elementwise import INTEGER_ENDS, affine, binary, broadcast, clamp, each
from ggml_nd.compiler.ir.ops.leaves import fill_of
from ggml_nd.compiler.ir.value import Ends, Op, RangeAnalysis, Site, Value
from ggml_nd.compiler.lowering import arithmetic_calls
from ggml_nd.planner.placed import Placed
from ggml_nd.shapes.dtypes import EXACT_LIMIT
from ggml_nd.shapes.size import Size


@dataclass(frozen=True)
class Guard(Op):
    """The base of the ops that check or repair values, and that range analysis removes where it can.

    By default, one is only a hint to the analysis, and is replaced by its last operand afterwards.
    """

    is_elementwise = True

    def is_in_question(self, value: Value) -> bool:
        return True

    def is_needed(self, value: Value, analysis: RangeAnalysis) -> bool:
        return False

    def is_needed_for_any_input(self, value: Value, analysis: RangeAnalysis) -> bool:
        """Whether it stays even if the caller tests that the inputs are finite."""
        return False

    def settled(self, value: Value, is_needed: bool) -> Value:
        return value if is_needed else value.inputs[-1]


@dataclass(frozen=True)
class Exact(Guard):
    """A whole number, which a run refuses where f32 may have rounded it."""

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        return Interval(max(operands[0].low, 1 - EXACT_LIMIT), min(operands[0].high, EXACT_LIMIT - 1))

    def ends(self, value: Value, operands: Sequence[Ends]) -> Ends | None:
        return operands[0]

    def is_needed(self, value: Value, analysis: RangeAnalysis) -> bool:
        x = analysis[value.inputs[0]]
        return not x.is_finite or max(-x.low, x.high) >= EXACT_LIMIT

    def lowered(self, site: Site) -> Placed:
        (x,) = site.operands
        if not x.node.is_computed or x.node.note:  # the note needs a node of its own
            return arithmetic_calls.map_elements(site.space, x, lambda node: call("dup", [node], note=EXACT))
        return replace(x, node=replace(x.node, note=EXACT))


def exact(x: Value) -> Value:
    return Value(Exact(), [x], x.shape)


def truncated(x: Value) -> Value:
    """A conversion to integers. The clamp keeps it finite, as `where` expects of whole numbers, also for log(0)."""
    return exact(each("trunc", clamp(x, *INTEGER_ENDS)))


@dataclass(frozen=True)
class Finite(Guard):
    """Tells range analysis what it cannot see: that no infinity or NaN of the operand reaches a result."""

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        (x,) = operands
        return Interval(x.low, x.high, reach=x.reach) if x.low <= x.high else ZERO


def finite(x: Value) -> Value:
    return Value(Finite(), [x], x.shape)


@dataclass(frozen=True)
class WithRangeOf(Guard):
    """The second operand. Range analysis gives it the interval of the first, an estimate that is easier to analyse."""

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        return operands[0]


def with_range_of(estimate: Value, x: Value) -> Value:
    return Value(WithRangeOf(), [estimate, x], x.shape)


@dataclass(frozen=True)
class Likeliest(Guard):
    """Tells range analysis that each row holds the largest of `count` probabilities, and so has a sum above 0."""

    count: Size

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        return operands[0]


def likeliest(x: Value, count: Size) -> Value:
    return Value(Likeliest(count), [x], x.shape, x.dtype)


@dataclass(frozen=True)
class UnlessNan(Guard):
    """A plain and a careful form of one result. The plain one is right unless the first operand holds NaN."""

    minds_infinity: bool  # whether an infinity makes the plain form wrong too

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        x, plain, careful = operands
        return plain if x.is_finite else union(plain, careful._replace(nan=x.nan))

    def is_needed(self, value: Value, analysis: RangeAnalysis) -> bool:
        x = analysis[value.inputs[0]]
        return bool(x.nan or (self.minds_infinity and x.infinities))

    def settled(self, value: Value, is_needed: bool) -> Value:
        return value.inputs[2 if is_needed else 1]


def unless_nan(x: Value, plain: Value, careful: Value, minds_infinity: bool = False) -> Value:
    return Value(UnlessNan(minds_infinity), [x, plain, careful], plain.shape)


def nan_marks(x: Value) -> Value:
    """A tensor that is NaN where x is, and 0 elsewhere. The sigmoid keeps an infinity from giving NaN too."""
    return affine(each("sigmoid", x), 0.0)


def keeping_nan(plain: Value) -> Value:
    """Wraps an elementwise op that ggml lets turn NaN into a number, such as relu or clamp."""
    (x,) = plain.inputs
    return unless_nan(x, plain, binary("add", plain, nan_marks(x)))


def hiding_fill(value: Value) -> float | None:
    """The number in a fill that is low enough to hide any ordinary score from a softmax."""
    return number if isinstance(number := fill_of(value), float) and number <= -HIDING else None


@dataclass(frozen=True)
class Where(Guard):
    """A choice by a condition of 0 or 1. Before a softmax, the cheap form adds a hiding fill as a mask."""

    must_choose: bool = False  # whether adding the fill would give another result

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        condition, a, b = operands
        return union(a, b) if condition.low != condition.high else a if condition.low else b

    def is_in_question(self, value: Value) -> bool:
        return any(map(hiding_fill, value.inputs[1:]))

    def is_needed(self, value: Value, analysis: RangeAnalysis) -> bool:
        is_below_fill = any(-math.inf in analysis[x].infinities for x in _beside_finite_fill(value))
        return is_below_fill or analysis[value].nan == Nan.POSSIBLE or math.inf in analysis[value].infinities

    def is_needed_for_any_input(self, value: Value, analysis: RangeAnalysis) -> bool:
        return any(analysis[x].reach >= HUGE for x in _beside_finite_fill(value))

    def settled(self, value: Value, is_needed: bool) -> Value:
        return value.remade(value.inputs, op=Where(must_choose=True)) if is_needed else value

    def lowered(self, site: Site) -> Placed:
        return Placed.whole(call("where", list(map(site.space.dense, site.operands))), site.value.shape)


def _beside_finite_fill(chosen: Value) -> list[Value]:
    """The scores that a `where` replaces with a finite fill. Adding the fill does the same only to ordinary scores."""
    return [x for x, fill in itertools.permutations(chosen.inputs[1:]) if math.isfinite(hiding_fill(fill) or math.inf)]


def where(condition: Value, a: Value, b: Value) -> Value:
    """Takes `a` where the condition is 1, and `b` where it is 0.

    An infinity or NaN that is not chosen has no effect.
    """
    operands = broadcast(condition, a, b)
    return Value(Where(), operands, operands[0].shape)
