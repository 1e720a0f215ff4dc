"""Finds the `#if`s that affect the checked code and test a macro that nothing defines."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ggml_nd.errors import GgmlNdError
from ggml_nd.tools.check.cpp.block import Block
from ggml_nd.tools.check.cpp.preprocessor import MAIN
from ggml_nd.tools.check.trial import Run


def switch_notes(block: Block, runs: Sequence[Run]) -> list[str]:
    """A note for each such macro. If a header is missing, it could define one, and so there is no verdict."""
    code = [*block.statements, *{body for run in runs for body in run.outcome.ran}]
    unit, names = block.statements[0].unit, dict[str, None]()
    for file in sorted({MAIN, *(node.file for node in code)}):
        lines = unit.text_of(file).split("\n")
        spans = [(node.line, node.last_line) for node in code if node.file == file]
        spans += [(block.statements[0].line, block.statements[-1].last_line)] if file == MAIN else []
        words = set(re.findall(r"\w+", " ".join(line for first, last in spans for line in lines[first - 1 : last])))
        for name, first, last in unit.open_switches(file):
            defined = re.findall(r"#\s*define\s+(\w+)|(\w+)\s*=[^=]", "\n".join(lines[first:last]))
            is_within = any(first <= end and start <= last for start, end in spans)
            if is_within or any(
                (macro or variable) in words and (macro or variable.isupper()) for macro, variable in defined
            ):
                names[name] = None
    if names and unit.missing:
        name = next(iter(names))
        raise GgmlNdError(
            f"no verdict: the code depends on the macro {name}, which the missing {unit.missing[0]} may define. "
            f"Add its folder with -I, or pass -D {name} or -U {name}."
        )
    return [f"The macro {name} was taken to be undefined; -D {name} defines it." for name in names]
