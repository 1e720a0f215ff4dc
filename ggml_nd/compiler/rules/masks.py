"""Turns what a model adds to its scores into the f16 mask of ggml_flash_attn_ext, wherever f16 loses nothing of it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.diagonals import Diagonals, diagonals_of, on_numbers
from ggml_nd.compiler.ir.intervals import HIDING
from ggml_nd.compiler.ir.origins import is_whole
from ggml_nd.compiler.ir.value import Value, needed
from ggml_nd.compiler.ir.value_ranges import ValueRanges
from ggml_nd.compiler.ir.views import Moves, array_in, as_view, behind_moves, layout_after, offsets_of, unexpanded
from ggml_nd.compiler.rules.matching import Capture, rule
from ggml_nd.planner.options import Options
from ggml_nd.shapes.dtypes import F16
from ggml_nd.shapes.layout import Layout
from ggml_nd.shapes.size import Shape, is_known, is_nonnegative, numbers

_BLURRING = 2.0**15  # a fill of this magnitude visibly rounds the f32 scores, which changes a fully masked row
_MAX_BIAS = 8.0  # the exponent of ALiBi's least slope, in every model that has it


class Masking(NamedTuple):
    mask: Value | None = None
    is_in_pieces: bool = False
    max_bias: float = 0.0
    # A factor on the queries. It is 0 where a huge fill absorbs a whole row, which evens its weights as in PyTorch.
    is_scored: Value | None = None


@rule(Capture("mask", lambda value: value.op.is_elementwise and value.is_constant))
def diagonal_band(mask: Value, options: Options) -> Value | None:
    """Replaces a causal or sliding mask by a `Band`, scaled to the mask's two values."""
    found = diagonals_of(mask, options.reads_constants)
    if found is None or (found.first, found.last) == (None, None) or 1 in mask.shape[-2:]:
        return None
    band, (inside, outside) = ops.band(mask.shape[-2:], found.first, found.last), found[2:]
    if (inside, outside) == (0, -math.inf):
        band = ops.hiding(band)
    elif 0 not in (inside, outside) or not math.isfinite(inside + outside):
        return None
    elif (inside, outside) != (1, 0):
        band = ops.affine(band, inside - outside, outside)
    return band.broadcast_to(mask.shape)


def _elements(value: Value, moves: Moves = ()) -> Any:
    """The value as an array, if it is of known size and is a constant or a mask that is made of some."""
    value, moves = behind_moves(value, moves)
    layout = layout_after(Layout.dense(value.shape), moves)
    if not value.is_constant or not layout or not is_known([*layout.shape, *value.shape, layout.offset]):
        return None
    if value.inputs:
        operands = [_elements(x, moves) for x in value.inputs] if value.op.is_elementwise else [None]
        return None if any(x is None for x in operands) else on_numbers(value, operands)
    if isinstance(number := ops.fill_of(value), float):
        return np.full(numbers(layout.shape), number, "f4")
    data = array_in(value)
    return None if data is None else data[layout.offset + offsets_of(layout.factors)].reshape(numbers(layout.shape))


def _alibi_slopes(n_heads: int) -> Any:
    power = 1 << (n_heads.bit_length() - 1)
    return 2.0 ** (-_MAX_BIAS / power * np.array([*range(1, power + 1), *np.arange(n_heads - power) + 0.5]))


def _without_slopes(term: Value, n_heads: int) -> Value | None:
    """Whole numbers that are the same for all heads, if the term is those times ALiBi's slopes."""
    slopes, (base, moves) = _alibi_slopes(n_heads), behind_moves(term)
    match base.op:
        case ops.Unary("neg"):
            found = _without_slopes(base.inputs[0].moved(*moves), n_heads)
            return found and ops.each("neg", found)
        case ops.Binary("mul"):
            for factor, distances in itertools.permutations(unexpanded(x.moved(*moves)) for x in base.inputs):
                is_by_head = factor.shape == (*[1] * (term.ndim - 3), n_heads, 1, 1) and distances.shape[-3] == 1
                if is_by_head and (own := _elements(factor)) is not None and np.allclose(own.ravel(), slopes, 1e-6, 0):
                    return distances
    view, data = as_view(term), array_in(term)
    if not view or data is None or data.size % n_heads or view[1].axes[-3] != ((n_heads, data.size // n_heads),):
        return None
    distances, least = data.reshape(n_heads, -1) / slopes[:, None], int(slopes.argmin())
    if not np.allclose(distances, distances[least].round(), 1e-6, 0):
        return None
    return ops.each("floor", ops.affine(unexpanded(term[..., least : least + 1, :, :]), 2**_MAX_BIAS, 0.5))


def causal(scores: Shape, band: Diagonals, options: Options) -> Masking | None:
    """The masking for a band in which the last query sees the last key and none after its own."""
    n_queries, n_keys = scores[-2:]
    past = n_keys - n_queries
    window = 0 if band.first is None else past + 1 - band.first
    if (
        band.last != past
        or not is_nonnegative(past)
        or not isinstance(window, int)
        or window < (band.first is not None)
    ):
        return None
    is_in_pieces = not options.is_flat or is_known([n_queries, n_keys])  # the pieces need a loop over the sizes
    return Masking(ops.causal_mask(n_queries, n_keys, window, is_in_pieces), is_in_pieces)


def _dense(mask: Value, scores: Shape) -> Value:
    """The mask with a row for each query, and either one matrix for the whole batch or one for each of its items."""
    batch = scores[:-3] if any(size != 1 for size in mask.shape[:-3]) else mask.shape[:-3]
    return ops.dense_mask(mask.broadcast_to((*batch, mask.shape[-3], *scores[-2:])), F16)


def _relative(mask: Value, scores: Shape, max_bias: float) -> Masking:
    """Subtracts each row's maximum, which a softmax ignores. f16 then holds exactly each number that has any weight."""
    top = ops.affine(ops.reduce("max", ops.affine(mask, 0.5), [mask.ndim - 1]), 2.0).unsqueeze(-1)  # keeps -inf
    ranges = ValueRanges([mask], {}, trusts_inputs=False)
    reach, first = ranges[mask], ranges.of_first_column(mask)
    is_scored = ops.each("step", ops.affine(ops.each("abs", top), -1.0, HIDING / 2))
    is_scored.label = "has_keys"
    may_absorb = max(-(first if first.is_finite else reach).low, reach.high) >= HIDING and reach.low <= reach.high
    return Masking(_dense(ops.binary("sub", mask, top), scores), False, max_bias, is_scored if may_absorb else None)


def _has_number(mask: Value, least: float, end: float = math.inf) -> bool:
    """Whether the mask is made with a factor or a fill of such a magnitude."""
    found = (x.op.scale if isinstance(x.op, ops.Affine) else ops.fill_of(x) for x in needed([mask]))
    return any(isinstance(number, float) and least <= abs(number) < end for number in found)


def _only_hides(mask: Value) -> bool:
    """Whether each element is 0, or hides its score even when it is multiplied by the least of ALiBi's slopes."""
    match mask.unmoved.op:
        case ops.Affine(float(scale), bias) if bias == -scale and abs(scale) > HIDING * 2**_MAX_BIAS:
            return is_whole(mask.unmoved.inputs[0], reads_constants=True)
    return isinstance(mask.unmoved.op, ops.Hiding)


def _with_alibi(parts: list[Value]) -> tuple[list[Value], float]:
    """The terms with ALiBi's slopes left to ggml, and its `max_bias`. ggml multiplies the whole mask by the slopes."""
    for place, part in enumerate(parts):
        others, n_heads = [*parts[:place], *parts[place + 1 :]], part.shape[-3]
        is_by_head = isinstance(n_heads, int) and n_heads > 1 and all(map(_only_hides, others))
        if is_by_head and (distances := _without_slopes(part, *numbers([n_heads]))):
            return (parts, 0.0) if _has_number(distances, _BLURRING) else ([distances, *others], _MAX_BIAS)
    return parts, 0.0


def flash_masking(terms: Sequence[Value], scores: Shape, has_keys: bool, options: Options) -> Masking | None:
    """How flash attention can add these terms to scores of this shape. With `has_keys`, no row is hidden entirely."""
    parts = [unexpanded(term.broadcast_to(scores)) for term in terms]
    if not parts:
        return Masking()
    parts, max_bias = _with_alibi(parts) if options.reads_constants else (parts, 0.0)
    mask = functools.reduce(functools.partial(ops.binary, "add"), parts)
    if mask.shape[-3] != 1 and not options.target.masks_by_head:
        return None
    band = diagonals_of(mask, options.reads_constants, lowest=-HIDING)
    if band and band.inside == 0 and band[:2] == (None, None):
        return Masking()
    if band and band.inside == 0 and band.outside <= -HIDING and (found := causal(scores, band, options)):
        return found
    known = _elements(mask) if options.reads_constants else None
    if known is not None and not max_bias:
        with np.errstate(over="ignore"):
            is_exact = ((known.astype("f2") == known) | (known <= -HIDING)).all()
        if is_exact and (known.max(-1) > -HIDING).all():
            return Masking(_dense(mask, scores))
    if not is_whole(mask, options.reads_constants):
        return None
    is_level = band and band.inside == 0 >= band.outside and band.meets_every_row(*mask.shape[-2:])
    if is_level or (has_keys and isinstance(mask.unmoved.op, ops.Hiding)):
        return Masking(_dense(mask, scores), max_bias=max_bias)
    return None if _has_number(mask, _BLURRING, HIDING) else _relative(mask, scores, max_bias)


def biased(terms: Sequence[Value], scores: Shape, options: Options) -> Masking | None:
    """The terms as one f32 bias, which only the native kernels take. Leading axes that repeat it stay of size 1."""
    if not options.target.has_own_kernels or 0 in scores:
        return None
    bias = functools.reduce(functools.partial(ops.binary, "add"), (unexpanded(x.broadcast_to(scores)) for x in terms))
    first = next((axis for axis, size in enumerate(bias.shape[:-3]) if size != 1), len(scores) - 3)
    return Masking(bias.broadcast_to((*bias.shape[:first], *scores[first:-3], *bias.shape[-3:-1], scores[-1])))
