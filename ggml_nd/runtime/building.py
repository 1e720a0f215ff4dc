"""Nodes to ggml tensors in a context."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any

from ggml_nd.calls.arguments import OWN_PREFIX, ArrayArgument, Bytes, Int, Named, Operand, whole_call
from ggml_nd.calls.hazards import hazards
from ggml_nd.calls.marks import PRECISION_F32
from ggml_nd.calls.node import Node, leaf
from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime.abi import InitParams, head
from ggml_nd.runtime.library import Library, bundled
from ggml_nd.shapes.dtypes import DType, dtype_by_id
from ggml_nd.shapes.size import numbers

_ALIGNMENT = 16
_OBJECT_HEADER = 32
_AXIS_BYTES = 16


def most_nodes(nodes: Iterable[Node]) -> int:
    """In the ggml graph of these."""
    return sum(node.traits.most_tensors for node in nodes)


def byte_count(node: Node) -> int:
    return node.dtype.byte_count(numbers([node.count])[0])


def _slots(node: Node, overhead: int) -> int:
    """Bytes of context for a node, without its data."""
    if not node.traits.is_one_pass:
        return overhead * node.traits.most_tensors
    parameters = _OBJECT_HEADER + _AXIS_BYTES * (len(node.args[0]) + 5)
    return (overhead + parameters) * (1 if node.sources[0].is_contiguous else 2)


def context_bytes(lib: Library, nodes: Iterable[Node], with_data: bool) -> int:
    overhead, total = lib.ggml_tensor_overhead(), 0
    for node in nodes:
        total += _slots(node, overhead)
        if with_data and not node.is_view:
            passes = 2 if node.traits.is_one_pass and not node.sources[0].is_contiguous else 1
            total += passes * -(-byte_count(node) // _ALIGNMENT) * _ALIGNMENT
    return total


def require_room(lib: Library, ctx: int, nodes: Sequence[Node]) -> None:
    needed = context_bytes(lib, nodes, with_data=not lib.ggml_get_no_alloc(ctx))
    free = lib.ggml_get_mem_size(ctx) - lib.ggml_used_mem(ctx)
    if needed > free:
        raise GgmlNdError(
            f"the ggml context is full: these {len(nodes)} calls need {needed:,} bytes and {free:,} are left. "
            "Give ggml_init a larger mem_size."
        )


def new_context(lib: Library, size: int) -> tuple[int, Any]:
    """A no_alloc context, and the memory that must outlive it. ggml aborts if its own allocation fails."""
    memory = ctypes.create_string_buffer(size + _ALIGNMENT)
    start = -(-ctypes.addressof(memory) // _ALIGNMENT) * _ALIGNMENT
    return lib.ggml_init(InitParams(size, start, True)), memory


def refuse_hazards(lib: Library, backend: str, nodes: Iterable[Node], description: str = "") -> None:
    for node in nodes:
        for hazard in hazards(node):
            if hazard.is_fatal and hazard.affects(backend, lib.version, description):
                raise GgmlNdError(f"refusing to run on ggml {lib.version_text}. {hazard}")


def describe(tensor: int) -> Node:
    """A leaf with the type, extents and strides of an existing ggml tensor."""
    fields = head(tensor)
    dtype = dtype_by_id(fields.type)
    if any(stride % dtype.block_bytes for stride in fields.nb):
        raise GgmlNdError(f"the tensor's strides {list(fields.nb)} are not whole elements of {dtype.name}")
    nb = [stride // dtype.block_bytes * dtype.block for stride in fields.nb]
    nb[0] = 1 if nb[0] == dtype.block else nb[0]
    return leaf(dtype, list(fields.ne), nb)


def new_tensor(lib: Library, ctx: int, node: Node) -> int:
    known = lib.function("ggml_type_name", ctypes.c_char_p, ctypes.c_int)
    if node.dtype.id > _last_type(lib) or known(node.dtype.id).decode().lower() != node.dtype.name:
        raise GgmlNdError(f"ggml {lib.version_text} has no type {node.dtype.name}")
    return int(lib.ggml_new_tensor_4d(ctx, node.dtype.id, *node.ne))


def _last_type(lib: Library) -> int:
    """ggml cannot be asked how many types it has, and asserts when given one past the end."""
    return 43 if lib.version >= (1,) else 41 if lib.version >= (0, 12) else 39


def _c_argument(argument: Any, dtype: DType) -> tuple[Any, Any]:
    match argument:
        case None:
            return ctypes.c_void_p, None
        case Int(value) | Named(_, value):
            return ctypes.c_int, value
        case Bytes(elements):
            return ctypes.c_size_t, dtype.byte_count(numbers([elements])[0])
        case ArrayArgument(c_type, values):
            element = ctypes.c_int if c_type == "int" else ctypes.c_int64
            return ctypes.c_void_p, (element * len(values))(*numbers(values))
        case DType():
            return ctypes.c_int, argument.id
    return ctypes.c_float if isinstance(argument, float) else ctypes.c_int64, argument


def add_node(lib: Library, ctx: int, node: Node, tensors: dict[Node, int]) -> None:
    """Makes the ggml tensor for a call whose sources are in `tensors`, and adds it there."""
    if node.mark:  # each is met by asking for f32 sums, or by a view
        (x,), place = (tensors[source] for source in node.sources), node.mark.precision_place
        if place is not None:
            head(x).op_params[place] = PRECISION_F32
        reshape = lib.function("ggml_reshape", *[ctypes.c_void_p] * 4)
        tensors[node] = reshape(ctx, x, x) if node.mark.takes_context else x
        return
    name, arguments = whole_call(node)
    typed = (
        (ctypes.c_void_p, tensors[node.sources[item.place]])
        if isinstance(item, Operand)
        else _c_argument(item, node.dtype)
        for item in arguments
    )
    types, values = zip((ctypes.c_void_p, ctx), *typed)
    if name.startswith(OWN_PREFIX) and node.op != "foreign":
        tensors[node] = getattr(bundled(), f"{OWN_PREFIX}host_{name.removeprefix(OWN_PREFIX)}")(lib.host, *values)
    else:
        tensors[node] = lib.function(name, ctypes.c_void_p, *types)(*values)


def add_nodes(lib: Library, ctx: int, nodes: Sequence[Node], tensors: dict[Node, int]) -> None:
    """Adds calls to a caller's context: all of them, or after an error none."""
    refuse_hazards(lib, "", nodes)
    require_room(lib, ctx, nodes)
    for node in nodes:
        add_node(lib, ctx, node, tensors)
