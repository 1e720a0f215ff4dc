"""ggml-nd check"""

from __future__ import annotations

import argparse

from ggml_nd.check.verdict import check, mentions
from ggml_nd.cli.inputs import read_text, request_of, spec_text
from ggml_nd.errors import GgmlNdError
from ggml_nd.notation.c_source import parse_c
from ggml_nd.notation.sizes import parse_meanings
from ggml_nd.runtime import library
from ggml_nd.runtime.devices import Backend
from ggml_nd.shapes.dtypes import dtype_of


def run(arguments: argparse.Namespace) -> int:
    code, text, sizes = read_text(arguments.file), spec_text(arguments), parse_meanings(arguments.sizes)
    # A size that only the code names is not the spec's business.
    spec = f"{text or ''} {arguments.shape or ''}"
    for_spec = {
        name: size
        for name, size in sizes.items()
        if isinstance(size, int) and (mentions(spec, name) or not mentions(code.replace("->", "."), name))
    }
    request, dtype = request_of(arguments, text, for_spec), dtype_of(arguments.dtype)
    if dtype.quantized:
        raise GgmlNdError(
            "check takes unquantized types; code that is right for f32 and keeps rows whole is right here too"
        )
    verdict = check(parse_c(code, arguments.function), request, sizes, dtype, Backend(library.default(), "cpu", None))
    print(verdict.text)
    return 0 if verdict.is_right else 1
