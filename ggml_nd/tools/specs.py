"""A SPEC, which is what a user wants of a tensor: an einops pattern, lines of Python, or a shape and axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.patterns.requests import cleaned, from_axes, from_pattern, pattern_in
from ggml_nd.patterns.sizes import parse_axes, parse_shape
from ggml_nd.shapes.moves import Request
from ggml_nd.shapes.size import Shape


def from_spec(text: str, shape: Shape | None, sizes: Mapping[str, Any]) -> Request:
    """The request of an einops pattern, or of lines of PyTorch or NumPy."""
    if (pattern := pattern_in(text)) is not None:
        return from_pattern(pattern, shape, sizes)
    from ggml_nd.frontends.source.move_requests import read_python  # a pattern starts faster without the reader

    return read_python(cleaned(text), shape, sizes).request


@dataclass(frozen=True)
class TypedSpec:
    """A SPEC and the flags that go with it, as they were typed."""

    text: str | None  # None where `axes` stands in for it
    axes: str | None
    shapes: Sequence[str]
    sizes: Sequence[str]
    dtype: str

    def request(self, sizes: Mapping[str, int]) -> Request:
        if len(self.shapes) > 1:
            raise GgmlNdError("a pattern or --axes takes one --shape")
        shape = parse_shape(self.shapes[0]) if self.shapes else None
        if self.text is not None:
            return from_spec(self.text, shape, sizes)
        if shape is None:
            raise GgmlNdError("--axes needs --shape, which takes names too, as in --shape B,C,H,W")
        return from_axes(shape, parse_axes(self.axes or ""), sizes)
