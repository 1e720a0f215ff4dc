"""Values that a run looks at before it goes on, since ggml would abort on a bad index and silently round an integer."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ggml_nd.calls.arguments import spell
from ggml_nd.calls.node import CHECKED_INDEX, EXACT, LOOKUPS, Node
from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime.memory import Array
from ggml_nd.shapes.dtypes import EXACT_LIMIT
from ggml_nd.shapes.size import numbers


class Inspection(NamedTuple):
    node: Node
    look_at: Callable[[Array], None]


def _require_index(rows: int, values: Array) -> None:
    least, most = values.min(), values.max()
    if not 0 <= least <= most < rows:
        raise GgmlNdError(f"an index is out of range: {least if least < 0 else most} in an axis of {rows}")


def _require_exact(values: Array) -> None:
    if not -EXACT_LIMIT < values.min() <= values.max() < EXACT_LIMIT:
        raise GgmlNdError("an integer grew too large: ggml computes on integers in f32, which is exact below 2^24")


def inspections(node: Node) -> list[Inspection]:
    if node.note == CHECKED_INDEX:
        index, table, dim = LOOKUPS[spell(node)[0]]
        return [Inspection(node.sources[index], partial(_require_index, numbers(node.sources[table].ne)[dim]))]
    return [Inspection(node, _require_exact)] if node.note == EXACT and node.count != 0 else []
