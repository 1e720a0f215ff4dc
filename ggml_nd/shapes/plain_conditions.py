"""Conditions on open sizes, reduced to the few that a reader needs."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Mapping, Sequence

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
    is_nonnegative,
    map_atoms,
    names_in,
    sides,
    sole_atom,
    substitute,
    symbol,
    terms_of,
)


def _without_extreme(condition: Condition) -> list[Condition]:
    """Removes a minimum or a maximum where that leaves plain bounds: `min(n, 512) == n` becomes `n <= 512`."""
    slack = condition.right - condition.left
    for atom, sign in ((atoms[0], count) for atoms, count in terms_of(slack).items() if len(atoms) == 1):
        if not isinstance(atom, Choice) or abs(sign) != 1 or atom.below - atom.otherwise not in (atom.test, -atom.test):
            continue
        # The slack is the least or the greatest of these two.
        first, second = (slack + sign * (part - symbol(atom)) for part in (atom.below, atom.otherwise))
        is_least = (atom.below - atom.otherwise == atom.test) == (sign > 0)
        if condition.relation == "==" and 0 in (first, second):
            return [_at_least_zero((first + second) * (1 if is_least else -1))]
        cases = [_at_least_zero(first), _at_least_zero(second)]
        possible = [case for case in cases if case.truth() is not False]
        if condition.relation == "<=" and (is_least or len(possible) == 1):
            return [plain for case in (cases if is_least else possible) for plain in _without_extreme(case)]
    return [condition]


def _at_least_zero(size: Size) -> Condition:
    above, below = sides(size)
    return Condition(below, "<=", above)


def _rises(size: Size) -> bool:
    """Whether it never falls as its names grow."""

    def atom_rises(atom: Atom) -> bool:
        if isinstance(atom, Quotient):
            return atom.is_nonnegative and isinstance(atom.denominator, int) and _rises(atom.numerator)
        return isinstance(atom, str)

    return all(count > 0 and all(map(atom_rises, atoms)) for atoms, count in terms_of(size).items() if atoms)


def _as_bound_on_name(condition: Condition) -> Condition:
    """Solves a monotonic condition on one name by bisection: `2 <= (h // 8) * 2` becomes `8 <= h`."""
    slack, names = condition.right - condition.left, names_in([condition.left, condition.right])
    if condition.relation != "<=" or len(names) != 1 or not (_rises(slack) or _rises(-slack)):
        return condition
    is_lower, name = _rises(slack), names[0]
    first = bisect.bisect(range(MAX_SIZE), False, key=lambda n: condition.substitute({name: n}).truth() == is_lower)
    return Condition(first, "<=", symbol(name)) if is_lower else Condition(symbol(name), "<=", first - 1)


def _follows(bound: Condition, others: Sequence[Condition]) -> bool:
    """Whether the other bounds imply this one. `b*n <= 100` implies `n <= 200`, for example, if b is at least 1."""
    known = tuple(c.right - c.left for c in others)
    limits = (c for c in others if isinstance(c.right, int) and isinstance(bound.right, int) and c.right <= bound.right)
    factors = (exact_divide(c.left, bound.left) for c in limits)
    return any(x is not None and is_provable(x - 1, known) for x in factors) or bool(bound.truth(known))


def _holds_from(lows: Mapping[str, int], condition: Condition) -> bool:
    """Whether the condition holds wherever each name is at least its value in `lows`.

    Each atom that rises with the names is written as its least value plus a rest. No negative term may then be left.
    """

    def from_low(atom: Atom) -> Size:
        part = symbol(atom)
        return part + substitute(part, {name: lows.get(name, 0) for name in names_in([part])}) if _rises(part) else part

    slack = map_atoms(condition.right - condition.left, from_low)
    if condition.relation == "!=":
        return is_nonnegative(slack - 1) or is_nonnegative(-slack - 1)
    return condition.relation == "<=" and is_nonnegative(slack)


def plainest(conditions: Iterable[Condition]) -> tuple[Condition, ...]:
    """The same demands: the equalities, and then the others that nothing implies."""
    plain = dict.fromkeys(_as_bound_on_name(part) for condition in conditions for part in _without_extreme(condition))
    simple = [c for c in plain if c.relation == "<=" and not any(map(is_clamped, (c.left, c.right)))]
    known = tuple(c.right - c.left for c in simple)
    settled = (Condition(decided(c.left, known), c.relation, decided(c.right, known)) for c in plain)
    found = [c for c in dict.fromkeys(settled) if not c.truth()]
    floors = {
        c: (name, c.left) for c in simple if isinstance(c.left, int) and isinstance(name := sole_atom(c.right), str)
    }
    lows = dict(sorted(floors.values()))
    others = [c for c in found if c.relation != "==" and (c in floors or not _holds_from(lows, c))]
    kept = not_implied(others, NO_FACTS)
    for bound in [c for c in kept if c.relation == "<="]:
        if _follows(bound, [c for c in kept if c.relation == "<=" and c is not bound]):
            kept.remove(bound)
    return (*(c for c in found if c.relation == "=="), *kept)
