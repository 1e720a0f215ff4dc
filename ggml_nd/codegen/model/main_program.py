"""A port's main.c: the template, with what it must know of this model."""

from __future__ import annotations

from typing import NamedTuple

from ggml_nd.calls.state import RESET
from ggml_nd.codegen.model.functions import Functions
from ggml_nd.codegen.model.runner_header import common_values
from ggml_nd.codegen.model.template_files import filled
from ggml_nd.codegen.tree import quoted


class Tolerances(NamedTuple):
    """The errors that `main` accepts, as shares of the largest output."""

    cpu: float
    gpu: float


def main_program(p: Functions, tolerances: Tolerances) -> str:
    sizes = [name for entry in p.entries for name in entry.sizes.parameters]
    values = common_values(p) | {
        "cpu_tolerance": f"{tolerances.cpu:.2g}",
        "gpu_tolerance": f"{tolerances.gpu:.2g}",
        "size_names": ", ".join(quoted(name).text() for name in sizes or [""]),
        "needs_calls": str(sum(entry.about.name != RESET for entry in p.entries) > 1).lower(),
    }
    return "\n".join(filled(f"main/{part}", values) for part in ("files.c", "running.c"))
