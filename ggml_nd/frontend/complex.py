"""Complex tensors as pairs of real ones: as much as rotary embeddings and spectrograms need."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import ggml_nd.tensor as nd
from ggml_nd.errors import GgmlNdError
from ggml_nd.frontend.aten import MOVES, Complex, Handler, handles
from ggml_nd.frontend.composed import angle
from ggml_nd.shapes.size import Size
from ggml_nd.tensor import Context, Tensor

handles("view_as_complex")(lambda x: Complex(x[..., 0], x[..., 1]))
handles("view_as_real")(lambda z: nd.stack(list(z), -1))
handles("polar")(lambda length, turn: Complex(length * turn.cos(), length * turn.sin()))
handles("complex")(Complex)
handles("angle")(lambda z: angle(z.imag, z.real) if isinstance(z, Complex) else (z < 0) * math.pi)
handles("_conj")(lambda z: Complex(z.real, -z.imag))
handles("_neg_view")(nd.neg)
_TAKE_PAIRS = ("view_as_real", "angle", "_conj", "_fft_c2c", "_fft_c2r")


def as_complex(x: Any) -> Complex:
    return x if isinstance(x, Complex) else Complex(x, nd.zeros_like(x))


def _transformed(ctx: Context, z: Any, dim: int, period: Size, count: Size, sign: int, normalization: int) -> Complex:
    """The first `count` terms of a Fourier transform, as a product with its matrix."""
    parts = [x.swapaxes(dim, -1) for x in (z if isinstance(z, Complex) else [z])]
    turns = nd.outer(ctx.arange(count), ctx.arange(parts[0].shape[-1])) % period * (sign * 2 * math.pi / period)
    cos, sin = ((x * period ** (-normalization / 2) if normalization else x).T for x in (turns.cos(), turns.sin()))
    real, imag = parts[0] @ cos, parts[0] @ sin
    if isinstance(z, Complex):
        real, imag = real - parts[1] @ sin, imag + parts[1] @ cos
    return Complex(real.swapaxes(dim, -1), imag.swapaxes(dim, -1))


@handles("_fft_c2c", takes_context=True)
def _fourier(ctx: Context, z: Complex, dims: Sequence[int], normalization: int, is_forward: bool) -> Complex:
    for dim in dims:
        z = _transformed(ctx, z, dim, z.real.shape[dim], z.real.shape[dim], -1 if is_forward else 1, normalization)
    return z


@handles("_fft_r2c", takes_context=True)
def _from_real(ctx: Context, x: Tensor, dims: Sequence[int], normalization: int, is_onesided: bool) -> Complex:
    size = x.shape[dims[-1]]
    z = _transformed(ctx, x, dims[-1], size, size // 2 + 1 if is_onesided else size, -1, normalization)
    return _fourier(ctx, z, dims[:-1], normalization, True)  # type: ignore[no-any-return]


@handles("_fft_c2r", takes_context=True)
def _to_real(ctx: Context, z: Complex, dims: Sequence[int], normalization: int, size: Size) -> Any:
    """A term stands for its mirror image too, unless it is its own."""
    terms = ctx.arange(size // 2 + 1)
    counts = 2.0 - (2 * terms % size == 0).astype("f32")
    parts = (x.swapaxes(dims[-1], -1)[..., : size // 2 + 1] for x in _fourier(ctx, z, dims[:-1], normalization, False))
    found = _transformed(ctx, Complex(*(x * counts for x in parts)), -1, size, size, 1, normalization)
    return found.real.swapaxes(dims[-1], -1)


def on_complex(name: str, ctx: Context, handler: Handler, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if name in _TAKE_PAIRS:
        return handler(ctx, *arguments)
    if name in MOVES:
        first, *rest = arguments
        parts = first if isinstance(first, Complex) else zip(*map(as_complex, first))
        real, imag = (handler(ctx, part, *rest, **keywords) for part in parts)
        return Complex(real, imag) if isinstance(real, Tensor) else list(map(Complex, real, imag))
    if name == "abs":
        return (arguments[0].real.square() + arguments[0].imag.square()).sqrt()
    if name in ("add", "sub") and all(isinstance(x, Tensor | Complex) for x in arguments) and not keywords:
        return Complex(*(handler(ctx, a, b) for a, b in zip(*map(as_complex, arguments))))
    if name != "mul" or any(isinstance(x, complex) for x in arguments):
        raise GgmlNdError(
            "ggml has no complex numbers; only their sums, products, moves and transforms are written out"
        )
    (a, b), other = sorted(arguments, key=lambda x: not isinstance(x, Complex))
    if not isinstance(other, Complex):
        return Complex(a * other, b * other)
    return Complex(a * other.real - b * other.imag, a * other.imag + b * other.real)
