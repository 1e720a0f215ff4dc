"""The C function and arguments that a node stands for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ggml_nd.graph.node import Node
from ggml_nd.shapes.size import Shape, Size


@dataclass(frozen=True)
class Bytes:
    """A number of elements of the first source's type, passed as bytes."""

    elements: Size


@dataclass(frozen=True)
class Int:
    """A size passed as a C `int`; a bare size is an `int64_t`."""

    value: Size


@dataclass(frozen=True)
class Array:
    c_type: str
    values: Shape


def used_dims(ne: Shape) -> int:
    return max([1, *(dim + 1 for dim, size in enumerate(ne) if size != 1)])


def spell(node: Node) -> tuple[str, list[Any]]:
    """The function, and the arguments that follow the context and the source tensors."""
    match node.op, node.args:
        case "reshape", (ne,):
            return f"ggml_reshape_{used_dims(ne)}d", list(ne[: used_dims(ne)])
        case "view", (ne, strides, offset):
            dims = len(strides) + 1
            return f"ggml_view_{dims}d", [*ne[:dims], *map(Bytes, strides), Bytes(offset)]
        case "repeat", (ne,):
            return "ggml_repeat_4d", list(ne)
        case "permute" | "pad_ext", (numbers,):
            return f"ggml_{node.op}", [Int(number) for number in numbers]
        case "concat", (dim,):
            return "ggml_concat", [Int(dim)]
        case "nd_permute", (shape, axes):
            return "ggml_nd_permute", [Int(len(shape)), Array("int64_t", shape), Array("int", axes)]
    return f"ggml_{node.op}", list(node.args)


def sizes_used(node: Node) -> list[Size]:
    """Every size among the node's arguments."""
    sizes: list[Size] = []
    for argument in spell(node)[1]:
        match argument:
            case Bytes(size) | Int(size):
                sizes.append(size)
            case Array(_, values):
                sizes.extend(values)
            case _ if isinstance(argument, Size):
                sizes.append(argument)
    return sizes
