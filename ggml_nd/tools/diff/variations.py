"""Proves a cause by making the same mistake in PyTorch, and finding the result in the run."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from ggml_nd.frontends.torch.arguments import Example, as_numpy, tensors_in
from ggml_nd.runtime.memory import Array
from ggml_nd.tools.diff import causes, orders
from ggml_nd.tools.diff.following import KeptCall
from ggml_nd.tools.diff.matching import Matcher, relative_error
from ggml_nd.tools.diff.run_file import INPUT, Recorded
from ggml_nd.tools.diff.steps import NodeMatch, OpStep

_MOST_TRIED = 48
_NEAR = 24  # nodes after an operand's own, in which the run may have changed it
_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "GELU with erf, as ggml_gelu_erf": F.gelu,
    "GELU with tanh, as ggml_gelu": partial(F.gelu, approximate="tanh"),
    "GELU with a sigmoid, as ggml_gelu_quick": lambda x: x * torch.sigmoid(1.702 * x),
    "ReLU": F.relu,
    "SiLU": F.silu,
    "a sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "hardswish": F.hardswish,
}
# Other values for an op's arguments, by their names in ATen.
_SETTINGS: dict[str, list[Any]] = {
    "bias": [None],
    "attn_mask": [None],
    "is_causal": [False, True],
    "eps": [1e-12, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2],
}


class ProvenCause(NamedTuple):
    lines: list[str]
    is_order: bool
    node: Recorded  # that holds the wrong result
    error: float


class _Fed(NamedTuple):
    """What the run may have given the op in an operand's place."""

    node: Recorded
    values: Array  # with the operand's shape
    is_copy: bool  # of the right values


class Variations:
    def __init__(self, step: OpStep, kept: KeptCall, matcher: Matcher) -> None:
        self._step, self._kept, self._matcher, self._run = step, kept, matcher, matcher.run
        self._names = [x.name for x in kept.function._schema.arguments] if hasattr(kept.function, "_schema") else []

    def _found(self, result: Any) -> NodeMatch | None:
        """The node that holds this result, if nothing explains that node better."""
        values = np.atleast_1d(as_numpy(tensors_in(result)[0])).astype(np.float32)
        if values.shape != self._kept.expected.values.shape or not values.min() < values.max():
            return None
        found, own = self._matcher.match(self._step, self._kept.expected._replace(values=values)), self._step.found
        if not found or not found.is_right or found.node.place in self._matcher.claimed:
            return None
        return None if own and own.node == found.node and own.error <= found.error else found

    def _called(self, call: Example) -> NodeMatch | None:
        try:
            return self._found(self._kept.function(*(call := call.copy()).arguments, **call.keywords))
        except RuntimeError:  # the op does not take these arguments together
            return None

    def _other_settings(self) -> Iterator[tuple[NodeMatch | None, str]]:
        call, shape = self._kept.arguments, self._step.shape
        given = dict(zip(self._names, call.arguments)) | call.keywords
        settings = (
            _SETTINGS
            | {"scale": [1.0, *(x**power for x in (shape[-1], math.prod(shape[1::2])) for power in (-0.5, -1))]}
            if shape
            else {}
        )
        for name in (name for name in settings if name in self._names):
            for value in settings[name]:
                text = (
                    f"without its {name}" if value is None else f"with {name} = {value:{'g' * (type(value) is float)}}"
                )
                yield (
                    self._called(Example((), given | {name: value})),
                    f"The run has what {self._step.op} gives {text}.",
                )
        if len(call.tensors) == 1 and call.tensors[0].shape == shape and call.tensors[0].is_floating_point():
            for name, function in _ACTIVATIONS.items():
                yield self._found(function(call.tensors[0])), f"The run has {name}, in place of {self._step.op}."

    def _proven(self, found: NodeMatch, lines: list[str], is_order: bool) -> ProvenCause:
        expected = self._kept.expected
        error = relative_error(self._matcher.values(found, expected.values.shape), expected.held_by(found))
        return ProvenCause(lines, is_order, found.node, error)

    def _fed(self, operand: Any, source: OpStep | None) -> list[_Fed]:
        """The later nodes of the operand's size, read in memory order or with their axes paired by their sizes."""
        if not operand.is_floating_point() or (source is not None and not source.reads_input):
            return []
        start, own = source.right.node if source and source.right else None, as_numpy(operand)
        if start is None and (source is not None or self._step.parents):
            return []
        copies, after = (
            self._run.copies_of(start) if start else [],
            start.place if start else self._matcher.first_node - 1,
        )
        later = [x for x in self._run.of_size(own.size)[0] if after <= x.place <= max(after, self._step.after) + _NEAR]
        changed = [x for x in later if x.place not in self._matcher.claimed and x.op != INPUT][:3]
        found: list[_Fed] = []
        for node in [*reversed([x for x in later if x in copies]), *changed]:
            sizes, values = [n for n in node.shape if n != 1], self._run.values(node)
            wanted = [n for n in own.shape if n != 1]
            turns = (x for x in itertools.permutations(range(len(sizes))) if [sizes[axis] for axis in x] == wanted)
            for read in (values, *(values.reshape(sizes).transpose(turn) for turn in turns)):
                fed = _Fed(node, np.ascontiguousarray(read).reshape(own.shape), node in copies)
                if relative_error(fed.values, own) > 1e-3 and not any(
                    np.array_equal(x.values, fed.values) for x in found
                ):
                    found.append(fed)
        return found

    def _described(self, fed: _Fed, operand: Array, name: str) -> tuple[list[str], bool]:
        """How the operand differs from what the op was fed, and whether only in its order."""
        margins = (orders.margins_of(x.ravel()) for x in (operand, fed.values))
        order = orders.arrangement_of(operand.size, *margins)
        if (
            order
            and order != orders.plain(operand.size)
            and relative_error(orders.restored(fed.values, order), operand.ravel()) < 1e-2
        ):
            lines = [
                f"The {name} of {self._step.op} has the right values in another order, in {fed.node}:",
                f"    {causes.pattern_of(order, operand.shape, operand.shape)}",
            ]
            return [*lines, *causes.mending(order, operand.shape, operand.shape)], True
        how = causes.factor_or_offset(fed.values, operand, 1e-5, None)
        return [f"{self._step.op} itself is right, but its {name} is {fed.node}.", *how], False

    def _other_operands(self) -> ProvenCause | None:
        call = self._kept.arguments
        names = {
            id(value): name.replace("self", "input")
            for name, value in (dict(zip(self._names, call.arguments)) | call.keywords).items()
        }
        options: list[Sequence[_Fed | None]] = [
            [*self._fed(*pair), None] for pair in zip(call.tensors, self._kept.sources)
        ]
        choices = sorted(
            itertools.islice(itertools.product(*options), 10_000), key=lambda own: sum(not x.is_copy for x in own if x)
        )
        for choice in filter(any, choices[:_MOST_TRIED]):
            tensors = [torch.from_numpy(fed.values).to(x.dtype) if fed else x for fed, x in zip(choice, call.tensors)]
            if found := self._called(call.with_tensors(tensors)):
                proofs = [
                    self._described(fed, as_numpy(x), names.get(id(x), "input"))
                    for fed, x in zip(choice, call.tensors)
                    if fed
                ]
                return self._proven(found, [line for lines, _ in proofs for line in lines], all(x for _, x in proofs))
        return None

    def proof(self) -> ProvenCause | None:
        with torch.inference_mode():
            if settings := [(found, text) for found, text in self._other_settings() if found]:
                found, text = min(settings, key=lambda pair: pair[0].error)
                return self._proven(found, [text], False)
            return self._other_operands()
