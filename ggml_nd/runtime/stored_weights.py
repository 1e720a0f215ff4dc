"""A port's weights as its file stores them: each one's type, and its bytes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from ggml_nd.calls.model import Weight
from ggml_nd.calls.node import Node, leaf
from ggml_nd.codegen.model.weights import CHANGED, Weights
from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime import quantizing
from ggml_nd.runtime.memory import Array
from ggml_nd.runtime.workspace import Workspace
from ggml_nd.shapes.dtypes import DType


class StoredWeights:
    def __init__(
        self, space: Workspace, weights: Weights, columns: Mapping[Weight, quantizing.ColumnStatistics]
    ) -> None:
        self.data, self.names, self.columns = space.data, weights.names, columns
        self.matrices = [weight for weight in weights.names if weight in weights.matrices]
        self._converted: dict[Weight, tuple[DType, Array]] = {}  # the last type that each was run with

    def types_for(self, dtype: DType) -> dict[Weight, DType]:
        """With the next best type where rows do not divide, unless that cannot hold the values."""
        types = {weight: quantizing.next_best(dtype, quantizing.row_length(weight)) for weight in self.matrices}
        return {w: own for w, own in types.items() if own == dtype or quantizing.can_hold(own, self.data(w))}

    def pieces(self, weight: Weight, dtype: DType) -> Iterator[Array]:
        if self._converted.get(weight, (None,))[0] == dtype:
            yield self._converted[weight][1]
            return
        data = self.data(weight)
        if dtype == weight.leaf.dtype:
            yield data
        elif quantizing.can_hold(dtype, data):
            yield from quantizing.converted(data, dtype, quantizing.row_length(weight), self.columns.get(weight))
        else:
            raise GgmlNdError(
                f"{self.names[weight].removesuffix(CHANGED)} has values that {dtype.name} cannot hold; use bf16 or f32"
            )

    def leaves(self, types: Mapping[Weight, DType]) -> dict[Node, tuple[Node, Array]]:
        """For a runner: each weight that these types change, with its new type and its bytes."""
        narrow = {weight: dtype for weight, dtype in types.items() if dtype != weight.leaf.dtype}
        for weight, dtype in narrow.items():
            if self._converted.get(weight, (None,))[0] != dtype:
                self._converted[weight] = dtype, np.concatenate(list(self.pieces(weight, dtype)))
        return {w.leaf: (leaf(dtype, w.leaf.ne), self._converted[w][1]) for w, dtype in narrow.items()}
