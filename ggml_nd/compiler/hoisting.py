"""Loop-invariant code motion for modules: a mask or table that several need is built once, before the first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.origins import Dependence, dependences
from ggml_nd.compiler.ir.scopes import Frame, common_scope, kind_of, within
from ggml_nd.compiler.ir.value import Leaf, Value, needed, rewritten
from ggml_nd.shapes.dtypes import I32
from ggml_nd.traversal import postorder

Scope = tuple[Frame, ...]
_MOST_INLINE_STEPS = 12  # more become a function of their own


def _is_worth_sharing(value: Value) -> bool:
    """A move or a single cheap step reads better where it is used than as one more parameter."""
    if value.is_moved or value.op.is_literal or isinstance(value.op, Leaf):
        return False
    is_mask = isinstance(value.op, ops.Band | ops.CausalMask | ops.DenseMask)
    return (
        is_mask
        or value.dtype == I32
        or any(x.unmoved.inputs or isinstance(x.unmoved.op, ops.Band) for x in value.inputs)
    )


def _merged(outputs: Sequence[Value]) -> tuple[list[Value], dict[Value, Scope]]:
    """Common subexpressions across modules, and for each the scope that holds all its former copies."""
    kinds, numbers, seen = dependences(outputs), dict[Value, int](), dict[Any, int]()
    copies = defaultdict[int, list[Value]](list)
    for value in (value for value, kind in kinds.items() if kind < Dependence.ACTIVATION):
        key = (value.op.key, value.shape, value.dtype, *(numbers[x] for x in value.inputs))
        numbers[value] = seen.setdefault(key, len(seen))
        copies[numbers[value]] += [value] * _is_worth_sharing(value)
    first = {value: min(group, key=lambda x: x.serial) for group in copies.values() for value in group}
    made: dict[Value, Value] = {}
    for value in postorder(outputs, lambda x: x.inputs if first.get(x, x) is x else [first[x]]):
        made[value] = (
            value.remade([made[x] for x in value.inputs]) if first.get(value, value) is value else made[first[value]]
        )
    shared = (group for group in copies.values() if len(group) > 1 and first[group[0]] in made)
    return [made[x] for x in outputs], {made[first[group[0]]]: common_scope(x.scope for x in group) for group in shared}


def _passed_on(values: Sequence[Value], kinds: dict[Value, Dependence]) -> dict[Value, Scope]:
    """What one module computes for itself and hands to others of its class, as T5's first block does with its bias."""
    readers = defaultdict[Value, list[Value]](list)
    for value in values:
        for x in value.inputs:
            readers[x].append(value)
    found = {}
    for value in (x for x in values if kinds[x] < Dependence.ACTIVATION and x.unmoved.inputs):
        for reader in readers[value]:
            depth = len(outer := common_scope([value.scope, reader.scope]))
            kinds_there = [kind_of(frame) for x in (value, reader) for frame in x.scope[depth : depth + 1]]
            is_sibling = len(kinds_there) == 2 and len(set(kinds_there)) == 1
            if is_sibling and any(_is_within(x, value.scope[: depth + 1]) for x in readers[value]):
                found[value] = outer
    return found


def _is_within(value: Value, scope: Scope) -> bool:
    return value.scope[: len(scope)] == scope


def _made_in(scope: Scope, value: Value, taken: set[Value]) -> list[Value]:
    """The value, and all that it needs from within the scope."""
    return postorder([value], lambda x: [y for y in x.inputs if _is_within(y, scope)], taken)


def _converted_arguments(values: Sequence[Value]) -> dict[Value, Scope]:
    """A computed index becomes i32 in the module that passes it, so that every embedding has the same function."""
    casts = (x for x in values if isinstance(x.op, ops.Cast) and x.dtype == I32 and x.scope)
    return {
        x: x.scope[:-1] for x in casts if not _is_within(x.inputs[0], x.scope) and not x.inputs[0].unmoved.op.is_literal
    }


def _name_of(values: Sequence[Value]) -> str:
    if isinstance(values[-1].op, ops.DenseMask):
        return "attention_bias" if ops.leaves_in(values[-1:], ops.Constant) else "attention_mask"
    return next((value.label for value in reversed(values) if value.label), "shared")


def _new_scopes(part: Sequence[Value], outer: Scope, staying: set[Frame]) -> dict[Value, Scope]:
    """A module that moves whole, such as an embedding, keeps its frame. A long part gets a frame of its own."""
    inner = {value: tuple(frame for frame in value.scope[len(outer) :] if frame not in staying) for value in part}
    if sum(not value.is_moved for value in part) <= _MOST_INLINE_STEPS and not any(inner.values()):
        return dict.fromkeys(part, outer)
    owner = [frame for frame in common_scope(value.scope for value in part) if frame in staying][-1]
    own = Frame(owner.path, _name_of(part), owner.entry, is_hoisted=True)
    return {value: (*outer, own, *inner[value]) for value in part}


def with_shared_values_hoisted(outputs: Sequence[Value]) -> list[Value]:
    outputs, targets = _merged(_moved_out(outputs, _converted_arguments(needed(outputs))))
    return _moved_out(outputs, targets | _passed_on(needed(outputs), dependences(outputs)))


def _moved_out(outputs: Sequence[Value], targets: dict[Value, Scope]) -> list[Value]:
    """Moves each of these values to its outer scope, with all that it needs from the module that it leaves."""
    values = needed(outputs)
    parts = defaultdict[Scope, dict[Value, None]](dict)  # by the module that they leave
    moving: set[Value] = set()
    for value, outer in sorted(targets.items(), key=lambda item: len(item[1])):
        child = value.scope[: len(outer) + 1]
        if len(child) > len(outer) and value not in moving:
            own = _made_in(child, value, moving)
            parts[child] |= dict.fromkeys(own)
            moving.update(own)
    starts: dict[Scope, float] = {}
    staying = {frame for value in values if value not in moving and not value.op.is_literal for frame in value.scope}
    for value in (value for value in values if not value.op.is_literal):
        for child in (value.scope[:depth] for depth in range(1, len(value.scope) + 1) if value.scope[:depth] in parts):
            starts[child] = min(value.serial, starts.get(child, value.serial))
    places: dict[Value, tuple[Scope, float]] = {}
    for child, part in parts.items():
        scopes = _new_scopes(ordered := sorted(part, key=lambda x: x.serial), child[:-1], staying | {child[-1]})
        places |= {x: (scopes[x], starts[child] - 1 / (2 + at)) for at, x in enumerate(ordered)}

    def change(old: Value, value: Value) -> Value:
        if old not in places or (not value.inputs and value.op.is_literal):
            return value
        with within(*places[old]):
            moved = Value(value.op, value.inputs, value.shape, value.dtype, value.facts)
        moved.label = value.label
        return moved

    return rewritten(outputs, change)
