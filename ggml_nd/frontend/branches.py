"""The tests on open sizes that a model's own Python makes, and whether two exports of it compute the same."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ggml_nd.frontend.arguments import Example, tensors_in
from ggml_nd.frontend.aten import MOVES

BRANCHES = "ggml_nd_branches"  # in the meta of an exported graph
_MOST_COMPARED = 4096  # a larger constant is a weight, and a wrong one shows in any result


class Branch(NamedTuple):
    place: tuple[Any, int]  # the code and the instruction, since one line may hold several tests
    test: Any  # as SymPy has it, negated if it failed


@contextlib.contextmanager
def recorded_branches() -> Iterator[list[Branch]]:
    """Tests in PyTorch's private modules are left out: they choose kernels and strides."""
    branches, decide, home = list[Branch](), torch.SymBool.__bool__, Path(torch.__file__).parent

    def record(truth: Any) -> Any:
        frame, holds = sys._getframe(1), decide(truth)
        while frame.f_code.co_filename == torch.__file__ and frame.f_back:  # as for `if size:`
            frame = frame.f_back
        if not frame.f_code.co_filename.startswith(str(home / "_")):
            branches.append(Branch((frame.f_code, frame.f_lasti), truth.node.expr if holds else ~truth.node.expr))
        return holds

    with mock.patch.object(torch.SymBool, "__bool__", record):
        yield branches


def placeholder_values(exported: Any, example: Example) -> list[Any]:
    data, given = {**exported.constants, **exported.state_dict}, iter(pytree.tree_leaves(tuple(example)))
    specs = exported.graph_signature.input_specs
    return [next(given) if spec.kind.name == "USER_INPUT" else data[spec.target] for spec in specs]


class _Arithmetic(TorchDispatchMode):  # type: ignore[misc]
    """Counts the ops that compute on what the inputs give, each with its other arguments."""

    def __init__(self, inputs: list[Any]) -> None:
        super().__init__()
        self.counts, self._derived = Counter[str](), {id(x): x for x in inputs}

    def _described(self, argument: Any) -> Any:
        if not isinstance(argument, torch.Tensor):
            return argument
        if id(argument) in self._derived:
            return "input"
        return (
            argument.numel()
            if argument.numel() > _MOST_COMPARED
            else sorted(map(str, set(argument.flatten().tolist())))
        )

    def __torch_dispatch__(self, op: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name, is_derived = (
            op.overloadpacket.__name__,
            any(id(x) in self._derived for x in tensors_in((arguments, keywords))),
        )
        if is_derived and not op.is_view and name not in MOVES and not name.startswith("_assert"):
            # A single query needs no causal mask. Any other change to a mask shows in the results.
            self.counts[
                name if "attention" in name else f"{name} {pytree.tree_map(self._described, (arguments, keywords))}"
            ] += 1
        results = op(*arguments, **(keywords or {}))
        self._derived |= {id(x): x for x in tensors_in(results) if is_derived}
        return results


def _arithmetic_of(exported: Any, example: Example) -> Counter[str]:
    inputs = example.copy()
    recorder = _Arithmetic(inputs.tensors)
    with torch.no_grad(), recorder:
        exported.graph_module(*placeholder_values(exported, inputs))
    return recorder.counts


def is_alike(first: Any, second: Any, example: Example) -> bool:
    """Whether the second export computes the same on the example, and meets no test that the first did not."""
    old, new = ({branch.place for branch in x.graph_module.meta[BRANCHES]} for x in (first, second))
    return new <= old and _arithmetic_of(first, example) == _arithmetic_of(second, example)
