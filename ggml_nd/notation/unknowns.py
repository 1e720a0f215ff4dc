"""Names that pasted lines use without defining. Their use shows whether each is a size or a tensor."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ggml_nd.errors import GgmlNdError
from ggml_nd.notation.sizes import fresh_name
from ggml_nd.shapes.conditions import Assumptions
from ggml_nd.shapes.movable import Trace
from ggml_nd.shapes.moves import Reshape
from ggml_nd.shapes.orders import checked_axis, checked_shape
from ggml_nd.shapes.size import Shape, Size, parameter, substitute, symbol


@dataclass(eq=False)
class Unknown:
    text: str  # as written, such as self.patch_size[0]
    name: str  # for a parameter
    is_users: bool = False  # the text assigns it to that name
    size: Size | None = None
    extents: dict[int, Size] = field(default_factory=dict)  # what was read of its shape while the rank was open
    trace: Trace | None = None
    any_shape: bool = False
    inferred: str = ""


@dataclass(frozen=True)
class ShapeOf:
    """`x.shape[part]`, while the rank of x is open."""

    tensor: Unknown
    part: slice


class Unknowns:
    def __init__(self, identifiers: set[str], given: Mapping[str, int], ranks: Mapping[str, int]) -> None:
        self.lacking_shape: Unknown | None = None
        self._ranks = dict(ranks)
        self._described: Unknown | None = None
        self._shape_sizes: dict[str, Size] = {}
        self.assumptions = Assumptions()
        self.names: list[str] = []
        self.every: list[Unknown] = []
        self.given, self.used = given, set[str]()
        self._identifiers, self._taken = identifiers, set[str]()
        self._by_text: dict[str, Unknown] = {}

    def named(self, text: str, name: str) -> Unknown:
        if text not in self._by_text:
            self._by_text[text] = self.new(text, name)
        return self._by_text[text]

    def new(self, text: str, name: str) -> Unknown:
        self.every.append(unknown := Unknown(text, name))
        if text in self._ranks:
            self.settle(unknown, [""] * self._ranks.pop(text))
        return unknown

    def needs_shape(self, tensor: Unknown) -> GgmlNdError:
        self.lacking_shape = tensor
        advice = "give it, as in --shape B,C,H,W"
        if self._described is not None:
            advice = f"--shape is that of {self._described.text}, so write these sizes out"
        return GgmlNdError(f"the shape of {tensor.text} cannot be worked out; {advice}")

    def forget(self, text: str) -> None:
        for known in [known for known in self._by_text if known == text or known.startswith((f"{text}.", f"{text}["))]:
            del self._by_text[known]

    def new_size(self, name: str, *spellings: str, is_users: bool = False) -> Size:
        """A parameter, or the number that the user gave for it. A made-up name avoids those in the text."""
        if is_users and name in self._shape_sizes:
            return self._shape_sizes[name]
        name = fresh_name(
            re.sub(r"\W", "_", name).strip("_") or "n", self._taken | (set() if is_users else self._identifiers)
        )
        self._taken.add(name)
        for spelling in (*spellings, name):
            if spelling in self.given:
                self.used.add(spelling)
                return self.given[spelling]
        self.names.append(name)
        return parameter(name)

    def size(self, unknown: Unknown, target: str = "") -> Size:
        if unknown.size is None:
            is_users = bool(target) or unknown.is_users or unknown.text.isidentifier()
            last = unknown.text.rpartition(".")[2]
            spellings = (unknown.text, last) if is_users or last not in self._identifiers else (unknown.text,)
            unknown.size = self.new_size(target or unknown.name, *spellings, is_users=is_users)
        return unknown.size

    def extent(self, tensor: Unknown, axis: int, target: str = "") -> Size:
        if axis not in tensor.extents:
            name = f"{tensor.name}_{axis}" if axis >= 0 else f"{tensor.name}_last{-axis if axis < -1 else ''}"
            tensor.extents[axis] = self.new_size(target or name, is_users=bool(target))
        return tensor.extents[axis]

    def give_shape(self, tensor: Unknown, shape: Shape, names: Sequence[str]) -> None:
        """From --shape, whose names are the text's own."""
        values = {name: self.size(self.named(name, name)) for name in names}
        self._described, self._shape_sizes = tensor, values
        tensor.trace = Trace(checked_shape(substitute(size, values) for size in shape), self.assumptions)

    def settle(self, tensor: Unknown, names: Sequence[str], is_users: bool = False) -> Trace:
        """Fixes the rank. Axes that nothing has read yet get these names."""
        known = self.known_extents(tensor, len(names))
        shape = [
            known[axis] if axis in known else self.new_size(name or f"d{axis}", is_users=is_users and bool(name))
            for axis, name in enumerate(names)
        ]
        tensor.trace = Trace(checked_shape(shape), self.assumptions)
        return tensor.trace

    def known_extents(self, tensor: Unknown, rank: int) -> dict[int, Size]:
        known: dict[int, Size] = {}
        for axis, size in tensor.extents.items():
            self.assumptions.equal(size, known.setdefault(checked_axis(axis, [symbol("?")] * rank), size))
        return known

    def reshaped(self, tensor: Unknown, shape: Shape) -> Trace:
        """A reshape comes first, so the input may have any shape with that many elements."""
        if shape.count(-1) > 1:
            raise GgmlNdError(f"only one size may be -1, but the shape is {shape}")
        if -1 in shape:
            size = self.new_size("n")
            tensor.inferred = "" if isinstance(size, int) else str(size)
            shape = tuple(size if old == -1 else old for old in shape)
        tensor.any_shape, start = True, checked_shape(shape)
        return Trace(start, self.assumptions, (Reshape(start),))
