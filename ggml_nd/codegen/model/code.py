"""Lines of C whose numbers are filled in later, and their layout."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from string import Template
from typing import TypeAlias

from ggml_nd.codegen.model.numbers import Hole
from ggml_nd.codegen.names import comment_lines
from ggml_nd.shapes.rendering import bracketed

WIDTH = 120
TENSOR = "struct ggml_tensor *"
INDENT = "    "
Line: TypeAlias = list[str | Hole]


def filled(template: str, values: Mapping[str, object]) -> str:
    """A file of templates/, with a value for each `$name`."""
    return Template((Path(__file__).with_name("templates") / template).read_text(encoding="utf-8")).substitute(values)


def text_of(line: Line) -> str:
    return "".join(part if isinstance(part, str) else bracketed(part.text, part.loose) for part in line)


def listed(items: Iterable[Line]) -> Line:
    return [part for item in items for part in (", ", *item)][1:]


def indented(lines: Sequence[Line]) -> list[Line]:
    return [[INDENT, *line] for line in lines]


def quoted(text: str) -> str:
    """A user's text as a string, which can end nothing and start no trigraph."""
    return (
        '"' + "".join(chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in text.encode()) + '"'
    )


def mentions(text: str, name: str) -> bool:
    return re.search(rf"(?<![\w>.]){re.escape(name)}\b", re.sub(r'"[^"]*"|//.*', "", text)) is not None


def wrapped(line: str) -> list[str]:
    """Broken after commas or before `&&`, as far out as possible. A remark that does not fit goes above."""
    if len(line) <= WIDTH:
        return [line.rstrip()]
    margin = line[: len(line) - len(line.lstrip())]
    if line.lstrip().startswith("//"):
        return textwrap.wrap(line, WIDTH, subsequent_indent=f"{margin}// ", break_on_hyphens=False)
    masked = re.sub(r'"[^"]*"', lambda match: "_" * len(match[0]), line)
    if (at := masked.find(" // ")) > 0:
        return [*wrapped(margin + line[at + 1 :]), *wrapped(line[:at])]
    lines, start, lead = [], 0, ""
    while len(lead) + len(line) - start > WIDTH:
        room = start + WIDTH - len(lead)
        for pattern in (r"(?<=,) | (?=&&|\|\||[?:] )", r"(?<=[^ ]) (?=[-+<=!])"):
            if breaks := [m.start() for m in re.finditer(pattern, masked) if start + len(margin) < m.start() <= room]:
                break
        if not breaks:
            break
        late = [at for at in breaks if at > start + (room - start) // 2] or breaks
        at = min(late, key=lambda at: (masked.count("(", 0, at) - masked.count(")", 0, at), -at))
        lines.append(lead + line[start:at])
        start, lead = at + 1, margin + 2 * INDENT * (not line.endswith(") {") or "(" in line[:at])
    return [*lines, lead + line[start:]]


def function(head: str, parameters: Sequence[str], body: Sequence[str], remark: str = "") -> str:
    text = "\n".join(body)
    names = [re.sub(r"\[.*", "", parameter).split()[-1] for parameter in parameters]
    unused = [f"GGML_UNUSED({name});" for name in names if not mentions(text, name)]
    opening = [f"{head}({', '.join(parameters)}) {{"]
    if len(opening[0]) > WIDTH:
        opening = [f"{head}(", f"{2 * INDENT}{', '.join(parameters)}) {{"]
    lines = [
        *(f"// {line}" for line in comment_lines(remark)),
        *opening,
        *(INDENT + line for line in (*unused, *body)),
        "}",
    ]
    return "".join(f"{piece}\n" for line in lines for piece in wrapped(line))
