"""Rules that drop an op which changes nothing."""

from __future__ import annotations

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.value import Moved, Value
from ggml_nd.compiler.rules.matching import (
    Capture,
    op,
    rule,
)

x, ones = Capture("x"), Capture("ones", lambda value: ops.fill_of(value) == 1.0)


@rule(op(Moved, x, moves=()) | op(ops.Affine, x, scale=1.0, bias=0.0) | x * ones)
def identity(x: Value) -> Value:
    """Models multiply by 1 where they have a scale and do not use it."""
    return x
