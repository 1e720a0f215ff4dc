"""Activations."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Value
from ggml_nd.errors import GgmlNdError
from ggml_nd.functional.arguments import along
from ggml_nd.shapes.orders import checked_axis
from ggml_nd.shapes.reals import as_number
from ggml_nd.shapes.size import product
from ggml_nd.tensor import Tensor
from ggml_nd.tensor.operands import floats, result, tensor, tensors
from ggml_nd.tensor.table import P, operation

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805

_SOFTPLUS_THRESHOLD = 20.0  # ggml's fixed threshold, which is PyTorch's default too


def _each(name: str, x: Tensor) -> Tensor:
    return result(tensor(x), ops.each(name, floats(x)))


def _below_zero(x: Value) -> Value:
    return ops.keeping_nan(ops.clamp(x, -math.inf, 0.0))


def _assigning(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Wraps an activation so that `inplace=True` assigns its result to its input."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def activation(*arguments: P.args, **keywords: P.kwargs) -> Tensor:
        found, given = function(*arguments, **keywords), signature.bind(*arguments, **keywords).arguments
        if not given.get("inplace"):
            return found
        given["input"][...] = found
        return tensor(given["input"])

    return activation


@operation()
@_assigning
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return tensor(input).relu()


@operation()
@_assigning
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    return _each("silu", input)


@operation()
@_assigning
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    return _each("hardswish", input)


@operation()
@_assigning
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    return result(tensor(input), ops.keeping_nan(ops.each("hardsigmoid", floats(input))))


@operation()
@_assigning
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return result(tensor(input), ops.keeping_nan(ops.leaky_relu(floats(input), as_number(negative_slope))))


@operation()
@_assigning
def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    if min_val > max_val:
        raise GgmlNdError("min_val is above max_val")
    return tensor(input).clamp(min_val, max_val)


@operation()
@_assigning
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return hardtanh(input, 0, 6)


@operation()
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return _each("gelu_erf", input)
    if approximate != "tanh":
        raise GgmlNdError(f'approximate must be "none" or "tanh", not {approximate!r}')
    return _each("gelu_tanh", input)


def scaled_elu(input: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    if (alpha, input_scale) == (1, 1):
        return _each("elu", input) if scale == 1 else _each("elu", input) * scale
    x = floats(tensor(input))
    negative = ops.affine(
        ops.each("expm1", ops.affine(_below_zero(x), as_number(input_scale))), alpha * as_number(scale)
    )
    return result(input, ops.binary("add", ops.affine(ops.each("relu", x), as_number(scale)), negative))


@operation(is_aten=False)
@_assigning
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return scaled_elu(input, alpha, 1, 1)


@operation()
@_assigning
def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    if alpha == 0:
        raise GgmlNdError("alpha cannot be 0")
    return scaled_elu(input, alpha, 1, 1 / alpha)


@operation()
@_assigning
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    return scaled_elu(input, _SELU_ALPHA, _SELU_SCALE, 1)


@operation()
def softplus(input: Tensor, beta: float = 1.0, threshold: float = _SOFTPLUS_THRESHOLD) -> Tensor:
    scaled = input if beta == 1 else input * beta
    smooth = _each("softplus", scaled) if beta == 1 else _each("softplus", scaled) / beta
    return smooth if threshold >= _SOFTPLUS_THRESHOLD else input.where(scaled > threshold, smooth)


@operation()
@_assigning
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    return input * softplus(input).tanh()


@operation(is_aten=False)
def logsigmoid(input: Tensor) -> Tensor:
    return -softplus(-tensor(input))


@operation(is_aten=False)
def softsign(input: Tensor) -> Tensor:
    return input / (tensor(input).abs() + 1)


@operation()
def prelu(input: Tensor, weight: Any) -> Tensor:
    x, slopes = map(floats, tensors(tensor(input), weight))
    slopes = slopes.reshape(()) if product(slopes.shape) == 1 else along(x, 1, slopes.reshape((*x.shape, 1)[1]))
    return result(input, ops.binary("add", ops.each("relu", x), ops.binary("mul", _below_zero(x), slopes)))


@operation()
def glu(input: Tensor, dim: int = -1) -> Tensor:
    size = tensor(input).shape[checked_axis(dim, input.shape)]
    values, gates = input.split([size // 2, size // 2], dim)
    return values * gates.sigmoid()


@operation(is_aten=False)
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if training and p != 0:
        raise GgmlNdError("ggml draws no random numbers; pass training=False")
    return tensor(input)
