"""Random draws. Each becomes an input of the port, and PyTorch is given the same numbers when the two are compared."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ggml_nd.compiler.ir import ops
from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch import constants
from ggml_nd.patterns.sizes import fresh_name
from ggml_nd.runtime.memory import Array
from ggml_nd.runtime.program_graph import ProgramGraph
from ggml_nd.shapes.conditions import Assumptions
from ggml_nd.shapes.signature import bind
from ggml_nd.shapes.size import names_in, numbers, substitute
from ggml_nd.tensor import Context, Tensor

NORMAL, UNIFORM = "normal", "uniform"
# The distribution that each ATen op draws from, before its own parameters apply.
DRAWS = dict.fromkeys(("randn", "randn_like", "normal", "normal_", "normal_functional"), NORMAL)
DRAWS |= dict.fromkeys(("rand", "rand_like", "uniform", "uniform_"), UNIFORM)


def noise_input(ctx: Context, node: Any, arguments: Sequence[Any], others: Sequence[Tensor]) -> Tensor:
    """The input that stands for an exported draw, under a name that none of the others has."""
    if node.meta["val"].is_complex():
        raise GgmlNdError("it draws complex numbers; draw their two parts")
    shapes = [x.shape for x in arguments if isinstance(x, Tensor)] or [
        tuple(x) for x in arguments if isinstance(x, list | tuple)
    ]
    word = "noise" if DRAWS[node.target.overloadpacket.__name__] == NORMAL else "uniform_noise"
    name = fresh_name(word, {str(x._value.source.name) for x in others})
    return constants.model_input(ctx, name, ops.common_shape(shapes, Assumptions()), torch.float32)


def scaled(op: Any, noise: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """The op's result for these standard draws."""
    given = dict(zip((x.name for x in op._schema.arguments), arguments)) | dict(keywords)
    offset = given.get("mean", given.get("from", 0))
    scale = given.get("std", 1) if DRAWS[op.overloadpacket.__name__] == NORMAL else given.get("to", 1) - offset
    noise = noise if isinstance(scale, int | float) and scale == 1 else noise * scale
    return noise if isinstance(offset, int | float) and offset == 0 else noise + offset


def _drawn(kind: str, shape: Sequence[int]) -> Array:
    """The numbers follow from the shape alone, so a draw that the port does not need shifts no other."""
    generator = np.random.default_rng([0, *shape])
    return np.asarray((generator.standard_normal if kind == NORMAL else generator.random)(tuple(shape), np.float32))


class FixedNoise(TorchDispatchMode):  # type: ignore[misc]
    """A context in which PyTorch draws what `with_noise` passes."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        found, name = op(*arguments, **(keywords or {})), getattr(op, "overloadpacket", op).__name__
        if name in DRAWS:
            found.copy_(scaled(op, torch.from_numpy(_drawn(DRAWS[name], found.shape)), arguments, keywords or {}))
        return found


def with_noise(graph: ProgramGraph, arrays: Sequence[Any], lengths: Mapping[str, int] | None = None) -> list[Any]:
    """The model's own inputs, followed by the draws. `lengths` are those of the state."""
    if not graph.noise:
        return list(arrays)
    shapes, known = [x.shape for x in graph.inputs[: len(arrays)]], dict(lengths or {})
    equalities = [condition for condition in graph.origin.conditions if condition.relation == "=="]
    names = list(dict.fromkeys([*names_in(size for shape in shapes for size in shape), *known]))
    sizes = bind(shapes, [tuple(x.shape) for x in arrays], equalities, names, known)
    wanted = (numbers(substitute(size, sizes) for size in x.shape) for x in graph.inputs[len(arrays) :])
    return [*arrays, *map(_drawn, graph.noise, wanted)]
