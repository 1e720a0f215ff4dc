"""Finds a step's result among a run's tensors by its values, and judges it by the run's own rounding."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from ggml_nd.runtime.memory import Array
from ggml_nd.shapes.dtypes import BF16, F16, F32, DType
from ggml_nd.tools.diff import orders
from ggml_nd.tools.diff.run_file import Recorded, RecordedRun, hidden_in, moments_of, ordinary
from ggml_nd.tools.diff.steps import NodeMatch, OpStep

_MARGIN = 4  # an error is rounding up to this many times the one that is expected, and in one slice twice that
_F32_FLOOR = 5e-6  # approximations of exp, erf and the like stay below this share of a result
_NEVER_RIGHT = 0.5  # however coarse the rounding, a greater error shows nothing
_ALIKE = 0.7  # the least correlation at which a node is taken for a step's wrong result
_ALIKE_CONSTANT = 0.95  # any sum that a constant is part of resembles it
_FEWEST = 32  # elements from which a slice's error or a correlation means something
_TABLES = ("GELU", "GELU_QUICK", "GEGLU", "GEGLU_QUICK")  # ggml's CPU reads these from tables of f16
_FOLDED_OPS = ("add", "sub", "mul", "div", "batch_norm")
_CANDIDATES = 5
_PROBED = 8192
_MOST_UNCHECKED_PRODUCTS = 6


def rounding_of(dtype: DType) -> float:
    """The root mean square of the error that the type gives an operand, as a share of the peak of 32 neighbours."""
    floats = {F32: 3e-7, F16: 3e-4, BF16: 1.5e-3}
    bits = 8 * dtype.block_bytes // dtype.block
    return floats.get(dtype, floats[F32]) if not dtype.quantized else 2.0 ** (1 - bits) / math.sqrt(12)


def rms(values: Array) -> float:
    return math.sqrt(np.square(values, dtype=np.float64).mean())


def gaps(found: Array, wanted: Array) -> Array:
    """The differences, which are 0 where both hold a mask's fill or NaN, and infinite where only one is finite."""
    with np.errstate(all="ignore"):
        differences: Array = found - wanted
        if wanted.min() > -1e3 and np.isfinite(differences).all():
            return differences
        is_same = (hidden_in(found) & hidden_in(wanted)) | (found == wanted) | (np.isnan(found) & np.isnan(wanted))
        return np.where(is_same, 0, np.where(np.isfinite(differences), differences, np.inf))


def relative_error(found: Array, wanted: Array) -> float:
    size, scale = rms(gaps(found, wanted)), rms(ordinary(wanted))
    return size / scale if scale else math.inf if size else 0.0


class Expectation(NamedTuple):
    """A result, with how far rounding moves each element. All three have the result's shape."""

    values: Array
    f32_noise: Array
    product_noise: Array  # for each unit of noise in operands, where a unit is the peak of a block of 32

    def last_along(self, axis: int) -> Expectation:
        return Expectation(*(np.take(x, [-1], axis) for x in self))

    def held_by(self, found: NodeMatch) -> Array:
        """The part of the result that a node stands for."""
        return self.values[found.part]


class _Arranged(NamedTuple):
    node: Recorded
    order: orders.Arrangement
    score: float


class _Wanted:
    """An expectation, with what is computed of it once for all the nodes that it is compared with."""

    def __init__(self, expected: Expectation) -> None:
        self.expected, self.values = expected, expected.values
        self.flat = ordinary(self.values.ravel())
        self.moments = moments_of(self.flat)
        self.scale = float(self.moments[2])

    @cached_property
    def margins(self) -> dict[int, Array]:
        return orders.margins_of(self.flat)

    @cached_property
    def energies(self) -> list[Array]:
        """The squares of the values and of both noises."""
        is_compared = self.flat.reshape(self.values.shape) == self.values
        return [np.square(np.where(is_compared & np.isfinite(x), x, 0), dtype=np.float64) for x in self.expected]


@cache
def _probed_places(size: int) -> Array:
    """The elements by which arrangements are compared."""
    return np.arange(size) if size <= _PROBED else np.sort(np.random.default_rng(0).integers(size, size=_PROBED))


def _likeness_score(found: Array, wanted: Array) -> float:
    """The correlation, or for too few or equal values the share that is not error."""
    if found.size < _FEWEST or wanted.min() == wanted.max():
        return 1 - relative_error(found, wanted)
    a, b = (x - x.mean() for x in (found.astype(np.float64), wanted.astype(np.float64)))
    return abs(float(a @ b)) / (math.sqrt((a @ a) * (b @ b)) or math.inf)


def _has_wrong_slice(squares: Array, noise: Array) -> bool:
    """A fault in most rows can hide behind a few that are thousands of times as large, as language models have."""
    for axis in (axis for axis, size in enumerate(squares.shape) if 1 < size <= squares.size // _FEWEST):
        errors, expected = (np.einsum(x, range(x.ndim), [axis]) for x in (squares, noise))
        if (errors > (2 * _MARGIN) ** 2 * (expected + np.median(expected))).any():
            return True
    return False


class Matcher:
    """`assumed` is the type that products are taken to be rounded to at least, for a file that does not tell."""

    def __init__(self, run: RecordedRun, assumed: DType = F32) -> None:
        self.run, self.assumed, self.first_node = run, assumed, 0
        self.is_coarse = assumed != F32 or run.has_narrow_weights
        self.claimed: set[int] = set()  # the nodes that hold a right result
        self._levels = np.array([rounding_of(node.rounded_to) for node in run.nodes])
        self._known: dict[tuple[tuple[int, ...], ...], list[orders.Arrangement]] = {}

    def values(self, likeness: NodeMatch, shape: Sequence[int]) -> Array:
        """The node's values in PyTorch's order."""
        return orders.restored(self.run.values(likeness.node), likeness.arrangement).reshape(likeness.part_of(shape))

    def arrangement(self, values: Array, node: Recorded, error: float = 0.0) -> orders.Arrangement | None:
        """The order in which a node holds these values, if it does. `error` is how far apart they are known to lie."""
        flat, own = values.ravel().astype(np.float32), self.run.values(node)
        searched = orders.arrangement_of(node.size, orders.margins_of(ordinary(flat)), self.run.margins(node))
        tried = (order for order in (orders.plain(node.size), searched) if order is not None)
        return next((x for x in tried if relative_error(orders.restored(own, x), flat) <= error + 1e-3), None)

    def start_call(self, earlier: Iterable[OpStep]) -> None:
        """A call's nodes come after the outputs of the calls before it, which may have had the same values."""
        self.first_node = max((x.right.node.place + 1 for x in earlier if x.is_output and x.right), default=0)

    def claim(self, node: Recorded) -> None:
        self.claimed.update(copy.place for copy in self.run.copies_of(node))

    def _own_rounding(self, node: Recorded, found: Array) -> float:
        """The share of each element that storing the node's result, or computing it from a table, costs."""
        with np.errstate(over="ignore"):
            is_half = (
                not self.run.has_recorded_types and found.size >= _FEWEST and (found == found.astype("f2")).mean() > 0.9
            )
        own = rounding_of(F16 if is_half or node.op in _TABLES else F32)
        return max(own, min(rounding_of(node.rounded_to), rounding_of(BF16)))

    def _judged(
        self, step: OpStep, wanted: _Wanted, node: Recorded, order: orders.Arrangement, found: Array
    ) -> NodeMatch:
        squares = np.square(gaps(found, wanted.values), dtype=np.float64)
        start = (
            node.place if step.rounded_after is None else min(max(step.rounded_after + 1, self.first_node), node.place)
        )
        level = max(rounding_of(self.assumed), self._levels[start : node.place + 1].max())
        own, in_f32, in_products = wanted.energies
        noise = in_f32 + level**2 * in_products + (self._own_rounding(node, found) ** 2 + _F32_FLOOR**2) * own
        scale = wanted.scale or 1.0
        error, allowed = math.sqrt(squares.mean()) / scale, _MARGIN * math.sqrt(noise.mean()) / scale
        is_right = error <= min(allowed, _NEVER_RIGHT) and not _has_wrong_slice(squares, noise)
        # A step that changes less than its operand's rounding, such as a small bias, may be in that operand's node.
        parent = step.parents[0].right if len(step.parents) == 1 and step.op.rstrip("_") in _FOLDED_OPS else None
        if parent and parent.node == node:
            is_right = is_right or error <= min(2.5 * parent.error, _NEVER_RIGHT)
        return NodeMatch(node, order, error, allowed, is_right, None, math.sqrt(in_products.mean()) / scale)

    def _candidates(self, step: OpStep, wanted: _Wanted) -> list[Recorded]:
        """The nodes with the nearest moments, and the next that nothing explains yet."""
        nodes, moments = self.run.of_size(wanted.flat.size)
        distances = np.round(np.abs(moments - wanted.moments).max(1) / (wanted.scale or 1), 9)
        nearest = (at for at in np.argsort(distances, kind="stable") if nodes[at].place >= self.first_node)
        coming = (
            at
            for at, x in enumerate(nodes)
            if x.place > max(step.after, self.first_node - 1) and x.place not in self.claimed
        )

        def distinct(places: Iterator[int], most_copies: int) -> Iterator[int]:
            seen: list[float] = []
            for at in places:
                seen.append(distances[at])
                if seen.count(distances[at]) <= most_copies:
                    yield at

        chosen = [*islice(distinct(nearest, 2), _CANDIDATES + 1), *islice(distinct(coming, 1), _CANDIDATES)]
        return [nodes[at] for at in dict.fromkeys(chosen)]

    def _arranged(self, wanted: _Wanted, node: Recorded, searches: bool) -> _Arranged:
        """The best of some likely arrangements, and perhaps of one that is searched for."""
        tried = [orders.plain(node.size), *self._known.get((wanted.values.shape, node.shape), [])]
        tried += orders.by_sizes(wanted.values.shape, node.shape)
        if searches and (order := orders.arrangement_of(node.size, wanted.margins, self.run.margins(node))):
            tried.append(order)
        tried = list(dict.fromkeys(tried))
        found = ordinary(self.run.values(node, places := _probed_places(node.size)))
        scores = (_likeness_score(found, wanted.flat[orders.places_in_reference(places, order)]) for order in tried)
        return max((_Arranged(node, order, round(x, 9)) for order, x in zip(tried, scores)), key=lambda x: x.score)

    def _whole(self, step: OpStep, wanted: _Wanted) -> NodeMatch | None:
        @cache
        def judged(node: Recorded, order: orders.Arrangement) -> NodeMatch:
            found = orders.restored(self.run.values(node), order).reshape(wanted.values.shape)
            return self._judged(step, wanted, node, order, found)

        candidates, alike = self._candidates(step, wanted), []
        # Far from any right result, the run has most likely gone wrong before, and searching would only take time.
        for n_searched in (0, len(candidates) if step.depth_since_right <= _MOST_UNCHECKED_PRODUCTS else 1):
            arranged = (self._arranged(wanted, node, at < n_searched) for at, node in enumerate(candidates))
            alike = sorted((x for x in arranged if x.score >= _ALIKE), key=lambda x: -x.score)
            # A correlation sees no factor or offset, so a node with other moments may rank above the right one.
            hopeful = [x for x in alike if x.node in candidates[:2] or 1 - x.score <= 4 * (1 - alike[0].score) + 1e-6]
            if right := [found for x in hopeful if (found := judged(x.node, x.order)).is_right]:
                return self._chosen(right, wanted)
        alike = [x for x in alike if step.reads_input or x.score >= _ALIKE_CONSTANT]
        free = (x for x in alike if x.node.place not in self.claimed and x.node.place > step.after)
        return next((judged(x.node, x.order) for x in free if wanted.flat.size > 1), None)

    def _chosen(self, right: Sequence[NodeMatch], wanted: _Wanted) -> NodeMatch:
        """Of nodes that rounding does not tell apart, as before and after a small bias, the last one is the result."""
        least = min(x.error for x in right)
        equals = sorted((x for x in right if x.error <= 1.02 * least), key=lambda x: x.node.place)
        last = max(equals, key=lambda x: (x.node.dtype == F32, x.node.place))
        found = next(x for x in equals if x.error == last.error)  # its first copy
        if found.arrangement not in (known := self._known.setdefault((wanted.values.shape, found.node.shape), [])):
            known.append(found.arrangement)
        return found

    def match(self, step: OpStep, expected: Expectation) -> NodeMatch | None:
        """The node that holds the result, or else one that resembles it.

        A port that needs only the last token's result may compute no other, so that is looked for too.
        """
        if found := self._whole(step, _Wanted(expected)):
            return found
        shape = expected.values.shape
        axis = len(shape) - 2
        if (
            axis < 1
            or shape[axis] == 1
            or not step.reads_input
            or not self.run.of_size(math.prod(shape) // shape[axis])[0]
        ):
            return None
        found = self._whole(step, _Wanted(expected.last_along(axis)))
        return found._replace(last_along=axis) if found and found.node.place >= step.after else None
