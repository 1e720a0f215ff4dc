"""Proofs that a size is at least 0. No proof means only that a check or a choice stays in the code."""

from __future__ import annotations

from functools import lru_cache

from ggml_nd.shapes.size import (
    Atom,
    Choice,
    Quotient,
    Shape,
    Size,
    exact_divide,
    from_terms,
    is_nonnegative,
    map_atoms,
    symbol,
    terms_of,
    with_parts,
)

_MAX_DEPTH = 5
_MAX_KNOWN = 8


def _replaced(size: Size, old: Atom, new: Size) -> Size:
    return map_atoms(size, lambda atom: new if atom == old else symbol(atom))


@lru_cache(maxsize=1 << 14)
def is_provable(size: Size, known: Shape = (), depth: int = _MAX_DEPTH) -> bool:
    """Whether `size >= 0` wherever each of the `known` sizes is."""
    if is_nonnegative(size) or isinstance(size, int):
        return is_nonnegative(size)
    if any(is_nonnegative(size - fact) for fact in known):
        return True
    if depth == 0:
        return False
    atoms = {atom: None for monomial in size.terms for atom in monomial}
    for atom in atoms:
        if isinstance(atom, Choice):
            cases = ((atom.below, -atom.test - 1), (atom.otherwise, atom.test))
            if all(
                is_provable(-fact - 1, known, depth // 2)
                or is_provable(_replaced(size, atom, branch), (*known, fact), depth - 1)
                for branch, fact in cases
            ):
                return True
            break
    quotient = next((atom for atom in atoms if isinstance(atom, Quotient)), None)
    relaxed = None if quotient is None else _without(size, quotient)
    if relaxed is not None and is_provable(relaxed, known, depth - 1):
        return True
    return any(is_provable(rest, known, depth // 2) for rest in _remainders(size, known[-_MAX_KNOWN:]))


def _without(size: Size, atom: Quotient) -> Size | None:
    """A size without the quotient that is at least 0 only if this one is: `b * (a // b)` lies from a - b + 1 to a."""
    a, b, rest = atom.numerator, atom.denominator, _replaced(size, atom, 0)
    slope = exact_divide(size - rest, symbol(atom))
    if slope is None or not is_nonnegative(b) or _replaced(slope, atom, 0) != slope:
        return None
    if not (is_nonnegative(slope) or is_nonnegative(-slope)):
        return None
    least = a - b + 1 if is_nonnegative(slope) else a
    if (per_divisor := exact_divide(slope, b)) is not None:
        return rest + per_divisor * least
    return b * rest + slope * least + b - 1  # a whole number above -1 is at least 0


def _remainders(size: Size, known: Shape) -> list[Size]:
    """The size less a multiple of a known one, for each multiple that cancels a term that could be negative."""
    terms = [from_terms({monomial: count}) for monomial, count in terms_of(size).items()]
    doubtful = next(term for term in terms if not is_nonnegative(term))
    found = []
    for fact in known:
        for monomial, count in terms_of(fact).items():
            times = exact_divide(doubtful, from_terms({monomial: count}))
            if times is not None and is_nonnegative(times):
                found.append(size - times * fact)
    return found


def decided(size: Size, known: Shape = ()) -> Size:
    """The size without the choices whose outcome can be proved."""

    def value_of(atom: Atom) -> Size:
        if isinstance(atom, Choice):
            test = decided(atom.test, known)
            if is_provable(test, known):
                return decided(atom.otherwise, known)
            if is_provable(-test if atom.below - atom.otherwise in (atom.test, -atom.test) else -test - 1, known):
                return decided(atom.below, known)
        return with_parts(atom, lambda part: decided(part, known))

    return map_atoms(size, value_of)
