"""The functions of a port that are no module's: its helpers, its marks, and the plumbing of its checks and binders."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ggml_nd.calls.arguments import Int, Named, whole_call
from ggml_nd.calls.definitions import OPS
from ggml_nd.calls.helpers import HELPERS
from ggml_nd.calls.marks import MARKS, Mark
from ggml_nd.calls.node import Node
from ggml_nd.calls.recurrent_helpers import LOOPS, MOST_STEPS
from ggml_nd.codegen.model.numbers import literal
from ggml_nd.codegen.model.statements import CURRENT
from ggml_nd.codegen.model.template_files import PRINTER, filled
from ggml_nd.codegen.tree import CTX_PARAMETER, NULL, TENSOR, Declaration, FunctionDefinition, Return, declared
from ggml_nd.codegen.workarounds import mark_statements
from ggml_nd.shapes.expressions import Expression, FunctionCall, Name, Token
from ggml_nd.traversal import postorder

# The plumbing in the order in which it is printed, each function with the others that it needs.
BUILDING = {"named": "", "dense": "", **dict.fromkeys((mark.name for mark in MARKS), "")}
BUILDING |= {"writes": "", "finish": "", "finish_writes": "writes finish"}
CHECKING = {"unmet": "", "REQUIRE": "unmet", "has_type": "", "too_early": ""}
BINDING = {
    **{"binder": "", "child": "binder", "item": "child", "root": "binder", "stored_name": "", "untied": ""},
    "weight": "child stored_name",
}
_C_TYPES = {"tensor": TENSOR, "ggml_op_pool": "enum ggml_op_pool", "writes": "struct writes *"}


def _mark_function(mark: Mark) -> FunctionDefinition:
    parameters = [*[CTX_PARAMETER] * mark.takes_context, declared(TENSOR, CURRENT)]
    body = [*mark_statements(mark, Name(CURRENT)), Return(Name(CURRENT))]
    return FunctionDefinition(f"static {TENSOR}", mark.name, parameters, body, mark.reason)


def plumbing_texts(functions: Mapping[str, str], used: Iterable[str], values: Mapping[str, object]) -> list[str]:
    """The text of each of these functions that is used, directly or by another."""
    wanted = postorder((name for name in used if name in functions), lambda name: functions[name].split())
    marks = {mark.name: PRINTER.text([_mark_function(mark)]) for mark in MARKS}
    return [marks.get(name) or filled(f"helpers/{name.lower()}.c", values) for name in functions if name in wanted]


def _constant(argument: Any) -> Expression | None:
    match argument:
        case None:
            return NULL
        case Named(text):
            return Token(text)
        case Int(size):
            return _constant(size)
        case int() | float():
            return literal(argument)
    return None


def _owner_of_settings(name: str) -> str:
    return HELPERS[name].needs if HELPERS[name].passes_settings else name


class HelperFunctions:
    """The helpers that one model uses. A setting on which all its calls agree is a constant, and no parameter."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        given, used = defaultdict[tuple[str, str], set[Expression | None]](set), dict[str, None]()
        for node in (node for node in nodes if node.traits.is_helper):
            helper, used[node.op] = HELPERS[node.op], None
            for name, argument in zip(helper.parameters, whole_call(node)[1]):
                given[_owner_of_settings(node.op), name].add(_constant(argument) if name in helper.settings else None)
        self._constants = {key: value for key, (value, *others) in given.items() if value and not others}
        self.names = postorder((name for name in HELPERS if name in used), lambda name: HELPERS[name].needs.split())

    def _constant_of(self, name: str, parameter: str) -> Expression | None:
        return self._constants.get((_owner_of_settings(name), parameter))

    def without_constants(self, call: FunctionCall) -> FunctionCall:
        pairs = zip(("ctx", *HELPERS[call.function].parameters), call.arguments)
        return replace(call, arguments=tuple(x for name, x in pairs if not self._constant_of(call.function, name)))

    def _text(self, name: str) -> str:
        helper, parameters, constants = HELPERS[name], [CTX_PARAMETER], list[Declaration]()
        for c_type, parameter in zip((_C_TYPES.get(x, x) for x in OPS[name].parameters), helper.parameters):
            if (value := self._constant_of(name, parameter)) is None:
                parameters.append(declared(c_type, parameter))
            elif not helper.passes_settings:
                constant = declared(f"const {c_type}" if c_type != TENSOR else TENSOR, parameter, value)
                if constants and constants[-1].c_type == constant.c_type:
                    constants[-1].declarators += constant.declarators
                else:
                    constants.append(constant)
        result_type = "void" if OPS[name].traits.is_effect else TENSOR
        head = PRINTER.opening(FunctionDefinition(f"static {result_type}", name, parameters, list(constants)))
        free = (x for x in helper.parameters if x in helper.settings and not self._constant_of(name, x))
        return filled(
            f"helpers/{name}.c", {"head": head, "most_steps": MOST_STEPS, "settings": "".join(f", {x}" for x in free)}
        )

    def texts(self) -> list[str]:
        shared = [filled("helpers/steps.c", {})] * any(name in LOOPS for name in self.names)
        return [*shared, *map(self._text, self.names)]
