"""Chooses between the explanation of a plan and that of Python code."""

from __future__ import annotations

from ggml_nd.codegen.names import checked_function_name
from ggml_nd.errors import GgmlNdError
from ggml_nd.patterns.requests import pattern_in
from ggml_nd.patterns.sizes import parse_assignments
from ggml_nd.tools.explain.plans import ExplainTask, print_plan


def print_explanation(job: ExplainTask) -> None:
    checked_function_name(job.name)
    text, is_file = job.spec.text, job.function is not None or job.lines is not None
    if text is not None and (is_file or pattern_in(text) is None):
        from ggml_nd.tools.explain.python_code import print_python  # a pattern starts faster without the reader

        print_python(job, text)
    elif is_file:
        raise GgmlNdError("--function and --lines pick Python from a file, and --axes needs neither")
    else:
        print_plan(job, job.spec.request(parse_assignments(job.spec.sizes)))
