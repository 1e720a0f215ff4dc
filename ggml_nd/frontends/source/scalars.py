"""Python's arithmetic and comparisons, on numbers that may be open sizes."""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.source.unknowns import Unknowns
from ggml_nd.frontends.source.values import Held, LibraryName, NotAMoveError, Unknown, described, known
from ggml_nd.patterns.sizes import arithmetic
from ggml_nd.shapes.conditions import Condition, sides_of
from ggml_nd.shapes.questions import Answer, Question, compared, conditions_in, negated
from ggml_nd.shapes.reals import Real, as_ratio
from ggml_nd.shapes.size import (
    MAX_SIZE,
    Size,
    Symbolic,
    choose,
    maximum,
    minimum,
    names_in,
    parts_of,
    terms_of,
)

Number = int | float | Symbolic | Real
ROUNDINGS: dict[str, Callable[[float], int]] = {"int": int, "floor": math.floor, "ceil": math.ceil, "round": round}
ON_FLOATS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "**": math.pow,
    "float": float,
    "sqrt": math.sqrt,
    "isqrt": math.isqrt,
    "log": math.log,
    "log2": math.log2,
    "exp": math.exp,
    "min": min,
    "max": max,
}
_SIGNS = {"Add": "+", "Sub": "-", "Mult": "*", "Div": "/", "Pow": "**"}
_ORDERINGS: dict[type[ast.cmpop], Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_EXACT_FLOATS = 1 << 12  # a float whose numerator and denominator are below this multiplies a size without rounding


def _computed(function: Callable[..., Any], *operands: Any) -> Any:
    try:
        result = function(*operands)
    except (ArithmeticError, ValueError, TypeError) as error:
        raise GgmlNdError(f"Python cannot compute this: {error}") from None
    if isinstance(result, int) and abs(result) > MAX_SIZE:
        raise GgmlNdError("this size overflows ggml's 64-bit sizes")
    return result


def real(function: str, *operands: Number) -> Number:
    if all(isinstance(operand, int | float) for operand in operands):
        result: Number = _computed(ON_FLOATS[function], *operands)
        return result
    if len(repr(operands)) > 10_000:
        raise GgmlNdError("this number is made of too many others")
    return Real(function, operands)


def names_within(value: Any) -> list[str]:
    """Of the open sizes in a number or an answer."""
    if isinstance(value, Real):
        return [name for operand in value.operands for name in names_within(operand)]
    if isinstance(value, Question):
        return names_in(sides_of(conditions_in(value)))
    return names_in([value]) if isinstance(value, Symbolic) else []


class Scalars:
    def __init__(self, unknowns: Unknowns) -> None:
        self._unknowns = unknowns
        self.root_bounds: list[Condition] = []  # that tie a square root, which the caller passes, to its square
        self._opaque: dict[Any, Size] = {}

    def number(self, value: Any) -> Number:
        if isinstance(value, Unknown) and value.annotation == "float":
            self._unknowns.take_default(value)
        value = known(value)
        if isinstance(value, Unknown):
            return self._unknowns.size(value)
        if isinstance(value, Held):
            raise NotAMoveError("a tensor's values cannot stand for a number")
        if isinstance(value, LibraryName):
            raise GgmlNdError(f"{value.path} is not supported as a number")
        if not isinstance(value, int | float | Symbolic | Real):
            raise GgmlNdError(f"expected a number, not {described(value)}")
        return int(value) if isinstance(value, bool) else value

    def size(self, value: Any) -> Size:
        number = self.number(value)
        if isinstance(number, float | Real):
            raise GgmlNdError(f"a size must be a whole number, not {described(number)}; write // or int()")
        return number

    def whole(self, value: Any, what: str) -> int:
        """A size that cannot stay open."""
        size = self.size(value)
        if not isinstance(size, int):
            names = names_in([size])
            raise GgmlNdError(f"{what} must be known; give {' and '.join(names)}, as in {names[0]}=2")
        return size

    def binary(self, left: Any, op: ast.operator, right: Any) -> Number:
        a, b, name = self.number(left), self.number(right), type(op).__name__
        is_fraction = name == "Div" or (name == "Pow" and isinstance(b, int) and b < 0)
        if isinstance(a, int | Symbolic) and isinstance(b, int | Symbolic) and not is_fraction:
            return arithmetic(op, a, b)
        name = _SIGNS.get(name, name)
        if name not in ON_FLOATS:
            raise GgmlNdError("a number may use only + - * / // % and **")
        if name in ("/", "FloorDiv", "Mod") and b == 0:
            raise GgmlNdError("this is divided by 0")
        return real(name, a, b)

    def compare(self, left: Any, op: ast.cmpop, right: Any) -> Answer:
        a, b = self.number(left), self.number(right)
        if isinstance(a, int | float) and isinstance(b, int | float):
            return _ORDERINGS[type(op)](a, b)
        a, b = (int(x) if isinstance(x, float) and x.is_integer() else x for x in (a, b))
        if isinstance(a, float | Real) or isinstance(b, float | Real):
            raise GgmlNdError("a fraction can be compared only if all in it is known; give its names values")
        if isinstance(op, ast.Eq):
            return compared(b, "==", a) if isinstance(a, int) else compared(a, "==", b)
        answer = compared(a, "<=", b) if isinstance(op, ast.LtE | ast.Gt) else compared(b, "<=", a)
        return negated(answer) if isinstance(op, ast.Lt | ast.Gt) else answer

    def extreme(self, function: str, values: list[Any]) -> Number:
        operands = [self.number(value) for value in values]
        if not operands:
            raise GgmlNdError(f"{function} needs a number")
        sizes = [self._unknowns.assumptions.simplify(x) for x in operands if isinstance(x, int | Symbolic)]
        if len(sizes) == len(operands):
            return functools.reduce(minimum if function == "min" else maximum, sizes)
        return real(function, *operands) if operands[1:] else operands[0]

    def rounded(self, function: str, value: Any, text: str, target: str) -> Size:
        number = self.number(value)
        if isinstance(number, int | float):
            result: int = _computed(ROUNDINGS[function], number)
            return result
        if isinstance(number, Symbolic):
            self._refuse_open_fractions(function, number)
            return number
        parts: tuple[Size, Size] | None = as_ratio(number, _EXACT_FLOATS)
        if parts is None or function == "round":
            size = self.opaque((function, number), text, target)
            is_root = number.function == "sqrt" or (number.function == "**" and number.operands[1] == 0.5)
            if is_root and function in ("int", "floor") and isinstance(square := number.operands[0], Symbolic):
                self.root_bounds += [Condition(size * size, "<=", square), Condition(square, "<=", size * (size + 2))]
            return size
        if function != "int":
            return -(-parts[0] // parts[1]) if function == "ceil" else parts[0] // parts[1]
        top, bottom = map(self._unknowns.assumptions.simplify, parts)
        return choose(top * bottom, -(-top // bottom), top // bottom)  # towards zero

    def _refuse_open_fractions(self, function: str, size: Symbolic) -> None:
        """Nobody rounds a product of whole numbers, so one of its factors is a fraction."""
        factors = [str(atom) for monomial in terms_of(size) for atom in monomial if not parts_of(atom)]
        suspects = [str(unknown.value) for unknown in self._unknowns.doubtful(factors)]
        if suspects and any(len(m) > 1 or n != 1 for m, n in terms_of(size).items() if m):
            raise GgmlNdError(
                f"{function}() suggests that {' or '.join(suspects)} is a fraction, and only whole numbers can stay "
                f"open; give it, as in {suspects[-1]}=0.5"
            )

    def opaque(self, key: Any, text: str, target: str) -> Size:
        """A whole number that sizes cannot spell, and that the caller therefore computes."""
        if key not in self._opaque:
            self._opaque[key] = self._unknowns.new_size(target or "n", is_users=bool(target))
            self._unknowns.note(f"{self._opaque[key]} stands for {text}")
        return self._opaque[key]
