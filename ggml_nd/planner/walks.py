"""What nested loops over strided memory must fetch.

Arrays have a row for each loop, innermost first, and a column for each walk.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
LINE, PAGE = 64, 4096


class Walk:
    def __init__(self, sizes: Floats, strides: Floats, element: float) -> None:
        """Strides count elements, and `element` is their bytes."""
        self._footprints = _footprints(sizes, strides * element, element)
        self._repeats = [*np.cumprod(sizes[::-1], axis=0)[::-1], np.ones(sizes.shape[1])]

    def misses(self, capacity: float, grain: int, ways: int, period: int) -> tuple[Floats, Floats]:
        """Grains and runs fetched. A loop reuses what its body read as far as that fits the sets it can reach."""
        grains, jumps = self._repeats[0], self._repeats[0]
        survives = np.ones_like(grains)
        for (runs, run, alignment), repeat in zip(self._footprints, self._repeats):
            used = runs * np.maximum(run / grain, 1)
            grains, jumps = (old + survives * (new * repeat - old) for old, new in ((grains, used), (jumps, runs)))
            reachable = np.minimum(np.maximum(run, grain) / np.minimum(alignment, period), 1)
            room = np.maximum(capacity / grain * reachable, ways)
            survives = np.minimum(survives, np.clip(1.5 - used / room, 0, 1))
        return grains, jumps


def _footprints(ne: Floats, nb: Floats, element: float) -> list[tuple[Floats, Floats, Floats]]:
    """What the innermost 0, 1, .. loops read: how many separate runs, of how many bytes, at which alignment."""
    by_stride = np.argsort(nb, axis=0, kind="stable")
    sizes, strides = np.take_along_axis(ne, by_stride, 0), np.take_along_axis(nb, by_stride, 0)
    whole = np.minimum(strides, 2.0**62).astype(np.int64)
    alignments = (whole & -whole).astype(np.float64)
    loops = np.arange(len(ne) + 1)[:, None]
    runs, run = np.ones((len(loops), ne.shape[1])), np.full((len(loops), ne.shape[1]), element)
    alignment = np.full_like(runs, np.inf)
    for dim, size, stride, aligned in zip(by_stride, sizes, strides, alignments):
        is_walked = (dim < loops) & (size > 1)
        joins = is_walked & (stride <= np.maximum(run, LINE))
        jumps = is_walked & ~joins
        run = np.where(joins, np.maximum(run, stride * size), run)
        runs = np.where(jumps, runs * size, runs)
        alignment = np.where(jumps, np.minimum(alignment, aligned), alignment)
    return list(zip(runs, run, alignment))
