"""The command's inputs: text files, and the arguments that make up a SPEC."""

from __future__ import annotations

import argparse
import os
import sys

from ggml_nd.errors import GgmlNdError
from ggml_nd.tools.specs import TypedSpec

_MAX_FILE_CHARACTERS = 2_000_000


def read_text(path: str) -> str:
    """`-` is standard input."""
    with open(
        sys.stdin.fileno() if path == "-" else path, encoding="utf-8-sig", errors="replace", closefd=path != "-"
    ) as file:
        text = file.read(_MAX_FILE_CHARACTERS + 1)
    if len(text) > _MAX_FILE_CHARACTERS:
        raise GgmlNdError(f"{path} is too long: a file may have at most {_MAX_FILE_CHARACTERS:,} characters")
    if "\0" in text:
        raise GgmlNdError(f"{path} is not UTF-8 text; if it is UTF-16, save it as UTF-8")
    return text


def spec_text(arguments: argparse.Namespace) -> str | None:
    """SPEC itself, or the contents of the file that it names. None if --axes stands in for it."""
    spec: str | None = arguments.spec
    if arguments.axes is not None:
        if spec is not None:
            raise GgmlNdError("give either a pattern or --axes, not both")
        return None
    if spec is None and (arguments.file == "-" or sys.stdin is None or sys.stdin.isatty()):
        raise GgmlNdError('give a pattern such as "b h w c -> b c h w", a line of PyTorch, or --shape with --axes')
    if spec is None or spec == "-" or os.path.exists(spec) or (spec.endswith((".py", ".txt")) and " " not in spec):
        return read_text(spec or "-")
    return spec


def typed_spec(arguments: argparse.Namespace, text: str | None) -> TypedSpec:
    return TypedSpec(text, arguments.axes, arguments.shapes, arguments.sizes, arguments.dtype)
