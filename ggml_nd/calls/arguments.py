"""The C function and arguments that a node stands for."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ggml_nd.calls.definitions import OPS
from ggml_nd.calls.node import Node
from ggml_nd.shapes.reals import Number, Real, as_number, sizes_of
from ggml_nd.shapes.size import Shape, Size

OWN_PREFIX = "ggml_nd_"  # of the functions of ggml_nd.h
_LEAST_FLOAT, _FLOAT_OVERFLOW = 2.0**-150, 2.0**128 - 2.0**103


@dataclass(frozen=True)
class Bytes:
    """A number of elements of the first source's type, passed as bytes."""

    elements: Size


@dataclass(frozen=True)
class Int:
    """A size passed as a C `int`; a bare size is an `int64_t`."""

    value: Size


@dataclass(frozen=True)
class ArrayArgument:
    c_type: str
    values: Shape


@dataclass(frozen=True)
class Named:
    """A constant of ggml.h."""

    text: str
    value: int


@dataclass(frozen=True)
class Operand:
    """One of the node's sources."""

    place: int


def used_dims(ne: Shape) -> int:
    return max([1, *(dim + 1 for dim, size in enumerate(ne) if size != 1)])


def _flattened(arguments: tuple[Any, ...]) -> Iterator[Any]:
    for argument in arguments:
        yield from argument if isinstance(argument, tuple) else [argument]


def _within_range(number: Number) -> Number:
    """Compilers warn of a float literal that rounds to 0 or to infinity."""
    if isinstance(number, Real) or _LEAST_FLOAT < abs(number) < _FLOAT_OVERFLOW:
        return number
    return number * (0.0 if abs(number) < 1 else math.inf)


def _typed(c_type: str, value: Any) -> Any:
    """The C type decides how a value is passed, not the value's own."""
    if isinstance(value, tuple):
        return ArrayArgument(c_type.partition("[")[0], value)
    if c_type == "bool":
        return Named(str(bool(value)).lower(), bool(value))
    if c_type == "float":
        return _within_range(as_number(value))
    return Int(value) if isinstance(value, Size) and c_type not in ("int64_t", "size_t") else value


def spell(node: Node) -> tuple[str, list[Any]]:
    """The function, and the arguments that follow the context and the source tensors. None is NULL."""
    match node.op, node.args:
        case "reshape", (ne,):
            return f"ggml_reshape_{used_dims(ne)}d", list(ne[: used_dims(ne)])
        case "view", (ne, strides, offset):
            dims = len(strides) + 1
            return f"ggml_view_{dims}d", [*ne[:dims], *map(Bytes, strides), Bytes(offset)]
        case "nd_permute", (shape, axes):
            return "ggml_nd_permute", [Int(len(shape)), ArrayArgument("int64_t", shape), ArrayArgument("int", axes)]
        case "foreign", (function, types, values, *_):
            return function, list(map(_typed, types, values))
        case "choose", (test,):
            return "", [test]
        case "leaf" | "call" | "result" | "mark", _:
            return "", []
    op = OPS[node.op]
    return op.function, list(map(_typed, op.parameters[len(node.sources) :], _flattened(node.args)))


def whole_call(node: Node) -> tuple[str, list[Any]]:
    """The function, and all that follows the context."""
    function, arguments = spell(node)
    return function, arguments if node.op == "foreign" else [*map(Operand, range(len(node.sources))), *arguments]


def sizes_used(node: Node) -> list[Size]:
    """Every size among the node's arguments."""
    sizes: list[Size] = []
    for argument in spell(node)[1]:
        match argument:
            case Bytes(size) | Int(size):
                sizes.append(size)
            case ArrayArgument(_, values):
                sizes.extend(values)
            case Real():
                sizes += sizes_of(argument)
            case _ if isinstance(argument, Size):
                sizes.append(argument)
    return sizes
