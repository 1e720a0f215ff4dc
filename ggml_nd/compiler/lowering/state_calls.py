"""The calls that read and write state. A cache's rows come and go as [row, heads, tokens, batch]."""

from __future__ import annotations

from ggml_nd.calls.attention_helpers import HEADS_OUTSIDE
from ggml_nd.calls.builders import call, reshape
from ggml_nd.calls.node import Node
from ggml_nd.calls.state_helpers import WRITES
from ggml_nd.compiler.lowering.attention_calls import heads_inside, layout_of
from ggml_nd.compiler.lowering.space import Space
from ggml_nd.planner.placed import Placed
from ggml_nd.shapes.layout import Layout
from ggml_nd.shapes.moves import Permute, Reshape
from ggml_nd.shapes.orders import stored_ne
from ggml_nd.shapes.size import Shape, Size, product


def around_axis(shape: Shape, axis: int) -> Shape:
    """The shape as (batch, heads, length, row), where the cache grows along `axis`."""
    split = max(axis - 1, 0)
    return product(shape[:split]), product(shape[split:axis]), shape[axis], product(shape[axis + 1 :])


def _placed_rows(space: Space, rows: Node, shape: Shape) -> Placed:
    return space.moved(Placed(rows, layout_of(rows), None), Permute(HEADS_OUTSIDE), Reshape(shape))


def read(space: Space, stored: Node, shape: Shape, axis: int | None) -> Placed:
    if axis is None:
        return Placed.whole(
            reshape(Placed(stored, Layout.dense(shape), stored.count).run(product(shape)), stored_ne(shape)), shape
        )
    return _placed_rows(space, call("cache_rows", [stored], shape[axis]), shape)


def append(space: Space, cache: Node, rows: Placed, cells: Placed, shape: Shape, axis: int) -> Placed:
    new = heads_inside(space, space.moved(rows, Reshape(around_axis(rows.shape, axis))))
    return _placed_rows(space, call("cache_append", [cache, new, space.dense(cells)], shape[axis]), shape)


def keep(space: Space, stored: Node, x: Placed, axis: int | None, start: Size) -> Placed:
    if axis is None:
        place = read(space, stored, x.shape, axis).node
    else:
        place = call("cache_rows", [stored], start + x.shape[axis])
        x = space.moved(x, Reshape(around_axis(x.shape, axis)), Permute(HEADS_OUTSIDE))
        place = call("view", [place], stored_ne(x.shape), place.nb[1:], start * place.nb[2]) if start != 0 else place
    return Placed.whole(call("keep", [place, space.dense(x, place.ne)], WRITES), ())
