"""Seeded random programs, written as lines that PyTorch and ggml-nd both run.

`python tests/helpers/torch_programs.py FIRST LAST [DEVICE ...]` runs those seeds, on devices also as compiled C.
"""

import collections
import contextlib
import functools
import itertools
import math
import random
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from compiled_c import compile_functions, run_printed, stored

import ggml_nd as nd
import ggml_nd.functional as F

MOST_ELEMENTS, MOST_RANK = 6000, 6
EACH = (
    "x.relu()", "x.tanh()", "x.sigmoid()", "x.sin()", "x.cos()", "-x.abs()", "x ** 2 / 4", "(x.abs() + 1).rsqrt()",
    "(x * x + 1).log()", "(x.abs() + 0.5) ** 0.7", "2 - x * 0.5", "3 / (x.abs() + 1)", "x.clamp(-0.5, 0.75) + x",
    "(x + 1).clamp(max=0.5)", "F.gelu(x)", "F.gelu(x, approximate='tanh')", "F.silu(x)", "F.elu(x, 0.5)", "F.mish(x)",
    "F.leaky_relu(x, 0.2)", "F.hardswish(x)", "F.softplus(x)", "x.erf()", "xp.where(x > 0, x, x * 3)",
    "x.masked_fill(x <= 0, 0.0)", "x.tanh().expm1()", "x * x.shape[-1] ** -0.5", "x.contiguous()",
    "x * (x.pow(2).mean(-1, keepdim=True) + 1e-2).rsqrt()", "F.layer_norm(x, x.shape[-1:], eps=0.1)",
    "F.rms_norm(x, x.shape[-1:], eps=0.1)",
)  # fmt: skip


def names_for(xp, functional, constant, arange):
    """`c` makes floats and `i` indices, the same for a seed."""
    return {
        "xp": xp,
        "F": functional,
        "arange": arange,
        "c": lambda seed, *shape: constant(np.asarray(np.random.default_rng(seed).uniform(-1, 1, shape), "f4")),
        "i": lambda seed, high, *shape: constant(np.random.default_rng(seed).integers(0, high, shape)),
    }


def our_names(ctx):
    return names_for(nd, F, ctx.tensor, ctx.arange)


def by_pytorch(lines, array):
    """Every value of the program, or None if PyTorch refuses these sizes."""
    x = torch.from_numpy(array)
    names = names_for(torch, torch.nn.functional, lambda a: _like(x, a), torch.arange) | {"x": x, "v": [x]}
    try:
        for line in lines:
            exec(line, names)
            names["v"].append(names["x"])
    except (RuntimeError, IndexError, ValueError, AssertionError, ZeroDivisionError):
        return None
    return [value.numpy() for value in names["v"]]


def _like(x, array):
    return torch.from_numpy(array).to(x.dtype if array.dtype.kind == "f" else torch.int64)


def by_us(ctx, lines, x, scopes=()):
    names = our_names(ctx) | {"x": x, "v": [x]}
    for line, scope in zip(lines, [*scopes, *[None] * len(lines)]):
        with ctx.scope(scope) if scope else contextlib.nullcontext():
            exec(line, names)
        names["v"].append(names["x"])
    return names["v"]


class Writer:
    """Each public method gives a line for a tensor of `shape`, which may well be wrong for it."""

    def __init__(self, rng, shapes):
        self.rng, self.shapes, self.shape, self.rank = rng, shapes, shapes[-1], len(shapes[-1])
        self.axis = rng.randrange(self.rank)
        self.size, self.along = self.shape[self.axis], ":, " * self.axis
        self.dims = min(max(self.rank - 2, 1), 3)

    def _pick(self, *choices):
        return self.rng.choice(choices)

    def _each_dim(self, *choices):
        return tuple(self._pick(*choices) for _ in range(self.dims))

    def _c(self, *shape):
        return f"c({', '.join(map(str, (self.rng.randrange(99), *shape)))})"

    def _fitting(self, shape):
        sizes = [self._pick(n, n, 1) if isinstance(n, int) else 1 for n in shape]
        return self._c(*sizes[self.rng.randint(0, len(sizes)) // 2 :])

    def _mask(self):
        test = self._pick("% 2 == 0", "> 0", ">= 1", "!= 1", "< 2", "// 2 == 0")
        return f"(arange(x.shape[{self.axis}]) {test})[:, {'None, ' * (self.rank - self.axis - 1)}]"

    def each(self):
        return self._pick(*EACH)

    def move(self):
        a, order = self.axis, self.rng.sample(range(self.rank), self.rank)
        return self._pick(
            f"x.permute({order})", f"x.movedim({a}, -1)", f"x.movedim(-1, {a})", f"x.flatten({a}, {a + 1})",
            f"x.unsqueeze({a})", f"x.unflatten({a}, (2, -1))", "x.reshape(x.shape[::-1])", f"x.flip({a})",
            f"x.repeat_interleave(2, dim={a})", "x.expand(2, *x.shape)", f"x.unfold({a}, 2, {self._pick(1, 2, 3)})",
            f"x.roll({self._pick(1, -2, f'x.shape[{a}] // 2')}, {a})", "x.mT",
        )  # fmt: skip

    def _slice(self):
        return self.along + self._pick("1:", ":-1", "::2", "1::2", ":2", "-2:", "1:3", "0", "-1")

    def index(self):
        a, n, seed = self.axis, self.size if isinstance(self.size, int) else 1, self.rng.randrange(99)
        return self._pick(
            f"x[{self._slice()}]", f"x[{self._slice()}]", f"x[{self.along}[0, -1, 1]]", "x[[0, 1], ..., [-1, 0]]",
            f"x[{self.along}i({seed}, {n}, 2, 2)]", f"x.index_select({a}, i({seed}, {n}, 3))",
            f"x.gather({a}, (x * 0).long() + arange(x.shape[-1]) % x.shape[{a}])", f"x.chunk(2, {a})[1]",
            f"x[{self.along}arange(x.shape[{a}]) // 2]",
        )  # fmt: skip

    def assign(self):
        part = self._slice()
        value = self._pick("0.5", f"x[{part}].sin()", self._c())
        return f"x.clone(); x[{self._pick(part, part, self.along + '[1, 0]')}] = {value}"

    def binary(self):
        earlier = [f"v[{place}]" for place, shape in enumerate(self.shapes) if shape == self.shape]
        y = self._pick(self._pick(*earlier), self._fitting(self.shape), f"x.mean({self.axis}, keepdim=True)")
        return self._pick(
            f"x + {y}", f"{y} - x", f"{y} * x", f"x / ({y}.abs() + 1)", f"xp.maximum(x, {y})",
            f"xp.where({self._mask()}, x, {y})", f"xp.stack([x, x * {y}], {self.axis})",
            f"xp.cat([x + {y}, x[{self.along}1:]], {self.axis})", f"x * ~{self._mask()}",
        )  # fmt: skip

    def rows(self):
        a, keep = self.axis, self._pick(True, False)
        axes = tuple({a, self.rng.randrange(self.rank)})
        return self._pick(
            f"x.{self._pick('sum', 'mean', 'amax', 'amin')}(dim={axes}, keepdim={keep})", f"x.cumsum({a})",
            f"x.var(dim={axes}, correction=0, keepdim={keep})", f"x.softmax({a})", f"x.log_softmax({a})",
            f"(x * 0.5 + {self._fitting(self.shape)}).softmax(-1)", f"x.logsumexp({a}, {keep})",
            "x.masked_fill(arange(x.shape[-1]) > 1, float('-inf')).softmax(-1)", f"x.tril({self._pick(-1, 0, 1)})",
            f"F.normalize(x, dim={a}, eps=0.5)", "x.triu(1)",
        )  # fmt: skip

    def product(self):
        k, n = self.shape[-1], self._pick(1, 3, 8, 16)
        batch = [self._pick(size, 1) if isinstance(size, int) else 1 for size in self.shape[:-2]]
        mask = self._pick("", "is_causal=True", "arange(x.mT.shape[-1])[None] != 1", "x[..., :1].mT", "scale=0.3")
        return self._pick(
            f"x @ {self._c(k, n)}", f"F.linear(x, {self._c(n, k)}, {self._c(n)})", f"x @ {self._c(*batch, k, n)}",
            f"(x @ {self._c(n, k)}.mT).mT", "x @ x.mT / 4", "xp.einsum('...ij,...ik->...kj', x, x.cos()) / 4",
            f"F.scaled_dot_product_attention(x, x.sin(), x.cos(), {mask})",
            "F.scaled_dot_product_attention(x, x[..., :1, :, :], x[..., 1:2, :, :], enable_gqa=True)",
        )  # fmt: skip

    def convolution(self):
        channels, d = self.shape[1 % self.rank], self.dims
        if not isinstance(channels, int):
            return "x.transpose(1, -1)"
        groups, kernel = self._pick(1, 1, 1, 2, channels), self._each_dim(1, 2, 3)
        count, stride = groups * self._pick(1, 2, 16 // groups or 1), self._pick(1, 1, kernel, self._each_dim(1, 2))
        rest = f"stride={stride}, padding={self._pick(0, self._each_dim(0, 1))}, dilation={self._pick(1, 1, 2)}"
        rest = f"{self._pick(None, self._c(count))}, {rest}, groups={groups}"
        plain = f"F.conv{d}d(x, {self._c(count, channels // groups, *kernel)} / 2, {rest})"
        return self._pick(
            plain, plain, f"F.batch_norm({plain}, {self._c(count)}, {self._c(count)} + 2, {self._c(count)})",
            f"F.conv_transpose{d}d(x, {self._c(channels, count // groups, *kernel)} / 2, {rest})",
            f"F.group_norm(x, {groups}, {self._c(channels)}, eps=0.1)", f"F.prelu(x, {self._c(channels)})",
        )  # fmt: skip

    def image(self):
        d, kind = self.dims, self._pick("max", "avg")
        window = f"{self._each_dim(2, 3)}, {self._each_dim(1, 2)}, {self._each_dim(0, 1)}"
        extra = self._pick("", "dilation=2" if kind == "max" else "count_include_pad=False")
        smooth = self._pick(("linear", "bilinear", "trilinear")[d - 1], "bicubic")
        mode = self._pick("'nearest'", "'nearest-exact'", "'area'", f"'{smooth}'", f"'{smooth}', align_corners=True")
        size = self._pick(f"size={self._each_dim(1, 3, 7)}", f"scale_factor={self._pick(2, 3, 0.5, 1.5)}")
        widths = self._pick(self._each_dim(0, 1, 2) + self._each_dim(-1, 0, 1), "(0, -x.shape[-1] % 3) * " + str(d))
        return self._pick(
            f"F.{kind}_pool{d}d(x, {window}, ceil_mode={self._pick(True, False)}, {extra})",
            f"F.adaptive_{kind}_pool{d}d(x, {self._each_dim(1, 2, 3, 5)})", f"F.interpolate(x, {size}, mode={mode})",
            f"F.pad(x, {widths}, '{self._pick('constant', 'reflect', 'replicate', 'circular')}')",
            self._pick(
                f"F.pad(x, {widths}, value=0.5)", "F.pixel_shuffle(x, 2)", "F.pixel_unshuffle(x, 2)", "F.glu(x, 1)",
                "F.unfold(x, 2, padding=1)", "F.fold(F.unfold(x, (2, 3), padding=1), x.shape[2:], (2, 3), padding=1)",
            ),
        )  # fmt: skip


KINDS = ("each", "move", "move", "index", "assign", "binary", "rows", "product", "convolution", "image", "image")


class Case:
    """A program with open sizes, and inputs of several sizes. The first are those that it was written for."""

    def __init__(self, seed, length=6):
        rng = random.Random(seed)
        self.seed, self.lines = seed, []
        self.shape = [rng.choice((1, 2, 3, 4, 8)) for _ in range(rng.choice((2, 3, 3, 4, 4, 4, 5)))]
        self.shape[1] = rng.choice((self.shape[1], self.shape[1], 16))
        for axis in range(len(self.shape)):
            if rng.random() < (0.1 if axis == 1 else 0.5) and seed % 4:
                self.shape[axis] = rng.choice(("pqrst"[axis], "pqrst"[axis], "n"))
        self.arrays = [self._array(rng, sizes) for sizes in ((2, 4, 6), (2, 3, 4, 5, 7), (1, 2, 3))]
        with nd.Context() as ctx:
            while len(self.lines) < length:
                self._try_a_line(rng, ctx)
        self.scopes = [rng.choice((None, f"block.{place // 2}", f"block.{place // 2}.part")) for place in range(length)]

    def _array(self, rng, choices):
        sizes = collections.defaultdict(lambda: rng.choice(choices))
        shape = [sizes[size] if isinstance(size, str) else size for size in self.shape]
        return np.random.default_rng(rng.randrange(99)).normal(size=shape).astype("f4")

    def _try_a_line(self, rng, ctx):
        shapes = [x._value.shape for x in by_us(ctx, self.lines, ctx.input(self.shape))]  # compared as expressions
        line = "x = " + getattr(Writer(rng, shapes), rng.choice(KINDS))()
        try:
            by_us(ctx, [*self.lines, line], ctx.input(self.shape))
        except (nd.GgmlNdError, NameError, IndexError):  # the last two where it needs a known size, or more axes
            return
        values = by_pytorch([*self.lines, line], self.arrays[0])
        most = max(MOST_ELEMENTS, self.arrays[0].size)
        if values and 0 < values[-1].size <= most and 0 < values[-1].ndim <= MOST_RANK and _scale(values) < 100:
            self.lines.append(line)

    def __str__(self):
        return "\n".join([f"seed {self.seed}, x of shape {self.shape}", *self.lines])

    def compiled(self, ctx):
        x = ctx.input(self.shape)
        return ctx.compile(x, by_us(ctx, self.lines, x, self.scopes)[-1])

    def run_as_c(self, address, constants, parameters, device, array):
        sizes = [array.shape[self.shape.index(name)] for name in parameters]
        return run_printed(address, [array, *constants], sizes, device)

    def require_right(self, array, found, how, tolerance=1e-4):
        """Relative to the largest value on the way, since differences cancel."""
        values, text = by_pytorch(self.lines, array), f"{how} at {array.shape}: {self}"
        if values is None:
            return "taken, though PyTorch refuses"
        expected = stored(values[-1]) if how.startswith("C ") else values[-1]
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), text
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * _scale(values), err_msg=text)
        return "right"

    def outcomes(self, program, how, tolerance=1e-4, printed=None):
        for array in self.arrays:
            try:
                found = program(array)
            except nd.GgmlNdError as error:
                assert array is not self.arrays[0], f"{how}: {error}\n{self}"
                yield "both refuse" if by_pytorch(self.lines, array) is None else "refused"
                continue
            yield self.require_right(array, found, how, tolerance)
            if printed:
                yield self.require_right(array, printed(array), f"C {how}", tolerance)


def _scale(values):
    return max(1, *(np.nan_to_num(np.abs(value), nan=math.inf).max(initial=0) for value in values))


def run_on_the_cpu(case):
    """Directly, without the passes, and for each target."""
    with nd.Context(threads=1, native=case.seed % 3 == 0) as ctx:
        found = by_us(ctx, case.lines, ctx.tensor(case.arrays[0]))[-1].numpy()
        yield case.require_right(case.arrays[0], found, "directly")
    for options in ({}, {"passes": False}, *({"target": name} for name in ("any", "cuda", "metal", "vulkan"))):
        with nd.Context(threads=1, **options) as ctx:
            yield from case.outcomes(case.compiled(ctx), str(options))


def run_on_devices(cases, devices, folder):
    """As programs, and as C that was printed for any target and compiled for the ggml in use."""
    with nd.Context() as ctx:
        programs = [case.compiled(ctx) for case in cases]
    names = [f"f{case.seed}" for case in cases]
    codes = [program.to_c(name) for program, name in zip(programs, names)]
    addresses = compile_functions(folder, "\n".join(codes), names, in_use=True)
    for device, (case, program, code, address) in itertools.product(devices, zip(cases, programs, codes, addresses)):
        parameters = re.findall(r"(?<!const )int64_t (\w+)", code)
        printed = functools.partial(case.run_as_c, address, program.constants, parameters, device)
        with nd.Context(device, threads=1) as ctx:  # GPUs multiply matrices in f16
            yield from case.outcomes(case.compiled(ctx), f"on {device}", 1e-4 if device == "cpu" else 1e-2, printed)


if __name__ == "__main__":
    torch.set_num_threads(1)
    chosen = [Case(seed) for seed in range(int(sys.argv[1]), int(sys.argv[2]))]
    with tempfile.TemporaryDirectory() as temporary:
        runs = [run_on_devices(chosen, sys.argv[3:], Path(temporary))] if sys.argv[3:] else map(run_on_the_cpu, chosen)
        print(dict(collections.Counter(outcome for run in runs for outcome in run)))
