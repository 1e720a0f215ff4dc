"""The functions that fill the structs: each asks for its weights by name, and says what shape they must have."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ggml_nd.calls.model import Instance
from ggml_nd.codegen.model import numbers
from ggml_nd.codegen.model.heads import MOST_PARAMETERS
from ggml_nd.codegen.model.numbers import EXTENTS, TURN, Hole, Readable
from ggml_nd.codegen.model.readable_numbers import Hints, hint_terms
from ggml_nd.codegen.model.statements import MODULE
from ggml_nd.codegen.model.structs import Child, Struct, WeightMember
from ggml_nd.codegen.model.weights import CHANGED, Weights, joined
from ggml_nd.codegen.names import numbered
from ggml_nd.codegen.tree import (
    Assignment,
    Declaration,
    Declarator,
    Evaluation,
    For,
    If,
    Statement,
    called,
    declared,
    declared_array,
    quoted,
    type_constant,
)
from ggml_nd.shapes.expressions import Conditional, Expression, Member, Name, Prefix, Subscript, Token

BINDER = Name("b")  # the parameter that holds the path of the module being bound
_BUDGET, _HINT_COST = 4.5, 1.9


class Binding:
    """The function that binds one struct.

    A number that differs between the struct's modules becomes a parameter, unless it can be computed from the other
    parameters.
    """

    def __init__(
        self,
        struct: Struct,
        name: str,
        bindings: Mapping[Struct, Binding],
        weights: Weights,
        hints: Hints,
        taken: set[str],
    ) -> None:
        self.name, self._struct, self._bindings, self._weights = name, struct, bindings, weights
        self._taken, self._holes = taken | {"b", "m", "i"}, list[Hole]()
        self.parameters: list[Readable] = []
        self._last_if = frozenset[Instance](), list[Statement]()  # its modules and its body, which later members share
        self.aliases: dict[str, str] = {}  # maps the name of a tied weight to the one that the file has it under
        self.body: list[Statement] = [
            Assignment(Member(MODULE, setting.name), self._hole(setting.values, setting.role))
            for setting in struct.settings
        ]
        self.body += [statement for tensor in struct.tensors.values() for statement in self._tensor(tensor)]
        self.body += [statement for child in struct.children.values() for statement in self._child(child)]
        terms = hint_terms(struct.instances, hints, _HINT_COST, self._parameter)
        for hole in sorted(self._holes, key=lambda hole: hole.complexity):
            if not numbers.fill(hole, [*self.parameters, *terms], _BUDGET):
                hole.expression = self._parameter(hole.role, hole.values)
        self.parameters.sort(key=lambda term: numbers.c_type_of(term.values) == "bool")
        whole = [term for term in self.parameters if numbers.c_type_of(term.values) != "float"]
        self._packed = whole if 2 + len(self.parameters) > MOST_PARAMETERS else []  # these travel in one array

    def head(self) -> tuple[list[Declaration], list[Statement]]:
        """The parameters after the binder and the struct, and the statements that unpack their array."""
        listed = (term for term in self.parameters if term not in self._packed)
        parameters = [declared(numbers.c_type_of(term.values), term.read().text()) for term in listed]
        if not self._packed:
            return parameters, []
        given = Name(numbered("given", self._taken))
        items = defaultdict[str, list[Declarator]](list)
        for at, term in enumerate(self._packed):
            items[numbers.c_type_of(term.values)].append(Declarator(term.read().text(), Subscript(given, Token(at))))
        unpacking: list[Statement] = [Declaration(f"const {c_type}", own) for c_type, own in items.items()]
        return [*parameters, declared("const int64_t", given.name, length="")], unpacking

    def _parameter(self, role: str, values: Mapping[Instance, Any]) -> Expression:
        self.parameters.append(Readable(Name(numbered(role, self._taken)), values))
        return self.parameters[-1].read()

    def _hole(self, values: Mapping[Instance, Any], role: str) -> Hole:
        self._holes.append(Hole(values, role, is_partial=len(values) < len(self._struct.instances)))
        return self._holes[-1]

    def _where(self, present: Mapping[Instance, Any], name: str, *statements: Statement) -> list[Statement]:
        """The statements, under an `if` unless every module has this member."""
        if len(present) == len(self._struct.instances):
            return list(statements)
        if frozenset(present) == self._last_if[0]:
            self._last_if[1].extend(statements)
            return []
        test = If(self._hole({x: x in present for x in self._struct.instances}, f"has_{name}"), list(statements))
        self._last_if = frozenset(present), test.bodies()[0]
        return [test]

    def _tensor(self, tensor: WeightMember) -> list[Statement]:
        changes = {x: weight.is_changed for x, weight in tensor.weights.items()}
        names = {x: self._weights.names[weight] for x, weight in tensor.weights.items()}
        stored = {joined(x.path, tensor.label) + CHANGED * changes[x]: name for x, name in names.items()}
        aliases = {own: name for own, name in stored.items() if own != name}
        asked: list[Expression] = [BINDER, quoted(tensor.label + CHANGED * all(changes.values()))]
        if aliases and len(set(stored.values())) == 1:
            asked = [called("root", BINDER), quoted(next(iter(stored.values())))]
        else:
            self.aliases |= aliases
            if len(set(changes.values())) > 1:
                self._holes.append(Hole(changes, f"is_{tensor.name}_changed"))
                asked[1] = Conditional(self._holes[-1], quoted(tensor.label + CHANGED), quoted(tensor.label))
        ne = [self._hole({x: w.leaf.ne[dim] for x, w in tensor.weights.items()}, EXTENTS[dim]) for dim in range(4)]
        kind = Token("ANY_TYPE") if tensor.dtype is None else type_constant(tensor.dtype)
        binding = Assignment(Member(MODULE, tensor.name), called("weight", *asked, kind, *ne))
        return self._where(tensor.weights, tensor.name, binding)

    def _child(self, child: Child) -> list[Statement]:
        callee, label, tables = self._bindings[child.struct], child.label, list[Statement]()

        def argument(term: Readable) -> Expression:
            role, c_type = term.read().text(), numbers.c_type_of(term.values)
            rows = {
                parent: {turn: term.values[item] for turn, item in enumerate(items) if item in term.values}
                for parent, items in child.items.items()
            }

            def array(holes: list[Hole]) -> Name:
                tables.append(declared_array(c_type, name := numbered(f"{role}_at", self._taken), holes))
                return Name(name)

            return numbers.by_turn(rows, lambda values: self._hole(values, role), array)

        arguments = [argument(term) for term in callee.parameters if term not in callee._packed]
        member, packing = Member(MODULE, child.name), list[Statement]()
        if callee._packed:
            arguments.append(given := Name(numbered(f"{child.name}_given", self._taken)))
            packing.append(declared_array("int64_t", given.name, list(map(argument, callee._packed))))
        place = called("child", called("root", BINDER) if label.is_absolute else BINDER, quoted(label.before))
        if label.first is None:
            call = Evaluation(called(callee.name, place, Prefix("&", member), *arguments))
            return self._where(child.items, child.name, *packing, call)
        is_single = all(len(child.items.get(x, ())) == 1 for x in self._struct.instances)
        turn = Token(0) if is_single else TURN
        if not label.is_repeated:
            place = called("item", BINDER, quoted(label.before), numbers.plus_constant(turn, label.first))
            place = called("child", place, quoted(label.after)) if label.after else place
        call = Evaluation(called(callee.name, place, Prefix("&", Subscript(member, turn)), *arguments))
        if is_single:
            return [*packing, call]
        count = self._hole({x: len(child.items.get(x, ())) for x in self._struct.instances}, f"n_{child.name}")
        return [*tables, For(TURN.name, Token(0), count, [*packing, call])]
