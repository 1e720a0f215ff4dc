"""Attention, as users call it and as ggml_flash_attn_ext computes it, and rotary positions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ggml_nd.calls.targets import Target
from ggml_nd.compiler.ir.intervals import Interval, Nan, nan_among
from ggml_nd.compiler.ir.ops.elementwise import affine, common_shape
from ggml_nd.compiler.ir.ops.joins import concat
from ggml_nd.compiler.ir.ops.masks import band
from ggml_nd.compiler.ir.ops.products import matmul
from ggml_nd.compiler.ir.ops.rows import softmax
from ggml_nd.compiler.ir.value import Op, RangeAnalysis, Site, Value, assume
from ggml_nd.compiler.lowering import attention_calls
from ggml_nd.errors import GgmlNdError
from ggml_nd.planner.placed import Placed
from ggml_nd.shapes.dtypes import F32
from ggml_nd.shapes.moves import Reshape, Slice
from ggml_nd.shapes.reals import Number
from ggml_nd.shapes.size import Size, numbers, product

_HIDDEN = -3e38  # a finite stand-in for minus infinity in a mask
_MOST_SCORES = 1 << 26  # more are computed in pieces
_MOST_PIECES, _KEY_LENGTHS = 256, 8


@dataclass(frozen=True)
class Attention(Op):
    """Scaled dot-product attention. An optional fourth operand is a mask to add, which hides no row entirely."""

    scale: Number
    is_causal: bool

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        q, k, v, *masks = operands
        is_infinite = any(x.infinities for x in (q, k, v)) or any(math.inf in mask.infinities for mask in masks)
        return Interval(v.low, v.high, nan=Nan.POSSIBLE if is_infinite else nan_among(operands))

    def expanded(self, value: Value, target: Target) -> Value:
        q, k, v, *mask = value.inputs
        if mask or self.is_causal or not target.has_flash_attention(q.shape[-1], v.shape[-1]):
            return self.by_products(value)
        return flash_attention(FlashAttention(self.scale), q, k, v, None)

    def by_products(self, value: Value) -> Value:
        return _by_products(value, self.scale, self.is_causal)


def attention(q: Value, k: Value, v: Value, mask: Value | None, scale: Number, is_causal: bool) -> Value:
    """The queries, keys and values are each (..., heads, tokens, size), with the same batch axes."""
    assumptions = assume(q, k, v, *([] if mask is None else [mask]))
    heads, shared = q.shape[-3], k.shape[-3]
    pairs = [(q.shape[-1], k.shape[-1]), *zip(k.shape[-3:-1], v.shape[-3:-1]), (heads, heads // shared * shared)]
    if not all(assumptions.equal(a, b) for a, b in pairs):
        raise GgmlNdError("the sizes of their heads or their numbers of keys, values and heads do not agree")
    scores = tuple(map(assumptions.simplify, (*q.shape[:-1], k.shape[-2])))
    if mask is not None and common_shape([scores, mask.shape], assumptions) != tuple(map(assumptions.simplify, scores)):
        raise GgmlNdError(f"a mask of shape {mask.shape} does not fit scores of shape {scores}")
    operands = [q, k, v] if mask is None else [q, k, v, mask]
    return Value(Attention(scale, is_causal), operands, (*q.shape[:-1], v.shape[-1]), F32, assumptions.facts)


def _by_products(value: Value, scale: Number, is_causal: bool) -> Value:
    """Attention as two products and a softmax. Where the scores are many, the queries go through in pieces."""
    q, k, v, *masks = value.inputs
    batch, (heads, tokens, size), (shared, keys) = q.shape[:-3], q.shape[-3:], k.shape[-3:-1]

    def attended(start: Size, count: Size, keys: Size) -> Value:
        near, values = (x.moved(Slice(x.ndim - 2, 0, keys, 1)).unsqueeze(-3) for x in (k, v))
        queries = q.moved(Slice(q.ndim - 2, start, count, 1), Reshape((*batch, shared, heads // shared, count, size)))
        scores = matmul(queries, near).moved(Reshape((*batch, heads, count, keys)))
        mask = None
        if masks:
            has_rows = masks[0].ndim > 1 and masks[0].shape[-2] != 1
            mask = masks[0].moved(Slice(masks[0].ndim - 2, start, count, 1)) if has_rows else masks[0]
        if is_causal:
            mask = affine(band((count, keys), None, start), -_HIDDEN, _HIDDEN)
        weights = softmax(scores, scale, mask).moved(Reshape((*queries.shape[:-1], keys)))
        return matmul(weights, values.mT).moved(Reshape((*batch, heads, count, v.shape[-1])))

    per_query = product((*batch, heads, keys))
    if not isinstance(tokens, int) or not isinstance(per_query, int) or tokens * per_query <= _MOST_SCORES:
        return attended(0, tokens, keys)
    width, length = numbers([size if isinstance(size, int) else 1, keys])
    rows = max(tokens * width // length, math.ceil(tokens / _MOST_PIECES))
    # A causal piece needs no key past its last query. Key counts are rounded up, so that pieces share their copies.
    step = math.ceil(length / _KEY_LENGTHS) if is_causal else length
    pieces = [(start, min(rows, tokens - start)) for start in range(0, tokens, rows)]
    return concat(
        [attended(at, count, min(-(-(at + count) // step) * step, length)) for at, count in pieces], q.ndim - 2
    )


@dataclass(frozen=True)
class FlashAttention(Op):
    """The operands are those of `Attention`, but the mask is f16, and has a row for each query.

    With the native kernels it may be f32, and is then added as it is.
    """

    scale: Number
    max_bias: float = 0.0  # ALiBi's: each head multiplies the mask by a slope of its own
    softcap: float = 0.0
    is_in_pieces: bool = False  # whether the mask is a `CausalMask` that has rows only for the last queries
    has_own_memory = True

    def lowered(self, site: Site) -> Placed:
        q, k, v, *mask = site.operands
        if mask and mask[0].node.dtype == F32:
            return attention_calls.biased_attention(site.space, q, k, v, mask[0], self.scale)
        name, settings = (
            "causal_attention" if self.is_in_pieces else "attention",
            (self.scale, self.max_bias, self.softcap),
        )
        return attention_calls.flash_attention(site.space, name, q, k, v, mask[0] if mask else None, settings)


def flash_attention(op: FlashAttention, q: Value, k: Value, v: Value, mask: Value | None) -> Value:
    return Value(op, [q, k, v, *filter(None, [mask])], (*q.shape[:-1], v.shape[-1]))


@dataclass(frozen=True)
class Rope(Op):
    """Turns pair i of the first `n_dims` channels by `position * scale * base ** (-2 * i / n_dims) / factors[i]`.

    The operands are x, the i32 positions, which broadcast to the shape of x without its last axis, and any factors.
    """

    n_dims: int
    is_by_halves: bool  # or else neighbouring channels form the pairs
    base: float
    scale: float
    magnitude: float  # a factor on the turned channels
    has_own_memory = True

    def lowered(self, site: Site) -> Placed:
        x, positions, *factors = site.operands
        settings = (self.n_dims, self.is_by_halves, self.base, self.scale, self.magnitude)
        return attention_calls.rope(site.space, x, positions, factors[0] if factors else None, *settings)
