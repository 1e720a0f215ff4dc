"""Prints a tree of statements as C or as Python. No other code makes or reads the text of a statement."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ggml_nd.codegen.names import comment_lines
from ggml_nd.codegen.tree import (
    Assertion,
    Assignment,
    Comment,
    Compound,
    Declaration,
    Declarator,
    Evaluation,
    For,
    FunctionDefinition,
    If,
    Return,
    Statement,
    StructDefinition,
    called,
    variables_in,
)
from ggml_nd.shapes.expressions import (
    GOOD_BREAK,
    POOR_BREAK,
    Expression,
    Gap,
    Grouped,
    Initializer,
    Language,
    Name,
    chained,
)

INDENT = "    "
WIDTH = 120
_PACKED_WIDTH, _HEAD_WIDTH = 100, 125


def packed(items: Sequence[Any], separator: str, measure: Callable[[Any], int]) -> list[list[Any]]:
    """The items in as few rows as stay readable, when the separator stands between them."""
    rows: list[list[Any]] = []
    used = 0
    for item in items:
        used += len(separator) + measure(item)
        if not rows or used > _PACKED_WIDTH:
            rows.append([])
            used = measure(item)
        rows[-1].append(item)
    return rows


def _broken(margin: str, tokens: Sequence[str], hanging: str) -> list[str]:
    """The line, broken at its gaps so that it fits. A gap outside parentheses is preferred, and then a late one."""
    text, gaps, depth = margin, list[tuple[int, int, str]](), 0
    for token in tokens:
        depth += (token == "(") - (token == ")")
        gaps += [(len(text), depth, token)] if isinstance(token, Gap) else []
        text += token
    lines, start, lead = [], 0, ""
    while len(lead) + len(text) - start > WIDTH:
        room = start + WIDTH - len(lead)
        within = [gap for gap in gaps if start + len(margin) < gap[0] <= room]
        if not (best := [gap for gap in within if gap[2] is GOOD_BREAK] or within):
            break
        late = [gap for gap in best if gap[0] > start + (room - start) // 2] or best
        at = min(late, key=lambda gap: (gap[1], -gap[0]))[0]
        lines.append(lead + text[start:at])
        start, lead = at + 1, margin + hanging
    return [*lines, lead + text[start:]]


def _declarator_tokens(item: Declarator, language: Language = Language.C) -> list[str]:
    value = [] if item.value is None else [POOR_BREAK, "= ", *item.value.printed(language).tokens]
    return [item.name, "" if item.length is None else f"[{item.length}]", *value]


def width_of(item: Declarator) -> int:
    return sum(map(len, _declarator_tokens(item)))


def _joined(rows: Iterable[Sequence[str]]) -> list[str]:
    return [token for row in rows for token in (",", GOOD_BREAK, *row)][2:]


@dataclass(frozen=True)
class Printer:
    language: Language = Language.C
    wraps: bool = False  # whether a line above `WIDTH` is broken

    def text(self, statements: Iterable[Statement], margin: str = "") -> str:
        write = self._in_c if self.language is Language.C else self._in_python
        return "".join(f"{line}\n" for statement in statements for line in write(statement, margin))

    def rows(self, items: Iterable[Expression], margin: str) -> str:
        """The items of an initializer, one on each line."""
        return "\n".join(line for item in items for line in self._line(margin, [*self._tokens(item), ","]))

    def _tokens(self, expression: Expression) -> list[str]:
        return expression.printed(self.language).tokens

    def _comment(self, margin: str, text: str) -> list[str]:
        start = margin + ("// " if self.language is Language.C else "# ")
        if not self.wraps or len(start + text) <= WIDTH:
            return [start + text if text else ""]
        return textwrap.wrap(start + text, WIDTH, subsequent_indent=start, break_on_hyphens=False)

    def _line(self, margin: str, tokens: Sequence[str], remark: str = "", hanging: str = 2 * INDENT) -> list[str]:
        """A remark that does not fit behind the line goes above it."""
        line = margin + "".join(tokens) + (" // " if self.language is Language.C else "  # ") * bool(remark) + remark
        if not self.wraps or len(line) <= WIDTH:
            return [line]
        return [*(self._comment(margin, remark) if remark else []), *_broken(margin, tokens, hanging)]

    def _inner(self, body: Iterable[Statement], margin: str) -> list[str]:
        write = self._in_c if self.language is Language.C else self._in_python
        return [line for statement in body for line in write(statement, margin + INDENT)]

    def _declaration(self, declaration: Declaration) -> list[str]:
        return [f"{declaration.c_type} ", *_joined(map(_declarator_tokens, declaration.declarators))]

    def _in_c(self, statement: Statement, margin: str) -> list[str]:
        tokens, line, end = self._tokens, partial(self._line, margin), f"{margin}}}"
        match statement:
            case Comment(text):
                return self._comment(margin, text)
            case Assignment(target, value, remark):
                return line([*tokens(target), POOR_BREAK, "= ", *tokens(value), ";"], remark)
            case Evaluation(value, remark):
                return line([*tokens(value), ";"], remark)
            case Return(value, remark):
                return line(["return", *([" ", *tokens(value)] if value else []), ";"], remark)
            case Assertion(conditions):
                return line([*tokens(called("GGML_ASSERT", chained("&&", conditions))), ";"])
            case Declaration(c_type, [Declarator(name, Initializer(items))], is_tall=True):
                rows = packed([item.text() for item in items], ", ", len)
                return [
                    f"{margin}{c_type} {name}[] = {{",
                    *(f"{margin}{INDENT}{', '.join(r)}," for r in rows),
                    f"{end};",
                ]
            case Declaration(_, declarators, remark):
                return line([*self._declaration(statement), ";"], remark) if declarators else []
            case If(test, then, otherwise):
                rest = [f"{end} else {{", *self._inner(otherwise, margin)] if otherwise else []
                return [*line(["if ", *tokens(Grouped(test)), " {"]), *self._inner(then, margin), *rest, end]
            case For(i, first, stop, body, c_type):
                head = [f"for ({c_type} {i} = ", *tokens(first), f"; {i} < ", *tokens(stop), f"; {i}++) {{"]
                return [*line(head), *self._inner(body, margin), end]
            case Compound(body, has_braces=True):
                return [f"{margin}{{", *self._inner(body, margin), end]
            case Compound(body):
                return [text for inner in body for text in self._in_c(inner, margin)]
            case StructDefinition(c_type, members):
                return [f"{c_type} {{", *self._inner(members, margin), "};"]
        assert isinstance(statement, FunctionDefinition)
        return self._c_function(statement)

    def _c_function(self, function: FunctionDefinition) -> list[str]:
        title = [line for text in comment_lines(function.remark) for line in self._comment("", text)]
        if function.body is None:
            head, parameters = f"{function.result_type} {function.name}", map(self._declaration, function.parameters)
            return [*title, *self._line("", [head, "(", *_joined(parameters), ")", ";"])]
        used, names = variables_in(function.body), (x.declarators[0].name for x in function.parameters)
        unused = [Evaluation(called("GGML_UNUSED", Name(name))) for name in names if name not in used]
        return [*title, self.opening(replace(function, body=[*unused, *function.body])), "}"]

    def opening(self, function: FunctionDefinition) -> str:
        """A function's head and statements in C, without the closing brace."""
        head, parameters = f"{function.result_type} {function.name}", list(map(self._declaration, function.parameters))
        opening = ["".join([head, "(", *_joined(parameters), ") {"])]
        if self.wraps and len(opening[0]) > WIDTH:
            opening = [f"{head}(", *self._line(2 * INDENT, [*_joined(parameters), ") {"], hanging="")]
        elif len(opening[0]) > _HEAD_WIDTH:
            *rows, last = map(", ".join, packed(list(map("".join, parameters)), ", ", len))
            opening = [f"{head}(", *(f"{2 * INDENT}{row}," for row in rows), f"{2 * INDENT}{last}) {{"]
        return "\n".join([*opening, *self._inner(function.body or [], "")])

    def _in_python(self, statement: Statement, margin: str) -> list[str]:
        """Only plans are printed as Python, and their one chain of calls needs few kinds of statement."""
        tokens, line = self._tokens, partial(self._line, margin)
        match statement:
            case Comment(text):
                return self._comment(margin, text)
            case Assignment(target, value, remark):
                return line([*tokens(target), " = ", *tokens(value)], remark)
            case Return(Expression() as value, remark):
                return line(["return ", *tokens(value)], remark)
            case Assertion(conditions):
                return [f"{margin}assert {condition.text(self.language)}" for condition in conditions]
            case Declaration(_, declarators, remark):
                return [text for item in declarators for text in line(_declarator_tokens(item, self.language), remark)]
            case If(test, then, []):
                return [*line(["if ", *tokens(test), ":"]), *self._inner(then, margin)]
            case FunctionDefinition(_, name, parameters, list(body), remark):
                head = f"def {name}({', '.join(x.declarators[0].name for x in parameters)}):"
                return [*(f"# {text}" for text in comment_lines(remark)), head, *self._inner(body, margin)]
        raise AssertionError(f"{statement} has no form in Python")
