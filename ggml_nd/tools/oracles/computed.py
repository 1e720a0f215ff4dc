"""Printed calls that compute, run on real ggml against PyTorch."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ggml_nd.calls.builders import bound
from ggml_nd.calls.call_list import CallList
from ggml_nd.calls.multiply_adds import multiply_adds_each
from ggml_nd.calls.node import EXACT, Node, in_order
from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.source.recording import Recorder, tensors_in
from ggml_nd.runtime.devices import Backend
from ggml_nd.runtime.graph import compute_once
from ggml_nd.runtime.memory import Array, contiguous
from ggml_nd.shapes.conditions import Condition, sides_of
from ggml_nd.shapes.dtypes import BF16
from ggml_nd.shapes.moves import Request
from ggml_nd.shapes.questions import Question
from ggml_nd.shapes.size import names_in, numbers, substitute
from ggml_nd.tensor import Tensor
from ggml_nd.tools.oracles.comparison import MismatchError
from ggml_nd.tools.oracles.pytorch import PyTorch, RefusedError
from ggml_nd.tools.oracles.samples import chosen_samples

_DRAWS = 4
_MOST_ELEMENTS, _MOST_MULTIPLY_ADDS = 1 << 27, 1 << 35
_TOLERANCES = {"f32": 1e-4, "f16": 1e-2, "bf16": 5e-2}
_MASKED = 1e3  # a magnitude above this is a mask's, and says nothing of rounding
_ONLY_PICK = (
    *("cat", "concat", "concatenate", "stack", "roll", "flip", "pad", "unfold", "gather", "index_select"),
    *("take_along_dim", "embedding", "masked_fill", "where", "tril", "triu", "__getitem__", "__setitem__"),
    *("sort", "topk", "scatter"),
)


@dataclass(frozen=True)
class Computation:
    recorder: Recorder
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    program: CallList  # as it is printed
    names: Sequence[str]  # of every open size that the recorded calls use


def _tolerance(recorder: Recorder, backend: Backend) -> float:
    if all(done.step.family == "move" or done.step.name in _ONLY_PICK for done in recorder.steps):
        return 0.0
    tensors = [*recorder.inputs, *tensors_in([done.result for done in recorder.steps])]
    least = _TOLERANCES["f32" if backend.device.is_cpu else "f16"]  # GPUs multiply matrices in f16
    return max(least, *(_TOLERANCES.get(tensor.dtype, least) for tensor in tensors))


def _is_close(actual: Array, expected: Array, tolerance: float) -> bool:
    """Relative to each element, or to the median one where that is larger."""
    sizes = np.abs(expected)
    usual = sizes[(sizes > 0) & (sizes < _MASKED)]
    with np.errstate(all="ignore"):
        is_near = np.abs(actual - expected) <= tolerance * np.maximum(sizes, np.median(usual) if usual.size else 1)
    return bool(
        ((actual == expected) | (is_near & np.isfinite(expected)) | np.isnan(actual) & np.isnan(expected)).all()
    )


def _sizes(computation: Computation, said: Sequence[Question]) -> list[dict[str, int]]:
    """If possible, no open axis of any tensor has size 1, where a mistake could hide."""
    recorder, conditions = computation.recorder, computation.program.conditions
    tensors = [*recorder.inputs, *tensors_in([done.result for done in recorder.steps])]
    sizes = tuple(dict.fromkeys(size for x in tensors for size in x.shape if not isinstance(size, int)))
    ends = tuple(size for x in (*computation.inputs, *computation.outputs) for size in x.shape if size in sizes)
    names = tuple(dict.fromkeys([*computation.names, *names_in([*sizes, *sides_of(conditions)])]))
    for wanted in (sizes, ends, ()):
        wide = [c for size in wanted if (c := Condition(2, "<=", size)).truth() is None]
        request, needed = Request("", ends, (), names), [*conditions, *wide]
        for first in chosen_samples(request, needed, said):
            ragged = (other for other in chosen_samples(request, needed, said, is_ragged=True) if other != first)
            return [first, *itertools.islice(ragged, 1 if names else 0)]
    raise GgmlNdError("found no small sizes that meet the conditions; give the sizes")


def _draws(kinds: Sequence[str], shapes: Sequence[tuple[int, ...]], draw: int) -> Iterator[list[Array]]:
    """The same inputs with ever smaller indices, since only PyTorch's refusal tells their range."""
    limits = {size for shape in shapes for size in shape if size} | {1, 2} if "i32" in kinds else {1}
    for limit in sorted(limits, reverse=True):
        rng, arrays = np.random.default_rng(draw), list[Array]()
        for kind, shape in zip(kinds, shapes):
            if kind in ("bool", "i32"):
                arrays.append(np.array(rng.integers(2 if kind == "bool" else limit, size=shape), np.int32))
                continue
            # Both signs, unless that gave NaN, as under a root.
            floats = np.array(rng.standard_normal(shape) if draw % 2 == 0 else rng.uniform(0.1, 1, shape), np.float32)
            if kind == "bf16":
                floats = np.array(floats.view(np.uint32) & 0xFFFF0000, np.uint32).view(np.float32)
            arrays.append(floats.astype(np.float16) if kind == "f16" else floats)
        yield arrays


def _as_printed(outputs: Sequence[Node]) -> list[Node]:
    """Printed code does not stop at a whole number that f32 rounds, which does no harm if it is not chosen."""
    made: dict[Node, Node] = {}
    for node in in_order(outputs):
        made[node] = replace(node, sources=tuple(made[x] for x in node.sources), note=node.note.replace(EXACT, ""))
    return [made[node] for node in outputs]


def _on_ggml(backend: Backend, inputs: Sequence[Node], outputs: Sequence[Node], arrays: Sequence[Array]) -> list[Array]:
    memory: dict[Node, Array] = {}
    for node, array in zip(inputs, arrays):
        stored = array.view(np.uint32) >> 16 if node.dtype == BF16 else array
        memory[node] = contiguous(np.array(stored, node.dtype.carrier))
    found = compute_once(backend, outputs, memory)
    wide = ((x.astype(np.uint32) << 16).view(np.float32) if n.dtype == BF16 else x for n, x in zip(outputs, found))
    return [array.astype(np.float64) for array in wide]


def _compare(computation: Computation, sizes: Mapping[str, int], backend: Backend, tolerance: float) -> str:
    """The oracle's name. Inputs whose result says nothing are drawn again."""
    recorder, program = computation.recorder, computation.program
    nodes, count = _as_printed(bound([*program.inputs, *program.outputs], sizes, {})), len(program.inputs)
    calls = [node for node in in_order(nodes) if not node.is_view]
    if sum(numbers(node.count for node in calls)) > _MOST_ELEMENTS or (
        sum(numbers(node.count * multiply_adds_each(node) for node in calls)) > _MOST_MULTIPLY_ADDS
    ):
        raise GgmlNdError("the tensors are too large; with names in --shape, the same lines are checked at small sizes")
    kinds = [recorder.dtype(x) for x in recorder.inputs]
    if odd := [kind for kind in kinds if kind not in (*_TOLERANCES, "i32", "bool")]:
        raise GgmlNdError(f"PyTorch has no {odd[0]}; the same lines are checked with f32")
    oracle, steps = PyTorch(), [(done.step, done.result) for done in recorder.steps]
    shapes = [numbers(substitute(size, sizes) for size in x.shape) for x in recorder.inputs]
    own_shapes = [numbers(substitute(size, sizes) for size in x.shape) for x in computation.outputs]

    def expected(arrays: Sequence[Array]) -> list[Array]:
        return oracle.run(list(zip(recorder.inputs, arrays, kinds)), steps, computation.outputs, sizes)

    def accepted(draw: int) -> tuple[list[Array], list[Array]]:
        *earlier, last = _draws(kinds, shapes, draw)
        for arrays in earlier:
            with contextlib.suppress(RefusedError):
                return arrays, expected(arrays)
        return last, expected(last)

    problem = "PyTorch's result is empty, or mostly NaN"
    for draw in range(_DRAWS):
        arrays, theirs = accepted(draw)
        if own_shapes != [x.shape for x in theirs]:
            raise MismatchError(f"the shapes {own_shapes} differ from those of {oracle.name}, at {_shown(sizes)}")
        by_input = dict(zip(map(id, recorder.inputs), arrays))
        ours = _on_ggml(backend, nodes[:count], nodes[count:], [by_input[id(x)] for x in computation.inputs])
        if all(_is_close(a.reshape(b.shape), b, tolerance) for a, b in zip(ours, theirs)):
            if sum(int(np.isnan(x).sum()) for x in theirs) * 4 < sum(x.size for x in theirs):
                return oracle.name
            continue
        if not tolerance or _is_steady(theirs, expected(_nudged(arrays)), tolerance):
            raise MismatchError(f"the calls differ from {oracle.name} by more than {tolerance:g}, at {_shown(sizes)}")
        problem = "the last bits of the inputs move PyTorch's own result too far"
    raise GgmlNdError(problem)


def _nudged(arrays: Sequence[Array]) -> list[Array]:
    rng = np.random.default_rng(0)
    return [
        (x * (1 + 4 * np.finfo(x.dtype).eps * rng.standard_normal(x.shape))).astype(x.dtype)
        if x.dtype.kind == "f"
        else x
        for x in arrays
    ]


def _is_steady(results: Sequence[Array], others: Sequence[Array], tolerance: float) -> bool:
    return all(_is_close(other, result, tolerance / 2) for result, other in zip(results, others))


def _shown(sizes: Mapping[str, int]) -> str:
    return " ".join(f"{name}={value}" for name, value in sizes.items()) or "these shapes"


def prove_computed(computation: Computation, backend: Backend, said: Sequence[Question] = ()) -> str:
    """How it was checked. A difference raises MismatchError, and whatever prevents a comparison GgmlNdError."""
    tolerance, samples = _tolerance(computation.recorder, backend), _sizes(computation, said)
    (oracle,) = {_compare(computation, sizes, backend, tolerance) for sizes in samples}
    device = "" if backend.device.is_cpu else f" ({backend.device.name})"
    exponent = math.floor(math.log10(tolerance or 1))
    how = f"within {tolerance / 10**exponent:g}e{exponent}" if tolerance else "exactly equal"
    where = " and at ".join(map(_shown, samples))
    return f"checked against {oracle} on ggml {backend.lib.version_text}{device}: {how}, at {where}"
