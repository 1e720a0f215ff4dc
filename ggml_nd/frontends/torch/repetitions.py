"""Runs the example's calls again and in other orders, so that the recording shows more of the state than they do."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ggml_nd.frontends.torch.arguments import Example
from ggml_nd.frontends.torch.entry_examples import EntryExample
from ggml_nd.frontends.torch.module_paths import blaming
from ggml_nd.frontends.torch.recording import CallStep, step_of, steps_of
from ggml_nd.frontends.torch.snapshots import Snapshot

_MOST_WALKS, _WALK_LENGTH = 8, 6
_WORK_OF_WALKS = 50_000_000  # weights times walks; a large model takes fewer
# A way to hide what a model does in place of None is to give it only small values, or values of one sign.
_SCALINGS: Sequence[Callable[[Any], Any]] = (
    lambda x: x,
    lambda x: -x.abs() - 1,
    lambda x: x.abs() + 1,
    lambda x: 100 * x,
)


class Recording(NamedTuple):
    given: list[CallStep]
    repeated: list[CallStep]  # the same calls again, with other values and sizes, as far as the model takes them
    walks: list[
        CallStep
    ]  # series of calls from the start, with other values and in other orders, where the model takes them


def _varied(about: EntryExample, example: Example, turn: int) -> list[Example]:
    """Other inputs for a call, boldest first."""
    is_filled = all(x.numel() for x in example.tensors)
    longer = (about.with_sizes(example, lambda n: n + 1 + turn % 2) if is_filled else example).perturbed()
    scaled = [_SCALINGS[turn % len(_SCALINGS)](x) if x.is_floating_point() else x for x in longer.tensors]
    return [longer.with_tensors(scaled), example.perturbed(), example]


def _attempt(module: Any, entry: str, choices: Sequence[Example], before: Snapshot) -> list[CallStep]:
    """The call on the first of these inputs that the model takes, if it takes any."""
    for example in choices:
        before.restore()
        with contextlib.suppress(Exception):
            return [step_of(module, entry, example, before)]
    return []


def _orders(calls: Sequence[tuple[str, Example]], n_walks: int) -> Iterator[list[tuple[str, Example]]]:
    """Each entry as the first call, and then series that start as the example does, or not, and go on at random."""
    firsts = dict(reversed(calls))
    yield from ([call] for call in firsts.items() if call[0] != calls[0][0])
    generator = random.Random(0)
    for walk in range(n_walks):
        start = list(calls[:_WALK_LENGTH] if walk == 0 else calls[: 2 * (walk < len(_SCALINGS))])
        yield start + generator.choices(list(firsts.items()), k=(_WALK_LENGTH if len(firsts) > 1 else 2) * (walk > 0))


def recorded(module: Any, calls: Sequence[tuple[str, Example]], examples: Mapping[str, EntryExample]) -> Recording:
    with blaming("the model, on its example calls,"):
        given = steps_of(module, calls)
    steps, walks = list(given), list[CallStep]()
    for entry, example in calls:
        steps += _attempt(module, entry, _varied(examples[entry], example, 0), steps[-1].after)
    n_walks = min(_MOST_WALKS, 1 + _WORK_OF_WALKS // (1 + sum(x.numel() for x in module.parameters())))
    for turn, order in enumerate(_orders(calls, n_walks)):
        now = given[0].before
        for entry, example in order:
            walks += (found := _attempt(module, entry, _varied(examples[entry], example, turn), now))
            now = found[0].after if found else now
    return Recording(given, steps[len(given) :], walks)
