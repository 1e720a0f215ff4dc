"""A model in PyTorch beside a recorded run: its steps, and what the run holds of each."""

from __future__ import annotations

import statistics
from collections.abc import Collection, Sequence

from ggml_nd.frontends.torch.module_paths import blaming
from ggml_nd.frontends.torch.snapshots import left_as_found
from ggml_nd.shapes.dtypes import BY_NAME, F32, DType
from ggml_nd.tools.diff.following import Follower, KeptCall
from ggml_nd.tools.diff.matching import Matcher, rounding_of
from ggml_nd.tools.diff.references import Reference
from ggml_nd.tools.diff.run_file import INPUT, Recorded, RecordedRun
from ggml_nd.tools.diff.steps import OpStep

_GRADES = [BY_NAME[name] for name in ("f32", "f16", "bf16", "q8_0", "q6_k", "q5_0", "q4_0")]


class RunComparison:
    def __init__(self, reference: Reference, run: RecordedRun) -> None:
        self.reference, self.run = reference, run
        self.matcher = Matcher(run, F32 if run.has_recorded_types else self._measured_rounding())
        self.steps = self._followed(self.matcher).steps

    def _followed(self, matcher: Matcher, earlier: Sequence[OpStep] = (), keeps: Collection[int] = ()) -> Follower:
        follower = Follower(self.reference.module, matcher, earlier, keeps)
        with left_as_found(self.reference.module), blaming("the model"):
            for call in self.reference.calls():
                if not keeps or len(follower.steps) <= max(keeps):
                    follower.follow(call.function, call.inputs)
        return follower

    def _measured_rounding(self) -> DType:
        """For a file that does not record its types: the finest type that explains most products' errors."""
        steps = self._followed(Matcher(self.run, _GRADES[-1])).steps
        right = [(step, step.right) for step in steps if step.right and step.right.unit_error]
        products = [found for x, found in right if x.is_product and x.reads_matrix and all(y.right for y in x.parents)]
        own = products or [found for step, found in right if step.depth]
        level = statistics.median_low([found.error / found.unit_error for found in own] or [0])
        return next((dtype for dtype in _GRADES if level <= 2 * rounding_of(dtype)), _GRADES[-1])

    def tensors_of(self, steps: Sequence[OpStep]) -> dict[OpStep, KeptCall]:
        """Runs the model again, since keeping every step's tensors would take too much memory."""
        kept = self._followed(Matcher(self.run), self.steps, {x.number for x in steps}).kept if steps else {}
        return {step: kept[step.number] for step in steps if step.number in kept}

    def unexplained(self, after: Recorded | None) -> list[Recorded]:
        """The later nodes that hold no right result."""
        later = self.run.nodes[after.place + 1 if after else 0 :]
        return [node for node in later if node.place not in self.matcher.claimed and node.op != INPUT]
