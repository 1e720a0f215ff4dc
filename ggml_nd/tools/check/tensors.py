"""A model of the ggml calls that only move data: when each aborts, and where each element of its result comes from.

`calls/` holds our own code to what every backend takes. Hand-written code is held only to what ggml itself accepts.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.dtypes import DType
from ggml_nd.shapes.orders import GGML_DIMS, inverse
from ggml_nd.tools.check.terms import TracedNumber, fold
from ggml_nd.traversal import postorder

Numbers = tuple[TracedNumber, ...]
Positions = NDArray[np.int64]
ZERO, ONE = TracedNumber(0), TracedNumber(1)
_VIEWS = ("reshape", "permute", "view")


class WouldAbortError(GgmlNdError):
    """The code is readable, and wrong: it would abort, crash or read out of bounds, because `cause` is true."""

    def __init__(self, problem: str, cause: TracedNumber = ONE, is_deliberate: bool = False) -> None:
        super().__init__(problem)
        self.cause, self.is_deliberate = cause, is_deliberate


@dataclass(frozen=True, eq=False)
class TracedTensor:
    op: str  # ggml's op, or "input", "zeros", or "new" for a tensor without values
    sources: tuple[TracedTensor, ...]
    args: Numbers  # for an input, the number of its first element
    dtype: DType
    ne: Numbers
    nb: Numbers
    viewed: TracedTensor | None = None  # the tensor that owns its memory
    offset: TracedNumber = ZERO

    @property
    def owner(self) -> TracedTensor:
        return self.viewed or self

    @cached_property
    def extents(self) -> tuple[int, ...]:
        return tuple(extent.value for extent in self.ne)

    @cached_property
    def count(self) -> TracedNumber:
        return fold("*", self.ne, 1)

    @cached_property
    def is_contiguous(self) -> TracedNumber:
        """As ggml_is_contiguous, which ignores the strides of dims of size 1."""
        if self.op not in ("permute", "view"):
            return ONE
        dims = zip(self.ne, self.nb, _dense(self.dtype, self.ne))
        return fold("and", (fold("or", (size.equals(1), stride.equals(dense)), 0) for size, stride, dense in dims), 1)

    @cached_property
    def byte_count(self) -> TracedNumber:
        if not self.count.value:
            return ZERO
        return fold("+", ((size - 1) * stride for size, stride in zip(self.ne, self.nb)), self.dtype.block_bytes)

    @property
    def is_copy(self) -> bool:
        return self.op not in (*_VIEWS, "input", "zeros", "new")


def upstream(tensors: Iterable[TracedTensor]) -> list[TracedTensor]:
    """These tensors and all that they come from, sources first."""
    return postorder(tensors, lambda tensor: tensor.sources[::-1])


def abort_if(failed: TracedNumber, problem: str) -> None:
    if failed.value:
        raise WouldAbortError(problem, failed)


def _dense(dtype: DType, ne: Sequence[TracedNumber]) -> Numbers:
    return tuple(itertools.accumulate(ne[:-1], TracedNumber.__mul__, initial=TracedNumber(dtype.block_bytes)))


def padded(ne: Sequence[TracedNumber]) -> Numbers:
    for extent in ne:
        abort_if(extent < 0, f"an extent is negative: ne = {list(ne)}")
    return (*ne, *[ONE] * (GGML_DIMS - len(ne)))


def fresh(
    op: str, sources: Sequence[TracedTensor], args: Sequence[TracedNumber], dtype: DType, ne: Sequence[TracedNumber]
) -> TracedTensor:
    ne = padded(ne)
    return TracedTensor(op, tuple(sources), tuple(args), dtype, ne, _dense(dtype, ne))


def _need_type(name: str, x: TracedTensor, *allowed: str) -> None:
    if x.dtype.name not in allowed:
        raise WouldAbortError(f"{name} has no kernel for {x.dtype.name}")


def _need_rows(name: str, x: TracedTensor) -> None:
    abort_if(x.nb[0].differs(x.dtype.block_bytes), f"{name} needs a tensor whose rows are contiguous")


def _need_contiguous(name: str, x: TracedTensor) -> None:
    abort_if(x.is_contiguous.equals(0), f"{name} of a non-contiguous tensor aborts; put ggml_cont before it")


def reshape(x: TracedTensor, ne: Sequence[TracedNumber], name: str = "ggml_reshape") -> TracedTensor:
    _need_contiguous(name, x)
    ne = padded(ne)
    abort_if(
        fold("*", ne, 1).differs(x.count), f"{name} cannot turn ne = {list(x.ne)} into {list(ne)}: the counts differ"
    )
    return TracedTensor("reshape", (x,), ne, x.dtype, ne, _dense(x.dtype, ne), x.owner, x.offset)


def permute(x: TracedTensor, arguments: Sequence[TracedNumber]) -> TracedTensor:
    order = tuple(argument.value for argument in arguments)
    if sorted(order) != list(range(GGML_DIMS)):
        raise WouldAbortError(f"ggml_permute needs 0, 1, 2 and 3 once each, not {order}")
    ne, nb = (tuple(sizes[dim] for dim in inverse(order)) for sizes in (x.ne, x.nb))
    return TracedTensor("permute", (x,), tuple(arguments), x.dtype, ne, nb, x.owner, x.offset)


def view(
    x: TracedTensor, ne: Sequence[TracedNumber], strides: Sequence[TracedNumber], offset: TracedNumber
) -> TracedTensor:
    size, ne = x.dtype.block_bytes, padded(ne)
    if strides:
        _need_rows("ggml_view", x)
    for amount in (*strides, offset):
        abort_if(amount % size, f"ggml_view takes its strides and offset in bytes, so they must be multiples of {size}")
    nb = [TracedNumber(size), *strides]
    while len(nb) < GGML_DIMS:
        nb.append(nb[-1] * ne[len(nb) - 1])
    result = TracedTensor("view", (x,), (*strides, offset), x.dtype, ne, tuple(nb), x.owner, x.offset + offset)
    if result.count.value:
        is_used = [fold("and", (stride < 0, extent > 1), 1) for extent, stride in zip(ne, nb)]
        is_outside = fold(
            "or", (*is_used, result.offset < 0, result.offset + result.byte_count > x.owner.byte_count), 0
        )
        abort_if(
            fold("and", (is_outside, result.count), 1), f"ggml_view with ne = {list(ne)} reaches outside its source"
        )
    return result


def cont(x: TracedTensor) -> TracedTensor:
    return fresh("cont", [x], (), x.dtype, x.ne)


def nd_permute(x: TracedTensor, shape: Sequence[TracedNumber], axes: Sequence[TracedNumber]) -> TracedTensor:
    order = [axis.value for axis in axes]
    if sorted(order) != list(range(len(shape))):
        raise WouldAbortError(f"ggml_nd_permute needs each axis of {list(shape)} once, not {order}")
    for size in shape:
        abort_if(size < 0, f"ggml_nd_permute is given the negative size {size}")
    abort_if(fold("*", shape, 1).differs(x.count), f"ggml_nd_permute cannot read ne = {list(x.ne)} as {list(shape)}")
    ne = [shape[axis] for axis in reversed(order)]
    return fresh("nd_permute", [x], (*shape, *axes), x.dtype, [*ne[:3], fold("*", ne[3:], 1)])


def repeat(x: TracedTensor, ne: Sequence[TracedNumber]) -> TracedTensor:
    _need_type("ggml_repeat", x, "f32", "f16", "bf16", "i32", "i16")
    _need_rows("ggml_repeat", x)
    for whole, part in zip(ne, x.ne):
        abort_if(whole % part, f"ggml_repeat cannot tile ne = {list(ne)} with {list(x.ne)}")
    return fresh("repeat", [x], ne, x.dtype, ne)


def concat(a: TracedTensor, b: TracedTensor, dim: TracedNumber) -> TracedTensor:
    if not 0 <= dim.value < GGML_DIMS or a.dtype != b.dtype:
        raise WouldAbortError("ggml_concat needs a dim from 0 to 3, and tensors of one type")
    ne = list(a.ne)
    for index, (m, n) in enumerate(zip(a.ne, b.ne)):
        if index == dim.value:
            ne[index] = m + n
        else:
            abort_if(m.differs(n), f"ggml_concat cannot join ne = {list(a.ne)} and {list(b.ne)} along dim {dim}")
    return fresh("concat", [a, b], [dim], a.dtype, ne)


def pad(x: TracedTensor, amounts: Sequence[TracedNumber], op: str) -> TracedTensor:
    """A padded tensor.

    `amounts` are those before and after each dim, and `op` is "pad", "pad_circular" or "pad_reflect".
    """
    _need_type(f"ggml_{op}", x, "f32")
    if op == "pad_reflect":
        _need_contiguous("ggml_pad_reflect_1d", x)
        for amount in amounts[:2]:
            abort_if(fold("or", (amount < 0, amount + 1 > x.ne[0]), 0), f"ggml_pad_reflect_1d cannot pad by {amount}")
    return fresh(op, [x], amounts, x.dtype, [n + amounts[2 * dim] + amounts[2 * dim + 1] for dim, n in enumerate(x.ne)])


def roll(x: TracedTensor, shifts: Sequence[TracedNumber]) -> TracedTensor:
    _need_type("ggml_roll", x, "f32")
    _need_rows("ggml_roll", x)
    for shift, extent in zip(shifts, x.ne):
        is_far = fold("or", (shift + 1 > extent, shift + extent < 1), 0)
        abort_if(is_far, f"ggml_roll cannot shift a dim of {extent} by {shift}")
    return fresh("roll", [x], shifts, x.dtype, x.ne)


def _indices(flat: Positions, extents: Sequence[int]) -> list[Any]:
    indices = []
    for extent in extents:
        flat, index = np.divmod(flat, extent)
        indices.append(index)
    return indices


def _source_indices(copy: TracedTensor, indices: list[Any]) -> list[Any]:
    """The indices in its source that a copy reads for these of its own.

    An index outside the source stands for padding.
    """
    source, args = copy.sources[0], [argument.value for argument in copy.args]
    if copy.op in ("pad", "pad_circular", "pad_reflect", "roll"):
        indices = [index - shift for index, shift in zip(indices, args if copy.op == "roll" else args[::2])]
    if copy.op == "pad_reflect":
        indices[0] = source.extents[0] - 1 - abs(source.extents[0] - 1 - abs(indices[0]))
    if copy.op in ("pad_circular", "roll", "repeat"):
        indices = [index % max(extent, 1) for index, extent in zip(indices, source.extents)]
    return indices


def elements(tensor: TracedTensor, flat: Positions) -> Positions:
    """Which input elements the tensor holds at these flat positions, by their numbers. Padding is 0."""
    found = np.zeros(len(flat), np.int64)
    pending = [(tensor, _indices(flat, tensor.extents), np.arange(len(flat)))] if len(flat) else []
    while pending:
        tensor, indices, places = pending.pop()
        if not len(places):
            continue
        size, owner = tensor.dtype.block_bytes, tensor.owner
        steps = (
            index * (stride.value // size) for index, n, stride in zip(indices, tensor.extents, tensor.nb) if n > 1
        )
        flat = sum(steps, np.full(len(places), tensor.offset.value // size))
        if owner.op == "new":
            raise GgmlNdError("the result holds elements of a new tensor whose values check does not know")
        if owner.op == "zeros":
            continue
        if owner.op == "input":
            found[places] = flat + owner.args[0].value
        elif owner.op == "nd_permute":
            rank = len(owner.args) // 2
            shape, order = [n.value for n in owner.args[:rank]], [axis.value for axis in owner.args[rank:]]
            pairs = zip(_indices(flat, [shape[axis] for axis in reversed(order)]), reversed(order))
            flat = sum((index * math.prod(shape[axis + 1 :]) for index, axis in pairs), np.zeros_like(flat))
            pending.append((owner.sources[0], _indices(flat, owner.sources[0].extents), places))
        else:
            indices = _source_indices(owner, _indices(flat, owner.extents))
            for source in owner.sources:
                if owner.op in ("pad", "concat"):
                    inside = np.logical_and.reduce([(i >= 0) & (i < n) for i, n in zip(indices, source.extents)])
                    pending.append((source, [index[inside] for index in indices], places[inside]))
                else:
                    pending.append((source, list(indices), places))
                if owner.op == "concat":
                    indices[owner.args[0].value] = indices[owner.args[0].value] - source.extents[owner.args[0].value]
    return found
