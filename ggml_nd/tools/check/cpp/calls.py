"""Calls: of the file's own functions, of ggml, of what only logs, and of what is not known."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.tools.check.cpp import ggml, library
from ggml_nd.tools.check.cpp.declarations import CppFunction, Variable
from ggml_nd.tools.check.cpp.expressions import cast, owner_of
from ggml_nd.tools.check.cpp.ignored_calls import ABORTS, functions_named
from ggml_nd.tools.check.cpp.machine import FlagError, Machine, UnnamedError, read, unknown_call
from ggml_nd.tools.check.cpp.syntax import Syntax, path_of, template_arguments, written_names
from ggml_nd.tools.check.cpp.types import constant, described_type, frame_in, stored, type_of
from ggml_nd.tools.check.cpp.values import Cell, Items, Lambda, Null, StackFrame, Text, Type, Unresolved
from ggml_nd.tools.check.tensors import TracedTensor, WouldAbortError
from ggml_nd.tools.check.terms import INT, TracedNumber

_NAMING = ("ggml_set_name", "ggml_format_name")
_ASSERTIONS = ("GGML_ASSERT", "assert")
_CASTS = ("static_cast", "const_cast")


class Returned(Exception):
    pass


@lru_cache(maxsize=4096)
def _has_no_order(arguments: Syntax) -> bool:
    """C++ may compute arguments in any order, which matters if one changes what another reads."""
    return any(
        re.search(rf"\b{re.escape(name)}\b", other.text)
        for part in arguments.parts
        for name in written_names(part)
        for other in arguments.parts
        if other is not part
    )


def assume(m: Machine, test: Syntax, wanted: bool) -> None:
    """An assertion. A part of one that is about values from outside, which nothing else uses, is taken to hold."""
    while test.type in ("parenthesized_expression", "condition_clause") and len(test.parts) == 1:
        test = test.parts[0]
    if test.type == "binary_expression" and test["operator"].text == ("&&" if wanted else "||"):
        assume(m, test["left"], wanted)
        return assume(m, test["right"], wanted)
    decisions = m.outcome.decisions
    first = len(decisions)
    with suppress(*(() if written_names(test) else (UnnamedError, FlagError))):
        if m.truth(m.value(test)) != wanted:
            raise WouldAbortError("this assertion fails", is_deliberate=True)
    decisions[first:] = [d._replace(kind="check") if d.kind == "branch" else d for d in decisions[first:]]


def call(m: Machine, node: Syntax) -> Any:
    function, arguments = node["function"], node["arguments"].parts
    if _has_no_order(node["arguments"]):
        raise GgmlNdError("one argument changes what another reads, and C++ leaves their order open")
    while function.type == "parenthesized_expression" and len(function.parts) == 1:
        function = function.parts[0]
    if function.type == "field_expression":
        return _method(m, node, function)
    name = "::".join(filter(None, path_of(function)))
    if name in _NAMING and arguments and not any(map(written_names, arguments[1:])):
        return m.value(arguments[0])
    if (local := _lambda_called(m, function)) is not None:
        return invoke(m, node, local.function, [m.run(part) for part in arguments], m.frame.this, local)
    helpers = functions_named(m, function)
    if any(helper.body for helper in helpers) and not name.startswith("ggml_nd_"):
        return _helper(m, node, helpers, m.frame.this)
    if ggml.is_known(name):
        return ggml.call_ggml(m, node, name, arguments)
    if name in _ASSERTIONS and len(arguments) == 1:
        return assume(m, arguments[0], True)
    if name in ABORTS:
        raise WouldAbortError("it gives up here", is_deliberate=True)
    if not helpers and library.is_known(name):
        return library.call_library(m, function, name, arguments)
    templates = template_arguments(function)
    is_cast = name in _CASTS and len(templates) == len(arguments) == 1
    type = described_type(m, templates[0] if is_cast else function)
    if is_cast or not (helpers or type.missing):
        return constructed(m, type, [m.value(part) for part in arguments])
    return _unknown(m, node, name, helpers)


def constructed(m: Machine, type: Type, values: Sequence[Any]) -> Any:
    """`T(values)`."""
    if type.element and type.length is None and values and not isinstance(values[0], Items):
        return library.sized(m, type, values)
    return cast(m, values[0] if len(values) == 1 else Items([Cell(value) for value in values]), type)


def _lambda_called(m: Machine, function: Syntax) -> Lambda | None:
    is_variable = function.text in m.frame.variables or (m.frame.sees_above and function.text in m.block.above)
    if function.type != "lambda_expression" and not is_variable:
        return None
    if not isinstance(value := m.value(function), Lambda):
        raise unknown_call(function)
    return value


def _method(m: Machine, node: Syntax, function: Syntax) -> Any:
    owner, name, arguments = owner_of(m, function), path_of(function["field"])[-1], node["arguments"].parts
    if isinstance(owner, Items) and owner.type.record is None:
        return library.call_method(m, owner, name, [m.value(part) for part in arguments], function["argument"].text)
    if owner is not None and not isinstance(owner, Unresolved | Items):
        raise unknown_call(function)
    record = owner.type.record if owner else None
    scope = record.path if record else m.frame.function.scope if owner is None else None
    members = m.block.declarations.members(scope, name, node.start) if scope else []
    methods = [entity for entity in members if isinstance(entity, CppFunction)]
    bodies = [method.body for method in methods if method.body]
    takes_tensors = any(parameter.is_tensor for method in methods for parameter in method.parameters)
    path = f"{owner.path}.{name}" if isinstance(owner, Unresolved) else name
    is_simple = all(len(body.parts) == 1 and "[" not in body.text for body in bodies)
    if bodies and (not isinstance(owner, Unresolved) or takes_tensors or is_simple):
        if not takes_tensors and m.outside.given(Unresolved(path)) is not None:
            return _unknown(m, node, path, methods)
        value = _helper(m, node, methods, owner)
        return value.held_by(name) if isinstance(value, Unresolved) else value
    if isinstance(owner, Unresolved) and name == "get" and not arguments:
        return owner
    if isinstance(owner, Unresolved) and name in ("push_back", "emplace_back") and len(arguments) == 1:
        return m.note(m.value(arguments[0]), function["argument"].text)
    return _unknown(m, node, path, methods)


def _unknown(m: Machine, node: Syntax, path: str, declared: Sequence[CppFunction]) -> Unresolved:
    """A call that is given nothing of ours gives a value from outside. It is refused only once that is misused."""
    function = node["function"]
    if node.parent is not None and node.parent.type == "expression_statement":
        raise unknown_call(function)
    texts, is_getter = [], not path.startswith("ggml_")
    for part in node["arguments"].parts:
        result = m.run(part)
        value = read(result) if isinstance(result, Cell) else result
        if isinstance(value, Unresolved) and not m.outside.is_input(value):
            is_getter &= (
                m.outside.given(value) is None and not value.type.is_tensor and function.type == "field_expression"
            )
        elif isinstance(value, TracedNumber) and not isinstance(result, Cell):
            is_getter &= value.term is None and function.type == "field_expression"
        elif not isinstance(value, Text | Null):
            raise unknown_call(function)
        texts.append(value.path if isinstance(value, Unresolved) else part.text)
    if path.startswith("ggml_") and not m.outside.has_chosen_inputs:
        raise unknown_call(function)
    type = type_of(m, declared[0].head) if declared else Type()
    return Unresolved(f"{path}({', '.join(texts)})", type, call=function, is_getter=is_getter)


def _fit(m: Machine, function: CppFunction, values: Sequence[Any]) -> tuple[int, ...] | None:
    """For each argument, 0 if it has its parameter's type and 1 if it can be converted. None if one cannot."""
    ranks = []
    with m.within(frame_in(m, function.scope, function.head.node.start)):
        for parameter, value in zip(function.parameters, values):
            type = type_of(m, parameter)
            given = (
                value.type
                if isinstance(value, Unresolved)
                else Type(value.type)
                if isinstance(value, TracedNumber)
                else None
            )
            if isinstance(value, Unresolved) and value.casts:
                given = Type(value.casts[-1])
            if given and given.numeric:
                if not (type.numeric or type.missing or type == Type()):
                    return None
                is_same = type.numeric in (given.numeric, None) or (given.numeric.bits < 32 and type.numeric == INT)
                ranks.append(0 if is_same else 1)
                continue
            is_tensor = isinstance(value, TracedTensor) or bool(given and given.is_tensor)
            if (is_tensor and (type.numeric or type.element)) or (isinstance(value, Items) and type.is_tensor):
                return None
            if given and given.record and type.record != given.record and parameter.pointers and not given.record.bases:
                return None
            ranks.append(0)
    return tuple(ranks)


def _overload(m: Machine, node: Syntax, declared: Sequence[CppFunction], values: Sequence[Any]) -> CppFunction:
    """With the default arguments of its prototype."""
    merged: list[CppFunction] = []
    for function in declared:
        twins = [other for other in declared if (other.scope, other.signature) == (function.scope, function.signature)]
        if function.body or (function is twins[0] and not any(twin.body for twin in twins)):
            function = replace(function)
            for index, parameter in enumerate(function.parameters):
                initial = next(filter(None, (twin.parameters[index].initial for twin in twins)), None)
                function.parameters[index] = replace(parameter, initial=initial)
            if all(p.initial for p in function.parameters[len(values) :]) and len(values) <= len(function.parameters):
                merged.append(function)
    if len(merged) > 1:
        fits = {function: fit for function in merged if (fit := _fit(m, function, values)) is not None}
        merged = [
            f for f, fit in fits.items() if all(min(a, b) == a for other in fits.values() for a, b in zip(fit, other))
        ]
    name = node["function"].text
    if len(merged) != 1:
        raise GgmlNdError(
            f"cannot tell which {name} this calls" if declared[1:] else f"these arguments do not fit {name}"
        )
    if merged[0].body is None:
        raise unknown_call(node["function"])
    if any(
        "virtual" in function.head.qualifiers or "override" in function.head.node.text[:300].partition("{")[0]
        for function in declared
    ):
        word = merged[0].head.word
        if "::" not in name and len({f.scope for f in m.block.declarations.functions if f.head.word == word}) > 1:
            raise GgmlNdError(f"{name} is virtual, so this may call one of several")
    return merged[0]


def _helper(m: Machine, node: Syntax, declared: Sequence[CppFunction], this: Unresolved | Items | None) -> Any:
    arguments = [m.run(part) for part in node["arguments"].parts]
    if (
        len(declared) == 1
        and not declared[0].head.qualifiers & {"virtual"}
        and "override" not in declared[0].head.node.text
    ):
        return invoke(m, node, declared[0], arguments, this)
    values = [argument.value if isinstance(argument, Cell) else argument for argument in arguments]
    return invoke(m, node, _overload(m, node, declared, values), arguments, this)


def bound(m: Machine, variable: Variable, argument: Any) -> Cell:
    """The cell of a parameter or a variable that is given `argument`, which may be a cell itself."""
    type = type_of(m, variable)
    value = argument.value if isinstance(argument, Cell) else argument
    is_converted = isinstance(value, TracedNumber) and type.numeric not in (None, value.type) and variable.is_constant
    if variable.is_reference and isinstance(argument, Cell) and not is_converted:
        return argument
    value = read(argument) if isinstance(argument, Cell) else argument
    if value is None:
        raise GgmlNdError("this gives no value")
    if isinstance(value, Items) and variable.extents and variable.node.type.endswith("parameter_declaration"):
        return Cell(replace(value, is_view=True))
    if isinstance(value, Items) and value.type.is_c_array and type == Type():
        return Cell(replace(value, is_view=True))
    return Cell(stored(m, value, type), type)


def invoke(
    m: Machine,
    node: Syntax,
    function: CppFunction,
    arguments: Sequence[Any],
    this: Unresolved | Items | None,
    closure: Lambda | None = None,
) -> Any:
    body, parameters = function.body, function.parameters
    assert body is not None
    if body.fault:
        raise body.fault
    if len(arguments) > len(parameters) or not all(parameter.initial for parameter in parameters[len(arguments) :]):
        raise GgmlNdError(f"these arguments do not fit {node['function'].text}")
    variables = closure.variables.new_child() if closure else ChainMap[str, Cell]()
    templates = template_arguments(node["function"].get("field") or node["function"])
    for index, template in enumerate(function.templates):
        if template.type is None:
            type = described_type(m, templates[index]) if index < len(templates) else Type()
            variables[template.node.parts[0].text if template.node.parts else ""] = Cell(type)
        elif index < len(templates) or template.initial:
            value = constant(m, templates[index] if index < len(templates) else template.initial)  # type: ignore[arg-type]
            variables[template.word] = bound(m, template, value)
        else:
            raise GgmlNdError(f"cannot tell the template argument {template.word}")
    frame = StackFrame(function, variables, this, body.start, site=(*m.frame.site, node.start))
    if closure and closure.sees_above:
        frame.sees_above, frame.position = True, m.top.position
    m.outcome.ran.add(body)
    with m.within(frame):
        for index, parameter in enumerate(parameters):
            argument = arguments[index] if index < len(arguments) else m.value(parameter.initial)  # type: ignore[arg-type]
            variables[parameter.word] = bound(m, parameter, argument)
        result = returned_by(m, function)
    for argument, part in zip(arguments, node["arguments"].parts):
        if isinstance(argument, Items) and argument.is_view and part.text.startswith("&"):
            argument = argument.cells[0] if argument.cells else None
        if isinstance(argument, Cell) and isinstance(argument.value, TracedTensor) and argument.value not in m.named:
            m.note(argument.value, part.text.lstrip("& "))  # it was set through a reference
    m.note(result, "")
    return result


def returned_by(m: Machine, function: CppFunction) -> Any:
    assert function.body is not None
    try:
        m.run(function.body)
    except Returned as returned:
        return None if returned.args[0] is None else _result(m, function.head, returned.args[0])
    return None


def _result(m: Machine, head: Variable, value: Any) -> Any:
    trailing = head.parameters and head.parameters.parent and head.parameters.parent.find("trailing_return_type")
    if trailing and head.node.type == "function_definition":
        return stored(m, read(value) if isinstance(value, Cell) else value, described_type(m, trailing.parts[0]))
    cell = bound(m, head, value)
    return cell if cell is value else cell.value
