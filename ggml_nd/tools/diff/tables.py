"""The error through the model, as a table, and remarks on what is right."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from ggml_nd.tools.diff import causes, orders
from ggml_nd.tools.diff.steps import OpStep, is_within
from ggml_nd.tools.prose import table

_MOST_ROWS = 48


def error_table(steps: Sequence[OpStep], blamed: str | None) -> list[str]:
    """A row for each module of one call, as deep as fits on a screen, and to the bottom beside the blamed one."""
    rows = [(site.path, step) for step in steps for site in step.result_of if site.path]
    rows += [("output", step) for step in steps if step.is_output]
    depths = sorted({path.count(".") for path, _ in rows}, reverse=True)
    depth = next(
        (n for n in depths if sum(path.count(".") <= n for path, _ in rows) <= _MOST_ROWS), min(depths, default=0)
    )
    opened = blamed and (blamed.rpartition(".")[0] if blamed.count(".") > depth else blamed)
    lines = [("module", "node", "own error", "allowed", "total error", "")]
    for path, step in ((p, x) for p, x in rows if p.count(".") <= depth or (opened and is_within(p, opened))):
        assert step.found is not None
        inner = (x.right for x in steps if x.right and x.number <= step.number and is_within(x.site.path, path))
        worst = max([step.found, *(inner if step.right else ())], key=lambda x: x.error / (x.allowed or 1))
        figures = (f"{x:.1e}" for x in (worst.error, worst.allowed, step.total_error))
        lines.append((path, str(step.found.node.place), *figures, "" if step.right else "differs"))  # type: ignore[arg-type]
    return table(lines) if len(lines) > 1 else []


def remarks(steps: Sequence[OpStep]) -> list[str]:
    """Where the run is right, but reorders an axis, as with reordered weights, or approximates a function."""
    paths = defaultdict[tuple[str, str], list[str]](list)
    for step in (step for step in steps if step.right and not step.is_output):
        assert step.right is not None
        found, shape = step.right, step.right.part_of(step.shape)
        spelling = orders.spelled(found.arrangement, shape, found.node.shape)
        is_reordered = (
            step.is_product and step.reads_matrix and step.result_of and spelling and not spelling.moves_whole_axes
        )
        order = f"its result is reordered: {causes.pattern_of(found.arrangement, shape, shape)}" if is_reordered else ""
        if text := found.remark or order:
            # The letters and sizes of a pattern change from call to call, so each module gets one remark of a kind.
            paths[re.sub(r"\b\d+\b", "*", step.site.path), text.partition(":")[0]].append(text)
    return [f"{path or 'the model'}: {texts[0]}" for (path, _), texts in paths.items()]
