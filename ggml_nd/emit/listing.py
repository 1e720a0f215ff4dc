"""The statements of a printed function. C and Python differ only in how a Language spells them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ggml_nd.emit.axes import copy_comments
from ggml_nd.emit.names import checked_function_name, comment_lines, identifier
from ggml_nd.emit.prelude import Prelude, prelude_of
from ggml_nd.graph import concat_copies
from ggml_nd.graph.node import Node, needs_contiguous, needs_unit_stride
from ggml_nd.graph.program import Program
from ggml_nd.graph.spelling import Array, Bytes, Int, spell
from ggml_nd.planner.lowering import Rewrite
from ggml_nd.shapes.dtypes import DType
from ggml_nd.shapes.moves import Slice
from ggml_nd.shapes.orders import GGML_DIMS
from ggml_nd.shapes.size import Atom, Size, render

DEFAULT_NAME = "rearrange"
CUDA_REMARK = "CUDA misreads transposed slices"


@dataclass(frozen=True)
class Function:
    program: Program
    name: str
    title: str = ""
    input_names: Sequence[str] = ("x",)
    comments: Mapping[Node, str] = field(default_factory=dict)
    labels: Mapping[Size, str] = field(default_factory=dict)
    guards_cuda: bool = False  # against a caller's view that its tiled copy would misread
    reserved: Sequence[str] = ()  # names that its statements must leave alone


def function_of(rewrite: Rewrite, name: str, passed: Sequence[str] = ()) -> Function:
    request, program = rewrite.request, rewrite.program
    title = [request.text, *request.notes]
    if rewrite.dtype.quantized:
        title.append(f"for {rewrite.dtype.name}, whose blocks stay whole")
    if not rewrite.result.is_contiguous:
        title.append("the result is a strided view")
    slices = [move for move in request.moves if isinstance(move, Slice)]
    labels = {size: label for move in slices for size, label in ((move.start, "start"), (move.count, "count"))}
    labels |= {size: label for label, size in request.named_sizes.items()}
    guards_cuda = rewrite.options.target in ("any", "cuda") and not (rewrite.options.native or rewrite.dtype.quantized)
    if any(map(concat_copies.is_concat_copy, program.nodes)):
        title.append(concat_copies.REASON)
    real = concat_copies.real_calls(program.outputs)
    comments = {real[node]: text for node, text in copy_comments(request, program.outputs[0]).items()}
    program = replace(program, outputs=(real[program.outputs[0]],), passed=tuple(passed))
    return Function(program, name, "\n".join(title), comments=comments, labels=labels, guards_cuda=guards_cuda)


class Language(ABC):
    prefix: str  # before ggml's names
    member: str  # between a tensor and its field
    division: str
    comment: str
    end: str

    @abstractmethod
    def opening(self, function: Function, inputs: Sequence[str], prelude: Prelude) -> list[str]: ...

    @abstractmethod
    def checks(self, conditions: Sequence[str]) -> list[str]: ...

    @abstractmethod
    def sizes(self, definitions: Mapping[str, str]) -> list[str]: ...

    @abstractmethod
    def made_contiguous(self, tensor: str, with_unit_stride: bool) -> list[str]: ...

    @abstractmethod
    def cuda_guard(self, tensor: str) -> list[str]:
        """graph.copies.careful_copy, for strides that come at run time."""

    @abstractmethod
    def array(self, name: str, array: Array, values: Sequence[str]) -> str: ...

    @abstractmethod
    def number(self, argument: float | Int, text: str) -> str: ...

    @abstractmethod
    def declared(self, name: str) -> str: ...

    @abstractmethod
    def returned(self, results: Sequence[str]) -> list[str]: ...

    @abstractmethod
    def closing(self) -> list[str]: ...


class _Writer:
    def __init__(self, function: Function, language: Language) -> None:
        self.function, self.language, self.program = function, language, function.program
        self.taken = {"ctx", "out", "ggml"} | {checked_function_name(function.name)} - {*function.input_names}
        self.taken |= {identifier(name, set()) for name in function.reserved}
        self.inputs = [identifier(name, self.taken) for name in function.input_names]
        extents = [[f"{name}{language.member}ne[{dim}]" for dim in range(GGML_DIMS)] for name in self.inputs]
        count = f"{language.prefix}ggml_nelements({self.inputs[0]})" if self.inputs else ""
        self.prelude = prelude_of(self.program, extents, count, function.labels, self.taken)
        self.lines: list[str] = []

    def size(self, size: Size, without: Atom | None = None) -> str:
        spelling = {atom: text for atom, text in self.prelude.spelling.items() if atom != without}
        return render(size, spelling, self.language.division)

    def write(self) -> str:
        language, program, spelling = self.language, self.program, self.prelude.spelling
        for checks, definitions in self.prelude.stages:
            self.lines += language.checks([check.render(spelling, language.division) for check in checks])
            self.lines += language.sizes(
                {spelling[atom]: self.size(value, atom) for atom, value in definitions.items()}
            )
        self.lines += [""] * bool(self.lines)
        for source, name in zip(program.inputs, self.inputs):
            if needs_contiguous(source, program.nodes, program.outputs):
                if self.function.guards_cuda and not source.dtype.quantized:
                    self.lines += language.cuda_guard(name)
                self.lines += language.made_contiguous(name, needs_unit_stride(source, program.nodes))
        self._write_calls()
        title = [f"{language.comment} {line}" for line in comment_lines(self.function.title)]
        opening = language.opening(self.function, self.inputs, self.prelude)
        body = [f"    {line}".rstrip() for line in self.lines]
        return "\n".join([*title, *opening, *body, *language.closing()]) + "\n"

    def _write_calls(self) -> None:
        language, outputs = self.language, self.program.outputs
        calls = [node for node in self.program.nodes if node.op != "leaf"]
        empty = set(filter(concat_copies.is_empty_operand, calls)) - set(outputs)
        operands = {node: [s for s in node.sources if s not in empty] for node in calls if node not in empty}
        uses = Counter([*outputs, *(source for sources in operands.values() for source in sources)])
        is_chain = len(self.inputs) == 1 and all(uses[node] == 1 == len(operands[node]) for node in operands)
        is_chain = is_chain and len(outputs) == 1
        inlined = empty | {
            s for node in calls for s in node.sources if s.op == "permute" and uses[s] == 1 and node.op != "view"
        }
        guarded = self._copied_views() if self.function.guards_cuda else set()
        inlined -= guarded
        text = dict(zip(self.program.inputs, self.inputs))
        for number, node in enumerate(calls):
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

    def _copied_views(self) -> set[Node]:
        """Permutes of an input that keeps its caller's strides, which are then copied."""
        nodes = self.program.nodes
        strided = [x for x in self.program.inputs if not needs_contiguous(x, nodes, self.program.outputs)]
        copied = (node.sources[0] for node in nodes if node.op == "cont")
        return {view for view in copied if view.op == "permute" and view.sources[0] in strided}

    def _call(self, node: Node, sources: Sequence[str]) -> str:
        name, arguments = spell(node)
        spelled = [self._argument(argument, sources[0]) for argument in arguments]
        return f"{self.language.prefix}{name}({', '.join(['ctx', *sources, *spelled])})"

    def _argument(self, argument: Any, source: str) -> str:
        language = self.language
        match argument:
            case Bytes(0):
                return "0"
            case Bytes(elements):
                return f"{language.prefix}ggml_row_size({source}{language.member}type, {self.size(elements)})"
            case Int(value):
                return language.number(argument, self.size(value))
            case Array(c_type, values):
                name = identifier("axes" if c_type == "int" else "shape", self.taken)
                self.lines.append(language.array(name, argument, [self.size(value) for value in values]))
                return name
            case DType():
                return f"{language.prefix}GGML_TYPE_{argument.name.upper()}"
            case float():
                return language.number(argument, repr(argument))
        return self.size(argument)


def listing(function: Function, language: Language) -> str:
    return _Writer(function, language).write()


def body_of(function: Function, language: Language) -> tuple[Prelude, list[str]]:
    """The statements alone, to stand in a branch of another function."""
    writer = _Writer(function, language)
    writer.write()
    return writer.prelude, writer.lines
