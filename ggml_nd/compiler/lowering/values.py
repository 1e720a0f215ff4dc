"""Each primitive to its lowering."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ggml_nd.calls.builders import call, need_whole_blocks
from ggml_nd.calls.cuda_copies import careful_copy
from ggml_nd.calls.node import CHECKED_INDEX, EXACT, LOOKUPS, VIEWS, Node, leaf
from ggml_nd.compiler.ir.primitives import Window
from ggml_nd.compiler.ir.value import Value
from ggml_nd.compiler.lowering import arithmetic, images, joins, matmul, rows
from ggml_nd.compiler.lowering.space import Space
from ggml_nd.planner.placed import Placed, is_run
from ggml_nd.shapes.collapse import Factor
from ggml_nd.shapes.dtypes import F32, DType
from ggml_nd.shapes.layout import Layout
from ggml_nd.shapes.moves import Reshape, Slice
from ggml_nd.shapes.orders import shape_of, stored_ne
from ggml_nd.shapes.size import Shape, atoms_in, is_negative, maximum, terms_of

# Each of these gives a tensor of its own, which no other value shares.
_FRESH = ("each", "binary", "matmul", "conv", "reduce", "rows")


def stored_leaf(dtype: DType, shape: Shape) -> Node:
    need_whole_blocks(dtype, stored_ne(shape)[:1])
    return leaf(dtype, stored_ne(shape))


def wrapped(space: Space, value: Value) -> tuple[Node, Placed]:
    """A caller's tensor, with any strides."""
    node, offset = leaf(value.dtype, value.attributes[1:5], value.attributes[5:9]), value.attributes[9]
    # ggml_view takes no source without unit stride. A caller's strides can overlap, which the planner's never do.
    is_viewable = node.nb[0] == 1 and 0 not in node.nb and (node.is_contiguous or not space.target.misreads_slices)
    if not is_viewable or offset % space.target.view_alignment:
        return node, Placed.whole(careful_copy(node), value.shape)
    if node.is_contiguous:
        return node, Placed.whole(node, value.shape)
    layout = Layout.of([Factor(size, stride)] for size, stride in zip(shape_of(node.ne), node.nb[::-1]))
    return node, space.moved(Placed(node, layout, None), Reshape(value.shape))


def _counted(value: Value) -> Placed:
    """ggml_arange cannot be empty, as a remainder or a difference of sizes often is."""
    (count,) = value.shape
    is_product = len(terms_of(count)) == 1 and all(isinstance(atom, str) for atom in atoms_in([count]))
    made = count if is_product else value.facts.simplify(maximum(count, 1))
    return Placed(call("arange", [], 0, made, 1), Layout.dense([count]), made)


def _moved(space: Space, x: Placed, value: Value) -> Placed:
    for move in value.attributes:
        is_reversing = isinstance(move, Slice) and is_negative(move.step)
        x = joins.sliced_backwards(space, x, move) if is_reversing else space.moved(x, move)
    return x


def _empty(value: Value, operands: Sequence[Placed]) -> Placed:
    sources = (x.node for x in operands if x.node.dtype == value.dtype)
    node = next(sources, None) or (
        joins.single() if value.dtype == F32 else call("cast", [joins.single()], value.dtype)
    )
    return Placed.whole(call("view", [node], (0, 1, 1, 1), (), 0), value.shape)


class Lowerer:
    """The values of one function, in order."""

    def __init__(self, space: Space, uses: Counter[Value]) -> None:
        self.space, self._uses = space, uses
        self.placed: dict[Value, Placed] = {}
        # A product can come out transposed at no cost, so moves are followed on both, until a consumer chooses.
        self._swapped: dict[Value, Placed] = {}

    def operand(self, value: Value) -> Placed:
        x, swapped = self.placed[value], self._swapped.get(value)
        return swapped if swapped and is_run(swapped.layout.factors) and not is_run(x.layout.factors) else x

    def lower(self, value: Value) -> None:
        space = self.space
        if value.op == "move" and 0 not in value.shape:
            (source,) = value.inputs
            self.placed[value] = _moved(space, self.placed[source], value)
            if source in self._swapped and self._uses[value] == 1:
                self._swapped[value] = _moved(space, self._swapped[source], value)
            return
        operands = [self.operand(x) for x in value.inputs]
        self.placed[value] = _empty(value, operands) if 0 in value.shape else self._computed(value, operands)
        if value.op == "matmul" and space.options.has_passes and self._uses[value] == 1 and 0 not in value.shape:
            a, b = operands
            if a.node.dtype == b.node.dtype == F32:
                self._swapped[value] = matmul.transposed(space, matmul.matmul(space, b, a))

    def _computed(self, value: Value, operands: Sequence[Placed]) -> Placed:
        space, shape, attributes = self.space, value.shape, value.attributes
        match value.op, operands:
            case "arange", []:
                return _counted(value)
            case "full", []:
                return Placed.whole(call("fill", [joins.single()], *attributes), shape)
            case "cast", [x]:
                return arithmetic.cast(space, x, value.dtype)
            case "each", [x]:
                is_own = value.inputs[0].op in _FRESH and self._uses[value.inputs[0]] == 1
                return arithmetic.each(space, x, attributes[0], attributes[1:], not is_own)
            case "exact", [x]:
                if x.node.op in ("leaf", "result", *VIEWS) or x.node.note:
                    return arithmetic.map_elements(space, x, lambda node: call("dup", [node], note=EXACT))
                return replace(x, node=replace(x.node, note=EXACT))
            case "binary", [a, b]:
                return arithmetic.binary(space, attributes[0], a, b)
            case "rows", [x]:
                return rows.rows(space, x, attributes[0], attributes[1:])
            case "softmax", [x, *mask]:
                return rows.softmax(space, x, attributes[0], mask[0] if mask else None)
            case "reduce", [x]:
                return rows.reduce(space, x, *attributes)
            case "matmul", [a, b]:
                return arithmetic.cast(space, matmul.matmul(space, a, b), value.dtype)
            case "attention", [q, k, v]:
                return matmul.flash_attention(space, q, k, v, attributes[0])
            case "concat", _:
                return joins.concat_in_order(space, operands, *attributes)
            case "pad", [x]:
                return joins.pad_in_order(space, x, attributes)
            case "roll", [x]:
                return joins.roll(space, x, attributes)
            case "take", [table, index]:
                return arithmetic.cast(space, joins.take(space, table, index, *attributes), value.dtype)
            case "conv", _:
                return images.conv(space, value, *operands)
            case "pool", [x]:
                return images.pool(space, x, attributes[0], [Window(*window) for window in attributes[1:]], shape)
            case "resize", [x]:
                return images.resize(space, x, shape, attributes)
            case "foreign", _:
                return self._foreign(value, [space.dense(x) for x in operands])
        raise AssertionError(f"{value} has no lowering")

    def _foreign(self, value: Value, sources: Sequence[Node]) -> Placed:
        function, types, values, is_strided = value.attributes
        if function == "ggml_clamp":  # which works in place through ggml 0.21
            sources = [call("cont", sources)]
        note = CHECKED_INDEX if function in LOOKUPS else ""
        node = call("foreign", sources, function, types, values, value.dtype, stored_ne(value.shape), note=note)
        return Placed.whole(call("cont", [node]) if is_strided else node, value.shape)
