"""What an expression can give, beside Python's own numbers, strings, tuples and lists, and sizes."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.reals import Real
from ggml_nd.shapes.size import Shape, Size

MAX_ITEMS = 1024
NOT_GIVEN: Any = object()
# Whose meaning a method has. "either" refuses the calls on which PyTorch and NumPy disagree.
Dialect: TypeAlias = Literal["torch", "numpy", "either"]


@dataclass(eq=False)
class Unknown:
    """A name that the lines use without defining. Its use shows whether it is a size, a tensor or an object."""

    text: str  # as written, such as self.patch_size[0]
    name: str  # for a parameter
    is_users: bool = False  # the text assigns it to that name
    value: Any = NOT_GIVEN  # a size or a tensor once it is used as one, or what the user gave
    default: Any = NOT_GIVEN
    annotation: str = ""
    dialect: Dialect = "torch"
    members: dict[str | int, Any] = field(default_factory=dict)
    item_of: Unknown | None = None  # for `sizes[0]`
    methods: ast.ClassDef | None = None  # for `self`
    definition: Callable[[], Any] | None = None  # of an imported name: looks it up in its own file
    change: str = ""  # what the lines did to it that we cannot follow

    # As a tensor
    rank: int | None = None
    extents: dict[int, Size] = field(default_factory=dict)  # what was read of its shape while that was open
    shape: Shape | None = None
    dtype: str = ""
    any_shape: bool = False
    inferred: str = ""

    @property
    def is_module(self) -> bool:
        return self.text == "self" or self.annotation == "module"


@dataclass(eq=False)
class Memory:
    """Shared by the tensors that may be views of each other."""

    writes: int = 0
    owner: Unknown | None = None  # the input that it belongs to


@dataclass(eq=False)
class Held:
    """A tensor."""

    tensor: Any  # a Trace, or a tensor of the engine
    origins: frozenset[Unknown]
    dialect: Dialect
    memory: Memory
    writes: int = 0  # how many of its memory's writes it reflects
    is_consumed: bool = False
    start: Any = None  # of an input: its tensor before any write


@dataclass(frozen=True)
class ShapeOf:
    """`x.shape[part]`, while the shape of x is open."""

    tensor: Unknown
    part: slice


@dataclass(frozen=True)
class LibraryName:
    """A module that we know, or something in it."""

    path: str  # such as torch.nn.functional.pad


@dataclass(frozen=True)
class TypeName:
    """An element type."""

    name: str  # ggml's, or "bool"

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Placement:
    """A device or a memory format, which changes no value."""


@dataclass(frozen=True)
class Callee:
    """A function that the lines define, or a layer that they make."""

    name: str
    call: Callable[[list[Any], dict[str, Any]], Any]


class ShapeNeededError(GgmlNdError):
    def __init__(self, problem: str, tensor: Unknown) -> None:
        super().__init__(problem)
        self.tensor = tensor


class KindNeededError(GgmlNdError):
    """An input that was taken to hold floats turns out to be a mask or indices."""

    def __init__(self, tensor: Unknown, dtype: str) -> None:
        super().__init__(f"{tensor.text} is used both as {tensor.dtype} and as {dtype}")
        self.tensor, self.dtype = tensor, dtype


class TensorFoundError(GgmlNdError):
    """A name that was taken for a size, or for a sequence, turns out to be a tensor."""

    def __init__(self, tensor: Unknown) -> None:
        super().__init__(f"{tensor.text} is used both as a size and as a tensor")
        self.tensor = tensor


class NotAMoveError(GgmlNdError):
    """The lines do more than move one tensor."""


class RaisedError(GgmlNdError):
    """The lines themselves raise."""


class TooLongError(GgmlNdError):
    """No other way of reading the lines will be tried."""


def known(value: Any) -> Any:
    """What an unknown name has turned out to be."""
    return value.value if isinstance(value, Unknown) and value.value is not NOT_GIVEN else value


def described(value: Any) -> str:
    if isinstance(value, Unknown | LibraryName | Callee):
        return (
            value.text if isinstance(value, Unknown) else value.path if isinstance(value, LibraryName) else value.name
        )
    if value is None or isinstance(value, int | float | str):
        return repr(value)[:60]
    names = {Held: "a tensor", ShapeOf: "a shape", Real: "a fraction", TypeName: "a type", Placement: "a device"}
    return names.get(type(value), f"a {type(value).__name__.lower().replace('symbolic', 'size')}")
