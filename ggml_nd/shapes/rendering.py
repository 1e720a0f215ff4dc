"""Sizes as text that has the same value in Python and in C."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ggml_nd.shapes.size import Atom, Choice, Quotient, Signed, Size, from_terms, is_nonnegative, sole_atom, terms_of

C_DIVISION = "/"


def sides(size: Size) -> tuple[Size, Size]:
    """The size as `left - right`, where neither has a negative term."""
    left = from_terms({monomial: count for monomial, count in terms_of(size).items() if count > 0})
    return left, left - size


def bracketed(text: str, marks: str = " ") -> str:
    """In brackets, if one of the marks stands outside all others."""
    outer = text
    while (shorter := re.sub(r"\([^()]*\)", "", outer)) != outer:
        outer = shorter
    return f"({text})" if any(mark in outer for mark in marks) else text


def expression(size: Size, names: Mapping[Atom, str], division: str) -> str:
    def part(inner: Size) -> str:
        """Only a choice binds more loosely than the operators around it."""
        text = expression(inner, names, division)
        return bracketed(text) if isinstance(sole_atom(inner), Choice) else text

    def quotient(atom: Quotient) -> str:
        a, b = bracketed(part(atom.numerator)), bracketed(part(atom.denominator), " */")
        if division != C_DIVISION or atom.is_nonnegative:
            return f"{a}{division}{b}"
        remainder = f"{a} % {b}" if is_nonnegative(atom.denominator) else f"{a} % {b} * {b}"
        return f"{a}/{b} - ({remainder} < 0)"

    def choice(atom: Choice) -> str:
        test, below, otherwise = " < ".join(map(part, sides(atom.test))), part(atom.below), part(atom.otherwise)
        return f"{test} ? {below} : {otherwise}" if division == C_DIVISION else f"{below} if {test} else {otherwise}"

    def key(atom: Atom) -> Atom:
        return atom.name if isinstance(atom, Signed) else atom

    def rank(atom: Atom) -> int:
        return next((index for index, named in enumerate(names) if named == key(atom)), len(names))

    def factor(atom: Atom, is_whole_term: bool) -> str:
        if key(atom) in names or isinstance(atom, str | Signed):
            return names.get(key(atom), str(atom))
        text = quotient(atom) if isinstance(atom, Quotient) else choice(atom)
        is_safe = is_whole_term and (isinstance(atom, Quotient) or len(terms_of(size)) == 1)
        return text if is_safe else f"({text})"

    text = ""
    for monomial, count in sorted(terms_of(size).items(), key=lambda term: (term[1] < 0, not term[0])):
        ordered = sorted(monomial, key=rank) if len(monomial) > 1 else monomial
        factors = [factor(atom, len(monomial) == 1 and count == 1) for atom in ordered]
        if abs(count) != 1 or not factors:
            factors.append(str(abs(count)))
        sign = (" - " if count < 0 else " + ") if text else "-" if count < 0 else ""
        text += sign + "*".join(factors)
    return text or "0"
