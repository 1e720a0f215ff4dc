"""The explanation of calls that compute: what each is for, what it does, and what it costs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ggml_nd.calls.arguments import spell, used_dims
from ggml_nd.calls.call_list import CallList
from ggml_nd.calls.hazards import hazards
from ggml_nd.calls.multiply_adds import multiply_adds_each
from ggml_nd.calls.node import Node
from ggml_nd.shapes.conditions import Assumptions
from ggml_nd.shapes.orders import GGML_DIMS
from ggml_nd.shapes.size import Atom, Shape, Size, render
from ggml_nd.tools.explain.copy_kernels import kernel_text
from ggml_nd.tools.prose import amount, count_of, table

# What each op does, in words, or a function of the node and the target that gives them.
_EFFECTS: dict[str, str | Callable[[Node, str], str]] = {
    **{"add": "adds", "sub": "subtracts", "mul": "multiplies", "div": "divides", "neg": "negates"},
    **{"sqr": "squares", "sqrt": "takes square roots", "abs": "drops the signs", "sgn": "keeps only the signs"},
    "scale": "multiplies by a number",
    "scale_bias": "multiplies by one number and adds another",
    "step": "gives 1 above zero and else 0, as ggml has no comparisons",
    "clamp": "limits to a range",
    "dup": "copies, as ggml_clamp overwrites its input through ggml 0.21",
    "fill": "fills with one number",
    "repeat": "copy: repeats, on one thread",
    "nd_permute": "copy: one tiled pass; a GPU graph falls back to the CPU",
    "concat": "joins two tensors",
    "pad_ext": "pads with zeros",
    "roll": "rolls",
    "sum_rows": "sums each row",
    "mean": "averages each row",
    "cumsum": "sums along each row",
    "soft_max": "softmax of each row",
    "soft_max_ext": "softmax of each row, with its scale and mask",
    "norm": "gives each row mean 0 and variance 1",
    "rms_norm": "divides each row by its root mean square",
    "l2_norm": "divides each row by its length",
    "mul_mat": "multiplies matrices",
    "im2col": "copies each window into a row",
    "conv_2d_direct": "convolves",
    "conv_2d_dw_direct": "convolves each channel by itself",
    **dict.fromkeys(("conv_3d_direct", "nd_conv"), "convolves"),
    "nd_group_norm": "gives each group of channels mean 0 and variance 1",
    "interpolate": "resizes",
    **dict.fromkeys(("flash_attn_ext", "nd_attention"), "attends, and stores no scores"),
    "cont": lambda node, target: f"copy: {kernel_text(node, target)}",
    "arange": lambda node, _: "makes one element, to be filled" if node.count == 1 else "counts from 0",
    "cast": lambda node, _: f"converts to {node.dtype.name}",
    "pool_2d": lambda node, _: f"{'takes the largest of' if 'MAX' in str(node.args[0]) else 'averages'} each window",
    "get_rows": lambda node, _: (
        "picks single elements by index: slow" if node.sources[0].ne[0] == 1 else "picks rows by index"
    ),
}


def effect_of(node: Node, target: str) -> str:
    effect = _EFFECTS.get(node.op, f"{node.op} of each element")
    return effect if isinstance(effect, str) else effect(node, target)


def working_calls(program: CallList) -> list[Node]:
    return [node for node in program.nodes if node.is_computed and node.op != "choose"]


def verdict(program: CallList) -> str:
    calls = working_calls(program)
    if not calls:
        return "0 copies: no data moves"
    copies = count_of(sum(node.is_copy for node in calls), "copy", "copies")
    return f"{count_of(len(calls), 'call')} with work to do, {copies} among them; reshapes and views are free"


def warnings_of(program: CallList) -> list[str]:
    """Without the faults of single chips, which nearly every product would meet."""
    found = (hazard for node in program.nodes for hazard in hazards(node) if not hazard.devices)
    return list(dict.fromkeys(f"warning: {hazard}" for hazard in found))


class _Teller:
    def __init__(self, program: CallList, target: str) -> None:
        self.target = target
        self.order: dict[Atom, str] = {name: name for name in program.names}
        self.plain = Assumptions()  # the code also serves empty tensors, which would only clutter these sizes
        for size in (size for shape in program.shapes for size in shape if size != 0):
            self.plain.at_most(1, size)

    def sizes(self, sizes: Sequence[Size]) -> str:
        return ", ".join(render(self.plain.simplify(size), self.order) for size in sizes)

    def effect(self, node: Node) -> str:
        return effect_of(node, self.target)

    def cost(self, node: Node) -> str:
        count, each = node.count, multiply_adds_each(node)
        texts = [amount(node.dtype.byte_count(count))] if isinstance(count, int) else []
        if each != 0 and isinstance(count, int) and isinstance(each, int):
            texts.append(f"{count * each:,} multiply-adds")
        elif each != 0:
            texts.append(f"{self.sizes([each])} multiply-adds for each element")
        return "".join(f"; {text}" for text in texts)

    def row(self, node: Node) -> list[str]:
        ne = f"ne = [{self.sizes(node.ne[: used_dims(node.ne)])}]"
        return [f"    {spell(node)[0]}", ne, self.effect(node) + self.cost(node)]


def picture(program: CallList, purposes: Mapping[Node, str], target: str) -> list[str]:
    """The calls under the Python that each is for, in the order of `purposes`."""
    working, teller, lines, last = set(working_calls(program)), _Teller(program, target), list[str](), ""
    calls = [node for node in purposes if node in working]
    for node, line in zip(calls, table([teller.row(node) for node in calls]) if calls else []):
        lines += [line] if purposes[node] == last else [f"for {purposes[node]}", line]
        last = purposes[node]
    return [*lines, "Each call writes as many elements as its ne holds."] if lines else []


def tensors_of(program: CallList, names: Sequence[str], out_shapes: Sequence[Shape]) -> list[list[str]]:
    """For each input and result: its name, type, shape and ne."""
    teller, count, rows = _Teller(program, ""), len(out_shapes), []
    labels = [*names, *(f"out[{index}]" if count > 1 else "result" for index in range(count))]
    for label, shape, node in zip(labels, (*program.shapes, *out_shapes), (*program.inputs, *program.outputs)):
        ne = node.ne[: max(used_dims(node.ne), min(len(shape), GGML_DIMS))]
        rows.append([label, node.dtype.name, f"({teller.sizes(shape)})", f"ne = [{teller.sizes(ne)}]"])
    return rows
