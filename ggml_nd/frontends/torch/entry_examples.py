"""A user's example calls, sorted by entry: the inputs' names, and which of their sizes are open."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from ggml_nd.calls.state import CAPACITY, RESET, REWIND, is_state_length
from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.arguments import Example, example_of, resized
from ggml_nd.frontends.torch.call import Call
from ggml_nd.frontends.torch.inputs import Declared, dims_in
from ggml_nd.patterns.sizes import fresh_name
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.size import Size, symbol

_OF_SESSIONS = (RESET, REWIND)
_NO_LIMIT = 1 << 62


class EntryExample(NamedTuple):
    like: Example  # its first call
    names: list[str]  # of the tensors among its inputs
    declared: Declared
    bounds: list[Condition]  # that the user's `Dim`s give

    def with_sizes(self, example: Example, change: Any) -> Example:
        """The example with `change` applied to each of its open sizes."""
        shapes = (
            [change(n) if (at, axis) in self.declared else n for axis, n in enumerate(x.shape)]
            for at, x in enumerate(example.tensors)
        )
        return example.with_tensors(list(map(resized, example.tensors, shapes)))


def _bound(module: Any, call: Call) -> inspect.BoundArguments:
    if not isinstance(call.entry, str) or not callable(method := getattr(module, call.entry, None)):
        raise GgmlNdError(f"{type(module).__name__} has no method {call.entry!r}")
    if (
        call.entry in _OF_SESSIONS
        or call.entry.startswith("_")
        or not (call.entry.isidentifier() and call.entry.isascii())
    ):
        raise GgmlNdError(
            f"rename {call.entry}: an entry needs a public name in ASCII, and every session has reset and rewind"
        )
    arguments, keywords = example_of(call.inputs)
    try:
        return inspect.signature(method.forward if isinstance(method, torch.nn.Module) else method).bind(
            *arguments, **keywords
        )
    except TypeError as error:
        raise GgmlNdError(f"these inputs do not fit {call.entry}: {error}") from None


def _outline(example: Example) -> Any:
    """All of an example but its tensors' values and sizes."""
    leaves, spec = pytree.tree_flatten(tuple(example))
    return spec, [
        (x.dtype.is_floating_point, x.dtype == torch.bool, x.ndim) if torch.is_tensor(x) else x for x in leaves
    ]


def _names(bound: inspect.BoundArguments, example: Example) -> list[str]:
    found = {}
    for path, tensor in pytree.tree_flatten_with_path(dict(bound.arguments))[0]:
        words = [str(getattr(key, "key", getattr(key, "idx", getattr(key, "name", "")))) for key in path]
        is_extra = bound.signature.parameters[words[0]].kind == inspect.Parameter.VAR_KEYWORD
        found[id(tensor)] = "_".join(words[is_extra:])
    return [found[id(tensor)] for tensor in example.tensors]


def _entry_example(module: Any, calls: Sequence[Call], examples: Sequence[Example], given: Declared) -> EntryExample:
    entry, first = calls[0].entry, examples[0]
    if any(_outline(other) != _outline(first) for other in examples):
        raise GgmlNdError(
            f"the calls of {entry} differ in more than their tensors' sizes and values; give each form a method"
        )
    bounds = [_bound(module, Call(entry, x.arguments or x.keywords)) for x in examples]
    names, dims = _names(bounds[0], first), dict[tuple[int, int], Any]()
    for call, bound, example in zip(calls, bounds, examples):
        specs = call.dynamic_shapes
        if isinstance(specs, torch.export.ShapesCollection):  # it knows the caller's tensors, not our copies
            originals = example_of(call.inputs).tensors
            dims |= {
                (at, axis % x.ndim): dim for at, x in enumerate(originals) for axis, dim in _by_axis(specs[x]).items()
            }
        else:
            dims |= dims_in(specs, bound.arguments, example)
    declared, limits, taken = (
        dict[tuple[int, int], Size](given),
        [],
        {getattr(x, "__name__", "") for x in dims.values()},
    )
    for place, tensor in enumerate(first.tensors):
        for axis in range(tensor.ndim):
            dim = dims.get((place, axis))
            if dim is None and len({x.tensors[place].shape[axis] for x in examples}) == 1:
                continue
            name = getattr(dim, "__name__", "")
            if not name.isidentifier() or name == CAPACITY or is_state_length(name.removeprefix("max_")):
                name = fresh_name(f"{names[place]}_{axis}".removeprefix("n_"), taken)
            size = declared.setdefault((place, axis), symbol(name))
            least, most = getattr(dim, "min", None) or 0, getattr(dim, "max", None) or _NO_LIMIT
            limits += [Condition(1 if least == 2 else int(least), "<=", size)] if least else []
            limits += [Condition(size, "<=", int(most))] if most < _NO_LIMIT else []
    return EntryExample(first, names, declared, limits)


def _by_axis(spec: Any) -> Mapping[int, Any]:
    return spec if isinstance(spec, dict) else dict(enumerate(spec or ()))


def sorted_calls(
    module: Any, calls: Sequence[Call], declared: Mapping[str, Declared]
) -> tuple[list[tuple[str, Example]], dict[str, EntryExample]]:
    """Each call with inputs of its own, and each entry's example. `declared` names more open sizes of some entries."""
    for call in calls:
        _bound(module, call)
    examples, found = [example_of(call.inputs).copy() for call in calls], {}
    for entry in dict.fromkeys(call.entry for call in calls):
        own = [place for place, call in enumerate(calls) if call.entry == entry]
        found[entry] = _entry_example(
            module, [calls[at] for at in own], [examples[at] for at in own], declared.get(entry, {})
        )
    return [(call.entry, example) for call, example in zip(calls, examples)], found
