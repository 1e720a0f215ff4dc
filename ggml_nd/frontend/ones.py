"""Whether a program holds where an open size is 1, although export made it a condition that it is not."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from ggml_nd.frontend.arguments import Example
from ggml_nd.frontend.aten import MOVES
from ggml_nd.frontend.comparing import error_of
from ggml_nd.frontend.inputs import Declared, input_nodes
from ggml_nd.ir.value import facts_of
from ggml_nd.program.compiled import Program
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.size import Shape, names_in, symbol

BRANCHES = "ggml_nd_branches"  # in the meta of an exported graph
_MOST_FREED = 3
_SAME = 1e-4  # of the largest output


class Branch(NamedTuple):
    """A test of open sizes in the model's own Python."""

    place: tuple[Any, int]  # the code and the instruction, since one line may hold several
    test: Any


@contextlib.contextmanager
def recorded_branches() -> Iterator[list[Branch]]:
    branches, decide, own = list[Branch](), torch.SymBool.__bool__, str(Path(torch.__file__).parent / "_")[:-1]

    def record(truth: Any) -> Any:
        frame = sys._getframe(1)
        if not frame.f_code.co_filename.startswith(own):
            branches.append(Branch((frame.f_code, frame.f_lasti), truth.node.expr))
        return decide(truth)

    with mock.patch.object(torch.SymBool, "__bool__", record):
        yield branches


def _is_asked_about(exported: Any, axes: Iterable[tuple[int, int]]) -> bool:
    """Whether a branch of the model's own goes the other way where one of these axes is 1."""
    values = [node.meta["val"] for node in input_nodes(exported) if isinstance(node.meta.get("val"), torch.Tensor)]
    sizes = (values[place].shape[axis] for place, axis in axes)
    own = {part for size in sizes if isinstance(size, torch.SymInt) for part in size.node.expr.free_symbols}
    tests = {branch.test for branch in exported.graph_module.meta[BRANCHES] if branch.test.free_symbols & own}
    return any(test.subs(dict.fromkeys(own, 1)) != test.subs(dict.fromkeys(own, 2)) for test in tests)


def _arithmetic(exported: Any) -> Counter[str]:
    graphs = (module.graph for module in exported.graph_module.modules() if isinstance(module, torch.fx.GraphModule))
    nodes = (node for graph in graphs for node in graph.nodes)
    return Counter(
        str(node.target)
        for node in nodes
        if isinstance(node.target, torch._ops.OpOverload)
        and getattr(node.meta.get("val"), "dtype", torch.int64).is_floating_point
        and not (node.target.is_view or node.target.overloadpacket.__name__ in MOVES)
    )


def _is_alike(first: Any, second: Any) -> bool:
    """Whether the second export computes the same, and meets no branch on sizes that the first did not."""
    old, new = ({branch.place for branch in x.graph_module.meta[BRANCHES]} for x in (first, second))
    return new <= old and _arithmetic(first) == _arithmetic(second)


def _from_the_end(example: Example, shapes: Sequence[Shape], names: Sequence[str]) -> Example:
    """A batch's first row seldom has padding, and some models skip the mask where there is one row only."""
    axes = ([axis for axis, size in enumerate(shape) if set(names_in([size])) & set(names)] for shape in shapes)
    return example.with_tensors([x.flip(own) for x, own in zip(example.tensors, axes)])


def with_ones(
    conditions: list[Condition],
    sizes: Mapping[str, int],
    program: Callable[[Iterable[Condition]], Program],
    module: Any,
    example: Example,
    exported: Any,
    export: Callable[[Any, Example, Declared], Any],
) -> list[Condition]:
    """PyTorch asks whether a size is 1 to choose strides and kernels, and export records that like a model's `if`.

    Such a condition is dropped if the program gives the model's results at 1 too, with every set of such sizes at 1.
    Where the model does ask, it must also export to the same arithmetic there.
    """
    known = [*conditions, *facts_of(program(conditions)._values).conditions]
    groups = {name: frozenset([name]) for name in sizes}  # sizes that must be equal are 1 together
    for a, b in itertools.permutations(sizes, 2):
        if Condition(symbol(a), "==", symbol(b)) in known:
            groups |= dict.fromkeys(both := groups[a] | groups[b], both)
    tests = {
        group: [test for n in map(symbol, group) for test in (Condition(n, "!=", 1), Condition(2, "<=", n))]
        for group in groups.values()
    }
    freed: list[frozenset[str]] = []
    for group in [group for group in tests if any(test in conditions for test in tests[group])][:_MOST_FREED]:
        trial = program(kept := [condition for condition in conditions if condition not in tests[group]])
        shapes = [value.shape for value in trial._inputs]

        def is_right(ones: Sequence[str], trial: Program = trial, shapes: Sequence[Shape] = shapes) -> bool:
            small = {**sizes, **dict.fromkeys(ones, 1)}
            samples = [x.at(shapes, small) for x in (example, _from_the_end(example, shapes, ones))]
            axes = {(at, axis): n for at, shape in enumerate(shapes) for axis, n in enumerate(shape) if names_in([n])}
            others = {key: size for key, size in axes.items() if set(ones).isdisjoint(names_in([size]))}
            try:
                pairs = [(trial(*inputs.tensors), inputs.results_of(module)) for inputs in samples]
                is_asked = _is_asked_about(exported, axes.keys() - others)
                if is_asked and not _is_alike(exported, export(module, samples[0].copy(), others)):
                    return False
            except Exception:  # whichever refuses, 1 stays excluded
                return False
            return all(error_of(x if isinstance(x, tuple) else [x], wanted) <= _SAME for x, wanted in pairs)

        others = (some for count in range(len(freed) + 1) for some in itertools.combinations(freed, count))
        if all(is_right(sorted(group.union(*some))) for some in others):
            conditions, freed = kept, [*freed, group]
    return conditions
