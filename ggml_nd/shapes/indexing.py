"""NumPy's basic indexing, reduced to moves."""

from __future__ import annotations

from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.conditions import Assumptions
from ggml_nd.shapes.moves import Move, Reshape, Slice
from ggml_nd.shapes.orders import checked_shape
from ggml_nd.shapes.size import Shape, Size, Symbolic, as_size, choose, is_known, is_negative, maximum, minimum


def is_basic(item: Any) -> bool:
    is_number = isinstance(item, Symbolic) or (hasattr(item, "__index__") and getattr(item, "ndim", 0) == 0)
    return not isinstance(item, bool) and (is_number or item is None or item is ... or isinstance(item, slice))


def index_moves(shape: Shape, index: Any, assumptions: Assumptions) -> list[Move]:
    items = list(index) if isinstance(index, tuple) else [index]
    for item in items:
        if not is_basic(item):
            raise GgmlNdError(f"only numbers, slices, ... and None can index a tensor, not {type(item).__name__}")
    used = sum(item is not None and item is not ... for item in items)
    if used > len(shape) or items.count(...) > 1:
        raise GgmlNdError(f"too many indices for shape {shape}")
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * (len(shape) - used)

    moves: list[Move] = []
    result: list[Size] = []
    axes = iter(range(len(shape)))
    for item in items:
        if item is None:
            result.append(1)
            continue
        axis = next(axes)
        size = shape[axis]
        if isinstance(item, slice):
            move = sliced(axis, size, item, assumptions)
            result.append(move.count)
        else:
            position = as_size(item)
            if not (assumptions.at_most(-position, size) and assumptions.at_most(position + 1, size)):
                raise GgmlNdError(f"index {item} is out of range for axis {axis} of shape {shape}")
            move = Slice(axis, from_front(position, size, assumptions), 1, 1)
        if move != Slice(axis, 0, size, 1):
            moves.append(move)
    return [*moves, Reshape(checked_shape(result))]


def from_front(position: Size, size: Size, assumptions: Assumptions) -> Size:
    position = assumptions.simplify(position)
    return assumptions.simplify(choose(position, position + size, position))


def sliced(axis: int, size: Size, item: slice, assumptions: Assumptions) -> Slice:
    start, stop, step = (None if part is None else as_size(part) for part in (item.start, item.stop, item.step))
    step = 1 if step is None else step
    if step == 0:
        raise GgmlNdError("a slice's step cannot be 0")
    if isinstance(size, int) and is_known(part for part in (start, stop, step) if part is not None):
        span = range(size)[start:stop:step]  # type: ignore[index]
        return Slice(axis, span.start if span else 0, len(span), span.step if len(span) > 1 else 1)
    if is_negative(step):
        raise GgmlNdError(f"a negative step needs a known size, but axis {axis} has size {size}")
    (step,) = assumptions.extents([step])
    assumptions.nonzero(step)
    simplify = assumptions.simplify
    # A start past the end needs no clamp, nor an end before the start: the slice is empty, and ggml reads nothing.
    first = 0 if start is None else simplify(choose(start, maximum(start + size, 0), start))
    end = size if stop is None else simplify(choose(stop, stop + size, minimum(stop, size)))
    is_tail = stop is None and isinstance(start, int) and start < 0
    length = minimum(size, -as_size(start)) if is_tail else maximum(end - first, 0)
    return Slice(axis, first, simplify((simplify(length) + step - 1) // step), step)


def is_advanced(index: Any) -> bool:
    return not all(map(is_basic, index if isinstance(index, tuple) else [index]))
