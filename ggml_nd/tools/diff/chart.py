"""The error through the model, as an image."""

from __future__ import annotations

import math
from collections.abc import Sequence
from xml.sax.saxutils import escape

from ggml_nd.tools.diff.steps import OpStep

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 900, 420, 60, 40, 360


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
