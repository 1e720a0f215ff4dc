"""Statements that only name or log, and so can be passed over."""

from __future__ import annotations

import re
from functools import lru_cache

from ggml_nd.tools.check.cpp import ggml
from ggml_nd.tools.check.cpp.declarations import CppFunction, variables_of
from ggml_nd.tools.check.cpp.machine import Machine
from ggml_nd.tools.check.cpp.syntax import Syntax, called_name, path_of, written_names
from ggml_nd.tools.check.cpp.values import Lambda, Unresolved

ABORTS = ("GGML_ABORT", "ggml_abort", "abort", "exit", "std::abort", "std::exit", "GGML_UNREACHABLE")
_LOGS = re.compile(
    r"cb|(std::)?(f?printf|f?puts|fflush)|(\w+_)?UNUSED|(\w+_)?LOG(_\w+)?"
    r"|print_\w*tensor\w*|ggml_(set_name|format_name|set_input|set_output|build_forward_expand)"
)
_MAY_LOG = re.compile(r"(?!ggml_)\w*_log(_\w+)?|log_\w+")  # or take a logarithm
_DESCRIBES = re.compile(r"std::(to_)?string|\w*(format|name|_cast)|u?int\w*|size_t|float|double")
_WRITES_TENSOR = re.compile(r"ggml_(\w+_inplace|cpy|set_(?!name|input|output)\w+|backend_tensor_set\w*)")
_MAX_DEPTH = 8


def is_abort(node: Syntax) -> bool:
    return node.type == "throw_statement" or (node.type == "call_expression" and called_name(node) in ABORTS)


@lru_cache(maxsize=4096)
def calls_in(node: Syntax) -> list[Syntax]:
    return [part for part in node.walk() if part.type == "call_expression"]


def functions_named(m: Machine, name: Syntax, caller: CppFunction | None = None) -> list[CppFunction]:
    found = m.block.declarations.find(path_of(name), (caller or m.frame.function).scope, name.start)
    return [entity for entity in found if isinstance(entity, CppFunction)]


def _callees(m: Machine, call: Syntax) -> list[CppFunction]:
    local = m.frame.variables.get(called_name(call))
    return [local.value.function] if local and isinstance(local.value, Lambda) else functions_named(m, call["function"])


@lru_cache(maxsize=4096)
def _reaches_out(function: CppFunction) -> bool:
    """Whether it may stop the program, or write to anything but its own variables."""
    if function.body is None:
        return any(not p.is_constant and (p.is_reference or p.pointers > 1) for p in function.parameters)
    nodes = list(function.body.walk())
    declared = [v for node in nodes if node.type == "declaration" for v in variables_of(node, function.scope)]
    own = {v.word for v in (*function.parameters, *declared) if not (v.is_reference or v.pointers)}
    return bool(written_names(function.body) - own) or any(map(is_abort, nodes))


def _has_effect(m: Machine, function: CppFunction, depth: int = 0) -> bool:
    return _reaches_out(function) or any(
        _WRITES_TENSOR.fullmatch(called_name(call))
        or any(
            depth > _MAX_DEPTH or _has_effect(m, callee, depth + 1)
            for callee in functions_named(m, call["function"], function)
            if callee.body
        )
        for call in (calls_in(function.body) if function.body else ())
    )


def _must_run(m: Machine, call: Syntax) -> bool:
    """Of a call among the arguments."""
    name = called_name(call)
    if name.startswith("ggml_") and (ggml.makes_tensor(name) or _WRITES_TENSOR.fullmatch(name)):
        return True
    if callees := _callees(m, call):
        return any(_has_effect(m, callee) for callee in callees)
    if name.startswith("ggml_") or _DESCRIBES.fullmatch(name) or call["function"].type == "field_expression":
        return False
    cells = (m.frame.variables.get(part.text.lstrip("& ")) for part in call["arguments"].parts)
    return any(cell and not isinstance(cell.value, Unresolved) for cell in cells)


def passed_over(m: Machine, node: Syntax) -> list[Syntax] | None:
    """If this expression only logs once its value is dropped, the calls within it that have to run all the same."""
    if node.type == "call_expression":
        has_message = any(part.type in ("string_literal", "concatenated_string") for part in node["arguments"].parts)
        is_log = _LOGS.fullmatch(called_name(node)) or (has_message and _MAY_LOG.fullmatch(called_name(node)))
        if not is_log or any(_has_effect(m, callee) for callee in _callees(m, node)):
            return None
    elif node.type != "binary_expression" or not re.match(r"std::(cout|cerr|clog)\b", node.text):
        return None
    if written_names(node):
        return None
    needed: list[Syntax] = []
    for call in calls_in(node):
        if call is not node and not (needed and call.end <= needed[-1].end) and _must_run(m, call):
            needed.append(call)
    return needed
