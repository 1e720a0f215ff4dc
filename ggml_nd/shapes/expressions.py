"""Expressions as a tree that prints as C or as Python. Sizes in messages and all printed code go through it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import NamedTuple


class Language(Enum):
    C = "c"
    PYTHON = "python"


class Looseness(IntEnum):
    """How loosely the operators outside all parentheses bind, which decides where an operand needs some."""

    ATOM = 0
    PRODUCT = 1
    QUOTIENT = 2
    SUM = 3  # and every other operator that has spaces around it
    CONDITIONAL = 4


class Gap(str):
    """A space at which a long line may be broken."""


GOOD_BREAK, POOR_BREAK = Gap(" "), Gap(" ")
_GAPS_BEFORE = {
    **dict.fromkeys(("&&", "||"), GOOD_BREAK),
    **dict.fromkeys(("+", "-", "<", "<=", "==", "!="), POOR_BREAK),
}
_IN_PYTHON = {"&&": "and", "||": "or", "!": "not "}


class Printed(NamedTuple):
    tokens: list[str]
    looseness: Looseness = Looseness.ATOM


class TreeNode:
    """An expression or a statement. Each is a dataclass, whose fields hold its parts singly or in sequences."""

    def parts(self) -> Iterable[TreeNode]:
        items = (x for item in vars(self).values() for x in (item if isinstance(item, tuple | list) else [item]))
        return (item for item in items if isinstance(item, TreeNode))


class Expression(TreeNode):
    def printed(self, language: Language) -> Printed:
        raise NotImplementedError

    def text(self, language: Language = Language.C) -> str:
        return "".join(self.printed(language).tokens)


def _in_row(language: Language, looseness: Looseness, *items: Expression | str) -> Printed:
    tokens: list[str] = []
    for item in items:
        own = Printed([item]) if isinstance(item, str) else item.printed(language)
        tokens += own.tokens
        looseness = max(looseness, own.looseness)
    return Printed(tokens, looseness)


def listed_tokens(items: Iterable[Expression], language: Language) -> list[str]:
    return [token for item in items for token in (",", GOOD_BREAK, *item.printed(language).tokens)][2:]


@dataclass(frozen=True)
class Name(Expression):
    name: str

    def printed(self, language: Language) -> Printed:
        return Printed([self.name])


@dataclass(frozen=True)
class Token(Expression):
    """A number, a string or a constant of a header, as it is spelled."""

    spelling: int | str

    def printed(self, language: Language) -> Printed:
        return Printed([str(self.spelling)])


@dataclass(frozen=True)
class Infix(Expression):
    """The operator is C's, but the division of integers is `//`. Operands get parentheses only from `Grouped`."""

    left: Expression
    operator: str
    right: Expression
    is_spaced: bool = False  # for `*`, which otherwise stands close to its operands

    def printed(self, language: Language) -> Printed:
        if self.operator == "//":
            return _in_row(language, Looseness.QUOTIENT, self.left, "/" if language is Language.C else "//", self.right)
        if self.operator == "*" and not self.is_spaced:
            return _in_row(language, Looseness.PRODUCT, self.left, "*", self.right)
        word = self.operator if language is Language.C else _IN_PYTHON.get(self.operator, self.operator)
        return _in_row(language, Looseness.SUM, self.left, _GAPS_BEFORE.get(self.operator, " "), f"{word} ", self.right)


def chained(operator: str, operands: Iterable[Expression]) -> Expression:
    return functools.reduce(lambda left, right: Infix(left, operator, right), operands)


@dataclass(frozen=True)
class Prefix(Expression):
    operator: str
    operand: Expression

    def printed(self, language: Language) -> Printed:
        word = self.operator if language is Language.C else _IN_PYTHON.get(self.operator, self.operator)
        return _in_row(language, Looseness.ATOM, word, self.operand)


@dataclass(frozen=True)
class Grouped(Expression):
    """An operand that is in parentheses if it is at least this loose, and by default always."""

    inner: Expression
    from_looseness: Looseness = Looseness.ATOM

    def printed(self, language: Language) -> Printed:
        own = self.inner.printed(language)
        return Printed(["(", *own.tokens, ")"]) if own.looseness >= self.from_looseness else own


@dataclass(frozen=True)
class Conditional(Expression):
    test: Expression
    then: Expression
    otherwise: Expression

    def printed(self, language: Language) -> Printed:
        if language is Language.PYTHON:
            return _in_row(language, Looseness.CONDITIONAL, self.then, " if ", self.test, " else ", self.otherwise)
        row = self.test, GOOD_BREAK, "? ", self.then, GOOD_BREAK, ": ", self.otherwise
        return _in_row(language, Looseness.CONDITIONAL, *row)


@dataclass(frozen=True)
class FloorQuotient(Expression):
    """Python's `//` where the result may be negative. C rounds towards zero, and so needs a correction."""

    numerator: Expression
    denominator: Expression
    has_positive_denominator: bool

    def printed(self, language: Language) -> Printed:
        quotient, rest = Infix(self.numerator, "//", self.denominator), Infix(self.numerator, "%", self.denominator)
        if language is Language.PYTHON:
            return quotient.printed(language)
        sign = rest if self.has_positive_denominator else Infix(rest, "*", self.denominator, is_spaced=True)
        return Infix(quotient, "-", Grouped(Infix(sign, "<", Token(0)))).printed(language)


@dataclass(frozen=True)
class FunctionCall(Expression):
    function: str
    arguments: tuple[Expression, ...]

    def printed(self, language: Language) -> Printed:
        module = "ggml." if language is Language.PYTHON else ""
        return Printed([module + self.function, "(", *listed_tokens(self.arguments, language), ")"])


@dataclass(frozen=True)
class Member(Expression):
    owner: Expression
    field: str
    is_direct: bool = False  # whether the owner is the struct itself, and not a pointer to it

    def printed(self, language: Language) -> Printed:
        access = "." if self.is_direct else "->" if language is Language.C else ".contents."
        return _in_row(language, Looseness.ATOM, self.owner, access, self.field)


@dataclass(frozen=True)
class Subscript(Expression):
    array: Expression
    index: Expression

    def printed(self, language: Language) -> Printed:
        return Printed(_in_row(language, Looseness.ATOM, self.array, "[", self.index, "]").tokens)


@dataclass(frozen=True)
class Conversion(Expression):
    """A cast in C. Python needs none."""

    c_type: str
    operand: Expression

    def printed(self, language: Language) -> Printed:
        return _in_row(language, Looseness.ATOM, f"({self.c_type}) " if language is Language.C else "", self.operand)


@dataclass(frozen=True)
class Initializer(Expression):
    items: tuple[Expression, ...]

    def printed(self, language: Language) -> Printed:
        return Printed(["{ ", *listed_tokens(self.items, language), " }"])


def polynomial_expression(terms: Iterable[tuple[int, Sequence[Expression]]]) -> Expression:
    """The sum of terms, each given as its coefficient and its other factors."""
    total: Expression | None = None
    for count, factors in terms:
        term = chained("*", [*factors, *[Token(abs(count))] * (abs(count) != 1 or not factors)])
        if total is None:
            total = Prefix("-", term) if count < 0 else term
        else:
            total = Infix(total, "-" if count < 0 else "+", term)
    return total or Token(0)
