"""The statements of a printed function. C and Python differ only in how a Language spells them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ggml_nd.calls import concat_copies
from ggml_nd.calls.arguments import ArrayArgument, Bytes, Int, Named, Operand, whole_call
from ggml_nd.calls.call_list import CallList
from ggml_nd.calls.marks import WHOLE_NUMBERS, WHOLE_NUMBERS_DEMAND
from ggml_nd.calls.node import Node, needs_contiguous, needs_unit_stride
from ggml_nd.codegen.axis_names import copy_comments
from ggml_nd.codegen.names import checked_function_name, comment_lines, identifier
from ggml_nd.codegen.prelude import Parameter, Prelude, prelude_of
from ggml_nd.planner.rewrite import Rewrite
from ggml_nd.planner.shortcuts import shortcuts
from ggml_nd.shapes.dtypes import DType
from ggml_nd.shapes.moves import Slice
from ggml_nd.shapes.orders import GGML_DIMS
from ggml_nd.shapes.reals import Real, in_c
from ggml_nd.shapes.rendering import bracketed, sides
from ggml_nd.shapes.size import Atom, Size, render, symbol

DEFAULT_NAME = "rearrange"
CUDA_REMARK = "CUDA misreads transposed slices"
_MOST_SPELLED_OUT = 2  # more inputs are made contiguous in a loop


@dataclass(frozen=True)
class FunctionSpec:
    program: CallList
    name: str
    title: str = ""
    input_names: Sequence[str] = ("x",)
    comments: Mapping[Node, str] = field(default_factory=dict)
    labels: Mapping[Size, str] = field(default_factory=dict)
    guards_cuda: bool = False  # against a caller's view that its tiled copy would misread
    alignment: int = 1  # in bytes, of a caller's view that an op other than a copy may read
    reserved: Sequence[str] = ()  # names that its statements must leave alone
    shortcuts: Mapping[tuple[str, ...], CallList] = field(default_factory=dict)  # by the sizes that must be 1
    parameters: Sequence[Parameter] | None = None  # if the user fixed them
    otherwise: FunctionSpec | None = None  # for when the flag among them is false
    finite_inputs: frozenset[int] = frozenset()  # as in a Model

    @property
    def demands(self) -> list[str]:
        """What its caller has to test, as the calls cannot."""
        names = " and ".join(self.input_names[place] for place in sorted(self.finite_inputs))
        is_marked = any(node.args == (WHOLE_NUMBERS,) for node in self.program.nodes if node.op == "mark")
        return [f"{names} must hold no NaN or infinity"] * bool(names) + [WHOLE_NUMBERS_DEMAND] * is_marked


def _real_program(rewrite: Rewrite, comments: dict[Node, str]) -> CallList:
    """The calls as ggml gets them. Their comments are added to `comments`."""
    (result,) = rewrite.program.outputs
    real = concat_copies.real_calls([result])
    comments.update({real[node]: text for node, text in copy_comments(rewrite.request, result).items()})
    return replace(rewrite.program, outputs=(real[result],))


def function_of(rewrite: Rewrite, name: str, passed: Sequence[str] = ()) -> FunctionSpec:
    request = rewrite.request
    title = [request.text, *request.notes]
    if rewrite.dtype.quantized:
        title.append(f"for {rewrite.dtype.name}, whose blocks stay whole")
    if not rewrite.result.is_contiguous:
        title.append("the result is a strided view")
    slices = [move for move in request.moves if isinstance(move, Slice)]
    labels = {size: label for move in slices for size, label in ((move.start, "start"), (move.count, "count"))}
    labels |= {size: label for label, size in request.named_sizes.items()}
    options = rewrite.options
    guards_cuda = options.target.misreads_slices and not (options.native or rewrite.dtype.quantized)
    comments: dict[Node, str] = {}
    program = replace(_real_program(rewrite, comments), passed=tuple(passed))
    special = {shortcut.ones: _real_program(shortcut.rewrite, comments) for shortcut in shortcuts(rewrite)}
    if any(concat_copies.is_empty_operand(node) for branch in (program, *special.values()) for node in branch.nodes):
        title.append(concat_copies.REASON)
    return FunctionSpec(program, name, "\n".join(title), ("x",), comments, labels, guards_cuda, shortcuts=special)


class Language(ABC):
    prefix: str  # before ggml's names
    member: str  # between a tensor and its field
    division: str
    comment: str
    end: str

    @abstractmethod
    def opening(self, function: FunctionSpec, inputs: Sequence[str], prelude: Prelude) -> list[str]: ...

    @abstractmethod
    def checks(self, conditions: Sequence[str]) -> list[str]: ...

    @abstractmethod
    def sizes(self, definitions: Mapping[str, str]) -> list[str]: ...

    @abstractmethod
    def made_contiguous(self, tensor: str, with_unit_stride: bool, alignment: int) -> list[str]: ...

    @abstractmethod
    def cuda_guard(self, tensor: str) -> list[str]:
        """graph.copies.careful_copy, for strides that come at run time."""

    def loop(self, tensors: Sequence[str], statements: Callable[[str], list[str]], taken: set[str]) -> list[str]:
        """The same statements on each of the tensors, which they may replace."""
        return [line for tensor in tensors for line in statements(tensor)]

    @abstractmethod
    def branch(self, conditions: Sequence[str], body: Sequence[str]) -> list[str]: ...

    @abstractmethod
    def array(self, name: str, array: ArrayArgument, values: Sequence[str]) -> str: ...

    @abstractmethod
    def number(self, argument: float | Int, text: str) -> str: ...

    @abstractmethod
    def declared(self, name: str) -> str: ...

    @abstractmethod
    def returned(self, results: Sequence[str]) -> list[str]: ...

    @abstractmethod
    def closing(self) -> list[str]: ...


class _Writer:
    def __init__(self, function: FunctionSpec, language: Language) -> None:
        self.function, self.language, self.program = function, language, function.program
        self.taken = {"ctx", "out", "ggml"} | {checked_function_name(function.name)} - {*function.input_names}
        self.taken |= {identifier(name, set()) for name in function.reserved}
        self.inputs = [identifier(name, self.taken) for name in function.input_names]
        extents = [[f"{name}{language.member}ne[{dim}]" for dim in range(GGML_DIMS)] for name in self.inputs]
        count = f"{language.prefix}ggml_nelements({self.inputs[0]})" if self.inputs else ""
        fixed = None if function.parameters is None else [parameter.name for parameter in function.parameters]
        tested = [symbol(name) for ones in function.shortcuts for name in ones]
        every = (*self.program.outputs, *(node for branch in function.shortcuts.values() for node in branch.outputs))
        whole = replace(self.program, outputs=every)
        self.prelude = prelude_of(whole, extents, count, function.labels, self.taken, fixed, tested)
        self.lines: list[str] = []

    def size(self, size: Size, without: Atom | None = None) -> str:
        spelling = self.prelude.spelling
        if without is not None:
            spelling = {atom: text for atom, text in spelling.items() if atom != without}
        return render(size, spelling, self.language.division)

    def body(self) -> list[str]:
        language, program, spelling = self.language, self.program, self.prelude.spelling
        for checks, definitions in self.prelude.stages:
            self.lines += language.checks([check.render(spelling, language.division) for check in checks])
            self.lines += language.sizes(
                {spelling[atom]: self.size(value, atom) for atom, value in definitions.items()}
            )
        self.lines += [""] * bool(self.lines)
        is_contiguous = self._write_copies_of_inputs(program)
        for ones, branch in self.function.shortcuts.items():
            before, self.lines = self.lines, []
            if not is_contiguous:
                self._write_copies_of_inputs(branch)
            self._write_calls(branch)
            self.lines = before + language.branch([f"{spelling[name]} == 1" for name in ones], self.lines)
        self._write_calls(program)
        return self.lines

    def _write_copies_of_inputs(self, program: CallList) -> bool:
        """Makes those contiguous that have to be, and says whether there are any."""
        later = [branch for branch in self.function.shortcuts.values() if program is self.program]
        copied: dict[str, tuple[bool, bool]] = {}  # whether each is quantized, and whether it needs a unit stride
        for source, name in zip(program.inputs, self.inputs):
            if needs_contiguous(source, program.readers[source], program.outputs):
                with_unit_stride = any(needs_unit_stride(branch.inputs[0], branch.nodes) for branch in later)
                with_unit_stride = with_unit_stride or needs_unit_stride(source, program.readers[source])
                copied[name] = source.dtype.quantized, with_unit_stride
        plain = [name for name, (is_quantized, _) in copied.items() if not is_quantized]
        looped = set(plain if len(plain) > _MOST_SPELLED_OUT else ())
        if looped:
            with_unit_stride = any(copied[name][1] for name in plain)
            self.lines += self.language.loop(plain, lambda x: self._copy(x, False, with_unit_stride), self.taken)
        self.lines += [
            line for name, needs in copied.items() if name not in looped for line in self._copy(name, *needs)
        ]
        return bool(copied)

    def _copy(self, name: str, is_quantized: bool, with_unit_stride: bool) -> list[str]:
        guard = self.language.cuda_guard(name) if self.function.guards_cuda and not is_quantized else []
        alignment = 1 if is_quantized else self.function.alignment
        return guard + self.language.made_contiguous(name, with_unit_stride, alignment)

    def _write_calls(self, program: CallList) -> None:
        language, outputs = self.language, program.outputs
        calls = [node for node in program.nodes if node.op != "leaf"]
        empty = set(filter(concat_copies.is_empty_operand, calls)) - set(outputs)
        operands = {node: [s for s in node.sources if s not in empty] for node in calls if node not in empty}
        uses = Counter([*outputs, *(source for sources in operands.values() for source in sources)])
        is_chain = len(self.inputs) == 1 and all(uses[node] == 1 == len(operands[node]) for node in operands)
        is_chain = is_chain and len(outputs) == 1 and sum(source in program.inputs for source in uses.elements()) == 1
        inlined = empty | {
            s for node in calls for s in node.sources if s.op == "permute" and uses[s] == 1 and node.op != "view"
        }
        guarded = self._copied_views(program) if self.function.guards_cuda else set()
        inlined -= guarded
        text = dict(zip(program.inputs, self.inputs))
        for number, node in enumerate(calls):
            if node.op == "mark":
                text[node] = text[node.sources[0]]
                self.lines += [statement.format(x=text[node]) for statement in node.args[0].statements]
                continue
            expression = self._call(node, [text[source] for source in node.sources])
            remark = "".join(
                f" {language.comment} {line}" for line in comment_lines(self.function.comments.get(node, ""))
            )
            if node in inlined:
                text[node] = expression
            elif outputs == (node,):
                self.lines.append(language.returned([expression])[0] + remark)
                return
            else:
                text[node] = self.inputs[0] if is_chain else identifier(f"t{number}", self.taken)
                target = text[node] if is_chain else language.declared(text[node])
                self.lines.append(f"{target} = {expression}{language.end}{remark}")
                if node in guarded:
                    self.lines += language.cuda_guard(text[node])
        self.lines += language.returned([text[node] for node in outputs])

    def _copied_views(self, program: CallList) -> set[Node]:
        """Permutes of an input that keeps its caller's strides, which are then copied."""
        nodes, whole = program.nodes, self.program
        strided = {
            x
            for x, given in zip(program.inputs, whole.inputs)
            if not needs_contiguous(x, program.readers[x], program.outputs)
            and not needs_contiguous(given, whole.readers[given], whole.outputs)
        }
        copied = (node.sources[0] for node in nodes if node.op == "cont")
        return {view for view in copied if view.op == "permute" and view.sources[0] in strided}

    def _call(self, node: Node, sources: Sequence[str]) -> str:
        return call_text(node, sources, self.size, self.language, self._array)

    def _array(self, array: ArrayArgument) -> str:
        name = identifier("axes" if array.c_type == "int" else "shape", self.taken)
        self.lines.append(self.language.array(name, array, [self.size(value) for value in array.values]))
        return name


def argument_text(
    argument: Any, source: str, size: Callable[[Size], str], language: Language, array: Callable[[ArrayArgument], str]
) -> str:
    """`source` is the call's first operand. `array` declares one, and gives its name."""
    match argument:
        case None:
            return "NULL"
        case Named(text):
            return text
        case Bytes(0):
            return "0"
        case Bytes(elements):
            return f"{language.prefix}ggml_row_size({source}{language.member}type, {size(elements)})"
        case Int(value):
            return language.number(argument, size(value))
        case ArrayArgument():
            return array(argument)
        case DType():
            return f"{language.prefix}GGML_TYPE_{argument.name.upper()}"
        case float():
            return language.number(argument, repr(argument))
        case Real():
            return f"(float) {in_c(argument, size).removeprefix('(double) ')}"
    return size(argument)


def call_text(
    node: Node,
    sources: Sequence[str],
    size: Callable[[Size], str],
    language: Language,
    array: Callable[[ArrayArgument], str],
) -> str:
    if node.op == "choose":
        return f"{' < '.join(bracketed(size(side), '?') for side in sides(node.args[0]))} ? {sources[0]} : {sources[1]}"
    name, arguments = whole_call(node)
    first = sources[0] if sources else ""
    spelled = [
        sources[item.place] if isinstance(item, Operand) else argument_text(item, first, size, language, array)
        for item in arguments
    ]
    return f"{language.prefix}{name}({', '.join(['ctx', *spelled])})"


def _chosen_by(flag: str, then: list[str], otherwise: list[str], language: Language) -> list[str]:
    """One body from two, which share the statements that they start with."""
    shared = 0
    for index, (line, other) in enumerate(zip(then, otherwise)):
        if not line.startswith((" ", "}")) and not other.startswith((" ", "}")):
            shared = index
        if line != other:
            break
    return [*then[:shared], *language.branch([flag], then[shared:]), *otherwise[shared:]]


def listing(function: FunctionSpec, language: Language) -> str:
    writer = _Writer(function, language)
    prelude, body, title = writer.prelude, writer.body(), comment_lines(function.title)
    if function.otherwise is not None:
        other = _Writer(function.otherwise, language)
        (flag,) = (prelude.spelling[parameter.name] for parameter in function.parameters or () if parameter.is_flag)
        body = _chosen_by(flag, body, other.body(), language)
        title = comment_lines(f"if {flag}: {function.title}\notherwise: {function.otherwise.title}")
        prelude = replace(
            prelude, unused=[name for name in prelude.unused if name in other.prelude.unused and name != flag]
        )
    opening = language.opening(function, writer.inputs, prelude)
    lines = [*(f"{language.comment} {line}" for line in title), *opening, *(f"    {line}".rstrip() for line in body)]
    return "\n".join([*lines, *language.closing()]) + "\n"


def body_of(function: FunctionSpec, language: Language) -> tuple[Prelude, list[str]]:
    """The statements alone, to stand in a branch of another function."""
    writer = _Writer(function, language)
    return writer.prelude, writer.body()
