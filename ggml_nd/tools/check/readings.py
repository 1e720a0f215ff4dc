"""Searches for a reading: a meaning for each of the code's own names, under which the code is right."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ggml_nd.shapes.size import Size
from ggml_nd.tools.check.candidates import Candidates
from ggml_nd.tools.check.cpp.values import Unresolved
from ggml_nd.tools.check.guesses import Guesses, OutOfStepsError
from ggml_nd.tools.check.paths import Examination, examine
from ggml_nd.tools.check.samples import Sampler
from ggml_nd.tools.check.spec import Values, at
from ggml_nd.tools.check.terms import Expression, Term, names_of, negated
from ggml_nd.tools.check.trial import Run, Trial, UnfinishedError

_MAX_NAMES, _MAX_BLAMED = 120, 12
_MAX_STEPS = 600_000
_STEPS_PER_RUN, _STEPS_PER_EXAMINATION = 60, 5000
Names = frozenset[str]


class _Stop(Exception):
    pass


@dataclass
class Reading:
    trial: Trial
    examination: Examination
    names: dict[str, Size]  # the guesses that the results depend on, by each name's path
    doubt: str = ""  # why it cannot be trusted, though the code is right under it


@dataclass
class Findings:
    right: Reading | None = None
    doubtful: Reading | None = None
    wrong: Trial | None = None  # the reading that comes closest
    unsettled: list[str] = field(default_factory=list)  # names whose meaning may lie outside what was tried
    unknowns: dict[str, Unresolved] = field(default_factory=dict)


def _multiplied(term: Expression) -> Names:
    """The names that are plain factors of an extent. Such a name can only mean a product of the spec's axes."""
    if not isinstance(term, Term) or not term.names or term.op == "name":
        return names_of([term])
    if term.op == "*" or (term.op == "/" and isinstance(term.args[1], Term)):
        return _multiplied(term.args[0]) | _multiplied(term.args[1])
    return frozenset()


class _Search:
    """A backtracking search that learns from conflicts.

    A name keeps its first guess until a failure depends on it. Each failure rules out every combination that would fail
    in the same way.
    """

    def __init__(self, trial: Trial, sampler: Sampler, may_tie: Callable[[], bool | None], steps: int) -> None:
        self._trial, self._sampler, self._may_tie = trial, sampler, may_tie
        self._values = sampler.usual[min(1, len(sampler.usual) - 1)]
        self._candidates, self._guesses = Candidates(trial.spec, trial.shared), Guesses(steps)
        self._first: dict[str, Size] = {}
        self._blamed: set[str] = set()
        self._pinned: set[str] = set()
        self._telling: list[Values] = []
        self._numbers: dict[Size, int] = {}
        self._closest: tuple[Any, ...] = ()
        self.findings = Findings()

    def search(self) -> Findings:
        findings, candidates = self.findings, self._candidates
        rounds: list[Callable[[str], Sequence[Size]]] = [
            lambda path: candidates.plain,
            lambda path: candidates.products,
            lambda path: candidates.products if path in self._pinned else candidates.unlikely,
        ]
        try:
            for sizes_for in rounds:
                while any(self._teaches(guessed) for guessed in self._guesses.remaining(self._options(sizes_for))):
                    pass
                loose = [path for path in findings.unknowns if path in self._blamed and path not in self._pinned]
                findings.unsettled = loose if candidates.is_complete or not self._blamed else list(findings.unknowns)
                if findings.right or not self._blamed or (sizes_for is rounds[1] and not loose):
                    break
        except (_Stop, OutOfStepsError):
            findings.unsettled = list(findings.unknowns)
        return findings

    def _options(self, sizes_for: Callable[[str], Sequence[Size]]) -> dict[str, dict[Size, int]]:
        if len(self._blamed) > _MAX_BLAMED:
            raise _Stop
        options = {}
        for path, first in self._first.items():
            sizes = (
                self._candidates.ordered(self.findings.unknowns[path], sizes_for(path), ())
                if path in self._blamed
                else [first]
            )
            options[path] = {size: self._number(size) for size in sizes}
        return options

    def _number(self, size: Size) -> int:
        if size not in self._numbers:
            self._numbers[size] = max(min(at(size, self._values), 1 << 62), -1 << 62)
        return self._numbers[size]

    def _teaches(self, guessed: dict[str, Size]) -> bool:
        """Tries one reading, and says whether the search has to restart because it found a new name or a new rule."""
        trial, blamed = replace(self._trial, guessed=guessed), len(self._blamed)
        try:
            run = trial.run(self._values, is_searching=True)
            self._account(run)
            names = self._failed(run, 0) if run.fault else self._passed(trial)
        except UnfinishedError as error:
            self._account(error.run)
            unknown = self.findings.unknowns[error.unknown.path] = error.unknown
            if len(self._first) >= _MAX_NAMES:
                raise _Stop from None
            self._first[unknown.path] = self._candidates.ordered(
                unknown, self._candidates.plain, list(self._first.values())
            )[0]
            return True
        self._blamed |= names
        self._guesses.rule_out({path: guessed[path] for path in names})
        return self._generalised(run) or len(self._blamed) > blamed

    def _generalised(self, run: Run) -> bool:
        """Learns a rule from an abort or a wrong shape, if its cause is a formula that can be computed for other
        guesses.
        """
        cause = run.outcome.failure.cause if run.outcome.failure else run.misshapen
        branches = [d for d in run.outcome.decisions if d.kind == "branch" and d.term.names]
        tests = [d.term if d.is_true else negated(d.term) for d in branches] + ([cause.term] if cause.term else [])
        numbers = {path: self._number(size) for path, size in run.trial.guessed.items()}
        return bool(cause.value and names_of(tests)) and self._guesses.rule_out_where(tests, numbers)

    def _account(self, run: Run) -> None:
        self._guesses.spend(run.outcome.steps + _STEPS_PER_RUN if self._first else 0)
        self._pinned.update(*(_multiplied(extent.expression) for extent in run.outcome.extents if extent.term))

    def _failed(self, run: Run, passed: int) -> Names:
        meanings = [size for path, size in run.trial.guessed.items() if not self._is_default(path, size)]
        failure = run.outcome.failure
        odd = len(meanings) - len(set(meanings)) + meanings.count(1)
        is_shaped = not failure and not run.misshapen.value and set(run.groupings) == {"same"}
        progress = len(run.outcome.extents) if failure else 0
        is_usual = passed >= len(self._sampler.usual)
        score = (
            passed > 0 and not odd,
            is_usual,
            not failure and not odd,
            not odd,
            is_shaped,
            not failure,
            progress,
            -odd,
        )
        if score > self._closest:
            self._closest, self.findings.wrong = score, run.trial
        return run.deciding_names | run.sizing_names

    def _passed(self, trial: Trial) -> Names:
        found = examine(trial, self._sampler, self._telling)
        self._guesses.spend(_STEPS_PER_EXAMINATION if self._blamed else 0)
        if found.wrong:
            if found.wrong.values not in (*self._telling, *self._sampler.usual):
                self._telling.append(found.wrong.values)
            return self._failed(found.wrong, len(found.runs))
        sizing = frozenset[str]().union(*(run.sizing_names for run in found.runs))
        names = sizing.union(*(run.deciding_names for run in found.runs))
        reading = Reading(trial, found, {path: size for path, size in trial.guessed.items() if path in names})
        groupings = set(found.runs[0].groupings)
        free = {path: size for path, size in reading.names.items() if not self._is_default(path, size)}
        tied = self._tied(free)
        if groupings != {"same"} and ((tied and "regrouped" in groupings) or self._has_vanished_axis(found.runs[0])):
            return names  # the reading is rejected, as neither its sizes nor its shape are the spec's
        reading.doubt = tied or _doubt(free, sizing, groupings)
        if reading.doubt:
            self.findings.doubtful = self.findings.doubtful or reading
        elif groupings == {"same"} or not self.findings.right:
            self.findings.right = reading
            if groupings == {"same"} or found.doubt:
                raise _Stop
        return names

    def _has_vanished_axis(self, run: Run) -> bool:
        """Whether an extent that the code computes by division is always 1, as when a guess at the height has absorbed
        the batch.
        """
        computed = (n.term for x in run.results for n in x.ne if n.term and n.term.op == "/" and n.term.names)
        return any(self._sampler.solver.polynomial(term) == 1 for term in computed)

    def _is_default(self, path: str, size: Size) -> bool:
        default = self.findings.unknowns[path].default
        return default is not None and default.value == size

    def _tied(self, guesses: dict[str, Size]) -> str:
        """A doubt, if the reading needs two names to be equal.

        That can hide a mistake, unless the spec has two equal sizes too.
        """
        for size, count in Counter(guesses.values()).items():
            if count > 1 and size != 1:
                may_tie = self._may_tie() if isinstance(size, int) else False
                is_repeated = any(part.shape.count(size) >= count for part in self._trial.spec.parts) or (
                    list(self._trial.shared.values()).count(size) >= count
                )
                if not (is_repeated if may_tie is None else may_tie):
                    names = (self.findings.unknowns[path].name for path, other in guesses.items() if other == size)
                    return f"it needs {' and '.join(names)} to be equal"
        return ""


def _doubt(guesses: dict[str, Size], sizing: Names, groupings: set[str]) -> str:
    if any(path not in sizing for path in guesses):
        return "one of these only chooses a branch or an axis"
    if guesses and "regrouped" in groupings:
        return "its ne is then not the spec's shape"
    if 0 in guesses.values() or (1 in guesses.values() and groupings != {"same"}):
        return "a size of 0 or 1 can hide a mistake"
    return ""


def search(
    trial: Trial, sampler: Sampler, may_tie: Callable[[], bool | None] = lambda: None, share: float = 1
) -> Findings:
    """Finds a reading within a `share` of the usual effort.

    `may_tie` says whether the code is right without equal names once the spec's numbers are left open. It gives None if
    the spec has no numbers.
    """
    return _Search(trial, sampler, may_tie, int(_MAX_STEPS * share)).search()
