"""einops patterns: their syntax, and the moves that they stand for."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

from ggml_nd.errors import GgmlNdError, SourceError
from ggml_nd.patterns.sizes import NAME, fresh_name
from ggml_nd.shapes.conditions import Assumptions
from ggml_nd.shapes.moves import Broadcast, Move, Permute, Reshape
from ggml_nd.shapes.orders import GGML_DIMS, MAX_AXES, checked_shape
from ggml_nd.shapes.size import Shape, Size, product

ELLIPSIS = "..."
_MAX_TEXT = 10_000
_TOKEN = re.compile(r"\.\.\.|\N{HORIZONTAL ELLIPSIS}|->|\w+|\S")


@dataclass(frozen=True)
class Axis:
    name: str  # digits for an anonymous axis
    start: int
    end: int


@dataclass(frozen=True)
class Group:
    axes: tuple[Axis, ...]
    start: int
    end: int
    is_bracketed: bool


@dataclass(frozen=True)
class Pattern:
    text: str
    left: tuple[Group, ...]
    right: tuple[Group, ...]

    @property
    def names(self) -> list[str]:
        every = (axis.name for axis in _axes(self.left + self.right))
        return list(dict.fromkeys(name for name in every if name != ELLIPSIS and not name.isdecimal()))

    @property
    def has_ellipsis(self) -> bool:
        return any(axis.name == ELLIPSIS for axis in _axes(self.left))

    @property
    def starts_with_ellipsis(self) -> bool:
        return all(side and not side[0].is_bracketed and _is_ellipsis(side[0]) for side in (self.left, self.right))

    @property
    def default_rank(self) -> int:
        """A leading `...` fills ggml's dims up, so that the input may have any rank. Any other is one axis."""
        spare = GGML_DIMS - len(self.left) if self.starts_with_ellipsis else 0
        return len(self.left) + max(spare, 0)

    def error(self, problem: str, where: Axis | Group, advice: str = "") -> SourceError:
        return SourceError(problem, self.text, where.start, where.end, advice)


def _axes(groups: tuple[Group, ...]) -> list[Axis]:
    return [axis for group in groups for axis in group.axes]


def _is_ellipsis(group: Group) -> bool:
    return [axis.name for axis in group.axes] == [ELLIPSIS]


@lru_cache(maxsize=1024)
def parse_pattern(text: str, may_repeat: bool = False) -> Pattern:
    if len(text) > _MAX_TEXT:
        raise GgmlNdError(f"a pattern may have at most {_MAX_TEXT:,} characters")
    sides: list[list[Group]] = [[]]
    inside: list[Axis] = []
    opened: int | None = None
    for match in _TOKEN.finditer(text):
        token, span = match[0].replace("\N{HORIZONTAL ELLIPSIS}", ELLIPSIS), match.span()
        if token in ("->", "\N{RIGHTWARDS ARROW}"):
            if opened is not None:
                break
            if len(sides) == 2:
                raise SourceError("a pattern has only one ->", text, *span)
            sides.append([])
        elif token == "(":
            if opened is not None:
                raise SourceError("groups cannot be nested", text, *span)
            opened, inside = span[0], []
        elif token == ")":
            if opened is None:
                raise SourceError("this bracket closes nothing", text, *span)
            sides[-1].append(Group(tuple(inside), opened, span[1], True))
            opened = None
        elif token == ELLIPSIS or re.fullmatch(rf"{NAME}|[1-9][0-9]{{0,17}}", token):
            axes = () if token == "1" else (Axis(token, *span),)
            inside += axes
            if opened is None:
                sides[-1].append(Group(axes, *span, False))
        else:
            advice = "A pattern has names, spaces, groups in round brackets, 1, ... and one ->."
            raise SourceError(f"unexpected {token[:20]!r} in a pattern", text, *span, advice)
    if opened is not None:
        raise SourceError("this bracket is never closed", text, opened, opened + 1)
    if len(sides) != 2:
        raise SourceError("a pattern needs -> between its input and its output", text, 0, len(text))
    pattern = Pattern(text, tuple(sides[0]), tuple(sides[1]))
    _check_axes(pattern, may_repeat)
    return pattern


def _check_axes(pattern: Pattern, may_repeat: bool) -> None:
    left, right = _axes(pattern.left), _axes(pattern.right)
    for axes, other, side in ((left, right, "output"), (right, left, "input")):
        if len(axes) > MAX_AXES:
            raise pattern.error(f"a pattern may have at most {MAX_AXES} axes, not {len(axes)}", axes[MAX_AXES])
        for index, axis in enumerate(axes):
            is_repeat = may_repeat and axes is right and axis.name != ELLIPSIS
            if axis.name.isdecimal():
                if not is_repeat:
                    advice = f"Give it a name, and that name the size {axis.name}."
                    raise pattern.error("only an axis of size 1 can be written as a number", axis, advice)
            elif axis.name in (earlier.name for earlier in axes[:index]):
                raise pattern.error(f"the axis {axis.name} is repeated", axis)
            elif not is_repeat and axis.name not in (partner.name for partner in other):
                advice = "A rearrangement has the same axes on both sides."
                raise pattern.error(f"the axis {axis.name} is missing from the {side}", axis, advice)
    for group in pattern.left:
        if group.is_bracketed and any(axis.name == ELLIPSIS for axis in group.axes):
            raise pattern.error("... cannot stand in a group of the input", group)


def for_rank(pattern: Pattern, rank: int, shape: Shape | None = None) -> Pattern:
    """The pattern with names in place of `...`."""
    spare = rank - len(pattern.left) + pattern.has_ellipsis
    if spare < 0 or (spare and not pattern.has_ellipsis):
        wanted = f"at least {len(pattern.left) - 1}" if pattern.has_ellipsis else len(pattern.left)
        problem = f"the pattern's input has {wanted} axes, but the shape {shape} has {rank}"
        raise SourceError(problem, pattern.text, 0, pattern.left[-1].end if pattern.left else 1)
    taken = set(pattern.names)
    names = [fresh_name(f"d{index}", taken) for index in range(spare)]

    def expand(group: Group) -> list[Group]:
        axes: list[Axis] = []
        for axis in group.axes:
            axes += [replace(axis, name=name) for name in names] if axis.name == ELLIPSIS else [axis]
        if _is_ellipsis(group) and not group.is_bracketed:
            return [replace(group, axes=(axis,)) for axis in axes]
        return [replace(group, axes=tuple(axes))]

    left, right = (tuple(new for old in side for new in expand(old)) for side in (pattern.left, pattern.right))
    return Pattern(pattern.text, left, right)


def check_names(pattern: Pattern, names: Mapping[str, object]) -> None:
    for name in names:
        if name not in pattern.names:
            advice = f"Its axes are: {', '.join(pattern.names) or 'none'}."
            raise SourceError(f"the pattern has no axis called {name!r}", pattern.text, 0, len(pattern.text), advice)


def input_shape(pattern: Pattern, sizes: Mapping[str, Size]) -> Shape:
    return checked_shape(product(sizes[axis.name] for axis in group.axes) for group in pattern.left)


def pattern_moves(
    pattern: Pattern,
    shape: Shape,
    given: Mapping[str, Size],
    assumptions: Assumptions,
    open_size: Callable[[str], Size] | None,
) -> tuple[Move, ...]:
    """`open_size` stands in for sizes that the shape does not settle. Without it, those are an error."""
    pattern, sizes = for_rank(pattern, len(shape), shape), dict(given)

    def supply(axis: Axis, where: Axis | Group) -> None:
        if open_size is None:
            raise pattern.error(f"the size of {axis.name} is not known", where, f"Pass {axis.name}=SIZE.")
        sizes[axis.name] = open_size(axis.name)

    for group, total in zip(pattern.left, shape):
        missing = [axis for axis in group.axes if axis.name not in sizes]
        for axis in missing[1:]:
            supply(axis, group)
        known = {axis.name: sizes[axis.name] for axis in group.axes if axis.name in sizes}
        part = product(known.values())
        if missing and part != 0:
            sizes[missing[0].name] = assumptions.quotient(total, part)
        if (missing and part == 0) or not assumptions.equal(total, product(sizes[axis.name] for axis in group.axes)):
            raise _misfit(pattern, group, total, known, shape)

    left, right = [axis.name for axis in _axes(pattern.left)], _axes(pattern.right)
    for axis in right:
        if axis.name.isdecimal():
            sizes[axis.name] = int(axis.name)
        elif axis.name not in sizes:
            supply(axis, axis)
    moves: list[Move] = [
        Reshape(checked_shape(sizes[name] for name in left), tuple(left)),
        Permute(tuple(left.index(axis.name) for axis in right if axis.name in left)),
    ]
    if len(right) > len(left):
        moves.append(Reshape(tuple(sizes[axis.name] if axis.name in left else 1 for axis in right)))
        moves.append(Broadcast(checked_shape(sizes[axis.name] for axis in right)))
    return (*moves, Reshape(checked_shape(product(sizes[axis.name] for axis in g.axes) for g in pattern.right)))


def _misfit(pattern: Pattern, group: Group, total: Size, known: Mapping[str, Size], shape: Shape) -> SourceError:
    values = ", ".join(f"{name} = {size}" for name, size in known.items())
    if len(group.axes) < 2:
        problem = f"an axis of size {total} stands where the pattern has {values or 'size 1'}"
        return pattern.error(problem, group, f"input shape: {shape}.")
    parts = " * ".join(axis.name for axis in group.axes)
    goal = f"so that {' * '.join(known)} {'is' if len(known) == len(group.axes) else 'divides'} {total}"
    advice = f"input shape: {shape}. Choose {' and '.join(known)} {goal}."
    return pattern.error(f"cannot split an axis of size {total} into {parts} with {values}", group, advice)
