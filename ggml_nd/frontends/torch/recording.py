"""Runs a module's example calls in PyTorch, and records what each gives and changes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.arguments import Example, as_numpy, tensors_in
from ggml_nd.frontends.torch.comparing import error_of
from ggml_nd.frontends.torch.noise import FixedNoise
from ggml_nd.frontends.torch.snapshots import Snapshot, left_as_found
from ggml_nd.runtime.memory import Array
from ggml_nd.runtime.program_graph import FORWARD

_SAME = 1e-5  # threads may sum in another order from run to run


class CallStep(NamedTuple):
    entry: str
    example: Example
    before: Snapshot
    after: Snapshot
    results: list[Array]
    written: dict[int, Array]  # the inputs that the call has written in place, by their places
    changed: Sequence[str]  # the paths that have other values afterwards
    renewed: Sequence[str] = ()  # the paths that it has written or assigned, and given their old values
    reads_renewed: bool = False  # whether the old value of any of those matters to it


def method_of(module: Any, entry: str) -> Callable[..., Any]:
    """`forward` is reached through the module's hooks."""
    method: Callable[..., Any] = module if entry == FORWARD else getattr(module, entry)
    return method


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        yield


class _WeightGuard(TorchDispatchMode):  # type: ignore[misc]
    """Refuses a write to a parameter before it is made, since no snapshot could undo it."""

    supports_higher_order_operators = True

    def __init__(self, module: Any) -> None:
        super().__init__()
        filled = ((name, x) for name, x in module.named_parameters() if not torch.nn.parameter.is_lazy(x) and x.numel())
        self._names = {x.untyped_storage().data_ptr(): name for name, x in filled if not x.is_meta}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        is_write = isinstance(op, torch._ops.OpOverload) and op._schema.is_mutable and torch.is_tensor(arguments[0])
        if (
            is_write
            and op._schema.arguments[0].is_write
            and (name := self._names.get(arguments[0].untyped_storage().data_ptr()))
        ):
            raise GgmlNdError(f"the model changes its parameter {name}, which cannot be state; make it a buffer")
        return op(*arguments, **(keywords or {}))


def _call(module: Any, entry: str, example: Example) -> tuple[Example, list[Array], set[tuple[int, str]]]:
    """The inputs as the call leaves them, its results, and the modules' attributes that it assigns."""
    given, assigned, assign = example.copy(), set[tuple[int, str]](), torch.nn.Module.__setattr__

    def noting(part: Any, name: str, value: Any) -> None:
        assigned.add((id(part), name))
        assign(part, name, value)

    with seeded(), FixedNoise(), _WeightGuard(module), mock.patch.object(torch.nn.Module, "__setattr__", noting):
        results = tensors_in(method_of(module, entry)(*given.arguments, **given.keywords))
    return given, [as_numpy(x).copy() for x in results], assigned


def _other_value(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return ~value if value.dtype == torch.bool else torch.where(value.isfinite(), value * 2 + 1, 0).to(value.dtype)
    return value * 2 + 1


def _reads_any(module: Any, step: CallStep, paths: Sequence[str]) -> bool:
    """Whether the call ends otherwise if these attributes start with other values."""
    step.before.restore()
    try:
        for where in (step.before.attributes[path] for path in paths):
            where.put(_other_value(where.get()))
        results = _call(module, step.entry, step.example)[1]
        return error_of(results, step.results) > _SAME or bool(step.after.differences(Snapshot(module)))
    except Exception:
        return True
    finally:
        step.after.restore()


def step_of(module: Any, entry: str, example: Example, before: Snapshot) -> CallStep:
    """Makes one call, on a module that is as in `before`.

    An attribute that gets its old value again is noted too, since other inputs may change it, as they do a running
    maximum.
    """
    given, results, assigned = _call(module, entry, example)
    pairs, after = enumerate(zip(given.tensors, example.tensors)), Snapshot(module)
    written = {at: as_numpy(x) for at, (x, old) in pairs if x._version or error_of([as_numpy(x)], [as_numpy(old)])}
    step = CallStep(entry, example, before, after, results, written, before.differences(after))
    own = (
        (path, x) for path, x in before.attributes.items() if len(x.keys) == 2 and (id(x.module), x.keys[1]) in assigned
    )
    touched = [*before.touched(after), *(path for path, x in own if type(x.get()) in (int, float))]
    touched = [path for path in touched if path not in step.changed]
    is_read = bool(touched) and _reads_any(module, step, touched)
    return step._replace(
        renewed=[x for x in touched if is_read or not isinstance(before.values[x], str)], reads_renewed=is_read
    )


def steps_of(module: Any, calls: Sequence[tuple[str, Example]]) -> list[CallStep]:
    """Makes the calls in order. The module stays as the last one leaves it."""
    found, snapshot = [], Snapshot(module)
    for entry, example in calls:
        found.append(step_of(module, entry, example, snapshot))
        snapshot = found[-1].after
    return found


def _pairs_to_compare(module: Any, example: Example, other: Example) -> Iterator[tuple[CallStep, CallStep]]:
    """Yields pairs of steps whose outcomes must be equal: a call as the first one, and the same call after others."""
    with left_as_found(module):
        first, second, third = steps_of(module, [(FORWARD, inputs) for inputs in (example, other, example)])
    yield first, third
    if first.changed:  # a layer may have calibrated itself on its first input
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
        try:
            pairs = list(_pairs_to_compare(module, example, other))
            break
        except GgmlNdError:
            raise
        except Exception:
            continue
    return not any(
        a.written or a.reads_renewed or a.after.differences(b.after) or error_of(b.results, a.results) > _SAME
        for a, b in pairs
    )
