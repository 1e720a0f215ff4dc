"""Conditions on open sizes, reduced to the few that a reader needs."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence

from ggml_nd.shapes.conditions import NO_FACTS, Condition, not_implied
from ggml_nd.shapes.ranges import decided, is_provable
from ggml_nd.shapes.size import (
    MAX_SIZE,
    Atom,
    Choice,
    Quotient,
    Size,
    exact_divide,
    is_clamped,
    names_in,
    sole_atom,
    symbol,
    terms_of,
)


def _without_extreme(condition: Condition) -> list[Condition]:
    """The same, said without a minimum or a maximum where one is a whole side."""
    for side, other in ((condition.right, condition.left), (condition.left, condition.right)):
        if not isinstance(atom := sole_atom(side), Choice) or atom.below - atom.otherwise not in (
            atom.test,
            -atom.test,
        ):
            continue
        is_least, parts = atom.below - atom.otherwise == atom.test, (atom.below, atom.otherwise)
        if condition.relation == "==" and other in parts:
            pair = (other, parts[1 - parts.index(other)])
            return [Condition(pair[0], "<=", pair[1]) if is_least else Condition(pair[1], "<=", pair[0])]
        if condition.relation == "<=":
            is_right = side is condition.right
            cases = [Condition(other, "<=", part) if is_right else Condition(part, "<=", other) for part in parts]
            possible = [case for case in cases if case.truth() is not False]
            if is_least == is_right or len(possible) == 1:
                return [c for case in (cases if is_least == is_right else possible) for c in _without_extreme(case)]
    return [condition]


def _rises(size: Size) -> bool:
    """Whether it never falls as its names grow."""

    def atom_rises(atom: Atom) -> bool:
        if isinstance(atom, Quotient):
            return atom.is_nonnegative and isinstance(atom.denominator, int) and _rises(atom.numerator)
        return isinstance(atom, str)

    return all(count > 0 and all(map(atom_rises, atoms)) for atoms, count in terms_of(size).items() if atoms)


def _as_bound_on_name(condition: Condition) -> Condition:
    """`2 <= (h // 8) * 2` as `8 <= h`."""
    slack, names = condition.right - condition.left, names_in([condition.left, condition.right])
    if condition.relation != "<=" or len(names) != 1 or not (_rises(slack) or _rises(-slack)):
        return condition
    is_lower, name = _rises(slack), names[0]
    first = bisect.bisect(range(MAX_SIZE), False, key=lambda n: condition.substitute({name: n}).truth() == is_lower)
    return Condition(first, "<=", symbol(name)) if is_lower else Condition(symbol(name), "<=", first - 1)


def _follows(bound: Condition, others: Sequence[Condition]) -> bool:
    """A limit on a product also limits each factor, if the rest is at least 1."""
    known = tuple(c.right - c.left for c in others)
    limits = (c for c in others if isinstance(c.right, int) and isinstance(bound.right, int) and c.right <= bound.right)
    factors = (exact_divide(c.left, bound.left) for c in limits)
    return any(x is not None and is_provable(x - 1, known) for x in factors) or bool(bound.truth(known))


def plainest(conditions: Iterable[Condition]) -> tuple[Condition, ...]:
    """The same demands: the equalities, and then the others that nothing implies."""
    plain = dict.fromkeys(_as_bound_on_name(part) for condition in conditions for part in _without_extreme(condition))
    simple = [c for c in plain if c.relation == "<=" and not any(map(is_clamped, (c.left, c.right)))]
    known = tuple(c.right - c.left for c in simple)
    settled = (Condition(decided(c.left, known), c.relation, decided(c.right, known)) for c in plain)
    found = [c for c in dict.fromkeys(settled) if not c.truth()]
    kept = not_implied([c for c in found if c.relation != "=="], NO_FACTS)
    for bound in [c for c in kept if c.relation == "<="]:
        if _follows(bound, [c for c in kept if c.relation == "<=" and c is not bound]):
            kept.remove(bound)
    return (*(c for c in found if c.relation == "=="), *kept)
