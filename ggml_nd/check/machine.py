"""Runs hand-written C with numbers for its sizes and nodes for its tensors."""

from __future__ import annotations

import operator
import re
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ggml_nd.check import calls
from ggml_nd.check.calls import WouldAbortError
from ggml_nd.errors import GgmlNdError, SourceError
from ggml_nd.graph.node import Node
from ggml_nd.notation.c_source import (
    CSource,
    declared_name,
    descendants,
    line_of,
    parameters_of,
    parts_of,
    require_readable,
    text_of,
)
from ggml_nd.shapes.dtypes import dtype_of

if TYPE_CHECKING:
    from tree_sitter import Node as Syntax

SizeOf = Callable[[str, int | None, bool], int]  # from a name, its default value, and whether it decides a branch

_MAX_STEPS = 200_000
_MAX_DEPTH = 220
_SIZES_OF = {
    "float": 4,
    "double": 8,
    "char": 1,
    "int": 4,
    "ggml_fp16_t": 2,
    "ggml_bf16_t": 2,
    "int32_t": 4,
    "int64_t": 8,
}
_CASTS = re.compile(r"(static|const)_cast<.*>|(std::)?(u?int\d*(_t)?|size_t|long)")
_OF_TWO_NUMBERS: dict[str, Callable[[int, int], int]] = {"std::min": min, "MIN": min, "std::max": max, "MAX": max}
_OF_TWO_NUMBERS["GGML_PAD"] = lambda size, step: (size + step - 1) & -step
_WITHOUT_EFFECT = (*calls.ANNOTATIONS, "ggml_build_forward_expand", "GGML_ASSERT", "assert", "GGML_UNUSED")
_OPERATORS: dict[str, Callable[[int, int], int]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "&": operator.and_, "|": operator.or_},
    **{"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    "/": lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    "%": lambda a, b: abs(a) % abs(b) * (1 if a >= 0 else -1),
    "<<": lambda a, b: a << min(b, 64),
    ">>": operator.rshift,
}


@dataclass(frozen=True)
class _Open:
    """A name that the code does not define. Its use shows whether it is the input or a size."""

    name: str
    default: int | None = None


class _Returned(Exception):
    pass


@dataclass
class Outcome:
    result: Node | None = None
    failure: SourceError | None = None  # where it would abort
    permutes: list[tuple[int, tuple[int, ...]]] = field(default_factory=list)  # each call's line and arguments


class _Machine:
    def __init__(self, source: CSource, x: Node, size_of: SizeOf, edits: Mapping[int, tuple[int, ...]]) -> None:
        self.source, self.x, self.size_of, self.edits = source, x, size_of, edits
        self.outcome, self.scope = Outcome(), ChainMap[str, Any]()
        self.input_name: str | None = None
        self.steps = self.depth = 0

    def invoke(self, function: Syntax, arguments: list[Any] | None) -> Any:
        variables: dict[str, Any] = {}
        for index, parameter in enumerate(parameters_of(function)):
            name, default = (
                declared_name(parameter.child_by_field_name("declarator")),
                parameter.child_by_field_name("default_value"),
            )
            if arguments is not None and index < len(arguments):
                variables[name] = arguments[index]
            elif arguments is not None and default is not None:
                variables[name] = self.value(default)
            else:
                is_number = default is not None and default.type in ("number_literal", "true", "false")
                variables[name] = _Open(name, self.number(default) if is_number else None)
        outer, self.scope = self.scope, ChainMap(variables)
        try:
            self.value(function.child_by_field_name("body"))
        except _Returned as returned:
            return returned.args[0]
        finally:
            self.scope = outer
        return None

    def value(self, node: Syntax | None) -> Any:
        assert node is not None
        self.steps, self.depth = self.steps + 1, self.depth + 1
        try:
            if self.steps > _MAX_STEPS or self.depth > _MAX_DEPTH:
                raise GgmlNdError("this code runs too long or nests too deep to check")
            return (
                self._statement(node)
                if node.type.endswith(("statement", "declaration", "clause"))
                else self._expression(node)
            )
        except WouldAbortError as error:
            self.outcome.failure = self.outcome.failure or self.source.error(str(error), node)
            raise
        except SourceError:
            raise
        except GgmlNdError as error:
            raise self.source.error(str(error), node) from None
        finally:
            self.depth -= 1

    def number(self, node: Syntax | None, is_flag: bool = False) -> int:
        value = self.value(node)
        if isinstance(value, _Open) and value.name != self.input_name:
            return self.size_of(value.name, value.default, is_flag)
        if not isinstance(value, int):
            assert node is not None
            raise self.source.error("expected a whole number here", node)
        return value

    def tensor(self, node: Syntax | None) -> Node:
        assert node is not None
        value = self.value(node)
        if isinstance(value, _Open):
            if self.input_name not in (None, value.name):
                raise self.source.error(
                    f"{value.name} is a second input beside {self.input_name}; check takes one", node
                )
            self.input_name = value.name
            return self.x
        if not isinstance(value, Node):
            raise self.source.error("expected a tensor here", node)
        return value

    def _statement(self, node: Syntax) -> Any:
        part, parts = node.child_by_field_name, parts_of(node)
        match node.type:
            case "compound_statement":
                self.scope = self.scope.new_child()
                for statement in parts:
                    self.value(statement)
                self.scope = self.scope.parents
            case "expression_statement" | "else_clause" | "condition_clause":
                return self.value(parts[-1]) if parts else None
            case "declaration":
                for declarator in node.children_by_field_name("declarator"):
                    name, initial = declared_name(declarator), declarator.child_by_field_name("value")
                    if text_of(declarator).lstrip("& ").startswith("["):
                        raise GgmlNdError("structured bindings are not supported")
                    self.scope[name] = _Open(name) if initial is None else self._noted(self.value(initial))
            case "if_statement":
                branch = part("consequence") if self.number(part("condition"), is_flag=True) else part("alternative")
                return branch and self.value(branch)
            case "return_statement":
                raise _Returned(self.value(parts[0]) if parts else None)
            case _:
                raise GgmlNdError("only declarations, assignments, if and return are supported")
        return None

    def _noted(self, value: Any) -> Any:
        """A snippet's result is the last tensor that it made."""
        if isinstance(value, Node):
            self.outcome.result = value
        return value

    def _expression(self, node: Syntax) -> Any:
        part, text = node.child_by_field_name, text_of(node)
        match node.type:
            case "number_literal" if match := re.fullmatch(
                r"([-+]?)(0[xX][\da-fA-F]{1,16}|\d{1,19})[uUlL]*", text.replace("'", "")
            ):
                return int(
                    match[1] + match[2], 16 if "x" in text.lower() else 8 if re.match(r"0[0-7]+$", match[2]) else 10
                )
            case "true" | "false" | "null" | "nullptr" | "string_literal" | "concatenated_string":
                return int(node.type not in ("false", "null", "nullptr"))
            case "identifier" | "qualified_identifier" | "this":
                return self._name(text)
            case "parenthesized_expression" | "argument_list" if len(parts_of(node)) == 1:
                return self.value(parts_of(node)[0])
            case "cast_expression" if not re.search("float|double", text_of(part("type"))):
                return self.value(part("value"))
            case "initializer_list":
                return [self.number(item) for item in parts_of(node)]
            case "sizeof_expression" if (name := text.removeprefix("sizeof").strip("() ")) in _SIZES_OF:
                return _SIZES_OF[name]
            case "unary_expression" if (sign := text_of(part("operator"))) in ("-", "+", "!"):
                number = self.number(part("argument"), is_flag=sign == "!")
                return int(not number) if sign == "!" else -number if sign == "-" else number
            case "binary_expression":
                return self._binary(text_of(part("operator")), part("left"), part("right"))
            case "conditional_expression":
                return self.value(
                    part("consequence" if self.number(part("condition"), is_flag=True) else "alternative")
                )
            case "assignment_expression":
                return self._assign(text_of(part("operator")), part("left"), part("right"))
            case "field_expression":
                return self._field(node)
            case "subscript_expression":
                return self._subscript(node)
            case "call_expression":
                return self._call(node)
            case "preproc_include" | "preproc_def" | "preproc_call":
                return None
        raise GgmlNdError("this is not supported; only ggml calls that move data, and integer arithmetic, are")

    def _name(self, name: str) -> Any:
        if name in self.scope:
            return self.scope[name]
        if name.startswith("GGML_TYPE_"):
            return dtype_of(name)
        if name not in self.source.constants:
            return _Open(name)
        if (value := self.source.constants[name]) is None:
            raise GgmlNdError(f"the macro {name} must be a number, or an expression in brackets")
        return self.value(value)

    def _binary(self, sign: str, left: Syntax | None, right: Syntax | None) -> int:
        if sign in ("&&", "||"):
            first = bool(self.number(left, is_flag=True))
            return int(first if first == (sign == "||") else bool(self.number(right, is_flag=True)))
        if sign in ("==", "!=") and ("TYPE" in text_of(right) or text_of(right) in ("NULL", "nullptr")):
            return _OPERATORS[sign](self.value(left), self.value(right)) + 0
        if sign not in _OPERATORS:
            raise GgmlNdError(f"the operator {sign} is not supported")
        a, b = self.number(left), self.number(right)
        if (sign in "/%" and b == 0) or (sign in ("<<", ">>") and b < 0):
            raise WouldAbortError(f"{a} {sign} {b} is undefined")
        if abs(result := int(_OPERATORS[sign](a, b))) >= 2**63:
            raise WouldAbortError("this overflows 64 bits")
        return result

    def _assign(self, sign: str, left: Syntax | None, right: Syntax | None) -> Any:
        if left is None or left.type not in ("identifier", "field_expression"):
            raise GgmlNdError("only a variable can be assigned to")
        name = text_of(left)
        value = self.value(right) if sign == "=" else self._binary(sign[:-1], left, right)
        next((scope for scope in self.scope.maps if name in scope), self.scope.maps[-1])[name] = self._noted(value)
        return value

    def _field(self, node: Syntax) -> Any:
        owner, name = node.child_by_field_name("argument"), text_of(node.child_by_field_name("field"))
        if text_of(owner) == "this":
            return self._name(name)
        if name in ("ne", "nb", "type"):
            x = self.tensor(owner)
            return list(x.ne) if name == "ne" else calls.byte_strides(x) if name == "nb" else x.dtype
        if text_of(node) not in self.scope and not isinstance(self.value(owner), _Open):
            raise GgmlNdError(f"the field {name} is not supported")
        return self.scope.get(text_of(node), _Open(text_of(node)))

    def _subscript(self, node: Syntax) -> Any:
        owner = self.value(node.child_by_field_name("argument"))
        index = self.number(node.child_by_field_name("index") or parts_of(node.child_by_field_name("indices"))[0])
        if isinstance(owner, _Open):
            return _Open(f"{owner.name}[{index}]")
        if not isinstance(owner, list):
            raise GgmlNdError("only an array of sizes can be indexed")
        if not 0 <= index < len(owner):
            raise WouldAbortError(f"index {index} is outside an array of {len(owner)}")
        return owner[index]

    def _call(self, node: Syntax) -> Any:
        name, arguments = text_of(node.child_by_field_name("function")), parts_of(node.child_by_field_name("arguments"))
        if (helper := self.source.functions.get(name.rpartition("::")[2])) is not None:
            if any(
                re.search(r"\*\s*[&*]|int\w*\s*&", re.sub(r"const \w+\s*&", "", text_of(p)))
                for p in parameters_of(helper)
            ):
                raise GgmlNdError(f"{name} changes its arguments through a reference, which is not supported")
            return self.invoke(
                helper, [_Open(text_of(item)) if _is_getter(item) else self.value(item) for item in arguments]
            )
        if calls.is_builder(name) and len(arguments) >= 2:
            x, rest = self.tensor(arguments[1]), [self._argument(item) for item in arguments[2:]]
            if name == "ggml_permute":
                rest = list(self.edits.get(len(self.outcome.permutes), rest))
                self.outcome.permutes.append((line_of(node), tuple(rest)))
            return self._noted(calls.build(name, x, rest))
        if calls.is_tensor_query(name):
            return calls.query(name, [self.tensor(item) for item in arguments])
        if calls.is_type_query(name):
            return calls.query(name, [self._argument(item) for item in arguments])
        if name in calls.ANNOTATIONS and arguments:
            return self.tensor(arguments[0])
        if name == "ggml_build_forward_expand" and len(arguments) == 2:
            return self.tensor(arguments[1])
        if name in ("GGML_ASSERT", "assert") and len(arguments) == 1:
            if self.value(arguments[0]) == 0:
                raise WouldAbortError("this assertion fails")
            return None
        if (name == "GGML_UNUSED" or _CASTS.fullmatch(name)) and len(arguments) == 1:
            return None if name == "GGML_UNUSED" else self.value(arguments[0])
        if name in _OF_TWO_NUMBERS and len(arguments) == 2:
            return _OF_TWO_NUMBERS[name](*map(self.number, arguments))
        raise GgmlNdError(f"these arguments do not fit {name}")

    def _argument(self, node: Syntax) -> Any:
        value = self.value(node)
        return self.size_of(value.name, value.default, False) if isinstance(value, _Open) else value


def _is_getter(node: Syntax) -> bool:
    """Such as ctx.get(), which stands for a context."""
    return node.type == "call_expression" and bool(re.fullmatch(r"\w+(\.|->)get\(\)", text_of(node)))


def require_known_calls(source: CSource) -> None:
    """Also on branches that no size takes, and in every helper that is called."""
    functions = [source.function]
    for function in functions:
        require_readable(source, function)
        for node, _ in descendants(function.child_by_field_name("body") or function):
            name = text_of(node.child_by_field_name("function"))
            if node.type != "call_expression" or _is_getter(node) or _CASTS.fullmatch(name):
                continue
            if (helper := source.functions.get(name.rpartition("::")[2])) is not None:
                functions.extend({helper} - set(functions))
            elif not (calls.is_known(name) or name in (*_WITHOUT_EFFECT, *_OF_TWO_NUMBERS)):
                advice = "check reads ggml's reshape, view, permute, transpose and cont, and the file's own helpers."
                raise source.error(f"unknown call {name}", node, advice)


def run_c(source: CSource, x: Node, size_of: SizeOf, edits: Mapping[int, tuple[int, ...]]) -> Outcome:
    """`size_of` is asked for each size that the code leaves open. `edits` gives the n-th permute new arguments."""
    machine = _Machine(source, x, size_of, edits)
    try:
        returned = machine.invoke(source.function, None)
    except WouldAbortError:
        return machine.outcome
    if isinstance(returned, Node | _Open):
        machine.outcome.result = returned if isinstance(returned, Node) else x
    if machine.outcome.result is None:
        raise GgmlNdError("the code gives no tensor")
    return machine.outcome
