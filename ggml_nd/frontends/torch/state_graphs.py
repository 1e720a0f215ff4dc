"""Turns the state that goes into a pure function and comes out of it into reads, appends and writes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ggml_nd.calls.state import StateTensor
from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.scopes import Frame, common_scope, within
from ggml_nd.compiler.ir.value import Source, Value, facts_of, needed, rewritten
from ggml_nd.compiler.ir.views import behind_moves, layout_after
from ggml_nd.shapes.dtypes import F32, I32
from ggml_nd.shapes.layout import Layout
from ggml_nd.shapes.reals import as_number

Scope = tuple[Frame, ...]
# How far from a neighbour's serial number a value is put. A read goes before what is hoisted out of its first reader.
_NEXT_TO, _BEFORE_HOISTED = 0.001, 0.75


class Slot(NamedTuple):
    """One tensor of the state, as an entry's pure function has it."""

    tensor: StateTensor
    owner: str  # the path of the module that holds it
    axis: int | None  # along which it grows, if it is a cache
    old: Value  # the input
    new: Value | None  # None if the entry does not write it


def bare(value: Value) -> Value:
    """The value before any steps that leave each element as and where it is."""
    while True:
        before, moves = behind_moves(value)
        if (
            before is not value
            and before.shape == value.shape
            and layout_after(Layout.dense(before.shape), moves) == Layout.dense(value.shape)
        ):
            value = before
        elif isinstance(value.op, ops.Exact) or (isinstance(value.op, ops.Cast) and value.inputs[0].dtype == I32):
            value = value.inputs[0]
        else:
            return value


def appended_rows(old: Value, new: Value, axis: int) -> list[Value] | None:
    """What follows the old tensor in the new one, if that is the old one joined with more along this axis."""
    if (new := bare(new)) is old:
        return []
    before = appended_rows(old, new.inputs[0], axis) if new.op == ops.Concat(axis) else None
    return None if before is None else [*before, *new.inputs[1:]]


def _memory(tensor: StateTensor, like: Value) -> Value:
    return Value(ops.StateRead(Source(tensor.member, like.source.carrier), tensor), (), ())


def _outside_layers(scope: Scope, owner: str, layers: Collection[str]) -> Scope:
    """A module without children, such as a Linear, touches only its own state, so that all of its class look alike."""
    return scope[:-1] if scope and scope[-1].path in layers and scope[-1].path != owner else scope


def _joined(rows: Sequence[Value], axis: int) -> Value:
    return ops.cast(ops.concat(rows, axis) if len(rows) > 1 else rows[0], F32)


def _append(slot: Slot, axis: int, rows: Sequence[Value], joined: Value) -> Value:
    with within(joined.scope, joined.serial):
        new = _joined(rows, axis)
        cells = ops.cast(ops.affine(ops.arange(new.shape[axis]), 1.0, as_number(slot.old.shape[axis])), I32)
        operands = [_memory(slot.tensor, slot.old), new, cells]
        return ops.cast(Value(ops.Append(axis), operands, joined.shape, F32, facts_of([joined, cells])), joined.dtype)


def keep(slot: Slot, values: Sequence[Value], layers: Collection[str]) -> Value:
    """The write of a slot's new value, right after the module that makes it. `values` are those of the whole graph."""
    assert slot.new is not None
    rows = None if slot.axis is None else appended_rows(slot.old, slot.new, slot.axis)
    made = bare(slot.new) if rows else slot.new
    scope, serial = _outside_layers(made.scope, slot.owner, layers), made.serial
    if scope != made.scope:
        serial = max(x.serial for x in values if (x.scope == made.scope and not x.op.is_literal) or x is made)
    with within(scope, serial + _NEXT_TO):
        start, new = (
            (slot.old.shape[slot.axis], _joined(rows, slot.axis)) if rows and slot.axis is not None else (0, made)
        )
        return Value(ops.Keep(slot.axis, start), [_memory(slot.tensor, slot.old), ops.cast(new, F32)], ())


def _read(slot: Slot, readers: Sequence[Value], values: Sequence[Value], layers: Collection[str]) -> Value:
    """The read of a slot's old value, right before the first module that needs it."""
    scope, serial = (), 0.5
    if readers:
        first, scope = min(readers, key=lambda x: x.serial), common_scope(x.scope for x in readers)  # type: ignore[assignment]
        scope = _outside_layers(scope, slot.owner, layers)  # type: ignore[assignment]
        inside = (x.serial for x in values if x.inputs and x.scope[: len(scope) + 1] == first.scope[: len(scope) + 1])
        serial = first.serial - _NEXT_TO if scope == first.scope else min(inside) - _BEFORE_HOISTED
    with within(scope, serial):
        old = slot.old
        return ops.cast(Value(ops.Read(slot.axis), [_memory(slot.tensor, old)], old.shape, F32, old.facts), old.dtype)


def with_state(
    outputs: Sequence[Value], slots: Sequence[Slot], renamed: Mapping[Value, Value], layers: Collection[str]
) -> list[Value]:
    """The outputs and then the writes, with no input left for the state. `renamed` replaces the other inputs.

    An append is made in place at once if the entry reads its result, and otherwise it is a write like any other.
    """
    changed = [(slot, slot.new) for slot in slots if slot.new is not None]
    rows = {slot: appended_rows(slot.old, new, slot.axis) for slot, new in changed if slot.axis is not None}
    values = needed([*outputs, *(new for _, new in changed)])
    read = set(needed([*outputs, *(x for slot, new in changed for x in rows.get(slot) or [new])]))
    appending = {bare(new): slot for slot, new in changed if rows.get(slot) and bare(new) in read}
    writes = [keep(slot, values, layers) for slot, _ in changed if slot not in appending.values()]
    made: dict[Value, Value] = {}

    def append(old: Value, value: Value) -> Value:
        if (slot := appending.get(old)) and slot.axis is not None:
            value = _append(slot, slot.axis, [made[x] for x in rows[slot] or ()], value)
        return made.setdefault(old, value)

    roots = rewritten([*outputs, *writes], append)
    readers, values = defaultdict[Value, list[Value]](list), needed(roots)
    for value in values:
        for x in value.inputs:
            readers[x].append(value)
    reads = {slot.old: _read(slot, readers[slot.old], values, layers) for slot in slots}
    return rewritten(roots, lambda old, value: reads.get(old) or renamed.get(old, value))
