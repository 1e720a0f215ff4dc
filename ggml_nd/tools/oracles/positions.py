"""Whether calls perform a request, by following single elements back to the input. It needs no ggml, and no memory."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ggml_nd.calls.builders import MAX_ELEMENTS
from ggml_nd.calls.node import Node, in_order
from ggml_nd.errors import GgmlNdError
from ggml_nd.planner.rewrite import Rewrite
from ggml_nd.shapes.moves import Broadcast, Permute, Request, Slice, shape_after
from ggml_nd.shapes.orders import checked_shape, inverse, stored_ne
from ggml_nd.shapes.size import numbers, substitute
from ggml_nd.tools.oracles.samples import samples

Positions = NDArray[np.int64]
_MOST_FOLLOWED = 1024
_SETS_OF_SIZES = 3


def _indices(positions: Positions, shape: Sequence[int]) -> list[Positions]:
    indices = []
    for size in reversed(shape):
        positions, index = np.divmod(positions, size)
        indices.append(index)
    return indices[::-1]


def _flat(indices: Sequence[Positions], shape: Sequence[int], like: Positions) -> Positions:
    positions = np.zeros_like(like)
    for index, size in zip(indices, shape):
        positions = positions * size + index
    return positions


def _shapes(request: Request) -> list[tuple[int, ...]]:
    """Before each move, and after the last."""
    shapes = [numbers(checked_shape(request.shape))]
    for move in request.moves:
        before, after = shapes[-1], numbers(checked_shape(shape_after(move, shapes[-1])))
        if isinstance(move, Slice):
            start, count, step = numbers([move.start, move.count, move.step])
            ends = (start, start + (count - 1) * step)
            fits = count == 0 or (step != 0 and all(0 <= end < before[move.axis] for end in ends))
        elif isinstance(move, Broadcast):
            fits = all(old in (1, new) for old, new in zip(before, after))
        else:
            fits = math.prod(before) == math.prod(after)
        if not fits:
            raise GgmlNdError(f"move {len(shapes)}, a {type(move).__name__.lower()}, does not fit shape {before}")
        shapes.append(after)
    return shapes


def _through_moves(request: Request, shapes: Sequence[tuple[int, ...]], positions: Positions) -> Positions:
    for move, (before, after) in reversed(list(zip(request.moves, itertools.pairwise(shapes)))):
        indices = _indices(positions, after)
        if isinstance(move, Permute):
            indices = [indices[axis] for axis in inverse(move.axes)]
        elif isinstance(move, Slice):
            start, step = numbers([move.start, move.step])
            indices[move.axis] = start + step * indices[move.axis]
        elif isinstance(move, Broadcast):
            indices = [index % size for index, size in zip(indices, before)]
        else:
            continue
        positions = _flat(indices, before, positions)
    return positions


def _through_calls(node: Node, positions: Positions) -> Positions:
    """`positions` count a node's elements in order, and its strides turn them into places in its owner's memory."""
    while True:
        indices = _indices(positions, numbers(node.ne)[::-1])[::-1]
        steps = zip(indices, numbers(node.ne), numbers(node.nb))
        positions = sum((index * stride for index, size, stride in steps if size > 1), np.zeros_like(positions))
        while node.is_view:
            positions = positions + (node.args[2] if node.op == "view" else 0)
            node = node.sources[0]
        if node.is_leaf:
            return positions
        if node.op == "repeat":
            tile = numbers(node.sources[0].ne)[::-1]
            indices = _indices(positions, numbers(node.ne)[::-1])
            positions = _flat([index % size for index, size in zip(indices, tile)], tile, positions)
        elif node.traits.is_one_pass:
            shape, axes = node.args
            indices = _indices(positions, [shape[axis] for axis in axes])
            positions = _flat([indices[axis] for axis in inverse(axes)], shape, positions)
        node = node.sources[0]


def _check(rewrite: Rewrite) -> None:
    request, result = rewrite.request, rewrite.result
    shapes = _shapes(request)
    if result.ne != (ne := stored_ne(shapes[-1])):
        raise GgmlNdError(f"its steps give ne = {list(result.ne)} where its moves give {list(ne)}")
    if count := math.prod(shapes[-1]):
        chosen = np.array([0, count - 1, *random.Random(0).sample(range(count), min(count, _MOST_FOLLOWED))], np.int64)
        if not np.array_equal(_through_moves(request, shapes, chosen), _through_calls(result, chosen)):
            raise GgmlNdError("its steps do not perform its moves")


def check_by_positions(rewrite: Rewrite) -> None:
    """Open sizes get a few sets of small values."""
    if not rewrite.request.names:
        _check(rewrite)
        return
    for values in itertools.islice(samples(rewrite.request, rewrite.program.conditions), _SETS_OF_SIZES):
        counts = numbers(substitute(node.count, values) for node in in_order([rewrite.result]))
        if max(counts) <= MAX_ELEMENTS:  # beside large known sizes, even small values may be too much for ggml
            _check(rewrite.at_sizes(values))
