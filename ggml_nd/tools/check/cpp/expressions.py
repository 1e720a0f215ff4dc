"""C++ expressions, other than calls."""

from __future__ import annotations

import functools
import operator
import re
from collections import ChainMap
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.dtypes import DType
from ggml_nd.tools.check.cpp import arithmetic, names
from ggml_nd.tools.check.cpp.declarations import CppFunction, variables_of
from ggml_nd.tools.check.cpp.machine import Handler, Machine, UnnamedError, read
from ggml_nd.tools.check.cpp.syntax import Syntax, path_of, template_arguments
from ggml_nd.tools.check.cpp.types import described_type, stored, type_of
from ggml_nd.tools.check.cpp.values import Cell, Items, Lambda, Null, Text, Type, Unresolved
from ggml_nd.tools.check.tensors import TracedTensor, WouldAbortError
from ggml_nd.tools.check.terms import BOOL, INT, INT64, SIZE_T, Numeric, TracedNumber

_WORDS = {"and": "&&", "or": "||", "not": "!", "not_eq": "!="}
_GGML_SIZES = {"ggml_fp16_t": 2, "ggml_bf16_t": 2}


def boolean(truth: bool) -> TracedNumber:
    return TracedNumber(int(truth), None, BOOL)


def _sign(node: Syntax) -> str:
    text = node["operator"].text
    return _WORDS.get(text, text)


def _unary(m: Machine, node: Syntax) -> TracedNumber:
    value = m.value(node["argument"])
    return boolean(not m.truth(value)) if _sign(node) == "!" else arithmetic.unary(_sign(node), m.number(value), m.hint)


def _binary(m: Machine, node: Syntax) -> Any:
    sign = _sign(node)
    if sign in ("&&", "||"):
        first = m.truth(m.value(node["left"]))
        return boolean(first if first == (sign == "||") else m.truth(m.value(node["right"])))
    return combined(m, sign, m.value(node["left"]), m.value(node["right"]))


def combined(m: Machine, sign: str, a: Any, b: Any) -> Any:
    if sign in ("==", "!=") and not (isinstance(a, TracedNumber) and isinstance(b, TracedNumber)):
        if isinstance(a, Null) or isinstance(b, Null):
            return boolean((m.truth(a) == m.truth(b)) == (sign == "=="))
        if isinstance(a, DType) and isinstance(b, DType):
            return boolean((operator.eq if sign == "==" else operator.ne)(a, b))
    if sign in arithmetic.COMPARISONS:
        return boolean(m.decide(arithmetic.compare(sign, m.number(a), m.number(b), m.hint)))
    if sign == "+" and isinstance(a, Items) and 0 <= (skipped := m.whole(b)) <= len(a.cells):
        return Items(a.cells[skipped:], is_view=True)
    return arithmetic.binary(sign, m.number(a), m.number(b), m.hint)


def assign(m: Machine, target: Any, value: Any, name: str) -> Cell:
    if isinstance(target, Items) and target.is_view and isinstance(value, Items):  # std::tie
        words = [*re.findall(r"[(,]\s*([^,()]*)", name), *[""] * len(target.cells)]
        for cell, part, word in zip(target.cells, value.copied().cells, words):
            assign(m, cell, read(part), word)
        return Cell(value)
    if not isinstance(target, Cell) or (target.is_fixed and not isinstance(value, TracedTensor)):
        raise GgmlNdError("only a variable can be assigned to, not a field of a tensor or of an object from outside")
    type = target.type
    if type == Type() and isinstance(target.value, TracedNumber):  # declared as auto
        type = Type(target.value.type)
    value = stored(m, value, type)
    if isinstance(target.value, Items) and isinstance(value, Items) and not (target.value.is_view or value.is_view):
        value = stored(m, value, target.value.type)
        for cell, new in zip(target.value.cells, value.cells):  # references to its parts stay good
            cell.value = new.value
        value.cells[: len(target.value.cells)] = target.value.cells[: len(value.cells)]
    if isinstance(old := target.value, TracedTensor) and old is not value and m.named.get(old) == name:
        m.dropped.add(old)
    target.value = value
    m.note(value, name)
    return target


def _assignment(m: Machine, node: Syntax) -> Cell:
    sign, value = _sign(node), m.value(node["right"])
    target = m.run(node["left"])
    if sign != "=":
        value = combined(m, sign[:-1], read(target) if isinstance(target, Cell) else target, value)
    return assign(m, target, value, node["left"].text)


def _update(m: Machine, node: Syntax) -> Any:
    target = m.run(node["argument"])
    before = m.number(read(target) if isinstance(target, Cell) else target)
    assign(m, target, combined(m, _sign(node)[0], before, TracedNumber(1, None, INT)), "")
    return target if node["operator"].start < node["argument"].start else before


def _conditional(m: Machine, node: Syntax) -> Any:
    is_first = m.truth(m.value(node["condition"]))
    chosen, other = (node["consequence"], node["alternative"])[:: 1 if is_first else -1]
    result = m.run(chosen)
    value = result.value if isinstance(result, Cell) else result
    if (
        isinstance(value, TracedNumber)
        and (type := arithmetic.common_type(value.type, _type_at(m, other))) != value.type
    ):
        return m.convert(value, type)
    return result


def _type_at(m: Machine, node: Syntax) -> Numeric:
    """The type of arithmetic that is not run. What nothing declares is taken for an int."""
    parts = node.parts
    if node.type == "number_literal":
        return arithmetic.literal(node.text).type
    if node.type == "cast_expression":
        return described_type(m, node["type"]).numeric or INT
    if node.type == "sizeof_expression":
        return SIZE_T
    if node.type == "subscript_expression" and node["argument"].text.endswith(("->ne", "->nb")):
        return INT64 if node["argument"].text.endswith("e") else SIZE_T
    if re.fullmatch(r"[^\W\d](\w|::|\.|->|\[\d+])*", node.text):  # reading it changes nothing
        with suppress(GgmlNdError, UnnamedError):
            value = m.value(node)
            if isinstance(value, Unresolved):
                return value.casts[-1] if value.casts else value.type.numeric or INT
            return m.number(value).type
        return INT
    if node.type == "call_expression":
        function, parts = node["function"], node["arguments"].parts
        name, templates = "::".join(path_of(function)), template_arguments(function)
        helpers = m.block.declarations.find(path_of(function), m.frame.function.scope, node.start)
        if heads := [helper.head for helper in helpers if isinstance(helper, CppFunction)]:
            return type_of(m, heads[0]).numeric or INT
        if arithmetic.is_math(name):
            return arithmetic.math_type(name, [_type_at(m, part) for part in parts])
        if named := described_type(m, templates[0] if templates else function).numeric:
            return named
    elif node.type == "conditional_expression":
        parts = parts[1:]
    elif node.type in ("binary_expression", "unary_expression"):
        is_test = _sign(node) in (*arithmetic.COMPARISONS, "&&", "||", "!")
        parts = [] if is_test else parts[:1] if _sign(node) in ("<<", ">>") else parts
    elif node.type != "parenthesized_expression":
        parts = []
    return functools.reduce(arithmetic.common_type, (_type_at(m, part) for part in parts), INT)


def owner_of(m: Machine, node: Syntax) -> Any:
    """What is left of the dot or the arrow."""
    if node["argument"].type == "this":
        return m.frame.this
    owner = m.value(node["argument"])
    if isinstance(owner, Items) and owner.is_view and _sign(node) == "->":
        return read(owner.cells[0]) if owner.cells else Null()
    return owner


def _field(m: Machine, node: Syntax) -> Any:
    owner, name = owner_of(m, node), node["field"].text
    may_be_tensor = isinstance(owner, Unresolved) and (
        name in ("ne", "nb", "view_offs") or (name == "type" and _sign(node) == "->" and not owner.type.record)
    )
    if (may_be_tensor or isinstance(owner, TracedTensor | Null)) and (
        x := m.tensor(owner, needs_values=False)
    ) is not None:
        if name == "type":
            return x.dtype
        if name == "view_offs":
            return x.offset.typed(SIZE_T)
        if name not in ("ne", "nb"):
            raise GgmlNdError(f"a tensor's {name} is not supported")
        sizes, type = (x.ne, INT64) if name == "ne" else (x.nb, SIZE_T)
        return Items([Cell(size.typed(type), is_fixed=True) for size in sizes], is_view=True)
    if owner is not None and not isinstance(owner, Unresolved | Items):
        raise GgmlNdError(f"the field {name} is not supported")
    return names.member(m, owner, name)


def _subscript(m: Machine, node: Syntax) -> Any:
    indices = node["indices"].parts
    if len(indices) != 1:
        raise GgmlNdError("expected one index between the brackets")
    return item(m, m.value(node["argument"]), m.value(indices[0]))


def item(m: Machine, owner: Any, index: Any) -> Cell:
    if isinstance(owner, Unresolved):
        is_open = isinstance(index, Unresolved) and m.outside.given(index) is None
        path = f"{owner.path}[{index.path if is_open else m.whole(index)}]"
        type = owner.type.element or Type(record=owner.type.record)
        return names.outside_cell(m, Unresolved(path, type, call=owner.call, is_getter=owner.is_getter))
    if not isinstance(owner, Items):
        raise GgmlNdError("only an array can be indexed")
    if not 0 <= (place := m.whole(index)) < len(owner.cells):
        raise WouldAbortError(f"index {place} is outside an array of {len(owner.cells)}")
    return owner.cells[place]


def _pointer(m: Machine, node: Syntax) -> Any:
    argument = node["argument"]
    if _sign(node) == "*":
        pointer = m.value(argument)
        is_object = isinstance(pointer, Unresolved) and pointer.type.record
        return (
            replace(pointer, type=Type(record=pointer.type.record)) if is_object else item(m, pointer, TracedNumber(0))
        )
    if argument.type == "subscript_expression" and len(argument["indices"].parts) == 1:
        return combined(m, "+", m.value(argument["argument"]), m.value(argument["indices"].parts[0]))
    if not isinstance(cell := m.run(argument), Cell):
        raise GgmlNdError("only a variable has an address")
    return Items([cell], is_view=True)


def cast(m: Machine, value: Any, type: Type) -> Any:
    if type.is_pointer and isinstance(value, Items) and value.is_view:
        raise GgmlNdError("a pointer cannot be cast")
    return stored(m, value, type)


def _cast(m: Machine, node: Syntax) -> Any:
    if node["type"].text == "void":
        m.run(node["value"])
        return None
    return cast(m, m.value(node["value"]), described_type(m, node["type"]))


def _sizeof(m: Machine, node: Syntax) -> TracedNumber:
    operand = node.get("type") or node["value"]
    while operand.type == "parenthesized_expression" and operand.parts:
        operand = operand.parts[0]
    is_type = operand.type == "type_descriptor" or operand.text not in m.frame.variables
    type = described_type(m, operand) if is_type else m.frame.variables[operand.text].type
    if operand.text in _GGML_SIZES or type.numeric:
        return TracedNumber(_GGML_SIZES.get(operand.text) or max(type.numeric.bits // 8, 1), None, SIZE_T)  # type: ignore[union-attr]
    raise GgmlNdError("sizeof is supported only for the types of numbers")


def _initializer(m: Machine, node: Syntax) -> Items:
    pairs = [part for part in node.parts if part.type == "initializer_pair"]
    if pairs and len(pairs) != len(node.parts):
        raise GgmlNdError("name all the fields here, or none")
    values = [m.value(part["value"] if pairs else part) for part in node.parts]
    words = tuple("".join(part.text for part in pair.all("designator")).lstrip(".") for pair in pairs)
    return Items([Cell(value) for value in values], names=words).copied()


def _lambda(m: Machine, node: Syntax) -> Lambda:
    captures = [part.strip() for part in node["captures"].text.strip("[]").split(",")]
    if (
        not all(re.fullmatch(r"=|&?\s*\w*", capture) for capture in captures)
        or "mutable" in node.text.partition("{")[0]
    ):
        raise GgmlNdError("a lambda may capture only variables, and may not be mutable")
    variables = {}
    for name, cell in m.frame.variables.items():
        is_shared = f"&{name}" in captures or ("&" in captures and name not in captures)
        variables[name] = cell if is_shared else Items([cell]).copied().cells[0]
    if m.frame.sees_above and "&" not in captures:
        for name in {part.text for part in node["body"].walk() if part.type == "identifier"} & set(m.block.above):
            if name not in variables and f"&{name}" not in captures:
                word = next(part for part in node["body"].walk() if part.text == name)
                variables[name] = Items([names.lookup(m, word)]).copied().cells[0]
    head = variables_of(node, m.frame.function.scope)[0]
    returned = head.parameters and head.parameters.parent and head.parameters.parent.find("trailing_return_type")
    if returned:
        head = replace(variables_of(returned.parts[0], head.scope)[0], parameters=head.parameters)
    return Lambda(CppFunction(head, head.scope, node["body"]), ChainMap(variables), m.frame.sees_above)


def _only_part(m: Machine, node: Syntax) -> Any:
    if len(node.parts) != 1:
        raise GgmlNdError("expected one value here")
    return m.run(node.parts[0])


def _comma(m: Machine, node: Syntax) -> Any:
    m.run(node["left"])
    return m.run(node["right"])


HANDLERS: dict[str, Handler] = {
    "number_literal": lambda m, node: arithmetic.literal(node.text),
    "true": lambda m, node: boolean(True),
    "false": lambda m, node: boolean(False),
    **dict.fromkeys(("null", "nullptr"), lambda m, node: Null()),
    **dict.fromkeys(("string_literal", "concatenated_string", "raw_string_literal"), lambda m, node: Text()),
    **dict.fromkeys(("identifier", "qualified_identifier", "type_identifier"), names.lookup),
    **dict.fromkeys(("parenthesized_expression", "argument_list"), _only_part),
    **dict.fromkeys(("cast_expression", "compound_literal_expression"), _cast),
    "unary_expression": _unary,
    "binary_expression": _binary,
    "assignment_expression": _assignment,
    "update_expression": _update,
    "conditional_expression": _conditional,
    "comma_expression": _comma,
    "field_expression": _field,
    "subscript_expression": _subscript,
    "pointer_expression": _pointer,
    "sizeof_expression": _sizeof,
    "initializer_list": _initializer,
    "lambda_expression": _lambda,
}
