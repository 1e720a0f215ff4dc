"""Reads the code and the SPEC that `check` was given, and asks for the verdict."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from string import digits

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.source.given_values import parse_given_shapes, parse_lines
from ggml_nd.frontends.source.selection import Selection, from_file, from_pasted
from ggml_nd.frontends.source.state import Task
from ggml_nd.patterns.requests import cleaned, pattern_in
from ggml_nd.patterns.sizes import parse_meanings
from ggml_nd.runtime import library
from ggml_nd.runtime.devices import Backend
from ggml_nd.shapes.dtypes import dtype_of
from ggml_nd.shapes.size import Size
from ggml_nd.tools.check.cpp.block import read_block
from ggml_nd.tools.check.cpp.preprocessor import CFile
from ggml_nd.tools.check.python_spec import python_specs
from ggml_nd.tools.check.spec import Spec, spec_of
from ggml_nd.tools.check.verdict import CheckTask, Verdict, check
from ggml_nd.tools.specs import TypedSpec

_FLAG = re.compile(r"=\s*(?:(true)|false)\b", re.I)


def _read_spec(text: str | None, part: str | None) -> str | Selection | None:
    """A pattern, or Python, or None for --axes. `part` names a function or some lines of the text."""
    if text is None or part is None:
        return text if text is None or pattern_in(text) is not None else from_pasted(cleaned(text))
    return from_file(text, None, parse_lines(part)) if part[0].isdigit() else from_file(text, part, None)


def _numbers_of_spec(sizes: Mapping[str, Size], spec: str, code: str) -> dict[str, int]:
    """The numbers that the user gave for the spec.

    It omits those that only the code names, and keywords such as `dim` in `f(dim=1)`.
    """
    return {
        name: size
        for name, size in sizes.items()
        if isinstance(size, int)
        if re.search(rf"(?<!\w){re.escape(name)}(?![\w=])", spec) or name.rpartition(".")[2].rstrip(digits) not in code
    }


def verdict_on(
    file: CFile,
    function: str | None,
    lines: str | None,
    typed: TypedSpec,
    spec_part: str | None,
    inputs: Sequence[str],
    results: Sequence[str],
) -> Verdict:
    """`function` and `lines` pick the code from the file. `inputs` and `results` name its tensors, if the user did."""
    spec = _read_spec(typed.text, spec_part)
    sizes = parse_meanings(_FLAG.sub(lambda match: "=1" if match[1] else "=0", word) for word in typed.sizes)
    dtype = dtype_of(typed.dtype)
    if dtype.quantized:
        raise GgmlNdError(
            "check takes unquantized types; code that is right for f32 and keeps rows whole is right here too"
        )
    block = read_block(file, function, None if lines is None else parse_lines(lines))

    texts = map(ast.unparse, spec.statements) if isinstance(spec, Selection) else [spec or ""]
    shapes = [shape.partition("=")[2] or shape for shape in typed.shapes]
    for_spec = _numbers_of_spec(sizes, " ".join([*texts, *shapes]), block.declarations.root.text)

    def specs_with(numbers: Mapping[str, int]) -> list[Spec]:
        if not isinstance(spec, Selection):
            return [spec_of(typed.request(numbers))]
        specs = python_specs(Task(spec, numbers, parse_given_shapes(typed.shapes)))
        return sorted(specs, key=lambda way: way.equalities)

    first, *others = specs_with(for_spec)
    question = CheckTask(
        block,
        first,
        dtype,
        sizes,
        list(for_spec),
        inputs,
        results,
        lambda: specs_with({})[0] if for_spec else None,
    )
    return check(question, others, Backend(library.default(), "cpu", None))
