"""Mixtures of experts, as ggml_mul_mat_id.

PyTorch's grouped product needs its rows sorted by expert, so models sort them, count them and unsort the results. ggml
takes each row's expert instead. Where only ops on single rows stand between the sort and its inverse, both go.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

import ggml_nd.tensor as nd
from ggml_nd.calls.faults import MOST_EXPERT_ROWS
from ggml_nd.compiler.ir.views import repeated_axes
from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.aten import handles, name_of
from ggml_nd.frontends.torch.ordering import rank_among
from ggml_nd.tensor import Context, Tensor

_GROUPED = ("aten._grouped_mm", "transformers.grouped_mm_fallback")
_COPIES = ("aten._to_copy", "aten.clone", "aten.alias")
_READ_ONLY_SIZES = ("aten.sym_size", "aten._assert_tensor_metadata", "aten.empty_like", "aten.new_empty")
# Ops that work along one axis, with the place of that among their arguments.
_ALONG_AXIS = {"aten.slice": 1, "aten.unsqueeze": 1, "aten.split": 2, "aten.split_with_sizes": 2}


@dataclass(frozen=True)
class _Routes:
    """Stands in for the offsets of a grouped product: (tokens, rows of each), with the expert of each row."""

    experts: Tensor


class Substitute(NamedTuple):
    """What to compute in a node's place, from the lazy results of other nodes."""

    function: Callable[..., Any]
    sources: tuple[Any, ...]


def _products(ctx: Context, matrices: Tensor, rows: Tensor, experts: Tensor) -> Tensor:
    """Each of (tokens, n, width) rows by its expert's matrix. A token's rows that are copies are passed once."""
    rows = rows[:, :1] if 1 in repeated_axes(rows._value) else rows
    is_known = isinstance(rows.shape[0], int)
    pieces = zip(rows.split(MOST_EXPERT_ROWS), experts.split(MOST_EXPERT_ROWS)) if is_known else [(rows, experts)]
    width = matrices.shape[1]
    return nd.cat([ctx.call("ggml_mul_mat_id", matrices, x, ids, shape=(*ids.shape, width)) for x, ids in pieces])


@handles("_grouped_mm transformers.grouped_mm_fallback", takes_context=True)
def _grouped(ctx: Context, x: Tensor, weights: Tensor, offs: Any = None, bias: Any = None, _: Any = None) -> Tensor:
    """Multiplies each run of rows by its own matrix. `offs` holds the end of each run."""
    if (x.ndim, weights.ndim) != (2, 3) or offs is None or bias is not None:
        raise GgmlNdError("only rows in groups can be multiplied, each by one of a stack of matrices")
    if not isinstance(offs, _Routes):
        offs = _Routes(rank_among(offs, ctx.arange(x.shape[0]), True).clamp(None, weights.shape[0] - 1)[:, None])
    rows = x.reshape(*offs.experts.shape, x.shape[1])
    return _products(ctx, weights.swapaxes(1, 2), rows, offs.experts).flatten(0, 1)


def _before(node: Any, names: Sequence[str]) -> Any:
    while name_of(node.target) in names:
        node = node.args[0]
    return node


def _shape(node: Any) -> Any:
    return getattr(node.meta.get("val"), "shape", ())


def _is_on_single_rows(node: Any, rows: set[Any]) -> bool:
    """Whether each row of the result comes from the same row of the sorted operands alone."""
    name, sources = name_of(node.target), node.all_input_nodes
    if name in _ALONG_AXIS:
        axis = (*node.args, *[0] * 2)[_ALONG_AXIS[name]]
        return bool(axis % (len(_shape(node.args[0])) + (name == "aten.unsqueeze")) != 0)
    if name == "aten.index":
        return node.args[0] not in rows and len(node.args[1]) == 1 and node.args[1][0].meta["val"].dtype != torch.bool
    if name in _COPIES or node.target is operator.getitem:
        return True
    rank = len(_shape(node))
    is_aligned = (len(_shape(x)) == rank if x in rows else len(_shape(x)) < rank for x in sources)
    is_pointwise = name == "aten.floor_divide" or torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise and all(is_aligned)


def _count_of_experts(offsets: Any, ids: Any) -> int | None:
    """How many experts the offsets count, if they are the running sum of a histogram of these sorted ids."""
    total = _before(offsets, _COPIES)
    counts = _before(total.args[0], _COPIES) if name_of(total.target) == "aten.cumsum" else None
    if counts is None or name_of(counts.target) != "aten.histc" or _before(counts.args[0], _COPIES) is not ids:
        return None
    return int(counts.args[1]) if tuple(counts.args[2:]) == (0, counts.args[1] - 1) else None


def _routes(ids: Any) -> Substitute:
    """GPUs need the experts of one token to differ, as those from a topk do. Any others get a token each."""
    chosen = _before(ids, (*_COPIES, "aten.view", "aten._unsafe_view"))
    if chosen.target is operator.getitem and name_of(chosen.args[0].target) == "aten.topk" and len(_shape(chosen)) == 2:
        is_by_token = (*chosen.args[0].args, -1)[2] in (1, -1)
        return Substitute(lambda x: _Routes(x if is_by_token else x.reshape(-1, 1)), (chosen,))
    return Substitute(lambda x: _Routes(x[:, None]), (ids,))


def _without_sort(sort: Any, later: Sequence[Any]) -> tuple[dict[Any, Substitute], set[Any]] | None:
    results = {user.args[1]: user for user in sort.users if user.target is operator.getitem}
    if len(results) != 2 or len(_shape(sort.args[0])) != 1 or sort.kwargs.get("descending") or any(sort.args[2:]):
        return None
    ids, order = results[0], results[1]
    rows, counting, has_product = {ids, order}, set[Any](), False
    found = {sort: Substitute(lambda x: [x, x.new_ones(x.shape, dtype="i64").cumsum(0) - 1], sort.args[:1])}
    for node in (node for node in later if any(x in rows or x in counting for x in node.all_input_nodes)):
        name, arguments = name_of(node.target), node.args
        if name in _GROUPED:
            offsets = node.kwargs.get("offs") or arguments[2]
            is_counted = _count_of_experts(offsets, ids) == _shape(arguments[1])[0]
            if not is_counted or arguments[0] not in rows or arguments[1] in rows:
                return None
            found[offsets], has_product = _routes(sort.args[0]), True
        elif name == "aten.histc" or (arguments[0] in counting and name in ("aten.cumsum", *_COPIES)):
            counting.add(node)
            continue
        elif name in _READ_ONLY_SIZES:
            continue
        elif name == "aten.index_put" and arguments[1] == [order] and arguments[2] in rows and not any(arguments[3:]):
            if arguments[0] in rows or not statically_known_true(sym_eq(_shape(node), _shape(arguments[2]))):
                return None
            found[node] = Substitute(lambda x: x, arguments[2:3])
            continue
        elif not counting.isdisjoint(node.all_input_nodes) or not _is_on_single_rows(node, rows):
            return None
        elif name == "aten.index" and (copies := _copies_of_each(node, order)):
            found[node] = Substitute(lambda x, copies=copies: x.repeat_interleave(copies, 0), arguments[:1])
        rows.add(node)
    return (found, rows | counting) if has_product else None


def _copies_of_each(lookup: Any, order: Any) -> int | None:
    """n, if the lookup is `x[order // n]` and reads all of x."""
    (index,) = lookup.args[1]
    is_quotient = name_of(index.target) == "aten.floor_divide" or index.kwargs.get("rounding_mode") == "floor"
    if not is_quotient or index.args[0] is not order or not isinstance(copies := index.args[1], int):
        return None
    return copies if statically_known_true(_shape(lookup.args[0])[0] * copies == _shape(order)[0]) else None


def substitutes_of(nodes: Sequence[Any]) -> tuple[dict[Any, Substitute], set[Any]]:
    """What replaces some of the nodes, and the nodes whose results then differ from PyTorch's, in order or wholly."""
    substitutes, changed = dict[Any, Substitute](), set[Any]()
    if any(name_of(node.target) in _GROUPED for node in nodes):
        for place, node in enumerate(nodes):
            if name_of(node.target) == "aten.sort" and (found := _without_sort(node, nodes[place + 1 :])):
                substitutes |= found[0]
                changed |= found[1]
    return substitutes, changed
