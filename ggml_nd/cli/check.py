"""ggml-nd check"""

from __future__ import annotations

import argparse
import ast
import re
from collections.abc import Mapping
from string import digits

from ggml_nd.check.cpp.block import read_block
from ggml_nd.check.cpp.preprocessor import CFile
from ggml_nd.check.python_spec import python_specs
from ggml_nd.check.spec import Spec, spec_of
from ggml_nd.check.verdict import Question, check
from ggml_nd.cli.inputs import read_text, request_of, spec_text
from ggml_nd.errors import GgmlNdError
from ggml_nd.notation.given import parse_given_shapes, parse_lines
from ggml_nd.notation.python.selection import Selection, from_file, from_pasted
from ggml_nd.notation.python.state import Task
from ggml_nd.notation.requests import cleaned, pattern_in
from ggml_nd.notation.sizes import parse_meanings
from ggml_nd.runtime import library
from ggml_nd.runtime.devices import Backend
from ggml_nd.shapes.dtypes import dtype_of
from ggml_nd.shapes.size import Size

_PART_OF_FILE = re.compile(r"(.+\.py)::?([\w.-]+)")
_FLAG = re.compile(r"=\s*(?:(true)|false)\b", re.I)


def _read_spec(arguments: argparse.Namespace) -> str | Selection | None:
    """A pattern, or Python, or None for --axes."""
    if (match := _PART_OF_FILE.fullmatch(arguments.spec or "")) is None:
        text = spec_text(arguments)
        return text if text is None or pattern_in(text) is not None else from_pasted(cleaned(text))
    code, part = read_text(match[1]), match[2]
    return from_file(code, None, parse_lines(part)) if part[0].isdigit() else from_file(code, part, None)


def _numbers_of_spec(sizes: Mapping[str, Size], spec: str, code: str) -> dict[str, int]:
    """A size that only the code names is not the spec's business, nor is the `dim` of `f(dim=1)`."""
    return {
        name: size
        for name, size in sizes.items()
        if isinstance(size, int)
        if re.search(rf"(?<!\w){re.escape(name)}(?![\w=])", spec) or name.rpartition(".")[2].rstrip(digits) not in code
    }


def run(arguments: argparse.Namespace) -> int:
    code, spec = read_text(arguments.file), _read_spec(arguments)
    sizes = parse_meanings(_FLAG.sub(lambda match: "=1" if match[1] else "=0", word) for word in arguments.sizes)
    dtype = dtype_of(arguments.dtype)
    if dtype.quantized:
        raise GgmlNdError(
            "check takes unquantized types; code that is right for f32 and keeps rows whole is right here too"
        )
    file = CFile(code, arguments.file, arguments.folders, arguments.defined, arguments.undefined)
    block = read_block(file, arguments.function, None if arguments.lines is None else parse_lines(arguments.lines))

    texts = map(ast.unparse, spec.statements) if isinstance(spec, Selection) else [spec or ""]
    shapes = [shape.partition("=")[2] or shape for shape in arguments.shapes]
    for_spec = _numbers_of_spec(sizes, " ".join([*texts, *shapes]), block.declarations.root.text)

    def specs_with(numbers: Mapping[str, int]) -> list[Spec]:
        if not isinstance(spec, Selection):
            return [spec_of(request_of(arguments, spec, numbers))]
        specs = python_specs(Task(spec, numbers, parse_given_shapes(arguments.shapes)))
        return sorted(specs, key=lambda way: way.equalities)

    first, *others = specs_with(for_spec)
    question = Question(
        block,
        first,
        dtype,
        sizes,
        list(for_spec),
        arguments.inputs,
        arguments.results,
        lambda: specs_with({})[0] if for_spec else None,
    )
    verdict = check(question, others, Backend(library.default(), "cpu", None))
    print(verdict.text)
    return 0 if verdict.is_right else 1
