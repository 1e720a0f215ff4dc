"""N-dimensional permutations for ggml: planned, explained, checked and printed as C."""

from typing import TYPE_CHECKING

from ggml_nd.api import Plan, add_gguf_tensor, load_gguf, permute, plan, plan_pattern, rearrange
from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.collapse import collapse, collapse_dims

if TYPE_CHECKING:
    from ggml_nd.tensor import Context, Program, Tensor, cat, concat, stack

__all__ = [
    "Context",
    "GgmlNdError",
    "Plan",
    "Program",
    "Tensor",
    "add_gguf_tensor",
    "cat",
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


def __getattr__(name: str) -> object:
    """The lazy tensor is imported on first use, which keeps the command quick to start."""
    if name not in __all__:
        raise AttributeError(f"module 'ggml_nd' has no attribute {name!r}")
    from ggml_nd import tensor

    return getattr(tensor, name)


def __dir__() -> list[str]:
    return __all__
