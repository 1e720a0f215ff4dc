"""The operands of products, as backends that round them to f16 see them.

GPUs do so whatever the weights' type, and so does the CPU of older ggml beside f16 weights. One edit of a model keeps
the operands within f16's range, and the other imitates the rounding, so that its cost can be measured.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from ggml_nd.calls.builders import call
from ggml_nd.calls.model import Model, edited
from ggml_nd.calls.node import Node, ggml_op
from ggml_nd.shapes.dtypes import F16, F16_LARGEST, F32

_ATTENTIONS = ("flash_attn_ext", "attention", "causal_attention")
_PRODUCTS = (*_ATTENTIONS, "mul_mat", "mul_mat_id", "conv_2d_direct", "conv_3d_direct")
_HEADROOM = 16  # for inputs that give larger activations than the example does
_SCALED_PEAK = 256.0  # an operand is scaled to this, which leaves room in f16 both above and below


def _dense(x: Node) -> Node:
    return x if x.is_contiguous and x.op != "view" else call("cont", [x])


def _remade(node: Node, sources: list[Node], *arguments: object) -> Node:
    return replace(node, sources=tuple(sources), args=arguments or node.args)


@dataclass(frozen=True)
class _Scaling:
    """An edit that scales a product's operands down and its result up. Powers of two add no rounding error."""

    exponents: tuple[int, ...]  # the power of two that each operand is divided by
    is_attention: bool

    def __call__(self, node: Node) -> Node:
        if node.mark:
            return self._restored(call("mark", [self._shrunk(node.sources[0])], *node.args))
        return self._restored(self._shrunk(node))

    def _shrunk(self, product: Node) -> Node:
        note = "into f16's range, to which some backends round a product's operands"
        sources = [
            call("scale", [_dense(x)], 2.0**-exponent, note=note) if exponent else x
            for x, exponent in zip(product.sources, self.exponents)
        ]
        if not self.is_attention:
            return _remade(product, sources)
        *no_mask, scale, max_bias, softcap = product.args
        return _remade(product, sources, *no_mask, scale * 2.0 ** sum(self.exponents[:2]), max_bias, softcap)

    def _restored(self, result: Node) -> Node:
        exponent = self.exponents[2] if self.is_attention else sum(self.exponents)
        return call("scale", [result], 2.0**exponent) if exponent else result


@dataclass(frozen=True)
class _Rounding:
    is_rounded: tuple[bool, ...]  # for each operand

    def __call__(self, product: Node) -> Node:
        pairs = zip(product.sources, self.is_rounded)
        return _remade(product, [call("cast", [call("cast", [_dense(x)], F16)], F32) if r else x for x, r in pairs])


def _products(model: Model) -> list[Node]:
    return [node for node in model.nodes if ggml_op(node) in _PRODUCTS]


def operands_in(model: Model) -> list[Node]:
    """The f32 tensors that own the memory of the operands of the model's products."""
    return list(dict.fromkeys(x.owner for node in _products(model) for x in node.sources if x.dtype == F32))


def with_operands_in_range(model: Model, peaks: Mapping[Node, float]) -> Model:
    """Scales the operands that come near f16's limit.

    `peaks` has the largest magnitude that each reached on an example.
    """

    def exponent(operand: Node) -> int:
        peak = peaks.get(operand.owner, 0.0)
        is_safe = peak <= F16_LARGEST / (1 if operand.owner in model.weights else _HEADROOM)
        return 0 if is_safe else math.ceil(math.log2(peak / _SCALED_PEAK))

    marked = {node.sources[0]: node for node in model.nodes if node.mark}
    scalings = {
        marked.get(node, node): _Scaling(tuple(map(exponent, node.sources)), node.op in _ATTENTIONS)
        for node in _products(model)
    }
    return edited(model, {node: [scaling] for node, scaling in scalings.items() if any(scaling.exponents)})


def with_operands_rounded(model: Model, narrow: Collection[Node]) -> Model:
    """The model as a GPU computes it, with each operand rounded to f16, except the weights in `narrow`, which have few
    bits already.
    """
    roundings = {
        node: [_Rounding(tuple(x.dtype == F32 and x.owner not in narrow for x in node.sources))]
        for node in _products(model)
    }
    return edited(model, roundings)
