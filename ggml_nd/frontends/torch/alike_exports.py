"""Whether two exports of a model, which took different branches, compute the same."""

from __future__ import annotations

import sys
from collections import Counter
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ggml_nd.frontends.torch.arguments import Example, tensors_in
from ggml_nd.frontends.torch.size_branches import BRANCHES

# A larger constant is compared by size alone: it is a weight, and a wrong one shows in any result.
_MOST_COMPARED = 4096
# These ops keep every element, so a difference in them already shows in the results, for an example of distinct values.
_UNCOUNTED = (
    "view",
    "_unsafe_view",
    "reshape",
    "permute",
    "transpose",
    "t",
    "unsqueeze",
    "squeeze",
    "expand",
    "cat",
    "clone",
    "alias",
    "detach",
    "contiguous",
    "lift_fresh",
    "_assert_tensor_metadata",
)


class _Arithmetic(TorchDispatchMode):  # type: ignore[misc]
    """Counts each op that depends on the inputs, together with its other arguments."""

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
        is_whole = name == "slice" and tuple(arguments[2:]) == (0, sys.maxsize)
        if is_derived and not is_whole and name not in _UNCOUNTED:
            # Attention is counted by name alone, as a single query drops its causal mask. Other changes to a mask show
            # in the results.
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
        exported.graph_module(*inputs.placeholders_of(exported))
    return recorder.counts


def is_alike(first: Any, second: Any, example: Example) -> bool:
    """Whether the second export runs the same ops on the example, and meets no test on sizes that the first did not."""
    old, new = ({branch.place for branch in x.graph_module.meta[BRANCHES]} for x in (first, second))
    return new <= old and _arithmetic_of(first, example) == _arithmetic_of(second, example)
