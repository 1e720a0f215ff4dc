"""aten.as_strided, whose meaning depends on how PyTorch has laid its input out."""

from __future__ import annotations

from typing import Any

import numpy as np

from ggml_nd.errors import GgmlNdError
from ggml_nd.tensor import Tensor


def as_strided(x: Tensor, source: Any, result: Any) -> Tensor:
    """The view as moves of x. `source` and `result` are export's fake tensors, whose strides give the meaning."""

    def layout(y: Any) -> list[str]:
        return [
            str(y.storage_offset()),
            *(f"{n} {step}" if str(n) != "1" else "" for n, step in zip(y.shape, y.stride())),
        ]

    if layout(source) == layout(result):
        return x
    if not all(type(n) is int for y in (source, result) for n in (*y.shape, *y.stride(), y.storage_offset())):
        raise GgmlNdError("its sizes are open")

    def places(y: Any) -> Any:
        steps = np.ix_(*(np.arange(size) * step for size, step in zip(y.shape, y.stride())))
        return sum(steps, np.zeros(y.shape, np.int64)) + y.storage_offset()

    held, wanted = places(source).ravel(), places(result)
    element = np.full(max(held.max(initial=0), wanted.max(initial=0)) + 1, -1)
    element[held] = np.arange(held.size)
    if (element[wanted] < 0).any():
        raise GgmlNdError("it reads memory outside its input")
    return x.flatten()[element[wanted].ravel()].reshape(wanted.shape)
