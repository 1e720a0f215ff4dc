"""ggml-nd check"""

from __future__ import annotations

import argparse
import re

from ggml_nd.cli.inputs import read_text, spec_text, typed_spec
from ggml_nd.tools.check.command import verdict_on
from ggml_nd.tools.check.cpp.preprocessor import CFile

_PART_OF_FILE = re.compile(r"(.+\.py)::?([\w.-]+)")


def run(arguments: argparse.Namespace) -> int:
    code, match = read_text(arguments.file), _PART_OF_FILE.fullmatch(arguments.spec or "")
    text, part = (read_text(match[1]), match[2]) if match else (spec_text(arguments), None)
    file = CFile(code, arguments.file, arguments.folders, arguments.defined, arguments.undefined)
    spec = typed_spec(arguments, text)
    verdict = verdict_on(file, arguments.function, arguments.lines, spec, part, arguments.inputs, arguments.results)
    print(verdict.text)
    return 0 if verdict.is_right else 1
