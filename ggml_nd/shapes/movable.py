"""NumPy's and PyTorch's shape methods, reduced to moves. The lazy tensor and pasted lines both rest on this."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.conditions import Assumptions
from ggml_nd.shapes.indexing import index_moves
from ggml_nd.shapes.moves import Broadcast, Move, Permute, Reshape, Slice, shape_after
from ggml_nd.shapes.orders import checked_axes, checked_axis, checked_permutation, checked_shape, is_sequence
from ggml_nd.shapes.size import Shape, Size, as_int, as_size, floor_divide, product

M = TypeVar("M", bound="Movable")
F = TypeVar("F", bound=Callable[..., Any])
_MAX_PARTS = 1 << 16


def _spread(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """Both `f(2, 3)` and `f((2, 3))`."""
    return tuple(arguments[0] if len(arguments) == 1 and is_sequence(arguments[0]) else arguments)


def either(axis: Any, dim: Any, default: Any) -> Any:
    """NumPy says `axis` where PyTorch says `dim`."""
    return axis if axis is not None else dim if dim is not None else default


def _all_or_nothing(method: F) -> F:
    @wraps(method)
    def attempted(self: Movable, *arguments: Any, **keywords: Any) -> Any:
        with self._assumptions.attempt():
            return method(self, *arguments, **keywords)

    return cast(F, attempted)


class Movable(ABC):
    _assumptions: Assumptions

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @abstractmethod
    def _moved(self: M, *moves: Move) -> M: ...

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @_all_or_nothing
    def reshape(self: M, *shape: Any) -> M:
        """One size may be -1."""
        asked = tuple(as_size(size) for size in _spread(shape))
        if asked.count(-1) > 1:
            raise GgmlNdError(f"only one size may be -1, but the shape is {asked}")
        given, total = product(checked_shape(size for size in asked if size != -1)), product(self.shape)
        if -1 in asked and given == 0:
            raise GgmlNdError(f"-1 could be anything in {asked}, since another size is 0")
        sizes = tuple(self._assumptions.quotient(total, given) if size == -1 else size for size in asked)
        if not self._assumptions.equal(total, product(sizes)):
            raise GgmlNdError(f"cannot reshape {self.shape}, which has {total} elements, into {asked}")
        return self._moved(Reshape(checked_shape(sizes)))

    view = reshape

    def permute(self: M, *axes: Any, dims: Any = None) -> M:
        return self._moved(Permute(checked_permutation(either(dims, None, _spread(axes)), self.shape)))

    def swapaxes(self: M, first: int, second: int) -> M:
        order = list(range(self.ndim))
        i, j = checked_axis(first, self.shape), checked_axis(second, self.shape)
        order[i], order[j] = j, i
        return self.permute(order)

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

    @_all_or_nothing
    def unflatten(self: M, dim: int, sizes: Any) -> M:
        axis, shape = checked_axis(dim, self.shape), self.shape
        # Splitting the axis by itself finds a -1 even when other axes are empty.
        parts = Trace((shape[axis],), self._assumptions).reshape(sizes).shape
        return self.reshape(*shape[:axis], *parts, *shape[axis + 1 :])

    def squeeze(self: M, axis: Any = None, *, dim: Any = None) -> M:
        """Drops the given axes, or all, where their size is 1."""
        chosen = checked_axes(either(axis, dim, range(self.ndim)), self.shape)
        if axis is not None or dim is not None:  # whoever names an axis expects it to go
            dropped = [index for index in chosen if self._assumptions.equal(self.shape[index], 1)]
        else:
            dropped = [index for index in chosen if self.shape[index] == 1]
        return self.reshape([size for index, size in enumerate(self.shape) if index not in dropped])

    def unsqueeze(self: M, dim: Any) -> M:
        shape = list(self.shape)
        for axis in sorted(checked_axes(dim, shape, extra=len(_spread([dim])))):
            shape.insert(axis, 1)
        return self.reshape(shape)

    def contiguous(self: M) -> M:
        """Costs nothing: a copy is made when a consumer needs one."""
        return self._moved()

    clone = contiguous

    @_all_or_nothing
    def __getitem__(self: M, index: Any) -> M:
        return self._moved(*index_moves(self.shape, index, self._assumptions))

    @_all_or_nothing
    def broadcast_to(self: M, *shape: Any) -> M:
        target = checked_shape(_spread(shape))
        padded = (1,) * (len(target) - self.ndim) + self.shape
        if len(padded) > len(target) or not all(
            a == 1 or self._assumptions.equal(a, b) for a, b in zip(padded, target)
        ):
            raise GgmlNdError(f"cannot broadcast {self.shape} to {target}")
        return self._moved(Reshape(padded), Broadcast(tuple(b if a == 1 else a for a, b in zip(padded, target))))

    def expand(self: M, *sizes: Any) -> M:
        """broadcast_to, where -1 keeps an axis as it is."""
        asked = _spread(sizes)
        padded = (-1,) * (len(asked) - self.ndim) + self.shape
        return self.broadcast_to([old if new == -1 else new for old, new in zip(padded, asked)])

    def tile(self: M, *counts: Any) -> M:
        times = checked_shape(_spread(counts))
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
        spread = self.unsqueeze(position).broadcast_to(*shape[:position], count, *shape[position:])
        return spread.reshape(*shape[:axis], shape[axis] * count, *shape[axis + 1 :])

    def repeat(self: M, *counts: Any, axis: int | None = None) -> M:
        """NumPy's `repeat(n, axis=a)` repeats each element; PyTorch's `repeat(n0, n1, ...)` tiles."""
        if axis is not None and len(counts) == 1:
            return self.repeat_interleave(counts[0], axis)
        if axis is not None or not counts:
            raise GgmlNdError("write repeat(n, axis=a) to repeat each element, or repeat(n0, n1, ...) to tile")
        fits_numpy = len(counts) <= 2 and not is_sequence(counts[0])
        if len(counts) == 2 and fits_numpy:
            fits_numpy = isinstance(counts[1], int) and -self.ndim <= counts[1] < self.ndim
        fits_torch = len(_spread(counts)) >= self.ndim
        if fits_numpy and fits_torch:
            written = ", ".join(map(str, counts))
            raise GgmlNdError(
                f"repeat({written}) on shape {self.shape} tiles in PyTorch but repeats each element in NumPy; "
                f"write tile({written}) or repeat_interleave({written})"
            )
        if not fits_numpy and not fits_torch:
            raise GgmlNdError(f"repeat needs a count for each axis of {self.shape}, but got {_spread(counts)}")
        return self.repeat_interleave(*counts) if fits_numpy else self.tile(*counts)

    @_all_or_nothing
    def split(self: M, sizes: Any, axis: int | None = None, *, dim: int | None = None) -> tuple[M, ...]:
        """Parts of the given size, or of each size in a list, as in PyTorch."""
        index = checked_axis(either(axis, dim, 0), self.shape)
        total = self._assumptions.simplify(self.shape[index])
        if is_sequence(sizes):
            parts = [checked_shape([size])[0] for size in sizes]
        else:
            (size,) = checked_shape([sizes])
            count = floor_divide(total, self._assumptions.simplify(size)) if total != 0 else 1
            if not isinstance(count, int) or count > _MAX_PARTS:
                raise GgmlNdError(f"cannot split {total} into parts of {size}: their number is open or too large")
            rest = total - count * size if isinstance(total, int) else 0
            parts = [size] * count + [rest] * (rest != 0) if total != 0 else [0]
        if not self._assumptions.equal(total, sum(parts)):
            raise GgmlNdError(f"the parts {tuple(parts)} do not add up to axis {index} of {self.shape}")
        pieces, start = [], as_size(0)
        for part in parts:
            pieces.append(self._moved(Slice(index, start, part, 1)))
            start = start + part
        return tuple(pieces)

    def chunk(self: M, chunks: int, axis: int | None = None, *, dim: int | None = None) -> tuple[M, ...]:
        index, count = checked_axis(either(axis, dim, 0), self.shape), as_int(chunks, "the number of chunks")
        if not 0 < count <= _MAX_PARTS:
            raise GgmlNdError(f"the number of chunks must be from 1 to {_MAX_PARTS}, not {count}")
        total = self.shape[index]
        if isinstance(total, int) and total:
            return self.split(-(-total // count), index)
        return self.split([total // count] * count, index)

    def unbind(self: M, axis: int | None = None, *, dim: int | None = None) -> tuple[M, ...]:
        index = checked_axis(either(axis, dim, 0), self.shape)
        return tuple(part.squeeze(index) for part in self.split(1, index)) if self.shape[index] != 0 else ()


class Trace(Movable):
    """A tensor with no data, which remembers its moves."""

    def __init__(self, start: Shape, assumptions: Assumptions, moves: tuple[Move, ...] = ()) -> None:
        self.start, self.moves, self._assumptions = start, moves, assumptions
        self._shape = start
        for move in moves:
            self._shape = shape_after(move, self._shape)

    @property
    def shape(self) -> Shape:
        return self._shape

    def _moved(self, *moves: Move) -> Trace:
        return Trace(self.start, self._assumptions, self.moves + moves)

    apply = _moved
