"""A model's arguments, and the tensors among them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from ggml_nd.frontends.torch.noise import FixedNoise
from ggml_nd.runtime.memory import Array
from ggml_nd.shapes.size import Shape, numbers, substitute


class Example(NamedTuple):
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def tensors(self) -> list[Any]:
        return tensors_in(tuple(self))

    def with_tensors(self, tensors: Sequence[Any]) -> Example:
        remaining = iter(tensors)
        return Example(*pytree.tree_map_only(torch.Tensor, lambda _: next(remaining), tuple(self)))

    def copy(self) -> Example:
        """A copy with tensors of its own.

        A model may write to its inputs, and export merges a tensor that is passed twice.
        """
        return self.with_tensors([tensor.detach().clone() for tensor in self.tensors])

    def at(self, shapes: Sequence[Shape], sizes: Mapping[str, int]) -> Example:
        wanted = (numbers(substitute(size, sizes) for size in shape) for shape in shapes)
        return self.with_tensors(list(map(resized, self.tensors, wanted)))

    def placeholders_of(self, exported: Any) -> list[Any]:
        """The arguments of an exported graph: the model's weights and constants, and these inputs."""
        data, given = {**exported.constants, **exported.state_dict}, iter(pytree.tree_leaves(tuple(self)))
        specs = exported.graph_signature.input_specs
        return [next(given) if spec.kind.name == "USER_INPUT" else data[spec.target] for spec in specs]

    def perturbed(self) -> Example:
        """The example with new, distinct values in each float tensor, both larger and smaller.

        Other tensors are rolled by one.
        """
        generator = torch.Generator().manual_seed(0)

        def other(x: Any) -> Any:
            noise = torch.randn(x.shape, generator=generator).to(x)
            return x * 1.5 + noise if x.is_floating_point() else x.flatten().roll(1).view(x.shape)

        return self.with_tensors(list(map(other, self.tensors)))

    def results_of(self, model: Any) -> list[Array]:
        arguments, keywords = self.copy()
        with torch.no_grad(), FixedNoise():
            return list(map(as_numpy, tensors_in(model(*arguments, **keywords))))


def tensors_in(tree: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def example_of(inputs: Any) -> Example:
    if isinstance(inputs, Mapping):
        return Example((), dict(inputs))
    return Example(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})


def as_numpy(tensor: Any) -> Array:
    found: Array = (tensor.float() if tensor.is_floating_point() else tensor).detach().cpu().numpy()
    return found


def resized(tensor: Any, shape: Sequence[int]) -> Any:
    """The tensor at another shape.

    Floats that look random are drawn anew, and others, such as tokens and masks, are repeated or cut.
    """
    if tuple(tensor.shape) == tuple(shape):
        return tensor
    if tensor.is_floating_point() and not torch.equal(tensor, tensor.round()):
        old, noise = tensor.float().cpu(), torch.randn(shape, generator=torch.Generator().manual_seed(0))
        return (noise * old.std(correction=0) + old.mean()).clamp(old.min(), old.max()).to(tensor)
    for axis, size in enumerate(shape):
        tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
    return tensor
