"""A port's main.c: the template, with what it must know of this model."""

from __future__ import annotations

from typing import NamedTuple

from ggml_nd.calls.faults import FAULTS, GGML_OPS, Fault
from ggml_nd.calls.marks import WHOLE_NUMBERS_NAME
from ggml_nd.calls.node import in_order
from ggml_nd.codegen.model import code
from ggml_nd.codegen.model.code import INDENT, TENSOR, filled, quoted
from ggml_nd.codegen.model.functions import Functions
from ggml_nd.compiler.ir.intervals import ORDINARY_LIMIT
from ggml_nd.shapes.orders import GGML_DIMS
from ggml_nd.shapes.rendering import C_DIVISION
from ggml_nd.shapes.size import symbol


class Tolerances(NamedTuple):
    """The errors that `main` accepts, as shares of the largest output."""

    cpu: float
    gpu: float


def _lines(texts: list[str]) -> str:
    return "".join(f"{piece}\n" for text in texts for piece in code.wrapped(INDENT + text))


def _either(tests: list[str]) -> str:
    return tests[0] if len(tests) == 1 else f"({' || '.join(tests)})"


def _fault_line(fault: Fault) -> str:
    ne, first = (tuple(symbol(f"{name}[{dim}]") for dim in range(GGML_DIMS)) for name in ("ne", "first"))
    tests = [_either([f"node->op == {op}" for op in dict.fromkeys(map(GGML_OPS.get, fault.ops))])]
    tests += [condition.render(None, C_DIVISION) for condition in fault.when(ne, first)]
    tests += [_either([f"strstr(description, {quoted(part)})" for part in fault.devices])] if fault.devices else []
    tests += [_either([f"!getenv({quoted(name)})" for name in fault.cured_by])] if fault.cured_by else []
    version = ".".join(map(str, fault.fixed_in or ()))
    return f"FAULT({quoted(fault.backend)}, {' && '.join(tests)}, {quoted(fault.effect)}, {quoted(version)})"


def _faults(p: Functions) -> list[str]:
    """Only those that this model can meet."""
    nodes = in_order(p.model.outputs)
    possible = (fault for fault in FAULTS if p.about.target in ("any", fault.backend.lower()))
    return [_fault_line(fault) for fault in possible if any(map(fault.may_meet, nodes))]


def _true_shape(p: Functions) -> str:
    cases = []
    for place, shape in enumerate(p.shapes):
        sizes = "".join(f"shape[{axis}] = {p.sizes.spelled(size)}, " for axis, size in enumerate(shape))
        cases.append(f"{INDENT}case {place}: return {sizes}{len(shape)};")
    body = p.sizes.before(["switch (which) {", *cases, "}", "return 0;"])
    return code.function("static int true_shape", [*p.given, "int which", "int64_t shape[]"], body)


def _reading_of_sizes(names: list[str]) -> list[str]:
    lines = [f"int32_t sizes[{len(names)}];"] * bool(names)
    for place, name in enumerate(names):
        tensor = f'ggml_get_tensor(given.tensors, "size.{name}")'
        lines += [
            f"if (!{tensor} || {tensor}->type != GGML_TYPE_I32 || ggml_nelements({tensor}) != 1) {{",
            f'{INDENT}FAIL("%s needs the tensor size.{name}, with one i32", given.path);',
            "}",
            f"ggml_backend_tensor_get({tensor}, &sizes[{place}], 0, sizeof(int32_t));",
        ]
    return lines


def _demands(p: Functions) -> list[str]:
    """C allows no empty array, so a model without inputs gets an item too."""
    ranges = [p.input_range(place) for place in range(len(p.about.inputs))] or [None]
    ends = (ends or ("INT32_MIN", "INT32_MAX") for ends in ranges)
    return [f"{{ {str(at in p.model.finite_inputs).lower()}, {low}, {high} }}," for at, (low, high) in enumerate(ends)]


def main_program(p: Functions, tolerances: Tolerances, version: int) -> str:
    places, is_native = range(len(p.sizes.parameters)), p.about.is_native
    accelerating = ["if (!minds_nan) { // a node that is taken over no longer shows its op"]
    accelerating += [f"{INDENT}ggml_nd_accelerate_inexact(built.graph);", "}"]
    inputs = (quoted(f"{text}; " if at < len(p.about.inputs) else text) for at, text in enumerate(p.input_texts, 1))
    values = {
        "name": p.name,
        "NAME": p.name.upper(),
        "version": version,
        "target": "" if p.about.target == "any" else p.about.target,
        "includes": '#include "ggml_nd.h"\n' * is_native,
        "inputs": " \\\n    ".join(inputs) or '""',
        "cpu_tolerance": f"{tolerances.cpu:.2g}",
        "gpu_tolerance": f"{tolerances.gpu:.2g}",
        "demands": _lines(_demands(p)).rstrip(),
        "true_shape": _true_shape(p),
        "faults": _lines(_faults(p)),
        "given": ", ".join([f"{TENSOR} const inputs[]", *(f"int64_t size_{place}" for place in places)]),
        "passed": ", ".join(["inputs", *(f"size_{place}" for place in places)]),
        "accelerate": _lines(accelerating if is_native else ["GGML_UNUSED(minds_nan);"]).rstrip(),
        "read_sizes": _lines(_reading_of_sizes(p.sizes.parameters)),
        "sizes": "".join(f", sizes[{place}]" for place in places),
        "most_rank": max(8, *map(len, p.shapes)),
        "ordinary_limit": f"{ORDINARY_LIMIT:g}",
        "whole_numbers": WHOLE_NUMBERS_NAME,
    }
    return filled("main.c", values)
