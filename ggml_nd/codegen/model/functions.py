"""A model's functions: their names, parameters and bodies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ggml_nd.calls.marks import MARKS
from ggml_nd.calls.model import Model, RoutineTensor
from ggml_nd.calls.node import in_order
from ggml_nd.codegen.model import code, numbers
from ggml_nd.codegen.model.binding import Binding
from ggml_nd.codegen.model.bodies import Body, FunctionHead, Hints
from ggml_nd.codegen.model.code import TENSOR, mentions
from ggml_nd.codegen.model.sizes import OpenSizes
from ggml_nd.codegen.model.statements import CURRENT, input_name, input_role
from ggml_nd.codegen.model.structs import Struct, Structs, snake_case
from ggml_nd.codegen.model.variants import Variant, sample, variants_of
from ggml_nd.codegen.model.weights import Weights
from ggml_nd.codegen.names import identifier, is_free_function_name, numbered
from ggml_nd.shapes.conditions import Facts
from ggml_nd.shapes.size import Shape, Size, Symbolic, sole_atom, terms_of

# Each may use those before it.
BUILDING_HELPERS = ("named", "dense", *(mark.name for mark in MARKS), "unmet", "REQUIRE", "has_type")
BINDING_HELPERS = ("binder", "child", "item", "root", "stored_name", "untied", "weight")
_PUBLIC = ("bind", "fits", "check", "build", "get_tensor")
_RESERVED = {*BUILDING_HELPERS, *BINDING_HELPERS, "ANY_TYPE", "inputs", "outputs", "model", "get", "user", "shape"}
_RESERVED |= {"axes", "which", "b", "sqrt", "error", "listed_sizes"}
_RESERVED |= {"pow", "ctx", "m", "i", CURRENT, *(f"out_{place}" for place in range(256))}


@dataclass(frozen=True)
class Description:
    name: str
    kind: str
    target: str
    inputs: Sequence[tuple[str, Shape]]
    ranges: Sequence[tuple[int, int] | None]  # of the integers that each input's type in PyTorch holds
    hints: Hints
    is_native: bool


def shapes_text(ports: Sequence[RoutineTensor], plain: Facts) -> str:
    def one(port: RoutineTensor) -> str:
        own = list(range(len(port.order)))
        order = " channels last" if list(port.order) == [0, *own[2:], 1] else f" in the order {port.order}"
        return f"{tuple(map(plain.simplify, port.shape))}{order * (list(port.order) != own)}"

    return ", ".join([*map(one, ports[:2]), *["..."] * (len(ports) > 2)]) or "nothing"


def _ops_of(variant: Variant) -> list[str]:
    statements = [sample(step) for block in variant.blocks for step in block.steps]
    return [s.call.child.name if s.call else s.node.op for s in statements if s.call or (s.node and len(s.parts) > 1)]  # type: ignore[union-attr]


class Functions:
    def __init__(self, model: Model, weights: Weights, about: Description) -> None:
        self.model, self.weights, self.about, self.name = model, weights, about, about.name
        self.structs = Structs(model.root, weights)
        self.variants = variants_of(model.root, self.structs)
        self._taken = _RESERVED | {
            about.name,
            *(f"{about.name}_{word}" for word in _PUBLIC),
        }
        # For comments: `h` again, where the lowering had spelled it `(h // 2) * 2`.
        named = (c for c in model.conditions if c.relation == "==" and not isinstance(c.right, int))
        pairs = (pair for c in named for pair in ((c.left, c.right), (c.right, c.left)))
        self.plain = Facts(
            rewrites=tuple(
                (a, b) for a, b in pairs if isinstance(sole_atom(b), str) and len(terms_of(a)) == 1 and not sole_atom(a)
            )
        )
        self._signatures, self._divisors = self._named_functions(), list[Size]()
        self.texts = [self._function(variant) for variant in self.variants[:-1]]
        self.build = self._root()

    def _free(self, name: str) -> str:
        name = identifier(name, set())
        return numbered(name if is_free_function_name(name) and name not in _RESERVED else f"build_{name}", self._taken)

    def _named_functions(self) -> dict[Variant, FunctionHead]:
        """An input is called what its first caller calls it."""
        kinds = set(_PUBLIC)
        for struct in self.structs.ordered[:-1]:
            struct.name = numbered(snake_case(struct.kind).removeprefix(f"{self.name}_") or "module", kinds)
        names = []
        for variant in self.variants[:-1]:  # named after a step that its class's other functions lack
            others = [other for other in self.variants if other.struct is variant.struct and other is not variant]
            marks = [op for op in _ops_of(variant) if others and not any(op in _ops_of(other) for other in others)]
            names.append(self._free("_".join([variant.struct.name, *marks[-1:]])))
        self._binders = {struct: self._free(f"bind_{struct.name}") for struct in self.structs.ordered[:-1]}
        inputs, found = {self.variants[-1]: [name for name, _ in self.about.inputs]}, {}
        for variant, name in zip(reversed(self.variants), ["", *reversed(names)]):
            taken = set(self._taken)
            found[variant] = own = FunctionHead(name, [numbered(word, taken) for word in inputs[variant]], [])
            known = {input_name(place): word for place, word in enumerate(own.inputs)} | {CURRENT: "x"}
            for statement in (sample(step) for block in variant.blocks for step in block.steps):
                if statement.call:
                    words = [
                        known.get(v, v) if isinstance(v := use.variable, str) else v.name for use in statement.uses
                    ]
                    words = [input_role(statement.call.instance, at) or word for at, word in enumerate(words)]
                    inputs.setdefault(statement.call.function, ["x"] if len(words) == 1 else words)
        return found

    def c_type(self, struct: Struct) -> str:
        return f"struct {self.name}_{struct.name}" if struct.name else f"struct {self.name}"

    def _function(self, variant: Variant) -> str:
        own, first = self._signatures[variant], variant.instances[0]
        body = Body(variant, self._signatures, self.about.hints, self._taken)
        body.fill()
        self._divisors += [size for hole in body.holes for size in hole.divisors]
        lines, count = body.lines(), variant.arity[1]
        parameters = ["struct ggml_context * ctx", f"const {self.c_type(variant.struct)} * m"]
        parameters += [*(f"{TENSOR} {name}" for name in own.inputs), *(f"int64_t {term.text}" for term in own.sizes)]
        parameters += [f"{TENSOR}* out_{place}" for place in range(count) if count > 1]
        taken, given = (shapes_text(ports, self.plain) for ports in (first.routine.inputs, first.routine.outputs))
        remark = f"{variant.struct.kind}: {taken} -> {given}"
        remark += f", as in {first.path}" * (len({x.routine for x in variant.instances}) > 1)
        return code.function(f"static {TENSOR if count == 1 else 'void'} {own.name}", parameters, lines, remark)

    def _root(self) -> list[str]:
        variant, routine = self.variants[-1], self.model.root.routine
        inputs = self._signatures[variant].inputs
        body = Body(variant, self._signatures, self.about.hints, self._taken)
        used: list[Size] = [
            value for hole in body.holes for value in hole.values.values() if isinstance(value, Symbolic)
        ]
        self.shapes = [*(shape for _, shape in self.about.inputs), *(port.shape for port in routine.outputs)]
        used += [size for shape in self.shapes for size in shape]
        self.sizes = OpenSizes(self.model, self.shapes[: len(inputs)], used, self._divisors, body.taken)
        body.fill(self.sizes.spelled)
        lines = body.lines()
        text = "\n".join(lines)
        read = [
            f"{TENSOR} {name} = dense(ctx, inputs[{at}]);" for at, name in enumerate(inputs) if mentions(text, name)
        ]
        fits = f"GGML_ASSERT({self.name}_fits({', '.join(['inputs', *self.sizes.parameters])}));"
        return [fits, *self.sizes.before([*read, "", *lines])]

    @property
    def input_texts(self) -> list[str]:
        ports = self.model.root.routine.inputs
        return [f"{name}: {port.node.dtype.name} {shape}" for (name, shape), port in zip(self.about.inputs, ports)]

    def input_range(self, place: int) -> tuple[int, int] | None:
        """The integers that an input may hold, where its type in PyTorch or a table that it indexes limits them."""
        given, ends = self.model.root.routine.inputs[place].node, self.about.ranges[place]
        for node in (node for node in in_order(self.model.outputs) if node.op == "get_rows"):
            index, rows = node.sources[1], node.sources[0].ne[1]
            if index.owner is given and index.count == given.count and index.is_contiguous and isinstance(rows, int):
                ends = 0, min(rows - 1, ends[1] if ends else rows)
        return ends

    @property
    def given(self) -> list[str]:
        return [f"{TENSOR} const inputs[]", *(f"int64_t {name}" for name in self.sizes.parameters)]

    @property
    def build_parameters(self) -> list[str]:
        return ["struct ggml_context * ctx", f"const struct {self.name} * m", *self.given, f"{TENSOR} outputs[]"]

    def bindings(self) -> tuple[list[str], dict[str, str]]:
        bindings, texts, name = dict[Struct, Binding](), [], self.name
        for struct in self.structs.ordered:
            own = Binding(struct, self._binders.get(struct, ""), bindings, self.weights, self.about.hints, self._taken)
            bindings[struct] = own
            if own.name:
                sizes = [f"{numbers.c_type_of(term.values)} {term.text}" for term in own.parameters]
                parameters = ["struct binder b", f"{self.c_type(struct)} * m", *sizes]
                texts.append(
                    code.function(f"static void {own.name}", parameters, ["stored_name(m->name, b.path);", *own.body])
                )
        start = ["memset(m, 0, sizeof(*m));", *['const struct binder b = { m, get, user, "" };'] * bool(own.body)]
        parameters = [f"struct {name} * m", f"{name}_get_tensor get", "void * user"]
        texts.append(code.function(f"bool {name}_bind", parameters, [*start, *own.body, "return !*m->error;"]))
        return texts, {old: new for binding in bindings.values() for old, new in binding.aliases.items()}
