"""A call to any function of ggml.h, which the user spells out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ggml_nd.calls.builders import call
from ggml_nd.calls.node import CHECKED_INDEX, LOOKUPS
from ggml_nd.compiler.ir.intervals import ANYTHING, Interval, around, sum_of_products
from ggml_nd.compiler.ir.value import Op, RangeAnalysis, Site, Value, assume
from ggml_nd.planner.placed import Placed
from ggml_nd.shapes.dtypes import DType
from ggml_nd.shapes.orders import stored_ne
from ggml_nd.shapes.size import Shape


@dataclass(frozen=True)
class Foreign(Op):
    function: str
    types: tuple[str, ...]  # the C types of its parameters, after the context
    arguments: tuple[Any, ...]  # an `Operand` stands for each tensor
    is_strided: bool  # whether its result needs a copy to be contiguous

    is_foldable = False

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        if self.function == "ggml_argsort":
            return around([0, analysis.of_number(value.shape[-1]).high - 1])
        return sum_of_products(operands[0], operands[1]) if self.function == "ggml_mul_mat_id" else ANYTHING

    def lowered(self, site: Site) -> Placed:
        value, sources = site.value, [site.space.dense(x) for x in site.operands]
        if self.function == "ggml_clamp":  # it overwrites its operand through ggml 0.21
            sources = [call("cont", sources)]
        spelled, note = (self.function, self.types, self.arguments), CHECKED_INDEX * (self.function in LOOKUPS)
        node = call("foreign", sources, *spelled, value.dtype, stored_ne(value.shape), note=note)
        return Placed.whole(call("cont", [node]) if self.is_strided else node, value.shape)


def foreign(op: Foreign, operands: Sequence[Value], shape: Shape, dtype: DType) -> Value:
    """ggml gets each operand with its three innermost axes in ne[0..2], and the rest merged in ne[3]."""
    assumptions = assume(*operands)
    return Value(op, operands, assumptions.extents(shape), dtype, assumptions.facts)
