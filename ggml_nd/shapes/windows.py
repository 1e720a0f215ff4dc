"""The sliding window of a convolution or a pool."""

from __future__ import annotations

from typing import NamedTuple

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.conditions import Assumptions
from ggml_nd.shapes.size import Size


class Window(NamedTuple):
    """How a convolution or a pool slides along one axis."""

    kernel: Size
    stride: int = 1
    padding: Size = 0
    dilation: int = 1

    @property
    def span(self) -> Size:
        return (self.kernel - 1) * self.dilation + 1

    def positions(self, size: Size, assumptions: Assumptions) -> Size:
        if not assumptions.at_most(self.span, size + 2 * self.padding):
            raise GgmlNdError(f"a window of {self.span} does not fit an axis of {size}, padded by {self.padding}")
        return (size + 2 * self.padding - self.span) // self.stride + 1
