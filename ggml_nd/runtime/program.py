"""A program: built once, and run on new inputs, printed as C or saved as a port."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ggml_nd.calls.model import Model
from ggml_nd.calls.node import count_copies
from ggml_nd.calls.state import RESET
from ggml_nd.codegen.source_files import to_c
from ggml_nd.compiler.ir.intervals import ORDINARY_LIMIT
from ggml_nd.errors import GgmlNdError
from ggml_nd.patterns.sizes import checked_sizes
from ggml_nd.runtime.entries import Entries
from ggml_nd.runtime.flat_function import function_of
from ggml_nd.runtime.memory import Array, is_ordinary
from ggml_nd.runtime.program_graph import FORWARD, ProgramGraph
from ggml_nd.runtime.replays import ExampleCall, Series
from ggml_nd.runtime.runner import Runner, require_inputs
from ggml_nd.runtime.session import Session
from ggml_nd.runtime.workspace import as_stored

_USUAL_CAPACITY = 4096


class Program:
    """Call it with one array for each input, or call its entries on a `session`.

    Get one from `Context.compile` or `from_torch`.
    """

    def __init__(self, entries: Entries) -> None:
        self._entries, self._space = entries, entries.space
        self._runners: dict[bool, dict[str, Runner]] = {}
        for graph in entries.graphs:
            require_inputs(
                graph.inputs, graph.values, "the outputs depend on the input {}, which is not among the inputs"
            )

    @property
    def _graph(self) -> ProgramGraph:
        if not self._entries.is_plain:
            raise GgmlNdError(
                "this program has entries or state, and so is no single function; use session() or save()"
            )
        return self._entries.graphs[0]

    def _runner_of(self, graph: ProgramGraph, is_careful: bool) -> Runner:
        """A careful one is for inputs that hold NaN or could give it."""
        if is_careful not in self._runners:
            graphs, options = self._entries.graphs, replace(self._space.options, trusts_inputs=not is_careful)
            models = {x.name: x.lowered(options) for x in graphs}
            models = self._entries.in_half_range(models) if self._space.rounds_operands else models
            self._runners[is_careful] = {
                x.name: Runner(self._space, x.inputs, x.outputs, models[x.name]) for x in graphs
            }
        return self._runners[is_careful][graph.name]

    @property
    def _runner(self) -> Runner:
        return self._runner_of(self._graph, False)

    def session(self, capacity: int = _USUAL_CAPACITY) -> Session:
        """A new copy of the state, with a method for each entry. `capacity` is the greatest length of its caches."""
        return Session(self._space, self._entries.graphs, self._entries.state, self._runner_of, capacity)

    @cached_property
    def _own_session(self) -> Session:
        return self.session()

    @property
    def copies(self) -> int:
        """How many of its calls only move data."""
        return count_copies(self._runner.calls.outputs)

    @property
    def constants(self) -> list[Array | None]:
        """What the function of `to_c` takes after the inputs. A wrapped tensor's place holds None."""
        function, sources = function_of(
            self._graph.inputs, self._graph.values, self._space.options_for("cpu"), "forward"
        )
        nodes = function.program.inputs[len(self._graph.inputs) :]
        arrays = (self._space.evaluated(x.recipe) if x.recipe else x.array for x in sources)
        return [array if array is None else as_stored(array, node.dtype) for array, node in zip(arrays, nodes)]

    def __call__(self, *arrays: Any, sizes: Mapping[str, int] | None = None) -> Any:
        """One array, or a tuple if `compile` was given a sequence. `sizes` gives those that no input's shape shows.

        If `forward` keeps state, the program has one session of its own, as the module has one state.
        """
        self._space.require_open()
        if not self._entries.is_plain and {x.name for x in self._entries.graphs} - {RESET} == {FORWARD}:
            return self._own_session.forward(*arrays)
        given = self._graph.fitted(arrays)
        is_careful = not all(is_ordinary(given[place], ORDINARY_LIMIT) for place in self._runner.model.finite_inputs)
        found = self._runner_of(self._graph, is_careful)(given, checked_sizes(sizes))
        return found[0] if self._graph.is_single else tuple(found)

    def save(
        self,
        folder: str | os.PathLike[str],
        name: str = "model",
        target: str = "any",
        weights: str | None = None,
        *,
        keep_weights: bool = False,
        force: bool = False,
        error: float | None = None,
        samples: Sequence[Any] = (),
    ) -> None:
        """A folder with NAME.h, NAME.c, NAME.gguf, a runner, main.c and CMakeLists.txt, which needs only ggml.

        `weights` is a type such as f16, q8_0 or q4_k, for the operands of ggml_mul_mat and ggml_get_rows. With "auto",
        each gets its own, for the smallest file whose outputs stay within `error` on the `samples`. A sample is the
        inputs of one call, or a list of `Call`s. `keep_weights` leaves each constant as it was given. Files with edits
        are replaced only with `force`.
        """
        from ggml_nd.runtime.saved_port import Port  # imports gguf

        if error is not None and str(weights).strip().lower() != "auto":
            raise GgmlNdError('an error is what weights="auto" keeps within, so give that too')
        entries = replace(self._entries, samples=[self._series_of(sample) for sample in samples])
        Port(entries, name, target, weights, keep_weights, error).save(Path(folder), force, {})

    def _series_of(self, sample: Any) -> Series:
        items = list(sample) if isinstance(sample, list | tuple) else [sample]
        is_calls = bool(items) and all(hasattr(item, "entry") for item in items)
        names, found = [graph.name for graph in self._entries.graphs], []
        for entry, inputs in [(call.entry, call.inputs) for call in items] if is_calls else [(FORWARD, sample)]:
            if entry not in names:
                raise GgmlNdError(f"a sample calls {entry}, and must be a list of nd.Call of {', '.join(names)}")
            graph = self._entries.named(entry)
            if isinstance(inputs, Mapping):
                if missing := [x.source.name for x in graph.inputs if x.source.name not in inputs]:
                    raise GgmlNdError(f"a sample has no input {missing[0]}")
                inputs = [inputs[x.source.name] for x in graph.inputs]
            found.append(ExampleCall(entry, graph.fitted(inputs if isinstance(inputs, list | tuple) else [inputs])))
        return found

    def to_c(self, name: str = "forward", target: str = "any") -> str:
        """One function of the inputs, then each constant that the program uses, then the sizes it cannot read."""
        options = self._graph.own_options(self._space.options_for(target))

        def in_half_range(model: Model) -> Model:
            return self._entries.in_half_range({FORWARD: model})[FORWARD]

        return to_c(function_of(self._graph.inputs, self._graph.values, options, name, in_half_range)[0])
