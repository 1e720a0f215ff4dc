"""The definitions of the ggml ops that compute."""

from __future__ import annotations

from typing import Any

from ggml_nd.calls.definitions import (
    Result,
    define,
    differ,
    every_extent,
    exceeds,
    need_contiguous,
    need_elements,
    need_rows,
    need_type,
    refuse_if,
    uneven,
)
from ggml_nd.calls.node import Node, dense_nb
from ggml_nd.shapes.dtypes import EXACT_LIMIT, F16, F32, FLOATS, I32, DType
from ggml_nd.shapes.reals import Number
from ggml_nd.shapes.size import Shape, Size, product

# Neither a vector kernel nor a converter exists for these.
_STORAGE_ONLY = ("q8_1", "q8_k", "f8_e4m3")
_MOST_INT = 2**31 - 1


def _is_weight(node: Node) -> bool:
    return node.dtype in FLOATS or (node.dtype.quantized and node.dtype.name not in _STORAGE_ONLY)


def _need_dense_f32(op: str, x: Node) -> None:
    need_type(op, x, [F32])
    need_contiguous(op, x)


@define("add sub mul div", "tensor*2", may_be_in_place=True)
def _arithmetic(op: str, a: Node, b: Node) -> Result:
    need_type(op, a, FLOATS)
    refuse_if(b.dtype not in (a.dtype, F32), op, f"has no kernel for {a.dtype.name} with {b.dtype.name}")
    need_rows(op, a)
    refuse_if(any(map(uneven, a.ne, b.ne)), op, f"cannot tile ne = {list(a.ne)} with {list(b.ne)}")
    return a.dtype, a.ne


@define("abs neg sgn step sqr sqrt log exp expm1 sin cos floor ceil trunc dup soft_max cumsum", "tensor")
@define("relu elu gelu gelu_erf gelu_quick silu tanh sigmoid softplus hardswish hardsigmoid", "tensor")
@define("scale fill", "tensor, float")
@define("scale_bias clamp", "tensor, float*2")
@define("leaky_relu", "tensor, float, bool")
def _map(op: str, x: Node, *_: Number) -> Result:
    _need_dense_f32(op, x)
    return F32, x.ne


@define("norm rms_norm l2_norm", "tensor, float")
def _norm(op: str, x: Node, eps: Number) -> Result:
    refuse_if(isinstance(eps, int | float) and not eps >= 0, op, "needs an eps of at least 0")
    return _map(op, x)


def _mask_batch(node: Node) -> list[Size]:
    return [size for mask in node.sources[1:] for size in mask.ne[2:]]


@define("soft_max_ext", "tensor*2, float*2", nonempty=_mask_batch, may_be_in_place=True)
def _soft_max(op: str, x: Node, mask: Node | None, *_: Number) -> Result:
    if mask is not None:
        _need_dense_f32(op, mask)
        is_unfit = any(map(differ, x.ne[:2], mask.ne[:2])) or any(map(uneven, x.ne[2:], mask.ne[2:]))
        refuse_if(is_unfit, op, f"cannot mask ne = {list(x.ne)} with {list(mask.ne)}")
        refuse_if(0 in mask.ne[2:], op, "cannot take a mask for an empty batch")
    return _map(op, x)


@define("sum_rows mean", "tensor", nonempty=lambda node: node.sources[0].ne[:1])
def _reduce(op: str, x: Node) -> Result:
    _need_dense_f32(op, x)
    refuse_if(x.ne[0] == 0, op, "cannot take empty rows")
    return F32, (1, *x.ne[1:])


@define("cast", "tensor, enum ggml_type")
def _cast(op: str, x: Node, dtype: DType) -> Result:
    is_dequantizing = x.dtype.quantized and dtype == F32 and _is_weight(x)
    is_possible = is_dequantizing or (x.dtype in FLOATS and dtype in FLOATS) or {x.dtype, dtype} == {F32, I32}
    refuse_if(not is_possible, op, f"has no kernel from {x.dtype.name} to {dtype.name}")
    need_contiguous(op, x)
    return dtype, x.ne


@define("mul_mat", "tensor*2", nonempty=lambda node: (node.sources[0].ne[dim] for dim in (0, 2, 3)))
def _mul_mat(op: str, a: Node, b: Node) -> Result:
    refuse_if(not _is_weight(a) or b.dtype != F32, op, f"has no kernel for {a.dtype.name} with {b.dtype.name}")
    unfit = any(differ(a.ne[dim], b.ne[dim]) for dim in (0, 2, 3))
    refuse_if(unfit, op, f"cannot multiply ne = {list(a.ne)} and {list(b.ne)}")
    refuse_if(0 in (a.ne[0], *a.ne[2:]), op, "cannot take empty rows or an empty batch")
    for operand in (a, b):
        need_rows(op, operand)
        refuse_if(operand.nb[1] == 0 != operand.count, op, "cannot take rows that overlap")
    return F32, (a.ne[1], *b.ne[1:])


@define("get_rows", "tensor*2")
def _get_rows(op: str, table: Node, index: Node) -> Result:
    refuse_if(not _is_weight(table) and table.dtype != I32, op, f"has no kernel for {table.dtype.name}")
    need_type(op, index, [I32])
    need_rows(op, table)
    need_contiguous(op, index)
    is_unfit = any(map(differ, (*table.ne[2:], 1), index.ne[1:]))
    refuse_if(is_unfit, op, f"cannot index ne = {list(table.ne)} with {list(index.ne)}")
    return I32 if table.dtype == I32 else F32, (table.ne[0], *index.ne[:3])


@define("arange", "float*3", nonempty=lambda node: node.ne[:1])
def _arange(op: str, start: int, stop: Size, step: int) -> Result:
    refuse_if(step != 1 or exceeds(start + 1, stop), op, "needs a step of 1, and at least one element")
    refuse_if(exceeds(stop, EXACT_LIMIT), op, "counts in f32, which is exact only up to 2^24")
    return F32, (stop - start, 1, 1, 1)


@define("roll", "tensor, int*4", nonempty=every_extent)
def _roll(op: str, x: Node, shifts: Shape) -> Result:
    is_long = any(exceeds(1 + sign * shift, size) for shift, size in zip(shifts, x.ne) for sign in (1, -1))
    refuse_if(is_long, op, "needs shorter shifts")
    return _map(op, x)


def _slid(op: str, sizes: Shape, kernel: Shape, numbers: Shape) -> list[Size]:
    """`numbers` holds the strides, then the paddings, then the dilations."""
    strides, paddings, dilations = (numbers[part * len(sizes) :][: len(sizes)] for part in range(3))
    counts = []
    for size, width, stride, padding, dilation in zip(sizes, kernel, strides, paddings, dilations):
        room = size + 2 * padding - dilation * (width - 1) - 1
        refuse_if(exceeds(0, room) or exceeds(1, stride), op, f"cannot slide a window of {width} over {size}")
        counts.append(room // stride + 1)
    return counts


@define("im2col", "tensor*2, int*6, bool, enum ggml_type", nonempty=every_extent)
def _im2col(op: str, kernel: Node, x: Node, numbers: Shape, is_2d: bool, dtype: DType) -> Result:
    """The kernel gives only its shape."""
    _need_dense_f32(op, x)
    need_elements(op, kernel, x)
    refuse_if(not is_2d or differ(kernel.ne[2], x.ne[2]), op, "needs two dims, and equal numbers of channels")
    return dtype, (product(kernel.ne[:3]), *_slid(op, x.ne[:2], kernel.ne, numbers), x.ne[3])


@define("conv_2d_direct", "tensor*2, int*6", nonempty=every_extent)
def _conv_2d(op: str, kernel: Node, x: Node, numbers: Shape) -> Result:
    need_type(op, kernel, [F32, F16])
    need_contiguous(op, kernel)
    return F32, (*_im2col(op, kernel, x, numbers, True, F32)[1][1:3], kernel.ne[3], x.ne[3])


@define("conv_2d_dw_direct", "tensor*2, int*6", nonempty=every_extent)
def _depthwise(op: str, kernel: Node, x: Node, numbers: Shape) -> Result:
    """Both are contiguous, or both have their channels innermost, as the result then has."""
    for operand in (kernel, x):
        need_type(op, operand, [F32])
    need_elements(op, kernel, x)
    refuse_if(kernel.ne[2] != 1 or differ(kernel.ne[3], x.ne[2]), op, "needs one kernel for each channel")
    width, height, channels, batch = ne = (*_slid(op, x.ne[:2], kernel.ne, numbers), *x.ne[2:])
    if x.nb[0] == 1:
        return F32, ne
    nb = dense_nb((channels, width, height, batch))
    return F32, ne, (nb[1], nb[2], 1, nb[3]), product(ne)


@define("nd_conv", "tensor*2, int*8", nonempty=every_extent)
def _own_conv(op: str, weight: Node, x: Node, kernel: Shape, numbers: Shape) -> Result:
    """The image has its channels innermost, and the weight has a row for each channel of the result."""
    _need_dense_f32(op, x)
    need_contiguous(op, weight)
    need_elements(op, weight, x)
    refuse_if(not _is_weight(weight) or weight.ne[2:] != (1, 1), op, "needs a matrix of weights")
    refuse_if(
        any(exceeds(size, _MOST_INT) for size in (*kernel, *numbers)), op, "takes windows whose numbers fit an int"
    )
    return F32, (weight.ne[1], *_slid(op, x.ne[1:3], kernel, numbers), x.ne[3])


@define("nd_group_norm", "tensor, int, float", nonempty=lambda node: node.args[:1])
def _own_group_norm(op: str, x: Node, groups: Size, eps: Number) -> Result:
    refuse_if(
        groups == 0 or uneven(x.ne[0], groups) or x.ne[3] != 1, op, f"cannot make {groups} groups of {list(x.ne)}"
    )
    return _norm(op, x, eps)


@define("conv_3d_direct", "tensor*2, int*12", nonempty=every_extent)
def _conv_3d(op: str, kernel: Node, x: Node, numbers: Shape, channels: Size, batch: Size, count: Size) -> Result:
    for operand in (kernel, x):
        _need_dense_f32(op, operand)
    need_elements(op, kernel, x)
    refuse_if(differ(kernel.ne[3], channels * count) or differ(x.ne[3], channels * batch), op, "has wrong counts")
    return F32, (*_slid(op, x.ne[:3], kernel.ne, numbers), count * batch)


@define("pool_2d", "tensor, enum ggml_op_pool, int*4, float*2", nonempty=every_extent)
def _pool(op: str, x: Node, _: Any, kernel: Shape, strides: Shape, paddings: Shape) -> Result:
    _need_dense_f32(op, x)
    need_elements(op, x)
    refuse_if(any(exceeds(size, EXACT_LIMIT) for size in x.ne[:2]), op, "counts in f32, which is exact up to 2^24")
    return F32, (*_slid(op, x.ne[:2], kernel, (*strides, *paddings, 1, 1)), *x.ne[2:])


@define("interpolate", "tensor, int64_t*4, uint32_t", nonempty=every_extent)
def _interpolate(op: str, x: Node, ne: Shape, _: Any) -> Result:
    _need_dense_f32(op, x)
    need_elements(op, x)
    return F32, ne


@define("swiglu_split geglu_erf_split reglu_split", "tensor*2")
def _gated(op: str, gate: Node, x: Node) -> Result:
    refuse_if(any(map(differ, gate.ne, x.ne)), op, f"cannot gate ne = {list(x.ne)} with {list(gate.ne)}")
    _need_dense_f32(op, gate)
    return _map(op, x)


@define("swiglu swiglu_swapped geglu_erf geglu_erf_swapped reglu reglu_swapped", "tensor")
def _gated_halves(op: str, x: Node) -> Result:
    _need_dense_f32(op, x)
    refuse_if(uneven(x.ne[0], 2), op, "needs rows of an even length")
    return F32, (x.ne[0] // 2, *x.ne[1:])


@define("rope_ext", "tensor*3, int*3, float*6")
def _rope(op: str, x: Node, positions: Node, factors: Node | None, n_dims: int, *_: Any) -> Result:
    need_type(op, x, [F32])
    need_rows(op, x)
    need_type(op, positions, [I32])
    need_contiguous(op, positions)
    is_unfit = any(map(differ, positions.ne, (x.ne[2], 1, 1, 1))) or exceeds(n_dims, x.ne[0])
    refuse_if(is_unfit or uneven(n_dims, 2) or uneven(x.ne[0], 2), op, f"cannot turn ne = {list(x.ne)}")
    if factors is not None:
        _need_dense_f32(op, factors)
        refuse_if(exceeds(n_dims // 2, factors.ne[0]), op, "needs a factor for each pair")
    return F32, x.ne


@define("set_rows", "tensor*3")
def _set_rows(op: str, table: Node, rows: Node, index: Node) -> Result:
    """It overwrites the table, which therefore must have no other reader."""
    for operand, types in ((table, [F32, F16]), (rows, [F32]), (index, [I32])):
        need_type(op, operand, types)
    need_contiguous(op, table)
    need_rows(op, rows)
    need_contiguous(op, index)
    is_unfit = any(map(differ, (*rows.ne, index.ne[3]), (table.ne[0], index.ne[0], *table.ne[2:], 1)))
    refuse_if(is_unfit or any(map(uneven, table.ne[2:], index.ne[1:])), op, f"cannot write ne = {list(rows.ne)}")
    return table.dtype, table.ne


@define("cpy", "tensor*2", is_effect=True, is_foldable=False)
def _cpy(op: str, x: Node, place: Node) -> Result:
    """It overwrites `place`."""
    need_type(op, x, [F32])
    need_type(op, place, [F32, F16])
    refuse_if(differ(x.count, place.count), op, f"cannot copy ne = {list(x.ne)} to {list(place.ne)}")
    return place.dtype, place.ne, place.nb, place.room


@define("flash_attn_ext", "tensor*4, float*3", nonempty=every_extent)
def _flash_attention(op: str, q: Node, k: Node, v: Node, mask: Node | None, *_: Number) -> Result:
    if mask is not None:
        need_type(op, mask, [F16])
        need_contiguous(op, mask)
        is_unfit = any(map(differ, (k.ne[1], q.ne[1]), mask.ne)) or any(map(uneven, q.ne[2:], mask.ne[2:]))
        refuse_if(is_unfit, op, f"cannot mask the queries of ne = {list(q.ne)} with {list(mask.ne)}")
    for operand in (q, k, v):
        need_type(op, operand, [F32] if operand is q else [F32, F16])
        need_rows(op, operand)
    need_elements(op, q, k, v)
    is_unfit = differ(q.ne[0], k.ne[0]) or any(map(differ, k.ne[1:], v.ne[1:])) or differ(q.ne[3], k.ne[3])
    refuse_if(is_unfit or uneven(q.ne[2], k.ne[2]), op, f"cannot attend from ne = {list(q.ne)} to {list(k.ne)}")
    return F32, (v.ne[0], q.ne[2], q.ne[1], q.ne[3])


@define("nd_attention", "tensor*4, float", nonempty=lambda node: (*node.ne[:2], *node.sources[1].ne))
def _own_attention(op: str, q: Node, k: Node, v: Node, bias: Node, _: Number) -> Result:
    """The heads lie inside the tokens."""
    for operand in (q, k, v):
        need_type(op, operand, [F32] if operand is q else [F32, F16])
        need_rows(op, operand)
    _need_dense_f32(op, bias)
    need_elements(op, k, v)
    is_unfit = any(map(differ, (q.ne[0], q.ne[3], bias.ne[0], *v.ne[1:]), (k.ne[0], k.ne[3], k.ne[2], *k.ne[1:])))
    is_unfit |= any(map(uneven, (q.ne[1], q.ne[1], q.ne[3]), (k.ne[1], *bias.ne[2:])))
    is_unfit |= bias.ne[1] != 1 and differ(bias.ne[1], q.ne[2])
    refuse_if(is_unfit, op, f"cannot attend from ne = {list(q.ne)} to {list(k.ne)} with {list(bias.ne)}")
    return F32, (v.ne[0], *q.ne[1:])
