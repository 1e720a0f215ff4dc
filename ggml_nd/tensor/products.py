"""Matrix products and einsum."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Value
from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime import exchange
from ggml_nd.shapes.dtypes import F32, FLOATS
from ggml_nd.shapes.moves import Slice
from ggml_nd.shapes.size import product
from ggml_nd.tensor.kinds import FLOAT
from ggml_nd.tensor.operands import floats, grown, promoted, result, tensor, tensors
from ggml_nd.tensor.table import operation
from ggml_nd.tensor.tensor import Tensor


def weight_of(x: Tensor) -> Value:
    """The tensor's value in a type that ggml_mul_mat can read."""
    return x._value if x._kind.dtype in FLOATS or x._kind.dtype.quantized else floats(x)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies (..., m, k) by (..., n, k)."""
    value, kind = ops.matmul(weight_of(a), weight_of(b)), promoted(a, b)
    if kind.is_whole and not kind.is_bool and a.shape[-1] != 0:  # ggml_mul_mat would round a term, on a GPU to f16
        terms = ops.exact(ops.binary("mul", floats(a).unsqueeze(-2), floats(b).unsqueeze(-3)))
        value = ops.reduce("sum_rows", terms, [terms.ndim - 1])
    if a.shape[-1] == 0:
        value = exchange.fill(a._space, 0, F32, FLOAT.carrier).broadcast_to(value.shape)
    return grown(a, value, FLOAT if kind.dtype.quantized else kind)


@operation("matmul", aliases="mm bmm", roles="input mat2", operator="matmul")
def matmul(input: Any, other: Any) -> Tensor:
    a, b = map(tensor, tensors(input, other))
    if 0 in (a.ndim, b.ndim):
        raise GgmlNdError("each needs at least one axis")
    found = _product(a[None] if a.ndim == 1 else a, b[None] if b.ndim == 1 else b.mT)
    return found[..., 0 if a.ndim == 1 else slice(None), 0 if b.ndim == 1 else slice(None)]


@operation(roles="input mat2")
def outer(input: Any, vec2: Any) -> Tensor:
    return einsum("i,j->ij", input, vec2)


def _labels(term: str, rank: int) -> list[str]:
    """One label for each axis of an einsum term.

    The axes under `...` are numbered from the last, as they broadcast from there.
    """
    before, dots, after = term.partition("...")
    spare = rank - len(before) - len(after)
    if not re.fullmatch("[A-Za-z]*", before + after) or spare < 0 or (spare and not dots):
        raise GgmlNdError(f"{term!r} does not name {rank} axes with letters")
    return [*before, *(str(axis) for axis in range(-spare, 0)), *after]


def _without_repeats(x: Tensor, labels: list[str]) -> tuple[Tensor, list[str]]:
    """Takes the diagonal for each letter that stands twice in a term, so that every label is unique."""
    for label in [label for label, count in Counter(labels).items() for _ in range(count - 1)]:
        first = labels.index(label)
        second, assumptions = labels.index(label, first + 1), x._assume()
        if not assumptions.equal(x.shape[first], size := x.shape[second]):
            raise GgmlNdError(f"the axes called {label} have sizes {x.shape[first]} and {size}")
        flat = x._moved(assumptions).movedim((first, second), (-2, -1)).flatten(-2)
        x = flat._moved(flat._assume(), Slice(flat.ndim - 1, 0, size, size + 1))
        labels = [name for axis, name in enumerate(labels) if axis not in (first, second)] + [label]
    return x, labels


def _summed(x: Tensor, labels: list[str], kept: Sequence[str]) -> tuple[Tensor, list[str]]:
    axes = tuple(axis for axis, label in enumerate(labels) if label not in kept)
    return x.sum(axes) if axes else x, [label for label in labels if label in kept]


def _arranged(x: Tensor, labels: list[str], order: Sequence[str]) -> Tensor:
    missing = [axis for axis, label in enumerate(order) if label not in labels]
    return x.permute([labels.index(label) for label in order if label in labels]).unsqueeze(missing)


def _contracted(
    a: Tensor, of_a: list[str], b: Tensor, of_b: list[str], kept: Sequence[str]
) -> tuple[Tensor, list[str]]:
    a, of_a = _summed(a, of_a, [*kept, *of_b])
    b, of_b = _summed(b, of_b, [*kept, *of_a])
    inner = [label for label in of_a if label not in kept]
    if not inner:
        order = list(dict.fromkeys([*of_a, *of_b] if a.ndim >= b.ndim else [*of_b, *of_a]))
        return _arranged(a, of_a, order) * _arranged(b, of_b, order), order
    batch = [label for label in of_a if label in of_b and label in kept]
    rows, columns = [label for label in of_a if label not in of_b], [label for label in of_b if label not in of_a]
    a, b = _arranged(a, of_a, [*batch, *rows, *inner]), _arranged(b, of_b, [*batch, *columns, *inner])
    sizes = [x.shape[len(batch) : x.ndim - len(inner)] for x in (a, b)]
    a, b = (
        x.reshape(*x.shape[: len(batch)], product(own), product(x.shape[-len(inner) :]))
        for x, own in zip((a, b), sizes)
    )
    found = _product(a, b)
    return found.reshape(*found.shape[:-2], *sizes[0], *sizes[1]), [*batch, *rows, *columns]


@operation(is_method=False, is_aten=False)
def einsum(equation: str, *operands: Any) -> Tensor:
    """PyTorch's einsum. Operands are contracted from left to right."""
    items = operands[0] if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    given = [tensor(item) for item in tensors(*items)]
    left, arrow, right = "".join(str(equation).split()).partition("->")
    if len(terms := left.split(",")) != len(given):
        raise GgmlNdError(f"{equation!r} has {len(terms)} operands, not {len(given)}")
    named = [_labels(term, x.ndim) for term, x in zip(terms, given)]
    counts = Counter(label for labels in named for label in labels)
    spare = sum(not label.isalpha() for label in counts)
    right = right if arrow else "..." + "".join(sorted(name for name, n in counts.items() if n == 1 and name.isalpha()))
    wanted = _labels(right, len(right.replace("...", "")) + (spare if "..." in right else 0))
    if len(set(wanted)) < len(wanted) or not set(wanted) <= set(counts):
        raise GgmlNdError(f"each letter of the result {right!r} must stand there once, and in an operand")

    parts = [_without_repeats(x, labels) for x, labels in zip(given, named)]
    wide = {label for x, labels in parts for label, size in zip(labels, x.shape) if size != 1}
    for place, (x, labels) in enumerate(parts):  # an axis of size 1 broadcasts, as if it were not there
        axes = [axis for axis, label in enumerate(labels) if x.shape[axis] == 1 and label in wide]
        parts[place] = x.squeeze(axes), [label for axis, label in enumerate(labels) if axis not in axes]
    x, labels = parts[0]
    for place, part in enumerate(parts[1:], 2):
        x, labels = _contracted(x, labels, *part, [*wanted, *(label for _, later in parts[place:] for label in later)])
    x = _arranged(*_summed(x, labels, wanted), wanted)
    return result(x, floats(x), promoted(*given)) if x._kind.is_whole else x
