"""Matrix products with any number of batch axes."""

from __future__ import annotations

import numpy as np

from ggml_nd.graph.node import Node
from ggml_nd.graph.rules import call
from ggml_nd.planner.placed import Placed
from ggml_nd.shapes.dtypes import F32
from ggml_nd.shapes.moves import Permute, Reshape
from ggml_nd.shapes.orders import inverse
from ggml_nd.shapes.size import Shape, product
from ggml_nd.tensor.arithmetic import cast, require_float
from ggml_nd.tensor.workspace import Workspace


def matmul(space: Workspace, a: Placed, b: Placed, batch: Shape) -> Placed:
    """(..., m, k) by (..., n, k), to (*batch, m, n). Both have as many axes as the result.

    ggml_mul_mat broadcasts the other way round from ggml_add, and on one side only. So nothing is broadcast: a batch
    axis that only one operand has joins that operand's rows.
    """
    rank = len(batch)
    for operand in (a, b):
        require_float(F32 if operand.node.dtype.quantized else operand.node.dtype)
    dtype = a.node.dtype if a.node.dtype == b.node.dtype and not a.node.dtype.quantized else F32
    if 0 in (*a.shape, *b.shape):
        return cast(space, space.filled(np.array(0, np.float32), F32, (*batch, a.shape[-2], b.shape[-2])), dtype)
    if a.node.dtype != F32 and b.node.dtype == F32:  # ggml wants the narrow type first
        return space.moved(matmul(space, b, a, batch), Permute((*range(rank), rank + 1, rank)))
    a = cast(space, a, F32)  # the only type for this side that every backend takes

    shared = [axis for axis in range(rank) if a.shape[axis] != 1 and b.shape[axis] != 1]
    of_b = [axis for axis in range(rank) if axis not in shared and b.shape[axis] != 1]
    of_a = [axis for axis in range(rank) if axis not in shared + of_b]
    a = space.moved(a, Permute((*shared, *of_b, *of_a, rank, rank + 1)))
    b = space.moved(b, Permute((*shared, *of_a, *of_b, rank, rank + 1)))
    node = call("mul_mat", _operands(space, (b, a), len(shared)))

    order = [*shared, *of_a, rank, *of_b, rank + 1]
    sizes = (*batch, a.shape[-2], b.shape[-2])
    result = space.moved(Placed.whole(node, [sizes[axis] for axis in order]), Permute(inverse(order)))
    return cast(space, result, dtype)


def _operands(space: Workspace, operands: tuple[Placed, Placed], shared: int) -> list[Node]:
    """The shared axes fill two dims, divided where that leaves the most operands as views."""
    choices = []
    for border in range(max(shared, 1)):
        batch = product(operands[0].shape[:border]), product(operands[0].shape[border:shared])
        shapes = [(*batch, product(x.shape[shared:-1]), x.shape[-1]) for x in operands]
        choices.append([(x, shape, space.rows(x, shape)) for x, shape in zip(operands, shapes)])
    best = min(choices, key=lambda choice: sum(view is None for _, _, view in choice))
    return [view or space.dense(space.moved(x, Reshape(shape)), shape[::-1]) for x, shape, view in best]
