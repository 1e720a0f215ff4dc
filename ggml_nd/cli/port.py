"""ggml-nd port"""

from __future__ import annotations

import argparse
from dataclasses import fields

from ggml_nd.tools.port.command import PortTask, write_port


def run(arguments: argparse.Namespace) -> int:
    job = PortTask(**{field.name: getattr(arguments, field.name) for field in fields(PortTask)})
    return 0 if write_port(job) else 1
