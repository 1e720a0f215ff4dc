"""The form of a module's state: which attributes it has, which of their sizes are open, and which are always equal.

A form starts as a guess from recorded calls. The exported graphs then prove it by induction, or refine it.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import torch

from ggml_nd.calls.state import KEPT, PAST
from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.arguments import resized
from ggml_nd.frontends.torch.recording import CallStep
from ggml_nd.frontends.torch.snapshots import Snapshot
from ggml_nd.patterns.sizes import fresh_name
from ggml_nd.shapes.dtypes import EXACT_LIMIT
from ggml_nd.shapes.size import Shape, Size, numbers, substitute, symbol

Quantity: TypeAlias = tuple[str, int | None]  # a tensor's path and one of its axes, or an int's path and None
_MOST_AXES_TRIED = 4


def shown(path: str) -> str:
    """The path as a user writes it."""
    return path.replace("_buffers.", "")


def value_in(snapshot: Snapshot, path: str) -> Any:
    """An attribute that is missing, and `torch.tensor([])`, which stands for a tensor of any rank, count as None."""
    value = snapshot.values.get(path)
    return None if isinstance(value, torch.Tensor) and value.shape == (0,) else value


def cannot_follow(path: str, reason: str) -> GgmlNdError:
    kind = "buffer" if "_buffers." in path else "attribute"
    return GgmlNdError(f"the model changes its {kind} {shown(path)} from call to call, {reason}")


@dataclass(frozen=True)
class StateForm:
    steps: Sequence[CallStep]  # the first is made at the start
    template: Snapshot  # the module is exported as it is here, with the state's values replaced
    tensors: Mapping[str, Any]  # an example of each
    counters: Sequence[str]
    lazy: Sequence[str] = ()  # tables that the first call makes; every exported call makes them anew
    opened: Collection[Quantity] = ()  # axes that are open though no recorded call shows it
    tags: Mapping[Quantity, Any] = field(default_factory=dict)  # quantities with different tags may differ

    @cached_property
    def _snapshots(self) -> list[Snapshot]:
        return [self.steps[0].before, *(step.after for step in self.steps)]

    def _measured(self, quantity: Quantity, snapshot: Snapshot) -> int:
        path, axis = quantity
        value = value_in(snapshot, path)
        return 0 if value is None else int(value if axis is None else value.shape[axis])

    def _is_open(self, path: str, axis: int) -> bool:
        values = (value_in(snapshot, path) for snapshot in self._snapshots)
        return (path, axis) in self.opened or len({x.shape[axis] for x in values if x is not None}) > 1

    def _grows(self, quantity: Quantity) -> bool:
        """Whether a call has appended to the tensor. This only chooses the name of its length."""
        path, axis = quantity
        pairs = ((value_in(step.before, path), value_in(step.after, path)) for step in self.steps)
        longer = ((a, b) for a, b in pairs if a is not None and b is not None and 0 < a.shape[axis] < b.shape[axis])
        return any(torch.equal(a, b.narrow(axis, 0, a.shape[axis])) for a, b in longer)

    @cached_property
    def sizes(self) -> dict[Quantity, tuple[str, int]]:
        """For each open axis and each counter: the length that it follows, and how much greater than that it is."""
        found, names, taken = dict[Quantity, tuple[str, int]](), dict[Any, str](), set[str]()
        axes = [(path, axis) for path, x in self.tensors.items() for axis in range(x.ndim) if self._is_open(path, axis)]
        for quantity in [*axes, *((path, None) for path in self.counters)]:
            course, tag = [self._measured(quantity, snapshot) for snapshot in self._snapshots], self.tags.get(quantity)
            offsets = [0] if quantity[1] is not None else [*(course[0] - own[0] for own, _ in names), min(0, *course)]
            keys = [(tuple(n - offset for n in course), tag) for offset in offsets]
            key, offset = next((pair for pair in zip(keys, offsets) if pair[0] in names), (keys[-1], offsets[-1]))
            if key not in names:
                names[key] = fresh_name(PAST if quantity[1] is None or self._grows(quantity) else KEPT, taken)
            found[quantity] = names[key], offset
        return found

    def size_of(self, quantity: Quantity) -> Size:
        if quantity not in self.sizes:
            return int(self.tensors[quantity[0]].shape[quantity[1]])
        return symbol(self.sizes[quantity][0]) + self.sizes[quantity][1]

    def shape_of(self, path: str) -> Shape:
        return tuple(self.size_of((path, axis)) for axis in range(self.tensors[path].ndim))

    def lengths_in(self, snapshot: Snapshot) -> dict[str, int]:
        return {name: self._measured(quantity, snapshot) - offset for quantity, (name, offset) in self.sizes.items()}

    def unset_in(self, snapshot: Snapshot) -> set[str]:
        return {path for path in (*self.tensors, *self.counters) if value_in(snapshot, path) is None}

    def inputs_from(self, snapshot: Snapshot, least: int = 0) -> list[Any]:
        """The state as inputs of a pure function: its tensors, and then for each length a tensor that is so long.

        A tensor that is None becomes zeros, and so is empty if it has an open axis.
        """
        lengths, found = {name: max(n, least) for name, n in self.lengths_in(snapshot).items()}, []
        for path, like in self.tensors.items():
            shape, value = numbers(substitute(size, lengths) for size in self.shape_of(path)), value_in(snapshot, path)
            found.append(like.new_zeros(shape) if value is None or not value.numel() else resized(value, shape))
        return [*found, *map(torch.zeros, lengths.values())]

    def without(self, paths: Collection[str]) -> StateForm:
        tensors = {path: x for path, x in self.tensors.items() if path not in paths}
        return replace(self, tensors=tensors, counters=[path for path in self.counters if path not in paths])

    def refined(self, news: Sequence[Mapping[Quantity, Size]]) -> StateForm:
        """The form that follows from what each entry makes of each quantity. It is this one if that is consistent."""
        moved = {x for own in news for x, size in own.items() if x not in self.sizes and size != self.size_of(x)}
        if moved:
            return replace(self, opened={*self.opened, *moved})
        courses = {x: tuple(own[x] - offset for own in news) for x, (_, offset) in self.sizes.items()}
        groups = defaultdict[str, set[Any]](set)
        for quantity, (name, _) in self.sizes.items():
            groups[name].add(courses[quantity])
        if all(len(group) == 1 for group in groups.values()):
            return self
        return replace(self, tags={x: (self.tags.get(x), course) for x, course in courses.items()})


def _require_one_kind(path: str, values: Sequence[Any]) -> None:
    kinds = {(x.dtype, x.ndim) if isinstance(x, torch.Tensor) else type(x) for x in values if x is not None}
    if len(kinds) > 1:
        raise cannot_follow(path, "to another type or number of axes")
    if any(type(x) is int and abs(x) > EXACT_LIMIT for x in values):
        raise cannot_follow(path, "and an int can be state only if it starts below 2^24")
    if any(isinstance(x, torch.Tensor) and x.is_complex() for x in values):
        raise cannot_follow(path, "and it is complex; keep torch.view_as_real of it")


def changed_once(steps: Sequence[CallStep]) -> list[str]:
    """The paths that only one call changes, in the whole recording."""
    counts = [path for step in steps for path in step.changed]
    return [path for path, run in itertools.groupby(sorted(counts)) if len(list(run)) == 1]


def forms_to_try(steps: Sequence[CallStep], n_given: int, walks: Sequence[CallStep]) -> Iterator[StateForm]:
    """The guesses, simplest first. The steps after the first `n_given` repeat those, and `walks` start anew."""
    snapshots, once = [steps[0].before, *(step.after for step in steps)], set(changed_once(steps))
    changed = {path for step in (*steps, *walks) for path in (*step.changed, *step.renewed)}
    template = max(reversed(snapshots), key=lambda x: sum(value_in(x, path) is not None for path in changed))
    tensors, counters = dict[str, Any](), list[str]()
    for path in dict.fromkeys(
        path
        for snapshot in (template, *snapshots, *(step.after for step in walks))
        for path in snapshot.values
        if path in changed
    ):
        values, where = [value_in(snapshot, path) for snapshot in snapshots], template.attributes.get(path)
        if all(value is None for value in values):
            if all(value_in(step.after, path) is None for step in walks):
                continue  # None has become a tuple, whose items have paths of their own
            raise cannot_follow(path, "but only in another order of calls than the example's; add such calls to it")
        if all(value is None for value in values[: n_given + 1]) or value_in(template, path) is None:
            raise cannot_follow(path, "and a port's state has a fixed number of tensors; join them with torch.cat")
        if not any(isinstance(value, str | float) for value in values) and where is not None:
            _require_one_kind(path, values)
            tensors |= {path: template.values[path]} if isinstance(template.values[path], torch.Tensor) else {}
            counters += [path] * (path not in tensors)
        elif path not in once or any(path in step.changed for step in steps[n_given:]):
            raise cannot_follow(path, "and only a module's tensors and ints can be state")
    form = StateForm([*steps, *walks], template, tensors, counters)
    unset = [path for path in tensors if value_in(snapshots[0], path) is None]
    if lazy := [path for path in unset if path in once]:
        rest = {path: x for path, x in tensors.items() if path not in lazy}
        yield replace(form, template=template if changed - once else snapshots[0], tensors=rest, lazy=lazy)
    yield form
    # A tensor that always has one shape may still be empty where it is None, as the last few frames of a stream are.
    closed = [path for path in unset if all(isinstance(size, int) for size in form.shape_of(path))]
    for back in range(1, _MOST_AXES_TRIED + 1):
        if opened := {(path, tensors[path].ndim - back) for path in closed if tensors[path].ndim >= back}:
            yield replace(form, opened=opened)
