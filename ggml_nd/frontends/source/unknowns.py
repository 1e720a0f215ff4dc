"""Names that the lines use without defining, and the sizes and shapes that they get."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.source.values import NOT_GIVEN, Dialect, ShapeNeededError, TensorFoundError, Unknown, described
from ggml_nd.patterns.sizes import fresh_name
from ggml_nd.shapes.conditions import Assumptions
from ggml_nd.shapes.orders import checked_axis, checked_shape
from ggml_nd.shapes.size import Shape, Size, Symbolic, names_in, parameter, substitute, symbol


@dataclass(frozen=True)
class GivenShape:
    shape: Shape
    name: str = ""  # of the tensor; without one, shapes go to the tensors in turn
    dtype: str = ""


@dataclass(frozen=True)
class Hints:
    """What an earlier attempt at reading the same lines has shown."""

    ranks: Mapping[str, int] = field(default_factory=dict)
    dtypes: Mapping[str, str] = field(default_factory=dict)
    tensors: frozenset[str] = frozenset()
    order: tuple[str, ...] = ()  # the tensors that get the shapes which have no name
    use_defaults: bool = False  # also for whole numbers, which otherwise stay open
    skip_rank_guards: bool = False


class Unknowns:
    def __init__(
        self, identifiers: set[str], given: Mapping[str, Any], shapes: Sequence[GivenShape], hints: Hints
    ) -> None:
        self.assumptions = Assumptions()
        self.dialect: Dialect = "torch"
        self.names_axes_late = False  # a known rank leaves the axes for the lines to name
        self.names: list[str] = []
        self.whole_names: set[str] = set()  # seen to be sizes, and so no fractions or tensors
        self.parameters: list[str] = []  # the names that are no extents
        self.every: list[Unknown] = []
        self.notes: list[str] = []
        self.given, self.used, self.hints = given, set[str](), hints
        self.shaped: dict[GivenShape | int, Unknown] = {}  # by named shape, or by turn
        self._identifiers, self._taken = identifiers, set[str]()
        self._by_text: dict[str, Unknown] = {}
        self._declared: dict[str, Unknown] = {}
        self._named_shapes = [shape for shape in shapes if shape.name]
        self._plain_shapes = [shape for shape in shapes if not shape.name]
        self._shape_sizes: dict[str, Size] = {}
        for name in names_in(size for given_shape in shapes for size in given_shape.shape):
            self._shape_sizes[name] = self.size(self.named(name, name), is_extent=True)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def named(self, text: str, name: str) -> Unknown:
        if text not in self._by_text:
            declared = self._declared.get(text)
            self._by_text[text] = self.new(text, name) if declared is None else self._first_use(declared)
        return self._by_text[text]

    def declare(self, parameter: Unknown) -> None:
        self._declared[parameter.text] = parameter

    def new(self, text: str, name: str) -> Unknown:
        return self._first_use(Unknown(text, name, dialect=self.dialect))

    def _first_use(self, unknown: Unknown) -> Unknown:
        self.every.append(unknown)
        unknown.rank = self.hints.ranks.get(unknown.text)
        if unknown.rank is not None and not self.names_axes_late:
            self.settle(unknown, [""] * unknown.rank)
        self.take_given(unknown, *self._spellings(unknown))
        if unknown.annotation == "tensor" and type(unknown.value) in (int, float, tuple):
            raise GgmlNdError(
                f"{unknown.text} is a tensor; give it a --shape of its own, as in --shape {unknown.name}=8"
            )
        if unknown.text.endswith(".training"):
            unknown.default = False
        if isinstance(unknown.default, str) or (self.hints.use_defaults and unknown.default is not None):
            self.take_default(unknown)
        return unknown

    def _spellings(self, unknown: Unknown) -> list[str]:
        """`p` stands for `self.p` unless the lines have a `p` of their own."""
        short = unknown.text.removeprefix("self.")
        others = (short, unknown.text.rpartition(".")[2], unknown.name) if "(" not in unknown.text else ()
        return [unknown.text, *(name for name in others if name not in self._identifiers)]

    def take_given(self, unknown: Unknown, *spellings: str) -> None:
        for spelling in spellings:
            if spelling in self.given and unknown.value is NOT_GIVEN:
                self.used.add(spelling)
                unknown.value = self.given[spelling]

    def take_default(self, unknown: Unknown) -> bool:
        if unknown.value is NOT_GIVEN and unknown.default is not NOT_GIVEN and not self.has_named_shape(unknown):
            unknown.value = unknown.default
            self.note(f"{unknown.text} has its default, {unknown.default!r}")
        return unknown.value is not NOT_GIVEN

    def new_size(self, name: str, is_users: bool = False, is_extent: bool = True) -> Size:
        """A parameter, or the number that the user gave for it. A made-up name avoids those in the text."""
        if is_users and name in self._shape_sizes:
            return self._shape_sizes[name]
        name = fresh_name(
            re.sub(r"\W", "_", name).strip("_") or "n", self._taken | (set() if is_users else self._identifiers)
        )
        self._taken.add(name)
        if name in self.given:
            self.used.add(name)
            return self._whole(name, self.given[name])
        self.names.append(name)
        if is_extent:
            self.whole_names.add(name)
        else:
            self.parameters.append(name)
        return symbol(name) if is_extent else parameter(name)

    def _whole(self, text: str, value: Any) -> Size:
        if not isinstance(value, Size):
            raise GgmlNdError(f"{text} is used as a size, but is {described(value)}")
        return value

    def size(self, unknown: Unknown, is_extent: bool = False) -> Size:
        if unknown.value is NOT_GIVEN:
            self._check_may_be_size(unknown)
            is_users = unknown.is_users or unknown.text.isidentifier()
            unknown.value = self.new_size(unknown.name, is_users, is_extent)
            if isinstance(unknown.value, Symbolic) and re.fullmatch(
                rf"{re.escape(unknown.name)}_?\d+", str(unknown.value)
            ):
                self.note(f"{unknown.value} stands for {unknown.text}")
        return self._whole(unknown.text, unknown.value)

    def _check_may_be_size(self, unknown: Unknown) -> None:
        text = unknown.text
        if unknown.change:
            raise GgmlNdError(f"{text} cannot be read after {unknown.change}")
        if unknown.extents or unknown.shape is not None:
            raise GgmlNdError(f"{text} is used both as a tensor and as a size")
        if "dtype" in text:
            raise GgmlNdError(f"{text} is no size; reading a tensor's bytes as another type is not supported")
        if unknown.annotation == "float":
            raise GgmlNdError(f"{text} is a float, which cannot stay open; give it, as in {unknown.name}=0.5")
        if (
            text.endswith("shape")
            or unknown.annotation == "sequence"
            or any(isinstance(k, int) for k in unknown.members)
        ):
            raise GgmlNdError(f"how many sizes {text} holds is not known; give them, as in {unknown.name}=2,3")

    def doubtful(self, names: Sequence[str]) -> list[Unknown]:
        """Those among the names that were taken for sizes only because of arithmetic on them."""
        left = [parameter(name) for name in names if name not in self.whole_names]
        return [u for u in self.every if isinstance(u.value, Symbolic) and u.value in left and u.annotation != "int"]

    def has_named_shape(self, tensor: Unknown) -> bool:
        return self._named_shape(tensor) is not None

    def _named_shape(self, tensor: Unknown) -> GivenShape | None:
        spellings = [*self._spellings(tensor), *([tensor.name] if tensor.is_users else [])]
        fitting = (shape for shape in self._named_shapes if self.shaped.get(shape, tensor) is tensor)
        return next((shape for shape in fitting if shape.name in spellings), None)

    @property
    def shapes_left(self) -> int:
        return len(self._plain_shapes) - sum(isinstance(key, int) for key in self.shaped)

    @property
    def served_in_order_of_use(self) -> tuple[str, ...]:
        """The tensors that got a shape without a name. In `q @ k.mT`, k asks for one before q does."""
        served = [tensor for key, tensor in self.shaped.items() if isinstance(key, int)]
        return tuple(unknown.text for unknown in self.every if unknown in served)

    def take_named_shape(self, tensor: Unknown) -> None:
        if tensor.shape is None and (given := self._named_shape(tensor)) is not None:
            self._give(tensor, given, given)

    def take_shape(self, tensor: Unknown) -> None:
        """From --shape, if it has one for this tensor."""
        self.take_named_shape(tensor)
        served = (u.text for key, u in self.shaped.items() if isinstance(key, int))
        order = list(dict.fromkeys([*self.hints.order, *served, tensor.text]))
        if tensor.shape is None and tensor.text in order[: len(self._plain_shapes)]:
            if tensor.item_of is not None:
                raise TensorFoundError(tensor.item_of)
            turn = order.index(tensor.text)
            self._give(tensor, self._plain_shapes[turn], turn)

    def _give(self, tensor: Unknown, given: GivenShape, key: GivenShape | int) -> None:
        self.shaped[key], tensor.dtype = tensor, given.dtype
        tensor.shape = checked_shape(substitute(size, self._shape_sizes) for size in given.shape)
        for axis, size in self.known_extents(tensor, len(tensor.shape)).items():
            if not self.assumptions.equal(size, tensor.shape[axis]):
                raise GgmlNdError(f"axis {axis} of {tensor.text} is given two sizes")

    def needs_shape(self, tensor: Unknown) -> ShapeNeededError:
        others = any(u is not tensor and (u.shape is not None or u.extents) for u in self.every)
        example = f"{tensor.name}=B,C,H,W" if others and "(" not in tensor.text else "B,C,H,W"
        problem = f"the shape of {tensor.text} cannot be worked out; give it, as in --shape {example}"
        return ShapeNeededError(problem, tensor)

    def extent(self, tensor: Unknown, axis: int, target: str = "") -> Size:
        if tensor.rank is not None:
            axis = checked_axis(axis, [symbol("?")] * tensor.rank)
        if axis not in tensor.extents:
            name = f"{tensor.name}_{axis}" if axis >= 0 else f"{tensor.name}_last{-axis if axis < -1 else ''}"
            tensor.extents[axis] = self.new_size(target or name, is_users=bool(target))
        return tensor.extents[axis]

    def settle(self, tensor: Unknown, names: Sequence[str], is_users: bool = False) -> Shape:
        """Fixes the rank. Axes that nothing has read yet get these names."""
        known = self.known_extents(tensor, len(names))
        tensor.shape = checked_shape(
            known[axis] if axis in known else self.new_size(name or f"d{axis}", is_users and bool(name))
            for axis, name in enumerate(names)
        )
        return tensor.shape

    def known_extents(self, tensor: Unknown, rank: int) -> dict[int, Size]:
        if tensor.rank not in (None, rank):
            raise GgmlNdError(f"{tensor.text} cannot have both {tensor.rank} and {rank} axes")
        known: dict[int, Size] = {}
        for axis, size in tensor.extents.items():
            if not self.assumptions.equal(size, known.setdefault(checked_axis(axis, [symbol("?")] * rank), size)):
                raise GgmlNdError(f"axis {axis} of {tensor.text} is given two sizes")
        return known

    def settle_as_reshaped(self, tensor: Unknown, shape: Shape) -> None:
        """A reshape comes first, so the input may have any shape with that many elements."""
        if shape.count(-1) > 1:
            raise GgmlNdError(f"only one size may be -1, but the shape is {shape}")
        if -1 in shape:
            size = self.new_size("n")
            tensor.inferred = "" if isinstance(size, int) else str(size)
            shape = tuple(size if old == -1 else old for old in shape)
        tensor.any_shape, tensor.shape = True, checked_shape(shape)
