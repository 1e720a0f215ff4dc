"""Decides which of export's guards a program needs, so that it takes the sizes that the model takes.

PyTorch asks whether a size is 0 or 1, or whether a slice is whole, to choose its strides and kernels. Export records
the answers like a model's own `if`, though the graph holds on both sides. So the graph is read without such guards
and run where they fail, and a guard is put back unless the results there are the model's.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from ggml_nd.calls.size_limits import ggml_conditions
from ggml_nd.compiler.ir.value import Leaf, needed, open_names
from ggml_nd.frontends.torch.alike_exports import is_alike
from ggml_nd.frontends.torch.arguments import Example
from ggml_nd.frontends.torch.comparing import error_of, is_rounding
from ggml_nd.frontends.torch.importer import Importer
from ggml_nd.frontends.torch.inputs import Declared, sets_0_or_1_apart
from ggml_nd.frontends.torch.noise import with_noise
from ggml_nd.frontends.torch.size_search import LONGEST_TRIED, Sizes, fits, least, with_size
from ggml_nd.runtime.program import Program
from ggml_nd.shapes.conditions import Condition, sides_of
from ggml_nd.shapes.plain_conditions import plainest
from ggml_nd.shapes.size import names_in, symbol


def _from_the_end(example: Example, axes: Declared) -> Example:
    """The example with these axes reversed, so that a batch of 1 gets the last row and not the first.

    Some models skip their mask for a single row, and only a row with padding shows that. The first seldom has any.
    """
    flipped = ([axis for at, axis in axes if at == place] for place in range(len(example.tensors)))
    return example.with_tensors([x.flip(own) for x, own in zip(example.tensors, flipped)])


class GuardTrial:
    """Finds which of torch.export's guards are needed, by comparing with PyTorch at sizes that violate them.

    `program` has only the conditions that are certain. `export` exports the model again, with the given sizes open.
    """

    def __init__(
        self,
        program: Program,
        importer: Importer,
        model: Any,
        example: Example,
        exported: Any,
        export: Callable[[Example, Declared], Any],
    ) -> None:
        self._program, self._model, self._example, self._export = program, model, example, export
        self._exported, self._plain, scalars = exported, importer.exported, importer.scalars
        self._shapes = [value.shape for value in program._graph.inputs[: len(example.tensors)]]
        self._sizes = {name: scalars.example[name] for name in names_in(n for x in self._shapes for n in x)}
        self._doubted, self._asked = list(scalars.doubted), scalars.asked
        calls = program._runner.calls
        self._certain = plainest([*calls.conditions, *ggml_conditions(calls.nodes)])
        self._needed: list[Condition] = []
        self._refuted: set[Condition] = set()

    def needed_guards(self) -> list[Condition]:
        for sizes in self._telling_sizes():
            if failing := [c for c in self._doubted if c not in self._needed and not fits([c], sizes)]:
                if self._holds_at(sizes):
                    self._refuted.update(failing)
                else:
                    self._needed += failing
        self._needed += [c for c in self._doubted if c not in self._refuted and not self._is_about_layout(c)]
        for name in self._read_sizes():
            sizes = with_size(self._conditions, self._sizes, name, 0)
            if sizes[name] or not self._holds_at(sizes):
                self._needed.append(Condition(1, "<=", symbol(name)))
        return self._needed

    def _read_sizes(self) -> list[str]:
        """The open sizes that an op or a test depends on. At 0, any other changes nothing."""
        values = [value for value in needed(self._program._graph.values) if not isinstance(value.op, Leaf)]
        sizes = [size for value in values for x in (value, *value.inputs) for size in x.shape]
        read = {
            *names_in([*sizes, *sides_of([*self._doubted, *self._asked])]),
            *(x for v in values for x in open_names(v)),
        }
        return [name for name in self._sizes if name in read]

    @property
    def _conditions(self) -> list[Condition]:
        return [*self._certain, *self._needed]

    def _is_about_layout(self, guard: Condition) -> bool:
        """Whether a guard can be dropped without a run: it is PyTorch's own, and sets apart one value, or 0 and 1."""
        known = tuple(c.right - c.left for c in self._certain if c.relation == "<=")
        is_single = guard.relation == "!=" or bool(Condition(guard.left - 1, "<=", guard.right).truth(known))
        return guard not in self._asked and (is_single or sets_0_or_1_apart(guard))

    def _telling_sizes(self) -> Iterator[Sizes]:
        """The sizes to try: each name at its least, then pairs and all of them, and then the first sizes at which each
        guard fails.
        """
        asked = [name for name in self._sizes if not fits(self._asked, {**self._sizes, name: 1})]
        groups = [*itertools.combinations(self._sizes, 1), *itertools.combinations(asked, 2), tuple(self._sizes)]
        for names in dict.fromkeys(groups):
            yield least(self._conditions, self._sizes, names)
        for guard in (c for c in self._doubted if not sets_0_or_1_apart(c)):
            for name in set(names_in(sides_of([guard]))) & set(self._sizes):
                start = least(self._conditions, self._sizes, [other for other in self._sizes if other != name])
                for values in (range(start[name] + 1, LONGEST_TRIED + 1), range(start[name] - 1, 0, -1)):
                    failing = (n for n in values if not fits([guard], {**start, name: n}))
                    for value in itertools.islice(failing, 2):
                        yield with_size(self._conditions, start, name, value)

    def _holds_at(self, sizes: Sizes) -> bool:
        """Whether the program gives the model's results at these sizes.

        Where the model's own code takes another branch there, that branch must also export to the same ops.
        """
        axes = {(at, axis): n for at, shape in enumerate(self._shapes) for axis, n in enumerate(shape) if names_in([n])}
        small = {key: n for key, n in axes.items() if any(sizes[name] < 2 for name in names_in([n]))}
        is_asked = not fits(self._asked, sizes)
        samples = [self._example.at(self._shapes, sizes)]
        if is_asked:
            samples += [_from_the_end(self._example, small).at(self._shapes, sizes).perturbed()]
        try:
            if not all(self._gives_the_models_results(inputs) for inputs in samples):
                return False
            others = {key: n for key, n in axes.items() if key not in small}
            return not is_asked or is_alike(self._exported, self._export(samples[0].copy(), others), samples[0])
        except Exception:  # if the model or the program fails at these sizes, they stay excluded
            return False

    def _gives_the_models_results(self, inputs: Example) -> bool:
        found = self._program(*with_noise(self._program._graph, inputs.tensors))
        error = error_of(found if isinstance(found, tuple) else [found], inputs.results_of(self._model))
        return is_rounding(error, self._plain, inputs)
