"""A port with entries against its model, over the example's calls and many more."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ggml_nd.calls.state import RESET, REWIND, limit_of
from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.arguments import Example, as_numpy
from ggml_nd.frontends.torch.comparing import error_of
from ggml_nd.frontends.torch.noise import with_noise
from ggml_nd.frontends.torch.programs import TracedProgram
from ggml_nd.frontends.torch.recording import step_of
from ggml_nd.frontends.torch.size_search import LONGEST_TRIED, fits
from ggml_nd.frontends.torch.snapshots import Snapshot, left_as_found
from ggml_nd.runtime.memory import Array
from ggml_nd.runtime.replays import ExampleCall, as_list
from ggml_nd.runtime.runner import Runner
from ggml_nd.runtime.saved_port import Port
from ggml_nd.runtime.session import Session
from ggml_nd.shapes.size import names_in
from ggml_nd.tools.port.checking import Difference, compared_c, require_right, set_tolerances
from ggml_nd.tools.port.executable import listed_calls, numbered_tensors
from ggml_nd.weights.streaming import Pending

_PAST_PADDING = 260  # caches are often padded to multiples of 256
_ROOM_LEFT = 4  # for the calls after the long one


class _Expected(NamedTuple):
    call: ExampleCall
    results: list[Array]  # PyTorch's, and then the inputs that the call writes
    label: str


class _Script:
    """Makes calls in PyTorch and lists them. A call that the port or the model does not take is left out."""

    def __init__(self, module: Any, program: TracedProgram, port: Port) -> None:
        self._module, self._program, self._port = module, program, port
        self._state, self._form = program.entries.state, next(iter(program.traced.values())).form
        self.calls: list[_Expected] = []
        self.capacity = program.entries.capacity
        with left_as_found(module) as self._now:
            start = self._now
            self._given("the example's calls")
            for entry in (entry for entry in program.traced if self._grows(entry)):
                self._extend(entry)
            for entry in (name for name, x in program.traced.items() if x.about.declared and not self._grows(name)):
                for change in (lambda _: 1, lambda n: n + 1 + n // 8):
                    self._attempt(entry, change, "other sizes")
                    for other in (other for other in program.traced if other != entry):
                        self._attempt(other, lambda n: n, "other sizes")
            self._go_back(start, ExampleCall(RESET, []))
            self._given("the calls after reset")

    @property
    def _filled(self) -> int:
        return max((self._form.lengths_in(self._now)[name] for name in self._state.cached), default=0)

    def _grows(self, entry: str) -> bool:
        changes = self._program.entries.named(entry).transition.lengths
        return any(name in names_in([changes.get(name, 0)]) for name in self._state.cached)

    def _call(self, entry: str, example: Example, label: str) -> None:
        step, arrays = step_of(self._module, entry, example, self._now), list(map(as_numpy, example.tensors))
        written = [step.written.get(place, arrays[place]) for place in self._program.traced[entry].written]
        arrays = with_noise(self._program.entries.named(entry), arrays, self._form.lengths_in(self._now))
        self.calls.append(_Expected(ExampleCall(entry, arrays), [*step.results, *written], label))
        self._now = step.after
        self.capacity = max(self.capacity, self._filled)

    def _given(self, label: str) -> None:
        for step in self._program.recording.given:
            self._call(step.entry, step.example, label)

    def _fits(self, entry: str, change: Any) -> bool:
        about = self._program.traced[entry].about
        sizes = dict.fromkeys(self._state.sizes, 2 * LONGEST_TRIED + self.capacity) | self._form.lengths_in(self._now)
        sizes |= {limit_of(name): 1 << 20 for name in self._state.limited}
        sizes |= {str(n): change(about.like.tensors[at].shape[axis]) for (at, axis), n in about.declared.items()}
        is_set = self._program.traced[entry].needs.isdisjoint(self._form.unset_in(self._now))
        return is_set and fits(self._port.files.conditions[entry], sizes)

    def _attempt(self, entry: str, change: Any, label: str) -> None:
        about = self._program.traced[entry].about
        with contextlib.suppress(Exception):
            if self._fits(entry, change):
                return self._call(entry, about.with_sizes(about.like, change).perturbed(), label)
        self._now.restore()

    def _go_back(self, snapshot: Snapshot, call: ExampleCall) -> None:
        snapshot.restore()
        self._now = snapshot
        self.calls.append(_Expected(call, [], ""))

    def _extend(self, entry: str) -> None:
        """Feeds one step and several, goes past any window and past 256, and rewinds."""
        hints = self._program.entries.graphs[0].origin.numbers.values()
        windows = (int(n) for own in hints for name, n in own.items() if "window" in name or "chunk" in name)
        goal = max([_PAST_PADDING, *(n + _ROOM_LEFT for n in windows if n <= LONGEST_TRIED)])
        for size in (1, 3):
            self._attempt(entry, lambda _, n=size: n, "one step and several")
        before, length = self._now, self._filled
        counts = (n for n in range(goal - length, 0, -1) if self._fits(entry, lambda _, n=n: n + _ROOM_LEFT))
        count = next(counts, 1)
        for size in (count, 1, 2):
            self._attempt(entry, lambda _, n=size: n, "a long past")
        if not self._state.no_rewind:
            self._go_back(before, ExampleCall(REWIND, [np.array([length], "i4")]))
            for size in (2, 1):
                self._attempt(entry, lambda _, n=size: n, "the calls after rewind")


class CallCheck:
    """As `Check`, for a program with entries."""

    def __init__(self, port: Port, program: TracedProgram, module: Any, gives_logits: bool = False) -> None:
        self._port, self._program, self._module, self._gives_logits = port, program, module, gives_logits
        self._n_given = len(program.recording.given)

    def _run(self, runners: Mapping[str, Runner], is_narrowed: bool, calls: Sequence[_Expected]) -> list[list[Array]]:
        entries, types = self._port.entries, self._port.state_types if is_narrowed else None
        session = Session(
            entries.space, entries.graphs, entries.state, lambda x, _: runners[x.name], self._capacity, types
        )
        found = []
        for (entry, given), _, label in calls:
            arrays = [array.copy() for array in given]
            try:
                results = getattr(session, entry)(*([int(arrays[0][0])] if entry == REWIND else arrays))
            except GgmlNdError as error:
                raise Difference(f"In {label}, {entry} refuses what PyTorch takes: {error}") from None
            written = self._program.traced[entry].written if entry in self._program.traced else ()
            found.append([*as_list(results), *(arrays[place] for place in written)])
        return found

    def _lost(self, found: Sequence[Array], wanted: Sequence[Array]) -> float:
        """The error that the stored weights are judged by. A shift of all logits alike changes no probability."""
        if self._gives_logits and all(np.isfinite(x).all() for x in wanted):
            found = [a - (a - b).mean(-1, keepdims=True) for a, b in zip(found, wanted)]
        return error_of(found, wanted)

    def of_graph(self) -> Iterator[str]:
        port, script = self._port, _Script(self._module, self._program, self._port)
        self._calls, self._capacity = script.calls, script.capacity
        exact = self._run(port.runners(is_narrowed=False), False, script.calls)
        self._found = exact if port.is_exact else self._run(port.runners(is_narrowed=True), True, script.calls)
        errors = [(error_of(a, x.results), error_of(b, x.results)) for a, b, x in zip(exact, self._found, script.calls)]
        for label in filter(None, dict.fromkeys(x.label for x in script.calls)):
            own = [(error, x.call.entry) for error, x in zip(errors, script.calls) if x.label == label]
            length = f", up to {script.capacity}" * (label == "a long past")
            yield f"error in {label}{length}: {max(error[1] for error, _ in own):.1e} of the largest output"
            traced = self._program.traced[max(own)[1]]
            stored = max(
                self._lost(found, x.results) for found, x in zip(self._found, script.calls) if x.label == label
            )
            require_right(port, traced.imported, traced.example, max(own)[0][0], stored)

        def rounding_error() -> float:
            rounded = self._run(port.runners(is_narrowed=True, is_rounded=True), True, script.calls[: self._n_given])
            return max(map(error_of, rounded, self._found))

        yield from set_tolerances(port, max(x for x, _ in errors), max(x for _, x in errors), rounding_error)

    def require_exact(self, entry: str, inputs: Example, error: float) -> None:
        traced = self._program.traced[entry]
        require_right(self._port, traced.imported, traced.example, error, 0.0)

    def of_c(self, folder: Path) -> Iterator[str]:
        return compared_c(self._port, folder, lambda built: built.on_calls([x.call for x in self._calls]), self._found)

    def sample(self) -> tuple[dict[str, Any], list[Pending]]:
        keys, tensors = listed_calls(self._program.entries.examples)
        steps = enumerate(self._program.recording.given)
        return keys, [*tensors, *(x for at, step in steps for x in numbered_tensors(f"call.{at}.output", step.results))]
