"""Joins the functions for each path through some Python into one function that branches on run-time sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from ggml_nd.codegen.flat_functions import FlatBody, assertions, flat_definition
from ggml_nd.codegen.function_spec import FunctionSpec
from ggml_nd.codegen.names import identifier
from ggml_nd.codegen.prelude import extent_symbols
from ggml_nd.codegen.tree import Assertion, Comment, FunctionDefinition, If, Return, Statement
from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.conditions import Condition, nonzero, sides_of
from ggml_nd.shapes.expressions import Expression, Grouped, Infix, Name, chained
from ggml_nd.shapes.orders import stored_ne
from ggml_nd.shapes.questions import Junction, Question, conditions_in, conjuncts, negated, rebuilt
from ggml_nd.shapes.signature import solve
from ggml_nd.shapes.size import Atom, Quotient, Size, atoms_in, names_in, substitute, symbol, terms_of


@dataclass(frozen=True)
class BranchEnd:
    function: FunctionSpec
    guards: Sequence[Question] = ()  # conditions to assert, unless a branch on the path has tested them


@dataclass(frozen=True)
class Fork:
    question: Question
    yes: Ways
    no: Ways


Ways: TypeAlias = BranchEnd | Fork


def leaves(ways: Ways, said: tuple[Question, ...] = ()) -> Iterator[tuple[BranchEnd, tuple[Question, ...]]]:
    """The end of each path, with the conditions that the branches on that path have tested."""
    if isinstance(ways, BranchEnd):
        yield ways, said
        return
    for side, answer in ((ways.yes, ways.question), (ways.no, negated(ways.question))):
        assert not isinstance(answer, bool)
        yield from leaves(side, (*said, *conjuncts(answer)))


def _with_operator(operator: str, comparison: Expression) -> Expression:
    assert isinstance(comparison, Infix)
    return Infix(comparison.left, operator, comparison.right)


def question_expression(question: Question, spelling: Mapping[Atom, Expression]) -> Expression:
    if isinstance(question, Junction):
        parts = ((question_expression(part, spelling), isinstance(part, Junction)) for part in question.parts)
        return chained({"and": "&&", "or": "||"}[question.word], (Grouped(x) if nested else x for x, nested in parts))
    left, relation, right = question.left, question.relation, question.right
    if relation == "!=" and (equality := Condition(left, "==", right)).divisibility():
        return _with_operator("!=", equality.expression(spelling))
    if relation == "<=" and not isinstance(left, int) and terms_of(left).get(()) == 1:
        return _with_operator("<", Condition(left - 1, "!=", right).expression(spelling))
    return question.expression(spelling)


def _plain(question: Question) -> Question:
    """The question with no name marked as signed, so that two spellings of one test compare equal."""
    names = {name: symbol(name) for name in names_in(sides_of(conditions_in(question)))}
    answer = rebuilt(question, lambda condition: condition.substitute(names))
    assert not isinstance(answer, bool)
    return answer


class _BranchBuilder:
    def __init__(self, ways: Ways, order: Sequence[str]) -> None:
        self.ways = ways
        self.said = {id(leaf): said for leaf, said in leaves(ways)}
        every = [leaf for leaf, _ in leaves(ways)]
        self.first = every[0].function
        if len({len(leaf.function.program.outputs) for leaf in every}) > 1:
            raise GgmlNdError("the branches return different numbers of tensors; give the sizes that choose one")
        taken = {"ctx", "out", "ggml", self.first.name} - {n for leaf in every for n in leaf.function.input_names}
        names = dict.fromkeys(name for leaf in every for name in leaf.function.input_names)
        self.inputs = {name: identifier(name, taken) for name in names}

        self.extents = dict(zip(self.inputs, extent_symbols(map(Name, self.inputs.values()))))

        self.parameters: list[str] = []
        wanted = {name for leaf in every for name in self._parameters(leaf)}
        self.parameters = [name for name in dict.fromkeys([*order, *sorted(wanted)]) if name in wanted]
        self.spelling: dict[Atom, Expression] = {name: Name(identifier(name, taken)) for name in self.parameters}
        self.spelling |= {name: read for own in self.extents.values() for name, read in reversed(own.items())}

    def _fits(self, function: FunctionSpec) -> list[Condition]:
        """Equates each input's extents with its declared shape. The calls may spell `h` as `(h // p) * p` instead."""
        shapes = () if function.program.any_shape else zip(function.input_names, function.program.shapes)
        pairs = (pair for name, shape in shapes for pair in zip(self.extents[name], stored_ne(shape)[::-1]))
        return [Condition(symbol(extent), "==", size) for extent, size in pairs]

    def _asked(self, leaf: BranchEnd) -> list[str]:
        return names_in(sides_of(c for q in (*self.said[id(leaf)], *leaf.guards) for c in conditions_in(q)))

    def _read_sizes(self, leaf: BranchEnd) -> tuple[dict[str, Size], list[str]]:
        """Solves for the sizes that the inputs' extents give.

        The second result lists the names that must be parameters.
        """
        fits = self._fits(leaf.function)
        extents = names_in(fit.left for fit in fits)
        values: dict[str, Size] = {}
        for name, size in solve(leaf.function.program.names, [*extents, *self.parameters], fits).definitions.items():
            values[name] = substitute(size, values)
        needed = names_in(values.get(name, symbol(name)) for name in self._asked(leaf))
        return values, [name for name in needed if name not in extents]

    def _parameters(self, leaf: BranchEnd) -> list[str]:
        prelude = FlatBody(self._function(leaf)).prelude
        own = [str(atom) for atom, name in prelude.spelling.items() if name.text() in prelude.parameters]
        return [*own, *self._read_sizes(leaf)[1]]

    def _function(self, leaf: BranchEnd) -> FunctionSpec:
        """The path's function, without the conditions that its branches have tested and with the parameters of all
        paths.
        """
        function, said = leaf.function, set(map(_plain, self.said[id(leaf)]))
        conditions = tuple(c for c in function.program.conditions if _plain(c) not in said)
        used = names_in(
            [*function.program.sizes, *sides_of(conditions), *(n for x in function.program.shapes for n in x)]
        )
        names = tuple(name for name in function.program.names if name in used)
        passed = tuple(name for name in dict.fromkeys([*self.parameters, *function.program.passed]) if name in names)
        program = replace(function.program, names=names, conditions=conditions, passed=passed)
        others = [*(n for n in self.inputs if n not in function.input_names), *set(self.parameters) - set(names)]
        return replace(function, program=program, reserved=others, shortcuts={})

    def _question(self, question: Question, leaf: BranchEnd) -> tuple[list[Statement], Expression]:
        """The assertions that rule out a division by 0, and the question in terms of extents and parameters."""
        values = self._read_sizes(leaf)[0]
        asked = rebuilt(question, lambda condition: condition.substitute(values))
        assert not isinstance(asked, bool)
        checks, tested = list[Condition](), set[str]()
        for condition in conditions_in(asked):
            divisors = [atom.denominator for atom in atoms_in(sides_of([condition])) if isinstance(atom, Quotient)]
            checks += [c for size in divisors if not tested & set(names_in([size])) for c in nonzero(size)]
            tested |= set(names_in(sides_of([condition]))) - set(names_in(divisors))
        tests = dict.fromkeys(check.expression(self.spelling) for check in checks if not check.truth())
        return assertions(list(tests)), question_expression(asked, self.spelling)

    def statements(self, ways: Ways, is_last: bool, asserted: Sequence[Statement] = ()) -> list[Statement]:
        """The statements of a tree of branches. An assertion that all branches share is hoisted above them."""
        guards = [self._guards(leaf) for leaf, _ in leaves(ways)]
        shared = [guard for guard in guards[0] if guard not in asserted and all(guard in other for other in guards)]
        asserted = [*asserted, *shared]
        if isinstance(ways, Fork):
            checks, test = self._question(ways.question, next(leaves(ways))[0])
            branch = If(test, self.statements(ways.yes, False, asserted))
            return [*shared, *checks, branch, Comment(""), *self.statements(ways.no, is_last, asserted)]
        leaves_early = not is_last and len(self.first.program.outputs) > 1
        return [*shared, *FlatBody(self._function(ways)).statements(), *[Return()] * leaves_early]

    def _guards(self, leaf: BranchEnd) -> list[Statement]:
        asked = [self._question(guard, leaf) for guard in leaf.guards if guard not in self.said[id(leaf)]]
        return [statement for checks, test in asked for statement in (*checks, Assertion([test]))]


def branching_definition(ways: Ways, title: str, order: Sequence[str]) -> FunctionDefinition:
    """`order` gives the order of the size parameters."""
    builder = _BranchBuilder(ways, order)
    sizes = [builder.spelling[name].text() for name in builder.parameters]
    return flat_definition(builder.first, builder.inputs.values(), sizes, builder.statements(ways, True), title)
