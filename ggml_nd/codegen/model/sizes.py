"""A model's open sizes: how they are read from its inputs, and what must hold of them."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ggml_nd.calls.call_list import CallList
from ggml_nd.calls.model import Model
from ggml_nd.codegen.model.code import INDENT, mentions
from ggml_nd.codegen.prelude import prelude_of
from ggml_nd.shapes.conditions import Condition, sides_of
from ggml_nd.shapes.plain_conditions import plainest
from ggml_nd.shapes.rendering import C_DIVISION
from ggml_nd.shapes.size import Atom, Quotient, Shape, Size, atoms_in, names_in, render, symbol


class OpenSizes:
    def __init__(
        self, model: Model, shapes: Sequence[Shape], used: Sequence[Size], divisors: Sequence[Size], taken: set[str]
    ) -> None:
        """`shapes` are the inputs', and `used` all the sizes that will be spelled."""
        given = [size for shape in shapes for size in shape]
        filled = [Condition(1, "<=", size) for size in divisors if not isinstance(size, int)]
        conditions = self.conditions = plainest([*filled, *model.conditions])
        inputs = tuple(port.node for port in model.root.routine.inputs)
        names = tuple(names_in([*given, *used, *sides_of(conditions)]))
        extents = [[f"inputs[{place}]->ne[{dim}]" for dim in range(4)] for place in range(len(inputs))]
        calls = CallList(inputs, (), tuple(shapes), names, conditions)
        quotients = [atom for atom in atoms_in([*used, *sides_of(conditions)]) if isinstance(atom, Quotient)]
        labels: dict[Size, str] = {
            symbol(atom): "_".join([*names_in([atom.numerator]), *re.findall(r"\w+", str(atom.denominator))])
            for atom in quotients
        }
        self._prelude = prelude_of(calls, extents, "", labels, taken, tested=used)
        self.parameters = self._prelude.parameters
        self._types = [f"GGML_TYPE_{x.dtype.name.upper()}" for x in inputs]

    def spelled(self, size: Size, without: Atom | None = None) -> str:
        return render(
            size, {atom: text for atom, text in self._prelude.spelling.items() if atom != without}, C_DIVISION
        )

    def before(self, body: Sequence[str], with_checks: bool = False) -> list[str]:
        """The body, after the sizes that it needs. A check that fails sets `error` and returns false."""
        lines, spelling = list(body), self._prelude.spelling
        for checks, definitions in reversed(self._prelude.stages):
            text = "\n".join(lines)
            needed = [
                f"{spelling[a]} = {self.spelled(size, a)}"
                for a, size in definitions.items()
                if mentions(text, spelling[a])
            ]
            lines[:0] = [f"const int64_t {', '.join(needed)};"] if needed else []
            lines[:0] = map(self._requirement, checks) if with_checks else []
        return lines

    def _requirement(self, check: Condition) -> str:
        spelling = self._prelude.spelling
        text = check.render(spelling, C_DIVISION)
        sizes = [
            name for name in spelling.values() if name in text and (not name.isidentifier() or mentions(text, name))
        ]
        return f"REQUIRE({text}, {', '.join(sizes) or 0});"

    def test(self) -> list[str]:
        """The body of NAME_check."""
        types = " || ".join(f"!has_type(error, inputs, {place}, {name})" for place, name in enumerate(self._types))
        lines = [f"if ({types}) {{", f"{INDENT}return false;", "}"] * bool(types)
        return [*lines, *self.before(["return true;"], with_checks=True)]
