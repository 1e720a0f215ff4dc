"""What a run does with its outputs. A mistake inside the model shows in the next op, but no op follows an output."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ggml_nd.tools.diff import orders
from ggml_nd.tools.diff.comparison import RunComparison
from ggml_nd.tools.diff.run_file import INPUT, Recorded
from ggml_nd.tools.diff.steps import OpStep

_NEW_WORK = (INPUT, "MUL_MAT", "GET_ROWS", "CPY")  # another graph, another head, or a write to state
_MOST_TRAILING = 8


class MovedOutput(NamedTuple):
    step: OpStep
    shape: tuple[int, ...]  # of the part that the run holds
    node: Recorded
    arrangement: orders.Arrangement | None

    @property
    def is_layout(self) -> bool:
        """Whether the other order shows in the node's shape, as channels that come last do, and so is no mistake."""
        if self.arrangement is None or [n for n in self.shape if n != 1] == [n for n in self.node.shape if n != 1]:
            return False
        spelling = orders.spelled(self.arrangement, self.shape, self.node.shape)
        return self.step.moved_at is None or (spelling is not None and spelling.moves_whole_axes)


def changed_output(comparison: RunComparison) -> tuple[OpStep, Recorded] | None:
    """The last output, if the run ends with a few more ops that only change its values, and the first of those."""
    run, outputs = comparison.run, [(x.right.node, x) for x in comparison.steps if x.is_output and x.right]
    if not outputs:
        return None
    node, step = max(outputs, key=lambda pair: pair[0])
    rest = run.nodes[run.copies_of(node)[-1].place + 1 :]
    is_own_work = all(x.op not in _NEW_WORK and x.place not in comparison.matcher.claimed for x in rest)
    return (
        (step, rest[0])
        if 0 < len(rest) <= _MOST_TRAILING and is_own_work and rest[-1].size == node.size and run.has_recorded_types
        else None
    )


def moved_outputs(comparison: RunComparison) -> Iterator[MovedOutput]:
    """The outputs whose right values no node holds in PyTorch's order. If the run ends with one, that counts."""
    run, holders = comparison.run, {}
    for step in comparison.steps:
        if step.is_output and (found := step.right):
            copies = run.copies_of(found.node)
            copies = copies[-1:] if copies[-1] == run.nodes[-1] else copies
            if found.node not in copies or found.arrangement != orders.plain(found.node.size):
                holders[step] = found, copies
    for step, kept in comparison.tensors_of(list(holders)).items():
        found, copies = holders[step]
        values = kept.expected.held_by(found)
        arrangements = [comparison.matcher.arrangement(values, node, found.error) for node in copies]
        if orders.plain(values.size) not in arrangements:
            yield MovedOutput(step, values.shape, copies[-1], arrangements[-1])
