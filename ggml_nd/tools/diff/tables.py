"""The error through the model, as a table and as a chart."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from xml.sax.saxutils import escape

from ggml_nd.tools.diff import causes, orders
from ggml_nd.tools.diff.steps import OpStep
from ggml_nd.tools.prose import table

_MOST_ROWS = 48
_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 900, 420, 60, 40, 360


def is_within(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def error_table(steps: Sequence[OpStep], blamed: str | None, is_shown: Callable[[OpStep], bool]) -> list[str]:
    """A row for each module of one call, as deep as fits on a screen, and to the bottom beside the blamed one."""
    rows = [(site.path, step) for step in steps if is_shown(step) for site in step.result_of if site.path]
    rows += [("output", step) for step in steps if step.is_output and is_shown(step)]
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


def chart(steps: Sequence[OpStep], blamed: OpStep | None) -> str:
    """An SVG image of each step's errors, on a logarithmic scale."""
    low, high = -8, 1

    def x_of(place: float) -> float:
        return round(_LEFT + (_WIDTH - 2 * _LEFT) * place / max(len(steps) - 1, 1), 1)

    def y_of(error: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (min(math.log10(max(error, 10**low)), high) - low) / (high - low), 1)

    def text(x: float, y: float, words: str, more: str = "") -> str:
        return f'<text x="{x}" y="{y}" {more}>{escape(words)}</text>'

    found = [(x_of(place), step, step.found) for place, step in enumerate(steps) if step.found]
    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for power in range(low, high + 1):
        y = y_of(10.0**power)
        parts += [f'<path d="M{_LEFT} {y}H{_WIDTH - _LEFT}" stroke="#ddd"/>', text(10, y + 4, f"1e{power}")]
    points = " ".join(f"{x},{y_of(step.total_error)}" for x, step, _ in found)
    parts.append(f'<polyline points="{points}" fill="none" stroke="#555"/>')
    for x, step, own in found:
        title, colour = escape(f"{step.site}, {step.op}: {own.error:.1e}"), "#06c" if own.is_right else "#d22"
        parts.append(f'<circle cx="{x}" cy="{y_of(own.error)}" r="2.5" fill="{colour}"><title>{title}</title></circle>')
    if blamed:
        x = x_of(sum(step.number < blamed.number for step in steps))
        parts.append(f'<path d="M{x} {_TOP}V{_BOTTOM}" stroke="#d22" stroke-dasharray="4"/>')
        parts.append(
            text(x, _TOP - 8, str(blamed.site), f'fill="#d22" text-anchor="{"end" if 2 * x > _WIDTH else "start"}"')
        )
    legend = "PyTorch's ops in order. Dots: each op's own error, red where it is wrong. Line: the total error."
    parts.append(text(_LEFT, _BOTTOM + 35, legend))
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" style="font: 13px sans-serif">'
    return "\n".join([head, *parts, "</svg>\n"])
