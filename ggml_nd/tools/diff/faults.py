"""Says in words where a run goes wrong, by how much, and why."""

from __future__ import annotations

import linecache
import math
from collections.abc import Iterator

from ggml_nd.frontends.torch.arguments import as_numpy
from ggml_nd.tools.diff import causes, orders
from ggml_nd.tools.diff.comparison import RunComparison
from ggml_nd.tools.diff.matching import relative_error
from ggml_nd.tools.diff.outputs import MovedOutput
from ggml_nd.tools.diff.run_file import Recorded
from ggml_nd.tools.diff.steps import NodeMatch, OpStep, SourceSite, is_within
from ggml_nd.tools.diff.variations import Variations
from ggml_nd.tools.diff.verdict import WrongStep

_MOST_VARIED = 4  # suspects


def _opening(comparison: RunComparison, site: SourceSite, call: int, otherwise: str = "") -> Iterator[str]:
    entries = comparison.reference.entries
    when = f", in call {call} ({entries[call]})" if len(entries) > 1 else ""
    yield f"The first wrong module is {site}{otherwise}{when}."
    if site.file:
        yield f"  {site.file}:{site.line}: {linecache.getline(site.file, site.line).strip()}"
    yield ""


def misplaced_output(comparison: RunComparison, output: MovedOutput) -> Iterator[str]:
    yield from _opening(comparison, output.step.site, output.step.call)
    yield f"The output has the right values in another order, in {output.node}:"
    if output.arrangement is None:
        yield "    It is no permutation of axes: it may be rolled, flipped or joined in another order."
    else:
        yield f"    {causes.pattern_of(output.arrangement, output.shape, output.shape)}"
        yield from causes.mending(output.arrangement, output.shape, output.shape)


def extra_ops(comparison: RunComparison, output: OpStep, node: Recorded) -> Iterator[str]:
    yield from _opening(comparison, SourceSite("", type(comparison.reference.module).__name__, "", 0), output.call)
    assert output.right is not None
    yield f"The output is right in {output.right.node}, but the run goes on to change it, from {node}."


def _against_rounding(found: NodeMatch) -> str:
    if found.allowed >= found.error:
        return ". Rounding explains that overall, but not in every row or channel"
    return f", and rounding explains {found.allowed:.1e}" if found.allowed else ""


class FaultReport:
    def __init__(self, comparison: RunComparison, wrong: WrongStep) -> None:
        self._comparison, self._wrong, self._run, self._matcher = comparison, wrong, comparison.run, comparison.matcher
        self._kept = comparison.tensors_of([*wrong.suspects[: _MOST_VARIED - 1], wrong.suspects[-1]])

    def _size_of_error(self) -> Iterator[str]:
        first, shown = self._wrong.first, self._wrong.shown
        if first is not shown:
            yield f"No node holds the result of {first.op}, of shape {first.shape}."
        if shown and (found := shown.found):
            what = shown.op if shown.site.path == self._wrong.site.path else f"{shown.op} in {shown.site}"
            size = f"{found.error:.1e} of its size{_against_rounding(found)}"
            yield f"The result of {what} is off by {size}. It is {found.node}."
            return
        later = self._comparison.unexplained(self._wrong.last_right)
        same = next((node for node in later if node.size == math.prod(first.shape)), None)
        if same and first in self._kept:
            error = relative_error(self._run.values(same), self._kept[first].expected.values.ravel())
            yield f"The next of that size is {same}, which is off by {error:.1e}."
        else:
            yield f"Next comes {later[0]}." if later else "The run ends before it."

    def _by_values(self) -> Iterator[str]:
        shown, last = self._wrong.shown, self._wrong.last_right
        # A port may make NaN on purpose and drop it, so NaN counts only if it reaches the wrong node or the end.
        ends = [self._run.nodes[-1], *([shown.found.node] if shown and shown.found else [])]
        is_spreading = any(node.size and not self._run.values(node).max() < math.inf for node in ends)
        nodes = self._run.nodes[last.place + 1 if last else 0 : None if is_spreading else ends[-1].place + 1]
        yield from causes.out_of_range(self._run, nodes, is_spreading)
        if shown and (found := shown.found):
            expected = self._kept[shown].expected
            values, wanted = self._matcher.values(found, expected.values.shape), expected.held_by(found)
            yield from causes.factor_or_offset(values, wanted, found.allowed, shown)
            yield from causes.confined(values, wanted, found.allowed)

    def _operand_orders(self) -> Iterator[str]:
        """Where nothing is proved, the order in which the run last holds each operand may show the mistake."""
        if (kept := self._kept.get(self._wrong.first)) is None or self._wrong.first is self._wrong.shown:
            return
        for operand, source in zip(kept.arguments.tensors, kept.sources):
            if source and source.right and operand.numel() == source.right.node.size:
                last = self._run.copies_of(source.right.node)[-1]
                if (order := self._matcher.arrangement(as_numpy(operand), last)) != orders.plain(last.size):
                    how = causes.pattern_of(order, operand.shape, last.shape) if order else "no permutation of its axes"
                    yield f"The run last holds the operand of shape {tuple(operand.shape)} in {last}: {how}"

    def _may_have_other_input(self) -> bool:
        if any(step.right and step.reads_input for step in self._comparison.steps):
            return False
        given = (as_numpy(x) for x in next(self._comparison.reference.calls()).inputs.tensors if x.numel())
        return not all(any(self._matcher.arrangement(x, y) for y in self._run.of_size(x.size)[0][:8]) for x in given)

    def lines(self) -> Iterator[str]:
        wrong, otherwise = self._wrong, ""
        self._matcher.start_call(step for step in self._comparison.steps if step.call < wrong.first.call)
        proofs = ((step, Variations(step, kept, self._matcher).proof()) for step, kept in self._kept.items())
        step: OpStep
        step, proof = next(((step, proof) for step, proof in proofs if proof), (wrong.first, None))
        site = wrong.site if not proof else step.moved_at if proof.is_order and step.moved_at else step.site
        is_next = wrong.shown is not None and wrong.first in wrong.shown.parents
        if wrong.shown and is_next and not proof and site.path and not is_within(site.path, wrong.shown.site.path):
            otherwise = f", or the next, {wrong.shown.site}"
        yield from _opening(self._comparison, site, step.call, otherwise)
        if proof and step is not wrong.shown:
            yield f"The result of {step.op} is off by {proof.error:.1e} of its size. It is {proof.node}."
        else:
            yield from self._size_of_error()
        if wrong.last_right:
            yield f"The last node that is right is {wrong.last_right}."
        yield from [*(proof.lines if proof else []), *self._by_values()] or self._operand_orders()
        if self._may_have_other_input():
            label = self._comparison.reference.label
            yield f"Nothing before it is right. Was the run made on {label}? --sample gives another input."
