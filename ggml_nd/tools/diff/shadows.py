"""The *shadows* of PyTorch's tensors: copies that go through the same ops, and show what rounding can do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional as F
from torch.utils.weak import WeakIdKeyDictionary

from ggml_nd.frontends.torch.arguments import Example, as_numpy, tensors_in
from ggml_nd.tools.diff.matching import Expectation

_F32_NOISE, _PRODUCT_NOISE = 2e-7, 1e-3  # the second is small enough to act linearly, and is scaled afterwards
_BLOCK = 32
_FEW, _DRAWS = 64, 16  # one draw of noise can move so few elements by next to nothing, so several are averaged


class Shadow(NamedTuple):
    pure: Any  # it is never replaced by the run's values, and so shows the total error
    in_f32: Any  # with noise in each op's result
    in_products: Any  # with noise in the operands of products


def is_rounded(x: Any) -> bool:
    return bool(x.is_floating_point() or x.is_complex())


class Shadows:
    def __init__(self) -> None:
        self._of, self._generator = WeakIdKeyDictionary(), torch.Generator().manual_seed(0)

    def __contains__(self, x: Any) -> bool:
        return x in self._of

    def of(self, x: Any) -> Shadow:
        """A tensor without shadows, such as a weight, is its own."""
        found: Shadow = self._of.get(x) or Shadow(x, x, x)
        return found

    def start(self, x: Any) -> None:
        if is_rounded(x) and x not in self._of:
            self._of[x] = Shadow(x.clone(), x.clone(), x.clone())

    def _noise(self, x: Any) -> Any:
        return torch.randn(x.shape, generator=self._generator)

    def _block_noise(self, x: Any) -> Any:
        """Quantizing moves each element by a share of the peak of its block."""
        flat = x.reshape(-1).nan_to_num(0, 0, 0).abs()
        peaks = F.pad(flat * (flat < 1e30), (0, -len(flat) % _BLOCK)).view(-1, _BLOCK).amax(1, keepdim=True)
        return self._noise(x) * _PRODUCT_NOISE * peaks.expand(-1, _BLOCK).reshape(-1)[: len(flat)].view(x.shape)

    def follow(self, op: Callable[..., Any], call: Example, results: Sequence[Any], noisy: Sequence[bool]) -> None:
        """Runs the op on each kind of shadow. `noisy` marks the operands that a product would round."""
        pure, in_f32, in_products = zip(*map(self.of, call.tensors))

        def results_on(operands: Sequence[Any]) -> list[Any]:
            arguments, keywords = call.with_tensors(operands)
            return tensors_in(op(*arguments, **keywords))

        def with_noise() -> list[Any]:
            return results_on(
                [(x + self._block_noise(x)).to(x.dtype) if own else x for x, own in zip(in_products, noisy)]
            )

        rounded = with_noise()
        if any(noisy) and results[0].numel() < _FEW and rounded[0] is not in_products[0]:
            spread = torch.stack([with_noise()[0] - results[0] for _ in range(_DRAWS)]).abs().square().mean(0).sqrt()
            rounded[0].copy_(results[0] + spread * self._noise(spread).sign())
        for x, *own in zip(results, results_on(pure), results_on(in_f32), rounded):
            if is_rounded(x) and not any(x is y for y in own):
                self._of[x] = Shadow(*own)

    def round(self, result: Any, op: str, is_stored: bool) -> None:
        """Adds the op's own rounding. `is_stored` says that it reads a matrix that a port may store with fewer bits."""
        _, in_f32, in_products = self._of[result]
        in_f32.mul_(1 + _F32_NOISE * self._noise(result))
        if op == "gelu":  # its approximations are exact to a share of the operand, which may be far larger
            in_f32.add_(4 * _F32_NOISE * self._noise(result))
        if is_stored:
            in_products.add_(self._block_noise(result))

    def expectation(self, result: Any) -> Expectation:
        values, _, in_f32, in_products = (as_numpy(x).astype(np.float32) for x in (result, *self.of(result)))
        return Expectation(*map(np.atleast_1d, (values, in_f32 - values, (in_products - values) / _PRODUCT_NOISE)))
