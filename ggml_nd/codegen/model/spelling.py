"""Spells one module's calls as statements, before any tensor has a variable."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from ggml_nd.calls.arguments import ArrayArgument, Named, spell
from ggml_nd.calls.helpers import HELPERS
from ggml_nd.calls.model import Instance, Routine, RoutineCall, RoutineResult
from ggml_nd.calls.node import CHECKED_INDEX, EXACT, Node, in_order
from ggml_nd.calls.state_helpers import WRITES
from ggml_nd.codegen.call_expressions import NumberSpeller, call_expression
from ggml_nd.codegen.model.helper_functions import HelperFunctions
from ggml_nd.codegen.model.numbers import EXTENTS
from ggml_nd.codegen.model.roles import names_operands
from ggml_nd.codegen.model.statements import FACTOR, MODULE, NOTHING, STATE, ChildCall, ModuleStatement, NumberSlot, Use
from ggml_nd.codegen.model.structs import Structs
from ggml_nd.codegen.names import identifier
from ggml_nd.codegen.tree import CTX, Declarator, called
from ggml_nd.shapes.expressions import (
    Conversion,
    Expression,
    FunctionCall,
    Grouped,
    Initializer,
    Member,
    Name,
    Subscript,
    Token,
)
from ggml_nd.shapes.size import Size, is_known, numbers

_WINDOW = "stride_w stride_h padding_w padding_h dilation_w dilation_h"
# The names that an op's numbers get, in their order, if they become members of a struct.
_ROLES = {
    **dict.fromkeys(("im2col", "conv_2d_direct", "conv_2d_dw_direct"), _WINDOW),
    **dict.fromkeys(("norm", "rms_norm", "l2_norm"), "eps"),
    **dict.fromkeys(("scale", "scale_bias", "soft_max_ext", "nd_attention"), "scale offset"),
    **dict.fromkeys(("view", "repeat", "interpolate", "reshape"), " ".join(EXTENTS)),
    "pool_2d": "kernel_w kernel_h stride_w stride_h padding_w padding_h",
    "nd_conv": f"kernel_w kernel_h {_WINDOW}",
    "nd_group_norm": "n_groups eps",
    "pad_ext": "padding",
    "roll": "shift",
    "clamp": "least most",
    "arange": "first end",
}
_STATE_HELPERS = ("cache_rows", "cache_append", "keep")
_WITH_FIXED_INTEGERS = ("permute", "concat", "nd_permute")  # modules that differ in these share no line
Spelled: TypeAlias = tuple[ModuleStatement, list[Node | None]]  # a statement, and the nodes that it defines


def _helper_roles(node: Node) -> list[str]:
    pairs = zip(HELPERS[node.op].parameters[len(node.sources) :], spell(node)[1])
    return [name for name, argument in pairs if argument is not None and not isinstance(argument, Named)] or ["n"]


class _SlotSpeller(NumberSpeller):
    """Spells each number as a slot, which is filled in when all modules that share the statement are known."""

    def __init__(self, node: Node, operands: Sequence[Expression], arrays: list[tuple[str, Declarator]]) -> None:
        self._node, self._operands, self._arrays = node, operands, arrays
        *first, last = _helper_roles(node) if node.traits.is_helper else _ROLES.get(node.op, "n").split()
        self._roles = itertools.chain(first, itertools.repeat(last))

    def size(self, size: Any) -> Expression:
        return NumberSlot(size, next(self._roles))

    def real(self, number: float) -> Expression:
        return self.size(number)

    def integer(self, size: Size) -> Expression:
        return Token(str(size)) if self._node.op in _WITH_FIXED_INTEGERS else self.size(size)

    def factor(self, size: Size) -> Expression:
        return NumberSlot(size, FACTOR)

    def stride(self, elements: Size) -> Expression:
        source = self._operands[0]
        assert isinstance(source, Use)
        return NumberSlot(elements, "stride", source)

    def array(self, array: ArrayArgument) -> Expression:
        items: list[Expression] = [NumberSlot(size, "n") for size in array.values]
        if array.c_type == "int" and is_known(array.values):
            items = list(map(Token, numbers(array.values)))
        elif array.c_type != "int64_t":
            items = [Conversion(array.c_type, Grouped(item)) for item in items]
        name = identifier("axes" if array.c_type == "int" else "shape", {other.name for _, other in self._arrays})
        self._arrays.append((array.c_type, Declarator(name, Initializer(tuple(items)), "")))
        return Name(name)


def _is_always_marked(node: Node) -> bool:
    """Whether this is a mark that every such product gets, and so shares its line. Other marks may need an `if`."""
    return node.mark is not None and node.mark.precision_place is not None


def _takes_only_variables(reader: Node) -> bool:
    return reader.op == "view" or isinstance(reader, RoutineCall)


def _reads_well_nested(reader: Node, source: Node) -> bool:
    """Whether the call that makes `source` is short enough to stand inside the one that reads it."""
    match source.op, reader.op:
        case ("permute", "reshape") | ("arange" | "scalar", "mark"):
            return _is_always_marked(reader)
        case ("permute" | "arange" | "scalar", _) | ("view", "cont"):
            return not _takes_only_variables(reader)
    return _is_always_marked(reader)


def _calls_and_writes(routine: Routine) -> list[Node]:
    """The calls to children in their order, each followed by the writes whose values it completes."""
    found, writes = list[Node](), [node for node in routine.effects if node.is_call]
    needs = {node: [x.child for x in in_order([node]) if isinstance(x, RoutineCall)] for node in writes}
    for call in routine.calls:
        found += [call, *(node for node in writes if max(needs[node], default=None) == call.child)]
    return [*found, *writes]


class ModuleSpelling:
    """Decides which calls are nested in others, and gives a statement for each of the rest."""

    def __init__(
        self, instance: Instance, structs: Structs, helpers: HelperFunctions, functions: Mapping[Instance, Any]
    ) -> None:
        self._instance, self._structs, self._helpers, self._functions = instance, structs, helpers, functions
        routine = instance.routine
        outputs = [port.node for port in routine.outputs]
        self.order = in_order([*_calls_and_writes(routine), *outputs])
        uses = Counter([*outputs, *(source for node in self.order for source in node.sources)])
        reshapes = (node for node in self.order if node.op == "reshape")
        self._inline = {node for node in reshapes if uses[node] == 1 or node.sources[0] in routine.fields}
        readings = [(reader, source) for reader in self.order for source in reader.sources]
        self._inline |= {
            source for reader, source in readings if uses[source] == 1 and _reads_well_nested(reader, source)
        }
        self._inline -= {source for reader, source in readings if names_operands(reader) and source.op == "reshape"}
        for source in (source for reader, source in readings if _takes_only_variables(reader)):
            self._inline -= set(source.sources) if source in self._inline else set()
        is_taken_whole = {reader.sources[0] for reader in self.order if reader.op in _STATE_HELPERS}
        self._inline |= {node for node in routine.states if uses[node] == 1 and node in is_taken_whole}

    def _operand(self, node: Node) -> Expression:
        if node not in self._inline:
            return Use(self._structs.tensors.get((self._instance, node), ""), node, node.ne)
        return self._expression(node, [])

    def _expression(self, node: Node, arrays: list[tuple[str, Declarator]]) -> Expression:
        sources = [self._operand(source) for source in node.sources]
        match node.op, sources:
            case "leaf", _:
                tensor = self._instance.states[node]
                member = Member(STATE, tensor.member)
                return member if tensor.index is None else Subscript(member, NumberSlot(tensor.index, "layer"))
            case "reshape", [Use() as use]:
                return replace(use, ne=node.ne)
            case "mark", _:
                return called(node.args[0].name, *[CTX] * node.args[0].takes_context, *sources)
            case "arange", _:  # with integers, which can be read from extents
                return called("ggml_arange", CTX, *map(NumberSlot, node.args, ("first", "end")), 1)
            case "keep", _:
                return called("keep", CTX, *sources, Name(WRITES.text))
        found = call_expression(node, sources, _SlotSpeller(node, sources, arrays))
        return (
            self._helpers.without_constants(found)
            if node.traits.is_helper and isinstance(found, FunctionCall)
            else found
        )

    def statements(self) -> Iterator[Spelled]:
        results = {(node.sources[0], node.place): node for node in self.order if isinstance(node, RoutineResult)}
        for node in self.order:
            if isinstance(node, RoutineCall):
                child, operands = self._instance.children[node.child], tuple(map(self._operand, node.sources))
                call = ChildCall(self._functions[child], *self._structs.slots[child], child, operands)
                made: list[Node | None] = [results.get((node, place)) for place in range(len(child.routine.outputs))]
                yield ModuleStatement((), call, made[0] if len(made) == 1 else None, is_effect=not made), made
            elif node.traits.is_effect:
                yield ModuleStatement((), self._expression(node, []), is_effect=True), []
            elif node in self._instance.states and node not in self._inline:
                yield ModuleStatement((), self._expression(node, []), node), [node]
            elif node.is_call and node not in self._inline:
                arrays: list[tuple[str, Declarator]] = []
                value, shape = self._expression(node, arrays), self._instance.routine.shapes.get(node, ())
                step = node.sources[0] if _is_always_marked(node) else node
                remark = step.note if step.note not in (CHECKED_INDEX, EXACT) else ""
                yield ModuleStatement((), value, step, tuple(arrays), remark or str(shape) * (len(shape) > 4)), [node]
        outputs, is_root = self._instance.routine.outputs, not self._instance.routine.kind
        for place, output in enumerate(outputs):
            value = self._operand(output.node)
            if not output.node.owner.is_leaf and not is_root and place == 0 and not self._instance.alias:
                value = called("named", value, Member(MODULE, "name"))
            yield ModuleStatement((), value, result=place), []
        if not outputs:
            yield ModuleStatement((), NOTHING), []
