"""ggml's element types."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ggml_nd.errors import GgmlNdError

EXACT_LIMIT = 2**24  # f32 holds every whole number up to here
F16_LARGEST = 65504.0


@dataclass(frozen=True)
class DType:
    name: str
    id: int
    block_bytes: int
    block: int = 1  # elements in one quantized block
    numpy: str | None = None

    @property
    def quantized(self) -> bool:
        return self.block > 1

    @property
    def carrier(self) -> np.dtype[Any]:
        """How NumPy holds the data: bf16 as uint16, and quantized rows as their bytes, like the gguf package."""
        return np.dtype(self.numpy or ("u1" if self.quantized else f"u{self.block_bytes}"))

    def byte_count(self, elements: int) -> int:
        return elements * self.block_bytes // self.block

    def carrier_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], self.byte_count(shape[-1])) if self.quantized else shape

    def element_shape(self, array: np.ndarray[Any, Any]) -> tuple[int, ...]:
        """The shape in elements of an array that carries this type."""
        if array.dtype.itemsize != self.carrier.itemsize or array.dtype.hasobject:
            raise GgmlNdError(f"an array of {array.dtype} cannot hold {self.name} data; expected {self.carrier}")
        if not self.quantized:
            return tuple(array.shape)
        if array.ndim == 0 or array.shape[-1] % self.block_bytes:
            raise GgmlNdError(
                f"rows of {self.name} are blocks of {self.block_bytes} bytes, but the array has shape {array.shape}"
            )
        return (*array.shape[:-1], array.shape[-1] // self.block_bytes * self.block)


TYPES = (
    DType("f32", 0, 4, numpy="float32"),
    DType("f16", 1, 2, numpy="float16"),
    DType("bf16", 30, 2),
    DType("f64", 28, 8, numpy="float64"),
    DType("i8", 24, 1, numpy="int8"),
    DType("i16", 25, 2, numpy="int16"),
    DType("i32", 26, 4, numpy="int32"),
    DType("i64", 27, 8, numpy="int64"),
    DType("f8_e4m3", 43, 1),
    DType("q4_0", 2, 18, 32),
    DType("q4_1", 3, 20, 32),
    DType("q5_0", 6, 22, 32),
    DType("q5_1", 7, 24, 32),
    DType("q8_0", 8, 34, 32),
    DType("q8_1", 9, 36, 32),
    DType("q2_k", 10, 84, 256),
    DType("q3_k", 11, 110, 256),
    DType("q4_k", 12, 144, 256),
    DType("q5_k", 13, 176, 256),
    DType("q6_k", 14, 210, 256),
    DType("q8_k", 15, 292, 256),
    DType("iq2_xxs", 16, 66, 256),
    DType("iq2_xs", 17, 74, 256),
    DType("iq3_xxs", 18, 98, 256),
    DType("iq1_s", 19, 50, 256),
    DType("iq4_nl", 20, 18, 32),
    DType("iq3_s", 21, 110, 256),
    DType("iq2_s", 22, 82, 256),
    DType("iq4_xs", 23, 136, 256),
    DType("iq1_m", 29, 56, 256),
    DType("tq1_0", 34, 54, 256),
    DType("tq2_0", 35, 66, 256),
    DType("mxfp4", 39, 17, 32),
    DType("nvfp4", 40, 36, 64),
    DType("q1_0", 41, 18, 128),
    DType("q2_0", 42, 18, 64),
)
BY_NAME = {dtype.name: dtype for dtype in TYPES}
F32, F16, BF16, I32 = BY_NAME["f32"], BY_NAME["f16"], BY_NAME["bf16"], BY_NAME["i32"]
FLOATS = (F32, F16, BF16)
_BY_ID = {dtype.id: dtype for dtype in TYPES}
_BY_NUMPY = {np.dtype(dtype.numpy): dtype for dtype in TYPES if dtype.numpy}
_ALIASES = {"bfloat16": "bf16", "fp16": "f16", "fp32": "f32", "fp64": "f64", "float": "f32", "int": "i32"}
_ALIASES |= {"u8": "i8", "u16": "i16", "u32": "i32", "u64": "i64"}


def dtype_by_id(type_id: int) -> DType:
    if type_id not in _BY_ID:
        raise GgmlNdError(f"ggml type {type_id} is unknown to ggml-nd")
    return _BY_ID[type_id]


def dtype_of(value: Any) -> DType:
    """The type for a ggml name or a NumPy dtype. Those that ggml lacks ride on the integer type of equal size."""
    if isinstance(value, DType):
        return value
    if isinstance(value, str) or type(value).__module__ == "torch":
        value = str(value).strip()
        name = value.lower().removeprefix("ggml_type_").removeprefix("torch.").removeprefix("np.")
        if (name := _ALIASES.get(name, name)) in BY_NAME:
            return BY_NAME[name]
        value = name
    try:
        dtype = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        raise GgmlNdError(f"unknown type {value!r}; choose from {', '.join(BY_NAME)}") from None
    if dtype in _BY_NUMPY:
        return _BY_NUMPY[dtype]
    if dtype.hasobject or dtype.itemsize not in (1, 2, 4, 8):
        raise GgmlNdError(f"ggml has no type that can hold {dtype}: it takes plain data of 1, 2, 4 or 8 bytes")
    return BF16 if dtype.name == "bfloat16" else BY_NAME[f"i{8 * dtype.itemsize}"]


def carrier_of(value: Any) -> np.dtype[Any]:
    """How NumPy holds this type: uint8 stays uint8, though it rides on i8."""
    dtype = dtype_of(value)
    if isinstance(value, str) and (name := value.strip().lower()) in ("u8", "u16", "u32", "u64"):
        return np.dtype(f"uint{name[1:]}")
    if isinstance(value, str) and name in (*BY_NAME, *_ALIASES):
        return dtype.carrier
    try:
        return dtype.carrier if dtype == BF16 else np.dtype(value)
    except (TypeError, ValueError, SyntaxError):  # a name of ggml's or PyTorch's
        return dtype.carrier
