"""Seeded random programs, run on lazy tensors and on NumPy side by side."""

import math
import random

import numpy as np

import ggml_nd as nd

MAX_RANK, MAX_ELEMENTS = 8, 4000


def _shape(rng, rank, least=1):
    shape = [rng.choice((least, 2, 2, 3, 3, 4, 5)) for _ in range(rank)]
    while math.prod(shape) > MAX_ELEMENTS // 4:
        shape[rng.randrange(rank)] = rng.choice((1, 2))
    return shape


class Walk:
    """`x` is the lazy tensor and `a` the array that it must equal."""

    def __init__(self, seed, make, dtype):
        self.rng, self.numbers, self.make, self.dtype = random.Random(seed), np.random.default_rng(seed), make, dtype
        self.x, self.a = self.operand(_shape(self.rng, self.rng.randint(0, MAX_RANK), least=int(seed % 23 != 0)))
        self.log = [self.a.shape]

    def operand(self, shape):
        """Half of them are permuted in memory."""
        order = self.rng.sample(range(len(shape)), len(shape)) if self.rng.random() < 0.5 else range(len(shape))
        size = [shape[axis] for axis in order]
        is_float = np.dtype(self.dtype).kind == "f"
        array = np.asarray(self.numbers.uniform(1, 2, size) if is_float else self.numbers.integers(0, 10**4, size))
        array, back = array.astype(self.dtype), np.argsort(list(order)).tolist()
        return self.make(array).permute(back), array.transpose(back)

    def axis(self, extra=0):
        return self.rng.randrange(-self.a.ndim - extra, self.a.ndim + extra)

    def reshape(self):
        factors, left = [], self.a.size
        for prime in range(2, left + 1):
            while left % prime == 0:
                factors, left = [*factors, prime], left // prime
        shape = [1] * self.rng.randint(1, MAX_RANK)
        for factor in factors or [self.a.size]:
            shape[self.rng.randrange(len(shape))] *= factor
        if self.a.size:
            shape[self.rng.randrange(len(shape))] = -1
        return self.x.reshape(shape), self.a.reshape(shape)

    def permute(self):
        axes = self.rng.sample(range(self.a.ndim), self.a.ndim)
        return self.x.permute(*axes), self.a.transpose(axes)

    def transpose(self):
        i, j = self.axis(), self.axis()
        return self.x.transpose(i, j).contiguous(), self.a.swapaxes(i, j)

    def movedim(self):
        i, j = self.axis(), self.axis()
        return self.x.movedim(i, j), np.moveaxis(self.a, i, j)

    def flatten(self):
        i, j = sorted(self.axis() % self.a.ndim for _ in range(2))
        shape = self.a.shape
        return self.x.flatten(i, j), self.a.reshape(*shape[:i], math.prod(shape[i : j + 1]), *shape[j + 1 :])

    def squeeze(self):
        return self.x.squeeze(), self.a.squeeze()

    def index(self):
        rng, items = self.rng, []
        for size in self.a.shape:
            step = rng.choice((1, 1, 2, 3, -1, -2))
            cut = slice(rng.choice((None, None, 1, -2, 9)), rng.choice((None, None, None, -1, 3)), step)
            is_useful = len(range(size)[cut]) > 0 or rng.random() < 0.05
            choices = [slice(None), slice(None), cut if is_useful else slice(None), rng.randrange(-size, size or 1)]
            items.append(rng.choice(choices[: 3 + (size > 0 and rng.random() < 0.5)]))
        start = rng.randint(0, len(items))
        items[start : start + rng.randint(0, 2)] = [...]
        items.insert(rng.randint(0, len(items)), None)
        return self.x[tuple(items)], self.a[tuple(items)]

    def split(self):
        axis, size = self.axis(), self.rng.randint(1, 3)
        parts = np.split(self.a, range(size, self.a.shape[axis], size), axis)
        chosen = self.rng.randrange(len(parts))
        return self.x.split(size, axis)[chosen], parts[chosen]

    def concat(self):
        axis, parts = self.axis(), [(self.x, self.a)]
        for _ in range(self.rng.randint(1, 3)):
            shape = list(self.a.shape)
            shape[axis] = self.rng.randint(0, 2)
            parts.insert(self.rng.randint(0, len(parts)), self.operand(shape))
        return nd.concat([x for x, _ in parts], axis), np.concatenate([a for _, a in parts], axis)

    def stack(self):
        axis, (y, b) = self.axis(1), self.operand(self.a.shape)
        return nd.stack([y, self.x], dim=axis), np.stack([b, self.a], axis)

    def broadcast(self):
        shape = [self.rng.randint(1, 2), *(self.rng.randint(1, 3) if size == 1 else size for size in self.a.shape)]
        return self.x.broadcast_to(shape), np.broadcast_to(self.a, shape)

    def tile(self):
        counts = [self.rng.choice((1, 1, 2)) for _ in self.a.shape]
        return self.x.tile(counts), np.tile(self.a, counts)

    def interleave(self):
        axis, count = self.axis(), self.rng.randint(1, 3)
        return self.x.repeat_interleave(count, dim=axis), self.a.repeat(count, axis)

    def pad(self):
        widths = [self.rng.choice(((0, 0), (0, 0), (1, 0), (0, 2), (1, 1))) for _ in self.a.shape]
        value = self.rng.choice((0, 0, 7))
        return self.x.pad(widths, value), np.pad(self.a, widths, constant_values=value)

    def roll(self):
        axes, shifts = (self.axis(), self.axis()), (self.rng.randint(-7, 7), self.rng.randint(-2, 2))
        return self.x.roll(shifts, axes), np.roll(self.a, shifts, axes)

    def _fitting(self, shape):
        rng = self.rng
        fitted = [rng.choice((size, size, 1)) if size != 1 else rng.choice((1, 2)) for size in shape]
        return rng.choice((fitted, fitted[rng.randint(0, len(fitted)) :], [2, *fitted]))

    def binary(self):
        operands = [(self.x, self.a), self.operand(self._fitting(self.a.shape))]
        if self.rng.random() < 0.25:
            operands[1] = (self.rng.uniform(1, 2),) * 2
        op = self.rng.choice(("add", "subtract", "multiply", "divide"))
        if op != "divide" or np.all(np.abs(self.a) > 0.5):
            self.rng.shuffle(operands)
        (x, a), (y, b) = operands
        result = x + y if op == "add" else x - y if op == "subtract" else x * y if op == "multiply" else x / y
        return result, np.asarray(getattr(np, op)(a, b), self.dtype)

    def reduce(self):
        axes = tuple(self.rng.sample(range(self.a.ndim), self.rng.randint(0, min(3, self.a.ndim))))
        op, keep = self.rng.choice(("sum", "mean")) if self.a.size else "sum", self.rng.random() < 0.5
        return getattr(self.x, op)(axes, keepdims=keep), np.asarray(getattr(self.a, op)(axes, keepdims=keep))

    def matmul(self):
        batch, other = self._fitting(self.a.shape[:-2]), self.rng.randint(1, 4)
        if self.rng.random() < 0.5:
            y, b = self.operand(self.rng.choice(([*batch, self.a.shape[-1], other], [self.a.shape[-1]])))
            return self.x @ y, np.asarray(self.a @ b)
        y, b = self.operand([*batch, other, self.a.shape[-2:][0]])
        return y @ self.x, np.asarray(b @ self.a)

    def softmax(self):
        if not self.a.size or np.abs(self.a).max() > 8:
            return self.x, self.a
        powers = np.exp(self.a.astype(np.float64))
        return self.x.apply("soft_max"), (powers / powers.sum(-1, keepdims=True)).astype(self.dtype)

    def take(self, steps, operations):
        self.scale = 1.0
        for _ in range(steps):
            name = self.rng.choice(operations if self.a.ndim else ("reshape", "broadcast"))
            x, a = getattr(self, name)()
            assert x.shape == a.shape, (self.log, name)
            if a.ndim <= MAX_RANK and a.size <= MAX_ELEMENTS and not (name in ARITHMETIC and np.any(np.abs(a) > 300)):
                self.x, self.a = x, np.asarray(a)
                self.scale = max(self.scale, float(np.abs(self.a).max(initial=0)))
                self.log.append((name, a.shape))
        return self


MOVES = ("reshape", "reshape", "permute", "permute", "transpose", "movedim", "flatten", "squeeze", "index", "index")
MOVES += ("split", "concat", "stack", "broadcast", "tile", "interleave", "pad", "roll")
ARITHMETIC = ("binary", "binary", "binary", "binary", "reduce", "matmul", "matmul", "softmax")


def assert_close(walk, actual, tolerance):
    """Relative to the largest value on the way, since differences cancel."""
    assert (actual.shape, actual.dtype) == (walk.a.shape, walk.a.dtype), walk.log
    np.testing.assert_allclose(actual, walk.a, rtol=0, atol=tolerance * walk.scale, err_msg=str(walk.log))
