"""The op that loops over the steps of an LSTM or a GRU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ggml_nd.calls.builders import call
from ggml_nd.compiler.ir.intervals import FINITE, Interval, Nan, nan_among
from ggml_nd.compiler.ir.value import Op, RangeAnalysis, Site, Value
from ggml_nd.planner.placed import Placed


@dataclass(frozen=True)
class Recurrence(Op):
    name: str  # of its helper
    is_foldable = False

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        return FINITE._replace(nan=Nan.POSSIBLE if any(x.infinities for x in operands) else nan_among(operands))

    def lowered(self, site: Site) -> Placed:
        return Placed.whole(call(self.name, [site.space.dense(x) for x in site.operands]), site.value.shape)


def recurrence(name: str, gates: Value, weight: Value, h: Value, other: Value) -> Value:
    """`gates` is (steps, batch, size). `other` is a GRU's bias, or an LSTM's c, whose last value ends the result."""
    return Value(Recurrence(name), [gates, weight, h, other], (gates.shape[0] + (name == "lstm_steps"), *h.shape))
