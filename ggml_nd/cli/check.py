"""ggml-nd check"""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping

from ggml_nd.check.cpp.block import read_block
from ggml_nd.check.cpp.preprocessor import CFile
from ggml_nd.check.spec import Spec, spec_of
from ggml_nd.check.verdict import Question, check
from ggml_nd.cli.inputs import read_text, request_of, spec_text
from ggml_nd.errors import GgmlNdError
from ggml_nd.notation.sizes import parse_meanings
from ggml_nd.runtime import library
from ggml_nd.runtime.devices import Backend
from ggml_nd.shapes.dtypes import dtype_of


def _mentions(text: str, name: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text))


def _line_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*L?(\d{1,9})(?:\s*(?:[-,:\N{EN DASH}]|\.\.)\s*L?(\d{1,9}))?\s*", text)
    if match is None or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise GgmlNdError(f"--lines takes a first and a last line, as in 55-77, not {text!r}")
    return int(match[1]), int(match[2] or match[1])


def run(arguments: argparse.Namespace) -> int:
    code, text, sizes = read_text(arguments.file), spec_text(arguments), parse_meanings(arguments.sizes)
    dtype = dtype_of(arguments.dtype)
    if dtype.quantized:
        raise GgmlNdError(
            "check takes unquantized types; code that is right for f32 and keeps rows whole is right here too"
        )
    file = CFile(code, arguments.file, arguments.folders, arguments.defined, arguments.undefined)
    block = read_block(file, arguments.function, None if arguments.lines is None else _line_range(arguments.lines))

    # A size that only the code names is not the spec's business.
    words, whole = f"{text or ''} {arguments.shape or ''}", block.declarations.root.text
    for_spec = {
        name: size
        for name, size in sizes.items()
        if isinstance(size, int)
        and (_mentions(words, name) or name.rpartition(".")[2].rstrip("0123456789") not in whole)
    }

    def spec_with(numbers: Mapping[str, int]) -> Spec:
        return spec_of(request_of(arguments, text, numbers))

    question = Question(
        block,
        spec_with(for_spec),
        dtype,
        sizes,
        list(for_spec),
        arguments.inputs,
        arguments.results,
        lambda: spec_with({}) if for_spec else None,
    )
    verdict = check(question, Backend(library.default(), "cpu", None))
    print(verdict.text)
    return 0 if verdict.is_right else 1
