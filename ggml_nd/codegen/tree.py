"""The tree of statements that plans, `to_c`, `gen` and ports are all built as. `printer.py` turns it into text."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ggml_nd.shapes.dtypes import DType
from ggml_nd.shapes.expressions import (
    Expression,
    FunctionCall,
    Initializer,
    Member,
    Name,
    Prefix,
    Subscript,
    Token,
    TreeNode,
)

TENSOR = "struct ggml_tensor *"
CTX, NULL = Name("ctx"), Token("NULL")


class Statement(TreeNode):
    def bodies(self) -> Sequence[list[Statement]]:
        """The lists of statements that it encloses."""
        return ()


@dataclass
class Comment(Statement):
    text: str  # one line that is safe in a comment; without any, the statement is an empty line


@dataclass
class Assignment(Statement):
    target: Expression
    value: Expression
    remark: str = ""


@dataclass
class Evaluation(Statement):
    value: Expression
    remark: str = ""


@dataclass
class Return(Statement):
    value: Expression | None = None
    remark: str = ""


@dataclass
class Assertion(Statement):
    conditions: Sequence[Expression]


@dataclass(frozen=True)
class Declarator(TreeNode):
    name: str
    value: Expression | None = None
    length: int | str | None = None  # of an array; "" leaves it to the initializer


@dataclass
class Declaration(Statement):
    """Variables, members or one parameter, of one type. Without a declarator it prints nothing."""

    c_type: str
    declarators: list[Declarator]
    remark: str = ""
    is_tall: bool = False  # whether the items of its one array stand on lines of their own


@dataclass
class If(Statement):
    test: Expression
    then: list[Statement]
    otherwise: list[Statement] = field(default_factory=list)

    def bodies(self) -> Sequence[list[Statement]]:
        return self.then, self.otherwise


@dataclass
class For(Statement):
    """A loop that counts from `first` up to, and without, `end`."""

    counter: str
    first: Expression
    end: Expression
    body: list[Statement]
    c_type: str = "int64_t"

    def bodies(self) -> Sequence[list[Statement]]:
        return [self.body]


@dataclass
class Compound(Statement):
    """Statements in a scope of their own. Without `has_braces`, it only keeps a place for some that come later."""

    body: list[Statement]
    has_braces: bool = True

    def bodies(self) -> Sequence[list[Statement]]:
        return [self.body]


@dataclass
class StructDefinition(Statement):
    c_type: str
    members: list[Declaration]


@dataclass
class FunctionDefinition(Statement):
    result_type: str  # with its qualifiers, as in `static void`
    name: str
    parameters: list[Declaration]
    body: list[Statement] | None  # None for a prototype
    remark: str = ""  # it may be a user's text, and have several lines


def declared(c_type: str, name: str, value: Expression | None = None, length: int | str | None = None) -> Declaration:
    return Declaration(c_type, [Declarator(name, value, length)])


def declared_array(c_type: str, name: str, items: Iterable[Expression]) -> Declaration:
    return declared(f"const {c_type}", name, Initializer(tuple(items)), length="")


CTX_PARAMETER = declared("struct ggml_context *", "ctx")


def called(function: str, *arguments: Expression | int) -> FunctionCall:
    return FunctionCall(function, tuple(Token(x) if isinstance(x, int) else x for x in arguments))


def extent(tensor: Expression, dim: int, array: str = "ne") -> Expression:
    return Subscript(Member(tensor, array), Token(dim))


def type_constant(dtype: DType) -> Token:
    return Token(f"GGML_TYPE_{dtype.name.upper()}")


def float_token(digits: str, suffix: str = "f") -> Expression:
    """A float from the digits that Python or NumPy gives for it."""
    if digits == "-inf":
        return Prefix("-", float_token("inf"))
    return Token({"inf": "INFINITY", "nan": "NAN"}.get(digits, digits + suffix))


def quoted(text: str) -> Token:
    """A user's text as a string literal, escaped so that it can neither end the literal nor start a trigraph."""
    escaped = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in text.encode())
    return Token(f'"{"".join(escaped)}"')


def walk(roots: Iterable[TreeNode]) -> Iterator[TreeNode]:
    """Every node of the trees, in the order in which they are printed."""
    stack = list(roots)[::-1]
    while stack:
        yield (node := stack.pop())
        stack += list(node.parts())[::-1]


def variables_in(roots: Iterable[TreeNode]) -> set[str]:
    return {node.name for node in walk(roots) if isinstance(node, Name)}


def functions_in(roots: Iterable[TreeNode]) -> list[str]:
    return [node.function for node in walk(roots) if isinstance(node, FunctionCall)]


def substituted(item: Any, change: Callable[[TreeNode], Any]) -> Any:
    """A copy of a tree, in which each node for which `change` gives something is replaced by that."""
    if isinstance(item, tuple | list):
        return type(item)(substituted(part, change) for part in item) if type(item) in (tuple, list) else item
    if not isinstance(item, TreeNode):
        return item
    return change(item) or type(item)(**{name: substituted(part, change) for name, part in vars(item).items()})
