"""The lazy N-d tensor."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ggml_nd.compiler.ir.value import Value
from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime import exchange
from ggml_nd.runtime.memory import Array
from ggml_nd.runtime.runner import Output
from ggml_nd.runtime.workspace import Workspace
from ggml_nd.shapes.conditions import Assumptions
from ggml_nd.shapes.dtypes import BF16
from ggml_nd.shapes.indexing import is_advanced
from ggml_nd.shapes.movable import Movable
from ggml_nd.shapes.moves import Move
from ggml_nd.shapes.orders import checked_axis
from ggml_nd.shapes.size import Shape, Size, as_int, product
from ggml_nd.shapes.user_sizes import for_caller
from ggml_nd.tensor.kinds import Kind
from ggml_nd.tensor.table import OPERATIONS, attempt, functions_of, is_scalar, is_tensor


@dataclass
class _Memory:
    """Stands for the memory that a tensor and its views would share in PyTorch, and counts the writes to it."""

    writes: int = 0


def _reflected(function: Callable[[Any, Any], Tensor]) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: function(other, self)


def _in_place(function: Callable[[Any, Any], Tensor]) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        found = function(self, other)
        with attempt("assign to", self):
            assumptions, kinds = found._assume(), [x._kind.carrier.kind.replace("u", "i") for x in (self, found)]
            if found.ndim != self.ndim or not all(map(assumptions.equal, self.shape, found.shape)):
                raise GgmlNdError(f"the result has the shape {found.shape}; write x = x + y and the like")
            if self._kind.is_whole and kinds[0] != kinds[1]:
                raise GgmlNdError(f"the result has the type {found.dtype}; write x = x + y and the like")
        self._write(found._moved(assumptions)._as_kind_of(self))
        return self

    return method


def _is_operand(item: Any) -> bool:
    return is_tensor(item) or is_scalar(item) or isinstance(item, np.ndarray)


class Tensor(Movable):
    """A tensor of any rank, with NumPy's semantics and PyTorch's names. Get one from a `Context`.

    Nothing is computed before `numpy()`, and nothing is copied before a consumer needs it.
    """

    __array_ufunc__ = None  # so that `array + tensor` comes here
    _is_lazy_tensor = True

    def __init__(self, space: Workspace, value: Value, carrier: np.dtype[Any]) -> None:
        space.require_open()
        self._space, self._held, self._carrier = space, value, carrier
        self._memory, self._writes_seen = _Memory(), 0
        self._taken_from: tuple[Tensor, Any, int] | None = (
            None  # the tensor and the index that gave this view, and the count of writes at that time
        )
        self._input: Value | None = None  # the input's leaf, if Context.input made it; an assignment leaves this alone

    @property
    def _value(self) -> Value:
        self._space.require_open()
        if self._writes_seen != self._memory.writes:
            raise GgmlNdError(
                f"the tensor of shape {self.shape} may share its elements with one that was assigned to since; "
                "take the view again after the assignment, or clone() before it"
            )
        return self._held

    @property
    def _kind(self) -> Kind:
        return Kind(self._held.dtype, self._carrier)

    @property
    def _output(self) -> Output:
        return Output(self._value, self._carrier)

    def _made(self, value: Value, carrier: np.dtype[Any]) -> Tensor:
        return Tensor(self._space, value, carrier)

    def _assume(self) -> Assumptions:
        return self._held._assume()

    def _moved(self, assumptions: Assumptions, *moves: Move) -> Tensor:
        view = copy.copy(self)
        view._held, view._input, view._taken_from = self._value._moved(assumptions, *moves), None, None
        return view

    def clone(self) -> Tensor:
        """A copy that costs nothing. An assignment to either tensor then leaves the other alone."""
        return self._made(self._value, self._carrier)

    def tile(self, *counts: Any) -> Tensor:
        return super().tile(*counts).clone()

    def repeat_interleave(self, repeats: Any, axis: int | None = None, *, dim: int | None = None) -> Tensor:
        return super().repeat_interleave(repeats, axis, dim=dim).clone()

    def _sharing(self, other: Tensor) -> Tensor:
        """Marks a new tensor as sharing this one's memory, because it would be a view of it in PyTorch."""
        other._memory, other._writes_seen = self._memory, self._writes_seen
        return other

    def __getitem__(self, index: Any) -> Tensor:
        if is_advanced(index):
            return self._looked_up(index)
        view = super().__getitem__(index)
        view._taken_from = self, index, self._writes_seen
        return view

    def __setitem__(self, index: Any, value: Any) -> None:
        # `x[i] += y` writes to a view and then assigns that view. If no other write came between, x is not stale.
        whole, cut, writes = value._taken_from if is_tensor(value) and value._taken_from else (None, None, 0)
        if whole is self and cut is index and writes == self._writes_seen == value._writes_seen - 1:
            self._writes_seen = value._writes_seen
        self._write(self._assigned(index, value)._held)

    def _write(self, value: Value) -> None:
        self._held = value
        self._writes_seen = self._memory.writes = self._memory.writes + 1

    def _as_kind_of(self, other: Tensor) -> Value:
        return (self if self._kind.carrier == other._kind.carrier else self.type_as(other))._value

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype})"

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.unbind())

    def __len__(self) -> int:
        return as_int(self.size(0), "a length")

    def __bool__(self) -> NoReturn:
        raise GgmlNdError(f"a lazy tensor of shape {self.shape} has no values to compare or test; take numpy() first")

    def __eq__(self, other: Any) -> Any:
        return self.eq(other) if _is_operand(other) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        return self.ne(other) if _is_operand(other) else NotImplemented

    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        name = function.__name__.strip("_")
        homes = [f"ggml_nd.{name}"] * (name in functions_of("tensor")) + [f"x.{name}"] * hasattr(cls, name)
        homes += [f"ggml_nd.functional.{name}"] * (name in functions_of("functional"))
        advice = f"call {homes[0]} instead" if homes else "ggml-nd has no such operation; see Context.call"
        raise GgmlNdError(f"torch's {name} cannot take a tensor of ggml-nd: {advice}")

    def size(self, dim: int | None = None) -> Any:
        """The shape, or with `dim` one size, as in PyTorch."""
        shape = for_caller(self.shape)
        return shape if dim is None else shape[checked_axis(dim, self.shape)]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> Size:
        return for_caller((product(self.shape),))[0]

    @property
    def shape(self) -> Shape:
        return for_caller(self._held.shape)

    @property
    def dtype(self) -> str:
        """ggml's name for the type, or "bool" for the result of a comparison."""
        return self._kind.name

    @property
    def copies(self) -> int:
        """The number of copies that only move data, when this is computed as a contiguous tensor."""
        return exchange.copies(self._space, self._value)

    def numpy(self) -> Array:
        with attempt("compute", self):
            return exchange.to_array(self._space, self._output)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        is_encoded = self._held.dtype.quantized or self._held.dtype == BF16
        return np.asarray((self.astype("f32") if is_encoded else self).numpy(), dtype)

    def ggml(self, ctx: Any = None, *, view: bool = False) -> Any:
        """The `ggml_tensor`, with the three innermost axes in ne[0..2] and the rest merged in ne[3].

        With the caller's `ggml_context`, the calls are added there, uncomputed; `view` then allows a strided result.
        Without one, the result is computed now.
        """
        with attempt("export", self):
            if ctx is None:
                return exchange.to_computed(self._space, self._output)
            return exchange.to_graph(self._space, self._value, ctx, view)

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        """As much of the array API as einops uses."""
        return SimpleNamespace(
            **functions_of("tensor"),
            reshape=Tensor.reshape,
            permute_dims=lambda x, axes: x.permute(axes),
            expand_dims=lambda x, axis=0: x.unsqueeze(axis),
            broadcast_to=lambda x, shape: x.broadcast_to(shape),
        )

    def expand_as(self, other: Tensor) -> Tensor:
        return self.broadcast_to(other.shape)

    def view_as(self, other: Tensor) -> Tensor:
        return self.reshape(other.shape)

    def type_as(self, other: Tensor) -> Tensor:
        return self.astype("bool" if other._kind.is_bool else other.dtype)

    def __pos__(self) -> Tensor:
        return self

    reshape_as = view_as

    if TYPE_CHECKING:  # `add_operations` sets the methods and operators of the table

        def __getattr__(self, name: str) -> Callable[..., Tensor]: ...

        def _operator(self, *other: Any) -> Tensor: ...

        __abs__ = __neg__ = __invert__ = __lt__ = __le__ = __gt__ = __ge__ = _operator
        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = _operator
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = __rmatmul__ = _operator
        __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = _operator
        __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = _operator

    # These come last, since from here on their names hide Python's own types.
    def long(self) -> Tensor:
        return self.astype("i64")

    def int(self) -> Tensor:
        return self.astype("i32")

    def half(self) -> Tensor:
        return self.astype("f16")

    def float(self) -> Tensor:
        return self.astype("f32")

    def bool(self) -> Tensor:
        return self.astype("bool")


def add_operations() -> None:
    """Gives the tensor a method for each operation in the table, and each operator with its other forms."""
    for name, entry in OPERATIONS["tensor"].items():
        if entry.is_method:
            setattr(Tensor, name, entry.function)
        if entry.operator:
            setattr(Tensor, f"__{entry.operator}__", entry.function)
        if hasattr(int, f"__r{entry.operator}__") or entry.operator == "matmul":
            setattr(Tensor, f"__r{entry.operator}__", _reflected(entry.function))
        if hasattr(int, f"__r{entry.operator}__"):
            setattr(Tensor, f"__i{entry.operator}__", _in_place(entry.function))
