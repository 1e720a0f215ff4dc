"""Any layout to the calls that make it contiguous. Plans and the lazy tensor share this one lowering."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence

from ggml_nd.calls.builders import call, reshape
from ggml_nd.calls.cuda_copies import may_mislead_cuda
from ggml_nd.calls.moving_ops import refuse_moved_blocks
from ggml_nd.calls.node import Node, span
from ggml_nd.planner.costs import cheapest_copy
from ggml_nd.planner.options import Options
from ggml_nd.planner.permutation import plan_copies
from ggml_nd.planner.placed import Placed, is_dense, memory_order
from ggml_nd.shapes.collapse import Factor, coalesce
from ggml_nd.shapes.layout import Layout, dense_factors
from ggml_nd.shapes.moves import Move, shape_after
from ggml_nd.shapes.orders import GGML_DIMS, inverse, stored_ne
from ggml_nd.shapes.size import Shape, Size, choose, product


def as_permutation(factors: Sequence[Factor]) -> tuple[Shape, tuple[int, ...]]:
    """The shape in memory, and the axes that put it in the order of `factors`."""
    order = memory_order(factors)
    return tuple(factors[index].size for index in order), inverse(order)


class Gatherer:
    """Remembers its copies, so that a tensor with several consumers is copied once."""

    def __init__(self, options: Options, repeat_call: Callable[..., Node] = call) -> None:
        self.options, self._repeat_call = options, repeat_call
        # A copy keeps its source alive, so the source's id stays valid for as long as the entry lasts.
        self._copies = weakref.WeakValueDictionary[tuple[int, Size, tuple[Factor, ...]], Node]()
        self.shapes = weakref.WeakKeyDictionary[Node, Shape]()  # of the tensor that each copy was made for

    def moved(self, tensor: Placed, moves: Iterable[Move]) -> Placed:
        """Applies the moves, with a copy only before one that no layout can express."""
        for move in moves:
            result = tensor.moved(move) or (tensor := self.materialized(tensor)).moved(move)
            # Only a reshape can fail now, to sizes that agree through a condition.
            tensor = result or Placed.whole(tensor.node, shape_after(move, tensor.shape))
        return tensor

    def materialized(self, tensor: Placed) -> Placed:
        return Placed.whole(self._flat(tensor), tensor.shape)

    def contiguous(self, tensor: Placed, ne: Sequence[Size] | None = None) -> Node:
        """The elements in logical order; by default in storage form."""
        return reshape(self._flat(tensor), stored_ne(tensor.shape) if ne is None else ne)

    def _flat(self, tensor: Placed) -> Node:
        if 0 in tensor.shape:
            return tensor.run(0)
        factors = tensor.layout.factors
        key = (id(tensor.node), tensor.layout.offset, factors)
        if (copy := self._copies.get(key)) is None:
            distinct = self._reordered(tensor, coalesce(factor for factor in factors if factor.stride != 0))
            copy = self._copies[key] = _repeated(distinct, factors, self._repeat_call)
            if copy.is_copy and copy is not tensor.node:
                self.shapes[copy] = tensor.shape
        return copy

    def _reordered(self, tensor: Placed, factors: Sequence[Factor]) -> Node:
        dtype = tensor.node.dtype
        if dtype.quantized and (not factors or factors[-1].stride != 1):
            raise refuse_moved_blocks(dtype)
        shape, axes = as_permutation(factors)
        in_memory = coalesce(factors[index] for index in inverse(axes))
        if is_dense(factors):
            x = tensor.run(product(shape))
        elif self.options.native and (strided := tensor.view(in_memory)) is not None:
            return call("nd_permute", [strided], shape, axes)
        elif (direct := self._copyable_view(tensor, factors)) is not None:
            return cheapest_copy(direct, self.options)
        else:
            compact = Placed.whole(_without_gaps(tensor, in_memory), shape)
            return self._reordered(compact, coalesce(dense_factors(shape)[axis] for axis in axes))

        if self.options.native and len(axes) > 1:
            return call("nd_permute", [x], shape, axes)
        for copy in plan_copies(shape, axes, dtype, self.options):
            x = call("cont", [call("permute", [reshape(x, copy.ne)], copy.arguments)], *copy.by)
        return x

    def _copyable_view(self, tensor: Placed, factors: Sequence[Factor]) -> Node | None:
        view = tensor.view(factors)
        if view is None or not self.options.copy_target.misreads_slices or not may_mislead_cuda(view):
            return view
        spaced = tensor.view([factors[0], Factor(1, 0), *factors[1:]]) if len(factors) == 3 else None
        return None if spaced is None or may_mislead_cuda(spaced) else spaced


def _without_gaps(tensor: Placed, factors: Sequence[Factor]) -> Node:
    """The selected elements, in the order in which they lie in memory."""
    while (view := tensor.view(factors)) is None:
        # Too many strides for one view: close the outer three gaps, taking all that lies within as one row.
        outer, inner = factors[: GGML_DIMS - 1], factors[GGML_DIMS - 1 :]
        row = choose(product(factor.size for factor in inner) - 1, 0, span(*zip(*inner)))
        rows = tensor.view([*outer, Factor(row, 1)])
        assert rows is not None
        count = product(factor.size for factor in outer)
        factors = coalesce([Factor(count, row), *inner])
        tensor = Placed(call("cont", [rows]), Layout((factors,)), count * row)
    return call("cont", [view])


def tiling_pairs(factors: Sequence[Factor]) -> list[tuple[Size, Size]]:
    """Innermost first, each run of distinct elements and how often it is repeated: what one ggml dim can tile."""
    pairs: list[tuple[Size, Size]] = []
    for is_repeat, run in itertools.groupby(reversed(factors), key=lambda factor: factor.stride == 0):
        size = product(factor.size for factor in run)
        pairs.append((pairs.pop()[0] if pairs else 1, size) if is_repeat else (size, 1))
    return pairs


def _repeated(x: Node, factors: Sequence[Factor], repeat_call: Callable[..., Node]) -> Node:
    pairs = tiling_pairs(factors)
    while any(times != 1 for _, times in pairs):
        if len(pairs) <= GGML_DIMS:
            now, later = pairs + [(1, 1)] * (GGML_DIMS - len(pairs)), []
        else:
            later = pairs[GGML_DIMS - 1 :]
            now = [*pairs[: GGML_DIMS - 1], (product(size for size, _ in later), 1)]
        x = repeat_call("repeat", [reshape(x, [size for size, _ in now])], tuple(size * times for size, times in now))
        done = product(size * times for size, times in pairs[: GGML_DIMS - 1])
        pairs = [(done * later[0][0], later[0][1]), *later[1:]] if later else []
    return x
