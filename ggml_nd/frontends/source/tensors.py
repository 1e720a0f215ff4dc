"""Tensors in the lines: which unknown names are inputs, their shapes, and the calls that move them."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.source import operations
from ggml_nd.frontends.source.scalars import Scalars, names_within
from ggml_nd.frontends.source.unknowns import Unknowns
from ggml_nd.frontends.source.values import (
    Callee,
    Dialect,
    Held,
    KindNeededError,
    LibraryName,
    Memory,
    NotAMoveError,
    Placement,
    ShapeOf,
    TensorFoundError,
    TypeName,
    Unknown,
    described,
    known,
)
from ggml_nd.patterns.einops import Pattern, for_rank, parse_pattern, pattern_moves
from ggml_nd.shapes.movable import Movable, Trace
from ggml_nd.shapes.moves import Permute, Reshape, Slice
from ggml_nd.shapes.orders import MAX_AXES, checked_shape
from ggml_nd.shapes.questions import Question
from ggml_nd.shapes.reals import Real
from ggml_nd.shapes.size import Shape, Size, is_negative, product

_MAX_MOVES = 1000


@dataclass(frozen=True)
class Step:
    """One call on tensors. `family` is "move", "tensor", "functional" or "operator"."""

    family: str
    name: str
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any] = field(default_factory=dict)
    dialect: Dialect = "torch"
    node: ast.expr | ast.stmt | None = None


class Engine(Protocol):
    """What computes, where lines do more than move one tensor."""

    def input(self, name: str, shape: Shape, dtype: str) -> Movable: ...

    def perform(self, step: Step) -> Any: ...

    def dtype(self, tensor: Any) -> str: ...


def held_in(value: Any, depth: int = 3) -> Iterator[Held]:
    value = known(value)
    if isinstance(value, Held):
        yield value
    elif isinstance(value, tuple | list | dict) and depth:
        for item in value.values() if isinstance(value, dict) else value:
            yield from held_in(item, depth - 1)


def names_of(value: Any) -> list[str]:
    return [name for item in value for name in names_of(item)] if isinstance(value, tuple) else names_within(value)


def bare(value: Any) -> Any:
    """With the engine's tensors in place of ours."""
    return tuple(map(bare, value)) if isinstance(value, tuple) else value.tensor if isinstance(value, Held) else value


class Tensors:
    def __init__(self, unknowns: Unknowns, scalars: Scalars, engine: Engine | None) -> None:
        self.engine = engine
        self.node: ast.expr | ast.stmt | None = None  # being read
        self._unknowns, self._scalars = unknowns, scalars

    def is_tensor(self, value: Any) -> bool:
        """As far as is known so far."""
        value = known(value)
        if isinstance(value, Unknown):
            hints = self._unknowns.hints
            is_shaped = value.shape is not None or bool(value.extents) or self._unknowns.has_named_shape(value)
            return is_shaped or value.annotation == "tensor" or value.text in (*hints.order, *hints.tensors)
        return isinstance(value, Held)

    def reconsider(self, value: Any) -> None:
        """For what has to be a tensor. `x * 2` is a size until then."""
        if doubtful := self._unknowns.doubtful(names_within(known(value))):
            raise TensorFoundError(doubtful[0])

    def unshaped(self, value: Any) -> Unknown | None:
        """The tensor, if it is an input whose shape is still open."""
        if isinstance(value := known(value), Unknown):
            if any(isinstance(key, int) for key in value.members):
                raise TensorFoundError(value)
            self._unknowns.take_shape(value)
            return value if value.shape is None else None
        return None

    def held(self, value: Any, dtype: str = "") -> Held:
        """`dtype` is what an input should hold if nothing says otherwise."""
        value = known(value)
        if isinstance(value, Unknown):
            value.value = value = self._input(value, dtype)
        if not isinstance(value, Held):
            self.reconsider(value)
            advice = f"; a shape of one axis needs a --shape of its own, as in --shape w={value}"
            raise GgmlNdError(f"this needs a tensor, not {described(value)}{advice if type(value) is int else ''}")
        if value.writes != value.memory.writes:
            raise GgmlNdError("this may be a view of a tensor that has been written to since, which is not supported")
        owner = value.memory.owner
        if dtype and owner and not owner.dtype:
            raise KindNeededError(owner, dtype)
        return value

    def _input(self, unknown: Unknown, dtype: str) -> Held:
        unknowns = self._unknowns
        if unknown.change:
            raise GgmlNdError(f"{unknown.text} cannot be read after {unknown.change}")
        if self.unshaped(unknown) and unknown.rank is not None:
            unknowns.settle(unknown, [""] * unknown.rank)
        if unknown.shape is None:
            raise unknowns.needs_shape(unknown)
        unknown.dtype = unknown.dtype or unknowns.hints.dtypes.get(unknown.text, dtype)
        if self.engine is None:
            tensor: Movable = Trace(unknown.shape, unknowns.assumptions)
        else:
            tensor = self.engine.input(unknown.name, unknown.shape, unknown.dtype)
        return Held(tensor, frozenset([unknown]), unknown.dialect, Memory(owner=unknown), start=tensor)

    def shape(self, value: Any) -> Shape | ShapeOf:
        if (tensor := self.unshaped(value)) is not None and (tensor.rank is None or self._unknowns.names_axes_late):
            return ShapeOf(tensor, slice(None))
        value = known(value)
        if isinstance(value, Unknown) and value.shape is not None:
            return value.shape
        shape: Shape = (value if isinstance(value, Held) else self.held(value)).tensor.shape
        return shape

    def rank(self, value: Any) -> int:
        tensor = self.unshaped(value)
        return tensor.rank if tensor and tensor.rank is not None else len(self.sizes(self.shape(value)))

    def sizes(self, shape: Shape | ShapeOf) -> Shape:
        if not isinstance(shape, ShapeOf):
            return shape
        tensor, start, stop = shape.tensor, shape.part.start or 0, shape.part.stop
        if tensor.shape is None and tensor.rank is not None:
            self._unknowns.settle(tensor, [""] * tensor.rank)
        if tensor.shape is not None:
            return tensor.shape[shape.part]
        if (start < 0) != (stop is None or stop < 0):
            raise self._unknowns.needs_shape(tensor)
        return tuple(self._unknowns.extent(tensor, axis) for axis in range(start, stop or 0)[:MAX_AXES])

    def plain(self, value: Any, depth: int = 3) -> Any:
        """An argument, with sizes in place of unknown names, and tuples in place of lists."""
        value = known(value)
        if isinstance(value, tuple | list | range | ShapeOf):
            if not depth:
                raise GgmlNdError("tuples of sizes cannot be nested this deep")
            return tuple(
                self.plain(item, depth - 1) for item in (self.sizes(value) if isinstance(value, ShapeOf) else value)
            )
        if isinstance(value, slice):
            return slice(
                *(
                    None if known(end) is None else self._scalars.size(end)
                    for end in (value.start, value.stop, value.step)
                )
            )
        if self.is_tensor(value):
            return self.held(value)
        if isinstance(value, Real) and self.engine is None:
            raise GgmlNdError("this is a fraction, and a size may use only + - * // % and **, or int()")
        if isinstance(value, Question | Iterator | Callee | LibraryName | dict):
            raise GgmlNdError(f"{described(value)} is not supported as an argument")
        return self._scalars.number(value) if isinstance(value, Unknown) else value

    def need_engine(self, what: str) -> Engine:
        if self.engine is None:
            raise NotAMoveError(f"{what} is not supported here, as it computes with a tensor or takes several")
        return self.engine

    def wrapped(self, result: Any, sources: Sequence[Held], dialect: Dialect, is_view: bool) -> Any:
        if isinstance(result, tuple | list):
            parts = [self.wrapped(part, sources, dialect, is_view) for part in result]
            return getattr(result, "_make", type(result))(parts)  # `x.max(1)` has fields
        for source in sources:
            source.is_consumed = True
        if isinstance(result, Trace) and len(result.moves) > _MAX_MOVES:
            raise GgmlNdError(f"pasted code may move a tensor at most {_MAX_MOVES} times")
        memory = sources[0].memory if is_view else Memory()
        origins = frozenset[Unknown]().union(*(source.origins for source in sources))
        return Held(result, origins, dialect, memory, memory.writes)

    def move(
        self, spelling: str, value: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], library: Dialect | None
    ) -> Any:
        """`library` is None for a method."""
        name = operations.ALIASES.get(spelling, spelling)
        self.unshaped(value)
        plain = self.plain(arguments, depth=4)
        named = {key: self.plain(item) for key, item in keywords.items() if not isinstance(item, Placement)}
        if any(held_in((plain, *named.values()), 4)):
            raise GgmlNdError(f"{spelling} takes sizes here, and a tensor's values cannot stand for those")
        if any(isinstance(item, TypeName) for item in (*plain, *named.values())):
            raise GgmlNdError(f"{spelling} with a type is not supported")
        self._unknowns.whole_names.update(names_of(plain))
        if name in operations.PIXEL_PATTERNS:
            factors = [*plain, *(named[key] for key in named if key.endswith("scale_factor"))]
            if len(factors) != 1 or len(plain) + len(named) != 1:
                raise GgmlNdError(f"{name} takes a tensor and one factor")
            pattern, (factor,) = parse_pattern(operations.PIXEL_PATTERNS[name]), checked_shape(factors)
            return self.by_pattern(pattern, value, {"r1": factor, "r2": factor})
        gives_numpy = library == "numpy" or spelling in operations.GIVE_NUMPY
        gives_numpy |= name == "transpose" and len(plain) + len(named) != 2
        if (tensor := self.unshaped(value)) is not None:
            if name == "contiguous" and self.engine is None and not plain and not named:
                tensor.dialect = "either" if gives_numpy and tensor.dialect == "torch" else tensor.dialect
                return tensor
            self._settle_for(name, tensor, plain, operations.with_plain_keywords(named), library or tensor.dialect)
        source = self.held(value)
        dialect = library or source.dialect
        if spelling == "view" and dialect == "numpy":
            raise GgmlNdError("NumPy's view changes the type, which is not supported")
        if self.engine is None:
            result = operations.moved(name, dialect, source.tensor, plain, named)
            if name == "__getitem__" and any(isinstance(m, Slice) and is_negative(m.step) for m in result.moves):
                raise NotAMoveError("a negative step is not supported here, as ggml has no negative strides")
        else:
            result = self.engine.perform(Step("move", name, (source.tensor, *plain), named, dialect, self.node))
        dialect = "numpy" if gives_numpy else dialect
        return self.wrapped(result, [source], dialect, spelling not in operations.COPYING or self.engine is None)

    def _settle_for(
        self, name: str, tensor: Unknown, arguments: tuple[Any, ...], keywords: dict[str, Any], dialect: Dialect
    ) -> None:
        """Where the call itself tells the input's shape or rank."""
        listed = arguments or tuple(keywords.values())
        flat = listed[0] if len(listed) == 1 and isinstance(listed[0], tuple) else listed
        lists_all_axes = name == "permute" or (name == "transpose" and (len(listed) != 2 or dialect == "numpy"))
        if name == "reshape" and tensor.rank is None:
            with suppress(TypeError):
                self._unknowns.settle_as_reshaped(tensor, operations.reshape_sizes(*arguments, **keywords))
        elif name == "t" and tensor.rank is None:
            self._unknowns.settle(tensor, ["", ""])
        elif lists_all_axes and flat and None not in flat:
            self._unknowns.settle(tensor, [""] * len(flat))

    def settle_by_pattern(self, pattern: Pattern, tensor: Unknown, sizes: dict[str, Size]) -> None:
        """Adds to `sizes` those that it makes up."""
        unknowns = self._unknowns
        has_any_rank = pattern.starts_with_ellipsis and all(axis < 0 for axis in tensor.extents)
        if pattern.has_ellipsis and tensor.rank is None and not has_any_rank:
            raise unknowns.needs_shape(tensor)
        pattern = for_rank(pattern, pattern.default_rank if tensor.rank is None else tensor.rank)
        extents, shape = unknowns.known_extents(tensor, len(pattern.left)), []
        for index, group in enumerate(pattern.left):
            names = [axis.name for axis in group.axes]
            if index not in extents:
                sizes |= {name: unknowns.new_size(name) for name in names if name not in sizes}
            shape.append(extents[index] if index in extents else product(sizes[name] for name in names))
        tensor.shape = checked_shape(shape)

    def by_pattern(self, pattern: Pattern, value: Any, sizes: dict[str, Size]) -> Any:
        if (tensor := self.unshaped(value)) is not None:
            self.settle_by_pattern(pattern, tensor, sizes)
        source, unknowns = self.held(value), self._unknowns
        moves = pattern_moves(pattern, source.tensor.shape, sizes, unknowns.assumptions, unknowns.new_size)
        if self.engine is None:
            return self.wrapped(source.tensor.apply(*moves), [source], source.dialect, True)
        for move in moves:
            assert not isinstance(move, Slice)
            if isinstance(move, Permute):
                source = self.move("permute", source, [move.axes], {}, None)
            else:
                source = self.move("reshape" if isinstance(move, Reshape) else "expand", source, [move.shape], {}, None)
        return source
