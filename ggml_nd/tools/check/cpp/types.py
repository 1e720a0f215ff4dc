"""C++ types, and what becomes of a value that is stored in one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.tools.check.cpp.arithmetic import numeric_named
from ggml_nd.tools.check.cpp.declarations import Alias, CppFunction, Namespace, Scope, Variable, type_path, variables_of
from ggml_nd.tools.check.cpp.machine import Machine, read
from ggml_nd.tools.check.cpp.syntax import Syntax, template_arguments
from ggml_nd.tools.check.cpp.values import Cell, Items, Null, StackFrame, Type, Unresolved
from ggml_nd.tools.check.terms import INT, TracedNumber

MAX_ITEMS = 10_000
_MAX_DEPTH = 20
_SEQUENCES = ("vector", "array", "initializer_list", "span")
_OWNERS = ("shared_ptr", "unique_ptr")


def type_of(m: Machine, variable: Variable, depth: int = 0) -> Type:
    type = named_type(m, variable.type, variable.scope, depth) if variable.type else Type()
    if variable.pointers:
        type = Type(record=type.record, is_pointer=True, is_tensor=variable.is_tensor and variable.pointers == 1)
    for extent in reversed(variable.extents):
        is_sized = extent is not None and variable.node.type == "declaration"
        type = Type(element=type, length=m.whole(m.value(extent)) if extent and is_sized else None, is_c_array=True)
    return type


def described_type(m: Machine, descriptor: Syntax, depth: int = 0) -> Type:
    """The type in a cast or a template's argument."""
    if descriptor.type != "type_descriptor":
        return named_type(m, descriptor, m.frame.function.scope, depth)
    return type_of(m, variables_of(descriptor, m.frame.function.scope)[0], depth)


def named_type(m: Machine, node: Syntax, scope: Scope, depth: int = 0) -> Type:
    if numeric := numeric_named(node.text):
        return Type(numeric)
    path, arguments = type_path(node), template_arguments(node)
    if depth > _MAX_DEPTH:
        raise GgmlNdError("this type nests too deep to check")
    if path[-1] in ("auto", "ggml_type", "ggml_tensor", "void"):
        return Type()
    if len(path) == 1 and isinstance((local := m.frame.variables.get(path[0])) and local.value, Type):
        return local.value  # type: ignore[no-any-return, union-attr]
    found = m.block.declarations.find(path, scope, node.start)
    for entity in sorted(found, key=lambda entity: not isinstance(entity, Namespace)):
        if isinstance(entity, Namespace):
            if entity.node.type != "enum_specifier":
                return Type(record=entity)
            return named_type(m, base, scope, depth + 1) if (base := entity.node.get("base")) else Type(INT)
        if isinstance(entity, Alias) and entity.variable.type is not node:
            return type_of(m, entity.variable, depth + 1)
    if arguments and path[-1] in _SEQUENCES:
        length = m.whole(constant(m, arguments[1])) if path[-1] == "array" and len(arguments) == 2 else None
        return Type(element=described_type(m, arguments[0], depth + 1), length=length)
    if arguments and path[-1] in ("pair", "tuple"):
        return Type(fields=tuple(described_type(m, argument, depth + 1) for argument in arguments))
    if arguments and path[-1] in _OWNERS:
        return Type(record=described_type(m, arguments[0], depth + 1).record, is_pointer=True)
    return Type(missing=node.text)


def constant(m: Machine, argument: Syntax) -> Any:
    """A template's argument. The grammar takes a name there for a type."""
    return m.value(argument["type"] if argument.type == "type_descriptor" else argument)


def stored(m: Machine, value: Any, type: Type) -> Any:
    if isinstance(value, Items) and type.numeric and len(value.cells) <= 1 and not value.is_view:
        value = read(value.cells[0]) if value.cells else TracedNumber(0)
    if isinstance(value, Unresolved):
        if type.numeric:
            return replace(value, casts=(*value.casts, type.numeric))
        return replace(value, type=type) if value.type == Type() else value
    if type.numeric:
        return m.convert(m.number(value) if type.numeric.bits > 1 else TracedNumber(int(m.truth(value))), type.numeric)
    if isinstance(value, TracedNumber):
        if type.missing:
            raise GgmlNdError(f"the type {type.missing} is not declared; -I adds a folder of headers")
        return Null() if type.is_pointer and value.value == 0 else value
    if not isinstance(value, Items):
        return value
    if type.is_pointer:
        return replace(value, is_view=True) if value.cells else Null()
    if type.element or type.fields or (type.record and value.type != type):
        return _filled(m, value, type)
    return value.copied()


def _filled(m: Machine, given: Items, type: Type) -> Items:
    values = [read(cell) for cell in given.cells]
    if type.record:
        return _record(m, type, values, given.names, is_zeroed=True)
    count = len(type.fields) or (len(values) if type.length is None else type.length)
    if given.names and not type.fields:
        raise GgmlNdError("this initializer does not fit its type")
    if not len(values) <= count <= MAX_ITEMS:
        raise GgmlNdError(f"cannot fill {count} places with {len(values)} values")
    types = type.fields or [type.element or Type()] * count
    values += [Items([])] * (count - len(values))
    cells = [Cell(stored(m, value, part), part) for value, part in zip(values, types)]
    return Items(cells, type, ("first", "second") if len(type.fields) == 2 else ())


def _record(m: Machine, type: Type, values: Sequence[Any], names: Sequence[str], is_zeroed: bool) -> Items:
    record = type.record
    assert record is not None
    special = (e for s in ("", "~") for e in m.block.declarations.members(record.path, s + record.path[-1], 0))
    is_plain = record.node.type != "union_specifier" and not any(isinstance(entity, CppFunction) for entity in special)
    words = tuple(member.word for member in record.members)
    if record.bases or not is_plain or len(values) > len(words) or set(names) - set(words):
        raise GgmlNdError(f"check makes only plain structs, without bases or constructors, and not {record.path[-1]}")
    given, result = dict(zip(names or words, values)), Items([], type, words)
    with m.within(frame_in(m, record.path, record.node.end, result)):
        for member in record.members:
            part = member_type(m, member)
            if member.word in given or member.initial or is_zeroed:
                value = given.get(member.word) or (m.value(member.initial) if member.initial else Items([]))
                result.cells.append(Cell(stored(m, value, part), part))
            else:
                result.cells.append(Cell(blank(m, part), part))
    return result


def member_type(m: Machine, member: Variable) -> Type:
    type = type_of(m, member)
    if member.is_reference or member.node.find("bitfield_clause"):
        raise GgmlNdError(f"the member {member.word} is a reference or a bit field, which check does not make")
    size = member.extents[0] if member.extents else None
    return replace(type, length=m.whole(m.value(size))) if size else type


def blank(m: Machine, type: Type) -> Items | None:
    """What a variable holds that has no initial value."""
    if type.is_pointer:
        return None
    if type.record:
        return _record(m, type, (), (), is_zeroed=False)
    if type.element and 0 <= (type.length or 0) <= MAX_ITEMS and type.element.length is None:
        return Items([Cell(blank(m, type.element), type.element) for _ in range(type.length or 0)], type)
    return _filled(m, Items([]), type) if type.fields else None


def frame_in(m: Machine, scope: Scope, position: int, this: Unresolved | Items | None = None) -> StackFrame:
    """For an initial value that is written outside any function."""
    return StackFrame(replace(m.frame.function, scope=scope), this=this, position=position, site=m.frame.site)
