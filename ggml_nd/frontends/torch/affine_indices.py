"""Keeps positions and masks over open sizes as affine formulas of their indices.

Libraries build a causal mask in dozens of ops, and the formula reduces those to a few calls.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Value
from ggml_nd.frontends.torch.aten import OPEN_END
from ggml_nd.frontends.torch.size_arithmetic import SizeArithmetic
from ggml_nd.shapes.conditions import Assumptions, Condition
from ggml_nd.shapes.orders import replaced
from ggml_nd.shapes.plain_conditions import plainest
from ggml_nd.shapes.reals import as_number
from ggml_nd.shapes.size import Shape, Size, Symbolic, is_nonnegative, minimum, symbol
from ggml_nd.tensor.lookups import counted, require_countable

_plainest = lru_cache(maxsize=4)(plainest)
_UNCHANGED = ("clone", "alias", "detach", "_to_copy")
# Each comparison as a sign and a bias. It holds where sign * (a - b) + bias > 0.
_ORDERS = {"gt": (1, 0), "ge": (1, 1), "lt": (-1, 0), "le": (-1, 1)}


@dataclass(frozen=True)
class Ramp:
    """A tensor whose elements are `start + sum(step * index)`, or with `is_test` whether that is above 0."""

    shape: Shape
    start: Size
    steps: Shape
    is_test: bool = False

    @property
    def is_flat(self) -> bool:
        return all(step == 0 or size == 1 for size, step in zip(self.shape, self.steps))

    @property
    def is_causal(self) -> bool:
        return self.is_test and self.start == 1 and self.steps == (*[0] * (len(self.shape) - 2), 1, -1)

    def expanded(self, shape: Shape) -> Ramp | None:
        own = [(1, 0)] * (len(shape) - len(self.shape)) + list(zip(self.shape, self.steps))
        if any(size not in (1, wide) for (size, _), wide in zip(own, shape)):
            return None
        return replace(self, shape=shape, steps=tuple(0 if size == 1 else step for size, step in own))

    def value(self) -> Value:
        terms = [
            counted(size, step).reshape(size, *[1] * (len(self.shape) - 1 - axis))
            for axis, (size, step) in enumerate(zip(self.shape, self.steps))
            if step != 0 and size != 1
        ]
        if not terms:
            found = ops.full(as_number(self.start))
        else:
            found = terms[0] if self.start == 0 else ops.affine(terms[0], 1.0, as_number(self.start))
        for term in terms[1:]:
            found = ops.binary("add", term, found)
        reach = _magnitude(self.start) + sum(_magnitude(step) * size for size, step in zip(self.shape, self.steps))
        found = require_countable(found, reach)
        return (ops.each("step", found) if self.is_test else found).broadcast_to(self.shape)


def _magnitude(size: Size) -> Size:
    return size if is_nonnegative(size) else -size if is_nonnegative(-size) else -minimum(size, -size)


def ramp_of(item: Any) -> Ramp | None:
    if isinstance(item, Ramp):
        return item
    if isinstance(item, int | Symbolic):
        return Ramp((), int(item) if isinstance(item, bool) else item, (), isinstance(item, bool))
    if (
        not isinstance(item, torch.Tensor)
        or item.dtype not in (torch.int64, torch.int32, torch.bool)
        or not item.numel()
    ):
        return None
    start, rebuilt = int(item.flatten()[0]), torch.zeros(item.shape, dtype=torch.int64)
    steps = [int(item.select(axis, 1).flatten()[0]) - start if size > 1 else 0 for axis, size in enumerate(item.shape)]
    for axis, step in enumerate(steps):
        rebuilt = rebuilt + (torch.arange(item.shape[axis]) * step).reshape(-1, *[1] * (item.ndim - 1 - axis))
    is_ramp = torch.equal(rebuilt + start, item.long())
    return Ramp(tuple(item.shape), start, tuple(steps), item.dtype == torch.bool) if is_ramp else None


def _aligned(ramps: Sequence[Ramp]) -> list[Ramp] | None:
    found = [ramp.expanded(ops.common_shape([x.shape for x in ramps], Assumptions())) for ramp in ramps]
    return None if None in found else list(filter(None, found))


def _sum(start: Size, terms: Sequence[tuple[Size, Ramp]]) -> Ramp | None:
    if (ramps := _aligned([ramp for _, ramp in terms])) is None or any(ramp.is_test for ramp in ramps):
        return None
    weights = [weight for weight, _ in terms]
    steps = tuple(sum(w * step for w, step in zip(weights, column)) for column in zip(*(x.steps for x in ramps)))
    return Ramp(ramps[0].shape, start + sum(w * x.start for w, x in zip(weights, ramps)), steps)


def _truth(shape: Shape, holds: bool) -> Ramp:
    return Ramp(shape, int(holds), (0,) * len(shape), True)


def _reshaped(x: Ramp, shape: Sequence[Size]) -> Ramp | None:
    """The ramp in a new shape, if the reshape only adds and drops axes of size 1, and otherwise None."""
    kept = [(size, step) for size, step in zip(x.shape, x.steps) if size != 1]
    wanted = [size for size in shape if size != 1]
    if len(kept) != len(wanted) or any(size not in (own, -1) for (own, _), size in zip(kept, wanted)):
        return None
    pairs = [(1, 0) if size == 1 else kept.pop(0) for size in shape]
    return replace(x, shape=tuple(size for size, _ in pairs), steps=tuple(step for _, step in pairs))


class Ramps:
    """ATen ops on ramps. Each method is named after its op, and gives None if the result is no ramp."""

    def __init__(self, scalars: SizeArithmetic) -> None:
        self._scalars = scalars

    def result(self, name: str, arguments: Sequence[Any], keywords: dict[str, Any], expected: Any) -> Ramp | None:
        if getattr(expected, "dtype", None) not in (torch.int64, torch.int32, torch.bool) or "alpha" in keywords:
            return None
        found: Ramp | None = None
        if name == "arange" and all(isinstance(number, int | Symbolic) for number in arguments) and len(arguments) < 3:
            start, stop = (0, *arguments)[-2:]
            found = Ramp((stop - start,), start, (1,)) if self._holds(start, stop) else None
        elif name in ("new_ones", "new_zeros"):
            found = replace(_truth(tuple(arguments[1]), name == "new_ones"), is_test=expected.dtype == torch.bool)
        elif name == "cat":
            found = self._joined(list(map(ramp_of, arguments[0])), *arguments[1:])
        elif arguments and (x := ramp_of(arguments[0])) is not None:
            found = self._applied(name, x, arguments[1:])
        return found if found and found.is_test == (expected.dtype == torch.bool) else None

    def as_slices(self, x: Any, places: Sequence[Any]) -> Any:
        """Gives `x[places]` as slices, if each index counts up along an axis of its own, in order.

        Models read masks that way.
        """
        ramps = list(map(ramp_of, places))
        if len(places) != x.ndim or None in ramps or not (indices := _aligned(list(filter(None, ramps)))):
            return None
        shape, cuts, used = indices[0].shape, list[slice](), list[int]()
        for index, size in zip(indices, x.shape):
            axes = [axis for axis, step in enumerate(index.steps) if step != 0]
            end = index.start + (shape[axes[0]] if axes else 1)
            is_inside = self._holds(0, index.start) and self._holds(end, size)
            if index.is_test or [index.steps[axis] for axis in axes] not in ([], [1]) or not is_inside:
                return None
            cuts, used = [*cuts, slice(index.start, end)], used + axes
        if used != sorted(set(used)):
            return None
        return x[tuple(cuts)].reshape([size if axis in used else 1 for axis, size in enumerate(shape)]).expand(shape)

    def _holds(self, a: Size, b: Size) -> bool:
        """Whether a <= b at every size that the program takes."""
        known = tuple(c.right - c.left for c in _plainest(tuple(self._scalars.conditions)) if c.relation == "<=")
        wanted, filled = Condition(a, "<=", b), tuple(symbol(name) - 1 for name in self._scalars.example)
        # The condition only rules out an empty input.
        if wanted.truth(known) is None and wanted.truth((*known, *filled)):
            self._scalars.conditions[wanted] = None
            return True
        return bool(wanted.truth(known))

    def _applied(self, name: str, x: Ramp, rest: Sequence[Any]) -> Ramp | None:
        if name in _UNCHANGED:
            return x
        if name == "unsqueeze":
            return _reshaped(x, (*x.shape[: (at := rest[0] % (len(x.shape) + 1))], 1, *x.shape[at:]))
        if name == "view":
            return _reshaped(x, rest[0]) if isinstance(rest[0], list | tuple) else None
        if name == "expand":
            sizes = zip(rest[0], (*[1] * (len(rest[0]) - len(x.shape)), *x.shape))
            return x.expanded(tuple(own if size == -1 else size for size, own in sizes))
        if name == "slice":
            return self._sliced(x, *rest)
        if name == "index":
            return self._looked_up(x, list(map(ramp_of, rest[0])))
        if name == "cumsum":
            return replace(x, is_test=False) if x.is_flat and x.start == 0 else None
        return self._combined(name, x, y) if len(rest) == 1 and (y := ramp_of(rest[0])) else None

    def _combined(self, name: str, x: Ramp, y: Ramp) -> Ramp | None:
        if name in ("add", "sub"):
            return _sum(0, [(1, x), (1 if name == "add" else -1, y)])
        if name == "mul" and y.shape == () and not y.is_test:
            return _sum(0, [(y.start, x)])
        if name in ("bitwise_and", "__and__") and x.is_test and y.is_test and (pair := _aligned([x, y])):
            return next((b for a, b in (pair, pair[::-1]) if a.is_flat and self._holds(1, a.start)), None)
        sign, bias = _ORDERS.get(name, (1, 0))
        if (gap := _sum(bias, [(sign, x), (-sign, y)])) is None:
            return None
        if name in ("eq", "ne") and gap.is_flat and isinstance(gap.start, int):
            return _truth(gap.shape, (gap.start == 0) == (name == "eq"))
        return replace(gap, is_test=True) if name in _ORDERS else None

    def _sliced(self, x: Ramp, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Ramp | None:
        axis, start = dim % len(x.shape), start or 0
        end = x.shape[axis] if end is None or (isinstance(end, int) and end >= OPEN_END) else end
        if step != 1 or not all(map(self._holds, (0, start, end), (start, end, x.shape[axis]))):
            return None
        return replace(x, shape=replaced(x.shape, axis, end - start), start=x.start + start * x.steps[axis])

    def _looked_up(self, x: Ramp, places: Sequence[Ramp | None]) -> Ramp | None:
        indices = [index for index in places if index is not None]
        if len(indices) != len(places) or len(places) != len(x.shape):
            return None
        for index, size in zip(indices, x.shape):
            last = index.start + sum(step * (count - 1) for count, step in zip(index.shape, index.steps))
            if not (all(map(is_nonnegative, (index.start, *index.steps))) and self._holds(last + 1, size)):
                return None
        found = _sum(x.start, list(zip(x.steps, indices)))
        return found and replace(found, is_test=x.is_test)

    def _joined(self, parts: Sequence[Ramp | None], dim: int = 0) -> Ramp | None:
        if len(parts) != 2 or (a := parts[0]) is None or (b := parts[1]) is None or len(a.shape) != len(b.shape):
            return None
        axis = dim % len(a.shape)
        whole = replace(b, shape=replaced(b.shape, axis, a.shape[axis] + b.shape[axis]), start=a.start)
        is_alike = all(size == 1 or own == step for size, own, step in zip(a.shape, a.steps, b.steps))
        goes_on = a.start + a.shape[axis] * b.steps[axis] == b.start and a.is_test == b.is_test
        return whole if is_alike and goes_on else None
