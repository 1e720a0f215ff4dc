"""A model's open sizes: how they are read from its inputs, and what must hold of them."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from ggml_nd.emit.model.code import INDENT, mentions
from ggml_nd.emit.prelude import prelude_of
from ggml_nd.graph.model import Model
from ggml_nd.graph.node import COPIES, in_order
from ggml_nd.graph.program import Program
from ggml_nd.graph.rules import MAX_ELEMENTS
from ggml_nd.shapes.conditions import NO_FACTS, Condition, not_implied, sides_of
from ggml_nd.shapes.rendering import C_DIVISION
from ggml_nd.shapes.size import Atom, Quotient, Shape, Size, atoms_in, names_in, render, symbol, terms_of


def _within_ggml(model: Model) -> list[Condition]:
    """ggml's copies go wrong past its limit. Of counts that differ by a factor, the largest stands for all."""
    largest: dict[Size, int] = {}
    for node in in_order(model.outputs):
        if node.op in COPIES and not isinstance(node.count, int):
            factor = math.gcd(*terms_of(node.count).values())
            largest[node.count // factor] = max(factor, largest.get(node.count // factor, 0))
    return [Condition(size, "<=", MAX_ELEMENTS // factor) for size, factor in largest.items()]


class OpenSizes:
    def __init__(
        self, model: Model, shapes: Sequence[Shape], used: Sequence[Size], divisors: Sequence[Size], taken: set[str]
    ) -> None:
        """`shapes` are the inputs', and `used` all the sizes that will be spelled."""
        given = [size for shape in shapes for size in shape]
        filled = [Condition(1, "<=", size) for size in (*given, *divisors) if not isinstance(size, int)]
        filled += _within_ggml(model)
        bounds = not_implied([c for c in dict.fromkeys([*filled, *model.conditions]) if c.relation != "=="], NO_FACTS)
        conditions = (*(c for c in model.conditions if c.relation == "=="), *bounds)
        inputs = tuple(port.node for port in model.root.routine.inputs)
        names = tuple(names_in([*given, *used, *sides_of(conditions)]))
        extents = [[f"inputs[{place}]->ne[{dim}]" for dim in range(4)] for place in range(len(inputs))]
        calls = Program(inputs, (), tuple(shapes), names, conditions)
        quotients = [atom for atom in atoms_in([*used, *sides_of(conditions)]) if isinstance(atom, Quotient)]
        labels: dict[Size, str] = {
            symbol(atom): "_".join([*names_in([atom.numerator]), *re.findall(r"\w+", str(atom.denominator))])
            for atom in quotients
        }
        self._prelude = prelude_of(calls, extents, "", labels, taken, tested=used)
        self.parameters = self._prelude.parameters
        self._types = [f"inputs[{place}]->type != GGML_TYPE_{x.dtype.name.upper()}" for place, x in enumerate(inputs)]

    def spelled(self, size: Size, without: Atom | None = None) -> str:
        return render(
            size, {atom: text for atom, text in self._prelude.spelling.items() if atom != without}, C_DIVISION
        )

    def before(self, body: Sequence[str], with_checks: bool = False) -> list[str]:
        """The body, after the sizes that it needs. A check that fails returns false."""
        lines, spelling = list(body), self._prelude.spelling
        for checks, definitions in reversed(self._prelude.stages):
            text = "\n".join(lines)
            needed = [
                f"{spelling[a]} = {self.spelled(size, a)}"
                for a, size in definitions.items()
                if mentions(text, spelling[a])
            ]
            lines[:0] = [f"const int64_t {', '.join(needed)};"] if needed else []
            if with_checks and checks:
                test = " && ".join(check.render(spelling, C_DIVISION) for check in checks)
                lines[:0] = [f"if (!({test})) {{", f"{INDENT}return false;", "}"] if lines else [f"return {test};"]
        return lines

    def test(self) -> list[str]:
        lines = self.before([], with_checks=True)
        types = " || ".join(self._types)
        return [f"if ({types}) {{", f"{INDENT}return false;", "}", *lines] if types else lines or ["return true;"]
