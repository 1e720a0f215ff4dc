"""One function that branches on run-time sizes, made of a function for each way through it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from ggml_nd.codegen.listing import FunctionSpec, Language, body_of
from ggml_nd.codegen.names import comment_lines, identifier
from ggml_nd.codegen.prelude import Prelude
from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.conditions import Condition, nonzero, sides_of
from ggml_nd.shapes.orders import GGML_DIMS, stored_ne
from ggml_nd.shapes.questions import Junction, Question, conditions_in, conjuncts, negated, rebuilt
from ggml_nd.shapes.rendering import C_DIVISION
from ggml_nd.shapes.signature import solve
from ggml_nd.shapes.size import Atom, Quotient, Size, atoms_in, names_in, substitute, symbol, terms_of


@dataclass(frozen=True)
class BranchEnd:
    function: FunctionSpec
    guards: Sequence[Question] = ()  # to assert, unless a branch on the way has said so


@dataclass(frozen=True)
class Fork:
    question: Question
    yes: Ways
    no: Ways


Ways: TypeAlias = BranchEnd | Fork


def leaves(ways: Ways, said: tuple[Question, ...] = ()) -> Iterator[tuple[BranchEnd, tuple[Question, ...]]]:
    """Each with what the branches that lead to it say."""
    if isinstance(ways, BranchEnd):
        yield ways, said
        return
    for side, answer in ((ways.yes, ways.question), (ways.no, negated(ways.question))):
        assert not isinstance(answer, bool)
        yield from leaves(side, (*said, *conjuncts(answer)))


def spelled(question: Question, spelling: Mapping[Atom, str] | None = None, division: str = "//") -> str:
    if isinstance(question, Junction):
        word = {"and": "&&", "or": "||"}[question.word] if division == C_DIVISION else question.word
        parts = ((spelled(part, spelling, division), isinstance(part, Junction)) for part in question.parts)
        return f" {word} ".join(f"({text})" if is_nested else text for text, is_nested in parts)
    left, relation, right = question.left, question.relation, question.right
    if relation == "!=" and (equality := Condition(left, "==", right)).divisibility():
        return equality.render(spelling, division).replace("== 0", "!= 0")
    if relation == "<=" and not isinstance(left, int) and terms_of(left).get(()) == 1:
        return Condition(left - 1, "!=", right).render(spelling, division).replace(" != ", " < ")
    return question.render(spelling, division)


def _plain(question: Question) -> Question:
    """Whether a name may be negative makes no difference to what a question asks."""
    names = {name: symbol(name) for name in names_in(sides_of(conditions_in(question)))}
    answer = rebuilt(question, lambda condition: condition.substitute(names))
    assert not isinstance(answer, bool)
    return answer


def _fits(function: FunctionSpec, inputs: Mapping[str, str], member: str) -> list[Condition]:
    """As declared, since the calls may spell `h` as `(h // p) * p`, from which no name can be read."""
    program, dims = function.program, range(GGML_DIMS)[::-1]
    pairs = () if program.any_shape else zip(function.input_names, map(stored_ne, program.shapes))
    return [Condition(symbol(f"{inputs[name]}{member}ne[{dim}]"), "==", ne[dim]) for name, ne in pairs for dim in dims]


class _Writer:
    def __init__(self, ways: Ways, title: str, order: Sequence[str], language: Language) -> None:
        self.ways, self.title, self.language = ways, title, language
        self.said = {id(leaf): said for leaf, said in leaves(ways)}
        every = [leaf for leaf, _ in leaves(ways)]
        self.first = every[0].function
        if len({len(leaf.function.program.outputs) for leaf in every}) > 1:
            raise GgmlNdError("the branches return different numbers of tensors; give the sizes that choose one")
        taken = {"ctx", "out", "ggml", self.first.name} - {n for leaf in every for n in leaf.function.input_names}
        names = dict.fromkeys(name for leaf in every for name in leaf.function.input_names)
        self.inputs = {name: identifier(name, taken) for name in names}

        self.parameters: list[str] = []
        wanted = {name for leaf in every for name in self._parameters(leaf)}
        self.parameters = [name for name in dict.fromkeys([*order, *sorted(wanted)]) if name in wanted]
        self.spelling: dict[Atom, str] = {name: identifier(name, taken) for name in self.parameters}

    def _asked(self, leaf: BranchEnd) -> list[str]:
        return names_in(sides_of(c for q in (*self.said[id(leaf)], *leaf.guards) for c in conditions_in(q)))

    def _read_sizes(self, leaf: BranchEnd) -> tuple[dict[str, Size], list[str]]:
        """The sizes that the inputs' extents give, and the parameters that this takes."""
        fits = _fits(leaf.function, self.inputs, self.language.member)
        extents = names_in(fit.left for fit in fits)
        values: dict[str, Size] = {}
        for name, size in solve(leaf.function.program.names, [*extents, *self.parameters], fits).definitions.items():
            values[name] = substitute(size, values)
        needed = names_in(values.get(name, symbol(name)) for name in self._asked(leaf))
        return values, [name for name in needed if name not in extents]

    def _parameters(self, leaf: BranchEnd) -> list[str]:
        prelude = body_of(self._function(leaf), self.language)[0]
        own = [str(atom) for atom, text in prelude.spelling.items() if text in prelude.parameters]
        return [*own, *self._read_sizes(leaf)[1]]

    def _function(self, leaf: BranchEnd) -> FunctionSpec:
        """Without the conditions that its branches have tested, and with the parameters that all ways share."""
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

    def _question(self, question: Question, leaf: BranchEnd) -> tuple[list[str], str]:
        """What makes it safe to ask, and the question in terms of extents and parameters."""
        values, division = self._read_sizes(leaf)[0], self.language.division
        asked = rebuilt(question, lambda condition: condition.substitute(values))
        assert not isinstance(asked, bool)
        checks, tested = list[Condition](), set[str]()
        for condition in conditions_in(asked):
            divisors = [atom.denominator for atom in atoms_in(sides_of([condition])) if isinstance(atom, Quotient)]
            checks += [c for size in divisors if not tested & set(names_in([size])) for c in nonzero(size)]
            tested |= set(names_in(sides_of([condition]))) - set(names_in(divisors))
        texts = dict.fromkeys(check.render(self.spelling, division) for check in checks if not check.truth())
        return self.language.checks(list(texts)), spelled(asked, self.spelling, division)

    def _lines(self, ways: Ways, is_last: bool, asserted: Sequence[str] = ()) -> list[str]:
        """A guard of all the ways stands before their branch."""
        is_c = self.language.division == C_DIVISION
        guards = [self._guards(leaf) for leaf, _ in leaves(ways)]
        lines = [line for line in guards[0] if line not in asserted and all(line in other for other in guards)]
        asserted = [*asserted, *lines]
        if isinstance(ways, Fork):
            checks, text = self._question(ways.question, next(leaves(ways))[0])
            inner = [f"    {line}".rstrip() for line in self._lines(ways.yes, False, asserted)]
            block = [f"if ({text}) {{", *inner, "}"] if is_c else [f"if {text}:", *inner]
            return [*lines, *checks, *block, "", *self._lines(ways.no, is_last, asserted)]
        lines += body_of(self._function(ways), self.language)[1]
        return [*lines, "return;"] if is_c and not is_last and len(self.first.program.outputs) > 1 else lines

    def _guards(self, leaf: BranchEnd) -> list[str]:
        asked = [self._question(guard, leaf) for guard in leaf.guards if guard not in self.said[id(leaf)]]
        return [line for checks, text in asked for line in (*checks, *self.language.checks([text]))]

    def write(self) -> str:
        language, lines = self.language, self._lines(self.ways, True)
        words = set(re.findall(r"\w+", "\n".join(line.partition(language.comment)[0] for line in lines)))
        parameters = list(self.spelling.values())
        unused = [name for name in ("ctx", *self.inputs.values(), *parameters) if name not in words]
        opening = language.opening(self.first, list(self.inputs.values()), Prelude(parameters, unused, {}, []))
        title = [f"{language.comment.strip()} {line}" for line in comment_lines(self.title)]
        return "\n".join([*title, *opening, *(f"    {line}".rstrip() for line in lines), *language.closing()]) + "\n"


def branching_listing(ways: Ways, title: str, order: Sequence[str], language: Language) -> str:
    """`order` is that of the parameters."""
    return _Writer(ways, title, order, language).write()
