"""The steps of `diff`, from loading the model to printing the answer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ggml_nd.errors import GgmlNdError
from ggml_nd.tools.diff.run_file import RecordedRun
from ggml_nd.tools.port.command import collecting_seldom, require_torch


@dataclass(frozen=True)
class DiffTask:
    """What to compare, with the names of the command's flags."""

    source: str
    run: str
    samples: Sequence[str]
    shapes: Sequence[str]
    sizes: Sequence[str]
    generate: bool
    chart: str | None


@collecting_seldom()
def compare_run(job: DiffTask) -> bool:
    """Prints the answer, and says whether the run is right."""
    if job.chart and Path(job.chart).suffix.lower() != ".svg":
        raise GgmlNdError(f"the chart is an SVG image, so name it {Path(job.chart).stem}.svg")
    run = RecordedRun(job.run)  # before the long steps
    require_torch("diff")
    from ggml_nd.tools.diff import comparison, references, report
    from ggml_nd.tools.port import sources, subjects

    flags = subjects.InputFlags(job.shapes, job.sizes, job.samples, job.generate)
    with np.errstate(all="ignore"):  # a wrong run may hold any number
        reference = references.reference_of(sources.loaded(job.source), flags, run)
        answer = report.answer(comparison.RunComparison(reference, run))
    print("\n".join(answer.lines))
    if job.chart:
        Path(job.chart).write_text(answer.chart, encoding="utf-8")
    return answer.is_right
