"""The PyTorch, NumPy and einops functions that only move data, on a traced tensor."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.notation.pattern import Pattern, parse_pattern
from ggml_nd.shapes.movable import Trace
from ggml_nd.shapes.orders import checked_axis

PIXEL_PATTERNS = {
    "pixel_shuffle": "... (c r1 r2) h w -> ... c (h r1) (w r2)",
    "pixel_unshuffle": "... c (h r1) (w r2) -> ... (c r1 r2) h w",
}
ALIASES = {
    "view": "reshape",
    "permute_dims": "permute",
    "swapdims": "swapaxes",
    "moveaxis": "movedim",
    "expand_dims": "unsqueeze",
    "PixelShuffle": "pixel_shuffle",
    "PixelUnshuffle": "pixel_unshuffle",
    **dict.fromkeys(("clone", "copy", "detach", "ascontiguousarray", "asarray", "cpu", "numpy"), "contiguous"),
}
NUMPY_ALIASES = {"transpose": "permute", "repeat": "repeat_interleave", "split": "sections"}


def _along(x: Trace, dim: int, index: Any) -> Trace:
    return x[(*[slice(None)] * checked_axis(dim, x.shape), index)]


def _sections(x: Trace, sections: Any, axis: int = 0) -> tuple[Trace, ...]:
    """NumPy's split takes a number of equal parts, or the positions of the cuts."""
    if isinstance(sections, tuple):
        return tuple(_along(x, axis, slice(*ends)) for ends in zip((0, *sections), (*sections, None)))
    size = x.shape[checked_axis(axis, x.shape)]
    if isinstance(size, int) and sections != 0 and size % sections != 0:
        raise GgmlNdError(f"axis {axis} of shape {x.shape} has no {sections} equal parts")
    return x.chunk(sections, axis) if isinstance(size, int) else x.split([size // sections] * sections, axis)


def _repeat(x: Trace, *counts: Any, axis: int | None = None) -> Trace:
    """As a method it is taken to be PyTorch's, unless only NumPy's fits."""
    is_torch = axis is None and len(counts) >= max(x.ndim, 1)
    return x.tile(*counts) if is_torch else x.repeat(*counts, axis=axis)


# Each function, and for each of its positional parameters the keywords that may stand for it.
OPERATIONS: dict[str, tuple[Callable[..., Any], str]] = {
    "reshape": (Trace.reshape, "shape|newshape|size"),
    "permute": (lambda x, *axes: x.permute(*axes) if axes else x.T, "dims|axes"),
    "transpose": (Trace.transpose, "dim0|axes dim1"),
    "swapaxes": (Trace.swapaxes, "axis0|dim0 axis1|dim1|axis2"),
    "t": (Trace.transpose, ""),
    "movedim": (Trace.movedim, "source destination"),
    "flatten": (Trace.flatten, "start_dim=0 end_dim"),
    "ravel": (lambda x: x.flatten(), ""),
    "unflatten": (Trace.unflatten, "dim sizes"),
    "squeeze": (Trace.squeeze, "dim|axis"),
    "unsqueeze": (Trace.unsqueeze, "dim|axis"),
    "contiguous": (Trace.contiguous, ""),
    "expand": (Trace.expand, "size"),
    "broadcast_to": (Trace.broadcast_to, "shape|size"),
    "tile": (Trace.tile, "dims|reps"),
    "repeat": (_repeat, "repeats"),
    "repeat_interleave": (Trace.repeat_interleave, "repeats dim|axis"),
    "split": (Trace.split, "split_size|split_size_or_sections dim"),
    "sections": (_sections, "indices_or_sections axis"),
    "chunk": (Trace.chunk, "chunks dim"),
    "unbind": (Trace.unbind, "dim"),
    "narrow": (Trace.narrow, "dim start length"),
    "select": (_along, "dim index"),
    "pixel_shuffle": (Trace.contiguous, "upscale_factor"),
    "pixel_unshuffle": (Trace.contiguous, "downscale_factor"),
}


def positional(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments with keywords put in their places, and the keywords that the operation takes as such."""
    values, rest = list(arguments), dict(keywords)
    if name == "swapaxes" and "axis2" in rest and "axis1" in rest:  # NumPy counts these from 1
        rest["axis0"] = rest.pop("axis1")
    if rest.get("order") == "C":
        del rest["order"]
    for parameter in OPERATIONS[name][1].split()[len(values) :]:
        spellings, _, default = parameter.partition("=")
        found = [rest.pop(spelling) for spelling in spellings.split("|") if spelling in rest]
        if not found and not default:
            break
        values.append(found[0] if found else int(default))
    if unknown := [keyword for keyword in rest if (name, keyword) != ("repeat", "axis")]:
        raise GgmlNdError(f"the argument {unknown[0]} of {name} is not supported")
    return values, rest


def einsum_pattern(equation: str) -> Pattern:
    left, arrow, right = equation.replace(" ", "").partition("->")
    before = re.findall(r"\.\.\.|.", left)
    after = re.findall(r"\.\.\.|.", right) if arrow else sorted(before)
    if "," in left or len(set(before)) != len(before) or sorted(before) != sorted(after):
        raise GgmlNdError(f"the einsum {equation!r} multiplies or sums; only one that permutes can be rewritten")
    return parse_pattern(f"{' '.join(before)} -> {' '.join(after)}")
