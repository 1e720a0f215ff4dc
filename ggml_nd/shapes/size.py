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
from ggml_nd.shapes.expressions import (
    Conditional,
    Expression,
    FloorQuotient,
    Grouped,
    Infix,
    Language,
    Looseness,
    Name,
    chained,
    polynomial_expression,
)
from ggml_nd.shapes.reals import OpenSize, combined, deeply

MAX_SIZE = 2**63 - 1
_MAX_TERMS = 256
_MAX_FACTORS = 256
_MAX_ATOM_TEXT = 20_000


@dataclass(frozen=True)
class Signed:
    """A name whose value may be negative, such as a slice's bound. A bare name is at least 0."""

    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Quotient:
    """`numerator // denominator`, where the division is not known to be exact."""

    numerator: Size
    denominator: Size

    @cached_property
    def _text(self) -> str:
        return f"({self.numerator})//({self.denominator})"

    @cached_property
    def is_nonnegative(self) -> bool:
        """Then C's division, which rounds towards zero, gives it too. The denominator is taken not to be 0."""
        a, b = self.numerator, self.denominator
        return is_nonnegative(b) and (is_nonnegative(a) or is_nonnegative(a - b + 1))

    def __str__(self) -> str:
        return self._text


@dataclass(frozen=True)
class Choice:
    """`below if test < 0 else otherwise`: a minimum, a maximum, or a position that may count from the end."""

    test: Size
    below: Size
    otherwise: Size

    @cached_property
    def _text(self) -> str:
        return f"({self.test})?({self.below}):({self.otherwise})"

    @cached_property
    def is_nonnegative(self) -> bool:
        cases = ((self.below, -self.test - 1), (self.otherwise, self.test))
        return all(is_nonnegative(branch) or is_nonnegative(branch - known) for branch, known in cases)

    def __str__(self) -> str:
        return self._text


Atom: TypeAlias = str | Signed | Quotient | Choice
Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = Mapping[Monomial, int]


def _arithmetic(
    function: Callable[[Size, Size], Size], sign: str = "", is_reflected: bool = False
) -> Callable[[Symbolic, Size], Size]:
    def method(self: Symbolic, other: Size) -> Any:
        if isinstance(other, (Symbolic, int)):
            return function(self, other)
        if not hasattr(other, "__index__"):
            operands = (other, self) if is_reflected else (self, other)
            return combined(sign, *operands) if sign else NotImplemented
        return function(self, as_size(other))

    return method


class Symbolic(OpenSize):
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
        raise GgmlNdError(f"the size {self} is known only at run time, so only + - * / // % and ** work on it")

    __bool__ = __lt__ = __le__ = __gt__ = __ge__ = __float__ = _unknown
    __add__ = __radd__ = _arithmetic(lambda a, b: _add(a, b), "+")
    __mul__ = __rmul__ = _arithmetic(lambda a, b: _multiply(a, b), "*")
    __sub__ = _arithmetic(lambda a, b: a + -b, "-")
    __rsub__ = _arithmetic(lambda a, b: b + -a, "-", True)
    __floordiv__ = _arithmetic(lambda a, b: floor_divide(a, b))
    __rfloordiv__ = _arithmetic(lambda a, b: floor_divide(b, a))
    __mod__ = _arithmetic(lambda a, b: a - b * floor_divide(a, b))
    __rmod__ = _arithmetic(lambda a, b: b - a * floor_divide(b, a))

    def __neg__(self) -> Size:
        return from_terms({monomial: -count for monomial, count in self.terms.items()})

    def __truediv__(self, other: Any) -> Any:
        return combined("/", self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return combined("/", other, self)

    def __pow__(self, exponent: Any) -> Any:
        if isinstance(exponent, float):
            return combined("**", self, exponent)
        if not isinstance(exponent, int) or exponent < 0:
            self._unknown()
        return product([self] * exponent)


Size: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Size, ...]


def symbol(atom: Atom) -> Symbolic:
    return Symbolic({(atom,): 1})


def parameter(name: str) -> Symbolic:
    """A size that may be negative until its use says otherwise."""
    return symbol(Signed(name))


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
    # Choices on one test can add up to a plain size, as the lengths of x[:1] and x[1:] do.
    tests = Counter(m[0].test for m, count in total.items() if count and len(m) == 1 and isinstance(m[0], Choice))
    for test in (test for test, uses in tests.items() if uses > 1):
        shared = {m[0]: n for m, n in total.items() if len(m) == 1 and isinstance(m[0], Choice) and m[0].test == test}
        below = sum(count * atom.below for atom, count in shared.items())
        if below == sum(count * atom.otherwise for atom, count in shared.items()):
            return from_terms({m: n for m, n in total.items() if len(m) != 1 or m[0] not in shared}) + below
    return from_terms(total)


def _rank(atom: Atom) -> tuple[str, tuple[bool, ...]]:
    """A signed name reads like the plain one, and a tie between them would keep a division going for ever."""
    parts = atoms_in(parts_of(atom)) if parts_of(atom) else [atom]
    return str(atom), tuple(isinstance(part, Signed) for part in parts)


def _multiply(a: Size, b: Size) -> Size:
    return a if b == 1 else _multiply_out(a, b)


@lru_cache(maxsize=4096)  # a model repeats the same few products
def _multiply_out(a: Size, b: Size) -> Size:
    total: Counter[Monomial] = Counter()
    for left, left_count in terms_of(a).items():
        for right, right_count in terms_of(b).items():
            total[tuple(sorted(left + right, key=_rank))] += left_count * right_count
    return from_terms(total)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def _leading_term(size: Size) -> tuple[Monomial, int]:
    return max(terms_of(size).items(), key=lambda term: (len(term[0]), [_rank(atom) for atom in term[0]]))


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


def _compound(atom: Quotient | Choice) -> Symbolic:
    if len(str(atom)) > _MAX_ATOM_TEXT:
        raise GgmlNdError("a size has too many nested divisions and bounds")
    return symbol(atom)


def floor_divide(a: Size, b: Size) -> Size:
    """In one form for equal sizes: whole parts stand outside, and the numerator is not negative if it need not be."""
    if b == 0:
        raise GgmlNdError(f"the size {a} is divided by 0")
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if (exact := exact_divide(a, b)) is not None:
        return exact
    if is_negative(b):
        return floor_divide(-a, -b)
    parts = [(term, exact_divide(term, b)) for term in (from_terms({m: n}) for m, n in terms_of(a).items())]
    whole: Size = sum(part for _, part in parts if part is not None)
    a, b = cancel(sum(term for term, part in parts if part is None), b)
    constant = terms_of(a).get((), 0)
    if isinstance(b, int):
        if isinstance(a, int) or b == 1:
            return whole + a // b
        step = math.gcd(b, *terms_of(a - constant).values())  # (2*n + 1) // 4 is n // 2
        if step > 1:
            return whole + floor_divide(floor_divide(a - constant, step) + constant // step, b // step)
        for monomial, count in terms_of(a).items():
            inner = monomial[0] if len(monomial) == 1 and count == 1 else None
            if isinstance(inner, Quotient) and isinstance(inner.denominator, int):
                rest = (a - symbol(inner)) * inner.denominator
                return whole + floor_divide(inner.numerator + rest, inner.denominator * b)
    if is_nonnegative(b) and is_negative(a - constant):
        return whole - 1 - floor_divide(-1 - a, b)
    carry = constant // b if isinstance(b, int) else -1 if constant == -1 and is_nonnegative(b) else 0
    return whole + carry + _compound(Quotient(a - carry * b, b))


def choose(test: Size, below: Size, otherwise: Size) -> Size:
    """`below` where `test` is negative."""
    if below == otherwise or is_nonnegative(test):
        return otherwise
    is_tie = below - otherwise in (test, -test)  # at 0 either branch will do
    if is_nonnegative(-test if is_tie else -test - 1):
        return below
    if _leading_term(test)[1] < 0:
        test, below, otherwise = -test if is_tie else -test - 1, otherwise, below
    return _compound(Choice(test, below, otherwise))


def minimum(a: Size, b: Size) -> Size:
    return choose(a - b, a, b)


def maximum(a: Size, b: Size) -> Size:
    return choose(a - b, b, a)


def atom_is_nonnegative(atom: Atom) -> bool:
    return isinstance(atom, str) or (not isinstance(atom, Signed) and atom.is_nonnegative)


def is_negative(size: Size) -> bool:
    """Whether the size is below 0 unless its names are 0."""
    return size != 0 and is_nonnegative(-size)


def is_nonnegative(size: Size) -> bool:
    """Whether its terms show that the size is at least 0 for every value of the names."""
    if isinstance(size, int):
        return size >= 0
    return all(count > 0 and all(map(atom_is_nonnegative, monomial)) for monomial, count in size.terms.items())


def is_clamped(size: Size) -> bool:
    """Whether it holds a minimum or a maximum, as the length of a slice that may be empty does."""
    return any(isinstance(atom, Choice) for atom in atoms_in([size]))


def sole_atom(size: Size) -> Atom | None:
    """The atom that the size consists of, if it is nothing more."""
    terms = list(terms_of(size).items())
    return terms[0][0][0] if len(terms) == 1 and len(terms[0][0]) == 1 and terms[0][1] == 1 else None


def parts_of(atom: Atom) -> Shape:
    if isinstance(atom, Quotient):
        return atom.numerator, atom.denominator
    return (atom.test, atom.below, atom.otherwise) if isinstance(atom, Choice) else ()


def with_parts(atom: Atom, change: Callable[[Size], Size]) -> Size:
    """The atom, made again from its changed parts. The branch that a choice does not take is left alone."""
    if isinstance(atom, Quotient):
        return floor_divide(change(atom.numerator), change(atom.denominator))
    if not isinstance(atom, Choice):
        return symbol(atom)
    if isinstance(test := change(atom.test), int):
        return change(atom.below if test < 0 else atom.otherwise)
    return choose(test, change(atom.below), change(atom.otherwise))


def atoms_in(sizes: Iterable[Size]) -> list[Atom]:
    """Every atom, each after those that it is made of."""
    found: dict[Atom, None] = {}

    def visit(size: Size) -> None:
        for atom in (atom for monomial in terms_of(size) for atom in monomial if atom not in found):
            for part in parts_of(atom):
                visit(part)
            found[atom] = None

    for size in sizes:
        if not isinstance(size, int):
            visit(size)
    return list(found)


def names_in(sizes: Iterable[Size]) -> list[str]:
    return list(dict.fromkeys(str(atom) for atom in atoms_in(sizes) if isinstance(atom, str | Signed)))


def signed_names(sizes: Iterable[Size]) -> list[str]:
    """The names that may be negative wherever they stand."""
    atoms = atoms_in(sizes)
    return [atom.name for atom in atoms if isinstance(atom, Signed) and atom.name not in atoms]


def map_atoms(size: Size, value_of: Callable[[Atom], Size]) -> Size:
    if isinstance(size, int):
        return size
    total: Size = 0
    for monomial, count in size.terms.items():
        total = total + count * product(map(value_of, monomial))
    return total


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    def value_of(atom: Atom) -> Size:
        if isinstance(atom, str | Signed) and str(atom) in values:
            return values[str(atom)]
        return with_parts(atom, lambda part: substitute(part, values))

    return map_atoms(size, value_of)


def resolved(item: Any, values: Mapping[str, Size]) -> Any:
    """A size, a number or nested tuples of those, with these values for the open sizes."""
    return deeply(item, lambda size: substitute(size, values))


def numbers(sizes: Iterable[Size]) -> tuple[int, ...]:
    """The sizes as plain numbers, which they must be."""
    return tuple(as_int(size, "a size") for size in sizes)


def is_known(sizes: Iterable[Size]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def sides(size: Size) -> tuple[Size, Size]:
    """The size as `left - right`, where neither has a negative term."""
    left = from_terms({monomial: count for monomial, count in terms_of(size).items() if count > 0})
    return left, left - size


def size_expression(size: Size, spelling: Mapping[Atom, Expression]) -> Expression:
    """Atoms are named and ordered as in `spelling`, or else written out."""
    terms, ranks = terms_of(size), {atom: rank for rank, atom in enumerate(spelling)}

    def part(inner: Size, from_looseness: Looseness = Looseness.CONDITIONAL) -> Expression:
        return Grouped(size_expression(inner, spelling), from_looseness)

    def key(atom: Atom) -> Atom:
        return atom.name if isinstance(atom, Signed) else atom

    def factor(atom: Atom, is_whole_term: bool) -> Expression:
        if key(atom) in spelling or isinstance(atom, str | Signed):
            return spelling.get(key(atom)) or Name(str(atom))
        found: Expression
        if isinstance(atom, Choice):
            found = Conditional(chained("<", map(part, sides(atom.test))), part(atom.below), part(atom.otherwise))
            return found if is_whole_term and len(terms) == 1 else Grouped(found)
        a, b = part(atom.numerator, Looseness.SUM), part(atom.denominator, Looseness.PRODUCT)
        found = Infix(a, "//", b) if atom.is_nonnegative else FloorQuotient(a, b, is_nonnegative(atom.denominator))
        return found if is_whole_term else Grouped(found)

    def factors(monomial: Monomial, count: int) -> list[Expression]:
        ordered = sorted(monomial, key=lambda atom: ranks.get(key(atom), len(ranks)))
        return [factor(atom, len(monomial) == 1 and count == 1) for atom in ordered]

    in_order = sorted(terms.items(), key=lambda term: (term[1] < 0, not term[0]))
    return polynomial_expression((count, factors(monomial, count)) for monomial, count in in_order)


def render(size: Size, names: Mapping[Atom, str] | None = None) -> str:
    """The size as Python, for messages and files."""
    return size_expression(size, {atom: Name(name) for atom, name in (names or {}).items()}).text(Language.PYTHON)
