"""Paths of block moves that sort the axes.

A state lists, for each position in memory, where that axis must end up. A *break* is an axis not followed by its right
successor. A move mends at most three, which prunes the search without losing any shortest path.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from ggml_nd.planner.block_moves import BLOCKS, BlockMoves, Ints, block_moves
from ggml_nd.planner.costs import Costs, Way
from ggml_nd.planner.walks import Floats
from ggml_nd.shapes.orders import inverse

EXACT_RANK = 9
_MOST_MENDED = BLOCKS - 1
_GREEDY_SAMPLE = 2000


@dataclass(frozen=True)
class BlockCopy:
    blocks: tuple[tuple[int, ...], ...]  # the input's axes in each block, outermost first
    order: tuple[int, ...]  # NumPy's axes for the blocks
    way: Way


@dataclass(frozen=True)
class Route:
    cost: float
    copies: tuple[BlockCopy, ...]


def least_copies(rank: int) -> int:
    return max(0, -(-(rank - 1) // _MOST_MENDED))


@cache
def _table(rank: int, keep_innermost: bool) -> tuple[BlockMoves, Ints]:
    moves = block_moves(rank, keep_innermost)
    return moves, moves.positions()


def _breaks(states: Ints) -> Ints:
    return np.asarray((states[:, 1:] != states[:, :-1] + 1).sum(axis=1))


def _keys(states: Ints) -> Ints:
    return states @ (16 ** np.arange(states.shape[1], dtype=np.int64))


def _children(states: Ints, moves_left: int, keep_innermost: bool) -> tuple[Ints, Ints, Ints]:
    """The moves, their parents and the states that they give, where `moves_left` more might finish."""
    moves, positions = _table(states.shape[1], keep_innermost)
    needed = (_breaks(states) - _MOST_MENDED * moves_left).astype(np.int8)
    move, parent = np.nonzero(moves.mended(states) >= needed)
    return move, parent, states[parent[:, None], positions[move]]


@lru_cache(maxsize=4096)
def fewest_copies(axes: tuple[int, ...], keep_innermost: bool) -> int:
    """The proven minimum for a collapsed permutation of up to EXACT_RANK axes."""
    depth = least_copies(len(axes))
    while depth > 1:
        states = np.array([inverse(axes)])
        for moves_left in range(depth - 1, 0, -1):
            states = _children(states, moves_left, keep_innermost)[2]
            states = states[np.unique(_keys(states), return_index=True)[1]]
        if len(states):  # at most three breaks are left, which one move mends
            break
        depth += 1
    return depth


def _block_sizes(states: Ints, parent: Ints, moves: BlockMoves, sizes: Floats) -> Floats:
    products = np.ones((len(states), states.shape[1] + 1))
    products[:, 1:] = np.cumprod(sizes[states], axis=1)
    edges = products[parent[:, None], moves.edges]
    return edges[:, 1:] / edges[:, :-1]


def _block_copy(state: Ints, axes: Sequence[int], edges: Ints, order: Ints, way: Ints) -> BlockCopy:
    blocks = [
        tuple(axes[place] for place in state[start:end]) for start, end in itertools.pairwise(edges) if start < end
    ]
    empty, (by_concat, dim, parts) = BLOCKS - len(blocks), way.tolist()
    return BlockCopy(
        tuple(blocks), tuple(int(block) - empty for block in order[empty:]), Way(bool(by_concat), dim, parts)
    )


def cheapest_routes(
    sizes: Sequence[float], axes: Sequence[int], depth: int, costs: Costs, count: int, beam: int | None = None
) -> list[Route]:
    """The best `count` routes of exactly `depth` copies. With a beam, only that many states are kept at each depth."""
    rank = len(axes)
    by_place = np.array([sizes[axis] for axis in axes], np.float64)
    table = _table(rank, costs.keep_innermost)[0]
    element_pass = costs.element_pass(float(by_place.prod()))
    states, spent = np.array([inverse(axes)]), np.zeros(1)
    levels = []
    for moves_left in reversed(range(depth)):
        move, parent, children = _children(states, moves_left, costs.keep_innermost)
        if not len(move):
            return []
        moves = table[move]
        cost, ways = costs.of(_block_sizes(states, parent, moves, by_place), moves.orders)
        cost += spent[parent]
        kept = np.argsort(cost + element_pass * (children[:, -1] != rank - 1), kind="stable")
        if moves_left:
            kept = kept[np.sort(np.unique(_keys(children[kept]), return_index=True)[1])]
        kept = kept[: beam if moves_left else count]
        levels.append((states, parent[kept], moves[kept], ways[kept]))
        states, spent = children[kept], cost[kept]

    routes = []
    for index, total in enumerate(spent):
        copies, at = [], index
        for before, parents, moves, ways in reversed(levels):
            copies.append(_block_copy(before[parents[at]], axes, moves.edges[at], moves.orders[at], ways[at]))
            at = int(parents[at])
        routes.append(Route(float(total), tuple(reversed(copies))))
    return routes


def greedy_copy(sizes: Sequence[float], axes: Sequence[int], costs: Costs) -> BlockCopy:
    """For ranks beyond exact search: the cheapest of the moves that mend the most breaks."""
    states = np.array([inverse(axes)])
    moves = block_moves(len(axes), costs.keep_innermost)
    mended = moves.mended(states)[:, 0]
    moves = moves[np.flatnonzero(mended == mended.max())[:_GREEDY_SAMPLE]]
    by_place = np.array([sizes[axis] for axis in axes], np.float64)
    cost, ways = costs.of(_block_sizes(states, np.zeros(len(moves.edges), np.int64), moves, by_place), moves.orders)
    best = int(np.argmin(cost))
    return _block_copy(states[0], axes, moves.edges[best], moves.orders[best], ways[best])
