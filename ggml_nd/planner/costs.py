"""The cost of copies for a target, and the best way to make each: by which op, and with which dim split in two."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ggml_nd.calls.builders import call
from ggml_nd.calls.concat_copies import BY_CONCAT
from ggml_nd.calls.node import Node
from ggml_nd.planner import concat_model, cpu_model, gpu_model
from ggml_nd.planner.block_moves import Ints
from ggml_nd.planner.options import Options
from ggml_nd.planner.walks import Floats
from ggml_nd.planner.weights import WEIGHTS
from ggml_nd.shapes.typical import typical

# A split must earn its stranger code, and so must ggml_concat.
_SPLIT_PENALTY = 1.1
_CONCAT_PENALTY = 1.05
_GPU_NANOSECONDS_PER_ELEMENT = 0.05
# Rows that lie a power of 2 apart share a set of the L1 cache, which has room for this many.
_CACHE_WAYS = 8


class Way(NamedTuple):
    by_concat: bool = False
    dim: int = 0  # the dim of the result that is split
    parts: int = 1


@dataclass(frozen=True)
class Costs:
    target: str
    threads: int
    element: float  # bytes
    keep_innermost: bool  # for quantized types
    may_split: bool  # sizes are real ones, so their divisors can be relied on
    may_concat: bool = False

    def of(self, blocks: Floats, orders: Ints) -> tuple[Floats, Ints]:
        """For each row of block sizes and NumPy axes: the cost, and a row with the fields of its Way."""
        strides = np.ones_like(blocks)
        strides[:, :-1] = np.cumprod(blocks[:, :0:-1], axis=1)[:, ::-1]
        ne, nb = (np.take_along_axis(values, orders[:, ::-1], axis=1).T for values in (blocks, strides))
        cost, ways = self._of_views(ne, nb, False), np.tile(np.array(Way(), np.int64), (len(blocks), 1))
        if self.may_concat:
            joined = self._of_views(ne, nb, True)
            ways[joined < cost] = Way(by_concat=True)
            cost = np.minimum(cost, joined)
        for by_concat, dim, parts in self._splits(ne, nb):
            (chosen,) = np.nonzero((parts > 1) & (parts < ne[dim]))
            if len(chosen):
                split = _SPLIT_PENALTY * self._of_views(
                    *_split(ne[:, chosen], nb[:, chosen], dim, parts[chosen]), by_concat
                )
                wins = chosen[split < cost[chosen]]
                cost[chosen] = np.minimum(cost[chosen], split)
                ways[wins, :2], ways[wins, 2] = (by_concat, dim), parts[wins]
        return cost, ways

    def _splits(self, ne: Floats, nb: Floats) -> list[tuple[bool, int, Ints]]:
        """Splits that may pay: of dim 0 to feed ggml_cont's threads, and of dim 1 to shorten ggml_concat's tiles."""
        if not self.may_split or self.target not in ("any", "cpu"):
            return []
        sizes = np.where((ne[3] == 1) & (ne < 2.0**62), ne, 1).astype(np.int64)
        is_starved = ne[1] < 8 * self.threads
        if self.target == "any":
            is_starved &= ~gpu_model.is_tiled("vulkan", ne, nb, self.element)
        splits = [(False, 0, np.where(is_starved, np.gcd(sizes[0], self.threads), 1))]
        if self.may_concat:
            splits.append((True, 1, np.where(nb[0] != 1, sizes[1] // np.gcd(sizes[1], _CACHE_WAYS), 1)))
        return splits

    def _of_views(self, ne: Floats, nb: Floats, by_concat: bool) -> Floats:
        if self.target not in ("any", "cpu"):
            return gpu_model.passes(self.target, ne, nb, self.element)
        if self.may_concat:
            cost = concat_model.nanoseconds(ne, nb, self.element, self.threads, by_concat)
            return cost * _CONCAT_PENALTY if by_concat else cost
        cost = cpu_model.nanoseconds(ne, nb, self.element, self.threads)
        if self.target == "any":
            gpu = sum(gpu_model.passes(target, ne, nb, self.element) for target in ("cuda", "vulkan"))
            cost += _GPU_NANOSECONDS_PER_ELEMENT / 2 * ne.prod(axis=0) * gpu
        return cost

    def element_pass(self, elements: float) -> float:
        """The least that moving the innermost axis can cost."""
        if self.target not in ("any", "cpu"):
            return 0.0
        return WEIGHTS["tiled elements" if self.may_concat else "elements"] * elements / self.threads


def _split(ne: Floats, nb: Floats, dim: int, parts: Ints) -> tuple[Floats, Floats]:
    """Views whose dim 3 is spare, with `dim` cut into parts."""
    inner = ne[dim] / parts
    sizes = [*ne[:dim], inner, parts, *ne[dim + 1 : 3]]
    return np.stack(sizes), np.stack([*nb[: dim + 1], nb[dim] * inner, *nb[dim + 1 : 3]])


def as_numbers(view: Node) -> tuple[Floats, Floats, float]:
    """`ne`, `nb` and the bytes of an element, as the models take them."""
    ne, nb = (np.array([[float(min(max(typical(size), 1), 2**62))] for size in sizes]) for sizes in (view.ne, view.nb))
    return ne, nb, view.dtype.block_bytes / view.dtype.block


def cont_and_concat_times(view: Node, threads: int) -> tuple[float, float]:
    by_cont, by_concat = (concat_model.nanoseconds(*as_numbers(view), threads, by)[0] for by in (False, True))
    return float(by_cont), float(by_concat) * _CONCAT_PENALTY


def cheapest_copy(view: Node, options: Options) -> Node:
    """For a view that is settled already, as that of a slice is."""
    if options.may_concat and not view.dtype.quantized:
        by_cont, by_concat = cont_and_concat_times(view, options.threads)
        if by_concat < by_cont:
            return call("cont", [view], BY_CONCAT)
    return call("cont", [view])
