"""What a model keeps between calls, and what each of its entries does to that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ggml_nd.calls.node import Node
from ggml_nd.shapes.size import Atom, Size

CAPACITY = "capacity"  # the open size that limits every cache
# The state's lengths are open sizes whose names start with these: a cache's or a counter's, and any other tensor's.
PAST, KEPT = "n_past", "n_kept"
RESET = "reset"  # the entry that writes the state's first values
REWIND = "rewind"  # a session's other method, which no entry can be called either


def is_state_length(atom: Atom) -> bool:
    """Such a size can be 0 while tensors that depend on it have elements, as positions after an empty past do."""
    return isinstance(atom, str) and atom.startswith((PAST, KEPT))


def limit_of(length: str) -> str:
    """The open size that limits the length of a tensor that is no cache."""
    return f"max_{length}"


@dataclass(frozen=True, eq=False)
class StateTensor:
    """A cache lies as [row, capacity, heads, batch], and any other tensor contiguously at the start of its memory."""

    member: str  # of the state's struct in C
    index: int | None  # if that member is an array
    leaf: Node
    is_cache: bool
    may_be_nan: bool = False  # whether finite inputs can put NaN or an infinity there


class Transition(NamedTuple):
    """What an entry needs of the state's numbers, and what it makes of them."""

    lengths: Mapping[str, Size] = {}  # the new values of those that it changes
    flags: Mapping[str, bool] = {}  # the same
    needs: Mapping[str, str] = {}  # the flags that must be set, each with the error where it is not
    written: Sequence[int] = ()  # the inputs that it writes in place; their new values are its last outputs
    is_divisible: bool = False  # whether feeding its one input in pieces gives the same as feeding it whole


class StateLayout(NamedTuple):
    tensors: Sequence[StateTensor] = ()
    lengths: Mapping[str, int] = {}  # with their values at the start
    flags: Mapping[str, bool] = {}  # the same; each says whether some tensors have been set
    cached: Sequence[str] = ()  # the lengths that the capacity limits
    limited: Sequence[str] = ()  # the lengths that have a limit of their own
    no_rewind: str = "it has no cache"  # the reason, or "" if it can rewind its one cached length

    @property
    def sizes(self) -> list[str]:
        """The open sizes that are read from the state."""
        return [*self.lengths, CAPACITY, *map(limit_of, self.limited)]
