"""The text files of a saved port."""

from __future__ import annotations

import hashlib
from dataclasses import replace

from ggml_nd.calls.marks import WHOLE_NUMBERS, WHOLE_NUMBERS_DEMAND
from ggml_nd.calls.model import Model
from ggml_nd.calls.node import in_order
from ggml_nd.codegen.model.functions import Description, Functions, shapes_text
from ggml_nd.codegen.model.helper_functions import BINDING, BUILDING, CHECKING, plumbing_texts
from ggml_nd.codegen.model.main_program import Tolerances, main_program
from ggml_nd.codegen.model.structs import Struct
from ggml_nd.codegen.model.template_files import PRINTER, filled
from ggml_nd.codegen.model.weights import CHANGED, Weights, joined
from ggml_nd.codegen.names import comment_lines
from ggml_nd.codegen.printer import INDENT, width_of
from ggml_nd.codegen.tree import (
    TENSOR,
    Comment,
    Declaration,
    Declarator,
    StructDefinition,
    declared,
    functions_in,
    quoted,
    walk,
)
from ggml_nd.codegen.workarounds import CUDA_REMARK, copied_for_cuda, is_misread_by_cuda
from ggml_nd.shapes.expressions import Initializer, Name, Token

FORMAT_VERSION = 1
_STRUCT_WIDTH = 100
_FROM_MATH_H = {"sqrt", "pow", Token("INFINITY"), Token("NAN")}


def _source(p: Functions) -> str:
    building, (binding, aliases) = [*p.definitions, *p.public_functions()], p.bindings()
    paths = [*(x.path for x in p.model.root.walk()), *p.weights.names.values()]
    paths += [joined(x.path, field) + CHANGED for (x, _), field in p.weights.fields.items()]
    values = {
        "name": p.name,
        "path_bytes": max(len(path.encode()) for path in paths) // 64 * 64 + 128,
        "path": "untied(b.path)" if aliases else "b.path",
        "aliases": PRINTER.rows((Initializer(tuple(map(quoted, pair))) for pair in aliases.items()), 2 * INDENT),
        "is_misread": is_misread_by_cuda(Name("x")).text(),
        "cuda_remark": CUDA_REMARK,
        "careful_copy": copied_for_cuda(Name("x")).text(),
    }
    functions = functions_in([*building, *binding])
    constants = (node for node in walk([*building, *binding]) if isinstance(node, Token))
    headers = [*["math.h"] * (not _FROM_MATH_H.isdisjoint([*functions, *constants])), "stdio.h", "string.h"]
    needs_kernels = any(name.startswith("ggml_nd_") for name in functions)
    for_binding = [*functions, *["binder"] * (len(binding) > 1), *["untied"] * bool(aliases)]
    return "\n".join(
        [
            f'#include "{p.name}.h"\n' + '#include "ggml_nd.h"\n' * needs_kernels,
            "".join(f"#include <{header}>\n" for header in headers),
            *plumbing_texts(BUILDING, functions, values),
            *p.helpers.texts(),
            *["//\n// modules\n//\n"] * bool(p.definitions),
            *(PRINTER.text([function]) for function in p.definitions),
            "//\n// the model\n//\n",
            *plumbing_texts(CHECKING, functions, values),
            *(PRINTER.text([function]) for function in p.public_functions()),
            "//\n// weights\n//\n",
            *plumbing_texts(BINDING, for_binding, values),
            *(PRINTER.text([function]) for function in binding),
        ]
    )


def _struct(p: Functions, struct: Struct) -> StructDefinition:
    """Neighbouring members of one type share a line, except tensors, which may each have a remark."""
    members = [declared(setting.c_type, setting.name) for setting in struct.settings]
    for tensor in struct.tensors.values():
        is_optional = len(tensor.weights) < len(struct.instances)
        members.append(Declaration(TENSOR, [Declarator(tensor.name)], "or NULL" * is_optional))
    for child in struct.children.values():
        length = None if child.label.first is None else max(map(len, child.items.values()))
        members.append(declared(p.c_type(child.struct), child.name, length=length))
    members.append(declared("char", "name", length=64) if struct.name else declared("char", "error", length=256))
    lines: list[Declaration] = []
    for member in members:
        is_alike = lines and lines[-1].c_type == member.c_type != TENSOR
        if is_alike and len(PRINTER.text(lines[-1:], INDENT)) + width_of(member.declarators[0]) <= _STRUCT_WIDTH:
            lines[-1].declarators += member.declarators
        else:
            lines.append(member)
    return StructDefinition(p.c_type(struct), lines)


def _demand(p: Functions, place: int) -> str:
    """The end of an input's line in the header, which says what the caller has to test of its values."""
    if ends := p.input_range(place):
        return f", from {ends[0]} to {ends[1]}"
    return ", without NaN or infinity" * (place in p.model.finite_inputs)


def _header(p: Functions, identity: str) -> str:
    about, routine = p.about, p.model.root.routine
    where = {"any": "the CPU, CUDA, Metal and Vulkan"}.get(about.target, f"the target {about.target} only")
    title = [f"{about.kind or about.name} on ggml, for {where}. Printed by ggml-nd."]
    title += ["Shapes are in PyTorch's order. Above four axes, the outer ones are merged in ne[3]."]
    title += ["Call ggml_nd_accelerate_inexact(graph) before you allocate the graph, as main.c does."] * about.is_native
    if any(node.mark == WHOLE_NUMBERS for node in in_order(p.model.outputs)):
        title.append(f"As main.c tests, {WHOLE_NUMBERS_DEMAND}.")
    title += [f"  inputs[{place}]  {text}{_demand(p, place)}" for place, text in enumerate(p.input_texts)]
    title += [
        f"  outputs[{place}] {name and f'{name}: '}{port.node.dtype.name} {shapes_text([port], p.plain)}"
        for place, (name, port) in enumerate(zip(about.output_names, routine.outputs))
    ]
    values = {
        "title": PRINTER.text(Comment(line) for text in title for line in comment_lines(text)).rstrip(),
        "name": p.name,
        "NAME": p.name.upper(),
        "id": identity,
        "input_count": len(routine.inputs),
        "output_count": len(routine.outputs),
        "graph_size": _graph_size(p),
        "structs": "\n".join(PRINTER.text([_struct(p, struct)]) for struct in p.structs.ordered),
        **{
            key: PRINTER.text([replace(x, body=None)])
            for key, x in zip(("check", "fits", "build"), p.public_functions())
        },
    }
    return filled("model.h", values)


def _graph_size(p: Functions) -> int:
    """An upper bound: each call, a reshape for each operand, the helpers' calls, the inputs' copies and the leaves."""
    steps = (step for variant in p.variants for block in variant.blocks for step in block.steps)
    statements = [statement for step in steps for statement in step.values()]
    count = sum(name.startswith("ggml_") for name in functions_in(statement.value for statement in statements))
    count += sum(len(statement.uses) for statement in statements)
    nodes = in_order(p.model.outputs)
    count += sum(node.mark.takes_context for node in nodes if node.mark)
    count += sum(node.traits.most_tensors for node in nodes if node.traits.is_helper)
    routine = p.model.root.routine
    return (count + len(p.model.weights) + 4 * len(routine.inputs) + len(routine.outputs)) // 256 * 256 + 256


class PortFiles:
    def __init__(self, model: Model, weights: Weights, about: Description) -> None:
        printer = self._printer = Functions(model, weights, about)
        # The conditions are those that NAME_fits tests.
        self.conditions, self._source = printer.sizes.conditions, _source(printer)
        # The identity is the same for every type of weights, and for every checkpoint that gives the same C.
        self.identity = hashlib.sha256((_header(printer, "") + self._source).encode()).hexdigest()[:16]

    def texts(self, tolerances: Tolerances) -> dict[str, str]:
        name = self._printer.name
        return {
            f"{name}.h": _header(self._printer, self.identity),
            f"{name}.c": self._source,
            "main.c": main_program(self._printer, tolerances, FORMAT_VERSION),
            "CMakeLists.txt": filled("CMakeLists.txt", {"name": name}),
        }
