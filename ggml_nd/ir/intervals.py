"""Interval arithmetic that also tracks infinities and NaN.

A sum or a product of finite numbers is taken to stay finite, as any layer of a network could overflow otherwise.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

LARGEST = float(np.finfo(np.float32).max)
_TINIEST = float(np.finfo(np.float32).smallest_subnormal)


class Nan(IntEnum):
    """How an element could be NaN, from the least likely way up."""

    NEVER = 0
    FROM_HIDDEN_ROW = 1  # only by a softmax over a row that is masked entirely
    POSSIBLE = 2


class Interval(NamedTuple):
    """What the elements of a tensor can be. `low` and `high` bound the finite ones."""

    low: float = -LARGEST
    high: float = LARGEST
    infinities: frozenset[float] = frozenset()
    nan: Nan = Nan.NEVER

    @property
    def is_finite(self) -> bool:
        return not self.infinities and not self.nan

    @property
    def points(self) -> Any:
        """Each function that is applied to an interval is monotonic between these."""
        inner = (x for x in (-_TINIEST, 0.0, _TINIEST) if self.low < x < self.high)
        return np.array([self.low, self.high, *inner, *self.infinities])

    def with_nan(self, nan: Nan) -> Interval:
        return self._replace(nan=max(self.nan, nan))


FINITE = Interval()
ANYTHING = Interval(infinities=frozenset([-math.inf, math.inf]), nan=Nan.POSSIBLE)


def around(numbers: Iterable[float]) -> Interval:
    """The least interval that holds these numbers."""
    given = list(numbers)
    finite = [min(max(x, -LARGEST), LARGEST) if abs(x) >= _TINIEST else 0.0 for x in given if math.isfinite(x)]
    nan = Nan.POSSIBLE if any(map(math.isnan, given)) else Nan.NEVER
    return Interval(min(finite, default=0.0), max(finite, default=0.0), frozenset(filter(math.isinf, given)), nan)


def union(*parts: Interval) -> Interval:
    low, high, infinities, nan = zip(*parts)
    return Interval(min(low), max(high), frozenset().union(*infinities), max(nan))


def applied(function: Callable[..., Any], *operands: Interval) -> Interval:
    """The results of a NumPy function on any elements of the operands."""
    with np.errstate(all="ignore"):
        results = function(*np.ix_(*(x.points for x in operands)))
    return around(np.ravel(results).tolist()).with_nan(max(x.nan for x in operands))


def summed(terms: Interval, count: Interval) -> Interval:
    total = applied(np.multiply, terms, count._replace(low=max(count.low, 1), high=max(count.high, 1)))
    return total.with_nan(Nan.POSSIBLE if len(terms.infinities) == 2 else Nan.NEVER)
