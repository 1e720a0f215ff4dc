"""One call of a module's method. This file imports no torch, as the package exports its class."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Call:
    """An example call of the method `entry`. A list of them, in a user's order, is the example of a whole program.

    `inputs` is a tensor, a tuple, or a dict of keywords. A size that differs between an entry's calls is open, and
    `dynamic_shapes` opens others, as in `torch.export.export`.
    """

    entry: str
    inputs: Any = ()
    dynamic_shapes: Any = None


def calls_in(example: Any) -> list[Call]:
    """The calls that an example is made of, or none if it holds the inputs of one."""
    items = list(example) if isinstance(example, list | tuple) else [example]
    return items if all(isinstance(item, Call) for item in items) else []
