"""The whole answer of `diff`: the verdict, remarks, and the error through the model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ggml_nd.errors import GgmlNdError
from ggml_nd.tools.diff import causes, faults, tables
from ggml_nd.tools.diff.chart import chart
from ggml_nd.tools.diff.comparison import RunComparison
from ggml_nd.tools.diff.outputs import MovedOutput, changed_output, moved_outputs
from ggml_nd.tools.diff.steps import OpStep
from ggml_nd.tools.diff.verdict import Judge
from ggml_nd.tools.prose import count_of


class DiffAnswer(NamedTuple):
    is_right: bool
    lines: list[str]
    chart: str


def _all_right(comparison: RunComparison, judge: Judge, moved: Sequence[MovedOutput]) -> Iterator[str]:
    outputs = [(step, step.right) for step in comparison.steps if step.is_output and step.right]
    modules = count_of(len({x.path for step in comparison.steps if step.right for x in step.result_of}), "module")
    count, total = len(comparison.reference.entries), max(step.total_error for step, _ in outputs)
    calls = f" in {count} calls" if count > 1 else ""
    error = f", and its outputs are off by {total:.1e}" if total else ""
    yield f"No module is wrong{calls}. The run holds the results of {modules}{error}."
    if rest := comparison.unexplained(max(found.node for _, found in outputs)):
        yield f"Not compared: {count_of(len(rest), 'node')} after the last output, starting at {rest[0]}."
    yield from (f"The run does not compute the output of shape {step.shape}." for step in judge.absent)
    if any(found.last_along is not None for _, found in outputs):
        yield "The run has only the last position of an output."
    for _, shape, node, arrangement in moved:
        pattern = causes.pattern_of(arrangement or (), shape, node.shape)
        yield f"The output of shape {shape} has another layout, {pattern}"


def answer(comparison: RunComparison) -> DiffAnswer:
    steps, entries = comparison.steps, comparison.reference.entries
    if not any(step.is_output for step in steps):
        raise GgmlNdError("none of the calls gives an output, so there is nothing to compare; add one that does")
    judge, moved = Judge(steps, comparison.matcher), list(moved_outputs(comparison))
    wrong, misplaced = judge.first_wrong(), next((output for output in moved if not output.is_layout), None)
    blamed: OpStep | None
    if misplaced and (not wrong or misplaced.step.call < wrong.first.call):
        blamed, lines = misplaced.step, list(faults.misplaced_output(comparison, misplaced))
    elif wrong:
        blamed, lines = wrong.first, list(faults.FaultReport(comparison, wrong).lines())
    elif changed := changed_output(comparison):
        blamed, lines = changed[0], list(faults.extra_ops(comparison, *changed))
    else:
        blamed, lines = None, list(dict.fromkeys(_all_right(comparison, judge, moved)))
    if not comparison.run.has_recorded_types:
        estimate = comparison.matcher.assumed.name
        lines.append(
            f"The file does not record its weights' types, so they were estimated from the errors: {estimate}."
        )
    lines += tables.remarks(steps)
    first_wrong = blamed.number if blamed else len(steps)
    shown = [step for step in steps if step.right or (step.number >= first_wrong and judge.is_contradicted(step))]
    for call in [blamed.call] if blamed else sorted({entries.index(entry) for entry in entries}):
        if rows := tables.error_table([x for x in shown if x.call == call], blamed.site.path if blamed else None):
            lines += ["", f"call {call} ({entries[call]})", *rows] if len(entries) > 1 else ["", *rows]
    return DiffAnswer(blamed is None, lines, chart(shown, blamed))
