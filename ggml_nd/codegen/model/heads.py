"""The name and the parameters of a module's function."""

from __future__ import annotations

from dataclasses import dataclass, field

from ggml_nd.codegen.model.numbers import Readable
from ggml_nd.shapes.expressions import Expression

MOST_PARAMETERS = 10  # of any printed function; more travel in arrays
PARAMETER_ARRAYS = ("tensors", "sizes", "results")


@dataclass(eq=False)
class FunctionHead:
    name: str
    inputs: list[str]
    results: list[str]  # pointers, if it gives more than one
    sizes: list[Readable] = field(default_factory=list)  # the open sizes that its caller passes
    shared: list[str] = field(
        default_factory=list
    )  # `state` and `writes`, if it or a function that it calls needs them
    destinations: list[Expression] = field(default_factory=list)  # where an entry's results go

    @property
    def arrays(self) -> list[str]:
        """For the inputs, the sizes and the results: the array that holds them, if they are too many to list."""
        counts, packed = [len(self.inputs), len(self.sizes), len(self.results)], set[int]()
        while 2 + len(self.shared) + sum(counts) > MOST_PARAMETERS:
            packed.add(kind := counts.index(max(counts)))
            counts[kind] = 1
        return [name * (kind in packed) for kind, name in enumerate(PARAMETER_ARRAYS)]
