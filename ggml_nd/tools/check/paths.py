"""Tries code at sizes that take each of its branches both ways, until one shows a fault."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.size import names_in, sole_atom
from ggml_nd.tools.check.cpp.machine import Decision
from ggml_nd.tools.check.samples import MOST_ELEMENTS, Sampler, TooLargeError, holds, sizes_named
from ggml_nd.tools.check.solver import UndecidedError
from ggml_nd.tools.check.spec import Values
from ggml_nd.tools.check.tensors import upstream
from ggml_nd.tools.check.terms import Term, below, negated
from ggml_nd.tools.check.trial import Run, Trial

_MAX_RUNS = 120
_MAX_FLIPS = 400
_MAX_TURNS = 6  # the most iterations that are followed of a loop whose bound is an open size
_MOST_SWEPT = 64
_ATTEMPTS = 2  # tries at making one assertion fail, or at flipping one hint
Side = tuple[tuple[int, ...], str, Any, bool]


@dataclass
class Examination:
    runs: list[Run] = field(default_factory=list)
    wrong: Run | None = None
    excused: list[Run] = field(default_factory=list)  # runs that fail at sizes which ports commonly do not support
    doubt: GgmlNdError | None = None  # set if a branch could not be tried


@dataclass(frozen=True)
class _Flip:
    """A goal for the solver: sizes that reach a decision by the same path as this run did, and then take its other
    side.
    """

    run: Run
    before: tuple[Decision, ...]
    decision: Decision
    side: Side
    path: int


def _taken(decision: Decision) -> Term:
    return decision.term if decision.is_true else negated(decision.term)


class _BranchExplorer:
    def __init__(self, trial: Trial, sampler: Sampler) -> None:
        self._trial, self._sampler, self.found = trial, sampler, Examination()
        # The tree of paths: a path's number and one more side give the longer path's number.
        self._paths: dict[tuple[int, Side], int] = {}
        self._sides: set[Side] = set()
        self._flips: dict[tuple[int, Side], _Flip] = {}
        self._done: set[tuple[int, Side]] = set()
        self._attempts = Counter[Side]()
        self._unreached: list[tuple[_Flip, str]] = []

    def add(self, values: Values, cause: Decision | None = None) -> None:
        if self.found.wrong or any(run.values == values for run in self.found.runs):
            return
        run = self._trial.run(values)
        if run.fault and not self._is_declined(run) and not (cause and self._is_excused(run, cause)):
            self.found.wrong = run
        (self.found.excused if run.fault and not self.found.wrong else self.found.runs).append(run)
        path, before, turns = 0, list[Decision](), Counter[Any]()
        for decision in run.outcome.decisions:
            if isinstance(self._sampler.solver.polynomial(decision.term), int):
                continue
            place = (decision.site, decision.kind)
            turns[place] += 1
            if turns[place] > _MAX_TURNS and decision.kind == "branch" and _is_loop_test(decision):
                if holds(self._sampler.ordinary, values):
                    endless = _Flip(run, (), decision, (*place, -1, True), 0)
                    self._unreached.append((endless, "this loop may run any number of times"))
                break
            # A decision on an index tests for the value that it had, so each value counts as a side of its own.
            label = (turns[place], decision.term.args[1] if decision.is_index else None)
            side, other = ((*place, label, truth) for truth in (decision.is_true, not decision.is_true))
            self._sides.add(side)
            self._flips.setdefault((path, other), _Flip(run, tuple(before), decision, other, path))
            if decision.kind == "branch":
                path = self._paths.setdefault((path, side), len(self._paths) + 1)
                before.append(decision)

    def _is_declined(self, run: Run) -> bool:
        """Whether the run only failed a deliberate assertion such as `scale > 1`, on a factor of 1 that would do
        nothing.
        """
        if not (run.outcome.failure and run.outcome.failure.is_deliberate and self.found.runs):
            return False
        names = set(sizes_named(decision.term for decision in run.outcome.decisions[-1:]))
        of_inputs = names_in(size for part in self._trial.spec.inputs for size in part.shape if sole_atom(size))
        return len(names) == 1 and not names & set(of_inputs) and run.values[names.pop()] == 1

    def _is_excused(self, run: Run, cause: Decision) -> bool:
        """Whether a fault lies outside the ordinary sizes and can be excused.

        It cannot if the code has its own branch for such sizes.
        """
        if holds(self._sampler.ordinary, run.values):
            return False
        if run.outcome.failure:
            return len(cause.site) > 2 or run.outcome.failure.is_deliberate
        return not all(wanted.size for wanted in run.expected)

    def _is_needed(self, flip: _Flip) -> bool:
        if flip.decision.kind == "branch":
            return (flip.path, flip.side) not in self._paths
        return flip.side not in self._sides and self._attempts[flip.side] < _ATTEMPTS

    def explore(self) -> None:
        done = self._done
        while not self.found.wrong:
            pending = [(key, flip) for key, flip in self._flips.items() if key not in done and self._is_needed(flip)]
            if not pending:
                break
            key, flip = min(pending, key=lambda item: (item[1].side in self._sides, item[1].decision.kind != "branch"))
            if len(self.found.runs) > _MAX_RUNS or len(done) > _MAX_FLIPS:
                self._unreached += [(other, "the code has too many branches") for _, other in pending]
                break
            done.add(key)
            self._attempts[flip.side] += 1
            self._flip(flip)

    def sweep(self) -> None:
        """Tries each size from 1 to 64 that passes through floats.

        That arithmetic is not traced, and may round wrongly at any size.
        """
        first = self.found.runs[0]
        terms = below(number.term for x in upstream(first.results) for number in (*x.ne, *x.args))
        names = dict.fromkeys(sizes_named(term for term in terms if term.op == "?"))
        for size, name in itertools.product(range(1, _MOST_SWEPT + 1), names):
            values = {**first.values, name: size}
            if holds(self._sampler.ordinary, values) and self._trial.spec.largest(values) <= MOST_ELEMENTS // 32:
                self.add(values)

    def conclude(self) -> None:
        for flip, reason in self._unreached:
            if flip.decision.kind == "branch" and flip.side not in self._sides:
                names = ", ".join(dict.fromkeys(sizes_named([flip.decision.term])))
                advice = f"Give the sizes that it depends on as numbers: {names}." if names else ""
                self.found.doubt = flip.decision.node.error(f"no verdict, since {reason}", advice)
                break

    def _flip(self, flip: _Flip) -> None:
        sampler, decision = self._sampler, flip.decision
        tests = [*map(_taken, flip.before), negated(_taken(decision))]
        # A division that leaves a remainder at ordinary sizes is meant to round, so other sizes are tried for it too.
        rounds = decision.kind == "hint" and decision.term.op == "==" and not decision.is_true
        goes_beyond = rounds or (decision.kind == "branch" and not decision.node.text.startswith("ggml_"))
        reason = ""
        for domain in (sampler.ordinary, sampler.valid) if goes_beyond else (sampler.ordinary,):
            try:
                values = sampler.near([*domain, *tests], flip.run.values, sizes_named([decision.term]))
            except UndecidedError:
                reason = "no sizes were found that take this branch the other way"
            except TooLargeError:
                reason = f"this branch goes the other way only above {MOST_ELEMENTS:,} elements"
            else:
                if values is not None:
                    self.add(values, decision)
                    is_followed = not any(term.op == "?" for term in below(tests))
                    reason = "" if is_followed else "no sizes were found that take this branch the other way"
                    break
        if reason:
            self._unreached.append((flip, reason))


def _is_loop_test(decision: Decision) -> bool:
    node = decision.node
    while node.parent is not None and not node.type.endswith("statement"):
        node = node.parent
    return node.type in ("for_statement", "while_statement", "do_statement")


def examine(trial: Trial, sampler: Sampler, first: Sequence[Values] = ()) -> Examination:
    """Runs one reading of the code at many sizes.

    `first` holds sizes at which other readings went wrong, to be tried early.
    """
    explorer = _BranchExplorer(trial, sampler)
    for values in (*sampler.usual, *first):
        explorer.add(values)
    explorer.explore()  # this comes before the extremes, as it finds the smallest sizes for each branch
    for values in sampler.extreme:
        explorer.add(values)
    explorer.explore()
    explorer.conclude()
    if not explorer.found.wrong:
        explorer.sweep()
    return explorer.found
