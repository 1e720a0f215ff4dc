"""Into the graph and out of it: NumPy arrays, and a caller's ggml tensors."""

from __future__ import annotations

import ctypes
from dataclasses import replace
from typing import Any

import numpy as np

from ggml_nd.calls.model import Weight
from ggml_nd.calls.moving_ops import need_whole_blocks
from ggml_nd.calls.node import count_copies, in_order, leaf
from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Source, Value
from ggml_nd.compiler.pipeline import lowered
from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime import library
from ggml_nd.runtime.abi import address_of, context_address, head, tensor_pointer
from ggml_nd.runtime.building import add_nodes, byte_count, describe, new_tensor, refuse_hazards, require_room
from ggml_nd.runtime.graph import upstream
from ggml_nd.runtime.memory import Array, DeviceTensor, allocate, as_array
from ggml_nd.runtime.probe import require_safe
from ggml_nd.runtime.runner import Output, Runner, require_inputs
from ggml_nd.runtime.workspace import Workspace, as_stored, wrapped_in
from ggml_nd.shapes.dtypes import BF16, DType, carrier_of, dtype_of
from ggml_nd.shapes.orders import shape_of, stored_ne
from ggml_nd.shapes.size import Shape, is_known, names_in, numbers


def host_array(value: Any) -> Array:
    """Also of a torch tensor, whose bf16 comes as its bits."""
    if type(value).__module__.partition(".")[0] != "torch":
        return as_array(value)
    tensor = value.detach().cpu()
    if str(tensor.dtype) == "torch.bfloat16":
        return (as_array(tensor.float()).view(np.uint32) >> 16).astype(np.uint16)
    return as_array(tensor)


def constant(array: Array, dtype: DType, name: str | None = None) -> Value:
    """The array must never change."""
    shape = dtype.element_shape(array)
    need_whole_blocks(dtype, stored_ne(shape)[:1])
    return ops.leaf_value(ops.Constant(Source(name, array.dtype, array)), shape, dtype)


def from_array(value: Any, dtype: Any, name: str | None = None) -> Value:
    """A read-only array, such as a mapped file's, is used where it lies. Any other is copied, as it may change."""
    array = host_array(value)
    dtype = BF16 if dtype is None and str(getattr(value, "dtype", "")) == "torch.bfloat16" else dtype
    kind = dtype_of(array.dtype if dtype is None else dtype)
    if kind == BF16 and array.dtype.kind == "f":
        raise GgmlNdError("bf16 data is passed as its bits in uint16; to convert, use tensor(array).astype('bf16')")
    wanted = (carrier_of(dtype) if dtype is not None and kind.numpy else array.dtype).newbyteorder("=")
    try:
        array = array.astype(wanted, copy=False)
    except (TypeError, ValueError) as error:
        raise GgmlNdError(f"cannot convert {array.dtype} to {wanted}: {error}") from None
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if owner.flags.writeable or not (array.flags.c_contiguous and array.flags.aligned):
        copy = allocate(array.shape, array.dtype)
        copy[...] = array
        array = copy
    return constant(array, dtype_of(wanted) if kind.numpy else kind, name)


def fill(space: Workspace, value: Any, dtype: DType, carrier: np.dtype[Any]) -> Value:
    """One element of this type, as a constant that the user never sees."""
    if dtype.quantized:
        raise GgmlNdError(f"{dtype.name} has no single elements")
    try:
        if dtype == BF16:
            bits = int(np.float32(value).view(np.uint32))
            element = np.array((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, np.uint16)  # to nearest, ties to even
        else:
            element = np.array(value, carrier).reshape(())
    except (TypeError, ValueError, OverflowError):
        raise GgmlNdError(f"{value!r} is no value of {dtype.name}") from None
    result = constant(element.astype(np.float32) if dtype.name == "f32" else as_stored(element, dtype), dtype)
    space.fills.add(result.source)
    return result


def _require_known(shape: Shape) -> tuple[int, ...]:
    if not is_known(shape):
        raise GgmlNdError(f"the sizes {', '.join(names_in(shape))} are open; use compile() to give them later")
    return numbers(shape)


def to_array(space: Workspace, output: Output) -> Array:
    _require_known(output.value.shape)
    require_inputs([], [output.value], "the input {} has no value here; pass it to compile()")
    runner = Runner(space, [], [output])
    try:
        return runner([], None)[0]
    finally:
        runner.release()


def copies(space: Workspace, value: Value) -> int:
    leaves = ops.leaves_in([value], ops.Input, ops.Wrapped)
    return count_copies(lowered(leaves, [value], space.options).outputs)


def from_ggml(space: Workspace, pointer: Any) -> Value:
    """Without its leading dims of size 1."""
    lib, tensor = space.backend.lib, address_of(pointer, "the tensor")
    if library.owner_of(pointer) not in (None, lib):
        raise GgmlNdError("this tensor belongs to another ggml than the context's; create it with Context(lib=...)")
    node = describe(tensor)
    buffers = (head(source).buffer for source in upstream([tensor]))
    is_on_device = any(buffer and not lib.ggml_backend_buffer_is_host(buffer) for buffer in buffers)
    is_on_host = any(head(source).data and not head(source).buffer for source in upstream([tensor]))
    if is_on_device if space.backend.device.is_cpu else is_on_host:
        raise GgmlNdError(f"this tensor does not lie on the context's device, {space.backend.device.name}")
    own = shape_of(node.ne)
    shape = own[next((axis for axis, size in enumerate(own) if size != 1), len(own) - 1) :]
    source = Source(None, node.dtype.carrier, pointer=tensor)
    wrapped = ops.Wrapped(source, numbers(node.ne), numbers(node.nb), head(tensor).view_offs)
    return ops.leaf_value(wrapped, shape, node.dtype)


def to_computed(space: Workspace, output: Output) -> Any:
    result = DeviceTensor(space.backend, leaf(output.value.dtype, stored_ne(_require_known(output.value.shape))))
    is_converted = output.value.dtype.numpy and output.value.dtype != dtype_of(output.carrier)
    result.write(to_array(space, output._replace(carrier=output.value.dtype.carrier) if is_converted else output))
    space.lent.append(result)
    return tensor_pointer(space.backend.lib.binding, result.tensor, keep_alive=result)


_FILLS: dict[tuple[int, DType, bytes], DeviceTensor] = {}


def _lasting_fill(space: Workspace, weight: Weight) -> int:
    """A single element that the caller knows nothing of, and so cannot keep alive."""
    key = (space.backend.device.handle, weight.leaf.dtype, space.data(weight).tobytes())
    return _FILLS.setdefault(key, space.uploaded(weight)).tensor


def to_graph(space: Workspace, value: Value, ctx: Any, is_view: bool) -> Any:
    lib, context = space.backend.lib, context_address(ctx)
    if not space.is_lib_chosen:
        library.require_sole_ggml("Context")
    require_inputs([], [value], "it depends on an input, which has no value; wrap a ggml tensor instead")
    _require_known(value.shape)
    wrapped = wrapped_in([value])
    model = lowered(wrapped, [value], replace(space.options, folds_constants=False, is_flat=True), is_view)
    ports = model.root.routine.inputs
    tensors = {port.node: x.source.pointer or 0 for port, x in zip(ports, wrapped)}
    calls = [node for node in in_order(model.outputs) if not node.is_leaf]
    refuse_hazards(lib, space.backend.device.backend, calls, space.backend.device.description)
    require_safe(calls)
    has_memory = not lib.ggml_get_no_alloc(context)
    require_room(lib, context, [*calls, *model.weights] if has_memory else calls)
    for node, weight in model.weights.items():
        if has_memory:
            tensors[node], data = new_tensor(lib, context, node), space.data(weight)
            ctypes.memmove(head(tensors[node]).data or 0, data.ctypes.data, byte_count(node))
        elif weight.sources[weight.recipe] in space.fills:
            tensors[node] = _lasting_fill(space, weight)
        else:
            space.lent.append(space.uploaded(weight))
            tensors[node] = space.lent[-1].tensor
    add_nodes(lib, context, calls, tensors)
    return tensor_pointer(lib.binding, tensors[model.outputs[0]], keep_alive=space.lent)
