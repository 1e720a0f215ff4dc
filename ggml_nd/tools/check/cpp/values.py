"""What a C++ variable can hold, beside numbers, tensors and ggml types."""

from __future__ import annotations

import re
from collections import ChainMap
from dataclasses import dataclass, field, replace
from typing import Any

from ggml_nd.tools.check.cpp.declarations import CppFunction, Namespace
from ggml_nd.tools.check.cpp.syntax import Syntax
from ggml_nd.tools.check.terms import Numeric, TracedNumber


@dataclass(frozen=True)
class Type:
    """With no field set, it is `auto`, or a type that keeps whatever it is given."""

    numeric: Numeric | None = None
    element: Type | None = None  # of an array or a vector
    length: int | None = None
    is_c_array: bool = False  # which turns into a pointer where a vector would be copied
    record: Namespace | None = None
    fields: tuple[Type, ...] = ()  # of a pair or a tuple
    is_pointer: bool = False
    is_tensor: bool = False
    missing: str = ""  # its name, if nothing declares it


@dataclass(eq=False)
class Cell:
    """A place in memory. A reference is a second name for the same cell."""

    value: Any = None
    type: Type = Type()
    is_fixed: bool = False  # as a tensor's extents are


@dataclass(eq=False)
class Items:
    """An array, vector, tuple or struct. A pointer is a view of some cells, and is not copied with them."""

    cells: list[Cell]
    type: Type = Type()
    names: tuple[str, ...] = ()
    is_view: bool = False

    def copied(self) -> Items:
        if self.is_view:
            return self
        values = (cell.value.copied() if isinstance(cell.value, Items) else cell.value for cell in self.cells)
        return replace(self, cells=[Cell(value, cell.type) for value, cell in zip(values, self.cells)])


@dataclass(frozen=True)
class Unresolved:
    """A value from outside the checked code. Its use shows whether it is an input, a size or an object."""

    path: str
    type: Type = Type()
    aliases: tuple[str, ...] = ()  # the variables that it was copied to
    casts: tuple[Numeric, ...] = ()  # their types
    default: TracedNumber | None = None
    call: Syntax | None = None  # the function that gave it, which is not known
    is_getter: bool = False  # that call was given nothing that depends on the input

    @property
    def name(self) -> str:
        """As it is typed on the command line."""
        return plain_name(self.path)

    def held_by(self, variable: str) -> Unresolved:
        return replace(self, aliases=(*self.aliases, variable)) if variable else self


def plain_name(path: str) -> str:
    """`hp.n_head` for `hp->n_head(il)`, and `sizes0` for `sizes[0]`."""
    return re.sub(r"\(.*?\)|\[[^\]]*[^\d\]][^\]]*\]|[\[\]]|@\d+", "", path.replace("->", "."))


@dataclass(frozen=True)
class Lambda:
    function: CppFunction
    variables: ChainMap[str, Cell]
    sees_above: bool


@dataclass
class StackFrame:
    """One running function."""

    function: CppFunction
    variables: ChainMap[str, Cell] = field(default_factory=ChainMap)
    this: Unresolved | Items | None = None  # None for the object whose method is checked
    position: int = 0  # in the text, for finding what is declared by then
    sees_above: bool = False  # the variables above the checked lines
    site: tuple[int, ...] = ()  # the calls that led here


class Text:
    """A string, of which only its being there counts."""


class Null:
    """A null pointer."""
