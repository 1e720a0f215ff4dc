"""Chooses the sizes at which code is tried."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.moves import Slice
from ggml_nd.shapes.size import names_in, terms_of
from ggml_nd.tools.check.solver import Solver, UndecidedError
from ggml_nd.tools.check.spec import Spec, Values
from ggml_nd.tools.check.terms import Expression, Term, below, compared, evaluate, expression_of, negated
from ggml_nd.tools.oracles.samples import small_sizes

MOST_ELEMENTS = 1 << 23
_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23)
_MOST_VARIED = 10
_LARGE = (1031, 131)


class TooLargeError(Exception):
    """Only tensors that are too large to compare meet the conditions."""


def holds(tests: Iterable[Expression], values: Values) -> bool:
    return all(evaluate(test, values) for test in tests)


def _size(name: str) -> Term:
    return Term("size", (name,))


class Sampler:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._of_inputs = names_in(size for part in spec.inputs for size in part.shape)
        bare = [size for part in spec.inputs for size in part.shape if len(terms_of(size)) == 1]
        positive = [str(atom) for size in bare for monomial in terms_of(size) for atom in monomial]
        signed = spec.signed
        self.solver = Solver(spec.names, [name for name in spec.names if name in positive and name not in signed])
        terms = below(map(expression_of, spec.sizes))
        self._quotients = [term for term in terms if term.op == "//"]
        self._choices = [term.args[0] for term in terms if term.op == "if"]
        divisors = [compared(term.args[1], "!=", 0) for term in self._quotients]
        unsigned = [compared(_size(name), ">=", 0) for name in spec.names if name not in signed]
        self.valid = [*unsigned, *divisors, *spec.requirements]

    @cached_property
    def _small_enough(self) -> list[Term]:
        return [
            compared(expression_of(count), "<=", MOST_ELEMENTS)
            for count in self.spec.counts
            if not isinstance(count, int)
        ]

    @cached_property
    def limits(self) -> list[Term]:
        """The conditions that ports take for granted: no slice is clamped, empty or counted from the other end, and
        divisions are exact.
        """
        spec = self.spec
        filled = [compared(expression_of(size), ">", 0) for size in spec.extents if not isinstance(size, int)]
        others = [name for name in spec.names if name not in self._of_inputs]
        rng = random.Random(0)
        long_axes = {name: 100_000 + 1000 * index for index, name in enumerate(self._of_inputs)}
        guesses = (
            {**long_axes, **dict(zip(others, rng.sample(range(2, 3 + 2 * len(others)), len(others))))}
            for _ in range(200)
        )
        roomy = next((values for values in guesses if holds(filled, values)), None)
        limits = [test if evaluate(test, roomy) else negated(test) for test in self._choices] if roomy else []
        limits += [compared(_size(name), ">", 0) for name in spec.names]
        for part in (part for part in spec.parts if part.op == "roll"):
            extent, shift = part.shape[part.how[0]], part.how[1]
            limits += [compared(expression_of(extent + sign * shift), ">", 0) for sign in (1, -1)]
        limits += [self._is_exact(term) for term in self._quotients if term not in self._rounding]
        limits = [test for test in (*filled, *limits) if not isinstance(self.solver.polynomial(test), int)]
        return self._compatible(limits)

    @cached_property
    def _rounding(self) -> list[Term]:
        """The spec's divisions that are meant to round: for a slice's step, for padding, or up to whole patches."""
        spec, polynomial = self.spec, self.solver.polynomial
        steps = [move.count for move in spec.moves() if isinstance(move, Slice) and move.step != 1]
        pads = [amount for part in spec.parts if part.op == "pad" for pair in part.how[1] for amount in pair]
        meant = set(map(polynomial, below(map(expression_of, (*steps, *pads)))))
        given = set(map(polynomial, below(expression_of(size) for part in spec.inputs for size in part.shape)))
        return [
            term
            for term in self._quotients
            if polynomial(term) in meant
            or (self._offset(term) and (isinstance(term.args[1], Term) or polynomial(term) in given))
        ]

    def _offset(self, quotient: Term) -> int:
        return int(evaluate(quotient.args[0], dict.fromkeys(self.spec.names, 0)))

    def _is_exact(self, quotient: Term) -> Term:
        """The test that a division leaves no remainder, apart from its constant offset.

        For (N + 1) // 2, it says that N is even.
        """
        whole, divisor = Term("-", (quotient.args[0], self._offset(quotient))), quotient.args[1]
        return compared(Term("*", (Term("//", (whole, divisor)), divisor)), "==", whole)

    def _compatible(self, limits: list[Term]) -> list[Term]:
        if holds([*self.valid, *limits], self._preferred[0]) or self._solved([*self.valid, *limits]):
            return limits
        kept: list[Term] = []
        for limit in limits:
            kept += [limit] if self._solved([*self.valid, *kept, limit]) else []
        return kept

    @cached_property
    def ordinary(self) -> list[Term]:
        return [*self.valid, *self.limits]

    def _solved(self, tests: Sequence[Expression]) -> Values | None:
        with suppress(UndecidedError):
            return self.solver.solve(tests)
        return None

    @cached_property
    def _preferred(self) -> list[Values]:
        """Three sets of sizes to start from.

        The second uses primes if it can, so that each product of sizes is a different number.
        """
        names, count = self.spec.names, len(self.spec.names)
        small = small_sizes(count)
        pools = (_PRIMES[skipped : skipped + count][::-1] for skipped in (2, 1, 0))
        primes = next((p for p in pools if len(p) == count and self.spec.largest(dict(zip(names, p))) <= 1 << 20), None)
        shuffled = random.Random(count).sample([size + 1 for size in small] if count < 8 else small, count)
        return [dict(zip(names, sizes)) for sizes in (small, primes or small[::-1], shuffled)]

    @cached_property
    def _telling(self) -> list[Term]:
        """Soft constraints that keep a mistake from hiding: each extent is above 1, and each rounding division has a
        remainder.
        """
        sizes = [size for size in self.spec.extents if not isinstance(size, int)][: 3 * _MOST_VARIED]
        rests = [negated(self._is_exact(term)) for term in self._rounding[:_MOST_VARIED]]
        return [*(compared(expression_of(size), ">", 1) for size in sizes), *rests]

    def near(self, tests: Sequence[Expression], wanted: Values, last: Iterable[str] = ()) -> Values | None:
        """Sizes that pass the tests, and equal `wanted` where they can.

        The names in `last` are the first to give way.
        """
        if not any(term.op == "?" for term in below(tests)) and holds(
            [*tests, *self._telling, *self._small_enough], wanted
        ):
            return wanted
        if (found := self.solver.solve(tests)) is None:
            return None
        kept = [*tests, *self._small_enough]
        if not holds(self._small_enough, found) and (found := self.solver.solve(kept)) is None:
            raise TooLargeError
        best: Values = found

        def wish(*wishes: Term) -> bool:
            nonlocal best
            if (better := best if holds(wishes, best) else self._solved([*kept, *wishes])) is not None:
                best = better
                kept.extend(wishes)
            return better is not None

        if not wish(*self._telling):
            for test in self._telling:
                wish(test)
        last = set(last)
        names = sorted(self.spec.names, key=lambda name: (name in last, name in self._of_inputs))
        changed = [name for name in names if not wish(compared(_size(name), "==", wanted[name]))]
        for name in changed:
            size = _size(name)
            wish(compared(size, ">", 1)) or wish(compared(size, "<", -1))
            wish(*(compared(size, "!=", _size(other)) for other in names if other != name))
            wish(*(compared(term, "!=", _size(other)) for term in self._quotients for other in names))
            wish(*(compared(a, "!=", b) for a, b in self._unequal_quotients))
            any(wish(compared(size, "<", bound), compared(size, ">", -bound)) for bound in (12, 40, 200, 5000))
        return best

    @cached_property
    def _unequal_quotients(self) -> list[tuple[Term, Term]]:
        distinct = {self.solver.polynomial(term): term for term in self._quotients}
        return list(itertools.combinations(distinct.values(), 2))[:_MOST_VARIED]

    def try_near(self, tests: Sequence[Expression], wanted: Values, last: Iterable[str] = ()) -> Values | None:
        with suppress(UndecidedError, TooLargeError):
            return self.near(tests, wanted, last)
        return None

    @cached_property
    def usual(self) -> list[Values]:
        """Up to three sets of small, unequal sizes."""
        found: list[Values] = []
        for wanted in self._preferred if self.spec.names else ():
            if (values := self.try_near(self.ordinary, wanted)) is not None and values not in found:
                found.append(values)
        if not self.spec.names:
            return [{}]
        if not found:
            raise GgmlNdError("found no small sizes that meet the spec's conditions; give the sizes")
        return found

    def with_one(self, name: str, values: Values) -> Values | None:
        if holds(self.ordinary, changed := {**values, name: 1}):
            return changed
        return self.try_near([*self.ordinary, compared(_size(name), "==", 1)], changed)

    @cached_property
    def extreme(self) -> list[Values]:
        """Sets of sizes with each name in turn at 1, and then with each in turn large."""
        first, names = self.usual[0], self.spec.names[:_MOST_VARIED]
        found = [self.with_one(name, first) for name in names]
        for name in names:
            options = ({**first, name: first[name] * factor} for factor in _LARGE)
            found.append(
                next((v for v in options if holds(self.ordinary, v) and self.spec.largest(v) <= 1 << 20), None)
            )
        return [values for values in found if values is not None]

    def unusual(self) -> Iterator[Values]:
        """For each of the `limits`, sizes that break it and that the spec still accepts."""
        for limit in self.limits[: 2 * _MOST_VARIED]:
            if (
                values := self.try_near([*self.valid, negated(limit)], self.usual[0], sizes_named([limit]))
            ) is not None:
                yield values


def sizes_named(terms: Iterable[Expression]) -> list[str]:
    return [term.args[0] for term in below(terms) if term.op == "size"]
