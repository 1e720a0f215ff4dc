"""Making nodes, and the definitions of the ggml ops that move data.

A failed assertion in ggml kills the process, so every node is made here. Conditions on sizes that are still open are
passed over, and are checked when `bound` makes the nodes again with numbers.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ggml_nd.calls import computing_ops  # noqa: F401  (it defines the other ops)
from ggml_nd.calls.definitions import OPS as OPS
from ggml_nd.calls.definitions import Result, define, differ, need_contiguous, need_rows, need_type, refuse_if, uneven
from ggml_nd.calls.marks import Mark
from ggml_nd.calls.node import VIEWS, Node, dense_nb, in_order, span
from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.conditions import Condition, divides
from ggml_nd.shapes.dtypes import F32, FLOATS, DType
from ggml_nd.shapes.orders import GGML_DIMS, checked_shape, inverse, shape_of, stored_ne
from ggml_nd.shapes.size import MAX_SIZE, Shape, Size, product, resolved

MAX_ELEMENTS = 2**31 - 1


def need_whole_blocks(dtype: DType, sizes: Iterable[Size]) -> None:
    for size in sizes:
        if uneven(size, dtype.block):
            raise GgmlNdError(
                f"{dtype.name} stores blocks of {dtype.block} elements along the innermost axis, and a run of {size} "
                "cuts through one, which ggml would answer by corrupting memory. Dequantize first."
            )


def block_conditions(nodes: Iterable[Node]) -> list[Condition]:
    """What `need_whole_blocks` had to pass over, as the sizes are open."""
    found: list[Condition] = []
    for node in (node for node in nodes if node.dtype.quantized):
        sizes = [node.ne[0]]
        if node.op in ("view", "nd_permute"):
            sizes += [*node.args[1], node.args[2]] if node.op == "view" else node.args[0][-1:]
        found += [divides(node.dtype.block, size) for size in sizes]
    return [condition for condition in dict.fromkeys(found) if not condition.truth()]


def refuse_moved_blocks(dtype: DType) -> GgmlNdError:
    return GgmlNdError(
        f"{dtype.name} stores blocks of {dtype.block} elements along the innermost axis, which therefore has to stay "
        "innermost: ggml would corrupt memory. Dequantize first."
    )


@define("reshape", "tensor, int64_t*4", "ggml_reshape_4d")
def _reshape(op: str, x: Node, ne: Shape) -> Result:
    need_contiguous(op, x)
    refuse_if(differ(x.count, product(ne)), op, f"cannot turn ne = {list(x.ne)} into {list(ne)}: the counts differ")
    return x.dtype, ne, dense_nb(ne), x.room


@define("permute", "tensor, int*4")
def _permute(op: str, x: Node, arguments: tuple[int, ...]) -> Result:
    refuse_if(sorted(arguments) != list(range(GGML_DIMS)), op, f"needs 0, 1, 2 and 3 once each, not {arguments}")
    if x.dtype.quantized and arguments[0] != 0:
        raise refuse_moved_blocks(x.dtype)
    sources = inverse(arguments)
    return x.dtype, [x.ne[dim] for dim in sources], [x.nb[dim] for dim in sources], x.room


@define("view", "tensor, int64_t*4, size_t*4", "ggml_view_4d")
def _view(op: str, x: Node, ne: Shape, strides: Shape, offset: Size) -> Result:
    nb = (1, *strides, *dense_nb(ne)[len(strides) + 1 :])
    if 0 < len(strides) < GGML_DIMS - 1:
        nb = (1, *strides, *[strides[-1] * ne[len(strides)]] * (GGML_DIMS - 1 - len(strides)))
    if strides:
        need_rows(op, x)
    need_whole_blocks(x.dtype, (*strides, offset))
    slack = x.room - offset - span(ne, nb)
    is_outside = any(isinstance(size, int) and size < 0 for size in (slack, offset, *strides))
    refuse_if(is_outside and 0 not in ne, op, f"with ne = {list(ne)} reaches outside its source")
    return x.dtype, ne, nb, x.room - offset


@define("cont", "tensor")
def _cont(op: str, x: Node, by: str = "") -> Result:
    """`by` names another op that makes the copy, as in concat_copies.py."""
    refuse_if(bool(by) and x.dtype.quantized, by, f"cannot copy {x.dtype.name} on every version of ggml")
    if x.dtype.quantized and differ(x.nb[0], 1):
        raise refuse_moved_blocks(x.dtype)
    return x.dtype, x.ne


@define("nd_permute", "tensor, int, int64_t[], int[]")
def _nd_permute(op: str, x: Node, shape: Shape, axes: tuple[int, ...]) -> Result:
    refuse_if(sorted(axes) != list(range(len(shape))), op, f"needs each axis of {shape} once, not {axes}")
    refuse_if(differ(x.count, product(checked_shape(shape))), op, f"cannot read ne = {list(x.ne)} as {shape}")
    if x.dtype.quantized:
        if not axes or axes[-1] != len(axes) - 1 or differ(x.nb[0], 1):
            raise refuse_moved_blocks(x.dtype)
        need_whole_blocks(x.dtype, shape[-1:])
    return x.dtype, stored_ne([shape[axis] for axis in axes])


@define("repeat", "tensor, int64_t*4", "ggml_repeat_4d")
def _repeat(op: str, x: Node, ne: Shape) -> Result:
    need_type(op, x, (*FLOATS, "i32", "i16"))
    need_rows(op, x)
    refuse_if(any(map(uneven, ne, x.ne)), op, f"cannot tile ne = {list(ne)} with {list(x.ne)}")
    return x.dtype, ne


@define("concat", "tensor*2, int")
def _concat(op: str, a: Node, b: Node, dim: int) -> Result:
    refuse_if(a.dtype != b.dtype, op, f"cannot join {a.dtype.name} and {b.dtype.name}")
    refuse_if(a.dtype.quantized, op, f"cannot join quantized tensors on every version of ggml: {a.dtype.name}")
    unequal = any(differ(m, n) for index, (m, n) in enumerate(zip(a.ne, b.ne)) if index != dim)
    refuse_if(unequal, op, f"cannot join ne = {list(a.ne)} and {list(b.ne)} along dim {dim}")
    if b.count != 0:  # otherwise it is a copy of a, which the CPU makes from any strides
        need_rows(op, a)
        need_rows(op, b)
    return a.dtype, [m + n if index == dim else m for index, (m, n) in enumerate(zip(a.ne, b.ne))]


@define("pad_ext", "tensor, int*8")
def _pad(op: str, x: Node, amounts: Shape) -> Result:
    need_type(op, x, [F32])
    need_contiguous(op, x)
    refuse_if(x.count == 0, op, "cannot take an empty tensor")
    refuse_if(any(isinstance(amount, int) and amount < 0 for amount in amounts), op, "cannot pad by less than 0")
    return F32, [size + amounts[2 * dim] + amounts[2 * dim + 1] for dim, size in enumerate(x.ne)]


@define("foreign", "")
def _foreign(op: str, *arguments: Any) -> Result:
    """A call of the user's, which runtime/probe.py tries before it is made."""
    *_, dtype, ne = arguments
    return dtype, ne


@define("choose", "")
def _choose(op: str, below: Node, otherwise: Node, test: Size) -> Result:
    """One of two ways to the same result, by whether a size is negative."""
    return below.dtype, below.ne


@define("mark", "")
def _mark(op: str, x: Node, mark: Mark) -> Result:
    """The same tensor, after the mark's statements."""
    return x.dtype, x.ne, x.nb, x.room


def call(op: str, sources: Sequence[Node], *args: Any, note: str = "") -> Node:
    """The node for `ggml_<op>(ctx, *sources, *args)`, or an error if ggml would abort or go wrong on it."""
    result = OPS[op].rule(op, *sources, *args)
    dtype, ne = result[0], tuple(result[1])
    count = product(checked_shape(shape_of(ne)))
    need_whole_blocks(dtype, ne[:1])
    if isinstance(count, int):
        refuse_if(dtype.byte_count(count) > MAX_SIZE, op, f"would overflow with {count:,} elements of {dtype.name}")
        if count > MAX_ELEMENTS and op not in VIEWS and op != "nd_permute":
            raise GgmlNdError(
                f"a tensor of {count:,} elements is past ggml's limit of 2^31 - 1: ggml_{op} would silently go wrong. "
                "Work on slices of it, or use the one-pass operator."
            )
    nb, room = (tuple(result[2]), result[3]) if len(result) == 4 else (dense_nb(ne), count)
    return Node(op, tuple(sources), args, dtype, ne, nb, room, note)


def reshape(x: Node, ne: Sequence[Size]) -> Node:
    """A reshape, unless it would change nothing."""
    while x.op == "reshape":
        x = x.sources[0]
    return x if x.ne == tuple(ne) and x.nb == dense_nb(ne) else call("reshape", [x], tuple(ne))


def bound(outputs: Sequence[Node], values: Mapping[str, Size], made: dict[Node, Node]) -> list[Node]:
    """The outputs, made again with `values` for their names. `made` maps old nodes to new ones, and is filled in."""

    def resolve(argument: Any) -> Any:
        return resolved(argument, values)

    for node in in_order(outputs, made):
        sources = [made[source] for source in node.sources]
        if node.op == "concat" and len(filled := [source for source in sources if source.count != 0]) == 1:
            made[node] = call("cont", filled)
        elif node.op == "roll" and sources[0].count == 0:
            made[node] = sources[0]
        elif node.op == "choose" and isinstance(test := resolve(node.args[0]), int):
            made[node] = sources[0 if test < 0 else 1]
        elif node.op != "leaf":
            made[node] = call(node.op, sources, *resolve(node.args), note=node.note)
        elif node.is_known:
            made[node] = node
        else:
            made[node] = Node("leaf", (), (), node.dtype, resolve(node.ne), resolve(node.nb), resolve(node.room))
    return [made[node] for node in outputs]
