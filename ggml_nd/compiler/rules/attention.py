"""Rules that turn attention into ggml_flash_attn_ext, however it is written, and that keep grouped heads uncopied."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.diagonals import Diagonals
from ggml_nd.compiler.ir.intervals import HUGE
from ggml_nd.compiler.ir.value import Value
from ggml_nd.compiler.ir.views import as_view, strided, unexpanded
from ggml_nd.compiler.rules import masks
from ggml_nd.compiler.rules.matching import Capture, RowsOf, behind_reshapes, op, rule
from ggml_nd.compiler.rules.softmax import fill_as_mask
from ggml_nd.planner.options import Options
from ggml_nd.shapes.dtypes import F32
from ggml_nd.shapes.layout import Layout
from ggml_nd.shapes.moves import Reshape
from ggml_nd.shapes.reals import Number
from ggml_nd.shapes.size import Shape, Size, is_known, product

_DEEPEST = 8  # ops between the product of queries and keys and the softmax


def _group_of(x: Value) -> Size:
    """How many neighbouring heads are copies of one. The heads lie along the third axis from the end."""
    view = as_view(x) if x.ndim > 2 else None
    inner = view[1].axes[-3][-1:] if view else ()
    return inner[0].size if inner and inner[0].stride == 0 else 1


def _ungrouped(x: Value) -> Value | None:
    source, layout = as_view(x) or (x, Layout.dense(x.shape))
    return strided(source, Layout((*layout.axes[:-3], layout.axes[-3][:-1], *layout.axes[-2:]), layout.offset))


def _without_copies(k: Value, v: Value) -> tuple[Value, Value]:
    keys, values = (_ungrouped(k), _ungrouped(v)) if _group_of(k) == _group_of(v) != 1 else (None, None)
    return (keys, values) if keys and values else (k, v)


@rule(op(ops.Matmul, Capture("a"), Capture("b", lambda b: _group_of(b) != 1)))
def grouped_product(value: Value, a: Value, b: Value) -> Value | None:
    """Where attention stays two products, the heads of a group become more rows for the head that they share."""
    if a.shape[-3] != b.shape[-3] or (shared := _ungrouped(b)) is None:
        return None
    groups = a.moved(Reshape((*a.shape[:-3], shared.shape[-3], _group_of(b), *a.shape[-2:])))
    return ops.matmul(groups, shared.unsqueeze(-3)).moved(Reshape(value.shape))


def _unscaled(x: Value, readers: Mapping[Value, int]) -> tuple[Value, Number]:
    """The operand before a scale that only it needs, and that scale."""
    view = as_view(x)
    match view and view[0].unmoved.op:
        case ops.Affine(float(scale), 0.0) if view and readers[view[0]] <= 1 and 0 < scale < 1:
            before = view[0].unmoved.inputs[0].moved(Reshape(view[0].shape))
            return (found, scale) if (found := strided(before, view[1])) else (x, 1.0)
    return x, 1.0


def _flash(
    q: Value, k: Value, v: Value, scale: Number, softcap: float, how: masks.Masking, readers: Mapping[Value, int]
) -> Value:
    (q, of_q), (k, of_k) = _unscaled(q, readers), _unscaled(k, readers)
    q = q if how.is_scored is None else ops.binary("mul", q, how.is_scored)
    scale = scale if of_q == of_k == 1 else scale * of_q * of_k
    settings = ops.FlashAttention(scale, how.max_bias, softcap, how.is_in_pieces)
    return ops.flash_attention(settings, q, *_without_copies(k, v), how.mask)


@rule(op(ops.Attention))
def called_attention(value: Value, readers: Mapping[Value, int], options: Options) -> Value:
    (q, k, v, *terms), settings = value.inputs, value.op
    assert isinstance(settings, ops.Attention)
    scores = (*q.shape[:-1], k.shape[-2])
    how = masks.causal(scores, Diagonals(None, 0, 0.0, -math.inf), options) if settings.is_causal else None
    if options.target.has_flash_attention(q.shape[-1], v.shape[-1]):
        terms = [ops.hiding(ops.band(scores[-2:], None, 0))] if settings.is_causal else terms
        if how := how or masks.flash_masking(terms, scores, True, options) or masks.biased(terms, scores, options):
            return _flash(q, k, v, settings.scale, 0.0, how, readers)
    return settings.by_products(value.remade([q, *_without_copies(k, v), *value.inputs[3:]]))


@dataclass
class _Scores:
    """What a softmax reads, as `softcap * tanh(q @ k.mT * scale / softcap) + sum(terms)`, or without a cap."""

    shape: Shape
    product: Value | None = None
    scale: Number = 1.0
    softcap: float = 0.0
    terms: list[Value] = field(default_factory=list)
    is_filled: bool = False  # whether a term stands for a fill, which it equals only where it hides the score


def _scores_in(x: Value, readers: Mapping[Value, int], depth: int = _DEEPEST) -> _Scores | None:
    """Reads the ops between the product and the softmax, none of which may have another reader."""
    x = _own_behind_reshapes(x, readers)
    if not depth or readers[x] != 1:
        return None

    def inner(operand: Value) -> _Scores | None:
        return _scores_in(operand, readers, depth - 1)

    match x.op:
        case ops.Matmul() if all(operand.dtype == F32 for operand in x.inputs):
            return _Scores(x.shape, x)
        case ops.Affine(scale, 0.0) if (found := inner(x.inputs[0])) and not found.terms:
            if not found.softcap:
                found.scale = scale if found.scale == 1 else found.scale * scale
                return found
            if isinstance(scale, float) and scale > 0:
                found.scale, found.softcap = found.scale * scale, found.softcap * scale
                return found
        case ops.Unary("tanh") if (found := inner(x.inputs[0])) and not found.terms and not found.softcap:
            found.softcap = 1.0
            return found
        case ops.Binary("add"):
            for scores, term in (x.inputs, x.inputs[::-1]):
                if found := inner(scores):
                    return _with_term(found, term, x.shape)
        case ops.Binary("sub") if found := inner(x.inputs[0]):
            return _with_term(found, ops.each("neg", unexpanded(x.inputs[1])), x.shape)
        case ops.Where(must_choose=False):
            for scores, fill in (x.inputs[1:], x.inputs[:0:-1]):
                number = ops.hiding_fill(fill)
                if number and (found := inner(scores)) and (not found.terms or number <= -HUGE):
                    found.is_filled = True
                    return _with_term(found, fill_as_mask(x, scores, number), x.shape)
    return None


def _own_behind_reshapes(x: Value, readers: Mapping[Value, int]) -> Value:
    behind = behind_reshapes(x, 2)
    while x is not behind and readers[x] == 1:
        x = x.inputs[0]
    return x


def _with_term(found: _Scores, term: Value, shape: Shape) -> _Scores:
    """The scores keep the shape with the most axes, in which a mask tells the batch from the heads."""
    found.shape = shape if len(shape) >= len(found.shape) else found.shape
    found.terms.append(term.broadcast_to(shape))
    return found


def _with_heads(scores: _Scores, q: Value) -> Shape:
    """The axes before the tokens. torch.bmm has merged the batch and the heads, which the queries still have apart."""
    shape = max(scores.shape, behind_reshapes(q, 2).shape, key=len)[:-2]
    return (shape if product(shape) == product(scores.shape[:-2]) else scores.shape[:-2]) or (1,)


@rule(
    op(
        ops.Matmul,
        RowsOf(op(ops.Softmax, Capture("_"), scale=1.0)).named("weights"),
        Capture("values", lambda values: values.dtype == F32),
    )
)
def written_attention(
    value: Value, weights: Value, values: Value, readers: Mapping[Value, int], options: Options
) -> Value | None:
    weights = _own_behind_reshapes(weights, readers)
    if weights.is_moved or readers[weights] != 1 or weights.ndim < 2:
        return None
    scores = _scores_in(weights.inputs[0], readers)
    if not scores or not scores.product or product(value.shape[:-2]) != product(scores.shape[:-2]):
        return None
    q, k, v = *scores.product.inputs, values.mT
    sizes = (q.shape[-1], v.shape[-1])
    if (
        k.is_constant
        or not is_known(sizes)
        or 0 in (*q.shape, *v.shape)
        or not options.target.has_flash_attention(*sizes)
    ):
        return None
    heads = _with_heads(scores, q)
    q, k, v = (
        x.broadcast_to((*whole.shape[:-2], *x.shape[-2:])).moved(Reshape((*heads, *x.shape[-2:])))
        for x, whole in ((q, scores.product), (k, scores.product), (v, value))
    )
    shape = (*heads, *scores.shape[-2:])
    terms = [term.moved(Reshape(shape)) for term in scores.terms]
    how = masks.flash_masking(terms, shape, False, options)
    if how is None and not scores.softcap and not scores.is_filled:
        how = masks.biased(terms, shape, options)
    return how and _flash(q, k, v, scores.scale, scores.softcap, how, readers).moved(Reshape(value.shape))
