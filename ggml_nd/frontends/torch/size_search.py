"""Sizes at which to try a program: near the example's, the least and the greatest."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.conditions import Condition

Sizes = dict[str, int]
Choices = Callable[[str, Mapping[str, int]], Iterable[int]]  # gives the values to try for a name, from the sizes so far
LONGEST_TRIED = 1024  # the greatest size that is run; a larger one would take longer than the rest of a port
_MOST_TRIED = 20_000


def fits(conditions: Iterable[Condition], sizes: Mapping[str, int]) -> bool:
    try:
        return all(condition.substitute(sizes).truth() for condition in conditions)
    except GgmlNdError:  # a condition divides by 0 at these sizes
        return False


def moved(conditions: Sequence[Condition], start: Sizes, names: Iterable[str], choices: Choices) -> Sizes:
    """Moves each name in turn to its first choice that fits.

    If none fits alone, the names that were equal to it move along.
    """
    sizes = dict(start)
    for name in names:
        for group in ([name], [other for other in start if start[other] == start[name]]):
            values = itertools.islice(choices(name, sizes), _MOST_TRIED)
            tries = ({**sizes, **dict.fromkeys(group, size)} for size in values)
            if sizes[name] == start[name]:
                sizes = next((x for x in tries if fits(conditions, x)), sizes)
    return sizes


def least(conditions: Sequence[Condition], start: Sizes, names: Iterable[str]) -> Sizes:
    return moved(conditions, start, names, lambda name, _: range(1, start[name]))


def with_size(conditions: Sequence[Condition], start: Sizes, name: str, size: int) -> Sizes:
    """The sizes with this one changed, or unchanged if the result would not fit."""
    return moved(conditions, start, [name], lambda *_: [size])


def _greatest(conditions: Sequence[Condition], start: Sizes, name: str) -> Sizes:
    """The sizes with this one at its upper limit, if that is low enough to run.

    A table of positions gives such a limit.
    """
    if fits((c for c in conditions if c.relation == "<="), {**start, name: LONGEST_TRIED + 1}):
        return start
    return moved(conditions, start, [name], lambda *_: range(LONGEST_TRIED, start[name], -1))


def other_sizes(conditions: Sequence[Condition], example: Sizes) -> Iterator[Sizes]:
    """The sizes that `port` tries beside the example's.

    First all names change at once, to values that differ from each other where they can. Then all are at their least.
    Last, each name in turn is at its greatest, and each at 0.
    """

    def nearby(name: str, sizes: Mapping[str, int]) -> Iterator[int]:
        own = example[name]
        choices = itertools.chain(range(own + 1 + own // 8, 2 * own + 2), range(own - 1, 0, -1))
        return (n for n in choices if n not in sizes.values() or n > 2 * own)

    smallest = least(conditions, example, example)
    found = [moved(conditions, example, example, nearby), smallest]
    found += [_greatest(conditions, smallest, name) for name in example]
    found += [with_size(conditions, example, name, 0) for name in example]
    yield from (sizes for at, sizes in enumerate(found) if sizes != example and sizes not in found[:at])
