"""What values are made of: whether they are a network's activations, and whether they are whole numbers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.intervals import HUGE
from ggml_nd.compiler.ir.value import Leaf, Moved, Value, needed
from ggml_nd.compiler.ir.views import array_in
from ggml_nd.shapes.dtypes import F32, FLOATS
from ggml_nd.traversal import postorder


class Dependence(IntEnum):
    """The most that a value depends on. Masks and positions lie below `ACTIVATION`."""

    SIZES = 0  # and constants
    INTEGERS = 1
    FLOATS = 2
    ACTIVATION = 3  # the result of a layer that an input went through


def _is_layer(value: Value) -> bool:
    if isinstance(value.op, ops.Take):
        return value.inputs[0].is_constant and isinstance(value.inputs[0].unmoved.op, Leaf)
    return isinstance(value.op, ops.Matmul | ops.Conv | ops.Foreign | ops.Attention | ops.FlashAttention)


def dependences(outputs: Sequence[Value]) -> dict[Value, Dependence]:
    found: dict[Value, Dependence] = {}
    for value in needed(outputs):
        most = max((found[x] for x in value.inputs), default=Dependence.SIZES)
        if value.op.is_run_time:
            most = Dependence.FLOATS if value.dtype in FLOATS or value.dtype.quantized else Dependence.INTEGERS
        if isinstance(value.op, ops.Blank | ops.StateRead) or (most and _is_layer(value)):
            most = Dependence.ACTIVATION
        found[value] = most
    return found


def _has_whole(number: object) -> bool:
    return ops.as_whole(number) is not None or (isinstance(number, float) and np.isinf(number))  # type: ignore[arg-type]


def _whole_if(value: Value, reads_constants: bool) -> Sequence[Value] | None:
    """The operands that must be whole for the value to be whole, or None if that cannot be proven."""
    if value.dtype not in FLOATS:
        return None if value.dtype.quantized else []
    match value.op:
        case ops.Arange() | ops.Band() | ops.Exact() | ops.Unary("step" | "sgn" | "floor" | "ceil" | "trunc"):
            return []
        case ops.Full(number) if _has_whole(number):
            return []
        case ops.Constant(source) if source.carrier.kind in "biu":
            return []
        case ops.Constant() if reads_constants and (array := array_in(value)) is not None:
            return [] if (array == np.floor(array)).all() else None
        case ops.Affine(float(scale), bias) if abs(scale) >= HUGE and _has_whole(bias):
            return []  # every float from 2^23 up is whole
        case ops.Affine(a, b) | ops.Clamp(a, b) if _has_whole(a) and _has_whole(b):
            return value.inputs
        case ops.Unary("abs" | "neg" | "relu" | "sqr") | ops.Binary("add" | "sub" | "mul") | ops.Cumsum():
            return value.inputs
        case Moved() | ops.Concat() | ops.Pad() | ops.Roll() | ops.Reduce("sum_rows" | "max") | ops.DenseMask():
            return value.inputs
        case ops.Cast() if value.dtype == F32:
            return value.inputs
        case ops.Take() | ops.WithRows():
            return value.inputs[:-1]
        case ops.Where():
            return value.inputs[1:]
        case ops.Hiding():
            return []
    return None


def is_whole(value: Value, reads_constants: bool = False) -> bool:
    """Whether each finite element is a whole number. Without `reads_constants`, that holds for any constants' data."""
    operands = functools.partial(_whole_if, reads_constants=reads_constants)
    return all(operands(x) is not None for x in postorder([value], lambda x: operands(x) or ()))
