"""Open sizes used as numbers, as in `1 / d ** 0.5`."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

from ggml_nd.errors import GgmlNdError

_OPERATORS: dict[str, Callable[[float, float], float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": math.pow,
}


def _method(sign: str, is_reflected: bool = False) -> Callable[[Real, Any], Number]:
    def method(self: Real, other: Any) -> Number:
        return combined(sign, other, self) if is_reflected else combined(sign, self, other)

    return method


class OpenSize:
    """The base class of `Symbolic`. It lies here because dividing a size gives a `Real`, which in turn holds sizes."""


@dataclass(frozen=True)
class Real:
    """A double that depends on open sizes: a function of its operands.

    A graph takes only the functions + - * / and **, and "float" of a size. The reader of Python source knows more.
    """

    function: str
    operands: tuple[Any, ...]

    __add__, __radd__ = _method("+"), _method("+", True)
    __sub__, __rsub__ = _method("-"), _method("-", True)
    __mul__, __rmul__ = _method("*"), _method("*", True)
    __truediv__, __rtruediv__ = _method("/"), _method("/", True)
    __pow__, __rpow__ = _method("**"), _method("**", True)

    def __neg__(self) -> Number:
        return self * -1.0

    def _unknown(self, *_: object) -> NoReturn:
        raise GgmlNdError("a number made from an open size is known only at run time; only + - * / and ** work on it")

    __bool__ = __float__ = __lt__ = __le__ = __gt__ = __ge__ = _unknown


Number: TypeAlias = float | Real


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | OpenSize | Real)


def as_number(value: Any) -> Number:
    if isinstance(value, Real | OpenSize):
        return value if isinstance(value, Real) else Real("float", (value,))
    try:
        return float(value if not isinstance(value, str) else None)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        raise GgmlNdError(f"expected a number that fits a float, not {type(value).__name__}") from None


def combined(sign: str, left: Any, right: Any) -> Number:
    if not is_number(left) or not is_number(right):
        return NotImplemented  # type: ignore[no-any-return]
    a, b = as_number(left), as_number(right)
    if isinstance(a, Real) or isinstance(b, Real):
        return Real(sign, (a, b))
    try:
        return _OPERATORS[sign](a, b)
    except (ArithmeticError, ValueError):
        raise GgmlNdError(f"{a} {sign} {b} has no value") from None


def sizes_of(number: Any) -> list[Any]:
    """The open sizes that a number is made of."""
    if isinstance(number, Real):
        return [size for operand in number.operands for size in sizes_of(operand)]
    return [number] if isinstance(number, OpenSize) else []


def as_ratio(number: Any, limit: int, may_divide: bool = True) -> tuple[Any, Any] | None:
    """The number as a fraction of two sizes, if floating point rounds at most its last division.

    A float counts as exact if its own numerator and denominator are below `limit`.
    """
    if isinstance(number, int | OpenSize):
        return number, 1
    if isinstance(number, float):
        parts = number.as_integer_ratio() if math.isfinite(number) else (limit, 1)
        return parts if max(map(abs, parts)) < limit else None
    match number.function, [as_ratio(operand, limit, may_divide=False) for operand in number.operands]:
        case "float", [only]:
            return only
        case (("+" | "-"), [(a, b), (c, d)]):
            return a * d + (c * b if number.function == "+" else -c * b), b * d
        case "*", [(a, b), (c, d)]:
            return a * c, b * d
        case "/", [(a, b), (c, d)] if may_divide or (isinstance(c, int) and abs(c).bit_count() == 1):
            return a * d, b * c
    return None


def deeply(item: Any, change: Callable[[Any], Any]) -> Any:
    """Changes each open size in a size, a number or nested tuples of those."""
    if isinstance(item, tuple):
        return getattr(type(item), "_make", tuple)(deeply(part, change) for part in item)
    if isinstance(item, Real):
        operands = deeply(item.operands, change)
        return as_number(*operands) if item.function == "float" else combined(item.function, *operands)
    return change(item) if isinstance(item, OpenSize) else item
