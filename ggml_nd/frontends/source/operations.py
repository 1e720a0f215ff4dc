"""The PyTorch and NumPy functions that only move data, on any tensor that has the shape methods."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.source.values import MAX_ITEMS, Dialect
from ggml_nd.patterns.einops import Pattern, parse_pattern
from ggml_nd.shapes.movable import Movable
from ggml_nd.shapes.orders import checked_axes, checked_axis
from ggml_nd.shapes.size import Size, as_int, as_size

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
    **dict.fromkeys(("clone", "copy", "detach", "ascontiguousarray", "asarray", "cpu", "cuda", "numpy"), "contiguous"),
}
COPYING = ("clone", "copy", "tile", "repeat", "repeat_interleave")  # the others may give a view
GIVE_NUMPY = ("numpy", "copy")
_KEYWORDS = {
    **dict.fromkeys(("newshape", "size", "sizes"), "shape"),
    **dict.fromkeys(("axes", "reps"), "dims"),
    **dict.fromkeys(("split_size_or_sections", "indices_or_sections"), "split_size"),
    **{"axis": "dim", "axis0": "dim0", "axis1": "dim1"},
}


def _along(x: Movable, dim: int, index: Any) -> Movable:
    return x[(*[slice(None)] * checked_axis(dim, x.shape), index)]


def _listed(arguments: Sequence[Any], keyword: Any) -> tuple[Any, ...]:
    """The sizes or axes of `f(2, 3)`, `f((2, 3))` or `f(shape=(2, 3))`."""
    if arguments and keyword is not None:
        raise TypeError
    values = tuple(arguments) if keyword is None else (keyword,)
    return values[0] if len(values) == 1 and isinstance(values[0], tuple) else values


def reshape_sizes(*sizes: Any, shape: Any = None, order: str = "C") -> tuple[Size, ...]:
    if order != "C":
        raise GgmlNdError(f"the argument order={order!r} is not supported")
    if not sizes and shape is None:
        raise TypeError
    return tuple(map(as_size, _listed(sizes, shape)))


def _permute(x: Movable, *axes: Any, dims: Any = None) -> Movable:
    return x.T if axes in ((), (None,)) and dims is None else x.permute(_listed(axes, dims))


def _transpose(x: Movable, *axes: Any, dim0: Any = None, dim1: Any = None, dims: Any = None) -> Movable:
    """Two axes swap. Anything else can only be NumPy's."""
    axes += tuple(axis for axis in (dim0, dim1) if axis is not None)
    return x.swapaxes(*axes) if len(axes) == 2 and dims is None else _permute(x, *axes, dims=dims)


def _swapaxes(x: Movable, dim0: Any = None, dim1: Any = None, axis2: Any = None) -> Movable:
    return x.swapaxes(*(axis for axis in (dim0, dim1, axis2) if axis is not None))


def _t(x: Movable) -> Movable:
    if x.ndim > 2:
        raise GgmlNdError(f"t() takes at most 2 axes, but the shape is {x.shape}")
    return x.T


def _sections(x: Movable, split_size: Any, dim: int = 0) -> list[Movable]:
    """NumPy's split takes a number of equal parts, or the positions of the cuts."""
    if isinstance(split_size, tuple):
        return [_along(x, dim, slice(*ends)) for ends in zip((0, *split_size), (*split_size, None))]
    count, axis = as_int(split_size, "the number of parts"), checked_axis(dim, x.shape)
    size = x.shape[axis]
    if count <= 0 or (isinstance(size, int) and size % count):
        raise GgmlNdError(f"axis {dim} of shape {x.shape} has no {count} equal parts")
    return list(x.split([size // count] * min(count, MAX_ITEMS), axis))


def _numpy_squeeze(x: Movable, dim: Any = None) -> Movable:
    """NumPy refuses to drop an axis whose size is not 1, where PyTorch leaves it."""
    if dim is None:
        return x.squeeze()
    dropped = checked_axes(dim, x.shape)
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


def _repeat(x: Movable, *counts: Any, repeats: Any = None, dim: Any = None) -> Movable:
    """PyTorch's, unless only NumPy's fits."""
    if dim is None and len(_listed(counts, repeats)) >= max(x.ndim, 1):
        return x.tile(_listed(counts, repeats))
    return _repeat_each(x, *counts, **{k: v for k, v in (("repeats", repeats), ("dim", dim)) if v is not None})


def _repeat_each(x: Movable, repeats: Any, dim: Any = None, *, output_size: Any = None) -> Movable:
    """`output_size` only spares PyTorch a count."""
    return x.repeat_interleave(repeats, dim)


MOVES: dict[str, Callable[..., Any]] = {
    "reshape": lambda x, *sizes, **keywords: x.reshape(reshape_sizes(*sizes, **keywords)),
    "permute": _permute,
    "transpose": _transpose,
    "swapaxes": _swapaxes,
    "t": _t,
    "T": lambda x: x.T,
    "mT": lambda x: x.mT,
    "movedim": lambda x, source, destination: x.movedim(source, destination),
    "flatten": lambda x, start_dim=0, end_dim=-1: x.flatten(start_dim, end_dim),
    "ravel": lambda x: x.flatten(),
    "unflatten": lambda x, dim, shape: x.unflatten(dim, shape),
    "squeeze": lambda x, dim=None: x.squeeze(dim),
    "unsqueeze": lambda x, dim: x.unsqueeze(dim),
    "contiguous": lambda x: x.contiguous(),
    "expand": lambda x, *sizes, shape=None: x.expand(_listed(sizes, shape)),
    "broadcast_to": lambda x, *sizes, shape=None: x.expand(_listed(sizes, shape)),
    "tile": lambda x, *counts, dims=None: x.tile(_listed(counts, dims)),
    "repeat": _repeat,
    "repeat_interleave": _repeat_each,
    "split": lambda x, split_size, dim=0: x.split(split_size, dim),
    "chunk": lambda x, chunks, dim=0: x.chunk(chunks, dim),
    "unbind": lambda x, dim=0: x.unbind(dim),
    "narrow": lambda x, dim, start, length: x.narrow(dim, start, length),
    "select": lambda x, dim, index: x.select(dim, index),
    "__getitem__": lambda x, index: x[index],
}
NUMPY_MOVES: dict[str, Callable[..., Any]] = {
    "transpose": _permute,
    "repeat": _repeat_each,
    "split": _sections,
    "squeeze": _numpy_squeeze,
}


def with_plain_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {_KEYWORDS.get(keyword, keyword): value for keyword, value in keywords.items()}


def moved(name: str, dialect: Dialect, x: Movable, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    if dialect == "either" and _is_ambiguous(name, x, arguments, keywords):
        raise GgmlNdError(
            f"this {name} means one thing in PyTorch and another in NumPy; write torch.{name} or np.{name}"
        )
    try:
        function = NUMPY_MOVES.get(name, MOVES[name]) if dialect == "numpy" else MOVES[name]
        return function(x, *arguments, **with_plain_keywords(keywords))
    except TypeError:
        raise GgmlNdError(f"these arguments do not fit {name}") from None


def _is_ambiguous(name: str, x: Movable, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    if name == "transpose":
        return x.ndim == 2 and tuple(arguments) in ((0, 1), (0, -1), (-2, 1), (-2, -1))
    if name == "repeat" and not keywords and x.ndim <= len(arguments) <= 2:
        return not isinstance(arguments[0], tuple) and (len(arguments) == 1 or arguments[1] in range(x.ndim))
    return False


def einsum_pattern(equation: str) -> Pattern | None:
    """None unless the einsum only permutes."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    before = re.findall(r"\.\.\.|.", left)
    after = re.findall(r"\.\.\.|.", right) if arrow else sorted(before)
    if (
        not re.fullmatch(r"([a-zA-Z]|\.\.\.)*", left)
        or len(set(before)) != len(before)
        or sorted(before) != sorted(after)
    ):
        return None
    return parse_pattern(f"{' '.join(before)} -> {' '.join(after)}")
