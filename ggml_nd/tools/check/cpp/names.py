"""The cell that a name stands for: a local variable, one above the checked lines, a member or a global."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.dtypes import dtype_of
from ggml_nd.tools.check.cpp.block import Definition
from ggml_nd.tools.check.cpp.declarations import Namespace, Scope, Variable
from ggml_nd.tools.check.cpp.machine import Machine, RunOutcome, UnnamedError
from ggml_nd.tools.check.cpp.preprocessor import MAIN
from ggml_nd.tools.check.cpp.syntax import PlacedError, Syntax, path_of
from ggml_nd.tools.check.cpp.types import frame_in, stored, type_of
from ggml_nd.tools.check.cpp.values import Cell, Items, Lambda, StackFrame, Type, Unresolved
from ggml_nd.tools.check.tensors import WouldAbortError
from ggml_nd.tools.check.terms import INT, TracedNumber


def lookup(m: Machine, node: Syntax) -> Any:
    frame, name = m.frame, node.text
    if (cell := frame.variables.get(name)) is not None:
        return cell
    if frame.sees_above and (earlier := [d for d in m.block.above.get(name, ()) if d.position < frame.position]):
        return _above(m, name, earlier)
    if name.startswith("GGML_TYPE_"):
        return dtype_of(name)
    return _declared(m, path_of(node), frame.function.scope, frame.position or node.start, frame.this)


def member(m: Machine, owner: Unresolved | Items | None, name: str) -> Any:
    """`owner` is None for the object whose method is checked."""
    if isinstance(owner, Items):
        if name not in owner.names[: len(owner.cells)]:
            raise GgmlNdError(f"the field {name} is not supported")
        return owner.cells[owner.names.index(name)]
    record = owner.type.record if owner else None
    scope = record.path if record else m.block.function.scope if owner is None else None
    found = m.block.declarations.members(scope, name, 0) if scope else []
    variable = next((entity for entity in found if isinstance(entity, Variable)), None)
    if variable is not None and (
        owner is None or variable.node.type == "enumerator" or "static" in variable.qualifiers
    ):
        return _global(m, variable, name)
    type = type_of(m, variable) if variable else Type()
    if owner is None:
        return outside_cell(m, Unresolved(name))
    unknown = Unresolved(f"{owner.path}.{name}", type, call=owner.call, is_getter=owner.is_getter)
    is_flag = variable and variable.initial and variable.initial.type in ("true", "false")
    return outside_cell(m, with_default(m, unknown, variable.initial) if variable and is_flag else unknown)


def outside_cell(m: Machine, unknown: Unresolved) -> Cell:
    """A field cannot be given a number, since a copy of its object would seem to change too."""
    return m.cells.setdefault(unknown.path, Cell(unknown, unknown.type, bool(re.search(r"[.\[]", unknown.path))))


def _declared(m: Machine, path: Scope, scope: Scope, position: int, this: Unresolved | Items | None) -> Any:
    variables = [e for e in m.block.declarations.find(path, scope, position) if isinstance(e, Variable)]
    if not variables:
        return outside_cell(m, Unresolved(".".join(filter(None, path))))
    defined = [variable for variable in variables if variable.initial] or variables
    if len({variable.scope for variable in defined}) > 1 or (len(defined) > 1 and defined[0].initial):
        raise GgmlNdError(f"{path[-1]} is defined more than once")
    variable = defined[0]
    if this is not None and variable.node.type == "field_declaration" and "static" not in variable.qualifiers:
        return member(m, this, path[-1])
    return _global(m, variable, path[-1])


def _global(m: Machine, variable: Variable, name: str) -> Cell:
    """Also a member of the object whose method is checked."""
    key = "::".join((*variable.scope, name))
    if key not in m.cells:
        m.cells[key] = Cell()  # so that a value that needs itself is an error
        try:
            with m.within(frame_in(m, variable.scope, variable.node.start)):
                m.cells[key] = _initial(m, variable, name)
        except (UnnamedError, GgmlNdError):
            del m.cells[key]
            raise
    return m.cells[key]


def _initial(m: Machine, variable: Variable, name: str) -> Cell:
    if variable.node.type == "enumerator":
        start = m.number(m.value(variable.initial)) if variable.initial else TracedNumber(0)
        return Cell((start + variable.after).typed(INT), is_fixed=True)
    type = type_of(m, variable)
    unknown = Unresolved(name, type)
    is_member = variable.node.type == "field_declaration" and "static" not in variable.qualifiers
    if variable.initial is None or type.is_pointer or (type.record and not variable.is_constant):
        return Cell(unknown, type)
    is_constant = variable.is_constant and not is_member
    if not is_constant and m.outside.given(unknown) is not None:
        return Cell(unknown, type)
    # A header's class may be set up in a file that we do not see.
    if is_constant or (variable.node.file == MAIN and not m.block.declarations.is_ever_set(variable)):
        value = stored(m, _unwrapped(m, variable.initial), type)
        if isinstance(value, TracedNumber) and not is_constant:
            m.outcome.defaults[name] = value
        return Cell(_noted(m, unknown, value), type)
    return Cell(with_default(m, unknown, variable.initial), type)


def _noted(m: Machine, unknown: Unresolved, value: Any) -> Any:
    if not isinstance(value, TracedNumber) or value.term is not None or value.type.is_float or value.value < 2:
        return value
    m.outcome.constants[unknown.path] = value.value
    return replace(unknown, default=value) if m.outside.frees_constants else value


def _unwrapped(m: Machine, initial: Syntax) -> Any:
    return m.value(initial.parts[0] if initial.type == "argument_list" and len(initial.parts) == 1 else initial)


def with_default(m: Machine, unknown: Unresolved, initial: Syntax | None) -> Unresolved:
    if initial is not None and initial.type in ("null", "nullptr"):
        return replace(unknown, default=TracedNumber(0))
    if initial is None or unknown.type.numeric is None:
        return unknown
    value = _without_guesses(m, initial, unknown.type)
    is_plain = isinstance(value, TracedNumber) and value.term is None and not value.type.is_float
    return replace(unknown, default=value) if is_plain else unknown


def _without_guesses(m: Machine, initial: Syntax, type: Type) -> Any:
    """None if the value depends on a name that has no stated meaning."""
    may_guess, m.may_guess = m.may_guess, False
    try:
        return _tried(m, initial, type)
    except UnnamedError:
        return None
    finally:
        m.may_guess = may_guess


def _tried(m: Machine, initial: Syntax, type: Type) -> Any:
    """None if it cannot be computed. Code above the checked lines is not judged."""
    decided = len(m.outcome.decisions)
    try:
        return stored(m, _unwrapped(m, initial), type) if initial.fault is None else None
    except (PlacedError, WouldAbortError):
        del m.outcome.decisions[decided:]
        m.outcome.failure = None
        return None


def _above(m: Machine, name: str, earlier: list[Definition]) -> Cell:
    definition = earlier[-1]
    is_current = definition is m.block.above[name][-1]
    # The lines may change a variable, and the definitions above them must not see that.
    key = f"above {name}" if is_current and m.frame.position > m.block.statements[0].start else definition
    if key not in m.cells:
        with m.within(StackFrame(m.block.function, position=definition.position, sees_above=True)):
            type = type_of(m, definition.variable)
            unknown = Unresolved(name if is_current else f"{name}@{definition.variable.node.line}", type)
            was_above, m.is_above = m.is_above, True
            try:
                m.cells[key] = Cell(_followed(m, definition.variable, unknown), type)
            finally:
                m.is_above = was_above
    return m.cells[key]


def _followed(m: Machine, variable: Variable, unknown: Unresolved) -> Any:
    """The value that a variable has when the checked lines begin. A tensor is taken as it comes."""
    initial, type = variable.initial, unknown.type
    if variable.node.type == "optional_parameter_declaration" and variable.node.get("default_value"):
        is_untouched = len(m.block.above[variable.word]) == 1
        unknown = with_default(m, unknown, variable.node["default_value"]) if is_untouched else unknown
    if initial is None or type.is_tensor or m.outside.is_stated(unknown.name) or unknown.path in m.outside.freed:
        return unknown
    # A size of the spec's stands in for a definition that would need guesses.
    outcome, cells = m.outcome, set(m.cells)
    m.outcome = RunOutcome(steps=outcome.steps)
    try:
        value = (_tried if m.outside.given(unknown) is None else _without_guesses)(m, initial, type)
    finally:
        aside, m.outcome, outcome.steps = m.outcome, outcome, m.outcome.steps
    if _is_usable(value, type.numeric is not None or variable.is_reference):
        outcome.add(aside)
        return value.held_by(unknown.name) if isinstance(value, Unresolved) else _noted(m, unknown, value)
    # What was computed on the way is forgotten, with the branches that it took.
    m.cells = {key: cell for key, cell in m.cells.items() if key in cells or isinstance(cell.value, Unresolved)}
    return replace(unknown, type=_known(type, value.type)) if isinstance(value, Unresolved) else unknown


def _is_usable(value: Any, is_size_or_object: bool) -> bool:
    if isinstance(value, Unresolved):
        return is_size_or_object and (value.call is None or value.is_getter) and "@" not in value.path
    if isinstance(value, Items):
        return bool(value.cells) and all(
            isinstance(cell.value, TracedNumber) or cell.type.numeric for cell in value.cells
        )
    return isinstance(value, TracedNumber | Lambda)


def _known(declared: Type, inferred: Type) -> Type:
    return declared if declared.record or not isinstance(inferred.record, Namespace) else inferred
