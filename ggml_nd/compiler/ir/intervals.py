"""Interval arithmetic that also tracks infinities and NaN.

Any layer of a network overflows on large enough numbers. So overflow is judged apart from the bounds, by an interval's
`reach`: its order of magnitude while each input and each layer's result is ordinary.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

ORDINARY_LIMIT = 1e8  # an input from here up counts as infinite, since a few products could take it there
HIDING = 10 * ORDINARY_LIMIT  # a score that is lower by this much has no weight in a softmax
HUGE = 1e30  # a number from here up, such as a mask's fill, absorbs any ordinary one that is added to it
MOST_ELEMENTS = 2**31
LARGEST = float(np.finfo(np.float32).max)
_TINIEST = float(np.finfo(np.float32).smallest_subnormal)


class Nan(IntEnum):
    """How an element could be NaN. A later member covers more causes than an earlier one."""

    NEVER = 0
    FROM_HIDDEN_ROW = 1  # only by a softmax over a row that is masked entirely
    POSSIBLE = 2


class Interval(NamedTuple):
    """The possible elements of a tensor. `low` and `high` bound the finite ones, and low > high if there are none."""

    low: float = -LARGEST
    high: float = LARGEST
    infinities: frozenset[float] = frozenset()
    nan: Nan = Nan.NEVER
    reach: float = ORDINARY_LIMIT

    @property
    def is_finite(self) -> bool:
        return not self.infinities and not self.nan

    @property
    def points(self) -> Any:
        """The elements at which a function is sampled: its ends, its infinities, and 0 with its neighbours.

        That finds the extremes of any function that is monotonic on each side of 0.
        """
        inner = (x for x in (-_TINIEST, 0.0, _TINIEST) if self.low < x < self.high)
        return np.array([*[self.low, self.high] * (self.low <= self.high), *inner, *self.infinities])

    @property
    def points_in_reach(self) -> Any:
        points = self.points
        return np.clip(points[np.isfinite(points)], -self.reach, self.reach)

    def with_nan(self, nan: Nan) -> Interval:
        return self._replace(nan=max(self.nan, nan))


FINITE = Interval()
ANYTHING = Interval(infinities=frozenset([-math.inf, math.inf]), nan=Nan.POSSIBLE, reach=LARGEST)


def _reach_of(magnitude: float) -> float:
    """Rounds a magnitude down to a power of the ordinary limit, so that small factors do not mount up layer by layer.

    A huge magnitude is kept.
    """
    if magnitude >= HUGE:
        return min(magnitude, LARGEST)
    return ORDINARY_LIMIT ** math.floor(math.log(max(10 * magnitude, 2 * ORDINARY_LIMIT), ORDINARY_LIMIT))


def around(numbers: Iterable[float]) -> Interval:
    """The least interval that holds these numbers, as f32 rounds them."""
    given = list(numbers)
    finite = [float(np.float32(min(max(x, -LARGEST), LARGEST))) for x in given if math.isfinite(x)]
    nan = Nan.POSSIBLE if any(map(math.isnan, given)) else Nan.NEVER
    low, high, reach = min(finite, default=LARGEST), max(finite, default=-LARGEST), max(map(abs, finite), default=0.0)
    return Interval(low, high, frozenset(filter(math.isinf, given)), nan, _reach_of(reach))


ZERO, UNIT, ANY_COUNT = around([0]), around([0, 1]), around([1, MOST_ELEMENTS])


def union(*parts: Interval) -> Interval:
    low, high, infinities, nan, reach = zip(*parts)
    return Interval(min(low), max(high), frozenset().union(*infinities), max(nan), max(reach))


def scaled(x: Any, scale: Any, bias: Any) -> Any:
    return x * scale + bias


def applied(function: Callable[..., Any], *operands: Interval) -> Interval:
    """The results of a NumPy function on any elements of the operands."""
    with np.errstate(all="ignore"):
        results = function(*np.ix_(*(x.points for x in operands)))
        reached = np.ravel(function(*np.ix_(*(x.points_in_reach for x in operands))))
        reached = reached[np.isfinite(reached)]
        overflows = frozenset(filter(math.isinf, reached.astype(np.float32).tolist()))
    found = around(np.ravel(results).tolist()).with_nan(max(x.nan for x in operands))
    # A factor of a huge number, as in `(1 - mask) * finfo.min`, is taken to be a mask of 0 and 1, and so not to
    # overflow.
    is_filled = function in (np.multiply, scaled) and any(x.low == x.high and x.reach >= HUGE for x in operands)
    infinities = found.infinities if is_filled else found.infinities | overflows
    return found._replace(infinities=infinities, reach=_reach_of(float(abs(reached).max(initial=0))))


def overflowing(x: Interval, largest: float) -> Interval:
    """Replaces the part of the interval from `largest` up with an infinity, for an op that overflows on ordinary
    numbers.
    """
    beyond = {math.copysign(math.inf, end) for end in (x.low, x.high) if abs(end) >= largest and x.low <= x.high}
    return x._replace(low=max(x.low, -largest), high=min(x.high, largest), infinities=x.infinities | beyond)


def summed(terms: Interval, count: Interval) -> Interval:
    counts = Interval(max(count.low, 1), max(count.high, 1), reach=2.0 if terms.reach >= HUGE else 1.0)
    total = applied(np.multiply, terms, counts)
    return total.with_nan(Nan.POSSIBLE if len(terms.infinities) == 2 else Nan.NEVER)


def nan_among(operands: Iterable[Interval]) -> Nan:
    return max((x.nan for x in operands), default=Nan.NEVER)


def nan_after_subtracting(operands: Sequence[Interval]) -> Nan:
    """How the result of an op such as a norm could be NaN, where one infinity is subtracted from another."""
    return Nan.POSSIBLE if any(x.infinities for x in operands) else nan_among(operands)


def sum_of_products(a: Interval, b: Interval, count: Interval = ANY_COUNT) -> Interval:
    """The result of a layer, which is taken to be of ordinary magnitude."""
    return summed(applied(np.multiply, *(x._replace(reach=1.0) for x in (a, b))), count)
