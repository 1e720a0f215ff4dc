"""All that one reading of the lines knows, and where its names are looked up."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ggml_nd.errors import GgmlNdError, SourceError
from ggml_nd.frontends.source.computing import Computing
from ggml_nd.frontends.source.decisions import Decisions
from ggml_nd.frontends.source.scalars import Scalars
from ggml_nd.frontends.source.selection import Selection
from ggml_nd.frontends.source.tensors import Engine, Tensors
from ggml_nd.frontends.source.unknowns import GivenShape, Hints, Unknowns
from ggml_nd.frontends.source.values import TooLongError

_MAX_STEPS = 200_000
_MAX_NESTING = 160  # Python's own stack holds some five calls for each


@dataclass(frozen=True)
class Task:
    """The lines, and what the user said of them."""

    selection: Selection
    given: Mapping[str, Any]
    shapes: Sequence[GivenShape]


@dataclass
class Budget:
    """Shared by all the readings of one task."""

    steps: int = 0

    def spend(self, steps: int = 1) -> None:
        self.steps += steps
        if self.steps > _MAX_STEPS:
            raise TooLongError(f"reading Python may take at most {_MAX_STEPS:,} steps")


@dataclass(eq=False)
class Scope:
    parent: Scope | None = None
    local_names: frozenset[str] = frozenset()  # those that hide the parent's, even before they are assigned
    is_open: bool = False  # a local name that has no value yet is an unknown, and no error
    variables: dict[str, Any] = field(default_factory=dict)
    module: Selection | None = None  # of an outermost scope, if it is another file's

    @property
    def outermost(self) -> Scope:
        return self.parent.outermost if self.parent else self


class State:
    def __init__(
        self, task: Task, hints: Hints, answers: Sequence[bool], engine: Engine | None, budget: Budget
    ) -> None:
        self.selection, self.budget = task.selection, budget
        self.unknowns = Unknowns(task.selection.identifiers, task.given, task.shapes, hints)
        self.scalars = Scalars(self.unknowns)
        self.tensors = Tensors(self.unknowns, self.scalars, engine)
        self.computing = Computing(self.unknowns, self.scalars, self.tensors)
        self.decisions = Decisions(self.unknowns.assumptions, answers)
        self.globals: dict[tuple[Path | None, str], Any] = {}
        self.changes = 0  # to lists and objects, so far
        self._nesting = 0

    @contextmanager
    def located(self, node: ast.expr | ast.stmt) -> Iterator[None]:
        """Points an error at the node. Its cause keeps the error's class."""
        outer, self.tensors.node = self.tensors.node, node
        self._nesting += 1
        try:
            self.budget.spend()
            if self._nesting > _MAX_NESTING:
                raise TooLongError(f"calls and expressions may nest at most {_MAX_NESTING} deep")
            yield
        except SourceError:
            raise
        except GgmlNdError as error:
            raise self.selection.source.error(str(error), node) from error
        finally:
            self.tensors.node = outer
            self._nesting -= 1
