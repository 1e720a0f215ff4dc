"""Python that computes, performed on the lazy tensor, with a record of each call for the oracle to repeat."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import ggml_nd.functional as functional
import ggml_nd.tensor as lazy
from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Value, rewritten
from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.source import operations
from ggml_nd.frontends.source.scalars import names_within
from ggml_nd.frontends.source.tensors import Step
from ggml_nd.frontends.source.values import TypeName
from ggml_nd.shapes.conditions import NO_FACTS, Assumptions, joined
from ggml_nd.shapes.dtypes import BF16, EXACT_LIMIT
from ggml_nd.shapes.reals import Real, as_number, combined
from ggml_nd.shapes.size import Shape, as_size, maximum
from ggml_nd.tensor.table import OPERATIONS

_SIGNS = ("+", "-", "*", "/", "**")
_MOST_STEPS = 2000
_MOST_RUNS = 32


@dataclass(frozen=True)
class Performed:
    step: Step  # its tensors are inputs, or results of earlier steps
    result: Any


def tensors_in(value: Any) -> list[lazy.Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, lazy.Tensor) else []


def _plain(value: Any) -> Any:
    """An argument as the lazy tensor takes it."""
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if isinstance(value, TypeName):
        return {"i32": "i64", "f64": "f32"}.get(value.name, value.name)
    if not isinstance(value, Real):
        return value
    operands = [as_number(_plain(operand)) for operand in value.operands]
    if value.function in _SIGNS:
        return combined(value.function, *operands)
    if value.function in ("float", "sqrt", "exp"):
        (x,) = operands
        return {"float": x, "sqrt": combined("**", x, 0.5), "exp": combined("**", math.e, x)}[value.function]
    name = names_within(value)[0]
    raise GgmlNdError(f"{value.function.lower()} of an open size cannot be printed; give {name}, as in {name}=8")


def _assigned(x: lazy.Tensor, index: Any, value: Any) -> lazy.Tensor:
    return x._assigned(index[0] if len(index) == 1 and isinstance(index[0], lazy.Tensor) else index, value)


def _meshgrid(tensors: Sequence[lazy.Tensor], indexing: str = "ij") -> tuple[lazy.Tensor, ...]:
    if indexing not in ("ij", "xy") or any(x.ndim > 1 for x in tensors):
        raise GgmlNdError('meshgrid takes tensors of one axis, and indexing="ij" or "xy"')
    shape, rank = [x.numel() for x in tensors], len(tensors)
    grids = [x.reshape(size, *[1] * (rank - 1 - at)).expand(shape) for at, (x, size) in enumerate(zip(tensors, shape))]
    return tuple(grid.swapaxes(0, 1) if indexing == "xy" and rank > 1 else grid for grid in grids)


class Recorder:
    """The engine of one reading. `dtype` is that of the inputs of which nothing else is said."""

    def __init__(self, context: lazy.Context, dtype: str) -> None:
        self.context, self._dtype = context, dtype
        self.inputs: list[lazy.Tensor] = []
        self.steps: list[Performed] = []
        # Of every result, since the lines may read the shape of one that they then drop.
        self.facts = NO_FACTS

    def input(self, name: str, shape: Shape, dtype: str) -> lazy.Tensor:
        self.inputs.append(self.context.input(shape, dtype or self._dtype, name=name))
        return self.inputs[-1]

    def dtype(self, tensor: lazy.Tensor | None) -> str:
        if tensor is None:
            return self._dtype
        return "bool" if tensor._kind.is_bool else "i32" if tensor._kind.is_whole else tensor.dtype

    def perform(self, step: Step) -> Any:
        if len(self.steps) == _MOST_STEPS:
            raise GgmlNdError(f"Python may make at most {_MOST_STEPS:,} calls on tensors")
        arguments, keywords = _plain(step.arguments), {key: _plain(value) for key, value in step.keywords.items()}
        if step.family == "move":
            result = operations.moved(step.name, step.dialect, arguments[0], arguments[1:], keywords)
        else:
            try:
                result = self._function(step)(*arguments, **keywords)
            except (TypeError, AttributeError):
                raise GgmlNdError(f"these arguments do not fit {step.name}") from None
        for tensor in tensors_in(result):
            self.facts = joined(self.facts, tensor._value.facts)
        self.steps.append(Performed(step, result))
        return result

    def _function(self, step: Step) -> Callable[..., Any]:
        name = "concat" if step.name == "concatenate" else step.name
        own: dict[str, Callable[..., Any]] = {
            "__setitem__": _assigned,
            "__getitem__": operator.getitem,
            "arange": self._arange,
            "full": self._full,
            "ones": functools.partial(self._filled, 1.0),
            "zeros": functools.partial(self._filled, 0.0),
            "tensor": self._literal,
            "linspace": self._linspace,
            "eye": self._eye,
            "meshgrid": _meshgrid,
        }
        function: Callable[..., Any]
        if step.family == "tensor":
            function = own.get(name) or OPERATIONS["tensor"][name].function
        else:
            function = getattr(functional if step.family == "functional" else operator, name)
        return function

    def _full(self, size: Any, fill_value: Any, dtype: str | None = None) -> lazy.Tensor:
        own = "bool" if isinstance(fill_value, bool) else "f32" if _is_fraction(fill_value) else "i64"
        return self.context.arange(1).new_full(size, fill_value, dtype=dtype or own)

    def _filled(self, value: float, *sizes: Any, size: Any = None, dtype: str | None = None) -> lazy.Tensor:
        return self._full(operations.reshape_sizes(*sizes, shape=size), value, dtype)

    def _arange(self, *ends: Any, dtype: str | None = None, **named: Any) -> lazy.Tensor:
        given = dict(zip(("end",) if len(ends) == 1 and "end" not in named else ("start", "end", "step"), ends)) | named
        if len(ends) > 3 or not {"end"} <= set(given) <= {"start", "end", "step"}:
            raise TypeError
        numbers = [given.get("start", 0), given["end"], given.get("step", 1)]
        whole = [int(n) if isinstance(n, float) and n.is_integer() else n for n in numbers]
        if any(map(_is_fraction, whole)):
            raise GgmlNdError("arange takes only whole numbers here; scale its result instead")
        return self.context.arange(*whole).astype(dtype or ("f32" if any(map(_is_fraction, numbers)) else "i64"))

    def _linspace(self, start: Any, end: Any, steps: Any, dtype: str | None = None) -> lazy.Tensor:
        step = combined("/", combined("-", end, start), maximum(as_size(steps) - 1, 1))
        if dtype in ("i64", "bool"):
            raise GgmlNdError("linspace gives only floats here")
        numbers: lazy.Tensor = (self.context.arange(steps).float() * step + start).astype(dtype or "f32")
        return numbers

    def _eye(self, n: Any, m: Any = None, dtype: str | None = None) -> lazy.Tensor:
        rows, columns = self.context.arange(n), self.context.arange(n if m is None else m)
        identity: lazy.Tensor = lazy.eq(rows[:, None], columns).astype(dtype or "f32")
        return identity

    def _literal(self, data: Any, dtype: str | None = None) -> lazy.Tensor:
        if not isinstance(data, tuple):
            return self._full((), data, dtype)
        if not data or tensors_in(data):
            raise GgmlNdError("torch.tensor takes only numbers here")
        is_real = dtype is None and _is_fraction(data)
        return lazy.stack([self._literal(item, "f32" if is_real else dtype) for item in data])


def _is_fraction(number: Any) -> bool:
    if isinstance(number, tuple):
        return any(map(_is_fraction, number))
    return isinstance(number, float | Real)


def _computed_constant(value: Value) -> Value:
    """From runs of numbers at equal distances."""
    assert value.source.array is not None
    array = value.source.array.ravel()
    numbers = ((array.astype(np.uint32) << 16).view(np.float32) if value.dtype == BF16 else array).tolist()
    runs: list[list[float]] = []
    for number in map(float, numbers):
        run = runs[-1] if runs else []
        if run and number.is_integer() and run[0].is_integer() and number - run[-1] == [*run, number][1] - run[0]:
            run.append(number)
        else:
            runs.append([number])
    if len(runs) > _MOST_RUNS or (value.dtype.name[0] == "i" and any(abs(n) > EXACT_LIMIT for n in numbers)):
        raise GgmlNdError(f"this needs a table of {len(numbers):,} numbers; pass it to the lines as a tensor")
    parts = [
        ops.affine(ops.arange(len(run)), run[1] - run[0], run[0]) if run[1:] else ops.full(run[0], [1]) for run in runs
    ] or [ops.full(0.0, [0])]
    whole = ops.concat(parts, 0) if parts[1:] else parts[0]
    return ops.cast(whole.reshape(value.shape), value.dtype)


def finished(tensors: Sequence[lazy.Tensor], assumptions: Assumptions) -> list[Value]:
    """With all the conditions, and with no constant that a caller of the printed function would have to pass."""
    values = [tensor._value._moved(assumptions) for tensor in tensors]
    return rewritten(
        values, lambda _, value: _computed_constant(value) if isinstance(value.op, ops.Constant) else value
    )
