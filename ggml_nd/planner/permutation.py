"""A collapsed permutation to the copies that perform it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from ggml_nd.calls.concat_copies import BY_CONCAT
from ggml_nd.planner.costs import Costs
from ggml_nd.planner.cpu_model import L3
from ggml_nd.planner.options import Options
from ggml_nd.planner.search import EXACT_RANK, BlockCopy, cheapest_routes, fewest_copies, greedy_copy, least_copies
from ggml_nd.shapes.collapse import neighbour_runs
from ggml_nd.shapes.dtypes import DType
from ggml_nd.shapes.orders import permute_arguments, ranks, stored_ne
from ggml_nd.shapes.size import Shape, Size, is_known, numbers, product
from ggml_nd.shapes.typical import typical

_BEAM = 48
_MAX_TYPICAL_ELEMENTS = 2.0**26
_CACHE_BLOCK = 64
_MOST_COPIES_TO_SPLIT = 2  # longer plans have enough variety, and take long to search
# Below this gain, the plan with fewer copies is the safer bet.
_EXTRA_COPY_PENALTY = 1.04
_FAR_BYTES, _FEW_THREADS = 2 * L3, 4


@dataclass(frozen=True)
class Copy:
    """ggml_reshape to `ne`, ggml_permute with `arguments`, and ggml_cont or the op that `by` names."""

    ne: Shape
    arguments: tuple[int, ...]
    by: tuple[str, ...] = ()  # the arguments of the `cont` node


def lower_bound(axes: tuple[int, ...], dtype: DType) -> int:
    return fewest_copies(axes, dtype.quantized) if len(axes) <= EXACT_RANK else least_copies(len(axes))


@lru_cache(maxsize=4096)
def plan_copies(shape: Shape, axes: tuple[int, ...], dtype: DType, options: Options) -> tuple[Copy, ...]:
    """`shape` and `axes` must be collapsed, and for a quantized type keep the innermost axis in place."""
    if len(axes) <= 1:
        return ()
    may_split = is_known(shape) and not dtype.quantized
    element, may_concat = dtype.block_bytes / dtype.block, options.may_concat and not dtype.quantized
    costs = Costs(options.copy_target.name, options.threads, element, dtype.quantized, may_split, may_concat)
    sizes = _typical_sizes(shape)
    if len(axes) > EXACT_RANK:
        first = greedy_copy(sizes, axes, costs)
        return (_as_copy(first, shape), *plan_copies(*_after(first, shape, axes), dtype, options))

    fewest, count = fewest_copies(axes, dtype.quantized), options.choice + 1
    found = [(route.cost, route, shape) for route in cheapest_routes(sizes, axes, fewest, costs, count)]
    if options.copy_target.name != "any" or (may_split and _waits_for_memory(math.prod(sizes) * element, options)):
        splits = _with_split_axes(shape, axes, costs) if fewest <= _MOST_COPIES_TO_SPLIT else [(shape, axes)]
        for split_shape, split_axes in splits:
            routes = cheapest_routes(_typical_sizes(split_shape), split_axes, fewest + 1, costs, count, _BEAM)
            found += [(route.cost * _EXTRA_COPY_PENALTY, route, split_shape) for route in routes]
    found.sort(key=lambda entry: entry[0])
    _, route, chosen_shape = found[min(options.choice, len(found) - 1)]
    return tuple(_as_copy(copy, chosen_shape) for copy in route.copies)


def _waits_for_memory(size: float, options: Options) -> bool:
    """Whether one scattered copy may take longer than two orderly ones. Many threads overlap their waits."""
    return size > _FAR_BYTES and options.threads <= _FEW_THREADS and not options.has_portable_copies


def _typical_sizes(shape: Shape) -> list[float]:
    if is_known(shape):
        return [float(size) for size in numbers(shape)]
    sizes = [float(min(max(typical(size), 2), 2**24)) for size in shape]
    while math.prod(sizes) > _MAX_TYPICAL_ELEMENTS and max(sizes) >= 4:
        largest = sizes.index(max(sizes))
        sizes[largest] //= 2
    return sizes


def _with_split_axes(shape: Shape, axes: tuple[int, ...], costs: Costs) -> Iterator[tuple[Shape, tuple[int, ...]]]:
    """The problem itself, and with either innermost axis cut into blocks that an extra copy can bring together."""
    yield shape, axes
    innermost = len(axes) - 1
    if costs.target != "cpu" or not costs.may_split or len(axes) >= EXACT_RANK - 1 or axes[-1] == innermost:
        return
    for axis in (innermost, axes[-1]):
        size = numbers(shape)[axis]
        divisors = [part for part in range(_CACHE_BLOCK // 8, min(2 * _CACHE_BLOCK, size // 2) + 1) if size % part == 0]
        if divisors:
            part = min(divisors, key=lambda divisor: max(divisor / _CACHE_BLOCK, _CACHE_BLOCK / divisor))
            yield (*shape[:axis], size // part, part, *shape[axis + 1 :]), _with_axis_split(axes, axis)


def _as_copy(copy: BlockCopy, shape: Sequence[Size]) -> Copy:
    blocks, order = [product(shape[axis] for axis in block) for block in copy.blocks], copy.order
    by_concat, dim, parts = copy.way
    if parts > 1:
        cut = order[-1 - dim]
        blocks[cut : cut + 1] = [parts, blocks[cut] // parts]
        order = _with_axis_split(order, cut)
    return Copy(stored_ne(blocks), permute_arguments(order), (BY_CONCAT,) if by_concat else ())


def _with_axis_split(axes: Sequence[int], axis: int) -> tuple[int, ...]:
    return tuple(new for old in axes for new in ((old, old + 1) if old == axis else (old + (old > axis),)))


def _after(copy: BlockCopy, shape: Shape, axes: Sequence[int]) -> tuple[Shape, tuple[int, ...]]:
    """The collapsed problem that is left after a copy."""
    in_memory = [axis for block in copy.order for axis in copy.blocks[block]]
    runs = neighbour_runs([in_memory.index(axis) for axis in axes])
    merged = tuple(product(shape[in_memory[position]] for position in run) for run in sorted(runs))
    return merged, ranks([run[0] for run in runs])
