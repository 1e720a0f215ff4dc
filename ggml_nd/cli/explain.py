"""ggml-nd explain"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from ggml_nd.cli.inputs import spec_text, typed_spec
from ggml_nd.planner.options import Options
from ggml_nd.tools.explain.command import print_explanation
from ggml_nd.tools.explain.plans import ExplainTask


def run(arguments: argparse.Namespace) -> int:
    choices = {name: getattr(arguments, name) for name in ("target", "threads", "view", "native", "ggml")}
    flags = {name: getattr(arguments, name) for name in ("function", "lines", "format", "name", "tune", "device")}
    path = Path(arguments.spec) if os.path.isfile(arguments.spec or "") else None
    spec = typed_spec(arguments, spec_text(arguments))
    print_explanation(ExplainTask(spec, path, options=Options.given(**choices), **flags))
    return 0
