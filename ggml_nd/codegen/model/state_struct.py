"""The struct of a model's state, and the functions that make, clear and rewind it."""

from __future__ import annotations

import itertools
from collections.abc import Collection

from ggml_nd.calls.arguments import used_dims
from ggml_nd.calls.state import CAPACITY, StateLayout, StateTensor, limit_of
from ggml_nd.codegen.model.numbers import TURN
from ggml_nd.codegen.model.statements import STATE
from ggml_nd.codegen.tree import (
    CTX,
    CTX_PARAMETER,
    TENSOR,
    Assignment,
    Declaration,
    Declarator,
    For,
    FunctionDefinition,
    If,
    Return,
    Statement,
    StructDefinition,
    called,
    declared,
    type_constant,
)
from ggml_nd.shapes.dtypes import F32
from ggml_nd.shapes.expressions import Expression, Infix, Member, Name, Subscript, Token, chained
from ggml_nd.shapes.size import Atom, size_expression

_TYPE, _LENGTH = Name("type"), Name("length")


def state_struct(name: str, state: StateLayout) -> StructDefinition:
    def numbers(c_type: str, names: Collection[str], remark: str) -> Declaration:
        return Declaration(c_type, list(map(Declarator, names)), remark)

    members = [
        numbers("int64_t", [CAPACITY], "the most that a cache can hold"),
        *(numbers("int64_t", [limit_of(x)], f"the most that {x} can be") for x in state.limited),
        numbers(
            "int64_t", state.lengths, "as the calls so far have left " + ("them" if len(state.lengths) > 1 else "it")
        ),
        numbers("bool", state.flags, ""),
    ]
    last = {tensor.member: tensor for tensor in sorted(state.tensors, key=lambda tensor: tensor.index or 0)}
    members += [declared(TENSOR, member, length=None if x.index is None else x.index + 1) for member, x in last.items()]
    return StructDefinition(f"struct {name}_state", members)


def _made(state: StateLayout, narrowable: Collection[StateTensor]) -> list[Statement]:
    """The statements that make the tensors. Neighbouring items of an array that are alike share a loop."""
    spelling: dict[Atom, Expression] = {name: Member(STATE, name) for name in state.sizes}
    found: list[Statement] = []
    ordered = sorted(state.tensors, key=lambda x: (x.member, x.index or 0))
    for (member, ne, is_narrow), run in itertools.groupby(ordered, lambda x: (x.member, x.leaf.ne, x in narrowable)):
        (first, *others), sizes = run, (size_expression(size, spelling) for size in ne[: used_dims(ne)])
        tensor = called(f"ggml_new_tensor_{used_dims(ne)}d", CTX, _TYPE if is_narrow else type_constant(F32), *sizes)
        target = Member(STATE, member)
        if first.index is None or not others:
            found.append(Assignment(target if first.index is None else Subscript(target, Token(first.index)), tensor))
        else:
            end = Token(first.index + len(others) + 1)
            found.append(For(TURN.name, Token(first.index), end, [Assignment(Subscript(target, TURN), tensor)]))
    return found


def state_functions(name: str, state: StateLayout, narrowable: Collection[StateTensor]) -> list[FunctionDefinition]:
    """NAME_state_init, NAME_state_clear and NAME_state_rewind."""
    own = declared(f"struct {name}_state *", STATE.name)
    start = {**state.lengths, **state.flags}
    clearing: list[Statement] = [Assignment(Member(STATE, x), Token(str(value).lower())) for x, value in start.items()]
    rewinding: list[Statement] = [Return(Token("false"))]
    if not state.no_rewind:
        filled = Member(STATE, state.cached[0])
        is_outside = chained("||", [Infix(_LENGTH, "<", Token(0)), Infix(_LENGTH, ">", filled)])
        rewinding = [If(is_outside, rewinding), Assignment(filled, _LENGTH), Return(Token("true"))]
    return [
        FunctionDefinition(
            "void",
            f"{name}_state_init",
            [CTX_PARAMETER, own, declared("enum ggml_type", _TYPE.name)],
            _made(state, narrowable),
        ),
        FunctionDefinition("void", f"{name}_state_clear", [own], clearing),
        FunctionDefinition("bool", f"{name}_state_rewind", [own, declared("int64_t", _LENGTH.name)], rewinding),
    ]
