"""Explains Python that computes, or that has several tensors."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ggml_nd.calls.call_list import CallList
from ggml_nd.calls.node import CHECKED_INDEX, Node, in_order
from ggml_nd.codegen.names import identifier
from ggml_nd.compiler.ir.value import Value, needed
from ggml_nd.compiler.pipeline import lowered
from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.source.move_requests import granted_wishes, notes_of, ordered_names, passed_names, title_of
from ggml_nd.frontends.source.paths import Case
from ggml_nd.frontends.source.recording import Recorder, finished, tensors_in
from ggml_nd.frontends.source.values import known
from ggml_nd.planner.options import Options
from ggml_nd.runtime import library
from ggml_nd.runtime.devices import Backend
from ggml_nd.runtime.flat_function import function_of
from ggml_nd.shapes.conditions import Assumptions, joined
from ggml_nd.shapes.dtypes import dtype_of
from ggml_nd.tensor import Context
from ggml_nd.tools.explain import purposes
from ggml_nd.tools.explain.plans import ExplainedWay, ExplainTask
from ggml_nd.tools.oracles.comparison import MismatchError
from ggml_nd.tools.oracles.computed import Computation, prove_computed
from ggml_nd.tools.prose import table

_MOST_STAGES = 48
_WIDEST = 100


def recorders(job: ExplainTask) -> Callable[[], Recorder]:
    dtype = "bool" if job.spec.dtype.lower() == "bool" else dtype_of(job.spec.dtype).name
    return lambda: Recorder(Context(), dtype)


def _options(job: ExplainTask) -> Options:
    for flag, is_given in (("view", job.options.view), ("tune", job.tune), ("ggml", job.options.ggml)):
        if is_given:
            raise GgmlNdError(f"--{flag} is for lines that only move one tensor, and these do more")
    if job.format == "python":
        raise GgmlNdError("--format python is for lines that only move one tensor; print these as C")
    return replace(job.options, folds_constants=False, is_flat=True, is_printed=True)


def _text(node: ast.AST | None, has_lines: bool) -> str:
    """Of one call, whose operands have their own lines."""
    text = ast.unparse(node).splitlines()[0] if node else "a call"
    if len(text) > _WIDEST:
        text = f"{text[: _WIDEST // 2]} ... {text[-_WIDEST // 2 :]}"
    return f"{text}   (line {getattr(node, 'lineno', 0)})" if node and has_lines else text


def _purposes(
    case: Case, program: CallList, inputs: Sequence[Value], assumptions: Assumptions, options: Options
) -> dict[Node, str]:
    """Passes mix calls up. So the lines are lowered up to each call, and a node is for the first call that needs it."""
    recorder, keys = case.state.tensors.engine, dict[Any, int]()
    assert isinstance(recorder, Recorder)

    def keyed(leaves: Sequence[Node], outputs: Sequence[Node]) -> dict[Node, int]:
        found = {node: -place for place, node in enumerate(leaves, 1)}
        for node in in_order(outputs, found):
            key = (node.op, repr(node.args), node.ne, *map(found.get, node.sources))
            found[node] = keys.setdefault(key, len(keys))
        return found

    used = set(needed(result.tensor._value for result in case.results))
    steps = [done for done in recorder.steps if done.step.family != "move"]
    stages = [(done.step.node, [x for x in tensors_in(done.result) if x._value in used]) for done in steps]
    stages = [(node, tensors) for node, tensors in stages if tensors]
    stride, texts = -(-len(stages) // _MOST_STAGES) or 1, dict[int, tuple[int, str]]()
    for start in range(0, len(stages), stride):
        group = stages[start : start + stride]
        model = lowered(inputs, finished([x for _, tensors in group for x in tensors], assumptions), options)
        text = _text(group[-1][0], not case.state.selection.is_pasted) + " and calls before it" * (len(group) > 1)
        for key in keyed([port.node for port in model.root.routine.inputs], model.outputs).values():
            texts.setdefault(key, (start, text))
    last = (len(stages), "the result, which is contiguous")
    found = {node: texts.get(key, last) for node, key in keyed(program.inputs, program.outputs).items()}
    return {node: found[node][1] for node in sorted(found, key=found.__getitem__)}


def _proof(job: ExplainTask, computation: Computation, case: Case) -> str:
    try:
        backend = Backend(library.default(), job.device or "cpu", 1)
        return prove_computed(computation, backend, case.state.decisions.held)
    except GgmlNdError as error:
        if isinstance(error, MismatchError) or job.device is not None:
            raise
        return f"not checked, as nothing could be compared: {error}"


def _input_names(case: Case, cases: Sequence[Case]) -> list[str]:
    """The same on every way. Where two are called `weight`, each gets its whole path."""
    every, taken = [x for other in cases for x in other.inputs], set[str]()
    is_shared = {x.name: any(other.name == x.name and other.text != x.text for other in every) for x in case.inputs}
    texts = (x.text.removeprefix("self.") if is_shared[x.name] else x.name for x in case.inputs)
    return [identifier(re.sub(r"\W+", "_", text).strip("_") or "x", taken) for text in texts]


def computing(job: ExplainTask, case: Case, cases: Sequence[Case]) -> ExplainedWay:
    recorder, options, unknowns = case.state.tensors.engine, _options(job), case.state.unknowns
    assert isinstance(recorder, Recorder)
    inputs = [known(unknown).start for unknown in case.inputs]
    leaves, outputs = [x._value for x in inputs], [result.tensor for result in case.results]
    with case.state.located(case.last):
        assumptions = Assumptions(joined(recorder.facts, unknowns.assumptions.facts))
        function = function_of(leaves, values := finished(outputs, assumptions), options, job.name)[0]
    function = replace(function, input_names=_input_names(case, cases))
    names = ordered_names(case, function.program.names)
    conditions = dict.fromkeys([*function.program.conditions, *granted_wishes(case, names)])
    program = replace(function.program, names=names, conditions=tuple(conditions), passed=passed_names(case, names))

    notes = notes_of(case)
    masks = [name for name, x in zip(function.input_names, inputs) if x._kind.is_bool]
    notes += [f"{name} is a mask of 0 and 1" for name in masks]
    if any(node.note == CHECKED_INDEX for node in program.nodes):
        notes.append("indices must be in range: ggml aborts on others, or reads past the tensor")
    notes += function.demands
    tensors = purposes.tensors_of(program, function.input_names, [value.shape for value in values])
    title = [title_of(case), *(f"{name}: {dtype} {shape}" for name, dtype, shape, _ in tensors), *notes]

    proof = _proof(job, Computation(recorder, inputs, outputs, program, unknowns.names), case)
    sections = []
    if job.format == "text":
        found = _purposes(case, program, leaves, assumptions, options)
        shapes = table([["", "", "PyTorch: outermost first", "ggml: innermost first"], *tensors])
        sections = [purposes.picture(program, found, job.options.target.name), shapes]
    function = replace(function, program=program, title="\n".join(title))
    return ExplainedWay(
        function, [purposes.verdict(program), proof], proof, sections, notes, purposes.warnings_of(program)
    )
