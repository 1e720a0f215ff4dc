"""A port's runner: its templates, with what they must know of this model."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

from ggml_nd.calls.faults import FAULTS, GGML_OPS, Fault
from ggml_nd.calls.helpers import ggml_calls
from ggml_nd.calls.marks import WHOLE_NUMBERS_NAME
from ggml_nd.calls.state import RESET, limit_of
from ggml_nd.codegen.model.entries import GRAPH, OUTPUTS, EntryFunctions
from ggml_nd.codegen.model.functions import Functions
from ggml_nd.codegen.model.sizes import ERROR
from ggml_nd.codegen.model.statements import STATE
from ggml_nd.codegen.model.template_files import PRINTER, filled
from ggml_nd.codegen.printer import INDENT
from ggml_nd.codegen.tree import (
    CTX,
    Assignment,
    Declaration,
    Declarator,
    Evaluation,
    If,
    Return,
    Statement,
    called,
    quoted,
    variables_in,
)
from ggml_nd.compiler.ir.intervals import ORDINARY_LIMIT
from ggml_nd.shapes.expressions import (
    Conditional,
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

_CALL = Name("call")
_RUNNER_PARTS = (
    "interface.h",
    "basics.c",
    "model.c",
    "values.c",
    "devices.c",
    "weights.c",
    "profile.c",
    "session.c",
    "graphs.c",
    "calls.c",
    "tokens.c",
)
_RECORDER = Path(__file__).parents[2] / "include" / "ggml_nd" / "record.h"  # a native port has it in ggml_nd.h
_LEAST_RANK = 8
_LONGEST_TEXT = 700  # of the inputs that an error lists, so that the cause after them is not cut off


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
    nodes = ggml_calls(p.nodes)
    possible = (fault for fault in FAULTS if p.about.target in ("any", fault.backend.lower()))
    return [_fault_test(fault) for fault in possible if any(map(fault.may_meet, nodes))]


def _for_each_entry(p: Functions, statements: Callable[[EntryFunctions], list[Statement]]) -> str:
    """The statements of the call's entry. The last entry needs no test, so that a function that returns always does."""
    found = statements(p.entries[-1])
    for place, entry in reversed(list(enumerate(p.entries[:-1]))):
        found = [If(Infix(Member(_CALL, "entry"), "==", Token(place)), statements(entry), found)]
    return PRINTER.text(found, INDENT)


def _passed(p: Functions, entry: EntryFunctions) -> list[Expression]:
    sizes = (Subscript(Member(_CALL, "sizes"), Token(at)) for at in range(len(entry.sizes.parameters)))
    return [*[STATE] * bool(p.about.state), Member(_CALL, "inputs"), *sizes]


def _true_shape(entry: EntryFunctions) -> list[Statement]:
    cases: list[Statement] = []
    for place, shape in enumerate(entry.shapes):
        sizes = [
            Assignment(Subscript(Name("shape"), Token(axis)), entry.sizes.spelled(n)) for axis, n in enumerate(shape)
        ]
        cases.append(If(Infix(Name("which"), "==", Token(place)), [*sizes, Return(Token(len(shape)))]))
    statements = entry.sizes.before(cases)
    given = (Declarator(x, Subscript(Member(_CALL, "sizes"), Token(at))) for at, x in enumerate(entry.sizes.parameters))
    return [Declaration("const int64_t", [x for x in given if x.name in variables_in(statements)]), *statements]


def _truth(value: object) -> Token:
    return Token(str(bool(value)).lower())


def _entry_row(entry: EntryFunctions) -> Expression:
    about, demands = entry.about, []
    for place in range(max(len(about.inputs), 1)):  # C allows no empty initializer
        ends = (about.inputs and entry.input_range(place)) or ("INT32_MIN", "INT32_MAX")
        truths = (place in about.finite_inputs, place in about.transition.written)
        demands.append(Initializer((*map(_truth, truths), *map(Token, ends))))
    counts = map(Token, (len(about.inputs), len(entry.sizes.parameters), about.n_outputs))
    texts = map(quoted, (about.name, "; ".join(entry.input_texts)[:_LONGEST_TEXT]))
    return Initializer((*texts, *counts, _truth(about.transition.is_divisible), Initializer(tuple(demands))))


def common_values(p: Functions) -> dict[str, object]:
    names = ", ".join(entry.about.name for entry in p.entries if entry.about.name != RESET)
    return {"name": p.name, "NAME": p.name.upper(), "entry_names": quoted(names).text()}


def runner_header(p: Functions, version: int) -> str:
    state, is_native, most = p.about.state, p.about.is_native, Name("most")
    lengths = [Member(STATE, name) for name in (state.cached if state else ())]
    room = (called("ROOM", Name(limit_of(name)), Name(name)) for name in (state.limited if state else ()))

    def graph_size(entry: EntryFunctions) -> list[Statement]:
        return [
            Return(
                called(f"{entry.prefix}_graph_size", *_passed(p, entry)) if entry.n_loops else Token(entry.fixed_size)
            )
        ]

    def build(entry: EntryFunctions) -> list[Statement]:
        arguments = (CTX, *[GRAPH] * bool(state), Name("model"), *_passed(p, entry), OUTPUTS)
        return [Evaluation(called(f"{entry.prefix}_build", *arguments))]

    values = common_values(p) | {
        "version": version,
        "target": "" if p.about.target == "any" else p.about.target,
        "includes": '#include "ggml_nd.h"\n' * is_native,
        "is_native": int(is_native),
        "trusts_state": _truth(state and not all(x.may_be_nan for x in state.tensors)).text(),
        "stand_in": "" if state else filled("runner/stand_in.c", common_values(p)),
        "no_rewind": quoted(state.no_rewind if state else "it has no cache").text(),
        "most_rank": max(_LEAST_RANK, *(len(shape) for entry in p.entries for shape in entry.shapes), 0),
        "most_inputs": max(1, *(len(x.about.inputs) + len(x.sizes.parameters) for x in p.entries)),
        "most_outputs": max(1, *(x.about.n_outputs for x in p.entries)),
        "entries": PRINTER.rows(map(_entry_row, p.entries), INDENT),
        "check": _for_each_entry(p, lambda x: [Return(called(f"{x.prefix}_check", *_passed(p, x), ERROR))]),
        "graph_size": _for_each_entry(p, graph_size),
        "build": _for_each_entry(p, build),
        "advance": _for_each_entry(
            p, lambda x: [Evaluation(called(f"{x.prefix}_advance", *_passed(p, x)))] * bool(state)
        ),
        "true_shape": _for_each_entry(p, _true_shape),
        "filled": PRINTER.text((Assignment(most, Conditional(Infix(x, ">", most), x, most)) for x in lengths), INDENT),
        "room": PRINTER.text(map(Evaluation, room), INDENT),
        "faults": PRINTER.text(_faults(p), INDENT),
        "accelerate": filled("runner/accelerate.c", common_values(p) | {"whole_numbers": WHOLE_NUMBERS_NAME})
        * is_native,
        "recorder": "" if is_native else _RECORDER.read_text(encoding="utf-8"),
        "ordinary_limit": f"{ORDINARY_LIMIT:g}",
        "whole_numbers": WHOLE_NUMBERS_NAME,
    }
    return "\n".join(filled(f"runner/{part}", values) for part in _RUNNER_PARTS)
