"""What all operations share: their operands as values of the graph, and the types of their results."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Value
from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime import exchange
from ggml_nd.shapes.dtypes import EXACT_LIMIT, F32, FLOATS, I32
from ggml_nd.shapes.reals import as_number
from ggml_nd.shapes.size import Symbolic
from ggml_nd.tensor.kinds import BOOL, FLOAT, LONG, Kind
from ggml_nd.tensor.table import is_scalar, is_tensor
from ggml_nd.tensor.tensor import Tensor
from ggml_nd.traversal import postorder

CONVERT_FIRST = "convert the array before you pass it"


def first_tensor(*items: Any) -> Tensor:
    for item in items:
        if is_tensor(item):
            found: Tensor = item
            return found
    raise GgmlNdError("it needs at least one tensor of a context")


def partner(x: Tensor, other: Any) -> Tensor:
    if isinstance(other, np.ndarray):
        value = exchange.from_array(other, None)
        return x._made(value, value.source.carrier)
    if not is_tensor(other):
        raise GgmlNdError(f"expected a tensor of ggml-nd or a NumPy array, not {type(other)}")
    found: Tensor = other
    if found._space is not x._space:
        raise GgmlNdError(f"the tensors of shape {x.shape} and {found.shape} belong to different contexts")
    return found


def tensors(*items: Any) -> list[Any]:
    """The operands, with each NumPy array turned into a constant of the tensors' context.

    None and numbers stay as they are.
    """
    x = first_tensor(*items)
    return [item if item is None or is_scalar(item) else partner(x, item) for item in items]


def tensor(item: Any) -> Tensor:
    if not is_tensor(item):
        raise GgmlNdError(f"expected a tensor of ggml-nd, not {type(item).__name__}; make one with Context.tensor")
    return first_tensor(item)


def floats(item: Any) -> Value:
    """The elements of a tensor or a number, as a value in f32."""
    if is_scalar(item):
        return ops.full(as_number(item))
    x = tensor(item)
    value, (dtype, carrier) = x._value, x._kind
    if dtype in FLOATS:
        return ops.cast(value, F32)
    if not x._kind.is_whole:
        raise GgmlNdError(f"ggml computes in f32, f16 and bf16, not in {dtype.name}; convert it with astype")
    if carrier.kind == "u" and carrier.itemsize >= 4:
        raise GgmlNdError(f"ggml only moves {carrier}; {CONVERT_FIRST}")
    wide = ops.cast(value, F32)
    return ops.exact(wide) if carrier.itemsize >= 4 else wide


def _zero_comes_from(x: Value) -> tuple[Value, ...]:
    """The operands whose sign of zero can reach the value."""
    match x.op:
        case ops.Unary("abs" | "step") | ops.Cast():
            return ()
        case ops.Affine(_, bias) if bias != 0:
            return ()
    return x.inputs


def _may_be_minus_zero(x: Value) -> bool:
    """Whether f32 arithmetic may have left -0.0 where a computed integer is 0."""
    for step in postorder([x], _zero_comes_from):
        match step.op:
            case ops.Unary("neg" | "trunc" | "ceil" | "floor") | ops.Binary("mul" | "div"):
                return True
            case ops.Affine(scale, 0.0) if not (isinstance(scale, float) and scale > 0):
                return True
    return False


def reals(item: Any) -> Value:
    """Like `floats`, for an operand that becomes a float. An integer 0 has to be +0.0, or 1 / 0 is negative."""
    value = floats(item)
    if is_scalar(item) or item._kind.is_bool or not item._kind.is_whole or not _may_be_minus_zero(value):
        return value
    return ops.affine(ops.affine(value, 1.0, 1.0), 1.0, -1.0)


def indices(item: Tensor) -> Value:
    if not item._kind.is_whole or item._kind.is_bool:
        raise GgmlNdError(f"an index must hold integers, not {item.dtype}")
    return ops.cast(item._value, I32)


def promoted(*items: Any) -> Kind:
    """The result's type by PyTorch's promotion: floats beat integers, which beat bools, and a tensor beats a number of
    its class.
    """
    kinds = [item._kind for item in items if is_tensor(item)]
    scalars = [item for item in items if not is_tensor(item) and not isinstance(item, bool | np.bool_)]
    if real := {kind for kind in kinds if not kind.is_whole}:
        return real.pop() if len(real) == 1 else FLOAT
    if not all(isinstance(item, numbers.Integral | Symbolic) for item in scalars):
        return FLOAT
    whole = [kind.carrier for kind in kinds if not kind.is_bool]
    kind = Kind(F32, np.result_type(*whole)) if whole else LONG if scalars else BOOL
    for number in (item for item in scalars if isinstance(item, numbers.Integral)):
        require_exact(int(number), kind)
    return kind


def require_exact(number: float, kind: Kind) -> None:
    """Refuses a whole number that f32 would round, or that does not fit a result of this kind."""
    if not abs(number) <= EXACT_LIMIT:
        raise GgmlNdError(f"ggml holds a computed integer in f32, which is exact up to 2^24, not {number:,}")
    if not kind.is_bool and not np.iinfo(kind.carrier).min <= number <= np.iinfo(kind.carrier).max:
        raise GgmlNdError(f"{number} does not fit {kind.carrier}")


def float_kind(*items: Any) -> Kind:
    return promoted(*items, 1.0)


def result(x: Tensor, value: Value, kind: Kind | None = None) -> Tensor:
    """Wraps an f32 value as a tensor of x's context.

    By default it gets x's type if that is a float, and otherwise f32.
    """
    kind = kind or float_kind(x)
    return x._made(ops.cast(value, F32 if kind.is_whole else kind.dtype), kind.carrier)


def grown(x: Tensor, value: Value, kind: Kind) -> Tensor:
    """Wraps the result of arithmetic that can overflow.

    Integers get a run-time check against 2^24, and integer types below 32 bits are refused.
    """
    if kind.is_bool:
        return result(x, ops.each("step", value), kind)
    if kind.is_whole and kind.carrier.itemsize < 4:
        raise GgmlNdError(f"{kind.carrier} could overflow; convert it with astype")
    return result(x, ops.exact(value) if kind.is_whole else value, kind)


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_ | int) or value not in (0, 1):
        raise GgmlNdError(f"{name} must be True or False, not {value!r}")
    return bool(value)
