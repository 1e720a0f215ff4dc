"""The PyTorch functions that do more than move one tensor: their names, and which arguments are tensors."""

from __future__ import annotations

_ELEMENTWISE = ("abs", "neg", "exp", "log", "sqrt", "rsqrt", "square", "sin", "cos", "tanh", "sigmoid", "relu", "erf")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "div", "true_divide", "floor_divide", "remainder", "fmod", "maximum", "minimum")
_REDUCTIONS = ("sum", "mean", "amax", "amin", "var", "std", "cumsum", "any", "all")
_ACTIVATIONS = ("relu", "relu6", "gelu", "silu", "mish", "sigmoid", "tanh", "hardswish", "hardsigmoid", "selu", "glu")
_DIMS = ("1d", "2d", "3d")

# For each, PyTorch's parameters as far as the last one that has a role below.
OF_TENSORS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys((*_ELEMENTWISE, *_REDUCTIONS, "reciprocal", "floor", "ceil", "sign"), ("input",)),
    **dict.fromkeys(("expm1", "log1p", "log2", "log10", "tan", "sinh", "cosh", "round", "trunc"), ("input",)),
    **dict.fromkeys(("isnan", "isinf", "isfinite", "nan_to_num", "argmax", "argmin", "logsumexp"), ("input",)),
    **dict.fromkeys(("softmax", "log_softmax", "tril", "triu", "flip", "roll", "unfold"), ("input",)),
    **dict.fromkeys(("max", "min", "zeros_like", "ones_like", "new_zeros", "new_ones"), ("input",)),
    **dict.fromkeys((*_ARITHMETIC, *_COMPARISONS), ("input", "other")),
    **dict.fromkeys(("matmul", "mm", "bmm", "outer"), ("input", "mat2")),
    **dict.fromkeys(("logical_and", "logical_or", "logical_xor"), ("mask", "mask")),
    **dict.fromkeys(("cat", "concat", "concatenate", "stack"), ("tensors",)),
    **dict.fromkeys(("gather", "index_select"), ("input", "dim", "index")),
    **dict.fromkeys(("clamp", "clip"), ("input", "min", "max")),
    **dict.fromkeys(("zeros", "ones", "arange", "eye"), ()),
    "linspace": ("start_value", "end_value"),
    "tensor": ("data",),
    "meshgrid": ("tensors",),
    "norm": ("input", "p"),
    "lerp": ("input", "input", "other"),
    "take_along_dim": ("input", "index"),
    "logical_not": ("mask",),
    "pow": ("input", "exponent"),
    "clamp_min": ("input", "min"),
    "clamp_max": ("input", "max"),
    "where": ("condition", "other", "other"),
    "masked_fill": ("input", "mask", "value"),
    "full": ("size", "fill_value"),
    "full_like": ("input", "fill_value"),
    "new_full": ("input", "size", "fill_value"),
}
FUNCTIONAL: dict[str, tuple[str, ...]] = {
    **{f"{name}{dims}": ("input", "weight", "bias") for name in ("conv", "conv_transpose") for dims in _DIMS},
    **{f"{kind}{how}_pool{dims}": ("input",) for kind in ("", "adaptive_") for how in ("avg", "max") for dims in _DIMS},
    **dict.fromkeys((*_ACTIVATIONS, "softmax", "log_softmax", "unfold", "fold"), ("input",)),
    **dict.fromkeys(("elu", "celu"), ("input", "alpha")),
    **dict.fromkeys(("layer_norm", "group_norm"), ("input", "", "weight", "bias", "eps")),
    **dict.fromkeys(("logsigmoid", "softsign"), ("input",)),
    "prelu": ("input", "weight"),
    "one_hot": ("index",),
    "leaky_relu": ("input", "negative_slope"),
    "softplus": ("input", "beta", "threshold"),
    "hardtanh": ("input", "min_val", "max_val"),
    "pad": ("input", "pad", "mode", "value"),
    "interpolate": ("input", "size", "scale_factor", "mode", "align_corners"),
    "linear": ("input", "weight", "bias"),
    "embedding": ("index", "weight"),
    "rms_norm": ("input", "normalized_shape", "weight", "eps"),
    "batch_norm": ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps"),
    "instance_norm": ("input", "running_mean", "running_var", "weight", "bias", "use_input_stats", "momentum", "eps"),
    "normalize": ("input", "p", "dim", "eps"),
    "scaled_dot_product_attention": ("query", "key", "input", "attn_mask", "dropout_p", "is_causal", "scale"),
}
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
TENSORS_OR_NUMBERS = ("other", "exponent", "value", "min", "max", "start_value", "end_value", "data")
# C would take an open name for a whole number, which these need not be.
GIVEN_ONLY = (
    *("eps", "alpha", "beta", "threshold", "negative_slope", "min_val", "max_val", "fill_value", "scale", "p"),
    *("scale_factor", "mode", "dropout_p", "is_causal", "align_corners", "training", "use_input_stats", "momentum"),
    *("keepdim", "keepdims", "unbiased", "approximate", "ceil_mode", "count_include_pad", "antialias", "enable_gqa"),
    *("dim", "dims", "axis", "inplace", "rounding_mode", "indexing"),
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
