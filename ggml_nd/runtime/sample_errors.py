"""How far a program's outputs lie from a reference's, over many calls."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ggml_nd.runtime.memory import Array
from ggml_nd.runtime.replays import Series

_LONG_ROW = 1000
_FILL = 1e4  # a number from here up that is matched exactly, such as a mask's fill, sets no scale


@dataclass
class OutputError:
    squared_gaps: float = 0.0
    squared_values: float = 0.0
    squared_shifts: float = 0.0  # the part of the gaps that moves all of a long row alike
    n_rows: int = 0
    n_agreeing: int = 0  # the rows whose greatest element is the same

    @property
    def relative(self) -> float:
        """The root mean square of the difference, over that of the output."""
        return (
            math.sqrt(self.squared_gaps / self.squared_values)
            if self.squared_values
            else math.inf
            if self.squared_gaps
            else 0.0
        )

    @property
    def without_shifts(self) -> float:
        """The error without each long row's mean offset, which changes no probability and varies much by row."""
        return replace(self, squared_gaps=max(self.squared_gaps - self.squared_shifts, 0)).relative

    def add(self, found: Array, wanted: Array) -> None:
        if found.shape != wanted.shape:
            self.squared_gaps = math.inf
            return
        a, b = np.atleast_1d(found).astype(np.float32, copy=False), np.atleast_1d(wanted).astype(np.float32, copy=False)
        with np.errstate(all="ignore"):
            is_same = (a == b) | (np.isnan(a) & np.isnan(b))
            gaps = np.nan_to_num(np.where(is_same, 0, a - b), nan=np.inf, posinf=np.inf, neginf=np.inf)
            counted = np.where(np.isfinite(b) & ~(is_same & (np.abs(b) >= _FILL)), b, 0)
        self.squared_gaps += float(np.square(gaps, dtype=np.float64).sum())
        self.squared_values += float(np.square(counted, dtype=np.float64).sum())
        if b.shape[-1] >= _LONG_ROW and self.squared_gaps < math.inf:
            self.squared_shifts += float(np.square(gaps.mean(-1, dtype=np.float64)).sum()) * b.shape[-1]
        if b.size:
            self.n_rows += b.size // b.shape[-1]
            self.n_agreeing += int(np.sum(a.argmax(-1) == b.argmax(-1)))


class SampleErrors:
    def __init__(self) -> None:
        self.by_output = defaultdict[tuple[str, int], OutputError](OutputError)  # an entry's, by its place

    def add(self, series: Series, found: Sequence[Sequence[Array]], wanted: Sequence[Sequence[Array]]) -> None:
        for call, ours, theirs in zip(series, found, wanted):
            for place, pair in enumerate(zip(ours, theirs)):
                self.by_output[call.entry, place].add(*pair)

    @property
    def worst(self) -> float:
        return max((error.relative for error in self.by_output.values()), default=0.0)
