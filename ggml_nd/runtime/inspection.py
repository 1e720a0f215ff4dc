"""Values that a run looks at before it goes on, since ggml would abort on a bad index and silently round an integer."""

from __future__ import annotations

from dataclasses import dataclass

from ggml_nd.errors import GgmlNdError
from ggml_nd.graph.node import CHECKED_INDEX, EXACT, LOOKUPS, Node
from ggml_nd.graph.spelling import spell
from ggml_nd.runtime.memory import Array
from ggml_nd.shapes.dtypes import EXACT_LIMIT
from ggml_nd.shapes.size import numbers


@dataclass(frozen=True)
class Inspection:
    node: Node
    rows: int | None  # that it picks from, if it is an index

    def require(self, values: Array) -> None:
        least, most = values.min(), values.max()
        if self.rows is not None and not 0 <= least <= most < self.rows:
            raise GgmlNdError(f"an index is out of range: {least if least < 0 else most} in an axis of {self.rows}")
        if self.rows is None and not -EXACT_LIMIT < least <= most < EXACT_LIMIT:
            raise GgmlNdError("an integer grew too large: ggml computes on integers in f32, which is exact below 2^24")


def inspections(node: Node) -> list[Inspection]:
    if node.note == CHECKED_INDEX:
        index, table, dim = LOOKUPS[spell(node)[0]]
        return [Inspection(node.sources[index], *numbers([node.sources[table].ne[dim]]))]
    return [Inspection(node, None)] if node.note == EXACT and node.count != 0 else []
