"""A request to its calls."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from ggml_nd.calls.builders import block_conditions, bound, call
from ggml_nd.calls.call_list import CallList
from ggml_nd.calls.moving_ops import need_whole_blocks
from ggml_nd.calls.node import Node, count_copies, in_order, leaf
from ggml_nd.calls.tracing import layouts_of
from ggml_nd.errors import GgmlNdError
from ggml_nd.planner.gather import Gatherer, as_permutation
from ggml_nd.planner.options import Options
from ggml_nd.planner.permutation import lower_bound
from ggml_nd.planner.placed import Placed, is_dense
from ggml_nd.planner.search import EXACT_RANK, least_copies
from ggml_nd.shapes.collapse import Factor
from ggml_nd.shapes.dtypes import DType
from ggml_nd.shapes.layout import Layout
from ggml_nd.shapes.moves import Permute, Request, Reshape, shape_after
from ggml_nd.shapes.orders import GGML_DIMS, inverse, permute_arguments, shape_of, stored_ne
from ggml_nd.shapes.size import Shape, product


@dataclass(frozen=True)
class Rewrite:
    """A request, and the chain of calls from `source` to `result` that serves it."""

    request: Request
    options: Options
    source: Node
    result: Node

    @property
    def dtype(self) -> DType:
        return self.source.dtype

    @property
    def copies(self) -> int:
        return count_copies([self.result])

    def at_sizes(self, values: Mapping[str, int]) -> Rewrite:
        """The same calls, with these values for the open sizes."""
        source, result = bound([self.source, self.result], values, {})
        return Rewrite(self.request.substitute(values), self.options, source, result)

    @cached_property
    def program(self) -> CallList:
        request = self.request
        conditions = list(request.conditions)
        if self.dtype.quantized:
            conditions += block_conditions(in_order([self.result]))
        # Above four axes, ports fold a tensor of known shape in many ways, and any of them will do.
        any_shape = request.any_shape or (len(request.shape) > GGML_DIMS and self.source.is_known)
        result = _reshaped_first(self.source, self.result) if any_shape else self.result
        shapes, names = (request.shape,), request.names
        return CallList((self.source,), (result,), shapes, names, tuple(conditions), any_shape, request.inferred)

    @cached_property
    def collapsed(self) -> tuple[Shape, tuple[int, ...]] | None:
        """The single permutation that the request amounts to, if there is one."""
        layout = traced(self.request) if self.request.is_permutation else None
        return None if layout is None else as_permutation(() if 0 in layout.shape else layout.factors)

    @cached_property
    def lower_bound(self) -> int:
        if self.collapsed is None:
            return 0
        stock = lower_bound(self.collapsed[1], self.dtype)
        return min(max(stock - self.options.view, 0), 1 if self.options.native else stock)


def _reshaped_first(source: Node, result: Node) -> Node:
    if any(node.op in ("reshape", "nd_permute") and source in node.sources for node in in_order([result])):
        return result
    return bound([result], {}, {source: call("reshape", [source], source.ne)})[0]


def spelled_shape(request: Request) -> Shape:
    """The input's shape as later moves spell its sizes: `H` may have become `(H // p) * p`."""
    reshapes = itertools.takewhile(lambda move: isinstance(move, Reshape), request.moves)
    shapes = [request.shape, *(shape_after(move, ()) for move in reshapes)]
    return next(shape for shape in shapes if product(shape) == product(shapes[-1]))


def traced(request: Request) -> Layout | None:
    """Where the result's elements lie in the input, unless it takes a copy on the way to say."""
    layout: Layout | None = Layout.dense(spelled_shape(request))
    for move in request.moves:
        layout = layout and layout.moved(move)
    return layout


def source_of(request: Request, dtype: DType) -> Node:
    ne = stored_ne(request.shape)
    need_whole_blocks(dtype, ne[:1])
    return leaf(dtype, ne)


@lru_cache(maxsize=1024)
def lower(request: Request, dtype: DType, options: Options) -> Rewrite:
    source = source_of(request, dtype)
    gatherer = Gatherer(replace(options, view=False))
    tensor = gatherer.moved(Placed.whole(source, spelled_shape(request)), request.moves)
    result = left_as_view(gatherer, tensor) if options.view else gatherer.contiguous(tensor)
    return Rewrite(request, options, source, result)


def left_as_view(gatherer: Gatherer, tensor: Placed) -> Node:
    """The result in storage form, but strided if that saves a copy. Contiguous rows are preferred."""
    ne = stored_ne(tensor.shape)
    dims = tensor.moved(Reshape(shape_of(ne)))
    if dims is None or 0 in ne:
        return gatherer.contiguous(tensor)
    if not is_dense(dims.layout.factors) and all(len(axis) <= 1 for axis in dims.layout.axes):
        view = dims.view([axis[0] if axis else Factor(1, 0) for axis in dims.layout.axes])
        if view is not None:
            return view

    # Any order of the four dims will do in memory, since one ggml_permute then shows them in the right one.
    unit = [dim for dim in range(GGML_DIMS) if dims.shape[dim] == 1]
    arrangements = []
    for order in itertools.permutations(dim for dim in range(GGML_DIMS) if dim not in unit):
        places = iter(order)
        full = tuple(dim if dim in unit else next(places) for dim in range(GGML_DIMS))
        arrangements.append((full, gatherer.moved(dims, [Permute(full)])))
    arrangements.sort(key=lambda entry: (len(entry[1].layout.factors), entry[0][-1] != GGML_DIMS - 1))

    best = gatherer.contiguous(tensor)
    best_score = (count_copies([best]), False)
    for tried, (full, arranged) in enumerate(arrangements):
        rank, breaks_rows = len(arranged.layout.factors), full[-1] != GGML_DIMS - 1
        if (least_copies(rank), breaks_rows) >= best_score or (rank > EXACT_RANK and tried):
            continue
        try:
            stored = gatherer.contiguous(arranged, arranged.shape[::-1])
            view = call("permute", [stored], permute_arguments(inverse(full)))
        except GgmlNdError:  # this order would cut quantized blocks
            continue
        if (score := (count_copies([view]), breaks_rows)) < best_score:
            best, best_score = view, score
    return best


def traced_calls(request: Request, result: Node, join: bool = True) -> dict[Node, Layout] | None:
    traced = dict(layouts_of(result, spelled_shape(request), join))
    known = {node: layout for node, layout in traced.items() if layout is not None}
    return known if len(known) == len(traced) else None
