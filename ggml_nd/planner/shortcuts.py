"""Plans with fewer copies for when an open size is 1, which printed code tests for.

Nearly any size of 1 saves a copy. To keep the code short, only the sizes that are often 1 are tried: patch sizes and
the like, and the batch.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import lru_cache

from ggml_nd.errors import GgmlNdError
from ggml_nd.planner.rewrite import Rewrite, lower
from ggml_nd.shapes.size import symbol
from ggml_nd.shapes.typical import typical

_MOST_LINES = 14
_MOST_TRIED = 6
_BATCH = re.compile(r"b|bs|bsz|.*batch.*", re.I)
_EXTENT = re.compile(
    r"[cdfhlntw]\d?|n_?[hwt]|(.*_)?(height|width|depth|frames|channels|heads?|dim|len|length)(_.*)?", re.I
)


@dataclass(frozen=True)
class Shortcut:
    ones: tuple[str, ...]  # the sizes that are 1
    rewrite: Rewrite

    @property
    def lines(self) -> int:
        """The test, a reshape and a permute for each copy, the return, and the brace."""
        return 3 + 2 * self.rewrite.copies


def _candidates(rewrite: Rewrite) -> list[tuple[str, ...]]:
    """The likeliest first: the outermost patch size, which in a video model is that of time."""
    request = rewrite.request

    def is_often_1(name: str) -> bool:
        is_small = typical(symbol(name)) <= 2
        if symbol(name) in request.shape and not request.any_shape:
            return is_small and rewrite.copies > 1
        return is_small or not _EXTENT.fullmatch(name)

    names = [name for name in request.names if is_often_1(name) and name not in (request.inferred, "two", "three")]
    batches = [(name,) for name in names if _BATCH.fullmatch(name) and rewrite.copies > 1]
    patches = tuple(name for name in names if not _BATCH.fullmatch(name))
    found = [patches[:1], patches, *batches, *((name,) for name in patches[1:])]
    return list(dict.fromkeys(filter(None, found)))[:_MOST_TRIED]


def _with_ones(rewrite: Rewrite, ones: tuple[str, ...]) -> Shortcut | None:
    try:
        request = rewrite.request.substitute(dict.fromkeys(ones, 1))
        is_possible = not any(condition.truth() is False for condition in request.conditions)
        if not is_possible or replace(rewrite, request=request).lower_bound >= rewrite.copies:
            return None
        special = lower(request, rewrite.dtype, rewrite.options)
    except GgmlNdError:  # at 1, the request divides by 0 or cuts a quantized block
        return None
    return Shortcut(ones, special) if special.copies < rewrite.copies else None


def _covers(shortcut: Shortcut, other: Shortcut) -> bool:
    return set(shortcut.ones) <= set(other.ones) and shortcut.rewrite.copies <= other.rewrite.copies


@lru_cache(maxsize=256)
def shortcuts(rewrite: Rewrite) -> tuple[Shortcut, ...]:
    """In the order of their tests."""
    chosen: list[Shortcut] = []
    for ones in _candidates(rewrite) if rewrite.copies and rewrite.request.is_permutation else ():
        found = _with_ones(rewrite, ones)
        if found is not None and not any(_covers(old, found) for old in chosen):
            kept = [*(old for old in chosen if not _covers(found, old)), found]
            chosen = kept if len(kept) == 1 or sum(shortcut.lines for shortcut in kept) <= _MOST_LINES else chosen
    return tuple(sorted(chosen, key=lambda shortcut: shortcut.rewrite.copies))
