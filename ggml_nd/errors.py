"""The errors that ggml-nd raises."""

from __future__ import annotations

_EXCERPT_WIDTH = 110


class GgmlNdError(Exception):
    """The base of every error of ours."""


class SourceError(GgmlNdError):
    """An error in a user's text, shown with carets under `text[start:end]`."""

    def __init__(self, problem: str, text: str, start: int, end: int, advice: str = "") -> None:
        super().__init__(problem, text, start, end, advice)

    def __str__(self) -> str:
        problem, text, start, end, advice = self.args
        line_start = text.rfind("\n", 0, start) + 1
        line = text[line_start:].split("\n", 1)[0]
        skipped = max(len(line) - len(line.lstrip()), start - line_start - _EXCERPT_WIDTH + 20)
        skipped = min(skipped, start - line_start)
        excerpt = "".join(c if c.isprintable() else " " for c in line[skipped : skipped + _EXCERPT_WIDTH]).rstrip()
        column = start - line_start - skipped
        carets = " " * column + "^" * max(1, min(end - start, len(excerpt) - column))
        if "\n" in text.strip():
            problem = f"line {text.count(chr(10), 0, start) + 1}: {problem}"
        return "\n".join(filter(None, [problem, f"    {excerpt}", f"    {carets}", advice]))
