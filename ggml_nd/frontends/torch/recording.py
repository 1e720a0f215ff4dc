"""Runs a module's example calls in PyTorch, and records what each gives and changes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ggml_nd.frontends.torch.arguments import Example, as_numpy, tensors_in
from ggml_nd.frontends.torch.comparing import error_of
from ggml_nd.frontends.torch.noise import FixedNoise
from ggml_nd.frontends.torch.snapshots import Snapshot, left_as_found
from ggml_nd.runtime.memory import Array
from ggml_nd.runtime.program_graph import FORWARD

_SAME = 1e-5  # threads may sum in another order from run to run


class Step(NamedTuple):
    entry: str
    example: Example
    before: Snapshot
    after: Snapshot
    results: list[Array]
    written: dict[int, Array]  # the inputs that the call has written in place, by their places


def method_of(module: Any, entry: str) -> Callable[..., Any]:
    """`forward` is reached through the module's hooks."""
    method: Callable[..., Any] = module if entry == FORWARD else getattr(module, entry)
    return method


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        yield


def step_of(module: Any, entry: str, example: Example, before: Snapshot) -> Step:
    """Makes one call, on a module that is as in `before`."""
    given = example.copy()
    with seeded(), FixedNoise():
        results = [as_numpy(x).copy() for x in tensors_in(method_of(module, entry)(*given.arguments, **given.keywords))]
    pairs = enumerate(zip(given.tensors, example.tensors))
    written = {at: as_numpy(x) for at, (x, old) in pairs if x._version or error_of([as_numpy(x)], [as_numpy(old)])}
    return Step(entry, example, before, Snapshot(module), results, written)


def steps_of(module: Any, calls: Sequence[tuple[str, Example]]) -> list[Step]:
    """Makes the calls in order. The module stays as the last one leaves it."""
    found, snapshot = [], Snapshot(module)
    for entry, example in calls:
        found.append(step_of(module, entry, example, snapshot))
        snapshot = found[-1].after
    return found


def _pairs_to_compare(module: Any, example: Example, other: Example) -> Iterator[tuple[Step, Step]]:
    """Yields pairs of steps whose outcomes must be equal: a call as the first one, and the same call after others."""
    with left_as_found(module):
        first, second, third = steps_of(module, [(FORWARD, inputs) for inputs in (example, other, example)])
    yield first, third
    if first.before.differences(first.after):  # a layer may have calibrated itself on its first input
        with left_as_found(module):
            (alone,) = steps_of(module, [(FORWARD, other)])
        yield alone, second


def is_stateless(module: Any, example: Example) -> bool:
    """Whether `forward` writes no input, and does not depend on earlier calls.

    It may fill a table or record its result, if it always ends the same.
    """
    pairs = []
    for other in (example.perturbed(), example):
        # Errors are ignored: a model may refuse other values, and one with supplied ops need not run in PyTorch at all.
        with contextlib.suppress(Exception):
            pairs = list(_pairs_to_compare(module, example, other))
            break
    return not any(
        a.written or a.after.differences(b.after) or error_of(b.results, a.results) > _SAME for a, b in pairs
    )
