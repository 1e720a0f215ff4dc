"""The types of lazy tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ggml_nd.shapes.dtypes import F32, DType, carrier_of, dtype_of


class Kind(NamedTuple):
    """A tensor's type: how ggml holds it, and how NumPy does. A computed bool or integer is held as f32."""

    dtype: DType
    carrier: np.dtype[Any]

    @property
    def is_bool(self) -> bool:
        return self.carrier.kind == "b"

    @property
    def is_whole(self) -> bool:
        return self.dtype.numpy is not None and self.carrier.kind in "biu"

    @property
    def name(self) -> str:
        if self.is_whole:
            return "bool" if self.is_bool and self.dtype.name != "i8" else dtype_of(self.carrier).name
        return self.dtype.name


FLOAT, BOOL, LONG = Kind(F32, np.dtype("f4")), Kind(F32, np.dtype(bool)), Kind(F32, np.dtype("i8"))


def kind_named(dtype: Any) -> Kind:
    """The kind that a computed tensor of this type has."""
    kind = Kind(dtype_of(dtype), carrier_of(dtype))
    if str(dtype).strip().lower().removeprefix("torch.") in ("bool", "uint8"):
        kind = Kind(kind.dtype, np.dtype(str(dtype).strip().lower().removeprefix("torch.")))
    return Kind(F32, kind.carrier) if kind.is_whole else kind
