"""The lazy N-d tensor, and its operations as functions."""

from ggml_nd.runtime.program import Program
from ggml_nd.tensor.arithmetic import add, div, floor_divide, fmod, lerp, mul, pow, remainder, square, sub
from ggml_nd.tensor.context import Context
from ggml_nd.tensor.elementwise import (
    abs,
    ceil,
    cos,
    cosh,
    erf,
    exp,
    expm1,
    floor,
    log,
    log1p,
    log2,
    log10,
    neg,
    reciprocal,
    relu,
    round,
    rsqrt,
    sigmoid,
    sign,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    trunc,
)  # fmt: skip
from ggml_nd.tensor.joins import concat, full_like, ones_like, roll, stack, zeros_like
from ggml_nd.tensor.logic import (
    clamp,
    clamp_max,
    clamp_min,
    eq,
    ge,
    gt,
    isfinite,
    isinf,
    isnan,
    le,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    lt,
    masked_fill,
    maximum,
    minimum,
    nan_to_num,
    ne,
    where,
)  # fmt: skip
from ggml_nd.tensor.lookups import flip, gather, index_select, take_along_dim, tril, triu, unfold
from ggml_nd.tensor.products import einsum, matmul, outer
from ggml_nd.tensor.reductions import (
    all,
    amax,
    amin,
    any,
    argmax,
    argmin,
    cumsum,
    log_softmax,
    logsumexp,
    max,
    mean,
    min,
    norm,
    softmax,
    std,
    sum,
    var,
)  # fmt: skip
from ggml_nd.tensor.tensor import Tensor

cat, clip = concat, clamp

__all__ = [
    "Context", "Program", "Tensor", "abs", "add", "all", "amax", "amin", "any", "argmax", "argmin", "cat", "ceil",
    "clamp", "clamp_max", "clamp_min", "clip", "concat", "cos", "cosh", "cumsum", "div", "einsum", "eq", "erf", "exp",
    "expm1", "flip", "floor", "floor_divide", "fmod", "full_like", "gather", "ge", "gt", "index_select", "isfinite",
    "isinf", "isnan", "le", "lerp", "log", "log1p", "log2", "log10", "log_softmax", "logical_and", "logical_not",
    "logical_or", "logical_xor", "logsumexp", "lt", "masked_fill", "matmul", "max", "maximum", "mean", "min", "minimum",
    "mul", "nan_to_num", "ne", "neg", "norm", "ones_like", "outer", "pow", "reciprocal", "relu", "remainder", "roll",
    "round", "rsqrt", "sigmoid", "sign", "sin", "sinh", "softmax", "sqrt", "square", "stack", "std", "sub", "sum",
    "take_along_dim", "tan", "tanh", "tril", "triu", "trunc", "unfold", "var", "where", "zeros_like",
]  # fmt: skip
