"""N-dimensional permutations for ggml: planned, explained, checked and printed as C."""

import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING

from ggml_nd.api import Plan, add_gguf_tensor, from_torch, load_gguf, permute, plan, plan_pattern, rearrange
from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.call import Call
from ggml_nd.shapes.collapse import collapse, collapse_dims

if TYPE_CHECKING:
    from ggml_nd.tensor import *  # noqa: F403
    from ggml_nd.tensor import Context, Program, Tensor, cat, concat, stack

# Without the functions of tensors, since `import *` would then hide Python's own sum and max.
__all__ = [
    "Call",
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
    "from_torch",
    "load_gguf",
    "permute",
    "plan",
    "plan_pattern",
    "rearrange",
    "stack",
]


def _tensor() -> ModuleType:
    importlib.import_module("ggml_nd.functional")  # so that the table of operations is complete
    return importlib.import_module("ggml_nd.tensor")


def __getattr__(name: str) -> object:
    """The lazy tensor and its functions are imported on first use, which keeps the command quick to start."""
    if not name.startswith("_") and importlib.util.find_spec(f"ggml_nd.{name}"):
        return importlib.import_module(f"ggml_nd.{name}")
    if name.startswith("_") or name not in (tensor := _tensor()).__all__:
        raise AttributeError(f"module 'ggml_nd' has no attribute {name!r}")
    return getattr(tensor, name)


def __dir__() -> list[str]:
    return sorted({*__all__, "functional", *_tensor().__all__})
