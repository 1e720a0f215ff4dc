"""The handler of each ATen op: a function of the context and the op's arguments that calls the tensor's operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ggml_nd.functional as F
import ggml_nd.tensor as nd
from ggml_nd.compiler.ir import ops
from ggml_nd.functional.activations import scaled_elu
from ggml_nd.shapes.dtypes import EXACT_LIMIT
from ggml_nd.shapes.reals import as_number
from ggml_nd.shapes.size import Symbolic, product
from ggml_nd.shapes.windows import Window
from ggml_nd.tensor import Context, Tensor
from ggml_nd.tensor.indexing import assigned
from ggml_nd.tensor.kinds import FLOAT, LONG
from ggml_nd.tensor.lookups import counted, overlap_added, require_countable
from ggml_nd.tensor.operands import floats, result
from ggml_nd.tensor.table import OPERATIONS

Handler = Callable[..., Any]
HANDLERS: dict[str, Handler] = {}  # by "name", or by "name.overload"
MOVES: set[str] = set()  # the ops that only move data, and so apply to each part of a complex tensor alike
OPEN_END = 2**62  # a slice's end from here up means the end of its axis


class Complex(NamedTuple):
    real: Any
    imag: Any


def name_of(op: Any) -> str:
    """An op's name without its overload, such as `aten.add`."""
    return str(getattr(op, "overloadpacket", None) or getattr(op, "__name__", op))


def handles(names: str, is_move: bool = False, takes_context: bool = False) -> Callable[[Handler], Handler]:
    def register(function: Handler) -> Handler:
        for name in names.split():
            assert name not in HANDLERS, f"{name} has two handlers; drop one, or give its operation is_aten=False"
            HANDLERS[name] = function if takes_context else lambda _, *a, **k: function(*a, **k)
        MOVES.update(names.split() if is_move else ())
        return function

    return register


def _unchanged(x: Any, *_: Any, **__: Any) -> Any:
    return x


def _cut(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> tuple[slice, ...]:
    is_whole = isinstance(end, int) and end >= OPEN_END
    return (*[slice(None)] * (dim % x.ndim), slice(start, None if is_whole else end, step))


def squeezed_axes(rank: int, dims: Any = None) -> list[int]:
    chosen = range(rank) if dims is None else [dims] if isinstance(dims, int) else dims
    return [dim % rank for dim in chosen] if rank else []


def _squeezed(x: Tensor, dims: Any = None) -> Tensor:
    chosen = squeezed_axes(x.ndim, dims)
    return x.reshape([size for axis, size in enumerate(x.shape) if size != 1 or axis not in chosen])


def _concat(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return nd.cat([x for x in parts if x.shape != (0,)] or parts[:1], dim=dim)


_MOVES: dict[str, Handler] = {
    "view _unsafe_view reshape": lambda x, shape: x.reshape(shape),
    "clone alias detach lift_fresh_copy contiguous _to_copy resolve_conj": _unchanged,
    "permute": lambda x, dims: x.permute(dims),
    "transpose": lambda x, a, b: x.swapaxes(a, b) if x.ndim else x,
    "t": lambda x: x.T,
    "unsqueeze": lambda x, dim: x.unsqueeze(dim),
    "squeeze": _squeezed,
    "expand": lambda x, size, implicit=False: x.expand(size),
    "repeat": lambda x, counts: x.tile(counts),
    "select": lambda x, dim, index: x.select(dim, index),
    "slice": lambda x, *cut: x[_cut(x, *cut)],
    "split split_with_sizes unsafe_split": lambda x, sizes, dim=0: x.split(sizes, dim),
    "unbind": lambda x, dim=0: x.unbind(dim),
    "cat": _concat,
    "stack": lambda parts, dim=0: nd.stack(parts, dim),
    "flip": lambda x, dims: x.flip(dims),
    "roll": lambda x, shifts, dims=(): x.roll(shifts, dims or None),
    "repeat_interleave.self_int": lambda x, repeats, dim=None, output_size=None: x.repeat_interleave(repeats, dim),
    "index _unsafe_index": lambda x, places: x[tuple(slice(None) if item is None else item for item in places)],
    "index_select": nd.index_select,
    "gather": lambda x, dim, index, sparse_grad=False: nd.gather(x, dim, index),
}
for _names, _function in _MOVES.items():
    handles(_names, is_move=True)(_function)

# Where both tables have a name, as for `unfold`, the ATen op is the tensor's.
_ENTRIES = [*OPERATIONS["functional"].items(), *OPERATIONS["tensor"].items()]
for _name, _function in {name: x.function for name, x in _ENTRIES if x.is_aten and name not in MOVES}.items():
    handles(_name)(_function)


def _extreme(name: str) -> Handler:
    def function(x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
        values = getattr(x, f"a{name}")(dim, keepdim)
        return values if dim is None else (values, getattr(x, f"arg{name}")(dim, keepdim))

    return function


def _spread(name: str) -> Handler:
    def function(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
        found = getattr(x, name[:3])(
            dim=dim or None, correction=1 if correction is None else correction, keepdim=keepdim
        )
        return (found, x.mean(dim=dim or None, keepdim=keepdim)) if name.endswith("mean") else found

    return function


def _pool(name: str, **more: Any) -> Handler:
    return lambda x, kernel, stride=(), *rest: getattr(F, name)(x, kernel, stride or None, *rest, **more)


def _adaptive_max(rank: int) -> Handler:
    """The handler of an adaptive max pool.

    Its values are computed apart from the indices, which take more calls and are seldom read.
    """
    pool = getattr(F, f"adaptive_max_pool{rank}d")
    return lambda x, size: (pool(x, size), pool(x, size, True)[1])


def _resizing(mode: str) -> Handler:
    def function(x: Tensor, size: Any, *rest: Any) -> Tensor:
        align_corners, scales = rest if len(rest) == 2 else (None, *rest)
        return F.interpolate(x, size, scales, mode.removesuffix("_aa"), align_corners, antialias=mode.endswith("_aa"))

    return function


def _convolution(x: Tensor, weight: Any, bias: Any, *numbers: Any) -> Any:
    stride, padding, dilation, is_transposed, more, groups = numbers
    if is_transposed:
        return getattr(F, f"conv_transpose{x.ndim - 2}d")(x, weight, bias, stride, padding, more, groups, dilation)
    return getattr(F, f"conv{x.ndim - 2}d")(x, weight, bias, stride, padding, dilation, groups)


def _diagonal(x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    x = x.movedim((first, second), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    return x.flatten(-2)[..., :: x.shape[-1] + 1][..., : x.shape[-1]]


def _overlap_added(windows: Tensor, shape: Sequence[Any], dim: int, size: int, step: int) -> Tensor:
    """The reverse of `unfold`, with sums where windows overlap. An inverse short-time Fourier transform needs it."""
    axis = dim % len(shape)
    found = overlap_added(floats(windows).movedim(-1, axis + 1), axis, Window(size, step))
    widths = [(0, shape[axis] - own if other == axis else 0) for other, own in enumerate(found.shape)]
    return result(windows, ops.pad(found, widths).broadcast_to(tuple(shape)))


_OTHERS: dict[str, Handler] = {
    "mm bmm mv dot": nd.matmul,
    "addmm baddbmm": lambda c, a, b, beta=1, alpha=1: (
        nd.add((a @ b) * alpha if alpha != 1 else a @ b, c, alpha=beta) if beta != 0 else (a @ b) * alpha
    ),
    "einsum": lambda equation, operands, path=None: nd.einsum(equation, *operands),
    "rsub": lambda a, b, alpha=1: nd.sub(b, a, alpha=alpha),
    "where.self where.ScalarSelf where.ScalarOther where.Scalar": nd.where,
    "bitwise_and __and__": lambda a, b: a & b,
    "bitwise_or __or__": lambda a, b: a | b,
    "bitwise_xor __xor__": lambda a, b: a ^ b,
    "bitwise_not": lambda x: ~x,
    "sgn": nd.sign,
    "__lshift__ bitwise_left_shift": lambda x, bits: x << bits,
    "__rshift__ bitwise_right_shift": lambda x, bits: x >> bits,
    "sum": lambda x, dim=None, keepdim=False: x.sum(dim=dim or None, keepdim=keepdim),
    "mean": lambda x, dim=None, keepdim=False: x.mean(dim=dim or None, keepdim=keepdim),
    "linalg_vector_norm": lambda x, ord=2, dim=None, keepdim=False: x.norm(ord, dim or None, keepdim),
    "max.default max.dim": _extreme("max"),
    "min.default min.dim": _extreme("min"),
    "max.other": nd.maximum,
    "min.other": nd.minimum,
    **{f"{name}.correction": _spread(name) for name in ("var", "std", "var_mean", "std_mean")},
    "_softmax softmax": lambda x, dim, _=None: x.softmax(dim),
    "_log_softmax log_softmax": lambda x, dim, _=None: x.log_softmax(dim),
    "log_sigmoid": F.logsigmoid,
    "elu": lambda x, alpha=1.0, scale=1.0, input_scale=1.0: scaled_elu(x, alpha, scale, input_scale),
    "embedding": lambda weight, places, *_: F.embedding(places, weight),
    "layer_norm": lambda x, shape, weight=None, bias=None, eps=1e-5, *_: F.layer_norm(x, shape, weight, bias, eps),
    "group_norm": lambda x, groups, weight=None, bias=None, eps=1e-5, *_: F.group_norm(x, groups, weight, bias, eps),
    "native_layer_norm": lambda x, shape, weight, bias, eps: (F.layer_norm(x, shape, weight, bias, eps),),
    "native_group_norm": lambda x, weight, bias, _n, _c, _hw, groups, eps: (
        F.group_norm(x, groups, weight, bias, eps),
    ),
    "_native_batch_norm_legit_no_training": lambda x, weight, bias, mean, variance, _, eps: (
        F.batch_norm(x, mean, variance, weight, bias, eps=eps),
    ),
    "_native_batch_norm_legit.no_stats": lambda x, weight, bias, training, _, eps: (
        F.batch_norm(x, None, None, weight, bias, training, eps=eps),
    ),
    "convolution": _convolution,
    "im2col": F.unfold,
    "col2im": F.fold,
    "constant_pad_nd": lambda x, widths, value=0: F.pad(x, widths, "constant", value),
    "copy": lambda x, source, non_blocking=False: source.broadcast_to(x.shape),
    "fill": lambda x, value: value.broadcast_to(x.shape) if isinstance(value, Tensor) else nd.full_like(x, value),
    "slice_scatter": lambda x, source, *cut: assigned(x, _cut(x, *cut), source),
    "select_scatter": lambda x, source, dim, index: assigned(x, (*_cut(x, dim)[:-1], index), source),
    "diagonal": _diagonal,
    "unfold_backward": _overlap_added,
    "var.dim": lambda x, dim, unbiased=True, keepdim=False: x.var(dim or None, unbiased, keepdim),
    **{f"_adaptive_avg_pool{rank}d": getattr(F, f"adaptive_avg_pool{rank}d") for rank in (2, 3)},
    **{f"reflection_pad{rank}d": lambda x, widths: F.pad(x, widths, "reflect") for rank in (1, 2, 3)},
    **{f"replication_pad{rank}d": lambda x, widths: F.pad(x, widths, "replicate") for rank in (1, 2, 3)},
    "sym_size": lambda x, dim: x.shape[dim],
    "sym_numel": lambda x: product(x.shape),
    **{f"{kind}_pool{rank}d": _pool(f"{kind}_pool{rank}d") for kind in ("avg", "max") for rank in (1, 2, 3)},
    **{f"max_pool{rank}d_with_indices": _pool(f"max_pool{rank}d", return_indices=True) for rank in (1, 2, 3)},
    **{f"adaptive_max_pool{rank}d": _adaptive_max(rank) for rank in (1, 2, 3)},
    **{f"upsample_nearest{rank}d.vec": _resizing("nearest") for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d.vec": _resizing("nearest-exact") for rank in (1, 2, 3)},
    **{f"upsample_{name}.vec": _resizing(name[:-2]) for name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")},
    **{f"_upsample_{name}2d_aa.vec": _resizing(f"{name}_aa") for name in ("bilinear", "bicubic")},
}
for _names, _function in _OTHERS.items():
    handles(_names)(_function)


def filled(ctx: Context, number: Any, shape: Sequence[Any]) -> Tensor:
    is_whole = isinstance(number, int | Symbolic) and not (isinstance(number, int) and abs(number) > EXACT_LIMIT)
    return Tensor(ctx._space, ops.full(as_number(number), shape), (LONG if is_whole else FLOAT).carrier)


_MAKERS: dict[str, Handler] = {
    "full": lambda ctx, shape, number: filled(ctx, number, shape),
    "zeros empty empty_strided empty_permuted": lambda ctx, shape, *_: filled(ctx, 0, shape),
    "ones": lambda ctx, shape: filled(ctx, 1, shape),
    "scalar_tensor": lambda ctx, number: filled(ctx, number, ()),
    "full_like": lambda ctx, x, number: filled(ctx, number, x.shape),
    "zeros_like empty_like": lambda ctx, x: filled(ctx, 0, x.shape),
    "ones_like": lambda ctx, x: filled(ctx, 1, x.shape),
    "new_full": lambda ctx, _, shape, number: filled(ctx, number, shape),
    "new_zeros new_empty": lambda ctx, _, shape: filled(ctx, 0, shape),
    "new_ones": lambda ctx, _, shape: filled(ctx, 1, shape),
}
for _names, _function in _MAKERS.items():
    handles(_names, takes_context=True)(_function)


@handles("arange", takes_context=True)
def _arange(ctx: Context, *numbers: Any) -> Tensor:
    whole = [int(number) if isinstance(number, float) and number.is_integer() else number for number in numbers]
    # An open step, as in the offsets of rows of an open length.
    if isinstance(step := whole[-1], Symbolic) and len(whole) == 3:
        count = (whole[1] - whole[0] + step - 1) // step
        return Tensor(ctx._space, require_countable(counted(count, step, whole[0]), whole[1]), LONG.carrier)
    return ctx.arange(*whole)
