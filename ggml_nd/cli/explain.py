"""ggml-nd explain"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from ggml_nd.api import rewrite_for
from ggml_nd.cli.inputs import request_of, spec_text
from ggml_nd.emit.c import to_c
from ggml_nd.emit.explanation import explain, warnings_for
from ggml_nd.emit.listing import Function, function_of
from ggml_nd.emit.names import checked_function_name
from ggml_nd.emit.plan_json import to_json
from ggml_nd.emit.python import to_python
from ggml_nd.errors import GgmlNdError
from ggml_nd.notation.requests import pattern_in
from ggml_nd.notation.sizes import parse_assignments
from ggml_nd.planner.lowering import Rewrite
from ggml_nd.planner.options import Options
from ggml_nd.runtime import library
from ggml_nd.runtime.devices import Backend
from ggml_nd.shapes.moves import Request
from ggml_nd.shapes.questions import Question
from ggml_nd.verify.comparison import MismatchError, prove


@dataclass(frozen=True)
class Way:
    """One way through some Python, as calls."""

    function: Function
    head: list[str]  # the verdict and the proof
    proof: str
    sections: list[list[str]]
    notes: Sequence[str]
    warnings: Sequence[str]


def options_of(arguments: argparse.Namespace) -> Options:
    return Options(arguments.target, arguments.threads, arguments.view, arguments.native, ggml=arguments.ggml)


def planned(arguments: argparse.Namespace, request: Request, said: Sequence[Question] = ()) -> tuple[Rewrite, str]:
    """The calls, and how they were checked: at sizes of which `said` holds."""
    rewrite = rewrite_for(
        request, arguments.dtype, options_of(arguments), arguments.tune and (arguments.device or True)
    )
    try:
        return rewrite, str(prove(rewrite, Backend(library.default(), arguments.device or "cpu", 1), said=said))
    except GgmlNdError as error:
        if isinstance(error, MismatchError) or arguments.device is not None:
            raise
        return rewrite, f"not run: {error}"  # printing needs no native library


def report(proof: str, warnings: Sequence[str]) -> None:
    """What code alone does not show."""
    for line in (*([] if proof.startswith("checked") else [proof]), *warnings):
        print(line, file=sys.stderr)


def print_plan(arguments: argparse.Namespace, request: Request, passed: Sequence[str] = ()) -> None:
    rewrite, proof = planned(arguments, request)
    if arguments.format == "text":
        print(explain(rewrite, arguments.name, proof, passed), end="")
        return
    if arguments.format == "json":
        print(to_json(rewrite), end="")
    else:
        print((to_c if arguments.format == "c" else to_python)(function_of(rewrite, arguments.name, passed)), end="")
    report(proof, list(warnings_for(rewrite)))


def run(arguments: argparse.Namespace) -> int:
    checked_function_name(arguments.name)
    text, is_file = spec_text(arguments), arguments.function is not None or arguments.lines is not None
    if text is not None and (is_file or pattern_in(text) is None):
        from ggml_nd.cli.explain_python import print_python  # a pattern's start-up time matters

        print_python(arguments, text)
        return 0
    if is_file:
        raise GgmlNdError("--function and --lines pick Python from a file, and --axes needs neither")
    print_plan(arguments, request_of(arguments, text, parse_assignments(arguments.sizes)))
    return 0
