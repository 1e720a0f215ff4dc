"""The statements that keep ggml or one of its backends from going wrong on a tensor."""

from __future__ import annotations

from ggml_nd.calls.cuda_copies import SAFE_PERMUTATION
from ggml_nd.calls.marks import Mark
from ggml_nd.codegen.tree import CTX, Assignment, Evaluation, If, Statement, called, extent, quoted
from ggml_nd.shapes.expressions import Expression, Infix, Member, Prefix, Token, chained

CUDA_REMARK = "CUDA misreads transposed slices"


def is_misread_by_cuda(x: Expression) -> Expression:
    """The test of `calls/cuda_copies.py`, for a tensor whose strides come at run time."""
    has_gaps = Prefix("!", called("ggml_is_contiguously_allocated", x))
    is_transposed = Infix(extent(x, 1, "nb"), "==", called("ggml_element_size", x))
    return chained("&&", [has_gaps, is_transposed, Infix(extent(x, 3), "==", Token(1))])


def copied_for_cuda(x: Expression) -> Expression:
    return called("ggml_reshape", CTX, called("ggml_cont", CTX, called("ggml_permute", CTX, x, *SAFE_PERMUTATION)), x)


def cuda_guard(x: Expression) -> Statement:
    return If(is_misread_by_cuda(x), [Assignment(x, copied_for_cuda(x), CUDA_REMARK)])


def made_contiguous(x: Expression, with_unit_stride: bool, alignment: int) -> Statement:
    tests: list[Expression] = [Prefix("!", called("ggml_is_contiguous", x))]
    tests += [Infix(extent(x, 0, "nb"), "!=", called("ggml_element_size", x))] * with_unit_stride
    tests += [Infix(Member(x, "view_offs"), "%", Token(alignment))] * (alignment > 1)
    return If(chained("||", tests), [Assignment(x, called("ggml_cont", CTX, x))])


def mark_statements(mark: Mark, x: Expression) -> list[Statement]:
    statements: list[Statement] = []
    if mark.precision_place is not None:
        statements.append(Assignment(extent(x, mark.precision_place, "op_params"), Token("GGML_PREC_F32")))
    if mark.output_name:
        statements.append(Evaluation(called("ggml_set_output", called("ggml_set_name", x, quoted(mark.output_name)))))
    if mark.takes_context:
        viewed = x if mark.viewed == "result" else extent(x, 1, "src")
        statements.append(Assignment(viewed, called("ggml_reshape", CTX, viewed, viewed)))
    return statements
