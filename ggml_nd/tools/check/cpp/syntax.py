"""Preprocessed C or C++ to a syntax tree whose nodes know where the user wrote them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from ggml_nd.errors import GgmlNdError, SourceError
from ggml_nd.tools.check.cpp.preprocessor import MAIN, Unit

if TYPE_CHECKING:
    from tree_sitter import Node

MAX_DEPTH = 200
INSTALL_ADVICE = 'run `pip install ".[check]"` in the checkout of ggml-nd'
_SNIPPET_START = "void snippet() { "
# Such as __STATIC_INLINE__ or MY_API, when the header that defines it is missing.
_MACRO_BEFORE_FUNCTION = re.compile(
    rb"^[ \t]*[A-Z_][A-Z\d_]{2,}(?=\s+(?!const\b)[\w:]+(?:<[^;(){}]{0,200}>)?(?:[\s*&]+[\w:]+){1,5}\s*\()", re.M
)
_SPACED_LESS_THAN = re.compile(rb"(?<= )(?<!template )(?<!operator )< ")


class PlacedError(GgmlNdError):
    """An error that shows its place in the code already."""


class Syntax:
    def __init__(self, node: Node, parent: Syntax | None, unit: Unit, data: bytes) -> None:
        self._node, self._data = node, data
        self.parent, self.unit, self.type = parent, unit, node.type
        self.start, self.end = node.start_byte, node.end_byte

    @cached_property
    def text(self) -> str:
        return self._data[self.start : self.end].decode(errors="replace").strip()

    @cached_property
    def children(self) -> list[Syntax]:
        return [Syntax(child, self, self.unit, self._data) for child in self._node.children]

    @cached_property
    def parts(self) -> list[Syntax]:
        """The children that are no punctuation or keywords."""
        return [child for child in self.children if child._node.is_named]

    @cached_property
    def _fields(self) -> dict[str | None, list[Syntax]]:
        fields: dict[str | None, list[Syntax]] = {}
        for index, child in enumerate(self.children):
            fields.setdefault(self._node.field_name_for_child(index), []).append(child)
        return fields

    def all(self, field: str) -> list[Syntax]:
        return self._fields.get(field, [])

    def get(self, field: str) -> Syntax | None:
        found = self._fields.get(field)
        return found[0] if found else None

    def __getitem__(self, field: str) -> Syntax:
        found = self._fields.get(field)
        if not found:
            raise self.error("cannot parse this as C or C++")
        return found[0]

    def find(self, *types: str) -> Syntax | None:
        return next((child for child in self.children if child.type in types), None)

    def walk(self) -> Iterator[Syntax]:
        """Itself and all below it, in the order of the text."""
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending += reversed(node.children)

    def _origin(self, row: int) -> tuple[str, int]:
        return self.unit.origins[min(row, len(self.unit.origins) - 1)]

    @property
    def file(self) -> str:
        return self._origin(self._node.start_point[0])[0]

    @property
    def line(self) -> int:
        return self._origin(self._node.start_point[0])[1]

    @property
    def last_line(self) -> int:
        return self._origin(self._node.end_point[0])[1]

    @property
    def place(self) -> str:
        return f"line {self.line}" if self.file == MAIN else f"{self.file.removeprefix('./')}, line {self.line}"

    def error(self, problem: str, advice: str = "") -> PlacedError:
        """With carets under this node, or under its whole line if it came out of a macro."""
        line = "".join(self.unit.text_of(self.file).split("\n")[self.line - 1 : self.line])
        words = self.text.partition("\n")[0][:200].split()
        found = re.search(r"\s*".join(map(re.escape, words)), line) if words else None
        start, end = found.span() if found else (len(line) - len(line.lstrip()), len(line))
        return PlacedError(str(SourceError(f"{self.place}: {problem}", line, start, end, advice)))

    @cached_property
    def fault(self) -> PlacedError | None:
        """Why this cannot be run: a syntax error in it, or too deep a nesting."""
        pending = [(self, 0)]
        while pending:
            node, depth = pending.pop()
            if depth > MAX_DEPTH:
                return node.error(f"code may nest at most {MAX_DEPTH} deep")
            if node._node.is_missing:
                return node.error(f"expected {node.type} here")
            if node._node.is_error:
                return node.error("cannot parse this as C or C++")
            pending += [(child, depth + 1) for child in reversed(node.children)]
        return None


def parse(unit: Unit, as_statements: bool = False) -> Syntax:
    """With `as_statements`, what follows the last header is taken as the body of a function."""
    try:
        import tree_sitter
        import tree_sitter_cpp
    except ImportError:
        raise GgmlNdError(f"check needs a C++ parser: {INSTALL_ADVICE}") from None
    lines = list(unit.lines)
    if as_statements:
        first = max((index + 1 for index, (file, _) in enumerate(unit.origins) if file != MAIN), default=0)
        lines += [";}"]
        lines[first] = _SNIPPET_START + lines[first]
    data = "\n".join(lines).encode()
    # The grammar would take `a < b ? a : c > (d)` for a template. It is shown <=, and the nodes keep the true text.
    shown = _SPACED_LESS_THAN.sub(b"<=", _MACRO_BEFORE_FUNCTION.sub(lambda match: b" " * len(match[0]), data))
    tree = tree_sitter.Parser(tree_sitter.Language(tree_sitter_cpp.language())).parse(shown)
    return Syntax(tree.root_node, None, unit, data)


def path_of(name: Syntax) -> tuple[str, ...]:
    """The parts of `a::b<T>::c`, without template arguments. A leading `::` gives an empty first part."""
    text, count = name.text, 1
    while count and "<" in text:
        text, count = re.subn(r"<[^<>]*>", "", text)
    return tuple(part.strip() for part in text.split("::"))


@lru_cache(maxsize=4096)
def called_name(call: Syntax) -> str:
    return "::".join(filter(None, path_of(call["function"])))


def template_arguments(name: Syntax) -> list[Syntax]:
    while (inner := name.get("name")) is not None and name.get("arguments") is None:
        name = inner
    arguments = name.get("arguments")
    return arguments.parts if arguments else []


@lru_cache(maxsize=4096)
def written_names(node: Syntax) -> frozenset[str]:
    """The variables that this code assigns to, in whole or in part."""
    targets = (
        part.get("left") or part.get("argument")
        for part in node.walk()
        if part.type in ("assignment_expression", "update_expression")
    )
    return frozenset(name for target in targets if target for name in root_names(target))


def root_names(target: Syntax) -> list[str]:
    """`a` for `a.b[i]` or `*a`, and both for `std::tie(a, b)`."""
    while target.type != "call_expression" and target.parts:
        target = target.parts[-1 if target.parts[0].type == "this" else 0]
    return re.findall(r"\w+", target["arguments"].text) if target.type == "call_expression" else [target.text]
