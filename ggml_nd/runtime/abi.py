"""The parts of ggml's C interface that we use. They are the same in every version since July 2025."""

from __future__ import annotations

import ctypes
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

from ggml_nd.errors import GgmlNdError

DEVICE_CPU = 0


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class TensorHead(ctypes.Structure):
    """struct ggml_tensor up to `data`. What follows depends on GGML_MAX_NAME."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", ctypes.c_int32 * 16),
        ("flags", ctypes.c_int32),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
    )


def head(tensor: int) -> TensorHead:
    return TensorHead.from_address(tensor)


def address_of(pointer: Any, what: str) -> int:
    """Bindings hold pointers as numbers, c_void_p or typed pointers."""
    is_pointer = isinstance(pointer, int | c_void_p | ctypes._Pointer) and not isinstance(pointer, bool)
    address = ctypes.cast(pointer, c_void_p).value if is_pointer else None
    if not address or address < 4096 or address % 8 or address >= 2**63:
        raise GgmlNdError(f"{what} must be a pointer from ggml, not {pointer!r}")
    return address


def pointer_like(example: Any, address: int) -> Any:
    return address if isinstance(example, int) else ctypes.cast(address, type(example))


class _Address(int):
    """An int that can hold a reference."""


def tensor_pointer(binding: Any, address: int, keep_alive: object) -> Any:
    """As the binding's own functions would return it, or else a number."""
    structure = getattr(binding, "ggml_tensor", None)
    pointer: Any = ctypes.cast(address, ctypes.POINTER(structure)) if isinstance(structure, type) else _Address(address)
    pointer.keep_alive = keep_alive
    return pointer


def context_address(pointer: Any) -> int:
    if isinstance(pointer, _Address) or getattr(getattr(pointer, "_type_", None), "__name__", "") == "ggml_tensor":
        raise GgmlNdError("ctx must be a ggml_context, but this is a tensor")
    return address_of(pointer, "ctx")


# The members of struct ggml_nd_host, in native/host.c.
HOST_FUNCTIONS = ("ggml_new_buffer", "ggml_custom_4d", "ggml_graph_n_nodes", "ggml_graph_node", "ggml_op_name")

_P = c_void_p
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_version": (c_char_p,),
    "ggml_init": (_P, InitParams),
    "ggml_free": (None, _P),
    "ggml_used_mem": (c_size_t, _P),
    "ggml_get_mem_size": (c_size_t, _P),
    "ggml_get_no_alloc": (c_bool, _P),
    "ggml_tensor_overhead": (c_size_t,),
    "ggml_graph_overhead_custom": (c_size_t, c_size_t, c_bool),
    "ggml_new_tensor_4d": (_P, _P, c_int, c_int64, c_int64, c_int64, c_int64),
    "ggml_new_graph_custom": (_P, _P, c_size_t, c_bool),
    "ggml_build_forward_expand": (None, _P, _P),
    "ggml_graph_n_nodes": (c_int, _P),
    "ggml_graph_node": (_P, _P, c_int),
    "ggml_graph_add_node": (None, _P, _P),
    "ggml_op_name": (c_char_p, c_int),
    "ggml_is_contiguous": (c_bool, _P),
    "ggml_quantize_chunk": (c_size_t, c_int, _P, _P, c_int64, c_int64, c_int64, _P),
    "ggml_set_output": (None, _P),
    "ggml_gallocr_new": (_P, _P),
    "ggml_gallocr_free": (None, _P),
    "ggml_gallocr_reserve": (c_bool, _P, _P),
    "ggml_gallocr_alloc_graph": (c_bool, _P, _P),
    "ggml_gallocr_get_buffer_size": (c_size_t, _P, c_int),
    "ggml_backend_load_all_from_path": (None, c_char_p),
    "ggml_backend_reg_count": (c_size_t,),
    "ggml_backend_reg_name": (c_char_p, _P),
    "ggml_backend_reg_get_proc_address": (_P, _P, c_char_p),
    "ggml_backend_dev_count": (c_size_t,),
    "ggml_backend_dev_get": (_P, c_size_t),
    "ggml_backend_dev_name": (c_char_p, _P),
    "ggml_backend_dev_description": (c_char_p, _P),
    "ggml_backend_dev_type": (c_int, _P),
    "ggml_backend_dev_backend_reg": (_P, _P),
    "ggml_backend_dev_init": (_P, _P, c_char_p),
    "ggml_backend_free": (None, _P),
    "ggml_backend_supports_op": (c_bool, _P, _P),
    "ggml_backend_get_default_buffer_type": (_P, _P),
    "ggml_backend_alloc_ctx_tensors": (_P, _P, _P),
    "ggml_backend_buffer_free": (None, _P),
    "ggml_backend_buffer_is_host": (c_bool, _P),
    "ggml_backend_graph_compute": (c_int, _P, _P),
    "ggml_backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "ggml_backend_tensor_get": (None, _P, _P, c_size_t, c_size_t),
    "ggml_nd_host_permute": (_P, _P, _P, _P, c_int, _P, _P),
    "ggml_nd_host_conv": (_P, _P, _P, _P, _P, *[c_int] * 8),
    "ggml_nd_host_group_norm": (_P, _P, _P, _P, c_int, c_float),
    "ggml_nd_host_attention": (_P, *[_P] * 6, c_float),
    "ggml_nd_host_mark_weight": (None, _P),
    "ggml_nd_host_fuse": (c_int, _P, _P, _P),
    "ggml_nd_host_free_packs": (None, _P),
    "ggml_nd_host_gelu_erf": (_P, _P, _P, _P),
    "ggml_nd_host_threads": (c_int, _P, _P, c_int),
    "ggml_nd_gather_array": (c_bool, _P, _P, c_int64, c_int, c_bool),
    "ggml_nd_accelerate_graph": (c_int, _P),
    "ggml_nd_accelerate_graph_inexact": (c_int, _P),
    "ggml_nd_vector_bytes": (c_int,),
}
