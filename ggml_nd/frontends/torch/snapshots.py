"""Snapshots of all that a module's attributes reach, which show what a call changes and can undo it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
from collections import OrderedDict, deque
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

_MOST_COPIED = 1 << 24  # a larger tensor is a weight, and export itself records a write to one
_HOOKS = frozenset(name for name in vars(torch.nn.Module()) if "hooks" in name)  # they hold no state, and are many
_DEEPEST = 6  # levels of containers and plain objects below a module


def _contents(container: Any) -> list[Any]:
    """A container's items as a list. A dict gives each key followed by its value."""
    return [x for pair in container.items() for x in pair] if isinstance(container, dict | _Slots) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    """Puts back what `_contents` gave. It uses the built-in type's methods, as a subclass may forbid its own."""
    if isinstance(container, _Slots):
        return container.update(zip(contents[::2], contents[1::2]))
    kind: Any = next(kind for kind in (OrderedDict, dict, set, deque, list) if isinstance(container, kind))
    kind.clear(container)
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2]):
            kind.__setitem__(container, key, value)
    else:
        (kind.update if kind is set else kind.extend)(container, contents)


class _Slots(MutableMapping[str, Any]):
    """The attributes of an object that has `__slots__`, as a dict."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name, None)

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        members = (
            pair for kind in type(self._owner).__mro__ if "__slots__" in vars(kind) for pair in vars(kind).items()
        )
        return (name for name, member in members if inspect.ismemberdescriptor(member) and hasattr(self._owner, name))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _with_item(container: Any, keys: Sequence[Any], value: Any) -> Any:
    """The container with a value at these keys. A tuple on the way is made anew, and any other is changed."""
    if not keys:
        return value
    old = keys[0](container) if keys[0] in (vars, _Slots) else container[keys[0]]
    if (new := _with_item(old, keys[1:], value)) is old:
        return container
    if isinstance(container, tuple):
        items = (new if place == keys[0] else item for place, item in enumerate(container))
        return getattr(type(container), "_make", type(container))(items)
    container[keys[0]] = new
    return container


def _writes_to(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


class ModuleAttribute(NamedTuple):
    """Where a value lies: the keys that lead to it from a module. The keys `vars` and `_Slots` step into an object."""

    owner: str  # the path of the module
    module: Any
    keys: tuple[Any, ...]

    def inner(self, key: Any) -> ModuleAttribute:
        return ModuleAttribute(self.owner, self.module, (*self.keys, key))

    def get(self) -> Any:
        try:
            return functools.reduce(
                lambda item, key: key(item) if key in (vars, _Slots) else item[key], self.keys, self.module
            )
        except (LookupError, TypeError):
            return None

    def put(self, value: Any) -> None:
        _with_item(self.module, self.keys, value)


class Snapshot:
    """Every number and tensor that a module's attributes reach, by its path.

    Without `copies_arrays` it can undo only changes to containers, but makes no op that an export would record.
    """

    def __init__(self, module: Any, copies_arrays: bool = True) -> None:
        self.values: dict[str, Any] = {}  # tensors, ints and None as they are, and anything else as text
        self.attributes: dict[str, ModuleAttribute] = {}
        self._copies: list[tuple[Any, Any]] = []
        self._seen: set[int] = set()
        self._copies_arrays = copies_arrays
        self._tensors: dict[str, tuple[Any, int]] = {}  # each with its count of writes
        self._visit_module("", module, 0)

    def _visit_module(self, path: str, module: Any, depth: int) -> None:
        """Records a module and its submodules, which add no depth.

        A class's own numbers count as attributes of each instance.
        """
        for name, part in module.named_modules(prefix=path):
            self._visit(name, vars(part), ModuleAttribute(name, part, (vars,)), depth)
            numbers = {key: x for key, x in vars(type(part)).items() if type(x) in (int, float)}
            self.values |= {f"{name}.{key}".lstrip("."): x for key, x in numbers.items() if key not in vars(part)}

    def _visit(self, path: str, item: Any, where: ModuleAttribute, depth: int) -> None:
        if isinstance(item, torch.Tensor | np.ndarray):
            self.attributes[path] = where
            if self._copies_arrays:
                self._keep_array(path, item)
        elif item is None or isinstance(item, int | float | str | np.generic):
            self.values[path], self.attributes[path] = item if item is None or type(item) is int else repr(item), where
        elif isinstance(item, torch.nn.Module):
            if id(vars(item)) not in self._seen:
                self._visit_module(path, item, depth)
        elif id(item) not in self._seen and depth < _DEEPEST and path.rpartition(".")[2] != "_modules":
            self._seen |= set() if isinstance(item, tuple) else {id(item)}  # layers may start from one tuple
            if isinstance(item, dict | _Slots | list | set | deque):
                self._copies.append((item, _contents(item)))
            if isinstance(item, dict | _Slots):
                for key, value in item.items():
                    if not (key in _HOOKS and type(value) is OrderedDict):
                        self._visit(f"{path}.{key}".lstrip("."), value, where.inner(key), depth + 1)
            elif isinstance(item, list | tuple | deque | set):
                for place, value in enumerate(item):
                    self._visit(f"{path}[{place}]", value, where.inner(place), depth + 1)
            elif hasattr(item, "__dict__") and not (
                inspect.isroutine(item) or inspect.isclass(item) or inspect.ismodule(item)
            ):
                self._visit(path, vars(item), where.inner(vars), depth + 1)
            elif hasattr(item, "__slots__") and not inspect.isclass(item):
                self._visit(path, _Slots(item), where.inner(_Slots), depth + 1)

    def _keep_array(self, path: str, array: Any) -> None:
        if isinstance(array, np.ndarray):
            self._copies.append((array, array.copy()))
            self.values[path] = repr((array.shape, hash(array.tobytes())))
        elif isinstance(array, torch.nn.Parameter) or array.numel() > _MOST_COPIED or array.is_meta:
            self.values[path] = "a weight"
        else:
            self.values[path], self._tensors[path] = array.detach().clone(), (array, _writes_to(array))
            self._copies.append((array, self.values[path]))

    def differences(self, other: Snapshot) -> list[str]:
        def is_same(a: Any, b: Any) -> bool:
            if not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor):
                return type(a) is type(b) and a == b
            return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())

        paths = {**self.values, **other.values}
        return [path for path in paths if not is_same(self.values.get(path), other.values.get(path))]

    def touched(self, other: Snapshot) -> list[str]:
        """The tensors that have been written or replaced since, perhaps with the same values."""
        pairs = ((path, *own, *other._tensors[path]) for path, own in self._tensors.items() if path in other._tensors)
        return [path for path, old, before, new, after in pairs if old is not new or before != after]

    def restore(self) -> None:
        self._tensors = {path: (x, _writes_to(x)) for path, (x, _) in self._tensors.items()}
        for item, old in self._copies:
            if isinstance(item, np.ndarray):
                if item.tobytes() != old.tobytes():
                    item[...] = old
            elif isinstance(item, torch.Tensor):
                if item.shape != old.shape or not torch.equal(item, old):  # through `data`, it counts as no write
                    item.data.resize_as_(old).copy_(old)
            elif len(new := _contents(item)) != len(old) or not all(map(operator.is_, new, old)):
                _refill(item, old)


@contextlib.contextmanager
def left_as_found(module: Any, copies_arrays: bool = True) -> Iterator[Snapshot]:
    """Undoes what calls inside the block change in the module."""
    snapshot = Snapshot(module, copies_arrays)
    try:
        yield snapshot
    finally:
        snapshot.restore()
