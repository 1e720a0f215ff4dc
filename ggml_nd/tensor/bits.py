"""Operations on the bits of integers. ggml has none, so they are arithmetic on whole numbers in f32."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Value
from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime import exchange
from ggml_nd.shapes.dtypes import F32
from ggml_nd.tensor import logic
from ggml_nd.tensor.lookups import taken
from ggml_nd.tensor.operands import first_tensor, floats, grown, indices, promoted, result, tensors
from ggml_nd.tensor.table import is_scalar, operation
from ggml_nd.tensor.tensor import Tensor

_BITS, _LONGEST_SHIFT = 24, 63
_OPERATOR_ONLY: dict[str, Any] = {"is_function": False, "is_method": False, "is_pytorch": False}


def _powers(count: int, sign: int) -> Value:
    return exchange.constant(np.float32(2.0 ** (sign * np.arange(count))), F32)  # type: ignore[arg-type]


def _low_bits(x: Value, count: int) -> Value:
    found = ops.binary("sub", x, ops.affine(ops.each("floor", ops.affine(x, 2.0**-count)), 2.0**count))
    return ops.with_range_of(ops.arange(2**count), found)


def _shared_bits(a: Any, b: Any) -> Value:
    """Computes a & b. Flooring gives a negative number its bits in two's complement, whose sign bit is worth -2^24."""
    for x, mask in ((a, b), (b, a)):
        if isinstance(mask, int) and mask >= 0 and not mask & (mask + 1):
            return _low_bits(floats(x), mask.bit_length())
    bits = [
        _low_bits(ops.each("floor", ops.binary("mul", floats(x)[..., None], _powers(_BITS, -1))), 1) for x in (a, b)
    ]
    both = ops.binary("mul", ops.binary("mul", *bits), _powers(_BITS, 1))
    is_negative = ops.binary("mul", *(ops.each("step", ops.each("neg", floats(x))) for x in (a, b)))
    return ops.binary("add", ops.reduce("sum_rows", both, [both.ndim - 1]), ops.affine(is_negative, -(2.0**_BITS)))


def _bitwise(sign: str, operator: str, of_bools: Callable[[Any, Any], Tensor]) -> Callable[[Any, Any], Tensor]:
    def function(input: Any, other: Any) -> Tensor:
        a, b = tensors(input, other)
        if not (kind := promoted(a, b)).is_whole:
            raise GgmlNdError("it takes only bools and integers")
        if kind.is_bool:
            return of_bools(a, b)
        found = shared = _shared_bits(a, b)
        if sign != "&":  # add the bits that each has alone, in an order in which no sum passes 2^24
            only_a, only_b = (ops.binary("sub", floats(x), shared) for x in (a, b))
            found = ops.binary("add", only_a, floats(b) if sign == "|" else only_b)
        return result(first_tensor(a, b), found, kind)

    return operation(f"apply {sign} to", name=f"__{operator}__", operator=operator, **_OPERATOR_ONLY)(function)


bitwise_and = _bitwise("&", "and", logic.logical_and)
bitwise_or = _bitwise("|", "or", logic.logical_or)
bitwise_xor = _bitwise("^", "xor", logic.logical_xor)


@operation("apply ~ to", operator="invert", **_OPERATOR_ONLY)
def bitwise_not(input: Tensor) -> Tensor:
    if not (kind := promoted(input)).is_whole:
        raise GgmlNdError("it takes only bools and integers")
    ones = np.iinfo(kind.carrier).max if kind.carrier.kind == "u" else -1
    return (
        logic.logical_not(input) if kind.is_bool else result(input, ops.affine(floats(input), -1.0, float(ones)), kind)
    )


def _shift(sign: int, operator: str) -> Callable[[Any, Any], Tensor]:
    def function(input: Any, other: Any) -> Tensor:
        a, count = tensors(input, other)
        if not (kind := promoted(a, count)).is_whole or kind.is_bool:
            raise GgmlNdError("it takes only integers")
        if not is_scalar(count):
            factor = taken(_powers(_LONGEST_SHIFT + 1, sign), 0, indices(count), is_checked=True)
            found = ops.binary("mul", floats(a), factor)
        elif isinstance(count, int | np.integer) and 0 <= count <= _LONGEST_SHIFT:
            found = ops.affine(floats(a), 2.0 ** (sign * int(count)))
        else:
            raise GgmlNdError(f"a shift must be a number from 0 to {_LONGEST_SHIFT}, not {count}")
        x = first_tensor(a, count)
        return grown(x, found, kind) if sign > 0 else result(x, ops.each("floor", found), kind)

    return operation("shift", name=f"__{operator}__", operator=operator, **_OPERATOR_ONLY)(function)


left_shift, right_shift = _shift(1, "lshift"), _shift(-1, "rshift")
