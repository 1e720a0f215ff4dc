"""Which step is to blame. One that the run lacks is no fault if a step that reads it is right: the port fused it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from ggml_nd.tools.diff.matching import Matcher
from ggml_nd.tools.diff.run_file import INPUT, Recorded
from ggml_nd.tools.diff.steps import OpStep, SourceSite
from ggml_nd.traversal import postorder

_PLAIN_FACTOR = 2  # an error of this many times the allowed one is no rounding
_FEWEST_WITNESSES = 32  # elements
_RECOVERY = 10  # a product shrinks an error of its operand by less, unless it was meant to undo it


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
        """A port may compute only some of the outputs. It then has no step of this one's own, and no spare node."""
        if output.right or not any(x.right and x.call == output.call for x in outputs):
            return False
        shared = postorder([x for x in outputs if x.right], lambda step: step.parents)
        used = {step.right.node for step in shared if step.right}
        own = postorder([output], lambda step: step.parents, shared)
        if any(self.is_contradicted(step) or (step.right and step.right.node not in used) for step in own):
            return False
        size = math.prod(output.shape)
        sizes = {size, size // output.shape[-2]} if len(output.shape) > 2 else {size}  # with its last position alone
        nodes = (node for size in sizes for node in self._run.of_size(size)[0])
        return all(x.place <= output.after or x.place in self._matcher.claimed or x.op == INPUT for x in nodes)

    def is_contradicted(self, step: OpStep) -> bool:
        return step.found is not None and not step.right and step.found.node.place not in self._matcher.claimed

    def _is_made_good(self, step: OpStep) -> bool:
        """Whether a result that differs is soon followed by a right one, as when a bias is moved to the next layer.

        Only steps up to the next product with weights count, as later rounding could hide a real fault. So can that
        product's own rounding: where the difference is plain, the later error must be far smaller.
        """
        assert step.found is not None
        error, is_plain = step.found.error, step.found.error > _PLAIN_FACTOR * step.found.allowed
        near = postorder(
            [step], lambda x: [] if x.right else [y for y in self._readers[x] if y.depth <= step.depth + 1]
        )
        # A slice, a statistic or a few numbers can be right although most of the result is not.
        least = min(step.found.node.size, _FEWEST_WITNESSES)
        witnesses = (x.right for x in near if x.right and not x.is_output and x.right.node.size >= least)
        alike = (x for x in witnesses if x.last_along is None or step.found.last_along is not None)
        return any(not is_plain or _RECOVERY * x.error < error for x in alike)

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

        # Constants, such as masks and rotary tables, are seldom in a run, so only one that differs there is blamed.
        suspects = [
            x
            for x in postorder([end], sources)
            if (x.is_sought and (x.reads_input or self.is_contradicted(x))) or x is end
        ]
        suspects.sort(key=lambda step: step.number)
        later = set(
            postorder(
                [y for x in suspects for y in self._readers[x]], lambda x: self._readers[x] * (x.number < end.number)
            )
        )
        starts = [step for step in suspects if step not in later]
        # Hardly any port fuses a product with weights away, while the steps beside it may well be.
        first = next((step for step in starts if step.is_product and step.reads_matrix), starts[0])
        suspects = [step for step in suspects if step.number >= first.number]
        limit = shown.found.node.place if shown and shown.found else self._next_unexplained(first.after)
        last = max((place for place in self._matcher.claimed if place < limit), default=None)
        is_sparse = (
            shown is not None and not self._run.has_recorded_types and limit == (-1 if last is None else last) + 1
        )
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
