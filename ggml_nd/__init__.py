"""N-dimensional permutations for ggml: planned, explained, checked and printed as C."""

from ggml_nd.api import Plan, add_gguf_tensor, load_gguf, permute, plan, plan_pattern, rearrange
from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.collapse import collapse, collapse_dims
from ggml_nd.tensor.compiled import Program
from ggml_nd.tensor.context import Context
from ggml_nd.tensor.tensor import Tensor, concat, stack

__all__ = [
    "Context",
    "GgmlNdError",
    "Plan",
    "Program",
    "Tensor",
    "add_gguf_tensor",
    "collapse",
    "collapse_dims",
    "concat",
    "load_gguf",
    "permute",
    "plan",
    "plan_pattern",
    "rearrange",
    "stack",
]
