"""The text files of a saved port."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import replace

from ggml_nd.calls.arguments import OWN_PREFIX
from ggml_nd.calls.marks import WHOLE_NUMBERS, WHOLE_NUMBERS_DEMAND
from ggml_nd.calls.model import Instance
from ggml_nd.calls.recurrent_helpers import MOST_STEPS, TENSORS_PER_STEP
from ggml_nd.calls.state import RESET
from ggml_nd.codegen.model.description import Description
from ggml_nd.codegen.model.entries import EntryFunctions
from ggml_nd.codegen.model.functions import Functions, shapes_text
from ggml_nd.codegen.model.helper_functions import BINDING, BUILDING, CHECKING, plumbing_texts
from ggml_nd.codegen.model.main_program import Tolerances, main_program
from ggml_nd.codegen.model.runner_header import runner_header
from ggml_nd.codegen.model.state_struct import state_functions, state_struct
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
    FunctionDefinition,
    StructDefinition,
    declared,
    functions_in,
    quoted,
    walk,
)
from ggml_nd.codegen.workarounds import CUDA_REMARK, copied_for_cuda, is_misread_by_cuda
from ggml_nd.shapes.expressions import Initializer, Name, Token

FORMAT_VERSION = 2
_STRUCT_WIDTH = 100
_FROM_MATH_H = {"sqrt", "pow", Token("INFINITY"), Token("NAN")}


def _state_functions(p: Functions) -> list[FunctionDefinition]:
    return state_functions(p.name, p.about.state, p.about.narrowable) if p.about.state else []


def _source(p: Functions) -> str:
    public = [*_state_functions(p), *(function for entry in p.entries for function in entry.public_functions())]
    building, (binding, aliases) = [*p.definitions, *public], p.bindings()
    paths = [*(x.path for x in p.root.walk()), *p.weights.names.values()]
    paths += [joined(x.path, field) + CHANGED for (x, _), field in p.weights.fields.items()]
    values = {
        "name": p.name,
        "path_bytes": max(len(path.encode()) for path in paths) // 64 * 64 + 128,
        "path": "untied(b.path)" if aliases else "b.path",
        "aliases": PRINTER.rows((Initializer(tuple(map(quoted, pair))) for pair in aliases.items()), 2 * INDENT),
        "is_misread": is_misread_by_cuda(Name("x")).text(),
        "most_writes": max(entry.n_writes for entry in p.entries),
        "cuda_remark": CUDA_REMARK,
        "careful_copy": copied_for_cuda(Name("x")).text(),
    }
    functions = functions_in([*building, *binding])
    constants = (node for node in walk([*building, *binding]) if isinstance(node, Token))
    headers = [*["math.h"] * (not _FROM_MATH_H.isdisjoint([*functions, *constants])), "stdio.h", "string.h"]
    needs_kernels = any(name.startswith(OWN_PREFIX) for name in functions)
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
            *(PRINTER.text([function]) for function in public),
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


def _demand(entry: EntryFunctions, place: int) -> str:
    """The end of an input's line in the header, which says what the caller has to test of its values."""
    written = ", written in place" * (place in entry.about.transition.written)
    if ends := entry.input_range(place):
        return f", from {ends[0]} to {ends[1]}{written}"
    return ", without NaN or infinity" * (place in entry.about.finite_inputs) + written


def _interface(p: Functions, entry: EntryFunctions) -> list[str]:
    """A line for each of an entry's inputs and outputs."""
    ports = entry.about.model.root.routine.outputs[: entry.about.n_outputs]
    lines = [f"  inputs[{place}]  {text}{_demand(entry, place)}" for place, text in enumerate(entry.input_texts)]
    return lines + [
        f"  outputs[{place}] {name and f'{name}: '}{port.node.dtype.name} {shapes_text([port], p.plain)}"
        for place, (name, port) in enumerate(zip(entry.about.output_names, ports))
    ]


def _comment(texts: Iterable[str]) -> str:
    return PRINTER.text(Comment(line) for text in texts for line in comment_lines(text))


def _prototypes(functions: Iterable[FunctionDefinition]) -> list[str]:
    return [PRINTER.text([replace(function, body=None)]) for function in functions]


def _entry_text(p: Functions, entry: EntryFunctions) -> str:
    counts = {"N_INPUTS ": len(entry.about.inputs), "N_OUTPUTS": entry.about.n_outputs}
    macros = (f"#define {entry.prefix.upper()}_{name} {count}\n" for name, count in counts.items())
    return "".join(
        [_comment([entry.about.name, *_interface(p, entry)]), *macros, *_prototypes(entry.public_functions())]
    )


def _header(p: Functions, identity: str) -> str:
    about, first = p.about, p.entries[0]
    where = {"any": "the CPU, CUDA, Metal and Vulkan"}.get(about.target, f"the target {about.target} only")
    title = [f"{about.kind or about.name} on ggml, for {where}. Printed by ggml-nd."]
    title += ["Shapes are in PyTorch's order. Above four axes, the outer ones are merged in ne[3]."]
    title += [
        "Call ggml_nd_fuse(ctx, graph, &packs) before you allocate the graph, as the runner does."
    ] * about.is_native
    if any(node.mark == WHOLE_NUMBERS for node in p.nodes):
        title.append(f"As the runner tests, {WHOLE_NUMBERS_DEMAND}.")
    values: dict[str, object] = {
        "title": _comment([*title, *([] if about.state else _interface(p, first))]).rstrip(),
        "name": p.name,
        "NAME": p.name.upper(),
        "id": identity,
        "graph_size": max(x.fixed_size + x.n_loops * MOST_STEPS * TENSORS_PER_STEP for x in p.entries),
        "structs": "\n".join(PRINTER.text([_struct(p, struct)]) for struct in p.structs.ordered),
    }
    if about.state is None:
        values |= {"input_count": len(first.about.inputs), "output_count": first.about.n_outputs}
        check, fits, *building = _prototypes(first.public_functions())
        return filled("model.h", values | {"check": check, "fits": fits, "build": "\n".join(building)})
    has_start = any(entry.name == RESET for entry in about.entries)
    values |= zip(("init", "clear", "rewind"), _prototypes(_state_functions(p)))
    values |= {
        "state": PRINTER.text([state_struct(p.name, about.state)]),
        "state_size": len(about.state.tensors),
        "rewinds": str(not about.state.no_rewind).lower(),
        "after_clear": f" Then call the entry {RESET}, which writes the tensors' first values." * has_start,
        "entries": "\n".join(_entry_text(p, entry) for entry in p.entries),
    }
    return filled("entries.h", values)


def _graph_size(p: Functions, entry: EntryFunctions) -> int:
    """An upper bound: each call, a reshape for each operand, the helpers' calls, the inputs' copies and the leaves."""
    model, routine = entry.about.model, entry.about.model.root.routine
    steps, own = (step for variant in p.variants for block in variant.blocks for step in block.steps), model.inlined
    statements = [statement for step in steps for (instance, _), statement in step.items() if instance in own]
    count = sum(name.startswith("ggml_") for name in functions_in(statement.value for statement in statements))
    count += sum(len(statement.uses) for statement in statements)
    count += sum(node.mark.takes_context for node in model.nodes if node.mark)
    count += sum(node.traits.most_tensors for node in model.nodes if node.traits.is_helper)
    count += len(p.about.state.tensors) + 3 * len(routine.outputs) + entry.n_writes if p.about.state else 0
    return (count + len(model.weights) + 4 * len(routine.inputs) + len(routine.outputs)) // 256 * 256 + 256


class PortFiles:
    def __init__(self, about: Description, root: Instance, weights: Weights) -> None:
        printer = self._printer = Functions(about, root, weights)
        for entry in printer.entries:
            entry.fixed_size = _graph_size(printer, entry)
        # For each entry, the conditions that its _fits tests.
        self.conditions = {entry.about.name: entry.sizes.conditions for entry in printer.entries}
        self._source = _source(printer)
        # The identity is the same for every type of weights, and for every checkpoint that gives the same C.
        self.identity = hashlib.sha256((_header(printer, "") + self._source).encode()).hexdigest()[:16]

    def texts(self, tolerances: Tolerances) -> dict[str, str]:
        name = self._printer.name
        return {
            f"{name}.h": _header(self._printer, self.identity),
            f"{name}.c": self._source,
            f"{name}_runner.h": runner_header(self._printer, FORMAT_VERSION),
            "main.c": main_program(self._printer, tolerances),
            "CMakeLists.txt": filled("CMakeLists.txt", {"name": name}),
        }
