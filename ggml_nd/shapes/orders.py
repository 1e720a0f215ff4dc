"""The one place that converts between NumPy's order (`shape`, `axes`) and ggml's (`ne`, ggml_permute's arguments)."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.size import MAX_SIZE, Shape, Size, as_int, as_size, is_negative, product, terms_of

MAX_AXES = 64
GGML_DIMS = 4


def stored_ne(shape: Sequence[Size]) -> Shape:
    """The three innermost axes go to ne[0..2], and the rest merge in ne[3]."""
    padded = (1, 1, 1, *shape)
    return (padded[-1], padded[-2], padded[-3], product(padded[:-3]))


def shape_of(ne: Sequence[Size]) -> Shape:
    return tuple(reversed(ne))


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def ranks(values: Sequence[int]) -> tuple[int, ...]:
    """Each value's place among them all, counted from the smallest."""
    return inverse(inverse(values))


def permute_arguments(axes: Sequence[int]) -> tuple[int, ...]:
    """ggml_permute's arguments for NumPy's `axes`: counted from the inside, and saying where each dim goes."""
    last = len(axes) - 1
    return (*(last - position for position in reversed(inverse(axes))), *range(len(axes), GGML_DIMS))


def permuted_axes(arguments: Sequence[int]) -> tuple[int, ...]:
    """NumPy's four `axes` for ggml_permute's arguments."""
    return tuple(GGML_DIMS - 1 - source for source in reversed(inverse(arguments)))


def is_sequence(value: Any) -> bool:
    """An array of no axes claims to be iterable, but is a number."""
    return isinstance(value, Iterable) and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) != 0


def as_tuple(values: Any, what: str) -> tuple[Any, ...]:
    if not is_sequence(values):
        raise GgmlNdError(f"{what} must be a sequence, not {values!r}")
    return tuple(values)


def checked_shape(sizes: Any) -> Shape:
    shape = tuple(as_size(size) for size in as_tuple(sizes, "a shape"))
    if len(shape) > MAX_AXES:
        raise GgmlNdError(f"a tensor may have at most {MAX_AXES} axes, not {len(shape)}")
    if any(is_negative(size) for size in shape):
        raise GgmlNdError(f"the shape {shape} has a negative size")
    if any(abs(count) > MAX_SIZE for count in terms_of(product(size for size in shape if size != 0)).values()):
        raise GgmlNdError(f"the shape {shape} overflows ggml's 64-bit element count")
    return shape


def checked_axis(axis: Any, shape: Sequence[Size], extra: int = 0) -> int:
    """A possibly negative axis, counted from the front. `extra` is the number of axes about to be inserted."""
    index, rank = as_int(axis, "an axis"), len(shape) + extra
    if not -rank <= index < rank:
        raise GgmlNdError(f"axis {index} is out of range for shape {tuple(shape)}")
    return index % rank


def checked_axes(axes: Any, shape: Sequence[Size], extra: int = 0) -> tuple[int, ...]:
    """One axis or several, all different."""
    given = as_tuple(axes, "axes") if is_sequence(axes) else (axes,)
    result = tuple(checked_axis(axis, shape, extra) for axis in given)
    for axis in result:
        if result.count(axis) > 1:
            raise GgmlNdError(f"axis {axis} is repeated in {given}, for shape {tuple(shape)}")
    return result


def checked_permutation(axes: Any, shape: Sequence[Size]) -> tuple[int, ...]:
    result = checked_axes(axes, shape)
    if missing := [axis for axis in range(len(shape)) if axis not in result]:
        raise GgmlNdError(f"axis {missing[0]} is missing from {result}: shape {tuple(shape)} has {len(shape)} axes")
    return result


def replaced(shape: Shape, axis: int, *sizes: Size) -> Shape:
    """The shape with these sizes in the place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
