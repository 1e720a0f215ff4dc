"""The text files of a saved port."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from string import Template

from ggml_nd.emit.model import code
from ggml_nd.emit.model.code import INDENT, TENSOR, mentions, quoted
from ggml_nd.emit.model.functions import HELPERS, Description, Functions, shapes_text
from ggml_nd.emit.model.structs import Struct
from ggml_nd.emit.model.weights import Weights, joined
from ggml_nd.emit.names import comment_lines
from ggml_nd.graph.model import Model
from ggml_nd.graph.node import EXACT

FORMAT_VERSION = 1


def counts_in_floats(model: Model) -> bool:
    return any(node.note == EXACT for x in model.root.walk() for node in x.routine.nodes)


def _template(file: str) -> str:
    return (Path(__file__).with_name("templates") / file).read_text(encoding="utf-8")


def _source(p: Functions) -> str:
    name, (binders, aliases) = p.name, p.bindings()
    fits = code.function(f"bool {name}_fits", p.given, p.sizes.test())
    building = [*p.texts, fits, code.function(f"void {name}_build", p.build_parameters, p.build)]
    instances = list(p.model.root.walk())
    paths = [*(x.path for x in instances), *p.weights.names.values()]
    paths += [joined(x.path, field) for (x, _), field in p.weights.fields.items()]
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
    _, *pieces = re.split(r"^// PART (\w+)\n", Template(_template("helpers.c")).substitute(values), flags=re.M)
    parts = {part: text.rstrip() + "\n" for part, text in zip(pieces[::2], pieces[1::2])}
    for texts, helpers in ((building, HELPERS[:2]), (binders, HELPERS[2:])):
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


def _inputs(p: Functions) -> list[str]:
    ports = p.model.root.routine.inputs
    return [f"{name}: {port.node.dtype.name} {shape}" for (name, shape), port in zip(p.about.inputs, ports)]


def _header(p: Functions) -> str:
    about, routine = p.about, p.model.root.routine
    where = {"any": "the CPU, CUDA, Metal and Vulkan"}.get(about.target, f"the target {about.target} only")
    title = [f"{about.kind or about.name} on ggml, for {where}. Printed by ggml-nd."]
    title += ["Shapes are in PyTorch's order. Above four axes, the outer ones are merged in ne[3]."]
    title += ["Call ggml_nd_accelerate_inexact(graph) before you allocate the graph, as main.c does."] * about.is_native
    if counts_in_floats(p.model):
        title.append("It computes on whole numbers in f32, which rounds those above 2^24.")
    title += [f"  inputs[{place}]  {text}" for place, text in enumerate(_inputs(p))]
    title += [
        f"  outputs[{place}] {port.node.dtype.name} {shapes_text([port], p.plain)}"
        for place, port in enumerate(routine.outputs)
    ]
    return Template(_template("model.h")).substitute(
        title="\n".join(
            piece for text in title for line in comment_lines(text) for piece in code.wrapped(f"// {line}")
        ),
        name=p.name,
        NAME=p.name.upper(),
        input_count=len(routine.inputs),
        output_count=len(routine.outputs),
        graph_size=_graph_size(p),
        structs="\n".join(_struct(p, struct) for struct in p.structs.ordered),
        fits="\n".join(code.wrapped(f"bool {p.name}_fits({', '.join(p.given)})")),
        build="\n".join(code.wrapped(f"void {p.name}_build({', '.join(p.build_parameters)})")),
    )


def _graph_size(p: Functions) -> int:
    """Each call, as if each operand were reshaped, and room for the inputs' copies and for the leaves."""
    steps = (step for variant in p.variants for block in variant.blocks for step in block.steps)
    texts = (part for step in steps for s in step.values() for part in s.parts)
    count = sum(part.count("ggml_") if isinstance(part, str) else hasattr(part, "variable") for part in texts)
    routine = p.model.root.routine
    return (count + len(p.model.weights) + 4 * len(routine.inputs) + len(routine.outputs)) // 256 * 256 + 256


def _main(p: Functions) -> str:
    cases = []
    for place, shape in enumerate(p.shapes):
        sizes = "".join(f"shape[{axis}] = {p.sizes.spelled(size)}, " for axis, size in enumerate(shape))
        cases.append(f"{INDENT}case {place}: return {sizes}{len(shape)};")
    body = p.sizes.before(["switch (which) {", *cases, "}", "return 0;"])
    names = p.sizes.parameters
    reading = [f"int32_t sizes[{len(names)}];"] * bool(names)
    for place, name in enumerate(names):
        tensor = f'ggml_get_tensor(given.tensors, "size.{name}")'
        reading += [
            f"if (!{tensor} || {tensor}->type != GGML_TYPE_I32 || ggml_nelements({tensor}) != 1) {{",
            f'{INDENT}FAIL("%s needs the tensor size.{name}, with one i32", argv[2]);',
            "}",
            f"ggml_backend_tensor_get({tensor}, &sizes[{place}], 0, sizeof(int32_t));",
        ]
    is_native = p.about.is_native
    return Template(_template("main.c")).substitute(
        name=p.name,
        NAME=p.name.upper(),
        version=FORMAT_VERSION,
        includes='#include "ggml_nd.h"\n' * is_native,
        accelerate=f"{INDENT}ggml_nd_accelerate_inexact(graph);\n" * is_native,
        is_foreign="backend != cpu || " * is_native,
        true_shape=code.function("static int true_shape", [*p.given, "int which", "int64_t shape[]"], body),
        read_sizes="".join(f"{piece}\n" for line in reading for piece in code.wrapped(INDENT + line)),
        sizes="".join(f", sizes[{place}]" for place in range(len(names))),
        inputs=" \\\n    ".join(
            quoted(text + ";" * (at < len(p.about.inputs) - 1) + " ") for at, text in enumerate(_inputs(p))
        )
        or '""',
        most_rank=max(8, *map(len, p.shapes)),
        tolerance=p.about.tolerance,
    )


def port_files(model: Model, weights: Weights, about: Description) -> Mapping[str, str]:
    printer, name = Functions(model, weights, about), about.name
    cmake = Template(_template("CMakeLists.txt")).substitute(name=name)
    return {
        f"{name}.h": _header(printer),
        f"{name}.c": _source(printer),
        "main.c": _main(printer),
        "CMakeLists.txt": cmake,
    }
