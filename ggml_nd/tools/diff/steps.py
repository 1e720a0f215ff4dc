"""What `diff` knows of each op that PyTorch runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ggml_nd.tools.diff.orders import Arrangement
from ggml_nd.tools.diff.run_file import Recorded


def is_within(path: str, outer: str) -> bool:
    """Whether one module is the other or lies inside it."""
    return not outer or f"{path}.".startswith(f"{outer}.")


class SourceSite(NamedTuple):
    path: str  # of the innermost module
    kind: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.path} ({self.kind})" if self.path else f"the model's own code ({self.kind})"


class NodeMatch(NamedTuple):
    """A node of the run that resembles a step's result. Errors are root mean squares, as shares of the result's."""

    node: Recorded
    arrangement: Arrangement
    error: float
    allowed: float  # by the run's rounding
    is_right: bool
    last_along: int | None = None  # the axis of which the node holds only the last position
    unit_error: float = 0.0  # what rounding the operands of products to whole blocks' peaks would cost
    remark: str = ""

    @property
    def part(self) -> tuple[slice, ...]:
        """The index of what the node holds of the result."""
        return () if self.last_along is None else (*[slice(None)] * self.last_along, slice(-1, None))

    def part_of(self, shape: Sequence[int]) -> list[int]:
        """The shape of what the node holds of the result."""
        return [1 if axis == self.last_along else size for axis, size in enumerate(shape)]


@dataclass(eq=False)
class OpStep:
    number: int
    call: int
    op: str
    site: SourceSite
    shape: tuple[int, ...]
    parents: list[OpStep]  # the steps whose results it reads
    reads_input: bool  # directly or not; any other step is a constant
    reads_matrix: bool = False  # a weight that a port may store with fewer bits
    is_product: bool = False
    is_output: bool = False
    moved_at: SourceSite | None = None  # where an operand's axes were last reordered
    is_sought: bool = False  # integers and tensors of one value are not looked for
    found: NodeMatch | None = None  # the node that is right, or else the nearest
    total_error: float = 0.0  # of that node against PyTorch on its own, with every earlier error in it
    depth: int = 0  # the most products with weights on a path to it
    depth_since_right: int = 0  # the same, counted from the last right results
    after: int = -1  # the last node that it is known to depend on
    rounded_after: int | None = None  # products after this node add their rounding to the result, if any do
    result_of: list[SourceSite] = field(default_factory=list)  # the modules that return it

    def __post_init__(self) -> None:
        self.depth = max((x.depth for x in self.parents), default=0) + (self.is_product and self.reads_matrix)
        self.depth_since_right = max((x.depth_since_right for x in self.parents if not x.right), default=0) + (
            self.is_product and self.reads_matrix
        )
        self.after = max((x.right.node.place if x.right else x.after for x in self.parents), default=-1)
        earlier = [x.rounded_after for x in self.parents if not x.right and x.rounded_after is not None]
        if self.is_product or self.reads_matrix:
            earlier.append(self.after if self.is_product else -1)
        self.rounded_after = min(earlier, default=None)

    @property
    def right(self) -> NodeMatch | None:
        return self.found if self.found and self.found.is_right else None
