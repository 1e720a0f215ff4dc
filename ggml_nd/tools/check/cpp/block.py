"""Which part of a file is checked: a function, some lines of one, or the whole of a snippet."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ggml_nd.errors import GgmlNdError
from ggml_nd.tools.check.cpp.declarations import CppFunction, Declarations, Variable, variables_of
from ggml_nd.tools.check.cpp.preprocessor import MAIN, CFile, Unit, preprocess
from ggml_nd.tools.check.cpp.syntax import Syntax, parse, root_names, written_names

_MOVES_DATA = re.compile(r"ggml_(reshape|view|permute|transpose|cont|dup|cpy|pad|roll|repeat|nd_permute|concat)")
_LOOPS = ("for_statement", "for_range_loop", "while_statement", "do_statement")
_SEQUENCES = ("compound_statement", "case_statement")
_MOST_LISTED = 30


@dataclass(frozen=True, eq=False)
class Definition:
    """What a variable holds from `position` on. Without an initial value in `variable`, it is not known."""

    variable: Variable
    position: int


@dataclass(frozen=True, eq=False)
class Block:
    declarations: Declarations
    function: CppFunction
    statements: Sequence[Syntax]
    kind: str  # "function", "lines" or "snippet"

    @cached_property
    def handled(self) -> set[str]:
        """The expressions that it hands on, as opposed to those whose extents alone it reads."""
        nodes = (node for statement in self.statements for node in statement.walk())
        values = (node for node in nodes if node.type in ("identifier", "field_expression", "subscript_expression"))
        return {
            re.sub(r"^this\.", "", node.text.replace("->", "."))
            for node in values
            if node.parent is not None and node.parent.type != "field_expression"
        }

    @cached_property
    def above(self) -> dict[str, list[Definition]]:
        """For each variable of the function, the values that it is given on the way to the first statement."""
        found: dict[str, list[Definition]] = defaultdict(list)
        if self.kind == "lines":
            for parameter in self.function.parameters:
                found[parameter.word].append(Definition(replace(parameter, initial=None), parameter.node.start))
            for node, is_run_once in _leading_to(self.statements[0]):
                _follow(node, is_run_once, self.function, found)
        return dict(found)


def _leading_to(statement: Syntax) -> Iterator[tuple[Syntax, bool]]:
    """The code that may have run before, in order. A loop around the statement may have run any part of itself."""
    chain = [statement]
    while (parent := chain[-1].parent) is not None and parent.type != "function_definition":
        chain.append(parent)
    for outer, inner in zip(chain[:0:-1], chain[-2::-1]):
        before = [part for part in outer.parts if part.end <= inner.start]
        if outer.type in _SEQUENCES:
            yield from ((part, True) for part in before)
        else:
            heads = [part for part in before if not part.type.endswith("statement")]
            nodes = [node for head in heads for node in head.walk()]
            yield from ((node, True) for node in nodes if node.type.endswith("declaration"))
            yield from ((head, False) for head in heads if not head.type.endswith("declaration"))
        if outer.type in _LOOPS:
            yield outer, False


def _follow(node: Syntax, is_run_once: bool, function: CppFunction, found: dict[str, list[Definition]]) -> None:
    def define(variable: Variable, name: str) -> None:
        found[name].append(Definition(variable, min(node.end, node.start + 1)))

    def latest(name: str) -> Variable:
        return found[name][-1].variable if found.get(name) else Variable(node, None)

    unsure = _may_change(node)
    only = node.parts[0] if node.type == "expression_statement" and node.parts else node
    if is_run_once and only.type == "assignment_expression" and only["left"].type == "identifier":
        name = only["left"].text
        if only["operator"].text == "=" and name not in _may_change(only["right"]):
            define(replace(latest(name), initial=only["right"]), name)
            unsure.remove(name)
    for name in unsure:
        if (name in found or name in written_names(node)) and not (latest(name).is_constant and name in found):
            define(replace(latest(name), initial=None), name)
    if node.type == "for_range_loop" or (is_run_once and node.type.endswith("declaration")):
        for variable in variables_of(node, function.scope):
            if variable.name is not None and variable.name.type == "structured_binding_declarator":
                for part in variable.name.parts:
                    define(Variable(node, None), part.text)
            else:
                define(variable if node.type == "declaration" else replace(variable, initial=None), variable.word)


def _may_change(node: Syntax) -> set[str]:
    """Also the variables that a call or a reference could reach."""
    names = set(written_names(node))
    for part in node.walk():
        if part.type == "call_expression" and not re.match(
            r"ggml_|GGML_|cb$|std::m(in|ax)|LOG_|\w*_cast<", part["function"].text
        ):
            names.update(item.text for item in part["arguments"].parts if item.type == "identifier")
            if part["function"].type == "field_expression":
                names.update(root_names(part["function"]))
        elif part.type == "pointer_expression" and part.text.startswith("&"):
            names.update(root_names(part))
        elif part.type == "init_declarator" and part["declarator"].type == "reference_declarator":
            names.update(root_names(part["value"]) if part["value"].type == "identifier" else ())
    return names


def _listed(functions: Sequence[CppFunction]) -> str:
    names = [function.name for function in functions]
    lines = [
        f"{f.name} (line {f.head.node.line})" if names.count(f.name) > 1 else f.name for f in functions[:_MOST_LISTED]
    ]
    return ", ".join(lines) or "none"


def _named(defined: Sequence[CppFunction], wanted: str) -> CppFunction:
    fitting = [function for function in defined if f"::{function.name}".endswith(f"::{wanted.removeprefix('::')}")]
    for narrower in (lambda f: f.head.node.file == MAIN, lambda f: f.name == wanted.removeprefix("::")):
        fitting = list(filter(narrower, fitting)) or fitting
    if not fitting:
        own = [function for function in defined if function.head.node.file == MAIN]
        raise GgmlNdError(f"the file has no functions called {wanted}; it has: {_listed(own)}")
    if len(fitting) > 1:
        raise GgmlNdError(
            f"the file has {len(fitting)} functions called {wanted}; choose one by its full name or with --lines: "
            + _listed(fitting)
        )
    return fitting[0]


def _outermost(defined: Sequence[CppFunction]) -> CppFunction | None:
    """The one function of the file itself that moves data and that no other calls."""
    callers: dict[str, set[str]] = defaultdict(set)
    for function in defined:
        for callee in set(re.findall(r"(\w+)\s*(?:<[^;()]*>\s*)?\(", function.body.text if function.body else "")):
            if callee != function.head.word:
                callers[callee].add(function.head.word)
    pending = [callee for callee in callers if _MOVES_DATA.match(callee)]
    moving: set[str] = set()
    while pending:
        found = callers.get(pending.pop(), set()) - moving
        moving |= found
        pending += found
    own = [function for function in defined if function.head.node.file == MAIN]
    words = {function.head.word for function in own}
    outermost = [f for f in own if f.head.word in moving and not callers.get(f.head.word, set()) & words]
    if len(outermost) > 1:
        raise GgmlNdError(
            f"the file has several functions that move data; choose one with --function: {_listed(outermost)}"
        )
    with_ggml = [function for function in own if "ggml_" in function.head.node.text]
    return outermost[0] if outermost else with_ggml[0] if len(with_ggml) == 1 else None


def _statements_at(node: Syntax, first: int, last: int) -> list[Syntax]:
    """The statements on these lines, which must be whole and lie in one block."""
    while True:
        touched = [part for part in node.parts if part.line <= last and first <= part.last_line]
        cut = [part for part in touched if part.line < first or last < part.last_line]
        if not touched:
            raise GgmlNdError(f"lines {first}-{last} hold no statement, or an #if leaves them out")
        if node.type in _SEQUENCES and not cut:
            return [part for part in touched if part is not node.get("value")]
        if node.type in _SEQUENCES and len(touched) > 1:
            whole = f"{min(first, touched[0].line)}-{max(last, touched[-1].last_line)}"
            raise cut[0].error(f"--lines cuts through this statement; whole ones are --lines {whole}")
        bodies = [part for part in touched if part.type.endswith(("statement", "else_clause", "loop"))]
        bodies = [part for part in bodies if part.type != "compound_statement" or _has_lines(part, first, last)]
        if len(bodies) == 1 and not cut and bodies[0].type != "else_clause":
            return bodies
        if len(bodies) > 1 or not (bodies or len(touched) == 1) or not touched[0].parts:
            while not node.type.endswith(("statement", "declaration")) and node.parent is not None:
                node = node.parent
            raise node.error(
                f"--lines cuts through this statement; the whole one is --lines {node.line}-{node.last_line}"
            )
        node = (bodies or touched)[0]


def _has_lines(block: Syntax, first: int, last: int) -> bool:
    return any(part.line <= last and first <= part.last_line for part in block.parts)


def _snippet(unit: Unit) -> Block:
    if not any("ggml_" in line for line, (file, _) in zip(unit.lines, unit.origins) if file == MAIN):
        raise GgmlNdError("the file has no call of ggml_reshape, ggml_view, ggml_permute, ggml_transpose or ggml_cont")
    declarations = Declarations(parse(unit, as_statements=True))
    last = declarations.root.children[-1]
    function = next((f for f in declarations.functions if f.head.node is last and f.name == "snippet"), None)
    if function is None or function.body is None:
        raise last.error("cannot parse this as C or C++; do its brackets match?")
    return Block(declarations, function, function.body.parts, "snippet")


def _whole(declarations: Declarations, function: CppFunction) -> Block:
    assert function.body is not None
    return Block(declarations, function, [function.body], "function")


def _lines(declarations: Declarations, defined: Sequence[CppFunction], first: int, last: int) -> Block | None:
    touched = [
        f for f in defined if f.head.node.file == MAIN and f.head.node.line <= last and first <= f.head.node.last_line
    ]
    if len(touched) > 1:
        raise GgmlNdError(f"lines {first}-{last} lie in several functions: {_listed(touched)}")
    if not touched:
        return None
    function, body = touched[0], touched[0].body
    assert body is not None
    if first <= body.line and (body.parts[-1] if body.parts else body).last_line <= last:
        return _whole(declarations, function)
    return Block(declarations, function, _statements_at(body, first, last), "lines")


def read_block(file: CFile, function: str | None = None, lines: tuple[int, int] | None = None) -> Block:
    unit = preprocess(replace(file, text=file.text.replace("\N{NO-BREAK SPACE}", " ")))  # as in code from a web page
    declarations = Declarations(parse(unit))
    defined = [candidate for candidate in declarations.functions if candidate.body is not None]
    if lines is not None:
        block = _lines(declarations, defined, *lines)
        if block is None and any(candidate.head.node.file == MAIN for candidate in defined):
            raise GgmlNdError(f"lines {lines[0]}-{lines[1]} lie in no function, or an #if leaves them out")
        if block is None:
            block = _snippet(unit)
            assert block.function.body is not None
            block = replace(block, statements=_statements_at(block.function.body, *lines), kind="lines")
        if function is not None and not f"::{block.function.name}".endswith(f"::{function.removeprefix('::')}"):
            raise GgmlNdError(f"lines {lines[0]}-{lines[1]} lie in {block.function.name}, not in {function}")
    else:
        chosen = _outermost(defined) if function is None else _named(defined, function)
        block = _snippet(unit) if chosen is None else _whole(declarations, chosen)
    for statement in block.statements:
        if statement.fault:
            raise statement.fault
    return block
