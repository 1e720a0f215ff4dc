"""The little of C++'s library that code on sizes and lists of tensors needs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.tools.check.cpp import arithmetic
from ggml_nd.tools.check.cpp.expressions import assign, boolean, combined, item
from ggml_nd.tools.check.cpp.machine import Machine, read
from ggml_nd.tools.check.cpp.syntax import Syntax, template_arguments
from ggml_nd.tools.check.cpp.types import MAX_ITEMS, constant, described_type, stored
from ggml_nd.tools.check.cpp.values import Cell, Items, Type
from ggml_nd.tools.check.terms import INT, SIZE_T, TracedNumber


def _extreme(m: Machine, sign: str, values: Sequence[Any]) -> TracedNumber:
    if len(values) == 1 and isinstance(values[0], Items):
        values = [read(cell) for cell in values[0].cells]
    elif len(values) != 2:
        values = []
    if not values:
        raise GgmlNdError("expected two numbers, or a list of them")
    numbers = [m.number(value) for value in values]
    type = functools.reduce(arithmetic.common_type, (number.type for number in numbers))
    return m.convert(functools.reduce(lambda a, b: b if combined(m, sign, b, a).value else a, numbers), type)


def _abs(m: Machine, value: Any) -> TracedNumber:
    number = m.number(value)
    return (
        arithmetic.unary("-", number, m.hint) if combined(m, "<", number, TracedNumber(0, None, INT)).value else number
    )


def _pad(m: Machine, size: Any, step: Any) -> Any:
    low = combined(m, "-", step, TracedNumber(1, None, INT))
    return combined(m, "&", combined(m, "+", size, low), arithmetic.unary("~", low, m.hint))


def _tuple(m: Machine, *values: Any) -> Items:
    return Items([Cell(value) for value in values], names=("first", "second") if len(values) == 2 else ()).copied()


# By name, with the number of arguments if that is fixed. MIN, MAX and GGML_PAD are for when ggml's headers are missing.
_FUNCTIONS: dict[str, tuple[int | None, Callable[..., Any]]] = {
    **dict.fromkeys(("min", "MIN"), (None, lambda m, *values: _extreme(m, "<", values))),
    **dict.fromkeys(("max", "MAX"), (None, lambda m, *values: _extreme(m, ">", values))),
    **dict.fromkeys(("abs", "labs", "llabs"), (1, _abs)),
    **dict.fromkeys(("make_pair", "make_tuple"), (None, _tuple)),
    "clamp": (3, lambda m, value, low, high: _extreme(m, "<", [_extreme(m, ">", [value, low]), high])),
    "move": (1, lambda m, value: value),
    "GGML_PAD": (2, _pad),
}


def is_known(name: str) -> bool:
    return (
        name.removeprefix("std::") in _FUNCTIONS
        or name in ("std::swap", "std::tie", "std::get")
        or arithmetic.is_math(name)
    )


def call_library(m: Machine, function: Syntax, name: str, arguments: Sequence[Syntax]) -> Any:
    templates = template_arguments(function)
    if name == "std::tie":
        return Items([Cell() if part.text == "std::ignore" else _cell(m, part) for part in arguments], is_view=True)
    if name == "std::swap" and len(arguments) == 2:
        a, b = (_cell(m, part) for part in arguments)
        values = Items([a, b]).copied().cells
        assign(m, a, read(values[1]), arguments[0].text)
        assign(m, b, read(values[0]), arguments[1].text)
        return None
    values = [m.value(part) for part in arguments]
    if name == "std::get" and len(values) == len(templates) == 1:
        return item(m, values[0], constant(m, templates[0]))
    if arithmetic.is_math(name):
        return arithmetic.math_call(name, [m.number(value) for value in values])
    count, run = _FUNCTIONS.get(name.removeprefix("std::"), (-1, _tuple))
    if count not in (None, len(values)) or len(templates) > 1:
        raise GgmlNdError(f"these arguments do not fit {name}")
    return run(m, *(stored(m, value, described_type(m, templates[0])) if templates else value for value in values))


def _cell(m: Machine, node: Syntax) -> Cell:
    if not isinstance(cell := m.run(node), Cell):
        raise node.error("expected a variable here")
    return cell


def sized(m: Machine, type: Type, arguments: Sequence[Any]) -> Items:
    """`std::vector<T>(count)` and `std::vector<T>(count, value)`."""
    if not 0 <= (count := m.whole(arguments[0])) <= MAX_ITEMS or len(arguments) > 2:
        raise GgmlNdError(f"a vector may be made of a count up to {MAX_ITEMS:,}, and a value")
    element = type.element or Type()
    return Items([Cell(stored(m, (*arguments, Items([]))[1], element), element) for _ in range(count)], type)


def call_method(m: Machine, owner: Items, name: str, values: Sequence[Any], text: str) -> Any:
    element = owner.type.element or Type()
    match name, values:
        case "size", []:
            return TracedNumber(len(owner.cells), None, SIZE_T)
        case "empty", []:
            return boolean(not owner.cells)
        case "data", []:
            return Items(owner.cells, is_view=True)
        case "front" | "back", []:
            return item(m, owner, TracedNumber(0 if name == "front" else len(owner.cells) - 1))
        case "at", [index]:
            return item(m, owner, index)
        case "push_back" | "emplace_back", [value] if len(owner.cells) < MAX_ITEMS:
            owner.cells.append(Cell(stored(m, value, element), element))
            m.note(owner.cells[-1].value, f"{text}[{len(owner.cells) - 1}]")
        case "pop_back", [] if owner.cells:
            owner.cells.pop()
        case "clear", []:
            owner.cells.clear()
        case "reserve", [_]:
            pass
        case _:
            raise GgmlNdError(f"the method {name} is not supported")
    return None
