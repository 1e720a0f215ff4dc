"""What must hold of run-time sizes for a rewrite to be right."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal, TypeAlias

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.expressions import Expression, Grouped, Infix, Language, Looseness, Token
from ggml_nd.shapes.ranges import decided, is_provable
from ggml_nd.shapes.size import (
    Atom,
    Quotient,
    Shape,
    Signed,
    Size,
    atoms_in,
    cancel,
    exact_divide,
    from_terms,
    is_nonnegative,
    map_atoms,
    parts_of,
    size_expression,
    sole_atom,
    substitute,
    symbol,
    terms_of,
    with_parts,
)

_MAX_REWRITES = 8
# "broadcasts" holds where the left side is 1 or equals the right.
Relation: TypeAlias = Literal["==", "<=", "!=", "broadcasts"]


@dataclass(frozen=True)
class Condition:
    left: Size
    relation: Relation
    right: Size

    def substitute(self, values: Mapping[str, Size]) -> Condition:
        return Condition(substitute(self.left, values), self.relation, substitute(self.right, values))

    def truth(self, known: Shape = ()) -> bool | None:
        """None while it depends on the values of names. Each `known` size is at least 0."""
        slack = self.right - self.left
        is_above = is_provable(-slack - 1, known)
        if self.relation == "<=":
            return False if is_above else is_provable(slack, known) or None
        is_equal = True if slack == 0 else False if is_above or is_provable(slack - 1, known) else None
        if self.relation == "!=":
            return None if is_equal is None else not is_equal
        if self.relation == "broadcasts" and not is_equal:
            return self.left == 1 or (is_equal if isinstance(self.left, int) else None)
        return is_equal

    def divisibility(self) -> tuple[Size, Size] | None:
        """A size and its divisor, if that is all the condition says."""
        for atom in atoms_in([self.right, self.left]) if self.relation == "==" else ():
            if isinstance(atom, Quotient):
                remainder = atom.numerator - symbol(atom) * atom.denominator
                if self.left - self.right in (remainder, -remainder):
                    return atom.numerator, atom.denominator
        return None

    def expression(self, spelling: Mapping[Atom, Expression]) -> Expression:
        def side(size: Size, from_looseness: Looseness = Looseness.CONDITIONAL) -> Expression:
            return Grouped(size_expression(size, spelling), from_looseness)

        if (parts := self.divisibility()) is not None:
            return Infix(Infix(side(parts[0], Looseness.SUM), "%", side(parts[1], Looseness.PRODUCT)), "==", Token(0))
        left, right = side(self.left), side(self.right)
        if self.relation == "broadcasts":
            return Grouped(Infix(Infix(left, "==", Token(1)), "||", Infix(left, "==", right)))
        if self.relation == "<=" and self.left in (0, 1) and not isinstance(self.right, int):
            return Infix(right, ">" if self.left else ">=", Token(0))
        return Infix(left, self.relation, right)

    def render(self) -> str:
        return self.expression({}).text(Language.PYTHON)


def divides(divisor: Size, size: Size) -> Condition:
    return Condition(size, "==", size // divisor * divisor)


def nonzero(size: Size) -> list[Condition]:
    """One condition for each factor."""
    terms = terms_of(size)
    factors = [symbol(atom) for atom in dict.fromkeys(next(iter(terms)))] if len(terms) == 1 else [size]
    return [Condition(1, "<=", part) if is_nonnegative(part) else Condition(part, "!=", 0) for part in factors]


def sides_of(conditions: Iterable[Condition]) -> list[Size]:
    return [side for condition in conditions for side in (condition.left, condition.right)]


@dataclass(frozen=True, eq=False)
class Facts:
    """Conditions, and the uses of their equalities to line sizes up.

    After `H` is split into `H // p` and `p`, every later `H` reads `(H // p) * p`, which the planner can cut.
    """

    conditions: tuple[Condition, ...] = ()
    rewrites: tuple[tuple[Size, Size], ...] = ()
    extents: frozenset[str] = frozenset()  # names that are at least 0, though they began as parameters
    _simplified: dict[Size, Size] = field(default_factory=dict, init=False, repr=False)

    @property
    def known(self) -> Shape:
        """Sizes that are at least 0."""
        return tuple(c.right - c.left for c in self.conditions if c.relation == "<=")

    def unsigned(self, size: Size) -> Size:
        return substitute(size, {name: symbol(name) for name in self.extents}) if self.extents else size

    def simplify(self, size: Size) -> Size:
        if isinstance(size, int):
            return size
        if size not in self._simplified:
            result = self.unsigned(size)
            for old, new in self.rewrites:
                result = _rewrite(result, old, new)
            self._simplified[size] = decided(result, self.known)
        return self._simplified[size]


NO_FACTS = Facts()


@lru_cache(maxsize=1024)
def joined(a: Facts, b: Facts) -> Facts:
    """What holds of a result that needs both."""
    if a is b or b is NO_FACTS or a is NO_FACTS:
        return b if a is NO_FACTS else a
    a, b = (a, b) if len(a.conditions) >= len(b.conditions) else (b, a)
    both = Assumptions(a)
    both.narrow(b.extents)
    for condition in b.conditions:
        if condition not in a.conditions and not both.require(condition):
            raise GgmlNdError(f"{condition.render()} cannot hold together with what the other operand needs")
    return both.facts


class Assumptions:
    """Collects facts. Each method that requires something returns False if it can never hold."""

    def __init__(self, facts: Facts = NO_FACTS) -> None:
        self.facts = facts

    @property
    def conditions(self) -> tuple[Condition, ...]:
        return self.facts.conditions

    def simplify(self, size: Size) -> Size:
        return self.facts.simplify(size)

    def narrow(self, names: Iterable[str]) -> None:
        """From now on these names are at least 0, which printed code asserts of every such parameter."""
        if plain := {name: symbol(name) for name in names if name not in self.facts.extents}:
            conditions = (condition.substitute(plain) for condition in self.conditions)
            self.facts = Facts(
                tuple(condition for condition in conditions if condition.truth() is not True),
                tuple((substitute(old, plain), substitute(new, plain)) for old, new in self.facts.rewrites),
                self.facts.extents | set(plain),
            )

    def extents(self, sizes: Iterable[Size]) -> Shape:
        """The sizes, which are required to be at least 0."""
        shape = tuple(sizes)
        for size in (self.simplify(size) for size in shape if not isinstance(size, int)):
            if len(terms_of(size)) == 1 and not is_provable(size, self.facts.known):
                names = [atom.name for atom in atoms_in([size]) if isinstance(atom, Signed)]
                if is_nonnegative(substitute(size, {name: symbol(name) for name in names})):
                    self.narrow(names)
        if not all(size >= 0 if isinstance(size, int) else self.at_most(0, size) for size in shape):
            raise GgmlNdError(f"the shape {shape} has a negative size")
        return tuple(map(self.simplify, shape))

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
        return a <= b if isinstance(a, int) and isinstance(b, int) else self.require(Condition(a, "<=", b))

    def nonzero(self, size: Size) -> bool:
        return size != 0 and all(map(self.require, nonzero(self.simplify(size))))

    def equal(self, a: Size, b: Size) -> bool:
        a, b = self.simplify(a), self.simplify(b)
        if a == b or (isinstance(a, int) and isinstance(b, int)):
            return a == b
        if (truth := Condition(a, "==", b).truth(self.facts.known)) is not None:
            return truth
        a, b = cancel(a, b)
        terms = dict(terms_of(a - b))
        if not terms or terms.pop((), 0) % (math.gcd(*terms.values()) or 2**64):  # such as 8*n == 105
            return not terms and a == b
        if not self._equal_if_divisions_are_exact(a, b):
            condition = Condition(a, "==", b)
            if sole_atom(a) is None and (sole_atom(b) is not None or isinstance(a, int)):
                a, b = b, a
            if isinstance(sole_atom(b), Signed):
                a, b = b, a
            self._add([condition], [(a, b)] if _is_bare_product(a) else [])
        return True

    def require(self, condition: Condition) -> bool:
        if condition.relation == "==":
            return self.equal(condition.left, condition.right)
        condition = replace(condition, left=self.simplify(condition.left), right=self.simplify(condition.right))
        truth = condition.truth(self.facts.known)
        if truth is None:
            self._add([condition], [])
        return truth is not False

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
            self._add([Condition(numerator, "==", whole) for numerator, whole in needed], needed)
        return a == b

    def _add(self, conditions: list[Condition], rewrites: list[tuple[Size, Size]]) -> None:
        if new := [condition for condition in conditions if condition not in self.conditions]:
            self.facts = Facts((*self.conditions, *new), (*self.facts.rewrites, *rewrites), self.facts.extents)


def not_implied(conditions: Iterable[Condition], facts: Facts) -> list[Condition]:
    """Those that follow neither from the facts nor from a simpler one among them."""
    kept, known = [], list(facts.known)
    for condition in sorted(
        conditions, key=lambda c: (c.relation == "!=", len(atoms_in(sides_of([c]))), len(c.render()))
    ):
        simple = Condition(facts.simplify(condition.left), condition.relation, facts.simplify(condition.right))
        if simple not in facts.conditions and not simple.truth(tuple(known)):
            kept.append(condition)
            known += [simple.right - simple.left] if simple.relation == "<=" else []
    return kept


def _is_bare_product(size: Size) -> bool:
    return not isinstance(size, int) and list(size.terms.values()) == [1]


def _rewrite(size: Size, old: Size, new: Size) -> Size:
    if isinstance(size, int):
        return size
    kept = atoms_in([new])

    def inside(atom: Atom) -> Size:
        """A quotient takes the rewrite only where that leaves it no more complicated."""
        if atom in kept or not parts_of(atom):
            return symbol(atom)
        changed = with_parts(atom, lambda part: _rewrite(part, old, new))
        return changed if len(atoms_in([changed])) <= len(atoms_in([symbol(atom)])) else symbol(atom)

    total: Size = 0
    for monomial, count in terms_of(map_atoms(size, inside)).items():
        term = from_terms({monomial: count})
        for _ in range(_MAX_REWRITES):
            if (rest := exact_divide(term, old)) is None:
                break
            term = rest * new
        total = total + term
    return total
