"""Why hand-written code is wrong: what it really does, and the mistakes that would explain that."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence

from ggml_nd.calls.node import Node
from ggml_nd.codegen.axis_names import pieces_of, request_layouts
from ggml_nd.planner.rewrite import traced_calls
from ggml_nd.shapes.layout import Layout
from ggml_nd.shapes.moves import Request, Reshape
from ggml_nd.shapes.orders import GGML_DIMS, inverse, permute_arguments
from ggml_nd.shapes.size import symbol
from ggml_nd.tools.check.samples import Sampler, holds
from ggml_nd.tools.check.spec import Values
from ggml_nd.tools.check.terms import Term, expression_of
from ggml_nd.tools.check.trial import Trial

_MAX_PERMUTES = 8
_MAX_NAMES = 12
_BATCH = re.compile(r"[bBnN]|bs|bsz|.*batch.*")
Order = tuple[int, ...]


def performed(request: Request, result: Node) -> list[str]:
    """The pattern that the code performs, in the spec's names. Every size must be known."""
    calls, layouts = traced_calls(request, result), request_layouts(request)
    if not (calls and layouts):
        return ["It performs no single permutation: it cuts across axes, or leaves out or repeats elements."]
    done, wanted = calls[result], layouts[-1][0]
    pieces = pieces_of(request, [Layout((done.factors,))])
    if pieces is None:
        return ["It performs no permutation of these axes: a reshape cuts across them, as when two sizes are swapped."]
    # The result is written in the spec's output shape if that cuts no piece, and otherwise flat.
    grouped = done.moved(Reshape(wanted.shape))
    is_aligned = grouped and all(
        end in pieces.cuts for axis in grouped.axes for n, step in axis for end in (step, n * step)
    )
    left, actual, expected = pieces.groups(layouts[0][0]), pieces.of(done.factors), pieces.of(wanted.factors)
    right = pieces.groups(grouped) if grouped and is_aligned else " ".join(actual)
    lines = [f"It performs   {left} -> {right}", f"instead of    {left} -> {pieces.groups(wanted)}"]
    if parts := [
        f"{name} = {size}" for name, size in pieces.sizes.items() if name not in (pieces_of(request) or pieces).names
    ]:
        lines.append(f"with {', '.join(parts)}")
    swapped = [name for name, other in zip(expected, actual) if name != other]
    if len(swapped) == 2:
        a, b = swapped
        equal = f", which have the same size, {pieces.sizes[a]}, so every shape looks right"
        lines.append(f"So it swaps the axes {a} and {b}{equal if pieces.sizes[a] == pieces.sizes[b] else ''}.")
    return lines


def _from_pytorch(arguments: Order) -> list[Order]:
    """The arguments that ggml_permute should have, if the code passes it PyTorch's axes for up to four axes."""
    ranks = [rank for rank in range(GGML_DIMS, 1, -1) if sorted(arguments[:rank]) == list(range(rank))]
    return [permute_arguments(arguments[:rank]) for rank in ranks]


def _from_sources(arguments: Order) -> list[Order]:
    return [inverse(arguments)] if sorted(arguments) == list(range(GGML_DIMS)) else []


_MISREADINGS = (
    (
        _from_pytorch,
        "PyTorch's axes were passed to ggml_permute. It counts from the inside, and lists where each dim goes",
    ),
    (_from_sources, "ggml_permute was told where each dim comes from, as with PyTorch's axes, not where each goes"),
)


def _mends(trial: Trial, tried: list[Values], edits: Mapping[int, Order]) -> bool:
    return all(trial.is_right(values, edits) for values in tried)


def wrong_permutes(trial: Trial, tried: list[Values]) -> list[str]:
    permutes = trial.run(tried[0]).outcome.permutes[:_MAX_PERMUTES]

    def advice(edits: Mapping[int, Order]) -> list[str]:
        changed = [(*permutes[index], new) for index, new in edits.items() if new != permutes[index][1]]
        return [f"    {node.place}: ggml_permute needs {new}, not {old}" for node, old, new in changed]

    if len({node for node, _ in permutes}) < len(permutes):
        return []  # one call runs several times, so no edit of the text changes a single one
    for meant, cause in _MISREADINGS:
        options = [dict.fromkeys([old, *meant(old)]) for _, old in permutes]
        for choice in itertools.islice(itertools.product(*options), 256):
            if _mends(trial, tried, edits := dict(enumerate(choice))):
                return [f"Likely cause: {cause}.", *advice(edits)]
    for index, order in itertools.product(range(len(permutes)), itertools.permutations(range(GGML_DIMS))):
        if _mends(trial, tried, {index: order}):
            return ["One change makes it right:", *advice({index: order})]
    return []


def _special_cases(names: Sequence[str]) -> list[list[tuple[str, list[tuple[str, str | int]]]]]:
    """The equalities of sizes under which mistakes hide, grouped by kind, with the commonest kind first."""
    ones: list[tuple[str, list[tuple[str, str | int]]]] = [
        (f"at batch 1 ({name} = 1)" if _BATCH.fullmatch(name) and index < 2 else f"when {name} = 1", [(name, 1)])
        for index, name in enumerate(names)
    ]
    pairs = list(itertools.combinations(names, 2))
    twice = [[p, q] for p, q in itertools.combinations(pairs, 2) if not set(p) & set(q)][:200]
    square, squares = (
        [
            (f"when {' and '.join(map(' = '.join, case))}, as on a square grid", list[tuple[str, str | int]](case))
            for case in kind
        ]
        for kind in ([[pair] for pair in pairs], twice)
    )
    both = [(f"{s} and {t}", v + u) for (s, u), (t, v) in itertools.product(ones[:1], square) if u[0][0] not in v[0]]
    return [ones + square, squares, both]


def right_at(trial: Trial, sampler: Sampler, values: Values) -> list[str]:
    """The special sizes at which the wrong code gives the right result.

    They explain why its author missed the mistake.
    """

    def is_right(equalities: list[tuple[str, str | int]]) -> bool:
        changed = [dict(usual) for usual in sampler.usual]
        for sizes, (name, other) in itertools.product(changed, equalities):
            sizes[name] = sizes[other] if isinstance(other, str) else other
        fitting = [sizes for sizes in changed if holds(sampler.ordinary, sizes)]
        if not fitting and len(equalities) == 1:
            sides = (expression_of(symbol(side) if isinstance(side, str) else side) for side in equalities[0])
            nearest = sampler.try_near([*sampler.ordinary, Term("==", tuple(sides))], changed[0])
            fitting = [dict(nearest)] if nearest else []
        return bool(fitting) and all(map(trial.is_right, fitting))

    if all(map(trial.is_right, sampler.usual)):
        singles = {name: sampler.with_one(name, sampler.usual[0]) for name, value in values.items() if value == 1}
        ones = [f"{name} = 1" for name, sizes in singles.items() if sizes and not trial.is_right(sizes)]
        when = f"when {' or '.join(ones)}" if ones else "at these"
        return [f"It is right at the usual sizes that were tried, and fails {when}."]
    for kind in () if any(map(trial.is_right, sampler.usual)) else _special_cases(trial.spec.names[:_MAX_NAMES]):
        if found := [text for text, equalities in kind if is_right(equalities)]:
            found.sort(key=lambda text: text.startswith("when") and text.endswith("= 1"))
            return [f"Of the special sizes that were tried, it is right only {', or '.join(found)}."]
    return []
