"""Finds an expression for a number that differs between the modules that share a function, from what it can read."""

from __future__ import annotations

import itertools
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ggml_nd.codegen.tree import float_token
from ggml_nd.shapes.expressions import (
    Conditional,
    Expression,
    Grouped,
    Infix,
    Language,
    Looseness,
    Name,
    Prefix,
    Printed,
    Subscript,
    Token,
    TreeNode,
    chained,
)
from ggml_nd.shapes.size import Size, Symbolic, names_in, product, terms_of

EXTENTS = ("n_cols", "n_rows", "n_planes", "n_outer")
TURN = Name("i")  # the counter of every loop
_MOST_FACTORS, _MOST_DIVISORS, _MOST_TERMS = 3, 2, 18
_DIVISION_COST = 0.5


@dataclass(eq=False)
class Readable:
    """A number that the function can read, such as a tensor's extent. `claim` declares one that does not exist yet."""

    expression: Expression | None
    values: Mapping[Any, Any]  # by module
    cost: float = 1.0
    claim: Callable[[], Expression] | None = None
    is_stable: bool = True  # whether it can be read anywhere in the function
    dim: int = 0  # which dim it is, if it is an extent

    def read(self) -> Expression:
        if self.claim:
            self.expression, self.claim, self.cost = self.claim(), None, 1.0
        assert self.expression is not None
        return self.expression


@dataclass(eq=False)
class Hole(Expression):
    """A placeholder for a number in a statement. All are filled at the end, so that the simplest get names first."""

    values: Mapping[Any, Any]  # by module
    role: str  # its name, if it becomes a member or a parameter
    nearby: Sequence[Readable] = ()
    budget: float | None = None  # the most that its expression may cost, if that is not the usual
    grouping: Looseness | None = None  # from which its expression needs parentheses
    is_partial: bool = False  # whether its statement also runs for modules that have no value for it
    expression: Expression | None = field(default=None, init=False)
    is_stable: bool = field(default=False, init=False)
    divisors: list[Size] = field(default_factory=list, init=False)  # the open sizes that it divides by

    def parts(self) -> Iterable[TreeNode]:
        return [self.expression] if self.expression else []

    def printed(self, language: Language) -> Printed:
        assert self.expression is not None
        return (Grouped(self.expression, self.grouping) if self.grouping else self.expression).printed(language)

    @property
    def complexity(self) -> tuple[int, float]:
        sizes = [value for value in self.values.values() if isinstance(value, Symbolic)]
        return len(names_in(sizes)), max((abs(_probed(value, 0)) for value in self.values.values()), default=0)


class _Formula(NamedTuple):
    cost: float
    above: Sequence[Readable]
    below: Sequence[Readable] = ()
    times: int = 1
    over: int = 1
    plus: int = 0

    def expression(self) -> Expression:
        below = [*(term.read() for term in self.below), *[Token(self.over)] * (self.over != 1)]
        found = chained("*", [*[Token(abs(self.times))] * (abs(self.times) != 1), *(x.read() for x in self.above)])
        found = Prefix("-", found) if self.times < 0 else found
        found = Infix(found, "//", Grouped(chained("*", below), Looseness.PRODUCT)) if below else found
        return plus_constant(found, self.plus)


def plus_constant(expression: Expression, number: int) -> Expression:
    return Infix(expression, "-" if number < 0 else "+", Token(abs(number))) if number else expression


def literal(value: Any) -> Expression:
    if isinstance(value, bool | int):
        return Token(str(value).lower())
    with np.errstate(over="ignore"):
        return float_token(str(np.float32(value)))


def is_same(a: Any, b: Any) -> bool:
    """Equality that, unlike ==, tells 0, 0.0, -0.0 and False apart."""
    return type(a) is type(b) and (repr(a) == repr(b) if isinstance(a, float) else a == b)


def _probed(value: Any, probe: int) -> float:
    """The value as a float, with a pseudo-random number in place of each open size.

    `probe` picks the set of numbers.
    """
    if not isinstance(value, Symbolic):
        return float(value) if math.isfinite(value) else 0.0
    return sum(
        count * math.prod(101.0 + zlib.crc32(f"{probe} {atom}".encode()) % 887 for atom in monomial)
        for monomial, count in terms_of(value).items()
    )


def _fingerprint(values: Sequence[Size]) -> float:
    """A number that acts like a logarithm: a product's fingerprint is the sum of its factors', and a constant's is 0.

    Products that may equal the values are looked up by it, and `_scaled` then proves or rejects each.
    """
    logs = [math.log(abs(_probed(value, probe)) or math.pi) for value in values for probe in (0, 1)]
    return sum(math.sin(place + 1) * (log - logs[0]) for place, log in enumerate(logs))


def _constant_cost(number: int) -> float:
    """The cost of a constant factor.

    It grows with the constant, since among few modules a large one suggests a coincidence.
    """
    return 0.0 if abs(number) == 1 else 0.3 + math.log2(abs(number)) ** 2 / 60


def _scaled(values: Mapping[Any, Size], above: Sequence[Readable], below: Sequence[Readable]) -> _Formula | None:
    """The formula `constant * product(above) / product(below)`, if one constant makes it exact for every module."""
    times = over = 0
    for key, value in values.items():
        divisor = product(term.values[key] for term in below)
        wanted, given = value * divisor, product(term.values[key] for term in above)
        if divisor == 0:
            return None
        if not over and given != 0:
            monomial, count = next(iter(terms_of(given).items()))
            common = math.gcd(own := terms_of(wanted).get(monomial, 0), count) * (1 if count > 0 else -1)
            times, over = own // common, count // common
        if wanted * (over or 1) != given * times:
            return None
    cost = sum(term.cost for term in (*above, *below)) + _DIVISION_COST * len(below)
    return _Formula(cost + _constant_cost(times) + _constant_cost(over), above, below, times, over) if times else None


def _formulas(
    values: Mapping[Any, Size], terms: Sequence[Readable], budget: float, most_divisors: int
) -> list[_Formula]:
    found: list[_Formula] = []
    for term in terms:
        found += filter(None, [_scaled(values, [term], [])])
        gaps = {value - term.values[key] for key, value in values.items()}
        if len(gaps) == 1 and isinstance(gap := gaps.pop(), int) and gap:
            found.append(_Formula(term.cost + 1.0 + _constant_cost(gap), [term], plus=gap))
    keys = [key for key, value in values.items() if value != 0]
    marks = {term: mark for term in terms if abs(mark := _fingerprint([term.values[key] for key in keys])) > 1e-9}
    usable, products = list(marks)[:_MOST_TERMS], defaultdict[float, list[tuple[Readable, ...]]](list)
    if any(formula.cost <= 2 for formula in found):
        return found
    for count in range(1, _MOST_FACTORS + 1):
        for above in itertools.combinations_with_replacement(usable, count):
            products[round(sum(map(marks.__getitem__, above)), 6)].append(above)
    mark, candidates = _fingerprint([values[key] for key in keys]), []
    for below in itertools.chain(*(itertools.combinations(usable, count) for count in range(most_divisors + 1))):
        for above in products.get(round(mark + sum(map(marks.__getitem__, below)), 6), ()):
            if set(above).isdisjoint(below):
                candidates.append((sum(term.cost for term in (*above, *below)), above, below))
    for cost, above, below in sorted(candidates, key=lambda candidate: candidate[0]):
        if cost > min([budget, *(formula.cost for formula in found)]):
            break
        found += filter(None, [_scaled(values, above, below)])
    return found


def fill(hole: Hole, terms: Sequence[Readable], budget: float) -> bool:
    """Gives the placeholder the cheapest expression that is exact for every module.

    It returns whether one was within the budget.
    """
    values = list(hole.values.values())
    if not values or (not isinstance(values[0], Symbolic) and all(is_same(value, values[0]) for value in values)):
        hole.expression = literal(values[0] if values else 0)
        return True
    is_size = type(values[0]) in (int, Symbolic)
    equals = defaultdict[tuple[Any, ...], list[Readable]](list)
    dim = EXTENTS.index(hole.role) if hole.role in EXTENTS else 0
    # A partial hole also runs for modules whose weight may be NULL or whose number may be 0, so it reads and divides
    # less.
    readable, most_divisors = (
        ([term for term in terms if term.is_stable], 0) if hole.is_partial else (terms, _MOST_DIVISORS)
    )
    for term in sorted([*hole.nearby, *readable], key=lambda term: (term.cost, abs(term.dim - dim))):
        own = tuple(term.values.get(key) for key in hole.values)
        if all(type(value) in (int, Symbolic) for value in own) if is_size else all(map(is_same, own, values)):
            equals[own].append(term)
    others = {group[0]: group for group in equals.values()}
    usable = list(others)
    formulas = (
        _formulas(hole.values, usable, budget, most_divisors)
        if is_size
        else [_Formula(term.cost, [term]) for term in usable]
    )
    if (best := min(formulas, key=lambda formula: formula.cost, default=None)) is None or best.cost > budget:
        return False
    above: list[Readable] = []
    for term in best.above:  # where two terms are equal, as for a square image, use both and not one twice
        above.append(next((x for x in others[term] if x not in above and x.cost == term.cost), term))
    best = best._replace(above=above)
    hole.divisors = [
        size for term in best.below for key in hole.values if isinstance(size := term.values[key], Symbolic)
    ]
    hole.expression, hole.is_stable = best.expression(), all(term.is_stable for term in (*best.above, *best.below))
    return True


def c_type_of(values: Mapping[Any, Any]) -> str:
    return {bool: "bool", float: "float"}.get(type(next(iter(values.values()))), "int64_t")


def by_turn(
    rows: Mapping[Any, Mapping[int, Any]], hole: Callable[[dict[Any, Any]], Hole], array: Callable[[list[Hole]], Name]
) -> Expression:
    """An expression in the loop counter `i`. `rows` has, for each module, the number's value in each iteration.

    The forms are tried in this order: a constant, a test of `i`, a linear function, and a table.
    """

    def grouped(group_of: Callable[[int], int], count: int) -> list[Hole] | None:
        groups: list[dict[Any, Any]] = [{} for _ in range(count)]
        for module, row in rows.items():
            if not all(is_same(groups[group_of(i)].setdefault(module, value), value) for i, value in row.items()):
                return None
        return list(map(hole, groups))

    if same := grouped(lambda _: 0, 1):
        return same[0]
    for tested, group_of in ((TURN, lambda i: min(i, 1)), (Infix(TURN, "%", Token(2)), lambda i: i % 2)):
        if pair := grouped(group_of, 2):
            truths = [set(map(repr, side.values.values())) for side in pair]
            if truths in ([{"True"}, {"False"}], [{"False"}, {"True"}]):
                return Infix(tested, "==" if truths[0] == {"True"} else "!=", Token(0))
            return Conditional(Infix(tested, "==", Token(0)), *pair)
    slopes = {
        b - a if j == i + 1 and type(a) is type(b) is int else None
        for row in rows.values()
        for (i, a), (j, b) in itertools.pairwise(row.items())
    }
    if len(slopes) == 1 and (slope := slopes.pop()) is not None:
        first = hole({module: row[min(row)] - slope * min(row) for module, row in rows.items() if row})
        return Infix(first, "+", Infix(Token(slope), "*", TURN))
    return Subscript(array(grouped(lambda i: i, max(map(max, filter(None, rows.values()))) + 1) or []), TURN)
