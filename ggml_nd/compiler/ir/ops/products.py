"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ggml_nd.compiler.ir.intervals import Interval, sum_of_products
from ggml_nd.compiler.ir.ops.elementwise import common_shape
from ggml_nd.compiler.ir.value import Op, RangeAnalysis, Site, Value, assume
from ggml_nd.compiler.lowering import arithmetic_calls, product_calls
from ggml_nd.errors import GgmlNdError
from ggml_nd.planner.placed import Placed
from ggml_nd.shapes.dtypes import F32
from ggml_nd.shapes.moves import Reshape


@dataclass(frozen=True)
class Matmul(Op):
    has_own_memory = True

    def interval(self, value: Value, operands: Sequence[Interval], analysis: RangeAnalysis) -> Interval:
        return sum_of_products(operands[0], operands[1], analysis.of_number(value.inputs[0].shape[-1]))

    def lowered(self, site: Site) -> Placed:
        return arithmetic_calls.cast(site.space, product_calls.matmul(site.space, *site.operands), site.value.dtype)

    def lowered_transposed(self, site: Site) -> Placed | None:
        a, b = site.operands
        is_swappable = a.node.dtype == b.node.dtype == F32
        return product_calls.transposed(site.space, product_calls.matmul(site.space, b, a)) if is_swappable else None


def matmul(a: Value, b: Value) -> Value:
    """Multiplies (..., m, k) by (..., n, k). The result is f32, unless both operands have one 16-bit type."""
    assumptions = assume(a, b)
    if not assumptions.equal(a.shape[-1], b.shape[-1]):
        raise GgmlNdError(f"the inner sizes {a.shape[-1]} and {b.shape[-1]} differ")
    batch = common_shape([a.shape[:-2], b.shape[:-2]], assumptions)
    a, b = (x.moved(Reshape((1,) * (len(batch) + 2 - x.ndim) + x.shape)) for x in (a, b))
    dtype = a.dtype if a.dtype == b.dtype and not a.dtype.quantized else F32
    return Value(Matmul(), [a, b], (*batch, a.shape[-2], b.shape[-2]), dtype, assumptions.facts)
