"""Scopes: which module of the model a value belongs to, and where it stands in that module's order."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Frame(NamedTuple):
    """One level of the scope that a value was made in."""

    path: str  # from the model's root
    kind: str  # the module's class, if it is known
    entry: int  # tells two calls of one module apart
    is_hoisted: bool = False  # whether it holds only a part of the module at `path`, and `kind` names that part


_scope: ContextVar[tuple[Frame, ...]] = ContextVar("scope", default=())
_fixed_serial: ContextVar[float] = ContextVar("serial", default=0)
_serials = itertools.count(1)


@contextmanager
def within(scope: tuple[Frame, ...], serial: float = 0) -> Iterator[None]:
    """Values made in the block get this scope. With `serial`, they also take that place in the order of creation."""
    tokens = _scope.set(scope), _fixed_serial.set(serial)
    try:
        yield
    finally:
        _scope.reset(tokens[0])
        _fixed_serial.reset(tokens[1])


def next_position() -> tuple[tuple[Frame, ...], float]:
    """The scope and the serial number of a value that is made now."""
    return _scope.get(), _fixed_serial.get() or next(_serials)


def entered(name: str, kind: str = "") -> tuple[Frame, ...]:
    """The present scope, extended by a dotted path. Without a kind, each list item on the path is a scope too."""
    scope, parts = _scope.get(), name.split(".")
    prefix = f"{scope[-1].path}." if scope else ""
    items = [end for end in range(1, len(parts)) if parts[end - 1].isdecimal() and not kind]
    on_the_way = (Frame(prefix + ".".join(parts[:end]), "", 0) for end in items)
    return (*scope, *on_the_way, Frame(prefix + name, kind, next(_serials)))


def kind_of(frame: Frame) -> str:
    """The scope's class. One that has none is named after its path, so that `blocks.3` is a "block"."""
    last = re.sub(r"(\.\d+)+$", "", frame.path).rpartition(".")[2]
    return frame.kind or (last.removesuffix("s") or last if frame.path[-1:].isdigit() else last)


def common_scope(scopes: Iterable[tuple[Frame, ...]]) -> tuple[Frame, ...]:
    return tuple(frames[0] for frames in itertools.takewhile(lambda frames: len(set(frames)) == 1, zip(*scopes)))
