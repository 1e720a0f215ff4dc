"""Linear layers, embeddings and attention."""

from __future__ import annotations

import math
from typing import Any

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.diagonals import diagonals_of
from ggml_nd.compiler.ir.value import Value, assume, is_fixed
from ggml_nd.errors import GgmlNdError
from ggml_nd.functional.arguments import at_least
from ggml_nd.shapes.reals import as_number
from ggml_nd.tensor import Tensor
from ggml_nd.tensor.kinds import LONG
from ggml_nd.tensor.lookups import picked, table_of, taken
from ggml_nd.tensor.operands import floats, indices, result, tensor, tensors
from ggml_nd.tensor.table import operation


@operation()
def linear(input: Any, weight: Any, bias: Any = None) -> Tensor:
    x, matrix, offset = tensors(input, weight, bias)
    if tensor(matrix).ndim not in (1, 2):
        raise GgmlNdError("the weight must be a matrix")
    found: Tensor = x @ matrix.T
    return found if offset is None else found + offset


@operation(roles="index", is_aten=False)
def embedding(
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    places, table = map(tensor, tensors(input, weight))
    if table.ndim != 2:
        raise GgmlNdError("the weight must be a matrix")
    rows = picked(table, taken(table_of(table), 0, indices(places), is_checked=True))
    if max_norm is None:
        return rows

    def shortened(vectors: Tensor, is_chosen: Any) -> Tensor:
        lengths = vectors.norm(norm_type, -1, keepdim=True)
        return vectors * (max_norm / (lengths + 1e-7)).where((lengths > max_norm) & is_chosen, 1.0)

    # PyTorch renormalizes the rows that were read in the weight itself.
    if not table._kind.dtype.quantized and 0 not in places.shape:
        is_read = (result(table, ops.arange(table.shape[0]), LONG)[:, None] == places.flatten()).any(1, keepdim=True)
        table[...] = shortened(table, is_read)
    return shortened(rows, True)


@operation(roles="index")
def one_hot(tensor: Tensor, num_classes: Any = -1) -> Tensor:
    count = at_least(1, num_classes, "num_classes, which cannot be read from the values,")
    places = taken(ops.arange(count), 0, indices(tensor), is_checked=True)
    return result(
        tensor, floats(result(tensor, places, LONG)[..., None] == result(tensor, ops.arange(count), LONG)), LONG
    )


def _additive(mask: Tensor) -> tuple[Value, Value | None]:
    """Turns an attention mask into one to add, in which no row is hidden entirely.

    The second result is 0 for the rows that were hidden and 1 for the others, to multiply the output by. It is None if
    no row can be hidden.
    """
    mask = mask.reshape(mask.shape or (1,))
    is_bool = mask._kind.is_bool
    is_open = (mask if is_bool else mask != -math.inf).any(-1, keepdim=True)
    is_open._value.unmoved.label = "has_keys"
    added = ops.hiding(floats(mask)) if is_bool else floats(mask)
    band = diagonals_of(added, reads_constants=True)
    if band and math.isfinite(band.inside) and (math.isfinite(band.outside) or band.meets_every_row(*mask.shape[-2:])):
        return added, None
    if 0 in mask.shape or (is_fixed(is_open._value) and mask._space.evaluated(is_open._value).all()):
        return added, None
    return ops.hiding(floats(mask | ~is_open)) if is_bool else floats(mask.where(is_open, 0.0)), floats(is_open)


@operation("apply attention to", roles="query key input")
def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's attention. A query whose keys are all hidden gives zeros."""
    x, *others, mask = tensors(query, key, value, attn_mask)
    parts = [floats(tensor(part)) for part in (x, *others)]
    if dropout_p != 0:
        raise GgmlNdError("ggml draws no random numbers, so dropout_p must be 0")
    if is_causal and mask is not None:
        raise GgmlNdError("it takes a mask or is_causal, not both")
    if min(part.ndim for part in parts) < 2:
        raise GgmlNdError("each needs an axis of tokens and one of features")
    rank = max(part.ndim for part in parts)
    q, k, v = (part.reshape(*[1] * (max(rank, 3) - part.ndim), *part.shape) for part in parts)
    assumptions = assume(q, k, v)
    batch = ops.common_shape([part.shape[:-3] for part in (q, k, v)], assumptions)
    shared = ops.common_shape([part.shape[-3:-2] for part in (k, v)], assumptions)
    heads = q.shape[-3:-2] if enable_gqa else ops.common_shape([q.shape[-3:-2], shared], assumptions)
    q, k, v = (
        part._moved(assumptions).broadcast_to(*batch, *count, *part.shape[-2:])
        for part, count in ((q, heads), (k, shared), (v, shared))
    )
    if 0 in (*q.shape[:-1], *v.shape):
        found = ops.full(0.0, (*q.shape[:-1], v.shape[-1]))
    elif q.shape[-1] == 0:
        raise GgmlNdError("its heads are empty")
    else:
        added, is_open = (None, None) if mask is None else _additive(tensor(mask))
        found = ops.attention(
            q, k, v, added, as_number(q.shape[-1] ** -0.5 if scale is None else scale), bool(is_causal)
        )
        found = found if is_open is None else ops.binary("mul", found, is_open)
    return result(x, found if rank > 2 else found[0])
