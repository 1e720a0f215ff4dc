"""Finds how one tensor's axes were split, ordered and merged to give another, from values that carry rounding errors.

A flat index is a number in mixed radix, whose digits have prime bases. A permutation of axes only moves the digits. The
mean of the elements that share a digit's value, its *margin*, moves with the digit, and rounding errors average out in
it. So equal margins pair the digits of two tensors, without a search through their permutations.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice, pairwise, permutations
from typing import NamedTuple, cast

import numpy as np

from ggml_nd.runtime.memory import Array
from ggml_nd.shapes.collapse import Factor, coalesce
from ggml_nd.shapes.orders import GGML_DIMS

# For each axis of the other tensor, outermost first: its size, and its stride in the reference.
Arrangement = tuple[tuple[int, int], ...]
_MOST_STEPS = 80  # of the search, which takes one for each digit unless margins are equal
_LETTERS = "abcdefghijklmnopqrstuvwxyz"


@cache
def _factors(count: int) -> tuple[list[int], list[int]]:
    """Its primes, and its divisors in ascending order."""
    small = [n for n in range(1, math.isqrt(count) + 1) if count % n == 0]
    divisors = sorted({*small, *(count // n for n in small)})
    return [n for at, n in enumerate(divisors) if n > 1 and all(n % d for d in divisors[1:at])], divisors


@cache
def _strides(count: int, prime: int) -> list[int]:
    return [stride for stride in _factors(count)[1] if count // stride % prime == 0]


def margins_of(values: Array) -> dict[int, Array]:
    """For each prime, a row of margins for each stride that a digit of this base can have.

    They are taken of several bounded functions, so that neither outliers nor a constant factor or offset change them.
    """
    centred = values - values.mean(dtype=np.float64).astype(values.dtype)
    z, (primes, divisors) = centred / (np.abs(centred).mean() or 1), _factors(values.size)
    rows: dict[int, list[list[Array]]] = {prime: [[] for _ in _strides(values.size, prime)] for prime in primes}
    z, ones = np.clip(z, -1e3, 1e3), np.ones(values.size // 2)
    for function in (np.tanh, lambda x: 1 / (1 + x * x), lambda x: np.sin(2 * x) / 2, lambda x: np.cos(2.5 * x) / 2):
        sums, filled = np.zeros(values.size + 1), dict.fromkeys(primes, 0)
        np.cumsum(function(z), dtype=np.float64, out=sums[1:])
        for stride in divisors[:-1]:
            blocks = sums[stride::stride] - sums[:-stride:stride]
            for prime in (prime for prime in primes if len(blocks) % prime == 0):
                by_digit = ones[: len(blocks) // prime] @ blocks.reshape(-1, prime)
                rows[prime][filled[prime]].append((by_digit - sums[-1] / prime) * (math.sqrt(prime) / values.size))
                filled[prime] += 1
    return {prime: np.array(own).reshape(len(own), -1) for prime, own in rows.items()}


def _coalesced(factors: Sequence[tuple[int, int]]) -> Arrangement:
    return cast(Arrangement, tuple(map(tuple, coalesce(Factor(*factor) for factor in factors))))


def plain(count: int) -> Arrangement:
    return _coalesced([(count, 1)])


@cache
def by_sizes(shape: tuple[int, ...], other_shape: tuple[int, ...]) -> list[Arrangement]:
    """The permutations of whole axes that give the other shape. They need no margins, and so bear any error."""
    axes = [(size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape) if size != 1]
    sizes = [size for size in other_shape if size != 1]
    turned = permutations(axes) if len(axes) == len(sizes) <= GGML_DIMS else ()
    return [_coalesced(own) for own in turned if [size for size, _ in own] == sizes]


def arrangement_of(count: int, reference: dict[int, Array], other: dict[int, Array]) -> Arrangement | None:
    """The likeliest arrangement for two tensors' margins. Only comparing the tensors tells whether it is right."""
    primes, divisors = _factors(count)
    strides = {prime: _strides(count, prime) for prime in primes}
    costs: dict[tuple[int, int], list[float]] = {}  # of pairing a digit of the other with each of the reference
    for prime in primes:
        a, b = reference[prime], other[prime]
        gaps = (b * b).sum(1)[:, None] + (a * a).sum(1) - 2 * b @ a.T
        costs |= {(stride, prime): row for stride, row in zip(strides[prime], gaps.tolist())}
    least = {count: 0.0}  # a lower bound on the cost of the digits from a stride outwards
    for stride in divisors[-2::-1]:
        least[stride] = min(min(costs[stride, p]) + least[stride * p] for p in primes if (stride, p) in costs)

    choices: dict[int, list[tuple[float, int, int]]] = {}

    def extensions(stride: int, digits: Arrangement) -> Iterator[Arrangement]:
        yield digits
        if stride not in choices:
            choices[stride] = sorted(
                (round(cost + least[stride * prime], 13), prime, own)
                for prime in primes
                if (stride, prime) in costs
                for own, cost in zip(strides[prime], costs[stride, prime])
            )
        for _, prime, own in choices[stride]:
            if all(own % (size * step) == 0 or step % (prime * own) == 0 for size, step in digits):
                yield from extensions(stride * prime, ((prime, own), *digits))

    tried = islice(extensions(1, ()), _MOST_STEPS)
    return next((_coalesced(x) for x in tried if math.prod(size for size, _ in x) == count), None)


def restored(values: Array, arrangement: Arrangement) -> Array:
    """The other tensor's elements in the reference's order, flat."""
    axes = sorted(range(len(arrangement)), key=lambda axis: -arrangement[axis][1])
    return values.reshape([size for size, _ in arrangement]).transpose(axes).ravel()


def places_in_reference(places: Array, arrangement: Arrangement) -> Array:
    """For some flat indices of the other tensor."""
    digits = np.unravel_index(places, [size for size, _ in arrangement] or [1])
    return sum((digit * stride for digit, (_, stride) in zip(digits, arrangement)), np.zeros_like(places))


class Spelling(NamedTuple):
    """An arrangement in the terms of an einops pattern."""

    reference: str
    other: str
    all_sizes: dict[str, int]
    sizes: dict[str, int]  # of the parts of the axes that are split

    @property
    def moves_whole_axes(self) -> bool:
        return not self.sizes


def spelled(arrangement: Arrangement, shape: Sequence[int], other_shape: Sequence[int]) -> Spelling | None:
    """None if the arrangement cuts across the reference's axes."""

    def borders(sizes: Sequence[int]) -> list[int]:
        return [math.prod(sizes[axis:]) for axis in range(len(sizes) + 1)]

    shape, sizes = [size for size in shape if size != 1], dict[str, int]()
    cuts = sorted({*borders(shape), *(stride for _, stride in arrangement)}, reverse=True)
    if any(outer % inner for outer, inner in pairwise(cuts)):
        return None
    pieces = [(_LETTERS[at], outer // inner, inner) for at, (outer, inner) in enumerate(pairwise(cuts))]
    moved = [piece for size, stride in arrangement for piece in pieces if stride <= piece[2] < size * stride]

    def grouped(own: Sequence[tuple[str, int, int]], ends: Sequence[int]) -> str:
        groups, left = [list[str]()], cuts[0]
        for name, size, _ in own:
            groups[-1].append(name)
            groups += [[]] if (left := left // size) in ends else []
        return " ".join(x[0] if len(x) == 1 else f"({' '.join(x)})" for x in groups if x)

    for (name, size, inner), outer in zip(pieces, cuts):
        sizes |= {} if {inner, outer} <= set(borders(shape)) else {name: size}
    all_sizes = {name: size for name, size, _ in pieces}
    return Spelling(grouped(pieces, borders(shape)), grouped(moved, borders(other_shape)), all_sizes, sizes)
