"""The PyTorch functions that do more than move one tensor: their names, and which arguments are tensors."""

from __future__ import annotations

_ELEMENTWISE = ("abs", "neg", "exp", "log", "sqrt", "rsqrt", "square", "sin", "cos", "tanh", "sigmoid", "relu", "erf")
# The functions that make a tensor without taking one, with the roles of their arguments. `recording.py` performs them.
_MAKERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("zeros", "ones", "arange", "eye"), ()),
    "linspace": ("start_value", "end_value"),
    "tensor": ("data",),
    "meshgrid": ("tensors",),
    "concatenate": ("tensors",),
    "full": ("size", "fill_value"),
}


def roles_of(family: str, name: str) -> tuple[str, ...] | None:
    """What each positional argument of a "tensor" or "functional" operation is, or None if there is no such one."""
    import ggml_nd.functional  # noqa: F401 (it fills the table, which code that only moves starts faster without)
    from ggml_nd.tensor.table import OPERATIONS

    entry = OPERATIONS["functional" if family == "functional" else "tensor"].get(name)
    return entry.roles if entry and entry.is_pytorch else _MAKERS.get(name) if family == "tensor" else None


# Those that mean the same in NumPy, with the most arguments that it too takes in that order.
IN_NUMPY: dict[str, int] = {
    **dict.fromkeys(set(_ELEMENTWISE) - {"neg", "rsqrt", "sigmoid", "relu", "erf"}, 1),
    **dict.fromkeys(("concatenate", "stack", "sum", "mean", "matmul", "maximum", "minimum", "tril", "triu"), 2),
    **dict.fromkeys(("roll", "where", "clip"), 3),
}
IN_PLACE = (
    *(*_ELEMENTWISE, "add", "sub", "mul", "div", "pow", "clamp", "clip", "clamp_min", "clamp_max", "masked_fill"),
    *("tril", "triu", "floor", "ceil", "round", "reciprocal"),
)
# Their memory may hold anything, and so zeros.
UNFILLED = {"empty": "zeros", "empty_like": "zeros_like", "new_empty": "new_zeros"}
VIEWS = ("unfold",)

TENSORS = ("input", "mat2", "weight", "bias", "query", "key", "attn_mask", "running_mean", "running_var")
TYPED_TENSORS = {"mask": "bool", "condition": "bool", "index": "i32", "indices": "i32"}
TENSORS_OR_NUMBERS = ("other", "exponent", "value", "min", "max", "start_value", "end_value", "data", "src")
# C would take an open name for a whole number, which these need not be.
GIVEN_ONLY = (
    *("eps", "alpha", "beta", "threshold", "negative_slope", "min_val", "max_val", "fill_value", "scale", "p"),
    *("scale_factor", "mode", "dropout_p", "is_causal", "align_corners", "training", "use_input_stats", "momentum"),
    *("keepdim", "keepdims", "unbiased", "approximate", "ceil_mode", "count_include_pad", "antialias", "enable_gqa"),
    *("dim", "dims", "axis", "inplace", "rounding_mode", "indexing"),
    *("descending", "stable", "largest", "sorted", "reduce", "include_self"),
)

KINDS = {
    **dict.fromkeys(("float", "float32"), "f32"),
    **dict.fromkeys(("half", "float16"), "f16"),
    **dict.fromkeys(("int", "int32", "long", "int64"), "i32"),
    **dict.fromkeys(("double", "float64"), "f64"),
    "bfloat16": "bf16",
    "bool": "bool",
}


def kind_named(word: str) -> str | None:
    """PyTorch's name of a type, or ggml's."""
    word = word.lower().removeprefix("torch.")
    return KINDS.get(word, word if word in KINDS.values() else "i32" if word == "i64" else None)


def axis_names(function: str, role: str) -> list[str]:
    """Of an argument whose rank the function tells. An image is taken to have a batch."""
    extents = {"1d": ["T"], "2d": ["H", "W"], "3d": ["T", "H", "W"]}.get(function[-2:], [])
    if role == "weight" and extents:
        return [*(["I", "O"] if "transpose" in function else ["O", "I"]), *(f"K{name}" for name in extents)]
    if role == "input" and extents:
        return ["B", "C", *extents]
    if role == "weight" and function in ("linear", "embedding"):
        return ["O", "I"]
    is_vector = extents or function in ("linear", "group_norm", "batch_norm", "instance_norm")
    return ["N"] if is_vector and role in ("weight", "bias", "running_mean", "running_var") else []
