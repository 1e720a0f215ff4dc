"""NumPy's and PyTorch's shape methods, reduced to moves. The lazy tensor and pasted lines both rest on this."""

from __future__ import annotations

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeVar

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.conditions import Assumptions, Condition
from ggml_nd.shapes.indexing import from_front, index_moves
from ggml_nd.shapes.moves import Broadcast, Move, Permute, Reshape, Slice, shape_after
from ggml_nd.shapes.orders import checked_axes, checked_axis, checked_permutation, checked_shape, is_sequence
from ggml_nd.shapes.size import Shape, Size, as_int, as_size, floor_divide, minimum, product

M = TypeVar("M", bound="Movable")
_MAX_PARTS = 1 << 16


def spread(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """Both `f(2, 3)` and `f((2, 3))`."""
    return tuple(arguments[0] if len(arguments) == 1 and is_sequence(arguments[0]) else arguments)


def either(axis: Any, dim: Any, default: Any) -> Any:
    """NumPy says `axis` where PyTorch says `dim`."""
    return axis if axis is not None else dim if dim is not None else default


def _inferred(shape: Shape, wanted: Sequence[Any], assumptions: Assumptions) -> Shape:
    asked, total = tuple(map(as_size, wanted)), product(shape)
    if asked.count(-1) > 1:
        raise GgmlNdError(f"only one size may be -1, but the shape is {asked}")
    given = product(assumptions.extents(checked_shape(size for size in asked if size != -1)))
    if -1 in asked and not assumptions.nonzero(given):
        raise GgmlNdError(f"-1 could be anything in {asked}, since another size is 0")
    sizes = [assumptions.quotient(total, given) if size == -1 else size for size in asked]
    if not assumptions.equal(total, product(sizes)):
        raise GgmlNdError(f"cannot reshape {shape}, which has {total} elements, into {asked}")
    return checked_shape(map(assumptions.simplify, sizes))


class Movable(ABC):
    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @abstractmethod
    def _assume(self) -> Assumptions:
        """Where an operation collects what it requires of open sizes."""

    @abstractmethod
    def _moved(self: M, assumptions: Assumptions, *moves: Move) -> M: ...

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def reshape(self: M, *shape: Any) -> M:
        """One size may be -1."""
        assumptions = self._assume()
        return self._moved(assumptions, Reshape(_inferred(self.shape, spread(shape), assumptions)))

    view = reshape

    def permute(self: M, *axes: Any, dims: Any = None) -> M:
        return self._moved(self._assume(), Permute(checked_permutation(either(dims, None, spread(axes)), self.shape)))

    def swapaxes(self: M, first: int, second: int) -> M:
        order = list(range(self.ndim))
        i, j = (checked_axis(axis, self.shape or (1,)) for axis in (first, second))
        return self.permute([j if axis == i else i if axis == j else axis for axis in order])

    def transpose(self: M, *axes: Any, dim0: int | None = None, dim1: int | None = None) -> M:
        """Two axes swap, as in PyTorch. A whole order permutes, and none reverses, as in NumPy."""
        axes += tuple(axis for axis in (dim0, dim1) if axis is not None)
        if len(axes) == 2:
            return self.swapaxes(*axes)
        return self.permute(*axes) if axes else self.permute(range(self.ndim)[::-1])

    @property
    def T(self: M) -> M:
        return self.transpose()

    @property
    def mT(self: M) -> M:
        return self.swapaxes(-1, -2)

    def movedim(self: M, source: Any, destination: Any) -> M:
        sources, places = checked_axes(source, self.shape), checked_axes(destination, self.shape)
        if len(sources) != len(places):
            raise GgmlNdError(f"cannot move axes {sources} to {places}: their numbers differ")
        order = [axis for axis in range(self.ndim) if axis not in sources]
        for place, axis in sorted(zip(places, sources)):
            order.insert(place, axis)
        return self.permute(order)

    moveaxis = movedim

    def flatten(self: M, start_dim: int = 0, end_dim: int = -1) -> M:
        shape = self.shape or (1,)
        first, last = checked_axis(start_dim, shape), checked_axis(end_dim, shape)
        if first > last:
            raise GgmlNdError(f"cannot flatten {shape} from axis {start_dim} back to axis {end_dim}")
        return self.reshape(*shape[:first], product(shape[first : last + 1]), *shape[last + 1 :])

    def unflatten(self: M, dim: int, sizes: Any) -> M:
        axis, shape = checked_axis(dim, self.shape), self.shape
        # Splitting the axis by itself finds a -1 even when other axes are empty.
        assumptions = self._assume()
        parts = _inferred((shape[axis],), spread([sizes]), assumptions)
        return self._moved(assumptions, Reshape(checked_shape((*shape[:axis], *parts, *shape[axis + 1 :]))))

    def squeeze(self: M, axis: Any = None, *, dim: Any = None) -> M:
        """Drops the given axes, or all, where their size is 1."""
        shape, assumptions = self.shape, self._assume()
        chosen = checked_axes(either(axis, dim, range(self.ndim)), shape or (1,))
        if axis is not None or dim is not None:  # whoever names an axis expects it to go
            dropped = [index for index in chosen if shape and assumptions.equal(shape[index], 1)]
        else:  # the rank cannot depend on a run-time size
            dropped = [index for index in chosen if not assumptions.require(Condition(shape[index], "!=", 1))]
        return self._moved(assumptions, Reshape(tuple(n for index, n in enumerate(shape) if index not in dropped)))

    def unsqueeze(self: M, dim: Any) -> M:
        shape = list(self.shape)
        for axis in sorted(checked_axes(dim, shape, extra=len(spread([dim])))):
            shape.insert(axis, 1)
        return self.reshape(shape)

    def contiguous(self: M) -> M:
        """Costs nothing: a copy is made when a consumer needs one."""
        return self._moved(self._assume())

    clone = contiguous

    def __getitem__(self: M, index: Any) -> M:
        assumptions = self._assume()
        return self._moved(assumptions, *index_moves(self.shape, index, assumptions))

    def select(self: M, dim: int, index: Any) -> M:
        return self[(*[slice(None)] * checked_axis(dim, self.shape), as_size(index))]

    def narrow(self: M, dim: int, start: Any, length: Any) -> M:
        axis, assumptions = checked_axis(dim, self.shape), self._assume()
        size, (count,) = self.shape[axis], assumptions.extents([as_size(length)])
        first = from_front(as_size(start), size, assumptions)
        if not (assumptions.at_most(-as_size(start), size) and assumptions.at_most(first + count, size)):
            raise GgmlNdError(f"{length} elements from {start} on leave axis {dim} of shape {self.shape}")
        return self._moved(assumptions, Slice(axis, first, count, 1))

    def broadcast_to(self: M, *shape: Any) -> M:
        assumptions = self._assume()
        target = assumptions.extents(checked_shape(spread(shape)))
        padded = (1,) * (len(target) - self.ndim) + self.shape
        parts: list[tuple[Size, Size]] = []  # how often each axis stands in the result, and its size
        for a, b in zip(map(assumptions.simplify, padded), target):
            may_be_1 = not isinstance(a, int) and a != b
            if a != 1 and not assumptions.require(Condition(a, "broadcasts" if may_be_1 else "==", b)):
                break
            parts.append((b - a + 1 if may_be_1 or a == 1 else 1, a))
        if len(parts) < len(padded):
            raise GgmlNdError(f"cannot broadcast {self.shape} to {target}")
        if all(1 in part for part in parts):
            return self._moved(assumptions, Reshape(padded), Broadcast(tuple(map(product, parts))))
        single = tuple(n for _, size in parts for n in (1, size))
        repeated = tuple(n for part in parts for n in part)
        return self._moved(assumptions, Reshape(single), Broadcast(repeated), Reshape(target))

    def expand(self: M, *sizes: Any) -> M:
        """broadcast_to, where -1 keeps an axis as it is."""
        asked = spread(sizes)
        padded = (-1,) * (len(asked) - self.ndim) + self.shape
        return self.broadcast_to([old if new == -1 else new for old, new in zip(padded, asked)])

    def tile(self: M, *counts: Any) -> M:
        times = checked_shape(spread(counts))
        rank = max(len(times), self.ndim)
        result = self.reshape((1,) * (rank - self.ndim) + self.shape)
        for axis, count in enumerate(times, rank - len(times)):
            result = result._repeated(axis, count, position=axis)
        return result

    def repeat_interleave(self: M, repeats: Any, axis: int | None = None, *, dim: int | None = None) -> M:
        """Repeats each element in place; with no axis, of the flattened tensor."""
        if axis is None and dim is None:
            return self.flatten().repeat_interleave(repeats, 0)
        index = checked_axis(either(axis, dim, None), self.shape)
        return self._repeated(index, checked_shape([repeats])[0], position=index + 1)

    def _repeated(self: M, axis: int, count: Size, position: int) -> M:
        shape = self.shape
        copies = self.unsqueeze(position).broadcast_to(*shape[:position], count, *shape[position:])
        return copies.reshape(*shape[:axis], shape[axis] * count, *shape[axis + 1 :])

    def repeat(self: M, *counts: Any, axis: int | None = None) -> M:
        """NumPy's `repeat(n, axis=a)` repeats each element; PyTorch's `repeat(n0, n1, ...)` tiles."""
        if axis is not None and len(counts) == 1:
            return self.repeat_interleave(counts[0], axis)
        if axis is not None or not counts:
            raise GgmlNdError("write repeat(n, axis=a) to repeat each element, or repeat(n0, n1, ...) to tile")
        fits_numpy = len(counts) <= 2 and not is_sequence(counts[0])
        if len(counts) == 2 and fits_numpy:
            fits_numpy = isinstance(counts[1], int) and -self.ndim <= counts[1] < self.ndim
        fits_torch = len(spread(counts)) >= self.ndim
        if fits_numpy and fits_torch:
            written = ", ".join(map(str, counts))
            raise GgmlNdError(
                f"repeat({written}) on shape {self.shape} tiles in PyTorch but repeats each element in NumPy; "
                f"write tile({written}) or repeat_interleave({written})"
            )
        if not fits_numpy and not fits_torch:
            raise GgmlNdError(f"repeat needs a count for each axis of {self.shape}, but got {spread(counts)}")
        return self.repeat_interleave(*counts) if fits_numpy else self.tile(*counts)

    def split(self: M, sizes: Any, axis: int | None = None, *, dim: int | None = None) -> tuple[M, ...]:
        """Parts of the given size, or of each size in a list, as in PyTorch."""
        index = checked_axis(either(axis, dim, 0), self.shape)
        total, assumptions = self.shape[index], self._assume()
        if is_sequence(sizes):
            parts = list(assumptions.extents(checked_shape(sizes)))
        else:
            (size,) = assumptions.extents(checked_shape([sizes]))
            count = floor_divide(assumptions.simplify(total), size) if total != 0 else 1
            if not isinstance(count, int) or count > _MAX_PARTS:
                raise GgmlNdError(f"cannot split {total} into parts of {size}: their number is open or too large")
            rest = total - count * size if isinstance(total, int) else 0
            parts = [*[size] * count, *([rest] if rest != 0 else [])] if total != 0 else [0]
            if total != 0 and len(parts) > 1:  # an empty axis has one part
                assumptions.nonzero(size)
        if not parts or not assumptions.equal(total, sum(parts)):
            raise GgmlNdError(f"the parts {tuple(parts)} do not add up to axis {index} of {self.shape}")
        return self._cut(assumptions, index, parts)

    def _cut(self: M, assumptions: Assumptions, axis: int, sizes: Sequence[Size]) -> tuple[M, ...]:
        starts = itertools.accumulate(sizes, initial=as_size(0))
        return tuple(self._moved(assumptions, Slice(axis, start, size, 1)) for start, size in zip(starts, sizes))

    def chunk(self: M, chunks: int, axis: int | None = None, *, dim: int | None = None) -> tuple[M, ...]:
        """PyTorch gives fewer chunks where the last would be empty. An open size is required to give all."""
        index, count = checked_axis(either(axis, dim, 0), self.shape), as_int(chunks, "the number of chunks")
        if not 0 < count <= _MAX_PARTS:
            raise GgmlNdError(f"the number of chunks must be from 1 to {_MAX_PARTS}, not {count}")
        total, assumptions = self.shape[index], self._assume()
        size = (total + count - 1) // count
        if isinstance(total, int) and total:
            return self.split(size, index)
        if size * count != total:
            assumptions.at_most((count - 1) * size + minimum(total, 1), total)
        return self._cut(assumptions, index, [*[size] * (count - 1), total - (count - 1) * size])

    def unbind(self: M, axis: int | None = None, *, dim: int | None = None) -> tuple[M, ...]:
        index = checked_axis(either(axis, dim, 0), self.shape)
        return tuple(part.squeeze(index) for part in self.split(1, index)) if self.shape[index] != 0 else ()


class Trace(Movable):
    """A tensor with no data, which remembers its moves. All traces of one text share their assumptions."""

    def __init__(self, start: Shape, assumptions: Assumptions, moves: tuple[Move, ...] = ()) -> None:
        assumptions.extents(start)
        self.start, self.moves, self._assumptions = tuple(map(assumptions.facts.unsigned, start)), moves, assumptions
        self._shape = start
        for move in moves:
            self._shape = shape_after(move, self._shape)

    @property
    def shape(self) -> Shape:
        return tuple(map(self._assumptions.facts.unsigned, self._shape))

    def _assume(self) -> Assumptions:
        return self._assumptions

    def _moved(self, assumptions: Assumptions, *moves: Move) -> Trace:
        return self.apply(*moves)

    def apply(self, *moves: Move) -> Trace:
        result = copy.copy(self)
        result.moves += moves
        for move in moves:
            result._shape = shape_after(move, result._shape)
        return result
