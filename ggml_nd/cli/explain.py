"""ggml-nd explain"""

from __future__ import annotations

import argparse
import sys

from ggml_nd.api import rewrite_for
from ggml_nd.cli.inputs import request_of, spec_text
from ggml_nd.emit.c import to_c
from ggml_nd.emit.explanation import explain, warnings_for
from ggml_nd.emit.listing import function_of
from ggml_nd.emit.names import checked_function_name
from ggml_nd.emit.plan_json import to_json
from ggml_nd.emit.python import to_python
from ggml_nd.errors import GgmlNdError
from ggml_nd.notation.sizes import parse_assignments
from ggml_nd.planner.lowering import Rewrite
from ggml_nd.planner.options import Options
from ggml_nd.runtime import library
from ggml_nd.runtime.devices import Backend
from ggml_nd.verify.comparison import MismatchError, prove


def _proof(rewrite: Rewrite, device: str | None) -> tuple[bool, str]:
    try:
        return True, str(prove(rewrite, Backend(library.default(), device or "cpu", 1)))
    except GgmlNdError as error:
        if isinstance(error, MismatchError) or device is not None:
            raise
        return False, f"not run: {error}"  # printing needs no native library


def run(arguments: argparse.Namespace) -> int:
    name = checked_function_name(arguments.name)
    request = request_of(arguments, spec_text(arguments), parse_assignments(arguments.sizes))
    options = Options(arguments.target, arguments.threads, arguments.view, arguments.native, ggml=arguments.ggml)
    rewrite = rewrite_for(request, arguments.dtype, options, arguments.tune and (arguments.device or True))
    is_proven, proof = _proof(rewrite, arguments.device)
    if arguments.format == "text":
        print(explain(rewrite, name, proof), end="")
        return 0
    if arguments.format == "json":
        print(to_json(rewrite), end="")
    else:
        print((to_c if arguments.format == "c" else to_python)(function_of(rewrite, name)), end="")
    if not is_proven:
        print(proof, file=sys.stderr)
    for line in warnings_for(rewrite):
        print(line, file=sys.stderr)
    return 0
