"""The text files of a saved port."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template

from ggml_nd.emit.model import code, numbers
from ggml_nd.emit.model.binding import Binding
from ggml_nd.emit.model.bodies import Body, Hints, Signature
from ggml_nd.emit.model.code import INDENT, TENSOR, mentions, quoted
from ggml_nd.emit.model.sizes import OpenSizes
from ggml_nd.emit.model.statements import CURRENT, input_name, input_role
from ggml_nd.emit.model.structs import Struct, Structs, snake_case
from ggml_nd.emit.model.variants import Variant, sample, variants_of
from ggml_nd.emit.model.weights import Weights, joined
from ggml_nd.emit.names import comment_lines, identifier, is_free_function_name, numbered
from ggml_nd.graph.model import Model, Port
from ggml_nd.shapes.conditions import Facts
from ggml_nd.shapes.size import Shape, Size, Symbolic, sole_atom, terms_of

FORMAT_VERSION = 1
_HELPERS = ("named", "dense", "binder", "child", "item", "root", "stored_name", "untied", "weight")
_RESERVED = {
    *_HELPERS,
    "ANY_TYPE",
    "inputs",
    "outputs",
    "model",
    "get",
    "user",
    "shape",
    "axes",
    "which",
    "b",
    "sqrt",
    "pow",
}
_RESERVED |= {"ctx", "m", "i", CURRENT, *(f"out_{place}" for place in range(256))}


@dataclass(frozen=True)
class Description:
    name: str
    kind: str
    target: str
    inputs: Sequence[tuple[str, Shape]]
    hints: Hints
    tolerance: float
    is_native: bool


def _template(file: str) -> str:
    return (Path(__file__).with_name("templates") / file).read_text(encoding="utf-8")


def _ports(ports: Sequence[Port], plain: Facts) -> str:
    def one(port: Port) -> str:
        own = list(range(len(port.order)))
        order = " channels last" if list(port.order) == [0, *own[2:], 1] else f" in the order {port.order}"
        return f"{tuple(map(plain.simplify, port.shape))}{order * (list(port.order) != own)}"

    return ", ".join([*map(one, ports[:2]), *["..."] * (len(ports) > 2)]) or "nothing"


def _ops_of(variant: Variant) -> list[str]:
    statements = [sample(step) for block in variant.blocks for step in block.steps]
    return [s.call.child.name if s.call else s.node.op for s in statements if s.call or (s.node and len(s.parts) > 1)]  # type: ignore[union-attr]


class _Printer:
    def __init__(self, model: Model, weights: Weights, about: Description) -> None:
        self._model, self._weights, self._about, self._name = model, weights, about, about.name
        self._structs = Structs(model.root, weights)
        self._variants = variants_of(model.root, self._structs)
        self._taken = _RESERVED | {
            about.name,
            *(f"{about.name}_{word}" for word in ("bind", "fits", "build", "get_tensor")),
        }
        # For comments: `h` again, where the lowering had spelled it `(h // 2) * 2`.
        named = (c for c in model.conditions if c.relation == "==" and not isinstance(c.right, int))
        pairs = (pair for c in named for pair in ((c.left, c.right), (c.right, c.left)))
        self._plain = Facts(
            rewrites=tuple(
                (a, b) for a, b in pairs if isinstance(sole_atom(b), str) and len(terms_of(a)) == 1 and not sole_atom(a)
            )
        )
        self._signatures = self._named_functions()
        self._functions = [self._function(variant) for variant in self._variants[:-1]]
        self._build = self._root()

    def _free(self, name: str) -> str:
        name = identifier(name, set())
        return numbered(name if is_free_function_name(name) and name not in _RESERVED else f"build_{name}", self._taken)

    def _named_functions(self) -> dict[Variant, Signature]:
        """An input is called what its first caller calls it."""
        kinds = {"bind", "fits", "build", "get_tensor"}
        for struct in self._structs.ordered[:-1]:
            struct.name = numbered(snake_case(struct.kind).removeprefix(f"{self._name}_") or "module", kinds)
        names = []
        for variant in self._variants[:-1]:  # named after a step that its class's other functions lack
            others = [other for other in self._variants if other.struct is variant.struct and other is not variant]
            marks = [op for op in _ops_of(variant) if others and not any(op in _ops_of(other) for other in others)]
            names.append(self._free("_".join([variant.struct.name, *marks[-1:]])))
        self._binders = {struct: self._free(f"bind_{struct.name}") for struct in self._structs.ordered[:-1]}
        inputs, found = {self._variants[-1]: [name for name, _ in self._about.inputs]}, {}
        for variant, name in zip(reversed(self._variants), ["", *reversed(names)]):
            taken = set(self._taken)
            found[variant] = own = Signature(name, [numbered(word, taken) for word in inputs[variant]], [])
            known = {input_name(place): word for place, word in enumerate(own.inputs)} | {CURRENT: "x"}
            for statement in (sample(step) for block in variant.blocks for step in block.steps):
                if statement.call:
                    words = [
                        known.get(v, v) if isinstance(v := use.variable, str) else v.name for use in statement.uses
                    ]
                    words = [input_role(statement.call.instance, at) or word for at, word in enumerate(words)]
                    inputs.setdefault(statement.call.function, ["x"] if len(words) == 1 else words)
        return found

    def _type(self, struct: Struct) -> str:
        return f"struct {self._name}_{struct.name}" if struct.name else f"struct {self._name}"

    def _function(self, variant: Variant) -> str:
        own, first = self._signatures[variant], variant.instances[0]
        body = Body(variant, self._signatures, self._about.hints, self._taken)
        body.fill()
        lines, count = body.lines(), variant.arity[1]
        parameters = ["struct ggml_context * ctx", f"const {self._type(variant.struct)} * m"]
        parameters += [*(f"{TENSOR} {name}" for name in own.inputs), *(f"int64_t {term.text}" for term in own.sizes)]
        parameters += [f"{TENSOR}* out_{place}" for place in range(count) if count > 1]
        taken, given = (_ports(ports, self._plain) for ports in (first.routine.inputs, first.routine.outputs))
        remark = f"{variant.struct.kind}: {taken} -> {given}"
        remark += f", as in {first.path}" * (len({x.routine for x in variant.instances}) > 1)
        return code.function(f"static {TENSOR if count == 1 else 'void'} {own.name}", parameters, lines, remark)

    def _root(self) -> list[str]:
        variant, routine = self._variants[-1], self._model.root.routine
        inputs = self._signatures[variant].inputs
        body = Body(variant, self._signatures, self._about.hints, self._taken)
        used: list[Size] = [
            value for hole in body.holes for value in hole.values.values() if isinstance(value, Symbolic)
        ]
        self._shapes = [*(shape for _, shape in self._about.inputs), *(port.shape for port in routine.outputs)]
        used += [size for shape in self._shapes for size in shape]
        self._sizes = OpenSizes(self._model, self._shapes[: len(inputs)], used, body.taken)
        body.fill(self._sizes.spelled)
        lines = body.lines()
        text = "\n".join(lines)
        read = [
            f"{TENSOR} {name} = dense(ctx, inputs[{at}]);" for at, name in enumerate(inputs) if mentions(text, name)
        ]
        fits = f"GGML_ASSERT({self._name}_fits({', '.join(['inputs', *self._sizes.parameters])}));"
        return [fits, *self._sizes.before([*read, "", *lines])]

    @property
    def _given(self) -> list[str]:
        return [f"{TENSOR} const inputs[]", *(f"int64_t {name}" for name in self._sizes.parameters)]

    @property
    def _build_parameters(self) -> list[str]:
        return ["struct ggml_context * ctx", f"const struct {self._name} * m", *self._given, f"{TENSOR} outputs[]"]

    def _bindings(self) -> tuple[list[str], dict[str, str]]:
        bindings, texts, name = dict[Struct, Binding](), [], self._name
        for struct in self._structs.ordered:
            own = Binding(
                struct, self._binders.get(struct, ""), bindings, self._weights, self._about.hints, self._taken
            )
            bindings[struct] = own
            if own.name:
                sizes = [f"{numbers.c_type_of(term.values)} {term.text}" for term in own.parameters]
                parameters = ["struct binder b", f"{self._type(struct)} * m", *sizes]
                texts.append(
                    code.function(f"static void {own.name}", parameters, ["stored_name(m->name, b.path);", *own.body])
                )
        start = ["memset(m, 0, sizeof(*m));", *['const struct binder b = { m, get, user, "" };'] * bool(own.body)]
        parameters = [f"struct {name} * m", f"{name}_get_tensor get", "void * user"]
        texts.append(code.function(f"bool {name}_bind", parameters, [*start, *own.body, "return !*m->error;"]))
        return texts, {old: new for binding in bindings.values() for old, new in binding.aliases.items()}

    def source(self) -> str:
        name, (binders, aliases) = self._name, self._bindings()
        fits = code.function(f"bool {name}_fits", self._given, self._sizes.test())
        building = [*self._functions, fits, code.function(f"void {name}_build", self._build_parameters, self._build)]
        instances = list(self._model.root.walk())
        paths = [*(x.path for x in instances), *self._weights.names.values()]
        paths += [joined(x.path, field) for (x, _), field in self._weights.fields.items()]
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
        for texts, helpers in ((building, _HELPERS[:2]), (binders, _HELPERS[2:])):
            for part in reversed(helpers):
                texts[:0] = [parts[part]] * any(mentions(text, part) for text in texts)
        text = "\n".join([*building, "//\n// weights\n//\n", *binders])
        headers = ["math.h"] * any(mentions(text, word) for word in ("sqrt", "pow", "INFINITY", "NAN")) + [
            "stdio.h",
            "string.h",
        ]
        own = f'#include "{name}.h"\n' + '#include "ggml_nd.h"\n' * ("ggml_nd_" in text and self._about.is_native)
        return "\n".join([own, "".join(f"#include <{header}>\n" for header in headers), text])

    def _struct(self, struct: Struct) -> str:
        members = [(setting.c_type, setting.name, "") for setting in struct.settings]
        for tensor in struct.tensors.values():
            members.append((TENSOR, tensor.name, " // or NULL" * (len(tensor.weights) < len(struct.instances))))
        for child in struct.children.values():
            count = "" if child.label.first is None else f"[{max(map(len, child.items.values()))}]"
            members.append((self._type(child.struct), child.name + count, ""))
        members.append(("char", "name[64]" if struct.name else "error[256]", ""))
        lines: list[str] = []
        for at, (c_type, name, remark) in enumerate(members):
            if at and members[at - 1][0] == c_type != TENSOR and len(lines[-1]) + len(name) < 100:
                lines[-1] = f"{lines[-1][:-1]}, {name};"
            else:
                lines.append(f"{INDENT}{c_type} {name};{remark}")
        return "\n".join([f"{self._type(struct)} {{", *lines, "};\n"])

    def _inputs(self) -> list[str]:
        ports = self._model.root.routine.inputs
        return [f"{name}: {port.node.dtype.name} {shape}" for (name, shape), port in zip(self._about.inputs, ports)]

    def header(self) -> str:
        about, routine = self._about, self._model.root.routine
        where = {"any": "the CPU, CUDA, Metal and Vulkan"}.get(about.target, f"the target {about.target} only")
        title = [f"{about.kind or about.name} on ggml, for {where}. Printed by ggml-nd."]
        title += ["Shapes are in PyTorch's order. Above four axes, the outer ones are merged in ne[3]."]
        title += [
            "Call ggml_nd_accelerate_inexact(graph) before you allocate the graph, as main.c does."
        ] * about.is_native
        title += [f"  inputs[{place}]  {text}" for place, text in enumerate(self._inputs())]
        title += [
            f"  outputs[{place}] {port.node.dtype.name} {_ports([port], self._plain)}"
            for place, port in enumerate(routine.outputs)
        ]
        return Template(_template("model.h")).substitute(
            title="\n".join(
                piece for text in title for line in comment_lines(text) for piece in code.wrapped(f"// {line}")
            ),
            name=self._name,
            NAME=self._name.upper(),
            input_count=len(routine.inputs),
            output_count=len(routine.outputs),
            graph_size=self._graph_size(),
            structs="\n".join(map(self._struct, self._structs.ordered)),
            fits="\n".join(code.wrapped(f"bool {self._name}_fits({', '.join(self._given)})")),
            build="\n".join(code.wrapped(f"void {self._name}_build({', '.join(self._build_parameters)})")),
        )

    def _graph_size(self) -> int:
        """Each call, as if each operand were reshaped, and room for the inputs' copies and for the leaves."""
        steps = (step for variant in self._variants for block in variant.blocks for step in block.steps)
        texts = (part for step in steps for s in step.values() for part in s.parts)
        count = sum(part.count("ggml_") if isinstance(part, str) else hasattr(part, "variable") for part in texts)
        routine = self._model.root.routine
        return (count + len(self._model.weights) + 4 * len(routine.inputs) + len(routine.outputs)) // 256 * 256 + 256

    def main(self) -> str:
        cases = []
        for place, shape in enumerate(self._shapes):
            sizes = "".join(f"shape[{axis}] = {self._sizes.spelled(size)}, " for axis, size in enumerate(shape))
            cases.append(f"{INDENT}case {place}: return {sizes}{len(shape)};")
        body = self._sizes.before(["switch (which) {", *cases, "}", "return 0;"])
        names = self._sizes.parameters
        reading = [f"int32_t sizes[{len(names)}];"] * bool(names)
        for place, name in enumerate(names):
            tensor = f'ggml_get_tensor(given.tensors, "size.{name}")'
            reading += [
                f"if (!{tensor} || {tensor}->type != GGML_TYPE_I32 || ggml_nelements({tensor}) != 1) {{",
                f'{INDENT}FAIL("%s needs the tensor size.{name}, with one i32", argv[2]);',
                "}",
                f"ggml_backend_tensor_get({tensor}, &sizes[{place}], 0, sizeof(int32_t));",
            ]
        is_native = self._about.is_native
        return Template(_template("main.c")).substitute(
            name=self._name,
            NAME=self._name.upper(),
            version=FORMAT_VERSION,
            includes='#include "ggml_nd.h"\n' * is_native,
            accelerate=f"{INDENT}ggml_nd_accelerate_inexact(graph);\n" * is_native,
            is_foreign="backend != cpu || " * is_native,
            true_shape=code.function("static int true_shape", [*self._given, "int which", "int64_t shape[]"], body),
            read_sizes="".join(f"{piece}\n" for line in reading for piece in code.wrapped(INDENT + line)),
            sizes="".join(f", sizes[{place}]" for place in range(len(names))),
            inputs=" \\\n    ".join(
                quoted(text + ";" * (at < len(self._about.inputs) - 1) + " ") for at, text in enumerate(self._inputs())
            )
            or '""',
            most_rank=max(8, *map(len, self._shapes)),
            tolerance=self._about.tolerance,
        )


def port_files(model: Model, weights: Weights, about: Description) -> Mapping[str, str]:
    printer, name = _Printer(model, weights, about), about.name
    cmake = Template(_template("CMakeLists.txt")).substitute(name=name)
    return {
        f"{name}.h": printer.header(),
        f"{name}.c": printer.source(),
        "main.c": printer.main(),
        "CMakeLists.txt": cmake,
    }
