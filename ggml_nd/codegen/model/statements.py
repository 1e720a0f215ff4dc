"""One module's calls as statements. Each writes `cur`, and a result that is needed later is also given a name."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

from ggml_nd.calls.arguments import ArrayArgument, Bytes, Int, Named, Operand, whole_call
from ggml_nd.calls.model import Instance
from ggml_nd.calls.node import CHECKED_INDEX, EXACT, Node, in_order
from ggml_nd.codegen.model.numbers import EXTENTS
from ggml_nd.codegen.model.structs import Child, Structs, WeightMember
from ggml_nd.shapes.dtypes import DType
from ggml_nd.shapes.reals import Real, in_c
from ggml_nd.shapes.rendering import sides
from ggml_nd.shapes.size import Shape, Size

CURRENT = "cur"
FACTOR = "count"  # the role of a size that is an operand of C's operators
_WINDOW = "stride_w stride_h padding_w padding_h dilation_w dilation_h"
# What an op's numbers are called, where they become members of a struct.
_ROLES = {
    **dict.fromkeys(("im2col", "conv_2d_direct", "conv_2d_dw_direct"), _WINDOW),
    **dict.fromkeys(("norm", "rms_norm", "l2_norm"), "eps"),
    **dict.fromkeys(("scale", "scale_bias", "soft_max_ext", "flash_attn_ext"), "scale offset"),
    **dict.fromkeys(("view", "repeat", "interpolate", "reshape"), " ".join(EXTENTS)),
    "pool_2d": "kernel_w kernel_h stride_w stride_h padding_w padding_h",
    "pad_ext": "padding",
    "roll": "shift",
    "clamp": "least most",
    "arange": "first end",
}
_OPERAND_NAMES = {
    "flash_attn_ext": "q k v",
    "soft_max_ext": "scores mask",
    "get_rows": "rows places",
    "im2col": "window image",
}
_RESULT_NAMES = {
    "sin": "sines",
    "cos": "cosines",
    "sigmoid": "gate",
    "soft_max": "probs",
    "soft_max_ext": "probs",
    "arange": "range",
}


@dataclass(frozen=True)
class NumberSlot:
    value: Any  # a size, or a float
    role: str
    stride_of: tuple[Use, str] | None = None  # for a view's stride: its source, and the text around an element count

    @property
    def key(self) -> Any:
        return isinstance(self.value, float), self.stride_of and self.stride_of[1]


@dataclass(frozen=True)
class Use:
    """A tensor as an operand, with the extents that it is reshaped to."""

    variable: str | WeightMember
    node: Node
    ne: Shape

    @property
    def key(self) -> Any:
        """One that is not reshaped can be, to its own extents, if others need it."""
        return self.variable, self.ne != self.node.ne or self.node.is_contiguous


@dataclass(frozen=True)
class ChildCall:
    function: Any
    child: Child
    index: int
    instance: Instance

    @property
    def key(self) -> Any:
        return self.function, self.child


Part: TypeAlias = str | NumberSlot | Use | ChildCall


@dataclass(frozen=True)
class ModuleStatement:
    targets: tuple[str, ...]  # variables; none where the parts are a whole statement
    parts: tuple[Part, ...]  # a call has only its `Call` and its operands
    node: Node | None = None  # what it makes
    arrays: tuple[Part, ...] = ()  # declarations that it needs
    remark: str = ""
    frees_current: bool = False  # of one that saves `cur`: nothing reads that afterwards

    @cached_property
    def key(self) -> tuple[Any, ...]:
        return self.targets, *(part if isinstance(part, str) else part.key for part in (*self.parts, *self.arrays))

    @property
    def uses(self) -> list[Use]:
        return [part for part in self.parts if isinstance(part, Use)]

    @property
    def call(self) -> ChildCall | None:
        return self.parts[0] if isinstance(self.parts[0], ChildCall) else None


def input_name(place: int) -> str:
    return f"input {place}"


def _listed(items: Sequence[Sequence[Part]]) -> list[Part]:
    return [part for item in items for part in (", ", *item)][1:]


def _real(number: Real) -> list[Part]:
    sizes: list[Size] = []
    text = in_c(number, lambda size: sizes.append(size) or "@")  # type: ignore[func-returns-value]
    first, *pieces = f"(float) {text.removeprefix('(double) ')}".split("@")
    return [first, *(part for size, piece in zip(sizes, pieces) for part in (NumberSlot(size, FACTOR), piece))]


def _is_always_marked(node: Node) -> bool:
    """Such a mark shares the line of its product. Any other has its own, which a guard can then go around."""
    return node.op == "mark" and node.args[0].precision_place is not None


class _Spelling:
    """The statements with a node in place of each variable."""

    def __init__(self, instance: Instance, structs: Structs, functions: Mapping[Instance, Any]) -> None:
        self._instance, self._structs, self._functions = instance, structs, functions
        routine = instance.routine
        outputs = [port.node for port in routine.outputs]
        calls = sorted((node for node in routine.nodes if node.op == "call"), key=lambda node: node.args[1])
        self.order = in_order([*calls, *outputs])  # children in the model's order
        uses = Counter([*outputs, *(source for node in self.order for source in node.sources)])
        self._inline = {node for node in self.order if node.op == "reshape" and uses[node] == 1}
        self._inline |= {x for x in self.order if x.op == "reshape" and x.sources[0] in routine.fields}
        for node in (node for node in self.order if node.op not in ("view", "call")):
            for source in (source for source in node.sources if uses[source] == 1):
                is_short = source.op == "permute" and node.op != "reshape"
                is_short = is_short or (source.op == "arange" and node.op != "mark") or _is_always_marked(node)
                if is_short or (source.op == "view" and node.op == "cont"):
                    self._inline.add(source)
        for node in (source for reader in self.order if reader.op in ("view", "call") for source in reader.sources):
            self._inline -= set(node.sources) if node in self._inline else set()  # these take only variables

    def operand(self, node: Node) -> list[Part]:
        if node not in self._inline:
            return [Use(self._structs.tensors.get((self._instance, node), ""), node, node.ne)]
        return self._expression(node, [])

    def _expression(self, node: Node, arrays: list[Part]) -> list[Part]:
        sources = [self.operand(source) for source in node.sources]
        if node.op == "reshape" and isinstance(use := sources[0][0], Use):
            return [replace(use, ne=node.ne)]
        if node.op == "choose":
            left, right = (NumberSlot(side, FACTOR) for side in sides(node.args[0]))
            return [left, " < ", right, " ? ", *sources[0], " : ", *sources[1]]
        if node.op == "mark":
            return [f"{node.args[0].name}({'ctx, ' * node.args[0].takes_context}", *sources[0], ")"]
        if node.op == "arange":
            return [
                "ggml_arange(ctx, ",
                NumberSlot(node.args[0], "first"),
                ", ",
                NumberSlot(node.args[1], "end"),
                ", 1)",
            ]
        function, arguments = whole_call(node)
        roles, items = _ROLES.get(node.op, "n").split(), list[list[Part]]([["ctx"]])
        for argument in arguments:
            items.append(
                sources[argument.place]
                if isinstance(argument, Operand)
                else self._argument(node, argument, roles[0], arrays)
            )
            roles = roles[1:] if len(roles) > 1 and isinstance(items[-1][0], NumberSlot) else roles
        return [f"{function}(", *_listed(items), ")"]

    def _argument(self, node: Node, argument: Any, role: str, arrays: list[Part]) -> list[Part]:
        match argument:
            case None:
                return ["NULL"]
            case Named(text):
                return [text]
            case DType():
                return [f"GGML_TYPE_{argument.name.upper()}"]
            case Int(value) if node.op in ("permute", "concat", "nd_permute"):
                return [str(value)]
            case Int(value):
                return [NumberSlot(value, role)]
            case Bytes(count):
                (source,), name = self.operand(node.sources[0]), node.dtype.name
                form = "@*sizeof(float)" if name == "f32" else f"ggml_row_size(GGML_TYPE_{name.upper()}, @)"
                assert isinstance(source, Use)
                return [NumberSlot(count, "stride", (source, form))]
            case ArrayArgument(c_type, values):
                name = ("axes" if c_type == "int" else "shape") + "_" * sum(part == "; " for part in arrays[:-1])
                is_plain = c_type == "int" and all(isinstance(value, int) for value in values)
                cast = [] if c_type == "int64_t" or is_plain else [f"({c_type}) ("]
                items: list[list[Part]] = [
                    [str(n)] if is_plain else [*cast, NumberSlot(n, "n"), *")" * len(cast)] for n in values
                ]
                arrays += [f"const {c_type} {name}[] = {{ ", *_listed(items), " }", "; "]
                return [name]
            case Real():
                return _real(argument)
        return [NumberSlot(argument, role)]

    def statements(self) -> Iterator[tuple[ModuleStatement, list[Node | None]]]:
        """Each with the nodes that it defines."""
        results = {(node.sources[0], node.args[0]): node for node in self.order if node.op == "result"}
        for node in self.order:
            if node.op == "call":
                child = self._instance.children[node.args[1]]
                call = ChildCall(self._functions[child], *self._structs.slots[child], child)
                made = [results.get((node, place)) for place in range(len(child.routine.outputs))]
                operands = (part for source in node.sources for part in self.operand(source))
                yield ModuleStatement((), (call, *operands), made[0] if len(made) == 1 else None), made
            elif node.op not in ("leaf", "result") and node not in self._inline:
                arrays: list[Part] = []
                parts, shape = self._expression(node, arrays), self._instance.routine.shapes.get(node, ())
                step = node.sources[0] if _is_always_marked(node) else node
                remark = step.note if step.note not in (CHECKED_INDEX, EXACT) else ""
                yield (
                    ModuleStatement((), tuple(parts), step, tuple(arrays), remark or str(shape) * (len(shape) > 4)),
                    [node],
                )
        outputs, is_root = self._instance.routine.outputs, not self._instance.routine.kind
        for place, port in enumerate(outputs):
            before, after = "return ", ""
            if is_root or len(outputs) > 1:
                before = f"outputs[{place}] = " if is_root else f"*out_{place} = "
            if port.node.owner.op != "leaf" and not is_root and place == 0:
                before, after = f"{before}named(", ", m->name)"
            yield ModuleStatement((), (before, *self.operand(port.node), after)), []


def _carried(spelled: Sequence[tuple[ModuleStatement, list[Node | None]]]) -> dict[tuple[Child, int], int]:
    """For an array of modules and a result of one, the operand of the next that it becomes."""
    made = {node: (s.call.child, place) for s, nodes in spelled if s.call for place, node in enumerate(nodes)}
    found = {}
    for statement, _ in spelled:
        for place, use in enumerate(statement.uses):
            if statement.call and use.node in made and made[use.node][0] is statement.call.child:
                found[made[use.node]] = place
    return found


def input_role(instance: Instance, place: int) -> str:
    """A name for an input that its use gives away."""
    port = instance.routine.inputs[place].node
    for node in instance.routine.nodes:
        for at in (at for at, source in enumerate(node.sources) if source.owner is port):
            if role := input_role(instance.children[node.args[1]], at) if node.op == "call" else "":
                return role
            if (node.op, at) == ("soft_max_ext", 1):
                return "mask"
    return ""


def _result_role(instance: Instance, node: Node) -> str:
    while node.op in ("scale", "reshape", "permute", "cont", "concat", "repeat"):
        node = node.sources[0]
    if node.op != "result":
        return _RESULT_NAMES.get(node.op, "")
    child = instance.children[node.sources[0].args[1]]
    return _result_role(child, child.routine.outputs[node.args[0]].node)


def _preferred_names(
    instance: Instance, spelled: Sequence[tuple[ModuleStatement, list[Node | None]]]
) -> dict[Node | None, str]:
    names: dict[Node | None, str] = {}
    for statement, made in spelled:
        own = statement.call.child.name if statement.call else _RESULT_NAMES.get(made[0].op if made and made[0] else "")
        inherited = (
            use.variable.name if isinstance(use.variable, WeightMember) else names.get(use.node)
            for use in statement.uses
        )
        name = own or next(filter(None, inherited), "part")
        name = re.sub(r"^to_|_(proj|layer|linear)$", "", name)
        names |= dict.fromkeys(made, "part" if name in ("", CURRENT) else name)
        names |= {node: role for node in made if node and (role := _result_role(instance, node))}
    reads = Counter(use.node for statement, _ in spelled for use in statement.uses)
    scores = set()
    for node in (s.node for s, _ in spelled if s.node and s.node.op.startswith("soft_max")):
        while node.sources and node.op != "mul_mat":
            node = node.sources[0]
        scores.add(node)
    for statement, _ in spelled:
        op = statement.node.op if statement.node else ""
        names |= zip(
            (use.node for use in statement.uses), _OPERAND_NAMES.get(op, "").split() if len(statement.uses) > 1 else ()
        )
        if statement.call:
            roles = (input_role(statement.call.instance, place) for place in range(len(statement.uses)))
            names |= {use.node: role for use, role in zip(statement.uses, roles) if role}
        if op == "mul_mat" and len(statement.uses) == 2:  # those of attention
            first, second = (use.node for use in statement.uses)
            names |= {first: "v"} if second.owner.op.startswith("soft_max") else {}
            names |= {first: "k", second: "q"} if statement.node in scores else {}
        names |= {use.node: "residual" for use in statement.uses if op == "add" and reads[use.node] > 1}
    return names


def statements_of(instance: Instance, structs: Structs, functions: Mapping[Instance, Any]) -> list[ModuleStatement]:
    spelled = list(_Spelling(instance, structs, functions).statements())
    carried, preferred = _carried(spelled), _preferred_names(instance, spelled)
    mains: list[Node | None] = []  # what each statement reads from `cur`
    named: set[Node] = set()
    held: Node | None = None
    for statement, made in spelled:
        read = [use.node for use in statement.uses if not use.variable]
        main = None if len(made) > 1 else held if held in read else next(iter(read), None)
        if len(made) == 1 and statement.call and (statement.call.child, 0) in carried:
            use = statement.uses[min(carried[statement.call.child, 0], len(statement.uses) - 1)]
            main = None if use.variable else use.node
        named.update(node for node in read if node is not main or node is not held)
        mains.append(main)
        held = made[0] if len(made) == 1 else None

    last_read = {use.node: at for at, (statement, _) in enumerate(spelled) for use in statement.uses}
    variables = {port.node: input_name(place) for place, port in enumerate(instance.routine.inputs)}
    holders: dict[str, Node | None] = {name: node for node, name in variables.items()}

    def variable_for(node: Node | None, at: int, wanted: str) -> str:
        """A name is used again once its tensor is dead, so that the turns of a loop read alike."""
        name, number = wanted, 1
        while name in holders and last_read.get(holders[name], at + 1 if name in fresh else 0) > at:  # type: ignore[arg-type]
            name, number = f"{wanted}_{number + 1}", number + 1
        holders[name] = node
        fresh.add(name)
        return name if node is None else variables.setdefault(node, name)

    found, held = list[ModuleStatement](), None
    for at, ((statement, made), main) in enumerate(zip(spelled, mains)):
        fresh: set[str] = set()
        if main is not None and main is not held:
            found.append(ModuleStatement((CURRENT,), (Use(variables[main], main, main.ne),), main))

        def placed(part: Part, main: Node | None = main) -> Any:
            if isinstance(part, NumberSlot) and part.stride_of:
                return replace(part, stride_of=(placed(part.stride_of[0]), part.stride_of[1]))
            if not isinstance(part, Use) or part.variable:
                return part
            return replace(part, variable=CURRENT if part.node is main else variables[part.node])

        statement, held = replace(statement, parts=tuple(map(placed, statement.parts))), None
        if len(made) > 1 and statement.call:
            given, targets = [use.variable for use in statement.uses], []
            for place, node in enumerate(made):
                old = given[carried.get((statement.call.child, place), len(given)) :][:1]
                targets.append(variable_for(node, at, old[0] if old and isinstance(old[0], str) else preferred[node]))
            found.append(replace(statement, targets=tuple(targets)))
        else:
            found.append(replace(statement, targets=(CURRENT,) * len(made)))
            if made and (held := made[0]) in named and held is not None:
                name, is_freed = variable_for(held, at, preferred[held]), mains[at + 1] is not held
                found.append(ModuleStatement((name,), (Use(CURRENT, held, held.ne),), held, frees_current=is_freed))
    return found
