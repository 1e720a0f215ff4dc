"""Complex tensors as pairs of real ones."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import ggml_nd.tensor as nd
from ggml_nd.compiler.ir import ops
from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.aten import MOVES, Complex, Handler, handles
from ggml_nd.shapes.size import Size
from ggml_nd.tensor import Context, Tensor
from ggml_nd.tensor.kinds import FLOAT
from ggml_nd.tensor.operands import first_tensor, floats, result

handles("view_as_complex")(lambda x: Complex(x[..., 0], x[..., 1]))
handles("view_as_real")(lambda z: nd.stack(list(z), -1))
handles("polar")(lambda length, turn: _polar(length, turn))
handles("complex")(Complex)
handles("angle")(lambda z: nd.atan2(z.imag, z.real) if isinstance(z, Complex) else (z < 0) * math.pi)
handles("_conj _conj_physical conj_physical")(lambda z: Complex(z.real, -z.imag))
handles("_neg_view")(nd.neg)
_OWN: tuple[str, ...] = (
    "view_as_complex",
    "view_as_real",
    "polar",
    "complex",
    "angle",
    "_conj",
    "_conj_physical",
    "conj_physical",
)
_OWN += ("_fft_r2c", "_fft_c2c", "_fft_c2r")
# These apply to the real parts of their first operand and then to its imaginary ones, as moves do.
_LINEAR = ("neg", "_neg_view", "sum", "mean", "cumsum", "diagonal", "tril", "triu", "unfold")
# These ops also apply to each part in turn, on the operands at these places.
_VALUE_PLACES = {
    **dict.fromkeys(("copy", "slice_scatter", "select_scatter", "fill", "full_like"), (0, 1)),
    **dict.fromkeys(("index_put", "masked_fill", "constant_pad_nd", "new_full"), (0, 2)),
    **{"where": (1, 2), "full": (1,), "scalar_tensor": (0,), "pad": (0, 3)},
}
_PRODUCTS = ("mul", "matmul", "mm", "bmm", "mv", "dot", "outer", "einsum")


def _pair(x: Any) -> Complex:
    """The operand as a real and an imaginary part, either of which may be a number.

    A real operand has the imaginary part 0.
    """
    return x if isinstance(x, Complex) else Complex(x.real, x.imag) if isinstance(x, complex) else Complex(x, 0)


def _filled(z: Complex) -> Complex:
    """The complex value with both parts as tensors of one shape."""
    like = first_tensor(*z)
    parts = ops.broadcast(*(floats(part) for part in z))
    return Complex(*(result(like, part, FLOAT) for part in parts))


def _is_zero(part: Any) -> bool:
    return isinstance(part, int | float) and part == 0


def _sum(terms: Sequence[Any]) -> Any:
    kept = [term for term in terms if not _is_zero(term)]
    return functools.reduce(operator.add, kept) if kept else 0


def _multiplied(product: Callable[..., Any], *operands: Any) -> Complex:
    """Expands a product that is linear in each operand.

    Each choice of one part per operand gives a term, times a power of i.
    """
    terms: list[list[Any]] = [[], [], [], []]
    for choice in itertools.product(*(enumerate(_pair(x)) for x in operands)):
        if not any(_is_zero(part) for _, part in choice):
            terms[sum(place for place, _ in choice) % 4].append(product(*(part for _, part in choice)))
    return Complex(*(_sum([*terms[place], *(-term for term in terms[place + 2])]) for place in (0, 1)))


def _times(a: Any, b: Any) -> Complex:
    return _multiplied(operator.mul, a, b)


def _length(z: Complex) -> Any:
    return (z.real.square() + z.imag.square()).sqrt()


def _quotient(a: Any, b: Any) -> Complex:
    if isinstance(b, complex):
        return _times(a, 1 / b)
    if not isinstance(b, Complex):
        return Complex(*(0 if _is_zero(part) else part / b for part in _pair(a)))
    size = b.real.abs() + b.imag.abs()  # the divisor is scaled by this first, so that no square underflows
    real, imag = b.real / size, b.imag / size
    return _quotient(_times(a, Complex(real, -imag)), (real.square() + imag.square()) * size)


def _polar(length: Any, turn: Any) -> Complex:
    return Complex(length * turn.cos(), length * turn.sin())


def _exp(z: Complex) -> Complex:
    return _polar(z.real.exp(), z.imag)


def _power(z: Any, exponent: Any) -> Complex:
    if not isinstance(z, Complex) or not isinstance(exponent, int | float):
        raise GgmlNdError("a complex number can be raised only to a real number")
    return _times(z, z) if exponent == 2 else _polar(_length(z) ** exponent, nd.atan2(z.imag, z.real) * exponent)


def _combined(a: Any, b: Any, factor: Any) -> Complex:
    """Computes a + b * factor."""
    return Complex(*map(_sum, zip(_pair(a), _pair(b) if factor == 1 else _times(b, factor))))


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1: _combined(a, b, alpha),
    "sub": lambda a, b, alpha=1: _combined(a, b, -alpha),
    "rsub": lambda a, b, alpha=1: _combined(b, a, -alpha),
    "div": _quotient,
    "reciprocal": lambda z: _quotient(1, z),
    "abs": _length,
    "sgn": lambda z: _quotient(z, nd.where((length := _length(z)) == 0, 1.0, length)),
    "exp": _exp,
    "log": lambda z: Complex(_length(z).log(), nd.atan2(z.imag, z.real)),
    "sqrt": lambda z: _power(z, 0.5),
    "square": lambda z: _times(z, z),
    "pow": _power,
}


def _transformed(ctx: Context, z: Any, dim: int, period: Size, count: Size, sign: int, normalization: int) -> Complex:
    """The first `count` terms of a Fourier transform, as a product with its matrix."""
    parts = [x.swapaxes(dim, -1) for x in (z if isinstance(z, Complex) else [z])]
    steps = nd.outer(ctx.arange(count), ctx.arange(parts[0].shape[-1])) % period
    turns = steps * (sign * 2 * math.pi / period)
    # Half a turn gets exactly 0, as that sign decides the angle of a real bin.
    sines = turns.sin() * (2 * steps != period)
    cos, sin = ((x * period ** (-normalization / 2) if normalization else x).T for x in (turns.cos(), sines))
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
    """The inverse of a real transform.

    Each bin counts twice, for its omitted mirror image, except those that are their own mirror.
    """
    terms = ctx.arange(size // 2 + 1)
    counts = 2.0 - (2 * terms % size == 0).astype("f32")
    parts = (x.swapaxes(dims[-1], -1)[..., : size // 2 + 1] for x in _fourier(ctx, z, dims[:-1], normalization, False))
    found = _transformed(ctx, Complex(*(x * counts for x in parts)), -1, size, size, 1, normalization)
    return found.real.swapaxes(dims[-1], -1)


def _by_parts(name: str, ctx: Context, handler: Handler, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Applies an op to the real parts and then to the imaginary ones.

    A real operand that stands for a value gives zeros to the second.
    """
    values = _VALUE_PLACES.get(name, (0,))

    def part_of(item: Any, place: int) -> Any:
        if isinstance(item, list | tuple) and not isinstance(item, Complex):
            return [part_of(x, place) for x in item]
        part = _pair(item)[place]
        return nd.zeros_like(item, dtype="f32") if isinstance(item, Tensor) and place else part

    real, imag = (
        handler(ctx, *(part_of(x, place) if at in values else x for at, x in enumerate(arguments)), **keywords)
        for place in (0, 1)
    )
    return Complex(real, imag) if isinstance(real, Tensor) else list(map(Complex, real, imag))


def _result(name: str, ctx: Context, handler: Handler, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if name in _OWN:
        return handler(ctx, *arguments)
    if name in _ARITHMETIC:
        return _ARITHMETIC[name](*arguments, **keywords)
    if name == "einsum":
        return _multiplied(lambda *parts: handler(ctx, arguments[0], parts), *arguments[1])
    if name in _PRODUCTS:
        return _times(*arguments) if name == "mul" else _multiplied(functools.partial(handler, ctx), *arguments)
    if name in _VALUE_PLACES or name in _LINEAR or name in MOVES:
        return _by_parts(name, ctx, handler, arguments, keywords)
    if name.removeprefix("new_").removesuffix("_like") in ("zeros", "ones", "empty"):
        return _pair(handler(ctx, *(x.real if isinstance(x, Complex) else x for x in arguments), **keywords))
    raise GgmlNdError("ggml has no complex numbers, and nobody has written this op on their parts yet")


def on_complex(
    name: str, ctx: Context, handler: Handler, arguments: Sequence[Any], keywords: dict[str, Any], expected: Any
) -> Any:
    """Performs an op that has a complex operand or result. `expected` is export's fake tensor for the result."""
    found = _result(name, ctx, handler, arguments, keywords)
    if not isinstance(found, Complex):
        return found
    return _filled(found) if expected.is_complex() else found.real  # a conversion drops the imaginary part
