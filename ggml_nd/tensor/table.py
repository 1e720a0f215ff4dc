"""The table of operations. `@operation` enters a function, and everything else reads it from here.

One in `tensor/` becomes `nd.NAME` and a method of the tensor, and one in `functional/` becomes `functional.NAME`.
`explain` then reads calls to it in Python source, and `port` uses it for the ATen op of the same name.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, ParamSpec, TypeAlias, TypeVar, cast

import numpy as np

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.reals import is_number

P = ParamSpec("P")
R = TypeVar("R")
Home: TypeAlias = Literal["tensor", "functional"]


@dataclass(frozen=True)
class Operation:
    function: Callable[..., Any]
    roles: tuple[str, ...]  # of its positional arguments, by which `explain` tells tensors from numbers
    is_function: bool
    is_method: bool
    operator: str
    is_pytorch: bool
    is_aten: bool


OPERATIONS: dict[Home, dict[str, Operation]] = {"tensor": {}, "functional": {}}


class _Refusal(GgmlNdError):
    def __str__(self) -> str:
        return ": ".join(self.args)


def is_tensor(item: Any) -> bool:
    return getattr(type(item), "_is_lazy_tensor", False)


@contextmanager
def attempt(what: str, *operands: Any) -> Iterator[None]:
    """Starts any error from the block with the user's call and its operands' shapes, in place of those of an inner
    operation.
    """
    try:
        yield
    except GgmlNdError as error:
        items = (item for x in operands for item in (x if isinstance(x, list | tuple) else [x]))
        shown = " and ".join([f"{item.dtype} {item.shape}" for item in items if is_tensor(item)][:8])
        raise _Refusal(
            f"cannot {what} {shown}".strip(), error.args[-1] if type(error) is _Refusal else str(error)
        ) from None


def is_scalar(item: Any) -> bool:
    return is_number(item) or isinstance(item, np.bool_)


def operation(
    what: str = "",
    *,
    name: str = "",
    aliases: str = "",
    roles: str = "",
    operator: str = "",
    is_function: bool = True,
    is_method: bool = True,
    is_pytorch: bool = True,
    is_aten: bool = True,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Enters a function in the table, and makes its errors start with "cannot `what`" and the operands' shapes.

    `explain` tells tensors from numbers by the names of the parameters, such as `input`, `other` and `dim`, which
    source/operation_names.py lists. `roles` supplies such names where the function's own differ.

    `aliases` are further names of the function, and `operator` is Python's name for it, such as "add" for `+`.
    `is_pytorch` says that PyTorch has it with the same arguments, and `is_aten` that every overload of the ATen op
    does too.
    """

    def enter(function: Callable[P, R]) -> Callable[P, R]:
        own = name or function.__name__

        @functools.wraps(function)
        def attempted(*arguments: P.args, **keywords: P.kwargs) -> R:
            with attempt(what or f"apply {own} to", *arguments, *keywords.values()):
                return function(*arguments, **keywords)

        attempted.__name__ = attempted.__qualname__ = own
        positional = [
            x.name for x in inspect.signature(function).parameters.values() if x.kind <= x.POSITIONAL_OR_KEYWORD
        ]
        given = (*roles.split(), *positional[len(roles.split()) :])
        entry = Operation(attempted, given, is_function, is_method, operator, is_pytorch, is_pytorch and is_aten)
        table = OPERATIONS[cast(Home, function.__module__.split(".")[1])]  # the folder that defines it
        table[own] = entry
        table |= dict.fromkeys(aliases.split(), replace(entry, operator="", is_aten=False))
        return attempted

    return enter


def functions_of(home: Home) -> dict[str, Callable[..., Any]]:
    return {name: entry.function for name, entry in OPERATIONS[home].items() if entry.is_function}
