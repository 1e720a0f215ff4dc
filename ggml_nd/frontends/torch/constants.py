"""Torch tensors as constants of the graph."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Source
from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.aten import Complex
from ggml_nd.runtime import exchange
from ggml_nd.shapes.dtypes import BF16, EXACT_LIMIT, F16, F32, I32
from ggml_nd.tensor import Context, Tensor

HALVES = {torch.float16: F16, torch.bfloat16: BF16}


def carrier_of(dtype: Any) -> np.dtype[Any]:
    """The NumPy type for a torch type. Every float maps to f32, in which it is computed."""
    if dtype.is_complex:
        raise GgmlNdError("ggml has no complex numbers; use torch.view_as_real")
    return np.dtype("f4" if dtype.is_floating_point else str(dtype).removeprefix("torch."))


def weight(ctx: Context, tensor: Any, name: str) -> Tensor | Complex:
    """A constant for a torch tensor. Its data is not copied, and is read when the program is run or saved."""
    if tensor.is_meta:
        raise GgmlNdError(f"{name} is on the meta device, and has no values")
    tensor = tensor.detach().cpu()
    if tensor.is_complex():
        parts = torch.view_as_real(tensor.resolve_conj()).unbind(-1)
        return Complex(*(weight(ctx, part, f"{name}_{label}") for part, label in zip(parts, Complex._fields)))
    if tensor.dtype in HALVES:
        narrow = exchange.constant(
            tensor.view(torch.int16).numpy().view(HALVES[tensor.dtype].carrier), HALVES[tensor.dtype]
        )
        source = Source(name, F32.carrier, recipe=ops.cast(narrow, F32))
        return ctx._leaf(ops.leaf_value(ops.Constant(source), narrow.shape, F32))
    if tensor.is_floating_point():
        return ctx._leaf(exchange.constant(tensor.float().numpy(), F32, name))
    if tensor.numel() and max(int(tensor.long().max()), -int(tensor.long().min())) > EXACT_LIMIT:
        raise GgmlNdError(f"{name} holds whole numbers above 2^24, which f32 would round")
    return Tensor(ctx._space, exchange.constant(tensor.float().numpy(), F32, name), carrier_of(tensor.dtype))


def table(ctx: Context, tensor: Any, name: str) -> Tensor | Complex:
    """A constant for a tensor that PyTorch has computed.

    Outer axes along which it only repeats are stored once and broadcast.
    """
    if tensor.is_complex() or tensor.is_meta:
        return weight(ctx, tensor, name)
    shape, distinct = tuple(tensor.shape), tensor
    if tensor.numel() == 0 or (tensor == tensor.flatten()[0]).all():
        number = float(tensor.flatten()[0].float()) if tensor.numel() else 0.0
        if tensor.is_floating_point() or abs(number) <= EXACT_LIMIT:
            return Tensor(ctx._space, ops.full(number, shape), carrier_of(tensor.dtype))
    for axis in range(tensor.ndim - 2):
        first = distinct.narrow(axis, 0, 1)
        distinct = first if (distinct == first).all() else distinct
    found = weight(ctx, distinct.contiguous(), name)
    assert isinstance(found, Tensor)
    return found.broadcast_to(shape)


class Tables:
    """Makes one constant of a table that a module computes again in each of its calls."""

    def __init__(self, ctx: Context) -> None:
        self._ctx, self._made = ctx, dict[str, tuple[Any, Tensor | Complex]]()

    def table(self, tensor: Any, name: str) -> Tensor | Complex:
        data, made = self._made.get(name, (None, None))
        is_same = data is not None and data.dtype == tensor.dtype and not tensor.is_meta and torch.equal(data, tensor)
        if not is_same or not isinstance(made, Tensor) or not isinstance(made._value.op, ops.Constant):
            self._made[name] = tensor, table(self._ctx, tensor, name)
        return self._made[name][1]


def model_input(ctx: Context, name: str, shape: Any, dtype: Any) -> Tensor:
    """An input of the program. Integers and bools are passed as i32."""
    source = Source(name, carrier_of(dtype))
    return ctx._input(ops.leaf_value(ops.Input(source), shape, F32 if dtype.is_floating_point else I32))
