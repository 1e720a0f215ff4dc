"""The lazy N-d tensor."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from ggml_nd.errors import GgmlNdError
from ggml_nd.graph.node import count_copies
from ggml_nd.planner.lowering import left_as_view
from ggml_nd.planner.placed import Placed
from ggml_nd.runtime.memory import Array
from ggml_nd.shapes.conditions import Assumptions, Condition
from ggml_nd.shapes.dtypes import BF16, carrier_of, dtype_of
from ggml_nd.shapes.movable import Movable, either
from ggml_nd.shapes.moves import Move, Slice
from ggml_nd.shapes.orders import as_tuple, checked_axes, checked_axis, is_sequence
from ggml_nd.shapes.size import Shape, Size, as_int, as_size, is_negative, product
from ggml_nd.tensor import arithmetic, exchange, joins
from ggml_nd.tensor.matmul import matmul
from ggml_nd.tensor.workspace import Workspace

_NORMS = ("norm", "rms_norm", "l2_norm")
_ACTIVATIONS = ("gelu", "gelu_erf", "gelu_quick", "silu", "relu", "tanh", "sigmoid")
_APPLICABLE = ("soft_max", *_NORMS, *_ACTIVATIONS, "exp", "log", "sqr", "sqrt", "abs", "neg")
_DEFAULT_EPS = 1e-5
_VERBS = {"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide"}


@contextmanager
def _attempt(what: str, *tensors: Tensor) -> Iterator[None]:
    """Puts the user's shapes in front of an error that speaks of ggml's."""
    tensors[0]._space.require_open()
    facts = tensors[0]._assumptions.facts
    try:
        yield
    except GgmlNdError as error:
        tensors[0]._assumptions.facts = facts
        operands = " and ".join(f"{tensor.dtype} {tensor.shape}" for tensor in tensors[:8])
        raise GgmlNdError(f"cannot {what} {operands}: {error}") from None


def _operator(op: str, is_reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        if isinstance(other, numbers.Real):
            with _attempt(_VERBS[op], self):
                return self._like(arithmetic.with_scalar(self._space, op, self._placed, _as_float(other), is_reflected))
        a, b = (self._partner(other), self) if is_reflected else (self, self._partner(other))
        with _attempt(_VERBS[op], a, b):
            shape = self._broadcast_shape(a.shape, b.shape)
            return a._like(arithmetic.binary(self._space, op, *(x.broadcast_to(shape)._placed for x in (a, b))), b)

    return method


def _as_float(number: Any) -> float:
    try:
        return float(number)
    except (TypeError, ValueError, OverflowError):
        raise GgmlNdError(f"expected a number that fits a float, not {type(number).__name__}") from None


class Tensor(Movable):
    """A tensor of any rank, with NumPy's semantics and PyTorch's usual aliases. Get one from a `Context`.

    Nothing is computed before `numpy()`, and nothing is copied before a consumer needs it.
    """

    __array_ufunc__ = None  # so that `array + tensor` comes here

    def __init__(self, space: Workspace, placed: Placed, carrier: np.dtype[Any]) -> None:
        self._space, self._raw, self._carrier, self._assumptions = space, placed, carrier, space.assumptions
        self._bounds: dict[Condition, None] = {}  # on open sizes, for the slices that it came from
        self._is_input = False

    @property
    def _placed(self) -> Placed:
        self._space.require_open()
        return self._space.moved(self._raw)

    def _like(self, placed: Placed, *others: Tensor) -> Tensor:
        """The result of an operation on this tensor and those others."""
        dtype = placed.node.dtype
        result = Tensor(self._space, placed, self._carrier if dtype == self._raw.node.dtype else dtype.carrier)
        inherited = (bound for tensor in (self, *others) for bound in tensor._bounds)
        facts = self._assumptions.facts
        result._bounds = dict.fromkeys([*inherited, *(c for c in facts.conditions if c.relation != "==")])
        self._assumptions.facts = replace(facts, conditions=tuple(c for c in facts.conditions if c.relation == "=="))
        return result

    def _assume(self) -> Assumptions:
        return Assumptions(self._assumptions.facts)

    def _moved(self, assumptions: Assumptions, *moves: Move) -> Tensor:
        self._assumptions.facts = assumptions.facts
        placed = self._placed
        for move in moves:
            if isinstance(move, Slice) and is_negative(move.step):
                with _attempt("reverse", self):
                    placed = joins.sliced_backwards(self._space, placed, move)
            else:
                placed = self._space.moved(placed, move)
        return self._like(placed)

    def _partner(self, other: Any) -> Tensor:
        if isinstance(other, np.ndarray):
            return Tensor(self._space, *exchange.from_array(self._space, other, None))
        if not isinstance(other, Tensor):
            raise GgmlNdError(f"expected a tensor of ggml-nd or a NumPy array, not {type(other)}")
        if other._space is not self._space:
            raise GgmlNdError(f"the tensors of shape {self.shape} and {other.shape} belong to different contexts")
        return other

    def _broadcast_shape(self, a: Shape, b: Shape) -> Shape:
        pairs = list(zip((1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b))
        for m, n in pairs:
            if 1 not in (m, n) and not self._assumptions.equal(m, n):
                raise GgmlNdError(f"the sizes {m} and {n} do not broadcast")
        return tuple(self._assumptions.simplify(n if m == 1 else m) for m, n in pairs)

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype})"

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.unbind())

    def __len__(self) -> int:
        return as_int(self.size(0), "a length")

    def _no_value(self, *_: object) -> NoReturn:
        raise GgmlNdError(f"a lazy tensor of shape {self.shape} has no values to compare or test; take numpy() first")

    __bool__ = __eq__ = _no_value
    __hash__ = object.__hash__

    def size(self, dim: int | None = None) -> Any:
        """As in PyTorch: the shape, or one size."""
        return self.shape if dim is None else self.shape[checked_axis(dim, self.shape)]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> Size:
        return product(self.shape)

    @property
    def shape(self) -> Shape:
        return tuple(map(self._assumptions.simplify, self._raw.shape))

    @property
    def dtype(self) -> str:
        """ggml's name for the type."""
        return self._raw.node.dtype.name

    @property
    def copies(self) -> int:
        """How many copies that only move data it takes to compute this as a contiguous tensor."""
        return count_copies([self._space.gatherer.contiguous(self._placed)])

    def numpy(self) -> Array:
        with _attempt("compute", self):
            return exchange.to_array(self._space, self._placed, self._carrier)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        is_encoded = self._raw.node.dtype.quantized or self._raw.node.dtype == BF16
        return np.asarray((self.astype("f32") if is_encoded else self).numpy(), dtype)

    def ggml(self, ctx: Any = None, *, view: bool = False) -> Any:
        """The `ggml_tensor`, with the three innermost axes in ne[0..2] and the rest merged in ne[3].

        With the caller's `ggml_context`, the calls are added there, uncomputed; `view` then allows a strided result.
        Without one, the result is computed now.
        """
        with _attempt("export", self):
            if ctx is None:
                return exchange.to_computed(self._space, self._placed, self._carrier)
            gatherer = self._space.gatherer
            node = left_as_view(gatherer, self._placed) if view else gatherer.contiguous(self._placed)
            return exchange.to_graph(self._space, node, ctx)

    def astype(self, dtype: Any) -> Tensor:
        """Between the float types, f32 and i32, or from a quantized type."""
        with _attempt("convert", self):
            for kind, carrier in ((self._raw.node.dtype, self._carrier), (dtype_of(dtype), carrier_of(dtype))):
                if kind.numpy and carrier != kind.carrier:
                    raise GgmlNdError(f"ggml only moves {carrier}; {arithmetic.CONVERT_FIRST}")
            return self._like(arithmetic.cast(self._space, self._placed, dtype_of(dtype)))

    def apply(self, op: str, eps: float | None = None) -> Tensor:
        """A ggml op by name, such as "gelu", or over the last axis "soft_max" and "norm". A norm takes an `eps`."""
        name = str(op).removeprefix("ggml_").replace("softmax", "soft_max")
        with _attempt(f"apply {name} to", self):
            if name not in _APPLICABLE:
                raise GgmlNdError(f"choose from {', '.join(_APPLICABLE)}")
            if eps is not None and name not in _NORMS:
                raise GgmlNdError("only a norm takes an eps")
            arguments = [_as_float(_DEFAULT_EPS if eps is None else eps)] if name in _NORMS else []
            return self._like(arithmetic.apply(self._space, self._placed, name, arguments))

    def softmax(self, dim: int = -1) -> Tensor:
        return self.swapaxes(dim, -1).apply("soft_max").swapaxes(dim, -1)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)

    def __neg__(self) -> Tensor:
        return self.apply("neg")

    def matmul(self, other: Any) -> Tensor:
        second = self._partner(other)
        with _attempt("matmul", self, second):
            if 0 in (self.ndim, second.ndim):
                raise GgmlNdError("each needs at least one axis")
            a, b = self[None] if self.ndim == 1 else self, second[None] if second.ndim == 1 else second.mT
            if not self._assumptions.equal(a.shape[-1], b.shape[-1]):
                raise GgmlNdError(f"the inner sizes {a.shape[-1]} and {b.shape[-1]} differ")
            batch = self._broadcast_shape(a.shape[:-2], b.shape[:-2])
            a, b = (x[(None,) * (len(batch) + 2 - x.ndim)] for x in (a, b))
            result = self._like(matmul(self._space, a._placed, b._placed, batch), second)
            return result[..., 0 if self.ndim == 1 else slice(None), 0 if second.ndim == 1 else slice(None)]

    __matmul__ = matmul

    def __rmatmul__(self, other: Any) -> Tensor:
        return self._partner(other).matmul(self)

    def _reduce(self, op: str, axis: Any, keep: bool) -> Tensor:
        axes = checked_axes(range(self.ndim) if axis is None else axis, self.shape)
        with _attempt("reduce", self):
            result = self._like(arithmetic.reduce(self._space, op, self._placed, axes))
        return result.unsqueeze(axes) if keep else result

    def sum(self, axis: Any = None, keepdims: bool = False, *, dim: Any = None, keepdim: bool = False) -> Tensor:
        return self._reduce("sum_rows", either(axis, dim, None), keepdims or keepdim)

    def mean(self, axis: Any = None, keepdims: bool = False, *, dim: Any = None, keepdim: bool = False) -> Tensor:
        return self._reduce("mean", either(axis, dim, None), keepdims or keepdim)

    def pad(self, widths: Any, value: float | None = None) -> Tensor:
        """NumPy's `((before, after), ...)` for each axis, or one number for all.

        A flat list of four or more is PyTorch's, which starts at the last axis. A flat pair could be either's.
        """
        with _attempt("pad", self):
            fill = exchange.element(0 if value is None else value, self._raw.node.dtype, self._carrier)
            return self._like(joins.pad(self._space, self._placed, joins.pad_amounts(widths, self.ndim), fill))

    def roll(self, shifts: Any, axis: Any = None, *, dims: Any = None) -> Tensor:
        if (chosen := either(axis, dims, None)) is None:
            return self.flatten().roll(shifts, 0).reshape(self.shape)
        axes, amounts = (list(x) if is_sequence(x) else [x] for x in (chosen, shifts))
        with _attempt("roll", self):
            if len(amounts) not in (1, len(axes)):
                raise GgmlNdError(f"there are {len(amounts)} shifts for {len(axes)} axes")
            placed = self._placed
            for one, shift in zip(axes, amounts * len(axes)):
                placed = joins.roll(self._space, placed, as_size(shift), checked_axis(one, self.shape))
            return self._like(placed)

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        """As much of the array API as einops uses."""
        return _NAMESPACE


def _of_one_context(tensors: Sequence[Any]) -> list[Tensor]:
    items = as_tuple(tensors, "the tensors to join")
    first = next((item for item in items if isinstance(item, Tensor)), None)
    if first is None:
        raise GgmlNdError("joining needs at least one tensor of a context")
    return [first._partner(item) for item in items]


def concat(tensors: Sequence[Any], axis: int | None = None, *, dim: int | None = None) -> Tensor:
    """Joins along an axis, by default the first."""
    parts = _of_one_context(tensors)
    first = parts[0]
    index = checked_axis(either(axis, dim, 0), first.shape)
    for part in parts:
        with _attempt("concat", first, part):
            sizes = [pair for k, pair in enumerate(zip(first.shape, part.shape)) if k != index]
            if part.ndim != first.ndim or not all(first._assumptions.equal(m, n) for m, n in sizes):
                raise GgmlNdError(f"they may differ only in axis {index}")
            if (part.dtype, part._carrier) != (first.dtype, first._carrier):
                raise GgmlNdError("their types differ; convert one with astype")
    with _attempt("concat", *parts):
        return first._like(joins.concat(first._space, [part._placed for part in parts], index), *parts)


def stack(tensors: Sequence[Any], axis: int | None = None, *, dim: int | None = None) -> Tensor:
    """Joins along a new axis, by default the first."""
    parts = _of_one_context(tensors)
    for part in parts:
        with _attempt("stack", parts[0], part):
            if part.ndim != parts[0].ndim or not all(map(part._assumptions.equal, parts[0].shape, part.shape)):
                raise GgmlNdError("their shapes differ")
    index = checked_axis(either(axis, dim, 0), parts[0].shape, extra=1)
    return concat([part.unsqueeze(index) for part in parts], index)


def _no_reduction(tensor: Tensor, axis: Any = None) -> Tensor:
    raise GgmlNdError(f"cannot reduce {tensor.shape} that way: only sum and mean are supported")


_NAMESPACE = SimpleNamespace(
    reshape=Tensor.reshape,
    permute_dims=lambda x, axes: x.permute(axes),
    expand_dims=lambda x, axis=0: x.unsqueeze(axis),
    broadcast_to=lambda x, shape: x.broadcast_to(shape),
    concat=concat,
    stack=stack,
    sum=Tensor.sum,
    mean=Tensor.mean,
    **dict.fromkeys(("min", "max", "prod", "any", "all"), _no_reduction),
)
