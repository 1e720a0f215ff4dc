"""A plan's calls added to a caller's graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ggml_nd.calls.builders import bound, reshape
from ggml_nd.calls.concat_copies import real_calls
from ggml_nd.calls.cuda_copies import careful_copy, guarded
from ggml_nd.calls.node import in_order, needs_contiguous
from ggml_nd.errors import GgmlNdError
from ggml_nd.planner.rewrite import Rewrite
from ggml_nd.runtime.abi import address_of, context_address, pointer_like
from ggml_nd.runtime.building import add_nodes, describe
from ggml_nd.runtime.library import Library
from ggml_nd.shapes.dtypes import DType
from ggml_nd.shapes.orders import shape_of
from ggml_nd.shapes.signature import bind
from ggml_nd.shapes.size import numbers, substitute


def build(rewrite: Rewrite, lib: Library, ctx: Any, x: Any, sizes: Mapping[str, int] | None) -> Any:
    context, tensor = context_address(ctx), address_of(x, "x")
    given, program = describe(tensor), rewrite.program
    if _kind(given.dtype) != _kind(rewrite.dtype):
        raise GgmlNdError(f"the plan is for {rewrite.dtype.name}, but x is {given.dtype.name}")
    declared, actual = shape_of(rewrite.source.ne), numbers(shape_of(given.ne))
    is_regrouped = program.any_shape and given.count == rewrite.source.count
    found = numbers(declared) if is_regrouped else actual
    values = bind([declared], [found], program.conditions, program.names, sizes, program.signed)

    ne = tuple(substitute(size, values) for size in rewrite.source.ne)
    start, output = given, real_calls(program.outputs)[program.outputs[0]]
    if given.ne != ne or needs_contiguous(rewrite.source, in_order([output]), [output]):
        start = reshape(given if given.is_contiguous else careful_copy(given), ne)
    (result,) = bound([rewrite.result], values, {rewrite.source: start})
    result = guarded(result)
    result = real_calls([result])[result]
    tensors = {given: tensor}
    add_nodes(lib, context, in_order([result], [given]), tensors)
    return pointer_like(x, tensors[result])


def _kind(dtype: DType) -> DType | None:
    """One plan is right for every unquantized type."""
    return dtype if dtype.quantized else None
