"""Sizes: whole numbers, or polynomials in names whose values come at run time."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NoReturn, TypeAlias

from ggml_nd.errors import GgmlNdError

MAX_SIZE = 2**63 - 1
_MAX_TERMS = 256
_MAX_FACTORS = 256
_MAX_QUOTIENT_TEXT = 2000


@dataclass(frozen=True)
class Quotient:
    """`numerator // denominator`, where the division is not known to be exact."""

    numerator: Size
    denominator: Size

    @cached_property
    def _text(self) -> str:
        return f"({self.numerator})//({self.denominator})"

    def __str__(self) -> str:
        return self._text


Atom: TypeAlias = str | Quotient
Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = Mapping[Monomial, int]


def _arithmetic(function: Callable[[Size, Size], Size]) -> Callable[[Symbolic, Size], Size]:
    def method(self: Symbolic, other: Size) -> Size:
        if isinstance(other, (Symbolic, int)):
            return function(self, other)
        if not hasattr(other, "__index__"):
            return NotImplemented
        return function(self, as_size(other))

    return method


class Symbolic:
    """A size that is not a plain number. Arithmetic on it gives an `int` again whenever the names cancel."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._key = frozenset(terms.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return render(self)

    def _unknown(self, *_: object) -> NoReturn:
        raise GgmlNdError(f"the size {self} is known only at run time, so only + - * // % and whole powers work on it")

    __bool__ = __lt__ = __le__ = __gt__ = __ge__ = __truediv__ = __rtruediv__ = __float__ = _unknown
    __add__ = __radd__ = _arithmetic(lambda a, b: _add(a, b))
    __mul__ = __rmul__ = _arithmetic(lambda a, b: _multiply(a, b))
    __sub__ = _arithmetic(lambda a, b: a + -b)
    __rsub__ = _arithmetic(lambda a, b: b + -a)
    __floordiv__ = _arithmetic(lambda a, b: floor_divide(a, b))
    __rfloordiv__ = _arithmetic(lambda a, b: floor_divide(b, a))
    __mod__ = _arithmetic(lambda a, b: a - b * floor_divide(a, b))
    __rmod__ = _arithmetic(lambda a, b: b - a * floor_divide(b, a))

    def __neg__(self) -> Size:
        return from_terms({monomial: -count for monomial, count in self.terms.items()})

    def __pow__(self, exponent: int) -> Size:
        if not isinstance(exponent, int) or exponent < 0:
            self._unknown()
        return product([self] * exponent)


Size: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Size, ...]


def symbol(atom: Atom) -> Symbolic:
    return Symbolic({(atom,): 1})


def as_int(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise GgmlNdError(f"{what} must be a whole number, not {value!r}") from None


def as_size(value: Any) -> Size:
    return value if isinstance(value, Symbolic) else as_int(value, "a size")


def terms_of(size: Size) -> Terms:
    if isinstance(size, Symbolic):
        return size.terms
    return {(): size} if size else {}


def from_terms(terms: Terms) -> Size:
    kept = {monomial: count for monomial, count in terms.items() if count}
    if len(kept) > _MAX_TERMS or any(len(monomial) > _MAX_FACTORS for monomial in kept):
        raise GgmlNdError(f"a size may have at most {_MAX_TERMS} terms of {_MAX_FACTORS} factors")
    return Symbolic(kept) if any(kept) else kept.get((), 0)


def _add(a: Size, b: Size) -> Size:
    total = Counter(terms_of(a))
    total.update(terms_of(b))
    return from_terms(total)


def _multiply(a: Size, b: Size) -> Size:
    return a if b == 1 else _multiply_out(a, b)


@lru_cache(maxsize=4096)  # a model repeats the same few products
def _multiply_out(a: Size, b: Size) -> Size:
    total: Counter[Monomial] = Counter()
    for left, left_count in terms_of(a).items():
        for right, right_count in terms_of(b).items():
            total[tuple(sorted(left + right, key=str))] += left_count * right_count
    return from_terms(total)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def _leading_term(size: Size) -> tuple[Monomial, int]:
    return max(terms_of(size).items(), key=lambda term: (len(term[0]), [str(atom) for atom in term[0]]))


@lru_cache(maxsize=4096)
def exact_divide(a: Size, b: Size) -> Size | None:
    """`a / b` if that is whole for every value of the names, else None."""
    if b == 0:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    divisor, divisor_count = _leading_term(b)
    result: Size = 0
    while a != 0:
        monomial, count = _leading_term(a)
        rest = Counter(monomial)
        rest.subtract(divisor)
        if count % divisor_count or any(power < 0 for power in rest.values()):
            return None
        step = from_terms({tuple(rest.elements()): count // divisor_count})
        result, a = result + step, a - step * b
    return result


def cancel(a: Size, b: Size) -> tuple[Size, Size]:
    """Both sizes without the factors that all their terms share."""
    terms = [*terms_of(a).items(), *terms_of(b).items()]
    shared = Counter(terms[0][0])
    for monomial, _ in terms:
        shared &= Counter(monomial)
    common = from_terms({tuple(shared.elements()): math.gcd(*(count for _, count in terms))})
    return floor_divide(a, common), floor_divide(b, common)


def floor_divide(a: Size, b: Size) -> Size:
    if b == 0:
        raise GgmlNdError(f"the size {a} is divided by 0")
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if (exact := exact_divide(a, b)) is not None:
        return exact
    if is_negative(b):
        return floor_divide(-a, -b)
    if is_negative(a):  # C rounds towards zero, so keep numerators positive
        return -floor_divide(b - 1 - a, b)
    constant = terms_of(a).get((), 0)
    if isinstance(b, int) and (whole := exact_divide(a - constant, b)) is not None:
        return whole + constant // b
    quotient = Quotient(*cancel(a, b))
    if len(str(quotient)) > _MAX_QUOTIENT_TEXT:
        raise GgmlNdError("a size has too many nested divisions")
    return symbol(quotient)


def is_negative(size: Size) -> bool:
    return size < 0 if isinstance(size, int) else all(count < 0 for count in size.terms.values())


def is_nonnegative(size: Size) -> bool:
    """Whether the size is at least 0 for every value of the names."""
    return all(count > 0 for count in terms_of(size).values())


def sole_atom(size: Size) -> Atom | None:
    """The atom that the size consists of, if it is nothing more."""
    terms = list(terms_of(size).items())
    return terms[0][0][0] if len(terms) == 1 and len(terms[0][0]) == 1 and terms[0][1] == 1 else None


def atoms_in(sizes: Iterable[Size]) -> list[Atom]:
    """Every atom, each quotient after those that it is made of."""
    found: dict[Atom, None] = {}
    for size in sizes:
        for monomial in terms_of(size):
            for atom in monomial:
                if isinstance(atom, Quotient) and atom not in found:
                    found.update(dict.fromkeys(atoms_in([atom.numerator, atom.denominator])))
                found[atom] = None
    return list(found)


def names_in(sizes: Iterable[Size]) -> list[str]:
    return [atom for atom in atoms_in(sizes) if isinstance(atom, str)]


def map_atoms(size: Size, value_of: Callable[[Atom], Size]) -> Size:
    if isinstance(size, int):
        return size
    total: Size = 0
    for monomial, count in size.terms.items():
        total = total + count * product(map(value_of, monomial))
    return total


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    def value_of(atom: Atom) -> Size:
        if isinstance(atom, Quotient):
            return floor_divide(substitute(atom.numerator, values), substitute(atom.denominator, values))
        return values[atom] if atom in values else symbol(atom)

    return map_atoms(size, value_of)


def numbers(sizes: Iterable[Size]) -> tuple[int, ...]:
    """The sizes as plain numbers, which they must be."""
    return tuple(as_int(size, "a size") for size in sizes)


def is_known(sizes: Iterable[Size]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def render(size: Size, spelling: Mapping[Atom, str] | None = None, division: str = "//") -> str:
    """The size as an expression. Atoms are named and ordered as in `spelling`; other quotients are written out."""
    names = spelling or {}
    rank = {atom: index for index, atom in enumerate(names)}

    def operand(part: Size, is_divisor: bool) -> str:
        text = render(part, names, division)
        return f"({text})" if " " in text or (is_divisor and ("*" in text or "/" in text)) else text

    def factor(atom: Atom, alone: bool) -> str:
        if atom in names or isinstance(atom, str):
            return names.get(atom, str(atom))
        text = operand(atom.numerator, False) + division + operand(atom.denominator, True)
        return text if alone else f"({text})"

    text = ""
    for monomial, count in sorted(terms_of(size).items(), key=lambda term: (term[1] < 0, not term[0])):
        ordered = sorted(monomial, key=lambda atom: rank.get(atom, len(rank)))
        factors = [factor(atom, len(monomial) == 1 and count == 1) for atom in ordered]
        if abs(count) != 1 or not factors:
            factors.append(str(abs(count)))
        sign = (" - " if count < 0 else " + ") if text else "-" * (count < 0)
        text += sign + "*".join(factors)
    return text or "0"
