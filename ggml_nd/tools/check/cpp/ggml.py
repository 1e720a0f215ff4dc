"""ggml's functions as hand-written code calls them."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.dtypes import F32, DType
from ggml_nd.shapes.orders import GGML_DIMS
from ggml_nd.tools.check import tensors
from ggml_nd.tools.check.cpp import arithmetic
from ggml_nd.tools.check.cpp.machine import Machine, read
from ggml_nd.tools.check.cpp.syntax import Syntax, written_names
from ggml_nd.tools.check.cpp.values import Items, Null, Unresolved
from ggml_nd.tools.check.tensors import ZERO, TracedTensor, WouldAbortError, abort_if
from ggml_nd.tools.check.terms import BOOL, INT, INT64, SIZE_T, Numeric, TracedNumber, fold

_MOST_SURPLUS = 64  # times the spec's largest tensor, for a repeat that is cut down again


class _Call:
    """A call's arguments, each computed when it is first needed. A wrong guess at a size then fails early."""

    def __init__(self, m: Machine, node: Syntax, name: str, arguments: Sequence[Syntax]) -> None:
        self.m, self.node, self.name, self.pending = m, node, name, list(arguments)

    def expect(self, count: int) -> None:
        if len(self.pending) != count:
            raise GgmlNdError(f"{self.name} takes a context, a tensor and {count} more arguments")

    def value(self) -> Any:
        if not self.pending:
            raise GgmlNdError(f"these arguments do not fit {self.name}")
        return self.m.value(self.pending.pop(0))

    def tensor(self) -> TracedTensor:
        value = self.value()
        if (x := self.m.tensor(value)) is None:
            raise _NoInput(value)
        return x

    def shape(self) -> Sequence[TracedNumber]:
        """Of a tensor whose values are not read."""
        value = self.value()
        if (x := self.m.tensor(value, needs_values=False)) is not None:
            if not self.m.named.get(x):
                self.m.dropped.add(x)
            return x.ne
        return [self.m.number(Unresolved(f"{value.path}.ne[{dim}]")) for dim in range(GGML_DIMS)]

    def dtype(self) -> DType:
        if not isinstance(dtype := self.value(), DType) or dtype.quantized:
            raise GgmlNdError(f"{self.name} needs an unquantized type here")
        return dtype

    def numbers(self, count: int, type: Numeric = INT64) -> list[TracedNumber]:
        return [self.m.convert(self.m.number(self.value()), type).typed(INT64) for _ in range(count)]

    def extents(self, count: int, is_hopeless: Callable[[TracedNumber], TracedNumber]) -> list[TracedNumber]:
        """A search gives up on a guess as soon as the product of the extents so far is hopeless."""
        extents: list[TracedNumber] = []
        for _ in range(count):
            extents += self.numbers(1)
            self.m.outcome.extents.append(extents[-1])
            if self.m.outside.is_searching:
                abort_if(is_hopeless(fold("*", extents, 1)), "these extents cannot be right")
        return extents

    def free_extents(self, x: TracedTensor, count: int, slack: int = 1) -> list[TracedNumber]:
        def is_too_large(n: TracedNumber) -> TracedNumber:
            is_guess = n.term is not None and n.term.names
            return fold("and", (n > slack * self.m.outside.most_elements, n > x.owner.count), 1) if is_guess else ZERO

        return self.extents(count, is_too_large)

    def axes(self, count: int) -> list[TracedNumber]:
        return [TracedNumber(self.m.whole(number)) for number in self.numbers(count, INT)]

    def extents_for(self, x: TracedTensor, dims: int) -> list[TracedNumber]:
        self.expect(dims)
        return self.extents(dims, lambda n: fold("or", (n < 1, x.count % n), 0) if x.count.value else ZERO)

    def array(self, count: int) -> list[TracedNumber]:
        if not isinstance(items := self.value(), Items):
            raise GgmlNdError(f"these arguments do not fit {self.name}")
        if not 0 <= count <= len(items.cells):
            raise WouldAbortError(f"{self.name} would read {count} entries of a shorter array")
        return [self.m.number(read(cell)) for cell in items.cells[:count]]


class _NoInput(Exception):
    """The call works on another tensor than those that are checked."""


def _permute(call: _Call, x: TracedTensor) -> TracedTensor:
    call.expect(GGML_DIMS)
    permutes, axes = call.m.outcome.permutes, call.axes(GGML_DIMS)
    order = call.m.edits.get(len(permutes), tuple(axis.value for axis in axes))
    permutes.append((call.node, order))
    return tensors.permute(x, [TracedNumber(axis) for axis in order])


def _view(call: _Call, x: TracedTensor, dims: int) -> TracedTensor:
    call.expect(2 * dims)
    return tensors.view(x, call.free_extents(x, dims), call.numbers(dims - 1), call.numbers(1)[0])


def _cpy(call: _Call, x: TracedTensor) -> TracedTensor:
    is_made_here = bool(call.pending) and call.pending[0].text.startswith(("ggml_new_tensor", "ggml_dup_tensor"))
    target = call.value()
    if not (is_made_here and isinstance(target, TracedTensor)) or target.dtype != x.dtype:
        raise GgmlNdError("ggml_cpy is supported only into a tensor of the same type that is made in the call")
    return tensors.reshape(tensors.cont(x), target.ne, "ggml_cpy")


def _cast(call: _Call, x: TracedTensor) -> TracedTensor:
    """Half floats may go to f32 and back, which changes no value."""
    halves = [t.dtype for t in tensors.upstream([x]) if t.op == "input" and t.dtype.name in ("f16", "bf16")]
    if (dtype := call.dtype()) != x.dtype and not (halves and dtype in (F32, halves[0])):
        raise GgmlNdError("this changes the type; check only the lines that move data")
    return tensors.fresh("cont", [x], (), dtype, x.ne)


def _fill(call: _Call, x: TracedTensor) -> TracedTensor:
    value = call.m.number(call.value())
    if value.value or value.term:
        raise GgmlNdError("ggml_fill is supported only with 0, as for padding")
    call.m.dropped.add(x)
    return tensors.fresh("zeros", (), (), x.dtype, x.ne)


def _arange(call: _Call) -> TracedTensor:
    """Without its values: it serves as something to fill."""
    start, stop, step = (call.m.number(call.value()) for _ in range(3))
    if start.value != 0 or step.value != 1 or start.term or step.term:
        raise GgmlNdError("ggml_arange is supported only from 0 in steps of 1, for ggml_fill")
    return tensors.fresh("new", (), (), F32, [call.m.convert(arithmetic.math_call("ceil", [stop]), INT64)])


def _nd_permute(call: _Call, x: TracedTensor) -> TracedTensor:
    rank = call.axes(1)[0].value
    shape = call.array(rank)
    return tensors.nd_permute(x, shape, [TracedNumber(call.m.whole(axis)) for axis in call.array(rank)])


def _concat(call: _Call) -> TracedTensor:
    values = call.value(), call.value()
    a, b = (call.m.tensor(value) for value in values)
    if a is None and b is None:
        raise _NoInput(values[0])
    if a is None or b is None:
        raise GgmlNdError(f"this needs {values[0 if a is None else 1].name} too, which --input does not name")
    return tensors.concat(a, b, call.axes(1)[0])


def _pad(call: _Call, x: TracedTensor) -> TracedTensor:
    op = "pad_circular" if call.name.endswith("circular") else "pad"
    if "_ext" in call.name:
        return tensors.pad(x, call.numbers(2 * GGML_DIMS, INT), op)
    return tensors.pad(x, [amount for after in call.numbers(GGML_DIMS, INT) for amount in (ZERO, after)], op)


_ON_TENSOR: dict[str, Callable[[_Call, TracedTensor], TracedTensor]] = {
    **dict.fromkeys(("cont", "dup"), lambda call, x: tensors.cont(x)),
    **dict.fromkeys(("pad", "pad_ext", "pad_circular", "pad_ext_circular"), _pad),
    "permute": _permute,
    "transpose": lambda call, x: tensors.permute(x, [TracedNumber(axis) for axis in (1, 0, 2, 3)]),
    "view_tensor": lambda call, x: tensors.permute(x, [TracedNumber(axis) for axis in range(GGML_DIMS)]),
    "reshape": lambda call, x: tensors.reshape(x, call.shape()),
    "repeat": lambda call, x: tensors.repeat(x, call.shape()),
    "repeat_4d": lambda call, x: tensors.repeat(x, call.free_extents(x, GGML_DIMS, _MOST_SURPLUS)),
    "roll": lambda call, x: tensors.roll(x, call.numbers(GGML_DIMS, INT)),
    "pad_reflect_1d": lambda call, x: tensors.pad(x, [*call.numbers(2, INT), *[ZERO] * 6], "pad_reflect"),
    "dup_tensor": lambda call, x: tensors.fresh("new", (), (), x.dtype, x.ne),
    "cpy": _cpy,
    "fill": _fill,
    "cast": _cast,
    "nd_permute": _nd_permute,
}
_WITH_DIMS: dict[str, Callable[[_Call, TracedTensor, int], TracedTensor]] = {
    "reshape": lambda call, x, dims: tensors.reshape(x, call.extents_for(x, dims)),
    "cont": lambda call, x, dims: tensors.reshape(tensors.cont(x), call.extents_for(x, dims), call.name),
    "view": _view,
}
_DIMS = re.compile(r"(reshape|cont|view|new_tensor)_([1-4])d")


def _dims_used(m: Machine, x: TracedTensor) -> TracedNumber:
    return TracedNumber(next((dim + 1 for dim in (3, 2, 1) if m.decide(x.ne[dim] > 1)), 1))


def _has_rows(x: TracedTensor) -> TracedNumber:
    return fold("or", (x.ne[0].equals(1), x.nb[0].equals(x.dtype.block_bytes)), 0)


def _has_dims(count: int) -> Callable[[Machine, TracedTensor], TracedNumber]:
    return lambda m, x: fold("and", (extent.equals(1) for extent in x.ne[count:]), 1)


_QUERIES: dict[str, tuple[Numeric, Callable[[Machine, TracedTensor], TracedNumber]]] = {
    "nelements": (INT64, lambda m, x: x.count),
    "nrows": (INT64, lambda m, x: fold("*", x.ne[1:], 1)),
    "nbytes": (SIZE_T, lambda m, x: x.byte_count),
    "element_size": (SIZE_T, lambda m, x: TracedNumber(x.dtype.block_bytes)),
    "n_dims": (INT, _dims_used),
    "is_contiguous": (BOOL, lambda m, x: x.is_contiguous),
    "is_contiguously_allocated": (BOOL, lambda m, x: x.byte_count.equals(x.count * x.dtype.block_bytes)),
    "is_contiguous_rows": (BOOL, lambda m, x: _has_rows(x)),
    "is_transposed": (BOOL, lambda m, x: x.nb[0] > x.nb[1]),
    "is_permuted": (BOOL, lambda m, x: fold("or", (a > b for a, b in zip(x.nb, x.nb[1:])), 0)),
    "is_empty": (BOOL, lambda m, x: x.count.equals(0)),
    **{f"is_{word}": (BOOL, _has_dims(count)) for count, word in enumerate(("scalar", "vector", "matrix", "3d"))},
}
_OF_TYPES: dict[str, Callable[[_Call, DType], TracedNumber]] = {
    "type_size": lambda call, dtype: TracedNumber(dtype.block_bytes, None, SIZE_T),
    "blck_size": lambda call, dtype: TracedNumber(dtype.block),
    "row_size": lambda call, dtype: (call.numbers(1)[0] * dtype.block_bytes).typed(SIZE_T),
    "is_quantized": lambda call, dtype: TracedNumber(0, None, BOOL),
}


def makes_tensor(name: str) -> bool:
    op = name.removeprefix("ggml_")
    return op in _ON_TENSOR or op in ("concat", "arange") or bool(_DIMS.fullmatch(op))


def is_known(name: str) -> bool:
    return name.startswith("ggml_") and (makes_tensor(name) or name[5:] in _QUERIES or name[5:] in _OF_TYPES)


def call_ggml(m: Machine, node: Syntax, name: str, arguments: Sequence[Syntax]) -> Any:
    op, has_context = name.removeprefix("ggml_"), makes_tensor(name)
    call = _Call(m, node, name, arguments[has_context:])
    if m.is_above and has_context:
        return Unresolved(f"{name}@{node.start}")
    for context in arguments[:has_context]:
        if (context.type == "null" or written_names(context)) and isinstance(m.value(context), Null):
            raise WouldAbortError("its context is a null pointer")
    try:
        result = _result(call, op)
    except _NoInput as other:
        return Unresolved(f"{other.args[0].path}.{op}" if op in _QUERIES else f"{other.args[0].path}@{node.start}")
    if call.pending:
        raise GgmlNdError(f"these arguments do not fit {name}")
    m.note(result, "")
    return result


def _result(call: _Call, op: str) -> Any:
    if op in _OF_TYPES:
        return _OF_TYPES[op](call, call.dtype())
    if op in _QUERIES:
        type, query = _QUERIES[op]
        if (x := call.m.tensor(value := call.value(), needs_values=False)) is None:
            raise _NoInput(value)
        return call.m.convert(query(call.m, x), type)
    if op in ("concat", "arange"):
        return _concat(call) if op == "concat" else _arange(call)
    if (match := _DIMS.fullmatch(op)) is None:
        return _ON_TENSOR[op](call, call.tensor())
    if match[1] == "new_tensor":
        return tensors.fresh("new", (), (), call.dtype(), call.numbers(int(match[2])))
    return _WITH_DIMS[match[1]](call, call.tensor(), int(match[2]))
