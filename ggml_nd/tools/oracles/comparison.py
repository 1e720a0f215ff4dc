"""Calls on real ggml against the oracle, byte for byte."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ggml_nd.calls.node import Node, in_order
from ggml_nd.errors import GgmlNdError
from ggml_nd.planner.rewrite import Rewrite, lower
from ggml_nd.planner.shortcuts import shortcuts
from ggml_nd.runtime.chain import Chain
from ggml_nd.runtime.devices import Backend
from ggml_nd.runtime.memory import Array
from ggml_nd.shapes.dtypes import DType
from ggml_nd.shapes.moves import Request
from ggml_nd.shapes.questions import Question
from ggml_nd.shapes.size import numbers, product
from ggml_nd.tools.oracles.oracle import source_positions
from ggml_nd.tools.oracles.positions import check_by_positions
from ggml_nd.tools.oracles.samples import one_sample
from ggml_nd.tools.oracles.shrinking import small_request

_QUICK_ELEMENTS = 1 << 22
MOST_ELEMENTS = 1 << 28


class MismatchError(GgmlNdError):
    """ggml and NumPy gave different values."""


@dataclass(frozen=True)
class Proof:
    where: str
    shape: tuple[int, ...]
    sizes: dict[str, int]
    is_shrunk: bool

    def __str__(self) -> str:
        sizes = " ".join(f"{name}={value}" for name, value in self.sizes.items())
        at = f"the smaller shape {self.shape}" if self.is_shrunk else sizes or f"shape {self.shape}"
        return f"checked against NumPy on {self.where}, at {at}"


def _numbered_blocks(count: int, dtype: DType) -> Iterator[Array]:
    """Rows of bytes that name their own position. Narrow types need several rounds, one for each digit."""
    width = dtype.block_bytes
    positions = np.arange(count, dtype="<u4").view(np.uint8).reshape(count, 4)
    for digit in range(0, max(1, -(-(count - 1).bit_length() // 8)), width):
        yield positions if width == 4 else np.ascontiguousarray(positions[:, (digit + np.arange(width)) % 4])


def agrees(request: Request, source: Node, result: Node, backend: Backend) -> bool:
    """Every size must be known."""
    dtype, largest = source.dtype, _largest(request, result)
    if largest > MOST_ELEMENTS:
        raise GgmlNdError(f"{largest:,} elements are too many to compare; the limit is 2^28")
    expected = source_positions(request)
    if dtype.quantized:
        expected = expected[:: dtype.block] // dtype.block
    if len(expected) * dtype.block != result.count:
        return False
    for blocks in _numbered_blocks(numbers([source.count])[0] // dtype.block, dtype):
        actual = Chain(backend, source, result, blocks).run()
        if not np.array_equal(actual, blocks.take(expected, axis=0).reshape(-1)):
            return False
    return True


def _largest(request: Request, result: Node) -> int:
    return max(numbers([product(request.out_shape), *(node.count for node in in_order([result]))]))


def _planned_again(rewrite: Rewrite) -> Rewrite | None:
    """For a smaller tensor. The calls then have other numbers, so the real ones are followed at full size."""
    if 0 in rewrite.request.shape or 0 in rewrite.request.out_shape:
        return None
    try:
        check_by_positions(rewrite)
    except GgmlNdError as error:
        raise MismatchError(f"the calls differ from NumPy at shape {rewrite.request.shape}: {error}") from None
    try:
        return lower(small_request(rewrite.request, rewrite.dtype.block), rewrite.dtype, rewrite.options)
    except GgmlNdError:  # the small sizes cut quantized blocks
        return None


def prove(
    rewrite: Rewrite, backend: Backend, shrink_above: int = _QUICK_ELEMENTS, said: Sequence[Question] = ()
) -> Proof:
    """Open sizes get small, unequal values, of which `said` holds. Code with branches of its own gets no shortcuts."""
    proof = _prove_calls(rewrite, backend, shrink_above, said)
    for shortcut in () if said else shortcuts(rewrite):
        _prove_calls(shortcut.rewrite, backend, shrink_above, ())
    return proof


def _prove_calls(rewrite: Rewrite, backend: Backend, shrink_above: int, said: Sequence[Question]) -> Proof:
    values = one_sample(rewrite.request, rewrite.program.conditions, said)
    concrete = rewrite.at_sizes(values)
    is_large = _largest(concrete.request, concrete.result) > shrink_above
    small = _planned_again(concrete) if is_large else None
    tested = small or concrete
    device = "" if backend.device.is_cpu else f" ({backend.device.name})"
    proof = Proof(f"ggml {backend.lib.version_text}{device}", numbers(tested.request.shape), values, small is not None)
    if not agrees(tested.request, tested.source, tested.result, backend):
        raise MismatchError(f"the calls differ from NumPy on {proof.where} at shape {proof.shape}")
    return proof
