"""The cost of copies for a target, and whether splitting dim 0 feeds the CPU's threads better."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ggml_nd.planner import cpu_model, gpu_model
from ggml_nd.planner.block_moves import Ints
from ggml_nd.planner.cpu_model import Floats

# A split must earn its stranger code.
_SPLIT_PENALTY = 1.1
_GPU_NANOSECONDS_PER_ELEMENT = 0.05


@dataclass(frozen=True)
class Costs:
    target: str
    threads: int
    element: float  # bytes
    keep_innermost: bool  # for quantized types
    may_split: bool  # sizes are real ones, so their divisors can be relied on

    def of(self, blocks: Floats, orders: Ints) -> tuple[Floats, Ints]:
        """For each row of block sizes and NumPy axes: the cost, and into how many parts to split dim 0."""
        strides = np.ones_like(blocks)
        strides[:, :-1] = np.cumprod(blocks[:, :0:-1], axis=1)[:, ::-1]
        ne, nb = (np.take_along_axis(values, orders[:, ::-1], axis=1).T for values in (blocks, strides))
        cost, parts = self._of_views(ne, nb), np.ones(len(blocks), np.int64)
        if not self.may_split or self.threads == 1 or self.target not in ("any", "cpu"):
            return cost, parts

        is_open = (ne[3] == 1) & (ne[0] < 2.0**62)
        if self.target == "any":
            is_open &= ~gpu_model.is_tiled("vulkan", ne, nb, self.element)
        divisor = np.gcd(np.where(is_open, ne[0], 1).astype(np.int64), self.threads)
        (chosen,) = np.nonzero((divisor > 1) & (divisor < ne[0]) & (ne[1] < 8 * self.threads))
        if len(chosen):
            ne, nb, divisor = ne[:, chosen], nb[:, chosen], divisor[chosen]
            inner = ne[0] / divisor
            split = self._of_views(np.stack([inner, divisor, *ne[1:3]]), np.stack([nb[0], nb[0] * inner, *nb[1:3]]))
            wins = split * _SPLIT_PENALTY < cost[chosen]
            cost[chosen[wins]], parts[chosen[wins]] = split[wins] * _SPLIT_PENALTY, divisor[wins]
        return cost, parts

    def _of_views(self, ne: Floats, nb: Floats) -> Floats:
        if self.target not in ("any", "cpu"):
            return gpu_model.passes(self.target, ne, nb, self.element)
        cost = cpu_model.nanoseconds(ne, nb, self.element, self.threads)
        if self.target == "any":
            gpu = sum(gpu_model.passes(target, ne, nb, self.element) for target in ("cuda", "vulkan"))
            cost += _GPU_NANOSECONDS_PER_ELEMENT / 2 * ne.prod(axis=0) * gpu
        return cost

    def element_pass(self, elements: float) -> float:
        """The least that moving the innermost axis can cost."""
        if self.target not in ("any", "cpu"):
            return 0.0
        return cpu_model.WEIGHTS["elements"] * elements / self.threads
