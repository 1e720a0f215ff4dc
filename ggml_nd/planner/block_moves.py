"""Everything that one copy can do: cut the axes into up to four blocks, and lay those down in a new order."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
BLOCKS = 4


@dataclass(frozen=True)
class BlockMoves:
    """One row per move. A move of fewer than four blocks has empty ones in front, which stay there."""

    rank: int
    edges: Ints  # block k is positions edges[k] to edges[k + 1]
    orders: Ints  # NumPy's axes for the four blocks

    def __getitem__(self, rows: Ints) -> BlockMoves:
        return BlockMoves(self.rank, self.edges[rows], self.orders[rows])

    def positions(self) -> Ints:
        """For each move and each new position, the old position."""
        block = (np.arange(self.rank)[None, :, None] >= self.edges[:, None, 1:]).sum(axis=2)
        place = np.take_along_axis(np.argsort(self.orders, axis=1), block, axis=1)
        return np.argsort(place, axis=1, kind="stable")

    def mended(self, states: Ints) -> NDArray[np.int8]:
        """For each move and state, how many more axes are followed by their right successor afterwards."""
        rank = self.rank
        follows = np.zeros((rank + 1, rank + 1, len(states)), np.int8)  # the extra row and column serve empty blocks
        follows[:rank, :rank] = states.T[:, None] + 1 == states.T[None, :]
        first = np.where(self.edges[:, 1:] > self.edges[:, :-1], self.edges[:, :-1], rank)
        last = self.edges[:, 1:] - 1
        new_first, new_last = (np.take_along_axis(ends, self.orders, axis=1) for ends in (first, last))
        gain = np.zeros((len(first), len(states)), np.int8)
        for k in range(BLOCKS - 1):
            gain += follows[new_last[:, k], new_first[:, k + 1]]
            gain -= follows[last[:, k], first[:, k + 1]]
        return gain


def block_moves(rank: int, keep_innermost: bool) -> BlockMoves:
    places = range(1, rank)
    all_edges, all_orders = [], []
    for blocks in range(2, BLOCKS + 1):
        chosen = np.fromiter(itertools.chain.from_iterable(itertools.combinations(places, blocks - 1)), np.int64)
        edges = np.zeros((len(chosen) // (blocks - 1), BLOCKS + 1), np.int64)
        edges[:, BLOCKS - blocks + 1 : BLOCKS] = chosen.reshape(-1, blocks - 1)
        edges[:, BLOCKS] = rank
        for order in _orders(blocks):
            if order[-1] == BLOCKS - 1 or not keep_innermost:
                all_edges.append(edges)
                all_orders.append(np.broadcast_to(order, (len(edges), BLOCKS)))
    return BlockMoves(rank, np.concatenate(all_edges), np.concatenate(all_orders))


@cache
def _orders(blocks: int) -> list[tuple[int, ...]]:
    """Orders that part every pair of neighbours; the others are moves of fewer blocks."""
    empty = tuple(range(BLOCKS - blocks))
    orders = itertools.permutations(range(len(empty), BLOCKS))
    return [empty + order for order in orders if all(a + 1 != b for a, b in itertools.pairwise(order))]
