"""What the ggml functions in hand-written code do, on nodes in place of tensors."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.graph.node import Node, span
from ggml_nd.graph.rules import call
from ggml_nd.graph.spelling import used_dims
from ggml_nd.shapes.dtypes import DType
from ggml_nd.shapes.orders import GGML_DIMS, checked_permutation
from ggml_nd.shapes.size import numbers

# They change no value, and return their tensor.
ANNOTATIONS = ("ggml_set_name", "ggml_format_name", "ggml_set_input", "ggml_set_output")
_BUILDER = re.compile(r"ggml_(reshape|view|cont|repeat)_([1-4])d|ggml_(permute|transpose|cont|dup|nd_permute|reshape)")
_QUERIES = {
    "ggml_is_contiguous": lambda x: int(x.is_contiguous),
    "ggml_is_contiguously_allocated": lambda x: int(span(x.ne, x.nb) == x.count),
    "ggml_nelements": lambda x: x.count,
    "ggml_nrows": lambda x: x.ne[1] * x.ne[2] * x.ne[3],
    "ggml_n_dims": lambda x: used_dims(x.ne),
    "ggml_element_size": lambda x: x.dtype.block_bytes,
    "ggml_nbytes": lambda x: x.dtype.byte_count(x.count),
}
_OF_TYPES = {
    "ggml_type_size": lambda dtype: dtype.block_bytes,
    "ggml_blck_size": lambda dtype: dtype.block,
    "ggml_row_size": lambda dtype, count: dtype.byte_count(count),
}


class WouldAbortError(GgmlNdError):
    """The code is readable, and wrong: it would abort, crash or read out of bounds."""


def is_builder(name: str) -> bool:
    return bool(_BUILDER.fullmatch(name)) and name not in ("ggml_repeat_1d", "ggml_repeat_2d", "ggml_repeat_3d")


def is_tensor_query(name: str) -> bool:
    return name in _QUERIES


def is_type_query(name: str) -> bool:
    return name in _OF_TYPES


def is_known(name: str) -> bool:
    return is_builder(name) or is_tensor_query(name) or is_type_query(name)


def query(name: str, arguments: Sequence[Any]) -> int:
    is_fit = len(arguments) == 1 + (name == "ggml_row_size") and isinstance(
        arguments[0], Node if name in _QUERIES else DType
    )
    if not is_fit or not all(isinstance(argument, int) for argument in arguments[1:]):
        raise GgmlNdError(f"these arguments do not fit {name}")
    function: Any = _QUERIES.get(name) or _OF_TYPES[name]
    return int(function(*arguments))


def byte_strides(x: Node) -> list[int]:
    return [x.dtype.byte_count(stride) for stride in numbers(x.nb)]


def build(name: str, x: Node, arguments: Sequence[Any]) -> Node:
    """`arguments` follow the context and the tensor."""
    match = _BUILDER.fullmatch(name)
    assert match is not None
    op, dims = match[1] or match[3], int(match[2] or 0)
    if name == "ggml_reshape" and len(arguments) == 1 and isinstance(arguments[0], Node):
        return build("ggml_reshape_4d", x, arguments[0].ne)
    kinds = [int, list, list] if op == "nd_permute" else [int] * {"permute": 4, "view": 2 * dims}.get(op, dims)
    if len(arguments) != len(kinds) or not all(map(isinstance, arguments, kinds)):
        raise GgmlNdError(f"{name} takes a context, a tensor and {len(kinds)} more arguments, all whole numbers")
    ne = (*arguments[:dims], *[1] * (GGML_DIMS - dims))
    try:
        return _build(op, x, ne, dims, arguments)
    except GgmlNdError as error:
        raise WouldAbortError(str(error).replace("ggml_reshape", name) if op == "cont" else str(error)) from None


def _build(op: str, x: Node, ne: tuple[int, ...], dims: int, arguments: Sequence[Any]) -> Node:
    if op in ("permute", "transpose"):
        return call("permute", [x], tuple(arguments) or (1, 0, 2, 3))
    if op in ("cont", "dup"):
        return call("reshape", [call("cont", [x])], ne) if dims else call("cont", [x])
    if op == "nd_permute":
        rank, shape, axes = arguments
        if not 0 <= rank <= min(len(shape), len(axes)):
            raise GgmlNdError(f"ggml_nd_permute would read {rank} entries of shorter arrays")
        return call(op, [x], tuple(shape[:rank]), checked_permutation(axes[:rank], shape[:rank]))
    if op == "view":
        size = x.dtype.block_bytes
        if any(amount % size for amount in arguments[dims:]):
            raise GgmlNdError(f"ggml_view takes its strides and offset in bytes, so they must be multiples of {size}")
        *strides, offset = (amount // size for amount in arguments[dims:])
        return call(op, [x], ne, tuple(strides), offset)
    if op == "reshape" and not x.is_contiguous:
        raise GgmlNdError("ggml_reshape of a non-contiguous tensor aborts; put ggml_cont before it")
    return call(op, [x], ne)
