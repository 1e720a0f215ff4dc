"""Finds state that a model keeps between calls, which an exported graph would freeze at its present value."""

from __future__ import annotations

import contextlib
import inspect
import operator
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.arguments import Example
from ggml_nd.frontends.torch.comparing import error_of
from ggml_nd.runtime.memory import Array

_MOST_COPIED = 1 << 24  # a larger tensor is a weight, and export itself records a write to one
_DEEPEST = 6  # levels of containers and plain objects below a module
_SAME = 1e-5  # threads may sum in another order from run to run


def _contents(container: Any) -> list[Any]:
    """A container's items as a list. A dict gives each key followed by its value."""
    return [x for pair in container.items() for x in pair] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    """Puts back what `_contents` gave. It uses the built-in type's methods, as a subclass may forbid its own."""
    kind: Any = next(kind for kind in (OrderedDict, dict, set, deque, list) if isinstance(container, kind))
    kind.clear(container)
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2]):
            kind.__setitem__(container, key, value)
    else:
        (kind.update if kind is set else kind.extend)(container, contents)


class _Snapshot:
    """Every number and tensor that a module's attributes reach, by its path."""

    def __init__(self, module: Any) -> None:
        self._values: dict[str, Any] = {}
        self._copies: list[tuple[Any, Any]] = []
        self._seen: set[int] = set()
        self._visit_module("", module, 0)

    def _visit_module(self, path: str, module: Any, depth: int) -> None:
        """Records a module and its submodules, which add no depth.

        A class's own numbers count as attributes of each instance.
        """
        for name, part in module.named_modules(prefix=path):
            self._visit(name, vars(part), depth)
            numbers = {key: x for key, x in vars(type(part)).items() if type(x) in (int, float)}
            self._values |= {
                f"{name}.{key}".lstrip("."): repr(x) for key, x in numbers.items() if key not in vars(part)
            }

    def _visit(self, path: str, item: Any, depth: int) -> None:
        if isinstance(item, torch.Tensor | np.ndarray):
            self._keep_array(path, item)
        elif item is None or isinstance(item, int | float | str | np.generic):
            self._values[path] = repr(item)
        elif isinstance(item, torch.nn.Module):
            if id(vars(item)) not in self._seen:
                self._visit_module(path, item, depth)
        elif id(item) not in self._seen and depth < _DEEPEST and path.rpartition(".")[2] != "_modules":
            self._seen.add(id(item))
            if isinstance(item, dict | list | set | deque):
                self._copies.append((item, _contents(item)))
            if isinstance(item, dict):
                for key, value in item.items():
                    self._visit(f"{path}.{key}".lstrip("."), value, depth + 1)
            elif isinstance(item, list | tuple | deque | set):
                for place, value in enumerate(item):
                    self._visit(f"{path}[{place}]", value, depth + 1)
            elif hasattr(item, "__dict__") and not (
                inspect.isroutine(item) or inspect.isclass(item) or inspect.ismodule(item)
            ):
                self._visit(path, vars(item), depth + 1)

    def _keep_array(self, path: str, array: Any) -> None:
        if isinstance(array, np.ndarray):
            self._copies.append((array, array.copy()))
            self._values[path] = repr((array.shape, hash(array.tobytes())))
        elif isinstance(array, torch.nn.Parameter) or array.numel() > _MOST_COPIED or array.is_meta:
            self._values[path] = "a weight"
        else:
            self._values[path] = array.detach().clone()
            self._copies.append((array, self._values[path]))

    def differences(self, other: _Snapshot) -> list[str]:
        def is_same(a: Any, b: Any) -> bool:
            if not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor):
                return type(a) is type(b) and a == b
            return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())

        paths = {**self._values, **other._values}
        return [path for path in paths if not is_same(self._values.get(path), other._values.get(path))]

    def restore(self) -> None:
        for item, old in self._copies:
            if isinstance(item, np.ndarray):
                if item.tobytes() != old.tobytes():
                    item[...] = old
            elif isinstance(item, torch.Tensor):
                if item.shape != old.shape or not torch.equal(item, old):
                    item.data.resize_as_(old).copy_(old)
            elif len(new := _contents(item)) != len(old) or not all(map(operator.is_, new, old)):
                _refill(item, old)


@contextlib.contextmanager
def left_as_found(module: Any) -> Iterator[_Snapshot]:
    """Undoes what calls inside the block change in the module."""
    snapshot = _Snapshot(module)
    try:
        yield snapshot
    finally:
        snapshot.restore()


_Outcome = tuple[_Snapshot, list[Array]]


def _call(module: Any, inputs: Example) -> _Outcome:
    """Calls the module with a fixed random seed, and gives its state afterwards and its results."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        results = inputs.results_of(module)
    return _Snapshot(module), results


def _pairs_to_compare(module: Any, example: Example, other: Example) -> Iterator[tuple[_Outcome, _Outcome]]:
    """Yields pairs of outcomes that must be equal: a call as the first one, and the same call after others."""
    with left_as_found(module) as before:
        first, second, third = (_call(module, inputs) for inputs in (example, other, example))
    yield first, third
    if before.differences(first[0]):  # a layer may have calibrated itself on its first input
        with left_as_found(module):
            alone = _call(module, other)
        yield alone, second


def require_stateless(module: Any, example: Example) -> None:
    """Refuses a model whose call depends on earlier calls.

    It may fill a cache or record its result, if it always ends the same.
    """
    pairs, before = [], _Snapshot(module)
    for other in (example.perturbed(), example):
        # Errors are ignored: a model may refuse other values, and one with supplied ops need not run in PyTorch at all.
        with contextlib.suppress(Exception):
            pairs = list(_pairs_to_compare(module, example, other))
            break
    for (fresh, wanted), (used, found) in pairs:
        if fresh.differences(used) or error_of(found, wanted) > _SAME:
            what = "gives other results when it is called again"
            for path in (fresh.differences(used) or before.differences(used))[:1]:
                kind = "buffer" if "_buffers." in path else "attribute"
                what = f"changes its {kind} {path.replace('_buffers.', '')} from call to call"
            advice = "is it in eval()?" if module.training else "pass it in as an input, and return its new value"
            raise GgmlNdError(f"the model {what}, and a port keeps no state; {advice}")
