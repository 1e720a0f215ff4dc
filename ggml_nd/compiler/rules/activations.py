"""Rules that recognise an activation which is written out, and that join one with the factor that it gates."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from numpy.polynomial import Polynomial

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Value
from ggml_nd.compiler.ir.views import behind_moves, repeated_axes
from ggml_nd.compiler.rules.matching import Attribute, Capture, op, rule, unary
from ggml_nd.planner.options import Options
from ggml_nd.shapes.dtypes import F32
from ggml_nd.shapes.size import product

_GELU_ARGUMENT = np.array([0, 1, 0, 0.044715]) * math.sqrt(2 / math.pi)
_DEEPEST = 8
_GATED = {"silu": "swiglu", "gelu_erf": "geglu_erf", "relu": "reglu"}  # ggml_geglu goes through a table of f16


def _polynomial(value: Value, x: Value, depth: int = _DEEPEST) -> Polynomial | None:
    """The value as a polynomial of x, if it is one."""
    if value is x or not depth:
        return Polynomial([0.0, 1.0]) if value is x else None
    parts = [_polynomial(operand, x, depth - 1) for operand in value.inputs] if value.op.is_elementwise else []
    match value.op, parts:
        case ops.Affine(float(scale), float(bias)), [Polynomial() as a]:
            return a * scale + bias
        case ops.Unary("sqr"), [Polynomial() as a]:
            return a * a
        case ops.Binary("add" | "mul" as name), [Polynomial() as a, Polynomial() as b]:
            return a + b if name == "add" else a * b
    return None


x, other = Capture("x"), Capture("other")
gate = op(ops.Affine, op(ops.Unary, Capture("argument"), name="tanh"), scale=1.0, bias=1.0)
half = Attribute("half", lambda scale: scale == 0.5)


@rule(
    op(ops.Affine, x, scale=half, bias=0.0) * gate
    | x * op(ops.Affine, gate, scale=half, bias=0.0)
    | op(ops.Affine, x * gate, scale=half, bias=0.0)
)
def tanh_gelu(x: Value, argument: Value) -> Value | None:
    found = _polynomial(argument, x)
    is_gelu = found is not None and len(found.coef) == 4 and np.allclose(found.coef, _GELU_ARGUMENT, 2e-7, 0)
    return ops.each("gelu_tanh", x) if is_gelu else None


@rule(x * unary("sigmoid", x))
def silu(x: Value) -> Value:
    return ops.each("silu", x)


@rule(Capture("activated", lambda value: getattr(value.unmoved.op, "name", "") in _GATED) * other)
def gated(value: Value, activated: Value, other: Value, readers: Mapping[Value, int], options: Options) -> Value | None:
    activation, moves = behind_moves(activated)
    assert isinstance(activation.op, ops.Unary)
    is_broadcast = any(value.shape[axis] != 1 for part in (activated, other) for axis in repeated_axes(part))
    if readers[activation] > 1 or is_broadcast or value.dtype != F32 or not value.ndim or other.is_constant:
        return None
    if activation.op.name == "gelu_erf" and ops.prefers_polynomial_gelu(options, product(value.shape)):
        return None  # ggml_geglu_erf calls erff for each element
    return Value(ops.Gated(_GATED[activation.op.name]), [activation.inputs[0].moved(*moves), other], value.shape)
