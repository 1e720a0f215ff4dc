"""Norms."""

from __future__ import annotations

from typing import Any

import numpy as np

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Value
from ggml_nd.errors import GgmlNdError
from ggml_nd.functional.arguments import along, at_least
from ggml_nd.shapes.movable import spread
from ggml_nd.shapes.reals import as_number
from ggml_nd.shapes.size import Shape, as_size, product
from ggml_nd.tensor import Tensor
from ggml_nd.tensor.elementwise import normed
from ggml_nd.tensor.operands import floats, result, tensor, tensors
from ggml_nd.tensor.table import is_tensor, operation

_EPSILONS = {"f16": 2.0**-10, "bf16": 2.0**-7}


def _shaped(x: Value, shape: Shape, name: str) -> Value:
    assumptions = x._assume()
    if x.ndim != len(shape) or not all(map(assumptions.equal, x.shape, shape)):
        raise GgmlNdError(f"{name} must have shape {shape}")
    return x._moved(assumptions)


def _affine(input: Tensor, x: Value, axis: int, count: int, weight: Any, bias: Any) -> Tensor:
    """Applies a norm's weight and bias, which cover `count` axes starting at `axis`."""
    for name, op, item in zip(("the weight", "the bias"), ("mul", "add"), tensors(input, weight, bias)[1:]):
        if item is not None:
            x = ops.binary(op, x, along(x, axis, _shaped(floats(item), x.shape[axis : axis + count], name)))
    return result(input, x)


def _over_last_axes(name: str, input: Tensor, shape: Any, weight: Any, bias: Any, eps: Any) -> Tensor:
    x, sizes = floats(tensor(input)), tuple(map(as_size, spread([shape])))
    if not 0 < len(sizes) <= x.ndim:
        raise GgmlNdError(f"its last axes are not {sizes}")
    first = x.ndim - len(sizes)
    x = _shaped(x, (*x.shape[:first], *sizes), "the input")
    return _affine(input, normed(name, x.flatten(first), eps).reshape(x.shape), first, len(sizes), weight, bias)


@operation(is_aten=False)
def layer_norm(input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    return _over_last_axes("norm", input, normalized_shape, weight, bias, eps)


@operation()
def rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Tensor:
    least = _EPSILONS.get(tensor(input).dtype, float(np.finfo(np.float32).eps))
    return _over_last_axes("rms_norm", input, normalized_shape, weight, None, least if eps is None else eps)


def _with_channels(input: Tensor) -> Value:
    if tensor(input).ndim < 2:
        raise GgmlNdError("it needs a batch and channels")
    return floats(input)


@operation(is_aten=False)
def group_norm(input: Tensor, num_groups: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    x, count = _with_channels(input), at_least(1, num_groups, "num_groups")
    groups = x.unflatten(1, (count, x.shape[1] // count)).flatten(2)
    return _affine(input, normed("norm", groups, eps).reshape(x.shape), 1, 1, weight, bias)


def _update_statistics(rows: Tensor, running_mean: Any, running_var: Any, momentum: float) -> None:
    """Updates the running statistics from rows of shape (samples, channels, elements).

    The update is lazy, and so costs nothing unless the statistics are read afterwards.
    """
    for running, statistic in ((running_mean, rows.mean), (running_var, rows.var)):
        if running is not None:
            if not is_tensor(running):
                raise GgmlNdError("it updates its statistics, which therefore have to be tensors of the context")
            running[...] = running * (1 - momentum) + statistic(-1).mean(0) * momentum


@operation(is_aten=False)
def batch_norm(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    x = _with_channels(input)
    if training:
        channels = x.swapaxes(0, 1)
        rows = channels.reshape(x.shape[1], product(channels.shape[1:]))
        _update_statistics(result(input, rows[None]), running_mean, running_var, momentum)
        return _affine(input, normed("norm", rows, eps).reshape(channels.shape).swapaxes(0, 1), 1, 1, weight, bias)
    if running_mean is None or running_var is None:
        raise GgmlNdError("outside training it needs running_mean and running_var")
    given = tensors(input, running_mean, running_var, weight, bias)[1:]
    mean, variance, gain, offset = (
        None if item is None else _shaped(floats(item), x.shape[1:2], "each statistic and weight") for item in given
    )
    assert mean is not None and variance is not None
    scale = ops.each("rsqrt", ops.affine(variance, 1.0, as_number(eps)))
    scale = scale if gain is None else ops.binary("mul", gain, scale)
    moved = ops.binary("mul", mean, scale)
    return result(
        input,
        ops.channel_affine(x, scale, ops.each("neg", moved) if offset is None else ops.binary("sub", offset, moved)),
    )


@operation(is_aten=False)
def instance_norm(
    input: Tensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    x = _with_channels(input)
    rows = x.reshape(*x.shape[:2], product(x.shape[2:]))
    _update_statistics(result(input, rows), running_mean, running_var, momentum)
    return _affine(input, normed("norm", rows, eps).reshape(x.shape), 1, 1, weight, bias)


@operation("normalize", is_aten=False)
def normalize(input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    x = tensor(input).astype("f32")
    return result(input, floats(x / x.norm(p, dim, keepdim=True).clamp(eps)))
