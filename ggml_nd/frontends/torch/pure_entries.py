"""An entry as a pure function, whose state goes in as inputs and comes out as outputs."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch

from ggml_nd.frontends.torch.arguments import Example, as_numpy
from ggml_nd.frontends.torch.comparing import error_of
from ggml_nd.frontends.torch.recording import CallStep, method_of, seeded
from ggml_nd.frontends.torch.snapshots import ModuleAttribute, left_as_found
from ggml_nd.frontends.torch.state_forms import StateForm, cannot_follow, value_in
from ggml_nd.runtime.memory import Array

UNSET_TENSOR, UNSET_COUNTER = (0,), (0, 0)  # the shapes of the outputs that stand for None
_SAME = 1e-4  # a model may take other kernels where its state is None than where it is empty


def _rebinding_freely(attributes: Iterable[ModuleAttribute]) -> Any:
    """A context in which export ignores an assignment to one of these buffers, whose values we return ourselves."""
    hooks, own = (
        torch.nn.modules.module._global_buffer_registration_hooks,
        {(id(x.module), x.keys[-1]) for x in attributes},
    )

    def filtered(hook: Any, module: Any, name: str, buffer: Any) -> Any:
        return None if (id(module), name) in own else hook(module, name, buffer)

    return mock.patch.dict(hooks, {key: partial(filtered, hook) for key, hook in hooks.items()})


def pure_module(module: Any, entry: str, like: Example, written: Sequence[int], form: StateForm) -> Any:
    """A module with the same weights, whose `forward` takes the entry's tensors and then `form.inputs_from`.

    After the entry's results it returns the inputs that were written, the state's tensors, a tensor as long as each
    counter, and the lazy tables. The module must be as in `form.template`.
    """
    method, n_inputs = method_of(module, entry), len(like.tensors)
    last = next(step.after for step in form.steps if all(value_in(step.after, path) is not None for path in form.lazy))
    where = {path: form.template.attributes[path] for path in (*form.tensors, *form.counters)}
    lengths = list(form.lengths_in(last))

    def forward(*tensors: Any) -> Any:
        inputs = [x.clone() if place in written else x for place, x in enumerate(tensors[:n_inputs])]
        rulers = dict(zip(lengths, tensors[n_inputs + len(form.tensors) :]))
        with left_as_found(module, copies_arrays=False) as before, _rebinding_freely(where.values()):
            for path, value in zip(form.tensors, tensors[n_inputs:]):
                where[path].put(value.clone())
            for path, (name, offset) in ((path, form.sizes[path, None]) for path in form.counters):
                where[path].put(rulers[name].shape[0] + offset if offset else rulers[name].shape[0])
            for path in (path for path in form.lazy if last.attributes[path].get() is not None):
                last.attributes[path].put(None)
            arguments, keywords = like.with_tensors(inputs)
            result = method(*arguments, **keywords)
            for path, old in before.attributes.items():  # an int that only other sizes change holds an open size now
                if isinstance(old.get(), torch.SymInt | torch.SymFloat) and path not in where:
                    raise cannot_follow(path, "but not in the example; add a call that changes it")
            kept = [torch.zeros(UNSET_TENSOR) if (x := where[path].get()) is None else x for path in form.tensors]
            for path in form.counters:
                count = where[path].get()
                kept.append(torch.zeros(UNSET_COUNTER if count is None else count - form.sizes[path, None][1]))
            tables = [
                torch.zeros(UNSET_TENSOR) if (x := last.attributes[path].get()) is None else x for path in form.lazy
            ]
        return result, [*(inputs[place] for place in written), *kept, *tables]

    pure = object.__new__(type(module))
    vars(pure).update(vars(module), forward=forward, _forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict())
    return pure


def pure_example(form: StateForm, step: CallStep) -> Example:
    return Example((*step.example.tensors, *form.inputs_from(step.before)), {})


def pure_results(pure: Any, example: Example) -> list[Array]:
    with seeded():
        return example.results_of(pure)


def first_mismatch(
    pure: Any, written: Sequence[int], form: StateForm, step: CallStep, limit: float = _SAME
) -> str | None:
    """Where the pure function differs from a recorded call: a path of the state, "" for a result, or None."""
    wanted = [*step.results, *(step.written.get(place, as_numpy(step.example.tensors[place])) for place in written)]
    try:
        found = pure_results(pure, pure_example(form, step))
    except Exception:  # the model's own code may refuse zeros or an empty tensor in the place of None
        return ""
    if len(found) != len(wanted) + len(form.tensors) + len(form.counters) + len(form.lazy):
        return ""
    for path, ours in zip((*form.tensors, *form.counters), found[len(wanted) :]):
        if (theirs := value_in(step.after, path)) is None:
            is_same = value_in(step.before, path) is None or not ours.size
        elif path in form.tensors:
            is_same = error_of([ours], [as_numpy(theirs)]) <= limit
        else:
            is_same = np.shape(ours) == (theirs - form.sizes[path, None][1],)
        if not is_same:
            return path
    return None if error_of(found[: len(wanted)], wanted) <= limit else ""
