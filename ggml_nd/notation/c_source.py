"""Hand-written C or C++ to a syntax tree, and the function in it to check."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ggml_nd.errors import GgmlNdError, SourceError

if TYPE_CHECKING:
    from tree_sitter import Node as Syntax

MAX_DEPTH = 200
_MOVES_DATA = re.compile(rb"\bggml_(reshape|view|permute|transpose|cont|nd_permute)")
_SNIPPET_START = "void snippet() { "


@dataclass(frozen=True)
class CSource:
    text: str
    function: Syntax
    functions: dict[str, Syntax]  # all of the file's, which may be called as helpers
    constants: dict[str, Syntax | None]  # None for a macro that is no plain value
    shift: int = 0  # bytes that stand before the user's text in the tree

    def error(self, problem: str, node: Syntax, advice: str = "") -> SourceError:
        data = self.text.encode()
        ends = (min(max(byte - self.shift, 0), len(data)) for byte in (node.start_byte, node.end_byte))
        start, end = (len(data[:byte].decode(errors="ignore")) for byte in ends)
        return SourceError(
            problem if "\n" in self.text.strip() else f"line 1: {problem}", self.text, start, end, advice
        )


def text_of(node: Syntax | None) -> str:
    return (node.text or b"").decode() if node else ""


def line_of(node: Syntax) -> int:
    return int(node.start_point[0]) + 1


def parts_of(node: Syntax | None) -> list[Syntax]:
    return [child for child in node.named_children if child.type != "comment"] if node else []


def descendants(node: Syntax, stop_at: str = "") -> Iterator[tuple[Syntax, int]]:
    """In the order of the text, each with its depth."""
    pending = [(node, 0)]
    while pending:
        node, depth = pending.pop()
        yield node, depth
        if node.type != stop_at:
            pending += [(child, depth + 1) for child in reversed(node.children)]


def declared_name(declarator: Syntax | None) -> str:
    while declarator is not None and declarator.type not in ("identifier", "field_identifier"):
        inner = declarator.child_by_field_name("declarator") or declarator.child_by_field_name("name")
        declarator = inner or next(iter(parts_of(declarator)), None)
    return text_of(declarator)


def parameters_of(function: Syntax) -> list[Syntax]:
    lists = (node for node, _ in descendants(function.child_by_field_name("declarator") or function))
    return parts_of(next((node for node in lists if node.type == "parameter_list"), None))


def _parse(text: str) -> Syntax:
    try:
        import tree_sitter
        import tree_sitter_cpp
    except ImportError:
        raise GgmlNdError('check needs a C++ parser: run `pip install ".[check]"` in the checkout of ggml-nd') from None
    return tree_sitter.Parser(tree_sitter.Language(tree_sitter_cpp.language())).parse(text.encode()).root_node


def _calls(function: Syntax) -> set[str]:
    calls = (node for node, _ in descendants(function) if node.type == "call_expression")
    return {text_of(node.child_by_field_name("function")).rpartition("::")[2] for node in calls}


def _class_of(node: Syntax) -> str:
    outer = node.parent
    while outer is not None and outer.type not in ("struct_specifier", "class_specifier"):
        outer = outer.parent
    return text_of(outer and outer.child_by_field_name("name"))


def _qualified_name(function: Syntax) -> str:
    declarator = function.child_by_field_name("declarator")
    name = declared_name(declarator)
    written = re.search(rf"(\w+)::{re.escape(name)}\s*\(", text_of(declarator))
    return "::".join(filter(None, [written[1] if written else _class_of(function), name]))


def _choose(definitions: list[tuple[str, Syntax]], wanted: str | None) -> Syntax | None:
    if wanted is not None:
        chosen = [
            node for name, node in definitions if name == wanted or f"::{wanted}".endswith(f"::{_qualified_name(node)}")
        ]
        if len(chosen) != 1:
            names = ", ".join(_qualified_name(node) for _, node in definitions[:30]) or "none"
            raise GgmlNdError(f"the file has {len(chosen) or 'no'} functions called {wanted}; it has: {names}")
        return chosen[0]
    callers: dict[str, set[str]] = {}
    for name, node in definitions:
        for callee in _calls(node) - {name}:
            callers.setdefault(callee, set()).add(name)
    pending = [callee for callee in callers if _MOVES_DATA.match(callee.encode())]
    moving: set[str] = set()
    while pending:
        found = callers.get(pending.pop(), set()) - moving
        moving |= found
        pending += found
    outermost = [(name, node) for name, node in definitions if name in moving and name not in callers]
    if len(outermost) > 1:
        names = ", ".join(_qualified_name(node) for _, node in outermost[:30])
        raise GgmlNdError(f"the file has several functions that move data; choose one with --function: {names}")
    with_ggml = [node for _, node in definitions if b"ggml_" in (node.text or b"")]
    return outermost[0][1] if outermost else with_ggml[0] if len(with_ggml) == 1 else None


def _macro_value(body: Syntax) -> Syntax | None:
    """The grammar leaves a macro's body as text. Without brackets, its meaning depends on where it is used."""
    nodes = (node for node, _ in descendants(_parse(f"int n = {text_of(body)}\n;")))
    value = next((node.child_by_field_name("value") for node in nodes if node.type == "init_declarator"), None)
    return None if value is None or value.type in ("binary_expression", "conditional_expression") else value


def _constants(root: Syntax, function: Syntax | None) -> dict[str, Syntax | None]:
    """Macros, globals, and the members of the function's own class."""
    found: dict[str, Syntax | None] = {}
    owner = _qualified_name(function).rpartition("::")[0] if function else ""
    for node, _ in descendants(root, stop_at="function_definition"):
        value = node.child_by_field_name("default_value" if node.type == "field_declaration" else "value")
        if value is not None and node.type == "preproc_def":
            found[declared_name(node)] = _macro_value(value)
        elif (value is not None and node.type in ("init_declarator", "enumerator")) or (
            value is not None and node.type == "field_declaration" and _class_of(node) == owner
        ):
            found[declared_name(node)] = value
    return found


def parse_c(text: str, function: str | None) -> CSource:
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # as in code copied from a web page
    root = _parse(text)
    nodes = (node for node, _ in descendants(root, stop_at="function_definition") if node.type == "function_definition")
    definitions = [(declared_name(node.child_by_field_name("declarator")), node) for node in nodes]
    chosen = _choose(definitions, function)
    if chosen is not None:
        source = CSource(text, chosen, dict(definitions), _constants(root, chosen))
    elif _MOVES_DATA.search(text.encode()):
        wrapped = _parse(f"{_SNIPPET_START}{text}\n;}}")
        source = CSource(text, wrapped.children[0], {}, _constants(root, None), len(_SNIPPET_START))
        if len(wrapped.children) > 1 or wrapped.children[0].type != "function_definition":
            raise source.error("cannot parse this as C or C++; do its brackets match?", wrapped.children[-1])
    else:
        raise GgmlNdError("the file has no call of ggml_reshape, ggml_view, ggml_permute, ggml_transpose or ggml_cont")
    return source


def require_readable(source: CSource, function: Syntax) -> None:
    """Only the body counts, since a macro before a function's name is an error to the grammar."""
    for node, depth in descendants(function.child_by_field_name("body") or function):
        if depth > MAX_DEPTH:
            raise source.error(f"code may nest at most {MAX_DEPTH} deep", node)
        if node.is_error or node.is_missing:
            problem = f"expected {node.type} here" if node.is_missing else "cannot parse this as C or C++"
            raise source.error(problem, node)
