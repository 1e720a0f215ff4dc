"""Sizes, shapes and axes as people type them."""

from __future__ import annotations

import ast
import bisect
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.orders import checked_shape
from ggml_nd.shapes.size import MAX_SIZE, Shape, Size, as_int, choose, parameter, symbol, terms_of

NAME = r"[^\W\d]\w*"
_MAX_TEXT = 10_000
_MAX_EXPONENT = 64
_OPERATORS: dict[type[ast.operator], Callable[[Any, Any], Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_WRAPPED = re.compile(r"(?:\w+\s*=\s*)?(?:torch\.Size|TensorShape|tuple)?\s*([(\[{])(.*)[)\]}]", re.S)


def arithmetic(op: ast.operator, a: Size, b: Size) -> Size:
    if type(op) not in _OPERATORS:
        raise GgmlNdError("a size may use only + - * // % and **")
    if isinstance(op, ast.Pow) and not (isinstance(b, int) and 0 <= b <= _MAX_EXPONENT):
        raise GgmlNdError(f"an exponent must be a known number from 0 to {_MAX_EXPONENT}, not {b}")
    if isinstance(op, ast.FloorDiv | ast.Mod) and b == 0:
        raise GgmlNdError(f"the size {a} is divided by 0")
    result = _OPERATORS[type(op)](a, b)
    if any(abs(count) > MAX_SIZE for count in terms_of(result).values()):
        raise GgmlNdError("this size overflows ggml's 64-bit sizes")
    return result


def parse_size(text: str) -> Size:
    """A number, a name, or arithmetic on them."""
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    problem = GgmlNdError(f"cannot read {text[:60]!r} as a size: write a whole number, a name, or a product of those")
    if len(text) > _MAX_TEXT or re.search(r"\b0[\dxX]", text):  # 1,024 is no shape of two axes
        raise problem
    # Names are numbered first, since one may be a keyword of Python.
    word = rf"\b(?!(?:if|else)\b){NAME}" if "<" in text else rf"\b{NAME}"
    names = list(dict.fromkeys(re.findall(word, text)))
    numbered = re.sub(word, lambda match: f"n{names.index(match[0])}", text)

    def value(node: ast.expr) -> Size:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return symbol(names[int(name[1:])])
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, op, right):
                return arithmetic(op, value(left), value(right))
            case ast.IfExp(ast.Compare(left, [ast.Lt()], [right]), below, otherwise):
                return choose(value(left) - value(right), value(below), value(otherwise))
            case ast.Call(ast.Name(mark), [ast.Name(name)], []) if names[int(mark[1:])] == "signed":
                return parameter(names[int(name[1:])])
        raise problem

    try:
        return value(ast.parse(numbered, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise problem from None


def _items(text: str) -> list[str]:
    text = text.strip()
    while (wrapped := _WRAPPED.fullmatch(text)) and not re.match(r"[^(\[{]*[)\]}]", wrapped[2]):
        text = wrapped[2].strip()
    if "," in text:
        return text.removesuffix(",").split(",")
    text = re.sub(r"\s*(\*|//|\+)\s*", r"\1", text.replace("\N{MULTIPLICATION SIGN}", " "))
    return re.sub(r"(?<=[\dA-Z])\s*x\s*(?=[-\dA-Z])|(?<=\d)\s*X\s*(?=\d)", " ", text).split()


def parse_shape(text: str) -> Shape:
    """`(2, 3)`, `[2,3]`, `2x3`, `2 3`, `torch.Size([2, 3])` or `B,H*W,C`."""
    return checked_shape(parse_size(item) for item in _items(text))


def parse_axes(text: str) -> tuple[int, ...]:
    return tuple(as_int(parse_size(item), "an axis") for item in _items(text))


def as_shape(value: Any) -> Shape:
    """From text, or from a sequence of numbers and names."""
    if isinstance(value, str):
        return parse_shape(value)
    if not isinstance(value, Iterable):
        return checked_shape(value)
    return checked_shape(parse_size(size) if isinstance(size, str) else size for size in value)


def checked_sizes(sizes: Any, least: int = 0) -> dict[str, int]:
    if not isinstance(sizes, Mapping | None):
        raise GgmlNdError(f"sizes must map names to numbers, not be {sizes!r}")
    result = {str(name): as_int(value, f"the size {name}") for name, value in (sizes or {}).items()}
    for name, value in result.items():
        if abs(value) > MAX_SIZE:
            raise GgmlNdError(f"the size {name} overflows 64 bits")
        if value < least:
            raise GgmlNdError(f"the size {name} is negative: {value}")
    return result


def run_time_sizes(sizes: Any) -> dict[str, int]:
    """Which of these may be negative is for the program to say."""
    return checked_sizes(sizes, -MAX_SIZE)


def parse_meanings(items: Iterable[str]) -> dict[str, Size]:
    """`p=2 n=h*w`, also with commas between them or spaces around the signs."""
    sizes: dict[str, Size] = {}
    for item in re.sub(r"\s*=\s*", "=", " ".join(items)).replace(",", " ").split():
        name, _, text = item.partition("=")
        if not text or not re.fullmatch(rf"{NAME}(\.{NAME})*", name):
            raise GgmlNdError(f"expected NAME=SIZE, not {item!r}; put a pattern in quotes")
        if sizes.setdefault(name, value := parse_size(text)) != value:
            raise GgmlNdError(f"the size {name} is given twice, as {sizes[name]} and {value}")
    return sizes


def parse_assignments(items: Iterable[str]) -> dict[str, int]:
    return checked_sizes(parse_meanings(items))


def fresh_name(wanted: str, taken: set[str]) -> str:
    """`wanted`, with a number if needed. The result is added to `taken`."""

    def numbered(number: int) -> str:
        return wanted if number == 1 else f"{wanted}{'_' if wanted[-1].isdigit() else ''}{number}"

    # By bisection, as a model may have thousands of unnamed constants.
    free = next(2**power for power in itertools.count() if numbered(2**power) not in taken)
    name = numbered(bisect.bisect(range(free), False, free // 2 + 1, key=lambda n: numbered(n) not in taken))
    taken.add(name)
    return name
