"""The ops that read and write what a model keeps between calls. The first operand of each is a `StateRead`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ggml_nd.calls.state import StateTensor
from ggml_nd.compiler.ir.intervals import Interval, union
from ggml_nd.compiler.ir.value import Leaf, Op, RangeAnalysis, Site, Value
from ggml_nd.compiler.lowering import state_calls
from ggml_nd.planner.placed import Placed
from ggml_nd.shapes.size import Size


@dataclass(frozen=True)
class StateRead(Leaf):
    """The memory of one tensor of the state. Like a constant, it belongs to the module that names it."""

    tensor: StateTensor

    is_run_time = True


@dataclass(frozen=True)
class Read(Op):
    """The tensor as it was before the call."""

    axis: int | None  # along which it grows, if it is a cache

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        return operands[0]

    def lowered(self, site: Site) -> Placed:
        return state_calls.read(site.space, site.operands[0].node, site.value.shape, self.axis)


@dataclass(frozen=True)
class Append(Op):
    """A cache with new rows, which are written in place at the i32 cells of the last operand."""

    axis: int

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        return union(*operands[:2])

    def lowered(self, site: Site) -> Placed:
        cache, rows, cells = site.operands
        return state_calls.append(site.space, cache.node, rows, cells, site.value.shape, self.axis)


@dataclass(frozen=True)
class Keep(Op):
    """Replaces the tensor with the second operand when the call ends."""

    axis: int | None
    start: Size = 0  # the rows of a cache before this stay

    @property
    def is_effect(self) -> bool:
        return True

    def lowered(self, site: Site) -> Placed:
        return state_calls.keep(site.space, site.operands[0].node, site.operands[1], self.axis, self.start)
