"""Statements: assignments, guards, branches and loops."""

from __future__ import annotations

import ast
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.source import builtins, sequences
from ggml_nd.frontends.source.expressions import Evaluator, has_no_effect
from ggml_nd.frontends.source.state import Scope, State
from ggml_nd.frontends.source.values import (
    Callee,
    RaisedError,
    ShapeNeededError,
    ShapeOf,
    TooLongError,
    Unknown,
    described,
    known,
)
from ggml_nd.shapes.orders import MAX_AXES
from ggml_nd.shapes.questions import Answer, negated
from ggml_nd.shapes.size import Shape, Size

_ASSERTING_CALLS = ("_assert", "torch._assert", "torch._check", "torch_compilable_check")
_REPORTING_CALLS = ("print", "warnings.warn", "logger.", "_logger.", "logging.")
_HARMLESS_CONTEXTS = r"torch\.(no_grad|inference_mode)\(\)|[\w.]*autocast\(([\w.='\s]+, )?enabled=False\)"
_ONLY_READ_BY_NAME = ("shape", "data", "T", "mT", "dtype", "strides", "real", "imag", "flat", "ndim", "device")


@dataclass(frozen=True)
class Exit:
    statement: ast.Return | ast.Break | ast.Continue
    value: Any = None


@dataclass(frozen=True)
class LateAssert:
    """Of pasted lines. It is read last, so that it has no say in the names and order of parameters."""

    test: ast.expr
    scope: Scope
    changes: int


def _only_raises(block: Sequence[ast.stmt]) -> bool:
    is_straight = all(isinstance(statement, ast.Assign | ast.Expr) for statement in block[:-1])
    return bool(block) and is_straight and isinstance(block[-1], ast.Raise)


def _annotations(statement: ast.AnnAssign | ast.FunctionDef) -> list[ast.expr]:
    """Whether Python evaluates these depends on its version, and on where they stand."""
    if isinstance(statement, ast.AnnAssign):
        return [statement.annotation]
    found = [statement.returns, *(getattr(node, "annotation", None) for node in ast.walk(statement.args))]
    return [node for node in found if node]


class Statements(Evaluator):
    def __init__(self, state: State, scope: Scope) -> None:
        super().__init__(state, scope)
        self.given_values: list[tuple[ast.stmt, Any]] = []  # what each statement gave
        self.late_asserts: list[LateAssert] = []

    @abstractmethod
    def imported(self, node: ast.Import | ast.ImportFrom) -> dict[str, Any]: ...

    def run(self, block: Sequence[ast.stmt]) -> Exit | None:
        for statement in block:
            with self.state.located(statement):
                if (left := self._statement(statement)) is not None:
                    return left
        return None

    def _statement(self, statement: ast.stmt) -> Exit | None:
        state = self.state
        match statement:
            case ast.AnnAssign() | ast.FunctionDef() if not all(map(has_no_effect, _annotations(statement))):
                raise GgmlNdError("an annotation may not call anything")
            case ast.Pass() | ast.Expr(ast.Constant()) | ast.AnnAssign(value=None):
                pass
            case ast.Return(value):
                return Exit(statement, value and self.value(value))
            case ast.Break() | ast.Continue():
                return Exit(statement)
            case ast.Expr(value):
                self._expression(statement, value)
            case ast.Assign(targets, value):
                self._assign_all(statement, targets, self.value(value, targets[0]))
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign_all(statement, [target], self.value(value, target))
            case ast.AugAssign():
                self._update(statement)
            case ast.Assert(test):
                self._assert(test)
            case ast.Raise():
                raise RaisedError("the code raises here, with these sizes")
            case ast.If(test, body, orelse) if _only_raises(body) or _only_raises(orelse):
                self._guard(test, not _only_raises(body))
                return self.run(orelse if _only_raises(body) else body)
            case ast.If(test, body, []) if all(map(self._only_reports, body)) and has_no_effect(test):
                pass
            case ast.If(test, body, orelse):
                return self.run(body if state.decisions.decide(self.test(test)) else orelse)
            case ast.For(target, items, body, []):
                return self._loop(target, sequences.iterated(state, self.value(items)), body)
            case ast.With(items, body) if all(re.fullmatch(_HARMLESS_CONTEXTS, ast.unparse(item)) for item in items):
                return self.run(body)
            case ast.Try(body, _, [], []):  # where the body would raise, the printed code asserts
                return self.run(body)
            case ast.FunctionDef(name):
                self.scope.variables[name] = self.function(statement)
            case ast.Import() | ast.ImportFrom():
                self.scope.variables |= self.imported(statement)
            case ast.Delete(targets) if all(isinstance(target, ast.Name) for target in targets):
                for name in map(ast.unparse, targets):
                    self.scope.variables[name] = Unknown(name, name, change="del")
            case _:
                raise GgmlNdError("this kind of statement is not supported; docs/python.md lists those that are")
        return None

    def _loop(self, target: ast.expr, items: Iterator[Any], body: Sequence[ast.stmt]) -> Exit | None:
        for item in items:
            self.assign(target, item)
            left = self.run(body)
            if left is not None and not isinstance(left.statement, ast.Continue):
                return left if isinstance(left.statement, ast.Return) else None
        return None

    def _only_reports(self, statement: ast.stmt) -> bool:
        if not (isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call)):
            return False
        name = ast.unparse(call.func)
        is_report = any(name == word or (word.endswith(".") and name.startswith(word)) for word in _REPORTING_CALLS)
        return is_report and not self.is_defined_here(name) and all(map(has_no_effect, (*call.args, *call.keywords)))

    def _expression(self, statement: ast.stmt, node: ast.expr) -> None:
        if self._only_reports(statement):
            return
        match node:
            case ast.Call(function, [test, *rest], []) if ast.unparse(function) in _ASSERTING_CALLS:
                if not self.is_defined_here(ast.unparse(function)) and all(map(has_no_effect, rest)):
                    return self._assert(test)
            case ast.Call(ast.Attribute(ast.Name() | ast.Attribute() as owner, "append"), [item], []):
                if isinstance(items := self.value(owner), Unknown):  # a list of the caller's, which collects the result
                    self.given_values.append((statement, self.value(item)))
                    items.change = "append"
                    return None
                self.value(node)
                self.given_values.append((statement, items[-1]))
                return None
        value = self.value(node)
        if isinstance(value, Unknown) and "(" in value.text and isinstance(node, ast.Call):
            raise GgmlNdError(f"{ast.unparse(node.func)} may do anything; leave it out, or use its result")
        self.given_values.append((statement, value))

    def _assert(self, test: ast.expr) -> None:
        if self.state.selection.is_pasted and self.scope.is_open and has_no_effect(test):
            scope = Scope(self.scope.parent, self.scope.local_names, True, dict(self.scope.variables))
            self.late_asserts.append(LateAssert(test, scope, self.state.changes))
        else:
            self._guard(test, True)

    def _guard(self, test: ast.expr, wanted: bool) -> None:
        """One that is not about sizes, as on a type or a device, is passed over if reading it can change nothing."""
        if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And if wanted else ast.Or):
            for part in test.values:
                self._guard(part, wanted)
            return
        try:
            answer: Answer = self.test(test)
        except GgmlNdError as error:
            cause, unknowns = error.__cause__, self.state.unknowns
            needs_rank = isinstance(cause, ShapeNeededError) and not unknowns.hints.skip_rank_guards
            if needs_rank or isinstance(cause, TooLongError | RaisedError) or not has_no_effect(test):
                raise
            unknowns.note(f"not asserted: {ast.unparse(test if wanted else ast.UnaryOp(ast.Not(), test))}")
            return
        with self.state.located(test):
            self.state.decisions.require(answer if wanted else negated(answer))

    def _assign_all(self, statement: ast.stmt, targets: Sequence[ast.expr], value: Any) -> None:
        for target in targets:
            self.assign(target, value)
        self.given_values.append((statement, value))

    def _update(self, statement: ast.AugAssign) -> None:
        state, target = self.state, statement.target
        if not has_no_effect(target):
            raise GgmlNdError("the target of an augmented assignment may not call anything")
        old, operand = self.value(target), self.value(statement.value)
        new: Any
        if isinstance(old, list):
            state.changes += 1
            is_sum = isinstance(statement.op, ast.Add)
            old[:] = builtins.binary(state, old, statement.op, sequences.listed(state, operand) if is_sum else operand)
            new = old
        else:
            new = builtins.binary(state, old, statement.op, operand)
            is_slice = isinstance(target, ast.Subscript) and state.tensors.is_tensor(self.value(target.value))
            if state.tensors.is_tensor(old) and not is_slice:
                new = state.computing.overwrite(old, new)
        self._assign_all(statement, [target], new)

    def assign(self, target: ast.expr, value: Any) -> None:
        state, value = self.state, known(value)
        match target:
            case ast.Tuple(parts) | ast.List(parts):
                for part, item in zip(parts, self._unpack(value, parts)):
                    self.assign(part.value if isinstance(part, ast.Starred) else part, item)
            case ast.Name(name):
                self.scope.variables[name] = self._under_name(name, value)
            case ast.Attribute(owner, name):
                holder = self.value(owner)
                if not isinstance(holder, Unknown) or state.tensors.is_tensor(holder) or name in _ONLY_READ_BY_NAME:
                    raise GgmlNdError(f"assigning to .{name} of {described(holder)} is not supported")
                state.changes += 1
                holder.members[name] = self._under_name(ast.unparse(target), value)
            case ast.Subscript(owner, index):
                self._assign_item(self.value(owner), self.value(index), value)
            case _:
                raise GgmlNdError("this cannot be assigned to")

    def _assign_item(self, holder: Any, index: Any, value: Any) -> None:
        state = self.state
        state.changes += 1
        if isinstance(holder, dict) and isinstance(index, str):
            holder[index] = value
            return
        if not isinstance(holder, list):
            state.computing.write(holder, index, value)
            self.given_values.append((ast.Pass(), known(holder)))
            return
        where = sequences.position(state, index)
        try:
            holder[where] = sequences.listed(state, value) if isinstance(where, slice) else value
        except (IndexError, ValueError) as error:
            raise GgmlNdError(f"Python cannot do this: {error}") from None
        sequences.limited(holder)

    def _under_name(self, name: str, value: Any) -> Any:
        """In the chosen lines, NAME=VALUE also speaks of what is assigned to NAME."""
        unknowns = self.state.unknowns
        if not self.scope.is_open:
            return value
        if isinstance(value, Unknown) and not value.text.isidentifier() and not value.is_users:
            value.name, value.is_users = name.rpartition(".")[2], True
            unknowns.take_given(value, value.name, value.text.rpartition(".")[2])
        elif isinstance(value, Size) and name in unknowns.given and name not in unknowns.used:
            unknowns.used.add(name)
            given = unknowns.given[name]
            if not isinstance(given, int) or not unknowns.assumptions.equal(value, given):
                raise GgmlNdError(f"{name} is {value} here, but was given as {described(given)}")
            return given
        return value

    def _unpack(self, value: Any, targets: Sequence[ast.expr]) -> Sequence[Any]:
        state = self.state
        names = [target.id.strip("_") if isinstance(target, ast.Name) else "" for target in targets]
        stars = [index for index, target in enumerate(targets) if isinstance(target, ast.Starred)]
        if isinstance(value, ShapeOf) and value.tensor.shape is None and not stars:
            value = self._unpack_shape(value, names)
        elif isinstance(value, Unknown) and not stars and not state.tensors.is_tensor(value):
            value = [sequences.member(state, value, index) for index in range(len(targets))]
        elif state.tensors.is_tensor(value) and not stars and state.tensors.rank(value):
            shape = state.tensors.sizes(state.tensors.shape(value))
            if not isinstance(shape[0], int):  # the names say how many rows there are
                value = state.tensors.move("reshape", value, [len(targets), *shape[1:]], {}, None)
        items = sequences.listed(state, value)
        if len(stars) == 1 and len(items) >= len(targets) - 1:
            end = len(items) - (len(targets) - stars[0] - 1)
            return (*items[: stars[0]], items[stars[0] : end], *items[end:])
        if len(items) != len(targets) or stars:
            raise GgmlNdError(f"there are {len(items)} values for {len(targets)} names")
        return items

    def _unpack_shape(self, shape: ShapeOf, names: list[str]) -> Shape:
        unknowns = self.state.unknowns
        tensor, start, stop = shape.tensor, shape.part.start or 0, shape.part.stop
        if 0 <= start <= MAX_AXES and (stop is None or -MAX_AXES <= stop < 0):  # this tells the rank
            return unknowns.settle(tensor, [*[""] * start, *names, *[""] * -(stop or 0)], is_users=True)[shape.part]
        if (start < 0) != (stop is None or stop < 0) or (stop or 0) - start != len(names):
            return self.state.tensors.sizes(shape)
        return tuple(unknowns.extent(tensor, start + index, name) for index, name in enumerate(names))

    def is_defined_here(self, name: str) -> bool:
        """Whether the lines or their file define a function of that name, which then means what it says."""
        return "." not in name and isinstance(self.lookup(name), Callee)
