"""Asks Z3 for sizes at which some conditions hold, or for the proof that there are none."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.size import Size, exact_divide, symbol, terms_of
from ggml_nd.tools.check.cpp.syntax import INSTALL_ADVICE
from ggml_nd.tools.check.terms import OPS, Expression, Term, evaluate

# Z3's own count of its work is the limit, as it is the same on every machine. The time limit catches what that misses.
_WORK, _MILLISECONDS = 400_000, 3000
_MOST_UNDECIDED, _DRAWS = 40, 20_000
_FLOOR = "(ite (< {1} 0) (div (- {0}) (- {1})) (div {0} {1}))"
_SPELLINGS = {
    "//": _FLOOR,
    "/": "(ite (< {0} 0) (- (div (- {0}) {1})) (div {0} {1}))",
    "<": "(ite (< {0} 0) 1 0)",
    "==": "(ite (= {0} 0) 1 0)",
    "and": "(ite (or (= {0} 0) (= {1} 0)) 0 1)",
    "or": "(ite (and (= {0} 0) (= {1} 0)) 0 1)",
    "if": "(ite (= {0} 0) {2} {1})",
}


class UndecidedError(Exception):
    """Z3 found neither sizes nor a proof."""


class Solver:
    """Solves tests on sizes.

    It first turns terms into polynomials, in which most exact divisions and many comparisons vanish.
    """

    def __init__(self, names: Sequence[str], positive: Iterable[str]) -> None:
        self._names = {name: f"n{index}" for index, name in enumerate(names)}
        self._lowest = {self._names[name]: 1 for name in positive}  # a lower bound for each atom that has a known one
        self._atoms: dict[tuple[Any, ...], str] = {}
        self._definitions: dict[str, tuple[str, tuple[Size, ...]]] = {}
        self._polynomials: dict[Term, Size] = {}
        self._undecided = 0

    def polynomial(self, term: Expression) -> Size:
        if not isinstance(term, Term):
            return term
        if term not in self._polynomials:
            try:
                self._polynomials[term] = self._expanded(term)
            except GgmlNdError:  # the polynomial would have too many terms
                self._polynomials[term] = self._atom("?", (), term)
        return self._polynomials[term]

    def _expanded(self, term: Term) -> Size:
        if term.op in ("size", "name", "?"):
            if term.op == "name":
                return self.polynomial(term.args[1])
            if term.op == "size":
                return symbol(self._names[term.args[0]])
            is_fixed = term.args and all(isinstance(self.polynomial(arg), int) for arg in term.args)
            return int(term.value) if is_fixed and term.value is not None else self._atom("?", (), term)
        args = [self.polynomial(arg) for arg in term.args]
        if term.op in ("+", "-", "*") or all(isinstance(arg, int) for arg in args):
            return OPS[term.op](*args)  # type: ignore[no-any-return]
        a, b = args[:2]
        if term.op in ("/", "//", "%"):
            if (quotient := exact_divide(a, b)) is None:
                is_floor = term.op == "//" or (self._least(a, -1) >= 0 and self._least(b, -1) >= 0)
                quotient = self._atom("//" if is_floor else "/", (a, b))
            return a - b * quotient if term.op == "%" else quotient
        if term.op in ("<", "=="):
            return self._comparison(term.op, a - b)
        if term.op == "if":
            return (b if a else args[2]) if isinstance(a, int) else self._atom("if", tuple(args))
        if isinstance(known := a if isinstance(a, int) else b, int) and bool(known) == (term.op == "or"):
            return int(bool(known))
        return self._atom(term.op, (a, b))

    def _comparison(self, op: str, difference: Size) -> Size:
        if isinstance(difference, int):
            return int(OPS[op](difference, 0))
        if self._least(difference, -1) >= (1 if op == "==" else 0):
            return 0
        return int(op == "<") if self._least(-difference, 0) > 0 else self._atom(op, (difference,))

    def _least(self, size: Size, otherwise: int) -> int:
        """A lower bound of the size, if each atom has one and no term with an atom is negative.

        Otherwise it gives `otherwise`.
        """
        total = 0
        for monomial, count in terms_of(size).items():
            if monomial and (count < 0 or not all(str(atom) in self._lowest for atom in monomial)):
                return otherwise
            total += count if all(self._lowest[str(atom)] for atom in monomial) else 0
        return total

    def _atom(self, op: str, args: tuple[Size, ...], identity: Term | None = None) -> Size:
        if (op, args, identity) not in self._atoms:
            name = self._atoms[op, args, identity] = f"t{len(self._atoms)}"
            self._definitions[name] = (op, args)
            if op in ("<", "==", "and", "or") or (op == "//" and all(self._least(arg, -1) >= 0 for arg in args)):
                self._lowest[name] = 0
        return symbol(self._atoms[op, args, identity])

    def _script(self, tests: Sequence[Size], declared: set[str]) -> list[str]:
        """The SMT-LIB lines that declare the atoms which are new, followed by one assertion for each test."""
        lines = []

        def spelled(size: Size) -> str:
            terms = []
            for monomial, count in terms_of(size).items():
                for atom in map(str, monomial):
                    if atom not in declared:
                        declared.add(atom)
                        op, args = self._definitions[atom]
                        body = "" if op == "?" else _SPELLINGS[op].format(*map(spelled, args))
                        lines.append(f"(define-fun {atom} () Int {body})" if body else f"(declare-const {atom} Int)")
                terms.append(
                    " ".join(["(* 1", str(count) if count > 0 else f"(- {-count})", *map(str, monomial)]) + ")"
                )
            return f"(+ 0 0 {' '.join(terms)})"

        asserted = [f"(assert (not (= {spelled(test)} 0)))" for test in tests]
        return lines + asserted

    def _model(self, tests: Sequence[Size]) -> dict[str, int] | None:
        try:
            import z3
        except ImportError:
            raise GgmlNdError(f"check needs Z3 to try code's branches: {INSTALL_ADVICE}") from None
        if self._undecided > _MOST_UNDECIDED:
            raise UndecidedError
        names = self._names.values()
        bounds = [f"(assert (> {name} 0))" for name in names if name in self._lowest]
        script = [*(f"(declare-const {name} Int)" for name in names), *bounds, *self._script(tests, set(names))]
        solver = z3.SimpleSolver()
        solver.set(rlimit=_WORK, timeout=_MILLISECONDS)
        solver.from_string("\n".join(script))
        if (answer := solver.check()) == z3.unknown:
            self._undecided += 1
            raise UndecidedError
        if answer == z3.unsat:
            return None
        model = solver.model()
        return {name: model.eval(z3.Int(atom), model_completion=True).as_long() for name, atom in self._names.items()}

    def solve(self, tests: Sequence[Expression]) -> dict[str, int] | None:
        """Sizes that pass all the tests, or None if there are none."""
        polynomials = list(dict.fromkeys(map(self.polynomial, tests)))
        if 0 in polynomials:
            return None
        try:
            return self._model([test for test in polynomials if not isinstance(test, int)])
        except UndecidedError:
            if (values := self._by_chance(tests)) is None:
                raise
            return values

    def _by_chance(self, tests: Sequence[Expression]) -> dict[str, int] | None:
        """Tries small random sizes. Z3 is slow on remainders by an open size, and small numbers often pass."""
        rng, passes = np.random.default_rng(0), np.ones(_DRAWS, bool)
        values = {name: rng.integers(1, rng.choice((4, 8, 16, 40), _DRAWS)) for name in self._names}
        with suppress(KeyError, OverflowError), np.errstate(all="ignore"):
            for test in tests:
                passes &= evaluate(test, values) != 0
            for index in np.flatnonzero(passes)[:1]:
                found = {name: int(numbers[index]) for name, numbers in values.items()}
                # Confirm with Python's integers, as int64 may have wrapped.
                return found if all(evaluate(test, found) for test in tests) else None
        return None
