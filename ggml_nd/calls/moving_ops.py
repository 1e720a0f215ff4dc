"""The definitions of the ggml ops that move data, and of the nodes that stand for no single op."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ggml_nd.calls.definitions import (
    Result,
    define,
    differ,
    every_extent,
    need_contiguous,
    need_rows,
    need_type,
    refuse_if,
    uneven,
)
from ggml_nd.calls.marks import Mark
from ggml_nd.calls.node import Node, dense_nb, span
from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.dtypes import F32, FLOATS, DType
from ggml_nd.shapes.orders import GGML_DIMS, checked_shape, inverse, stored_ne
from ggml_nd.shapes.size import Shape, Size, product


def need_whole_blocks(dtype: DType, sizes: Iterable[Size]) -> None:
    for size in sizes:
        if uneven(size, dtype.block):
            raise GgmlNdError(
                f"{dtype.name} stores blocks of {dtype.block} elements along the innermost axis, and a run of {size} "
                "cuts through one, which ggml would answer by corrupting memory. Dequantize first."
            )


def refuse_moved_blocks(dtype: DType) -> GgmlNdError:
    return GgmlNdError(
        f"{dtype.name} stores blocks of {dtype.block} elements along the innermost axis, which therefore has to stay "
        "innermost: ggml would corrupt memory. Dequantize first."
    )


@define("reshape", "tensor, int64_t*4", "ggml_reshape_4d", is_view=True, takes_any_nb0=True)
def _reshape(op: str, x: Node, ne: Shape) -> Result:
    need_contiguous(op, x)
    refuse_if(differ(x.count, product(ne)), op, f"cannot turn ne = {list(x.ne)} into {list(ne)}: the counts differ")
    return x.dtype, ne, dense_nb(ne), x.room


@define("permute", "tensor, int*4", is_view=True, takes_any_nb0=True)
def _permute(op: str, x: Node, arguments: tuple[int, ...]) -> Result:
    refuse_if(sorted(arguments) != list(range(GGML_DIMS)), op, f"needs 0, 1, 2 and 3 once each, not {arguments}")
    if x.dtype.quantized and arguments[0] != 0:
        raise refuse_moved_blocks(x.dtype)
    sources = inverse(arguments)
    return x.dtype, [x.ne[dim] for dim in sources], [x.nb[dim] for dim in sources], x.room


@define("view", "tensor, int64_t*4, size_t*4", "ggml_view_4d", is_view=True)
def _view(op: str, x: Node, ne: Shape, strides: Shape, offset: Size) -> Result:
    nb = (1, *strides, *dense_nb(ne)[len(strides) + 1 :])
    if 0 < len(strides) < GGML_DIMS - 1:
        nb = (1, *strides, *[strides[-1] * ne[len(strides)]] * (GGML_DIMS - 1 - len(strides)))
    if strides:
        need_rows(op, x)
    need_whole_blocks(x.dtype, (*strides, offset))
    slack = x.room - offset - span(ne, nb)
    is_outside = any(isinstance(size, int) and size < 0 for size in (slack, offset, *strides))
    refuse_if(is_outside and 0 not in ne, op, f"with ne = {list(ne)} reaches outside its source")
    return x.dtype, ne, nb, x.room - offset


@define("cont", "tensor", is_copy=True, takes_any_nb0=True)
def _cont(op: str, x: Node, by: str = "") -> Result:
    """`by` names another op that makes the copy, as in concat_copies.py."""
    refuse_if(bool(by) and x.dtype.quantized, by, f"cannot copy {x.dtype.name} on every version of ggml")
    if x.dtype.quantized and differ(x.nb[0], 1):
        raise refuse_moved_blocks(x.dtype)
    return x.dtype, x.ne


@define(
    "nd_permute", "tensor, int, int64_t[], int[]", is_copy=True, takes_any_nb0=True, is_one_pass=True, most_tensors=2
)
def _nd_permute(op: str, x: Node, shape: Shape, axes: tuple[int, ...]) -> Result:
    refuse_if(sorted(axes) != list(range(len(shape))), op, f"needs each axis of {shape} once, not {axes}")
    refuse_if(differ(x.count, product(checked_shape(shape))), op, f"cannot read ne = {list(x.ne)} as {shape}")
    if x.dtype.quantized:
        if not axes or axes[-1] != len(axes) - 1 or differ(x.nb[0], 1):
            raise refuse_moved_blocks(x.dtype)
        need_whole_blocks(x.dtype, shape[-1:])
    return x.dtype, stored_ne([shape[axis] for axis in axes])


@define("repeat", "tensor, int64_t*4", "ggml_repeat_4d", is_copy=True, is_foldable=False)
def _repeat(op: str, x: Node, ne: Shape) -> Result:
    need_type(op, x, (*FLOATS, "i32", "i16"))
    need_rows(op, x)
    refuse_if(any(map(uneven, ne, x.ne)), op, f"cannot tile ne = {list(ne)} with {list(x.ne)}")
    return x.dtype, ne


@define("concat", "tensor*2, int")
def _concat(op: str, a: Node, b: Node, dim: int) -> Result:
    refuse_if(a.dtype != b.dtype, op, f"cannot join {a.dtype.name} and {b.dtype.name}")
    refuse_if(a.dtype.quantized, op, f"cannot join quantized tensors on every version of ggml: {a.dtype.name}")
    unequal = any(differ(m, n) for index, (m, n) in enumerate(zip(a.ne, b.ne)) if index != dim)
    refuse_if(unequal, op, f"cannot join ne = {list(a.ne)} and {list(b.ne)} along dim {dim}")
    if b.count != 0:  # otherwise it is a copy of a, which the CPU makes from any strides
        need_rows(op, a)
        need_rows(op, b)
    return a.dtype, [m + n if index == dim else m for index, (m, n) in enumerate(zip(a.ne, b.ne))]


@define("pad_ext", "tensor, int*8", nonempty=every_extent)
def _pad(op: str, x: Node, amounts: Shape) -> Result:
    need_type(op, x, [F32])
    need_contiguous(op, x)
    refuse_if(x.count == 0, op, "cannot take an empty tensor")
    refuse_if(any(isinstance(amount, int) and amount < 0 for amount in amounts), op, "cannot pad by less than 0")
    return F32, [size + amounts[2 * dim] + amounts[2 * dim + 1] for dim, size in enumerate(x.ne)]


@define("foreign", "", nonempty=every_extent, is_foldable=False, most_tensors=16)
def _foreign(op: str, *arguments: Any) -> Result:
    """A call of the user's, which runtime/probe.py tries before it is made."""
    *_, dtype, ne = arguments
    return dtype, ne


@define("choose", "", is_foldable=False)
def _choose(op: str, below: Node, otherwise: Node, test: Size) -> Result:
    """One of two ways to the same result, by whether a size is negative."""
    return below.dtype, below.ne


@define("mark", "", is_view=True)
def _mark(op: str, x: Node, mark: Mark) -> Result:
    """The same tensor, after the mark's statements."""
    return x.dtype, x.ne, x.nb, x.room
