"""The ops without operands: inputs, constants, ranges and fills."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ggml_nd.calls.builders import call
from ggml_nd.calls.cuda_copies import careful_copy
from ggml_nd.calls.node import Node, leaf
from ggml_nd.compiler.ir.intervals import Interval, around
from ggml_nd.compiler.ir.value import Ends, Leaf, Op, RangeAnalysis, Site, Value, needed
from ggml_nd.compiler.lowering.space import Space
from ggml_nd.errors import GgmlNdError
from ggml_nd.planner.placed import Placed
from ggml_nd.shapes.collapse import Factor
from ggml_nd.shapes.conditions import NO_FACTS, Assumptions
from ggml_nd.shapes.dtypes import EXACT_LIMIT, F32, DType
from ggml_nd.shapes.layout import Layout
from ggml_nd.shapes.moves import Reshape
from ggml_nd.shapes.orders import shape_of
from ggml_nd.shapes.reals import Number, Real
from ggml_nd.shapes.size import Shape, Size, atoms_in, maximum, terms_of


@dataclass(frozen=True)
class Input(Leaf):
    is_run_time = True


@dataclass(frozen=True)
class Constant(Leaf):
    is_literal = True


@dataclass(frozen=True)
class Wrapped(Leaf):
    """A caller's ggml tensor. Its strides count elements, and its offset counts bytes."""

    ne: tuple[int, ...]
    nb: tuple[int, ...]
    offset: int

    is_run_time = True

    def placed(self, space: Space, value: Value) -> tuple[Node, Placed]:
        """The node of the tensor, and where the value's elements lie: in it if views can read it, or else in a copy."""
        node = leaf(value.dtype, self.ne, self.nb)
        # ggml_view takes no source without unit stride. A caller's strides can overlap, which the planner's never do.
        is_viewable = node.nb[0] == 1 and 0 not in node.nb and (node.is_contiguous or not space.target.misreads_slices)
        if not is_viewable or self.offset % space.target.view_alignment:
            return node, Placed.whole(careful_copy(node), value.shape)
        if node.is_contiguous:
            return node, Placed.whole(node, value.shape)
        layout = Layout.of([Factor(size, stride)] for size, stride in zip(shape_of(node.ne), node.nb[::-1]))
        return node, space.moved(Placed(node, layout, None), Reshape(value.shape))


def leaf_value(op: Leaf, shape: Shape, dtype: DType) -> Value:
    assumptions = Assumptions()
    return Value(op, (), assumptions.extents(shape), dtype, assumptions.facts)


def leaves_in(outputs: Sequence[Value], *kinds: type[Leaf]) -> list[Value]:
    return [value for value in needed(outputs) if isinstance(value.op, kinds)]


@dataclass(frozen=True)
class Arange(Op):
    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        return around([0, min(analysis.of_number(value.shape[0]).high, EXACT_LIMIT) - 1])

    def ends(self, value: Value, operands: Sequence[Ends]) -> Ends | None:
        return 0, value.shape[0] - 1

    def lowered(self, site: Site) -> Placed:
        # ggml_arange cannot be empty, as a remainder or a difference of sizes often is. Such a range gets an element.
        (count,) = site.value.shape
        is_product = len(terms_of(count)) == 1 and all(isinstance(atom, str) for atom in atoms_in([count]))
        made = count if is_product else site.value.facts.simplify(maximum(count, 1))
        return Placed(call("arange", [], 0, made, 1), Layout.dense([count]), made)


def arange(count: Size) -> Value:
    assumptions = Assumptions()
    (count,) = assumptions.extents([count])
    if not assumptions.at_most(count, EXACT_LIMIT):
        raise GgmlNdError(f"ggml counts in f32, which is exact up to 2^24, not {count:,}")
    return Value(Arange(), (), (count,), F32, assumptions.facts)


@dataclass(frozen=True)
class Full(Op):
    """One element, which `full` broadcasts."""

    number: Number

    is_literal = True

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        return analysis.of_number(self.number)

    def ends(self, value: Value, operands: Sequence[Ends]) -> Ends | None:
        return None if (size := as_whole(self.number)) is None else (size, size)

    def lowered(self, site: Site) -> Placed:
        return Placed.whole(call("scalar", [], self.number), ())


def full(number: Number, shape: Sequence[Size] = ()) -> Value:
    return Value(Full(number), (), (), F32, NO_FACTS).broadcast_to(tuple(shape))


@dataclass(frozen=True)
class Blank(Op):
    """A fill that a module gets in place of an activation. It hides the number, so that the module prints as usual."""

    is_foldable = False

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        return operands[0]

    def lowered(self, site: Site) -> Placed:
        return site.space.gatherer.materialized(site.operands[0])


def fill_of(value: Value) -> Number | None:
    """The number in every element, if `full` made the value."""
    return op.number if isinstance(op := value.unmoved.op, Full) else None


def as_whole(number: Number) -> Size | None:
    """The number as a size, if it is one."""
    if isinstance(number, Real):
        return number.operands[0] if number.function == "float" else None
    return int(number) if float(number).is_integer() else None
