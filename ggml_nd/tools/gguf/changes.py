"""What `fold` and `rearrange` do to each tensor."""

from __future__ import annotations

import fnmatch
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ggml_nd.calls.moving_ops import need_whole_blocks, refuse_moved_blocks
from ggml_nd.errors import GgmlNdError
from ggml_nd.patterns.einops import parse_pattern
from ggml_nd.patterns.requests import from_pattern
from ggml_nd.planner.rewrite import traced
from ggml_nd.runtime.memory import Array
from ggml_nd.shapes.dtypes import DType
from ggml_nd.shapes.moves import Permute, Request, Reshape
from ggml_nd.shapes.orders import GGML_DIMS
from ggml_nd.shapes.size import numbers
from ggml_nd.weights.model import GgufModel
from ggml_nd.weights.true_shapes import true_shape


@dataclass(frozen=True)
class Change:
    shape: tuple[int, ...]
    # By their offset in the tensor, the stretches of bytes that move, as views of the old ones in the new order.
    views: Mapping[int, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class Rows:
    """A range of the outermost axis. As in Python, `stop` is left out, and a negative bound counts from the end."""

    text: str
    start: int
    stop: int | None

    def within(self, count: int) -> range:
        stop = count if self.stop is None else self.stop
        start, stop = (bound + count if bound < 0 else bound for bound in (self.start, stop))
        if not 0 <= start < stop <= count:
            raise GgmlNdError(f"--rows {self.text} is not a range within its {count:,} rows, which count from 0")
        return range(start, stop)


def parse_rows(text: str) -> Rows:
    plain = re.sub(r"\s*([-:])\s*", r"\1", re.sub("[\N{EN DASH}\N{MINUS SIGN}]", "-", text.strip()))
    if both := re.fullmatch(r"([0-9]{1,19})-([0-9]{1,19})", plain):
        return Rows(text, int(both[1]), int(both[2]) + 1)
    if sliced := re.fullmatch(r"(-?[0-9]{1,19})?:(-?[0-9]{1,19})?", plain):
        return Rows(text, int(sliced[1] or 0), int(sliced[2]) if sliced[2] else None)
    raise GgmlNdError(f"cannot read --rows {text!r}: write the first and last row, as in 8-19, or the slice 8:20")


def folds(model: GgufModel) -> dict[str, Change]:
    shapes = [(entry, true_shape(part, entry, model.parts[0])) for part, entry in model.tensors()]
    return {entry.name: Change(shape) for entry, shape in shapes if len(entry.ne) > GGML_DIMS}


def rearrangements(
    model: GgufModel, pattern: str, sizes: Mapping[str, int], globs: Sequence[str], rows: Sequence[Rows]
) -> dict[str, Change]:
    changes, first = {}, model.parts[0]
    for glob in globs:
        matches = [(p, e) for p, e in model.tensors() if e.name == glob or fnmatch.fnmatchcase(e.name, glob)]
        if not matches:
            raise GgmlNdError(f"no tensor in {first.path} matches {glob!r}; `ggml-nd gguf ls` lists their names")
        for part, entry in matches:
            tensor = _StoredTensor(part.bytes_of(entry), entry.dtype, true_shape(part, entry, first))
            try:
                changes[entry.name] = _of_rows(tensor, pattern, sizes, rows) if rows else _whole(tensor, pattern, sizes)
            except GgmlNdError as error:
                raise GgmlNdError(f"cannot rearrange {entry.name}: {error}") from None
    return changes


@dataclass(frozen=True)
class _StoredTensor:
    data: memoryview
    dtype: DType
    shape: tuple[int, ...]


def _whole(tensor: _StoredTensor, pattern: str, sizes: Mapping[str, int]) -> Change:
    request = from_pattern(pattern, tensor.shape, sizes, must_be_known=True)
    return Change(numbers(request.out_shape), _views(request, tensor, 0))


def _of_rows(tensor: _StoredTensor, pattern: str, sizes: Mapping[str, int], rows: Sequence[Rows]) -> Change:
    if not tensor.shape:
        raise GgmlNdError("it has no axes, and so no rows")
    ranges = sorted((given.within(tensor.shape[0]) for given in rows), key=lambda span: span.start)
    if any(before.stop > after.start for before, after in itertools.pairwise(ranges)):
        raise GgmlNdError("the ranges of --rows overlap")
    views: dict[int, Array] = {}
    for span in ranges:
        shape = (len(span), *tensor.shape[1:])
        request = _for_outer_axes(pattern, shape, sizes)
        if request.out_shape != shape:
            raise GgmlNdError(f"the rows must keep their shape {shape}, which the pattern makes {request.out_shape}")
        views |= _views(request, tensor, span.start * math.prod(shape[1:]))
    return Change(tensor.shape, views)


def _for_outer_axes(pattern: str, shape: tuple[int, ...], sizes: Mapping[str, int]) -> Request:
    """The axes that the pattern leaves out are the inner ones, and stay as they are."""
    parsed = parse_pattern(pattern)
    named = len(shape) if parsed.has_ellipsis else len(parsed.left)
    request = from_pattern(pattern, shape[:named], sizes, must_be_known=True)
    split, order, merged = request.moves
    assert isinstance(split, Reshape) and isinstance(order, Permute) and isinstance(merged, Reshape)
    rest = shape[named:]
    axes = (*order.axes, *range(len(order.axes), len(order.axes) + len(rest)))
    return Request(pattern, shape, (Reshape((*split.shape, *rest)), Permute(axes), Reshape((*merged.shape, *rest))))


def _views(request: Request, tensor: _StoredTensor, first_element: int) -> dict[int, Array]:
    shape, layout, dtype = numbers(request.out_shape), traced(request), tensor.dtype
    assert layout is not None, "a pattern is one permutation"
    need_whole_blocks(dtype, [(shape or (1,))[-1], first_element])
    factors = [numbers(factor) for factor in layout.factors]
    if len(factors) <= 1 or 0 in shape:
        return {}
    run = factors.pop()[0] if factors[-1][1] == 1 else 1
    if dtype.quantized and run == 1:
        raise refuse_moved_blocks(dtype)
    need_whole_blocks(dtype, [run])
    sizes_and_strides = [*((size, dtype.byte_count(stride)) for size, stride in factors), (dtype.byte_count(run), 1)]
    view_shape, strides = zip(*sizes_and_strides)
    offset = dtype.byte_count(first_element)
    return {offset: np.ndarray(view_shape, np.uint8, tensor.data, offset, strides)}
