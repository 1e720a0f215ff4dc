"""Python's own functions, those of `math`, and the methods of lists."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.source import sequences
from ggml_nd.frontends.source.scalars import ROUNDINGS, real
from ggml_nd.frontends.source.sequences import SEQUENCES, concrete, iterated, limited, listed
from ggml_nd.frontends.source.state import State
from ggml_nd.frontends.source.values import Callee, Held, LibraryName, ShapeOf, Unknown, described, known
from ggml_nd.shapes.questions import junction
from ggml_nd.shapes.reals import Real
from ggml_nd.shapes.size import Symbolic

OF_PYTHON = (
    *("int", "float", "bool", "round", "min", "max", "abs", "divmod", "sum", "all", "any", "pow", "slice"),
    *("len", "tuple", "list", "range", "reversed", "zip", "enumerate", "map", "isinstance", "getattr"),
)
OF_MATH = ("sqrt", "isqrt", "ceil", "floor", "prod", "log", "log2", "exp")
LIST_METHODS = ("append", "extend", "insert", "pop", "reverse", "copy")
_TYPES: dict[str, tuple[type, ...]] = {
    "int": (int, Symbolic),
    "float": (float, Real),
    "bool": (bool,),
    "str": (str,),
    "tuple": (tuple, ShapeOf),
    "list": (list,),
}


def builtin(state: State, name: str, arguments: Sequence[Any], text: str, target: str) -> Any:
    """`text` is the call as written, and `target` the name that it is assigned to."""
    scalars, values = state.scalars, [known(argument) for argument in arguments]
    fold: Callable[[ast.operator, Any, Any], Any] = lambda op, start, items: functools.reduce(  # noqa: E731
        lambda a, b: binary(state, a, op, b), listed(state, items), start
    )
    match name, values:
        case _, [value] if name in ROUNDINGS:
            return scalars.rounded(name, value, text, target)
        case "float", [str(word)] if word.lower().lstrip("+-") in ("inf", "infinity", "nan"):
            return float(word)
        case "isqrt", [value]:
            root = real(name, scalars.size(value))
            return scalars.opaque(root, text, target) if isinstance(root, Real) else root
        case (("float" | "sqrt" | "log" | "log2" | "exp"), [value]):
            return real(name, scalars.number(value))
        case (("min" | "max"), [Unknown() as sizes]) if not state.tensors.is_tensor(sizes):
            return scalars.opaque((name, sizes), text, target)
        case (("min" | "max"), _):
            return scalars.extreme(name, listed(state, values[0]) if len(values) == 1 else values)
        case "abs", [value] if state.tensors.is_tensor(value):
            return state.computing.call("tensor", "abs", values, {})
        case "abs", [value]:
            return scalars.extreme("max", [value, scalars.binary(0, ast.Sub(), value)])
        case "pow", [a, b]:
            return binary(state, a, ast.Pow(), b)
        case "divmod", [a, b]:
            return scalars.binary(a, ast.FloorDiv(), b), scalars.binary(a, ast.Mod(), b)
        case "sum", [items]:
            return fold(ast.Add(), 0, items)
        case "prod", [items]:
            return fold(ast.Mult(), 1, items)
        case "bool", [value]:
            return sequences.truth(state, value)
        case (("all" | "any"), [items]):
            answers = (sequences.truth(state, item) for item in iterated(state, items))
            return junction("and" if name == "all" else "or", answers)
        case "isinstance", [value, types]:
            return any(_is_instance(state, value, kind) for kind in (types if isinstance(types, tuple) else [types]))
        case "getattr", [Unknown() as owner, key, default]:
            return sequences.optional(state, owner, "", key, default)
        case "slice", [_] | [_, _] | [_, _, _]:
            return slice(*values)
    return _of_sequences(state, name, values, target)


def _of_sequences(state: State, name: str, values: list[Any], target: str) -> Any:
    match name, values:
        case "len", [ShapeOf(tensor, part)] if part == slice(None):
            return state.tensors.rank(tensor)
        case "len", [value] if isinstance(value, SEQUENCES):
            return len(concrete(state, value))
        case "len", [Unknown() as value] if value.annotation == "sequence":
            return len(listed(state, value))
        case "len", [value]:
            return sequences.item(state, state.tensors.shape(value), 0, target)
        case "tuple", [ShapeOf() as shape]:
            return shape
        case (("tuple" | "list"), [] | [_]):
            items = listed(state, values[0]) if values else []
            return tuple(items) if name == "tuple" else items
        case "range", [_] | [_, _] | [_, _, _]:
            ends = [state.scalars.whole(value, "the length of a range") for value in values]
            if ends[2:] != [0]:
                return limited(range(*ends))
        case "reversed", [value] if isinstance(value, SEQUENCES):
            return reversed(concrete(state, value))
        case "zip", _:
            return zip(*(iterated(state, value) for value in values))
        case "enumerate", [value]:
            return enumerate(iterated(state, value))
        case "map", [Callee() as function, value]:
            return (function.call([item], {}) for item in iterated(state, value))
    raise GgmlNdError(f"{name} is not supported with these arguments")


def _is_instance(state: State, value: Any, kind: Any) -> bool:
    name = described(kind)
    if isinstance(kind, LibraryName) and name in ("torch.Tensor", "numpy.ndarray"):
        if isinstance(value, Unknown) and not state.tensors.is_tensor(value) and state.tensors.unshaped(value):
            raise state.unknowns.needs_shape(value)
        is_numpy = isinstance(value, Unknown | Held) and value.dialect == "numpy"
        return isinstance(value, Unknown | Held) and is_numpy == (name == "numpy.ndarray")
    if not isinstance(kind, Callee) or name not in _TYPES:
        raise GgmlNdError(f"isinstance cannot test for {name}")
    if isinstance(value, Unknown) and value.annotation == "int":
        return name == "int"
    return isinstance(sequences.decided(state, value, "2"), _TYPES[name])


def binary(state: State, left: Any, op: ast.operator, right: Any) -> Any:
    operands = known(left), known(right)
    if any(map(state.tensors.is_tensor, operands)) or isinstance(op, ast.MatMult):
        return state.computing.operator(op, *operands)
    if any(isinstance(operand, SEQUENCES) for operand in operands):
        return sequences.combined(state, operands[0], op, operands[1])
    return state.scalars.binary(operands[0], op, operands[1])


def list_method(state: State, items: list[Any], name: str, arguments: Sequence[Any]) -> Any:
    values = list(arguments)
    if name == "extend":
        values = [listed(state, value) for value in values]
    elif name in ("insert", "pop") and values:
        values[0] = state.scalars.whole(values[0], "an index")
    state.changes += 1
    try:
        result = getattr(items, name)(*values)
    except (TypeError, IndexError) as error:
        raise GgmlNdError(f"Python cannot do this: {error}") from None
    limited(items)
    return result
