"""A session: one copy of a model's state, and the calls that change it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ggml_nd.calls.node import Node, leaf
from ggml_nd.calls.state import CAPACITY, RESET, REWIND, StateLayout, StateTensor, limit_of
from ggml_nd.compiler.ir.intervals import ORDINARY_LIMIT
from ggml_nd.compiler.ir.ops.state import StateRead
from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime.building import byte_count
from ggml_nd.runtime.exchange import host_array
from ggml_nd.runtime.memory import Array, DeviceTensor, is_ordinary, require_memory
from ggml_nd.runtime.program_graph import ProgramGraph
from ggml_nd.runtime.runner import Runner
from ggml_nd.runtime.workspace import Workspace
from ggml_nd.shapes.dtypes import EXACT_LIMIT, F32, DType
from ggml_nd.shapes.signature import bind
from ggml_nd.shapes.size import as_int, names_in, numbers, substitute

# Gives an entry's runner: the usual one, or with True one that is right for inputs that are not finite too.
Runners: TypeAlias = Callable[[ProgramGraph, bool], Runner]
_Stored: TypeAlias = tuple[Node, Array | DeviceTensor]


class FullCacheError(GgmlNdError):
    pass


class Session:
    """It has a method for each entry. A call that fails changes no state. Get one from `Program.session`."""

    def __init__(
        self,
        space: Workspace,
        graphs: Sequence[ProgramGraph],
        layout: StateLayout,
        runners: Runners,
        capacity: int,
        types: Mapping[StateTensor, DType] | None = None,
    ) -> None:
        if not 0 <= as_int(capacity, "the capacity") <= EXACT_LIMIT:
            raise GgmlNdError(f"the capacity must lie from 0 to 2^24, not {capacity}")
        self._space, self._layout, self._runners, self._types = space, layout, runners, types or {}
        self._graphs, self._lock = {graph.name: graph for graph in graphs}, threading.RLock()
        self._limits = {CAPACITY: int(capacity)} | {limit_of(name): 0 for name in layout.limited}
        self._tensors = {tensor.leaf: self._allocated(tensor, self._limits) for tensor in layout.tensors}
        self._own: dict[Runner, Runner] = {}
        self.reset()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__") or name not in self._graphs:
            entries = "" if name.startswith("__") else ", ".join(x for x in self._graphs if x != RESET)
            raise AttributeError(f"the program has no entry {name}, only {entries}")
        return partial(self._call, self._graphs[name])

    def __dir__(self) -> list[str]:
        return sorted({*self._graphs, RESET, REWIND})

    def reset(self) -> None:
        """Goes back to the start."""
        with self._lock:
            self._lengths, self._flags = dict(self._layout.lengths), dict(self._layout.flags)
            self._may_hold_nan = False
            if RESET in self._graphs:
                self._call(self._graphs[RESET])

    def rewind(self, length: int) -> None:
        """Goes back to this length of the caches."""
        if self._layout.no_rewind:
            raise GgmlNdError(f"this model cannot rewind: {self._layout.no_rewind}")
        with self._lock:
            (name,) = self._layout.cached
            if not 0 <= as_int(length, "the length") <= self._lengths[name]:
                raise GgmlNdError(f"cannot rewind to {length}, as the cache holds {self._lengths[name]}")
            self._lengths[name] = int(length)

    def _allocated(self, tensor: StateTensor, limits: Mapping[str, int]) -> _Stored:
        node = leaf(self._types.get(tensor, F32), numbers(substitute(size, limits) for size in tensor.leaf.ne))
        if not self._space.backend.device.is_cpu:
            return node, DeviceTensor(self._space.backend, node)
        require_memory(byte_count(node))
        return node, np.zeros(numbers([node.count]), node.dtype.carrier)

    def _make_room(self, lengths: Mapping[str, int]) -> None:
        """Enlarges the tensors that are no caches, where these lengths need it."""
        short = (name for name in self._layout.limited if lengths[name] > self._limits[limit_of(name)])
        if not (wider := {limit_of(name): lengths[name] + self._limits[limit_of(name)] for name in short}):
            return
        grown = {}
        for tensor in (x for x in self._layout.tensors if wider.keys() & names_in(x.leaf.ne)):
            grown[tensor.leaf] = self._allocated(tensor, self._limits | wider)
            (_, old), (_, new) = self._tensors[tensor.leaf], grown[tensor.leaf]
            if isinstance(new, DeviceTensor):
                new.write(old.read() if isinstance(old, DeviceTensor) else old)
            elif not isinstance(old, DeviceTensor):
                new[: len(old)] = old
        self._tensors, self._limits, self._own = self._tensors | grown, self._limits | wider, {}

    def _prepared(
        self, graph: ProgramGraph, arrays: Sequence[Array], is_careful: bool
    ) -> tuple[Runner, dict[str, int], dict[str, int]]:
        """Tests that the call fits. Gives its runner, the sizes to pass to that, and the lengths afterwards."""
        for flag, cause in graph.transition.needs.items():
            if not self._flags[flag]:
                raise GgmlNdError(cause)
        shared = self._runners(graph, is_careful)
        calls, roomy = shared.calls, self._lengths | dict.fromkeys(self._limits, EXACT_LIMIT)
        conditions = [c for c in calls.conditions if not self._limits.keys() & names_in([c.left, c.right])]
        names = list(dict.fromkeys([*calls.names, *roomy]))
        sizes = bind(calls.shapes, [x.shape for x in arrays], conditions, names, roomy, calls.signed)
        changes = graph.transition.lengths
        lengths = self._lengths | dict(zip(changes, numbers(substitute(size, sizes) for size in changes.values())))
        if (needed := max((lengths[name] for name in self._layout.cached), default=0)) > self._limits[CAPACITY]:
            raise FullCacheError(
                f"the cache is full: this call needs a capacity of {needed}, not {self._limits[CAPACITY]}"
            )
        self._make_room(lengths)
        if shared not in self._own:
            self._own[shared] = shared.with_leaves(self._tensors)
        return self._own[shared], {n: x for n, x in (self._lengths | self._limits).items() if n in calls.names}, lengths

    def _call(self, graph: ProgramGraph, /, *given: Any, **named: Any) -> Any:
        self._space.require_open()
        names = [str(value.source.name) for value in graph.inputs[len(given) :]]
        if named and set(named) != set(names):
            raise GgmlNdError(f"{graph.name} takes {', '.join(names) or 'no more inputs'}, not {', '.join(named)}")
        given = (*given, *(named[name] for name in names if named))
        arrays = graph.fitted(given)
        targets = [host_array(given[place]) for place in graph.transition.written]
        for place, target in zip(graph.transition.written, targets):
            if not target.flags.writeable or (not np.shares_memory(target, host_array(given[place])) and target.size):
                raise GgmlNdError(
                    f"{graph.name} writes its input {place} in place, which needs a writable array on the CPU"
                )
        with self._lock:
            is_careful = self._may_hold_nan or not all(is_ordinary(array, ORDINARY_LIMIT) for array in arrays)
            runner, sizes, lengths = self._prepared(graph, arrays, is_careful)
            found = runner(arrays, sizes)
            self._lengths, self._may_hold_nan = (
                lengths,
                bool(self._tensors) and (is_careful or self._has_overflowed(graph)),
            )
            self._flags |= graph.transition.flags
        for target in reversed(targets):
            target[...] = found.pop()
        return found[0] if graph.is_single else tuple(found) or None

    def _has_overflowed(self, graph: ProgramGraph) -> bool:
        """Whether a tensor that the entry has just replaced lies outside the range that the next call relies on."""
        places = (
            self._tensors[x.op.tensor.leaf]
            for keep in graph.effects
            for x in keep.inputs
            if isinstance(x.op, StateRead)
        )
        arrays = (x.read().view(node.dtype.carrier) if isinstance(x, DeviceTensor) else x for node, x in places)
        return not all(is_ordinary(array, ORDINARY_LIMIT) for array in arrays if array.itemsize == F32.block_bytes)

    def _observe(
        self, graph: ProgramGraph, arrays: Sequence[Array], observers: Mapping[Node, Callable[[Array], None]]
    ) -> None:
        """Makes a call on the CPU, and shows each observer the values of its node."""
        runner, sizes, self._lengths = self._prepared(graph, arrays, False)
        runner.observe(arrays, sizes, {node: x for node, x in observers.items() if node not in self._tensors})
        self._flags |= graph.transition.flags
        for node in observers.keys() & self._tensors.keys():
            if not isinstance(data := self._tensors[node][1], DeviceTensor):
                observers[node](data)
