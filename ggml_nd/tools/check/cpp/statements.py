"""C++ statements."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.tools.check.cpp.calls import Returned, assume, bound, constructed
from ggml_nd.tools.check.cpp.declarations import Scope, Variable, variables_of
from ggml_nd.tools.check.cpp.expressions import combined, item
from ggml_nd.tools.check.cpp.ignored_calls import calls_in, is_abort, passed_over
from ggml_nd.tools.check.cpp.machine import Handler, Machine, read
from ggml_nd.tools.check.cpp.syntax import Syntax, path_of, written_names
from ggml_nd.tools.check.cpp.types import blank, described_type, type_of
from ggml_nd.tools.check.cpp.values import Cell, Items, Type, Unresolved
from ggml_nd.tools.check.tensors import WouldAbortError
from ggml_nd.tools.check.terms import TracedNumber


class Break(Exception):
    pass


class Continue(Exception):
    pass


@lru_cache(maxsize=4096)
def _variables(node: Syntax, scope: Scope) -> list[Variable]:
    return variables_of(node, scope)


def _declaration(m: Machine, node: Syntax) -> Cell | None:
    cell = None
    for variable in _variables(node, m.frame.function.scope):
        if variable.parameters is not None:  # the grammar takes `std::vector<T> v(n);` for a function
            words = variable.parameters.parts
            if not words or any(word.get("declarator") for word in words):
                raise GgmlNdError("a function cannot be declared here")
            value = constructed(m, type_of(m, variable), [m.value(word["type"]) for word in words])
        elif "static" in variable.qualifiers and not variable.is_constant:
            raise GgmlNdError("a static variable depends on earlier calls, which check cannot know")
        elif variable.initial is None:
            value = None
        elif variable.initial.type == "argument_list" and not variable.is_reference:
            value = constructed(m, type_of(m, variable), [m.value(part) for part in variable.initial.parts])
        elif variable.initial.type == "initializer_list" and "=" not in node.text and len(variable.initial.parts) == 1:
            is_scalar = type_of(m, variable) == Type() or variable.pointers
            value = m.run(variable.initial.parts[0] if is_scalar and not variable.extents else variable.initial)
        elif (value := m.run(variable.initial)) is None:
            raise GgmlNdError("this gives no value")
        cell = _declare(m, variable, value)
    return cell


def _declare(m: Machine, variable: Variable, value: Any) -> Cell:
    if value is not None:
        cell = bound(m, variable, value)
        if isinstance(cell.value, Unresolved) and cell is not value and m.frame is m.top:
            cell.value = cell.value.held_by(variable.word if variable.word.isidentifier() else "")
    else:
        type = type_of(m, variable)
        is_from_outside = m.block.kind == "snippet" and m.frame is m.top and not type.element
        cell = Cell(Unresolved(variable.word, type) if is_from_outside else blank(m, type), type)
    cells = {variable.word: cell}
    if variable.name is not None and variable.name.type == "structured_binding_declarator":
        words, whole = [part.text for part in variable.name.parts], read(cell)
        if isinstance(whole, Items) and len(whole.cells) != len(words):
            raise GgmlNdError(f"there are {len(whole.cells)} values for {len(words)} names")
        whole = (
            replace(whole, is_view=False).copied() if isinstance(whole, Items) and not variable.is_reference else whole
        )
        cells = {word: item(m, whole, TracedNumber(index)) for index, word in enumerate(words)}
        if isinstance(whole, Unresolved):
            cells = {word: Cell(part.value.held_by(word)) for word, part in cells.items()}
    for word, part in cells.items():
        m.frame.variables[word] = part
        m.note(part.value, word)
    return cell


def _compound(m: Machine, node: Syntax) -> None:
    with m.scope():
        for statement in node.parts:
            m.run(statement)


def _sequence(m: Machine, node: Syntax) -> None:
    for part in node.parts:
        needed = passed_over(m, part)
        named = dict(m.named) if needed else m.named
        for call in [part] if needed is None else needed:
            m.run(call)
        if needed and not part.text.startswith("ggml_"):  # a tensor that is made only to be logged is no result
            m.named = named


def _condition(m: Machine, node: Syntax) -> Any:
    if (initializer := node.get("initializer")) is not None:
        m.run(initializer)
    return m.run(node["value"])


def _simple_statements(node: Syntax) -> list[Syntax]:
    if node.type in ("compound_statement", "else_clause", "expression_statement"):
        return [simple for part in node.parts for simple in _simple_statements(part)]
    return [node]


def _if(m: Machine, node: Syntax) -> None:
    condition, alternative = node["condition"], node.get("alternative")
    if alternative is None and not _has_effect(condition):
        effects = [part for part in _simple_statements(node["consequence"]) if passed_over(m, part) != []]
        if not effects:
            return
        if effects and is_abort(effects[0]):
            with m.scope():
                return assume(m, condition, False)
    with m.scope():
        if (branch := node["consequence"] if m.truth(m.value(condition)) else alternative) is not None:
            m.run(branch)


def _has_effect(condition: Syntax) -> bool:
    return bool(written_names(condition)) or not all(call.text.startswith("ggml_") for call in calls_in(condition))


def _repeat(m: Machine, body: Syntax, goes_on: Callable[[bool], bool]) -> None:
    """`goes_on` is told whether this is the first turn."""
    is_first = True
    while goes_on(is_first):
        is_first = False
        try:
            m.run(body)
        except Break:
            break
        except Continue:
            pass


def _loop(m: Machine, node: Syntax) -> None:
    condition, update = node.get("condition"), node.get("update")

    def goes_on(is_first: bool) -> bool:
        if update is not None and not is_first:
            m.run(update)
        return condition is None or (is_first and node.type == "do_statement") or m.truth(m.value(condition))

    with m.scope():
        if (initializer := node.get("initializer")) is not None:
            m.run(initializer)
        _repeat(m, node["body"], goes_on)


def _range_loop(m: Machine, node: Syntax) -> None:
    if node.get("initializer") or not isinstance(items := m.value(node["right"]), Items):
        raise GgmlNdError("a loop may range only over an array or a vector whose items are known")
    pending = list(items.cells)

    def goes_on(is_first: bool) -> bool:
        return bool(pending) and bool(_declare(m, _variables(node, m.frame.function.scope)[0], pending.pop(0)))

    with m.scope():
        _repeat(m, node["body"], goes_on)


def _switch(m: Machine, node: Syntax) -> None:
    cases = node["body"].parts
    with m.scope():
        value = m.value(node["condition"])
        matching = (c for c in cases if c.get("value") and combined(m, "==", value, m.value(c["value"])).value)
        start = next(matching, None) or next((case for case in cases if not case.get("value")), None)
        try:
            for case in cases[cases.index(start) :] if start else ():
                m.run(case)
        except Break:
            pass


def _case(m: Machine, node: Syntax) -> None:
    for part in node.parts:
        if part is not node.get("value"):
            m.run(part)


def _return(m: Machine, node: Syntax) -> None:
    raise Returned(m.run(node.parts[0]) if node.parts else None, node)


def _alias(m: Machine, node: Syntax) -> None:
    if node.type == "alias_declaration":
        m.frame.variables[node["name"].text] = Cell(described_type(m, node["type"]))
    for variable in _variables(node, m.frame.function.scope) if node.type == "type_definition" else ():
        m.frame.variables[variable.word] = Cell(type_of(m, variable))


def _using(m: Machine, node: Syntax) -> None:
    if path_of(node.parts[-1])[0] != "std":
        raise GgmlNdError("inside a function, `using` is supported only for std")


def _jump(signal: Callable[[], Exception]) -> Handler:
    def handler(m: Machine, node: Syntax) -> None:
        raise signal()

    return handler


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(("expression_statement", "else_clause", "init_statement"), _sequence),
    **dict.fromkeys(("for_statement", "while_statement", "do_statement"), _loop),
    **dict.fromkeys(("alias_declaration", "type_definition"), _alias),
    "compound_statement": _compound,
    "declaration": _declaration,
    "condition_clause": _condition,
    "if_statement": _if,
    "for_range_loop": _range_loop,
    "switch_statement": _switch,
    "case_statement": _case,
    "return_statement": _return,
    "break_statement": _jump(Break),
    "continue_statement": _jump(Continue),
    "throw_statement": _jump(lambda: WouldAbortError("it throws here", is_deliberate=True)),
    "using_declaration": _using,
    "static_assert_declaration": lambda m, node: None,
}
