"""A trial: hand-written code run against a spec, at chosen sizes and with chosen meanings for its names."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggml_nd.codegen.axis_names import pieces_of
from ggml_nd.errors import GgmlNdError
from ggml_nd.planner.rewrite import traced
from ggml_nd.shapes.dtypes import DType
from ggml_nd.shapes.orders import stored_ne
from ggml_nd.shapes.size import Size, numbers
from ggml_nd.tools.check.cpp.block import Block
from ggml_nd.tools.check.cpp.machine import RunOutcome, UnnamedError
from ggml_nd.tools.check.cpp.running import run_block
from ggml_nd.tools.check.cpp.values import Unresolved, plain_name
from ggml_nd.tools.check.spec import Spec, Values
from ggml_nd.tools.check.tensors import TracedTensor, elements, fresh, upstream
from ggml_nd.tools.check.terms import Term, TracedNumber, fold, names_of, number_of
from ggml_nd.tools.prose import count_of

_FEW, _MANY = 32, 1 << 15  # how many elements are compared, in a search and at each size that is tried
_MOST_TRACED = 1 << 40
Edits = Mapping[int, tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class Trial:
    block: Block
    spec: Spec
    dtype: DType
    stated: Mapping[str, Size]  # what the user said that names in the code mean, in the spec's terms
    shared: Mapping[str, Size]  # the sizes that the spec has names for
    chosen_inputs: Sequence[str] = ()
    chosen_results: Sequence[str] = ()
    guessed: Mapping[str, Size] = field(default_factory=dict)  # the search's guesses, by the path of each unknown name
    # For the index of each of the spec's inputs, the path of the code's tensor. It is filled in as runs meet them.
    inputs: dict[int, str] = field(default_factory=dict)
    result_order: Sequence[int] = ()
    freed: frozenset[str] = frozenset()
    frees_constants: bool = False

    def run(self, values: Values, edits: Edits | None = None, is_searching: bool = False) -> Run:
        run = Run(self, values, is_searching)
        try:
            run_block(self.block, run, edits or {}, run.outcome)
        except UnnamedError as error:
            raise UnfinishedError(run, error.unknown) from None
        return run

    def is_right(self, values: Values, edits: Edits | None = None) -> bool:
        return not self.run(values, edits).fault


class ResultCountError(GgmlNdError):
    pass


class UnfinishedError(Exception):
    """The run met a size that has no meaning yet."""

    def __init__(self, run: Run, unknown: Unresolved) -> None:
        self.run, self.unknown = run, unknown


@lru_cache(maxsize=256)
def _places(count: int, most: int) -> NDArray[np.int64]:
    if count <= most:
        return np.arange(count)
    return np.concatenate([[1, count - 1], np.random.default_rng(0).integers(0, count, most - 2)])


def _borders(sizes: Iterable[int]) -> set[int]:
    return set(itertools.accumulate(sizes, operator.mul, initial=1))


@lru_cache(maxsize=256)
def _finest(spec: Spec, values: tuple[tuple[str, int], ...]) -> tuple[int, ...]:
    """The smallest factors that the result's axes are made of, innermost first."""
    request = spec.request and spec.request.substitute(dict(values))
    layout, pieces = (traced(request), pieces_of(request)) if request else (None, None)
    return numbers(pieces.sizes[name] for name in reversed(pieces.of(layout.factors))) if layout and pieces else ()


class Run:
    """One run of a trial.

    It answers the interpreter's questions about what lies outside the code, and judges the results.
    """

    def __init__(self, trial: Trial, values: Values, is_searching: bool) -> None:
        self.trial, self.values, self.is_searching = trial, values, is_searching
        self.most_elements = trial.spec.largest(values)
        self.has_chosen_inputs, self.freed = bool(trial.chosen_inputs), trial.freed
        self.frees_constants = trial.frees_constants
        self.outcome = RunOutcome()
        self.used: dict[str, Size] = {}  # the stated and shared names that the code has read
        self._given: dict[str, TracedNumber] = {}

    @cached_property
    def inputs(self) -> list[TracedTensor]:
        tensors = []
        for part, first in zip(self.trial.spec.inputs, self.trial.spec.firsts(self.values)):
            ne = [number_of(size, self.values) for size in reversed(part.shape)]
            tensors.append(fresh("input", (), [TracedNumber(first)], self.trial.dtype, [*ne[:3], fold("*", ne[3:], 1)]))
        return tensors

    def given(self, unknown: Unresolved) -> TracedNumber | None:
        """The value of a name that the user or the spec gives a meaning.

        It may also match by the name of a variable that it was copied to. The first meaning that it gets is kept.
        """
        trial, path = self.trial, unknown.path
        spellings = [unknown.name, unknown.name.rpartition(".")[2], *(() if path in trial.guessed else unknown.aliases)]
        for meanings in (trial.stated, {} if unknown.type.is_pointer else trial.shared):
            for name in spellings:
                if name in meanings and path not in self._given:
                    self.used[name], self._given[path] = meanings[name], number_of(meanings[name], self.values)
        return self._given.get(path)

    def is_stated(self, name: str) -> bool:
        return name in self.trial.stated

    def guessed(self, unknown: Unresolved) -> TracedNumber | None:
        if (meaning := self.trial.guessed.get(unknown.path)) is None:
            return None
        number = number_of(meaning, self.values)
        return TracedNumber(number.value, Term("name", (unknown.path, number.expression), number.value))

    def is_input(self, unknown: Unresolved) -> bool:
        is_named = unknown.type.is_tensor and any(part.how == unknown.path for part in self.trial.spec.inputs)
        return is_named or unknown.path in self.trial.inputs.values() or self._is_chosen(unknown) is not None

    def _is_chosen(self, unknown: Unresolved) -> int | None:
        names = [unknown.path, unknown.name, *unknown.aliases] if "@" not in unknown.path else []
        return next(
            (index for index, name in enumerate(self.trial.chosen_inputs) if name.replace("->", ".") in names), None
        )

    def input(self, unknown: Unresolved, needs_values: bool) -> TracedTensor | None:
        trial, known = self.trial, self.trial.inputs
        if unknown.path not in known.values():
            free = [index for index in range(len(trial.spec.inputs)) if index not in known]
            names = {unknown.path, unknown.name, *unknown.aliases}
            if trial.chosen_inputs:
                free = [index for index in free if index == self._is_chosen(unknown)]
            elif needs_values and not free:
                raise _too_many_inputs([*known.values(), unknown.path], len(known))
            elif not needs_values and ("@" in unknown.path or not names & trial.block.handled):
                return None
            if not free:
                return None
            # It takes the spec's input of the same name, or else one whose name no other tensor of the code has.
            wanted = [part.how for part in trial.spec.inputs]
            known[min(free, key=lambda i: (wanted[i] not in names, wanted[i] in trial.block.handled))] = unknown.path
        return self.inputs[next(index for index, path in known.items() if path == unknown.path)]

    @cached_property
    def results(self) -> list[TracedTensor]:
        """The code's results, in the order of the spec's."""
        trial, found, stored = self.trial, self.outcome.results, self.outcome.stored
        names = [stored.get(x) or ("" if stored else str(index)) for index, x in enumerate(found)]
        if trial.chosen_results:
            by_name = dict(zip(names, found)) | {name: x for x, name in stored.items()}
            if missing := [name for name in trial.chosen_results if name not in by_name]:
                raise GgmlNdError(
                    f"the code gives no tensor {missing[0]}; it gives: {', '.join(filter(None, by_name))}"
                )
            found = [by_name[name] for name in trial.chosen_results]
        elif len(found) > 1 and sorted(map(str.lower, names)) == sorted(
            wanted := [n.lower() for n in trial.spec.result_names]
        ):
            found = [found[[name.lower() for name in names].index(name)] for name in wanted]
        count, first = len(trial.spec.results), trial.spec.results[0].shape[:1]
        if len(found) == count or (count == 1 and first == (len(found),)):
            return [found[index] for index in trial.result_order] if len(trial.result_order) == len(found) else found
        if count == 1 and stored and trial.block.kind != "lines" and not trial.chosen_results:
            return found[-1:]
        candidates = ", ".join(filter(None, dict.fromkeys(names if len(found) > count else stored.values())))
        advice = f"; choose with --result among: {candidates}" if candidates else ""
        raise ResultCountError(f"the code gives {count_of(len(found), 'tensor')} and the spec {count}{advice}")

    @cached_property
    def expected(self) -> list[NDArray[Any]]:
        """The spec's results by NumPy.

        If the code gives several where the spec has one, that one is split along its first axis.
        """
        arrays = self.trial.spec.expected(self.values)
        return arrays if len(arrays) == len(self.results) else list(arrays[0])

    @cached_property
    def differing(self) -> list[int]:
        """The results whose elements are not the expected ones."""

        def agrees(x: TracedTensor, wanted: NDArray[Any], most: int) -> bool:
            places = _places(wanted.size, most)
            return x.count.value == wanted.size and np.array_equal(elements(x, places), wanted.reshape(-1)[places])

        if max(x.count.value for x in upstream(self.results)) > _MOST_TRACED:
            raise GgmlNdError("the code makes a tensor that is too large to follow")
        pairs = enumerate(zip(self.results, self.expected))
        return [index for index, (x, wanted) in pairs if not (agrees(x, wanted, _FEW) and agrees(x, wanted, _MANY))]

    @cached_property
    def groupings(self) -> list[str]:
        """How each result's `ne` relates to the wanted shape: "same", "merged", "split", "regrouped", or "" if it does
        not fit.
        """
        kinds = []
        for x, wanted in zip(self.results, self.expected):
            actual, (given, stored, finest) = _borders(x.extents), self._borders_for(wanted.shape)
            is_same = not wanted.size or actual in (given, stored)
            tests = {
                "same": is_same,
                "merged": actual <= given,
                "split": stored <= actual,
                "regrouped": actual <= finest,
            }
            kinds.append(next((kind for kind, holds in tests.items() if holds), ""))
        return kinds

    def _borders_for(self, shape: tuple[int, ...]) -> tuple[set[int], set[int], set[int]]:
        """The flat positions at which axes of this shape may meet: as given, as ggml stores them, and between the
        factors of each axis.
        """
        given = _borders(reversed(shape))
        return (
            given,
            _borders(numbers(stored_ne(shape))),
            given | _borders(_finest(self.trial.spec, tuple(self.values.items()))),
        )

    @cached_property
    def misshapen(self) -> TracedNumber:
        """Whether a result has the wrong element count or fits no grouping.

        It is a traced number, so that the search can learn from it.
        """
        faults = []
        for x, wanted in zip(self.results, self.expected):
            actual = list(itertools.accumulate(x.ne, TracedNumber.__mul__))
            _, stored, finest = self._borders_for(wanted.shape)
            is_within = fold("and", (fold("or", map(border.equals, finest), 0) for border in actual), 1)
            is_split = fold("and", (fold("or", (border.equals(n) for border in actual), 0) for n in stored - {1}), 1)
            faults += [x.count.differs(wanted.size), fold("or", (is_within, is_split), int(not wanted.size)).equals(0)]
        return fold("or", faults, 0)

    @cached_property
    def fault(self) -> str:
        """The kind of fault: "abort", "values" or "shape", or "" if the code is right at these sizes."""
        if self.outcome.failure:
            return "abort"
        return "values" if self.differing else "" if all(self.groupings) else "shape"

    @cached_property
    def deciding_names(self) -> frozenset[str]:
        return names_of(decision.term for decision in self.outcome.decisions if decision.kind == "branch")

    @cached_property
    def sizing_names(self) -> frozenset[str]:
        """The guessed names that the results, or the failure, are computed from."""
        if self.outcome.failure:
            return names_of([self.outcome.failure.cause.term])
        return names_of(number.term for x in upstream(self.results) for number in (*x.args, *x.ne))

    @property
    def at(self) -> str:
        shapes = " and ".join(str(part.shape) for part in self.trial.spec.inputs)
        return " ".join(f"{name}={self.values[name]}" for name in self.trial.spec.names) or f"shape {shapes}"


def _too_many_inputs(paths: Sequence[str], count: int) -> GgmlNdError:
    names = [plain_name(path) for path in paths]
    which = "a second" if count == 1 else "one more"
    return GgmlNdError(
        f"{names[-1]} is {which} input beside {', '.join(names[:-1])}, and the spec has {count}; "
        f"choose with {' or '.join(f'--input {name}' for name in names)}"
    )
