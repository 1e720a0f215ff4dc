"""Sizes defined above the checked lines from names of unknown meaning, such as `n = (img.nx - 1) / stride + 1`.

Guessing at `n` is easier than guessing at its parts, and says as much, unless the definitions tie sizes together.
"""

from __future__ import annotations

import operator
import random
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from ggml_nd.tools.check.cpp.running import sizes_above
from ggml_nd.tools.check.cpp.values import Unresolved
from ggml_nd.tools.check.spec import Values
from ggml_nd.tools.check.terms import Term, TracedNumber, evaluate, names_of
from ggml_nd.tools.check.trial import Run, Trial

_MOST_SIZES = 40
_UNROUNDED = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "//": operator.truediv}


class _Probe(Run):
    """A run that gives every unknown name an arbitrary value, only so that the definitions can be traced."""

    def guessed(self, unknown: Unresolved) -> TracedNumber:
        return TracedNumber(6, Term("name", (unknown.path, 6), 6))


class Definitions:
    def __init__(self, trial: Trial, values: Values) -> None:
        # A copy, since a run assigns inputs to the spec's as it meets them.
        aside = replace(trial, inputs=dict(trial.inputs))
        numbers = sizes_above(trial.block, _Probe(aside, values, True))
        self._terms = {name: n.term for name, n in list(numbers.items())[:_MOST_SIZES] if n.term and n.term.names}

    def are_independent(self, names: Iterable[str]) -> bool:
        """Whether each of these sizes can vary while the others stay.

        It tests the rank of their Jacobian, with exact division.
        """
        terms = [self._terms.get(name) or Term("name", (name, 0)) for name in names]
        rng = random.Random(0)
        point = {name: rng.uniform(2, 9) for name in sorted(names_of(terms))}
        try:
            moved = [_smooth(terms, {**point, name: point[name] * 1.000001}) for name in point]
            slopes = (np.array(moved) - _smooth(terms, point)).reshape(len(point), len(terms))
        except (KeyError, ArithmeticError):
            return False
        lengths = np.linalg.norm(slopes, axis=0)
        return not terms or bool(lengths.all() and np.linalg.matrix_rank(slopes / lengths, 1e-4) == len(terms))

    def free(self) -> frozenset[str]:
        """The computed sizes that can be guessed at directly, because the earlier ones do not determine them."""
        kept = list(dict.fromkeys(term.args[0] for term in self._terms.values() if term.op == "name"))
        for name, term in self._terms.items():
            kept += [name] if term.op != "name" and self.are_independent([*kept, name]) else []
        return frozenset(name for name in kept if name in self._terms and self._terms[name].op != "name")


def _smooth(terms: Iterable[Term], point: Mapping[str, float]) -> list[float]:
    return [float(evaluate(term, point, "name", _UNROUNDED)) for term in terms]
