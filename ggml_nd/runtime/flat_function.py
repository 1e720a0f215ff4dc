"""A graph as one C function, whose parameters do not depend on the target or the passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from ggml_nd.calls.model import Model
from ggml_nd.calls.node import CHECKED_INDEX, EXACT, Node, in_order
from ggml_nd.calls.targets import CPU
from ggml_nd.codegen.function_spec import FunctionSpec
from ggml_nd.compiler.ir.value import Source, Value
from ggml_nd.compiler.pipeline import lowered
from ggml_nd.planner.options import Options
from ggml_nd.runtime.runner import calls_of
from ggml_nd.runtime.workspace import wrapped_in

_MOST_SHOWN = 16


def _constants(model: Model, leaves: Sequence[Value], count: int) -> dict[Source, Node]:
    """The leaves other than the first `count`, in the order of their use."""
    sources = {node: weight.sources[weight.recipe] for node, weight in model.weights.items()}
    sources |= {port.node: x.source for port, x in list(zip(model.root.routine.inputs, leaves))[count:]}
    return {sources[node]: node for node in in_order(model.outputs) if node in sources}


def _described(source: Source, node: Node) -> str:
    text, array = f"{node.dtype.name} constant with ne = {list(node.ne)}", source.array
    if array is None or array.size > (_MOST_SHOWN if array.dtype.kind in "ib" else 1):
        return text
    return f"{text}, holding {array.item() if array.size == 1 else array.ravel().tolist()}"


def function_of(
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    options: Options,
    name: str,
    adjusted: Callable[[Model], Model] = lambda model: model,
) -> tuple[FunctionSpec, list[Source]]:
    """The function, and the constants that follow its inputs. `adjusted` has the last word on its calls."""
    leaves, shapes = [*inputs, *wrapped_in(outputs)], [x.shape for x in inputs]
    options = replace(options, folds_constants=False, is_flat=True)
    plain = lowered(leaves, outputs, replace(options, target=CPU, has_portable_copies=True, has_passes=False))
    model = adjusted(lowered(leaves, outputs, options))
    constants = _constants(plain, leaves, len(inputs)) | _constants(model, leaves, len(inputs))
    nodes = [*(port.node for port in model.root.routine.inputs[: len(inputs)]), *constants.values()]
    calls = calls_of(model, nodes, shapes)
    calls = replace(calls, names=tuple(dict.fromkeys([*calls_of(plain, [], shapes).names, *calls.names])))

    labels = [x.source.name or "x" for x in inputs] + [x.name or f"c{index}" for index, x in enumerate(constants)]
    title = [f"{label}: {node.dtype.name} {shape}" for label, node, shape in zip(labels, nodes, shapes)]
    title += [f"{label}: {_described(*pair)}" for label, pair in zip(labels[len(inputs) :], constants.items())]
    comments = {node: node.note for node in calls.nodes if node.note not in ("", CHECKED_INDEX, EXACT)}
    guards_cuda = options.target.misreads_slices and not options.native
    function = FunctionSpec(calls, name, "\n".join(title), labels, comments, guards_cuda=guards_cuda)
    finite = frozenset(nodes.index(model.root.routine.inputs[place].node) for place in model.finite_inputs)
    function = replace(function, alignment=options.target.view_alignment, finite_inputs=finite)
    return replace(function, title="\n".join([*title, *function.demands])), list(constants)
