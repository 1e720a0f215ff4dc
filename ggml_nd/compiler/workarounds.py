"""Adds marks against those faults of ggml that depend on a node's neighbours, which may lie in other modules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ggml_nd.calls import marks
from ggml_nd.calls.builders import call
from ggml_nd.calls.helpers import HELPERS, expanded
from ggml_nd.calls.marks import Mark
from ggml_nd.calls.model import Edit, Model, edited
from ggml_nd.calls.node import EXACT, Node, ggml_op
from ggml_nd.planner.options import Options
from ggml_nd.shapes.conditions import Assumptions


@dataclass(frozen=True)
class _Marking:
    mark: Mark

    def __call__(self, node: Node) -> Node:
        return call("mark", [node], self.mark)


def _may_be_alike(a: Node, b: Node) -> bool:
    return all(Assumptions().equal(m, n) for m, n in zip(a.ne, b.ne))


def _next_steps(node: Node, readers: Mapping[Node, Sequence[Node]]) -> Iterator[tuple[Node, list[Node]]]:
    """The nodes that may read this one directly, each with its other operands.

    A reshape that changes nothing is looked through, since printed code drops it.
    """
    for reader in readers[node]:
        if reader.op == "choose" or (reader.op == "reshape" and reader.ne == node.ne):
            yield from _next_steps(reader, readers)
        else:
            yield reader, [x for x in reader.sources if x is not node]


def _is_fused_wrongly(norm: Node, readers: Mapping[Node, Sequence[Node]], weights: Collection[Node]) -> bool:
    """Whether Metal would fuse this norm with the ops after it, and get the result wrong.

    It drops the bias of a fused scale_bias. Its fused ggml_norm also writes the result before it reads a factor or an
    addend, which the allocator may have put in the same place.
    """

    def may_be_overwritten(operands: Sequence[Node]) -> bool:
        return norm.op in ("norm", "safe_norm") and any(
            x.owner not in weights and _may_be_alike(x, norm) for x in operands
        )

    for step, factors in _next_steps(norm, readers):
        addends = [x for after, others in _next_steps(step, readers) if after.op == "add" for x in others]
        if step.op == "scale_bias" or (step.op == "mul" and may_be_overwritten([*factors, *addends])):
            return True
    return False


def _broadcasts_at_some_sizes(node: Node) -> bool:
    if not node.traits.may_be_in_place or len(node.sources) < 2:
        return False
    second = node.sources[1]
    is_view = second.op == "view" or second.ne != second.owner.ne  # printed code drops a reshape that changes nothing
    # Beside an operand of known size, the result has to grow before it broadcasts, and the allocator then plans anew.
    return second.ne != node.ne and not is_view and not second.is_known and _may_be_alike(second, node)


def with_workarounds(model: Model, options: Options) -> Model:
    target, nodes = options.target, model.nodes
    readers, edits = defaultdict[Node, list[Node]](list), defaultdict[Node, list[Edit]](list)
    for node in nodes:
        for source in node.sources:
            readers[source].append(node)
    for node in nodes:
        op = ggml_op(node)
        needs = {
            marks.F32_SUMS: target.sums_in_f16 and op in ("mul_mat", "mul_mat_id"),
            marks.UNFUSED: target.misfuses_norms
            and op in ("norm", "rms_norm", "safe_norm", "safe_rms_norm")
            and _is_fused_wrongly(node, readers, model.weights),
            # Only printed code needs these two. A run in Python allocates anew for each set of sizes, and tests whole
            # numbers itself.
            marks.BROADCASTING: options.is_printed and _broadcasts_at_some_sizes(node),
            marks.WHOLE_NUMBERS: options.is_printed and node.note == EXACT,
        }
        if wanted := [_Marking(mark) for mark, is_needed in needs.items() if is_needed]:
            edits[node] += wanted
    return edited(model, edits)


def with_helpers_expanded(model: Model, options: Options) -> Model:
    """A port keeps its helpers, to print each once. A run keeps those that wait for its sizes."""
    if options.is_outlined_for_print:
        return model
    helpers = (node for node in model.nodes if node.traits.is_helper)
    ready = (x for x in helpers if not HELPERS[x.op].needs_sizes or all(y.is_known for y in (x, *x.sources)))
    return edited(model, {node: [expanded] for node in ready})
