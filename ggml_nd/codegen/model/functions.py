"""A model's functions: their names, parameters and bodies."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from ggml_nd.calls.model import Instance, RoutineTensor
from ggml_nd.calls.recurrent_helpers import steps_in
from ggml_nd.calls.state_helpers import WRITES
from ggml_nd.codegen.model.binding import BINDER, Binding
from ggml_nd.codegen.model.bodies import Body
from ggml_nd.codegen.model.description import Description
from ggml_nd.codegen.model.entries import EntryFunctions, destinations_of
from ggml_nd.codegen.model.heads import PARAMETER_ARRAYS, FunctionHead
from ggml_nd.codegen.model.helper_functions import BINDING, BUILDING, CHECKING, HelperFunctions
from ggml_nd.codegen.model.statements import CURRENT, MODULE, STATE
from ggml_nd.codegen.model.structs import Struct, Structs, snake_case
from ggml_nd.codegen.model.tensor_names import parameter_names, result_names
from ggml_nd.codegen.model.variants import Variant, sample, variants_of
from ggml_nd.codegen.model.weights import Weights
from ggml_nd.codegen.names import identifier, is_free_function_name, numbered
from ggml_nd.codegen.tree import (
    CTX_PARAMETER,
    TENSOR,
    Declaration,
    Declarator,
    Evaluation,
    FunctionDefinition,
    Return,
    Statement,
    called,
    declared,
    quoted,
    variables_in,
)
from ggml_nd.shapes.conditions import Facts
from ggml_nd.shapes.expressions import Initializer, Member, Name, Prefix, Subscript, Token
from ggml_nd.shapes.size import Size, sole_atom, terms_of

_MOST_SHAPES, _LONGEST_LATER_SHAPE = 3, 32  # in the comment of a function, for its operands and for its results
_PUBLIC = (
    "bind",
    "fits",
    "check",
    "build",
    "advance",
    "graph_size",
    "get_tensor",
    "state_init",
    "state_clear",
    "state_rewind",
)
_OF_RUNNER = ("state", "runner", "session", "array", "request", "open", "close", "call", "rewind", "reset")
_OF_ENTRIES = {"graph"}
_RESERVED = {*BUILDING, *CHECKING, *BINDING, "ANY_TYPE", "inputs", "outputs", "model", "get", "user", "shape"}
_RESERVED |= {*PARAMETER_ARRAYS, "axes", "which", "b", "sqrt", "error", "listed_sizes", "call", STATE.name}
_RESERVED |= {"pow", "ctx", "m", "i", CURRENT}


def shapes_text(ports: Sequence[RoutineTensor], plain: Facts) -> str:
    def one(port: RoutineTensor) -> str:
        own = list(range(len(port.order)))
        order = " channels last" if list(port.order) == [0, *own[2:], 1] else f" in the order {port.order}"
        return f"{tuple(map(plain.simplify, port.shape))}{order * (list(port.order) != own)}"

    texts = list(map(one, ports[:_MOST_SHAPES]))
    texts[1:] = itertools.takewhile(lambda text: len(text) <= _LONGEST_LATER_SHAPE, texts[1:])
    return ", ".join([*texts, *["..."] * (len(ports) > len(texts))]) or "nothing"


def _places(instance: Instance, entries: Mapping[Instance, str]) -> list[str]:
    """The words of the module's path, after the name of its entry if the model has several."""
    parts = [entries.get(instance, ""), *instance.path.split(".")]
    return [snake_case(part) for part in parts if part and not part.isdecimal()]


def _distinction(variant: Variant, others: Sequence[Variant], entries: Mapping[Instance, str]) -> list[str]:
    """The words that tell a class's functions apart: where in the model this one is used, or else a step of its own.

    The function that most modules use goes without, unless a place describes it.
    """
    own = [
        word
        for word in _places(variant.instances[0], entries)
        if all(word in _places(x, entries) for x in variant.instances)
    ]
    elsewhere = [set(_places(x, entries)) for other in others for x in other.instances]
    for count in (1, 2) if others else ():
        for words in itertools.combinations(own[::-1], count):
            if not any(places.issuperset(words) for places in elsewhere):
                return [word for word in words[::-1] if word != variant.struct.name]
    if all(len(other.instances) <= len(variant.instances) for other in others):
        return []
    return [op for op in _ops_of(variant) if not any(op in _ops_of(other) for other in others)][-1:]


def _ops_of(variant: Variant) -> list[str]:
    statements = [sample(step) for block in variant.blocks for step in block.steps]
    return [s.call.child.name if s.call else s.node.op for s in statements if s.call or (s.node and not s.only_moves)]  # type: ignore[union-attr]


class Functions:
    def __init__(self, about: Description, root: Instance, weights: Weights) -> None:
        self.root, self.weights, self.about, self.name = root, weights, about, about.name
        models = [entry.model for entry in about.entries]
        self.nodes = [node for model in models for node in model.nodes]
        self.structs, self.helpers = Structs(root, weights), HelperFunctions(self.nodes)
        self.variants = variants_of([model.root for model in models], self.structs, self.helpers)
        self._inner, self._outer = self.variants[: -len(models)], self.variants[-len(models) :]
        self._reserved = _RESERVED | set(self.helpers.names) | (_OF_ENTRIES if about.state else set())
        self._reserved |= {"columns", "stacked"} if steps_in(self.nodes) else set()
        words = set[str]()
        prefixes = [f"{self.name}_{numbered(x.name, words)}" if about.state else self.name for x in about.entries]
        self._taken = self._reserved | {
            about.name,
            *(f"{x}_{word}" for x in (about.name, *prefixes) for word in _PUBLIC),
        }
        # These rewrites make comments say `h` again, where the lowering has spelled it `(h // 2) * 2`.
        named = (
            c for c in models[0].conditions if len(models) == 1 and c.relation == "==" and not isinstance(c.right, int)
        )
        pairs = (pair for c in named for pair in ((c.left, c.right), (c.right, c.left)))
        self.plain = Facts(
            rewrites=tuple(
                (a, b) for a, b in pairs if isinstance(sole_atom(b), str) and len(terms_of(a)) == 1 and not sole_atom(a)
            )
        )
        self._signatures, self._divisors = self._named_functions(), list[Size]()
        self.definitions = [self._function(variant) for variant in self._inner]
        self.entries = [
            EntryFunctions(
                about,
                entry,
                prefix,
                self._body(variant),
                self._signatures[variant].inputs,
                self._divisors,
                self._member(variant),
            )
            for entry, prefix, variant in zip(about.entries, prefixes, self._outer)
        ]

    def _member(self, variant: Variant) -> tuple[str, str] | None:
        slot = self.structs.slots.get(variant.instances[0])
        return slot and (self.c_type(variant.struct), slot[0].name)

    def _body(self, variant: Variant) -> Body:
        return Body(variant, self._signatures, self.about.hints, self._taken)

    def _free(self, name: str) -> str:
        name = identifier(name, set())
        is_free = is_free_function_name(name) and name not in self._reserved
        return numbered(name if is_free else f"build_{name}", self._taken)

    def _named_functions(self) -> dict[Variant, FunctionHead]:
        """Names each struct and function, and the functions' parameters."""
        kinds = {*_PUBLIC, *_OF_RUNNER}
        for struct in self.structs.ordered[:-1]:
            word = snake_case(struct.kind).removeprefix(f"{self.name}_") or "module"
            struct.name = numbered(f"{word}_part" if word in _OF_RUNNER else word, kinds)
        names, roots = [], [entry.model.root for entry in self.about.entries]
        entries = {instance: root.alias for root in roots for instance in root.walk()}
        for variant in self._inner:
            others = [other for other in self.variants if other.struct is variant.struct and other is not variant]
            names.append(self._free("_".join([variant.struct.name, *_distinction(variant, others, entries)])))
        self._binders = {struct: self._free(f"bind_{struct.name}") for struct in self.structs.ordered[:-1]}
        given = {entry.model.root: [name for name, _ in entry.inputs] for entry in self.about.entries}
        inputs, found = parameter_names(given, [variant.instances for variant in self._inner]), {}
        for variant, name, words in zip(self.variants, [*names, *[""] * len(given)], [*inputs, *given.values()]):
            first, taken = variant.instances[0], set(self._taken)
            results = result_names(first) if name and len(first.routine.outputs) > 1 else []
            shared = [*[STATE.name] * first.uses_state, *[WRITES.text] * bool(first.routine.effects)]
            parameters, pointers = ([numbered(word, taken) for word in own] for own in (words, results))
            found[variant] = FunctionHead(name, parameters, pointers, shared=shared)
        for variant, entry in zip(self._outer, self.about.entries):
            found[variant].destinations = destinations_of(entry)
        return found

    def c_type(self, struct: Struct) -> str:
        return f"struct {self.name}_{struct.name}" if struct.name else f"struct {self.name}"

    def _function(self, variant: Variant) -> FunctionDefinition:
        own, first = self._signatures[variant], variant.instances[0]
        body = self._body(variant)
        body.fill()
        self._divisors += [size for hole in body.holes for size in hole.divisors]
        statements, count = body.statements(), variant.arity[1]
        parameters = [CTX_PARAMETER, declared(f"const {self.c_type(variant.struct)} *", MODULE.name)]
        types = {STATE.name: f"const struct {self.name}_state *", WRITES.text: "struct writes *"}
        parameters += [declared(types[name], name) for name in own.shared]
        kinds = [(TENSOR, own.inputs), ("int64_t", [x.read().text() for x in own.sizes]), (f"{TENSOR}*", own.results)]
        unpacked: list[Statement] = []
        for (c_type, names), array in zip(kinds, own.arrays):
            parameters += (
                [declared(f"{c_type} const", array, length="")] if array else [declared(c_type, x) for x in names]
            )
            items = [Declarator(name, Subscript(Name(array), Token(at))) for at, name in enumerate(names) if array]
            unpacked += [Declaration(c_type, [item]) for item in items if item.name in variables_in(statements)]
        statements = [*unpacked, *statements]
        taken, given = (shapes_text(ports, self.plain) for ports in (first.routine.inputs, first.routine.outputs))
        remark = f"{variant.struct.kind}: {taken} -> {given}"
        remark += f", as in {first.path}" * (len({x.routine for x in variant.instances}) > 1)
        return FunctionDefinition(
            f"static {TENSOR if count == 1 else 'void'}", own.name, parameters, statements, remark
        )

    def bindings(self) -> tuple[list[FunctionDefinition], dict[str, str]]:
        """The functions that fill the structs, and for each tied weight the name under which the file has it."""
        bindings, found, name = dict[Struct, Binding](), [], self.name
        for struct in self.structs.ordered:
            own = Binding(struct, self._binders.get(struct, ""), bindings, self.weights, self.about.hints, self._taken)
            bindings[struct] = own
            if own.name:
                parameters = [declared("struct binder", BINDER.name), declared(f"{self.c_type(struct)} *", MODULE.name)]
                more, unpacking = own.head()
                naming = called("stored_name", Member(MODULE, "name"), Member(BINDER, "path", is_direct=True))
                body = [*unpacking, Evaluation(naming), *own.body]
                found.append(FunctionDefinition("static void", own.name, [*parameters, *more], body))
        clearing = Evaluation(called("memset", MODULE, 0, called("sizeof", Prefix("*", MODULE))))
        binder = declared(
            "const struct binder", BINDER.name, Initializer((MODULE, Name("get"), Name("user"), quoted("")))
        )
        success = Return(Prefix("!", Prefix("*", Member(MODULE, "error"))))
        parameters = [
            declared(f"struct {name} *", "m"),
            declared(f"{name}_get_tensor", "get"),
            declared("void *", "user"),
        ]
        body = [clearing, *[binder] * bool(own.body), *own.body, success]
        found.append(FunctionDefinition("bool", f"{name}_bind", parameters, body))
        return found, {old: new for binding in bindings.values() for old, new in binding.aliases.items()}
