"""One run of the checked code, from its parameters to its results."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.tools.check.cpp import calls, expressions, statements
from ggml_nd.tools.check.cpp.block import Block
from ggml_nd.tools.check.cpp.machine import Machine, Outside, RunOutcome, read
from ggml_nd.tools.check.cpp.names import with_default
from ggml_nd.tools.check.cpp.types import stored, type_of
from ggml_nd.tools.check.cpp.values import Cell, Items, Null, Type, Unresolved
from ggml_nd.tools.check.tensors import TracedTensor, WouldAbortError, upstream
from ggml_nd.tools.check.terms import TracedNumber

_HANDLERS = {**expressions.HANDLERS, **statements.HANDLERS, "call_expression": calls.call}


def _enter(m: Machine) -> None:
    block, frame = m.block, m.frame
    frame.position, frame.sees_above = block.statements[-1].end, block.kind == "lines"
    for template in block.function.templates:
        if template.type is None and template.node.parts:
            frame.variables[template.node.parts[0].text] = Cell(Type())
    for parameter in block.function.parameters if block.kind == "function" else ():
        type = type_of(m, parameter)
        value: Any = with_default(m, Unresolved(parameter.word, type), parameter.initial)
        if parameter.is_tensor and parameter.pointers == 2:
            value = Items([Cell(Unresolved(parameter.word))], is_view=True)
        frame.variables[parameter.word] = Cell(value, type)


def _tensors_in(m: Machine, value: Any) -> list[TracedTensor]:
    if isinstance(value, Cell):
        return _tensors_in(m, read(value))
    if isinstance(value, Items):
        return [x for cell in value.cells for x in _tensors_in(m, cell)]
    if isinstance(value, Null):
        raise WouldAbortError("it returns a null pointer")
    is_tensor = isinstance(value, TracedTensor) or (
        isinstance(value, Unresolved) and not (value.type.numeric or value.casts)
    )
    return list(filter(None, [m.tensor(value)])) if is_tensor else []


def _handed_back(m: Machine) -> dict[TracedTensor, str]:
    """What a function leaves in its parameters that refer to the caller's variables."""
    found, untouched = {}, {}
    for parameter in m.block.function.parameters if m.block.kind == "function" else ():
        is_shared = parameter.is_reference and not parameter.is_constant
        if parameter.is_tensor and parameter.pointers + is_shared == 2:
            value = m.top.variables[parameter.word].value
            value = value.cells[0].value if isinstance(value, Items) and len(value.cells) == 1 else value
            if isinstance(value, Unresolved) and value.path == parameter.word:
                untouched[parameter.word] = value
            else:
                found.update(dict.fromkeys(_tensors_in(m, value), parameter.word))
    if untouched and not found:
        found = {
            x: name for name, value in untouched.items() if m.outside.is_input(value) for x in _tensors_in(m, value)
        }
        if not found:
            raise GgmlNdError(f"the function returns no tensor, and does not set {', '.join(untouched)}")
    return found


def _left_over(m: Machine) -> list[TracedTensor]:
    """The tensors that are made and neither used nor dropped, or else the input, which a branch may leave as it is."""
    values = [cell.value for cell in (*m.cells.values(), *m.top.variables.values())]
    dropped = m.dropped - {value for value in values if isinstance(value, TracedTensor)}
    used = set(upstream(source for x in m.named for source in x.sources))
    found = [x for x in m.named if x not in used and x not in dropped and x.op not in ("new", "zeros")]
    if m.block.kind == "lines":
        order = list(dict.fromkeys(filter(None, m.named.values())))  # as the variables were first set
        found.sort(key=lambda x: order.index(m.named[x]) if m.named[x] else len(order))
    inputs = (value for value in values if isinstance(value, Unresolved) and m.outside.is_input(value))
    return found or [x for value in inputs for x in _tensors_in(m, value)][:1]


def _run(m: Machine) -> None:
    _enter(m)
    outcome = m.outcome
    try:
        for statement in m.block.statements:
            m.run(statement)
    except calls.Returned as returned:
        value, outcome.failed_at = returned.args
        if m.block.function.head.pointers and isinstance(value, TracedNumber | Items):
            value = stored(m, value, Type(is_pointer=True))
        outcome.results = _tensors_in(m, value)
    except (statements.Break, statements.Continue):
        pass
    if not outcome.results:
        handed = _handed_back(m)
        outcome.stored, outcome.results = handed or m.named, list(handed) or _left_over(m)
    if not outcome.results:
        raise GgmlNdError("the code gives no tensor")


def run_block(block: Block, outside: Outside, edits: Mapping[int, tuple[int, ...]], outcome: RunOutcome) -> None:
    """Fills in `outcome`, which also tells how far a run came that raised. `edits` changes the n-th permute."""
    m = Machine(block, outside, _HANDLERS, edits, outcome)
    try:
        _run(m)
    except WouldAbortError as error:
        outcome.failure, outcome.failed_at = error, outcome.failed_at or block.statements[-1]
    else:
        outcome.failure = None


def sizes_above(block: Block, outside: Outside) -> dict[str, TracedNumber]:
    """The numbers that the lines read from above or from outside, in the order in which they are defined."""
    m, found = Machine(block, outside, _HANDLERS, {}, RunOutcome()), {}
    _enter(m)
    nodes = (node for statement in block.statements for node in statement.walk())
    words = {node.text: node for node in nodes if node.type == "identifier" and node.text in block.above}
    for name in sorted(words, key=lambda name: block.above[name][-1].position):
        with suppress(GgmlNdError):
            value = m.value(words[name])
            if isinstance(value, TracedNumber) or (
                isinstance(value, Unresolved) and (value.type.numeric or value.casts)
            ):
                found[name] = m.number(value)
    return found
