"""Calls as a function that is valid C99 and C++."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from ggml_nd.calls.arguments import ArrayArgument, Int, spell
from ggml_nd.codegen.listing import CUDA_REMARK, FunctionSpec, Language, listing
from ggml_nd.codegen.names import identifier
from ggml_nd.codegen.prelude import Parameter, Prelude
from ggml_nd.shapes.reals import Real

_WIDTH = 100
_TENSOR = "struct ggml_tensor *"


def _packed(items: Sequence[str], separator: str) -> list[str]:
    """The items joined into as few lines as stay readable."""
    lines: list[str] = []
    for item in items:
        if lines and len(lines[-1]) + len(separator) + len(item) <= _WIDTH:
            lines[-1] += separator + item
        else:
            lines.append(item)
    return lines


def _declaration(name: str, parameter: Parameter) -> str:
    default = "" if parameter.default is None else f" = {str(parameter.default).lower()}"
    return f"{'bool' if parameter.is_flag else 'int64_t'} {name}{default}"


class _C(Language):
    prefix, member, division, comment, end = "", "->", "/", "//", ";"

    def opening(self, function: FunctionSpec, inputs: Sequence[str], prelude: Prelude) -> list[str]:
        outputs = function.program.outputs
        parameters = ["struct ggml_context * ctx", *(f"{_TENSOR} {name}" for name in inputs)]
        parameters += map(_declaration, prelude.parameters, function.parameters or map(Parameter, prelude.parameters))
        parameters += [f"{_TENSOR} out[{len(outputs)}]"] * (len(outputs) > 1)
        head = f"static inline {_TENSOR if len(outputs) == 1 else 'void'} {function.name}("
        lines = [f"{head}{', '.join(parameters)}) {{"]
        if len(lines[0]) > _WIDTH + 25:
            lines = [head, *(",\n".join(f"        {line}" for line in _packed(parameters, ", ")) + ") {").split("\n")]
        return lines + [f"    GGML_UNUSED({name});" for name in prelude.unused]

    def checks(self, conditions: Sequence[str]) -> list[str]:
        return [f"GGML_ASSERT({line});" for line in _packed(conditions, " && ")]

    def sizes(self, definitions: Mapping[str, str]) -> list[str]:
        items = [f"{name} = {value}" for name, value in definitions.items()]
        return [f"const int64_t {line};" for line in _packed(items, ", ")]

    def made_contiguous(self, tensor: str, with_unit_stride: bool, alignment: int) -> list[str]:
        also = f" || {tensor}->nb[0] != ggml_element_size({tensor})" * with_unit_stride
        also += f" || {tensor}->view_offs % {alignment}" if alignment > 1 else ""
        return [f"if (!ggml_is_contiguous({tensor}){also}) {{", f"    {tensor} = ggml_cont(ctx, {tensor});", "}"]

    def cuda_guard(self, tensor: str) -> list[str]:
        x = tensor
        return [
            f"if (!ggml_is_contiguously_allocated({x}) && {x}->nb[1] == ggml_element_size({x}) && {x}->ne[3] == 1) {{",
            f"    {x} = ggml_reshape(ctx, ggml_cont(ctx, ggml_permute(ctx, {x}, 0, 2, 3, 1)), {x}); // {CUDA_REMARK}",
            "}",
        ]

    def loop(self, tensors: Sequence[str], statements: Callable[[str], list[str]], taken: set[str]) -> list[str]:
        array, i, item = (identifier(name, taken) for name in ("given", "i", "cur"))
        addresses = (f"    {line}," for line in _packed([f"&{tensor}" for tensor in tensors], ", "))
        body = [f"{_TENSOR} {item} = *{array}[{i}];", *statements(item), f"*{array}[{i}] = {item};"]
        opening = [f"{_TENSOR}* {array}[] = {{", *addresses, "};", f"for (int {i} = 0; {i} < {len(tensors)}; {i}++) {{"]
        return [*opening, *(f"    {line}" for line in body), "}"]

    def branch(self, conditions: Sequence[str], body: Sequence[str]) -> list[str]:
        return [f"if ({' && '.join(conditions)}) {{", *(f"    {line}" for line in body), "}"]

    def array(self, name: str, array: ArrayArgument, values: Sequence[str]) -> str:
        return f"const {array.c_type} {name}[] = {{ {', '.join(values)} }};"

    def number(self, argument: float | Int, text: str) -> str:
        if isinstance(argument, Int):
            return text if isinstance(argument.value, int) else f"(int) ({text})"
        if math.isfinite(argument):
            return f"{text}f"
        return "NAN" if math.isnan(argument) else text.replace("inf", "INFINITY")

    def declared(self, name: str) -> str:
        return f"{_TENSOR} {name}"

    def returned(self, results: Sequence[str]) -> list[str]:
        if len(results) == 1:
            return [f"return {results[0]};"]
        return [f"out[{index}] = {result};" for index, result in enumerate(results)]

    def closing(self) -> list[str]:
        return ["}"]


def _includes(functions: Sequence[FunctionSpec]) -> str:
    """Those needed beside ggml.h."""
    variants = [variant for function in functions for variant in (function, function.otherwise) if variant]
    nodes = [node for function in variants for node in function.program.nodes]
    includes = '#include "ggml_nd.h"\n' * any(node.op == "nd_permute" for node in nodes)
    values = (value for node in nodes for value in spell(node)[1])
    needs_math = any(isinstance(v, Real) or (isinstance(v, float) and not math.isfinite(v)) for v in values)
    return includes + "#include <math.h>\n" * needs_math


LANGUAGE = _C()


def with_preamble(functions: Sequence[FunctionSpec], code: str) -> str:
    return "\n".join(filter(None, [_includes(functions), code]))


def to_c(function: FunctionSpec) -> str:
    return with_preamble([function], listing(function, LANGUAGE))


def to_c_header(functions: Sequence[tuple[Sequence[str], FunctionSpec]], guard: str) -> str:
    """Each function comes with the C++ namespaces around it, outermost first."""
    includes = _includes([function for _, function in functions])
    parts = [f'#ifndef {guard}\n#define {guard}\n\n#include "ggml.h"\n{includes}']
    for namespaces, group in itertools.groupby(functions, key=lambda entry: entry[0]):
        listings = [listing(function, LANGUAGE) for _, function in group]
        if namespaces:  # one by one, since `namespace a::b` needs C++17
            opening = " ".join(f"namespace {name} {{" for name in namespaces)
            listings = [f"{opening}\n", *listings, f"{'}' * len(namespaces)} // namespace {'::'.join(namespaces)}\n"]
        parts += listings
    return "\n".join([*parts, f"#endif // {guard}\n"])
