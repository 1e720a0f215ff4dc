"""Joining tensors, padding and rolling them, and making new ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Value, assume
from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime import exchange
from ggml_nd.shapes.dtypes import F32
from ggml_nd.shapes.movable import either, spread
from ggml_nd.shapes.orders import as_tuple, checked_axis, checked_shape, is_sequence, replaced
from ggml_nd.shapes.reals import as_number
from ggml_nd.shapes.size import Size, as_size
from ggml_nd.tensor.kinds import Kind, kind_named
from ggml_nd.tensor.operands import first_tensor, floats, partner, require_exact, result, tensor
from ggml_nd.tensor.table import operation
from ggml_nd.tensor.tensor import Tensor


def _of_one_context(tensors: Sequence[Any]) -> list[Tensor]:
    items = as_tuple(tensors, "the tensors to join")
    return [partner(first_tensor(*items), item) for item in items or [None]]


@operation("concat", aliases="cat", is_method=False, is_aten=False)
def concat(tensors: Sequence[Any], axis: int | None = None, *, dim: int | None = None) -> Tensor:
    """Joins along an axis, by default the first."""
    parts = _of_one_context(tensors)
    # PyTorch skips a tensor of shape (0,), whatever the rank.
    parts = [part for part in parts if part.shape != (0,)] or parts
    first = parts[0]
    index, kinds = checked_axis(either(axis, dim, 0), first.shape), {part._kind for part in parts}
    if len(kinds) > 1 and not all(kind.is_whole and kind.carrier == first._kind.carrier for kind in kinds):
        ops.concat([ops.full(0.0, part.shape) for part in parts], index)  # a mismatch of shapes is reported first
        raise GgmlNdError("their types differ; convert one with astype")
    values = [part._value if len(kinds) == 1 else floats(part) for part in parts]
    return first._made(ops.concat(values, index), first._kind.carrier)


cat = concat


@operation("stack", is_method=False)
def stack(tensors: Sequence[Any], axis: int | None = None, *, dim: int | None = None) -> Tensor:
    """Joins along a new axis, by default the first."""
    parts = _of_one_context(tensors)
    assumptions = assume(*(part._value for part in parts))
    if not all(
        part.ndim == parts[0].ndim and all(map(assumptions.equal, parts[0].shape, part.shape)) for part in parts
    ):
        raise GgmlNdError("their shapes differ")
    index = checked_axis(either(axis, dim, 0), parts[0].shape, extra=1)
    return concat([part.unsqueeze(index) for part in parts], index)


def _amounts(widths: Any, rank: int) -> list[tuple[Size, Size]]:
    """The padding before and after each axis, from widths in NumPy's or in PyTorch's form."""
    items = list(widths) if is_sequence(widths) else [widths]
    if all(map(is_sequence, items)):
        pairs = [tuple(item) for item in items] * (rank if len(items) == 1 else 1)
    elif len(items) == 2 and rank > 1:
        pair = f"{items[0]}, {items[1]}"
        raise GgmlNdError(
            f"({pair}) pads the last axis in PyTorch but all in NumPy; write ({pair}, 0, 0) or [({pair})]"
        )
    elif len(items) <= 2:
        pairs = [(items[0], items[-1])] * rank
    else:
        pairs = [(0, 0)] * (rank - len(items) // 2) + [tuple(items[k : k + 2]) for k in range(0, len(items), 2)][::-1]
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise GgmlNdError(f"expected a pair of widths for each of its {rank} axes, not {widths}")
    return [(before, after) for before, after in map(checked_shape, pairs)]


def padded(x: Value, amounts: Sequence[tuple[Size, Size]], fill: Value) -> Value:
    """Pads by joining. `fill` is a single element of x's own type."""
    for axis in (axis for axis in reversed(range(x.ndim)) if amounts[axis] != (0, 0)):
        before, after = (fill.broadcast_to(replaced(x.shape, axis, amount)) for amount in amounts[axis])
        x = ops.concat([before, x, after], axis)
    return x


@operation("pad", is_function=False, is_pytorch=False)
def pad(input: Tensor, widths: Any, value: float | None = None) -> Tensor:
    """Pads by NumPy's `((before, after), ...)` for each axis, or by one number for all.

    A flat list of four or more widths is PyTorch's form, which starts at the last axis. A flat pair could be either
    form, and is refused above one axis.
    """
    x, amounts = input._value, _amounts(widths, input.ndim)
    fill = exchange.fill(input._space, 0 if value is None else value, *input._kind)
    is_zero = x.dtype == F32 and fill.source.array is not None and not any(fill.source.array.tobytes())
    return input._made(
        ops.pad(x, amounts) if is_zero and 0 not in x.shape else padded(x, amounts, fill), input._kind.carrier
    )


@operation("roll")
def roll(input: Tensor, shifts: Any, axis: Any = None, *, dims: Any = None) -> Tensor:
    x, chosen = tensor(input), either(axis, dims, None)
    if chosen is None or (is_sequence(chosen) and not tuple(chosen)):
        return roll(x.flatten(), shifts, 0).reshape(x.shape)
    axes, amounts = (list(item) if is_sequence(item) else [item] for item in (chosen, shifts))
    if len(amounts) not in (1, len(axes)):
        raise GgmlNdError(f"there are {len(amounts)} shifts for {len(axes)} axes")
    totals: list[Size] = [0] * x.ndim
    for one, shift in zip(axes, amounts * len(axes)):
        totals[checked_axis(one, x.shape)] += as_size(shift)
    return x._made(ops.roll(x._value, totals), x._kind.carrier)


@operation("fill a tensor like", is_function=False, is_aten=False)
def new_full(input: Tensor, size: Any, fill_value: Any, *, dtype: Any = None) -> Tensor:
    kind: Kind = tensor(input)._kind if dtype is None else kind_named(dtype)
    number = as_number(fill_value)
    if kind.is_whole and isinstance(number, float):
        number = float(number != 0) if kind.is_bool else float(np.trunc(number))
        require_exact(number, kind)
    return result(input, ops.full(number, checked_shape(spread([size]))), kind)


@operation(is_function=False, is_aten=False)
def new_zeros(input: Tensor, *size: Any, dtype: Any = None) -> Tensor:
    return new_full(input, spread(size), 0, dtype=dtype)


@operation(is_function=False, is_aten=False)
def new_ones(input: Tensor, *size: Any, dtype: Any = None) -> Tensor:
    return new_full(input, spread(size), 1, dtype=dtype)


@operation(is_method=False, is_aten=False)
def full_like(input: Tensor, fill_value: Any, *, dtype: Any = None) -> Tensor:
    return new_full(input, tensor(input).shape, fill_value, dtype=dtype)


@operation(is_method=False, is_aten=False)
def zeros_like(input: Tensor, *, dtype: Any = None) -> Tensor:
    return full_like(input, 0, dtype=dtype)


@operation(is_method=False, is_aten=False)
def ones_like(input: Tensor, *, dtype: Any = None) -> Tensor:
    return full_like(input, 1, dtype=dtype)
