"""Dropping axes of size 1 and merging neighbours."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.orders import as_tuple, checked_axis, checked_permutation, checked_shape, ranks
from ggml_nd.shapes.size import Size, as_int, numbers, product


class Factor(NamedTuple):
    """A run of `size` elements, `stride` elements apart."""

    size: Size
    stride: Size


def coalesce(factors: Iterable[Factor]) -> tuple[Factor, ...]:
    """The fewest factors, outermost first, that visit the same offsets in the same order."""
    merged: list[Factor] = []
    for factor in factors:
        if factor.size == 1:
            continue
        if merged and merged[-1].stride == factor.size * factor.stride:
            factor = Factor(merged.pop().size * factor.size, factor.stride)
        merged.append(factor)
    return tuple(merged)


def neighbour_runs(axes: Sequence[int]) -> list[list[int]]:
    """`axes`, cut wherever the next axis is not the next in the input."""
    runs: list[list[int]] = []
    for axis in axes:
        if runs and runs[-1][-1] + 1 == axis:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


def collapse(shape: Sequence[int], axes: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The smallest shape and axes for which `numpy.transpose` moves the data in the same way.

    >>> collapse((2, 3, 4, 5, 120), (0, 4, 1, 2, 3))
    ((2, 60, 120), (0, 2, 1))
    """
    sizes = numbers(checked_shape(shape))
    kept = [axis for axis, size in enumerate(sizes) if size != 1]
    runs = neighbour_runs([kept.index(axis) for axis in checked_permutation(axes, sizes) if axis in kept])
    merged = numbers(product(sizes[kept[axis]] for axis in run) for run in sorted(runs))
    return merged, ranks([run[0] for run in runs])


def collapse_dims(
    sizes: Sequence[int], strides: Sequence[int], exclude: int | None = None
) -> tuple[tuple[int, ...], tuple[int, ...], int | None]:
    """The fewest sizes and strides that visit the same offsets in the same order, and where axis `exclude` went.

    >>> collapse_dims((2, 3, 4, 5), (60, 20, 5, 1), exclude=2)
    ((6, 4, 5), (20, 5, 1), 1)
    """
    shape = numbers(checked_shape(sizes))
    steps = [as_int(stride, "a stride") for stride in as_tuple(strides, "strides")]
    if len(steps) != len(shape):
        raise GgmlNdError(f"there are {len(shape)} sizes but {len(steps)} strides")
    factors = [Factor(size, stride) for size, stride in zip(shape, steps)]
    if exclude is None:
        merged = coalesce(factors)
    else:
        axis = checked_axis(exclude, shape)
        before = coalesce(factors[:axis])
        merged, exclude = (*before, factors[axis], *coalesce(factors[axis + 1 :])), len(before)
    return numbers(factor.size for factor in merged), numbers(factor.stride for factor in merged), exclude
