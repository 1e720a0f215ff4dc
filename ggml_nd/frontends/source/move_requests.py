"""Python that only moves one tensor, as a request."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.source.paths import Case, read_paths
from ggml_nd.frontends.source.selection import from_pasted
from ggml_nd.frontends.source.state import Task
from ggml_nd.frontends.source.unknowns import GivenShape
from ggml_nd.frontends.source.values import Held, NotAMoveError, Unknown
from ggml_nd.shapes.conditions import Condition, sides_of
from ggml_nd.shapes.moves import Broadcast, Move, Permute, Request, Reshape, map_sizes, sizes_in
from ggml_nd.shapes.size import Shape, names_in


@dataclass(frozen=True)
class MoveReading:
    request: Request
    origin: Unknown  # the input
    unknowns: Sequence[Unknown]  # all that the lines leave open
    names: Sequence[str]  # of open sizes, those that the request does not need too


def _shared_moves(tensors: Sequence[Held]) -> tuple[Move, ...] | None:
    """The moves that lead to the tensor which these are all cut from."""
    steps = zip(*(held.tensor.moves for held in tensors))
    shared = tuple(step[0] for step in itertools.takewhile(lambda step: len(set(step)) == 1, steps))
    rest = (move for held in tensors for move in held.tensor.moves[len(shared) :])
    return None if any(isinstance(move, Permute | Broadcast) for move in rest) else shared


def _moves_of(case: Case) -> tuple[Move, ...]:
    with case.state.located(case.last):
        if len(case.inputs) > 1:
            raise NotAMoveError("this moves a second tensor; only the moves of one can be read here")
        moves = _shared_moves(case.results)
        if moves is None or (len(case.results) > 1 and not case.state.selection.is_pasted):
            raise NotAMoveError("this gives several tensors that are moved each by itself; keep one of them")
    return moves


def title_of(case: Case) -> str:
    given = ", ".join(f"{name} = {value!r}" for name, value in case.state.unknowns.given.items())
    return case.state.selection.title + (f"\nwith {given}" if given else "")


def notes_of(case: Case) -> list[str]:
    calls = [f"the input is the result of {tensor.text}" for tensor in case.inputs if "(" in tensor.text]
    return [*case.state.unknowns.notes, *calls]


def ordered_names(case: Case, used: Sequence[str]) -> tuple[str, ...]:
    """As they first appear in the text."""
    selection = case.state.selection
    text = selection.source.text
    if not selection.is_pasted:
        first = (
            selection.function.lineno if selection.is_whole and selection.function else selection.statements[0].lineno
        )
        text = "\n".join(text.split("\n")[first - 1 : selection.statements[-1].end_lineno])
    words = re.findall(r"\w+", re.sub("#.*", "", text))
    return tuple(name for name in dict.fromkeys([*words, *case.state.unknowns.names]) if name in used)


def passed_names(case: Case, used: Sequence[str]) -> tuple[str, ...]:
    """In a file, the sizes that Python is handed stay parameters, even where the shapes would give them."""
    handed = () if case.state.selection.is_pasted else case.state.unknowns.parameters
    return ordered_names(case, [name for name in handed if name in used])


def granted_wishes(case: Case, used: Sequence[str]) -> list[Condition]:
    """An equality could turn a parameter into a size that is computed, so only the others are kept."""
    facts = case.state.unknowns.assumptions.facts
    conditions = [c for c in case.wishes if isinstance(c, Condition) and (c.relation != "==" or c.divisibility())]
    conditions = [Condition(facts.unsigned(c.left), c.relation, facts.unsigned(c.right)) for c in conditions]
    return [c for c in conditions if set(names_in(sides_of([c]))) <= set(used)]


def request_of(case: Case) -> Request:
    moves, (origin,), assumptions = _moves_of(case), case.inputs, case.state.unknowns.assumptions
    assert origin.shape is not None
    notes = notes_of(case)
    if len(case.results) > 1:
        notes.append(f"the lines end in {len(case.results)} tensors; this gives the one that they are cut from")
    if origin.any_shape:
        notes.append(f"{origin.text} may have any shape; give --shape to have sizes read from it instead of passed")
    moves = tuple(map_sizes(move, assumptions.simplify) for move in (Reshape(origin.shape), *moves))
    shape = tuple(map(assumptions.facts.unsigned, origin.shape))
    used = names_in([*shape, *sizes_in(moves), *sides_of(assumptions.conditions)])
    conditions = tuple(dict.fromkeys([*assumptions.conditions, *granted_wishes(case, used)]))
    names = ordered_names(case, used)
    return Request(title_of(case), shape, moves, names, conditions, origin.any_shape, origin.inferred, tuple(notes))


def is_plain(case: Case) -> bool:
    """Whether its conditions say all that its branches and guards do."""
    decisions = case.state.decisions
    return all(isinstance(question, Condition) for question in (*decisions.facts, *decisions.guards))


def read_python(text: str, shape: Shape | None, sizes: Mapping[str, Any]) -> MoveReading:
    case = read_paths(Task(from_pasted(text), sizes, [] if shape is None else [GivenShape(shape)]))
    if not isinstance(case, Case) or not is_plain(case):
        raise GgmlNdError("only explain prints branches on sizes; give the sizes that they test, or paste the branch")
    return MoveReading(request_of(case), case.inputs[0], case.state.unknowns.every, case.state.unknowns.names)
