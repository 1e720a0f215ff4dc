"""The explanation: the verdict, a picture of each copy, what to watch for, and the code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ggml_nd.calls.arguments import used_dims
from ggml_nd.calls.hazards import hazards
from ggml_nd.calls.node import Node, in_order
from ggml_nd.codegen.axis_names import Pieces, named_calls, pattern_of, pieces_of, request_layouts
from ggml_nd.codegen.function_spec import function_of
from ggml_nd.codegen.names import comment_lines
from ggml_nd.codegen.source_files import to_c
from ggml_nd.planner.rewrite import Rewrite
from ggml_nd.planner.search import EXACT_RANK
from ggml_nd.planner.shortcuts import Shortcut, shortcuts
from ggml_nd.shapes.collapse import neighbour_runs
from ggml_nd.shapes.layout import Layout
from ggml_nd.shapes.moves import Permute, Request, shape_after
from ggml_nd.shapes.orders import GGML_DIMS, permute_arguments
from ggml_nd.shapes.size import Atom, Size, render
from ggml_nd.tools.explain.copy_kernels import concat_would_pay
from ggml_nd.tools.explain.purposes import effect_of
from ggml_nd.tools.prose import amount, count_of, table

_WIDTH = 120
_CONCAT_HINT = "For the CPU on ggml 1.0 or later, --target cpu --ggml 1.0 gives faster code."


class _Explainer:
    def __init__(self, rewrite: Rewrite) -> None:
        self.rewrite, self.request = rewrite, rewrite.request
        self.nodes = in_order([rewrite.result])
        self.layouts, self.pieces = named_calls(self.request, rewrite.result)
        self.order: dict[Atom, str] = {name: name for name in self.request.names}

    def sizes(self, sizes: Sequence[Size]) -> str:
        return ", ".join(render(size, self.order) for size in sizes)

    def verdict(self) -> str:
        rewrite = self.rewrite
        copies = count_of(rewrite.copies, "copy", "copies")
        if rewrite.copies == 0:
            return "0 copies: no data moves"
        if rewrite.options.native:
            return f"{copies} by the one-pass operator, on the CPU"
        if rewrite.collapsed is None:
            return copies
        if rewrite.copies == rewrite.lower_bound:
            return f"{copies}, the fewest possible"
        if len(rewrite.collapsed[1]) > EXACT_RANK or rewrite.options.view:
            return f"{copies}; at least {rewrite.lower_bound} are needed"
        where = "a CPU" if rewrite.options.target.name == "any" else rewrite.options.target.name
        return f"{copies}: {rewrite.lower_bound} would do, but take longer on {where}"

    def merging(self) -> str:
        pieces, layouts = pieces_of(self.request), request_layouts(self.request)
        if pieces is None or layouts is None:
            return ""
        names = list(pieces.sizes)
        runs = neighbour_runs([names.index(name) for name in pieces.of(layouts[-1][0].factors)])
        total = max(len(names), *(len(layout.axes) for layout, _ in layouts))
        merged = [" with ".join(names[axis] for axis in run) for run in sorted(runs) if len(run) > 1]
        done = [f"dropping {total - len(names)} of size 1"] * (total > len(names))
        done += [f"merging {', '.join(merged)}"] * bool(merged)
        return count_of(total, "axis", "axes") + (f", {len(runs)} after {' and '.join(done)}" if done else "")

    def orders(self) -> list[str]:
        request, rows = self.request, []
        for side, shape, node in (
            ("in", request.shape, self.rewrite.source),
            ("out", request.out_shape, self.rewrite.result),
        ):
            ne = node.ne[: max(used_dims(node.ne), min(len(shape), GGML_DIMS))]
            rows.append([side, f"shape ({self.sizes(shape)})", f"ne = [{self.sizes(ne)}]"])
        lines = table([["", "PyTorch: outermost first", "ggml: innermost first"], *rows])
        if not _is_pattern(request) and (found := pattern_of(request)) is not None:
            pattern, sizes = found
            shown = [f"{name} = {render(size, self.order)}" for name, size in sizes.items() if str(size) != name]
            lines += ["", f"as einops: {pattern}" + (f"   with {', '.join(shown)}" if shown else "")]
        return lines

    def blocks(self, pieces: Pieces, layout: Layout) -> str:
        return " ".join(f"[{' '.join(pieces.of(axis))}]" for axis in layout.axes if axis)

    def picture(self) -> list[str]:
        rows: list[list[str]] = []
        shown = [node for node in self.nodes if node.is_copy]
        shown += [self.rewrite.result] * (not self.rewrite.result.is_contiguous)
        for number, node in enumerate(shown, 1):
            view = node.sources[0] if node.op == "cont" and not node.sources[0].is_leaf else node
            before = view.sources[0] if view.op != "view" else view
            call = f"ggml_{view.op}" + (f"{view.args[0]}" if view.op == "permute" else "")
            pictures = ["", ""]
            if self.pieces and node.traits.is_one_pass:
                pictures = [" ".join(self.pieces.of(self.layouts[end].factors)) for end in (before, node)]
            elif self.pieces:
                pictures = [self.blocks(self.pieces, self.layouts[end]) for end in (before, node)]
            ne = f"ne = [{self.sizes(before.ne[: max(used_dims(before.ne), used_dims(node.ne))])}]"
            rows.append([f"copy {number}" if node.is_copy else "view", pictures[0], ne, call])
            rows.append(["", pictures[1], self.effect(node)])
        return table(rows) if rows else []

    def effect(self, node: Node) -> str:
        if not node.is_copy:
            return "no copy: the consumer must accept strides"
        text = effect_of(node, self.rewrite.options.target.name).removeprefix("copy: ")
        return text + (f"; {amount(node.dtype.byte_count(node.count))}" if isinstance(node.count, int) else "")


def warnings_for(rewrite: Rewrite) -> Iterator[str]:
    result = rewrite.result
    yield from dict.fromkeys(f"warning: {hazard}" for node in in_order([result]) for hazard in hazards(node))
    if not result.is_contiguous and result.nb[0] != 1:
        yield "warning: the view's rows are strided, which ggml_mul_mat and most other ops do not take"


def _shortcut_text(shortcut: Shortcut) -> str:
    copies = count_of(shortcut.rewrite.copies, "copy", "copies")
    return f"Where {' = '.join(shortcut.ones)} = 1, the code takes a shortcut with {copies}."


def _is_pattern(request: Request) -> bool:
    return "->" in request.text and not any(quote in request.text for quote in "'\"")


def _convention(rewrite: Rewrite) -> list[str]:
    """Why ggml_permute's arguments are not PyTorch's, where one ggml_permute would do."""
    shape, found = rewrite.request.shape, []
    for move in rewrite.request.moves:
        if isinstance(move, Permute) and list(move.axes) != sorted(move.axes):
            found.append((len(shape), move.axes))
        shape = shape_after(move, shape)
    rule = [
        "PyTorch counts axes from the outside, and lists for each new axis where it comes from.",
        "ggml counts dims from the inside, and lists for each old dim where it goes.",
    ]
    if len(found) != 1 or found[0][0] > GGML_DIMS:
        return rule if found else []
    rank, axes = found[0]
    arguments = permute_arguments(axes)
    listed, padded = ", ".join(map(str, arguments)), (*axes, *range(rank, GGML_DIMS))
    moves = ", ".join(f"dim {dim} goes to {place}" for dim, place in enumerate(arguments) if dim != place)
    luck = "The numbers agree here only by luck." if padded == arguments else "PyTorch's numbers would be wrong here."
    lines = [f"permute{axes} in PyTorch is ggml_permute(ctx, x, {listed}): {moves}.", *rule, luck]
    if any(node.op == "permute" and node.args[0] != arguments for node in in_order([rewrite.result])):
        lines.append("The plan does the same with other arguments, as it first regroups the axes for a faster copy.")
    return lines


def findings(rewrite: Rewrite) -> list[list[str]]:
    """The verdict, the picture and the shapes, for a plan that is one of several."""
    explainer = _Explainer(rewrite)
    return [[explainer.verdict()], explainer.picture(), explainer.orders()]


def explain(rewrite: Rewrite, name: str, proof: str, passed: Sequence[str] = ()) -> str:
    """`proof` says whether and how the calls were compared with NumPy."""
    explainer, request = _Explainer(rewrite), rewrite.request
    title = comment_lines(request.text)
    if len(title) == 1 and len(title[0]) < _WIDTH // 2:
        head = table([[title[0], explainer.merging()], [explainer.verdict(), proof]])
    else:
        head = [*title, "", explainer.verdict(), proof, *filter(None, [explainer.merging()])]
    sections = [
        head,
        explainer.picture(),
        [_CONCAT_HINT] if concat_would_pay(rewrite) else [],
        explainer.orders(),
        _convention(rewrite),
        [*(f"note: {line}" for note in request.notes for line in comment_lines(note)), *warnings_for(rewrite)],
        [_shortcut_text(shortcut) for shortcut in shortcuts(rewrite)],
        [to_c(function_of(rewrite, name, passed))],
    ]
    return "\n\n".join("\n".join(section) for section in sections if section)
