"""One ggml call and the tensor that it gives. Running, printing and checking all read lists of these."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ggml_nd.calls.marks import Mark
from ggml_nd.shapes.dtypes import DType
from ggml_nd.shapes.layout import dense_factors
from ggml_nd.shapes.size import Shape, Size, is_known, product
from ggml_nd.traversal import postorder

# A run looks at the values of these before it goes on: a lookup's index, and a whole number that f32 may have rounded.
CHECKED_INDEX, EXACT = "checked index", "exact"
# For each function that looks rows up: which source holds the indices, and which dim of which source they count.
LOOKUPS = {
    "ggml_get_rows": (1, 0, 1),
    "ggml_mul_mat_id": (2, 0, 2),
    "ggml_add_id": (2, 1, 1),
    "ggml_ssm_scan": (6, 0, 3),
}


@dataclass(frozen=True)
class Traits:
    """What passes and printers need to know of an op. Its definition states them, and its nodes carry them."""

    is_view: bool = False  # it shares the memory of its first source
    is_copy: bool = False  # it writes its source's elements in another order, or several times
    is_link: bool = False  # it is no ggml call, but calls a module or picks one of its results
    is_helper: bool = False  # it stands for several calls, and a port prints it as a function of its own
    is_effect: bool = False  # it writes the state when the call ends, and nothing reads it
    is_foldable: bool = True  # on constants, it may be computed beforehand and stored
    is_one_pass: bool = False  # it is the operator of ggml_nd.h, which has no limit on elements
    takes_any_nb0: bool = False  # it does not abort on a source with ne[0] = 1 and another nb[0] than 1
    may_be_in_place: bool = False  # ggml's allocator may put its result in the place of either source
    most_tensors: int = 1  # that the call adds to a context


_PLAIN = Traits()


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """`nb`, `room` and the strides and offset of a view count elements, so that one list serves every type."""

    op: str  # "leaf" for a tensor that exists already
    sources: tuple[Node, ...]
    args: tuple[Any, ...]
    dtype: DType
    ne: Shape
    nb: Shape
    room: Size  # from the first element to the end of the tensor that owns the memory
    note: str = ""  # CHECKED_INDEX, EXACT, or a remark for whoever reads the printed call
    traits: Traits = _PLAIN

    @property
    def is_leaf(self) -> bool:
        return self.op == "leaf"

    @property
    def is_view(self) -> bool:
        return self.traits.is_view

    @property
    def is_copy(self) -> bool:
        return self.traits.is_copy

    @property
    def is_call(self) -> bool:
        """Whether a statement of its routine makes it by calling ggml."""
        return not self.is_leaf and not self.traits.is_link

    @property
    def mark(self) -> Mark | None:
        return self.args[0] if self.op == "mark" else None

    @cached_property
    def count(self) -> Size:
        return product(self.ne)

    @cached_property
    def is_known(self) -> bool:
        return is_known((*self.ne, *self.nb, self.room))

    @property
    def is_contiguous(self) -> bool:
        """As ggml_is_contiguous, which ignores the strides of dims of size 1."""
        return all(size == 1 or actual == dense for size, actual, dense in zip(self.ne, self.nb, dense_nb(self.ne)))

    @property
    def is_computed(self) -> bool:
        """Whether a call of this routine writes its memory."""
        return self.is_call and not self.is_view

    @property
    def owner(self) -> Node:
        node = self
        while node.is_view:
            node = node.sources[0]
        return node


def ggml_op(node: Node) -> str:
    """Its op's name, also if the user spelled the call out."""
    return str(node.args[0]).removeprefix("ggml_") if node.op == "foreign" else node.op


def dense_nb(ne: Sequence[Size]) -> Shape:
    return tuple(factor.stride for factor in reversed(dense_factors(ne[::-1])))


def leaf(dtype: DType, ne: Sequence[Size], nb: Sequence[Size] | None = None) -> Node:
    if nb is None:
        return Node("leaf", (), (), dtype, tuple(ne), dense_nb(ne), product(ne))
    return Node("leaf", (), (), dtype, tuple(ne), tuple(nb), span(ne, nb))


def span(sizes: Sequence[Size], strides: Sequence[Size]) -> Size:
    """The number of elements from the first to just past the last."""
    return 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides))


def in_order(outputs: Iterable[Node], done: Iterable[Node] = ()) -> list[Node]:
    """Every node that the outputs need, sources first, except those in `done` and what only they need."""
    return postorder(outputs, lambda node: node.sources, done)


def count_copies(outputs: Iterable[Node]) -> int:
    return sum(node.is_copy for node in in_order(outputs))


def needs_unit_stride(source: Node, nodes: Sequence[Node]) -> bool:
    """A tensor with ne[0] = 1 counts as contiguous whatever its nb[0], and most ops then abort on it."""
    may_be_1 = not isinstance(source.ne[0], int) or source.ne[0] == 1
    return may_be_1 and any(source in node.sources and not node.traits.takes_any_nb0 for node in nodes)


def needs_contiguous(source: Node, nodes: Sequence[Node], outputs: Sequence[Node]) -> bool:
    """Whether a strided tensor must be copied before it can stand for `source`. ggml_permute takes any strides."""
    return source in outputs or any(source in node.sources and node.op != "permute" for node in nodes)
