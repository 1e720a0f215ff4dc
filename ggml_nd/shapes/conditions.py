"""What must hold of run-time sizes for a rewrite to be right."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.size import (
    Atom,
    Quotient,
    Size,
    atoms_in,
    cancel,
    exact_divide,
    from_terms,
    is_nonnegative,
    render,
    sole_atom,
    substitute,
    symbol,
    terms_of,
)

_MAX_REWRITES = 8


@dataclass(frozen=True)
class Condition:
    left: Size
    relation: Literal["==", "<="]
    right: Size

    def substitute(self, values: Mapping[str, Size]) -> Condition:
        return Condition(substitute(self.left, values), self.relation, substitute(self.right, values))

    def truth(self) -> bool | None:
        """None while it depends on the values of names."""
        slack = self.right - self.left
        if isinstance(slack, int):
            return slack == 0 if self.relation == "==" else slack >= 0
        return True if self.relation == "<=" and is_nonnegative(slack) else None

    def divisibility(self) -> tuple[Size, Size] | None:
        """A size and its divisor, if that is all the condition says."""
        for atom in atoms_in([self.right]):
            if isinstance(atom, Quotient) and self == divides(atom.denominator, atom.numerator):
                return atom.numerator, atom.denominator
        return None

    def render(self, spelling: Mapping[Atom, str] | None = None, division: str = "//") -> str:
        def text(size: Size, wrap_if: str = "") -> str:
            plain = render(size, spelling, division)
            return f"({plain})" if any(mark in plain for mark in wrap_if) else plain

        if (parts := self.divisibility()) is not None:
            return f"{text(parts[0], ' ')} % {text(parts[1], ' */')} == 0"
        return f"{text(self.left)} {self.relation} {text(self.right)}"


def divides(divisor: Size, size: Size) -> Condition:
    return Condition(size, "==", size // divisor * divisor)


class Assumptions:
    """Collects conditions while a program is written, and uses the equalities among them to line sizes up.

    After `H` is split into `H // p` and `p`, every later `H` reads `(H // p) * p`, which the planner can cut.
    """

    def __init__(self) -> None:
        self.conditions: list[Condition] = []
        self._rewrites: list[tuple[Size, Size]] = []

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """What an operation assumed is forgotten if it fails."""
        conditions, rewrites = list(self.conditions), list(self._rewrites)
        try:
            yield
        except GgmlNdError:
            self.conditions, self._rewrites = conditions, rewrites
            raise

    def take_bounds(self) -> tuple[Condition, ...]:
        """Removes the inequalities. Unlike equalities, they say nothing of other tensors."""
        bounds = tuple(condition for condition in self.conditions if condition.relation == "<=")
        self.conditions = [condition for condition in self.conditions if condition.relation == "=="]
        return bounds

    def simplify(self, size: Size) -> Size:
        for old, new in self._rewrites:
            size = _rewrite(size, old, new)
        return size

    def quotient(self, total: Size, part: Size) -> Size:
        """What a -1 stands for. Divisions inside `part` are taken to be exact if that makes it divide `total`."""
        total, part = self.simplify(total), self.simplify(part)
        relaxed = total
        for atom in atoms_in([part]):
            if isinstance(atom, Quotient) and _is_bare_product(atom.numerator):
                relaxed = _rewrite(relaxed, atom.numerator, symbol(atom) * atom.denominator)
        exact = exact_divide(relaxed, part)
        return total // part if exact is None or exact_divide(total, part) is not None else exact

    def at_most(self, a: Size, b: Size) -> bool:
        """Requires a <= b. False if that can never hold."""
        return self._require(Condition(self.simplify(a), "<=", self.simplify(b)))

    def equal(self, a: Size, b: Size) -> bool:
        """Requires a == b. False if that can never hold."""
        a, b = self.simplify(a), self.simplify(b)
        if (truth := Condition(a, "==", b).truth()) is not None:
            return truth
        a, b = cancel(a, b)
        terms = dict(terms_of(a - b))
        if terms.pop((), 0) % math.gcd(*terms.values()):  # such as 8*n == 105
            return False
        if not self._equal_if_divisions_are_exact(a, b):
            self._require(Condition(a, "==", b))
            if sole_atom(a) is None and (sole_atom(b) is not None or isinstance(a, int)):
                a, b = b, a
            if _is_bare_product(a):
                self._rewrites.append((a, b))
        return True

    def _equal_if_divisions_are_exact(self, a: Size, b: Size) -> bool:
        needed = []
        for atom in atoms_in([b, a]):
            if isinstance(atom, Quotient) and _is_bare_product(atom.numerator) and a != b:
                whole = symbol(atom) * atom.denominator
                rewritten = _rewrite(a, atom.numerator, whole), _rewrite(b, atom.numerator, whole)
                if rewritten != (a, b):
                    needed.append((atom.numerator, whole))
                    a, b = rewritten
        if a == b:
            self._rewrites += needed
            for numerator, whole in needed:
                self._require(Condition(numerator, "==", whole))
        return a == b

    def _require(self, condition: Condition) -> bool:
        truth = condition.truth()
        if truth is None and condition not in self.conditions:
            self.conditions.append(condition)
        return truth is not False


def _is_bare_product(size: Size) -> bool:
    return not isinstance(size, int) and list(size.terms.values()) == [1]


def _rewrite(size: Size, old: Size, new: Size) -> Size:
    if isinstance(size, int):
        return size
    total: Size = 0
    for monomial, count in terms_of(size).items():
        term = from_terms({monomial: count})
        for _ in range(_MAX_REWRITES):
            if (rest := exact_divide(term, old)) is None:
                break
            term = rest * new
        total = total + term
    return total
