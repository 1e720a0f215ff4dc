"""All that is known of a function before it is printed: its calls, its names and its remarks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ggml_nd.calls import concat_copies
from ggml_nd.calls.call_list import CallList
from ggml_nd.calls.marks import WHOLE_NUMBERS, WHOLE_NUMBERS_DEMAND
from ggml_nd.calls.node import Node
from ggml_nd.codegen.axis_names import copy_comments
from ggml_nd.codegen.prelude import Parameter
from ggml_nd.planner.rewrite import Rewrite
from ggml_nd.planner.shortcuts import shortcuts
from ggml_nd.shapes.moves import Slice
from ggml_nd.shapes.size import Size

DEFAULT_NAME = "rearrange"


@dataclass(frozen=True)
class FunctionSpec:
    program: CallList
    name: str
    title: str = ""
    input_names: Sequence[str] = ("x",)
    comments: Mapping[Node, str] = field(default_factory=dict)
    labels: Mapping[Size, str] = field(default_factory=dict)
    guards_cuda: bool = False  # whether an input may be a view that CUDA's tiled copy would misread
    alignment: int = 1  # an input whose offset is no multiple of this many bytes is copied first
    reserved: Sequence[str] = ()  # names that its variables must not take
    # Cheaper calls, for when these sizes are all 1.
    shortcuts: Mapping[tuple[str, ...], CallList] = field(default_factory=dict)
    parameters: Sequence[Parameter] | None = None  # the size parameters, if the user listed them
    otherwise: FunctionSpec | None = None  # the function for when the flag among those parameters is false
    finite_inputs: frozenset[int] = frozenset()  # the places of the inputs that must hold no NaN or infinity

    @property
    def demands(self) -> list[str]:
        """Sentences that say what the caller has to test, since a graph cannot raise an error."""
        names = " and ".join(self.input_names[place] for place in sorted(self.finite_inputs))
        is_marked = any(node.mark == WHOLE_NUMBERS for node in self.program.nodes)
        return [f"{names} must hold no NaN or infinity"] * bool(names) + [WHOLE_NUMBERS_DEMAND] * is_marked


def _real_program(rewrite: Rewrite, comments: dict[Node, str]) -> CallList:
    """The calls as ggml gets them, with copies by ggml_concat spelled out.

    It adds each copy's comment to `comments`.
    """
    (result,) = rewrite.program.outputs
    real = concat_copies.real_calls([result])
    comments.update({real[node]: text for node, text in copy_comments(rewrite.request, result).items()})
    return replace(rewrite.program, outputs=(real[result],))


def function_of(rewrite: Rewrite, name: str, passed: Sequence[str] = ()) -> FunctionSpec:
    request = rewrite.request
    title = [request.text, *request.notes]
    if rewrite.dtype.quantized:
        title.append(f"for {rewrite.dtype.name}, whose blocks stay whole")
    if not rewrite.result.is_contiguous:
        title.append("the result is a strided view")
    slices = [move for move in request.moves if isinstance(move, Slice)]
    labels = {size: label for move in slices for size, label in ((move.start, "start"), (move.count, "count"))}
    labels |= {size: label for label, size in request.named_sizes.items()}
    options = rewrite.options
    guards_cuda = options.target.misreads_slices and not (options.native or rewrite.dtype.quantized)
    comments: dict[Node, str] = {}
    program = replace(_real_program(rewrite, comments), passed=tuple(passed))
    special = {shortcut.ones: _real_program(shortcut.rewrite, comments) for shortcut in shortcuts(rewrite)}
    if any(concat_copies.is_empty_operand(node) for branch in (program, *special.values()) for node in branch.nodes):
        title.append(concat_copies.REASON)
    return FunctionSpec(program, name, "\n".join(title), ("x",), comments, labels, guards_cuda, shortcuts=special)
