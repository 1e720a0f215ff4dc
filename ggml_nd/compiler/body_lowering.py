"""Lowers the values of one subgraph to ggml calls, in order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ggml_nd.calls.builders import call
from ggml_nd.calls.moving_ops import need_whole_blocks
from ggml_nd.calls.node import Node, leaf
from ggml_nd.compiler.ir.value import Site, Value
from ggml_nd.compiler.lowering import join_calls
from ggml_nd.compiler.lowering.space import Space
from ggml_nd.planner.placed import Placed, is_run
from ggml_nd.shapes.dtypes import F32, DType
from ggml_nd.shapes.orders import stored_ne
from ggml_nd.shapes.size import Shape


def stored_leaf(dtype: DType, shape: Shape) -> Node:
    need_whole_blocks(dtype, stored_ne(shape)[:1])
    return leaf(dtype, stored_ne(shape))


def _empty(value: Value, operands: Sequence[Placed]) -> Placed:
    sources = (x.node for x in operands if x.node.dtype == value.dtype)
    node = next(sources, None) or (
        join_calls.single() if value.dtype == F32 else call("cast", [join_calls.single()], value.dtype)
    )
    return Placed.whole(call("view", [node], (0, 1, 1, 1), (), 0), value.shape)


class BodyLowerer:
    def __init__(self, space: Space, readers: Mapping[Value, int]) -> None:
        self.space, self._readers = space, readers
        self.placed: dict[Value, Placed] = {}
        # A product can come out transposed at no cost. Moves are followed on both forms, until a reader picks one.
        self._transposed: dict[Value, Placed] = {}

    def operand(self, value: Value) -> Placed:
        """Where the value lies. Its transposed form is taken if only that one is contiguous."""
        x, other = self.placed[value], self._transposed.get(value)
        return other if other and is_run(other.layout.factors) and not is_run(x.layout.factors) else x

    def lower(self, value: Value) -> None:
        site = Site(self.space, value, [self.operand(x) for x in value.inputs], self._readers)
        has_one_reader = self._readers[value] == 1
        if 0 in value.shape:
            self.placed[value] = _empty(value, site.operands)
        elif value.is_moved:
            (source,) = value.inputs
            self.placed[value] = value.op.lowered(site._replace(operands=[self.placed[source]]))
            if source in self._transposed and has_one_reader:
                self._transposed[value] = value.op.lowered(site._replace(operands=[self._transposed[source]]))
        else:
            self.placed[value] = value.op.lowered(site)
            if self.space.options.has_passes and has_one_reader and (other := value.op.lowered_transposed(site)):
                self._transposed[value] = other
