"""Calls as a function for ggml-python."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ggml_nd.calls.arguments import ArrayArgument, Int
from ggml_nd.codegen.listing import CUDA_REMARK, FunctionSpec, Language, listing
from ggml_nd.codegen.prelude import Prelude
from ggml_nd.errors import GgmlNdError


class _Python(Language):
    prefix, member, division, comment, end = "ggml.", ".contents.", "//", " #", ""

    def opening(self, function: FunctionSpec, inputs: Sequence[str], prelude: Prelude) -> list[str]:
        return [f"def {function.name}({', '.join(['ctx', *inputs, *prelude.parameters])}):"]

    def checks(self, conditions: Sequence[str]) -> list[str]:
        return [f"assert {condition}" for condition in conditions]

    def sizes(self, definitions: Mapping[str, str]) -> list[str]:
        return [f"{name} = {value}" for name, value in definitions.items()]

    def made_contiguous(self, tensor: str, with_unit_stride: bool, alignment: int) -> list[str]:
        also = f" or {tensor}.contents.nb[0] != ggml.ggml_element_size({tensor})" * with_unit_stride
        return [f"if not ggml.ggml_is_contiguous({tensor}){also}:", f"    {tensor} = ggml.ggml_cont(ctx, {tensor})"]

    def cuda_guard(self, tensor: str) -> list[str]:
        x, fields = tensor, f"{tensor}.contents"
        return [
            f"if not ggml.ggml_is_contiguously_allocated({x}) and {fields}.nb[1] == ggml.ggml_element_size({x}):",
            f"    if {fields}.ne[3] == 1:  # {CUDA_REMARK}",
            f"        {x} = ggml.ggml_reshape(ctx, ggml.ggml_cont(ctx, ggml.ggml_permute(ctx, {x}, 0, 2, 3, 1)), {x})",
        ]

    def branch(self, conditions: Sequence[str], body: Sequence[str]) -> list[str]:
        return [f"if {' and '.join(conditions)}:", *(f"    {line}" for line in body)]

    def array(self, name: str, array: ArrayArgument, values: Sequence[str]) -> str:
        raise GgmlNdError("ggml-python has no one-pass operator to print; Plan.build can add it to a ggml-python graph")

    def number(self, argument: float | Int, text: str) -> str:
        return text

    def declared(self, name: str) -> str:
        return name

    def returned(self, results: Sequence[str]) -> list[str]:
        return [f"return {', '.join(results)}"]

    def closing(self) -> list[str]:
        return []


LANGUAGE = _Python()


def with_preamble(functions: Sequence[FunctionSpec], code: str) -> str:
    return "import ggml\n\n\n" + code.replace("\n #", "\n#").lstrip()


def to_python(function: FunctionSpec) -> str:
    return with_preamble([function], listing(function, LANGUAGE))
