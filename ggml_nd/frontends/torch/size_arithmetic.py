"""Evaluates an exported model's arithmetic on its open sizes, and records what it assumes of them."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.reals import Real, as_number, as_ratio
from ggml_nd.shapes.size import Size, Symbolic, exact_divide, maximum, minimum, resolved

_EXACT_FLOATS = 1 << 25  # a double holds the product of a size and a whole number below this exactly
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos")
_RELATIONS = ("eq", "ne", "lt", "le", "gt", "ge")
_SYNTAX = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.USub: "neg", ast.UAdd: "pos", ast.Not: "not", ast.BitAnd: "and", ast.BitOr: "or",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
}  # fmt: skip


def _exact_ratio(number: Any) -> tuple[Size, Size]:
    if (parts := as_ratio(number, _EXACT_FLOATS)) is None:
        raise GgmlNdError("it rounds a number that is computed from an open size in floating point")
    return parts


def _is_open(*values: Any) -> bool:
    return any(isinstance(value, Symbolic | Real) for value in values)


class SizeArithmetic:
    """Arithmetic on open sizes.

    A test takes the outcome that it has at the example's sizes, which becomes a condition.
    """

    def __init__(self) -> None:
        self.example: dict[str, int] = {}
        self.conditions: dict[Condition, None] = {}
        self.doubted: dict[Condition, None] = {}  # export's guards that the program may not need
        self.asked: set[Condition] = set()  # the outcomes of the tests that the model's own Python makes

    def fresh(self) -> SizeArithmetic:
        """A new evaluator with the same example, and no conditions yet."""
        other = SizeArithmetic()
        other.example = self.example
        return other

    def at_example(self, number: Any) -> Any:
        return resolved(number, self.example)

    def is_less(self, a: Any, b: Any) -> bool:
        (p, q), (r, s) = _exact_ratio(a), _exact_ratio(b)
        sign = -1 if not isinstance(q * s, int) and self.is_less(q * s, 0) else 1 if self.at_example(q * s) > 0 else -1
        left, right = p * s * sign, r * q * sign
        holds: bool = self.at_example(left) < self.at_example(right)
        self.conditions[Condition(left + 1, "<=", right) if holds else Condition(right, "<=", left)] = None
        return holds

    def is_equal(self, a: Any, b: Any) -> bool:
        (p, q), (r, s) = _exact_ratio(a), _exact_ratio(b)
        holds: bool = self.at_example(p * s) == self.at_example(r * q)
        left, right = sorted((p * s, r * q), key=lambda side: isinstance(side, int))
        if not holds and isinstance(right, int) and right and exact_divide(left, right) is not None:
            left, right = left // right, 1
        self.conditions[Condition(left, "==" if holds else "!=", right)] = None
        return holds

    def _related(self, name: str, a: Any, b: Any) -> bool:
        if not _is_open(a, b):
            return bool(getattr(operator, name)(a, b))
        if name in ("eq", "ne"):
            return self.is_equal(a, b) == (name == "eq")
        return (self.is_less(a, b) if name in ("lt", "ge") else self.is_less(b, a)) == (name in ("lt", "gt"))

    def _rounded(self, name: str, number: Any) -> Size:
        if not isinstance(number, Real):
            return number if _is_open(number) else getattr(math, name, round)(number)  # type: ignore[no-any-return]
        a, b = _exact_ratio(number)
        if name == "round":  # Python rounds a tie to the even number, which the last two terms correct for
            return (2 * a + b) // (2 * b) - (2 * a + 3 * b) // (4 * b) + (2 * a + 3 * b - 1) // (4 * b)
        is_up = name == "ceil" or (name == "trunc" and self.is_less(number, 0))
        return -(-a // b) if is_up else a // b

    def apply(self, function: str, *values: Any) -> Any:
        name = function.lower().removeprefix("sym_").strip("_")
        if name in _RELATIONS:
            return self._related(name, *values)
        if name in ("floordiv", "mod") and any(isinstance(value, Real | float) for value in values):
            whole = self._rounded("floor", values[0] / values[1])
            return as_number(whole) if name == "floordiv" else values[0] - whole * values[1]
        if name in _ARITHMETIC:
            return values[0] if name == "pos" else getattr(operator, name)(*values)
        if name in ("floor", "ceil", "trunc", "int", "round") and values[1:] in ((), (None,)):
            return self._rounded("trunc" if name == "int" else name, values[0])
        if name in ("max", "min"):
            result = values[0]
            for value in values[1:]:
                if isinstance(result, Symbolic | int) and isinstance(value, Symbolic | int):
                    result = (maximum if name == "max" else minimum)(result, value)
                elif self._related("gt" if name == "max" else "lt", value, result):
                    result = value
            return result
        others: dict[str, Callable[..., Any]] = {
            "float": as_number,
            "sqrt": lambda x: x**0.5,
            "abs": lambda x: self.apply("max", x, -x),
            "sum": lambda items, *more: sum(more, items) if more else sum(items),
            "not": operator.not_,
            "and": lambda a, b: a and b,
            "or": lambda a, b: a or b,
            "ite": lambda test, a, b: a if test else b,
        }
        if name not in others:
            raise GgmlNdError(f"it computes {function} of an open size")
        return others[name](*values)

    def evaluated(self, code: str, lookup: Callable[[list[str]], Any]) -> Any:
        """Evaluates one of PyTorch's guards or sizes.

        `lookup` resolves a name such as `L['x'].size()[0]` from its words.
        """

        def words(node: ast.expr) -> list[str]:
            match node:
                case ast.Subscript(value, ast.Constant(key)) | ast.Attribute(value, key):
                    return [*words(value), str(key)]
                case ast.Call(function, []):
                    return words(function)
                case ast.Name(name):
                    return [name]
            raise GgmlNdError(f"PyTorch's condition {code} is not understood")

        def value(node: ast.expr) -> Any:
            match node:
                case ast.Constant(number):
                    return number
                case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in _SYNTAX:
                    return self.apply(_SYNTAX[type(op)], value(a), value(b))
                case ast.UnaryOp(sign, a) if type(sign) in _SYNTAX:
                    return self.apply(_SYNTAX[type(sign)], value(a))
                case ast.BoolOp(connective, parts):
                    return (all if isinstance(connective, ast.And) else any)(map(value, parts))
                case ast.IfExp(test, a, b):
                    return value(a if value(test) else b)
                case ast.Call(function, [_, *_] as arguments):
                    return self.apply(words(function)[-1], *map(value, arguments))
            return lookup(words(node))

        return value(ast.parse(code, mode="eval").body)
