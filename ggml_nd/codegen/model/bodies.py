"""The body of one function that builds a module's calls."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ggml_nd.calls.arguments import used_dims
from ggml_nd.calls.model import Instance
from ggml_nd.calls.node import Node, dense_nb
from ggml_nd.codegen.model import numbers
from ggml_nd.codegen.model.code import TENSOR, Line, indented, listed, mentions, text_of
from ggml_nd.codegen.model.numbers import EXTENTS, Hole, Readable
from ggml_nd.codegen.model.statements import CURRENT, FACTOR, ChildCall, ModuleStatement, NumberSlot, Use, input_name
from ggml_nd.codegen.model.structs import WeightMember
from ggml_nd.codegen.model.variants import StepBlock, Variant, sample, tidied
from ggml_nd.codegen.names import comment_lines, numbered
from ggml_nd.shapes.size import Symbolic, names_in, product

Hints = Mapping[str, Mapping[str, float]]  # by a module's path
# What reading each costs. The cheapest exact expression is printed, and past the budget a member or a parameter is.
_FIRST_INPUT, _OPERAND, _OTHER_INPUT, _HINT, _WEIGHT, _EARLIER, _GUARDED_EARLIER = 1.0, 1.05, 1.06, 1.08, 1.1, 2.3, 3.0
_BUDGET, _OPEN_BUDGET, _LOOP_BUDGET, _ROOT_BUDGET = 3.9, 6.0, 2.0, 1.2
_LOOSE = {FACTOR: " */", "stride": " /"}
_RESULT_EXTENTS = {"im2col": ("n_window", "out_w", "out_h", "n_images")}


@dataclass(eq=False)
class FunctionHead:
    name: str
    inputs: list[str]
    sizes: list[Readable]  # open ones that its caller passes


def hint_terms(
    instances: Sequence[Instance], hints: Hints, cost: float, claim: Callable[[str, Any], str]
) -> list[Readable]:
    found = defaultdict[str, dict[Instance, Any]](dict)
    for instance in instances:
        for name, value in hints.get(instance.path, {}).items():
            found[name][instance] = value
    varied = {name: values for name, values in found.items() if len(set(values.values())) > 1}
    typed = {name: values for name, values in varied.items() if len(set(map(type, values.values()))) == 1}
    return [Readable("", values, cost, lambda n=name, v=values: claim(n, v)) for name, values in typed.items()]  # type: ignore[misc]


def _extent_terms(text: str, nodes: Mapping[Any, Node], cost: float, is_stable: bool) -> list[Readable]:
    found = [(f"{text}->ne[{dim}]", {key: x.ne[dim] for key, x in nodes.items()}, cost) for dim in range(4)]
    found.append((f"ggml_nrows({text})", {key: product(x.ne[1:]) for key, x in nodes.items()}, cost + 0.3))
    found.append((f"ggml_nelements({text})", {key: x.count for key, x in nodes.items()}, cost + 0.5))
    return [Readable(*term, None, is_stable, dim) for dim, term in enumerate(found)]


class Body:
    def __init__(
        self, variant: Variant, signatures: Mapping[Variant, FunctionHead], hints: Hints, taken: set[str]
    ) -> None:
        self._variant, self._signatures, self._own = variant, signatures, signatures[variant]
        self.taken = taken | {"ctx", "m", "i", CURRENT, *self._own.inputs}
        self._variables = {CURRENT: CURRENT} | {input_name(place): name for place, name in enumerate(self._own.inputs)}
        self.holes: list[Hole] = []
        self._certain: set[Hole] = set()  # those that every module's call evaluates
        self._earlier: list[Readable] = []  # extents of earlier results
        self._integers: list[str] = []  # declared at the top
        self._makers = 0  # how many modules make the step that is being written
        written = {name for block in variant.blocks for step in block.steps for name in sample(step).targets}
        self._models = {  # the inputs that keep their names
            name: {x: x.routine.inputs[place].node for x in variant.instances}
            for place, name in enumerate(self._own.inputs)
            if input_name(place) not in written
        }
        self._terms = [*self._fixed_terms(), *hint_terms(variant.instances, hints, _HINT, self._setting)]
        self._hints = hints
        self._lines = self._guarded()

    def _setting(self, role: str, values: Mapping[Instance, Any]) -> str:
        return f"m->{self._variant.struct.setting(role, numbers.c_type_of(values), values).name}"

    def _fixed_terms(self) -> Iterator[Readable]:
        variant = self._variant
        for place, (name, nodes) in enumerate(self._models.items()):
            yield from _extent_terms(name, nodes, _OTHER_INPUT if place else _FIRST_INPUT, True)[: 4 if place else None]
        for tensor in variant.struct.tensors.values():
            leaves = {x: tensor.weights[x].leaf for x in variant.instances if x in tensor.weights}
            yield from _extent_terms(f"m->{tensor.name}", leaves, _WEIGHT, len(leaves) == len(variant.instances))[:4]

    def _variable(self, variable: str | WeightMember) -> str:
        if isinstance(variable, WeightMember):
            return f"m->{variable.name}"
        if variable not in self._variables:
            self._variables[variable] = numbered(variable, self.taken)
        return self._variables[variable]

    def _hole(self, values: Mapping[Any, Any], role: str, nearby: Sequence[Readable] = ()) -> Hole:
        self.holes.append(Hole(values, role, nearby, loose=_LOOSE.get(role, ""), is_partial=len(values) < self._makers))
        return self.holes[-1]

    def _guarded(self) -> list[Line]:
        everyone, before = frozenset(self._variant.instances), frozenset[Instance]()
        lines: list[Line] = []
        for makers, run in itertools.groupby(self._variant.blocks, lambda block: frozenset(block.ranges)):
            count, is_plain, self._makers = len(self.holes), makers == everyone, len(makers)
            inner = [line for part in self._stretches(list(run), is_plain) for line in part]
            if is_plain:
                self._certain.update(self.holes[count:])
                lines += inner
            elif before and makers == everyone - before:
                lines[-1:] = [["} else {"], *indented(inner), ["}"]]
            else:
                lines += [[f"if ({self._guard(makers, inner)}) {{"], *indented(inner), ["}"]]
            before = frozenset() if is_plain or (before and makers == everyone - before) else makers
        return lines

    def _guard(self, makers: frozenset[Instance], lines: Sequence[Line]) -> str:
        instances, struct = self._variant.instances, self._variant.struct
        truth = {x: x in makers for x in instances}
        tests: list[tuple[str, dict[Instance, Any]]] = [
            (f"m->{tensor.name}", {x: x in tensor.weights for x in instances}) for tensor in struct.tensors.values()
        ]
        tests += [
            (f"m->{s.name}", {x: s.values.get(x) for x in instances}) for s in struct.settings if s.c_type == "bool"
        ]
        for text, values in tests:
            if values in (truth, {x: not value for x, value in truth.items()}):
                return text if values == truth else f"!{text}"
        for name in self._hints.get(instances[0].path, {}):
            own = {x: self._hints.get(x.path, {}).get(name) for x in instances}
            if all(type(value) is int and (value != 0) == truth[x] for x, value in own.items()):
                return f"{self._setting(name, own)} != 0"
        text = "".join(map(text_of, lines))
        words = re.findall(r"&m->(\w+)", text) or [
            w for w in re.findall(r"ggml_([a-z_]+?)(?:_\dd|_ext)?\(", text) if w != "reshape"
        ]
        return self._setting({"cont": "is_reordered"}.get(word := [*words, "reshape"][0], f"has_{word}"), truth)

    def _stretches(self, blocks: Sequence[StepBlock], is_plain: bool) -> Iterator[list[Line]]:
        for is_loop, run in itertools.groupby(blocks, lambda block: block.is_loop):
            if is_loop:
                yield from map(self._loop, run)
                continue
            for step in tidied([{x: s for (x, _), s in step.items()} for block in run for step in block.steps]):  # type: ignore[misc]
                yield self._statement(step, None)
                yield self._captures(step, is_plain)

    def _captures(self, step: Mapping[Any, ModuleStatement], is_plain: bool) -> list[Line]:
        """A line that names extents of the step's result, once a later one needs them."""
        statement, slot = next(iter(step.values())), Hole({}, "")
        if statement.node is None or len(statement.parts) == 1 or len(statement.targets) != 1:
            return []
        variable, op = self._variable(statement.targets[0]), statement.node.op

        def claim(dim: int) -> str:
            name = numbered(_RESULT_EXTENTS.get(op, EXTENTS)[dim], self.taken)
            self._integers += [] if is_plain else [name]
            if is_plain:
                slot.text = f"{slot.text[:-1] + ',' if slot.text else 'const int64_t'} {name} = {variable}->ne[{dim}];"
            else:
                slot.text = f"{slot.text} {name} = {variable}->ne[{dim}];".strip()
            return name

        for dim in range(4):
            values = {key: s.node.ne[dim] for key, s in step.items() if s.node}
            self._earlier.append(
                Readable("", values, _EARLIER if is_plain else _GUARDED_EARLIER, partial(claim, dim), False, dim)
            )
        return [[slot]]

    def _loop(self, block: StepBlock) -> list[Line]:
        arrays: list[Line] = []
        body = [line for step in tidied(block.steps) for line in self._statement(step, arrays)]
        calls = (sample(step).call for step in block.steps)
        name = next(call.child.name for call in calls if call and call.child.label.first is not None)
        first, end = (
            Hole({x: getattr(turns, side) for x, turns in block.ranges.items()}, f"{word}_{name}", budget=0)
            for side, word in (("start", "first"), ("stop", "n"))
        )
        self.holes += [first, end]
        return [*arrays, ["for (int64_t i = ", first, "; i < ", end, "; i++) {"], *indented(body), ["}"]]

    def _number(
        self, values: Mapping[Any, Any], role: str, nearby: Sequence[Readable], arrays: list[Line] | None
    ) -> Line:
        """In a loop, `arrays` takes what is declared before it."""
        if arrays is None:
            return [self._hole(values, role, nearby)]
        if numbers.fill(hole := Hole(values, role, nearby, loose=_LOOSE.get(role, "")), [], _LOOP_BUDGET):
            return [hole]
        rows = defaultdict[Instance, dict[int, Any]](dict)
        for (instance, turn), value in values.items():
            rows[instance][turn] = value

        def array(holes: list[Hole]) -> str:
            name = numbered(f"{role}_at", self.taken)
            arrays.append(
                [f"const {numbers.c_type_of(values)} {name}[] = {{ ", *listed([hole] for hole in holes), " };"]
            )
            return name

        line = numbers.by_turn(rows, lambda own: self._hole(own, role), array)
        return ["(", *line, ")"] if hole.loose and len(line) > 1 else line

    def _statement(self, step: Mapping[Any, ModuleStatement], arrays: list[Line] | None) -> list[Line]:
        statement = next(iter(step.values()))
        nearby = self._earlier[:-64:-1] if arrays is None else []
        for place, use in enumerate(statement.uses):
            if isinstance(use.variable, str):
                nodes = {key: s.uses[place].node for key, s in step.items()}
                nearby += _extent_terms(self._variable(use.variable), nodes, _OPERAND, False)

        def spelled(parts: Mapping[Any, Any]) -> Line:
            part = next(iter(parts.values()))
            if isinstance(part, str):
                return [part]
            if isinstance(part, Use):
                variable = self._variable(part.variable)
                if all(use.ne == use.node.ne for use in parts.values()):
                    return [variable]
                for name, nodes in self._models.items() if arrays is None else ():
                    if name != variable and all(nodes[key].ne == use.ne for key, use in parts.items()):
                        return [f"ggml_reshape(ctx, {variable}, {name})"]
                dims = range(max(used_dims(use.ne) for use in parts.values()))
                sizes = (
                    self._number({k: use.ne[dim] for k, use in parts.items()}, EXTENTS[dim], nearby, arrays)
                    for dim in dims
                )
                return [f"ggml_reshape_{len(dims)}d(ctx, {variable}, ", *listed(sizes), ")"]
            if part.stride_of:
                return self._stride(parts, lambda values: self._number(values, part.role, nearby, arrays))
            return self._number({key: number.value for key, number in parts.items()}, part.role, nearby, arrays)

        def each(field: str, start: int = 0) -> list[Line]:
            places = range(start, len(getattr(statement, field)))
            return [spelled({key: getattr(s, field)[place] for key, s in step.items()}) for place in places]

        targets, line = [self._variable(target) for target in statement.targets], list[str | Hole]()
        if statement.call:
            calls = {key: s.call for key, s in step.items() if s.call}
            callee = self._signatures[statement.call.function]
            sizes = [
                self._number(
                    {k: term.values[c.instance] for k, c in calls.items() if c.instance in term.values},
                    term.text,
                    nearby,
                    arrays,
                )
                for term in callee.sizes
            ]
            results: list[Line] = [[f"&{target}"] for target in targets if len(targets) > 1]
            line += [
                f"{callee.name}(ctx, ",
                *listed([self._member(calls, arrays), *each("parts", 1), *sizes, *results]),
                ")",
            ]
        else:
            line += [part for parts in each("parts") for part in parts]
        is_shared = len({s.remark for s in step.values()}) == 1
        remark = "".join(f" // {'' if is_shared else 'such as '}{text}" for text in comment_lines(statement.remark)[:1])
        line = [f"{targets[0]} = " if len(targets) == 1 else "", *line, f";{remark}"]
        if not statement.arrays:
            return [line]
        declarations = (
            list(run) for is_end, run in itertools.groupby(each("arrays"), lambda parts: parts == ["; "]) if not is_end
        )
        return [["{"], *indented([*([*itertools.chain(*parts), ";"] for parts in declarations), line]), ["}"]]

    def _member(self, calls: Mapping[Any, ChildCall], arrays: list[Line] | None) -> Line:
        key, call = next(iter(calls.items()))
        if call.child.label.first is None:
            return [f"&m->{call.child.name}"]
        if arrays is None:
            index = self._hole({key: call.index for key, call in calls.items()}, f"{call.child.name}_index")
            return [f"&m->{call.child.name}[", index, "]"]
        ahead = call.index - key[1]
        return [
            f"&m->{call.child.name}[i {'+' if ahead > 0 else '-'} {abs(ahead)}]"
            if ahead
            else f"&m->{call.child.name}[i]"
        ]

    def _stride(self, parts: Mapping[Any, NumberSlot], number: Callable[[Mapping[Any, Any]], Line]) -> Line:
        sources = {key: part.stride_of[0] for key, part in parts.items() if part.stride_of}
        values, (source, form) = (
            {key: part.value for key, part in parts.items()},
            next(iter(parts.values())).stride_of or ((), ""),
        )
        if not any(value != 0 for value in values.values()):
            return ["0"]
        if all(
            use.ne == use.node.ne and use.node.nb == dense_nb(use.ne) and use.node.op not in ("view", "permute")
            for use in sources.values()
        ):
            for dim in range(1, 4):
                if all(use.node.nb[dim] == values[key] for key, use in sources.items()):
                    return [f"{self._variable(source.variable)}->nb[{dim}]"]  # type: ignore[union-attr]
        before, after = form.split("@")
        return [after[1:]] if not before and set(values.values()) == {1} else [before, *number(values), after]

    def fill(self, spelled: Callable[[Any], str] | None = None) -> None:
        """`spelled` writes out an open size, in the function that knows them all."""
        for hole in sorted(self.holes, key=lambda hole: hole.complexity):
            is_open = any(isinstance(value, Symbolic) for value in hole.values.values())
            budget = (_ROOT_BUDGET if spelled else _OPEN_BUDGET) if is_open else _BUDGET
            if numbers.fill(hole, self._terms, budget if hole.budget is None else hole.budget):
                continue
            if is_open and spelled:
                hole.text, hole.is_stable = spelled(*hole.values.values()), True
                continue
            if is_open:
                names = names_in(hole.values.values())
                hole.text = numbered(names[0] if len(names) == 1 else hole.role, self.taken)
                self._own.sizes.append(Readable(hole.text, hole.values))
            else:
                hole.text = self._setting(hole.role, hole.values)
            self._terms += [Readable(hole.text, hole.values)] if hole.budget is None else []

    def lines(self) -> list[str]:
        """With a name for each product that is used twice, and each variable declared as late as it can be."""
        compound = [hole for hole in self.holes if hole.is_stable and re.search(r"[a-z].*[*/].*[a-z]", hole.text)]
        counts, named = Counter(hole.text for hole in compound), dict[str, str]()
        for hole in (hole for hole in compound if counts[hole.text] > 1 and hole in self._certain):
            named[hole.text] = named.get(hole.text) or numbered(hole.role, self.taken)
        for hole in compound:
            hole.text = named.get(hole.text, hole.text)
        top = [f"const int64_t {name} = {text};" for text, name in named.items()]
        top += [f"int64_t {', '.join(f'{name} = 0' for name in self._integers)};"] * bool(self._integers)
        lines = [text for text in map(text_of, self._lines) if text.strip()]
        for name in (name for name in self._variables.values() if name not in self._own.inputs):
            _declare(lines, name)
        return [*top, *[""] * bool(top), *lines]


def _declare(lines: list[str], name: str) -> None:
    places = [at for at, line in enumerate(lines) if name in line and mentions(line, name)]
    if not places:
        return
    at, margin = places[0], min(len(line) - len(line.lstrip()) for line in lines[places[0] : places[-1] + 1])
    if lines[at][margin:].startswith(f"{name} = "):
        lines[at] = f"{lines[at][:margin]}{TENSOR} {lines[at][margin:]}"
        return
    while lines[at][margin:].startswith((" ", "}")):
        at -= 1
    lines.insert(at, f"{' ' * margin}{TENSOR} {name} = NULL;")
