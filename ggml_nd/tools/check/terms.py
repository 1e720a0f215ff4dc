"""Numbers that record the formula that computed them, so that one run of the code also tells about other sizes."""

from __future__ import annotations

import ast
import functools
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.size import Size

_MAX_DEPTH = 60
_NO_NAMES: frozenset[str] = frozenset()


class Term:
    """A formula.

    `op` is one of OPS, "size" for a name of the spec, "name" for one of the code with its meaning, or "?" for
    arithmetic that is not traced.
    """

    __slots__ = ("args", "depth", "names", "op", "value")

    def __init__(self, op: str, args: tuple[Any, ...], value: float | None = None) -> None:
        terms = [arg for arg in args if isinstance(arg, Term)]
        self.depth: int = 1 + max((term.depth for term in terms), default=0)
        # The names of the code that it depends on.
        self.names: frozenset[str] = frozenset(args[:1]) if op == "name" else names_of(terms)
        self.op, self.args = (op, args) if self.depth <= _MAX_DEPTH else ("?", ())
        self.value = value  # its value in the run that made it


Expression: TypeAlias = Term | int


def names_of(terms: Iterable[Expression | None]) -> frozenset[str]:
    names = _NO_NAMES
    for term in terms:
        if isinstance(term, Term) and term.names:
            names = names | term.names if names else term.names
    return names


def _nonzero(b: Any) -> Any:
    return b + (b == 0)  # a run that divides by 0 has stopped, so any value serves


def _c_divide(a: Any, b: Any) -> Any:
    return abs(a) // abs(_nonzero(b)) * (1 - 2 * ((a < 0) != (b < 0)))


# These functions take numbers and arrays alike. "/" and "%" are C's, and "//" is Python's.
OPS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _c_divide,
    "%": lambda a, b: a - b * _c_divide(a, b),
    "//": lambda a, b: a // _nonzero(b),
    "<": lambda a, b: (a < b) * 1,
    "==": lambda a, b: (a == b) * 1,
    "and": lambda a, b: ((a != 0) & (b != 0)) * 1,
    "or": lambda a, b: ((a != 0) | (b != 0)) * 1,
    "if": lambda test, a, b: b + (test != 0) * (a - b),
}


class Numeric(NamedTuple):
    """A C arithmetic type. bool has one bit."""

    bits: int
    is_signed: bool = True
    is_float: bool = False


BOOL, INT, INT64, SIZE_T = Numeric(1, False), Numeric(32), Numeric(64), Numeric(64, False)
FLOAT, DOUBLE = Numeric(32, is_float=True), Numeric(64, is_float=True)


class TracedNumber:
    """A number with its formula. Its operators are exact, and `cpp.arithmetic` adds C's conversions and overflows."""

    __slots__ = ("term", "type", "value")

    def __init__(self, value: Any, term: Term | None = None, type: Numeric = INT64) -> None:
        self.value, self.term, self.type = value, term, type

    def __repr__(self) -> str:
        return str(self.value)

    @property
    def expression(self) -> Expression:
        return self.term or self.value

    def typed(self, type: Numeric) -> TracedNumber:
        return self if type == self.type else TracedNumber(self.value, self.term, type)

    def __add__(self, other: TracedNumber | int) -> TracedNumber:
        return apply("+", self, other)

    def __sub__(self, other: TracedNumber | int) -> TracedNumber:
        return apply("-", self, other)

    def __mul__(self, other: TracedNumber | int) -> TracedNumber:
        return apply("*", self, other)

    def __mod__(self, other: TracedNumber | int) -> TracedNumber:
        return apply("%", self, other)

    def __lt__(self, other: TracedNumber | int) -> TracedNumber:
        return apply("<", self, other)

    def __gt__(self, other: TracedNumber | int) -> TracedNumber:
        return apply("<", other, self)

    def equals(self, other: TracedNumber | int) -> TracedNumber:
        return apply("==", self, other)

    def differs(self, other: TracedNumber | int) -> TracedNumber:
        return apply("==", self, other).equals(0)


def apply(op: str, left: TracedNumber | int, right: TracedNumber | int) -> TracedNumber:
    a = left if isinstance(left, TracedNumber) else TracedNumber(left)
    b = right if isinstance(right, TracedNumber) else TracedNumber(right)
    value = OPS[op](a.value, b.value)
    if a.term is None and b.term is None:
        return TracedNumber(value)
    if op == "*" and (a.term is None or b.term is None) and (a if a.term is None else b).value == 1:
        return TracedNumber(value, a.term or b.term)
    return TracedNumber(value, Term(op, (a.expression, b.expression), value))


def fold(op: str, numbers: Iterable[TracedNumber], start: int) -> TracedNumber:
    return functools.reduce(lambda a, b: apply(op, a, b), numbers, TracedNumber(start))


def opaque(value: float, sources: Iterable[TracedNumber], type: Numeric) -> TracedNumber:
    """The result of arithmetic that is not traced, such as that on floats."""
    terms = tuple(source.term for source in sources if source.term)
    return TracedNumber(value, Term("?", terms, value) if terms else None, type)


def evaluate(
    expression: Expression, values: Mapping[str, Any], leaf: str = "size", ops: Mapping[str, Callable[..., Any]] = OPS
) -> Any:
    """Evaluates a formula with `values` for the leaves of one kind, while the others keep the values of their run.

    It raises KeyError if the result cannot be known.
    """
    known: dict[Term, Any] = {}

    def value(term: Expression) -> Any:
        if not isinstance(term, Term):
            return term
        if leaf == "name" and not term.names:
            return np.int64(term.value) if isinstance(term.value, int) and abs(term.value) < 2**63 else known[term]
        if term not in known:
            if term.op == leaf:
                known[term] = values[term.args[0]]
            else:
                known[term] = value(term.args[1]) if term.op == "name" else ops[term.op](*map(value, term.args))
        return known[term]

    return value(expression)


def below(expressions: Iterable[Expression | None]) -> list[Term]:
    """These terms and all their subterms."""
    found = dict.fromkeys(term for term in expressions if isinstance(term, Term))
    pending = list(found)
    while pending:
        parts = [arg for arg in pending.pop().args if isinstance(arg, Term) and arg not in found]
        found.update(dict.fromkeys(parts))
        pending += parts
    return list(found)


def negated(test: Expression) -> Term:
    return Term("==", (test, 0))


def compared(left: Expression, relation: str, right: Expression) -> Term:
    if relation == "broadcasts":
        return Term("or", (compared(left, "==", 1), compared(left, "==", right)))
    if relation in (">", "<="):
        left, right = right, left
    term = Term("==" if relation in ("==", "!=") else "<", (left, right))
    return term if relation in ("==", "<", ">") else negated(term)


_SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//"}


@functools.lru_cache(maxsize=4096)
def expression_of(size: Size) -> Expression:
    """The formula of one of the spec's sizes, parsed from the Python that it prints as."""
    if isinstance(size, int):
        return size
    text = re.sub(r"\b(?!(?<= )(?:if|else) )(?=[^\W\d])", "_", str(size))  # a name may be a keyword

    def read(node: ast.expr) -> Expression:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return Term("size", (name[1:],))
            case ast.UnaryOp(ast.USub(), operand):
                return Term("-", (0, read(operand)))
            case ast.BinOp(left, op, right) if type(op) in _SIGNS:
                return Term(_SIGNS[type(op)], (read(left), read(right)))
            case ast.IfExp(ast.Compare(left, [ast.Lt()], [right]), below, otherwise):
                return Term("if", (Term("<", (read(left), read(right))), read(below), read(otherwise)))
        raise SyntaxError

    try:
        return read(ast.parse(text, mode="eval").body)
    except SyntaxError:
        raise GgmlNdError(f"check cannot follow the size {size}; give its names as numbers") from None


def number_of(size: Size, values: Mapping[str, int]) -> TracedNumber:
    expression = expression_of(size)
    value = evaluate(expression, values)
    return TracedNumber(value, Term("+", (expression, 0), value) if isinstance(expression, Term) else None)
