"""Reads the lines once for each way through their branches, and again where a first attempt teaches something."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.source.interpreter import Interpreter
from ggml_nd.frontends.source.state import Budget, State, Task
from ggml_nd.frontends.source.tensors import Engine, held_in
from ggml_nd.frontends.source.unknowns import Hints
from ggml_nd.frontends.source.values import (
    Callee,
    Held,
    KindNeededError,
    NotAMoveError,
    RaisedError,
    ShapeNeededError,
    TensorFoundError,
    TooLongError,
    Unknown,
    known,
)
from ggml_nd.shapes.orders import GGML_DIMS
from ggml_nd.shapes.questions import Question, conjuncts

MAX_CASES = 16
_MAX_GUESSED_RANK = 12
_MAX_GUESSED_TENSORS = 2
_MAX_INPUTS_TRIED = 8


@dataclass(frozen=True)
class Case:
    """One way through the lines."""

    state: State
    results: list[Held]
    last: ast.stmt  # that gave them
    wishes: list[Question]  # to assert where that adds no parameter, such as the asserts of pasted lines

    @property
    def inputs(self) -> list[Unknown]:
        """In the order of their first use."""
        origins = frozenset[Unknown]().union(*(result.origins for result in self.results))
        return [unknown for unknown in self.state.unknowns.every if unknown in origins]


@dataclass(frozen=True)
class Branch:
    question: Question
    yes: Tree
    no: Tree


Tree: TypeAlias = Case | Branch


def cases_of(tree: Tree) -> Iterator[Case]:
    if isinstance(tree, Case):
        yield tree
    else:
        yield from cases_of(tree.yes)
        yield from cases_of(tree.no)


def cause_of(error: BaseException) -> BaseException:
    return error.__cause__ or error


def _leaves(state: State, value: Any) -> Iterator[Any]:
    state.budget.spend()
    if not isinstance(value := known(value), tuple | list | dict):
        yield value
        return
    for item in value.values() if isinstance(value, dict) else value:
        yield from _leaves(state, item)


def _as_result(state: State, value: Any) -> list[Held]:
    """An unknown name that is returned as it is can only be a tensor."""
    value = known(value)
    if isinstance(value, Callee) and value.name == "Rearrange":  # a layer by itself
        value = value.call([state.unknowns.named("x", "x")], {})
    if isinstance(value, tuple | list | dict):
        return [state.tensors.held(item) for item in _leaves(state, value) if state.tensors.is_tensor(item)]
    tensor = state.tensors.unshaped(value)
    if tensor is not None:
        from_end = {axis - (tensor.rank or 0): size for axis, size in tensor.extents.items()}
        if all(-GGML_DIMS < axis < 0 for axis in from_end):  # ggml's four dims then fit every rank
            tensor.rank, tensor.extents = None, from_end
            state.unknowns.settle(tensor, [""] * GGML_DIMS)
    return [state.tensors.held(value)] if isinstance(value, Unknown | Held) else []


def _last_results(interpreter: Interpreter) -> tuple[list[Held], ast.stmt | None]:
    """Without a return: the last tensor that a statement gave, and any left over from other inputs."""
    state, given = interpreter.state, interpreter.given_values
    results: list[Held] = []
    last = None
    for statement, value in reversed(given):
        is_shown = isinstance(statement, ast.Expr) and isinstance(known(value), Unknown | Callee)
        if not results and (is_shown or state.tensors.is_tensor(value) or any(held_in(value))):
            last = statement if hasattr(statement, "lineno") else state.selection.statements[-1]
            with state.located(last):
                results = _as_result(state, value)
            origins = frozenset[Unknown]().union(*(result.origins for result in results))
            continue
        for tensor in reversed(list(held_in(value)) if results else []):
            is_input = any(origin.value is tensor and not tensor.writes for origin in tensor.origins)
            if not (tensor.is_consumed or is_input or tensor in results or tensor.origins <= origins):
                results.insert(0, state.tensors.held(tensor))
    return results, last


def _wishes(interpreter: Interpreter) -> list[Question]:
    state, found = interpreter.state, list[Question](interpreter.state.scalars.root_bounds)
    assumptions = state.unknowns.assumptions
    for late in (late for late in interpreter.late_asserts if late.changes == state.changes):
        answer, notes, facts = None, list(state.unknowns.notes), assumptions.facts
        with suppress(GgmlNdError):
            answer = Interpreter(state, late.scope).test(late.test)
        state.unknowns.notes, assumptions.facts = notes, facts
        if answer is False:
            raise state.selection.source.error("this assertion fails, with these sizes", late.test) from RaisedError()
        found += () if answer is None or answer is True else conjuncts(answer)
    return found


def _read(state: State) -> Case:
    interpreter, selection = Interpreter.opened(state), state.selection
    left = interpreter.run(selection.statements)
    last: ast.stmt | None
    if left is not None and isinstance(left.statement, ast.Return):
        with state.located(last := left.statement):
            results = _as_result(state, left.value)
    else:
        results, last = ([], None) if selection.is_whole else _last_results(interpreter)
    if not results or last is None:
        if state.unknowns.shapes_left:
            for value in [left.value] if left else [value for _, value in interpreter.given_values[-1:]]:
                state.tensors.reconsider(value)
        if selection.is_whole:
            raise GgmlNdError(f"{selection.title} returns no tensor")
        advice = "an einops pattern would need ->" if selection.is_pasted else "each way through them must give one"
        raise GgmlNdError(f"these lines reshape or permute no tensor; {advice}")
    return Case(state, results, last, _wishes(interpreter))


class _Explorer:
    def __init__(self, task: Task, engines: Callable[[], Engine] | None) -> None:
        self._task, self._engines, self._budget = task, engines, Budget()

    def _explore(self, hints: Hints, answers: Sequence[bool] = ()) -> Tree:
        """A branch of which one side always raises is left out, and its other side is then asserted."""
        state = State(self._task, hints, answers, self._engines and self._engines(), self._budget)
        self._latest = state
        tree: Tree | GgmlNdError
        try:
            tree = _read(state)
        except GgmlNdError as error:
            if not isinstance(cause_of(error), RaisedError):
                raise
            tree = error
        asked = state.decisions.asked
        if len(asked) >= MAX_CASES:
            raise _too_many_cases()
        for depth in reversed(range(len(answers), len(asked))):
            try:
                other = self._explore(hints, [*answers, *[True] * (depth - len(answers)), False])
            except GgmlNdError as error:
                if not isinstance(cause_of(error), RaisedError):
                    raise
                continue
            tree = other if isinstance(tree, GgmlNdError) else Branch(asked[depth], tree, other)
            if len(list(cases_of(tree))) > MAX_CASES:
                raise _too_many_cases()
        if isinstance(tree, GgmlNdError):
            raise tree
        return tree

    def _learning(self, hints: Hints, guesses: int = _MAX_GUESSED_TENSORS) -> Tree:
        try:
            return self._explore(hints)
        except GgmlNdError as error:
            cause = cause_of(error)
            if isinstance(cause, KindNeededError) and cause.tensor.text not in hints.dtypes:
                return self._learning(replace(hints, dtypes={**hints.dtypes, cause.tensor.text: cause.dtype}), guesses)
            if isinstance(cause, TensorFoundError) and cause.tensor.text not in hints.tensors:
                return self._learning(replace(hints, tensors=hints.tensors | {cause.tensor.text}), guesses)
            if not isinstance(cause, ShapeNeededError) or cause.tensor.text in hints.ranks or not guesses:
                raise
            if (tree := self._by_rank(hints, cause.tensor, guesses - 1)) is None:
                raise
            return tree

    def _by_rank(self, hints: Hints, tensor: Unknown, guesses: int) -> Tree | None:
        """A later permute or a guard often tells the rank."""
        trees: dict[int, Tree] = {}
        errors: list[GgmlNdError] = []
        for rank in range(1, _MAX_GUESSED_RANK + 1):
            try:
                trees[rank] = self._learning(replace(hints, ranks={**hints.ranks, tensor.text: rank}), guesses)
            except GgmlNdError as error:
                if isinstance(cause_of(error), TooLongError | NotAMoveError):
                    raise
                errors += [] if isinstance(cause_of(error), RaisedError) else [error]
            counts = [len(list(cases_of(tree))) for tree in trees.values()]
            if counts.count(1) > 1 and not any(c.state.decisions.asked for t in trees.values() for c in cases_of(t)):
                return None
        if (
            not trees
            and len({str(error) for error in errors}) == 1
            and not isinstance(cause_of(errors[0]), ShapeNeededError)
        ):
            raise errors[0]  # no shape would help
        best = [rank for rank, count in zip(trees, counts) if count == max(counts)]
        return trees[best[0]] if len(best) == 1 and best[0] < _MAX_GUESSED_RANK else None

    def _lenient(self, hints: Hints) -> Tree:
        """If the lines cannot be read with every size open and every guard kept, the first refusal stands."""
        try:
            return self._learning(hints)
        except GgmlNdError as error:
            cause = cause_of(error)
            if isinstance(cause, TooLongError | NotAMoveError | RaisedError):
                raise
            function = self._task.selection.function
            attempts = [replace(hints, skip_rank_guards=True)] if isinstance(cause, ShapeNeededError) else []
            if function and (function.args.defaults or function.args.kw_defaults):
                attempts.append(replace(hints, use_defaults=True))
            for attempt in attempts:
                try:
                    return self._learning(attempt)
                except GgmlNdError as other:
                    if isinstance(cause_of(other), NotAMoveError):
                        raise
            raise

    def read(self) -> Tree:
        """Shapes without a name go to the inputs in the order of their first use."""
        count = sum(not shape.name for shape in self._task.shapes)
        hints, tried = Hints(), set[tuple[str, ...]]()
        first_error = None
        while hints.order not in tried and len(tried) < _MAX_INPUTS_TRIED:
            tried.add(hints.order)
            try:
                tree = self._lenient(hints)
            except GgmlNdError as error:
                first_error, cause = first_error or error, cause_of(error)
                if isinstance(cause, NotAMoveError):
                    raise
                if count != 1 or self._engines is not None:
                    if (by_use := self._latest.unknowns.served_in_order_of_use) in tried or len(by_use) < 2:
                        break
                    hints, first_error = Hints(order=by_use), None
                    continue
                # The first tensor may only have lent its sizes, so try another, or none.
                hints = Hints(order=(cause.tensor.text if isinstance(cause, ShapeNeededError) else "",))
                continue
            order = _order_wanted(tree, count)
            if order is None:
                return tree
            hints = Hints(order=order)
        raise first_error or GgmlNdError("cannot tell which tensor each --shape is for; name them, as in --shape x=B,C")


def _order_wanted(tree: Tree, count: int) -> tuple[str, ...] | None:
    """None if the right tensors got the shapes."""
    cases = list(cases_of(tree))
    pairs = [(key, unknown) for case in cases for key, unknown in case.state.unknowns.shaped.items()]
    named = {unknown.text for key, unknown in pairs if not isinstance(key, int)}
    got = {(key, unknown.text) for key, unknown in pairs if isinstance(key, int)}
    inputs = list(dict.fromkeys(unknown.text for case in cases for unknown in case.inputs if unknown.text not in named))
    if count > len(inputs):  # then some are for tensors that only lend their sizes
        every = (u for case in cases for u in case.state.unknowns.every if u.shape is not None or u.extents)
        inputs = list(dict.fromkeys(unknown.text for unknown in every if unknown.text not in named))
    if count > len(inputs):
        raise GgmlNdError(f"there are more shapes than tensors, which are: {', '.join([*named, *inputs])}")
    return None if got == set(enumerate(inputs[:count])) else tuple(inputs[:count])


def _too_many_cases() -> TooLongError:
    return TooLongError(f"branches on sizes may lead at most {MAX_CASES} ways; give some of the sizes, as in p=2")


def read_paths(task: Task, engines: Callable[[], Engine] | None = None) -> Tree:
    """Without engines, the lines may only move tensors."""
    identifiers = {n.id for s in task.selection.source.statements for n in ast.walk(s) if isinstance(n, ast.Name)}
    if len(task.shapes) == 1 and task.shapes[0].name in {"shape", "size", "sizes", "x"} - identifiers:
        task = replace(task, shapes=[replace(task.shapes[0], name="")])
    try:
        tree = _Explorer(task, engines).read()
    except RecursionError:
        raise GgmlNdError("calls and expressions nest too deeply; at most some 20 calls may be open at once") from None
    cases = list(cases_of(tree))
    used = set[str]().union(*(case.state.unknowns.used for case in cases))
    if unused := [name for name in task.given if name not in used]:
        names = dict.fromkeys(name for case in cases for name in case.state.unknowns.names)
        raise GgmlNdError(f"these lines have no size called {unused[0]!r}; they have: {', '.join(names) or 'none'}")
    for shape in task.shapes:
        if shape.name and not any(shape in case.state.unknowns.shaped for case in cases):
            names = dict.fromkeys(unknown.text for case in cases for unknown in case.inputs)
            raise GgmlNdError(f"these lines have no tensor called {shape.name!r}; they have: {', '.join(names)}")
    return tree
