"""Patterns over the graph, and the sweep that applies a rule wherever its pattern matches."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeAlias

from ggml_nd.calls.definitions import OPS
from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.scopes import within
from ggml_nd.compiler.ir.value import Op, Value, reader_counts, rewritten
from ggml_nd.compiler.ir.views import Moves, behind_moves, layout_after
from ggml_nd.planner.options import Options
from ggml_nd.shapes.layout import Layout
from ggml_nd.shapes.moves import Broadcast, Reshape
from ggml_nd.shapes.orders import replaced

Captured: TypeAlias = dict[str, Any]


class GraphPattern:
    """Its operators and the functions of this module build patterns that see through moves. `op` builds exact ones."""

    def matches(self, value: Value, moves: Moves, found: Captured) -> Iterator[Captured]:
        """Yields `found` with this pattern's captures added, for each way in which it matches the moved value."""
        raise NotImplementedError

    def named(self, name: str) -> GraphPattern:
        """The same pattern, which also captures the value that it matches."""
        return _Both(Capture(name), self)

    def __or__(self, other: GraphPattern) -> GraphPattern:
        return _Either(self, other)

    def __mul__(self, other: GraphPattern) -> GraphPattern:
        return in_any_order(ops.Binary, moved(self), moved(other), name="mul")

    def __truediv__(self, other: GraphPattern) -> GraphPattern:
        return op(ops.Binary, moved(self), moved(other), name="div")

    def __sub__(self, other: GraphPattern) -> GraphPattern:
        return op(ops.Binary, moved(self), moved(other), name="sub")

    def __add__(self, other: GraphPattern) -> GraphPattern:
        if isinstance(other, Attribute):
            return op(ops.Affine, moved(self), scale=1.0, bias=other)
        return in_any_order(ops.Binary, moved(self), moved(other), name="add")


def _is_same(a: Any, b: Any) -> bool:
    return bool(behind_moves(a) == behind_moves(b) if isinstance(a, Value) else a == b)


@dataclass(frozen=True)
class Capture(GraphPattern):
    """Matches any value that passes the test. Where a name stands twice, both must be one value, moved alike."""

    name: str
    test: Callable[[Any], object] = lambda _: True

    def matches(self, value: Value, moves: Moves, found: Captured) -> Iterator[Captured]:
        return self.bind(value.moved(*moves) if moves else value, found)

    def bind(self, item: Any, found: Captured) -> Iterator[Captured]:
        if _is_same(found.get(self.name, item), item) and self.test(item):
            yield found | {self.name: item}


class Attribute(Capture):
    """Captures an attribute of an op, such as a number or an axis."""


@dataclass(frozen=True)
class _Either(GraphPattern):
    first: GraphPattern
    second: GraphPattern

    def matches(self, value: Value, moves: Moves, found: Captured) -> Iterator[Captured]:
        yield from self.first.matches(value, moves, found)
        yield from self.second.matches(value, moves, found)


class _Both(_Either):
    def matches(self, value: Value, moves: Moves, found: Captured) -> Iterator[Captured]:
        for more in self.first.matches(value, moves, found):
            yield from self.second.matches(value, moves, more)


@dataclass(frozen=True)
class _OpPattern(GraphPattern):
    kind: type[Op]
    operands: tuple[GraphPattern, ...]
    attributes: Mapping[str, Any]

    def matches(self, value: Value, moves: Moves, found: Captured) -> Iterator[Captured]:
        # Moves commute with an elementwise op, so they pass on to its operands.
        if not isinstance(value.op, self.kind) or (moves and not value.op.is_elementwise):
            return
        ways = [found] if len(self.operands) in (0, len(value.inputs)) else []
        for name, wanted in self.attributes.items():
            actual = getattr(value.op, name)
            if isinstance(wanted, Attribute):
                ways = [more for way in ways for more in wanted.bind(actual, way)]
            elif actual != wanted:
                return
        for pattern, operand in zip(self.operands, value.inputs):
            ways = [more for way in ways for more in pattern.matches(operand, moves, way)]
        yield from ways


def op(kind: type[Op], *operands: GraphPattern, **attributes: Any) -> GraphPattern:
    """Matches one op. Attributes that are not named may be anything, and so may the operands if none is given."""
    return _OpPattern(kind, operands, attributes)


def in_any_order(kind: type[Op], a: GraphPattern, b: GraphPattern, **attributes: Any) -> GraphPattern:
    return op(kind, a, b, **attributes) | op(kind, b, a, **attributes)


@dataclass(frozen=True)
class _ThroughMoves(GraphPattern):
    inner: GraphPattern

    def matches(self, value: Value, moves: Moves, found: Captured) -> Iterator[Captured]:
        return self.inner.matches(*behind_moves(value, moves), found)


def moved(pattern: GraphPattern) -> GraphPattern:
    """Matches the pattern behind any moves. What it captures has those moves applied."""
    return pattern if isinstance(pattern, Capture) else _ThroughMoves(pattern)


@dataclass(frozen=True)
class RowsOf(GraphPattern):
    """Matches the inner pattern behind reshapes that keep the last axis. What it captures has its own shape."""

    inner: GraphPattern

    def matches(self, value: Value, moves: Moves, found: Captured) -> Iterator[Captured]:
        return self.inner.matches(behind_reshapes(value, 1), moves, found)


@dataclass(frozen=True)
class _MeanAlong(GraphPattern):
    operand: GraphPattern
    axis: Attribute

    def matches(self, value: Value, moves: Moves, found: Captured) -> Iterator[Captured]:
        match value.op:
            case ops.Reduce("mean", [axis]):
                (x,), layout = value.inputs, layout_after(Layout.dense(value.shape), moves)
                if layout == Layout.dense(replaced(x.shape, axis, 1)).moved(Broadcast(x.shape)):
                    for more in self.axis.bind(axis, found):
                        yield from self.operand.matches(x, (), more)


def mean(operand: GraphPattern, axis: Attribute) -> GraphPattern:
    """Matches a mean along one axis, whose moves only broadcast it back along that axis."""
    return moved(_MeanAlong(operand, axis))


def unary(name: str, operand: GraphPattern) -> GraphPattern:
    assert name in OPS or name == "rsqrt", f"there is no unary op {name}"
    return op(ops.Unary, moved(operand), name=name)


def square(operand: GraphPattern) -> GraphPattern:
    return unary("sqr", operand) | operand * operand


def _may_replace(new: Value, old: Value) -> bool:
    """Whether the type and the known sizes agree. Equal open sizes can be written differently."""
    known = [(a, b) for a, b in zip(new.shape, old.shape) if isinstance(a, int) and isinstance(b, int)]
    return (new.dtype, new.ndim) == (old.dtype, old.ndim) and all(a == b for a, b in known)


@dataclass(frozen=True)
class RewriteRule:
    pattern: GraphPattern
    build: Callable[..., Value | None]

    @cached_property
    def _parameters(self) -> set[str]:
        return set(inspect.signature(self.build).parameters)

    def __call__(self, outputs: Sequence[Value], options: Options) -> list[Value]:
        """Applies the rule to each value once, operands first."""
        old_readers, readers = reader_counts(outputs) if "readers" in self._parameters else Counter(), Counter[Value]()

        def change(old: Value, value: Value) -> Value:
            new = self._replacement(value, readers, options) or value
            readers[new] += old_readers[old]
            return new

        return rewritten(outputs, change)

    def _replacement(self, value: Value, readers: Mapping[Value, int], options: Options) -> Value | None:
        with within(value.scope, value.serial):  # matching makes values too, when it captures one behind moves
            for found in self.pattern.matches(value, (), {"value": value, "readers": readers, "options": options}):
                if new := self.build(**{name: item for name, item in found.items() if name in self._parameters}):
                    assert _may_replace(new, value), f"the rule {self.build.__name__} made {new} of {value}"
                    new.label = new.label or value.label * (new.serial == value.serial)
                    return new
        return None


def behind_reshapes(value: Value, kept: int) -> Value:
    """The value behind any reshapes that leave its last `kept` axes alone."""
    while value.is_moved and all(isinstance(move, Reshape) for move in value.moves):
        if value.inputs[0].shape[-kept:] != value.shape[-kept:]:
            break
        value = value.inputs[0]
    return value


def rule(pattern: GraphPattern) -> Callable[[Callable[..., Value | None]], RewriteRule]:
    """Makes a rule of a function that gives the replacement of a match, or None to leave it alone.

    The function's parameters name the captures that it wants. It may also ask for `value`, which is the match, for
    `readers`, which counts the readers of each operand, and for `options`. New values take the scope of the one that
    they replace.
    """
    return partial(RewriteRule, pattern)
