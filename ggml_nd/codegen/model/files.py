"""The text files of a saved port."""

from __future__ import annotations

import hashlib
import re

from ggml_nd.calls.marks import MARKS, WHOLE_NUMBERS, WHOLE_NUMBERS_DEMAND, Mark
from ggml_nd.calls.model import Model
from ggml_nd.calls.node import in_order
from ggml_nd.codegen.model import code
from ggml_nd.codegen.model.code import INDENT, TENSOR, filled, mentions, quoted
from ggml_nd.codegen.model.functions import BINDING_HELPERS, BUILDING_HELPERS, Description, Functions, shapes_text
from ggml_nd.codegen.model.main_program import Tolerances, main_program
from ggml_nd.codegen.model.structs import Struct
from ggml_nd.codegen.model.weights import CHANGED, Weights, joined
from ggml_nd.codegen.names import comment_lines

FORMAT_VERSION = 1
_ERROR = "char error[256]"


def _mark_function(mark: Mark) -> str:
    parameters = [*["struct ggml_context * ctx"] * mark.takes_context, f"{TENSOR} cur"]
    body = [*(statement.format(x="cur") for statement in mark.statements), "return cur;"]
    return code.function(f"static {TENSOR} {mark.name}", parameters, body, mark.reason)


def _source(p: Functions) -> str:
    name, (binders, aliases) = p.name, p.bindings()
    passed = ", ".join(["inputs", *p.sizes.parameters])
    building = [
        *p.texts,
        code.function(f"bool {name}_check", [*p.given, _ERROR], p.sizes.test()),
        code.function(f"bool {name}_fits", p.given, [f"{_ERROR};", f"return {name}_check({passed}, error);"]),
        code.function(f"void {name}_build", p.build_parameters, p.build),
    ]
    instances = list(p.model.root.walk())
    paths = [*(x.path for x in instances), *p.weights.names.values()]
    paths += [joined(x.path, field) + CHANGED for (x, _), field in p.weights.fields.items()]
    values = {
        "name": name,
        "path_bytes": max(len(path.encode()) for path in paths) // 64 * 64 + 128,
        "path": "untied(b.path)" if aliases else "b.path",
        "aliases": "\n".join(
            line
            for pair in aliases.items()
            for line in code.wrapped(f"{2 * INDENT}{{ {', '.join(map(quoted, pair))} }},")
        ),
    }
    _, *pieces = re.split(r"^// PART (\w+)\n", filled("helpers.c", values), flags=re.M)
    parts = {part: text.rstrip() + "\n" for part, text in zip(pieces[::2], pieces[1::2])}
    parts |= {mark.name: _mark_function(mark) for mark in MARKS}
    for texts, helpers in ((building, BUILDING_HELPERS), (binders, BINDING_HELPERS)):
        for part in reversed(helpers):
            texts[:0] = [parts[part]] * any(mentions(text, part) for text in texts)
    text = "\n".join([*building, "//\n// weights\n//\n", *binders])
    headers = ["math.h"] * any(mentions(text, word) for word in ("sqrt", "pow", "INFINITY", "NAN")) + [
        "stdio.h",
        "string.h",
    ]
    own = f'#include "{name}.h"\n' + '#include "ggml_nd.h"\n' * ("ggml_nd_" in text and p.about.is_native)
    return "\n".join([own, "".join(f"#include <{header}>\n" for header in headers), text])


def _struct(p: Functions, struct: Struct) -> str:
    members = [(setting.c_type, setting.name, "") for setting in struct.settings]
    for tensor in struct.tensors.values():
        members.append((TENSOR, tensor.name, " // or NULL" * (len(tensor.weights) < len(struct.instances))))
    for child in struct.children.values():
        count = "" if child.label.first is None else f"[{max(map(len, child.items.values()))}]"
        members.append((p.c_type(child.struct), child.name + count, ""))
    members.append(("char", "name[64]" if struct.name else "error[256]", ""))
    lines: list[str] = []
    for at, (c_type, name, remark) in enumerate(members):
        if at and members[at - 1][0] == c_type != TENSOR and len(lines[-1]) + len(name) < 100:
            lines[-1] = f"{lines[-1][:-1]}, {name};"
        else:
            lines.append(f"{INDENT}{c_type} {name};{remark}")
    return "\n".join([f"{p.c_type(struct)} {{", *lines, "};\n"])


def _demand(p: Functions, place: int) -> str:
    """What the caller has to test of an input's values."""
    if ends := p.input_range(place):
        return f", from {ends[0]} to {ends[1]}"
    return ", without NaN or infinity" * (place in p.model.finite_inputs)


def _header(p: Functions, identity: str) -> str:
    about, routine = p.about, p.model.root.routine
    where = {"any": "the CPU, CUDA, Metal and Vulkan"}.get(about.target, f"the target {about.target} only")
    title = [f"{about.kind or about.name} on ggml, for {where}. Printed by ggml-nd."]
    title += ["Shapes are in PyTorch's order. Above four axes, the outer ones are merged in ne[3]."]
    title += ["Call ggml_nd_accelerate_inexact(graph) before you allocate the graph, as main.c does."] * about.is_native
    if any(node.op == "mark" and node.args == (WHOLE_NUMBERS,) for node in in_order(p.model.outputs)):
        title.append(f"As main.c tests, {WHOLE_NUMBERS_DEMAND}.")
    title += [f"  inputs[{place}]  {text}{_demand(p, place)}" for place, text in enumerate(p.input_texts)]
    title += [
        f"  outputs[{place}] {port.node.dtype.name} {shapes_text([port], p.plain)}"
        for place, port in enumerate(routine.outputs)
    ]
    values = {
        "title": "\n".join(
            piece for text in title for line in comment_lines(text) for piece in code.wrapped(f"// {line}")
        ),
        "name": p.name,
        "NAME": p.name.upper(),
        "id": identity,
        "input_count": len(routine.inputs),
        "output_count": len(routine.outputs),
        "graph_size": _graph_size(p),
        "structs": "\n".join(_struct(p, struct) for struct in p.structs.ordered),
        "fits": "\n".join(code.wrapped(f"bool {p.name}_fits({', '.join(p.given)})")),
        "check": "\n".join(code.wrapped(f"bool {p.name}_check({', '.join([*p.given, _ERROR])})")),
        "build": "\n".join(code.wrapped(f"void {p.name}_build({', '.join(p.build_parameters)})")),
    }
    return filled("model.h", values)


def _graph_size(p: Functions) -> int:
    """Each call, as if each operand were reshaped, and room for the inputs' copies and for the leaves."""
    steps = (step for variant in p.variants for block in variant.blocks for step in block.steps)
    texts = (part for step in steps for s in step.values() for part in s.parts)
    count = sum(part.count("ggml_") if isinstance(part, str) else hasattr(part, "variable") for part in texts)
    count += sum(node.op == "mark" and node.args[0].takes_context for node in in_order(p.model.outputs))
    routine = p.model.root.routine
    return (count + len(p.model.weights) + 4 * len(routine.inputs) + len(routine.outputs)) // 256 * 256 + 256


class PortFiles:
    def __init__(self, model: Model, weights: Weights, about: Description) -> None:
        printer = self._printer = Functions(model, weights, about)
        self.conditions, self._source = printer.sizes.conditions, _source(printer)  # those of NAME_fits
        # It is the same for every type of weights, and for every checkpoint that gives the same C.
        self.identity = hashlib.sha256((_header(printer, "") + self._source).encode()).hexdigest()[:16]

    def texts(self, tolerances: Tolerances) -> dict[str, str]:
        name = self._printer.name
        return {
            f"{name}.h": _header(self._printer, self.identity),
            f"{name}.c": self._source,
            "main.c": main_program(self._printer, tolerances, FORMAT_VERSION),
            "CMakeLists.txt": filled("CMakeLists.txt", {"name": name}),
        }
