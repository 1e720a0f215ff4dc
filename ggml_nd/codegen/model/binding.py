"""The functions that fill the structs: each asks for its weights by name, and says what shape they must have."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ggml_nd.calls.model import Instance
from ggml_nd.codegen.model import numbers
from ggml_nd.codegen.model.bodies import Hints, hint_terms
from ggml_nd.codegen.model.code import Line, indented, listed, quoted, text_of
from ggml_nd.codegen.model.numbers import EXTENTS, Hole, Readable
from ggml_nd.codegen.model.structs import Child, Struct, WeightMember
from ggml_nd.codegen.model.weights import CHANGED, Weights, joined
from ggml_nd.codegen.names import numbered

_BUDGET, _HINT_COST = 4.5, 1.9


class Binding:
    """Numbers that differ between a struct's modules, and follow from no others, are its function's parameters."""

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
        self.aliases: dict[str, str] = {}  # for a weight that the file has under another module's name
        lines: list[Line] = [[f"m->{s.name} = ", self._hole(s.values, s.role), ";"] for s in struct.settings]
        lines += [line for tensor in struct.tensors.values() for line in self._tensor(tensor)]
        lines += [line for child in struct.children.values() for line in self._child(child)]
        terms = hint_terms(struct.instances, hints, _HINT_COST, self._parameter)
        for hole in sorted(self._holes, key=lambda hole: hole.complexity):
            if not numbers.fill(hole, [*self.parameters, *terms], _BUDGET):
                hole.text = self._parameter(hole.role, hole.values)
        self.parameters.sort(key=lambda term: numbers.c_type_of(term.values) == "bool")
        self.body = list(map(text_of, lines))

    def _parameter(self, role: str, values: Mapping[Instance, Any]) -> str:
        self.parameters.append(Readable(numbered(role, self._taken), values))
        return self.parameters[-1].text

    def _hole(self, values: Mapping[Instance, Any], role: str) -> Hole:
        self._holes.append(Hole(values, role, is_partial=len(values) < len(self._struct.instances)))
        return self._holes[-1]

    def _where(self, present: Mapping[Instance, Any], name: str, lines: list[Line]) -> list[Line]:
        if len(present) == len(self._struct.instances):
            return lines
        flag = self._hole({x: x in present for x in self._struct.instances}, f"has_{name}")
        return [["if (", flag, ") {"], *indented(lines), ["}"]]

    def _tensor(self, tensor: WeightMember) -> list[Line]:
        changes = {x: weight.is_changed for x, weight in tensor.weights.items()}
        names = {x: self._weights.names[weight] for x, weight in tensor.weights.items()}
        stored = {joined(x.path, tensor.label) + CHANGED * changes[x]: name for x, name in names.items()}
        aliases = {own: name for own, name in stored.items() if own != name}
        asked: Line = [f"b, {quoted(tensor.label + CHANGED * all(changes.values()))}"]
        if aliases and len(set(stored.values())) == 1:
            asked = [f"root(b), {quoted(next(iter(stored.values())))}"]
        else:
            self.aliases |= aliases
            if len(set(changes.values())) > 1:
                labels = f" ? {quoted(tensor.label + CHANGED)} : {quoted(tensor.label)}"
                self._holes.append(Hole(changes, f"is_{tensor.name}_changed", loose="?"))
                asked = ["b, ", self._holes[-1], labels]
        sizes = [
            [self._hole({x: w.leaf.ne[dim] for x, w in tensor.weights.items()}, role)]
            for dim, role in enumerate(EXTENTS)
        ]
        kind = "ANY_TYPE" if tensor.dtype is None else f"GGML_TYPE_{tensor.dtype.name.upper()}"
        line: Line = [f"m->{tensor.name} = weight(", *asked, f", {kind}, ", *listed(sizes), ");"]  # type: ignore[arg-type]
        return self._where(tensor.weights, tensor.name, [line])

    def _child(self, child: Child) -> list[Line]:
        callee, label, arrays = self._bindings[child.struct], child.label, list[Line]()
        arguments = []
        for term in callee.parameters:
            rows = defaultdict[Instance, dict[int, Any]](dict)
            for parent, items in child.items.items():
                rows[parent] = {turn: term.values[item] for turn, item in enumerate(items) if item in term.values}

            def array(holes: list[Hole], term: Readable = term) -> str:
                name = numbered(f"{term.text}_at", self._taken)
                items = listed([hole] for hole in holes)
                arrays.append([f"const {numbers.c_type_of(term.values)} {name}[] = {{ ", *items, " };"])
                return name

            arguments.append(numbers.by_turn(rows, lambda values, term=term: self._hole(values, term.text), array))  # type: ignore[misc]
        place = f"child({'root(b)' if label.is_absolute else 'b'}, {quoted(label.before)})"
        if label.first is None:
            call: Line = [f"{callee.name}(", *listed([[place], [f"&m->{child.name}"], *arguments]), ");"]
            return self._where(child.items, child.name, [call])
        is_single = all(len(child.items.get(x, ())) == 1 for x in self._struct.instances)
        turn = "0" if is_single else "i"
        if not label.is_repeated:
            place = f"item(b, {quoted(label.before)}, {f'{turn} + {label.first}' if label.first else turn})"
            place = f"child({place}, {quoted(label.after)})" if label.after else place
        call = [f"{callee.name}(", *listed([[place], [f"&m->{child.name}[{turn}]"], *arguments]), ");"]
        if is_single:
            return [call]
        count = self._hole({x: len(child.items.get(x, ())) for x in self._struct.instances}, f"n_{child.name}")
        return [*arrays, ["for (int64_t i = 0; i < ", count, "; i++) {"], *indented([call]), ["}"]]
