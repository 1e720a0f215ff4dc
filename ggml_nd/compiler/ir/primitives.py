"""The operations that a lowering has to know, each with its shape rule. Unless one says otherwise, it takes f32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ggml_nd.compiler.ir.value import Source, Value, assume
from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.conditions import NO_FACTS, Assumptions
from ggml_nd.shapes.dtypes import EXACT_LIMIT as EXACT_LIMIT
from ggml_nd.shapes.dtypes import F32, DType
from ggml_nd.shapes.moves import Broadcast, Reshape
from ggml_nd.shapes.orders import checked_shape
from ggml_nd.shapes.reals import Number
from ggml_nd.shapes.size import Shape, Size, product

INTEGER_ENDS = (-(2.0**63), 2.0**63)


class Window(NamedTuple):
    """How a convolution or a pool slides along one axis."""

    kernel: Size
    stride: int = 1
    padding: Size = 0
    dilation: int = 1

    @property
    def span(self) -> Size:
        return (self.kernel - 1) * self.dilation + 1

    def positions(self, size: Size, assumptions: Assumptions) -> Size:
        if not assumptions.at_most(self.span, size + 2 * self.padding):
            raise GgmlNdError(f"a window of {self.span} does not fit an axis of {size}, padded by {self.padding}")
        return (size + 2 * self.padding - self.span) // self.stride + 1


def replaced(shape: Shape, axis: int, *sizes: Size) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def leaf(op: str, source: Source, shape: Shape, dtype: DType, *strides: int) -> Value:
    assumptions = Assumptions()
    return Value(op, (), (source, *strides), assumptions.extents(shape), dtype, assumptions.facts)


def arange(count: Size) -> Value:
    assumptions = Assumptions()
    (count,) = assumptions.extents([count])
    if not assumptions.at_most(count, EXACT_LIMIT):
        raise GgmlNdError(f"ggml counts in f32, which is exact up to 2^24, not {count:,}")
    return Value("arange", (), (), (count,), F32, assumptions.facts)


def full(number: Number, shape: Sequence[Size] = ()) -> Value:
    return Value("full", (), (number,), (), F32, NO_FACTS).broadcast_to(tuple(shape))


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else Value("cast", [x], (), x.shape, dtype)


def each(name: str, x: Value, *numbers: Number) -> Value:
    """A function of each element: one of ggml's, "rsqrt" or "reciprocal"."""
    return Value("each", [x], (name, *numbers), x.shape, F32)


def affine(x: Value, scale: Number, bias: Number = 0.0) -> Value:
    return each("scale", x, scale) if bias == 0 else each("scale_bias", x, scale, bias)


def truncated(x: Value) -> Value:
    """As a conversion to integers. It is finite, as `where` takes whole numbers to be, also for T5's log(0)."""
    return exact(each("trunc", each("clamp", x, *INTEGER_ENDS)))


def exact(x: Value) -> Value:
    """A whole number, which a run refuses where f32 may have rounded it."""
    return Value("exact", [x], (), x.shape, F32)


def finite(x: Value) -> Value:
    """Tells range analysis what it cannot see: that no infinity or NaN of x reaches a result."""
    return Value("finite", [x], (), x.shape, F32)


def with_range_of(estimate: Value, x: Value) -> Value:
    """The value x. Range analysis gives it the estimate's interval, which is easier to find."""
    return Value("with_range_of", [estimate, x], (), x.shape, F32)


def unless_nan(x: Value, plain: Value, careful: Value, minds_infinity: bool = False) -> Value:
    """Two forms of one result. The plain one is right unless x holds NaN, or with `minds_infinity` an infinity."""
    return Value("unless_nan", [x, plain, careful], (minds_infinity,), plain.shape, F32)


def nan_marks(x: Value) -> Value:
    """NaN where x is, and 0 elsewhere. The sigmoid keeps an infinity from giving NaN too."""
    return affine(each("sigmoid", x), 0.0)


def keeping_nan(name: str, x: Value, *numbers: Number) -> Value:
    """As `each`, for the ops of ggml's that turn NaN into a number, such as relu and clamp."""
    plain = each(name, x, *numbers)
    return unless_nan(x, plain, binary("add", plain, nan_marks(x)))


def common_shape(shapes: Sequence[Shape], assumptions: Assumptions) -> Shape:
    """An open size does not broadcast."""
    rank = max(map(len, shapes))
    result: list[Size] = []
    for column in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes)):
        sizes = [size for size in map(assumptions.simplify, column) if size != 1] or [1]
        for size in sizes[1:]:
            if not assumptions.equal(sizes[0], size):
                raise GgmlNdError(f"the sizes {sizes[0]} and {size} do not broadcast")
        result.append(sizes[0])
    return tuple(map(assumptions.simplify, result))


def broadcast(*values: Value) -> list[Value]:
    assumptions = assume(*values)
    shape = common_shape([x.shape for x in values], assumptions)
    padded = [(1,) * (len(shape) - x.ndim) + tuple(map(assumptions.simplify, x.shape)) for x in values]
    return [
        x if x.shape == shape else x._moved(assumptions, Reshape(own), Broadcast(shape))
        for x, own in zip(values, padded)
    ]


def binary(name: str, a: Value, b: Value) -> Value:
    """add, sub, mul or div, with broadcasting, on two floats of one type."""
    a, b = broadcast(a, b)
    return Value("binary", [a, b], (name,), a.shape, a.dtype)


def where(condition: Value, a: Value, b: Value) -> Value:
    """The condition is 0 or 1. Infinities and NaN pass where they are chosen, and nowhere else."""
    operands = broadcast(condition, a, b)
    return Value("where", operands, (), operands[0].shape, F32)


def rows(name: str, x: Value, *numbers: Number) -> Value:
    """One of ggml's norms, or cumsum, along the last axis."""
    return Value("rows", [x], (name, *numbers), x.shape, F32)


def softmax(x: Value, scale: Number = 1.0, mask: Value | None = None) -> Value:
    """Of `x * scale + mask`, along the last axis."""
    operands = [x] if mask is None else broadcast(x, mask)
    return Value("softmax", operands, (scale,), operands[0].shape, F32)


def reduce(name: str, x: Value, axes: Sequence[int]) -> Value:
    """sum_rows, mean or max over axes that are not empty, which are dropped."""
    return Value("reduce", [x], (name, tuple(axes)), [n for axis, n in enumerate(x.shape) if axis not in axes], F32)


def largest(x: Value, axes: Sequence[int], sign: float = 1.0) -> Value:
    """With a sign of -1, the smallest. It is NaN if one of the elements is.

    ggml's pool starts at the lowest finite number. Halved inputs lie above it, so twice it stands for infinity.
    """
    assumptions = assume(x)
    if not all(assumptions.nonzero(x.shape[axis]) for axis in axes):
        raise GgmlNdError("an empty axis has no extreme")
    if not axes:
        return x
    x = x._moved(assumptions)
    plain = affine(reduce("max", affine(x, sign / 2), axes), sign * 2)
    return unless_nan(x, plain, binary("add", plain, reduce("sum_rows", nan_marks(x), axes)))


def matmul(a: Value, b: Value) -> Value:
    """(..., m, k) by (..., n, k), of floats or quantized. Two of one float type give that type."""
    assumptions = assume(a, b)
    if not assumptions.equal(a.shape[-1], b.shape[-1]):
        raise GgmlNdError(f"the inner sizes {a.shape[-1]} and {b.shape[-1]} differ")
    batch = common_shape([a.shape[:-2], b.shape[:-2]], assumptions)
    a, b = (x.moved(Reshape((1,) * (len(batch) + 2 - x.ndim) + x.shape)) for x in (a, b))
    dtype = a.dtype if a.dtype == b.dtype and not a.dtype.quantized else F32
    return Value("matmul", [a, b], (), (*batch, a.shape[-2], b.shape[-2]), dtype, assumptions.facts)


def concat(parts: Sequence[Value], axis: int) -> Value:
    """Of any one type that is not quantized."""
    first, assumptions = parts[0], assume(*parts)
    for part in parts:
        sizes = [pair for index, pair in enumerate(zip(first.shape, part.shape)) if index != axis]
        if part.ndim != first.ndim or not all(assumptions.equal(m, n) for m, n in sizes):
            raise GgmlNdError(f"they may differ only in axis {axis}")
    if first.dtype.quantized and sum(part.shape[axis] != 0 for part in parts) > 1:
        raise GgmlNdError(f"ggml cannot join quantized tensors on every version: {first.dtype.name}")
    shape = checked_shape(replaced(first.shape, axis, sum(part.shape[axis] for part in parts)))
    return Value("concat", parts, (axis,), shape, first.dtype, assumptions.facts)


def pad(x: Value, amounts: Sequence[tuple[Size, Size]]) -> Value:
    """With zeros, before and after each axis."""
    assumptions = assume(x)
    widths = tuple(assumptions.extents(pair) for pair in amounts)
    shape = checked_shape(size + sum(pair) for size, pair in zip(x.shape, widths))
    if shape == x.shape or 0 in x.shape:
        return x if shape == x.shape else full(0.0, shape)
    return Value("pad", [x], widths, shape, F32, assumptions.facts)


def roll(x: Value, shifts: Sequence[Size]) -> Value:
    """Of any type that is not quantized, with a shift for each axis."""
    if x.dtype.quantized:
        raise GgmlNdError(f"ggml cannot join quantized tensors on every version: {x.dtype.name}")
    return Value("roll", [x], tuple(shifts), x.shape, x.dtype)


def take(table: Value, index: Value, is_checked: bool = False) -> Value:
    """From (batch, n, ...) of floats, i32 or quantized, the rows that the i32 (batch, m) names."""
    dtype = F32 if table.dtype.quantized else table.dtype
    return Value("take", [table, index], (is_checked,), (*index.shape, *table.shape[2:]), dtype)


def conv(
    x: Value, weight: Value, bias: Value | None, windows: Sequence[Window], groups: Size, is_lean: bool = False
) -> Value:
    """In two or three dims, with a batch. The weight may be of any float type. A lean one makes no im2col."""
    operands = [x, weight] if bias is None else [x, weight, bias]
    assumptions, (count, channels) = assume(*operands), weight.shape[:2]
    if not assumptions.equal(x.shape[1], channels * groups):
        raise GgmlNdError(f"the weight takes {channels * groups} channels, but the input has {x.shape[1]}")
    if not assumptions.equal(count, count // groups * groups):
        raise GgmlNdError(f"{count} output channels do not divide into {groups} groups")
    if bias is not None and not (bias.ndim == 1 and assumptions.equal(bias.shape[0], count)):
        raise GgmlNdError(f"the bias must have shape ({count},), not {bias.shape}")
    sizes = [window.positions(size, assumptions) for window, size in zip(windows, x.shape[2:])]
    attributes = (groups, is_lean, *map(tuple, windows))
    return Value("conv", operands, attributes, (x.shape[0], count, *sizes), F32, assumptions.facts)


def pool(name: str, x: Value, windows: Sequence[Window]) -> Value:
    """max or avg over the last axes, without dilation. The mean counts the padding."""
    assumptions, first = assume(x), x.ndim - len(windows)
    sizes = [window.positions(size, assumptions) for window, size in zip(windows, x.shape[first:])]
    return Value("pool", [x], (name, *map(tuple, windows)), (*x.shape[:first], *sizes), F32, assumptions.facts)


def max_pool(x: Value, windows: Sequence[Window]) -> Value:
    """With NaN and minus infinity kept, as in `largest`."""
    unbounded = affine(pool("max", affine(x, 0.5), windows), 2.0)
    careful = binary("add", unbounded, pool("avg", nan_marks(x), windows))
    return unless_nan(x, pool("max", x, windows), careful, minds_infinity=True)


def resize(x: Value, sizes: Shape, mode: str, *flags: str) -> Value:
    """The last two axes, as ggml_interpolate does."""
    return Value("resize", [x], (mode, *flags), (*x.shape[:-2], *sizes), F32)


def channel_affine(x: Value, scale: Value, shift: Value) -> Value:
    """A batch norm with its statistics: one scale and one shift for each index of axis 1."""
    assumptions = assume(x, scale, shift)
    if not all(part.ndim == 1 and assumptions.equal(part.shape[0], x.shape[1]) for part in (scale, shift)):
        raise GgmlNdError(f"the statistics must have shape ({x.shape[1]},), not {scale.shape}")
    return Value("channel_affine", [x, scale, shift], (), x.shape, F32, assumptions.facts)


def attention(q: Value, k: Value, v: Value, mask: Value | None, scale: Number, is_causal: bool) -> Value:
    """Each is (..., heads, tokens, size), with the same batch. The mask is added, and hides no row entirely."""
    assumptions = assume(q, k, v, *([] if mask is None else [mask]))
    heads, shared = q.shape[-3], k.shape[-3]
    pairs = [(q.shape[-1], k.shape[-1]), *zip(k.shape[-3:-1], v.shape[-3:-1]), (heads, heads // shared * shared)]
    if not all(assumptions.equal(a, b) for a, b in pairs):
        raise GgmlNdError("the sizes of their heads or their numbers of keys, values and heads do not agree")
    scores = tuple(map(assumptions.simplify, (*q.shape[:-1], k.shape[-2])))
    if mask is not None and common_shape([scores, mask.shape], assumptions) != tuple(map(assumptions.simplify, scores)):
        raise GgmlNdError(f"a mask of shape {mask.shape} does not fit scores of shape {scores}")
    operands = [q, k, v] if mask is None else [q, k, v, mask]
    return Value("attention", operands, (scale, is_causal), (*q.shape[:-1], v.shape[-1]), F32, assumptions.facts)


def foreign(call: Any, operands: Sequence[Value], shape: Shape, dtype: DType) -> Value:
    """A call to ggml that the user spelled out, on operands in storage form."""
    assumptions = assume(*operands)
    return Value("foreign", operands, call, assumptions.extents(shape), dtype, assumptions.facts)


def element_count(x: Value) -> Size:
    return product(x.shape)
