"""From the entries' pure functions to graphs on one shared state."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ggml_nd.calls.node import leaf
from ggml_nd.calls.state import CAPACITY, RESET, StateLayout, StateTensor, Transition, limit_of
from ggml_nd.codegen.names import numbered
from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Value, needed, open_names
from ggml_nd.compiler.ir.value_ranges import ValueRanges
from ggml_nd.compiler.lowering.state_calls import around_axis
from ggml_nd.frontends.torch import constants
from ggml_nd.frontends.torch.entry_tracing import TracedEntry
from ggml_nd.frontends.torch.state_forms import shown, value_in
from ggml_nd.frontends.torch.state_graphs import Slot, appended_rows, bare, keep, with_state
from ggml_nd.runtime.program_graph import Origin, ProgramGraph
from ggml_nd.shapes.conditions import Condition, sides_of
from ggml_nd.shapes.dtypes import F32
from ggml_nd.shapes.orders import stored_ne
from ggml_nd.shapes.size import Size, is_known, names_in, product, substitute, symbol
from ggml_nd.tensor import Context, Tensor


def _words(path: str) -> tuple[str, ...]:
    return tuple(word for word in re.findall(r"\w+", shown(path)) if not word.isdecimal())


def _members(paths: Sequence[str], taken: set[str]) -> dict[str, tuple[str, int | None]]:
    """Paths that differ only in their numbers share an array, which is named after their last words."""
    groups, found = defaultdict[tuple[str, ...], list[str]](list), dict[str, tuple[str, int | None]]()
    for path in paths:
        groups[_words(path)].append(path)
    for words, own in groups.items():
        count = next((n for n in range(1, len(words)) if sum(x[-n:] == words[-n:] for x in groups) == 1), len(words))
        member = numbered("_".join(word.strip("_") for word in words[-count:]), taken)
        found |= {path: (member, index if len(own) > 1 else None) for index, path in enumerate(own)}
    return found


class SharedState:
    """The part of the state that some entry reads, as it lies in memory."""

    def __init__(self, entries: Sequence[TracedEntry], layers: set[str], ctx: Context) -> None:
        """`layers` has the paths of the modules without children."""
        self._entries, self._layers, self._ctx, self._form = entries, layers, ctx, entries[0].form
        self._start = self._form.steps[0].before
        self._live = self._reaching([x.graph.values[: x.n_outputs] for x in entries])
        self._axes = {path: self._growing_axis(path) for path in self._live}
        self._lengths = self._used_lengths()
        limited, cached = (
            names_in(
                size
                for path in self._live
                if (self._axes[path] is None) == is_flat
                for size in self._form.shape_of(path)
            )
            for is_flat in (True, False)
        )
        taken = {CAPACITY, *self._lengths, *map(limit_of, limited)}
        members, unsafe = _members(self._live, taken), self._with_nan()
        self._tensors = {
            path: StateTensor(*members[path], self._leaf(path), self._axes[path] is not None, path in unsafe)
            for path in self._live
        }
        self._flags, unset = self._flag_names(taken), self._form.unset_in(self._start)
        flags = {name: path not in unset for path, name in self._flags.items()}
        self.layout = StateLayout(
            list(self._tensors.values()), self._lengths, flags, cached, limited, self._no_rewind(cached)
        )

    def _changed(self, entry: TracedEntry, path: str) -> Value | None:
        """The value that the entry writes, if any. None becomes zeros if some entry reads the tensor while unset."""
        new, old = entry.new[path], entry.old[path]
        if new is None:
            return ops.full(0.0, old.shape) if is_known(old.shape) and self._is_read_unset(path) else None
        return None if bare(new) is old else new

    def _is_read_unset(self, path: str) -> bool:
        return any(path not in entry.needs and entry.old[path] in self._read_by(entry) for entry in self._entries)

    def _read_by(self, entry: TracedEntry) -> set[Value]:
        changed = (new for path, old in entry.old.items() if (new := entry.new[path]) and bare(new) is not old)
        return set(needed([*entry.graph.values[: entry.n_outputs], *changed]))

    def _reaching(self, roots: Sequence[Sequence[Value]]) -> list[str]:
        """The tensors that these values of each entry depend on, directly or through other tensors of the state."""
        paths = {old: path for entry in self._entries for path, old in entry.old.items()}

        def sources(value: Value) -> Sequence[Value]:
            return [new for x in self._entries if (new := x.new[paths[value]])] if value in paths else value.inputs

        seen, pending = set[Value](), [value for own in roots for value in own]
        while pending:  # `postorder` takes no circles
            if (value := pending.pop()) not in seen:
                seen.add(value)
                pending += sources(value)
        found = {paths[value] for value in seen if value in paths}
        return [path for path in self._form.tensors if path in found]

    def _growing_axis(self, path: str) -> int | None:
        axes = [axis for axis, size in enumerate(self._form.shape_of(path)) if not isinstance(size, int)]
        appends = (
            appended_rows(x.old[path], new, axes[0]) for x in self._entries if len(axes) == 1 and (new := x.new[path])
        )
        return axes[0] if any(appends) else None

    def _new_lengths(self, entry: TracedEntry) -> dict[str, Size]:
        found = {name: entry.new_sizes[x] - offset for x, (name, offset) in self._form.sizes.items()}
        return {name: size for name, size in found.items() if size != symbol(name)}

    def _used_lengths(self) -> dict[str, int]:
        """The lengths that a graph, a condition or the new value of another reads, as they are at the start."""
        used = names_in(size for path in self._live for size in self._form.shape_of(path))
        for entry in self._entries:
            news = (new for path in self._live if (new := entry.new[path]))
            values = needed([*entry.graph.values[: entry.n_outputs], *news])
            conditions = [*entry.graph.origin.conditions, *(c for x in entry.graph.values for c in x.facts.conditions)]
            used += names_in(
                [*(size for x in values for size in x.shape), *sides_of([c for c in conditions if not c.truth()])]
            )
            used += [name for value in values for name in open_names(value)]
        changes = [self._new_lengths(entry) for entry in self._entries]
        for _ in self._form.sizes:
            if not (more := set(names_in(own.get(name, 0) for own in changes for name in set(used))) - set(used)):
                break
            used += more
        return {name: length for name, length in self._form.lengths_in(self._start).items() if name in used}

    def _leaf(self, path: str) -> Any:
        shape, axis = self._form.shape_of(path), self._axes[path]
        if axis is not None:
            batch, heads, _, row = around_axis(shape, axis)
            return leaf(F32, (row, symbol(CAPACITY), heads, batch))
        limits = {name: symbol(limit_of(name)) for name in names_in(shape)}
        return leaf(F32, (substitute(product(shape), limits), 1, 1, 1) if limits else stored_ne(shape))

    def _with_nan(self) -> set[str]:
        """The tensors that may come to hold NaN or an infinity, though every input is finite."""
        starts = ((path, value_in(self._start, path)) for path in self._live)
        found = {path for path, value in starts if value is not None and not value.isfinite().all()}
        for entry in self._entries:
            news = {path: new for path in self._live if (new := entry.new[path])}
            ranges = ValueRanges(list(news.values()), {}, trusts_inputs=True)
            found |= {path for path, new in news.items() if not ranges[new].is_finite}
        if not found:
            return found
        return {
            path for path in self._live if not found.isdisjoint(self._reaching([[x.old[path]] for x in self._entries]))
        }

    def _setting(self, entry: TracedEntry, path: str) -> bool | None:
        """True if the entry gives the path a value, False if it gives it None, and None if it leaves it."""
        return None if entry.leaves(path) else entry.new[path] is not None

    def _flag_names(self, taken: set[str]) -> dict[str, str]:
        """A flag for each path that an entry needs. Paths that are always set together share one."""
        names, found, unset = dict[Any, str](), {}, self._form.unset_in(self._start)
        needs = [path for path in (*self._live, *self._entries[0].new) if any(path in x.needs for x in self._entries)]
        for path in needs:
            key = (path in unset, *(self._setting(entry, path) for entry in self._entries))
            found[path] = names[key] = names.get(key) or numbered(f"has_{_words(path)[-1].strip('_')}", taken)
        return found

    def _no_rewind(self, cached: Sequence[str]) -> str:
        if len(cached) != 1:
            return "its caches have different lengths" if cached else "it has no cache"
        for entry in (entry for entry in self._entries if self._new_lengths(entry).get(cached[0], 0) != 0):
            others = [
                path for path in self._live if self._axes[path] is None and self._setting(entry, path) is not None
            ]
            changed = self._new_lengths(entry).keys() & self._lengths.keys() - {cached[0]}
            others += [path for (path, _), (name, _) in self._form.sizes.items() if name in changed]
            others += [
                path
                for path in self._live
                if (axis := self._axes[path]) is not None
                and (new := entry.new[path])
                and entry.old[path] in needed([new])
                and appended_rows(entry.old[path], new, axis) is None
            ]
            if others:
                return f"{entry.name} also changes {shown(others[0])}, which could not follow"
        return ""

    def _limits(self, lengths: Mapping[str, Size]) -> list[Condition]:
        limits = [*((name, CAPACITY) for name in self.layout.cached), *((x, limit_of(x)) for x in self.layout.limited)]
        return [Condition(lengths[name], "<=", symbol(most)) for name, most in limits if lengths.get(name, 0) != 0]

    def _slot(self, entry: TracedEntry, path: str, new: Value | None) -> Slot:
        return Slot(
            self._tensors[path], self._form.template.attributes[path].owner, self._axes[path], entry.old[path], new
        )

    def _too_early(self, entry: TracedEntry, path: str) -> str:
        setters = [other.name for other in self._entries if self._setting(other, path) and path not in other.needs]
        return f"{entry.name} needs {shown(path)}: call {' or '.join(setters) or 'the entry that sets it'} first"

    def graph_of(self, entry: TracedEntry, is_single: bool) -> ProgramGraph:
        pure, count = entry.graph, entry.n_outputs
        pairs = zip(pure.inputs, entry.about.names)
        inputs = {x: x.remade((), op=ops.Input(replace(x.source, name=name))) for x, name in pairs}
        inputs |= {x: x for x in pure.inputs[len(pure.inputs) - len(pure.noise) :]}
        slots = [self._slot(entry, path, self._changed(entry, path)) for path in self._live]
        values = with_state(pure.values[:count], slots, inputs, self._layers)
        lengths = {name: size for name, size in self._new_lengths(entry).items() if name in self._lengths}
        flags = {name: flag for path, name in self._flags.items() if (flag := self._setting(entry, path)) is not None}
        needs = {
            name: self._too_early(entry, path) for path, name in reversed(self._flags.items()) if path in entry.needs
        }
        conditions = [c for c in pure.origin.conditions if not c.truth()]
        conditions += [
            *entry.about.bounds,
            *self._limits(lengths),
            *(c for x in pure.values for c in x.facts.conditions),
        ]
        origin = pure.origin._replace(
            conditions=tuple(dict.fromkeys(conditions)), output_names=pure.origin.output_names[:count]
        )
        outputs = [output._replace(value=value) for output, value in zip(pure.outputs[:count], values)]
        transition = Transition(lengths, flags, needs, entry.written)
        return ProgramGraph(
            pure.space,
            list(inputs.values()),
            outputs,
            origin,
            is_single,
            entry.name,
            values[count:],
            transition,
            pure.noise,
        )

    def _first_value(self, path: str) -> Value | None:
        value, shape = value_in(self._start, path), self._form.shape_of(path)
        if value is None:
            return ops.full(0.0, shape) if is_known(shape) and self._is_read_unset(path) else None
        found = constants.table(self._ctx, value, shown(path)) if value.numel() else None
        return found._value if isinstance(found, Tensor) else None

    def reset_graph(self, like: Origin) -> ProgramGraph | None:
        """The entry that writes the tensors' first values, if any has some."""
        slots = [self._slot(self._entries[0], path, self._first_value(path)) for path in self._live]
        if not (writes := [keep(slot, [], ()) for slot in slots if slot.new is not None]):
            return None
        origin = like._replace(conditions=tuple(self._limits(self._lengths)), output_names=())
        return ProgramGraph(self._ctx._space, [], [], origin, False, RESET, writes, Transition(self._lengths))
