"""Follows a run with PyTorch, and says in words what is wrong with it."""

from __future__ import annotations

import linecache
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ggml_nd.frontends.torch.arguments import as_numpy
from ggml_nd.frontends.torch.module_paths import blaming
from ggml_nd.frontends.torch.snapshots import left_as_found
from ggml_nd.shapes.dtypes import BY_NAME, F32, DType
from ggml_nd.tools.diff import causes, orders, tables
from ggml_nd.tools.diff.following import Follower, Kept
from ggml_nd.tools.diff.matching import Matcher, relative_error, rounding_of
from ggml_nd.tools.diff.references import Reference
from ggml_nd.tools.diff.run_file import INPUT, Recorded, RecordedRun
from ggml_nd.tools.diff.steps import OpStep, SourceSite
from ggml_nd.tools.diff.variations import Variations
from ggml_nd.tools.diff.verdict import Judge, WrongStep, is_chosen_layout
from ggml_nd.tools.prose import count_of

_GRADES = [BY_NAME[name] for name in ("f32", "f16", "bf16", "q8_0", "q6_k", "q5_0", "q4_0")]
_MOST_VARIED = 4  # suspects


def _is_inside(site: SourceSite, outer: SourceSite) -> bool:
    return not site.path or tables.is_within(site.path, outer.path)


class DiffAnswer(NamedTuple):
    is_right: bool
    lines: list[str]
    chart: str


class Differ:
    def __init__(self, reference: Reference, run: RecordedRun) -> None:
        self._reference, self._run = reference, run
        self._matcher = Matcher(run, F32 if run.tells_types else self._measured_rounding())
        self._steps = self._followed(self._matcher).steps
        self._judge = Judge(self._steps, self._matcher)

    def _followed(self, matcher: Matcher, earlier: Sequence[OpStep] = (), keeps: Collection[int] = ()) -> Follower:
        follower = Follower(self._reference.module, matcher, earlier, keeps)
        with left_as_found(self._reference.module), blaming("the model"):
            for call in self._reference.calls():
                if not keeps or len(follower.steps) <= max(keeps):
                    follower.follow(call.function, call.inputs)
        return follower

    def _measured_rounding(self) -> DType:
        """For a file that does not tell its types: the finest that explains most products' errors."""
        right = [
            (x, x.right)
            for x in self._followed(Matcher(self._run, _GRADES[-1])).steps
            if x.right and x.right.unit_error
        ]
        products = [found for x, found in right if x.is_product and x.reads_matrix and all(y.right for y in x.parents)]
        own = products or [found for x, found in right if x.depth]
        level = np.median([found.error / found.unit_error for found in own] or [0])
        return next((dtype for dtype in _GRADES if level <= 2 * rounding_of(dtype)), _GRADES[-1])

    def _kept(self, steps: Sequence[OpStep]) -> dict[int, Kept]:
        return self._followed(Matcher(self._run), self._steps, {step.number for step in steps}).kept

    def _opening(self, site: SourceSite, step: OpStep, otherwise: str = "") -> list[str]:
        entries = self._reference.entries
        call = f", in call {step.call} ({entries[step.call]})" * (len(entries) > 1)
        code = linecache.getline(site.file, site.line).strip()
        return [
            f"The first wrong module is {site}{otherwise}{call}.",
            *[f"  {site.file}:{site.line}: {code}"] * bool(site.file),
        ]

    def _unexplained(self, after: Recorded | None) -> list[Recorded]:
        later = self._run.nodes[after.place + 1 if after else 0 :]
        return [node for node in later if node.place not in self._matcher.claimed and node.op != INPUT]

    def _size_of_error(self, wrong: WrongStep, kept: Kept) -> list[str]:
        if wrong.shown and (found := wrong.shown.found):
            step, first = wrong.shown, wrong.first
            limit = f", and rounding explains {found.allowed:.1e}" if found.allowed < found.error else ", unevenly"
            where = "" if step.site.path == wrong.site.path else f" in {step.site}"
            size = f"is off by {found.error:.1e} of its size{limit * bool(found.allowed)}"
            lacking = [f"No node holds the result of {first.op}, of shape {first.shape}."] * (step is not first)
            return [*lacking, f"The result of {step.op}{where} {size}. It is {found.node}."]
        first, later = wrong.first, self._unexplained(wrong.last_right)
        line = f"No node holds the result of {first.op}, of shape {first.shape}, or one that follows from it."
        if not later:
            return [f"{line} The run ends before it."]
        same = next((node for node in later if node.size == math.prod(first.shape)), None)
        error = same and relative_error(self._run.values(same), kept.expected.values.ravel())
        return [
            line,
            f"The next of that size is {same}, which is off by {error:.1e}." if same else f"Next comes {later[0]}.",
        ]

    def _by_values(self, wrong: WrongStep, kept: dict[int, Kept]) -> Iterator[str]:
        shown = wrong.shown and wrong.shown.found
        start = wrong.last_right.place + 1 if wrong.last_right else 0
        yield from causes.not_finite(self._run, self._run.nodes[start:])
        if wrong.shown and shown:
            expected = kept[wrong.shown.number].expected
            wanted = (expected if shown.last_along is None else expected.last_along(shown.last_along)).values
            found = self._matcher.values(shown, expected.values.shape)
            yield from causes.fitted(found, wanted, shown.allowed, wrong.shown.op)
            yield from causes.confined(found, wanted, shown.allowed)

    def _operand_orders(self, step: OpStep, kept: Kept) -> Iterator[str]:
        """Where nothing is proved, the order in which the run last holds each operand may show the mistake."""
        for operand, source in zip(kept.arguments.tensors, kept.sources):
            if source and source.right and operand.numel() == source.right.node.size:
                copies = [x for x in self._run.copies_of(source.right.node) if x.place >= source.right.node.place]
                order = self._matcher.arrangement(as_numpy(operand), copies[-1])
                if order != orders.plain(operand.numel()):
                    how = (
                        causes.pattern_of(order, operand.shape, copies[-1].shape)
                        if order
                        else "in no order of its axes"
                    )
                    yield f"The run last holds the operand of shape {tuple(operand.shape)} in {copies[-1]}: {how}"

    def _input_is_missing(self) -> list[str]:
        if any(step.right and step.reads_input for step in self._steps):
            return []
        given = [as_numpy(x) for x in next(iter(self._reference.calls())).inputs.tensors if x.numel()]
        is_held = [any(self._matcher.arrangement(x, node) for node in self._run.of_size(x.size)[0][:8]) for x in given]
        if all(is_held):
            return []
        return [
            f"Nothing before it is right. Was the run made on {self._reference.label}? --sample gives another input."
        ]

    def _fault(self, wrong: WrongStep) -> list[str]:
        varied = list(dict.fromkeys([*wrong.suspects[: _MOST_VARIED - 1], wrong.suspects[-1]]))
        kept, site, otherwise = self._kept(varied), wrong.site, ""
        self._matcher.first_node = max(
            (x.right.node.place + 1 for x in self._steps if x.is_output and x.right and x.call < wrong.first.call),
            default=0,
        )
        proofs = ((x, Variations(x, kept[x.number], self._matcher).proof()) for x in varied if x.number in kept)
        step, proof = next(((x, proof) for x, proof in proofs if proof), (wrong.first, None))
        if proof:
            site = step.moved_at if proof.is_order and step.moved_at else step.site
        elif wrong.shown and wrong.first in wrong.shown.parents and not _is_inside(site, wrong.shown.site):
            otherwise = f", or the next, {wrong.shown.site}"
        last = [f"The last node that is right is {wrong.last_right}."] * bool(wrong.last_right)
        if proof and not self._judge.is_contradicted(step):
            size = [f"The result of {step.op} is off by {proof.error:.1e} of its size. It is {proof.node}."]
        else:
            size = self._size_of_error(wrong, kept[wrong.first.number]) if wrong.first.number in kept else []
        found = [*(proof.lines if proof else []), *self._by_values(wrong, kept)]
        if not found and wrong.first.number in kept and wrong.first is not wrong.shown:
            found = list(self._operand_orders(wrong.first, kept[wrong.first.number]))
        return [*self._opening(site, step, otherwise), "", *size, *last, *found, *self._input_is_missing()]

    def _output_orders(self) -> tuple[OpStep | None, list[str]]:
        """The first output whose right values lie in a wrong order, or else remarks on the outputs' layouts."""
        outputs, notes = [x for x in self._steps if x.is_output and x.right], []
        moved = [
            x
            for x in outputs
            if x.right and (x.right.arrangement != orders.plain(x.right.node.size) or self._ends_run(x.right.node))
        ]
        kept = self._kept(moved) if moved else {}
        for step in moved:
            assert step.right is not None
            expected = kept[step.number].expected
            values = (expected if step.right.last_along is None else expected.last_along(step.right.last_along)).values
            holders = [self._run.nodes[-1]] if self._ends_run(step.right.node) else self._run.copies_of(step.right.node)
            arranged = [(node, self._matcher.arrangement(values, node, step.right.error)) for node in holders]
            if any(order == orders.plain(values.size) for _, order in arranged):
                continue
            node, order = arranged[-1]
            pattern = causes.pattern_of(order, values.shape, node.shape) if order else "no permutation of its axes"
            if order and is_chosen_layout(step, node, order):
                notes.append(f"The output of shape {step.shape} has another layout in {node}: {pattern}")
                continue
            pattern = causes.pattern_of(order, values.shape, values.shape) if order else pattern
            lines = [f"The output has the right values in another order, in {node}:", f"    {pattern}"]
            lines += causes.mending(order, values.shape, values.shape) if order else []
            return step, [*self._opening(step.site, step), "", *lines]
        return None, notes

    def _ends_run(self, node: Recorded) -> bool:
        """Whether the run's last node is a later copy of this one."""
        return node != self._run.nodes[-1] and self._run.nodes[-1] in self._run.copies_of(node)

    def _all_right(self) -> list[str]:
        outputs = [step for step in self._steps if step.is_output and step.right]
        count = len({site.path for step in self._steps if step.right for site in step.result_of})
        calls = f" in {count_of(len(self._reference.entries), 'call')}" * (len(self._reference.entries) > 1)
        total = max(step.total_error for step in outputs)
        lines = [
            f"No module is wrong{calls}. The run holds the results of {count}, and its outputs are off by {total:.1e}."
        ]
        lines += dict.fromkeys(f"The run does not compute the output of shape {x.shape}." for x in self._judge.absent)
        if any(step.right and step.right.last_along is not None for step in outputs):
            lines.append("The run has only the last position of an output.")
        last = max((x.right.node for x in outputs if x.right), key=lambda node: node.place)
        if rest := self._unexplained(last):
            lines.append(f"After the last output, {count_of(len(rest), 'node')} were not compared, from {rest[0]}.")
        return lines

    def answer(self) -> DiffAnswer:
        wrong = self._judge.first_wrong()
        misplaced, about_outputs = self._output_orders()
        blamed: OpStep | None
        if wrong and not (misplaced and misplaced.call < wrong.first.call):
            blamed, lines = wrong.first, self._fault(wrong)
        else:
            blamed, lines = (
                misplaced,
                about_outputs if misplaced else [*self._all_right(), *dict.fromkeys(about_outputs)],
            )
        if not self._run.tells_types:
            lines.append(
                f"The file does not tell its types. Its products are rounded as in {self._matcher.assumed.name}."
            )
        lines += tables.remarks(self._steps)

        def is_shown(step: OpStep) -> bool:
            return bool(step.right) or (
                blamed is not None and step.number >= blamed.number and self._judge.is_contradicted(step)
            )

        entries = self._reference.entries
        for call in [blamed.call] if blamed else sorted({entries.index(entry) for entry in entries}):
            rows = tables.error_table(
                [x for x in self._steps if x.call == call], blamed.site.path if blamed else None, is_shown
            )
            lines += ["", *[f"call {call} ({entries[call]})"] * (len(entries) > 1), *rows] * bool(rows)
        return DiffAnswer(blamed is None, lines, tables.chart(list(filter(is_shown, self._steps)), blamed))
