"""Builds the tree of one function that makes a list of calls: a plan, an entry of `gen`, or a program's `to_c`."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ggml_nd.calls import concat_copies
from ggml_nd.calls.arguments import ArrayArgument
from ggml_nd.calls.call_list import CallList
from ggml_nd.calls.node import Node, needs_contiguous, needs_unit_stride
from ggml_nd.codegen.call_expressions import NumberSpeller, call_expression
from ggml_nd.codegen.function_spec import FunctionSpec
from ggml_nd.codegen.names import checked_function_name, comment_lines, identifier
from ggml_nd.codegen.prelude import Parameter, prelude_of
from ggml_nd.codegen.printer import packed, width_of
from ggml_nd.codegen.tree import (
    CTX_PARAMETER,
    TENSOR,
    Assertion,
    Assignment,
    Comment,
    Declaration,
    Declarator,
    For,
    FunctionDefinition,
    If,
    Return,
    Statement,
    called,
    declared,
    declared_array,
    float_token,
)
from ggml_nd.codegen.workarounds import cuda_guard, made_contiguous, mark_statements
from ggml_nd.shapes.expressions import (
    Conversion,
    Expression,
    Grouped,
    Infix,
    Initializer,
    Member,
    Name,
    Prefix,
    Subscript,
    Token,
    chained,
)
from ggml_nd.shapes.size import Size, symbol

_MOST_SPELLED_OUT = 2  # more inputs are made contiguous in a loop


class _LiteralSpeller(NumberSpeller):
    """Spells each number as itself, in terms of the function's open sizes."""

    def __init__(self, body: FlatBody, operands: Sequence[Expression], statements: list[Statement]) -> None:
        self._body, self._operands, self._statements = body, operands, statements

    def size(self, size: Size) -> Expression:
        return self._body.prelude.size(size)

    factor = size

    def integer(self, size: Size) -> Expression:
        return Token(size) if isinstance(size, int) else Conversion("int", Grouped(self.size(size)))

    def real(self, number: float) -> Expression:
        return float_token(repr(number))

    def stride(self, elements: Size) -> Expression:
        if elements == 0:
            return Token(0)
        return called("ggml_row_size", Member(self._operands[0], "type"), self.size(elements))

    def array(self, array: ArrayArgument) -> Expression:
        name = identifier("axes" if array.c_type == "int" else "shape", self._body.taken)
        self._statements.append(declared_array(array.c_type, name, map(self.size, array.values)))
        return Name(name)


def assertions(conditions: Sequence[Expression]) -> list[Statement]:
    return [Assertion(row) for row in packed(conditions, " && ", lambda condition: len(condition.text()))]


def _constants(sizes: Sequence[Declarator]) -> list[Statement]:
    rows = packed(sizes, ", ", width_of)
    return [Declaration("const int64_t", row) for row in rows]


class FlatBody:
    """The statements of one function: its checks and sizes, copies of strided inputs, shortcuts, and the calls."""

    def __init__(self, function: FunctionSpec) -> None:
        self.function, self.program = function, function.program
        self.taken = {"ctx", "out", "ggml"} | {checked_function_name(function.name)} - {*function.input_names}
        self.taken |= {identifier(name, set()) for name in function.reserved}
        self.inputs = [Name(identifier(name, self.taken)) for name in function.input_names]
        fixed = None if function.parameters is None else [parameter.name for parameter in function.parameters]
        tested = [symbol(name) for ones in function.shortcuts for name in ones]
        every = (*self.program.outputs, *(node for branch in function.shortcuts.values() for node in branch.outputs))
        whole = replace(self.program, outputs=every)
        self.prelude = prelude_of(whole, self.inputs, function.labels, self.taken, fixed, tested)

    def statements(self) -> list[Statement]:
        prelude, found = self.prelude, list[Statement]()
        for checks, definitions in prelude.stages:
            found += assertions([check.expression(prelude.spelling) for check in checks])
            found += _constants(prelude.declarators(definitions))
        found += [Comment("")] * bool(found)
        found += (copies := self._copies_of_inputs(self.program))
        for ones, branch in self.function.shortcuts.items():
            test = chained("&&", (Infix(prelude.spelling[name], "==", Token(1)) for name in ones))
            found.append(If(test, [*([] if copies else self._copies_of_inputs(branch)), *self._calls(branch)]))
        return found + self._calls(self.program)

    def _copies_of_inputs(self, program: CallList) -> list[Statement]:
        """Makes each input contiguous whose readers need that."""
        later = [branch for branch in self.function.shortcuts.values() if program is self.program]
        copied: dict[Name, tuple[bool, bool]] = {}  # whether each is quantized, and whether it needs a unit stride
        for source, name in zip(program.inputs, self.inputs):
            if needs_contiguous(source, program.readers[source], program.outputs):
                with_unit_stride = any(needs_unit_stride(branch.inputs[0], branch.nodes) for branch in later)
                with_unit_stride = with_unit_stride or needs_unit_stride(source, program.readers[source])
                copied[name] = source.dtype.quantized, with_unit_stride
        plain = [name for name, (is_quantized, _) in copied.items() if not is_quantized]
        looped = plain if len(plain) > _MOST_SPELLED_OUT else []
        found = self._copied_in_loop(looped, any(copied[name][1] for name in plain)) if looped else []
        return found + [x for name, needs in copied.items() if name not in looped for x in self._copy(name, *needs)]

    def _copied_in_loop(self, tensors: Sequence[Name], with_unit_stride: bool) -> list[Statement]:
        array, i, item = (identifier(name, self.taken) for name in ("given", "i", "cur"))
        addresses = Declarator(array, Initializer(tuple(Prefix("&", x) for x in tensors)), "")
        slot = Prefix("*", Subscript(Name(array), Name(i)))
        body = [
            declared(TENSOR, item, slot),
            *self._copy(Name(item), False, with_unit_stride),
            Assignment(slot, Name(item)),
        ]
        return [
            Declaration(f"{TENSOR}*", [addresses], is_tall=True),
            For(i, Token(0), Token(len(tensors)), body, "int"),
        ]

    def _copy(self, x: Name, is_quantized: bool, with_unit_stride: bool) -> list[Statement]:
        guard = [cuda_guard(x)] if self.function.guards_cuda and not is_quantized else []
        return [*guard, made_contiguous(x, with_unit_stride, 1 if is_quantized else self.function.alignment)]

    def _calls(self, program: CallList) -> list[Statement]:
        """A single chain of calls assigns to its input again and again. Otherwise each result gets a variable."""
        outputs, calls = program.outputs, [node for node in program.nodes if not node.is_leaf]
        empty = set(filter(concat_copies.is_empty_operand, calls)) - set(outputs)
        operands = {node: [s for s in node.sources if s not in empty] for node in calls if node not in empty}
        uses = Counter([*outputs, *(source for sources in operands.values() for source in sources)])
        is_chain = len(self.inputs) == 1 and all(uses[node] == 1 == len(operands[node]) for node in operands)
        is_chain = is_chain and len(outputs) == 1 and sum(source in program.inputs for source in uses.elements()) == 1
        permutes = (s for node in calls if node.op != "view" for s in node.sources if s.op == "permute")
        guarded = self._copied_views(program) if self.function.guards_cuda else set()
        inlined = (empty | {node for node in permutes if uses[node] == 1}) - guarded
        spelled: dict[Node, Expression] = dict(zip(program.inputs, self.inputs))
        found: list[Statement] = []
        for number, node in enumerate(calls):
            sources = [spelled[source] for source in node.sources]
            if node.mark:
                spelled[node] = sources[0]
                found += mark_statements(node.mark, sources[0])
                continue
            value = call_expression(node, sources, _LiteralSpeller(self, sources, found))
            remark = " ".join(comment_lines(self.function.comments.get(node, "")))
            if node in inlined:
                spelled[node] = value
            elif outputs == (node,):
                return [*found, Return(value, remark)]
            else:
                spelled[node] = name = self.inputs[0] if is_chain else Name(identifier(f"t{number}", self.taken))
                declaration = Declaration(TENSOR, [Declarator(name.name, value)], remark)
                found.append(Assignment(name, value, remark) if is_chain else declaration)
                found += [cuda_guard(name)] * (node in guarded)
        if len(outputs) == 1:
            return [*found, Return(spelled[outputs[0]])]
        return [*found, *(Assignment(Subscript(Name("out"), Token(at)), spelled[x]) for at, x in enumerate(outputs))]

    def _copied_views(self, program: CallList) -> set[Node]:
        """The permutes that are copied and whose input keeps its caller's strides, so that CUDA may misread them."""
        nodes, whole = program.nodes, self.program
        strided = {
            x
            for x, given in zip(program.inputs, whole.inputs)
            if not needs_contiguous(x, program.readers[x], program.outputs)
            and not needs_contiguous(given, whole.readers[given], whole.outputs)
        }
        copied = (node.sources[0] for node in nodes if node.op == "cont")
        return {view for view in copied if view.op == "permute" and view.sources[0] in strided}


def flat_definition(
    spec: FunctionSpec, inputs: Iterable[str], sizes: Sequence[str], body: list[Statement], title: str
) -> FunctionDefinition:
    """The function with this body. Its parameters are the context, the inputs, the sizes and the outputs."""
    count, parameters = len(spec.program.outputs), [CTX_PARAMETER, *(declared(TENSOR, name) for name in inputs)]
    for name, given in zip(sizes, spec.parameters or map(Parameter, sizes)):
        default = None if given.default is None else Token(str(given.default).lower())
        parameters.append(declared("bool" if given.is_flag else "int64_t", name, default))
    parameters += [declared(TENSOR, "out", length=count)] * (count > 1)
    return FunctionDefinition(f"static inline {TENSOR if count == 1 else 'void'}", spec.name, parameters, body, title)


def _chosen_by(flag: Expression, then: list[Statement], otherwise: list[Statement]) -> list[Statement]:
    """One body from two. The statements that both start with stand before the branch."""
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(then[:-1], otherwise[:-1]))))
    return [*then[:shared], If(flag, then[shared:]), *otherwise[shared:]]


def definition_of(spec: FunctionSpec) -> FunctionDefinition:
    builder = FlatBody(spec)
    body, title = builder.statements(), spec.title
    if spec.otherwise is not None:
        (flag,) = (builder.prelude.spelling[parameter.name] for parameter in spec.parameters or () if parameter.is_flag)
        body = _chosen_by(flag, body, FlatBody(spec.otherwise).statements())
        title = f"if {flag.text()}: {spec.title}\notherwise: {spec.otherwise.title}"
    return flat_definition(spec, (x.name for x in builder.inputs), builder.prelude.parameters, body, title)
