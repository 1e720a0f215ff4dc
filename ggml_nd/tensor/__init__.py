"""The lazy N-d tensor."""

from ggml_nd.tensor.compiled import Program
from ggml_nd.tensor.context import Context
from ggml_nd.tensor.tensor import Tensor, concat, stack

cat = concat

__all__ = ["Context", "Program", "Tensor", "cat", "concat", "stack"]
