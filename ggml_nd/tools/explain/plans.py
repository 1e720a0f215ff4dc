"""Explains a request that only moves one tensor, and holds what all of explain's paths share."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ggml_nd.codegen.function_spec import FunctionSpec, function_of
from ggml_nd.codegen.source_files import to_c, to_python
from ggml_nd.errors import GgmlNdError
from ggml_nd.planner.options import Options
from ggml_nd.planner.plan_json import to_json
from ggml_nd.planner.rewrite import Rewrite
from ggml_nd.runtime import library
from ggml_nd.runtime.devices import Backend
from ggml_nd.runtime.tuning import rewrite_for
from ggml_nd.shapes.moves import Request
from ggml_nd.shapes.questions import Question
from ggml_nd.tools.explain.plan_text import explain, warnings_for
from ggml_nd.tools.oracles.comparison import MismatchError, prove
from ggml_nd.tools.specs import TypedSpec


@dataclass(frozen=True)
class ExplainTask:
    """What to explain and how, with the names of the command's flags."""

    spec: TypedSpec
    path: Path | None  # of the file that the SPEC was read from
    function: str | None
    lines: str | None
    options: Options
    format: str
    name: str
    tune: bool
    device: str | None


@dataclass(frozen=True)
class ExplainedWay:
    """One way through some Python, as calls."""

    function: FunctionSpec
    head: list[str]  # the verdict and the proof
    proof: str
    sections: list[list[str]]
    notes: Sequence[str]
    warnings: Sequence[str]


def planned(job: ExplainTask, request: Request, said: Sequence[Question] = ()) -> tuple[Rewrite, str]:
    """The calls, and how they were checked: at sizes of which `said` holds."""
    rewrite = rewrite_for(request, job.spec.dtype, job.options, job.tune and (job.device or True))
    try:
        return rewrite, str(prove(rewrite, Backend(library.default(), job.device or "cpu", 1), said=said))
    except GgmlNdError as error:
        if isinstance(error, MismatchError) or job.device is not None:
            raise
        return rewrite, f"not run: {error}"  # printing needs no native library


def report(proof: str, warnings: Sequence[str]) -> None:
    """What code alone does not show."""
    for line in (*([] if proof.startswith("checked") else [proof]), *warnings):
        print(line, file=sys.stderr)


def print_plan(job: ExplainTask, request: Request, passed: Sequence[str] = ()) -> None:
    rewrite, proof = planned(job, request)
    if job.format == "text":
        print(explain(rewrite, job.name, proof, passed), end="")
        return
    if job.format == "json":
        print(to_json(rewrite), end="")
    else:
        print((to_c if job.format == "c" else to_python)(function_of(rewrite, job.name, passed)), end="")
    report(proof, list(warnings_for(rewrite)))
