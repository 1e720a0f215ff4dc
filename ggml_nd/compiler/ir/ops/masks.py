"""The ops that make the masks of attention."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ggml_nd.calls import attention_helpers
from ggml_nd.calls.builders import call
from ggml_nd.calls.node import Node
from ggml_nd.compiler.ir.intervals import UNIT, Interval, applied
from ggml_nd.compiler.ir.ops.elementwise import Affine, Elementwise, affine
from ggml_nd.compiler.ir.value import Op, RangeAnalysis, Site, Value
from ggml_nd.planner.placed import Placed
from ggml_nd.shapes.conditions import Assumptions
from ggml_nd.shapes.dtypes import EXACT_LIMIT, F16, F32, DType
from ggml_nd.shapes.size import Shape, Size


@dataclass(frozen=True)
class Band(Op):
    """A matrix that is 1 where `column - row` lies from `first` to `last`, and 0 elsewhere."""

    first: Size
    last: Size
    has_own_memory = True

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        return UNIT

    def lowered(self, site: Site) -> Placed:
        site.space.require_at_most(sum(site.value.shape), EXACT_LIMIT // 4)  # it computes on halves
        return Placed.whole(call("band", [], *site.value.shape[::-1], self.first, self.last), site.value.shape)


def band(shape: Shape, first: Size | None, last: Size | None) -> Value:
    """None stands for no bound."""
    op = Band(-shape[0] if first is None else first, shape[1] if last is None else last)
    return Value(op, (), shape, F32, Assumptions().facts)


@dataclass(frozen=True)
class Hiding(Elementwise):
    """Turns a truth into a mask to add: 0 where it holds, and minus infinity elsewhere."""

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        found = applied(np.log, operands[0])
        return found._replace(low=0.0, high=0.0) if operands[0].high > 0 else found

    def calls(self, site: Site, x: Node) -> Node:
        return call("log", [x])


def hiding(is_kept: Value) -> Value:
    return Value(Hiding(), [is_kept], is_kept.shape)


@dataclass(frozen=True)
class DenseMask(Op):
    """A mask in memory of its own and in the value's type, since ggml broadcasts no mask over rows."""

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        return operands[0]

    def lowered(self, site: Site) -> Placed:
        node, dtype = site.space.dense(site.operands[0]), site.value.dtype
        return Placed.whole(node if dtype == F32 else call("cast", [node], dtype), site.value.shape)


def dense_mask(mask: Value, dtype: DType) -> Value:
    return Value(DenseMask(), [mask], mask.shape, dtype)


@dataclass(frozen=True)
class CausalMask(Op):
    """A causal f16 mask, aligned so that the last query sees the last key. `window` is 0 for no limit."""

    n_queries: Size
    window: int
    is_foldable = False

    def lowered(self, site: Site) -> Placed:
        (n_rows, n_keys) = shape = site.value.shape
        if n_rows != attention_helpers.piece_length(self.n_queries):
            return Placed.whole(attention_helpers.whole_causal_mask(n_rows, n_keys, self.window), shape)
        return Placed.whole(call("causal_mask", [], self.n_queries, n_keys, self.window), shape)


def causal_mask(n_queries: Size, n_keys: Size, window: int, is_in_pieces: bool) -> Value:
    n_rows = attention_helpers.piece_length(n_queries) if is_in_pieces else n_queries
    return Value(CausalMask(n_queries, window), (), (n_rows, n_keys), F16, Assumptions().facts)


def negated(truth: Value) -> Value:
    """1 - truth, without negating twice."""
    match truth.op:
        case Affine(-1.0, 1.0):
            return truth.inputs[0]
    return affine(truth, -1.0, 1.0)
