"""Open sizes used as numbers, as in `1 / d ** 0.5`."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.rendering import bracketed
from ggml_nd.shapes.size import Size, Symbolic, substitute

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


@dataclass(frozen=True)
class Real:
    """`left sign right` in double precision. A size by itself has no sign."""

    sign: str
    left: Any
    right: Any = None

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
    return isinstance(value, numbers.Real | Symbolic | Real)


def as_number(value: Any) -> Number:
    if isinstance(value, Real | Symbolic):
        return value if isinstance(value, Real) else Real("", value)
    try:
        return float(value if not isinstance(value, str) else None)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        raise GgmlNdError(f"expected a number that fits a float, not {type(value).__name__}") from None


def combined(sign: str, left: Any, right: Any) -> Number:
    if not is_number(left) or not is_number(right):
        return NotImplemented  # type: ignore[no-any-return]
    a, b = as_number(left), as_number(right)
    if isinstance(a, Real) or isinstance(b, Real):
        return Real(sign, a, b)
    try:
        return _OPERATORS[sign](a, b)
    except (ArithmeticError, ValueError):
        raise GgmlNdError(f"{a} {sign} {b} has no value") from None


def sizes_of(number: Number) -> list[Size]:
    if not isinstance(number, Real):
        return []
    return [*sizes_of(number.left), *sizes_of(number.right)] if number.sign else [number.left]


def with_sizes(number: Number, change: Callable[[Size], Size]) -> Number:
    if not isinstance(number, Real):
        return number
    if not number.sign:
        return as_number(change(number.left))
    return combined(number.sign, with_sizes(number.left, change), with_sizes(number.right, change))


def deeply(item: Any, change: Callable[[Size], Size]) -> Any:
    """Changes each open size in a size, a number or nested tuples of those."""
    if isinstance(item, tuple):
        return getattr(type(item), "_make", tuple)(deeply(part, change) for part in item)
    if isinstance(item, Real):
        return with_sizes(item, change)
    return change(item) if isinstance(item, Symbolic) else item


def resolved(item: Any, values: Mapping[str, Size]) -> Any:
    return deeply(item, lambda size: substitute(size, values))


def in_c(number: Number, spell: Callable[[Size], str]) -> str:
    """An expression of type double."""
    if not isinstance(number, Real):
        return repr(number).replace("inf", "INFINITY").replace("nan", "NAN")
    if not number.sign:
        return f"(double) {bracketed(spell(number.left), ' */')}"
    left, right = in_c(number.left, spell), in_c(number.right, spell)
    if number.sign == "**":
        return f"sqrt({left})" if number.right == 0.5 else f"pow({left}, {right})"
    return f"({left} {number.sign} {right})"
