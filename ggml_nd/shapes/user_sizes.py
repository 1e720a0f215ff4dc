"""Open sizes as a user's code gets them.

Within this package `==` compares two sizes as expressions. In a model's `if h == 7:` that would silently be false for
an open `h`, so there it is refused unless it holds for every value or for none.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.reals import Real
from ggml_nd.shapes.size import Shape, Size, Symbolic, is_known


class _UnhashableError(GgmlNdError, TypeError):
    """A TypeError too, on which caches such as einops' do without a key."""


def _is_asked_by_user() -> bool:
    """Whether the nearest caller outside the standard library, past the function that asks, is not of this package."""
    frame = sys._getframe(2)
    while (
        package := frame.f_globals.get("__name__", "").partition(".")[0]
    ) in sys.stdlib_module_names and frame.f_back:
        frame = frame.f_back
    return bool(package != "ggml_nd")


def _refusal(size: Any) -> str:
    return f"{size} is known only at run time, so Python cannot compare it or branch on it; give that size a number"


def _for_user(number: Any) -> Any:
    if isinstance(number, Real):
        return UserReal(number.function, number.operands)
    return UserSize(number.terms) if isinstance(number, Symbolic) else number


def _kept_for_user(method: Callable[..., Any]) -> Callable[..., Any]:
    def arithmetic(*operands: Any) -> Any:
        found = method(*operands)
        return _for_user(found) if _is_asked_by_user() else found

    return arithmetic


class UserSize(Symbolic):
    def __eq__(self, other: object) -> bool:
        other = other.item() if isinstance(other, np.number) else other
        is_same = super().__eq__(other)
        if is_same or not isinstance(other, int | float | Symbolic | Real) or not _is_asked_by_user():
            return is_same
        if isinstance(other, int | Symbolic) and Condition(self, "==", other).truth() is False:
            return False
        raise GgmlNdError(_refusal(f"the size {self}"))

    def __hash__(self) -> int:
        if _is_asked_by_user():  # as for `h in {7, 14}`
            raise _UnhashableError(_refusal(f"the size {self}"))
        return super().__hash__()


class UserReal(Real):
    def __eq__(self, other: object) -> bool:
        is_same = isinstance(other, Real) and vars(self) == vars(other)
        if is_same or not _is_asked_by_user():
            return is_same
        raise GgmlNdError(_refusal("a number made from an open size"))

    __hash__ = Real.__hash__


for _kind in (UserSize, UserReal):
    for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg"):
        for _method in (name for name in (f"__{_name}__", f"__r{_name}__") if hasattr(_kind, name)):
            setattr(_kind, _method, _kept_for_user(getattr(_kind, _method)))


def for_caller(shape: Shape) -> tuple[Size, ...]:
    """The sizes that a public function returns."""
    if is_known(shape) or sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] == "ggml_nd":
        return shape
    return tuple(map(_for_user, shape))
