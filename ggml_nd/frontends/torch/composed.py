"""The ATen ops that take several of the tensor's operations: grid sampling, distances, and products of other kinds."""

from __future__ import annotations

import string
from typing import Any

import ggml_nd.tensor as nd
from ggml_nd.compiler.ir import ops
from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.aten import handles
from ggml_nd.shapes.size import Size
from ggml_nd.tensor import Tensor
from ggml_nd.tensor.kinds import LONG
from ggml_nd.tensor.operands import result

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_SHARPNESS = -0.75
_FEW_ROWS = 25


def _inside(places: Tensor, size: Size, padding: int, align_corners: bool) -> Tensor:
    if padding == _REFLECTION and size != 1:
        edge, span = (0.0, size - 1) if align_corners else (-0.5, size)
        places = span - (nd.remainder(places - edge, 2 * span) - span).abs() + edge
    return places if padding == _ZEROS else places.clamp(0, size - 1)


def _taps(grid: Tensor, size: Size, mode: int, padding: int, align_corners: bool) -> list[tuple[Tensor, Any]]:
    """Along one axis, the pixels that each point reads and their weights."""
    places = (grid + 1) * ((size - 1) / 2) if align_corners else (grid + 1) * (size / 2) - 0.5
    if mode != _BICUBIC:
        places = _inside(places, size, padding, align_corners)
    below = places.round() if mode == _NEAREST else places.floor()
    part = places - below
    taps: list[tuple[Tensor, Any]] = [(below, 1.0)] if mode == _NEAREST else [(below, 1 - part), (below + 1, part)]
    if mode == _BICUBIC:
        near = [((_SHARPNESS + 2) * d - _SHARPNESS - 3) * d * d + 1 for d in (part, 1 - part)]
        far = [_SHARPNESS * d * (1 - d) ** 2 for d in (part, 1 - part)]
        weights = enumerate([far[0], *near, far[1]], -1)
        taps = [(_inside(below + step, size, padding, align_corners).round(), weight) for step, weight in weights]
    return [(kept := place.clamp(0, size - 1), (kept == place) * weight) for place, weight in taps]


@handles("grid_sampler grid_sampler_2d grid_sampler_3d")
def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    """Samples an image at a grid of points. The pixels that all points read are fetched by one lookup."""
    batch, channels, *sizes = x.shape
    points = grid.flatten(1, -2)
    axes = [_taps(points[..., -1 - axis], size, mode, padding, align_corners) for axis, size in enumerate(sizes)]
    places, weights = (nd.stack(part, -1) for part in zip(*axes[0]))
    for size, taps in zip(sizes[1:], axes[1:]):
        own_places, own_weights = (nd.stack(part, -1).unsqueeze(-2) for part in zip(*taps))
        places = (places.unsqueeze(-1) * size + own_places).flatten(-2)
        weights = (weights.unsqueeze(-1) * own_weights).flatten(-2)
    index = places.astype("i64").flatten(1).unsqueeze(-1).expand(-1, -1, channels)
    pixels = x.flatten(2).swapaxes(1, 2).gather(1, index).reshape(*places.shape, channels)
    return (pixels * weights.unsqueeze(-1)).sum(2).swapaxes(1, 2).reshape(batch, channels, *grid.shape[1:-1])


@handles("_cdist_forward cdist")
def _distances(a: Tensor, b: Tensor, order: float = 2.0, _: Any = None) -> Tensor:
    """Pairwise distances. For many rows the Euclidean one comes from a matrix product, as it does in PyTorch."""
    if order != 2 or all(isinstance(n, int) and n <= _FEW_ROWS for n in (a.shape[-2], b.shape[-2])):
        return (a.unsqueeze(-2) - b.unsqueeze(-3)).norm(order, -1)
    squares = a.square().sum(-1).unsqueeze(-1) + b.square().sum(-1).unsqueeze(-2)
    return (squares - 2 * (a @ b.swapaxes(-1, -2))).clamp(0).sqrt()


@handles("_trilinear")
def _trilinear(*arguments: Any) -> Tensor:
    """The op behind nn.Bilinear.

    It takes three operands, the axes that each of them lacks, and the axes to sum over.
    """
    operands, missing, summed = arguments[:3], arguments[3:6], arguments[6]
    rank = operands[0].ndim + len(missing[0])
    terms = [
        "".join(
            letter for axis, letter in enumerate(string.ascii_letters[:rank]) if axis not in {n % rank for n in axes}
        )
        for axes in (*missing, summed)
    ]
    return nd.einsum(f"{','.join(terms[:3])}->{terms[3]}", *operands)


@handles("repeat_interleave.Tensor")
def _repeated_places(repeats: Tensor, output_size: Size | None = None) -> Any:
    """Each item's place, as often as it repeats. Counts that PyTorch refuses give a place that no lookup takes."""
    if output_size is None:
        raise GgmlNdError("its result's size depends on values; give output_size")
    places = result(repeats, ops.arange(output_size), LONG)
    is_refused = (repeats.sum() != output_size) | (repeats < 0).any()
    return (repeats.cumsum(0) <= places.unsqueeze(1)).sum(1) + is_refused * repeats.shape[0]
