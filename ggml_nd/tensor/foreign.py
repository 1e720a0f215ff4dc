"""A call to any function of ggml.h that makes a tensor."""

from __future__ import annotations

import contextlib
import difflib
import functools
import operator
from collections.abc import Sequence
from typing import Any

from ggml_nd.calls.arguments import Named, Operand
from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Value, facts_of
from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime.declarations import constants, signatures
from ggml_nd.runtime.probe import Outcome, tried
from ggml_nd.shapes.conditions import sides_of
from ggml_nd.shapes.dtypes import dtype_by_id, dtype_of
from ggml_nd.shapes.orders import as_tuple, shape_of, stored_ne
from ggml_nd.shapes.reals import as_number, deeply
from ggml_nd.shapes.size import Shape, Size, as_size, names_in, resolved
from ggml_nd.tensor.operands import flag, indices
from ggml_nd.tensor.table import is_tensor

_WHOLE = ("int", "int32_t", "int64_t", "size_t", "uint32_t")
_TRIAL_SIZES = (8, 32, 12, 1)


def _argument(c_type: str, item: Any) -> Any:
    if c_type == "bool":
        return flag(item, "a bool")
    if c_type == "float":
        return as_number(item)
    if c_type == "enum ggml_type":
        return dtype_by_id(item) if isinstance(item, int) else dtype_of(item)
    if c_type.endswith("]"):
        values = tuple(map(as_size, as_tuple(item, c_type)))
        if f"[{len(values)}]" not in c_type:
            raise GgmlNdError(f"{c_type} takes another number of values than {len(values)}")
        return values
    if c_type not in _WHOLE and not c_type.startswith("enum "):
        raise GgmlNdError(f"a {c_type} cannot be passed")
    if isinstance(item, str):
        names = [name.strip() for name in item.split("|")]
        if not all(name in constants() for name in names):
            raise GgmlNdError(f"ggml.h has no constant {item!r}")
        text = " | ".join(name if len(names) == 1 else f"(int) {name}" for name in names)
        return Named(text, functools.reduce(operator.or_, map(constants().__getitem__, names)))
    size = as_size(item)
    if isinstance(size, int) and c_type.startswith("enum "):
        return Named(f"({c_type}) {size}", size)
    if isinstance(size, int) and not -(2**31) <= size < (2**63 if c_type in ("int64_t", "size_t") else 2**31):
        raise GgmlNdError(f"{size} does not fit {c_type}")
    return size


def _trial(function: str, values: tuple[Any, ...], operands: Sequence[Value], shape: Shape) -> tuple[Outcome, Shape]:
    """Tries the call on real ggml, and gives its outcome with the expected shape at the same sizes.

    Open sizes get a few trial values, and the first that ggml accepts is used.
    """
    sizes: list[Size] = [*shape, *(size for x in operands for size in x.shape)]
    deeply(values, lambda size: sizes.append(size) or size)  # type: ignore[func-returns-value]
    conditions = facts_of(operands).conditions
    names = names_in([*sizes, *sides_of(conditions)])

    def at(size: int) -> tuple[Outcome, Shape]:
        given = dict.fromkeys(names, size)
        extents = tuple((x.dtype, resolved(stored_ne(x.shape), given)) for x in operands)
        return tried(function, signatures()[function], resolved(values, given), extents), resolved(shape, given)

    for size in _TRIAL_SIZES[1:] if names else ():
        with contextlib.suppress(GgmlNdError):
            return at(size)
    return at(_TRIAL_SIZES[0])


def call(name: str, arguments: Sequence[Any], shape: Shape | None) -> Value:
    """The value of a call.

    Each tensor is passed with its outer axes merged in ne[3], and integers are passed as i32.
    """
    function = name if name.startswith("ggml_") else f"ggml_{name}"
    if (types := signatures().get(function)) is None:
        close = difflib.get_close_matches(function, signatures(), 1)
        raise GgmlNdError("ggml.h has no such function that makes a tensor" + "".join(f"; try {x}" for x in close))
    if function.endswith("_inplace") or function.startswith("ggml_new_"):
        raise GgmlNdError("it works in place, or makes a tensor without values")
    if len(arguments) != len(types):
        raise GgmlNdError(
            f"after the context it takes {len(types)} arguments, not {len(arguments)}: {', '.join(types)}"
        )
    operands: list[Value] = []
    spelled: list[Any] = []
    for place, (c_type, item) in enumerate(zip(types, arguments), 1):
        if (c_type == "tensor") != (item is None or is_tensor(item)):
            raise GgmlNdError(f"argument {place} must be a {c_type}, not {type(item).__name__}")
        if is_tensor(item):
            spelled.append(Operand(len(operands)))
            operands.append(indices(item) if item._kind.is_whole and not item._kind.is_bool else item._value)
        else:
            spelled.append(item if item is None else _argument(c_type, item))
    values = tuple(spelled)
    wanted = shape if shape is not None else operands[0].shape if operands else ()
    outcome, sample = _trial(function, values, operands, wanted)
    if stored_ne(sample) != outcome.ne:
        raise GgmlNdError(
            f"its result has shape {shape_of(outcome.ne)} in four axes, which is not {sample}; pass shape="
        )
    return ops.foreign(ops.Foreign(function, types, values, outcome.is_strided), operands, wanted, outcome.dtype)
