"""Into the lazy tensor and out of it: NumPy arrays, and a caller's ggml tensors."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from ggml_nd.errors import GgmlNdError
from ggml_nd.graph.node import Node, in_order, leaf
from ggml_nd.graph.rules import call
from ggml_nd.planner.placed import Placed
from ggml_nd.runtime import library
from ggml_nd.runtime.abi import address_of, context_address, head, tensor_pointer
from ggml_nd.runtime.building import add_nodes, byte_count, describe, new_tensor, refuse_hazards, require_room
from ggml_nd.runtime.graph import upstream
from ggml_nd.runtime.memory import Array, DeviceTensor, allocate, as_array
from ggml_nd.shapes.collapse import Factor
from ggml_nd.shapes.dtypes import BF16, DType, carrier_of, dtype_of
from ggml_nd.shapes.layout import Layout
from ggml_nd.shapes.moves import Reshape
from ggml_nd.shapes.orders import shape_of, stored_ne
from ggml_nd.shapes.size import Shape, is_known, names_in, numbers
from ggml_nd.tensor.workspace import Workspace


def from_array(space: Workspace, value: Any, dtype: Any) -> tuple[Placed, np.dtype[Any]]:
    """A read-only array, such as a mapped file's, is used where it lies. Any other is copied, as it may change."""
    space.require_open()
    array = as_array(value)
    kind = dtype_of(array.dtype if dtype is None else dtype)
    if kind == BF16 and array.dtype.kind == "f":
        raise GgmlNdError("bf16 data is passed as its bits in uint16; to convert, use tensor(array).astype('bf16')")
    wanted = (carrier_of(dtype) if dtype is not None and kind.numpy else array.dtype).newbyteorder("=")
    try:
        array = array.astype(wanted, copy=False)
    except (TypeError, ValueError) as error:
        raise GgmlNdError(f"cannot convert {array.dtype} to {wanted}: {error}") from None
    kind = dtype_of(wanted) if kind.numpy else kind
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if owner.flags.writeable or not (array.flags.c_contiguous and array.flags.aligned):
        copy = allocate(array.shape, array.dtype)
        copy[...] = array
        array = copy
    return space.constant(array, kind), array.dtype


def element(value: Any, dtype: DType, carrier: np.dtype[Any]) -> Array:
    """One element of this type."""
    if dtype.quantized:
        raise GgmlNdError(f"{dtype.name} has no single elements")
    try:
        if dtype == BF16:
            bits = int(np.float32(value).view(np.uint32))
            return np.array((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, np.uint16)  # rounded to nearest, ties to even
        return np.array(value, carrier).reshape(())
    except (TypeError, ValueError, OverflowError):
        raise GgmlNdError(f"{value!r} is no value of {dtype.name}") from None


def _require_known(shape: Shape) -> tuple[int, ...]:
    if not is_known(shape):
        raise GgmlNdError(f"the sizes {', '.join(names_in(shape))} are open; use compile() to give them later")
    return numbers(shape)


def to_array(space: Workspace, tensor: Placed, carrier: np.dtype[Any]) -> Array:
    shape = _require_known(tensor.shape)
    result = space.gatherer.contiguous(tensor)
    graph = space.graph([result], {})
    try:
        graph.compute()
        return graph.read(result, allocate(result.dtype.carrier_shape(shape), carrier))
    finally:
        graph.release()


def from_ggml(space: Workspace, pointer: Any) -> Placed:
    """Without its leading dims of size 1."""
    space.require_open()
    lib, tensor = space.backend.lib, address_of(pointer, "the tensor")
    if library.owner_of(pointer) not in (None, lib):
        raise GgmlNdError("this tensor belongs to another ggml than the context's; create it with Context(lib=...)")
    node = describe(tensor)
    buffers = (head(source).buffer for source in upstream([tensor]))
    is_on_device = any(buffer and not lib.ggml_backend_buffer_is_host(buffer) for buffer in buffers)
    is_on_host = any(head(source).data and not head(source).buffer for source in upstream([tensor]))
    if is_on_device if space.backend.device.is_cpu else is_on_host:
        raise GgmlNdError(f"this tensor does not lie on the context's device, {space.backend.device.name}")
    space.wrapped[node] = tensor
    own = shape_of(node.ne)
    shape = own[next((axis for axis, size in enumerate(own) if size != 1), len(own) - 1) :]
    if node.nb[0] != 1 or 0 in node.nb:  # ggml_view takes no such source
        return Placed.whole(call("cont", [node]), shape)
    if node.is_contiguous:
        return Placed.whole(node, shape)
    layout = Layout.of([Factor(size, stride)] for size, stride in zip(own, node.nb[::-1]))
    return space.moved(Placed(node, layout, None), Reshape(shape))


def to_computed(space: Workspace, tensor: Placed, carrier: np.dtype[Any]) -> Any:
    result = DeviceTensor(space.backend, leaf(tensor.node.dtype, stored_ne(_require_known(tensor.shape))))
    result.write(to_array(space, tensor, carrier))
    space.lent.append(result)
    return tensor_pointer(space.backend.lib.binding, result.tensor, keep_alive=result)


_FILLS: dict[tuple[int, DType, bytes], DeviceTensor] = {}


def _lasting_fill(space: Workspace, node: Node) -> int:
    """A single element that the caller knows nothing of, and so cannot keep alive."""
    key = (space.backend.device.handle, node.dtype, space.arrays[node].tobytes())
    return _FILLS.setdefault(key, space.uploaded(node)).tensor


def to_graph(space: Workspace, result: Node, ctx: Any) -> Any:
    lib, context = space.backend.lib, context_address(ctx)
    if not space.is_lib_chosen:
        library.require_sole_ggml("Context")
    nodes = in_order([result])
    tensors = {node: space.wrapped[node] for node in nodes if node in space.wrapped}
    constants = [node for node in nodes if node.op == "leaf" and node not in tensors]
    if any(node not in space.arrays for node in constants):
        raise GgmlNdError("it depends on an input, which has no value; wrap a ggml tensor instead")
    calls = [node for node in nodes if node.op != "leaf"]
    refuse_hazards(lib, space.backend.device.backend, calls)
    has_memory = not lib.ggml_get_no_alloc(context)
    require_room(lib, context, [*calls, *constants] if has_memory else calls)
    for node in constants:
        if has_memory:
            tensors[node] = new_tensor(lib, context, node)
            ctypes.memmove(head(tensors[node]).data or 0, space.arrays[node].ctypes.data, byte_count(node))
        elif node in space.fills:
            tensors[node] = _lasting_fill(space, node)
        else:
            space.lent.append(space.uploaded(node))
            tensors[node] = space.lent[-1].tensor
    add_nodes(lib, context, calls, tensors)
    return tensor_pointer(lib.binding, tensors[result], keep_alive=space.lent)
