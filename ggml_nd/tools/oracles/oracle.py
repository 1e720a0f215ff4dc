"""What a request means, by NumPy alone."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.moves import Permute, Request, Reshape, Slice
from ggml_nd.shapes.size import numbers


def source_positions(request: Request) -> NDArray[Any]:
    """For each element of the result, flattened, its position in the input. Every size must be known."""
    shape = numbers(request.shape)
    count = math.prod(shape)
    try:
        x: NDArray[Any] = np.arange(count, dtype=np.uint32 if count < 2**32 else np.uint64).reshape(shape)
        for move in request.moves:
            if isinstance(move, Reshape):
                x = x.reshape(numbers(move.shape))
            elif isinstance(move, Permute):
                x = x.transpose(move.axes)
            elif isinstance(move, Slice):
                start, length, step = numbers([move.start, move.count, move.step])
                x = x.take(start + step * np.arange(length), move.axis)
            else:
                x = np.broadcast_to(x, numbers(move.shape))
    except (ValueError, IndexError) as error:
        raise GgmlNdError(f"NumPy cannot perform this at shape {shape}: {error}") from None
    return x.reshape(-1)
