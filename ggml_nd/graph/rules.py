"""ggml's preconditions for each call, and `ne` and `nb` after it.

A failed assertion in ggml kills the process, so every node is made here. Conditions on sizes that are still open are
passed over, and are checked when `bound` makes the nodes again with numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.graph.node import VIEWS, Node, dense_nb, in_order, span
from ggml_nd.shapes.conditions import Condition, divides
from ggml_nd.shapes.dtypes import BF16, F16, F32, DType
from ggml_nd.shapes.orders import GGML_DIMS, checked_shape, inverse, shape_of, stored_ne
from ggml_nd.shapes.size import MAX_SIZE, Shape, Size, Symbolic, product, substitute

MAX_ELEMENTS = 2**31 - 1
FLOATS = (F32, F16, BF16)
ARITHMETIC = ("add", "sub", "mul", "div")
# Ops that treat each row by itself, with the number of float arguments that they take.
ROW_OPS = {"norm": 1, "rms_norm": 1, "l2_norm": 1, "soft_max": 0}
ELEMENT_OPS = dict.fromkeys(("gelu", "gelu_erf", "gelu_quick", "silu", "relu", "tanh", "sigmoid", "exp", "abs"), 0)
ELEMENT_OPS |= {"neg": 0, "sqr": 0, "sqrt": 0, "log": 0, "scale": 1, "scale_bias": 2}
# Neither a vector kernel nor a converter exists for these.
_STORAGE_ONLY = ("q8_1", "q8_k", "f8_e4m3")


def _differ(a: Size, b: Size) -> bool:
    return isinstance(a, int) and isinstance(b, int) and a != b


def _uneven(size: Size, part: Size) -> bool:
    return isinstance(size, int) and isinstance(part, int) and (size % part != 0 if part else size != 0)


def _refuse_if(failed: bool, op: str, problem: str) -> None:
    if failed:
        raise GgmlNdError(f"ggml_{op} {problem}")


def _need_type(op: str, node: Node, allowed: Iterable[DType | str]) -> None:
    names = [kind if isinstance(kind, str) else kind.name for kind in allowed]
    _refuse_if(node.dtype.name not in names, op, f"has no kernel for {node.dtype.name}, only for {', '.join(names)}")


def _need_contiguous(op: str, node: Node) -> None:
    _refuse_if(node.is_known and node.count != 0 and not node.is_contiguous, op, "needs a contiguous tensor")


def _need_rows(op: str, node: Node) -> None:
    _refuse_if(_differ(node.nb[0], 1), op, "needs a tensor whose rows are contiguous")


def need_whole_blocks(dtype: DType, sizes: Iterable[Size]) -> None:
    for size in sizes:
        if _uneven(size, dtype.block):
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


_Result = tuple[DType, Sequence[Size]] | tuple[DType, Sequence[Size], Sequence[Size], Size]


def _reshape(op: str, x: Node, ne: Shape) -> _Result:
    _need_contiguous(op, x)
    _refuse_if(_differ(x.count, product(ne)), op, f"cannot turn ne = {list(x.ne)} into {list(ne)}: the counts differ")
    return x.dtype, ne, dense_nb(ne), x.room


def _permute(op: str, x: Node, arguments: tuple[int, ...]) -> _Result:
    _refuse_if(sorted(arguments) != list(range(GGML_DIMS)), op, f"needs 0, 1, 2 and 3 once each, not {arguments}")
    if x.dtype.quantized and arguments[0] != 0:
        raise refuse_moved_blocks(x.dtype)
    sources = inverse(arguments)
    return x.dtype, [x.ne[dim] for dim in sources], [x.nb[dim] for dim in sources], x.room


def _view(op: str, x: Node, ne: Shape, strides: Shape, offset: Size) -> _Result:
    nb = (1, *strides, *dense_nb(ne)[len(strides) + 1 :])
    if 0 < len(strides) < GGML_DIMS - 1:
        nb = (1, *strides, *[strides[-1] * ne[len(strides)]] * (GGML_DIMS - 1 - len(strides)))
    if strides:
        _need_rows(op, x)
    need_whole_blocks(x.dtype, (*strides, offset))
    slack = x.room - offset - span(ne, nb)
    is_outside = any(isinstance(size, int) and size < 0 for size in (slack, offset, *strides))
    _refuse_if(is_outside and 0 not in ne, op, f"with ne = {list(ne)} reaches outside its source")
    return x.dtype, ne, nb, x.room - offset


def _cont(op: str, x: Node, by: str = "") -> _Result:
    """`by` names another op that makes the copy, as in concat_copies.py."""
    _refuse_if(bool(by) and x.dtype.quantized, by, f"cannot copy {x.dtype.name} on every version of ggml")
    if x.dtype.quantized and _differ(x.nb[0], 1):
        raise refuse_moved_blocks(x.dtype)
    return x.dtype, x.ne


def _nd_permute(op: str, x: Node, shape: Shape, axes: tuple[int, ...]) -> _Result:
    _refuse_if(sorted(axes) != list(range(len(shape))), op, f"needs each axis of {shape} once, not {axes}")
    _refuse_if(_differ(x.count, product(checked_shape(shape))), op, f"cannot read ne = {list(x.ne)} as {shape}")
    if x.dtype.quantized:
        if not axes or axes[-1] != len(axes) - 1 or _differ(x.nb[0], 1):
            raise refuse_moved_blocks(x.dtype)
        need_whole_blocks(x.dtype, shape[-1:])
    return x.dtype, stored_ne([shape[axis] for axis in axes])


def _repeat(op: str, x: Node, ne: Shape) -> _Result:
    _need_type(op, x, (*FLOATS, "i32", "i16"))
    _need_rows(op, x)
    _refuse_if(any(map(_uneven, ne, x.ne)), op, f"cannot tile ne = {list(ne)} with {list(x.ne)}")
    return x.dtype, ne


def _concat(op: str, a: Node, b: Node, dim: int) -> _Result:
    _refuse_if(a.dtype != b.dtype, op, f"cannot join {a.dtype.name} and {b.dtype.name}")
    _refuse_if(a.dtype.quantized, op, f"cannot join quantized tensors on every version of ggml: {a.dtype.name}")
    unequal = any(_differ(m, n) for index, (m, n) in enumerate(zip(a.ne, b.ne)) if index != dim)
    _refuse_if(unequal, op, f"cannot join ne = {list(a.ne)} and {list(b.ne)} along dim {dim}")
    if b.count != 0:  # otherwise it is a copy of a, which the CPU makes from any strides
        _need_rows(op, a)
        _need_rows(op, b)
    return a.dtype, [m + n if index == dim else m for index, (m, n) in enumerate(zip(a.ne, b.ne))]


def _pad(op: str, x: Node, amounts: Shape) -> _Result:
    _need_type(op, x, [F32])
    _need_contiguous(op, x)
    _refuse_if(x.count == 0, op, "cannot take an empty tensor")
    _refuse_if(any(isinstance(amount, int) and amount < 0 for amount in amounts), op, "cannot pad by less than 0")
    return F32, [size + amounts[2 * dim] + amounts[2 * dim + 1] for dim, size in enumerate(x.ne)]


def _arithmetic(op: str, a: Node, b: Node) -> _Result:
    _need_type(op, a, FLOATS)
    _refuse_if(b.dtype not in (a.dtype, F32), op, f"has no kernel for {a.dtype.name} with {b.dtype.name}")
    _need_rows(op, a)
    _refuse_if(any(map(_uneven, a.ne, b.ne)), op, f"cannot tile ne = {list(a.ne)} with {list(b.ne)}")
    return a.dtype, a.ne


def _mul_mat(op: str, a: Node, b: Node) -> _Result:
    is_weight = a.dtype in FLOATS or (a.dtype.quantized and a.dtype.name not in _STORAGE_ONLY)
    _refuse_if(not is_weight or b.dtype != F32, op, f"has no kernel for {a.dtype.name} with {b.dtype.name}")
    unfit = any(_differ(a.ne[dim], b.ne[dim]) for dim in (0, 2, 3))
    _refuse_if(unfit, op, f"cannot multiply ne = {list(a.ne)} and {list(b.ne)}")
    _refuse_if(0 in a.ne or 0 in b.ne, op, "cannot take an empty tensor")
    for operand in (a, b):
        _need_rows(op, operand)
        _refuse_if(operand.nb[1] == 0, op, "cannot take rows that overlap")
    return F32, (a.ne[1], *b.ne[1:])


def _reduce(op: str, x: Node) -> _Result:
    _need_type(op, x, [F32])
    _need_contiguous(op, x)
    _refuse_if(x.ne[0] == 0, op, "cannot take empty rows")
    return F32, (1, *x.ne[1:])


def _map(op: str, x: Node, *numbers: float) -> _Result:
    _need_type(op, x, [F32] if op in ROW_OPS or op.startswith("scale") else [F32, F16])
    _need_contiguous(op, x)
    _refuse_if(op in ROW_OPS and not all(number >= 0 for number in numbers), op, "needs an eps of at least 0")
    return x.dtype, x.ne


def _cast(op: str, x: Node, dtype: DType) -> _Result:
    is_dequantizing = x.dtype.quantized and dtype == F32 and x.dtype.name not in _STORAGE_ONLY
    is_possible = (
        is_dequantizing or (x.dtype in FLOATS and dtype in FLOATS) or {x.dtype.name, dtype.name} == {"f32", "i32"}
    )
    _refuse_if(not is_possible, op, f"has no kernel from {x.dtype.name} to {dtype.name}")
    _need_contiguous(op, x)
    return dtype, x.ne


_RULES: dict[str, Callable[..., _Result]] = {
    "reshape": _reshape,
    "permute": _permute,
    "view": _view,
    "cont": _cont,
    "nd_permute": _nd_permute,
    "repeat": _repeat,
    "concat": _concat,
    "pad_ext": _pad,
    "mul_mat": _mul_mat,
    "sum_rows": _reduce,
    "mean": _reduce,
    "cast": _cast,
    **dict.fromkeys(ARITHMETIC, _arithmetic),
    **dict.fromkeys([*ROW_OPS, *ELEMENT_OPS], _map),
}


def call(op: str, sources: Sequence[Node], *args: Any) -> Node:
    """The node for `ggml_<op>(ctx, *sources, *args)`, or an error if ggml would abort or go wrong on it."""
    result = _RULES[op](op, *sources, *args)
    dtype, ne = result[0], tuple(result[1])
    count = product(checked_shape(shape_of(ne)))
    need_whole_blocks(dtype, ne[:1])
    if isinstance(count, int):
        _refuse_if(dtype.byte_count(count) > MAX_SIZE, op, f"would overflow with {count:,} elements of {dtype.name}")
        if count > MAX_ELEMENTS and op not in VIEWS and op != "nd_permute":
            raise GgmlNdError(
                f"a tensor of {count:,} elements is past ggml's limit of 2^31 - 1: ggml_{op} would silently go wrong. "
                "Work on slices of it, or use the one-pass operator."
            )
    nb, room = (tuple(result[2]), result[3]) if len(result) == 4 else (dense_nb(ne), count)
    return Node(op, tuple(sources), args, dtype, ne, nb, room)


def reshape(x: Node, ne: Sequence[Size]) -> Node:
    """A reshape, unless it would change nothing."""
    while x.op == "reshape":
        x = x.sources[0]
    return x if x.ne == tuple(ne) and x.nb == dense_nb(ne) else call("reshape", [x], tuple(ne))


def bound(outputs: Sequence[Node], values: Mapping[str, Size], made: dict[Node, Node]) -> list[Node]:
    """The outputs, made again with `values` for their names. `made` maps old nodes to new ones, and is filled in."""

    def resolve(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(resolve, argument))
        return substitute(argument, values) if isinstance(argument, Symbolic) else argument

    for node in in_order(outputs, made):
        sources = [made[source] for source in node.sources]
        if node.op == "concat" and len(filled := [source for source in sources if source.count != 0]) == 1:
            made[node] = call("cont", filled)
        elif node.op != "leaf":
            made[node] = call(node.op, sources, *resolve(node.args))
        elif node.is_known:
            made[node] = node
        else:
            made[node] = Node("leaf", (), (), node.dtype, resolve(node.ne), resolve(node.nb), resolve(node.room))
    return [made[node] for node in outputs]
