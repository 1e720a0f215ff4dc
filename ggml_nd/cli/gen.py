"""ggml-nd gen"""

from __future__ import annotations

import argparse
import sys

from ggml_nd.cli.inputs import read_text
from ggml_nd.tools.gen.header import update_header
from ggml_nd.weights.atomic import output_path


def run(arguments: argparse.Namespace) -> int:
    text, output = read_text(arguments.file), output_path(arguments.output)
    if not update_header(text, arguments.file, output, is_dry_run=arguments.check) and arguments.check:
        print(f"{output} is stale; run: ggml-nd gen {arguments.file} -o {output}", file=sys.stderr)
        return 1
    return 0
