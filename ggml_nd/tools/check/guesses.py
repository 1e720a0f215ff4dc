"""Enumerates the combinations of guesses for the code's names that no failure so far rules out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggml_nd.shapes.size import Size
from ggml_nd.tools.check.terms import Term, evaluate, names_of

_CHUNK = 1 << 15
_ROWS_PER_STEP = 300  # testing this many combinations takes about as long as one step of the C++ interpreter
Rows = NDArray[np.int16]  # a row is one combination, with the index of each name's guess


class OutOfStepsError(Exception):
    pass


class Guesses:
    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._rules: list[tuple[frozenset[str], Sequence[Term]]] = []
        self._failed: dict[tuple[str, ...], set[tuple[Size, ...]]] = defaultdict(set)

    def spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise OutOfStepsError

    def rule_out_where(self, tests: Sequence[Term], numbers: Mapping[str, int]) -> bool:
        """Rules out every combination that passes these tests, as the failed `numbers` do.

        False if the tests cannot be computed for others.
        """
        try:
            if not _pass(tests, {name: np.int64(number) for name, number in numbers.items()}):
                return False
        except (KeyError, OverflowError):
            return False
        self._rules.append((names_of(tests), tests))
        return True

    def rule_out(self, guesses: Mapping[str, Size]) -> None:
        names = tuple(sorted(guesses))
        self._failed[names].add(tuple(guesses[name] for name in names))

    def _has_failed(self, guesses: Mapping[str, Size]) -> tuple[str, ...] | None:
        return next(
            (names for names, known in self._failed.items() if tuple(map(guesses.__getitem__, names)) in known), None
        )

    def remaining(self, options: Mapping[str, Mapping[Size, int]]) -> Iterator[dict[str, Size]]:
        """Yields the open combinations, and the caller must rule out each one.

        `options` has, for each name, its guesses with their values, likeliest first.
        """
        names, sizes = list(options), [list(guesses) for guesses in options.values()]
        numbers = [np.array(list(guesses.values()), np.int64) for guesses in options.values()]
        for rows in self._extended(np.zeros((1, 0), np.int16), names, numbers):
            # Readings in which names are equal, or are 1 without that being their default, come last.
            values = np.array([numbers[level][rows[:, level]] for level in range(len(names))]).reshape(-1, len(rows))
            oddities = (np.diff(np.sort(values, axis=0), axis=0) == 0).sum(0) + ((values == 1) & (rows.T > 0)).sum(0)
            rows = rows[np.argsort(oddities, kind="stable")]
            while len(rows):
                guesses = {name: sizes[level][index] for level, (name, index) in enumerate(zip(names, rows[0]))}
                if self._has_failed(guesses) is None:
                    yield guesses
                levels = [names.index(name) for name in self._has_failed(guesses) or ()]
                rows = rows[(rows[:, levels] != rows[0, levels]).any(axis=1)]
                self.spend(5 + len(rows) // _ROWS_PER_STEP)

    def _extended(self, rows: Rows, names: Sequence[str], numbers: Sequence[NDArray[np.int64]]) -> Iterator[Rows]:
        level = rows.shape[1]
        if level == len(names):
            yield rows
            return
        count, known = len(numbers[level]), set(names[: level + 1])
        rules = [tests for used, tests in self._rules if names[level] in used and used <= known]
        step = max(_CHUNK // count, 1)
        for start in range(0, len(rows), step):
            part = rows[start : start + step]
            self.spend((1 + len(rules)) * (10 + len(part) * count // _ROWS_PER_STEP))
            parents, indices = np.divmod(np.arange(len(part) * count), count)
            for tests in rules:  # each rule tests only what the earlier ones left, which is soon very little
                columns = {name: numbers[index][part[:, index]][parents] for index, name in enumerate(names[:level])}
                is_open = ~_pass(tests, {**columns, names[level]: numbers[level][indices]})
                parents, indices = parents[is_open], indices[is_open]
                if not len(parents):
                    break
            if len(parents):
                yield from self._extended(np.column_stack([part[parents], indices]).astype(np.int16), names, numbers)


def _pass(tests: Sequence[Term], numbers: Mapping[str, Any]) -> Any:
    passes = np.array(True)
    with np.errstate(all="ignore"):
        for test in tests:
            passes = passes & (evaluate(test, numbers, "name") != 0)
    return passes
