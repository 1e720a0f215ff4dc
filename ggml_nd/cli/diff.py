"""ggml-nd diff"""

from __future__ import annotations

import argparse
from dataclasses import fields

from ggml_nd.tools.diff.command import DiffTask, compare_run


def run(arguments: argparse.Namespace) -> int:
    job = DiffTask(**{field.name: getattr(arguments, field.name) for field in fields(DiffTask)})
    return 0 if compare_run(job) else 1
