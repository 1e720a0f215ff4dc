"""A port's main.c: the template, with what it must know of this model."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ggml_nd.calls.faults import FAULTS, GGML_OPS, Fault
from ggml_nd.calls.helpers import ggml_calls
from ggml_nd.calls.marks import WHOLE_NUMBERS_NAME
from ggml_nd.calls.node import in_order
from ggml_nd.codegen.model.functions import Functions
from ggml_nd.codegen.model.template_files import PRINTER, filled
from ggml_nd.codegen.printer import INDENT
from ggml_nd.codegen.tree import (
    TENSOR,
    Assignment,
    Evaluation,
    FunctionDefinition,
    If,
    Return,
    Statement,
    called,
    declared,
    quoted,
)
from ggml_nd.compiler.ir.intervals import ORDINARY_LIMIT
from ggml_nd.shapes.expressions import (
    Expression,
    Grouped,
    Infix,
    Initializer,
    Member,
    Name,
    Prefix,
    Subscript,
    Token,
    chained,
)
from ggml_nd.shapes.orders import GGML_DIMS
from ggml_nd.shapes.size import Atom, symbol


class Tolerances(NamedTuple):
    """The errors that `main` accepts, as shares of the largest output."""

    cpu: float
    gpu: float


def _either(tests: Iterable[Expression]) -> Expression:
    first, *others = tests
    return Grouped(chained("||", [first, *others])) if others else first


def _fault_test(fault: Fault) -> Statement:
    extents = {array: [Subscript(Name(array), Token(dim)) for dim in range(GGML_DIMS)] for array in ("ne", "first")}
    spelling: dict[Atom, Expression] = {x.text(): x for own in reversed(extents.values()) for x in own}
    ops = dict.fromkeys(GGML_OPS[op] for op in fault.ops)
    tests = [_either(Infix(Member(Name("node"), "op"), "==", Token(op)) for op in ops)]
    conditions = fault.when(*(tuple(symbol(x.text()) for x in own) for own in extents.values()))
    tests += [condition.expression(spelling) for condition in conditions]
    if fault.devices:
        tests.append(_either(called("strstr", Name("description"), quoted(part)) for part in fault.devices))
    if fault.cured_by:
        tests.append(_either(Prefix("!", called("getenv", quoted(name))) for name in fault.cured_by))
    version = quoted(".".join(map(str, fault.fixed_in or ())))
    return Evaluation(called("FAULT", quoted(fault.backend), chained("&&", tests), quoted(fault.effect), version))


def _faults(p: Functions) -> list[Statement]:
    """A test for each fault that this model can meet on its target."""
    nodes = ggml_calls(in_order(p.model.outputs))
    possible = (fault for fault in FAULTS if p.about.target in ("any", fault.backend.lower()))
    return [_fault_test(fault) for fault in possible if any(map(fault.may_meet, nodes))]


def _true_shape(p: Functions) -> FunctionDefinition:
    cases: list[Statement] = []
    for place, shape in enumerate(p.shapes):
        sizes = [Assignment(Subscript(Name("shape"), Token(axis)), p.sizes.spelled(n)) for axis, n in enumerate(shape)]
        cases.append(If(Infix(Name("which"), "==", Token(place)), [*sizes, Return(Token(len(shape)))]))
    parameters = [*p.given, declared("int", "which"), declared("int64_t", "shape", length="")]
    return FunctionDefinition("static int", "true_shape", parameters, p.sizes.before([*cases, Return(Token(0))]))


def _demands(p: Functions) -> list[Expression]:
    """C allows no empty array, so a model without inputs gets an item too."""
    ranges = [p.input_range(place) for place in range(len(p.about.inputs))] or [None]
    rows = (
        (str(at in p.model.finite_inputs).lower(), *(ends or ("INT32_MIN", "INT32_MAX")))
        for at, ends in enumerate(ranges)
    )
    return [Initializer(tuple(map(Token, row))) for row in rows]


def main_program(p: Functions, tolerances: Tolerances, version: int) -> str:
    places, is_native = range(len(p.sizes.parameters)), p.about.is_native
    inputs = (quoted(f"{text}; " if at < len(p.about.inputs) else text) for at, text in enumerate(p.input_texts, 1))
    values = {
        "name": p.name,
        "NAME": p.name.upper(),
        "version": version,
        "target": "" if p.about.target == "any" else p.about.target,
        "includes": '#include "ggml_nd.h"\n' * is_native,
        "inputs": " \\\n    ".join(text.text() for text in inputs) or '""',
        "cpu_tolerance": f"{tolerances.cpu:.2g}",
        "gpu_tolerance": f"{tolerances.gpu:.2g}",
        "demands": PRINTER.rows(_demands(p), INDENT),
        "true_shape": PRINTER.text([_true_shape(p)]),
        "faults": PRINTER.text(_faults(p), INDENT),
        "given": ", ".join([f"{TENSOR} const inputs[]", *(f"int64_t size_{place}" for place in places)]),
        "passed": ", ".join(["inputs", *(f"size_{place}" for place in places)]),
        "accelerate": filled("main/accelerate.c", {}).rstrip() if is_native else f"{INDENT}GGML_UNUSED(minds_nan);",
        "read_sizes": "".join(
            filled("main/read_size.c", {"size": x, "place": at}) for at, x in enumerate(p.sizes.parameters)
        ),
        "sizes": "".join(f", size_{place}" for place in places),
        "most_rank": max(8, *map(len, p.shapes)),
        "ordinary_limit": f"{ORDINARY_LIMIT:g}",
        "whole_numbers": WHOLE_NUMBERS_NAME,
    }
    return filled("main.c", values)
