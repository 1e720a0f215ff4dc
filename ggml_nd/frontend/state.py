"""Finds state that a model keeps between calls, which an exported graph would freeze at its present value."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontend.arguments import Example
from ggml_nd.frontend.comparing import error_of

_MOST_COPIED = 1 << 24  # a larger tensor is a weight, and export itself records a write to one
_DEEPEST = 6  # levels of containers and plain objects below a module
_SAME = 1e-5  # threads may sum in another order from run to run


class _Snapshot:
    """Every number and tensor that a module's attributes reach, by its path."""

    def __init__(self, module: Any) -> None:
        self._values: dict[str, Any] = {}
        self._copies: list[tuple[Any, Any]] = []
        self._seen: set[int] = set()
        for path, part in module.named_modules():
            self._visit(path, vars(part), 0)

    def _visit(self, path: str, item: Any, depth: int) -> None:
        if isinstance(item, torch.Tensor | np.ndarray):
            self._keep_array(path, item)
        elif item is None or isinstance(item, int | float | str | np.generic):
            self._values[path] = repr(item)
        elif id(item) not in self._seen and depth < _DEEPEST and not isinstance(item, torch.nn.Module):
            self._seen.add(id(item))
            if isinstance(item, dict | list | set | deque):
                self._copies.append((item, copy.copy(item)))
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
                np.copyto(item, old, where=item != old) if item.flags.writeable else None
            elif isinstance(item, torch.Tensor):
                if item.shape != old.shape or not torch.equal(item, old):
                    item.data.resize_as_(old).copy_(old)
            else:
                item.clear()
                item.update(old) if isinstance(item, dict | set) else item.extend(old)


@contextlib.contextmanager
def left_as_found(module: Any) -> Iterator[_Snapshot]:
    """Undoes what calls inside the block change in the module."""
    snapshot = _Snapshot(module)
    try:
        yield snapshot
    finally:
        snapshot.restore()


def _with_other_values(example: Example) -> Example:
    rolled = (x.flatten().roll(1).view(x.shape) for x in example.tensors)
    return example.with_tensors([x * 0.75 if x.is_floating_point() else x for x in rolled])


def _after(module: Any, calls: list[Example]) -> tuple[_Snapshot, list[Any]]:
    with left_as_found(module), torch.random.fork_rng([]):
        results = [call.results_of(module) for call in calls]
        return _Snapshot(module), results[-1]


def require_stateless(module: Any, example: Example) -> None:
    """A call may fill a cache or record a result. But the next must then end as if it had been the first."""
    try:
        changed = _Snapshot(module).differences(_after(module, [example])[0])
    except Exception:  # a model whose ops are supplied need not run in PyTorch
        return
    if not changed:
        return
    with contextlib.suppress(Exception):
        other = _with_other_values(example)
        (fresh, wanted), (used, found) = _after(module, [other]), _after(module, [example, other])
        remembered = fresh.differences(used)
        if not remembered and error_of(found, wanted) <= _SAME:
            return
        changed = remembered or changed
    kind, path = "buffer" if "_buffers." in changed[0] else "attribute", changed[0].replace("_buffers.", "")
    advice = "is it in eval()?" if module.training else "pass it in as an input, and return its new value"
    raise GgmlNdError(f"the model changes its {kind} {path} from call to call, and a port keeps no state; {advice}")
