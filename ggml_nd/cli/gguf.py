"""ggml-nd gguf"""

from __future__ import annotations

import argparse

from ggml_nd.tools.gguf.command import Rearrangement, print_tensors, write_copy
from ggml_nd.weights.model import read_model


def run(arguments: argparse.Namespace) -> int:
    model = read_model(arguments.file)
    if arguments.action == "ls":
        print_tensors(model, arguments.json)
    elif arguments.action == "fold":
        write_copy(model, arguments.output, arguments.force, None)
    else:
        rearrangement = Rearrangement(arguments.pattern, arguments.sizes, arguments.tensor, arguments.rows)
        write_copy(model, arguments.output, arguments.force, rearrangement)
    return 0
