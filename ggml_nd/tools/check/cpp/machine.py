"""The state of one run of hand-written code, and the questions that it asks of whoever runs it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ggml_nd.errors import GgmlNdError
from ggml_nd.tools.check.cpp import arithmetic
from ggml_nd.tools.check.cpp.block import Block, Definition
from ggml_nd.tools.check.cpp.syntax import PlacedError, Syntax
from ggml_nd.tools.check.cpp.values import Cell, Items, Lambda, Null, StackFrame, Text, Unresolved
from ggml_nd.tools.check.tensors import TracedTensor, WouldAbortError
from ggml_nd.tools.check.terms import BOOL, Numeric, Term, TracedNumber

_MAX_STEPS = 200_000
_MAX_DEPTH = 180
Handler = Callable[["Machine", Syntax], Any]


class UnnamedError(Exception):
    """The code uses a size that has no meaning yet. It is no GgmlNdError, which the machine would catch."""

    def __init__(self, unknown: Unresolved) -> None:
        self.unknown = unknown


class FlagError(PlacedError):
    """The code branches on a value that only the user can give."""


class Outside(Protocol):
    """What the checked code's surroundings would give it."""

    is_searching: bool  # for the meanings of names, so a quick failure matters more than a clear one
    most_elements: int  # of any tensor of the spec's
    has_chosen_inputs: bool  # the user did, so work on other tensors is passed over
    freed: frozenset[str]  # variables above the checked lines whose definitions are not followed
    frees_constants: bool  # named constants are taken for sizes of unknown meaning

    def given(self, unknown: Unresolved) -> TracedNumber | None:
        """Its value, if the user gave one or the spec has its name."""

    def is_stated(self, name: str) -> bool:
        """Whether the user gave this name a value."""

    def guessed(self, unknown: Unresolved) -> TracedNumber | None: ...

    def input(self, unknown: Unresolved, needs_values: bool) -> TracedTensor | None:
        """None for a tensor that is no input."""

    def is_input(self, unknown: Unresolved) -> bool: ...


class Decision(NamedTuple):
    """A test whose outcome depends on sizes.

    A "branch" must be tried both ways. A "check" is part of an assertion that held. A "hint" changes only a number, as
    whether a division is exact does.
    """

    term: Term
    is_true: bool
    kind: str
    node: Syntax
    site: tuple[int, ...]  # where the calls that led here start, and where the test starts and ends
    is_index: bool


@dataclass
class RunOutcome:
    results: list[TracedTensor] = field(default_factory=list)
    stored: dict[TracedTensor, str] = field(default_factory=dict)  # each tensor's variable, if the code returns none
    failure: WouldAbortError | None = None
    failed_at: Syntax | None = None
    decisions: list[Decision] = field(default_factory=list)
    permutes: list[tuple[Syntax, tuple[int, ...]]] = field(default_factory=list)  # each call, and its arguments
    defaults: dict[str, TracedNumber] = field(default_factory=dict)  # of the flags and members that were left at theirs
    ran: set[Syntax] = field(default_factory=set)  # the bodies of the helpers that it called
    extents: list[TracedNumber] = field(default_factory=list)  # all that it gave to reshapes and views
    constants: dict[str, int] = field(default_factory=dict)  # the named sizes above 1 that are fixed outside the block
    steps: int = 0

    def add(self, other: RunOutcome) -> None:
        """What was met while a size was computed."""
        self.decisions += other.decisions
        self.defaults |= other.defaults
        self.ran |= other.ran
        self.constants |= other.constants


class Machine:
    def __init__(
        self,
        block: Block,
        outside: Outside,
        handlers: Mapping[str, Handler],
        edits: Mapping[int, tuple[int, ...]],
        outcome: RunOutcome,
    ) -> None:
        self.block, self.outside, self.edits, self._handlers = block, outside, edits, handlers
        self.outcome = outcome
        self.frame = self.top = StackFrame(block.function)
        self.cells: dict[str | Definition, Cell] = {}  # of what lives outside the block
        self.named: dict[TracedTensor, str] = {}  # the tensors that the block stores, in order, and where
        self.dropped: set[TracedTensor] = set()  # those among them that were overwritten, or made only for their shape
        self.may_guess = True
        self.is_above = False  # it is computing a definition above the checked lines
        self._node, self._depth = block.statements[0], 0

    def run(self, node: Syntax) -> Any:
        """Runs a statement, or gives an expression's value, or its cell if it has one."""
        outer, self._node = self._node, node
        self.outcome.steps += 1
        self._depth += 1
        try:
            if self.outcome.steps > _MAX_STEPS or self._depth > _MAX_DEPTH:
                raise GgmlNdError("this code runs too long or nests too deep to check")
            if (handler := self._handlers.get(node.type)) is None:
                raise GgmlNdError("this is not supported; check reads ggml calls that move data, and their sizes")
            return handler(self, node)
        except WouldAbortError as error:
            if self.outcome.failure is not error:
                self.outcome.failure, self.outcome.failed_at = error, node
            raise
        except PlacedError:
            raise
        except GgmlNdError as error:
            raise node.error(str(error)) from None
        finally:
            self._node = outer
            self._depth -= 1

    def value(self, node: Syntax) -> Any:
        value = self.run(node)
        return read(value) if isinstance(value, Cell) else value

    @contextmanager
    def within(self, frame: StackFrame) -> Iterator[None]:
        outer, self.frame = self.frame, frame
        try:
            yield
        finally:
            self.frame = outer

    @contextmanager
    def scope(self) -> Iterator[None]:
        frame = self.frame
        frame.variables = frame.variables.new_child()
        try:
            yield
        finally:
            frame.variables = frame.variables.parents

    def decide(self, test: TracedNumber, kind: str = "branch", is_index: bool = False) -> bool:
        if test.term is not None:
            site = (*self.frame.site, self._node.start, self._node.end)
            self.outcome.decisions.append(Decision(test.term, bool(test.value), kind, self._node, site, is_index))
        return bool(test.value)

    def hint(self, test: TracedNumber) -> None:
        self.decide(test, "hint")

    def convert(self, number: TracedNumber, type: Numeric) -> TracedNumber:
        if type == BOOL:
            return TracedNumber(int(self.decide(number)), None, BOOL)
        return arithmetic.convert(number, type, self.hint)

    def number(self, value: Any) -> TracedNumber:
        if isinstance(value, TracedNumber):
            return value
        if not isinstance(value, Unresolved) or value.type.is_pointer or self.outside.is_input(value):
            raise GgmlNdError("expected a number here")
        number = self.outside.given(value)
        if number is None:
            refuse_call(value, value.is_getter)
            if value.type.numeric == BOOL or value.casts[:1] == (BOOL,):
                number = self._flag(value)
            elif not self.may_guess or (number := self.outside.guessed(value)) is None:
                raise UnnamedError(value)
        for type in filter(None, (value.type.numeric, *value.casts)):
            number = self.convert(number, type)
        return number

    def _flag(self, flag: Unresolved) -> TracedNumber:
        if flag.default is None:
            problem = f"choose a branch with {flag.name}=0 or {flag.name}=1"
            raise FlagError(str(self._node.error(problem)))
        return self.outcome.defaults.setdefault(flag.name, flag.default)

    def whole(self, value: Any) -> int:
        """An index or an axis. Where that depends on a size, each value is a branch."""
        number = self.number(value)
        if number.type.is_float:
            raise GgmlNdError("expected a whole number here")
        self.decide(number.equals(number.value), is_index=True)
        return int(number.value)

    def truth(self, value: Any) -> bool:
        if isinstance(value, Null | TracedTensor | Text | Lambda) or (isinstance(value, Items) and value.is_view):
            return not isinstance(value, Null)
        if not isinstance(value, Unresolved):
            return self.decide(self.number(value))
        if self.outside.is_input(value):
            return True
        if (given := self.outside.given(value)) is not None:
            return self.decide(given if value.type.is_pointer else self.number(value))
        refuse_call(value, value.is_getter)
        return self.decide(self.outside.guessed(value) or self._flag(value))

    def tensor(self, value: Any, needs_values: bool = True) -> TracedTensor | None:
        """None for a tensor from outside that is no input."""
        if isinstance(value, Null):
            raise WouldAbortError("this tensor is a null pointer")
        if isinstance(value, Unresolved) and value.type.numeric is None:
            refuse_call(value, value.is_getter and self.block.kind != "function")
            return self.outside.input(value, needs_values)
        if not isinstance(value, TracedTensor):
            raise GgmlNdError("expected a tensor here")
        return value

    def note(self, value: Any, name: str) -> None:
        """Without a return, the results are among the tensors that the block stores."""
        if isinstance(value, Items):
            for index, cell in enumerate(value.cells):
                self.note(cell.value, f"{name}[{index}]")
        elif isinstance(value, TracedTensor) and self.frame is self.top:
            self.named[value] = name or self.named.pop(value, "")


def read(cell: Cell) -> Any:
    if cell.value is None:
        raise GgmlNdError("this is read before it is given a value")
    return cell.value


def unknown_call(function: Syntax) -> PlacedError:
    advice = "check reads the ggml calls that only move data, and helpers whose source it finds; -I adds a folder."
    if missing := function.unit.missing:
        advice += f" Not found: {', '.join(missing[:5])}."
    return function.error(f"unknown call {function.text}", advice)


def refuse_call(unknown: Unresolved, is_harmless: bool) -> None:
    if unknown.call is not None and not is_harmless:
        raise unknown_call(unknown.call)
