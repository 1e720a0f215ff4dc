"""The helpers for attention: flash attention, its masks, and rotary positions."""

from __future__ import annotations

from ggml_nd.calls.arguments import Named
from ggml_nd.calls.builders import call, reshape
from ggml_nd.calls.helpers import helper
from ggml_nd.calls.marks import F32_ATTENTION
from ggml_nd.calls.node import Node
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.dtypes import F16
from ggml_nd.shapes.reals import Number, as_number
from ggml_nd.shapes.size import Size, minimum

BY_NEIGHBOURS, BY_HALVES = Named("GGML_ROPE_TYPE_NORMAL", 0), Named("GGML_ROPE_TYPE_NEOX", 2)
HEADS_OUTSIDE = (0, 2, 1, 3)  # the permutation that swaps heads and tokens
MOST_CAUSAL_KEYS = 200_000  # with more, the mask of one piece would pass ggml's limit on elements
_LEAST_PIECE, _MOST_PIECES = 512, 32
_INFINITE_IN_F16 = 1e38


def piece_length(n_queries: Size) -> Size:
    """How many queries of a causal attention go through at a time."""
    return minimum(n_queries, _LEAST_PIECE + n_queries // _MOST_PIECES)


def _swapped(x: Node) -> Node:
    return x.sources[0] if (x.op, x.args) == ("permute", (HEADS_OUTSIDE,)) else call("permute", [x], HEADS_OUTSIDE)


@helper("tensor q, tensor k, tensor v, tensor mask, float scale", "float max_bias, float softcap", most_tensors=4)
def attention(q: Node, k: Node, v: Node, mask: Node | None, *numbers: Number) -> Node:
    operands = list(map(_swapped, (q, k, v)))
    node = (
        call("flash_attn_ext", [*operands, mask], *numbers)
        if mask
        else call("flash_attn_ext", operands, None, *numbers)
    )
    return call("mark", [node], F32_ATTENTION)


@helper("int64_t n_cols, int64_t n_rows, int64_t first, int64_t last")
def band(n_cols: Size, n_rows: Size, first: Size, last: Size) -> Node:
    columns = call("repeat", [call("arange", [], 0, n_cols, 1)], (n_cols, n_rows, 1, 1))
    rows = reshape(call("arange", [], 0, n_rows, 1), (1, n_rows, 1, 1))
    centres = call("scale_bias", [rows], 1.0, as_number(first + last) / 2)
    distances = call("abs", [call("sub", [columns, centres])])
    return call("step", [call("scale_bias", [distances], -1.0, as_number(last - first + 1) / 2)])


def whole_causal_mask(n_rows: Size, n_keys: Size, window: int) -> Node:
    """The mask in f16 of the last `n_rows` queries, each of which sees `window` keys up to its own, or with 0 all."""
    length = n_keys + n_rows
    line = call(
        "scale_bias", [band(length, 1, n_keys - (window or n_keys), n_keys - 1)], _INFINITE_IN_F16, -_INFINITE_IN_F16
    )
    lines = call("repeat", [line], (length, n_rows, 1, 1))
    skewed = call("view", [lines], (n_keys, n_rows, 1, 1), (length - 1,), n_rows - 1)
    return call("cast", [call("cont", [skewed])], F16)


def _within_keys(mask: Node) -> list[Condition]:
    return [Condition(1, "<=", mask.args[0]), Condition(mask.ne[0], "<=", MOST_CAUSAL_KEYS)]


@helper("int64_t n_queries, int64_t n_keys", "int64_t window", "band", 14, needs_sizes=True, limits=_within_keys)
def causal_mask(n_queries: Size, n_keys: Size, window: int) -> Node:
    return whole_causal_mask(piece_length(n_queries), n_keys, window)


def _tokens(x: Node, start: int, count: Size) -> Node:
    return call("view", [x], (*x.ne[:2], count, x.ne[3]), x.nb[1:], start * x.nb[2])


@helper(
    "tensor q, tensor k, tensor v, tensor mask, float scale",
    "float max_bias, float softcap",
    "attention",
    most_tensors=10 * _MOST_PIECES,
    passes_settings=True,
    needs_sizes=True,
)
def causal_attention(q: Node, k: Node, v: Node, mask: Node, *numbers: Number) -> Node:
    n_queries, length = q.ne[2], mask.ne[1]
    if not isinstance(n_queries, int) or not isinstance(length, int) or n_queries == length:
        return attention(q, k, v, mask, *numbers)
    result = None
    for start in range(0, n_queries, length):
        count = min(length, n_queries - start)
        later = n_queries - start - count
        keys = k.ne[2] - later
        corner = call("view", [mask], (keys, count, 1, 1), mask.nb[1:2], (length - count) * mask.nb[1] + later)
        queries = call("cont", [_tokens(q, start, count)])
        piece = attention(queries, _tokens(k, 0, keys), _tokens(v, 0, keys), call("cont", [corner]), *numbers)
        result = call("concat", [result, piece], 2) if result else piece
    assert result is not None
    return result


@helper(
    "tensor x, tensor positions",
    "tensor factors, int n_dims, int mode, float freq_base, float freq_scale, float attn_factor",
    most_tensors=1,
)
def rope(x: Node, positions: Node, factors: Node | None, n_dims: int, mode: Named, *numbers: float) -> Node:
    base, scale, magnitude = numbers
    rest = (n_dims, mode, 0, base, scale, 0.0, magnitude, 0.0, 0.0)
    return (
        call("rope_ext", [x, positions, factors], *rest) if factors else call("rope_ext", [x, positions], None, *rest)
    )
