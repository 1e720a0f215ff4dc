"""Which step is to blame. One that the run lacks is no fault if a step that reads it is right: the port fused it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from ggml_nd.tools.diff import orders
from ggml_nd.tools.diff.matching import Matcher
from ggml_nd.tools.diff.run_file import INPUT, Recorded
from ggml_nd.tools.diff.steps import OpStep, SourceSite
from ggml_nd.traversal import postorder

_LEAST_FOLD = 0.01  # a port that moves a bias or a scale elsewhere changes a result by more than this


class WrongStep(NamedTuple):
    site: SourceSite
    first: OpStep  # the earliest that may be at fault
    shown: OpStep | None  # the first whose wrong result the run holds
    suspects: list[OpStep]  # from the one to the other
    last_right: Recorded | None


class Judge:
    def __init__(self, steps: Sequence[OpStep], matcher: Matcher) -> None:
        self._steps, self._matcher, self._run = steps, matcher, matcher.run
        outputs = [step for step in steps if step.is_output]
        self.absent = [step for step in outputs if self._is_left_out(step, outputs)]
        self._needed = set(postorder([x for x in outputs if x not in self.absent], lambda step: step.parents))
        self._readers = defaultdict[OpStep, list[OpStep]](list)
        self._leads_to_right = set[OpStep]()
        for step in reversed(steps):
            for parent in step.parents:
                self._readers[parent].append(step)
                if step.right or step in self._leads_to_right:
                    self._leads_to_right.add(parent)

    def _is_left_out(self, output: OpStep, outputs: Sequence[OpStep]) -> bool:
        """A port may compute only some of the outputs. It then has no unexplained node of this one's size."""
        if output.right or not any(x.right and x.call == output.call for x in outputs):
            return False
        nodes = self._run.of_size(math.prod(output.shape))[0]
        return all(x.place <= output.after or x.place in self._matcher.claimed or x.op == INPUT for x in nodes)

    def is_contradicted(self, step: OpStep) -> bool:
        return step.found is not None and not step.right and step.found.node.place not in self._matcher.claimed

    def _is_made_good(self, step: OpStep) -> bool:
        """Whether a result that differs is soon followed by a right one, as when a bias is moved to the next layer.

        Further on, rounding may have grown to hide the fault. An exact op's small error is hidden by the next product.
        """
        assert step.found is not None
        error, is_exact = step.found.error, step.rounded_after is None and self._run.tells_types
        near = postorder(
            [step], lambda x: [] if x.right else [y for y in self._readers[x] if y.depth <= step.depth + 1]
        )
        return any(x.right and (not is_exact or error > min(_LEAST_FOLD, x.right.allowed)) for x in near)

    def _is_wrong(self, step: OpStep) -> bool:
        if step.right or step not in self._needed:
            return False
        if step not in self._leads_to_right:
            return True
        return step.reads_input and self.is_contradicted(step) and not self._is_made_good(step)

    def first_wrong(self) -> WrongStep | None:
        wrong = [step for step in self._steps if self._is_wrong(step)]
        if not wrong:
            return None
        contradicted, wrong_set = [step for step in wrong if self.is_contradicted(step)], set(wrong)
        ends = [step for step in wrong if step.is_output and (not contradicted or step.call < contradicted[0].call)]
        shown = None if ends else self._nearest_to_first_node(contradicted)
        end = shown or ends[0]

        def sources(step: OpStep) -> list[OpStep]:
            is_hidden = step not in self._leads_to_right
            return [x for x in step.parents if not x.right and (x in wrong_set or not is_hidden)]

        # Constants, such as masks and rotary tables, are seldom in a run, so one is blamed only where it is read.
        suspects = [x for x in postorder([end], sources) if x.reads_input or x.reads_matrix or x is end]
        suspects.sort(key=lambda step: step.number)
        starts = [step for step in suspects if not set(step.parents) & set(suspects)]
        # Hardly any port fuses a product with weights away, while the steps beside it may well be.
        first = next((step for step in starts if step.is_product and step.reads_matrix), starts[0])
        first = next((step for step in starts if step.reads_input), first) if not first.reads_input else first
        suspects = [step for step in suspects if step.number >= first.number]
        limit = shown.found.node.place if shown and shown.found else self._next_unexplained(first.after)
        last = max((place for place in self._matcher.claimed if place < limit), default=None)
        is_sparse = shown is not None and not self._run.tells_types and limit == (-1 if last is None else last) + 1
        site = self._around(suspects) if is_sparse else first.site
        return WrongStep(site, first, shown, suspects, None if last is None else self._run.nodes[last])

    def _nearest_to_first_node(self, contradicted: Sequence[OpStep]) -> OpStep:
        """Several steps may resemble one node, as a convolution and the batch norm that is folded into it."""
        found = [(step.found, step) for step in contradicted if step.found]
        own = [(x.error, step.number, step) for x, step in found if x.node == found[0][0].node]
        is_clear = min(own)[0] < 0.5 * own[0][0]
        return min(own)[2] if is_clear else own[0][2]

    def _next_unexplained(self, after: int) -> int:
        later = (x.place for x in self._run.nodes[after + 1 :] if x.place not in self._matcher.claimed)
        return next(later, len(self._run.nodes))

    def _around(self, suspects: Sequence[OpStep]) -> SourceSite:
        """The innermost module with all these steps, for a run that holds nothing between them."""
        levels = zip(*(step.site.path.split(".") for step in suspects))
        path = ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
        sites = [*(step.site for step in suspects), *(site for step in self._steps for site in step.result_of)]
        return next((site for site in sites if site.path == path), suspects[0].site)


def is_chosen_layout(output: OpStep, node: Recorded, arrangement: orders.Arrangement) -> bool:
    """Whether an output's other order shows in its shape, as channels that come last do, and so is no mistake."""
    spelling = orders.spelled(arrangement, output.shape, node.shape)
    has_other_shape = [n for n in output.shape if n != 1] != [n for n in node.shape if n != 1]
    return has_other_shape and (output.moved_at is None or (spelling is not None and spelling.moves_whole_axes))
