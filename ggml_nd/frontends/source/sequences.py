"""Tuples, lists and shapes: items, iteration and comparison."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.source.state import State
from ggml_nd.frontends.source.values import (
    MAX_ITEMS,
    NOT_GIVEN,
    Held,
    NotAMoveError,
    ShapeOf,
    TypeName,
    Unknown,
    described,
    known,
)
from ggml_nd.shapes.questions import Answer, Question, junction, negated
from ggml_nd.shapes.reals import Real
from ggml_nd.shapes.size import Symbolic

SEQUENCES = (tuple, list, range, ShapeOf)
_NUMBERS = (int, float, Symbolic, Real)
S = TypeVar("S", bound=Sequence[Any])


def limited(values: S) -> S:
    if len(values[: MAX_ITEMS + 1]) > MAX_ITEMS:
        raise GgmlNdError(f"a sequence may have at most {MAX_ITEMS:,} items")
    return values


def iterated(state: State, value: Any) -> Iterator[Any]:
    """As Python's iter(), so that it sees changes to a list."""
    value = known(value)
    if isinstance(value, Unknown) and not state.tensors.is_tensor(value) and state.unknowns.take_default(value):
        value = known(value)
    if isinstance(value, ShapeOf):
        value = state.tensors.sizes(value)
    elif state.tensors.is_tensor(value):
        value = state.tensors.move("unbind", value, [], {}, None)
    elif isinstance(value, Unknown):
        raise GgmlNdError(f"how many sizes {value.text} holds is not known; give them, as in {value.name}=2,3")
    if not isinstance(value, tuple | list | range | Iterator):
        raise GgmlNdError(f"{described(value)} has no items")
    return _metered(state, iter(value))


def _metered(state: State, items: Iterator[Any]) -> Iterator[Any]:
    for item in items:
        state.budget.spend()
        yield item


def listed(state: State, value: Any) -> list[Any]:
    return limited(list(itertools.islice(iterated(state, value), MAX_ITEMS + 1)))


def concrete(state: State, value: Any) -> Any:
    return state.tensors.sizes(value) if isinstance(value := known(value), ShapeOf) else value


def position(state: State, index: Any) -> int | slice:
    """An index into a sequence."""
    if not isinstance(index := known(index), slice):
        return state.scalars.whole(index, "an index into a sequence")
    ends = [
        None if known(end) is None else state.scalars.whole(end, "an index")
        for end in (index.start, index.stop, index.step)
    ]
    if ends[2] == 0:
        raise GgmlNdError("a slice's step cannot be 0")
    return slice(*ends)


def item(state: State, owner: Any, index: Any, target: str = "") -> Any:
    """`target` is the name that a new size should take."""
    owner, index = known(owner), known(index)
    if isinstance(owner, ShapeOf) and owner.part == slice(None) and owner.tensor.shape is None:
        where = position(state, index)
        if isinstance(where, int):
            return state.unknowns.extent(owner.tensor, where, target)
        if where.step is None:
            return ShapeOf(owner.tensor, where)
    if isinstance(owner, SEQUENCES):
        values = concrete(state, owner)
        try:
            return values[position(state, index)]
        except IndexError:
            raise GgmlNdError(f"index {index} is out of range for {len(values)} items") from None
    if isinstance(owner, dict):
        if not isinstance(index, str) or index not in owner:
            raise GgmlNdError(f"the dictionary has no key {described(index)}")
        return owner[index]
    state.tensors.reconsider(owner)
    if isinstance(owner, Unknown) and isinstance(index, int | str) and not state.tensors.is_tensor(owner):
        return member(state, owner, index if isinstance(index, int) else f"[{index}")
    return state.computing.item(owner, index)


def member(state: State, owner: Unknown, key: str | int) -> Any:
    """An attribute, an item, or with "[" before it a dictionary's entry."""
    if owner.change:
        raise GgmlNdError(f"{owner.text} cannot be read after {owner.change}")
    if key not in owner.members:
        if isinstance(key, int):
            text, name = f"{owner.text}[{key}]", f"{owner.name}_{key}" if key >= 0 else f"{owner.name}__{-key}"
        else:
            text, name = (f"{owner.text}[{key[1:]!r}]", key[1:]) if key[0] == "[" else (f"{owner.text}.{key}", key)
        owner.members[key] = state.unknowns.new(text, name)
        owner.members[key].item_of = owner if isinstance(key, int) else None
    return owner.members[key]


def optional(state: State, owner: Unknown, prefix: str, key: Any = None, default: Any = None) -> Any:
    """`getattr(config, key, default)` or `config.get(key, default)`, which is read like an argument with a default."""
    if not isinstance(key, str) or not key.isidentifier() or state.tensors.is_tensor(owner):
        raise GgmlNdError("this needs an object and a name in quotes")
    if isinstance(found := member(state, owner, prefix + key), Unknown) and found.default is NOT_GIVEN:
        found.default, found.annotation = default, "float" if isinstance(default, float) else found.annotation
        if isinstance(default, tuple | list | str):
            state.unknowns.take_default(found)
    return found


def combined(state: State, left: Any, op: ast.operator, right: Any) -> Any:
    """`+` and `*` where an operand is a sequence."""
    a, b = concrete(state, left), concrete(state, right)
    if isinstance(op, ast.Add):
        a, b = (tuple(listed(state, x)) if isinstance(x, Unknown) else x for x in (a, b))
        if type(a) is not type(b) or isinstance(a, range):
            raise GgmlNdError(f"Python cannot add {described(b)} to {described(a)}")
        return limited(a + b)
    values, count = (a, b) if isinstance(a, tuple | list) else (b, a)
    if not isinstance(op, ast.Mult) or not isinstance(values, tuple | list):
        raise GgmlNdError("a tuple or a list may use only + and *")
    return limited(values * min(state.scalars.whole(count, "the count"), MAX_ITEMS + 1))


def decided(state: State, value: Any, example: str) -> Any:
    """A value on which a branch depends, and that is no size."""
    if isinstance(value := known(value), Unknown) and not state.tensors.is_tensor(value):
        if not state.unknowns.take_default(value):
            raise GgmlNdError(f"this depends on {value.text}; choose its value, as in {value.name}={example}")
        return known(value)
    return value


def truth(state: State, value: Any) -> Answer:
    value = known(value)
    if not (isinstance(value, Unknown) and value.annotation == "int"):
        value = concrete(state, decided(state, value, "True"))
    if isinstance(value, Question):
        return value
    if state.tensors.is_tensor(value):
        raise GgmlNdError("a branch on a tensor's values is not supported")
    if isinstance(value, Symbolic | Real | Unknown):
        return negated(state.scalars.compare(value, ast.Eq(), 0))
    return bool(value)


def equal(state: State, left: Any, right: Any, depth: int = 3) -> Answer:
    a, b = concrete(state, left), concrete(state, right)
    for value, other in ((a, b), (b, a)):
        if isinstance(value, Unknown) and not isinstance(other, (*_NUMBERS, Unknown)) | isinstance(other, bool):
            if isinstance(other, tuple | list) and len(other) < 8:
                raise GgmlNdError(f"how many sizes {value.text} holds is not known; give them, as in {value.name}=2,3")
            decided(state, value, described(other).strip("'"))
    a, b = known(a), known(b)
    if state.tensors.is_tensor(a) or state.tensors.is_tensor(b) or not depth:
        raise GgmlNdError("this comparison is not supported")
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        if type(a) is not type(b) or len(a) != len(b):
            return False
        state.budget.spend(len(a))
        return junction("and", [equal(state, m, n, depth - 1) for m, n in zip(a, b)])
    if isinstance(a, (*_NUMBERS, Unknown)) and isinstance(b, (*_NUMBERS, Unknown)):
        return state.scalars.compare(a, ast.Eq(), b)
    if TypeName("") in (a, b):
        raise NotAMoveError("a branch on a tensor's type is not supported here")
    plain = (*_NUMBERS, str, type(None), tuple, list, TypeName)
    if not (isinstance(a, plain) and isinstance(b, plain)):
        raise GgmlNdError(f"{described(a)} and {described(b)} cannot be compared")
    return isinstance(a, str | type(None) | TypeName) and a == b


def identical(state: State, left: Any, right: Any) -> bool:
    a, b = known(left), known(right)
    value, constant = (b, a) if a is None or isinstance(a, bool) else (a, b)
    if constant is not None and not isinstance(constant, bool):
        raise GgmlNdError("only None, True and False can be tested with `is`")
    if isinstance(value, Question):
        return state.decisions.decide(value) is constant
    if isinstance(value, Unknown) and value.annotation == "tensor" and value.default is None:
        state.unknowns.take_shape(value)
        if value.shape is None:
            state.unknowns.take_default(value)
    return decided(state, value, f"{constant}, or give its shape" if constant is None else "True") is constant


def contains(state: State, values: Any, wanted: Any) -> Answer:
    options: Iterable[Any] = listed(state, values)
    if isinstance(wanted, Held):
        raise GgmlNdError("this comparison is not supported")
    return junction("or", [equal(state, wanted, option) for option in options])
