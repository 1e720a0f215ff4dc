"""Runs the example's calls again and in other orders, so that the recording shows more of the state than they do."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ggml_nd.frontends.torch.arguments import Example
from ggml_nd.frontends.torch.entry_examples import EntryExample
from ggml_nd.frontends.torch.module_paths import blaming
from ggml_nd.frontends.torch.recording import Step, step_of, steps_of
from ggml_nd.frontends.torch.state_forms import value_in


class Recording(NamedTuple):
    given: list[Step]
    repeated: list[Step]  # the same calls again, with other values and sizes, as far as the model takes them
    first: list[Step]  # from the start: the calls with other values, and each entry as the first call, where that works


def recorded(module: Any, calls: Sequence[tuple[str, Example]], examples: Mapping[str, EntryExample]) -> Recording:
    with blaming("the model, on its example calls,"):
        given = steps_of(module, calls)
    steps, first = list(given), list[Step]()

    def attempt(entry: str, choices: Sequence[Example], after: Any) -> list[Step]:
        for example in choices:
            after.restore()
            with contextlib.suppress(Exception):
                return [step_of(module, entry, example, after)]
        return []

    def varied(entry: str, example: Example) -> list[Example]:
        is_filled = all(x.numel() for x in example.tensors)
        longer = examples[entry].with_sizes(example, lambda n: n + 1) if is_filled else example
        return [longer.perturbed(), example.perturbed(), example]

    for entry, example in calls:
        steps += attempt(entry, varied(entry, example), steps[-1].after)
    if any(value_in(step.before, path) is None for step in given for path in step.changed):
        for entry, example in calls:  # zeros or repeated values in an example could hide what is done in place of None
            first += attempt(entry, varied(entry, example), first[-1].after if first else given[0].before)
    for entry in (entry for entry in examples if entry != calls[0][0]):
        first += attempt(entry, varied(entry, examples[entry].like), given[0].before)
    return Recording(given, steps[len(given) :], first)
