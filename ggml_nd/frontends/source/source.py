"""Python to a syntax tree, within limits. It is never run."""

from __future__ import annotations

import ast
import re
import textwrap
import warnings
from contextlib import suppress
from dataclasses import dataclass

from ggml_nd.errors import GgmlNdError, SourceError

MAX_DEPTH = 150


@dataclass(frozen=True)
class PythonSource:
    text: str
    statements: list[ast.stmt]

    def _offset(self, line: int, column: int) -> int:
        lines = self.text.split("\n")
        return sum(len(text) + 1 for text in lines[: line - 1]) + len(lines[line - 1].encode()[:column].decode())

    def error(self, problem: str, node: ast.expr | ast.stmt, advice: str = "") -> SourceError:
        source, file = getattr(node, "origin", (self, ""))
        if source is not self:
            found: SourceError = source.error(f"in {file}: {problem}", node, advice)
            return found
        start, end = (
            self._offset(node.lineno, node.col_offset),
            self._offset(node.end_lineno or 1, node.end_col_offset or 0),
        )
        method = node.func if isinstance(node, ast.Call) else node
        if isinstance(method, ast.Attribute) and not isinstance(method.value, ast.Name):  # one link of a chain
            start = self._offset(method.end_lineno or 1, method.end_col_offset or 0) - len(method.attr)
        return SourceError(problem, self.text, start, end, advice)


def _depth(tree: ast.AST) -> int:
    depth, level = 0, [tree]
    while level:
        depth, level = depth + 1, [child for node in level for child in ast.iter_child_nodes(node)]
    return depth


def parse_file(text: str) -> PythonSource:
    too_deep = GgmlNdError(f"Python may nest or chain at most {MAX_DEPTH} deep")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
    except SyntaxError as error:
        if "too many nested" in error.msg:
            raise too_deep from None
        start = sum(len(line) + 1 for line in text.split("\n")[: (error.lineno or 1) - 1]) + (error.offset or 1) - 1
        raise SourceError(f"this is not valid Python: {error.msg}", text, start, start + 1) from None
    except (RecursionError, MemoryError):
        raise too_deep from None
    except ValueError as error:
        raise GgmlNdError(f"this is not valid Python: {error}") from None
    if _depth(tree) > MAX_DEPTH:
        raise too_deep
    return PythonSource(text, tree.body)


def parse_pasted(text: str) -> PythonSource:
    text = re.sub(r"(?m)^\s*(>>> |```.*)", "", text).rstrip()
    try:
        return parse_file(textwrap.dedent(text))
    except SourceError:
        # A selection often starts in the middle of a line, or leaves out the brackets around a chain.
        flush = re.sub(r"(?m)^[ \t]+", "", text)
        for attempt in (flush, re.sub(r"[ \t]*(#.*)?\n(?=\.\w)", " ", flush)):
            with suppress(SourceError):
                source = parse_file(attempt)
                if not any(hasattr(statement, "body") for statement in source.statements):  # there, indents matter
                    return source
        raise
