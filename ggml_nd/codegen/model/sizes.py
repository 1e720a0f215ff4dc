"""A model's open sizes: how they are read from its inputs, and what must hold of them."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ggml_nd.calls.call_list import CallList
from ggml_nd.calls.model import Model
from ggml_nd.codegen.model.statements import STATE
from ggml_nd.codegen.prelude import prelude_of
from ggml_nd.codegen.tree import (
    Declaration,
    Declarator,
    Evaluation,
    If,
    Return,
    Statement,
    called,
    type_constant,
    variables_in,
    walk,
)
from ggml_nd.shapes.conditions import Condition, sides_of
from ggml_nd.shapes.expressions import Expression, Member, Name, Prefix, Subscript, Token, chained
from ggml_nd.shapes.plain_conditions import plainest
from ggml_nd.shapes.size import Quotient, Shape, Size, atoms_in, names_in, sole_atom, symbol

INPUTS, ERROR = Name("inputs"), Name("error")


def size_name(values: Sequence[Size]) -> str:
    """What to call a size that has these values: `h` for that open size, `h_4` for a quarter of it, else nothing."""
    match sole_atom(values[0]) if len(set(values)) == 1 else None:
        case str(name):
            return name
        case Quotient(numerator, denominator):
            return "_".join([*names_in([numerator]), *re.findall(r"\w+", str(denominator))])
    return ""


class OpenSizes:
    def __init__(
        self,
        model: Model,
        shapes: Sequence[Shape],
        used: Sequence[Size],
        divisors: Sequence[Size],
        taken: set[str],
        stored: Sequence[str],
    ) -> None:
        """`shapes` are those of the inputs.

        `used` lists the sizes that will be spelled, and `divisors` those that must not be 0. `stored` names the sizes
        that are members of the state.
        """
        given = [size for shape in shapes for size in shape]
        known = {*names_in([*given, *used, *sides_of(model.conditions)]), *stored}
        own = (
            size for size in divisors if not stored or known.issuperset(names_in([size]))
        )  # others are another entry's
        filled = [Condition(1, "<=", size) for size in own if not isinstance(size, int)]
        conditions = self.conditions = plainest([*filled, *model.conditions])
        inputs = tuple(port.node for port in model.root.routine.inputs)
        names = tuple(names_in([*given, *used, *sides_of(conditions)]))
        calls = CallList(inputs, (), tuple(shapes), names, conditions, passed=tuple(x for x in stored if x in names))
        quotients = [atom for atom in atoms_in([*used, *sides_of(conditions)]) if isinstance(atom, Quotient)]
        labels: dict[Size, str] = {symbol(atom): size_name([symbol(atom)]) for atom in quotients}
        self._prelude = prelude_of(
            calls, [Subscript(INPUTS, Token(place)) for place in range(len(inputs))], labels, taken, tested=used
        )
        self.parameters = self._prelude.parameters[len(calls.passed) :]
        self._stored = [Declarator(own, Member(STATE, x)) for own, x in zip(self._prelude.parameters, calls.passed)]
        self._types = [type_constant(x.dtype) for x in inputs]

    def spelled(self, size: Size) -> Expression:
        return self._prelude.size(size)

    def before(self, body: Sequence[Statement], with_checks: bool = False) -> list[Statement]:
        """The body, after the declarations of the sizes that it reads. A failed check sets `error` and returns."""
        statements = list(body)
        for checks, definitions in reversed(self._prelude.stages):
            used = variables_in(statements)
            needed = [item for item in self._prelude.declarators(definitions) if item.name in used]
            statements[:0] = [
                *map(self._requirement, checks if with_checks else ()),
                Declaration("const int64_t", needed),
            ]
        used = variables_in(statements)
        return [Declaration("const int64_t", [item for item in self._stored if item.name in used]), *statements]

    def _requirement(self, check: Condition) -> Statement:
        test = check.expression(self._prelude.spelling)
        read = set(walk([test]))
        sizes = [size for size in self._prelude.spelling.values() if size in read]
        return Evaluation(called("REQUIRE", test, *(sizes or [Token(0)])))

    def test(self) -> list[Statement]:
        """The tests of NAME_check on the inputs' types and sizes."""
        tests = [Prefix("!", called("has_type", ERROR, INPUTS, *pair)) for pair in enumerate(self._types)]
        types = [If(chained("||", tests), [Return(Token("false"))])] if tests else []
        return [*types, *self.before([Return(Token("true"))], with_checks=True)]
