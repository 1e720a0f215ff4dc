"""Norms, softmax and reductions: ops that treat each row by itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ggml_nd.calls.arguments import Named
from ggml_nd.calls.arithmetic_helpers import MOST_SUMMED_ROWS
from ggml_nd.calls.builders import call, reshape
from ggml_nd.calls.definitions import exceeds
from ggml_nd.calls.faults import METAL_NORM_FAULTS
from ggml_nd.calls.node import Node
from ggml_nd.calls.targets import UNLIMITED
from ggml_nd.compiler.lowering.arithmetic_calls import binary, in_memory_order, map_elements
from ggml_nd.compiler.lowering.space import Space, outermost_first, unordered
from ggml_nd.planner.gather import tiling_pairs
from ggml_nd.planner.placed import Placed, memory_order
from ggml_nd.shapes.collapse import Factor, coalesce
from ggml_nd.shapes.dtypes import EXACT_LIMIT
from ggml_nd.shapes.layout import Layout
from ggml_nd.shapes.moves import Permute
from ggml_nd.shapes.reals import Number
from ggml_nd.shapes.size import Size, exact_divide, product

_LONG_ROW, _FEWEST_CHANNELS = 32, 16
POOLS = {"max": Named("GGML_OP_POOL_MAX", 0), "avg": Named("GGML_OP_POOL_AVG", 1)}


def _map_rows(space: Space, x: Placed, op: Callable[[Node], Node]) -> Placed:
    """Applies an op on rows. The rows keep their order in memory, and a broadcast row is computed once."""
    width, source = x.shape[-1], in_memory_order(x)
    if source is None or x.layout.axes[-1] != (Factor(width, 1),) or not space.options.has_passes:
        return Placed.whole(op(space.dense(x)), x.shape)
    node = op(space.dense(source, space.natural_ne(source, width)))
    return Placed(node, Layout(x.layout.axes), product(source.shape))


def _as_pixels(space: Space, x: Placed, axes: Sequence[int]) -> tuple[Node, Size] | None:
    """x as [channels, pixels, batch], if these axes cover the pixels and a group of channels, whose size comes second.

    The native kernels work down the pixels as they lie, where stock calls would transpose.
    """
    source, own = in_memory_order(x), [factor for axis in axes for factor in x.layout.axes[axis]]
    if not space.target.has_own_kernels or source is None or product(source.shape) != product(x.shape):
        return None
    match coalesce(own[index] for index in memory_order(own)):
        case [Factor(pixels, channels), *inner] if isinstance(channels, int) and channels >= _FEWEST_CHANNELS:
            batch = exact_divide(product(x.shape), pixels * channels)
            if batch is not None and [factor.stride for factor in inner] in ([], [1]):
                return space.dense(source, (channels, pixels, batch, 1)), product(factor.size for factor in inner)
    return None


def _launchable(space: Space, x: Node) -> Node:
    """Merges dims 1 to 3, unless dims 2 and 3 are known to be within the limit of the target's launch grid."""
    limit = space.target.outer_limit
    is_within = limit == UNLIMITED or all(exceeds(limit + 1, size) for size in x.ne[2:])
    return x if is_within else reshape(x, (x.ne[0], product(x.ne[1:]), 1, 1))


def cumsum(space: Space, x: Placed) -> Placed:
    return _map_rows(space, x, lambda node: call("cumsum", [_launchable(space, node)]))


def norm(space: Space, x: Placed, name: str, eps: float, is_spread: bool) -> Placed:
    def op(node: Node) -> Node:
        if any(exceeds(size, space.target.outer_limit) for size in node.ne[2:]):
            node = _launchable(space, node)
        if space.target.drops_from_norms and name in ("norm", "rms_norm") and _is_misread_by_metal(node):
            centred = call("sub", [node, call("mean", [node])]) if name == "norm" else node
            return call("spelled_rms_norm", [centred], eps)
        if name == "rms_norm":
            return _rms_norm(space, node, eps)
        needs_centring = name == "norm" and space.target.cancels_in_norm and not is_spread
        return call("safe_norm" if needs_centring else name, [node], eps)

    if name == "norm" and (found := _as_pixels(space, x, [len(x.shape) - 1])):
        image, group = found
        return Placed(call("nd_group_norm", [image], image.ne[0] // group, eps), Layout(x.layout.axes), image.count)
    return _map_rows(space, x, op)


def _is_misread_by_metal(x: Node) -> bool:
    return any(all(test.truth() for test in fault.when(x.ne, x.ne)) for fault in METAL_NORM_FAULTS)


def _rms_norm(space: Space, x: Node, eps: Number) -> Node:
    limit, count = space.target.rms_limit, product(x.ne[1:])
    doubtful = [size for size in x.ne[1:] if not exceeds(limit + 1, size)]
    if not doubtful or limit == UNLIMITED:
        return call("rms_norm", [x], eps)
    if isinstance(count, int):
        part = next(part for part in range(min(limit, count), 0, -1) if count % part == 0)
        if count // part <= limit:
            return call("rms_norm", [reshape(x, (x.ne[0], part, count // part, 1))], eps)
    return call("safe_rms_norm", [x], eps)


def softmax(space: Space, x: Placed, scale: Number, mask: Placed | None) -> Placed:
    def unmasked(node: Node) -> Node:
        node = _launchable(space, node)
        return call("soft_max", [node]) if scale == 1 else call("soft_max_ext", [node], None, scale, 0.0)

    if mask is None:
        return _map_rows(space, x, unmasked)
    # ggml repeats a mask over dims 2 and 3, but never over rows.
    batch = coalesce(factor for axis in mask.layout.axes[:-2] for factor in axis)
    pairs = [*tiling_pairs(batch), (1, 1), (1, 1), (1, 1)]
    if 1 not in pairs[0] and pairs[1] == (1, 1):
        pairs[:2] = [(pairs[0][0], 1), (1, pairs[0][1])]
    outer, plane = [size * times for size, times in pairs[:2]], (*x.shape[::-1], 1)[:2]
    if pairs[2] != (1, 1) or any(exceeds(size, space.target.outer_limit) for size in outer):
        scaled = x if scale == 1 else map_elements(space, x, lambda node: call("scale", [node], scale))
        return softmax(space, binary(space, "add", scaled, mask), 1.0, None)
    layout = Layout.of([[f for f in batch if f.stride != 0], *mask.layout.axes[-2:]], mask.layout.offset)
    distinct = space.dense(Placed(mask.node, layout, mask.count), (*plane, pairs[0][0], pairs[1][0]))
    return Placed.whole(call("soft_max_ext", [space.dense(x, (*plane, *outer)), distinct], scale, 0.0), x.shape)


def _sum_of_few_rows(space: Space, x: Placed, axis: int) -> Node | None:
    """A sum over a short axis outside long rows, as over a token's experts."""
    count, width = x.shape[axis], product(x.shape[axis + 1 :])
    is_few = isinstance(count, int) and 2 <= count <= MOST_SUMMED_ROWS and isinstance(width, int) and width >= _LONG_ROW
    if not space.options.has_passes or not is_few or x.layout != Layout.dense(x.shape) or 0 in x.shape:
        return None
    return call("summed_rows", [space.dense(x, (width, count, product(x.shape[:axis]), 1))])


def reduce(space: Space, x: Placed, name: str, axes: Sequence[int]) -> Placed:
    """Reduces along rows.

    The kept and the reduced axes each keep their order in memory, which needs the fewest copies.
    """
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    shape, width = tuple(x.shape[axis] for axis in kept), product(x.shape[axis] for axis in axes)
    order = outermost_first(x, kept)
    if name == "sum_rows" and len(axes) == 1 and (node := _sum_of_few_rows(space, x, axes[0])):
        return Placed.whole(node, shape)
    is_plain = name == "mean" and all(len(x.layout.axes[axis]) <= 1 for axis in kept)
    if is_plain and (found := _as_pixels(space, x, axes)) and found[1] == 1 and not exceeds(width, EXACT_LIMIT):
        node = call("pool_2d", [found[0]], POOLS["avg"], (1, width), (1, width), (0, 0))
        return unordered(node, shape, [kept.index(axis) for axis in order])
    source = space.moved(x, Permute((*order, *outermost_first(x, axes))))
    if name == "max":
        window = (width, 1)
        node = call(
            "pool_2d", [space.dense(source, (width, 1, product(shape), 1))], POOLS[name], window, window, (0, 0)
        )
    else:
        node = call(name, [space.dense(source, space.natural_ne(source, width))])
    return unordered(node, shape, [kept.index(axis) for axis in order])
