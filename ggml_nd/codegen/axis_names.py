"""Names for the pieces of a tensor's axes, so that any layout of it can be written in the user's words."""

from __future__ import annotations

import itertools
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ggml_nd.calls.node import Node
from ggml_nd.patterns.sizes import fresh_name
from ggml_nd.planner.rewrite import spelled_shape, traced_calls
from ggml_nd.shapes.collapse import Factor
from ggml_nd.shapes.layout import Axis, Layout
from ggml_nd.shapes.moves import Request, Reshape
from ggml_nd.shapes.size import Quotient, Size, exact_divide, sole_atom
from ggml_nd.shapes.typical import typical


@dataclass(frozen=True)
class Pieces:
    """The pieces that the input's axes are cut into by any move or call, innermost first, each with a name."""

    cuts: tuple[Size, ...]  # the stride of each piece, and the element count
    names: tuple[str, ...]

    @property
    def sizes(self) -> dict[str, Size]:
        pairs = zip(self.names, itertools.pairwise(self.cuts))
        return dict(reversed([(name, outer // inner) for name, (inner, outer) in pairs]))

    def of(self, factors: Iterable[Factor]) -> list[str]:
        """The names of the pieces that these factors cover, outermost first."""
        spans = ((self.cuts.index(stride), self.cuts.index(stride * size)) for size, stride in factors)
        return [name for start, end in spans for name in reversed(self.names[start:end])]

    def groups(self, layout: Layout) -> str:
        """The layout as one side of an einops pattern."""
        named = (self.of(axis) for axis in layout.axes)
        return " ".join(names[0] if len(names) == 1 else f"({' '.join(names)})" if names else "1" for names in named)


def request_layouts(request: Request) -> list[tuple[Layout, Sequence[str]]] | None:
    """The layouts of the input and of each move's result, with the user's labels.

    None unless the moves make one permutation.
    """
    if not request.is_permutation or 0 in request.shape:
        return None
    layout = Layout.dense(spelled_shape(request))
    found: list[tuple[Layout, Sequence[str]]] = [(layout, ())]
    for move in request.moves:
        if (after := layout.moved(move)) is None:
            return None
        layout = after
        found.append((layout, move.labels if isinstance(move, Reshape) else ()))
    return found


def _cuts(layouts: Iterable[Layout]) -> tuple[Size, ...] | None:
    factors = [factor for layout in layouts for axis in layout.axes for factor in axis]
    cuts = sorted({1, *(end for size, stride in factors for end in (stride, stride * size))}, key=typical)
    return tuple(cuts) if all(exact_divide(b, a) is not None for a, b in itertools.pairwise(cuts)) else None


def _name_for(size: Size) -> str:
    atom = sole_atom(size)
    if isinstance(atom, Quotient) and isinstance(whole := sole_atom(atom.numerator), str):
        return whole.lower() if whole.lower() != whole else f"n_{whole}"
    return atom if isinstance(atom, str) else ""


def pieces_of(request: Request, others: Iterable[Layout] = ()) -> Pieces | None:
    """The pieces of a request, or None if two cuts cross, as when 6 elements are read as 2 by 3 and then as 3 by 2."""
    layouts = request_layouts(request)
    own = layouts and _cuts(layout for layout, _ in layouts)
    cuts = layouts and _cuts([*(layout for layout, _ in layouts), *others])
    if not (layouts and own and cuts):
        return None
    labels: dict[Axis, str] = {}
    for layout, words in layouts:
        labels = dict(zip(layout.axes, words)) | labels
    factors = [Factor(outer // inner, inner) for inner, outer in itertools.pairwise(own)][::-1]
    wanted = [labels.get((factor,)) or _name_for(factor.size) for factor in factors]

    taken, counts, seen = set(wanted), Counter(wanted), Counter[str]()
    letters = itertools.cycle(string.ascii_lowercase)
    names: list[str] = []
    for name, (size, stride) in zip(wanted, factors):
        seen[name] += 1
        if not name:
            name = fresh_name(next(letters), taken)
        elif counts[name] > 1:
            name = fresh_name(f"{name}{'_' * name[-1].isdigit()}{seen[name]}", taken)
        parts = cuts.index(stride * size) - cuts.index(stride)  # a plan may split an axis further
        names += [name] if parts == 1 else [fresh_name(f"{name}_{part}", taken) for part in range(parts)]
    return Pieces(cuts, tuple(reversed(names)))


def pattern_of(request: Request) -> tuple[str, dict[str, Size]] | None:
    """The einops pattern that a request amounts to, and the sizes of its axes."""
    pieces, layouts = pieces_of(request), request_layouts(request)
    if pieces is None or layouts is None:
        return None
    source, result = layouts[0][0], layouts[-1][0]
    return f"{pieces.groups(source)} -> {pieces.groups(result)}".strip(), pieces.sizes


def named_calls(request: Request, result: Node) -> tuple[dict[Node, Layout], Pieces | None]:
    """The layout of each call's result, and the pieces in which all those layouts can be written."""
    for join in (False, True):
        layouts = traced_calls(request, result, join)
        if layouts and (pieces := pieces_of(request, layouts.values())):
            return layouts, pieces
    return {}, None


def copy_comments(request: Request, result: Node) -> dict[Node, str]:
    """For each copy, the order of the axes after it."""
    layouts, pieces = named_calls(request, result)
    if pieces is None:
        return {}
    return {node: " ".join(pieces.of(layouts[node].factors)) for node in layouts if node.is_copy}
