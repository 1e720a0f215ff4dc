"""The body of one function, which builds the calls of every module that shares it."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from ggml_nd.calls.arguments import used_dims
from ggml_nd.calls.helpers import HELPERS
from ggml_nd.calls.model import Instance
from ggml_nd.calls.node import Node, dense_nb
from ggml_nd.codegen.model import numbers
from ggml_nd.codegen.model.declarations import declare_tensors
from ggml_nd.codegen.model.heads import FunctionHead
from ggml_nd.codegen.model.numbers import EXTENTS, TURN, Hole, Readable
from ggml_nd.codegen.model.readable_numbers import Hints, extent_terms, hint_terms
from ggml_nd.codegen.model.sizes import size_name
from ggml_nd.codegen.model.statements import (
    CURRENT,
    FACTOR,
    MODULE,
    NOTHING,
    ChildCall,
    ModuleStatement,
    NumberSlot,
    Use,
    input_name,
)
from ggml_nd.codegen.model.structs import WeightMember
from ggml_nd.codegen.model.variants import StepBlock, Variant, sample, tidied
from ggml_nd.codegen.names import comment_lines, numbered
from ggml_nd.codegen.tree import (
    CTX,
    TENSOR,
    Assignment,
    Comment,
    Compound,
    Declaration,
    Declarator,
    Evaluation,
    For,
    If,
    Return,
    Statement,
    called,
    declared,
    declared_array,
    extent,
    functions_in,
    substituted,
    type_constant,
    walk,
)
from ggml_nd.shapes.dtypes import F32
from ggml_nd.shapes.expressions import (
    Conditional,
    Expression,
    FloorQuotient,
    Grouped,
    Infix,
    Initializer,
    Looseness,
    Member,
    Name,
    Prefix,
    Subscript,
    Token,
    TreeNode,
)
from ggml_nd.shapes.size import Symbolic

# The cost of reading each kind of number. The cheapest exact expression is printed, unless it costs more than the
# budget. The number then becomes a member of the struct, or a parameter if it depends on open sizes.
_FIRST_INPUT, _OPERAND, _OTHER_INPUT, _HINT, _WEIGHT, _EARLIER, _GUARDED_EARLIER = 1.0, 1.05, 1.06, 1.08, 1.1, 2.3, 3.0
_BUDGET, _OPEN_BUDGET, _LOOP_BUDGET, _ROOT_BUDGET = 3.9, 6.0, 2.0, 1.2
_GROUPING = {FACTOR: Looseness.PRODUCT, "stride": Looseness.QUOTIENT}
_RESULT_EXTENTS = dict.fromkeys(("planar_windows", "windows", "pool"), ("n_window", "width", "height", "n_images"))


def _flag_name(statements: Sequence[Statement], steps: Iterable[ModuleStatement]) -> str:
    """A name for the member that says whether a module runs these statements, after the first child or op in them."""
    called = (name for name in functions_in(statements) if name.startswith("ggml_") or name in HELPERS)
    functions = (re.sub(r"^ggml_|(_\dd|_ext)$", "", name) for name in called)
    words = [*(step.call.child.name for step in steps if step.call), *(word for word in functions if word != "reshape")]
    word = [*words, "reshape"][0]
    return "is_reordered" if word == "cont" else f"has_{word}"


def _is_worth_a_name(expression: Expression) -> bool:
    nodes = list(walk([expression]))
    multiplies = any(
        isinstance(x, FloorQuotient) or (isinstance(x, Infix) and x.operator in ("*", "//")) for x in nodes
    )
    return multiplies and sum(isinstance(node, Name) for node in nodes) > 1


class Body:
    """The body of a function. Its statements first have a placeholder (`Hole`) for each number."""

    def __init__(self, variant: Variant, heads: Mapping[Variant, FunctionHead], hints: Hints, taken: set[str]) -> None:
        self._variant, self._heads, self._own, self._hints = variant, heads, heads[variant], hints
        self.taken = taken | {"ctx", "m", "i", CURRENT, *self._own.inputs, *self._own.results}
        self._variables = {CURRENT: CURRENT} | {input_name(place): name for place, name in enumerate(self._own.inputs)}
        self.holes: list[Hole] = []
        self._certain: set[Hole] = set()  # the holes that are evaluated for every module
        self._earlier: list[Readable] = []  # the extents of earlier results
        self._integers: list[str] = []  # variables that are assigned under an `if`, and so declared at the top
        self._makers = 0  # how many modules run the statement that is being built
        written = {name for block in variant.blocks for step in block.steps for name in sample(step).targets}
        self._intact_inputs = {  # those that no statement overwrites
            Name(name): {x: x.routine.inputs[place].node for x in variant.instances}
            for place, name in enumerate(self._own.inputs)
            if input_name(place) not in written
        }
        self._terms = [*self._fixed_terms(), *hint_terms(variant.instances, hints, _HINT, self._setting)]
        self._statements = self._guarded()

    def _setting(self, role: str, values: Mapping[Instance, Any]) -> Expression:
        return Member(MODULE, self._variant.struct.setting(role, numbers.c_type_of(values), values).name)

    def _fixed_terms(self) -> Iterator[Readable]:
        variant = self._variant
        for place, (name, nodes) in enumerate(self._intact_inputs.items()):
            yield from extent_terms(name, nodes, _OTHER_INPUT if place else _FIRST_INPUT, True)[: 4 if place else None]
        for tensor in variant.struct.tensors.values():
            leaves = {x: tensor.weights[x].leaf for x in variant.instances if x in tensor.weights}
            yield from extent_terms(self._variable(tensor), leaves, _WEIGHT, len(leaves) == len(variant.instances))[:4]

    def _variable(self, variable: str | WeightMember) -> Expression:
        if isinstance(variable, WeightMember):
            return Member(MODULE, variable.name)
        if variable not in self._variables:
            self._variables[variable] = numbered(variable, self.taken)
        return Name(self._variables[variable])

    def _hole(self, values: Mapping[Any, Any], role: str, nearby: Sequence[Readable] = ()) -> Hole:
        self.holes.append(Hole(values, role, nearby, None, _GROUPING.get(role), is_partial=len(values) < self._makers))
        return self.holes[-1]

    def _guarded(self) -> list[Statement]:
        """All statements. A run of them that only some modules make stands under an `if`, or under the last `else`."""
        everyone, before = frozenset(self._variant.instances), frozenset[Instance]()
        found: list[Statement] = []
        runs = [(key, list(run)) for key, run in itertools.groupby(self._variant.blocks, lambda x: frozenset(x.ranges))]
        for place, (makers, blocks) in enumerate(runs):
            count, is_plain, self._makers = len(self.holes), makers == everyone, len(makers)
            inner = self._extents_after_branch(blocks[0]) if is_plain and found and isinstance(found[-1], If) else []
            inner, is_rest = [*inner, *self._stretches(blocks, is_plain)], bool(before) and makers == everyone - before
            if is_plain:
                self._certain.update(self.holes[count:])
                found += inner
            elif is_rest:
                found[-1].bodies()[1].extend(inner)
            else:
                steps = (sample(step) for block in blocks for step in block.steps)
                branches = (block for _, run in runs[place : place + 2] for block in run)
                read = {use.variable for block in branches for step in block.steps for use in sample(step).uses}
                found.append(If(self._guard(makers, _flag_name(inner, steps), read), inner))
            before = frozenset() if is_plain or is_rest else makers
        return found

    def _guard(self, makers: frozenset[Instance], flag_name: str, read: Container[object]) -> Expression:
        """A test that holds for exactly these modules. A new member is the last resort.

        A weight serves only if it is `read` in or right after the branch, as any other would be right by chance.
        """
        instances, struct = self._variant.instances, self._variant.struct
        truth = {x: x in makers for x in instances}
        weights = (tensor for tensor in struct.tensors.values() if tensor in read)
        tests: list[tuple[str, dict[Instance, Any]]] = [
            (w.name, {x: x in w.weights for x in instances}) for w in weights
        ]
        tests += [(s.name, {x: s.values.get(x) for x in instances}) for s in struct.settings if s.c_type == "bool"]
        for name, values in tests:
            if values in (truth, {x: not value for x, value in truth.items()}):
                return Member(MODULE, name) if values == truth else Prefix("!", Member(MODULE, name))
        for name in self._hints.get(instances[0].path, {}):
            own = {x: self._hints.get(x.path, {}).get(name) for x in instances}
            if all(type(value) is int and (value != 0) == truth[x] for x, value in own.items()):
                return Infix(self._setting(name, own), "!=", Token(0))
        return self._setting(flag_name, truth)

    def _stretches(self, blocks: Sequence[StepBlock], is_plain: bool) -> Iterator[Statement]:
        for is_loop, run in itertools.groupby(blocks, lambda block: block.is_loop):
            if is_loop:
                yield from (statement for block in run for statement in self._loop(block))
                continue
            for step in tidied([{x: s for (x, _), s in step.items()} for block in run for step in block.steps]):  # type: ignore[misc]
                yield self._statement(step, None)
                yield from self._captures(step, is_plain)

    def _extents_after_branch(self, block: StepBlock) -> list[Statement]:
        """Lets later statements read the extents that `cur` has once an `if` is over."""
        uses = {
            x: next((use for use in s.uses if use.variable == CURRENT), None) for (x, _), s in block.steps[0].items()
        }
        nodes = {x: use.node for x, use in uses.items() if use}
        is_readable = len(nodes) == len(uses) and not block.is_loop
        return [self._saving(Name(CURRENT), nodes, True)] if is_readable else []

    def _captures(self, step: Mapping[Any, ModuleStatement], is_plain: bool) -> Iterator[Statement]:
        statement = next(iter(step.values()))
        if statement.node is None or statement.only_moves or (not statement.uses and statement.call):
            return
        nodes = {key: s.node for key, s in step.items() if s.node}
        yield self._saving(self._variable(statement.targets[0]), nodes, is_plain)

    def _saving(self, variable: Expression, nodes: Mapping[Any, Node], is_plain: bool) -> Statement:
        """A statement that starts empty, and saves an extent of the variable whenever a later one claims it."""
        roles = _RESULT_EXTENTS.get(next(iter(nodes.values())).op, EXTENTS)
        constants, assignments = Declaration("const int64_t", []), Compound([], has_braces=False)

        def claim(dim: int) -> Expression:
            name = numbered(roles[dim], self.taken)
            if is_plain:
                constants.declarators.append(Declarator(name, extent(variable, dim)))
            else:
                self._integers.append(name)
                assignments.body.append(Assignment(Name(name), extent(variable, dim)))
            return Name(name)

        for dim in range(4):
            values = {key: node.ne[dim] for key, node in nodes.items()}
            cost = _EARLIER if is_plain else _GUARDED_EARLIER
            self._earlier.append(Readable(None, values, cost, partial(claim, dim), False, dim))
        return constants if is_plain else assignments

    def _loop(self, block: StepBlock) -> list[Statement]:
        tables: list[Statement] = []
        body = [self._statement(step, tables) for step in tidied(block.steps)]
        calls = (sample(step).call for step in block.steps)
        name = next(call.child.name for call in calls if call and call.child.label.first is not None)
        first, end = (
            Hole({x: getattr(turns, side) for x, turns in block.ranges.items()}, f"{word}_{name}", budget=0)
            for side, word in (("start", "first"), ("stop", "n"))
        )
        self.holes += [first, end]
        return [*tables, For(TURN.name, first, end, body)]

    def _number(
        self, nearby: Sequence[Readable], tables: list[Statement] | None, values: Mapping[Any, Any], role: str
    ) -> Expression:
        """In a loop, a number may change from turn to turn. `tables` then takes the arrays to declare before it."""
        if tables is None:
            return self._hole(values, role, nearby)
        if numbers.fill(hole := Hole(values, role, nearby, grouping=_GROUPING.get(role)), [], _LOOP_BUDGET):
            return hole
        rows = defaultdict[Instance, dict[int, Any]](dict)
        for (instance, turn), value in values.items():
            rows[instance][turn] = value

        def array(holes: list[Hole]) -> Name:
            tables.append(declared_array(numbers.c_type_of(values), name := numbered(f"{role}_at", self.taken), holes))
            return Name(name)

        found = numbers.by_turn(rows, lambda own: self._hole(own, role), array)
        return Grouped(found) if hole.grouping and isinstance(found, Infix | Conditional) else found

    def _statement(self, step: Mapping[Any, ModuleStatement], tables: list[Statement] | None) -> Statement:
        """One statement that does for each module what its own does. `tables` is None outside a loop."""
        statement = next(iter(step.values()))
        if statement.value == NOTHING:
            return Compound([], has_braces=False)
        nearby = self._earlier[:-64:-1] if tables is None else []
        for place, use in enumerate(statement.uses):
            if isinstance(use.variable, str):
                nodes = {key: s.uses[place].node for key, s in step.items()}
                nearby += extent_terms(self._variable(use.variable), nodes, _OPERAND, False)
        number, places = partial(self._number, nearby, tables), itertools.count()

        def filled_in(node: TreeNode) -> Expression | None:
            if not isinstance(node, Use | NumberSlot):
                return None
            place = next(places)
            slots: dict[Any, Any] = {key: s.slots[place] for key, s in step.items()}
            if isinstance(node, Use):
                return self._operand(slots, number, may_use_inputs=tables is None)
            own = {key: slot.value for key, slot in slots.items()}
            return self._stride(slots, partial(number, own, node.role)) if node.stride_of else number(own, node.role)

        targets = [self._variable(target) for target in statement.targets]
        arrays: list[Statement] = []
        if statement.call:
            calls, callee = {key: s.call for key, s in step.items() if s.call}, self._heads[statement.call.function]
            sizes = [
                number({k: x.values[c.instance] for k, c in calls.items() if c.instance in x.values}, x.read().text())
                for x in callee.sizes
            ]
            module = Prefix("&", self._member(calls, is_in_loop=tables is not None))
            results = [Prefix("&", target) for target in targets if len(targets) > 1]
            kinds = [
                (TENSOR, substituted(statement.call.operands, filled_in)),
                ("int64_t", sizes),
                (f"{TENSOR}*", results),
            ]
            passed: list[Expression] = []
            for (c_type, items), array in zip(kinds, callee.arrays):
                name = array and numbered(f"{callee.name}_{array}", set(self.taken))
                arrays += [declared(f"{c_type} const", name, Initializer(tuple(items)), length="")] if array else []
                passed += [Name(name)] if array else items
            value = called(callee.name, CTX, module, *map(Name, callee.shared), *passed)
        else:
            value = substituted(statement.value, filled_in)
        is_shared = len({s.remark for s in step.values()}) == 1
        remark = "".join(f"{'' if is_shared else 'such as '}{text}" for text in comment_lines(statement.remark)[:1])
        target = targets[0] if len(targets) == 1 else self._destination(statement.result)
        line = (
            Assignment(target, value, remark)
            if target
            else (Evaluation if targets or statement.is_effect else Return)(value, remark)
        )
        arrays += [Declaration(f"const {c_type}", [substituted(x, filled_in)]) for c_type, x in statement.arrays]
        return Compound([*arrays, line]) if arrays else line

    def _destination(self, place: int | None) -> Expression | None:
        """Where a result of the function goes, unless it is returned."""
        if place is None or (self._own.name and not self._own.results):
            return None
        return Prefix("*", Name(self._own.results[place])) if self._own.name else self._own.destinations[place]

    def _operand(self, uses: Mapping[Any, Use], number: Callable[..., Expression], may_use_inputs: bool) -> Expression:
        """The variable, reshaped if any module needs that: like one of the inputs if possible, or else to numbers."""
        variable = self._variable(next(iter(uses.values())).variable)
        if not any(use.is_reshaped for use in uses.values()):
            return variable
        for name, nodes in self._intact_inputs.items() if may_use_inputs else ():
            if name != variable and all(nodes[key].ne == use.ne for key, use in uses.items()):
                return called("ggml_reshape", CTX, variable, name)
        dims = range(max(used_dims(use.ne) for use in uses.values()))
        sizes = (number({key: use.ne[dim] for key, use in uses.items()}, EXTENTS[dim]) for dim in dims)
        return called(f"ggml_reshape_{len(dims)}d", CTX, variable, *sizes)

    def _member(self, calls: Mapping[Any, ChildCall], is_in_loop: bool) -> Expression:
        key, call = next(iter(calls.items()))
        member = Member(MODULE, call.child.name)
        if call.child.label.first is None:
            return member
        if is_in_loop:
            return Subscript(member, numbers.plus_constant(TURN, call.index - key[1]))
        return Subscript(member, self._hole({key: x.index for key, x in calls.items()}, f"{call.child.name}_index"))

    def _stride(self, slots: Mapping[Any, NumberSlot], elements: Callable[[], Expression]) -> Expression:
        """A view's stride or offset in bytes. It is read from the source's `nb` where that holds it."""
        sources = {key: slot.stride_of for key, slot in slots.items() if slot.stride_of}
        values, source = {key: slot.value for key, slot in slots.items()}, next(iter(sources.values()))
        if not any(value != 0 for value in values.values()):
            return Token(0)
        nodes = [use.node for use in sources.values() if not use.is_reshaped]
        if len(nodes) == len(sources) and all(
            (x.nb == dense_nb(x.ne) and x.op not in ("view", "permute")) or x.traits.is_helper for x in nodes
        ):
            for dim in range(1, 4):
                if all(use.node.nb[dim] == values[key] for key, use in sources.items()):
                    return extent(self._variable(source.variable), dim, "nb")
        if source.node.dtype != F32:
            return called("ggml_row_size", type_constant(source.node.dtype), elements())
        width = called("sizeof", Token("float"))
        return width if set(values.values()) == {1} else Infix(elements(), "*", width)

    def fill(self, spelled: Callable[[Any], Expression] | None = None) -> None:
        """Replaces each placeholder for a number with an expression.

        Only the root function can read every open size, and it passes `spelled` to give the expression of one.
        """
        for hole in sorted(self.holes, key=lambda hole: hole.complexity):
            is_open = any(isinstance(value, Symbolic) for value in hole.values.values())
            budget = (_ROOT_BUDGET if spelled else _OPEN_BUDGET) if is_open else _BUDGET
            if numbers.fill(hole, self._terms, budget if hole.budget is None else hole.budget):
                continue
            if is_open and spelled:
                hole.expression, hole.is_stable = spelled(*hole.values.values()), True
                continue
            if is_open:
                hole.expression = Name(numbered(size_name(list(hole.values.values())) or hole.role, self.taken))
                self._own.sizes.append(Readable(hole.expression, hole.values))
            else:
                hole.expression = self._setting(hole.role, hole.values)
            self._terms += [Readable(hole.expression, hole.values)] if hole.budget is None else []

    def statements(self) -> list[Statement]:
        """The finished body. A product of sizes that stands twice gets a name, as a common subexpression."""
        products = {
            x: x.expression for x in self.holes if x.is_stable and x.expression and _is_worth_a_name(x.expression)
        }
        counts, named = Counter(products.values()), dict[Expression, Declarator]()
        for hole, product in products.items():
            if counts[product] > 1 and hole in self._certain and product not in named:
                named[product] = Declarator(numbered(hole.role, self.taken), product)
        for hole, product in products.items():
            hole.expression = Name(named[product].name) if product in named else product
        top: list[Statement] = [Declaration("const int64_t", [item]) for item in named.values()]
        top += [Declaration("int64_t", [Declarator(name, Token(0)) for name in self._integers])] * bool(self._integers)
        declare_tensors(self._statements, (name for name in self._variables.values() if name not in self._own.inputs))
        return [*top, *[Comment("")] * bool(top), *self._statements]
